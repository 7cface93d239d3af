"""Cuts groups of rows into tiles, in jnp. Kernels and references follow the same schedule."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Schedule(NamedTuple):
    """For each tile, its rows and their group. The last tiles may have no rows."""

    first: jax.Array
    end: jax.Array
    group: jax.Array


def edges_of(sizes: jax.Array, rows: Any) -> jax.Array:
    """Where each group starts, and the last one ends. Whatever the sizes, they ascend to `rows`."""
    sizes = jnp.clip(sizes, 0, rows).astype(jnp.uint32)
    if isinstance(rows, int) and sizes.size * rows < 2**32:
        ends = jnp.minimum(jnp.cumsum(sizes), rows)
    else:  # The sum might wrap around.
        ends = jax.lax.associative_scan(lambda a, b: jnp.minimum(a + b, rows), sizes)
    return jnp.pad(ends.astype(jnp.int32), (1, 0))


def most_tiles(rows: Any, groups: Any, height: int) -> Any:
    """Each group can end in a tile that is not full, and no tile is empty."""
    return jax.core.min_dim(rows, (rows + groups * (height - 1)) // height)


def schedule(edges: jax.Array, rows: Any, height: int) -> Schedule:
    starts, ends = edges[:-1], edges[1:]
    counts = (ends - starts + (height - 1)) // height
    through = jnp.cumsum(counts, dtype=jnp.int32)
    tiles = jnp.arange(most_tiles(rows, starts.size, height), dtype=jnp.int32)[:, None]
    # Sums over a mask, in place of a search and three gathers, make this one fusion.
    is_own = (tiles < through) & (tiles >= through - counts)
    first = starts + (tiles - (through - counts)) * height
    fields = first, jnp.minimum(first + height, ends), jnp.arange(starts.size, dtype=jnp.int32)
    return Schedule(*(jnp.where(is_own, field, 0).sum(1, dtype=jnp.int32) for field in fields))
