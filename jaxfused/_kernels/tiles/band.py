"""Skips the arithmetic on columns that a row's window hides."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxfused._kernels.tiles.machine import both
from jaxfused._kernels.tiles.rows import Chunk, round_up
from jaxfused._kernels.tiles.tile import Tile


def within(tile: Tile, first: Any, last: Any, body: Callable[[Tile], None]) -> None:
    """Run `body` on a band of `tile` that covers columns `first` to `last`; store 0 elsewhere.

    Of the sizes in the tiling's `bands`, each program takes the smallest that is enough.
    """
    tiling, call = tile.tiling, tile.call
    if not tiling.bands:
        return body(tile)
    # Sums that stay in registers from tile to tile have to keep their columns.
    moves = first is not None and not tiling.parts
    start = round_up(jnp.maximum(first, 0).max() - 15, 16) if moves else 0
    end = tile.width if last is None else jnp.minimum(last + 1, tile.width).max()
    full_rows = [name for name in call.results if call.width_of(name) == tile.width]
    zeros = jnp.zeros((tiling.rows if tiling.parts else 1, tiling.chunk), jnp.float32)

    def run(chunks: int) -> list[jax.Array]:
        narrow = dataclasses.replace(tiling, chunks=chunks)
        band = Tile(tile.rows, narrow, first=start if moves else None)
        body(band)
        for chunk in tile.chunks if moves else tile.chunks[chunks:]:
            outside = (chunk.columns < start) | (chunk.columns >= start + narrow.span)
            rest = Chunk(tile.rows, chunk.columns, both(chunk.inside, outside if moves else None))
            band.put(rest, dict.fromkeys(full_rows, zeros))
        return band.summands

    choice = sum(jnp.int32(end - start > chunks * tiling.chunk) for chunks in tiling.bands[:-1])
    tile.summands = lax.switch(choice, [functools.partial(run, chunks) for chunks in tiling.bands])
