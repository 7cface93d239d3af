"""Exact top-k of rows that are held in registers.

Values become unsigned ranks, smallest best. A rank with its column in the low bits is unique, so
the winners are simply the k smallest, and each takes a subtraction and a minimum an element.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfused._kernels.call import RowCall
from jaxfused._kernels.cards import WARP
from jaxfused._kernels.tiles import tiling
from jaxfused._kernels.tiles.machine import Mask, loop
from jaxfused._kernels.tiles.rows import iota
from jaxfused._kernels.tiles.tiling import Tiling, ceil_div, clamp, next_power_of_two
from jaxfused._kernels.types import Index

LAST = np.uint32(0xFFFFFFFF)
_ALL_BUT_SIGN = np.uint32(0x7FFFFFFF)
_COLUMN_BITS = 16
_MOST_UNROLLED = 64  # In rounds times chunks. Unrolling gains up to 8%, but compiles slowly.
MOST_COLUMNS = 2**15
_CROWDED = 2**17  # Elements from which throughput counts, and not one row's latency.
_PER_THREAD, _PER_THREAD_CROWDED = 8, 32
_MOST_A_WARP = 48 * WARP  # The most elements that a warp holds, over all its rows.
# The k up to which rounds beat XLA's sort: for any number of rows, and from `_MANY_ROWS` on.
_FEW_ROUNDS, _MOST_ROUNDS, _MANY_ROWS = 16, 64, 1024

State = TypeVar("State")


def for_selecting(call: RowCall, width: int, one_chunk: bool = False) -> Tiling:
    """The tiling for selection. It gives a row few threads, which shuffle in each round."""
    padded, vector = next_power_of_two(width), tiling.VECTOR_BYTES // call.main.dtype.itemsize
    crowded = call.rows * padded >= _CROWDED and not one_chunk
    threads = clamp(padded // (_PER_THREAD_CROWDED if crowded else _PER_THREAD), 1, 32 * WARP)
    if crowded and threads == WARP // 2:
        threads = WARP  # A whole warp reduces integers in one instruction.
    chunk = min(threads * vector, padded) if crowded else padded
    if crowded and -width % chunk > width // 8:
        chunk //= 2
    warps = 4 if threads == 1 else ceil_div(threads, WARP)
    rows = warps * WARP // threads
    if crowded and threads == WARP:
        rows = tiling.previous_power_of_two(_MOST_A_WARP // width)
    return tiling.covering(width, min(rows, next_power_of_two(call.rows)), chunk, warps)


def too_many_rounds(call: RowCall) -> str | None:
    k = call.width_of("indices")
    if k <= (_MOST_ROUNDS if call.rows >= _MANY_ROWS else _FEW_ROUNDS):
        return None
    return f"XLA's sort is faster for a k as large as {k} at this shape"


def ranks(values: jax.Array, inside: Mask = None) -> jax.Array:
    """uint32s that ascend as `values` descend in `lax.top_k`'s order, with padding last.

    A type narrower than 32 bits fills the high bits.
    """
    size = 8 * values.dtype.itemsize
    bits = lax.bitcast_convert_type(values, np.dtype(f"uint{size}")).astype(jnp.uint32)
    bits <<= np.uint32(32 - size)
    if jnp.issubdtype(values.dtype, jnp.unsignedinteger):
        bits = ~bits
    elif jnp.issubdtype(values.dtype, jnp.integer):
        bits ^= _ALL_BUT_SIGN
    else:
        bits = jnp.where(bits > _ALL_BUT_SIGN, bits, bits ^ _ALL_BUT_SIGN)
    return bits if inside is None else jnp.where(inside, bits, LAST)


def slots(k: int) -> jax.Array:
    """The places of `k` results, padded to a power of two."""
    return iota(next_power_of_two(k))


def best_columns(
    ranks: Sequence[jax.Array], columns: Sequence[jax.Array], k: int, rank_bits: int
) -> jax.Array:
    """The columns of the `k` best ranks in `slots(k)`, best first, ties to the lower column.

    `ranks` and `columns` are lists of chunks.
    """
    low_bits = np.uint32(2**_COLUMN_BITS - 1)
    numbers = [column.astype(jnp.uint32) for column in columns]
    if rank_bits <= 32 - _COLUMN_BITS:
        keys = [rank & ~low_bits | number for rank, number in zip(ranks, numbers, strict=True)]
    else:
        # These ranks leave no room for the column. So each is replaced by the number of distinct
        # winners above it, which gives the same order.
        def demote(_: Index, best: jax.Array, keys: list[jax.Array]) -> list[jax.Array]:
            pairs = zip(ranks, keys, strict=True)
            return [jnp.where(rank > best, key + (low_bits + 1), key) for rank, key in pairs]

        keys = _ascending(ranks, k, demote, [jnp.broadcast_to(n, ranks[0].shape) for n in numbers])

    def record(slot: Index, best: jax.Array, winners: jax.Array) -> jax.Array:
        return jnp.where(slots(k) == slot, best, winners)

    winners = jnp.zeros((keys[0].shape[0], next_power_of_two(k)), jnp.uint32)
    return (_ascending(keys, k, record, winners) & low_bits).astype(jnp.int32)


def _ascending(
    keys: Sequence[jax.Array],
    count: int,
    visit: Callable[[Index, jax.Array, State], State],
    state: State,
) -> State:
    """Fold `visit(number, key, state)` over each row's `count` smallest distinct keys.

    If there are fewer, it starts over.
    """

    def step(number: Index, carry: tuple[jax.Array, State]) -> tuple[jax.Array, State]:
        floor, state = carry
        # Keys under the floor wrap around to the top, so winners need not be struck out.
        gaps = functools.reduce(jnp.minimum, (key - floor for key in keys))
        best = floor + gaps.min(-1, keepdims=True)
        return best + 1, visit(number, best, state)

    carry = (jnp.zeros((keys[0].shape[0], 1), jnp.uint32), state)
    if count * max(len(keys), 4) > _MOST_UNROLLED:
        return loop(count, step, carry)[1]
    for number in range(count):
        carry = step(number, carry)
    return carry[1]
