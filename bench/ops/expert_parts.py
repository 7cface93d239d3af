"""The expert layer's parts as ops of their own, on the plan of a random routing."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator

import numpy as np

from bench import noise
from bench.case import Case, Job, Op, Operand, Target
from bench.lazy import Tensor, jax, jaxfused
from bench.ops.common import ceiling, passes, speedup
from bench.ops.experts import (
    LAYER,
    QWEN3,
    even_rows,
    like_tokens,
    matrices,
    model_case,
    plain_experts,
)


def _plan_field(name: str, tokens: int, k: int, experts: int) -> np.ndarray:
    scores = noise.scramble(np.arange(tokens * experts, dtype=np.int32), 5)
    indices = scores.reshape(tokens, experts).argsort()[:, :k].ravel()
    order = indices.argsort(kind="stable")
    sizes = np.bincount(indices, minlength=experts)
    return dict(group_sizes=sizes, order=order, inverse_order=order.argsort())[name].astype(
        np.int32
    )


def _plan(case: Case) -> dict[str, Operand]:
    field = functools.partial(_plan_field, tokens=case.shape[0], **case.sizes)
    rows = case.shape[0] * case.sizes["k"]
    lengths = dict(group_sizes=case.sizes["experts"], order=rows, inverse_order=rows)
    return {
        name: Operand((length,), "int32", given=functools.partial(field, name))
        for name, length in lengths.items()
    }


def _rows(case: Case, axis: int = 1) -> Operand:
    return Operand((case.shape[0] * case.sizes["k"], case.shape[axis]), differentiated=True)


def _ragged_operands(case: Case) -> dict[str, Operand]:
    rhs = matrices(case.sizes["experts"], *case.shape[1:])
    return dict(x=_rows(case), rhs=rhs, group_sizes=_plan(case)["group_sizes"])


def _dispatch_operands(case: Case) -> dict[str, Operand]:
    return dict(x=Operand(case.shape[:2], differentiated=True), **_plan(case))


def _combine_operands(case: Case) -> dict[str, Operand]:
    weights = Operand((case.shape[0], case.sizes["k"]), "float32", differentiated=True)
    return dict(x=_rows(case), weights=weights, **_plan(case))


def _like_rows(axis: int, case: Case) -> tuple[Operand, ...]:
    return (_rows(case, axis),)


def _ragged_dot(provider: str, x: jax.Array, rhs: jax.Array, group_sizes: jax.Array) -> jax.Array:
    return plain_experts.RAGGED_DOTS[provider](x, rhs, group_sizes)


def _batched_dot(x: jax.Array, rhs: jax.Array, group_sizes: jax.Array) -> jax.Array:
    return x.reshape(len(rhs), -1, x.shape[1]) @ rhs


def _batched_cotangents(case: Case) -> tuple[Operand, ...]:
    return (even_rows(case, case.shape[2]),)


def _floor(case: Case, direction: str) -> Job:
    fields = dict(name="batched_dot", expressions=dict(xla=_batched_dot))
    op = dataclasses.replace(case.op, cotangents=_batched_cotangents, **fields)
    return Job(dataclasses.replace(case, op=op), "xla", direction)


def _torch_ragged_dot(x: Tensor, rhs: Tensor, group_sizes: Tensor) -> tuple[Tensor]:
    import torch

    return (torch._grouped_mm(x, rhs, offs=group_sizes.cumsum(0).int()),)


def _our_dispatch(x: jax.Array, implementation: str | None, **plan: jax.Array) -> jax.Array:
    return jaxfused.dispatch(x, jaxfused.DispatchPlan(**plan), implementation=implementation)


def _our_combine(
    x: jax.Array, weights: jax.Array, implementation: str | None, **plan: jax.Array
) -> jax.Array:
    return jaxfused.combine(
        x, weights, jaxfused.DispatchPlan(**plan), implementation=implementation
    )


def _dispatch(dtype: str, x: jax.Array, **plan: jax.Array) -> jax.Array:
    return x.astype(dtype)[plan["order"] // (len(plan["order"]) // len(x))]


def _combine(dtype: str, x: jax.Array, weights: jax.Array, **plan: jax.Array) -> jax.Array:
    return plain_experts.combine(x.astype(dtype), weights, plan["inverse_order"])


def _cases(rivals: tuple[str, ...], targets: tuple[Target, ...], op: Op) -> Iterator[Case]:
    providers = ("jaxfused", "xla", "triton", "pallas_triton", *rivals)
    yield model_case(op, QWEN3, providers=providers, targets=targets, copies=3)


RAGGED_DOT = Op(
    "ragged_dot",
    expressions=dict(
        xla=functools.partial(_ragged_dot, "xla"),
        tokamax=functools.partial(_ragged_dot, "tokamax"),
        reference=functools.partial(_ragged_dot, "reference"),
        torch=_torch_ragged_dot,
    ),
    cases=functools.partial(
        _cases,
        ("floor", "tokamax", "torch.compile"),
        speedup(1, 1, "tokamax")
        + speedup(1 / 1.05, 1 / 1.05, "torch.compile")
        + speedup(1, 1, "triton"),
    ),
    note="The layer's up projection. The floor is a batched product on evenly shared rows.",
    suite="experts",
    operands=_ragged_operands,
    cotangents=functools.partial(_like_rows, 2),
    stand_ins=dict(floor=_floor),
    shrink=LAYER.shrink,
    tied_rows=LAYER.tied_rows,
)
DISPATCH = dataclasses.replace(
    RAGGED_DOT,
    name="dispatch",
    expressions=dict(
        xla=functools.partial(_dispatch, "bfloat16"),
        reference=functools.partial(_dispatch, "float32"),
    ),
    cases=functools.partial(_cases, (), ceiling(0.9, 0.9)),
    note="Each direction passes once over the tokens and once over their 8 copies.",
    floor_bytes=passes(x=(9, 9)),
    function=_our_dispatch,
    operands=_dispatch_operands,
    cotangents=functools.partial(_like_rows, 1),
)
COMBINE = dataclasses.replace(
    DISPATCH,
    name="combine",
    expressions=dict(
        xla=functools.partial(_combine, "bfloat16"),
        reference=functools.partial(_combine, "float32"),
    ),
    note="It passes as `dispatch` does, and the gradient of the weights reads the rows again.",
    floor_bytes=passes(x=(1 + 1 / 8, 2 + 1 / 8)),
    function=_our_combine,
    operands=_combine_operands,
    cotangents=like_tokens,
)
