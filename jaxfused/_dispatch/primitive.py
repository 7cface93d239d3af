"""The one primitive behind every op, with its evaluation and batching rules."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive

from jaxfused._dispatch.op import Apply, Op, Request
from jaxfused._dispatch.reference import result_avals, result_shapes
from jaxfused._kernels.call import Arrays

jaxfused_p = Primitive("jaxfused")


def bind_flat(*arrays: jax.Array, request: Request) -> list[jax.Array]:
    return jaxfused_p.bind(*arrays, request=request)


def bind(request: Request, arrays: Sequence[jax.Array]) -> Arrays:
    results = bind_flat(*arrays, request=request)
    return dict(zip(result_shapes(request, arrays), results, strict=True))


def applying(request: Request) -> Apply:
    """Return a function that applies other ops with the settings of `request`."""

    def apply(op: Op, **operands: jax.Array) -> Arrays:
        other = dataclasses.replace(request, op=op, operands=tuple(operands))
        return bind(other, list(operands.values()))

    return apply


_compiled = jax.jit(bind_flat, static_argnames="request")


def evaluate(*arrays: jax.Array, request: Request) -> list[jax.Array]:
    """Run an eager call, compiled even under `disable_jit` since lowering picks the kernel."""
    # JAX's own checks would call this function again to find a NaN's source, so we check below.
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        results = _compiled(*arrays, request=request)
    for kind, is_invalid in (("nan", jnp.isnan), ("inf", jnp.isinf)):
        if getattr(jax.config, f"jax_debug_{kind}s") and any(is_invalid(r).any() for r in results):
            raise FloatingPointError(f"invalid value ({kind}) in jaxfused's {request.op.name}")
    return results


def abstract_eval(*avals: ShapedArray, request: Request) -> list[ShapedArray]:
    return result_avals(request, avals)


def batch(
    arrays: Sequence[jax.Array], dims: Sequence[int | None], *, request: Request
) -> tuple[list[jax.Array], list[int]]:
    """Turn the mapped axis into more rows, along which an unmapped operand broadcasts."""
    mapped = [name for name, dim in request.named(dims).items() if dim is not None]
    arrays = [
        lax.expand_dims(array, [0]) if dim is None else jnp.moveaxis(array, dim, 0)
        for array, dim in zip(arrays, dims, strict=True)
    ]
    op, named = request.op.batched(mapped, request.named(arrays))
    results = bind_flat(*named.values(), request=dataclasses.replace(request, op=op))
    return results, [0] * len(results)
