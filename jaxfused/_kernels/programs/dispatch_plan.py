"""A stable counting sort by expert, in three launches and without atomics.

Entries are cut into blocks. Padding counts as one more expert, the last.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jaxfused._kernels.call import Arrays, Call
from jaxfused._kernels.tiles.layout import divide
from jaxfused._kernels.tiles.machine import Kernel, Launch, Machine, loop
from jaxfused._kernels.tiles.rows import iota
from jaxfused._kernels.tiles.tiling import ceil_div, next_power_of_two

# Counting compares each entry with every expert, and placing with every entry of its block.
_BLOCK = 256
_COMPARED_AT_ONCE = 32
_SCANNED_AT_ONCE = 1024


def table_size(call: Call) -> int:
    """How many counters the sort needs."""
    return call.rows * ceil_div(call.width_of("indices"), _BLOCK) * (call.options["experts"] + 1)


def run(call: Call, operands: Arrays, launch: Launch) -> Arrays:
    sort = _Sort(call.width_of("indices"), call.options["experts"])
    table = jax.ShapeDtypeStruct((table_size(call),), jnp.int32)
    sizes = {"group_sizes": call.results["group_sizes"]}
    orders = {name: call.results[name] for name in ("order", "inverse_order")}
    by_block, by_expert = call.rows * sort.blocks, call.rows * (sort.experts + 1)

    name = "jaxfused_dispatch_plan"
    counts = launch(Kernel(f"{name}_count", sort.count, by_block, 4, {"lower": table}), operands)
    starts = launch(
        Kernel(f"{name}_scan", sort.scan, by_expert, 4, {"starts": table} | sizes), counts
    )
    placed = launch(Kernel(name, sort.place, by_block, 4, orders), operands | starts)
    return starts | placed


def _column(count: int) -> jax.Array:
    return iota(count).reshape(count, 1)


class _Sort:
    """Tables hold, for each sort and each expert, one counter a block."""

    def __init__(self, entries: int, experts: int) -> None:
        self.entries, self.experts = entries, experts
        self.block = min(_BLOCK, next_power_of_two(entries))
        self.blocks = ceil_div(entries, self.block)

    def _cell(self, sort: Any, expert: Any, block: Any) -> jax.Array:
        return (sort * (self.experts + 1) + expert) * self.blocks + block

    def _experts_at(self, machine: Machine, sort: Any, entry: jax.Array) -> jax.Array:
        """Past the last entry, a number above every expert and the padding."""
        exists = entry < self.entries
        expert = machine.load("indices", sort * self.entries + entry, exists, 0)
        expert = jnp.where((expert >= 0) & (expert < self.experts), expert, self.experts)
        return jnp.where(exists, expert, self.experts + 1)

    def count(self, machine: Machine) -> None:
        """`lower`: how many entries of a block have an expert below this one."""
        sort, block = divide(machine.program(), self.blocks)
        experts = self._experts_at(machine, sort, block * self.block + _column(self.block))
        count = min(next_power_of_two(self.experts + 1), _COMPARED_AT_ONCE)

        def step(number: Any, _: None) -> None:
            expert = number * count + iota(count)
            lower = (experts < expert).sum(0, keepdims=True, dtype=jnp.int32)
            machine.store("lower", self._cell(sort, expert, block), lower, expert <= self.experts)

        loop(ceil_div(self.experts + 1, count), step, None)

    def scan(self, machine: Machine) -> None:
        """`starts`: where a block's entries for one expert begin in the order."""
        sort, expert = divide(machine.program(), self.experts + 1)
        count = min(_SCANNED_AT_ONCE, next_power_of_two(self.blocks))
        steps = ceil_div(self.blocks, count)

        def counters(number: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
            """Some blocks, their entries below this expert, and their entries for it."""
            block = number * count + iota(count)
            exists, cell = block < self.blocks, self._cell(sort, expert, block)
            lower = machine.load("lower", cell, exists, 0)
            # For the padding there is no next row. Only the last block is short, and nothing
            # starts after that one.
            upto = machine.load(
                "lower", cell + self.blocks, exists & (expert < self.experts), self.block
            )
            return block, lower, jnp.where(exists, upto - lower, 0)

        def total(values: jax.Array) -> jax.Array:
            return values.sum(-1, keepdims=True, dtype=jnp.int32)

        def advance(number: Any, start: jax.Array) -> jax.Array:
            block, _, own = counters(number)
            starts = start + jnp.cumsum(own, 1, dtype=jnp.int32) - own
            machine.store("starts", self._cell(sort, expert, block), starts, block < self.blocks)
            return start + total(own)

        zero = jnp.zeros((1, 1), jnp.int32)
        first = loop(steps, lambda number, first: first + total(counters(number)[1]), zero)
        size = loop(steps, advance, first) - first
        machine.store(
            "group_sizes", zero + sort * self.experts + expert, size, zero + expert < self.experts
        )

    def place(self, machine: Machine) -> None:
        sort, block = divide(machine.program(), self.blocks)
        entry = block * self.block + iota(self.block)
        exists, expert = entry < self.entries, self._experts_at(machine, sort, entry)
        count = min(self.block, _COMPARED_AT_ONCE)

        def step(number: Any, ahead: jax.Array) -> jax.Array:
            other = block * self.block + number * count + _column(count)
            same = self._experts_at(machine, sort, other) == expert
            return ahead + (same & (other < entry)).sum(0, keepdims=True, dtype=jnp.int32)

        ahead = loop(self.block // count, step, jnp.zeros_like(entry))
        place = machine.load("starts", self._cell(sort, expert, block), exists, 0) + ahead
        machine.store("inverse_order", sort * self.entries + entry, place, exists)
        machine.store("order", sort * self.entries + place, entry, exists)
