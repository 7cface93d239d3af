"""What a back end is told about one call, on one device."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxfused._kernels.cards import Card
from jaxfused._kernels.row import Row, Sums

Arrays = dict[str, jax.Array]
Types = Mapping[str, jax.ShapeDtypeStruct]

FLOATS = (jnp.float32, jnp.bfloat16, jnp.float16)  # What the kernels take.
_MOST_32_BIT = 2**30  # Half of int32's range, because the last tile may overhang its array.


class Unusable(Exception):
    """A back end knows that it cannot work here. The message is for the user."""


def _never(call: Any) -> None:
    return None


@dataclass(frozen=True)
class Declaration:
    """All that the shared code knows about an op's kernels. `row_kernel` makes one."""

    run: Callable[..., Arrays]  # Of a call, its flat operands and a `Launch`.
    # Why the kernels cannot run a call, and why XLA runs it faster, in words for the user.
    declines: Callable[[Any], str | None] = _never
    discourages: Callable[[Any], str | None] = _never
    # A body that Hopper's clusters can run, and the width from which they are faster.
    cluster_body: Any = None
    clusters_from: Any = None
    hopper: object | None = None  # A matrix product that Mosaic GPU can run on Hopper.


@dataclass(frozen=True)
class Call:
    op: str
    kernels: Declaration
    options: Mapping[str, Any]
    operands: Types  # The first is the main one.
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
        return self.declines_at_any_size() or self.kernels.declines(self)

    def declines_at_any_size(self) -> str | None:
        """A reason that no sharding could remove."""
        for name, array in self.arrays.items():
            if jnp.issubdtype(array.dtype, jnp.inexact) and array.dtype not in FLOATS:
                return f"{name} is {array.dtype}; the kernels take float32, bfloat16 and float16"
        return None

    def run(self, operands: Arrays, launch: Any) -> Arrays:
        return self.kernels.run(self, {n: a.reshape(-1) for n, a in operands.items()}, launch)


@dataclass(frozen=True)
class RowCall(Call):
    """Operands and results share a rank, and broadcast over the axes that are not `row`'s."""

    row: Row
    sums: Sums
    replicated: tuple[str, ...]  # These have no columns of the row, and may be wider than a shard.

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
        """The broadcast shape of the arrays, with 1 along `axes`."""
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
        return self.width_of(name) == 1 < self.width and (array.size, array.dtype) == (
            self.rows,
            "float32",
        )

    @functools.cached_property
    def strided(self) -> bool:
        """Whether a row's elements lie apart in memory."""
        return math.prod(self.row_shape[self.row.axes[-1] :]) > 1

    @functools.cached_property
    def needs_64_bit_offsets(self) -> bool:
        return self.rows * self.width >= _MOST_32_BIT
