"""Derivatives in both directions and of any order, around a `jax.custom_vjp`.

A `custom_vjp` alone refuses `jvp`, `jacfwd` and `hessian`. So the primitive's JVP rule stages the
`custom_vjp`'s pullback in a second, linear primitive. Transposed, that runs the backward kernel,
also under `checkpoint` and `scan`. Run forwards, it is the pullback's transpose in jnp.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.tree_util import PyTreeDef

from jaxfused._dispatch import compat
from jaxfused._dispatch.op import Differentiable, Request
from jaxfused._dispatch.primitive import applying, bind, bind_flat
from jaxfused._dispatch.reference import reference, result_shapes
from jaxfused._kernels.call import Arrays

Primals: TypeAlias = Sequence[jax.Array]
# Tangents or cotangents, in which JAX writes a symbolic `Zero` for one that is known to vanish.
Tangents: TypeAlias = Sequence[jax.Array | ad.Zero]
# In a transpose rule, the arguments that the function is linear in have no value.
Argument: TypeAlias = jax.Array | ad.UndefinedPrimal
# Pairs of a name and a type, which unlike a dictionary can be hashed.
NamedTypes: TypeAlias = tuple[tuple[str, ShapedArray], ...]

Result = TypeVar("Result")


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _with_backward_op(
    op: Differentiable, request: Request, wanted: NamedTypes, *arrays: jax.Array
) -> Arrays:
    return bind(request, arrays)


def _forward(
    op: Differentiable, request: Request, wanted: NamedTypes, *arrays: jax.Array
) -> tuple[Arrays, Arrays]:
    at_hand = request.named(arrays)
    at_hand |= applying(request)(op.saving(dict(wanted)), **at_hand)
    results = {name: at_hand[name] for name in result_shapes(request, arrays)}
    for name, label in op.checkpoint_names.items():
        if name in at_hand:
            at_hand[name] = checkpoint_name(at_hand[name], label)
    kept = {name: at_hand[name] for name in op.keeps(dict(wanted)) if name in at_hand}
    return results, kept


def _backward(
    op: Differentiable, request: Request, wanted: NamedTypes, kept: Arrays, cotangents: Arrays
) -> tuple[jax.Array | None, ...]:
    types = dict(wanted)
    # Without `check_vma`, the devices of a split row each hold a share of a replicated array's
    # cotangent, and JAX expects a share of a replicated operand's gradient from each.
    in_shares = bool(op.shared_axes) and not compat.checks_varying_axes()

    # Pytrees sort their keys, and the backward op's main operand has to come first.
    kept = {name: kept[name] for name in op.keeps(types) if name in kept}
    for name in op.differentiable:
        if name in cotangents:
            axes = tuple(op.shared_axes) if in_shares and name in op.replicated else ()
            kept[f"d{name}"] = lax.psum(cotangents[name], axes)

    gradients = dict(op.backward(applying(request), types, kept))
    for name in types:
        if in_shares and name in op.replicated:
            gradients[f"d{name}"] /= math.prod(op.shared_axes.values())
    return tuple(
        _unbroadcast(gradients[f"d{name}"], types[name]) if name in types else None
        for name in request.operands
    )


_with_backward_op.defvjp(_forward, _backward)


def _unbroadcast(gradient: jax.Array, primal: ShapedArray) -> jax.Array:
    """Sum, cast and reshard a gradient to the type of its primal."""
    axes = [axis for axis, size in enumerate(primal.shape) if gradient.shape[axis] != size]
    if axes:
        gradient = gradient.sum(axes, keepdims=True)
    gradient = gradient.astype(primal.dtype)
    if jax.typeof(gradient).sharding.spec == primal.sharding.spec:
        return gradient
    return jax.sharding.reshard(gradient, primal.sharding)


def _restricted(
    function: Callable[..., Result], args: Sequence[Argument], free: Sequence[int]
) -> Callable[..., Result]:
    """Return `function` of the arguments numbered `free`, with the others held at `args`."""

    def restricted(*values: jax.Array) -> Result:
        given = dict(zip(free, values, strict=True))
        return function(*(given.get(number, arg) for number, arg in enumerate(args)))

    return restricted


def _perturbed(primals: Primals, tangents: Tangents) -> tuple[list[int], Primals, Tangents]:
    """Return the numbers, primals and tangents of the arguments that are being differentiated."""
    free = [
        number
        for number, tangent in enumerate(tangents)
        if type(tangent) is not ad.Zero and jnp.issubdtype(primals[number].dtype, jnp.inexact)
    ]
    return free, [primals[number] for number in free], [tangents[number] for number in free]


def _in_jnp(request: Request) -> Callable[..., list[jax.Array]]:
    """Return the call as a function that JAX can differentiate and transpose."""
    request = dataclasses.replace(request, op=request.op.for_derivatives())
    return functools.partial(reference, request=request)


def _tangent_type(primal: jax.Array) -> ShapedArray:
    return jax.typeof(primal).to_tangent_aval()


def jvp(primals: Primals, tangents: Tangents, *, request: Request) -> tuple[Primals, Tangents]:
    """The primitive's JVP rule. Its results come from the kernels, whatever the tangents do."""
    free, values, tangents = _perturbed(primals, tangents)
    op = request.op
    if not (free and isinstance(op, Differentiable)):
        results = bind_flat(*primals, request=request)
        if not free:
            return results, [ad.Zero(_tangent_type(result)) for result in results]
        in_jnp = _restricted(_in_jnp(request), primals, free)
        return results, jax.jvp(in_jnp, values, tangents)[1]

    wanted = tuple((request.operands[number], jax.typeof(primals[number])) for number in free)

    def forward(*arrays: jax.Array) -> tuple[Arrays, Arrays]:
        results = _with_backward_op(op, request, wanted, *arrays)
        return {name: results[name] for name in op.differentiable if name in results}, results

    smooth, pullback, named = jax.vjp(_restricted(forward, primals, free), *values, has_aux=True)
    residuals, tree = jax.tree.flatten(pullback)
    types = tuple((name, _tangent_type(smooth[name])) for name in sorted(smooth))
    pushed = tangent_p.bind(*residuals, *tangents, tree=tree, types=types)
    tangent_of = {name: ad.Zero(_tangent_type(result)) for name, result in named.items()}
    tangent_of.update(zip(sorted(smooth), pushed, strict=True))
    names = sorted(named)
    return [named[name] for name in names], [tangent_of[name] for name in names]


def transpose(cotangents: Tangents, *args: Argument, request: Request) -> list[jax.Array | None]:
    """The primitive's transpose rule, which lets a pullback run forwards.

    Only backward ops are transposed, since they are linear in the cotangents that they take.
    """
    zeros = {
        number: ad.instantiate_zeros(ad.Zero(arg.aval))
        for number, arg in enumerate(args)
        if isinstance(arg, ad.UndefinedPrimal)
    }
    linear = _restricted(_in_jnp(request), args, list(zeros))
    # Unlike `linear_transpose`, `vjp` takes loops that also carry values which are not linear.
    _, transposed = jax.vjp(linear, *zeros.values())
    gradients = transposed([ad.instantiate_zeros(cotangent) for cotangent in cotangents])
    gradient_of = dict(zip(zeros, gradients, strict=True))
    return [gradient_of.get(number) for number in range(len(args))]


# This primitive's operands are the leaves of a pullback, whose structure is `tree`, and then the
# tangents of the differentiated operands. Its results are tangents, of the given `types`.
tangent_p = Primitive("jaxfused_tangent")
tangent_p.multiple_results = True


def _push_forward(*args: jax.Array, tree: PyTreeDef, types: NamedTypes) -> list[jax.Array]:
    pullback = tree.unflatten(args[: tree.num_leaves])
    tangents = args[tree.num_leaves :]
    return jax.tree.leaves(jax.linear_transpose(pullback, dict(types))(tangents))


def _pull_back(
    cotangents: Tangents, *args: Argument, tree: PyTreeDef, types: NamedTypes
) -> list[jax.Array | None]:
    pullback = tree.unflatten(args[: tree.num_leaves])
    tangents = args[tree.num_leaves :]
    names = [name for name, _ in types]
    gradients = pullback(dict(zip(names, map(ad.instantiate_zeros, cotangents), strict=True)))
    results: list[jax.Array | None] = [None] * tree.num_leaves
    for tangent, gradient in zip(tangents, gradients, strict=True):
        results.append(gradient if ad.is_undefined_primal(tangent) else None)
    return results


def _tangent_jvp(
    primals: Primals, tangents: Tangents, *, tree: PyTreeDef, types: NamedTypes
) -> tuple[Primals, Tangents]:
    free, values, tangents = _perturbed(primals, tangents)
    push = functools.partial(_push_forward, tree=tree, types=types)
    return jax.jvp(_restricted(push, primals, free), values, tangents)


def _tangent_batch(
    args: Primals, dims: Sequence[int | None], *, tree: PyTreeDef, types: NamedTypes
) -> tuple[Primals, list[int]]:
    push = functools.partial(_push_forward, tree=tree, types=types)
    pushed = jax.vmap(push, tuple(dims))(*args)
    return pushed, [0] * len(pushed)


tangent_p.def_impl(_push_forward)
tangent_p.def_abstract_eval(lambda *_, tree, types: [aval for _, aval in types])
mlir.register_lowering(tangent_p, mlir.lower_fun(_push_forward))
ad.primitive_jvps[tangent_p] = _tangent_jvp
ad.primitive_transposes[tangent_p] = _pull_back
batching.primitive_batchers[tangent_p] = _tangent_batch
