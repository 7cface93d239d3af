"""Experts that are split over devices: what a device exchanges with the others.

Along a mesh axis on which all devices have the same tokens, nothing has to move. Each computes its
experts' part of the result, and the caller adds the parts up. Along an axis that splits the tokens
too, either the tokens or the matrices are gathered, and the results go back the same way.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax

from jaxfused._dispatch import explain
from jaxfused._dispatch.op import MeshAxes
from jaxfused._kernels.call import Arrays
from jaxfused._kernels.types import DType, MeshAxis, Size

_PER_TOKEN = ("x", "weights", "indices", "y", "dx", "dweights", "dy")


@dataclass(frozen=True)
class Split:
    """The mesh axes that split the experts. By default there are none."""

    sizes: tuple[tuple[MeshAxis, int], ...] = ()  # Of each of those axes, the slowest first.
    token_axes: MeshAxes = ()  # Those of these mesh axes that split the tokens too.
    # What a device sends to each peer in a forward pass if the tokens move, and if the matrices do.
    token_bytes: Size = 0
    matrix_bytes: Size = 0

    @staticmethod
    def of(
        sizes: Mapping[MeshAxis, int], token_axes: MeshAxes, arrays: Arrays, dtype: DType
    ) -> "Split":
        """Describe the split, given one device's `arrays` and the dtype of the factors."""

        def size_of(name: str) -> Size:
            is_factor = name in ("x", "gate", "up", "down")
            return arrays[name].size * (dtype if is_factor else arrays[name].dtype).itemsize

        # The result travels back, and is as large as `x`.
        token_bytes = sum(map(size_of, ("x", "weights", "indices", "x")))
        matrix_bytes = sum(size_of(name) for name in arrays if name not in _PER_TOKEN)
        splitting = tuple((axis, size) for axis, size in sizes.items() if size > 1)
        if shared := tuple(axis for axis, _ in splitting if axis in token_axes):
            return Split(splitting, shared, token_bytes, matrix_bytes)
        return Split(splitting)

    @property
    def moves_matrices(self) -> bool:
        """Whether the matrices are gathered instead of the tokens. Symbolic sizes move tokens."""
        excess = self.token_bytes - self.matrix_bytes
        return isinstance(excess, int) and excess > 0

    @property
    def parts(self) -> int:
        """Into how many parts the experts are still split after the gathering."""
        return math.prod(size for axis, size in self.sizes if self._stays_split(axis))

    @property
    def copies(self) -> int:
        """How many devices start with the same tokens."""
        return math.prod(size for axis, size in self.sizes if axis not in self.token_axes)

    def _stays_split(self, axis: MeshAxis) -> bool:
        return not (self.moves_matrices and axis in self.token_axes)

    def moves(self, name: str) -> bool:
        """Whether this operand is gathered, or this result is sent back."""
        return bool(self.token_axes) and (name in _PER_TOKEN) != self.moves_matrices

    def gathered(self, arrays: Arrays) -> Arrays:
        """Gather what moves, and number the experts as this device then has them."""
        held = arrays["down"].shape[0]
        arrays = {
            name: lax.all_gather(array, self.token_axes, tiled=True) if self.moves(name) else array
            for name, array in arrays.items()
        }
        if self.parts > 1:
            arrays["indices"] = self._own(arrays["indices"], held)
        return arrays

    def _own(self, indices: jax.Array, held: Size) -> jax.Array:
        """Renumber this device's experts from 0, and turn all the others into padding."""
        experts = held * math.prod(size for _, size in self.sizes)
        is_own = (indices >= 0) & (indices < experts)
        holder, own = jnp.divmod(indices, held)
        for axis, size in reversed(self.sizes):
            holder, position = jnp.divmod(holder, size)
            if self._stays_split(axis):
                is_own &= position == lax.axis_index(axis)
            else:
                own, held = position * held + own, size * held
        return jnp.where(is_own, own, -1)

    def sent_back(self, results: Arrays) -> Arrays:
        """Add up the results of what was gathered, each on the device that it came from."""
        return {
            name: lax.psum_scatter(part, self.token_axes, tiled=True) if self.moves(name) else part
            for name, part in results.items()
        }

    def describe(self) -> list[str]:
        """Say, for `explain`, what moves and why."""
        staying = {axis: size for axis, size in self.sizes if self._stays_split(axis)}
        lines = [f"leaves the experts split {explain.over(staying)}"] if staying else []
        if self.token_axes:
            over = explain.over({a: size for a, size in self.sizes if a in self.token_axes})
            options = [("tokens", self.token_bytes), ("matrices", self.matrix_bytes)]
            (chosen, less), (other, more) = reversed(options) if self.moves_matrices else options
            lines.append(
                f"gathers the {chosen} {over}, which moves {less} bytes a peer where the {other} "
                f"would move {more}"
            )
        return lines
