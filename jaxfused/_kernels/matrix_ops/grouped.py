"""Products of groups of rows, each group with a matrix of its own.

Group `g` has the rows from `edges[g]` to `edges[g + 1]`, and matrix `matrices[g]`, or `g` without
that operand. With an `order`, row `r` is the pair `order[r]` of a token and one of its `k` slots,
and an operand that has a row a token is gathered as it is loaded.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxfused._kernels.call import Arrays, Call, Declaration
from jaxfused._kernels.matrix_ops import blocks, groups
from jaxfused._kernels.matrix_ops.program import (
    Lanes,
    Program,
    clamped,
    declines,
    lanes,
    shaped,
    start,
    when,
)
from jaxfused._kernels.tiles.layout import divide
from jaxfused._kernels.tiles.machine import Launch
from jaxfused._kernels.tiles.tiling import ceil_div


class Tile(NamedTuple):
    """A program's block of the result."""

    rows: Lanes
    sources: Lanes  # The rows to read, which all exist.
    columns: Lanes
    column_block: Any
    matrix: jax.Array


def token_of(program: Program, pairs: jax.Array) -> jax.Array:
    return divide(pairs, program.call.options["k"])[0]


def over_tiles(
    call: Call,
    operands: Arrays,
    launch: Launch,
    body: Callable[[Program, Tile], None],
    shape: tuple[int, int],
    results: Callable[[int], Any],
    **hints: int,
) -> Arrays:
    """Run `body` on each block of a result of this `shape`. `results` gets its blocks in a row."""
    (rows, width), edges = shape, operands.pop("edges")
    count = min(edges.size - 1, rows)
    cut = blocks.for_product(call, count, ceil_div(rows, count), width, call.main.shape[1], **hints)
    plan = groups.schedule(edges, rows, cut.rows)
    matrices = next(array.shape[0] for array in operands.values() if array.ndim == 3)
    tiles, across = plan.first.size, ceil_div(width, cut.columns)

    @functools.wraps(body)
    def each(program: Program) -> None:
        number, column = program.place(tiles, across)
        first, end, group = (program.read(name, number) for name in plan._fields)
        matrix = program.read("matrices", group) if program.has("matrices") else group
        own, columns = lanes(first, cut.rows, end), lanes(column * cut.columns, cut.columns, width)
        tile = Tile(own, clamped(own, end - 1), columns, column, matrix)
        has_matrix = (matrix >= 0) & (matrix < matrices)
        when((first < end) & has_matrix, lambda: body(program, tile))
        if call.options.get("clears"):
            clear = functools.partial(program.store, "out", own, columns, program.zeros())
            when((first < end) & ~has_matrix, clear)

    return start(
        launch, call, each, tiles * across, cut, operands | plan._asdict(), results(across)
    )


def _product(program: Program, tile: Tile) -> None:
    """`lhs @ rhs`, plus `lhs2 @ rhs2` where there are such."""
    transposed, total = program.call.options["transposed"], program.zeros()

    def factors(left: str, right: str, inner: Lanes) -> list[jax.Array]:
        return [
            program.load(left, tile.sources, inner),
            program.load(right, inner, tile.columns, tile.matrix, transposed),
        ]

    for left, right in ("lhs", "rhs"), ("lhs2", "rhs2"):
        if program.has(left):
            depth = program.arrays[left].shape[1]
            [total] = program.products(functools.partial(factors, left, right), 0, depth, total)
    program.store("out", tile.rows, tile.columns, total)


def _run_product(call: Call, operands: Arrays, launch: Launch) -> Arrays:
    shape: Any = call.results["out"].shape
    return over_tiles(call, shaped(call, operands), launch, _product, shape, lambda _: call.results)


def _outer(program: Program) -> None:
    """A block of one group's `lhs.T @ rhs`. The loop runs over the group's rows."""
    cut, (_, height, width) = program.blocks, program.arrays["out"].shape
    down, across = ceil_div(height, cut.rows), ceil_div(width, cut.columns)
    turn, number = divide(program.number, down * across)
    row, column = program.place(down, across, number)
    group = program.read("turns", turn)
    first, end = program.read("edges", group), program.read("edges", group + 1)
    rows = lanes(row * cut.rows, cut.rows, height)
    columns = lanes(column * cut.columns, cut.columns, width)

    def factors(inner: Lanes) -> list[jax.Array]:
        sources = dict.fromkeys(("lhs", "rhs"), inner)
        if gathered := program.call.options["gathered"]:
            sources[gathered] = Lanes(token_of(program, program.read("order", *inner)), inner.exist)
        return [
            program.load("lhs", rows, sources["lhs"], transposed=True),
            program.load("rhs", sources["rhs"], columns),
        ]

    [total] = program.products(factors, first, end, program.zeros())
    program.store("out", rows, columns, total, group)


def _run_outer(call: Call, operands: Arrays, launch: Launch) -> Arrays:
    operands, (count, height, width) = shaped(call, operands), call.results["out"].shape
    rows = call.operands.get("order", call.main).shape[0]
    cut = blocks.for_product(call, count, height, width, ceil_div(rows, count))
    # The largest groups go first, or the card would idle while the last programs worked on one.
    turns = jnp.argsort(-jnp.diff(operands["edges"])).astype(jnp.int32)
    programs = count * ceil_div(height, cut.rows) * ceil_div(width, cut.columns)
    return start(launch, call, _outer, programs, cut, operands | {"turns": turns}, call.results)


PRODUCT = Declaration(_run_product, declines)
OUTER = Declaration(_run_outer, declines)
