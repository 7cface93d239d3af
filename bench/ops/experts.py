"""The expert layer with its router. A shape is tokens x features x hidden."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator

import numpy as np

from bench import noise, sonic_moe
from bench.case import Case, Job, Op, Operand, Target
from bench.lazy import Module, Tensor, jax, jaxfused, jnp
from bench.ops.common import TIE, train

plain_experts = Module("bench.plain_experts")

QWEN3, GPT_OSS = "Qwen3-30B-A3B", "gpt-oss-20b"
# Each has its features, its hidden size, `k` and its number of experts.
MODELS = {
    QWEN3: (2048, 768, 8, 128),
    "Mixtral": (4096, 14_336, 2, 8),
    "OLMoE": (2048, 1024, 8, 64),
    GPT_OSS: (2880, 2880, 4, 32),
    "DeepSeek-V2-Lite": (2048, 1408, 6, 64),
    "Qwen1.5-MoE": (2048, 1408, 4, 60),
    "fine-grained": (4096, 512, 8, 128),
}
# On a GPU `lax.ragged_dot` makes a copy of the rows for each expert, and holds several at once.
LARGEST_EXPANDED_BYTES = 2**32


def _clamped_gating(gate: jax.Array, up: jax.Array) -> jax.Array:
    gate = jnp.minimum(gate, 7.0)
    return gate * jax.nn.sigmoid(1.702 * gate) * (jnp.clip(up, -7.0, 7.0) + 1)


_TRANSPOSED = dict(transpose_up=True, transpose_down=True)
LAYOUTS = {
    "as stored": dict(packed="interleaved", gating=_clamped_gating),  # It also has biases.
    "halves": dict(packed="halves"),
    "transposed": _TRANSPOSED,
    "transposed halves": dict(_TRANSPOSED, packed="halves"),
}


def _layer(
    route: Callable[[jax.Array, int], tuple[jax.Array, jax.Array]],
    mix: Callable[..., jax.Array],
    x: jax.Array,
    router: jax.Array,
    k: int,
    gate: jax.Array | None = None,
    skewed: bool = False,
    **keywords: object,
) -> jax.Array:
    weights, indices = route(jnp.dot(x, router, preferred_element_type=jnp.float32), k)
    if skewed:  # A quarter of each token's slots go to the first expert.
        indices = jnp.where(jnp.arange(k) < k // 4, 0, indices)
    return mix(x, weights, indices, gate, **keywords)


def _ours(x: jax.Array, **keywords: object) -> jax.Array:
    return _layer(jaxfused.top_k_routing, jaxfused.mixture_of_experts, x, **keywords)


def _plain(x: jax.Array, **keywords: object) -> jax.Array:
    return _layer(plain_experts.route, plain_experts.mixture_of_experts, x, **keywords)


def _reference(x: jax.Array, **keywords: object) -> jax.Array:
    return _layer(plain_experts.route, plain_experts.every_expert_in_float32, x, **keywords)


def _dense(x: jax.Array, gate: jax.Array, up: jax.Array, down: jax.Array) -> jax.Array:
    return (jax.nn.silu(x @ gate) * (x @ up)) @ down


def _torch_layer(
    x: Tensor, router: Tensor, gate: Tensor, up: Tensor, down: Tensor, k: int
) -> tuple[Tensor]:
    import torch

    # The logits are float32, as the others' are, or the same tokens would choose other experts.
    chosen, indices = (x.float() @ router.float()).topk(k)
    order = indices.ravel().argsort(stable=True)
    ends = (indices.reshape(-1, 1) <= torch.arange(len(up), device=x.device)).sum(0).int()
    rows = x[order // k]
    activated = torch.nn.functional.silu(torch._grouped_mm(rows, gate, offs=ends))
    hidden = activated * torch._grouped_mm(rows, up, offs=ends)
    places = torch.arange(len(order), device=x.device)
    inverse_order = torch.empty_like(order).scatter(0, order, places)
    by_token = torch._grouped_mm(hidden, down, offs=ends)[inverse_order].view(len(x), k, -1)
    return ((by_token * chosen.softmax(-1)[..., None]).sum(1).to(x.dtype),)


def matrices(experts: int, rows: int, columns: int, transposed: bool = False) -> Operand:
    shape = (experts, columns, rows) if transposed else (experts, rows, columns)
    return Operand(shape, differentiated=True, deviation=rows**-0.5)


def _operands(case: Case) -> dict[str, Operand]:
    tokens, features, hidden = case.shape
    experts, option = case.sizes["experts"], case.options.get
    columns = 2 * hidden if option("packed") else hidden
    operands = {
        "x": Operand((tokens, features), differentiated=True),
        "router": Operand((features, experts), differentiated=True, deviation=features**-0.5),
        "up": matrices(experts, features, columns, option("transpose_up")),
        "down": matrices(experts, hidden, features, option("transpose_down")),
    }
    if not option("packed"):
        operands["gate"] = operands["up"]
    if option("gating"):
        operands["up_bias"] = Operand((experts, columns), differentiated=True, deviation=0.3)
        operands["down_bias"] = Operand((experts, features), differentiated=True, deviation=0.3)
    return operands


def like_tokens(case: Case) -> tuple[Operand, ...]:
    return (Operand(case.shape[:2]),)


def even_rows(case: Case, columns: int) -> Operand:
    """All the layer's rows, shared evenly between the experts and already in their order."""
    experts = case.sizes["experts"]
    rows = case.shape[0] * case.sizes["k"] // experts
    return Operand((experts, rows, columns), differentiated=True)


def _dense_operands(case: Case) -> dict[str, Operand]:
    operands = _operands(case)
    del operands["router"]
    return operands | {"x": even_rows(case, case.shape[1])}


def _dense_cotangents(case: Case) -> tuple[Operand, ...]:
    return (even_rows(case, case.shape[1]),)


def _floor(case: Case, direction: str) -> Job:
    fields = dict(suite="experts", operands=_dense_operands, cotangents=_dense_cotangents)
    op = Op("dense_layer", dict(xla=_dense), **fields)
    return Job(dataclasses.replace(case, op=op, options={}), "xla", direction)


def _plainest(case: Case, direction: str) -> Job:
    plain = dataclasses.replace(
        case, label=f"{case.label} plainest", options=dict(k=case.sizes["k"])
    )
    return Job(plain, "jaxfused", direction)


def _floor_bytes(case: Case) -> tuple[float, float]:
    """Decoding must read the three matrices of each expert that a token chooses."""
    if case.in_turns:
        return 0, 0
    operands = case.operands
    x = noise.on_host(operands["x"], 0).astype(np.float32)
    logits = x @ noise.on_host(operands["router"], 1).astype(np.float32)
    chosen = np.unique(logits.argsort()[:, -case.sizes["k"] :]).size
    return 2 * 3 * chosen * case.shape[1] * case.shape[2], 0


def _shrink(case: Case) -> Case:
    tokens, features, hidden = case.shape
    shape = (min(tokens, max(64, tokens // 256)), features // 512 * 8, hidden // 512 * 8)
    return dataclasses.replace(case, shape=shape)


def model_case(op: Op, model: str, tokens: int = 8192, **fields: object) -> Case:
    """A case of `op` at the sizes of one of `MODELS`."""
    features, hidden, k, experts = MODELS[model]
    expanded = 2 * tokens * k * experts * max(features, hidden)
    if "tokamax" in op.expressions and expanded > LARGEST_EXPANDED_BYTES:
        reason = f"lax.ragged_dot expands its rows to arrays of {expanded / 2**30:.0f} GiB each"
        fields["skipped"] = dict(xla=reason)
    return Case(
        op,
        (tokens, features, hidden),
        label=f"{k} of {experts} {model}",
        sizes=dict(k=k, experts=experts),
        reference="reference",
        # Tuning the expanded products of `lax.ragged_dot` would take longer than the whole run.
        untuned=("xla",) if "tokamax" in op.expressions else (),
        **fields,
    )


def _case(op: Op, model: str, tokens: int, rivals: tuple[str, ...], *targets: Target) -> Case:
    """A training step, or with few tokens a decoding step."""
    if tokens > 64:
        fields = dict(only="train", in_turns=True)
        targets += (train("speedup", 1, "triton"), train("memory", 1.1, "triton"))
    else:
        fields = dict(only="forward", copies=3)
        targets += (Target("forward", "speedup", TIE, "triton"),)
    providers, options = ("jaxfused", "triton", *rivals), dict(k=MODELS[model][2])
    return model_case(
        op, model, tokens, providers=providers, options=options, targets=targets, **fields
    )


def _variant(case: Case, label: str, **options: object) -> Case:
    return dataclasses.replace(case, label=f"{case.label} {label}", options=case.options | options)


def _cases(op: Op) -> Iterator[Case]:
    case = functools.partial(_case, op)
    rivals = ("floor", "xla", "tokamax", "torch.compile")
    beats_sonic = train("time", 0.95, "sonicmoe")
    beats_tokamax = train("speedup", 2, "tokamax"), train("memory", 0.5, "tokamax")
    near_floor = train("time", 1.3, "floor"), train("speedup", 1, "best peer")

    every = (*rivals, "sonicmoe", "pallas_triton")
    even = case(QWEN3, 8192, every, beats_sonic, train("ms", 4.4), *beats_tokamax)
    yield even
    yield case(QWEN3, 32_768, ("floor", "sonicmoe"), beats_sonic)
    yield case("OLMoE", 8192, (*rivals, "sonicmoe"), beats_sonic, *near_floor)
    yield case("fine-grained", 32_768, ("floor", "sonicmoe"), beats_sonic)
    uneven = case(QWEN3, 8192, ("tokamax",), train("time", 1.15, even.name))
    yield _variant(uneven, "skewed", skewed=True)
    ahead = train("speedup", 1, "torch.compile")
    yield case("Mixtral", 8192, rivals, train("time", 1.03, "floor"), ahead)
    for model in (GPT_OSS, "DeepSeek-V2-Lite", "Qwen1.5-MoE"):
        yield case(model, 8192, rivals, *near_floor)
    for tokens in (1, 8, 64):
        yield case(QWEN3, tokens, ("xla", "tokamax"), Target("forward", "ceiling", 0.8))

    for label, options in LAYOUTS.items():
        as_plain = case(GPT_OSS, 8192, ("plainest",), train("time", 1.05, "plainest"))
        yield _variant(as_plain, label, **options)
    for tokens, label in ((1, "as stored"), (64, "as stored"), (8, "transposed halves")):
        as_plain = case(GPT_OSS, tokens, ("plainest",), Target("forward", "time", 1.05, "plainest"))
        yield _variant(as_plain, label, **LAYOUTS[label])


LAYER = Op(
    "mixture_of_experts",
    expressions=dict(
        xla=functools.partial(_plain, provider="xla"),
        tokamax=functools.partial(_plain, provider="tokamax"),
        reference=_reference,
        torch=_torch_layer,
        sonicmoe=sonic_moe.layer,
    ),
    cases=_cases,
    note=(
        "Shapes are tokens x features x hidden, and the router is included. The floor is a batched "
        "dense layer on evenly shared rows. Up to 64 tokens are a decoding step, without gradients."
    ),
    suite="experts",
    floor_bytes=_floor_bytes,
    function=_ours,
    operands=_operands,
    cotangents=like_tokens,
    stand_ins=dict(floor=_floor, plainest=_plainest),
    layouts=dict(sonicmoe=sonic_moe.layout),
    shrink=_shrink,
    tied_rows=0.002,  # A near tie may route a token elsewhere.
)
