"""The query and key norm, with the rotary embedding that follows it."""

from __future__ import annotations

from collections.abc import Iterator

from bench.case import Case, Op, Operand
from bench.lazy import Tensor, jax, jnp
from bench.ops.common import ceiling, passes
from bench.ops.rms_norm import EPSILON, with_scale


def rms_norm_rope(
    x: jax.Array, scale: jax.Array, cos: jax.Array, sin: jax.Array, interleaved: bool = False
) -> jax.Array:
    """In plain JAX."""
    wide = x.astype(jnp.float32)
    wide = wide * jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + EPSILON) * scale
    # Slices with a stride would make the gradient a scatter.
    pairs, axis = ((-1, 2), -1) if interleaved else ((2, -1), -2)
    a, b = jnp.unstack(wide.reshape(*x.shape[:-1], *pairs), axis=axis)
    rotated = jnp.stack([a * cos - b * sin, b * cos + a * sin], axis)
    return rotated.reshape(x.shape).astype(x.dtype)


def _torch_rms_norm_rope(
    x: Tensor, scale: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> tuple[Tensor]:
    import torch

    wide = x.float()
    wide = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + EPSILON) * scale
    a, b = wide.unflatten(-1, (-1, 2)).unbind(-1) if interleaved else wide.chunk(2, -1)
    halves = (a * cos - b * sin, b * cos + a * sin)
    rotated = torch.stack(halves, -1).flatten(-2) if interleaved else torch.cat(halves, -1)
    return (rotated.to(x.dtype),)


def _operands(case: Case) -> dict[str, Operand]:
    _, positions, _, features = case.shape
    table = Operand((1, positions, 1, features // 2), "float32", deviation=0.7)
    return with_scale(case) | {"cos": table, "sin": table}


def _cases(op: Op) -> Iterator[Case]:
    common = dict(targets=ceiling(0.93, 0.88), peers=True)
    for shape in ((16, 4096, 32, 64), (16, 2048, 32, 128), (14, 3000, 12, 256)):
        main = shape[-1] == 128
        yield Case(op, shape, triton=main, cold=main, **common)
    for shape in ((25, 2048, 40, 64), (18, 2048, 28, 128), (16, 4096, 8, 256)):
        yield Case(op, shape, label="interleaved", options=dict(interleaved=True), **common)


RMS_NORM_ROPE = Op(
    "rms_norm_rope",
    expressions=dict(xla=rms_norm_rope, torch=_torch_rms_norm_rope),
    cases=_cases,
    floor_bytes=passes(x=(2, 3), cos=(1, 1), sin=(1, 1)),
    operands=_operands,
    note=(
        "2 + 3 passes, and the tables once each way. Shapes are batch x positions x heads x "
        "features. `cos` and `sin` are float32, a row for each position, and get no gradient."
    ),
    chart={"rms_norm_rope 16x2048x32x128": "RMSNorm + rotation, heads of 128"},
)
