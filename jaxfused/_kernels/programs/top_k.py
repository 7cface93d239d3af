"""top_k of rows that fit in registers, and the backward pass for any width."""

from typing import Any

import jax.numpy as jnp

from jaxfused._kernels.programs.selection import best_columns, ranks, slots
from jaxfused._kernels.tiles.machine import both, loop
from jaxfused._kernels.tiles.rows import below, iota
from jaxfused._kernels.tiles.tile import Tile
from jaxfused._kernels.tiles.tiling import ceil_div, next_power_of_two


def forward(tile: Tile, k: int) -> None:
    rows, slot = tile.rows, slots(k)
    used = below(slot, k, slot.size)
    ranked = [ranks(chunk.raw("x"), chunk.inside) for chunk in tile.chunks]
    columns = [chunk.columns for chunk in tile.chunks]
    indices = best_columns(ranked, columns, k, 8 * rows.call.main.dtype.itemsize)
    rows.store("indices", indices, slot, used)
    rows.store("values", rows.read("x", rows.offsets("x", indices), used, 0), slot, used)


def backward(tile: Tile, width: int) -> None:
    k = tile.call.width_of("indices")
    count = min(next_power_of_two(k), tile.tiling.chunk)

    def scatter(number: Any, _: None) -> None:
        slot = number * count + iota(count)
        used = below(slot, k, ceil_div(k, count) * count)
        indices, dvalues = tile.load("indices", slot, used), tile.load("dvalues", slot, used)
        tile.rows.store("dx", dvalues, indices, both(used, tile.owns(indices)))

    tile.store(lambda chunk: {"dx": jnp.float32(0)})
    tile.rows.machine.barrier()
    loop(ceil_div(k, count), scatter, None)
