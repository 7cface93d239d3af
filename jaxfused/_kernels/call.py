"""What a back end is told about one call, on one device."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from jaxfused._kernels.cards import Card
from jaxfused._kernels.row import Row, Sums

if TYPE_CHECKING:
    from jaxfused._kernels.matrices.product import ProductKernels

Arrays = dict[str, jax.Array]
Types = Mapping[str, jax.ShapeDtypeStruct]

FLOATS = (jnp.float32, jnp.bfloat16, jnp.float16)  # What the kernels take.
_MOST_32_BIT = 2**30  # Half of int32's range, because the last tile may overhang its array.


class Unusable(Exception):
    """A back end knows that it cannot work here. The message is for the user."""


def no_reason(call: "Call") -> None:
    return None


def never(call: "Call") -> bool:
    return False


def always(call: "Call") -> bool:
    return True


@dataclass(frozen=True)
class Declaration:
    """All that the shared code knows about an op's kernels. `row_kernel` makes one."""

    # This launches the kernels. It takes a call, the call's flattened operands and a `Launch`.
    run: Callable[..., Arrays]
    # These take the op's own kind of call. They say, in words for the user, why the kernels cannot
    # run it, and why XLA runs it faster.
    declines: Callable[..., str | None] = no_reason
    discourages: Callable[..., str | None] = no_reason
    # Whether the call runs faster through Pallas than through jax-triton.
    prefers_pallas: Callable[..., bool] = never
    # A body that Hopper's clusters can run, and the width from which they are faster.
    cluster_body: Any = None
    clusters_from: "Callable[[RowCall], int] | None" = None
    hopper: "ProductKernels | None" = None  # A matrix product that Mosaic GPU can run on Hopper.


@dataclass(frozen=True)
class Call:
    """One call of an op, with everything that is known about it before it runs."""

    op: str
    kernels: Declaration
    options: Mapping[str, Any]  # The op's static fields, by name.
    operands: Types  # The first is the main operand.
    results: Types
    card: Card

    @functools.cached_property
    def main(self) -> jax.ShapeDtypeStruct:
        return next(iter(self.operands.values()))

    @functools.cached_property
    def arrays(self) -> Types:
        return {**self.operands, **self.results}

    @functools.cached_property
    def needs_64_bit_offsets(self) -> bool:
        return max(array.size for array in self.arrays.values()) >= _MOST_32_BIT

    def declines(self) -> str | None:
        """Say why no kernel can run this call, if none can."""
        return self.declines_at_any_size() or self.kernels.declines(self)

    def declines_at_any_size(self) -> str | None:
        """Give only a reason that would still hold for one device's share of the call."""
        for name, array in self.arrays.items():
            if jnp.issubdtype(array.dtype, jnp.inexact) and array.dtype not in FLOATS:
                return f"{name} is {array.dtype}; the kernels take float32, bfloat16 and float16"
        return None

    def run(self, operands: Arrays, launch: Callable[..., Arrays]) -> Arrays:
        """Run the op's kernels, each through a back end's `Launch`."""
        flat = {name: array.reshape(-1) for name, array in operands.items()}
        return self.kernels.run(self, flat, launch)


@dataclass(frozen=True)
class RowCall(Call):
    """A call on rows. Its arrays share a rank, and broadcast over the axes outside the row."""

    row: Row
    sums: Sums
    # These arrays belong to a whole row and not to its columns, so they may be wider than a shard.
    replicated: tuple[str, ...]

    def declines_at_any_size(self) -> str | None:
        axes = self.row.axes
        if not axes or axes != tuple(range(axes[0], axes[-1] + 1)):
            return "the kernels reduce one axis or neighbouring axes; transpose them together"
        return super().declines_at_any_size()

    def declines(self) -> str | None:
        if self.width >= 2**30:
            return "the kernels take rows of fewer than 2^30 elements"
        return super().declines()

    def width_of(self, name: str) -> int:
        return math.prod(self.arrays[name].shape[axis] for axis in self.row.axes)

    @functools.cached_property
    def widest(self) -> str:
        return max((name for name in self.arrays if name not in self.replicated), key=self.width_of)

    @functools.cached_property
    def width(self) -> int:
        return self.width_of(self.widest)

    @functools.cached_property
    def row_shape(self) -> tuple[int, ...]:
        """The broadcast shape of the arrays, with 1 along the row's axes."""
        sizes = zip(*(array.shape for array in self.arrays.values()), strict=True)
        return tuple(
            1 if axis in self.row.axes else max(size)
            for axis, size in enumerate(sizes, -self.main.ndim)
        )

    @functools.cached_property
    def rows(self) -> int:
        return math.prod(self.row_shape)

    def is_full_size(self, name: str) -> bool:
        """Whether an array has an element for each column of each row."""
        return self.arrays[name].size == self.rows * self.width

    def is_per_row(self, name: str) -> bool:
        """Whether an array is one float32 for each row, as a statistic is."""
        array = self.arrays[name]
        has_one_column = self.width_of(name) == 1 and self.width > 1
        return has_one_column and array.size == self.rows and array.dtype == jnp.float32

    @functools.cached_property
    def strided(self) -> bool:
        """Whether a row's elements lie apart in memory."""
        return math.prod(self.row_shape[self.row.axes[-1] :]) > 1

    @functools.cached_property
    def needs_64_bit_offsets(self) -> bool:
        return self.rows * self.width >= _MOST_32_BIT
