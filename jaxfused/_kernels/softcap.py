"""Scaled logits under the soft cap `cap * tanh(logits / cap)`."""

import math

import jax
import jax.numpy as jnp

from jaxfused._kernels.language import Tile
from jaxfused._kernels.tiles.machine import FAST_EXP2, FAST_RECIPROCAL, ROUNDED_PRODUCT, Arithmetic
from jaxfused._kernels.types import Scalar

_MOST_FAST_CAP = 256  # The cap multiplies the fast tanh's error.


def capped(
    tile: Tile | Arithmetic, x: jax.Array, cap: float | None, scale: Scalar | None = None
) -> tuple[jax.Array, Scalar]:
    """The capped logits `x * scale`, and the slope of the cap."""
    if cap is None:
        return x if scale is None else tile.instruction(ROUNDED_PRODUCT, x, scale), 1
    scale = 1 if scale is None else scale
    if tile.call.main.dtype.itemsize == 2 and cap <= _MOST_FAST_CAP:
        # This tanh is within 3e-7, in a third of the library's instructions. The hardware's own is
        # only within 5e-4.
        exp = tile.instruction(FAST_EXP2, x * (scale * (2 * math.log2(math.e) / cap)))
        half_gap = tile.instruction(FAST_RECIPROCAL, exp + 1)  # (1 - tanh) / 2
        return cap - 2 * cap * half_gap, 4 * (half_gap - half_gap * half_gap)
    tanh = jnp.tanh(x * (scale / cap))
    return tile.instruction(ROUNDED_PRODUCT, cap, tanh), 1 - tanh * tanh
