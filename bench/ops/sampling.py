"""One token a row, under temperature, top-k, top-p and min-p."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator

import numpy as np

from bench.case import Case, Op, Operand, Target
from bench.lazy import Tensor, jax, jnp
from bench.ops.common import passes

# Of the normal logits. At 151,936 classes a nucleus of 0.9 holds some tens of tokens, or 90,000.
_DEVIATIONS = {"peaked": 5.0, "flat": 1.0}
_TRACED = dict(
    temperature=Operand((-1,), "float32", mean=0.8, deviation=0.05),
    top_k=Operand((-1,), "int32", mean=20, high=80),
    top_p=Operand((-1,), "float32", mean=0.9, deviation=0.01),
    min_p=Operand((-1,), "float32", mean=0.05, deviation=0.005),
)

# A server's step takes all four, and a request may set none but top-p.
_TRACED_BUT_OFF = _TRACED | dict(
    top_k=Operand((-1,), "int32", high=1), min_p=Operand((-1,), "float32", deviation=0)
)


def _by_sorting(
    key: jax.Array,
    x: jax.Array,
    temperature: jax.Array | float = 1.0,
    top_k: jax.Array | float | None = None,
    top_p: jax.Array | float | None = None,
    min_p: jax.Array | float | None = None,
) -> jax.Array:
    def per_row(option: jax.Array | float) -> jax.Array:
        return jnp.asarray(option)[..., None]

    logits = x.astype(jnp.float32) / per_row(temperature)
    if top_p is None:
        return jax.random.categorical(key, logits)
    # Sorting the values alone, in their own dtype, is XLA's fastest sort.
    ranked = jnp.sort(x, stable=False)[:, ::-1]
    masses = jnp.exp((ranked.astype(jnp.float32) - ranked[:, :1]) / per_row(temperature))
    if top_k is not None:
        masses = jnp.where(ranked >= jnp.take_along_axis(ranked, per_row(top_k) - 1, -1), masses, 0)
    sums = masses.cumsum(-1)
    kept = (masses > 0) & (sums - masses < per_row(top_p) * sums[:, -1:])
    if min_p is not None:
        kept &= masses >= per_row(min_p)
    least = jnp.where(kept, ranked, jnp.inf).min(-1, keepdims=True)
    return jax.random.categorical(key, jnp.where(x >= least, logits, -jnp.inf))


def _plain(
    key: jax.Array, x: jax.Array, return_log_prob: bool = False, **options: jax.Array | float
) -> jax.Array | tuple[jax.Array, jax.Array]:
    tokens = _by_sorting(key, x, **options)
    if not return_log_prob:
        return tokens
    temperature = jnp.asarray(options.get("temperature", 1.0))[..., None]
    logs = jax.nn.log_softmax(x.astype(jnp.float32) / temperature)
    return tokens, jnp.take_along_axis(logs, tokens[:, None], -1)[:, 0]


def _flashinfer(
    x: Tensor, key: Tensor, temperature: float = 1.0, top_p: float | None = None
) -> tuple[Tensor]:
    from flashinfer import sampling

    probabilities = sampling.softmax(x, temperature)
    if top_p is None:
        return (sampling.sampling_from_probs(probabilities),)
    return (sampling.top_p_sampling_from_probs(probabilities, top_p),)


def _key_first(
    function: Callable[..., jax.Array], x: jax.Array, key: jax.Array, **options: object
) -> jax.Array:
    return function(key, x, **options)


def _implausible(
    tokens: np.ndarray,
    *log_probs: np.ndarray,
    x: np.ndarray,
    key: np.ndarray,
    **given: np.ndarray | float,
) -> str | None:
    """Each token must be in its row's kept set, and together they must be spread over them."""
    defaults = dict(temperature=1.0, top_k=0, top_p=1.0, min_p=0.0)
    options = [np.broadcast_to(given.get(name, off), len(x)) for name, off in defaults.items()]
    x, places = x.astype(np.float32), []
    for found in log_probs:
        logits = x.astype(np.float64) / options[0][:, None]
        expected = logits[np.arange(len(x)), tokens] - np.logaddexp.reduce(logits, -1)
        if not np.allclose(found, expected, atol=1e-4):
            return f"a log-probability is off by {np.abs(found - expected).max():.2g}"
    for token, row, temperature, k, top_p, min_p in zip(tokens, x, *options, strict=True):
        # Tied logits are one value here, and there are few others in half precision.
        values, counts = (a[::-1] for a in np.unique(row, return_counts=True))
        ratios = np.exp((values.astype(np.float64) - values[0]) / temperature)
        masses = np.where(counts.cumsum() - counts < (k or len(row)), ratios * counts, 0)
        above, slack = masses.cumsum() - masses, 1 + 1e-5  # For float32's sums.
        masses *= (above < slack * top_p * masses.sum()) & (slack * ratios >= min_p)
        own = np.argmax(values == row[token]) if 0 <= token < len(row) else None
        if own is None or not masses[own]:
            return f"token {token} of row {len(places)} is outside the kept set"
        places.append((above[own] + masses[own] / 2) / masses.sum())
    # A fair draw's place in its row's mass has mean 1/2, and a variance of at most 1/12.
    if abs(np.mean(places) - 0.5) > 4.5 / np.sqrt(12 * len(places)):
        return f"the tokens lie at {np.mean(places):.2f} of their rows' mass on average, not 0.5"
    return None


def _operands(case: Case) -> dict[str, Operand]:
    x = Operand(case.shape, case.dtype, deviation=_DEVIATIONS[case.label.split()[0]])
    return {"x": x, "key": Operand((2,), "uint32", high=2**31 - 1)}


def _cases(op: Op) -> Iterator[Case]:
    kinds: dict[str, dict[str, object]] = {
        "top-p": dict(options=dict(top_p=0.9), peers=True),
        "all traced": dict(extras=_TRACED),
        "all traced, two off": dict(extras=_TRACED_BUT_OFF),
        "temperature": dict(options=dict(temperature=0.7), peers=True),
    }
    for kind, shape, dtype, spreads, factor in (
        ("top-p", (64, 151936), "bfloat16", _DEVIATIONS, 20),
        ("top-p", (256, 128256), "bfloat16", _DEVIATIONS, 20),
        ("top-p", (64, 262144), "bfloat16", ["flat"], 20),
        ("top-p", (64, 128256), "float32", _DEVIATIONS, 20),
        ("top-p", (1, 151936), "bfloat16", _DEVIATIONS, 3),
        ("top-p", (8, 262144), "bfloat16", _DEVIATIONS, 3),
        ("all traced", (64, 151936), "bfloat16", _DEVIATIONS, 15),
        ("all traced", (256, 262144), "bfloat16", ["peaked"], 15),
        ("all traced, two off", (64, 151936), "bfloat16", ["flat"], 15),
        ("all traced", (1, 128256), "bfloat16", ["flat"], 3),
        ("all traced", (8, 151936), "float32", ["peaked"], 3),
        ("temperature", (64, 151936), "bfloat16", ["peaked"], 3),
        ("temperature", (1, 128256), "bfloat16", ["peaked"], 1),
        ("temperature", (8, 262144), "float32", ["flat"], 1),
    ):
        for spread in spreads:
            targets = (Target("forward", "speedup", factor, "xla"),)
            case = Case(op, shape, dtype, f"{spread} {kind}", targets=targets, **kinds[kind])
            yield dataclasses.replace(case, cold=(spread, factor) == ("flat", 15))
            if shape[1] == 151936 and spread == "peaked":
                yield _with_log_prob(case)


def _with_log_prob(case: Case) -> Case:
    return dataclasses.replace(
        case,
        label=f"{case.label}, log-probability",
        options={**case.options, "return_log_prob": True},
        targets=(Target("forward", "slowdown", 1.1, case.name),),
        peers=False,
    )


SAMPLE = Op(
    "sample",
    expressions=dict(xla=_plain, flashinfer=_flashinfer),
    cases=_cases,
    floor_bytes=passes(x=(1, 0)),
    note=(
        "1 pass. XLA sorts for top-p, which is 0.9, and runs `jax.random.categorical` for a "
        "temperature alone. Peaked and flat logits are normal, with deviations of 5 and 1. "
        "The two that are off are top-k and min-p. "
        "FlashInfer's time includes its softmax; it has no one call for all four options."
    ),
    call=_key_first,
    operands=_operands,
    cotangents=None,
    implausible=_implausible,
    selects=True,
)
