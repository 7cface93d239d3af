"""Which of a layer's calls the ops can take. The framework runs, or refuses, all the others."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxfused._kernels.call import FLOATS
from jaxfused._ops.checks import fits

Axes = int | slice | Iterable[int]


def have_kernel_dtypes(*arrays_or_dtypes: ArrayLike | DTypeLike | None) -> bool:
    """Whether every argument is float32, bfloat16, float16 or None."""
    return all(jnp.result_type(a) in FLOATS for a in arrays_or_dtypes if a is not None)


def _sorted_axes(axes: Axes, rank: int) -> tuple[int, ...]:
    """Return the distinct axes in order, counted from the front."""
    if isinstance(axes, slice):
        axes = range(rank)[axes]
    elif not isinstance(axes, Iterable):
        axes = (axes,)
    return tuple(sorted({axis + rank if axis < 0 else axis for axis in axes}))


def norm_axes(
    x: ArrayLike, axes: Axes, weight_axes: Axes | None, epsilon: ArrayLike
) -> tuple[int, ...]:
    """Return `axes` in order if our norms take this call, and otherwise no axes.

    `weight_axes` are the axes that the layer's weights span, or None if it has no weights.
    """
    rank = jnp.ndim(x)
    reduced = _sorted_axes(axes, rank)
    fusable = (
        have_kernel_dtypes(x)
        and isinstance(epsilon, int | float)
        and all(0 <= axis < rank for axis in reduced)
        and (weight_axes is None or _sorted_axes(weight_axes, rank) == reduced)
    )
    return reduced if fusable else ()


def attention_is_fusable(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: ArrayLike | None,
    mask: ArrayLike | None,
) -> bool:
    """Whether these (batch..., length, heads, depth) arrays fit together and suit a kernel."""
    if any(a.ndim < 3 or 0 in a.shape for a in (query, key, value)):
        return False
    *batch, queries, heads, depth = query.shape
    keys = key.shape[-3]
    logits_shape = (*batch, heads, queries, keys)
    return (
        # A decoding step is bound by launches, and XLA builds its mask inside its own softmax.
        queries != 1
        and have_kernel_dtypes(query, bias)
        and query.dtype == key.dtype == value.dtype
        and key.shape[:-2] == value.shape[:-2] == (*batch, keys)
        and key.shape[-1] == depth
        and heads % key.shape[-2] == heads % value.shape[-2] == 0
        and all(fits(jnp.shape(a), logits_shape) for a in (bias, mask) if a is not None)
    )
