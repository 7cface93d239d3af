"""Cuts groups of rows into tiles, in jnp. Kernels and references follow the same schedule."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

_FEW = 512  # Groups that one launch can compare with one another sooner than several can search.


class Schedule(NamedTuple):
    """For each tile, its rows and their group. The last tiles may have no rows."""

    first: jax.Array
    end: jax.Array
    group: jax.Array


def _are_few(values: jax.Array) -> bool:
    return not isinstance(values.size, int) or values.size <= _FEW


def _running(values: jax.Array) -> jax.Array:
    """`cumsum`, which JAX 0.11.2 cannot run on a CPU once it is exported for a GPU too."""
    if _are_few(values):
        return jnp.where(jnp.tri(values.size, dtype=bool), values, 0).sum(1, dtype=values.dtype)
    return jax.lax.associative_scan(jnp.add, values)


def edges_of(sizes: jax.Array, rows: Any) -> jax.Array:
    """Where each group starts, and the last one ends. Whatever the sizes, they ascend to `rows`."""
    sizes = jnp.clip(sizes, 0, rows).astype(jnp.uint32)
    if isinstance(rows, int) and sizes.size * rows < 2**32:
        ends = jnp.minimum(_running(sizes), rows)
    else:  # The sum might wrap around.
        ends = jax.lax.associative_scan(lambda a, b: jnp.minimum(a + b, rows), sizes)
    return jnp.pad(ends.astype(jnp.int32), (1, 0))


def most_tiles(rows: Any, groups: Any, height: int) -> Any:
    """Each group can end in a tile that is not full, and no tile is empty."""
    return jax.core.min_dim(rows, (rows + groups * (height - 1)) // height)


def schedule(edges: jax.Array, rows: Any, height: int) -> Schedule:
    starts, ends = edges[:-1], edges[1:]
    counts = (ends - starts + (height - 1)) // height
    through = _running(counts)
    tiles = jnp.arange(most_tiles(rows, starts.size, height), dtype=jnp.int32)
    method = "compare_all" if _are_few(through) else "scan_unrolled"
    group = jnp.minimum(jnp.searchsorted(through, tiles, "right", method=method), starts.size - 1)
    end = ends[group]
    first = jnp.where(
        tiles < through[-1], starts[group] + (tiles - (through - counts)[group]) * height, end
    )
    return Schedule(first, jnp.minimum(first + height, end), group.astype(jnp.int32))
