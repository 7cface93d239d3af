"""Under a mesh, each device applies the op to its own share of the arrays."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

from jaxfused._dispatch import explain
from jaxfused._dispatch.op import Request, Specs
from jaxfused._dispatch.primitive import applying
from jaxfused._dispatch.reference import explicit_specs, mesh_of, partition_spec


def on_one_device(
    request: Request, given: Specs, specs: Specs, mesh: Any
) -> tuple[Callable[..., list[jax.Array]], tuple[Any, ...], list[Any]]:
    """What a device runs when `specs` split the arrays, and the specs of what goes in and out."""
    op, results = request.op, [name for name in specs if name not in request.operands]

    def used(spec: Iterable[Sequence[Any]]) -> dict[Any, int]:
        return {name: mesh.shape[name] for names in spec for name in names if mesh.shape[name] > 1}

    collectives, everywhere = [], used(names for spec in specs.values() for names in spec)
    for name in request.operands:
        if lost := {a: n for a, n in used(given[name]).items() if a not in used(specs[name])}:
            collectives.append(f"gathers {name} {explain.over(lost)}")
    for name in results:
        axes = op.summed_over(name, specs, mesh)
        if summed := {a: n for a, n in everywhere.items() if a in axes}:
            collectives.append(f"adds an all-reduce of {name} {explain.over(summed)}")
    apply = applying(dataclasses.replace(request, collectives=(*request.collectives, *collectives)))

    def local(*arrays: jax.Array) -> list[jax.Array]:
        named = op.on_device(apply, specs, mesh, request.named(arrays))
        return [named[name] for name in results]

    in_specs = tuple(partition_spec(specs[name]) for name in request.operands)
    return local, in_specs, [partition_spec(specs[name]) for name in results]


def over_explicit_mesh(*arrays: jax.Array, request: Request) -> list[jax.Array]:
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
