"""The primitive's lowering rule. Only here are the platform and the sharding known."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
from jax.interpreters import mlir

from jaxfused._dispatch import backends, compat, explain, hook, partitioning, sharding
from jaxfused._dispatch.backends import BACKENDS, FASTEST, FASTEST_INSTALLED
from jaxfused._dispatch.op import Op, Request
from jaxfused._dispatch.primitive import applying
from jaxfused._dispatch.reference import (
    mesh_of,
    reference,
    result_shapes,
    standard_promotion,
    types_of,
)
from jaxfused._kernels.call import Arrays, Call, Unusable
from jaxfused._kernels.cards import H100

Context = mlir.LoweringRuleContext
_EMPTY = "an empty array leaves nothing to launch"


def lower(ctx: Context, *values: Any, request: Request, cuda: bool) -> Sequence[Any]:
    # Varying axes have done their job by now, and the Pallas interpreter trips over them.
    ctx = ctx.replace(avals_in=compat.without_varying_axes(ctx.avals_in))
    mesh = mesh_of(ctx.avals_in)
    only_explicit = mesh.explicit_axes and all(mesh.shape[axis] == 1 for axis in mesh.auto_axes)
    if only_explicit and not _is_empty(ctx):
        return mlir.lower_fun(sharding.over_explicit_mesh)(ctx, *values, request=request)

    op = request.op.without_idle_axes()
    request = dataclasses.replace(request, op=op.on_cpu() if compat.is_for_cpu(ctx) else op)
    obstacle = None
    if op.partitions_reference and (mesh.explicit_axes or not compat.is_one_device(ctx)):
        obstacle = _EMPTY if _is_empty(ctx) else _program_obstacle(ctx, request)
        if not obstacle:
            return partitioning.over_auto_mesh(ctx, values, request)
    with compat.on_shards(request.op.shared_axes):
        if obstacle and mesh.explicit_axes:  # Steps have no rules for Explicit axes.
            explain.note(request, ctx.avals_in[0], "xla", obstacle)
            return mlir.lower_fun(reference)(ctx, *values, request=request)
        if request.op.shared_axes and explain.is_asking(request):
            request = _with_collectives(ctx, request)
        if request.op.in_steps():
            return mlir.lower_fun(_in_steps)(ctx, *values, request=request)
        if not request.op.kernels:
            return mlir.lower_fun(reference)(ctx, *values, request=request)
        implementation, reason, results = _choose(ctx, values, request, cuda)
        if implementation:
            is_plain = reason in (FASTEST, FASTEST_INSTALLED)
            gathers = is_plain and any("gather" in c for c in request.collectives)
            reasons = [*([] if gathers else [reason]), *request.collectives]
            explain.note(request, ctx.avals_in[0], implementation, "; ".join(reasons))
        if implementation == "xla":
            return mlir.lower_fun(reference)(ctx, *values, request=request)
    return results


def _in_steps(*arrays: jax.Array, request: Any) -> list[jax.Array]:
    """Apply an op's steps. Those that a named back end has no kernel for get the default."""
    later = dataclasses.replace(request, collectives=(), is_later_step=True)
    requests = itertools.chain([request], itertools.repeat(later))
    named = BACKENDS.get(request.implementation or "")
    covered: list[bool] = []

    def apply(op: Op, **operands: jax.Array) -> Arrays:
        step = next(requests)
        if named and op.kernels:
            covered.append(named.covers(op.kernels))
            if not covered[-1]:
                step = dataclasses.replace(step, implementation=None)
        return applying(step)(op, **operands)

    with standard_promotion():
        results = request.op.in_steps()(apply, **request.named(arrays))
    if covered and not any(covered) and all(array.size for array in arrays):
        raise _refusal(request, arrays[0], "it has no kernel for any step of this op")
    return jax.tree.leaves(results)


def _refusal(request: Request, main: jax.Array | jax.ShapeDtypeStruct, reason: str) -> ValueError:
    return ValueError(
        f"implementation={request.implementation!r} cannot run {request.op.name} on {main.dtype}"
        f"{list(main.shape)}: {reason}. With implementation=None and JAXFUSED_IMPLEMENTATION "
        "unset, jaxfused picks one that can."
    )


def _with_collectives(ctx: Context, request: Request) -> Request:
    """Kernels exchange what the reference does, so its text tells."""
    text = str(jax.make_jaxpr(functools.partial(reference, request=request))(*ctx.avals_in))
    kinds = {
        "psum": "all-reduces of a few numbers a row",
        "all_gather": "an all-gather of candidates",
    }
    over = explain.over(request.op.shared_axes)
    added = [f"adds {kind} {over}" for primitive, kind in kinds.items() if primitive in text]
    return dataclasses.replace(
        request, collectives=tuple(dict.fromkeys((*request.collectives, *added)))
    )


def _describe(ctx: Context, request: Request) -> Call:
    card = request.card or compat.target_card(ctx)
    card = card if card and request.implementation != "interpret" else H100
    avals = ctx.avals_in
    return request.op.describe(types_of(request, avals), result_shapes(request, avals), card)


def _choose(
    ctx: Context, values: Sequence[Any], request: Request, cuda: bool
) -> tuple[str | None, str, Any]:
    """The implementation, the reason, and the results unless it is `xla`.

    Under an Auto mesh there is no implementation yet: each device's call will come back here.
    """
    named, call = request.implementation, _describe(ctx, request)
    if named == "xla":
        return named, "requested", None
    if _is_empty(ctx):
        return "xla", _EMPTY, None
    needs_gpu = named is None or BACKENDS[named].needs_gpu
    obstacle = _gpu_obstacle(ctx, request, cuda) if needs_gpu else None
    obstacle = obstacle or _program_obstacle(ctx, request) or call.declines_at_any_size()
    if not obstacle and not compat.is_one_device(ctx):
        return None, "", partitioning.over_auto_mesh(ctx, values, request)
    obstacle = obstacle or call.declines()
    if obstacle and named is None:
        return "xla", obstacle, None
    try:
        if obstacle := obstacle or (BACKENDS[named].declines(call) if named else None):
            raise Unusable(obstacle)
        if named:
            return named, "requested", _lower_kernel(ctx, values, call, named)
    except Exception as error:
        raise _refusal(request, call.main, backends.fault(str(named), error)) from error
    choice = backends.lower_fastest(call, functools.partial(_lower_kernel, ctx, values, call))
    return choice.implementation, choice.reason, choice.lowered


def _gpu_obstacle(ctx: Context, request: Request, cuda: bool) -> str | None:
    if not cuda:
        return "the kernels need an NVIDIA GPU, and this program is compiled for another device"
    if compat.is_export(ctx):
        return "kernels are not stable across versions, as jax.export requires"
    card = request.card or compat.target_card(ctx)
    if card is None:
        return "the card is unknown; compile on the GPU itself"
    if card.capability < 80:
        return f"the kernels need an Ampere card or newer, and this is a {card.name}"
    return None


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


def _sizes(ctx: Any) -> list[Any]:
    return [size for aval in (*ctx.avals_in, *ctx.avals_out) for size in aval.shape]


def _is_empty(ctx: Context) -> bool:
    return 0 in _sizes(ctx)


def _lower_kernel(ctx: Context, values: Sequence[Any], call: Call, name: str) -> Sequence[Any]:
    run = functools.partial(BACKENDS[name].load().run, call)

    def kernel(*arrays: jax.Array) -> list[jax.Array]:
        results = run(dict(zip(call.operands, arrays, strict=True)))
        return [results[name].reshape(type_.shape) for name, type_ in call.results.items()]

    x64 = call.needs_64_bit_offsets or any(a.dtype.itemsize == 8 for a in call.arrays.values())
    with standard_promotion(), jax.enable_x64(x64), compat.kernel_tracing(ctx):
        return mlir.lower_fun(kernel)(ctx, *values)
