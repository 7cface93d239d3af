"""One device's share of an expert layer whose experts and tokens are split over eight devices."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from bench.case import Case, Op, Operand
from bench.lazy import jax, jnp
from bench.ops.common import train
from bench.ops.experts import LAYER, QWEN3, like_tokens, matrices, model_case, plain_experts

DEVICES = 8


def first_share(x: jax.Array, in_shard_map: bool, **arrays: jax.Array) -> jax.Array:
    """Run the first device's op, with a reshape in place of each collective.

    Every row of the op's tokens holds one token of each device, so that gathering them is free.
    """
    from jaxfused._dispatch.apply import apply
    from jaxfused._ops import checks
    from jaxfused._ops.experts import gating, layout, ops, rounds, split

    class Alone(split.Split):
        def gathered(self, arrays: dict[str, jax.Array]) -> dict[str, jax.Array]:
            return {n: a.reshape(len(x), -1) if self.moves(n) else a for n, a in arrays.items()}

        def sent_back(self, results: dict[str, jax.Array]) -> dict[str, jax.Array]:
            own = len(x) // DEVICES
            return {n: a.reshape(own, -1) if self.moves(n) else a for n, a in results.items()}

    alone, k = Alone((("experts", DEVICES),), ("experts",)), arrays["indices"].shape[1]
    saved_slots = rounds.slots_with_margin(k, 1) if in_shard_map else k
    middle = gating.traced(lambda gate, up: jax.nn.silu(gate) * up, 2, 1, jnp.dtype("float32"))
    op = ops.Layer(1, layout.Layout(True), x.dtype, alone, saved_slots, checks.precision(), middle)
    mesh, spec = jax.sharding.Mesh(jax.devices()[:1], ("experts",)), jax.P("experts")

    @jax.shard_map(mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    def on_the_device(x: jax.Array, arrays: dict[str, jax.Array]) -> jax.Array:
        return apply(op, None, **alone.sent_back({"x": x} | arrays))["y"].reshape(x.shape)

    return on_the_device(x, arrays)


def _reference(x: jax.Array, in_shard_map: bool, **arrays: jax.Array) -> jax.Array:
    return plain_experts.every_expert_in_float32(x, **arrays)


def _operands(case: Case) -> dict[str, Operand]:
    tokens, features, hidden = case.shape
    k, experts = case.sizes["k"], case.sizes["experts"]
    return {
        "x": Operand((tokens, features), differentiated=True),
        "weights": Operand((tokens, k), "float32", True, mean=1 / k, deviation=0.2 / k),
        "indices": Operand((tokens, k), "int32", high=experts),
        **dict.fromkeys(("gate", "up"), matrices(experts // DEVICES, features, hidden)),
        "down": matrices(experts // DEVICES, hidden, features),
    }


def _cases(op: Op) -> Iterator[Case]:
    on_one_device = model_case(LAYER, QWEN3).name
    targets = train("time", 1.3, on_one_device), train("memory", 2, on_one_device)
    fields = dict(providers=("jaxfused",), only="train", in_turns=True, targets=targets)
    for label, in_shard_map in (("under a mesh", False), ("with axis_name", True)):
        case = model_case(op, QWEN3, DEVICES * 8192, options=dict(in_shard_map=in_shard_map))
        yield dataclasses.replace(case, label=f"1/{DEVICES} of {QWEN3} {label}", **fields)


EXPERT_SHARE = Op(
    "expert_share",
    expressions=dict(reference=_reference),
    cases=_cases,
    note=(
        "What one of eight devices runs between its collectives: the gathered tokens of all eight, "
        "on an eighth of the experts. The router is not included."
    ),
    suite="experts",
    function=first_share,
    operands=_operands,
    cotangents=like_tokens,
    shrink=LAYER.shrink,
)
