"""Adds up each group's rows, which gives the gradient of a bias. A program takes some columns."""

import jax
import jax.numpy as jnp

from jaxfused._kernels.call import Arrays, Call, Declaration
from jaxfused._kernels.matrices.blocks import Blocks
from jaxfused._kernels.matrices.program import Lanes, Program, declines, lanes, shaped, start
from jaxfused._kernels.row import widen
from jaxfused._kernels.tiles.layout import divide
from jaxfused._kernels.tiles.machine import Launch, loop
from jaxfused._kernels.tiles.tiling import ceil_div, next_power_of_two
from jaxfused._kernels.types import Index

# A step loads whole cache lines, and enough of them to hide the memory's latency.
_ROWS, _COLUMNS = 128, 64


def _sum(program: Program) -> None:
    width, span = program.call.main.shape[1], program.blocks.columns
    group, column_block = divide(program.number, ceil_div(width, span))
    first, end = program.read("edges", group), program.read("edges", group + 1)
    columns = lanes(column_block * span, span, width)

    def add(step: Index, total: jax.Array) -> jax.Array:
        rows = lanes(first + step * _ROWS, _ROWS, end)
        if not program.has("order"):
            return total + widen(program.load("rows", rows, columns))
        pairs = program.read("order", *rows)
        tokens = Lanes(divide(pairs, program.call.options["slots"])[0], rows.exist)
        weights = widen(program.read("weights", pairs, rows.exist))
        return total + widen(program.load("rows", tokens, columns)) * weights[:, None]

    steps, _ = divide(end - first + (_ROWS - 1), _ROWS)
    total = loop(steps, add, jnp.zeros((_ROWS, span), jnp.float32))
    program.write("out", program.offset(group) * width + columns.at, columns.exist, total.sum(0))


def _run(call: Call, operands: Arrays, launch: Launch) -> Arrays:
    groups, width = call.results["out"].shape
    cut = Blocks(_ROWS, min(next_power_of_two(width), _COLUMNS))
    programs = groups * ceil_div(width, cut.columns)
    return start(launch, call, "sum", _sum, programs, cut, shaped(call, operands), call.results)


GROUPED_SUM = Declaration(_run, declines)
