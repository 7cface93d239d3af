"""A mixture of experts' router, and its sort by expert."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from bench.case import Case, Op, Operand, Target
from bench.lazy import Tensor, jax, jnp
from bench.ops.common import MAIN, NEVER_SLOWER, passes, speedup

# Experts and options.
ROUTERS: dict[str, tuple[int, dict[str, object]]] = {
    "Mixtral": (8, dict(k=2)),
    "gpt-oss": (128, dict(k=4)),
    "Qwen3": (128, dict(k=8)),
    "Qwen3.5": (512, dict(k=10)),
    "Llama-4": (16, dict(k=1, score="sigmoid", renormalize=False)),
    "DeepSeek-V2": (160, dict(k=6, renormalize=False)),
    "DeepSeek-V3": (256, dict(k=8, score="sigmoid", num_groups=8, top_groups=4, scale=2.5)),
    "Kimi-K2": (384, dict(k=8, score="sigmoid", scale=2.827)),
}
BIASED_ROUTERS = ("DeepSeek-V3", "Kimi-K2")


def _top_k_by_argmax(x: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    values, indices = [], []
    for _ in range(k):
        indices.append(x.argmax(-1))
        chosen = jnp.arange(x.shape[-1]) == indices[-1][..., None]
        values.append(jnp.where(chosen, x, 0).sum(-1))
        x = jnp.where(chosen, -jnp.inf, x)
    return jnp.stack(values, -1), jnp.stack(indices, -1)


def _keep_best_groups(ranking: jax.Array, num_groups: int, top_groups: int) -> jax.Array:
    groups = ranking.reshape(len(ranking), num_groups, -1)
    _, best = jax.lax.top_k(jax.lax.top_k(groups, 2)[0].sum(-1), top_groups)
    kept = (best[..., None] == jnp.arange(num_groups)).any(-2)
    return jnp.where(kept[..., None], groups, -jnp.inf).reshape(ranking.shape)


def _routing(
    x: jax.Array,
    k: int,
    score: str = "softmax",
    renormalize: bool = True,
    selection_bias: jax.Array | None = None,
    num_groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
    by_argmax: bool = False,
) -> tuple[jax.Array, jax.Array]:
    top_k = _top_k_by_argmax if by_argmax else jax.lax.top_k
    activation = jax.nn.softmax if score == "softmax" else jax.nn.sigmoid
    if selection_bias is not None:
        scores = activation(x.astype(jnp.float32))
        ranking = jax.lax.stop_gradient(scores) + selection_bias
        if num_groups > 1:
            ranking = _keep_best_groups(ranking, num_groups, top_groups)
        _, indices = top_k(ranking, k)
        weights = jnp.take_along_axis(scores, indices, -1)
    elif score == "softmax" and not renormalize:
        weights, indices = top_k(activation(x.astype(jnp.float32)), k)
    else:
        logits, indices = top_k(x, k)
        weights = activation(logits.astype(jnp.float32))
    if renormalize and (score != "softmax" or selection_bias is not None):
        weights /= weights.sum(-1, keepdims=True)
    return (scale * weights).astype(x.dtype), indices


def _torch_routing(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    logits, indices = x.topk(k)
    return logits.softmax(-1), indices


def _routing_cotangents(case: Case) -> tuple[Operand, ...]:
    return (Operand((*case.shape[:-1], case.options["k"]), case.dtype),)


def _router(
    op: Op, name: str, tokens: int, dtype: str, targets: tuple[Target, ...], **flags: bool
) -> Case:
    experts, options = ROUTERS[name]
    bias = Operand((experts,), "float32", deviation=0.05)
    extras = dict(selection_bias=bias) if name in BIASED_ROUTERS else {}
    if options["k"] <= 2:
        targets += speedup(1, 1, "argmax")
    return Case(op, (tokens, experts), dtype, name, options, extras, targets, **flags)


def _routing_cases(op: Op) -> Iterator[Case]:
    one_launch = (Target("forward", "launches", 1),)
    top_8: dict[str, object] = dict(dtype="float32", label="k=8", options=dict(k=8))
    yield Case(op, (16384, 256), targets=speedup(9, 6), **top_8, **MAIN)
    for name in ROUTERS:
        flags = MAIN if name in ("Mixtral", "gpt-oss", "Qwen3.5") else {}
        yield _router(
            op, name, 16384, "float32", speedup(10, 7), cold=name == "DeepSeek-V3", **flags
        )
        yield _router(op, name, 16384, "bfloat16", speedup(10, 7))
    for tokens in (1, 64):
        flags = MAIN if tokens == 64 else {}
        targets = one_launch + speedup(3, 1)
        yield Case(op, (tokens, 256), targets=targets, **top_8, **flags)
        yield _router(op, "DeepSeek-V3", tokens, "float32", targets)
        yield _router(op, "Mixtral", tokens, "bfloat16", one_launch + NEVER_SLOWER)


def _dispatch_plan(x: jax.Array, num_experts: int) -> tuple[jax.Array, ...]:
    # No inverse order: the baseline is spared work that jaxfused does.
    return jnp.bincount(x.ravel(), length=num_experts), jnp.argsort(x.ravel(), stable=True)


def _with_inverse_order(plan: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
    return (*plan, plan[1].argsort())


def _plan_operands(case: Case) -> dict[str, Operand]:
    return {"x": Operand(case.shape, case.dtype, high=case.options["num_experts"])}


def _plan_cases(op: Op) -> Iterator[Case]:
    options, targets = dict(num_experts=256), (Target("forward", "speedup", 2, "xla"),)
    yield Case(op, (16384, 8), "int32", "256 experts", options, targets=targets, cold=True)


TOP_K_ROUTING = Op(
    "top_k_routing",
    expressions=dict(
        xla=_routing, argmax=functools.partial(_routing, by_argmax=True), torch=_torch_routing
    ),
    cases=_routing_cases,
    floor_bytes=passes(x=(1, 1)),
    cotangents=_routing_cotangents,
    note=(
        "1 + 1 passes. XLA runs the `jax.lax.top_k` expression. For `k` of 1 or 2, plain JAX is "
        "faster with repeated `argmax`, which is timed too. 0.1% of the rows may differ from "
        "XLA's, for near ties."
    ),
    # Two scores that tie up to rounding may be ranked either way, which changes that token's row.
    tied_rows=1e-3,
    selects=True,
    chart={
        "top_k_routing 16384x8 float32 Mixtral": "routing, 2 of 8 experts",
        "top_k_routing 16384x128 float32 gpt-oss": "routing, 4 of 128 experts",
        "top_k_routing 16384x256 float32 k=8": "routing, 8 of 256 experts",
    },
)
DISPATCH_PLAN = Op(
    "dispatch_plan",
    expressions=dict(xla=_dispatch_plan),
    cases=_plan_cases,
    floor_bytes=passes(x=(3, 0)),
    operands=_plan_operands,
    cotangents=None,
    complete=_with_inverse_order,
    note=(
        "3 passes. XLA runs `argsort` and `bincount`, without the inverse order that jaxfused "
        "also returns."
    ),
    selects=True,
)
