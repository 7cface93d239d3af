"""Under a mesh, each device applies the op to its own share of the arrays."""

import dataclasses
from collections.abc import Iterable

import jax
from jax.sharding import PartitionSpec

from jaxfused._dispatch import explain
from jaxfused._dispatch.hook import Flat
from jaxfused._dispatch.op import MeshAxes, Request, Specs
from jaxfused._dispatch.primitive import applying
from jaxfused._dispatch.reference import explicit_specs, mesh_of, partition_spec
from jaxfused._kernels.types import Mesh, MeshAxis


def _collectives(request: Request, given: Specs, specs: Specs, mesh: Mesh) -> list[str]:
    """Describe, for `explain`, what devices exchange to get from `given` to the results."""

    def splitting(spec: Iterable[MeshAxes]) -> dict[MeshAxis, int]:
        return {name: mesh.shape[name] for names in spec for name in names if mesh.shape[name] > 1}

    in_use = splitting(names for spec in specs.values() for names in spec)
    collectives = []
    for name, spec in specs.items():
        if name in request.operands:
            kept = splitting(spec)
            axes = {axis: size for axis, size in splitting(given[name]).items() if axis not in kept}
            action = f"gathers {name}"
        else:
            summed = request.op.summed_over(name, specs, mesh)
            axes = {axis: size for axis, size in in_use.items() if axis in summed}
            action = f"adds an all-reduce of {name}"
        if axes:
            collectives.append(f"{action} {explain.over(axes)}")
    return collectives + request.op.other_collectives(specs, mesh)


def on_one_device(
    request: Request, given: Specs, specs: Specs, mesh: Mesh
) -> tuple[Flat, tuple[PartitionSpec, ...], list[PartitionSpec]]:
    """Return what a device runs when `specs` split the arrays, and its in_specs and out_specs."""
    op = request.op
    results = [name for name in specs if name not in request.operands]
    collectives = (*request.collectives, *_collectives(request, given, specs, mesh))
    apply = applying(dataclasses.replace(request, collectives=collectives))

    def local(*arrays: jax.Array) -> list[jax.Array]:
        named = op.on_device(apply, specs, mesh, request.named(arrays))
        return [named[name] for name in results]

    in_specs = tuple(partition_spec(specs[name]) for name in request.operands)
    return local, in_specs, [partition_spec(specs[name]) for name in results]


def over_explicit_mesh(*arrays: jax.Array, request: Request) -> list[jax.Array]:
    """Run a call as a `shard_map` over all the axes that are not yet manual."""
    avals = [jax.typeof(array) for array in arrays]
    mesh = mesh_of(avals)
    local, in_specs, out_specs = on_one_device(request, *explicit_specs(request, avals), mesh)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.shard_map(
            local,
            in_specs=in_specs,
            out_specs=out_specs,
            axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
            check_vma=False,
        )(*jax.sharding.reshard(arrays, in_specs))
