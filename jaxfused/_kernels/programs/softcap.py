"""The soft cap on logits, `cap * tanh(logits / cap)`."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxfused._kernels.tiles.machine import FAST_EXP2, FAST_RECIPROCAL
from jaxfused._kernels.tiles.tile import Tile


def capped(tile: Tile, x: jax.Array, cap: float | None, scale: Any = 1) -> tuple[jax.Array, Any]:
    """The capped logits `x * scale`, and the slope of the cap."""
    if cap is None:
        return x * scale, 1
    if tile.call.main.dtype.itemsize == 2:
        # Within 3e-7, in a third of the instructions. The hardware's tanh is only within 5e-4.
        fast = tile.rows.machine.instruction
        exp = fast(FAST_EXP2, x * (scale * (2 * math.log2(math.e) / cap)))
        tanh = 1 - 2 * fast(FAST_RECIPROCAL, exp + 1)
    else:
        tanh = jnp.tanh(x * (scale / cap))
    return cap * tanh, 1 - tanh * tanh
