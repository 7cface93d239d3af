"""The one primitive behind every op, with its evaluation and batching rules."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching

from jaxfused._dispatch.op import Request
from jaxfused._dispatch.reference import result_avals, result_shapes
from jaxfused._kernels.call import Arrays

rowwise_p = Primitive("jaxfused")
rowwise_p.multiple_results = True


def bind(request: Request, arrays: Sequence[jax.Array]) -> Arrays:
    results = rowwise_p.bind(*arrays, request=request)
    return dict(zip(result_shapes(request, arrays), results, strict=True))


@functools.partial(jax.jit, static_argnames="request")
def _compiled(*arrays: jax.Array, request: Request) -> list[jax.Array]:
    return rowwise_p.bind(*arrays, request=request)


@rowwise_p.def_impl
def _evaluate(*arrays: jax.Array, request: Request) -> list[jax.Array]:
    with jax.disable_jit(False):  # The back end is chosen by lowering, so there has to be one.
        return _compiled(*arrays, request=request)


@rowwise_p.def_abstract_eval
def _abstract_eval(*avals: Any, request: Request) -> list[Any]:
    return result_avals(request, avals)


def _batch(
    arrays: Sequence[jax.Array], dims: Sequence[int | None], *, request: Request
) -> tuple[list[jax.Array], list[int]]:
    """The mapped axis becomes more rows, and an unmapped operand broadcasts along it."""
    arrays = [
        lax.expand_dims(array, [0]) if dim is None else jnp.moveaxis(array, dim, 0)
        for array, dim in zip(arrays, dims, strict=True)
    ]
    results = rowwise_p.bind(*arrays, request=request)
    return results, [0] * len(results)


batching.primitive_batchers[rowwise_p] = _batch
