"""RMSNorm and then the rotary embedding, on heads that are held in registers.

The row is cut so that both features of a pair are in one thread: at the same place in two chunks,
or side by side in one. The rotation then takes no shuffle.
"""

import itertools
from collections.abc import Callable
from typing import Any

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

Features = Callable[[Any], jax.Array]


def _rotated(tile: RegisterTile, features: Features, interleaved: bool, sign: int) -> Features:
    """`features`, rotated forwards or, with a `sign` of -1, backwards."""
    tiling, pairs = tile.tiling, tile.call.width_of("cos")
    rotated = {}

    def rotate(a: jax.Array, b: jax.Array, first: int, count: int) -> tuple[jax.Array, jax.Array]:
        lanes = iota(a.shape[1])
        table = RegisterChunk(tile.rows, first + lanes, below(lanes, count, lanes.size))
        cos, sin = table.load("cos"), table.load("sin")
        return (
            (a * cos - b * sin, b * cos + a * sin)
            if sign > 0
            else (a * cos + b * sin, b * cos - a * sin)
        )

    cut = [(c, *cut) for c, cut in zip(tile.chunks, tiling.cuts, strict=True) if cut[0] < 2 * pairs]
    if interleaved:
        for chunk, first, length in cut:
            values = jnp.broadcast_to(features(chunk), (tiling.rows, tiling.chunk))
            a, b = jnp.unstack(values.reshape(tiling.rows, -1, 2), axis=-1)
            rotated[chunk] = jnp.stack(rotate(a, b, first // 2, length // 2), -1).reshape(
                values.shape
            )
    else:
        for (left, first, length), (right, *_) in zip(
            cut[: len(cut) // 2], cut[len(cut) // 2 :], strict=True
        ):
            rotated[left], rotated[right] = rotate(features(left), features(right), first, length)
    return lambda chunk: rotated[chunk] if chunk in rotated else features(chunk)


def forward(
    tile: RegisterTile, epsilon: float, scale_offset: float, interleaved: bool, **_: Any
) -> None:
    # The norm is one factor for the whole row, so the rotation need not wait for it.
    y = _rotated(tile, lambda c: scaled(tile, c, c.load("x"), scale_offset), interleaved, 1)
    [square] = means(tile, lambda chunk: [chunk.load("x") * chunk.load("x")])
    inverse = lax.rsqrt(square + epsilon)
    tile.store(lambda chunk: {"y": y(chunk) * inverse})


def backward(
    tile: RegisterTile, epsilon: float, scale_offset: float, interleaved: bool, **_: Any
) -> None:
    dy = _rotated(tile, lambda chunk: chunk.load("dy"), interleaved, -1)

    def dunit(chunk: Any) -> jax.Array:
        return scaled(tile, chunk, dy(chunk), scale_offset)

    square, product = means(tile, lambda c: [c.load("x") * c.load("x"), c.load("x") * dunit(c)])
    inverse = lax.rsqrt(square + epsilon)

    def results(chunk: RegisterChunk) -> Arrays:
        unit = chunk.load("x") * inverse
        return {
            "dx": inverse * (dunit(chunk) - unit * (product * inverse)),
            "dscale": dy(chunk) * unit,
        }

    tile.store(results)


def _tiling(call: RowCall) -> Tiling:
    """The longest chunks that pad the row by no more than a quarter."""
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
    return (
        f"the kernels take heads of up to {_MOST_WIDTH} features"
        if call.width > _MOST_WIDTH
        else None
    )


FORWARD = row_kernel(forward, _tiling, declines=_declines)
BACKWARD = row_kernel(backward, _tiling, declines=_declines)
