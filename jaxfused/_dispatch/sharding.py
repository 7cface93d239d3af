"""Under a mesh, each device applies the op to its own rows."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec

from jaxfused._dispatch.op import Request
from jaxfused._dispatch.primitive import bind
from jaxfused._dispatch.reference import mesh_of, reference, result_shapes, row_spec


def _per_device(
    request: Request, avals: Sequence[Any], spec: Sequence[Any]
) -> tuple[Callable[..., list[jax.Array]], tuple[PartitionSpec, ...], list[PartitionSpec]]:
    """What one device runs when `spec` splits the rows, and the specs of what goes in and out."""
    op = request.op

    def local(*arrays: jax.Array) -> list[jax.Array]:
        operands = request.named(arrays)
        if op.counted_axis is not None and spec[op.counted_axis] is not None:
            rows = max(array.shape[op.counted_axis] for array in arrays)
            first_row = lax.axis_index(spec[op.counted_axis]) * rows
            operands["first_row"] = jnp.full((1,) * len(spec), first_row, jnp.int32)
        results = bind(dataclasses.replace(request, operands=tuple(operands)), [*operands.values()])
        for name, axes in op.sums.items():
            if across := tuple(jax.tree.leaves([spec[axis] for axis in axes])):
                results[name] = lax.psum(results[name], across)
        return list(results.values())

    def spec_of(array: Any) -> PartitionSpec:
        return PartitionSpec(
            *(None if n == 1 else s for s, n in zip(spec, array.shape, strict=True))
        )

    results = result_shapes(request, avals).values()
    return local, tuple(map(spec_of, avals)), list(map(spec_of, results))


def over_explicit_mesh(*arrays: jax.Array, request: Request) -> list[jax.Array]:
    avals = [jax.typeof(array) for array in arrays]
    mesh = mesh_of(avals)
    # Any mesh axis along a row has size 1 here.
    dims = enumerate(row_spec(request, avals), -arrays[0].ndim)
    spec = [None if axis in request.op.axes else names for axis, names in dims]
    local, in_specs, out_specs = _per_device(request, avals, spec)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.shard_map(
            local,
            in_specs=in_specs,
            out_specs=out_specs,
            axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
            check_vma=False,
        )(*jax.sharding.reshard(arrays, in_specs))


def over_auto_mesh(*arrays: jax.Array, request: Request) -> list[jax.Array]:
    """XLA calls back with the sharding that it chose. A sharded row is gathered first."""
    avals = [jax.typeof(array) for array in arrays]
    axes, rank = request.op.axes, arrays[0].ndim

    def partition(mesh: Any, operands: Sequence[Any], results: Any) -> tuple[Any, ...]:
        chosen = itertools.zip_longest(range(-rank, 0), operands[0].sharding.spec)
        spec = [None if axis in axes else names for axis, names in chosen]
        local, in_specs, out_specs = _per_device(request, avals, spec)
        return mesh, local, *jax.tree.map(lambda s: NamedSharding(mesh, s), (out_specs, in_specs))

    unique = (f"own{number}" for number in itertools.count())

    def factors(arrays: Any) -> str:
        return ", ".join(
            " ".join(
                next(unique) if size == 1 or axis in axes else f"row{-axis}"
                for axis, size in enumerate(array.shape, -rank)
            )
            for array in arrays
        )

    rule = f"{factors(avals)} -> {factors(result_shapes(request, avals).values())}"
    partitioned = custom_partitioning(lambda *arrays: reference(*arrays, request=request))
    partitioned.def_partition(partition, sharding_rule=rule)
    return partitioned(*arrays)
