"""How a model stores its experts' matrices and biases, and how the layer saves its own arrays."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias

import jax

from jaxfused._kernels.matrices.product import Columns
from jaxfused._kernels.types import DType, Size

Packing: TypeAlias = Literal["halves", "interleaved"]
PACKINGS = ("halves", "interleaved")


@dataclass(frozen=True)
class Layout:
    has_gate: bool  # Whether there are two projections, whether or not they are packed into one.
    packed: Packing | None = None
    transpose_up: bool = False
    transpose_down: bool = False
    saves_two_arrays: bool = False  # For the pre-activations of gate and of up.

    @property
    def projections(self) -> tuple[str, ...]:
        """The first products, in the order in which the gating takes them."""
        return ("gate", "up") if self.has_gate else ("up",)

    @property
    def stored(self) -> tuple[str, ...]:
        """The arguments that hold the projections' matrices."""
        return ("up",) if self.packed else self.projections

    @property
    def axes(self) -> dict[str, str]:
        """The names of each matrix's and each bias's axes."""
        hidden = "packed_hidden" if self.packed else "hidden"
        first = f"{hidden} features" if self.transpose_up else f"features {hidden}"
        last = "features hidden" if self.transpose_down else "hidden features"
        return {
            "gate": f"experts {first}",
            "up": f"experts {first}",
            "down": f"experts {last}",
            "gate_bias": f"experts {hidden}",
            "up_bias": f"experts {hidden}",
            "down_bias": "experts features",
        }

    def hidden(self, up: jax.Array | jax.ShapeDtypeStruct) -> Size:
        """The width of an expert's middle."""
        return up.shape[1 if self.transpose_up else 2] // (2 if self.packed else 1)

    def columns(self, hidden: Size, name: str = "{}") -> tuple[Columns, ...]:
        """Where each projection lies. `name` turns the name of a matrix into that of an array.

        So `"{}_bias"` gives the columns of the biases, which are packed as their matrices are.
        """
        up = name.format("up")
        if self.packed == "halves":
            return Columns(up), Columns(up, first=hidden)
        if self.packed == "interleaved":
            return Columns(up, stride=2), Columns(up, first=1, stride=2)
        return tuple(Columns(name.format(projection)) for projection in self.projections)

    @property
    def saved(self) -> tuple[str, ...]:
        """The arrays in which the forward pass saves the pre-activations."""
        return ("pre_gate", "pre_up") if self.saves_two_arrays else ("pre_activations",)

    def saved_columns(self, hidden: Size) -> tuple[Columns, ...]:
        """Where the forward pass saves each projection's pre-activations."""
        if self.saves_two_arrays:
            return tuple(map(Columns, self.saved))
        return tuple(Columns("pre_activations", n * hidden) for n in range(len(self.projections)))

    def with_saving_chosen(self, pairs: Size, up: jax.Array, dtype: DType) -> "Layout":
        """Decide whether to save the pre-activations of this many pairs as one array or as two.

        XLA can keep a saved array in the buffer of a matrix's gradient, until that is written. Two
        arrays are better if each fits there and the combined one does not. The choice affects only
        memory. It is made before a mesh splits the arrays, so there it may be the worse one.
        """
        saved_bytes = pairs * self.hidden(up) * dtype.itemsize
        gradient_bytes = up.size * up.dtype.itemsize
        if len(self.stored) == 1 or not isinstance(saved_bytes + gradient_bytes, int):
            return self
        only_apart = saved_bytes <= gradient_bytes < 2 * saved_bytes
        return dataclasses.replace(self, saves_two_arrays=only_apart)

    def unpacked(self, stored: Mapping[str, jax.Array]) -> list[jax.Array]:
        """Each projection's pre-activations, from the product with each stored matrix."""
        hidden = stored["up"].shape[1] // (2 if self.packed else 1)
        return [
            stored[name][:, first::stride][:, :hidden]
            for name, first, stride in self.columns(hidden)
        ]

    def check(self, x: jax.Array, parameters: Mapping[str, jax.Array]) -> None:
        """Raise an error if a matrix or a bias lacks the shape that this layout gives it."""
        up, features = parameters["up"], x.shape[-1]
        width = "2 * hidden" if self.packed else "hidden"
        form = f"{width}, {features}" if self.transpose_up else f"{features}, {width}"
        if up.ndim != 3 or up.shape[0] == 0 or up.shape[1 + self.transpose_up] != features:
            fix = f"Give up the shape (experts, {form})"
            if up.ndim == 3 and up.shape[0] == 0:
                fix += ", with at least one expert"
            elif up.ndim == 3 and features in up.shape[1:]:
                fix += f", or pass transpose_up={not self.transpose_up}"
            raise ValueError(f"up has shape {up.shape}, and x has shape {x.shape}. {fix}.")
        stored_width = up.shape[2 - self.transpose_up]
        if self.packed and stored_width % 2:
            raise ValueError(
                f"up has shape {up.shape}, and packed is {self.packed!r}, which needs an even "
                f"number of columns. Give up the shape (experts, {form}), or leave packed out."
            )

        sizes = {"experts": up.shape[0], "features": features, "hidden": self.hidden(up)}
        sizes["packed_hidden"] = stored_width
        for name, array in parameters.items():
            shape = tuple(sizes[axis] for axis in self.axes[name].split())
            if array.shape != shape:
                raise ValueError(
                    f"{name} has shape {array.shape}, and up has shape {up.shape}. Give {name} "
                    f"the shape {shape}{self._other_fix(name, array.shape, shape)}."
                )

    def _other_fix(self, name: str, given: tuple[Size, ...], wanted: tuple[Size, ...]) -> str:
        """Another change that would make an array of the `given` shape right, if there is one."""
        if given[1:] == wanted[1:] and jax.sharding.get_abstract_mesh().manual_axes:
            return ". Inside shard_map, split its experts in in_specs as those of up are split"
        if name != "down" or len(given) != 3:
            return ""
        if given == (wanted[0], wanted[2], wanted[1]):
            return f", or pass transpose_down={not self.transpose_down}"
        axis = 1 + self.transpose_down
        if not self.has_gate and 2 * given[axis] == wanted[axis]:
            return ", or, if up holds the gate too, pass packed='halves' or packed='interleaved'"
        if self.packed and given[axis] == 2 * wanted[axis]:
            return ", or leave packed out if up holds no gate"
        return ""
