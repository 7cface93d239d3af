"""The language that matrix kernels are written in: lanes, blocks of arrays, and products."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxfused._kernels.call import Arrays, Call, Declaration, Types
from jaxfused._kernels.matrices.blocks import Blocks
from jaxfused._kernels.tiles.layout import divide
from jaxfused._kernels.tiles.machine import Arithmetic, Kernel, Launch, Machine, Mask, both, loop
from jaxfused._kernels.tiles.tiling import ceil_div

Totals = tuple[jax.Array, ...]
_BAND = 16  # Blocks of rows that take their columns together.


class Lanes(NamedTuple):
    """Positions along one axis of a matrix, and which of them exist."""

    at: jax.Array
    exist: Mask = None


def lanes(first: Any, count: int, end: Any = None) -> Lanes:
    """`count` positions from `first`, of which those exist that are before `end`.

    If that is a number, `first` must be a multiple of `count` and lie before it.
    """
    at = first + lax.iota(jnp.int32, count)
    fits = end is None or (isinstance(end, int) and end % count == 0)
    return Lanes(at, None if fits else at < end)


def clamped(rows: Lanes, last: Any) -> Lanes:
    """Rows to read for a result that is masked anyway. Repeating the last one spares a mask."""
    return rows if rows.exist is None else Lanes(jnp.minimum(rows.at, last))


class Program(Arithmetic):
    """One program of a launch. Its arrays are matrices, or stacks of them."""

    # As a loaded value, it keeps LLVM from unrolling a short product, which spills registers.
    unknown_zero: Any = 0

    def __init__(self, machine: Machine, call: Call, arrays: Types, blocks: Blocks) -> None:
        super().__init__(machine, call)
        self.arrays, self.blocks, self.number = arrays, blocks, machine.program()

    def offset(self, number: Any) -> jax.Array:
        """`number`, in a type that holds any offset."""
        return jnp.asarray(number, jnp.int64 if self.call.needs_64_bit_offsets else jnp.int32)

    def has(self, name: str) -> bool:
        return name in self.arrays

    def place(self, rows: int, columns: int, number: Any = None) -> tuple[Any, Any]:
        """This program's block among `rows` by `columns` of them.

        Programs go down a band of rows before they go across, so that those which run together
        find both of their factors in the L2 cache.
        """
        height = min(_BAND, rows)
        band, within = divide(self.number if number is None else number, height * columns)
        if rows % height:
            own = jnp.minimum(rows - band * height, height)
            return band * height + lax.rem(within, own), lax.div(within, own)
        column, row = divide(within, height)
        return band * height + row, column

    def read(self, name: str, at: Any, exist: Mask = None) -> jax.Array:
        """Elements of a vector."""
        return self.machine.load(name, self.offset(at), exist, 0)

    def write(self, name: str, at: Any, exist: Mask, values: jax.Array) -> None:
        self.machine.store(name, self.offset(at), values, exist)

    def _locate(self, name: str, rows: Lanes, columns: Lanes, matrix: Any) -> tuple[Any, Mask]:
        height, width = self.arrays[name].shape[-2:]
        starts = (self.offset(matrix) * height + rows.at) * width
        down = None if rows.exist is None else rows.exist[:, None]
        across = None if columns.exist is None else columns.exist[None, :]
        return starts[:, None] + columns.at[None, :], both(down, across)

    def load(
        self, name: str, rows: Lanes, columns: Lanes, matrix: Any = 0, transposed: bool = False
    ) -> jax.Array:
        """A block of an array or of its transpose, with 0 where a row or column does not exist."""
        if transposed:
            return self.load(name, columns, rows, matrix).T
        return self.machine.load(name, *self._locate(name, rows, columns, matrix), 0)

    def store(self, name: str, rows: Lanes, columns: Lanes, values: Any, matrix: Any = 0) -> None:
        offsets, mask = self._locate(name, rows, columns, matrix)
        self.machine.store(name, offsets, values, mask)

    def zeros(self, rows: Lanes) -> jax.Array:
        return jnp.zeros((rows.at.size, self.blocks.columns), jnp.float32)

    def over_strips(
        self, total: jax.Array, block: Any, end: int, work: Callable[[Any, Lanes, jax.Array], None]
    ) -> None:
        """Give `work` each strip of a block of columns: its number, its columns and its values."""
        parts, (height, width) = [total], total.shape
        while width > self.blocks.strip:
            width //= 2
            halved = (part.reshape(height, 2, width).transpose(0, 2, 1) for part in parts)
            parts = [half for pair in halved for half in jnp.unstack(pair, axis=2)]
        for within, part in enumerate(parts):
            number = block * len(parts) + within
            own = functools.partial(work, number, lanes(number * width, width, end), part)
            # The last block's last strips may lie wholly past the end.
            if within * width > (end - 1) % total.shape[1]:
                when(number * width < end, own)
            else:
                own()

    def added(self, totals: Sequence[jax.Array], left: jax.Array, *rights: jax.Array) -> Totals:
        exact = self.call.options["precision"] == lax.Precision.HIGHEST
        pairs = zip(rights, totals, strict=True)
        return tuple(self.machine.dot(left, right, total, exact) for right, total in pairs)

    def products(
        self, factors: Callable[[Lanes], Sequence[jax.Array]], length: int, *totals: jax.Array
    ) -> Totals:
        """Add to each total a product over `length` inner positions.

        `factors` loads, at some of those positions, the one left factor and then the right ones.
        """
        depth = self.blocks.depth

        def step(number: Any, totals: Totals) -> Totals:
            return self.added(totals, *factors(lanes(number * depth, depth, length)))

        return loop(ceil_div(length, depth) + self.unknown_zero, step, totals)


def when(condition: jax.Array, work: Callable[[], None]) -> None:
    lax.cond(condition, work, lambda: None)


def start(
    launch: Launch,
    call: Call,
    body: Callable[[Program], None],
    programs: int,
    blocks: Blocks,
    operands: Arrays,
    results: Types,
    in_place: bool = False,
) -> Arrays:
    """Run `body` in each of the `programs`. Operands and results keep their shapes."""
    arrays = {name: jax.ShapeDtypeStruct(a.shape, a.dtype) for name, a in operands.items()}
    program = functools.partial(Program, call=call, arrays={**arrays, **results}, blocks=blocks)
    name = f"jaxfused_{call.op}_{body.__name__.strip('_')}"
    kernel = Kernel(
        name, lambda m: body(program(m)), programs, blocks.warps, results, blocks.stages, in_place
    )
    flat = launch(kernel, {name: array.reshape(-1) for name, array in operands.items()})
    return {name: flat[name].reshape(type_.shape) for name, type_ in results.items()}


def declines(call: Call) -> str | None:
    if not jnp.issubdtype(call.main.dtype, jnp.floating):
        return f"the rows are {call.main.dtype}; the kernels take float32, bfloat16 and float16"
    return None


def multiplying(run: Callable[..., Arrays]) -> Declaration:
    """Declare a kernel that multiplies matrices."""
    return Declaration(run, declines)


def shaped(call: Call, operands: Arrays) -> Arrays:
    return {name: operands[name].reshape(type_.shape) for name, type_ in call.operands.items()}
