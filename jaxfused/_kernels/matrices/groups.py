"""Cuts groups of rows into tiles, in jnp. Kernels and references follow the same tiles."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxfused._kernels.types import Size

# Up to this many groups, comparing all with all in one launch beats a search or a scan in several.
_FEW = 512


class Tiles(NamedTuple):
    """For each tile, its rows and their group. The last tiles may have no rows."""

    first: jax.Array
    end: jax.Array
    group: jax.Array


def _are_few(values: jax.Array) -> bool:
    return not isinstance(values.size, int) or values.size <= _FEW


def running_sum(values: jax.Array) -> jax.Array:
    """`cumsum`, which JAX 0.11.2 cannot run on a CPU once it is exported for a GPU too."""
    if _are_few(values):
        return jnp.where(jnp.tri(values.size, dtype=bool), values, 0).sum(1, dtype=values.dtype)
    return lax.associative_scan(jnp.add, values)


def group_of(ends: jax.Array, positions: jax.Array) -> jax.Array:
    """The group that holds each position. Positions past the last group count as its own."""
    method = "compare_all" if _are_few(ends) else "scan_unrolled"
    groups = jnp.searchsorted(ends, positions, "right", method=method)
    return jnp.minimum(groups, ends.size - 1).astype(jnp.int32)


def edges_of(sizes: jax.Array, rows: Size) -> jax.Array:
    """Where each group starts, and the last one ends. Whatever the sizes, they ascend to `rows`."""
    sizes = jnp.clip(sizes, 0, rows).astype(jnp.uint32)
    if isinstance(rows, int) and sizes.size * rows < 2**32:
        ends = jnp.minimum(running_sum(sizes), rows)
    else:  # The sum might wrap around.
        ends = lax.associative_scan(lambda a, b: jnp.minimum(a + b, rows), sizes)
    return jnp.pad(ends.astype(jnp.int32), (1, 0))


def most_tiles(rows: Size, groups: Size, height: int) -> Size:
    """A bound on the number of tiles. Each group can end in a partial tile, but none is empty."""
    return jax.core.min_dim(rows, (rows + groups * (height - 1)) // height)


def tiles(edges: jax.Array, rows: Size, height: int) -> Tiles:
    """Cut each group into tiles of at most `height` rows."""
    starts, ends = edges[:-1], edges[1:]
    counts = (ends - starts + (height - 1)) // height
    through = running_sum(counts)
    numbers = jnp.arange(most_tiles(rows, starts.size, height), dtype=jnp.int32)
    group = group_of(through, numbers)
    within, end = numbers - (through - counts)[group], ends[group]
    first = jnp.where(numbers < through[-1], starts[group] + within * height, end)
    return Tiles(first, jnp.minimum(first + height, end), group)


def largest_first(edges: jax.Array) -> Tiles:
    """Whole groups, in the order that leaves the card the least idle time at the end."""
    starts, ends = edges[:-1], edges[1:]
    numbers = jnp.arange(starts.size, dtype=jnp.int32)
    _, *fields = lax.sort((starts - ends, starts, ends, numbers), num_keys=1)
    return Tiles(*fields)
