"""The soft cap on logits, `cap * tanh(logits / cap)`."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxfused._kernels.tiles.machine import FAST_RECIPROCAL
from jaxfused._kernels.tiles.tile import Tile


def capped(tile: Tile, logits: jax.Array, cap: float | None) -> tuple[jax.Array, Any]:
    """The capped logits, and the slope of the cap."""
    if cap is None:
        return logits, 1
    if tile.call.main.dtype.itemsize == 2:
        # Within 3e-7, in a third of the instructions. The hardware's tanh is only within 5e-4.
        exp = tile.exp(logits * (2 / cap), cheap=True)
        tanh = 1 - 2 * tile.rows.machine.instruction(FAST_RECIPROCAL, exp + 1)
    else:
        tanh = jnp.tanh(logits * (1 / cap))
    return cap * tanh, 1 - tanh * tanh
