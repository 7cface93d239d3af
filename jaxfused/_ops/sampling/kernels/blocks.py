"""A row of logits as blocks: the launches that survey them, and sums over those that are live.

Every size here depends on the width alone, so a row is summed in one order however many there are.
"""

import functools
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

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
from jaxfused._kernels.types import Index
from jaxfused._ops.sampling import rules

_BLOCK = 128  # The columns of a block, unless that makes too many blocks.
_MOST_BLOCKS = 2048  # One program holds the peaks and the masses of them all.
MOST_COLUMNS = _MOST_BLOCKS * 4096
# The warps and columns of a program that surveys a span of blocks.
_SURVEY_WARPS, _SURVEY_COLUMNS = 4, 4096
# The warps of a program that passes over a row, and the columns that it takes in a step.
_PASS_WARPS, _PASS_COLUMNS = 16, 16384
_DRAW_WARPS = 8  # The warps of a program that only draws.
_FEW_COLUMNS = 8192  # Live blocks up to this size need no loop, and are held in registers.
CANDIDATES = 4  # Draws that the whole card tests. At a top-p of 0.9, all fail 1 time in 10,000.
_MOST_PARTS = 4  # A thread takes a vector of each part of a block, which spares shuffles.

Parts = list[jax.Array]  # The logits of some blocks, a block to a row, cut into parts.


class Blocking:
    """How a call's rows are cut into blocks, and how many warps each launch takes.

    Attributes:
        size: The columns of a block.
        blocks: The blocks of a row. `padded` is that number rounded up to a power of two.
        surveyed: The blocks that one program of a survey takes. A row needs `spans` such programs.
        few: How many live blocks a program can hold in registers.
        many: How many live blocks it takes in each step of a pass, if there are more.
        rejects: Whether a draw may be rejected.
        passes: Whether the last launch may pass over the live blocks.
        has_candidates: Whether the whole card tests each row's first draws.
    """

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
        self.stride = self.spans * self.surveyed  # A row's length in the arrays of blocks.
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

    def scratch(self, size: int, **dtypes: DTypeLike) -> dict[str, jax.ShapeDtypeStruct]:
        """Arrays with `size` elements for each row."""
        shape = (self.call.rows * size,)
        return {name: jax.ShapeDtypeStruct(shape, dtype) for name, dtype in dtypes.items()}


class BlockedRow:
    """One row of a call. Its options and statistics are scalars, so that they can steer a loop."""

    def __init__(self, blocking: Blocking, machine: Machine, number: jax.Array) -> None:
        self.blocking, self.machine, self.number = blocking, machine, number
        self.first_block, self.first_candidate = number * blocking.stride, number * CANDIDATES
        # Triton orders a sum by the alignment that it can prove. A lone row must not have more.
        self.first_logit = (
            self.start("logits") + (number >> (8 * number.itemsize - 1)) * blocking.width
        )
        self.scale = rules.scale_of(self.option("temperature"))

    def start(self, name: str) -> jax.Array:
        layout, shape = self.blocking.layout, self.blocking.call.arrays[name].shape
        return 0 * self.number + layout.offset(self.number, layout.along, layout.strides(shape))

    def scalar(self, name: str, column: int = 0) -> jax.Array:
        return widen(self.machine.load(name, self.start(name) + column, None, 0))

    def option(self, name: str) -> jax.Array | None:
        return self.scalar(name) if name in self.blocking.call.operands else None

    def logits(self, columns: jax.Array) -> jax.Array:
        inside = columns < self.blocking.width
        return widen(self.machine.load("logits", self.first_logit + columns, inside, -jnp.inf))

    def parts(self, blocks: jax.Array, warps: int) -> Parts:
        size = self.blocking.size
        count = clamp(blocks.size * size // (warps * WARP * VECTOR), 1, _MOST_PARTS)
        part = max(size // count, VECTOR)
        return [self.logits(blocks * size + first + iota(part)) for first in range(0, size, part)]

    def store(
        self, name: str, first: jax.Array, blocks: jax.Array, values: jax.Array, parts: Parts
    ) -> None:
        """Store one value for each block, from the first of the threads that share it.

        As a column, the values would cross shared memory, where every warp waits for the others.
        """
        threads = iota(parts[0].shape[1] * self.blocking.call.main.dtype.itemsize // VECTOR_BYTES)
        stored = (threads == 0) & (blocks < self.blocking.stride)
        offsets = first + blocks + threads
        self.machine.store(name, offsets, jnp.broadcast_to(values, offsets.shape), stored)

    def candidate(self, name: str, which: Index) -> jax.Array:
        return self.machine.load(name, self.first_candidate + which, None, 0)

    def mass(self, gaps: jax.Array) -> jax.Array:
        return self.machine.instruction(FAST_EXP2, gaps * self.scale)


def _column_of(count: int) -> jax.Array:
    return lax.broadcasted_iota(jnp.int32, (count, 1), 0)


def _span(blocking: Blocking, machine: Machine, program: jax.Array) -> tuple[BlockedRow, jax.Array]:
    number, span = divide(program, blocking.spans)
    blocks = jnp.int32(span) * blocking.surveyed + _column_of(blocking.surveyed)
    return BlockedRow(blocking, machine, number), blocks


def _masses_in(row: BlockedRow, parts: Parts, peaks: jax.Array) -> Parts:
    # Under a finite peak, a block's mass is NaN only if it holds a NaN.
    finite = jnp.minimum(jnp.maximum(peaks, LOWEST), -LOWEST)
    return [row.mass(logits - finite) for logits in parts]


def sum_above(floor: jax.Array, parts: Parts, masses: Parts) -> jax.Array:
    # A product with 0 or 1 fuses into the sum, and a select would not.
    pairs = zip(parts, masses, strict=True)
    return row_sum(total(jnp.float32(logits > floor) * mass for logits, mass in pairs))


def survey(blocking: Blocking, machine: Machine) -> None:
    """Store each block's peak, and its mass under that peak."""
    row, blocks = _span(blocking, machine, program_number(machine, blocking.call))
    parts = row.parts(blocks, blocking.survey_warps)
    peaks = functools.reduce(jnp.maximum, parts).max(1, keepdims=True)
    row.store("peaks", row.first_block, blocks, peaks, parts)
    row.store(
        "masses", row.first_block, blocks, row_sum(total(_masses_in(row, parts, peaks))), parts
    )


def survey_above(blocking: Blocking, machine: Machine) -> None:
    """For each candidate, store each live block's mass above it and all earlier candidates."""
    # The programs run backwards, since the L2 cache still holds the last rows.
    program = blocking.call.rows * blocking.spans - 1 - program_number(machine, blocking.call)
    row, blocks = _span(blocking, machine, program)
    own = (row.candidate("floors", which) for which in range(CANDIDATES))
    floors = list(itertools.accumulate(own, jnp.maximum))
    peaks = machine.load("peaks", row.first_block + blocks, None, 0)

    def weigh() -> None:
        live = jnp.where(peaks > floors[0], blocks, blocking.stride)
        parts = row.parts(live, blocking.survey_warps)
        masses = _masses_in(row, parts, peaks)
        for which, floor in enumerate(floors):
            first = (row.first_candidate + which) * blocking.stride
            row.store("above", first, live, sum_above(floor, parts, masses), parts)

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
        self._held = self._listed(0, row.blocking.few)

    def _listed(self, first: Index, length: int) -> tuple[jax.Array, Parts]:
        """Some blocks of the list, and their logits. Past its end stands one with no columns."""
        row, places, past = self.row, first + _column_of(length), self.row.blocking.stride
        blocks = row.machine.load("live", row.first_block + places, places < self.count, past)
        return blocks, row.parts(blocks, row.blocking.warps)

    def sum(self, terms: Callable[[jax.Array, Parts], jax.Array], dtype: DTypeLike) -> jax.Array:
        """The sum of `terms(blocks, parts)`, a column with one term a block."""
        many = self.row.blocking.many

        def step(number: Index, sums: jax.Array) -> jax.Array:
            return sums + terms(*self._listed(number * many, many))

        def in_a_pass() -> jax.Array:
            steps = divide(self.count + (many - 1), many)[0]
            return loop(steps, step, jnp.zeros((many, 1), dtype)).sum(dtype=dtype)

        is_long = self.count > self.row.blocking.few
        return lax.cond(is_long, in_a_pass, lambda: terms(*self._held).sum(dtype=dtype))
