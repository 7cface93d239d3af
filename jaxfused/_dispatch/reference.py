"""An op's jnp reference, and the types of its results."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from jaxfused._dispatch.op import Request
from jaxfused._kernels.call import Arrays


@contextlib.contextmanager
def standard_promotion() -> Iterator[None]:
    """A user's strict modes are meant for their code, and ours mixes types on purpose."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def _evaluate(request: Request, *arrays: jax.Array) -> Arrays:
    axes = request.op.axes

    def with_axes(shape: Sequence[Any], sizes: Sequence[Any]) -> tuple[Any, ...]:
        return tuple((sizes if axis in axes else shape)[axis] for axis in range(-len(shape), 0))

    rows = jnp.broadcast_shapes(*(with_axes(a.shape, [1] * a.ndim) for a in arrays))
    with standard_promotion():
        full = (jnp.broadcast_to(array, with_axes(rows, array.shape)) for array in arrays)
        return request.op.reference(**request.named(full))


def result_shapes(request: Request, avals: Sequence[Any]) -> dict[str, jax.ShapeDtypeStruct]:
    """The results' shapes and dtypes, in the order in which the primitive returns them."""
    return _result_shapes(request, tuple((aval.shape, aval.dtype) for aval in avals))


@functools.lru_cache(maxsize=1024)
def _result_shapes(request: Request, types: tuple[Any, ...]) -> dict[str, jax.ShapeDtypeStruct]:
    operands = (jax.ShapeDtypeStruct(*type_) for type_ in types)
    results = jax.eval_shape(functools.partial(_evaluate, request), *operands)
    return {name: jax.ShapeDtypeStruct(r.shape, r.dtype) for name, r in sorted(results.items())}


def mesh_of(avals: Sequence[Any]) -> Any:
    meshes = [aval.sharding.mesh for aval in avals]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def row_spec(request: Request, avals: Sequence[Any]) -> list[Any]:
    """How an Explicit mesh splits the rows: as it does the main operand, then as the others."""
    spec = list(avals[0].sharding.spec)
    for aval in avals[1:]:
        for axis, names in enumerate(aval.sharding.spec, -aval.ndim):
            unused = set(jax.tree.leaves(spec)).isdisjoint(jax.tree.leaves(names))
            if spec[axis] is None and axis not in request.op.axes and unused:
                spec[axis] = names
    return spec


def splits_rows(request: Request, main: Any) -> bool:
    """Whether an Explicit mesh spreads each row of the main operand over several devices."""
    names = jax.tree.leaves([main.sharding.spec[axis] for axis in request.op.axes])
    return any(main.sharding.mesh.shape[name] > 1 for name in names)


def result_avals(request: Request, avals: Sequence[Any]) -> list[Any]:
    main, spec, mesh = avals[0], row_spec(request, avals), mesh_of(avals)

    def is_split(axis: int, size: Any) -> bool:
        return size == main.shape[axis] if axis in request.op.axes else size != 1

    def aval(result: jax.ShapeDtypeStruct) -> Any:
        dims = enumerate(result.shape, -result.ndim)
        own = PartitionSpec(*(spec[axis] if is_split(axis, size) else None for axis, size in dims))
        sharding = NamedSharding(mesh, own)
        return main.update(
            shape=result.shape, dtype=result.dtype, weak_type=False, sharding=sharding
        )

    return [aval(result) for result in result_shapes(request, avals).values()]


def reference(*arrays: jax.Array, request: Request) -> list[jax.Array]:
    """The primitive's results, computed in jnp."""

    def evaluate(*arrays: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(_evaluate(request, *arrays))

    avals = [jax.typeof(array) for array in arrays]
    mesh = mesh_of(avals)
    if not mesh.explicit_axes:
        return evaluate(*arrays)
    # Sorts and gathers have no explicit sharding rules, so XLA partitions the reference.
    specs = [aval.sharding.spec for aval in result_avals(request, avals)]
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(evaluate, axes=mesh.explicit_axes, out_sharding=specs)(
            *arrays
        )
