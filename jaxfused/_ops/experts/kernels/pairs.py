"""Moves rows between the tokens' order and the experts', a token to a program.

`places` has the row of each of a token's `k` slots, and rows from `count` on are padding. Every
byte moves once, and no two programs write to one place.
"""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxfused._kernels.call import Arrays, Call, Declaration
from jaxfused._kernels.cards import WARP
from jaxfused._kernels.matrices.blocks import Blocks
from jaxfused._kernels.matrices.program import Lanes, Program, declines, lanes, shaped, start
from jaxfused._kernels.row import widen
from jaxfused._kernels.tiles.layout import divide
from jaxfused._kernels.tiles.machine import Launch, Mask, both
from jaxfused._kernels.tiles.tiling import VECTOR_BYTES, ceil_div, clamp, next_power_of_two
from jaxfused._kernels.types import Index, Scalar

_MOST_WARPS = 4
_MOST_SLOTS = 64  # The slots are unrolled.


class _Slot(NamedTuple):
    pair: Index
    row: jax.Array
    is_real: jax.Array
    weight: Scalar


class _Token:
    """A program's columns of one token, and of that token's rows."""

    def __init__(self, program: Program) -> None:
        self.program, self.width = program, program.call.main.shape[1]
        length = program.blocks.columns
        self.token, self.span = divide(program.number, ceil_div(self.width, length))
        self.columns = lanes(self.span * length, length, self.width)

    def slots(self) -> Iterator[_Slot]:
        program, k = self.program, self.program.arrays["places"].shape[1]
        rows = program.arrays["rows" if program.has("rows") else "out"].shape[0]
        count = jnp.minimum(program.read("count", 0), rows)
        for pair in (self.token * k + slot for slot in range(k)):
            row = program.read("places", pair)
            weight = widen(program.read("weights", pair)) if program.has("weights") else 1
            yield _Slot(pair, row, (row >= 0) & (row < count), weight)

    def _at(self, row: Index, wanted: Mask) -> Lanes:
        at = self.program.offset(row) * self.width + self.columns.at
        wanted = None if wanted is None else jnp.broadcast_to(wanted, at.shape)
        return Lanes(at, both(wanted, self.columns.exist))

    def load(self, name: str, row: Index, wanted: Mask = None) -> jax.Array:
        return widen(self.program.read(name, *self._at(row, wanted)))

    def store(self, name: str, row: Index, values: jax.Array, wanted: Mask = None) -> None:
        self.program.write(name, *self._at(row, wanted), values)


def _collect(program: Program) -> None:
    own = _Token(program)
    slots = list(own.slots())
    terms = [
        own.load("rows", row, is_real) * jnp.where(is_real, weight, 0)
        for _, row, is_real, weight in slots
    ]
    changes = None
    if program.has("onto"):
        changes = functools.reduce(operator.or_, (slot.is_real for slot in slots))
        terms.append(own.load("onto", own.token, changes))
    own.store("y", own.token, sum(terms[1:], terms[0]), changes)


def _spread(program: Program) -> None:
    own, rows = _Token(program), program.arrays["out"].shape[0]
    x, slots = own.load("x", own.token), list(own.slots())
    # All loads come first: the compiler will not move one above a store.
    others = [own.load("rows", row, real) for _, row, real, _ in slots if program.has("rows")]
    for _, row, is_real, weight in slots:
        own.store("out", row, jnp.where(is_real, x * weight, 0), (row >= 0) & (row < rows))
    for (pair, _, is_real, _), other in zip(slots, others, strict=False):
        at = program.offset(pair) * program.arrays["dots"].shape[2] + own.span
        program.write("dots", at, None, jnp.where(is_real, (x * other).sum(), 0))


def _over_tokens(name: str, body: Callable[[Program], None]) -> Declaration:
    def run(call: Call, operands: Arrays, launch: Launch) -> Arrays:
        width, tokens = call.main.shape[1], call.operands["places"].shape[0]
        of_a_warp = WARP * VECTOR_BYTES // call.main.dtype.itemsize
        # A sum within one warp needs no barrier.
        most = 1 if "dots" in call.results else _MOST_WARPS
        warps = clamp(next_power_of_two(width) // of_a_warp, 1, most)
        cut = Blocks(1, min(warps * of_a_warp, next_power_of_two(width)), warps=warps)
        spans = ceil_div(width, cut.columns)
        results = dict(call.results)
        if "dots" in results:
            results["dots"] = results["dots"].update(shape=(*results["dots"].shape, spans))
        arrays, in_place = shaped(call, operands), "onto" in operands
        found = start(launch, call, name, body, tokens * spans, cut, arrays, results, in_place)
        if "dots" in found:
            found["dots"] = found["dots"].sum(2)
        return found

    return Declaration(run, _declines)


def _declines(call: Call) -> str | None:
    if reason := declines(call):
        return reason
    if call.operands["places"].shape[1] > _MOST_SLOTS:
        return f"the kernels take up to {_MOST_SLOTS} experts a token"
    return None


COLLECT = _over_tokens("collect", _collect)
SPREAD = _over_tokens("spread", _spread)
