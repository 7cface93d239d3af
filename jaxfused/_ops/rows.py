"""jnp helpers that several ops share."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxfused._kernels.row import Row, gather, unfused, widen
from jaxfused._kernels.types import DType, Size


def whole_rows(x: jax.Array, shape: Sequence[Size], axes: Sequence[int]) -> jax.Array:
    """`x`, broadcast to `shape` along `axes` alone."""
    sizes = [size if axis in axes else 1 for axis, size in enumerate(shape, -len(shape))]
    wanted = jnp.broadcast_shapes(x.shape, tuple(sizes))
    return x if wanted[len(wanted) - x.ndim :] == x.shape else jnp.broadcast_to(x, wanted)


def soft_capped(logits: jax.Array, cap: float) -> jax.Array:
    """`cap * tanh(logits / cap)`, with the same bits in every fusion that uses it."""
    capped = unfused(cap * jnp.tanh(logits / cap))
    # XLA's fusions on a GPU differ in `tanh`'s last bit, which a huge cap makes a large number.
    return lax.optimization_barrier(capped) if cap > 2**10 else capped


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def saved_sum(row: Row, total: jax.Array, terms: jax.Array) -> jax.Array:
    """`total`, which is the forward pass's sum of `terms`, with the derivative of that sum."""
    return total


@saved_sum.defjvp
def _saved_sum_jvp(
    row: Row, primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    return saved_sum(row, *primals), row.sum(tangents[1])


def accumulator(factors: DType) -> DType:
    """The dtype in which products are added up."""
    if factors.itemsize >= 4:
        return factors
    return jnp.dtype("float32" if jnp.issubdtype(factors, jnp.floating) else "int32")


def product(
    a: jax.Array, b: jax.Array, precision: lax.Precision, dtype: DType | None = None
) -> jax.Array:
    """The product of two matrices, in the `accumulator` unless it is given a `dtype`."""
    dtype = accumulator(a.dtype) if dtype is None else dtype
    # qwix would quantise `jnp.matmul` and `lax.dot_general` here, but only in an eager call.
    return lax.dot(a, b, precision=precision, preferred_element_type=dtype)


def take_rows(x: jax.Array, rows: jax.Array) -> jax.Array:
    """`x[rows]`, and 0 where there is no such row."""
    if x.size == 0:
        return jnp.zeros_like(x, shape=rows.shape + x.shape[1:])
    return x.at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def positions(x: jax.Array, axis: int) -> jax.Array:
    return lax.broadcasted_iota(jnp.int32, x.shape, axis % x.ndim)


def scatter(values: jax.Array, indices: jax.Array, width: Size, axis: int = -1) -> jax.Array:
    """The transpose of `gather`: rows of `width` zeros, with `values` added at `indices`."""
    shape = list(values.shape)
    shape[axis] = width
    rows = jax.typeof(values).update(shape=tuple(shape))
    return jax.linear_transpose(lambda x: gather(x, indices, axis), rows)(values)[0]


def largest(x: jax.Array, k: Size, axis: int = -1) -> jax.Array:
    """The indices that `lax.top_k` gives on a CPU. On a GPU it can misplace a NaN."""

    def indices(keys: jax.Array) -> jax.Array:
        return lax.top_k(keys, k, axis=axis)[1]

    if not jnp.issubdtype(x.dtype, jnp.floating):
        return indices(x)
    if x.dtype.itemsize == 2:  # float32 holds these keys exactly, and has XLA's fast paths.
        return indices(_ordered_integers(x).astype(jnp.float32))
    return lax.platform_dependent(
        widen(x), cpu=indices, tpu=indices, default=lambda x: indices(_ordered_integers(x))
    )


def _ordered_integers(x: jax.Array) -> jax.Array:
    """Integers in the total order of the floats `x`, from -NaN to +NaN."""
    bits = lax.bitcast_convert_type(x, jnp.dtype(f"int{8 * x.dtype.itemsize}"))
    return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)
