"""Products on the Triton back ends: one program for each block, which loads through pointers."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp

from jaxfused._kernels.call import Arrays, Call, Declaration
from jaxfused._kernels.matrices import blocks, groups
from jaxfused._kernels.matrices.product import (
    Columns,
    Multiplied,
    Multiply,
    OuterProduct,
    Product,
    ProductKernels,
    RowProduct,
    Term,
    by_array,
)
from jaxfused._kernels.matrices.program import (
    Lanes,
    Program,
    Totals,
    clamped,
    declines,
    lanes,
    shaped,
    start,
    when,
)
from jaxfused._kernels.row import widen
from jaxfused._kernels.tiles.layout import divide
from jaxfused._kernels.tiles.machine import Arithmetic, Launch, loop
from jaxfused._kernels.tiles.tiling import ceil_div
from jaxfused._kernels.types import Index, Scalar

_STRIP = 64  # Columns at a time, where an epilogue's loads need registers too.


def multiplying(
    describe: Callable[[Call], Product],
    custom_run: Callable[[Call, Arrays, Multiply], Arrays] | None = None,
) -> Declaration:
    """Declare a step's kernels for all back ends. The arguments are those of `ProductKernels`."""
    kernels = ProductKernels(describe, custom_run)

    def run(call: Call, operands: Arrays, launch: Launch) -> Arrays:
        return kernels.run(call, shaped(call, operands), functools.partial(_multiply, call, launch))

    return Declaration(run, declines, hopper=kernels)


def _multiply(call: Call, launch: Launch, product: Product, operands: Arrays) -> Multiplied:
    if isinstance(product, OuterProduct):
        shared = {name: operands[name] for name in ("left", "edges", "order") if name in operands}
        results = {}
        for name, right in product.right_of_result.items():
            found = _run_outer(call, launch, product, shared | {"right": operands[right]})
            results[name] = found.results["out"]
        return Multiplied(results, found.block_columns)
    return _run_rows(call, launch, product, operands)


def _run_rows(call: Call, launch: Launch, product: RowProduct, operands: Arrays) -> Multiplied:
    operands, rows = dict(operands), product.rows(call.operands)
    edges = operands.pop("edges", None)
    count = 1 if edges is None else min(edges.size - 1, rows)
    inner = operands[product.terms[0].left].shape[1]
    cut = blocks.for_product(
        call, count, ceil_div(rows, count), product.columns, inner, product.totals
    )
    down, across = ceil_div(rows, cut.rows), ceil_div(product.columns, cut.columns)
    if edges is not None:
        tiles = groups.tiles(edges, rows, cut.rows)
        operands |= tiles._asdict()
        down = tiles.first.size

    def body(program: Program) -> None:
        tile, column_block = program.place(down, across)
        if edges is None:
            own = lanes(tile * cut.rows, cut.rows, rows)
            _Block(program, product, own, rows - 1, column_block).finish()
        else:
            _in_a_group(program, product, tile, column_block)

    results = product.all_results(rows, cut.columns)
    found = start(launch, call, product.name, body, down * across, cut, operands, results)
    return Multiplied(found, cut.columns)


def _in_a_group(program: Program, product: RowProduct, tile: Index, column_block: Index) -> None:
    first, end, group = (program.read(name, tile) for name in groups.Tiles._fields)
    matrix = program.read("matrices", group) if program.has("matrices") else group

    def multiply(height: int) -> None:
        rows = lanes(first, height, end)
        _Block(program, product, rows, end - 1, column_block, matrix).finish()

    lower = 0
    for height in program.blocks.heights:
        when((end - first > lower) & (end - first <= height), functools.partial(multiply, height))
        lower = height


class _Block:
    """A program's block, which is multiplied as it is made. See `product.Block`."""

    def __init__(
        self,
        program: Program,
        product: RowProduct,
        rows: Lanes,
        last_row: Index,
        column_block: Index,
        matrix: jax.Array | None = None,
    ) -> None:
        self.program, self.product, self.column_block = program, product, column_block
        self.call = program.call
        self.math: Arithmetic = program
        self._rows, self._readable = rows, clamped(rows, last_row)
        if product.slots is not None:
            self._order = program.read("order", self._readable.at)

        self.matrix: Index = 0
        self._has_matrix: Index = 1
        if matrix is not None:
            stacked = program.arrays[product.terms[0].rights[0].name].shape[0]
            self._has_matrix = ((matrix >= 0) & (matrix < stacked)).astype(jnp.int32)
            self.matrix = matrix * self._has_matrix
        self._totals = self._multiplied()
        self._sums: Arrays = {}

    def _multiplied(self) -> Totals:
        program, product, width = self.program, self.product, self.program.blocks.columns
        columns = lanes(self.column_block * width, width, product.columns)
        # Loading every other element would waste half of each access, so both are one factor.
        as_one = product.is_interleaved and not product.transposed
        if as_one:
            columns = lanes(self.column_block * 2 * width, 2 * width, 2 * product.columns)
        sources = self._readable
        if product.slots is not None:
            sources = Lanes(divide(self._order, product.slots)[0])

        def step(term: Term, number: Index, totals: Totals) -> Totals:
            depth = program.blocks.depth
            inner = lanes(number * depth, depth, program.arrays[term.left].shape[1])
            rights = [
                program.load(
                    right.name, inner, _of(right, columns), self.matrix, product.transposed
                )
                for right in ([Columns(term.rights[0].name)] if as_one else term.rights)
            ]
            return program.added(totals, program.load(term.left, sources, inner), *rights)

        zeros = jnp.zeros((self._rows.at.size, columns.at.size), jnp.float32)
        totals: Totals = (zeros,) * (1 if as_one else product.totals)
        for term in product.terms:
            steps = ceil_div(program.arrays[term.left].shape[1], program.blocks.depth)
            # A count that is loaded also keeps LLVM from unrolling a short loop, which would spill.
            totals = loop(steps * self._has_matrix, functools.partial(step, term), totals)
        return tuple(jnp.unstack(totals[0].reshape(-1, width, 2), axis=2)) if as_one else totals

    def rows(self, reordered: bool) -> Lanes:
        return Lanes(self._order, self._rows.exist) if reordered else self._rows

    def rows_to_read(self, reordered: bool) -> Lanes:
        return Lanes(self._order) if reordered else self._readable

    def has(self, name: str) -> bool:
        return self.program.has(name)

    def strips(self) -> Iterator["_Strip"]:
        width = self.program.blocks.columns
        strip = min(width, _STRIP) if self.product.loads else width
        parts = (_cut_into(strip, total) for total in self._totals)
        for number, totals in enumerate(zip(*parts, strict=True)):
            yield _Strip(self, self.column_block * width + number * strip, totals)

    def per_row(self, name: str) -> jax.Array:
        rows = self.rows_to_read(name in self.product.per_pair)
        return widen(self.program.read(name, rows.at))[:, None]

    def store_per_row(self, name: str, values: jax.Array) -> None:
        program, rows = self.program, self.rows(self.product.reorders)
        at = program.offset(self.column_block) * program.arrays[name].shape[1] + rows.at
        program.write(name, at, rows.exist, values.reshape(-1))

    def add_per_row(self, name: str, values: jax.Array) -> None:
        sums = values.sum(1)
        self._sums[name] = self._sums[name] + sums if name in self._sums else sums

    def row_max(self, strips: Sequence[jax.Array]) -> jax.Array:
        return functools.reduce(jnp.maximum, strips).max(1)[:, None]

    def finish(self) -> None:
        self.product.epilogue(self)
        for name, sums in self._sums.items():
            self.store_per_row(name, sums)


class _Strip:
    """See `product.Strip`."""

    def __init__(self, block: _Block, first: Index, totals: Sequence[jax.Array]) -> None:
        self.totals = totals
        self._block, self._program, self._first = block, block.program, first
        self._columns = self._lanes(1)

    def _lanes(self, times: int) -> Lanes:
        """The strip's columns, in an array that has `times` columns for each of the product's."""
        columns, width = self._block.product.columns, self.totals[0].shape[1]
        own = lanes(self._first * times, width * times)
        overhangs = columns % self._program.blocks.columns
        return Lanes(own.at, own.at < columns * times) if overhangs else own

    def is_column(self, at: jax.Array) -> jax.Array:
        return self._columns.at[None, :] == at

    def before(self, end: int, values: jax.Array, otherwise: Scalar) -> jax.Array:
        width = self._program.blocks.columns
        if end >= ceil_div(self._block.product.columns, width) * width:
            return values
        return jnp.where((self._columns.at < end)[None, :], values, otherwise)

    def bias(self, columns: Columns) -> jax.Array:
        # Hopper reads only the declared biases, and a test on a CPU should notice a missing one.
        assert columns in self._block.product.biases
        program, own = self._program, _of(columns, self._columns)
        start = program.offset(self._block.matrix) * program.arrays[columns.name].shape[-1]
        return widen(program.read(columns.name, start + own.at, own.exist))[None, :]

    def load(self) -> list[jax.Array]:
        product = self._block.product
        rows = self._block.rows_to_read(product.reorders)
        return [
            widen(self._program.load(own.name, rows, _of(own, self._columns)))
            for own in product.loads
        ]

    def store(self, results: Mapping[Columns, jax.Array], reordered: bool = False) -> None:
        rows = self._block.rows(reordered)
        for columns, parts in by_array(results):
            if len(parts) == 1:
                self._program.store(columns.name, rows, _of(columns, self._columns), parts[0])
            else:
                interleaved = jnp.stack(parts, axis=2).reshape(rows.at.size, -1)
                self._program.store(columns.name, rows, self._lanes(2), interleaved)


def _of(columns: Columns, own: Lanes) -> Lanes:
    """Where the product's columns `own` lie in an array."""
    at = own.at if columns.stride == 1 else own.at * columns.stride
    return Lanes(at + columns.first if columns.first else at, own.exist)


def _cut_into(strip: int, total: jax.Array) -> list[jax.Array]:
    """Cut a total into strips. Triton cannot slice, but it splits a last axis of 2 for free."""
    parts, (height, width) = [total], total.shape
    while width > strip:
        width //= 2
        halved = (part.reshape(height, 2, width).transpose(0, 2, 1) for part in parts)
        parts = [half for pair in halved for half in jnp.unstack(pair, axis=2)]
    return parts


def _run_outer(call: Call, launch: Launch, product: OuterProduct, operands: Arrays) -> Multiplied:
    operands = dict(operands)
    turns = groups.largest_first(operands.pop("edges"))
    height, (rows, width) = operands["left"].shape[1], operands["right"].shape
    count = turns.first.size
    cut = blocks.for_product(call, count, height, width, ceil_div(rows, count))
    if product.slots is not None:
        operands["tokens"] = operands.pop("order") // product.slots
        # Triton pipelines the tokens and then the rows that they select, if those are a multiple
        # of 4 bytes long. So n blocks in flight take 2n - 1 stages, and a fourth gains nothing.
        if height * call.main.dtype.itemsize % 4 == 0:
            cut = dataclasses.replace(cut, stages=2 * min(cut.stages, 3) - 1)
    down, across = ceil_div(height, cut.rows), ceil_div(width, cut.columns)

    def body(program: Program) -> None:
        turn, number = divide(program.number, down * across)
        row, column = program.place(down, across, number)
        first, end, group = (program.read(name, turn) for name in groups.Tiles._fields)
        rows = lanes(row * cut.rows, cut.rows, height)
        columns = lanes(column * cut.columns, cut.columns, width)

        def add(step: Index, totals: Totals) -> Totals:
            inner = sources = lanes(first + step * cut.depth, cut.depth, end)
            if program.has("tokens"):
                sources = Lanes(program.read("tokens", *inner), inner.exist)
            left = program.load_transposed("left", rows, sources)
            return program.added(totals, left, program.load("right", inner, columns))

        steps, _ = divide(end - first + (cut.depth - 1), cut.depth)
        [total] = loop(steps, add, (jnp.zeros((cut.rows, cut.columns), jnp.float32),))
        if product.transposed:
            program.store("out", columns, rows, total.T, group)
        else:
            program.store("out", rows, columns, total, group)

    operands |= turns._asdict()
    programs = count * down * across
    found = start(launch, call, product.name, body, programs, cut, operands, {"out": product.out})
    return Multiplied(found, cut.columns)
