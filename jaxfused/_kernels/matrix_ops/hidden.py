"""The middle of an expert: its first products with the activation, and their gradient.

The pre-activations `gated` and `raised` have a row for each pair of a token and a slot, in the
tokens' order. So they mean the same however a mesh has split the tokens.
"""

import functools

import jax
import jax.numpy as jnp

from jaxfused._kernels.call import Arrays, Call, Declaration
from jaxfused._kernels.matrix_ops.grouped import Tile, over_tiles, token_of
from jaxfused._kernels.matrix_ops.program import Lanes, Program, shaped
from jaxfused._kernels.row import widen
from jaxfused._kernels.tiles.machine import Launch


def _hidden(program: Program, tile: Tile) -> None:
    names = {"gate": "gated", "up": "raised"} if program.has("gate") else {"up": "raised"}
    pairs = program.read("order", tile.sources.at)
    tokens = Lanes(token_of(program, pairs))

    def factors(inner: Lanes) -> list[jax.Array]:
        weights = (program.load(name, inner, tile.columns, tile.matrix) for name in names)
        return [program.load("x", tokens, inner), *weights]

    features = program.arrays["x"].shape[1]
    totals = program.products(factors, 0, features, *(program.zeros() for _ in names))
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
    names = ["gated", "raised"] if program.has("gated") else ["raised"]
    pairs = program.read("order", tile.sources.at)
    tokens = Lanes(token_of(program, pairs))

    def factors(inner: Lanes) -> list[jax.Array]:
        down = program.load("down", inner, tile.columns, tile.matrix, transposed=True)
        return [program.load("dy", tokens, inner), down]

    [dhidden] = program.products(factors, 0, program.arrays["dy"].shape[1], program.zeros())
    saved = (widen(program.load(name, Lanes(pairs), tile.columns)) for name in names)
    hidden, *slopes = program.call.options["activation"].with_slopes(*saved, hardware=program)
    weights = widen(program.read("weights", pairs))[:, None]

    # dy . (hidden @ down) is (dy @ down.T) . hidden, so the experts' results need not be kept.
    terms = dhidden * hidden
    if tile.columns.exist is not None:
        terms = jnp.where(tile.columns.exist[None, :], terms, 0)
    at = pairs * program.arrays["dweights"].shape[1] + tile.column_block
    program.write("dweights", at, tile.rows.exist, terms.sum(1))
    program.store("weighted", tile.rows, tile.columns, hidden * weights)
    for name, slope in zip(names, slopes, strict=True):
        program.store(f"d{name}", tile.rows, tile.columns, dhidden * weights * slope)


def _run_backward(call: Call, operands: Arrays, launch: Launch) -> Arrays:
    rows, width = call.results["weighted"].shape

    def results(across: int) -> dict[str, jax.ShapeDtypeStruct]:
        return {**call.results, "dweights": jax.ShapeDtypeStruct((rows, across), jnp.float32)}

    arrays = shaped(call, operands)
    found = over_tiles(call, arrays, launch, _hidden_gradient, (rows, width), results, held=2)
    return found | {"dweights": found["dweights"].sum(1)}


FORWARD = Declaration(_run_forward)
BACKWARD = Declaration(_run_backward)
