"""Masked loads and stores for a block of rows. No kernel computes an address by itself."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxfused._kernels.tiles.layout import Layout
from jaxfused._kernels.tiles.machine import Machine, Mask, both

VECTOR = 8  # Half-precision elements in one 16-byte access.


def widen(values: jax.Array) -> jax.Array:
    return values.astype(jnp.float32) if jnp.issubdtype(values.dtype, jnp.floating) else values


def iota(count: int) -> jax.Array:
    return lax.broadcasted_iota(jnp.int32, (1, count), 1)


def below(numbers: jax.Array, limit: int, reach: int) -> Mask:
    """`numbers < limit`, or no mask if they are known to stay under `reach <= limit`."""
    return None if reach <= limit else numbers < limit


class Rows:
    """`count` rows of a layout. Values have shape `(count, columns)`, or broadcast to it."""

    def __init__(
        self,
        machine: Machine,
        layout: Layout,
        count: int,
        first: Any,
        reach: int,
        apart: Any = 0,
        step: int = 1,
    ) -> None:
        """Rows from `first` on in `layout.along`. No block goes further than `reach`."""
        self.machine, self.layout, self.call, self.count = machine, layout, layout.call, count
        self._offset_type = jnp.int64 if self.call.needs_64_bit_offsets else jnp.int32
        self._along = first + lax.broadcasted_iota(self._offset_type, (count, 1), 0) * step
        self._apart = apart
        self.exist = below(self._along, layout.count(layout.along), reach)

    def has(self, name: str) -> bool:
        return name in self.call.arrays

    def position(self, axis: int) -> Any:
        """Each row's index along `axis`."""
        return jnp.int32(self._start({axis: 1}))

    def _start(self, strides: dict[int, int]) -> Any:
        layout = self.layout
        along = layout.offset(self._along, layout.along, strides)
        return along + layout.offset(self._apart, layout.apart, strides)

    def start(self, name: str) -> jax.Array:
        """Where each row starts in an array."""
        start = self._start(self.layout.strides(self.call.arrays[name].shape))
        return jnp.zeros((1, 1), self._offset_type) + start

    def offsets(self, name: str, columns: Any) -> jax.Array:
        stride = self.layout.column_stride(self.call.arrays[name].shape)
        start = self.start(name)
        return start + self._offset_type(columns) * stride if stride else start

    def read(self, name: str, offsets: jax.Array, mask: Mask, fill: Any) -> jax.Array:
        """Like `Machine.load`. A value that rows or columns share is read once."""
        if offsets.shape[0] == self.count:
            mask = both(mask, self.exist)
        if mask is not None and self.call.width_of(name) == 1:
            return jnp.where(mask, self.machine.load(name, offsets, self._own(offsets), fill), fill)
        return self.machine.load(name, _spread(offsets, mask), mask, fill)

    def _own(self, offsets: jax.Array) -> Mask:
        return self.exist if offsets.shape[0] == self.count else None

    def write(self, name: str, offsets: jax.Array, values: Any, mask: Mask) -> None:
        mask = both(mask, self.exist)
        offsets = _spread(offsets, mask, values)
        values = jnp.asarray(values).astype(self.call.results[name].dtype)
        self.machine.store(name, offsets, jnp.broadcast_to(values, offsets.shape), mask)

    def load(self, name: str, columns: Any = 0, mask: Mask = None) -> jax.Array:
        """Floats as float32. Without `columns`, an operand that has one value a row."""
        return widen(self.read(name, self.offsets(name, columns), mask, 0))

    def store(self, name: str, values: Any, columns: Any = 0, mask: Mask = None) -> None:
        self.write(name, self.offsets(name, columns), values, mask)

    def numbered(self, columns: jax.Array, width: int) -> jax.Array:
        """Offsets into a scratch array that has `width` columns for every row."""
        strides = self.layout.strides(self.call.row_shape)
        return jnp.zeros((1, 1), self._offset_type) + self._start(strides) * width + columns


def _spread(offsets: jax.Array, *others: Any) -> jax.Array:
    shapes = [jnp.shape(other) for other in others if other is not None]
    return jnp.broadcast_to(offsets, jnp.broadcast_shapes(offsets.shape, *shapes))


class Chunk:
    """Some columns of a block of rows. What it loads stays in registers for later passes."""

    def __init__(self, rows: Rows, lanes: jax.Array, inside: Mask, skip: Any = None) -> None:
        """Columns `skip + lanes`, where `skip` takes each row to its first 16-byte boundary."""
        self.rows, self.inside, self._lanes, self._skip = rows, inside, lanes, skip
        self.columns = lanes if skip is None else skip + lanes
        self.loaded: dict[str, jax.Array] = {}

    def _offsets(self, name: str) -> jax.Array:
        rows = self.rows
        if self._skip is not None and is_full_size(rows, name):
            # The same as adding `columns`, in a form that Triton can prove aligned.
            return round_up(rows.start(name), VECTOR) + self._lanes
        return rows.offsets(name, self.columns)

    def raw(self, name: str, fill: Any = 0, needed: Mask = None) -> jax.Array:
        if name not in self.loaded:
            mask = both(self.inside, needed)
            self.loaded[name] = self.rows.read(name, self._offsets(name), mask, fill)
        return self.loaded[name]

    def load(self, name: str, fill: Any = 0, needed: Mask = None) -> jax.Array:
        """Floats as float32, with `fill` past the row's end and wherever not `needed`."""
        return widen(self.raw(name, fill, needed))

    def store(self, name: str, values: jax.Array) -> None:
        self.rows.write(name, self._offsets(name), values, self.inside)

    def covering(self, first: Any, last: Any) -> Mask:
        """Columns `first` to `last`, rounded outwards so that loads stay 16 bytes wide."""
        skip = 0 if self._skip is None else self._skip
        return both(
            None if first is None else self._lanes >= round_up(first - skip - 15, 16),
            None if last is None else self._lanes < round_up(last - skip + 1, 16),
        )


def is_full_size(rows: Rows, name: str) -> bool:
    call = rows.call
    return call.arrays[name].size == call.rows * call.width


def round_up(number: Any, power_of_two: int) -> Any:
    return ((number + (power_of_two - 1)) >> (power_of_two.bit_length() - 1)) * power_of_two


PerChunk = Callable[[Chunk], Any]
