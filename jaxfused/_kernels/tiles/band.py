"""Skips the arithmetic on columns that a row's window hides."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxfused._kernels.call import RowCall
from jaxfused._kernels.cards import WARP
from jaxfused._kernels.tiles.layout import Layout
from jaxfused._kernels.tiles.machine import both
from jaxfused._kernels.tiles.rows import RegisterChunk, round_up
from jaxfused._kernels.tiles.tile import RegisterTile
from jaxfused._kernels.tiles.tiling import SHORT, Tiling, ceil_div, next_power_of_two

_ALIGNMENT = 16  # A band starts at a multiple of this, so that a mask's bytes load as vectors.
_LEAST_CHUNK = 256  # A vector for each thread of a warp.
_SUMMED_IN_ONE_TILE = 4, 4096  # The most rows and columns that one tile takes for a whole sum.


def with_bands(
    call: RowCall, tiling: Tiling, window: tuple[int | None, int | None], most: int
) -> Tiling:
    """`tiling`, able to skip the arithmetic outside a row's window in up to `most` ways."""
    layout, (left, right) = Layout(call), window
    tiling = dataclasses.replace(tiling, prefetches=False)  # What is hidden is not to be read.
    one_query = tiling.rows == 1 or -2 not in layout.along
    plain = (
        tiling.steps == tiling.spans == 1
        and not call.row.across
        and not (tiling.realigned or tiling.reloads)
    )
    if call.width <= SHORT or not (one_query and plain):
        return tiling
    two_sided, sharing = left is not None and right is not None, layout.count(layout.along)
    small_sum = sharing <= _SUMMED_IN_ONE_TILE[0] and call.width <= _SUMMED_IN_ONE_TILE[1]
    if two_sided and tiling.partials and small_sum and -2 not in layout.along:
        rows = next_power_of_two(sharing)  # Such a tile is free to follow the window.
        warps = max(rows * tiling.warps // 2, 1)
        tiling = dataclasses.replace(tiling, rows=rows, warps=warps, partials=None)
    chunk = max(next_power_of_two(call.width) // 4, _LEAST_CHUNK)
    count = ceil_div(call.width, chunk)
    if left is not None and right is not None and not tiling.partials:
        bands = {min(ceil_div(left + right + _ALIGNMENT, chunk), count)}
    else:
        bands = {ceil_div(count * share, most) for share in range(1, most + 1)}
    warps = min(tiling.warps, max(chunk * tiling.rows // (WARP * 4), 1))
    return dataclasses.replace(
        tiling, chunk=chunk, chunks=count, warps=warps, bands=tuple(sorted(bands))
    )


def within(
    tile: RegisterTile,
    first: jax.Array | None,
    last: jax.Array | None,
    body: Callable[[RegisterTile], None],
) -> None:
    """Run `body` on a band of `tile` that covers columns `first` to `last`; store 0 elsewhere.

    Of the sizes in the tiling's `bands`, each program takes the smallest that is enough.
    """
    tiling, call = tile.tiling, tile.call
    if not tiling.bands:
        return body(tile)
    # Sums that stay in registers from tile to tile have to keep their columns.
    moves = first is not None and not tiling.partials
    start: int | jax.Array = 0
    if first is not None and moves:
        start = round_up(jnp.maximum(first, 0).max() - (_ALIGNMENT - 1), _ALIGNMENT)
    end = tile.width if last is None else jnp.minimum(last + 1, tile.width).max()
    full_rows = [name for name in call.results if call.width_of(name) == tile.width]
    zeros = jnp.zeros((tiling.rows if tiling.partials else 1, tiling.chunk), jnp.float32)

    def run(chunks: int) -> dict[str, list[jax.Array]]:
        narrow = dataclasses.replace(tiling, chunks=chunks)
        band = RegisterTile(tile.rows, narrow, first=start if moves else None)
        body(band)
        for chunk in tile.chunks if moves else tile.chunks[chunks:]:
            outside = (chunk.columns < start) | (chunk.columns >= start + narrow.span)
            rest = RegisterChunk(
                tile.rows, chunk.columns, both(chunk.inside, outside if moves else None)
            )
            band.put(rest, dict.fromkeys(full_rows, zeros))
        return band.summands

    # This counts the sizes that are too small, which gives the first that is enough.
    choice = sum(jnp.int32(end - start > chunks * tiling.chunk) for chunks in tiling.bands[:-1])
    tile.summands = lax.switch(choice, [functools.partial(run, chunks) for chunks in tiling.bands])
