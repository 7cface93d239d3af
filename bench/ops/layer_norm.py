"""LayerNorm, alone and after the residual sum."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator

from bench.case import Case, Op, Operand, only_x
from bench.lazy import Tensor, jax, jnp
from bench.ops.common import BEATS_PEERS, MAIN, NEVER_SLOWER, ceiling, passes, rows_of
from bench.ops.rms_norm import EPSILON, scale_of, tokamax_norm, twice_like_x, with_residual

TARGETS = ceiling(0.95, 0.9) + NEVER_SLOWER + BEATS_PEERS


def _layer_norm(x: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    centred = wide - wide.mean(-1, keepdims=True)
    inverse = jax.lax.rsqrt(jnp.mean(centred**2, -1, keepdims=True) + EPSILON)
    return (centred * inverse * scale + bias).astype(x.dtype)


def _torch_layer_norm(x: Tensor, scale: Tensor, bias: Tensor) -> tuple[Tensor]:
    import torch

    return (torch.nn.functional.layer_norm(x, scale.shape, scale, bias, EPSILON),)


def _liger_layer_norm(x: Tensor, scale: Tensor, bias: Tensor) -> tuple[Tensor]:
    from liger_kernel import ops

    return (ops.LigerLayerNormFunction.apply(x, scale, bias, EPSILON),)


_tokamax_layer_norm = functools.partial(tokamax_norm, subtract_mean=True)


def _after_sum(
    norm: Callable[..., jax.Array], x: jax.Array, residual: jax.Array, **weights: jax.Array
) -> tuple[jax.Array, jax.Array]:
    total = x + residual
    return norm(total, **weights), total


def _torch_add_layer_norm(
    x: Tensor, residual: Tensor, scale: Tensor, bias: Tensor
) -> tuple[Tensor, ...]:
    total = x + residual
    return (*_torch_layer_norm(total, scale, bias), total)


def _liger_add_layer_norm(
    x: Tensor, residual: Tensor, scale: Tensor, bias: Tensor
) -> tuple[Tensor, ...]:
    total = x + residual
    return (*_liger_layer_norm(total, scale, bias), total)


def _weights(width: int, dtype: str) -> dict[str, Operand]:
    scale = scale_of(width, dtype)
    return {"scale": scale, "bias": dataclasses.replace(scale, mean=0.0)}


def _operands(case: Case) -> dict[str, Operand]:
    return only_x(case) | _weights(case.shape[-1], case.dtype)


def _add_operands(case: Case) -> dict[str, Operand]:
    return with_residual(case) | _weights(case.shape[-1], case.dtype)


def _cases(op: Op) -> Iterator[Case]:
    for width in (768, 4096):
        yield Case(op, rows_of(width), targets=TARGETS, cold=width == 768, **MAIN)
    for width in (256, 1600, 10248, 16384):
        yield Case(op, rows_of(width), targets=TARGETS, peers=True)
    # Flax keeps its parameters in float32, whatever the activations are.
    for width in (1152, 5120):
        weights = _weights(width, "float32")
        yield Case(op, rows_of(width), label="float32 weights", extras=weights, targets=TARGETS)


def _add_cases(op: Op) -> Iterator[Case]:
    yield Case(op, rows_of(2560), targets=TARGETS, **MAIN)
    for width in (640, 16384):
        yield Case(op, rows_of(width), targets=TARGETS, peers=True)


LAYER_NORM = Op(
    "layer_norm",
    expressions=dict(
        xla=_layer_norm,
        tokamax=_tokamax_layer_norm,
        torch=_torch_layer_norm,
        liger=_liger_layer_norm,
    ),
    cases=_cases,
    floor_bytes=passes(x=(2, 3)),
    operands=_operands,
    note="2 + 3 passes. XLA takes the variance of the centred values, as jaxfused does.",
    chart={"layer_norm 174762x768": "LayerNorm, width 768"},
)
ADD_LAYER_NORM = Op(
    "add_layer_norm",
    expressions=dict(
        xla=functools.partial(_after_sum, _layer_norm),
        tokamax=functools.partial(_after_sum, _tokamax_layer_norm),
        torch=_torch_add_layer_norm,
        liger=_liger_add_layer_norm,
    ),
    cases=_add_cases,
    floor_bytes=passes(x=(4, 4)),
    operands=_add_operands,
    cotangents=twice_like_x,
    note="4 + 4 passes. tokamax and Liger have no such kernel, so their norm follows a plain sum.",
)
