"""Derivatives in both directions and of any order, around a `jax.custom_vjp`.

A `custom_vjp` alone refuses `jvp`, `jacfwd` and `hessian`. So the primitive's JVP rule stages the
`custom_vjp`'s pullback in a second, linear primitive. Transposed, that runs the backward kernel,
also under `checkpoint` and `scan`. Run forwards, it is the pullback's transpose in jnp.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxfused._dispatch import compat
from jaxfused._dispatch.op import Differentiable, Request
from jaxfused._dispatch.primitive import applying, bind, bind_flat
from jaxfused._dispatch.reference import reference, result_shapes
from jaxfused._kernels.call import Arrays

Values = Sequence[Any]
WantedTypes = tuple[tuple[str, Any], ...]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _with_backward_op(request: Request, wanted: WantedTypes, *arrays: jax.Array) -> Arrays:
    return bind(request, arrays)


def _forward(request: Any, wanted: WantedTypes, *arrays: jax.Array) -> tuple[Arrays, Arrays]:
    at_hand = request.named(arrays)
    at_hand |= applying(request)(request.op.saving(dict(wanted)), **at_hand)
    results = {name: at_hand[name] for name in result_shapes(request, arrays)}
    keeps = request.op.keeps(dict(wanted))
    return results, {name: at_hand[name] for name in keeps if name in at_hand}


def _backward(request: Any, wanted: WantedTypes, kept: Arrays, cotangents: Arrays) -> Any:
    op, types = request.op, dict(wanted)
    # Pytrees sort their keys, and the backward op's main operand has to come first.
    kept = {name: kept[name] for name in op.keeps(types) if name in kept}
    for name in filter(cotangents.__contains__, op.differentiable):
        # Without `check_vma`, each device has only its share of a replicated result's cotangent.
        shared = name in op.replicated and not compat.checks_varying_axes()
        kept[f"d{name}"] = lax.psum(cotangents[name], tuple(op.shared_axes) if shared else ())
    gradients = op.backward(applying(request), types, kept)
    if op.shared_axes and not compat.checks_varying_axes():
        # Likewise, each device gives its share of a replicated operand's gradient.
        shares = {f"d{name}" for name in types if name in op.replicated}
        gradients |= {n: gradients[n] / math.prod(op.shared_axes.values()) for n in shares}
    return tuple(
        _unbroadcast(gradients[f"d{name}"], types[name]) if name in types else None
        for name in request.operands
    )


_with_backward_op.defvjp(_forward, _backward)


def _unbroadcast(gradient: jax.Array, primal: Any) -> jax.Array:
    """Sum, cast and reshard a gradient to the type of its primal."""
    axes = [axis for axis, size in enumerate(primal.shape) if gradient.shape[axis] != size]
    gradient = gradient.sum(axes, keepdims=True).astype(primal.dtype)
    if jax.typeof(gradient).sharding.spec == primal.sharding.spec:
        return gradient
    return jax.sharding.reshard(gradient, primal.sharding)


def _restricted(function: Callable[..., Any], args: Values, free: Values) -> Callable[..., Any]:
    """`function` of the arguments numbered `free` alone, with the others held at `args`."""

    def restricted(*values: Any) -> Any:
        given = dict(zip(free, values, strict=True))
        return function(*(given.get(number, arg) for number, arg in enumerate(args)))

    return restricted


def _perturbed(primals: Values, tangents: Values) -> tuple[Values, Values, Values]:
    """The numbers, primals and tangents of the arguments that are being differentiated."""
    free = [
        number
        for number, tangent in enumerate(tangents)
        if type(tangent) is not ad.Zero and jnp.issubdtype(primals[number].dtype, jnp.inexact)
    ]
    return free, [primals[number] for number in free], [tangents[number] for number in free]


def _zero(primal: jax.Array) -> ad.Zero:
    return ad.Zero(jax.typeof(primal).to_tangent_aval())


def jvp(primals: Values, tangents: Values, *, request: Request) -> tuple[Values, Values]:
    free, values, tangents = _perturbed(primals, tangents)
    op = request.op
    if not (free and isinstance(op, Differentiable)):
        results = bind_flat(*primals, request=request)
        if not free:
            return results, [_zero(result) for result in results]
        in_jnp = _restricted(functools.partial(reference, request=request), primals, free)
        return results, jax.jvp(in_jnp, values, tangents)[1]

    wanted = tuple((request.operands[number], jax.typeof(primals[number])) for number in free)

    def forward(*arrays: jax.Array) -> tuple[Arrays, Arrays]:
        results = _with_backward_op(request, wanted, *arrays)
        return {name: results[name] for name in op.differentiable if name in results}, results

    smooth, pullback, named = jax.vjp(_restricted(forward, primals, free), *values, has_aux=True)
    residuals, tree = jax.tree.flatten(pullback)
    types = tuple((name, _zero(result).aval) for name, result in sorted(smooth.items()))
    pushed = tangent_p.bind(*residuals, *tangents, tree=tree, types=types)
    tangent_of = dict(zip(sorted(smooth), pushed, strict=True))
    names = sorted(named)
    return [named[n] for n in names], [tangent_of.get(n, _zero(named[n])) for n in names]


def transpose(cotangents: Values, *args: Any, request: Request) -> Values:
    """A backward op is linear in its cotangents, which lets a pullback run forwards."""
    free = [number for number, arg in enumerate(args) if ad.is_undefined_primal(arg)]
    linear = _restricted(functools.partial(reference, request=request), args, free)
    # Unlike `linear_transpose`, this takes loops that also carry what is not linear.
    _, transposed = jax.vjp(linear, *(ad.instantiate_zeros(ad.Zero(args[n].aval)) for n in free))
    pulled = dict(zip(free, transposed(list(map(ad.instantiate_zeros, cotangents))), strict=True))
    return [pulled.get(number) for number in range(len(args))]


# Operands: the leaves of a pullback, then the tangents of its function's arguments.
tangent_p = Primitive("jaxfused_tangent")
tangent_p.multiple_results = True


def _push_forward(*args: jax.Array, tree: Any, types: WantedTypes) -> Values:
    pullback, tangents = tree.unflatten(args[: tree.num_leaves]), args[tree.num_leaves :]
    return jax.tree.leaves(jax.linear_transpose(pullback, dict(types))(tuple(tangents)))


def _pull_back(cotangents: Values, *args: Any, tree: Any, types: WantedTypes) -> Values:
    pullback, tangents = tree.unflatten(args[: tree.num_leaves]), args[tree.num_leaves :]
    gradients = pullback(dict(zip(dict(types), map(ad.instantiate_zeros, cotangents), strict=True)))
    return [None] * tree.num_leaves + [
        gradient if ad.is_undefined_primal(tangent) else None
        for tangent, gradient in zip(tangents, gradients, strict=True)
    ]


def _tangent_jvp(primals: Values, tangents: Values, **params: Any) -> tuple[Values, Values]:
    free, values, tangents = _perturbed(primals, tangents)
    push = _restricted(functools.partial(_push_forward, **params), primals, free)
    return jax.jvp(push, values, tangents)


def _tangent_batch(args: Values, dims: Values, **params: Any) -> tuple[Values, Values]:
    pushed = jax.vmap(functools.partial(_push_forward, **params), tuple(dims))(*args)
    return pushed, [0] * len(pushed)


tangent_p.def_impl(_push_forward)
tangent_p.def_abstract_eval(lambda *_, tree, types: [aval for _, aval in types])
mlir.register_lowering(tangent_p, mlir.lower_fun(_push_forward))
ad.primitive_jvps[tangent_p] = _tangent_jvp
ad.primitive_transposes[tangent_p] = _pull_back
batching.primitive_batchers[tangent_p] = _tangent_batch
