"""The primitive's lowering rule. Only here are the platform and the sharding known.

A call on a mesh is first reduced to the call that one device makes, and an op that is made of
steps to those steps. Each of them comes back to this rule, which then picks its back end.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jaxfused._dispatch import backends, compat, explain, hook, partitioning, private, sharding
from jaxfused._dispatch.backends import BACKENDS, FASTEST, FASTEST_INSTALLED, Choice
from jaxfused._dispatch.compat import Context, shaped
from jaxfused._dispatch.op import Op, Request
from jaxfused._dispatch.primitive import applying
from jaxfused._dispatch.reference import (
    mesh_of,
    reference,
    result_shapes,
    standard_promotion,
    types_of,
)
from jaxfused._kernels.call import Arrays, Call
from jaxfused._kernels.cards import H100
from jaxfused._kernels.types import Size

Values: TypeAlias = Sequence[ir.Value]

_EMPTY = "an empty array leaves nothing to launch"
_AMPERE = 80


def lower(ctx: Context, *values: ir.Value, request: Request, cuda: bool) -> Values:
    # Varying axes have done their job by now, and the Pallas interpreter trips over them.
    avals = compat.without_varying_axes(ctx.avals_in)
    ctx = ctx.replace(avals_in=avals)
    mesh = mesh_of(avals)
    only_explicit = mesh.explicit_axes and all(mesh.shape[axis] == 1 for axis in mesh.auto_axes)
    if only_explicit and not _is_empty(ctx):
        return mlir.lower_fun(sharding.over_explicit_mesh)(ctx, *values, request=request)

    op = request.op.without_idle_axes()
    request = dataclasses.replace(request, op=op.on_cpu() if compat.is_for_cpu(ctx) else op)
    lower_locally = functools.partial(_lower_locally, ctx, values, request, cuda)
    if op.partitions_reference and (mesh.explicit_axes or not compat.is_one_device(ctx)):
        obstacle = _EMPTY if _is_empty(ctx) else _program_obstacle(ctx, request)
        if not obstacle:
            return partitioning.over_auto_mesh(ctx, values, request)
        if mesh.explicit_axes:  # Steps have no sharding rules for Explicit axes.
            explain.note(request, avals[0], "xla", obstacle)
            lower_locally = functools.partial(_lower_reference, ctx, values, request)
    return compat.on_shards(request.op.shared_axes, lower_locally)


def _lower_locally(ctx: Context, values: Values, request: Request, cuda: bool) -> Values:
    """Lower a call as its steps, its kernel or its reference."""
    if request.op.shared_axes and explain.is_asking(request):
        request = _with_collectives(ctx, request)
    if steps := request.op.in_steps():
        return mlir.lower_fun(functools.partial(_in_steps, steps, request))(ctx, *values)
    if not request.op.kernels:
        return _lower_reference(ctx, values, request)

    call = _describe(ctx, request)
    if request.implementation == "xla":
        choice = Choice[Values]("xla", "requested")
    elif _is_empty(ctx):
        choice = Choice("xla", _EMPTY)
    else:
        obstacle = _obstacle_at_any_size(ctx, request, call, cuda)
        if not obstacle and not compat.is_one_device(ctx):
            # The choice waits until XLA has split the call, and each device's share comes back.
            return partitioning.over_auto_mesh(ctx, values, request)
        choice = _choose(ctx, values, request, call, obstacle or call.declines())
    _note(ctx, request, choice)
    return _lower_reference(ctx, values, request) if choice.lowered is None else choice.lowered


def _lower_reference(ctx: Context, values: Values, request: Request) -> Values:
    return mlir.lower_fun(reference)(ctx, *values, request=request)


def _in_steps(
    steps: Callable[..., Arrays], request: Request, *arrays: jax.Array
) -> list[jax.Array]:
    """Apply an op's steps. Those that a named back end has no kernel for get the default."""
    named = BACKENDS.get(request.implementation or "")
    next_request = request
    covered: list[bool] = []

    def apply(op: Op, **operands: jax.Array) -> Arrays:
        nonlocal next_request
        step = next_request
        # `explain` lists the call's collectives with its first step, and indents the others.
        next_request = dataclasses.replace(request, collectives=(), is_later_step=True)
        if named and op.kernels:
            covered.append(named.covers(op.kernels))
            if not covered[-1]:
                step = dataclasses.replace(step, implementation=None)
        return applying(step)(op, **operands)

    with standard_promotion():
        results = steps(apply, **request.named(arrays))
    if covered and not any(covered) and all(array.size for array in arrays):
        raise _refusal(request, arrays[0], "it has no kernel for any step of this op")
    return jax.tree.leaves(results)


def _with_collectives(ctx: Context, request: Request) -> Request:
    """Add the collectives over the op's `shared_axes` to those that `explain` lists."""
    added = request.op.exchanges() or _collectives_of_a_row(ctx, request)
    distinct = tuple(dict.fromkeys([*request.collectives, *added]))
    return dataclasses.replace(request, collectives=distinct)


def _collectives_of_a_row(ctx: Context, request: Request) -> list[str]:
    """Describe what a split row exchanges. The kernels use the same ones as the reference."""
    text = str(jax.make_jaxpr(functools.partial(reference, request=request))(*ctx.avals_in))
    kinds = {
        "psum": "all-reduces of a few numbers a row",
        "all_gather": "an all-gather of candidates",
    }
    over = explain.over(request.op.shared_axes)
    return [f"adds {kind} {over}" for primitive, kind in kinds.items() if primitive in text]


def _describe(ctx: Context, request: Request) -> Call:
    card = request.card or compat.target_card(ctx)
    if card is None or request.implementation == "interpret":
        card = H100
    avals = shaped(ctx.avals_in)
    return request.op.describe(types_of(request, avals), result_shapes(request, avals), card)


def _choose(
    ctx: Context, values: Values, request: Request, call: Call, obstacle: str | None
) -> Choice[Values]:
    """Lower a call with the named back end or the fastest. An `obstacle` rules out all kernels."""
    named = request.implementation
    lower_kernel = functools.partial(_lower_kernel, ctx, values, call)
    if named is None:
        if isinstance(obstacle, private.Missing):
            backends.warn_once(call.op, obstacle)
        return Choice("xla", obstacle) if obstacle else backends.lower_fastest(call, lower_kernel)
    if reason := obstacle or BACKENDS[named].declines(call):
        raise _refusal(request, call.main, reason)
    try:
        return Choice(named, "requested", lower_kernel(named))
    except Exception as error:
        raise _refusal(request, call.main, backends.fault(named, error)) from error


def _refusal(request: Request, main: jax.Array | jax.ShapeDtypeStruct, reason: str) -> ValueError:
    return ValueError(
        f"implementation={request.implementation!r} cannot run {request.op.name} on {main.dtype}"
        f"{list(main.shape)}: {reason}. With implementation=None and JAXFUSED_IMPLEMENTATION "
        "unset, jaxfused picks one that can."
    )


def _note(ctx: Context, request: Request, choice: Choice[Values]) -> None:
    reasons = [choice.reason, *request.collectives]
    # A call that has to gather an operand should not be praised as the fastest.
    gathers = any("gather" in collective for collective in request.collectives)
    if gathers and choice.reason in (FASTEST, FASTEST_INSTALLED):
        del reasons[0]
    explain.note(request, shaped(ctx.avals_in)[0], choice.implementation, "; ".join(reasons))


def _obstacle_at_any_size(ctx: Context, request: Request, call: Call, cuda: bool) -> str | None:
    """Say why no kernel could run the call, however it were split over devices."""
    named = request.implementation
    needs_gpu = named is None or BACKENDS[named].needs_gpu
    if needs_gpu and (obstacle := _gpu_obstacle(ctx, request, cuda)):
        return obstacle
    return _program_obstacle(ctx, request) or call.declines_at_any_size()


def _gpu_obstacle(ctx: Context, request: Request, cuda: bool) -> str | None:
    if not cuda:
        return "the kernels need an NVIDIA GPU, and this program is compiled for another device"
    if compat.is_export(ctx):
        return "kernels are not stable across versions, as jax.export requires"
    card = request.card or compat.target_card(ctx)
    if card is None:
        return "the card is unknown; compile on the GPU itself"
    if card.capability < _AMPERE:
        return f"the kernels need an Ampere card or newer, and this one is {card.name}"
    return compat.mixed_cards_obstacle()


def _program_obstacle(ctx: Context, request: Request) -> str | None:
    if not all(isinstance(size, int) for size in _sizes(ctx)):
        return "the kernels need static shapes, and these are symbolic"
    if compat.is_one_device(ctx):
        return None
    if not request.partition:
        return "JAXFUSED_PARTITION=0 leaves an Auto mesh to XLA; unset it"
    if compat.is_export(ctx):
        return "an exported program cannot call back to have a kernel partitioned"
    return hook.obstacle(ctx, explain.lacks_devices())


def _sizes(ctx: Context) -> list[Size]:
    return [size for aval in shaped([*ctx.avals_in, *ctx.avals_out]) for size in aval.shape]


def _is_empty(ctx: Context) -> bool:
    return 0 in _sizes(ctx)


def _lower_kernel(ctx: Context, values: Values, call: Call, name: str) -> Values:
    backend = BACKENDS[name].load()

    def kernel(*arrays: jax.Array) -> list[jax.Array]:
        results = backend.run(call, dict(zip(call.operands, arrays, strict=True)))
        return [results[name].reshape(type_.shape) for name, type_ in call.results.items()]

    x64 = call.needs_64_bit_offsets or any(a.dtype.itemsize == 8 for a in call.arrays.values())
    with standard_promotion(), jax.enable_x64(x64), compat.kernel_tracing(ctx):
        return mlir.lower_fun(kernel)(ctx, *values)
