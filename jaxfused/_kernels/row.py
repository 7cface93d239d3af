"""The axes that a row op reduces, and the jnp that references and kernels share.

References reduce through `Row`, never with jnp's own `axis=`, so that they also work on a row that
is split over devices.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxfused._kernels.types import MeshAxis, Size


@dataclass(frozen=True)
class Row:
    """The axes of a row, and the devices that share it."""

    # They ascend, and count from the end so that `vmap` does not change them.
    axes: tuple[int, ...] = (-1,)
    # The manual mesh axes that split the row, slowest first, and their sizes. Arrays are then
    # shards, and the methods are about the whole row.
    across: tuple[tuple[MeshAxis, int], ...] = ()

    @property
    def mesh_axes(self) -> tuple[MeshAxis, ...]:
        return tuple(name for name, _ in self.across)

    @property
    def shards(self) -> int:
        return math.prod(size for _, size in self.across)

    def width(self, x: jax.Array | jax.ShapeDtypeStruct) -> Size:
        return math.prod(x.shape[axis] for axis in self.axes) * self.shards

    def sum(self, x: jax.Array) -> jax.Array:
        return lax.psum(x.sum(self.axes, keepdims=True), self.mesh_axes)

    def mean(self, x: jax.Array) -> jax.Array:
        return self.sum(x) / jnp.asarray(self.width(x), x.dtype)

    def peak(self, x: jax.Array) -> jax.Array:
        """The maximum, as a constant to autodiff. It is finite for a row of `-inf`."""
        peak = lax.stop_gradient(x).max(self.axes, keepdims=True, initial=jnp.finfo(x.dtype).min)
        return lax.pmax(peak, self.mesh_axes) if self.across else peak

    def peak_and_total(self, logits: jax.Array) -> tuple[jax.Array, jax.Array]:
        peak = self.peak(logits)
        return peak, self.sum(jnp.exp(logits - peak))

    # These three are for a row of one axis.

    def first_column(self, x: jax.Array | jax.ShapeDtypeStruct) -> int | jax.Array:
        """Where this device's shard starts."""
        return lax.axis_index(self.mesh_axes) * x.shape[self.axes[0]] if self.across else 0

    def columns(self, x: jax.Array) -> jax.Array:
        own = lax.broadcasted_iota(jnp.int32, x.shape, self.axes[0] % x.ndim)
        return own + self.first_column(x)

    def pick(self, x: jax.Array, columns: jax.Array) -> jax.Array:
        """`x` at `columns`, widened, and 0 where there is no such column."""
        own = gather(x, columns - self.first_column(x), self.axes[0])
        return lax.psum(widen(own), self.mesh_axes)


class Sums(NamedTuple):
    """The results that are summed over rows, and along which axes."""

    names: tuple[str, ...] = ()
    axes: tuple[int, ...] = ()

    @classmethod
    def for_weights(
        cls, row: Row, wanted: Mapping[str, jax.core.ShapedArray], *names: str
    ) -> "Sums":
        """Sum the wanted gradients of the weights `names` over the rows that share all of them."""
        shapes = {f"d{name}": wanted[name].shape for name in names if name in wanted}
        sizes = list(zip(*shapes.values(), strict=True))
        shared = [axis for axis in range(-len(sizes), 0) if all(n == 1 for n in sizes[axis])]
        return cls(tuple(shapes), tuple(axis for axis in shared if axis not in row.axes))

    def of(self, **terms: jax.Array) -> dict[str, jax.Array]:
        return {name: terms[name].sum(self.axes, keepdims=True) for name in self.names}


def widen(x: jax.Array) -> jax.Array:
    """Floats as at least float32, in which every op computes."""
    narrow = x.dtype.itemsize < 4 and jnp.issubdtype(x.dtype, jnp.floating)
    return x.astype(jnp.float32) if narrow else x


def gather(x: jax.Array, indices: jax.Array, axis: int = -1) -> jax.Array:
    """`x` at `indices`, and 0 where an index is out of range."""
    return jnp.take_along_axis(
        x, indices, axis, mode="fill", fill_value=0, wrap_negative_indices=False
    )


def unfused(product: jax.Array) -> jax.Array:
    """`product`, kept out of multiply-adds, so that it is rounded wherever it is used.

    Otherwise a row's peak is rounded and its own logit is not, and their difference can overflow
    `exp`. XLA removes an `optimization_barrier` before LLVM fuses, but a select stays.
    """
    return jnp.where(jnp.isnan(product), jnp.nan, product)
