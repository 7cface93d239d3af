"""What the ops on rows share: broadcasting, and how a mesh splits them."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import lax

from jaxfused._dispatch.op import Apply, MeshAxes, Op, Specs
from jaxfused._kernels.call import Arrays, RowCall, Types
from jaxfused._kernels.cards import Card
from jaxfused._kernels.row import Row, Sums
from jaxfused._kernels.types import Mesh, MeshAxis, Size


@dataclasses.dataclass(frozen=True)
class WithRow(Op):
    """An op with a row that may be split over devices, such as a row of a loss head's logits."""

    row: Row

    @property
    def shared_axes(self) -> dict[MeshAxis, int]:
        return dict(self.row.across)

    def without_idle_axes(self) -> Op:
        across = tuple((name, size) for name, size in self.row.across if size > 1)
        return dataclasses.replace(self, row=Row(self.row.axes, across))


@dataclasses.dataclass(frozen=True)
class RowOp(WithRow):
    """A function of rows. Operands broadcast over the axes that are not `row`'s.

    Any other fields are options, which the kernel's body gets by keyword. The arrays in
    `replicated` are those that belong to a whole row and not to its columns, as a label does.
    """

    sums: Sums = dataclasses.field(default=Sums(), kw_only=True)

    # Whether the reference reduces through `row` alone. If not, a split row is gathered first.
    splits: ClassVar[bool] = True

    @property
    def options(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("row", "sums")}

    @property
    def counted_axis(self) -> int | None:
        """The axis along which a row's position matters, as a query's does under a causal mask.

        Where that axis is sharded, each device gets its offset as the operand `first_row`.
        """
        return None

    def evaluate(self, operands: Arrays) -> Arrays:
        """Run the reference, on operands that are broadcast to the same number of rows."""

        def with_row(shape: Sequence[Size], row: Sequence[Size]) -> tuple[Size, ...]:
            """Return `shape` with the sizes of `row` along the row's axes."""
            axes = range(-len(shape), 0)
            return tuple(row[axis] if axis in self.row.axes else shape[axis] for axis in axes)

        rows = jnp.broadcast_shapes(*(with_row(a.shape, [1] * a.ndim) for a in operands.values()))
        full = {name: jnp.broadcast_to(a, with_row(rows, a.shape)) for name, a in operands.items()}
        return self.reference(**full)

    def describe(self, operands: Types, results: Types, card: Card) -> RowCall:
        return RowCall(
            op=self.name,
            kernels=self.declaration(),
            options=self.options,
            operands=operands,
            results=results,
            card=card,
            row=self.row,
            sums=self.sums,
            replicated=self.replicated,
        )

    def _has_columns(self, name: str) -> bool:
        return self.splits and name not in self.replicated

    def _splittable(self, name: str, axis: int, size: Size) -> bool:
        return size != 1 and (axis not in self.row.axes or self._has_columns(name))

    def specs(self, arrays: Types, given: Specs, mesh: Mesh) -> Specs:
        """Split each axis like the first operand that splits it. No weight splits the columns."""
        lead = next(filter(self._has_columns, given), None)
        spec: dict[int, MeshAxes] = {}
        for name, own in given.items():
            for axis, names in enumerate(own, -len(own)):
                decides = name == lead or axis not in self.row.axes
                unused = not any(set(names) & set(taken) for taken in spec.values())
                even = arrays[name].shape[axis] % math.prod(mesh.shape[n] for n in names) == 0
                if names and decides and unused and even:
                    spec.setdefault(axis, names)
        return {
            name: tuple(
                spec.get(axis, ()) if self._splittable(name, axis, size) else ()
                for axis, size in enumerate(array.shape, -array.ndim)
            )
            for name, array in arrays.items()
        }

    def factors(self, arrays: Types) -> Mapping[str, list[str | None]]:
        """Name all axes but a weight's columns, whose sharding would spread to activations."""
        wide = list(filter(self._has_columns, arrays))
        largest = max((arrays[name].size for name in wide), default=0)
        full = wide[:1] + [name for name in wide if arrays[name].size == largest]
        return {
            name: [
                f"axis{-axis}"
                if size != 1 and (name in full or axis not in self.row.axes)
                else None
                for axis, size in enumerate(array.shape, -array.ndim)
            ]
            for name, array in arrays.items()
        }

    def summed_over(self, name: str, specs: Specs, mesh: Mesh) -> MeshAxes:
        return _splitting(specs, mesh, *self.sums.axes) if name in self.sums.names else ()

    def on_device(self, apply: Apply, specs: Specs, mesh: Mesh, operands: Arrays) -> Arrays:
        row_axes = _splitting(specs, mesh, *self.row.axes)
        across = tuple((name, mesh.shape[name]) for name in row_axes)
        op = dataclasses.replace(self, row=Row(self.row.axes, self.row.across + across))
        if self.counted_axis is not None and (names := _splitting(specs, mesh, self.counted_axis)):
            rows = max(array.shape[self.counted_axis] for array in operands.values())
            rank = len(next(iter(specs.values())))
            first = operands.get("first_row", 0) + jnp.int32(lax.axis_index(names) * rows)
            operands = operands | {"first_row": first.reshape((1,) * rank)}
        results = apply(op, **operands)
        summed = {name: results[name] for name in self.sums.names}
        return results | lax.psum(summed, _splitting(specs, mesh, *self.sums.axes))


def _splitting(specs: Specs, mesh: Mesh, *axes: int) -> MeshAxes:
    """Return the mesh axes of several devices that split some array along one of `axes`."""
    names = (name for axis in axes for spec in specs.values() for name in spec[axis])
    return tuple(name for name in dict.fromkeys(names) if mesh.shape[name] > 1)
