"""The middle of an expert: its first products with the activation, and their gradient.

The pre-activations `gated` and `raised` have a row for each pair of a token and a slot, in the
tokens' order. So they mean the same however a mesh has split the tokens.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxfused._kernels.call import Arrays, Call
from jaxfused._kernels.matrices.blocks import Blocks
from jaxfused._kernels.matrices.program import Lanes, Program, multiplying, shaped
from jaxfused._kernels.row import widen
from jaxfused._kernels.tiles.layout import divide
from jaxfused._kernels.tiles.machine import Launch
from jaxfused._kernels.tiles.tiling import ceil_div
from jaxfused._ops.experts.kernels.products import Tile, over_tiles

PRE_ACTIVATIONS = {"gate": "gated", "up": "raised"}


def _pairs(program: Program, tile: Tile) -> tuple[jax.Array, Lanes]:
    """Row `r` is the pair `order[r]` of a token and one of its `k` slots."""
    pairs = program.read("order", tile.sources.at)
    return pairs, Lanes(divide(pairs, program.call.options["k"])[0])


def _hidden(program: Program, tile: Tile) -> None:
    names = {name: saved for name, saved in PRE_ACTIVATIONS.items() if program.has(name)}
    pairs, tokens = _pairs(program, tile)

    def factors(inner: Lanes) -> list[jax.Array]:
        weights = (program.load(name, inner, tile.columns, tile.matrix) for name in names)
        return [program.load("x", tokens, inner), *weights]

    features = program.arrays["x"].shape[1]
    totals = program.products(factors, features, *(program.zeros(tile.rows) for _ in names))
    for name, total in zip(names.values(), totals, strict=True):
        if program.has(name):
            program.store(name, Lanes(pairs, tile.rows.exist), tile.columns, total)
    hidden, *_ = program.call.options["activation"].with_slopes(*totals, hardware=program)
    program.store("hidden", tile.rows, tile.columns, hidden)


def _run_forward(call: Call, operands: Arrays, launch: Launch) -> Arrays:
    rows, width = call.results["hidden"].shape
    run = functools.partial(over_tiles, call, shaped(call, operands), launch, _hidden)
    return run((rows, width), lambda _: call.results, totals=1 + ("gate" in operands))


def _hidden_gradient(program: Program, tile: Tile) -> None:
    names = list(filter(program.has, PRE_ACTIVATIONS.values()))
    pairs, tokens = _pairs(program, tile)

    def factors(inner: Lanes) -> list[jax.Array]:
        down = program.load("down", inner, tile.columns, tile.matrix, transposed=True)
        return [program.load("dy", tokens, inner), down]

    [total] = program.products(factors, program.arrays["dy"].shape[1], program.zeros(tile.rows))
    weights = widen(program.read("weights", pairs))[:, None]

    def finish(number: Any, columns: Lanes, dhidden: jax.Array) -> None:
        saved = (widen(program.load(name, Lanes(pairs), columns)) for name in names)
        hidden, *slopes = program.call.options["activation"].with_slopes(*saved, hardware=program)
        # dy . (hidden @ down) is (dy @ down.T) . hidden, so the experts' results need not be kept.
        terms = dhidden * hidden
        if columns.exist is not None:
            terms = jnp.where(columns.exist[None, :], terms, 0)
        at = program.offset(pairs) * program.arrays["dweights"].shape[1] + number
        program.write("dweights", at, tile.rows.exist, terms.sum(1))
        program.store("weighted", tile.rows, columns, hidden * weights)
        for name, slope in zip(names, slopes, strict=True):
            program.store(f"d{name}", tile.rows, columns, dhidden * weights * slope)

    program.over_strips(total, tile.column_block, program.arrays["raised"].shape[1], finish)


def _run_backward(call: Call, operands: Arrays, launch: Launch) -> Arrays:
    rows, width = call.results["weighted"].shape

    def results(cut: Blocks) -> dict[str, jax.ShapeDtypeStruct]:
        by_strip = jax.ShapeDtypeStruct((rows, ceil_div(width, cut.strip)), jnp.float32)
        return {**call.results, "dweights": by_strip}

    arrays = shaped(call, operands)
    found = over_tiles(call, arrays, launch, _hidden_gradient, (rows, width), results)
    return found | {"dweights": found["dweights"].sum(1)}


FORWARD = multiplying(_run_forward)
BACKWARD = multiplying(_run_backward)
