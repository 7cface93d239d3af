"""Lists the blocks of each program, in jnp, since the groups' sizes are traced.

The list has an item for each cluster's turn. It is dealt to the clusters in rounds, and every
second round goes in reverse. An item's two blocks are neighbours that share a factor. Where a group
has an odd number of such neighbours, the blocks left over pair up among themselves, and each loads
its own factors. So at most one program idles at the end of a group.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxfused._kernels.matrices import groups
from jaxfused._kernels.mosaic_gpu.products.plan import CLUSTER, Plan
from jaxfused._kernels.tiles.tiling import ceil_div
from jaxfused._kernels.types import Index

# This many consecutive blocks share a factor before the list moves on. The blocks that run at one
# time then find both of their factors in the L2 cache.
_BAND = 16


class Work(NamedTuple):
    """One block of a program."""

    first: jax.Array  # Its rows of the result. A spare block, which fills up a cluster, has none.
    end: jax.Array
    column_block: jax.Array
    matrix: jax.Array  # -1 if it has none.
    inner_start: jax.Array  # For an outer product, the first of its group's rows.
    length: jax.Array  # Of the inner axis.
    is_shared: jax.Array  # Whether its peer in the cluster needs one of the same factors.
    right_index: jax.Array  # For an outer product, 0 for `right` and 1 for `other_right`.


class Schedule(NamedTuple):
    items: jax.Array  # How many there are, with shape (1,).
    table: jax.Array  # (items, programs of a cluster, 8). Each `Work` fills one cache sector.


def item_of(cluster: Index, turn: Index, clusters: int) -> jax.Array:
    """The item that a cluster takes at a turn.

    An outer product's items are listed longest first. If every round were dealt in the same
    direction, the first cluster would get the longest item of each.
    """
    return turn * clusters + jnp.where(turn & 1 == 0, cluster, clusters - 1 - cluster)


def turn_count(cluster: Index, items: jax.Array, clusters: int) -> jax.Array:
    """How many items a cluster takes."""
    whole_rounds = lax.div(items, jnp.int32(clusters))
    return whole_rounds + (item_of(cluster, whole_rounds, clusters) < items).astype(jnp.int32)


class _Places(NamedTuple):
    """Where each item's blocks lie in their group's grid of blocks.

    A cluster's blocks are neighbours along the axis `paired`, and `other` is the second axis.
    """

    group: jax.Array
    paired: jax.Array
    other: jax.Array
    is_shared: jax.Array
    is_spare: jax.Array


def _places(paired: jax.Array, other: int, most_blocks: int) -> tuple[jax.Array, _Places]:
    """Lay out grids of `paired[g]` by `other` blocks. Returns the number of items too."""
    counts = (paired * other + CLUSTER - 1) // CLUSTER
    through = groups.running_sum(counts)
    most_items = ceil_div(most_blocks + paired.size * (CLUSTER - 1), CLUSTER)
    items = jnp.arange(most_items, dtype=jnp.int32)[:, None]
    group = groups.group_of(through, items)
    within = jnp.clip(items - (through - counts)[group], 0, jnp.maximum(counts[group] - 1, 0))
    rank, pairs = jnp.arange(CLUSTER, dtype=jnp.int32), paired[group] // CLUSTER

    band_pairs = _BAND // CLUSTER
    band, in_band = jnp.divmod(within, band_pairs * other)
    height = jnp.clip(pairs - band * band_pairs, 1, band_pairs)
    pair, across = band * band_pairs + lax.rem(in_band, height), lax.div(in_band, height)

    is_shared = within < pairs * other
    left_over = (within - pairs * other) * CLUSTER + rank
    return through[-1:], _Places(
        group,
        jnp.where(is_shared, pair * CLUSTER + rank, pairs * CLUSTER),
        jnp.where(is_shared, across, jnp.minimum(left_over, other - 1)),
        is_shared,
        ~is_shared & (left_over >= other),
    )


def _table(*fields: Index) -> jax.Array:
    """Stack the fields of `Work`."""
    return jnp.stack([own.astype(jnp.int32) for own in jnp.broadcast_arrays(*fields)], axis=-1)


def for_rows(
    plan: Plan, edges: jax.Array, matrices: jax.Array, rows: int, across: int, length: int
) -> Schedule:
    """For a `RowProduct` of `across` blocks of columns. A group without a matrix has -1."""
    down = (jnp.diff(edges) + (plan.rows - 1)) // plan.rows
    most_blocks = groups.most_tiles(rows, down.size, plan.rows) * across
    count, at = _places(down, across, most_blocks)
    first, matrix = edges[at.group] + at.paired * plan.rows, matrices[at.group]
    end = jnp.where(at.is_spare, first, jnp.minimum(first + plan.rows, edges[at.group + 1]))
    lengths = jnp.where(matrix < 0, 0, length)
    return Schedule(count, _table(first, end, at.other, matrix, 0, lengths, at.is_shared, 0))


def for_outer(plan: Plan, edges: jax.Array, height: int, width: int, right_count: int) -> Schedule:
    """For an `OuterProduct`, whose groups' results of `height` rows lie below one another.

    The blocks of two right factors are listed side by side, so that the left factor is still in
    the L2 cache when the second needs it.
    """
    by_size = groups.largest_first(edges)
    down, across = ceil_div(height, plan.rows), ceil_div(width, plan.columns)
    paired, other = (across, down) if plan.shares_left else (down, across)
    each = jnp.full(by_size.group.size, paired, jnp.int32)
    count, at = _places(each, other * right_count, each.size * down * across * right_count)
    right_index, unpaired = jnp.divmod(at.other, other)
    row, column = (unpaired, at.paired) if plan.shares_left else (at.paired, unpaired)
    start, stop, matrix = (field[at.group] for field in by_size)
    first = matrix * height + row * plan.rows
    end = jnp.where(at.is_spare, first, jnp.minimum(first + plan.rows, (matrix + 1) * height))
    table = _table(first, end, column, matrix, start, stop - start, at.is_shared, right_index)
    return Schedule(count, table)
