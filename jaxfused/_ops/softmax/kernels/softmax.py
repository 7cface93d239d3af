"""The kernels of `softmax` and `log_softmax`.

The forward kernel reads one array of the input's size and writes one. The backward one reads two.
"""

import jax
import jax.numpy as jnp

from jaxfused._kernels.call import Arrays, RowCall
from jaxfused._kernels.language import Chunk, MaskedOperand, Tile
from jaxfused._kernels.tiles.grid import row_kernel
from jaxfused._kernels.tiles.tiling import SHORT, VECTOR, clusters_from, for_normalising


def _where_visible(tile: Tile, chunk: Chunk, values: jax.Array, fill: float) -> jax.Array:
    return jnp.where(chunk.load("where") != 0, values, fill) if tile.has("where") else values


def forward(tile: Tile, log: bool, approximate: bool) -> None:
    logits = MaskedOperand("x", where="where" if tile.has("where") else None)
    peak, total = tile.exp_sums(logits, cheap=approximate)
    # The peak is subtracted by itself: added to log(total), a large one would swallow it.
    normaliser = jnp.log(total) if log else 1 / total

    def results(chunk: Chunk) -> Arrays:
        shifted = tile.recall(logits, chunk) - peak
        y = shifted - normaliser if log else tile.exp(shifted, approximate) * normaliser
        return {"y": _where_visible(tile, chunk, y, -jnp.inf if log else 0)}

    tile.store(results)


def backward(tile: Tile, log: bool, approximate: bool) -> None:
    def dy(chunk: Chunk) -> jax.Array:
        return _where_visible(tile, chunk, chunk.load("dy"), 0)

    if log:
        [total] = tile.sums(lambda chunk: [dy(chunk)])
    else:
        # Rounded probabilities do not sum to 1, and a confident row's gradient is that gap.
        weighted, mass = tile.sums(lambda chunk: [chunk.load("y") * dy(chunk), chunk.load("y")])
        mean = weighted / mass

    def results(chunk: Chunk) -> Arrays:
        y = chunk.load("y")
        dx = dy(chunk) - tile.exp(y, approximate) * total if log else y * (dy(chunk) - mean)
        return {"dx": _where_visible(tile, chunk, dx, 0)}

    tile.store(results)


def _has_scattered_loads(call: RowCall) -> bool:
    """Whether the rows lie along a middle axis, or are short and have an odd width."""
    is_short_and_odd = call.width <= SHORT and call.width % VECTOR != 0
    return call.strided or is_short_and_odd


# Clusters take over where rows in registers leave room for too few programs.
FORWARD = row_kernel(
    forward,
    for_normalising,
    lambda call: clusters_from(call, 12289 if call.width % VECTOR else 16385),
    prefers_pallas=_has_scattered_loads,
)
BACKWARD = row_kernel(
    backward,
    lambda call: for_normalising(call, held=2),
    lambda call: 12289,
    prefers_pallas=_has_scattered_loads,
)
