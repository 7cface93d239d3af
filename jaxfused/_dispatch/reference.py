"""An op's jnp reference, and the types of its results."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

import jax
from jax.core import ShapedArray
from jax.sharding import NamedSharding, PartitionSpec

from jaxfused._dispatch import compat
from jaxfused._dispatch.op import MeshAxes, Op, Request, Specs
from jaxfused._kernels.call import Arrays, Types


@contextlib.contextmanager
def standard_promotion() -> Iterator[None]:
    """Turn off JAX's strict modes, which are meant for a user's code. Ours mixes types."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def _evaluate(op: Op, **operands: jax.Array) -> Arrays:
    steps = op.in_steps()
    with standard_promotion():
        return steps(_evaluate, **operands) if steps else op.evaluate(operands)


def types_of(request: Request, avals: Sequence[ShapedArray | jax.Array]) -> Types:
    return request.named(jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals)


def result_shapes(request: Request, avals: Sequence[ShapedArray | jax.Array]) -> Types:
    """Return the results' shapes and dtypes, in the order in which the primitive gives them."""
    return _result_shapes(request.op, tuple(types_of(request, avals).items()))


@functools.lru_cache(maxsize=1024)
def _result_shapes(op: Op, operands: tuple[tuple[str, jax.ShapeDtypeStruct], ...]) -> Types:
    evaluate = functools.partial(_evaluate, op)
    results = compat.on_shards(op.shared_axes, lambda: jax.eval_shape(evaluate, **dict(operands)))
    return {name: jax.ShapeDtypeStruct(r.shape, r.dtype) for name, r in sorted(results.items())}


def array_types(request: Request, avals: Sequence[ShapedArray]) -> Types:
    """Return the shapes and dtypes of the operands, and then those of the results."""
    return {**types_of(request, avals), **result_shapes(request, avals)}


def mesh_of(avals: Sequence[ShapedArray]) -> jax.sharding.AbstractMesh:
    meshes = [aval.sharding.mesh for aval in avals]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def axes_in(spec: PartitionSpec, rank: int) -> tuple[MeshAxes, ...]:
    """Spell a `PartitionSpec` out, with a tuple of mesh axes for each of `rank` axes."""
    padded = [*spec, *[None] * (rank - len(spec))]
    return tuple(tuple(jax.tree.leaves(names)) for names in padded)


def partition_spec(axes: Sequence[MeshAxes]) -> PartitionSpec:
    return PartitionSpec(*(names or None for names in axes))


def explicit_specs(request: Request, avals: Sequence[ShapedArray]) -> tuple[Specs, Specs]:
    """Return how an Explicit mesh splits the operands, and how the op wants all arrays split."""
    given = request.named(axes_in(aval.sharding.spec, aval.ndim) for aval in avals)
    return given, request.op.specs(array_types(request, avals), given, mesh_of(avals))


def result_avals(request: Request, avals: Sequence[ShapedArray]) -> list[ShapedArray]:
    """Return the results' full types, with their shardings and varying axes."""
    op, mesh = request.op, mesh_of(avals)
    _, specs = explicit_specs(request, avals)
    varying = frozenset().union(*(aval.manual_axis_type.varying for aval in avals))
    shared = frozenset(op.shared_axes if op.shared_axes and compat.checks_varying_axes() else ())

    def aval(name: str, result: jax.ShapeDtypeStruct) -> ShapedArray:
        own = varying - shared if name in op.replicated else varying | shared
        return avals[0].update(
            shape=result.shape,
            dtype=result.dtype,
            weak_type=False,
            sharding=NamedSharding(mesh, partition_spec(specs[name])),
            manual_axis_type=avals[0].manual_axis_type.update(varying=own),
        )

    return [aval(*result) for result in result_shapes(request, avals).items()]


def reference(*arrays: jax.Array, request: Request) -> list[jax.Array]:
    """Compute the primitive's results in jnp."""

    def evaluate(*arrays: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(_evaluate(request.op, **request.named(arrays)))

    avals = [jax.typeof(array) for array in arrays]
    mesh = mesh_of(avals)
    if not mesh.explicit_axes:
        return evaluate(*arrays)
    # Sorts and gathers have no explicit sharding rules, so XLA partitions the reference.
    specs = [aval.sharding.spec for aval in result_avals(request, avals)]
    with jax.sharding.use_abstract_mesh(mesh):
        automatic = jax.sharding.auto_axes(evaluate, axes=mesh.explicit_axes, out_sharding=specs)
        return automatic(*arrays)
