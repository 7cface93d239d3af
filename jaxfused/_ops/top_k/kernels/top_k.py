"""The kernel of `top_k` for rows that fit in registers, and its backward kernel for any width."""

import jax.numpy as jnp

from jaxfused._kernels.call import FLOATS, Arrays, Declaration, RowCall, always
from jaxfused._kernels.tiles.grid import row_kernel
from jaxfused._kernels.tiles.machine import Launch, loop
from jaxfused._kernels.tiles.rows import below, iota
from jaxfused._kernels.tiles.tile import RegisterTile
from jaxfused._kernels.tiles.tiling import ceil_div, for_mapping, next_power_of_two
from jaxfused._kernels.types import Index
from jaxfused._ops.top_k.kernels import selection, wide_top_k
from jaxfused._ops.top_k.kernels.selection import MOST_COLUMNS, best_columns, ranks, slots

_BLOCKS_BEAT_SORTING = 8192  # From this many columns, `wide_top_k` beats XLA's sort at any k.


def forward(tile: RegisterTile, k: int) -> None:
    rows, slot = tile.rows, slots(k)
    used = below(slot, k, slot.size)
    ranked = [ranks(chunk.raw("x"), chunk.inside) for chunk in tile.chunks]
    columns = [chunk.columns for chunk in tile.chunks]
    indices = best_columns(ranked, columns, k, 8 * rows.call.main.dtype.itemsize)
    rows.store("indices", indices, slot, used)
    rows.store("values", rows.read("x", rows.offsets("x", indices), used, 0), slot, used)


def backward(tile: RegisterTile) -> None:
    k = tile.call.width_of("indices")
    count = min(next_power_of_two(k), tile.tiling.chunk)

    def scatter(number: Index, _: None) -> None:
        slot = number * count + iota(count)
        used = below(slot, k, ceil_div(k, count) * count)
        indices, dvalues = tile.load("indices", slot, used), tile.load("dvalues", slot, used)
        tile.store_at("dx", indices, dvalues, used)

    tile.store(lambda chunk: {"dx": jnp.float32(0)})
    tile.rows.machine.barrier()
    loop(ceil_div(k, count), scatter, None)


_IN_ROUNDS = row_kernel(forward, lambda call: selection.for_selecting(call, call.width))
_SCATTERING = row_kernel(backward, lambda call: for_mapping(call, realign=False))


def _run(call: RowCall, operands: Arrays, launch: Launch) -> Arrays:
    if wide_top_k.suits(call):
        return wide_top_k.run(call, operands, launch)
    return _IN_ROUNDS.run(call, operands, launch)


def _run_backward(call: RowCall, operands: Arrays, launch: Launch) -> Arrays:
    return _SCATTERING.run(call, {name: operands[name] for name in ("dvalues", "indices")}, launch)


def _declines(call: RowCall) -> str | None:
    dtype = call.main.dtype
    if dtype not in FLOATS and not (dtype.kind in "iu" and dtype.itemsize <= 4):
        return f"x is {dtype}; the kernels rank floats and integers of 8 to 32 bits"
    too_wide = "x" in call.operands and call.width > MOST_COLUMNS and not wide_top_k.suits(call)
    if too_wide or call.width_of("indices") > MOST_COLUMNS:
        return (
            f"past {MOST_COLUMNS} columns the kernels take k up to {wide_top_k.MOST_K}, "
            "and k times the width up to about 2^27"
        )
    return None


def _discourages(call: RowCall) -> str | None:
    by_blocks = wide_top_k.suits(call) and call.width >= _BLOCKS_BEAT_SORTING
    return None if by_blocks else selection.too_many_rounds(call)


def _discourages_backward(call: RowCall) -> str | None:
    too_many = call.width_of("indices") > wide_top_k.MOST_K
    return f"XLA's scatter is the default for k above {wide_top_k.MOST_K}" if too_many else None


FORWARD = Declaration(_run, _declines, _discourages, prefers_pallas=always)
BACKWARD = Declaration(_run_backward, _declines, _discourages_backward)
