"""Rescales the stored masses of the rare rows that need it, in place. A program takes one row."""

import jax

from jaxfused._kernels.call import Arrays, Call, Declaration
from jaxfused._kernels.matrices.blocks import Blocks
from jaxfused._kernels.matrices.product import COLUMN_UNIT
from jaxfused._kernels.matrices.program import Program, lanes, shaped, start, when
from jaxfused._kernels.tiles.machine import Launch, loop
from jaxfused._kernels.tiles.tiling import ceil_div
from jaxfused._kernels.types import Index

_FACTORS_AT_ONCE = 32


def _rescale(program: Program) -> None:
    row, (count, tokens) = program.number, program.arrays["factors"].shape
    width = program.arrays["masses"].shape[1]

    def step(number: Index, _: None) -> None:
        own = lanes(number * _FACTORS_AT_ONCE, _FACTORS_AT_ONCE, count)
        factors: jax.Array = program.read("factors", own.at * tokens + row, own.exist)
        if program.has("scale"):
            factors *= program.read("scale", row)
        columns = own.at[:, None] * COLUMN_UNIT + lanes(0, COLUMN_UNIT).at[None, :]
        at, exist = program.offset(row) * width + columns, columns < width
        program.write("rescaled", at, exist, program.read("masses", at, exist) * factors[:, None])

    steps = ceil_div(count, _FACTORS_AT_ONCE)
    when(program.read("changes", row) != 0, lambda: loop(steps, step, None))


def _run(call: Call, operands: Arrays, launch: Launch) -> Arrays:
    tokens, cut, arrays = call.main.shape[0], Blocks(1, COLUMN_UNIT), shaped(call, operands)
    return start(
        launch, call, "rescale", _rescale, tokens, cut, arrays, call.results, in_place=True
    )


RESCALE = Declaration(_run)
