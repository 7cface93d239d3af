"""The block that an epilogue sees on Hopper: one slab of 64 rows, in fragments.

A value for each row or column is a whole fragment too. It repeats one register, so it costs
nothing, and all of an epilogue's arithmetic has one shape and one layout.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxfused._kernels.call import Call
from jaxfused._kernels.matrices.product import Columns, RowProduct, by_array
from jaxfused._kernels.mosaic_gpu import assembly
from jaxfused._kernels.mosaic_gpu.assembly import (
    FRAGMENT_COLUMNS,
    REGISTERS,
    Memory,
    column_of,
    row_of,
)
from jaxfused._kernels.mosaic_gpu.products import interleaving
from jaxfused._kernels.mosaic_gpu.products.biases import Bias
from jaxfused._kernels.mosaic_gpu.products.plan import BOX
from jaxfused._kernels.mosaic_gpu.products.reader import Reader
from jaxfused._kernels.mosaic_gpu.products.rows import PAIRS, Rows, Writer, rounded
from jaxfused._kernels.mosaic_gpu.products.schedule import Work
from jaxfused._kernels.row import widen
from jaxfused._kernels.tiles.machine import Arithmetic
from jaxfused._kernels.tiles.tiling import ceil_div
from jaxfused._kernels.types import Scalar

_REGISTERS = range(REGISTERS)
_SMALL = 2.0**-6  # Below this, three terms of a series are within 1e-6 of the result.

_STORE_PER_ROW = """
    .reg .pred exists;
    .reg .b64 base, at;
    mul.wide.u32 base, $block, $rows_in_all;
    mad.lo.u64 base, base, 4, $array;
    setp.ge.and.s32 exists, $rows0, 0, $stores;
    mad.wide.u32 at, $rows0, 4, base;
    @exists st.global.f32 [at], $values0;
    setp.ge.and.s32 exists, $rows1, 0, $stores;
    mad.wide.u32 at, $rows1, 4, base;
    @exists st.global.f32 [at], $values1;
"""


class _Arithmetic(Arithmetic):
    def __init__(self, call: Call) -> None:
        self.call = call

    def instruction(self, name: str, *operands: Scalar) -> jax.Array:
        values = [jnp.float32(operand) for operand in operands]
        lines = []
        for register in _REGISTERS:
            inputs = (f"$v{i}_{register if v.shape else 0}" for i, v in enumerate(values))
            lines.append(f"{name} $out{register}, {', '.join(inputs)};")
        named = {f"v{i}_": value for i, value in enumerate(values)}
        return assembly.compute("\n".join(lines), [assembly.fragment("float32")], **named)[0]

    # Mosaic GPU lacks these two.

    def expm1(self, x: jax.Array) -> jax.Array:
        return jnp.where(abs(x) < _SMALL, x * (1 + x * (1 / 2 + x * (1 / 6))), jnp.exp(x) - 1)

    def log1p(self, x: jax.Array) -> jax.Array:
        return jnp.where(abs(x) < _SMALL, x * (1 - x * (1 / 2 - x * (1 / 3))), jnp.log(1 + x))


class Slab(NamedTuple):
    """A warpgroup's 64 rows of a block, once they are multiplied."""

    work: Work
    fragments: Sequence[jax.Array]
    rows: Rows
    reordered_rows: Rows
    lane: jax.Array
    writer: Writer
    reader: Reader
    biases: Mapping[Columns, Bias]
    per_pair: Mapping[str, Sequence[jax.Array]]  # The entries of each thread's two rows.


class Block:
    """See `product.Block`."""

    def __init__(
        self, call: Call, product: RowProduct, arrays: Mapping[str, Memory], slab: Slab
    ) -> None:
        self.call, self.product, self.arrays, self.slab = call, product, arrays, slab
        self.math: Arithmetic = _Arithmetic(call)
        self.columns = len(slab.fragments) // product.totals * FRAGMENT_COLUMNS
        self._sums: dict[str, list[jax.Array]] = {}  # Each thread's own, for its two rows.
        # Results leave 64 columns at a time, and wait here as rounded fragments until then.
        self.unsent: dict[Columns, list[jax.Array]] = {}

    def rows(self, reordered: bool) -> Rows:
        return self.slab.reordered_rows if reordered else self.slab.rows

    def has(self, name: str) -> bool:
        return name in self.arrays

    def strips(self) -> Iterator["_Strip"]:
        count = self.columns // FRAGMENT_COLUMNS
        for number in range(count):
            totals = self.slab.fragments[number::count]
            if self.product.is_interleaved:
                left, right = self.slab.fragments[2 * number : 2 * number + 2]
                totals = interleaving.separated(left, right, self.slab.lane)
            yield _Strip(self, number * FRAGMENT_COLUMNS, totals)

    def per_row(self, name: str) -> jax.Array:
        values = self.slab.per_pair.get(name) or self.slab.rows.entries(self.arrays[name])
        return _spread([widen(value) for value in values])

    def store_per_row(self, name: str, values: jax.Array) -> None:
        self._store_per_row(name, _own_columns("max.f32", values))

    def _store_per_row(self, name: str, values: Sequence[jax.Array]) -> None:
        assembly.run(
            _STORE_PER_ROW,
            array=self.arrays[name],
            block=self.slab.work.column_block,
            rows_in_all=self.arrays[name].ref.shape[1],
            rows=self.rows(self.product.reorders).in_fragment,
            stores=self.slab.lane & 3 == 0,
            values=values,
        )

    def add_per_row(self, name: str, values: jax.Array) -> None:
        sums = _own_columns("add.f32", values)
        if name in self._sums:
            sums = [old + new for old, new in zip(self._sums[name], sums, strict=True)]
        self._sums[name] = sums

    def row_max(self, strips: Sequence[jax.Array]) -> jax.Array:
        own = _own_columns("max.f32", functools.reduce(jnp.maximum, strips))
        return _spread(_across_lanes("max.f32", own))

    def finish(self) -> None:
        self.product.epilogue(self)
        for name, sums in self._sums.items():
            self._store_per_row(name, _across_lanes("add.f32", sums))


def _spread(values: Sequence[jax.Array]) -> jax.Array:
    """The fragment that has a value for each of a thread's two rows in all columns."""
    return assembly.fragment_of([values[row_of(register)] for register in _REGISTERS])


def _own_columns(instruction: str, values: jax.Array) -> list[jax.Array]:
    """Reduce the columns that a thread has of each of its two rows."""
    lines = []
    for row in range(2):
        first, *others = (f"$values{n}" for n in _REGISTERS if row_of(n) == row)
        lines.append(f"mov.f32 $out{row}, {first};")
        lines += [f"{instruction} $out{row}, $out{row}, {other};" for other in others]
    return assembly.compute("\n".join(lines), [assembly.scalar("float32")] * 2, values=values)


def _across_lanes(instruction: str, values: Sequence[jax.Array]) -> list[jax.Array]:
    """Reduce each value over the four lanes that share a row."""
    text = f"""
        .reg .f32 other;
        shfl.sync.bfly.b32 other, $value, 1, 31, -1;
        {instruction} $out, $value, other;
        shfl.sync.bfly.b32 other, $out, 2, 31, -1;
        {instruction} $out, $out, other;
    """
    return [assembly.run(text, [assembly.scalar("float32")], value=value)[0] for value in values]


class _Strip:
    """See `product.Strip`."""

    def __init__(self, block: Block, offset: int, totals: Sequence[jax.Array]) -> None:
        """`offset` is the strip's first column within its block."""
        self.totals = totals
        self._block, self._offset = block, offset
        self._block_first = block.slab.work.column_block * block.columns
        self._own_first = self._block_first + 2 * (block.slab.lane & 3)

    def _offsets(self) -> jax.Array:
        """Each entry's column less the thread's first. These are constants, and cost no work."""
        return assembly.fragment_of(
            [jnp.int32(self._offset + column_of(register)) for register in _REGISTERS]
        )

    def is_column(self, at: jax.Array) -> jax.Array:
        return self._offsets() == at - self._own_first

    def before(self, end: int, values: jax.Array, otherwise: Scalar) -> jax.Array:
        block = self._block
        if end >= ceil_div(block.product.columns, block.columns) * block.columns:
            return values
        return jnp.where(self._offsets() < end - self._own_first, values, otherwise)

    def bias(self, columns: Columns) -> jax.Array:
        return self._block.slab.biases[columns].fragment(self._offset)

    def load(self) -> list[jax.Array]:
        return self._block.slab.reader.fragments(self._offset)

    def store(self, results: Mapping[Columns, jax.Array], reordered: bool = False) -> None:
        block, rows, whole_boxes = self._block, self._block.rows(reordered), []
        for columns, fragments in by_array(results):
            array = block.arrays[columns.name]
            first = columns.first + columns.stride * (self._block_first + self._offset)
            end = columns.first + columns.stride * block.product.columns
            if array.ref.dtype.itemsize == 4:
                [values] = fragments  # Only arrays in the factors' dtype are interleaved.
                block.slab.writer.store_float32(array, rows, first, end, values)
                continue
            unsent = block.unsent.setdefault(columns, [])
            if len(fragments) == 2:
                unsent += interleaving.merged(fragments[0], fragments[1], array, block.slab.lane)
            else:
                unsent += rounded(fragments[0], array)
            if len(unsent) * FRAGMENT_COLUMNS == PAIRS * BOX:
                box_first = first + len(fragments) * FRAGMENT_COLUMNS - BOX
                whole_boxes.append((array, rows, box_first, end, block.unsent.pop(columns)))
        for box in whole_boxes:
            block.slab.writer.store(*box)
