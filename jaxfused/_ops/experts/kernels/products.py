"""Products of groups of rows, each group with a matrix of its own.

Group `g` has the rows from `edges[g]` to `edges[g + 1]`, and matrix `matrices[g]`, or `g` without
that operand. With `tokens`, row `r` of `lhs` is gathered from its row `tokens[r]`.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxfused._kernels.call import Arrays, Call, Types
from jaxfused._kernels.matrices import blocks
from jaxfused._kernels.matrices.program import (
    Lanes,
    Program,
    Totals,
    clamped,
    lanes,
    multiplying,
    shaped,
    start,
    when,
)
from jaxfused._kernels.tiles.layout import divide
from jaxfused._kernels.tiles.machine import Launch, loop
from jaxfused._kernels.tiles.tiling import ceil_div
from jaxfused._ops.experts import groups


class Tile(NamedTuple):
    """A program's block of the result."""

    rows: Lanes
    sources: Lanes  # The rows to read, which all exist.
    columns: Lanes
    column_block: Any
    matrix: jax.Array


def over_tiles(
    call: Call,
    operands: Arrays,
    launch: Launch,
    body: Callable[[Program, Tile], None],
    shape: tuple[int, int],
    results: Callable[[blocks.Blocks], Types],
    totals: int = 1,
) -> Arrays:
    """Run `body` on each block of a result of this `shape`. `results` makes their types."""
    (rows, width), edges = shape, operands.pop("edges")
    count = min(edges.size - 1, rows)
    cut = blocks.for_product(call, count, ceil_div(rows, count), width, call.main.shape[1], totals)
    plan = groups.schedule(edges, rows, cut.rows)
    stacked = next(array.shape[0] for array in operands.values() if array.ndim == 3)
    tiles, across = plan.first.size, ceil_div(width, cut.columns)

    @functools.wraps(body)
    def each(program: Program) -> None:
        number, column = program.place(tiles, across)
        first, end, group = (program.read(name, number) for name in plan._fields)
        matrix = program.read("matrices", group) if program.has("matrices") else group
        columns = lanes(column * cut.columns, cut.columns, width)
        has_matrix = (matrix >= 0) & (matrix < stacked)
        program.unknown_zero = first >> 31  # No row is negative.

        def multiply(height: int) -> None:
            own = lanes(first, height, end)
            body(program, Tile(own, clamped(own, end - 1), columns, column, matrix))

        least: Any = 0
        for height in cut.heights:
            fits = (end - first > least) & (end - first <= height)
            when(fits & has_matrix, functools.partial(multiply, height))
            least = height
        if call.options.get("clears"):
            own = lanes(first, cut.rows, end)
            clear = functools.partial(program.store, "out", own, columns, program.zeros(own))
            when((first < end) & ~has_matrix, clear)

    arrays = operands | plan._asdict()
    return start(launch, call, each, tiles * across, cut, arrays, results(cut))


def _product(program: Program, tile: Tile) -> None:
    """`lhs @ rhs`, plus `lhs2 @ rhs2` where there are such."""
    transposed, total = program.call.options["transposed"], program.zeros(tile.rows)

    def factors(left: str, right: str, inner: Lanes) -> list[jax.Array]:
        return [
            program.load(left, tile.sources, inner),
            program.load(right, inner, tile.columns, tile.matrix, transposed),
        ]

    for left, right in ("lhs", "rhs"), ("lhs2", "rhs2"):
        if program.has(left):
            length = program.arrays[left].shape[1]
            [total] = program.products(functools.partial(factors, left, right), length, total)
    program.store("out", tile.rows, tile.columns, total)


def _run_product(call: Call, operands: Arrays, launch: Launch) -> Arrays:
    shape: Any = call.results["out"].shape
    return over_tiles(call, shaped(call, operands), launch, _product, shape, lambda _: call.results)


def _outer(program: Program) -> None:
    """A block of one group's `lhs.T @ rhs`. The loop runs over the group's rows."""
    cut, height, width = program.blocks, *(program.arrays[n].shape[1] for n in ("lhs", "rhs"))
    down, across = ceil_div(height, cut.rows), ceil_div(width, cut.columns)
    turn, number = divide(program.number, down * across)
    row, column = program.place(down, across, number)
    first, end, group = (program.read(name, turn) for name in groups.Schedule._fields)
    rows = lanes(row * cut.rows, cut.rows, height)
    columns = lanes(column * cut.columns, cut.columns, width)

    def add(step: Any, totals: Totals) -> Totals:
        inner = sources = lanes(first + step * cut.depth, cut.depth, end)
        if program.has("tokens"):
            sources = Lanes(program.read("tokens", *inner), inner.exist)
        lhs = program.load("lhs", rows, sources, transposed=True)
        return program.added(totals, lhs, program.load("rhs", inner, columns))

    steps, _ = divide(end - first + (cut.depth - 1), cut.depth)
    [total] = loop(steps, add, (program.zeros(rows),))
    if program.call.options["transposed"]:
        program.store("out", columns, rows, total.T, group)
    else:
        program.store("out", rows, columns, total, group)


def _run_outer(call: Call, operands: Arrays, launch: Launch) -> Arrays:
    operands = shaped(call, operands)
    edges, (rows, width), height = operands.pop("edges"), operands["rhs"].shape, call.main.shape[1]
    count = edges.size - 1
    cut = blocks.for_product(call, count, height, width, ceil_div(rows, count))
    # Triton pipelines the tokens and then the rows that they select, if those are a multiple of 4
    # bytes long. So n blocks in flight take 2n - 1 stages, and a fourth gains nothing.
    if "tokens" in operands and height * call.main.dtype.itemsize % 4 == 0:
        cut = dataclasses.replace(cut, stages=2 * min(cut.stages, 3) - 1)
    # The largest groups go first, or the card would idle while the last programs worked on one.
    fields = edges[:-1], edges[1:], jnp.arange(count, dtype=jnp.int32)
    _, *turns = lax.sort((edges[:-1] - edges[1:], *fields), num_keys=1)
    operands |= groups.Schedule(*turns)._asdict()
    programs = count * ceil_div(height, cut.rows) * ceil_div(width, cut.columns)
    return start(launch, call, _outer, programs, cut, operands, call.results)


PRODUCT = multiplying(_run_product)
OUTER = multiplying(_run_outer)
