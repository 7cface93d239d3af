"""One program of a Triton kernel on matrices: lanes, and the blocks of arrays that they select."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxfused._kernels.call import Arrays, Call, Types
from jaxfused._kernels.matrices.blocks import Blocks
from jaxfused._kernels.tiles.layout import divide
from jaxfused._kernels.tiles.machine import Arithmetic, Kernel, Launch, Machine, Mask, both
from jaxfused._kernels.types import Index

Totals = tuple[jax.Array, ...]
_BAND = 16  # Blocks of rows that take their columns together.


class Lanes(NamedTuple):
    """Positions along one axis of a matrix, and which of them exist."""

    at: jax.Array
    exist: Mask = None


def lanes(first: Index, count: int, end: Index | None = None) -> Lanes:
    """`count` positions from `first`, of which those exist that are before `end`.

    If `end` is a Python integer, `first` must be a multiple of `count` and lie before it.
    """
    at = first + lax.iota(jnp.int32, count)
    if end is None or (isinstance(end, int) and end % count == 0):
        return Lanes(at)
    return Lanes(at, at < end)


def clamped(rows: Lanes, last: Index) -> Lanes:
    """Rows to read for a result that is masked anyway. Repeating the last one spares a mask."""
    return rows if rows.exist is None else Lanes(jnp.minimum(rows.at, last))


def _exist(rows: Lanes, columns: Lanes) -> Mask:
    down = None if rows.exist is None else rows.exist[:, None]
    across = None if columns.exist is None else columns.exist[None, :]
    return both(down, across)


class Program(Arithmetic):
    """One program of a launch. Its arrays are matrices, or stacks of them."""

    def __init__(self, machine: Machine, call: Call, arrays: Types, blocks: Blocks) -> None:
        super().__init__(machine, call)
        self.arrays, self.blocks, self.number = arrays, blocks, machine.program()

    def offset(self, number: Index) -> jax.Array:
        """Convert `number` to a dtype that holds every offset into the call's arrays."""
        return jnp.asarray(number, jnp.int64 if self.call.needs_64_bit_offsets else jnp.int32)

    def has(self, name: str) -> bool:
        return name in self.arrays

    def place(
        self, rows: int, columns: int, number: jax.Array | None = None
    ) -> tuple[Index, Index]:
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

    def read(self, name: str, at: Index, exist: Mask = None) -> jax.Array:
        """Elements of a vector."""
        return self.machine.load(name, self.offset(at), exist, 0)

    def write(self, name: str, at: Index, exist: Mask, values: jax.Array) -> None:
        self.machine.store(name, self.offset(at), values, exist)

    def _locate(
        self, name: str, rows: Lanes, columns: Lanes, matrix: Index
    ) -> tuple[jax.Array, Mask]:
        height, width = self.arrays[name].shape[-2:]
        starts = (self.offset(matrix) * height + rows.at) * width
        return starts[:, None] + columns.at[None, :], _exist(rows, columns)

    def load(
        self, name: str, rows: Lanes, columns: Lanes, matrix: Index = 0, transposed: bool = False
    ) -> jax.Array:
        """A block of an array or of its transpose, with 0 where a row or column does not exist."""
        if transposed:
            return self.load(name, columns, rows, matrix).T
        return self.machine.load(name, *self._locate(name, rows, columns, matrix), 0)

    def load_transposed(self, name: str, rows: Lanes, columns: Lanes) -> jax.Array:
        """As `load` of a transpose, for a left factor.

        Transposing it after the load would keep Triton from pipelining it on all but Hopper.
        """
        starts = self.offset(columns.at) * self.arrays[name].shape[1]
        return self.machine.load(name, starts[None, :] + rows.at[:, None], _exist(rows, columns), 0)

    def store(
        self, name: str, rows: Lanes, columns: Lanes, values: jax.Array, matrix: Index = 0
    ) -> None:
        offsets, mask = self._locate(name, rows, columns, matrix)
        self.machine.store(name, offsets, values, mask)

    def added(self, totals: Sequence[jax.Array], left: jax.Array, *rights: jax.Array) -> Totals:
        """Each total plus `left @ right`, for its own right factor."""
        exact = self.call.options["precision"] == lax.Precision.HIGHEST
        pairs = zip(rights, totals, strict=True)
        return tuple(self.machine.dot(left, right, total, exact) for right, total in pairs)


def when(condition: jax.Array, work: Callable[[], None]) -> None:
    lax.cond(condition, work, lambda: None)


def start(
    launch: Launch,
    call: Call,
    name: str,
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
    name = f"jaxfused_{call.op}_{name}"
    kernel = Kernel(
        name, lambda m: body(program(m)), programs, blocks.warps, results, blocks.stages, in_place
    )
    flat = launch(kernel, {name: array.reshape(-1) for name, array in operands.items()})
    return {name: flat[name].reshape(type_.shape) for name, type_ in results.items()}


def declines(call: Call) -> str | None:
    if not jnp.issubdtype(call.main.dtype, jnp.floating):
        return f"the rows are {call.main.dtype}; the kernels take float32, bfloat16 and float16"
    return None


def shaped(call: Call, operands: Arrays) -> Arrays:
    return {name: operands[name].reshape(type_.shape) for name, type_ in call.operands.items()}
