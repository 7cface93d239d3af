"""RMSNorm, with or without a residual. Backward makes both gradients in one pass."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxfused._kernels.call import Arrays


def _scaled(tile: Any, chunk: Any, values: jax.Array, offset: float) -> jax.Array:
    if not tile.has("scale"):
        return values
    return values * (chunk.load("scale") + offset if offset else chunk.load("scale"))


def forward(tile: Any, adds: bool, epsilon: float, scale_offset: float, dtype: Any) -> None:
    def x(chunk: Any) -> jax.Array:
        if not adds:
            return chunk.load("x")
        # What is normalised is the sum as it is stored, rounding included.
        stored = tile.call.results["sum"].dtype
        return (chunk.load("x") + chunk.load("residual")).astype(stored).astype(jnp.float32)

    [squares] = tile.sums(lambda chunk: [x(chunk) * x(chunk)])
    inverse_rms = lax.rsqrt(squares * (1 / tile.width) + epsilon)

    def results(chunk: Any) -> Arrays:
        return {"y": _scaled(tile, chunk, x(chunk) * inverse_rms, scale_offset), "sum": x(chunk)}

    tile.store(results)


def backward(tile: Any, adds: bool, epsilon: float, scale_offset: float, **_: Any) -> None:
    def dunit(chunk: Any) -> jax.Array:
        return _scaled(tile, chunk, chunk.load("dy"), scale_offset)

    def terms(chunk: Any) -> list[jax.Array]:
        x = chunk.load("x")
        if adds:
            chunk.load("dsum")  # Asked for now, it arrives during the reduction.
        return [x * x, x * dunit(chunk)]

    squares, products = tile.sums(terms)
    inverse_rms = lax.rsqrt(squares * (1 / tile.width) + epsilon)
    radial = products * (1 / tile.width) * inverse_rms

    def results(chunk: Any) -> Arrays:
        unit = chunk.load("x") * inverse_rms
        dx = inverse_rms * (dunit(chunk) - unit * radial)
        dx = dx + chunk.load("dsum") if adds else dx
        return {"dx": dx, "dresidual": dx, "dscale": chunk.load("dy") * unit}

    tile.store(results)
