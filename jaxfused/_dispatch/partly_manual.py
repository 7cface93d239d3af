"""Reads the shardings that XLA reports inside a `shard_map` that leaves some axes Auto.

There, XLA tells its partitioning callback how the operands are split within one group of devices,
which differ only along the Auto axes. It numbers those devices in some order of the axes, and does
not say which. A collective has to name the real devices, so the order must be found. For that the
call gets one more operand, the probe. Its sharding is known, so how XLA reports it shows which.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.mlir import ir
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec
from jaxlib.xla_client import HloSharding

from jaxfused._dispatch import hook
from jaxfused._dispatch.compat import NO_MESH, Context


@dataclass(frozen=True)
class PartlyManual:
    """The mesh of a `shard_map`, and those of its axes along which XLA may still split arrays."""

    mesh: AbstractMesh
    free: tuple[str, ...]

    @staticmethod
    def around(ctx: Context) -> "PartlyManual | None":
        context = ctx.module_context.axis_context
        if not isinstance(context, mlir.SPMDAxisContext):
            return None
        sizes, manual = context.mesh.shape, context.manual_axes
        types = tuple(AxisType.Manual if name in manual else AxisType.Auto for name in sizes)
        mesh = AbstractMesh(tuple(sizes.values()), tuple(sizes), types)
        return PartlyManual(mesh, tuple(name for name in mesh.auto_axes if sizes[name] > 1))

    @property
    def probe_type(self) -> ShapedArray:
        return ShapedArray(tuple(self.mesh.shape[name] for name in self.free), jnp.dtype("int32"))

    def probe(self, ctx: Context) -> ir.Value:
        """Lower an array that has one axis for each of the `free` ones, and is split over it."""

        def probe() -> list[jax.Array]:
            zeros = jnp.zeros(self.probe_type.shape, self.probe_type.dtype)
            return [lax.with_sharding_constraint(zeros, PartitionSpec(*self.free))]

        with jax.sharding.use_abstract_mesh(NO_MESH), jax.sharding.use_abstract_mesh(self.mesh):
            [value] = mlir.lower_fun(probe)(ctx.replace(avals_in=[], avals_out=[self.probe_type]))
        return value

    def decode(
        self, shardings: Sequence[HloSharding]
    ) -> tuple[AbstractMesh, list[PartitionSpec | None], NamedSharding]:
        """Return a group's mesh in XLA's order, the operands' specs, and the probe's sharding.

        If no order fits, the operands have no specs, and so are gathered.
        """
        *operands, probe = shardings
        wanted = PartitionSpec(*self.free)
        for names in itertools.permutations(self.free):
            sizes = tuple(self.mesh.shape[name] for name in names)
            group = AbstractMesh(sizes, names, (AxisType.Auto,) * len(names))
            if hook.spec_on(group, probe) == wanted:
                specs = [hook.spec_on(group, sharding) for sharding in operands]
                return group, specs, NamedSharding(group, wanted)
        return group, [None] * len(operands), NamedSharding(group, PartitionSpec())
