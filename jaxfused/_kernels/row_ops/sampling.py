"""Exact sampling without a sort, in two launches.

The first fills the card and reads the logits once, for the peak and the mass of each block of a
row. In the second, one program a row draws a block and then a column of it. Options cost passes
over the live blocks, those whose peak is above a floor: top-k bisects for its floor, and top-p and
min-p reject a draw that they do not keep, raise the floor to it and draw again.

Every size here depends on the width alone, so a row is summed in one order however many there are.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxfused._kernels.call import Arrays, Declaration, RowCall
from jaxfused._kernels.cards import WARP
from jaxfused._kernels.language import LOWEST
from jaxfused._kernels.row import widen
from jaxfused._kernels.row_ops import sampling_rules as rules
from jaxfused._kernels.tiles.grid import program_number
from jaxfused._kernels.tiles.layout import Layout, divide
from jaxfused._kernels.tiles.machine import FAST_EXP2, Kernel, Launch, Machine, loop
from jaxfused._kernels.tiles.rows import iota
from jaxfused._kernels.tiles.tile import row_sum, total
from jaxfused._kernels.tiles.tiling import VECTOR, VECTOR_BYTES, ceil_div, clamp, next_power_of_two

_BLOCK = 128  # Columns, unless that makes too many blocks.
_MOST_BLOCKS = 2048  # One program holds the peaks and the masses of them all.
_LARGEST_BLOCK = 4096
_SURVEY_WARPS, _SURVEY_COLUMNS = 4, 4096  # Of a program of the first launch.
_PASS_WARPS, _PASS_COLUMNS = 16, 32768  # Of the second, and what it has in flight during a pass.
_DRAW_WARPS = 8  # Of the second, where it makes no pass.
_FEW_COLUMNS = 8192  # Live blocks up to this size need no loop, and top-k holds them in registers.
_MOST_PARTS = 4  # A thread takes a vector of each part of a block, which spares shuffles.
# Each rejection leaves a uniform share of the mass at most, so a row takes about ln(width) attempts
# at worst, and this many with a chance below 1e-50. It only makes sure that the loop ends.
_MOST_ATTEMPTS = 128

Tile = list[jax.Array]  # The logits of some blocks, a block to a row, cut into parts.


class _Plan:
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
        self.warps = self.warps_for(self.padded, _PASS_WARPS if self.passes else _DRAW_WARPS)
        self.survey_warps = self.warps_for(self.surveyed, _SURVEY_WARPS)

    def warps_for(self, blocks: int, most: int) -> int:
        return clamp(blocks * self.size // (WARP * VECTOR), 1, most)

    def scratch(self, **dtypes: Any) -> dict[str, jax.ShapeDtypeStruct]:
        shape = (self.call.rows * self.stride,)
        return {name: jax.ShapeDtypeStruct(shape, dtype) for name, dtype in dtypes.items()}


def run(call: RowCall, operands: Arrays, launch: Launch) -> Arrays:
    plan = _Plan(call)
    survey = Kernel(
        "jaxfused_sample_blocks",
        functools.partial(_survey, plan),
        call.rows * plan.spans,
        plan.survey_warps,
        plan.scratch(peaks=jnp.float32, masses=jnp.float32),
    )
    blocks = launch(survey, {n: a for n, a in operands.items() if n in ("logits", "temperature")})
    scratch = plan.scratch(live=jnp.int32, live_masses=jnp.float32) if plan.passes else {}

    def draw(machine: Machine) -> None:
        _Sampler(plan, machine, program_number(machine, call)).sample()

    kernel = Kernel("jaxfused_sample", draw, call.rows, plan.warps, {**call.results, **scratch})
    return launch(kernel, operands | blocks)


class _Row:
    """One row of a call. What it has one of is a scalar, so that it can steer a loop."""

    def __init__(self, plan: _Plan, machine: Machine, number: jax.Array) -> None:
        self.plan, self.machine, self.number = plan, machine, number
        self.first_block = number * plan.stride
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

    def store(self, name: str, blocks: jax.Array, values: jax.Array, tile: Tile) -> None:
        """One value for each block of `tile`, from the first of the threads that share it.

        As a column, the values would cross shared memory, where every warp waits for the others.
        """
        threads = iota(tile[0].shape[1] * self.plan.call.main.dtype.itemsize // VECTOR_BYTES)
        stored = (threads == 0) & (blocks < self.plan.stride)
        offsets = self.first_block + blocks + threads
        self.machine.store(name, offsets, jnp.broadcast_to(values, offsets.shape), stored)

    def mass(self, gaps: jax.Array) -> jax.Array:
        return self.machine.instruction(FAST_EXP2, gaps * self.scale)


def _column_of(count: int) -> jax.Array:
    return lax.broadcasted_iota(jnp.int32, (count, 1), 0)


def _survey(plan: _Plan, machine: Machine) -> None:
    number, span = divide(program_number(machine, plan.call), plan.spans)
    blocks = jnp.int32(span) * plan.surveyed + _column_of(plan.surveyed)
    row = _Row(plan, machine, number)
    tile = row.tile(blocks, plan.survey_warps)
    peaks = functools.reduce(jnp.maximum, tile).max(1, keepdims=True)
    # Under a finite peak, a block's mass is NaN only if it holds a NaN.
    finite = jnp.minimum(jnp.maximum(peaks, LOWEST), -LOWEST)
    masses = row_sum(total(row.mass(logits - finite) for logits in tile))
    row.store("peaks", blocks, peaks, tile)
    row.store("masses", blocks, masses, tile)


class _Sampler(_Row):
    def __init__(self, plan: _Plan, machine: Machine, number: jax.Array) -> None:
        super().__init__(plan, machine, number)
        self.options = rules.Options(*map(self.option, rules.Options._fields))
        self.key, self.row = (self.option("key"), self.option("key", 1)), self.option("row")
        self.blocks = lax.iota(jnp.int32, plan.padded)
        self.peaks = self._of_blocks("peaks", self.blocks < plan.stride, -jnp.inf)
        self.surveyed = self._of_blocks("masses", self.blocks < plan.stride, 0)
        self.peak = self.peaks.max()
        self.greedy = self.options.is_greedy(self.peak)

    def _of_blocks(self, name: str, mask: jax.Array, fill: float) -> jax.Array:
        return self.machine.load(name, self.first_block + self.blocks, mask, fill)

    def sample(self) -> None:
        masses = self._unless_greedy(self.peaks, self.surveyed * self.mass(self.peaks - self.peak))
        masses = jnp.where(self.surveyed >= 0, masses, jnp.nan)
        floor, mass = jnp.float32(-jnp.inf), masses.sum()
        valid = (mass > 0) & (self.peak > -jnp.inf)
        filters = valid & ~self.greedy
        if self.options.top_k is not None:
            limited = filters & self.options.limits_count(self.plan.width)
            # Pallas cannot return a constant from a branch.
            raised, masses, mass = lax.cond(limited, self._top_k, lambda: (mass, masses, mass))
            floor = jnp.where(limited, raised, floor)
        if self.plan.rejects:
            token = self._first_accepted(floor, masses, mass, filters)
        else:
            token = self._draw(floor, masses, mass, jnp.int32(0))
        self.machine.store("token", self.start("token"), jnp.where(valid, token, -1), None)

    def _unless_greedy(self, logits: jax.Array, masses: jax.Array) -> jax.Array:
        return jnp.where(self.greedy, jnp.float32(logits == self.peak), masses)

    def _masses_above(self, floor: jax.Array, logits: jax.Array) -> jax.Array:
        return jnp.where(logits > floor, self.mass(logits - self.peak), 0)

    def _draw(self, floor: Any, masses: jax.Array, mass: jax.Array, attempt: Any) -> jax.Array:
        """A token above `floor`, given the blocks' `masses` above it and their sum."""
        shares = [jnp.where(self.greedy, 0, u) for u in rules.uniforms(self.key, self.row, attempt)]
        first = jnp.maximum(rules.drawn(masses, shares[0] * mass), 0) * self.plan.size
        logits = self.logits(first + lax.iota(jnp.int32, self.plan.size))
        own = self._unless_greedy(logits, self._masses_above(floor, logits))
        return first + jnp.maximum(rules.drawn(own, shares[1] * own.sum()), 0)

    def _first_accepted(self, floor: Any, masses: Any, mass: Any, filters: Any) -> jax.Array:
        """Each attempt draws from a superset of what is kept, so one that is kept is fair."""
        nucleus, least = self.options.nucleus(mass), self.options.min_p_floor(self.peak)

        def attempt(state: Any) -> Any:
            number, _, floor, masses, mass = state
            token = self._draw(floor, masses, mass, number)
            logit = self.logits(token)
            floor = jnp.maximum(logit, least)

            def rejected(above: jax.Array) -> jax.Array:
                return filters & ((logit <= least) | (above >= nucleus))

            # All that is above the token lies in the live blocks, which often settles it.
            bound = jnp.where(self.peaks > floor, masses, 0).sum()
            masses, mass = lax.cond(
                rejected(bound),
                lambda: self._weigh(floor, *self._list_live(floor)),
                lambda: (masses, bound),
            )
            return jnp.where(rejected(mass), number + 1, _MOST_ATTEMPTS), token, floor, masses, mass

        start = jnp.int32(0), jnp.int32(0), floor, masses, mass
        return lax.while_loop(lambda state: state[0] < _MOST_ATTEMPTS, attempt, start)[1]

    def _top_k(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The floor that top-k sets, the blocks' masses above it, and their sum."""
        k, dtype = self.options.top_k, self.plan.call.main.dtype
        low, high = rules.keys_up_to(self.peak, dtype)
        # Half of all keys are tiny numbers, so start within a factor of 16 of the peak.
        near = jnp.maximum(high - (4 << jnp.finfo(dtype).nmant), low + 1)
        # A floor under k peaks is under k logits. It need only leave few blocks live.
        enough = jnp.maximum(k + (k >> 3), self.plan.few)
        low = self._bisect(lambda floor: _count(self.peaks > floor), enough, low, high, near)
        live, count = self._list_live(rules.value_of(low, dtype))
        _, held = self._listed(0, self.plan.few, count)

        def count_above(floor: jax.Array) -> jax.Array:
            def counts(tile: Tile) -> jax.Array:
                return total(jnp.int32(logits > floor) for logits in tile)

            def in_a_pass() -> jax.Array:
                zeros = jnp.zeros((self.plan.many, 1), jnp.int32)
                return _count(self._pass(count, lambda _, t, n: n + row_sum(counts(t)), zeros))

            return lax.cond(count > self.plan.few, in_a_pass, lambda: _count(counts(held)))

        low = self._bisect(count_above, k, low, high, rules.midpoint(low, high))
        floor = rules.value_of(low, dtype)
        return floor, *self._weigh(floor, live, count)

    def _bisect(
        self, count_above: Callable[[Any], Any], enough: Any, low: Any, high: Any, probe: Any
    ) -> jax.Array:
        """Raise the key `low` while k stay above it, until no more than `enough` do."""

        def narrow(state: Any) -> Any:
            low, high, probe = state
            count = count_above(rules.value_of(probe, self.plan.call.main.dtype))
            reached = count >= self.options.top_k
            low = jnp.where(reached, probe, low)
            high = jnp.where(reached & (count > enough), high, probe)
            return low, high, rules.midpoint(low, high)

        def is_between(state: Any) -> jax.Array:
            low, high, probe = state
            return (low < probe) & (probe < high)  # So the range shrinks, whatever the counts are.

        return lax.while_loop(is_between, narrow, (low, high, probe))[0]

    def _list_live(self, floor: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Which blocks reach above `floor`, and how many. Their numbers go to the array `live`."""
        live = self.peaks > floor
        places = jnp.cumsum(jnp.int32(live), 0, dtype=jnp.int32) - 1
        self.machine.store("live", self.first_block + places, self.blocks, live)
        count = _count(live)
        self.machine.barrier()
        return live, count

    def _listed(self, first: Any, length: int, count: jax.Array) -> tuple[jax.Array, Tile]:
        """Some blocks of the list, and their logits. Past its end stands one with no columns."""
        places, past = first + _column_of(length), self.plan.stride
        blocks = self.machine.load("live", self.first_block + places, places < count, past)
        return blocks, self.tile(blocks, self.plan.warps)

    def _pass(self, count: jax.Array, visit: Callable[[Any, Tile, Any], Any], state: Any) -> Any:
        def step(number: Any, state: Any) -> Any:
            return visit(*self._listed(number * many, many, count), state)

        many = self.plan.many
        return loop(divide(count + (many - 1), many)[0], step, state)

    def _weigh(self, floor: jax.Array, live: jax.Array, count: jax.Array) -> tuple[Any, Any]:
        """Each block's mass above `floor`, and their sum, from the listed blocks."""

        def store(blocks: jax.Array, tile: Tile, _: None) -> None:
            masses = row_sum(total(self._masses_above(floor, logits) for logits in tile))
            self.store("live_masses", blocks, masses, tile)

        lax.cond(
            count > self.plan.few,
            lambda: self._pass(count, store, None),
            lambda: store(*self._listed(0, self.plan.few, count), None),
        )
        self.machine.barrier()
        masses = self._of_blocks("live_masses", live, 0)
        return masses, masses.sum()


def _count(flags: jax.Array) -> jax.Array:
    return jnp.int32(flags).sum(dtype=jnp.int32)


def _declines(call: RowCall) -> str | None:
    if call.width > _MOST_BLOCKS * _LARGEST_BLOCK:
        return f"the sampling kernels take at most {_MOST_BLOCKS * _LARGEST_BLOCK:,} classes"
    return None


SAMPLE = Declaration(run, _declines)
