"""Masked loads and stores for a tile's rows. No kernel computes an address by itself."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxfused._kernels.call import Arrays
from jaxfused._kernels.row import widen
from jaxfused._kernels.tiles.layout import Layout
from jaxfused._kernels.tiles.machine import Fill, Machine, Mask, both
from jaxfused._kernels.tiles.tiling import VECTOR
from jaxfused._kernels.types import Index, Scalar

FIRST_COLUMN = "first_column"  # An operand of each launch on a shard.

Integer = TypeVar("Integer", int, jax.Array)


def iota(count: int) -> jax.Array:
    return lax.broadcasted_iota(jnp.int32, (1, count), 1)


def below(numbers: jax.Array, limit: int, reach: int) -> Mask:
    """`numbers < limit`, or no mask if they are known to stay under `reach <= limit`."""
    return None if reach <= limit else numbers < limit


def round_up(number: Integer, power_of_two: int) -> Integer:
    return ((number + (power_of_two - 1)) >> (power_of_two.bit_length() - 1)) * power_of_two


def _spread(offsets: jax.Array, *others: ArrayLike | None) -> jax.Array:
    """`offsets`, broadcast against the `others`."""
    shapes = [jnp.shape(other) for other in others if other is not None]
    return jnp.broadcast_to(offsets, jnp.broadcast_shapes(offsets.shape, *shapes))


class Rows:
    """`count` rows of a layout. Values have shape `(count, columns)`, or broadcast to it."""

    def __init__(
        self,
        machine: Machine,
        layout: Layout,
        count: int,
        number: Index,
        apart: Index = 0,
        partial: Index = 0,
    ) -> None:
        """The rows of the tile that has this `number` along `layout.along`.

        `apart` is their number along `layout.apart`. Their sums go to the partial sum `partial`.
        """
        self.machine, self.layout, self.call, self.count = machine, layout, layout.call, count
        self._offset_type = jnp.int64 if self.call.needs_64_bit_offsets else jnp.int32
        self._along = number * count + lax.broadcasted_iota(self._offset_type, (count, 1), 0)
        self._apart, self.partial = apart, partial
        self.loaded: Arrays = {}  # Operands with one value a row.
        rows = layout.count(layout.along)
        self.exist = self._along < rows if rows % count else None

    def has(self, name: str) -> bool:
        return name in self.call.arrays

    def _strided_number(self, strides: dict[int, int]) -> jax.Array:
        layout = self.layout
        along = layout.offset(self._along, layout.along, strides)
        apart = layout.offset(self._apart, layout.apart, strides)
        return jnp.zeros((1, 1), self._offset_type) + along + apart

    def position(self, axis: int) -> jax.Array:
        """Each row's index along `axis`."""
        return jnp.int32(self._strided_number({axis: 1}))

    def first_column(self) -> int | jax.Array:
        """Where this device's shard of the rows starts."""
        if not self.call.row.across:
            return 0
        return self.machine.load(FIRST_COLUMN, jnp.zeros((1, 1), jnp.int32), None, 0)

    def start(self, name: str) -> jax.Array:
        """Where each row starts in an array."""
        return self._strided_number(self.layout.strides(self.call.arrays[name].shape))

    def offsets(self, name: str, columns: Index) -> jax.Array:
        stride = self.layout.column_stride(self.call.arrays[name].shape)
        start = self.start(name)
        return start + self._offset_type(columns) * stride if stride else start

    def scratch_offsets(self, columns: Index, width: int) -> jax.Array:
        """Offsets into an array of the kernel's own, with `width` columns for every row."""
        return self._strided_number(self.layout.strides(self.call.row_shape)) * width + columns

    def read(
        self, name: str, offsets: jax.Array, mask: Mask, fill: Fill, last_use: bool = False
    ) -> jax.Array:
        """Like `Machine.load`. A value that all columns share is read once."""
        exist = self.exist if offsets.shape[0] == self.count else None
        if mask is not None and self.call.width_of(name) == 1:
            values = self.machine.load(name, offsets, exist, fill)
            return jnp.where(mask, values, jnp.array(fill, values.dtype))
        mask = both(mask, exist)
        return self.machine.load(name, _spread(offsets, mask), mask, fill, last_use)

    def write(
        self, name: str, offsets: jax.Array, values: Scalar, mask: Mask, last_use: bool = False
    ) -> None:
        mask = both(mask, self.exist)
        offsets = _spread(offsets, mask, values)
        self.machine.store(name, offsets, jnp.broadcast_to(values, offsets.shape), mask, last_use)

    def load(self, name: str, columns: Index = 0, mask: Mask = None) -> jax.Array:
        """An operand, with floats as float32. Without `columns` it has one value a row."""
        if name in self.loaded:
            return self.loaded[name]
        return widen(self.read(name, self.offsets(name, columns), mask, 0))

    def store(self, name: str, values: Scalar, columns: Index = 0, mask: Mask = None) -> None:
        self.write(name, self.offsets(name, columns), values, mask)


class RegisterChunk:
    """Some columns of a tile's rows. What it loads stays in registers for later passes."""

    def __init__(
        self,
        rows: Rows,
        lanes: jax.Array,
        inside: Mask,
        skip: jax.Array | None = None,
        rereads: bool = False,
    ) -> None:
        """Columns `skip + lanes`, where `skip` takes each row to its first 16-byte boundary.

        A chunk that `rereads` lets the L2 cache drop what it reads, in favour of unread columns.
        """
        self.rows, self.inside = rows, inside
        self._lanes, self._skip, self._rereads = lanes, skip, rereads
        self._own_columns = lanes if skip is None else skip + lanes
        self.columns = self._own_columns + rows.first_column()
        self.loaded: Arrays = {}

    def _offsets(self, name: str) -> jax.Array:
        rows = self.rows
        if self._skip is not None and rows.call.is_full_size(name):
            # This is the same as adding `columns`, in a form that Triton can prove aligned.
            return round_up(rows.start(name), VECTOR) + self._lanes
        return rows.offsets(name, self._own_columns)

    def raw(self, name: str, fill: Fill = 0, needed: Mask = None) -> jax.Array:
        if name not in self.loaded:
            rows, offsets = self.rows, self._offsets(name)
            if offsets.shape[1] > 1 and not rows.call.strided:
                # Each row reads a shared operand for itself, from the L1 cache. Read once, it
                # would get a layout of its own, and tiles would go through shared memory to match.
                offsets = jnp.broadcast_to(offsets, (rows.count, offsets.shape[1]))
            mask = both(self.inside, needed)
            self.loaded[name] = rows.read(name, offsets, mask, fill, self._is_last_use(name))
        return self.loaded[name]

    def _is_last_use(self, name: str) -> bool:
        return self._rereads and self.rows.call.is_full_size(name)

    def load(self, name: str, fill: Fill = 0, needed: Mask = None) -> jax.Array:
        """An operand, with floats as float32, and `fill` past the end or where not `needed`."""
        return widen(self.raw(name, fill, needed))

    def store(self, name: str, values: Scalar) -> None:
        self.rows.write(name, self._offsets(name), values, self.inside, self._is_last_use(name))

    def store_sum(self, name: str, values: jax.Array) -> None:
        """Store the sum of `values` over the rows, in this program's partial sum."""
        rows = self.rows
        offsets = self._offsets(name) + rows.partial * rows.call.results[name].size
        values = values.sum(0, keepdims=True)
        rows.machine.store(name, _spread(offsets, values), values, self.inside)

    def covering(self, first: jax.Array | None, last: jax.Array | None) -> Mask:
        """A mask of columns `first` to `last`, widened so that loads stay 16 bytes wide."""
        skip = (0 if self._skip is None else self._skip) + self.rows.first_column()
        return both(
            None if first is None else self._lanes >= round_up(first - skip - 15, 16),
            None if last is None else self._lanes < round_up(last - skip + 1, 16),
        )
