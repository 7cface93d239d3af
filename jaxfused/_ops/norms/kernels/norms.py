"""The kernels of RMSNorm and LayerNorm, with or without a residual.

LayerNorm takes the mean first, and then the variance of the centred values. The mean is rounded,
so the centred values have a small mean of their own, the `drift`. That is taken out too, or
`10000 + x` would lose 13 bits. `inverse` is the reciprocal of the standard deviation. LayerNorm
saves these three, so that its backward kernel has one reduction instead of two in a chain.

`unit` is the normalised value before the weights. The backward kernel makes all gradients at once.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxfused._kernels.call import Arrays, RowCall
from jaxfused._kernels.language import Chunk, Terms, Tile, Values
from jaxfused._kernels.row import unfused
from jaxfused._kernels.tiles.grid import row_kernel
from jaxfused._kernels.tiles.summing import for_gradients
from jaxfused._kernels.tiles.tiling import SHORT, VECTOR, Tiling, clusters_from, for_normalising

_CLUSTERS_FROM = 8192  # From this many columns, a row and its weights crowd the registers.
_LINE = 64  # The columns of a cache line. One block can hold a row that is whole lines.


def scaled(tile: Tile, chunk: Chunk, values: jax.Array, offset: float) -> jax.Array:
    if not tile.has("scale"):
        return values
    return values * (chunk.load("scale") + offset if offset else chunk.load("scale"))


def means(tile: Tile, terms: Terms) -> Values:
    return [total * (1 / tile.width) for total in tile.sums(terms)]


def inverse_deviation(square: jax.Array, drift: jax.Array, epsilon: float) -> jax.Array:
    variance = square - drift * drift
    return lax.rsqrt(jnp.where(variance < 0, 0, variance) + epsilon)


def forward(tile: Tile, centres: bool, epsilon: float, scale_offset: float, **_: object) -> None:
    def x(chunk: Chunk) -> jax.Array:
        if not tile.has("residual"):
            return chunk.load("x")
        # What is normalised is the sum as it is stored, rounding included.
        stored = tile.call.results["sum"].dtype
        return (chunk.load("x") + chunk.load("residual")).astype(stored).astype(jnp.float32)

    def centred_and_squared(chunk: Chunk) -> Values:
        centred = x(chunk) - mean
        return [centred, centred * centred]

    if centres:
        mean = unfused(means(tile, lambda chunk: [x(chunk)])[0])
        drift, square = means(tile, centred_and_squared)
        inverse = inverse_deviation(square, drift, epsilon)
    else:
        [square] = means(tile, lambda chunk: [x(chunk) * x(chunk)])
        inverse = lax.rsqrt(square + epsilon)

    def results(chunk: Chunk) -> Arrays:
        unit = (x(chunk) - mean) * inverse - drift * inverse if centres else x(chunk) * inverse
        y = scaled(tile, chunk, unit, scale_offset)
        return {"y": y + chunk.load("bias") if tile.has("bias") else y, "sum": x(chunk)}

    tile.store(results)
    if tile.has("mean"):
        tile.store_per_row(mean=mean, drift=drift, inverse=inverse)


def backward(tile: Tile, centres: bool, epsilon: float, scale_offset: float, **_: object) -> None:
    def dunit(chunk: Chunk) -> jax.Array:
        return scaled(tile, chunk, chunk.load("dy"), scale_offset)

    def unit(chunk: Chunk) -> jax.Array:
        x = chunk.load("x")
        return (x - mean) * inverse - drift * inverse if centres else x * inverse

    def terms(chunk: Chunk) -> Values:
        if tile.has("dsum"):
            chunk.load("dsum")  # Asked for now, it arrives during the reduction.
        if centres:
            return [dunit(chunk), unit(chunk) * dunit(chunk)]
        return [chunk.load("x") * chunk.load("x"), chunk.load("x") * dunit(chunk)]

    if centres:
        mean, drift, inverse = map(tile.load, ("mean", "drift", "inverse"))
        dmean, along_unit = means(tile, terms)
    else:
        square, product = means(tile, terms)
        inverse = lax.rsqrt(square + epsilon)
        along_unit = product * inverse

    def results(chunk: Chunk) -> Arrays:
        dx = inverse * (
            (dunit(chunk) - dmean if centres else dunit(chunk)) - unit(chunk) * along_unit
        )
        dx = dx + chunk.load("dsum") if tile.has("dsum") else dx
        dy = chunk.load("dy")
        return {"dx": dx, "dresidual": dx, "dscale": dy * unit(chunk), "dbias": dy}

    tile.store(results)


def _forward_tiling(call: RowCall) -> Tiling:
    return for_normalising(call, weighted="scale" in call.operands, busy=call.options["centres"])


def _forward_clusters_from(call: RowCall) -> int:
    if not call.options["centres"]:
        return clusters_from(call, _CLUSTERS_FROM + 1)
    # A block's few threads are too slow at three passes to spend any on padding.
    return call.card.most_held + 1 if call.width % SHORT else clusters_from(call, _CLUSTERS_FROM)


def _backward_clusters_from(call: RowCall) -> int:
    """The width from which the sums and two tiles outgrow the registers.

    It is lower for rows that cannot be loaded as vectors.
    """
    if call.card.summing_blocks_from < _CLUSTERS_FROM and call.width % _LINE == 0:
        return call.card.summing_blocks_from
    light = call.main.dtype.itemsize == 2 and len(call.sums.names) < 2
    return _CLUSTERS_FROM * 3 // 2 if light and call.width % VECTOR == 0 else _CLUSTERS_FROM


def _is_tiny(call: RowCall) -> bool:
    """Whether starting the kernel takes most of its time, as in decoding. Pallas starts sooner."""
    return call.rows < call.card.multiprocessors and call.width <= _CLUSTERS_FROM


FORWARD = row_kernel(forward, _forward_tiling, _forward_clusters_from, prefers_pallas=_is_tiny)
BACKWARD = row_kernel(
    backward,
    lambda call: for_gradients(call, held=3 if "dsum" in call.operands else 2),
    _backward_clusters_from,
)
