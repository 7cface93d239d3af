"""The private parts of JAX's `custom_partitioning`, which `partitioning.py` needs.

`obstacle` checks that they exist before any of the other functions is called.
"""

import contextlib
import copy
import functools
import uuid
from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax.core import AbstractValue
from jax.extend.core import Primitive
from jax.extend.mlir import ir, passmanager
from jax.interpreters import mlir
from jaxlib.xla_client import HloSharding

from jaxfused._dispatch import private
from jaxfused._dispatch.compat import NO_MESH, Context, shaped
from jaxfused._dispatch.op import Log
from jaxfused._kernels.types import Mesh

KEY_PREFIX = "jaxfused:"

# A function of some arrays that returns a list of arrays.
Flat: TypeAlias = Callable[..., list[jax.Array]]
# XLA's callback returns a mesh, what a device runs, and the results' and operands' shardings.
Partitioned: TypeAlias = tuple[Mesh, Flat, list[jax.NamedSharding], tuple[jax.NamedSharding, ...]]

_WRAPPER = private.Name("custom_partitioning.custom_partitioning")
_LOWERING_RULE = private.Name("custom_partitioning._custom_partitioning_lowering_rule")
_CALLBACKS = private.Name("custom_partitioning._sharding_callbacks")
_PARSE_SHARDING = private.Name("sharding_impls.parse_flatten_op_sharding")
_CACHE_THRESHOLD = private.Name("config.persistent_cache_min_compile_time_secs")


def device_count(ctx: Context) -> int:
    context = ctx.module_context.axis_context
    return context.mesh.size if isinstance(context, mlir.SPMDAxisContext) else context.num_devices


def obstacle(ctx: Context, imagined: bool) -> str | None:
    """Say why XLA could not call back to have a call partitioned, if it could not.

    A mesh is `imagined` where `explain` asks about devices that are not there.
    """
    module = ctx.module_context
    # A back end calls every vendor's platform "gpu", while a program names the vendor's own.
    is_for_gpu = not {"cuda", "rocm", "oneapi"}.isdisjoint(module.platforms)
    if imagined or not module.backend or (module.backend.platform == "gpu") != is_for_gpu:
        return "under an Auto mesh, kernels are chosen on compiling, which needs real devices"
    if not getattr(jax.config, "jax_use_shardy_partitioner", True):
        return "this JAX cannot partition a kernel under an Auto mesh; use an Explicit one"
    names = _WRAPPER, _LOWERING_RULE, _CALLBACKS, _PARSE_SHARDING
    return private.missing("partition a kernel under an Auto mesh", *names)


def call_back(
    ctx: Context,
    values: Sequence[ir.Value],
    partition: Callable[..., Partitioned],
    rule: str,
    key: str,
) -> Sequence[ir.Value]:
    """Lower a `custom_partitioning` under the name `key`. `partition` gets XLA's own shardings."""

    def results(*operands: jax.Array) -> list[jax.Array]:
        return [jnp.zeros(aval.shape, aval.dtype) for aval in shaped(ctx.avals_out)]

    # Tracing a function of the right types gives the parameters that JAX's lowering rule takes.
    wrapped = _WRAPPER.get()(results)
    wrapped.def_partition(partition, decode_shardings=False, sharding_rule=rule)
    types = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in shaped(ctx.avals_in)]
    with jax.sharding.use_abstract_mesh(NO_MESH):
        [eqn] = jax.make_jaxpr(wrapped)(*types).eqns

    # The rule asks for the devices, but only counts them.
    count = device_count(ctx)
    counted = mlir.ShardingContext(count, (None,) * count)
    ctx = ctx.replace(module_context=ctx.module_context.replace(axis_context=counted))
    lowered = _LOWERING_RULE.get()(ctx, *values, **eqn.params)

    table, operation = _CALLBACKS.get(), lowered[0].owner
    callbacks = table[_key_of(operation).encode()]
    callbacks.to_mesh_pspec_sharding = None
    callbacks.unflatten_arg_shape = lambda shape, sharding: sharding
    # The table is weak, so every program that names a key keeps that key's entry alive.
    ctx.module_context.add_keepalive(table.setdefault(key.encode(), callbacks))
    operation.attributes["backend_config"] = ir.StringAttr.get(key)
    return lowered


def _key_of(operation: ir.OpView) -> str:
    return ir.StringAttr(operation.attributes["backend_config"]).value


def is_callback(operation: ir.OpView) -> bool:
    """Whether an operation is one that `call_back` made."""
    if "call_target_name" not in operation.attributes:
        return False
    target = ir.StringAttr(operation.attributes["call_target_name"]).value
    return target == "CustomSPMDPartitioning" and KEY_PREFIX in _key_of(operation)


def compile_apart(lowered: jax.stages.Lowered, calls: Sequence[tuple[ir.OpView, Log]]) -> None:
    """Compile past every cache, and have each operation's callback write to that one's log."""
    table, keepalive = _CALLBACKS.get(), []
    for operation, log in calls:
        callbacks = copy.copy(table[_key_of(operation).encode()])
        callbacks.partition = functools.partial(callbacks.partition, log=log)
        key = uuid.uuid4().hex
        keepalive.append(table.setdefault(key.encode(), callbacks))
        operation.attributes["backend_config"] = ir.StringAttr.get(key, operation.context)
    with contextlib.ExitStack() as settings:
        if _CACHE_THRESHOLD.exists():  # A program with random keys is not worth storing.
            settings.enter_context(_CACHE_THRESHOLD.get()(float("inf")))
        lowered.compile()


def spec_on(mesh: Mesh, sharding: HloSharding) -> jax.sharding.PartitionSpec | None:
    """Return the `PartitionSpec` of one of XLA's shardings, if it has one on `mesh`."""
    try:
        return _PARSE_SHARDING.get()(sharding, mesh)[0]
    except (AssertionError, NotImplementedError, ValueError):
        return None


def without_locations(function: Flat) -> Flat:
    """Have `function` lowered without source locations.

    XLA keeps no stack frames for a callback's code, and warns of each location on a cache hit.
    """
    return lambda *arrays: _unlocated_p.bind(*arrays, function=function)


def _lower_unlocated(ctx: Context, *values: ir.Value, function: Flat) -> Sequence[ir.Value]:
    # The callback runs under whichever mesh is set while XLA compiles, which is not its own.
    with jax.sharding.use_abstract_mesh(NO_MESH):
        results = mlir.lower_fun(function)(ctx, *values)
    passes = passmanager.PassManager.parse("builtin.module(strip-debuginfo)")
    passes.enable_verifier(False)  # The module is not finished.
    passes.run(ctx.module_context.module.operation)
    return results


def _unlocated_types(*avals: AbstractValue, function: Flat) -> Sequence[AbstractValue]:
    with jax.sharding.use_abstract_mesh(NO_MESH):
        return jax.make_jaxpr(function)(*avals).out_avals


_unlocated_p = Primitive("jaxfused_unlocated")
_unlocated_p.multiple_results = True
_unlocated_p.def_abstract_eval(_unlocated_types)
mlir.register_lowering(_unlocated_p, _lower_unlocated, cacheable=False)
