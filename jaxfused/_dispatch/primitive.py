"""The one primitive behind every op, with its evaluation and batching rules."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive

from jaxfused._dispatch.op import Request
from jaxfused._dispatch.reference import result_avals, result_shapes
from jaxfused._kernels.call import Arrays

# Twins. JAX has to be told which primitives need `custom_partitioning`, and programs that do not
# use it must not pay for it.
PRIMITIVES = {False: Primitive("jaxfused"), True: Primitive("jaxfused_partitioned")}


def bind_flat(*arrays: jax.Array, request: Request) -> list[jax.Array]:
    return PRIMITIVES[request.partition].bind(*arrays, request=request)


def bind(request: Request, arrays: Sequence[jax.Array]) -> Arrays:
    results = bind_flat(*arrays, request=request)
    return dict(zip(result_shapes(request, arrays), results, strict=True))


_compiled = jax.jit(bind_flat, static_argnames="request")


def evaluate(*arrays: jax.Array, request: Request) -> list[jax.Array]:
    # The back end is chosen by lowering, so there has to be one. JAX's checks for NaN would come
    # back here to look for its source, and run on the results anyway.
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        return _compiled(*arrays, request=request)


def abstract_eval(*avals: Any, request: Request) -> list[Any]:
    return result_avals(request, avals)


def batch(
    arrays: Sequence[jax.Array], dims: Sequence[int | None], *, request: Request
) -> tuple[list[jax.Array], list[int]]:
    """The mapped axis becomes more rows, and an unmapped operand broadcasts along it."""
    arrays = [
        lax.expand_dims(array, [0]) if dim is None else jnp.moveaxis(array, dim, 0)
        for array, dim in zip(arrays, dims, strict=True)
    ]
    results = bind_flat(*arrays, request=request)
    return results, [0] * len(results)
