"""A row of logits as blocks: the launches that survey them, and sums over those that are live.

Every size here depends on the width alone, so a row is summed in one order however many there are.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxfused._kernels.call import RowCall
from jaxfused._kernels.cards import WARP
from jaxfused._kernels.language import LOWEST
from jaxfused._kernels.row import widen
from jaxfused._kernels.tiles.grid import program_number
from jaxfused._kernels.tiles.layout import Layout, divide
from jaxfused._kernels.tiles.machine import FAST_EXP2, Machine, loop
from jaxfused._kernels.tiles.rows import iota
from jaxfused._kernels.tiles.tile import row_sum, total
from jaxfused._kernels.tiles.tiling import VECTOR, VECTOR_BYTES, ceil_div, clamp, next_power_of_two
from jaxfused._ops.sampling import rules

_BLOCK = 128  # Columns, unless that makes too many blocks.
_MOST_BLOCKS = 2048  # One program holds the peaks and the masses of them all.
MOST_COLUMNS = _MOST_BLOCKS * 4096
_SURVEY_WARPS, _SURVEY_COLUMNS = 4, 4096  # Of a program that surveys a span of blocks.
_PASS_WARPS, _PASS_COLUMNS = 16, 16384  # Of one that passes over a row, and its share of a step.
_DRAW_WARPS = 8  # Of one that only draws.
_FEW_COLUMNS = 8192  # Live blocks up to this size need no loop, and are held in registers.
CANDIDATES = 4  # Draws that the whole card tests. At a top-p of 0.9, all fail 1 time in 10,000.
_MOST_PARTS = 4  # A thread takes a vector of each part of a block, which spares shuffles.

Tile = list[jax.Array]  # The logits of some blocks, a block to a row, cut into parts.


class Plan:
    def __init__(self, call: RowCall) -> None:
        self.call, self.layout, self.width = call, Layout(call), call.width
        least = clamp(next_power_of_two(call.width), 2 * VECTOR, _BLOCK)
        self.size = max(least, next_power_of_two(ceil_div(call.width, _MOST_BLOCKS)))
        self.blocks = ceil_div(call.width, self.size)
        self.padded = next_power_of_two(self.blocks)
        self.surveyed, self.few, self.many = (
            clamp(columns // self.size, 1, self.padded)
            for columns in (_SURVEY_COLUMNS, _FEW_COLUMNS, _PASS_COLUMNS)
        )
        self.spans = ceil_div(self.blocks, self.surveyed)
        self.stride = self.spans * self.surveyed  # Between rows, in the arrays of blocks.
        self.rejects = "top_p" in call.operands or "min_p" in call.operands
        self.passes = self.rejects or "top_k" in call.operands
        # Top-k leaves few blocks live, and so does min-p after one rejection.
        only_top_p = "top_p" in call.operands and "top_k" not in call.operands
        self.has_candidates = only_top_p and self.blocks > self.few
        self.draw_warps = self.warps_for(self.padded, _DRAW_WARPS)
        self.warps = self.warps_for(self.padded, _PASS_WARPS) if self.passes else self.draw_warps
        self.survey_warps = self.warps_for(self.surveyed, _SURVEY_WARPS)

    def warps_for(self, blocks: int, most: int) -> int:
        return clamp(blocks * self.size // (WARP * VECTOR), 1, most)

    def scratch(self, size: int, **dtypes: Any) -> dict[str, jax.ShapeDtypeStruct]:
        """Arrays with `size` elements for each row."""
        shape = (self.call.rows * size,)
        return {name: jax.ShapeDtypeStruct(shape, dtype) for name, dtype in dtypes.items()}


class BlockedRow:
    """One row of a call. What it has one of is a scalar, so that it can steer a loop."""

    def __init__(self, plan: Plan, machine: Machine, number: jax.Array) -> None:
        self.plan, self.machine, self.number = plan, machine, number
        self.first_block, self.first_candidate = number * plan.stride, number * CANDIDATES
        # Triton orders a sum by the alignment that it can prove. A lone row must not have more.
        self.first_logit = self.start("logits") + (number >> (8 * number.itemsize - 1)) * plan.width
        self.scale = rules.scale_of(self.option("temperature"))

    def start(self, name: str) -> jax.Array:
        layout, shape = self.plan.layout, self.plan.call.arrays[name].shape
        return 0 * self.number + layout.offset(self.number, layout.along, layout.strides(shape))

    def option(self, name: str, column: int = 0) -> Any:
        if name not in self.plan.call.operands:
            return None
        return widen(self.machine.load(name, self.start(name) + column, None, 0))

    def logits(self, columns: jax.Array) -> jax.Array:
        inside = columns < self.plan.width
        return widen(self.machine.load("logits", self.first_logit + columns, inside, -jnp.inf))

    def tile(self, blocks: jax.Array, warps: int) -> Tile:
        size = self.plan.size
        parts = clamp(blocks.size * size // (warps * WARP * VECTOR), 1, _MOST_PARTS)
        part = max(size // parts, VECTOR)
        return [self.logits(blocks * size + first + iota(part)) for first in range(0, size, part)]

    def store(
        self, name: str, first: jax.Array, blocks: jax.Array, values: jax.Array, tile: Tile
    ) -> None:
        """One value for each block of `tile`, from the first of the threads that share it.

        As a column, the values would cross shared memory, where every warp waits for the others.
        """
        threads = iota(tile[0].shape[1] * self.plan.call.main.dtype.itemsize // VECTOR_BYTES)
        stored = (threads == 0) & (blocks < self.plan.stride)
        offsets = first + blocks + threads
        self.machine.store(name, offsets, jnp.broadcast_to(values, offsets.shape), stored)

    def candidate(self, name: str, which: Any) -> jax.Array:
        return self.machine.load(name, self.first_candidate + which, None, 0)

    def mass(self, gaps: jax.Array) -> jax.Array:
        return self.machine.instruction(FAST_EXP2, gaps * self.scale)


def _column_of(count: int) -> jax.Array:
    return lax.broadcasted_iota(jnp.int32, (count, 1), 0)


def _span(plan: Plan, machine: Machine, program: jax.Array) -> tuple[BlockedRow, jax.Array]:
    number, span = divide(program, plan.spans)
    blocks = jnp.int32(span) * plan.surveyed + _column_of(plan.surveyed)
    return BlockedRow(plan, machine, number), blocks


def _masses_in(row: BlockedRow, tile: Tile, peaks: jax.Array) -> Tile:
    # Under a finite peak, a block's mass is NaN only if it holds a NaN.
    finite = jnp.minimum(jnp.maximum(peaks, LOWEST), -LOWEST)
    return [row.mass(logits - finite) for logits in tile]


def sum_above(floor: jax.Array, tile: Tile, masses: Tile) -> jax.Array:
    # A product with 0 or 1 fuses into the sum, and a select would not.
    parts = zip(tile, masses, strict=True)
    return row_sum(total(jnp.float32(logits > floor) * mass for logits, mass in parts))


def survey(plan: Plan, machine: Machine) -> None:
    """Each block's peak, and its mass under that peak."""
    row, blocks = _span(plan, machine, program_number(machine, plan.call))
    tile = row.tile(blocks, plan.survey_warps)
    peaks = functools.reduce(jnp.maximum, tile).max(1, keepdims=True)
    row.store("peaks", row.first_block, blocks, peaks, tile)
    row.store("masses", row.first_block, blocks, row_sum(total(_masses_in(row, tile, peaks))), tile)


def survey_above(plan: Plan, machine: Machine) -> None:
    """For each candidate, the live blocks' masses above it and all those before it."""
    # Backwards, since the L2 cache still holds the last rows.
    program = plan.call.rows * plan.spans - 1 - program_number(machine, plan.call)
    row, blocks = _span(plan, machine, program)
    own = (row.candidate("floors", which) for which in range(CANDIDATES))
    floors = list(itertools.accumulate(own, jnp.maximum))
    peaks = machine.load("peaks", row.first_block + blocks, None, 0)

    def weigh() -> None:
        live = jnp.where(peaks > floors[0], blocks, plan.stride)
        tile = row.tile(live, plan.survey_warps)
        masses = _masses_in(row, tile, peaks)
        for which, floor in enumerate(floors):
            first = (row.first_candidate + which) * plan.stride
            row.store("above", first, live, sum_above(floor, tile, masses), tile)

    lax.cond(count_of(peaks > floors[0]) > 0, weigh, lambda: None)


def count_of(flags: jax.Array) -> jax.Array:
    return jnp.int32(flags).sum(dtype=jnp.int32)


class LiveBlocks:
    """The blocks of a row that `flags` marks. Their numbers are listed in the array `live`."""

    def __init__(self, row: BlockedRow, flags: jax.Array) -> None:
        self.row, self.flags = row, flags
        places = jnp.cumsum(jnp.int32(flags), 0, dtype=jnp.int32) - 1
        row.machine.store("live", row.first_block + places, lax.iota(jnp.int32, flags.size), flags)
        self.count = count_of(flags)
        row.machine.barrier()
        self._held = self._listed(0, row.plan.few)

    def _listed(self, first: Any, length: int) -> tuple[jax.Array, Tile]:
        """Some blocks of the list, and their logits. Past its end stands one with no columns."""
        row, places, past = self.row, first + _column_of(length), self.row.plan.stride
        blocks = row.machine.load("live", row.first_block + places, places < self.count, past)
        return blocks, row.tile(blocks, row.plan.warps)

    def sum(self, terms: Callable[[jax.Array, Tile], jax.Array], dtype: Any) -> jax.Array:
        """The sum of `terms(blocks, tile)`, a column with one term a block."""
        many = self.row.plan.many

        def step(number: Any, sums: jax.Array) -> jax.Array:
            return sums + terms(*self._listed(number * many, many))

        def in_a_pass() -> jax.Array:
            steps = divide(self.count + (many - 1), many)[0]
            return loop(steps, step, jnp.zeros((many, 1), dtype)).sum(dtype=dtype)

        is_long = self.count > self.row.plan.few
        return lax.cond(is_long, in_a_pass, lambda: terms(*self._held).sum(dtype=dtype))
