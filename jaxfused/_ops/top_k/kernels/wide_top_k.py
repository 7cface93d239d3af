"""Exact top-k of rows as wide as a vocabulary, in two launches.

Cut a row into blocks and rank each by its best element. The k winners all lie in the k best
blocks, also when they are tied or lie together. The first launch ranks the blocks, and fills the
card whatever the batch. The second picks k blocks, picks k of their elements, and sorts those.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxfused._kernels.call import Arrays, RowCall
from jaxfused._kernels.tiles.grid import program_number
from jaxfused._kernels.tiles.layout import Layout, divide
from jaxfused._kernels.tiles.machine import Kernel, Launch, Machine, loop
from jaxfused._kernels.tiles.rows import Rows, iota
from jaxfused._kernels.tiles.tile import row_sum
from jaxfused._kernels.tiles.tiling import ceil_div, clamp, next_power_of_two
from jaxfused._kernels.types import Index
from jaxfused._ops.top_k.kernels.selection import LAST, ranks, slots

MOST_K = 256
_MOST_HELD = 2**14  # Blocks of a row, and candidates, that one program can hold.
_RANKED_AT_ONCE = 4096  # The columns that one program of the first launch ranks.
# Rounds of selection are faster up to the first width, or up to the second if k is at most 16.
_IN_ROUNDS_UP_TO, _IN_FEW_ROUNDS_UP_TO = 1024, 4096
_HELD_A_WARP = 512


def _block_size(width: int, k: int) -> int:
    """The size that makes blocks and candidates about equally many."""
    return next_power_of_two(math.isqrt(width // next_power_of_two(k)))


def suits(call: RowCall) -> bool:
    """Whether the call fits, and is too large for rounds of selection to be faster."""
    width, k = call.width, call.options["k"]
    if width <= (_IN_FEW_ROUNDS_UP_TO if k <= 16 else _IN_ROUNDS_UP_TO):
        return False
    size = _block_size(width, k)
    if k > MOST_K or size > _RANKED_AT_ONCE:
        return False
    return max(ceil_div(width, size), next_power_of_two(k) * size) <= _MOST_HELD


def run(call: RowCall, operands: Arrays, launch: Launch) -> Arrays:
    search = _Search(call)
    k, size, blocks = search.k, search.size, search.blocks

    scratch = {"block_ranks": jax.ShapeDtypeStruct((call.rows * blocks,), jnp.uint32)}
    programs = call.rows * ceil_div(call.width, _RANKED_AT_ONCE)
    ranked = launch(
        Kernel("jaxfused_top_k_blocks", search.rank_blocks, programs, 4, scratch), operands
    )

    scratch = {"picks": jax.ShapeDtypeStruct((call.rows * 2 * k,), jnp.int32)}
    held = max(next_power_of_two(blocks), next_power_of_two(k) * max(size, k // 8))
    warps = clamp(held // _HELD_A_WARP, 4, 16)
    select = Kernel("jaxfused_top_k", search.select, call.rows, warps, {**call.results, **scratch})
    return launch(select, operands | ranked)


class _Search:
    """The two launches' bodies."""

    def __init__(self, call: RowCall) -> None:
        self.call, self.layout, self.k = call, Layout(call), call.options["k"]
        self.size = _block_size(call.width, self.k)
        self.blocks = ceil_div(call.width, self.size)

    def _row(self, machine: Machine, number: jax.Array) -> Rows:
        return Rows(machine, self.layout, 1, number)

    def _load_ranks(self, row: Rows, columns: jax.Array, inside: jax.Array) -> jax.Array:
        return ranks(row.read("x", row.offsets("x", columns), inside, 0), inside)

    def rank_blocks(self, machine: Machine) -> None:
        count, spans = _RANKED_AT_ONCE // self.size, ceil_div(self.call.width, _RANKED_AT_ONCE)
        number, span = divide(program_number(machine, self.call), spans)
        row = self._row(machine, number)
        block = jnp.int32(span) * count + iota(count).reshape(count, 1)
        columns = block * self.size + iota(self.size)
        best = self._load_ranks(row, columns, columns < self.call.width).min(-1, keepdims=True)
        machine.store(
            "block_ranks", row.scratch_offsets(block, self.blocks), best, block < self.blocks
        )

    def select(self, machine: Machine) -> None:
        k, width = self.k, self.call.width
        row, slot = self._row(machine, program_number(machine, self.call)), slots(k)
        pick = functools.partial(self._pick, row)

        block = iota(next_power_of_two(self.blocks))
        block_ranks = machine.load(
            "block_ranks", row.scratch_offsets(block, self.blocks), block < self.blocks, LAST
        )
        kept = min(k, self.blocks)
        pick(block_ranks, block, kept, at=0)

        nth = slot.reshape(slot.size, 1)
        block = machine.load("picks", row.scratch_offsets(nth, 2 * k), nth < kept, self.blocks)
        columns = block * self.size + iota(self.size)
        candidates = self._load_ranks(row, columns, columns < width)
        pick(candidates.reshape(1, -1), columns.reshape(1, -1), k, at=k)

        # The winners are in column order. Each goes to the place given by how many beat it.
        def winners(number: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
            columns = machine.load("picks", row.scratch_offsets(k + number, 2 * k), number < k, 0)
            values = row.read("x", row.offsets("x", columns), number < k, 0)
            return columns, values, ranks(values, number < k)

        columns, values, own = winners(nth)
        _, _, others = winners(slot)
        place = row_sum(((others < own) | ((others == own) & (slot < nth))).astype(jnp.int32))
        row.store("indices", columns, place, nth < k)
        row.store("values", values, place, nth < k)

    def _pick(self, row: Rows, ranked: jax.Array, labels: jax.Array, k: int, at: int) -> None:
        """Write the labels of the `k` best ranks, in the order in which they stand."""
        bits = 8 * self.call.main.dtype.itemsize
        ranked >>= np.uint32(32 - bits)

        def settle_bit(number: Index, cut: jax.Array) -> jax.Array:
            higher = cut | np.uint32(1) << jnp.uint32(bits - 1 - number)
            return jnp.where(row_sum((ranked < higher).astype(jnp.int32)) < k, higher, cut)

        # A binary search for the k-th best rank takes the same time for every k.
        cut = loop(bits, settle_bit, jnp.zeros((1, 1), jnp.uint32))
        # One scan counts both kinds: ranks that beat the cut, and above them ranks that tie.
        kinds = jnp.where(ranked < cut, 1, jnp.where(ranked == cut, 2**16, 0)).astype(jnp.int32)
        room = k - (row_sum(kinds) & 0xFFFF)
        counts = jnp.cumsum(kinds, 1, dtype=jnp.int32)
        ties = counts >> 16
        taken = (ranked < cut) | ((ranked == cut) & (ties <= room))
        place = (counts & 0xFFFF) + jnp.minimum(ties, room) - 1
        row.machine.store("picks", row.scratch_offsets(at + place, 2 * self.k), labels, taken)
        row.machine.barrier()
