"""A stable counting sort by expert, without atomics.

Entries are cut into blocks, and padding counts as one more expert, the last. An entry's place is
the sum of three counts: the entries of lower experts, those of its own expert in earlier blocks,
and those ahead of it in its block. One launch counts within blocks, two scan, and one adds up.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxfused._kernels.call import Arrays, Declaration, RowCall, always
from jaxfused._kernels.tiles.layout import divide
from jaxfused._kernels.tiles.machine import Kernel, Launch, Machine, loop
from jaxfused._kernels.tiles.rows import iota
from jaxfused._kernels.tiles.tile import row_sum
from jaxfused._kernels.tiles.tiling import ceil_div, next_power_of_two
from jaxfused._kernels.types import Index

_BLOCK = 128  # Each thread takes one entry, and compares it with all the others of its block.
_COMPARED_AT_ONCE = 32
_SCANNED_AT_ONCE = 1024
_MOST_COUNTERS = 2**24


def _counters(call: RowCall) -> int:
    """The size of the sort's table: one counter for each expert in each block."""
    return call.rows * ceil_div(call.width_of("indices"), _BLOCK) * (call.options["experts"] + 1)


def run(call: RowCall, operands: Arrays, launch: Launch) -> Arrays:
    sort = _Sort(call.width_of("indices"), call.options["experts"])
    sorts, bins = call.rows, sort.experts + 1

    def step(
        suffix: str, body: Callable[[Machine], None], programs: int, arrays: Arrays, **sizes: int
    ) -> Arrays:
        types = {name: jax.ShapeDtypeStruct((size,), jnp.int32) for name, size in sizes.items()}
        return launch(Kernel(f"jaxfused_dispatch_plan{suffix}", body, programs, 4, types), arrays)

    def scan(values: jax.Array, count: int, length: int) -> tuple[jax.Array, jax.Array]:
        body = functools.partial(_scan, length)
        results = step("_scan", body, count, {"values": values}, sums=values.size, totals=count)
        return results["sums"], results["totals"]

    entries, programs = sorts * sort.entries, sorts * sort.blocks
    counted = step("_count", sort.count, programs, operands, ahead=entries, table=_counters(call))
    earlier, sizes = scan(counted["table"], sorts * bins, sort.blocks)
    lower, _ = scan(sizes, sorts, bins)
    counts = {"ahead": counted["ahead"], "earlier": earlier, "lower": lower, "sizes": sizes}
    results = {name: result.size for name, result in call.results.items()}
    return step("", sort.place, programs, operands | counts, **results)


def _scan(length: int, machine: Machine) -> None:
    """Store the exclusive running `sums` of one run of `values`, and its total."""
    run, count = machine.program(), min(_SCANNED_AT_ONCE, next_power_of_two(length))

    def step(number: Index, before: jax.Array) -> jax.Array:
        lanes = number * count + iota(count)
        values = machine.load("values", run * length + lanes, lanes < length, 0)
        sums = before + jnp.cumsum(values, 1, dtype=jnp.int32) - values
        machine.store("sums", run * length + lanes, sums, lanes < length)
        return before + row_sum(values)

    total = loop(ceil_div(length, count), step, jnp.zeros((1, 1), jnp.int32))
    machine.store("totals", jnp.full((1, 1), run), total, None)


class _Sort:
    """The first and the last launch. Under `vmap` a call holds several independent sorts."""

    def __init__(self, entries: int, experts: int) -> None:
        self.entries, self.experts, self.blocks = entries, experts, ceil_div(entries, _BLOCK)

    def _bin(self, sort: jax.Array, expert: jax.Array) -> jax.Array:
        return sort * (self.experts + 1) + expert

    def _experts_at(self, machine: Machine, sort: jax.Array, entry: jax.Array) -> jax.Array:
        exists = entry < self.entries if self.entries % _BLOCK else None
        expert = machine.load("indices", sort * self.entries + entry, exists, self.experts)
        # Seen as unsigned, a negative index is too large as well.
        return jnp.minimum(expert.astype(jnp.uint32), self.experts).astype(jnp.int32)

    def count(self, machine: Machine) -> None:
        """Count each expert's entries in one block, and those of them `ahead` of each entry."""
        sort, block = divide(machine.program(), self.blocks)

        def clear(number: Index, _: None) -> None:
            expert = number * _BLOCK + iota(_BLOCK)
            cells = self._bin(sort, expert) * self.blocks + block
            machine.store("table", cells, jnp.zeros_like(cells), expert <= self.experts)

        loop(ceil_div(self.experts + 1, _BLOCK), clear, None)
        entry = block * _BLOCK + iota(_BLOCK)
        expert = self._experts_at(machine, sort, entry)

        def compare(number: Index, tally: jax.Array) -> jax.Array:
            first = block * _BLOCK + number * _COMPARED_AT_ONCE
            other = first + iota(_COMPARED_AT_ONCE).reshape(-1, 1)
            # One sum counts the expert's entries in its high half, and those ahead in its low.
            weight = jnp.where(other < entry, 2**16 + 1, 2**16).astype(jnp.int32)
            same = self._experts_at(machine, sort, other) == expert
            return tally + jnp.where(same, weight, 0).sum(0, keepdims=True, dtype=jnp.int32)

        tally = loop(_BLOCK // _COMPARED_AT_ONCE, compare, jnp.zeros_like(entry))
        machine.store("ahead", sort * self.entries + entry, tally & 0xFFFF, entry < self.entries)
        machine.barrier()
        is_first = tally & 0xFFFF == 0
        machine.store("table", self._bin(sort, expert) * self.blocks + block, tally >> 16, is_first)

    def place(self, machine: Machine) -> None:
        """Add up the three counts of each entry in one block, and store the plan."""
        sort, block = divide(machine.program(), self.blocks)
        entry = block * _BLOCK + iota(_BLOCK)
        exists, first = entry < self.entries, sort * self.entries
        bin_ = self._bin(sort, self._experts_at(machine, sort, entry))
        place = (
            machine.load("lower", bin_, None, 0)
            + machine.load("earlier", bin_ * self.blocks + block, None, 0)
            + machine.load("ahead", first + entry, exists, 0)
        )
        machine.store("inverse_order", first + entry, place, exists)
        machine.store("order", first + place, entry, exists)

        def copy_sizes(number: Index, _: None) -> None:
            expert = number * self.blocks * _BLOCK + entry
            sizes = machine.load("sizes", self._bin(sort, expert), expert < self.experts, 0)
            machine.store("group_sizes", sort * self.experts + expert, sizes, expert < self.experts)

        loop(ceil_div(self.experts, self.blocks * _BLOCK), copy_sizes, None)


def _declines(call: RowCall) -> str | None:
    if _counters(call) > _MOST_COUNTERS or call.needs_64_bit_offsets:
        return "a counting sort needs entries times experts to stay under 2^31; use fewer at once"
    return None


SORT = Declaration(run, _declines, prefers_pallas=always)
