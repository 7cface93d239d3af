"""RMSNorm, alone and after the residual sum."""

from __future__ import annotations

import functools
import logging
from collections.abc import Iterator

from bench.case import Case, Op, Operand, like_x, only_x
from bench.lazy import Tensor, jax, jnp
from bench.ops.common import MAIN, TIES_XLA, ceiling, middle_axes, passes, rows_of

EPSILON = 1e-6
# Liger's offset, casting in float32 throughout, and no writing over the cotangent.
LIGER_OPTIONS = (EPSILON, 0.0, "gemma", False)


def _rms_norm(x: jax.Array, scale: jax.Array, axis: int = -1) -> jax.Array:
    wide = x.astype(jnp.float32)
    scale = scale.astype(jnp.float32).reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))
    inverse = jax.lax.rsqrt(jnp.mean(wide**2, axis, keepdims=True) + EPSILON)
    return (wide * inverse * scale).astype(x.dtype)


def _add_rms_norm(x: jax.Array, residual: jax.Array, scale: jax.Array) -> tuple[jax.Array, ...]:
    total = x + residual
    return _rms_norm(total, scale), total


def tokamax_norm(
    x: jax.Array, scale: jax.Array, bias: jax.Array | None = None, *, subtract_mean: bool
) -> jax.Array:
    import tokamax

    logging.getLogger("absl").setLevel(logging.ERROR)  # It warns of every shape not in its table.
    return tokamax.layer_norm(
        x, scale, bias, epsilon=EPSILON, subtract_mean=subtract_mean, implementation="triton"
    )


def _torch_rms_norm(x: Tensor, scale: Tensor) -> tuple[Tensor]:
    import torch

    return (torch.nn.functional.rms_norm(x, scale.shape, scale, EPSILON),)


def _torch_add_rms_norm(x: Tensor, residual: Tensor, scale: Tensor) -> tuple[Tensor, ...]:
    total = x + residual
    return (*_torch_rms_norm(total, scale), total)


def _liger_rms_norm(x: Tensor, scale: Tensor) -> tuple[Tensor]:
    from liger_kernel import ops

    return (ops.LigerRMSNormFunction.apply(x, scale, *LIGER_OPTIONS, None),)


def _liger_add_rms_norm(x: Tensor, residual: Tensor, scale: Tensor) -> tuple[Tensor, ...]:
    from liger_kernel import ops

    return ops.LigerFusedAddRMSNormFunction.apply(x, residual, scale, *LIGER_OPTIONS)


def scale_of(width: int, dtype: str) -> Operand:
    return Operand((width,), dtype, differentiated=True, mean=1.0, deviation=0.1)


def with_scale(case: Case) -> dict[str, Operand]:
    return only_x(case) | {"scale": scale_of(case.shape[case.axis], case.dtype)}


def with_residual(case: Case) -> dict[str, Operand]:
    # Its gradient is the very array that x gets. Returning it twice would time a copy.
    return only_x(case) | {"residual": Operand(case.shape, case.dtype)} | with_scale(case)


def twice_like_x(case: Case) -> tuple[Operand, ...]:
    return 2 * like_x(case)


def _rms_norm_cases(op: Op) -> Iterator[Case]:
    for width in (128, 768, 2880, 4096, 7168, 16384):
        targets = ceiling(0.95, 0.9 if width <= 8192 else 0.85)
        yield Case(op, rows_of(width), targets=targets, cold=width == 7168, **MAIN)
    yield Case(op, rows_of(5120), targets=ceiling(0.95, 0.9))
    yield Case(op, rows_of(2048, 4), "float32", targets=ceiling(0.95, 0.9))
    # Flax keeps its parameters in float32, whatever the activations are.
    for width in (3584, 4096, 6144):
        scale = dict(scale=scale_of(width, "float32"))
        targets = ceiling(0.95, 0.9)
        yield Case(op, rows_of(width), label="float32 scale", extras=scale, targets=targets)
    for width in (12288, 32768):
        yield Case(op, rows_of(width), targets=ceiling(0.95, 0.85))
    yield Case(op, rows_of(1025), targets=ceiling(0.75, 0.75))
    for width in (8193, 20001, 65536):
        yield Case(op, rows_of(width), targets=ceiling(0.85, 0.8))
    for shape in ((1, 4096), (32, 4096), (2048, 1024)):
        yield Case(op, shape, targets=TIES_XLA)
    yield from middle_axes(op)


def _add_rms_norm_cases(op: Op) -> Iterator[Case]:
    yield Case(op, rows_of(4096), targets=ceiling(0.95, 0.9), cold=True, **MAIN)
    yield Case(op, rows_of(2880), targets=ceiling(0.95, 0.9))
    yield Case(op, (32, 4096), targets=TIES_XLA)


RMS_NORM = Op(
    "rms_norm",
    expressions=dict(
        xla=_rms_norm,
        tokamax=functools.partial(tokamax_norm, subtract_mean=False),
        torch=_torch_rms_norm,
        liger=_liger_rms_norm,
    ),
    cases=_rms_norm_cases,
    floor_bytes=passes(x=(2, 3)),
    operands=with_scale,
    note="2 + 3 passes.",
    chart={"rms_norm 32768x4096": "RMSNorm, width 4,096"},
)
ADD_RMS_NORM = Op(
    "add_rms_norm",
    expressions=dict(xla=_add_rms_norm, torch=_torch_add_rms_norm, liger=_liger_add_rms_norm),
    cases=_add_rms_norm_cases,
    floor_bytes=passes(x=(4, 4)),
    operands=with_residual,
    cotangents=twice_like_x,
    note="4 + 4 passes.",
    chart={"add_rms_norm 32768x4096": "add + RMSNorm, width 4,096"},
)
