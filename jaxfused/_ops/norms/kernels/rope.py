"""The kernels of RMSNorm with the rotary embedding, for heads that are held in registers.

The row is cut so that both features of a pair are in one thread: at the same place in two chunks,
or side by side in one. The rotation then takes no shuffle.
"""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxfused._kernels.call import Arrays, RowCall
from jaxfused._kernels.cards import WARP
from jaxfused._kernels.tiles import summing
from jaxfused._kernels.tiles.grid import row_kernel
from jaxfused._kernels.tiles.layout import Layout
from jaxfused._kernels.tiles.rows import RegisterChunk, below, iota
from jaxfused._kernels.tiles.tile import RegisterTile
from jaxfused._kernels.tiles.tiling import VECTOR, Tiling, clamp, next_power_of_two
from jaxfused._ops.norms.kernels.norms import means, scaled

_MOST_WIDTH = 2048
_MOST_CHUNKS = 8

Features = Callable[[RegisterChunk], jax.Array]


def _rotated(
    tile: RegisterTile, features: Features, interleaved: bool, backwards: bool
) -> Features:
    """`features`, rotated by the tables' angles, or `backwards` by their negatives."""
    tiling, pairs = tile.tiling, tile.call.width_of("cos")
    rotated = {}

    def rotate(a: jax.Array, b: jax.Array, first: int, count: int) -> tuple[jax.Array, jax.Array]:
        lanes = iota(a.shape[1])
        table = RegisterChunk(tile.rows, first + lanes, below(lanes, count, lanes.size))
        cos, sin = table.load("cos"), table.load("sin")
        if backwards:
            return a * cos + b * sin, b * cos - a * sin
        return a * cos - b * sin, b * cos + a * sin

    rotating = [
        (chunk, first, length)
        for chunk, (first, length) in zip(tile.chunks, tiling.cuts, strict=True)
        if first < 2 * pairs
    ]
    if interleaved:
        for chunk, first, length in rotating:
            values = jnp.broadcast_to(features(chunk), (tiling.rows, tiling.chunk))
            a, b = jnp.unstack(values.reshape(tiling.rows, -1, 2), axis=-1)
            a, b = rotate(a, b, first // 2, length // 2)
            rotated[chunk] = jnp.stack([a, b], -1).reshape(values.shape)
    else:
        half = len(rotating) // 2
        for number, (left, first, length) in enumerate(rotating[:half]):
            right, _, _ = rotating[half + number]
            rotated[left], rotated[right] = rotate(features(left), features(right), first, length)
    return lambda chunk: rotated[chunk] if chunk in rotated else features(chunk)


def forward(
    tile: RegisterTile, epsilon: float, scale_offset: float, interleaved: bool, **_: object
) -> None:
    def weighted(chunk: RegisterChunk) -> jax.Array:
        return scaled(tile, chunk, chunk.load("x"), scale_offset)

    # The norm is one factor for the whole row, so the rotation need not wait for it.
    y = _rotated(tile, weighted, interleaved, backwards=False)
    [square] = means(tile, lambda chunk: [chunk.load("x") * chunk.load("x")])
    inverse = lax.rsqrt(square + epsilon)
    tile.store(lambda chunk: {"y": y(chunk) * inverse})


def backward(
    tile: RegisterTile, epsilon: float, scale_offset: float, interleaved: bool, **_: object
) -> None:
    dy = _rotated(tile, lambda chunk: chunk.load("dy"), interleaved, backwards=True)

    def dunit(chunk: RegisterChunk) -> jax.Array:
        return scaled(tile, chunk, dy(chunk), scale_offset)

    def terms(chunk: RegisterChunk) -> list[jax.Array]:
        return [chunk.load("x") * chunk.load("x"), chunk.load("x") * dunit(chunk)]

    square, product = (total * (1 / tile.width) for total in tile.sums(terms))
    inverse = lax.rsqrt(square + epsilon)

    def results(chunk: RegisterChunk) -> Arrays:
        unit = chunk.load("x") * inverse
        return {
            "dx": inverse * (dunit(chunk) - unit * (product * inverse)),
            "dscale": dy(chunk) * unit,
        }

    tile.store(results)


def _tiling(call: RowCall) -> Tiling:
    """The tiling with the longest chunks that pad the row by no more than a quarter."""
    pairs = call.width_of("cos")
    stops = [0, *([] if call.options["interleaved"] else [pairs]), 2 * pairs, call.width]

    def cuts(chunk: int) -> tuple[tuple[int, int], ...]:
        runs = itertools.pairwise(stops)
        return tuple(
            (at, min(chunk, end - at)) for first, end in runs for at in range(first, end, chunk)
        )

    chunk = max(next_power_of_two(call.width), 2)
    while (
        chunk > 2
        and len(cuts(chunk)) * chunk > 1.25 * call.width
        and len(cuts(chunk // 2)) <= _MOST_CHUNKS
    ):
        chunk //= 2
    layout, warps = Layout(call), 8 if call.sums.names else 4
    rows = clamp(warps * WARP * VECTOR // chunk, 1, next_power_of_two(layout.count(layout.along)))
    tiling = Tiling(rows, chunk, len(cuts(chunk)), warps, cuts=cuts(chunk))
    return summing.persistent(call, tiling) if layout.accumulates else tiling


def _declines(call: RowCall) -> str | None:
    if call.width > _MOST_WIDTH:
        return f"the kernels take heads of up to {_MOST_WIDTH} features"
    return None


FORWARD = row_kernel(forward, _tiling, declines=_declines)
BACKWARD = row_kernel(backward, _tiling, declines=_declines)
