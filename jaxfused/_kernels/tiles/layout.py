"""Where rows lie in memory.

Every array is read in its own shape. An axis that it broadcasts over has stride 0, so no mask,
weight or unbatched operand is ever expanded, and rows along a middle axis need no transpose.
"""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxfused._kernels.call import RowCall
from jaxfused._kernels.types import Index

LINE_BYTES = 128  # Of a cache line.


class Layout:
    """Gives each row of a call two numbers: one along the axes `along`, one along `apart`.

    A tile holds rows that are consecutive in `along`. Where a result is summed over rows, `along`
    has the axes of that sum and `apart` the others. Otherwise `apart` is empty.
    """

    def __init__(self, call: RowCall) -> None:
        self.call = call
        self.sizes = dict(enumerate(call.row_shape, -call.main.ndim))
        axes = [axis for axis, size in self.sizes.items() if size > 1]
        summed = [axis for axis in axes if axis in call.sums.axes]
        self.accumulates = bool(summed)
        self.along = self._reusing_order(summed or axes)
        self.apart = [axis for axis in axes if axis not in self.along]

    def _reusing_order(self, axes: list[int]) -> list[int]:
        """`axes`, slowest first, such that rows which share a large operand run back to back."""
        shared = collections.Counter[tuple[int, ...]]()
        for array in self.call.operands.values():
            shared[array.shape] += array.size * array.dtype.itemsize
        large = [shape for shape, size in shared.items() if size > self.call.card.cached_bytes]
        if self.call.strided or self.call.width < LINE_BYTES:  # Neighbours may share cache lines.
            return axes
        return sorted(axes, key=lambda axis: any(shape[axis] == 1 for shape in large))

    def count(self, axes: Sequence[int]) -> int:
        return math.prod(self.sizes[axis] for axis in axes)

    def strides(self, shape: Sequence[int]) -> dict[int, int]:
        return {
            axis: 0 if shape[axis] == 1 else math.prod(shape[axis:]) // shape[axis]
            for axis in self.sizes
        }

    def column_stride(self, shape: Sequence[int]) -> int:
        last = self.call.row.axes[-1]
        width = math.prod(shape[axis] for axis in self.call.row.axes)
        return 0 if width == 1 else math.prod(shape[last:]) // shape[last]

    def offset(
        self, number: Index, axes: Sequence[int], strides: Mapping[int, int]
    ) -> int | jax.Array:
        """Where the row with this number among `axes` starts, with as few divisions as possible."""
        runs: list[tuple[int, int]] = []  # Sizes and strides of merged axes, fastest first.
        for axis in reversed(axes):
            size, stride = self.sizes[axis], strides.get(axis, 0)
            if runs and stride == math.prod(runs[-1]):
                runs[-1] = (runs[-1][0] * size, runs[-1][1])
            else:
                runs.append((size, stride))
        offset: int | jax.Array = 0
        for place, (size, stride) in enumerate(runs, 1):
            position = number if isinstance(number, jax.Array) else int(number)
            if place < len(runs):
                number, position = divide(jnp.asarray(number), size)
            if stride:
                offset += position * stride
        return offset


def divide(number: jax.Array, divisor: int) -> tuple[jax.Array, Any]:
    """`divmod` of a number that is not negative. jnp's would spend instructions on the sign."""
    if divisor == 1:
        return number, 0
    return lax.div(number, number.dtype.type(divisor)), lax.rem(number, number.dtype.type(divisor))
