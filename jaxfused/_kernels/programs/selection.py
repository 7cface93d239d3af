"""Exact top-k of rows that are held in registers.

Values become unsigned ranks, smallest best. A rank with its column in the low bits is unique, so
the winners are simply the k smallest, and each takes a subtraction and a minimum an element.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfused._kernels.tiles.machine import Mask, loop
from jaxfused._kernels.tiles.rows import iota
from jaxfused._kernels.tiles.tiling import next_power_of_two

LAST = np.uint32(0xFFFFFFFF)
_ALL_BUT_SIGN = np.uint32(0x7FFFFFFF)
_COLUMN_BITS = 16
MOST_COLUMNS = 2**15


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
    return iota(next_power_of_two(k))


def best_columns(
    ranks: Sequence[jax.Array], columns: Sequence[jax.Array], k: int, rank_bits: int
) -> jax.Array:
    """The columns of the `k` best ranks in `slots(k)`, best first, ties to the lower column.

    `ranks` and `columns` are lists of chunks.
    """
    low_bits = np.uint32(2**_COLUMN_BITS - 1)
    if rank_bits > 32 - _COLUMN_BITS:
        # No room for the column. The count of distinct winners above a rank orders it as well.
        def demote(number: Any, best: jax.Array, levels: list[jax.Array]) -> list[jax.Array]:
            level = jnp.uint32(number + 1) << _COLUMN_BITS
            return [jnp.where(r > best, level, old) for r, old in zip(ranks, levels, strict=True)]

        ranks = _ascending(ranks, k, demote, [jnp.zeros_like(rank) for rank in ranks])
    else:
        ranks = [rank & ~low_bits for rank in ranks]
    keys = [rank | column.astype(jnp.uint32) for rank, column in zip(ranks, columns, strict=True)]

    def record(slot: Any, best: jax.Array, winners: jax.Array) -> jax.Array:
        return jnp.where(slots(k) == slot, best, winners)

    winners = jnp.zeros((keys[0].shape[0], next_power_of_two(k)), jnp.uint32)
    return (_ascending(keys, k, record, winners) & low_bits).astype(jnp.int32)


def _ascending(keys: Sequence[jax.Array], count: int, visit: Callable[..., Any], state: Any) -> Any:
    """Fold `visit(number, key, state)` over each row's `count` smallest distinct keys.

    If there are fewer, the largest is visited again.
    """

    def step(number: Any, carry: Any) -> Any:
        floor, previous, state = carry
        # Keys under the floor wrap around to the top, so winners need not be struck out.
        gaps = functools.reduce(jnp.minimum, (key - floor for key in keys))
        best = jnp.maximum(floor + gaps.min(-1, keepdims=True), previous)
        return best + 1, best, visit(number, best, state)

    zeros = jnp.zeros((keys[0].shape[0], 1), jnp.uint32)
    return loop(count, step, (zeros, zeros, state))[-1]
