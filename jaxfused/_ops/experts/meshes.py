"""How an Explicit or Auto mesh splits the expert layer's arrays."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
from jax import lax

from jaxfused._dispatch import explain
from jaxfused._dispatch.matrix_op import MatrixOp
from jaxfused._dispatch.op import Apply, MeshAxes, Specs
from jaxfused._kernels.call import Arrays, Types
from jaxfused._kernels.types import DType, Mesh, MeshAxis, Size
from jaxfused._ops.experts import halves
from jaxfused._ops.experts.layout import Layout
from jaxfused._ops.experts.split import Split

# What the forward pass may save. `arrangement` says in which order the pre-activations are.
SAVED = ("pre_activations", "pre_gate", "pre_up", "arrangement")


def _devices(axes: MeshAxes, mesh: Mesh) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


@dataclass(frozen=True)
class OnAMesh(MatrixOp):
    """A pass of the layer, which a mesh may split along its tokens, its experts and `hidden`."""

    storage: Layout  # Of the matrices. `layout` is `MatrixOp`'s name for the arrays' axes.
    dtype: DType  # Of the products' factors.
    split: Split  # From `axis_name`, or from `on_device`.
    # The pre-activations have this many rows for each of a device's own tokens. Where the device
    # has only some of the experts, they are just the first rows of its own pairs.
    saved_slots: Size
    _: dataclasses.KW_ONLY
    partition: str = ""  # How `on_device` found the arrays split.
    may_differ: bool = False  # Whether the other pass may have been split in another way.

    @property
    def layout(self) -> Mapping[str, str]:
        return {
            **dict.fromkeys(("x", "y"), "... features"),
            **dict.fromkeys(("weights", "indices"), "... slots"),
            **dict.fromkeys(self.storage.saved, "... saved_slots projections hidden"),
            "arrangement": "...",
            **self.storage.axes,
        }

    @property
    def whole(self) -> Sequence[str]:
        always = "features", "slots", "saved_slots", "projections"
        return (*always, "experts") if self.split.sizes else always

    @property
    def shared_axes(self) -> dict[MeshAxis, int]:
        return dict(self.split.sizes)

    def exchanges(self) -> list[str]:
        return self.split.describe()

    def specs(self, arrays: Types, given: Specs, mesh: Mesh) -> Specs:
        """Leave the experts where they are, even along mesh axes that split the tokens too."""
        given = {name: spec for name, spec in given.items() if name not in SAVED}
        specs = super().specs(arrays, self.resplit(given, experts=(), packed_hidden=()), mesh)
        hidden = self.splitting(specs, mesh, "hidden")

        # Of the axes that are split so far, only the tokens can share a mesh axis with the experts.
        tokens = self._over_tokens(specs, mesh)
        taken = {axis for spec in specs.values() for own in spec for axis in own} - set(tokens)
        experts = tuple(a for a in self.splitting(given, mesh, "experts") if a not in taken)
        if "experts" in self.whole or arrays["down"].shape[-3] % _devices(experts, mesh):
            experts = ()

        # Devices with the same tokens save different rows, so the saved arrays are split along
        # their slots. That takes Explicit axes. With Auto ones XLA has already chosen how those
        # arrays are split, and would gather them to match its choice.
        copies = tuple(axis for axis in experts if axis not in tokens)
        if not mesh.explicit_axes or self.saved_slots % _devices(copies, mesh):
            copies = ()
        return self.resplit(specs, experts=experts, packed_hidden=hidden, saved_slots=copies)

    def _over_tokens(self, specs: Specs, mesh: Mesh) -> MeshAxes:
        return tuple(axis for own in self.token_axes for axis in self.splitting(specs, mesh, own))

    def summed_over(self, name: str, specs: Specs, mesh: Mesh) -> MeshAxes:
        return () if name in SAVED else super().summed_over(name, specs, mesh)

    def other_collectives(self, specs: Specs, mesh: Mesh) -> list[str]:
        hidden = {axis: mesh.shape[axis] for axis in self.splitting(specs, mesh, "hidden")}
        if hidden and self.storage.packed == "halves":
            return [f"trades halves of up's shards {explain.over(hidden)}"]
        return []

    def on_device(self, apply: Apply, specs: Specs, mesh: Mesh, operands: Arrays) -> Arrays:
        op = self._for_a_device(specs, mesh, operands)
        operands = self._for_own_hidden(operands, specs, mesh)
        results = self._for_own_hidden(apply(op, **operands), specs, mesh)
        return {
            name: lax.psum(a, self.summed_over(name, specs, mesh)) for name, a in results.items()
        }

    def _for_a_device(self, specs: Specs, mesh: Mesh, operands: Arrays) -> "OnAMesh":
        """This pass as one device runs it. With `saved_slots` of 0, the device saves nothing."""
        split, saved_slots = self.split, self.saved_slots
        if experts := self.splitting(specs, mesh, "experts"):
            sizes = {axis: mesh.shape[axis] for axis in experts}
            arguments = {name: a for name, a in operands.items() if name not in SAVED}
            split = Split.of(sizes, self._over_tokens(specs, mesh), arguments, self.dtype)
            saved_apart = _devices(self.splitting(specs, mesh, "saved_slots"), mesh)
            saved_slots = saved_slots // split.copies if saved_apart == split.copies else 0
        is_mapped = operands["x"].ndim > len(self.own_axes("x"))
        return dataclasses.replace(
            self,
            split=split,
            saved_slots=saved_slots,
            partition=repr((mesh.axis_sizes, specs["x"], specs["down"])),
            may_differ=self.may_differ or is_mapped or not mesh.explicit_axes,
        )

    def _for_own_hidden(self, arrays: Arrays, specs: Specs, mesh: Mesh) -> Arrays:
        """Suit the operands, or their gradients, to a device that has a part of `hidden`."""
        devices = self.splitting(specs, mesh, "hidden")
        if not devices:
            return arrays
        arrays = dict(arrays)
        for name, array in arrays.items():
            axes = self.own_axes(name)
            if name in ("down_bias", "ddown_bias"):
                # The devices add up their results, so only the first adds the bias.
                arrays[name] = jnp.where(lax.axis_index(devices) == 0, array, 0)
            elif self.storage.packed == "halves" and "packed_hidden" in axes:
                axis = axes.index("packed_hidden") - len(axes)
                arrays[name] = halves.traded(
                    array, axis, mesh, devices, back=name not in self.layout
                )
        return arrays
