"""Products of groups of rows in jnp, for the steps' references.

They loop over tiles of rows, so their time and memory grow with the rows, and not with the rows
times the groups.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxfused._kernels.matrices import groups
from jaxfused._kernels.tiles.tiling import clamp, next_power_of_two
from jaxfused._kernels.types import Size
from jaxfused._ops.rows import accumulator, product, take_rows

_LOWEST_TILE, _HIGHEST_TILE = 8, 512


def _tiles(edges: jax.Array, rows: Size) -> tuple[jax.Array, jax.Array]:
    """Each tile's rows, with -1 for those that it lacks, and its group."""
    count, height = edges.shape[0] - 1, _HIGHEST_TILE
    if isinstance(rows, int) and isinstance(count, int):
        height = clamp(next_power_of_two(rows // (4 * count)), _LOWEST_TILE, _HIGHEST_TILE)
    first, end, group = groups.tiles(edges, rows, height)
    own = first[:, None] + jnp.arange(height, dtype=jnp.int32)
    return jnp.where(own < end[:, None], own, -1), group


def grouped(
    lhs: jax.Array,
    rhs: jax.Array,
    edges: jax.Array,
    precision: lax.Precision,
    *,
    matrices: jax.Array | None = None,
    bias: jax.Array | None = None,
    transposed: bool = False,
) -> jax.Array:
    """Each group's rows times its matrix, plus its bias, in at least float32. Other rows are 0."""
    rows, width = lhs.shape[0], rhs.shape[1 if transposed else 2]
    out = jnp.zeros_like(lhs, accumulator(lhs.dtype), (rows, width))
    if out.size == 0 or rhs.shape[0] == 0:
        return out
    at, group = _tiles(edges, rows)
    matrix = group if matrices is None else matrices[group]
    at = jnp.where(((matrix >= 0) & (matrix < rhs.shape[0]))[:, None], at, -1)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def of_tile(tile: tuple[jax.Array, jax.Array]) -> jax.Array:
        at, matrix = tile
        own = lax.dynamic_index_in_dim(rhs, matrix, keepdims=False)
        total = product(take_rows(lhs, at), own.T if transposed else own, precision)
        if bias is None:
            return total
        return total + lax.dynamic_index_in_dim(bias, matrix).astype(total.dtype)

    return out.at[at].set(lax.map(of_tile, (at, matrix)), mode="drop", wrap_negative_indices=False)


def summed_by_group(
    of_rows: Callable[[jax.Array], jax.Array], edges: jax.Array, rows: Size, zeros: jax.Array
) -> jax.Array:
    """Add `of_rows` of each tile to its group's entry of `zeros`. A missing row's number is -1."""

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def add(sums: jax.Array, tile: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        at, group = tile
        return sums.at[group].add(of_rows(at)), None

    if rows == 0 or zeros.size == 0:
        return zeros
    return lax.scan(add, zeros, _tiles(edges, rows))[0]
