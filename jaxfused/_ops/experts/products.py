"""The steps that multiply groups of rows. `_ops/experts/kernels/products.py` names their operands.

The references loop over tiles of rows, so their time and memory grow with the rows, and not with
the rows times the groups.
"""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxfused._dispatch.matrix_op import Step
from jaxfused._kernels.call import Arrays
from jaxfused._kernels.tiles.tiling import clamp, next_power_of_two
from jaxfused._ops.experts import groups
from jaxfused._ops.experts.kernels import products as kernels
from jaxfused._ops.rows import accumulator, product, take_rows

_LOWEST_TILE, _HIGHEST_TILE = 8, 512


def _tiles(edges: jax.Array, rows: Any) -> tuple[jax.Array, jax.Array]:
    """Each tile's rows, with -1 for those that it lacks, and its group."""
    count, height = edges.shape[0] - 1, _HIGHEST_TILE
    if isinstance(rows, int) and isinstance(count, int):
        height = clamp(next_power_of_two(rows // (4 * count)), _LOWEST_TILE, _HIGHEST_TILE)
    first, end, group = groups.schedule(edges, rows, height)
    own = first[:, None] + jnp.arange(height, dtype=jnp.int32)
    return jnp.where(own < end[:, None], own, -1), group


def grouped(
    lhs: jax.Array,
    rhs: jax.Array,
    edges: jax.Array,
    matrices: Any,
    precision: lax.Precision,
    transposed: bool = False,
) -> jax.Array:
    """Each group's rows times its matrix, in at least float32. Other rows are 0."""
    rows, width = lhs.shape[0], rhs.shape[1 if transposed else 2]
    out = jnp.zeros_like(lhs, accumulator(lhs.dtype), (rows, width))
    if lhs.size == 0 or rhs.size == 0:
        return out
    at, matrix = _tiles(edges, rows)
    if matrices is not None:
        matrix = matrices[matrix]
        at = jnp.where(((matrix >= 0) & (matrix < rhs.shape[0]))[:, None], at, -1)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def of_tile(tile: tuple[jax.Array, jax.Array]) -> jax.Array:
        own = lax.dynamic_index_in_dim(rhs, tile[1], keepdims=False)
        return product(take_rows(lhs, tile[0]), own.T if transposed else own, precision)

    return out.at[at].set(lax.map(of_tile, (at, matrix)), mode="drop", wrap_negative_indices=False)


@dataclass(frozen=True)
class Product(Step):
    precision: lax.Precision
    dtype: Any
    transposed: bool = False
    clears: bool = False  # Whether rows without a matrix become 0. Otherwise nothing reads them.

    kernels = kernels.PRODUCT

    def reference(self, edges: jax.Array, matrices: Any = None, **factors: jax.Array) -> Arrays:
        terms = [
            grouped(factors[lhs], factors[rhs], edges, matrices, self.precision, self.transposed)
            for lhs, rhs in (("lhs", "rhs"), ("lhs2", "rhs2"))
            if lhs in factors
        ]
        return {"out": sum(terms[1:], terms[0]).astype(self.dtype)}


@dataclass(frozen=True)
class Outer(Step):
    """Each group's `lhs.T @ rhs`: the gradient of its matrix."""

    precision: lax.Precision
    dtype: Any
    transposed: bool = False  # Whether each result is.

    kernels = kernels.OUTER

    def reference(
        self, lhs: jax.Array, rhs: jax.Array, edges: jax.Array, tokens: Any = None
    ) -> Arrays:
        shape = edges.shape[0] - 1, lhs.shape[1], rhs.shape[1]
        out = jnp.zeros_like(rhs, accumulator(lhs.dtype), shape)

        @functools.partial(jax.checkpoint, prevent_cse=False)
        def add(out: jax.Array, tile: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
            at, group = tile
            own = take_rows(lhs, at if tokens is None else jnp.where(at < 0, -1, tokens[at]))
            return out.at[group].add(product(own.T, take_rows(rhs, at), self.precision)), None

        if rhs.size != 0 and out.size != 0:
            out, _ = lax.scan(add, out, _tiles(edges, rhs.shape[0]))
        return {"out": (out.mT if self.transposed else out).astype(self.dtype)}
