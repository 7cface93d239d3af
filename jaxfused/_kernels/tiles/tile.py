"""A block of rows as a kernel sees it: reductions over its columns, then stores.

A kernel describes each pass as a function of a `Chunk`. The same description runs with the rows
held in registers, streamed through them in steps, or split between programs.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxfused._kernels.call import Arrays
from jaxfused._kernels.tiles.machine import FAST_EXP2, Mask, both, loop
from jaxfused._kernels.tiles.rows import Chunk, Rows, below, iota, round_up
from jaxfused._kernels.tiles.tiling import VECTOR, Tiling

Values = Sequence[jax.Array]
Terms = Callable[[Chunk], Values]

# Peaks start here, not at -inf, so that subtracting one from -inf is never NaN.
LOWEST = float(jnp.finfo(jnp.float32).min)


def no_terms(chunk: Chunk) -> Values:
    return ()


def total(values: Any) -> jax.Array:
    return functools.reduce(jnp.add, values)


def row_sum(values: jax.Array) -> jax.Array:
    return values.sum(-1, keepdims=True, dtype=values.dtype)


def _totals(groups: Any) -> list[jax.Array]:
    return [total(values) for values in zip(*groups, strict=True)]


class Tile:
    """The columns that one program covers in `rows`: span number `span`, or from `first` on."""

    def __init__(self, rows: Rows, tiling: Tiling, span: Any = 0, first: Any = None) -> None:
        self.rows, self.tiling, self.width = rows, tiling, rows.call.width
        self.call, self.has, self.load = rows.call, rows.has, rows.load
        self._first = span * tiling.span if first is None else first
        # How far any tile of this launch can go.
        self._reach = tiling.spans * tiling.span + (0 if first is None else self.width)
        self._leads: Mask = None if tiling.spans == 1 else jnp.full((1, 1), span) == 0
        self._skip: jax.Array | None = None
        self._edges: list[Chunk] = []
        if tiling.realigned:
            self._realign()
        self._held = self._step(0) if tiling.steps == 1 else []
        self.summands: list[jax.Array] = []  # For each chunk, where sums stay in registers.

    def _realign(self) -> None:
        """Cover each row with whole 16-byte vectors, and one small chunk for its ragged ends."""
        name = next(filter(self.call.is_full_size, self.call.arrays))
        start = self.rows.start(name)
        self._skip = skip = jnp.int32(round_up(start, VECTOR) - start)
        self._length = round_up(self.width - skip - (VECTOR - 1), VECTOR)
        lanes = iota(2 * VECTOR)
        columns = jnp.where(lanes < VECTOR, lanes, skip + self._length + lanes - VECTOR)
        inside = columns < jnp.where(lanes < VECTOR, skip, self.width)
        self._edges = [Chunk(self.rows, columns, both(inside, self._leads))]

    def _step(self, step: Any, rereads: bool = False) -> list[Chunk]:
        tiling, chunks = self.tiling, []
        for number in range(tiling.chunks):
            lanes = (
                self._first + (step * tiling.chunks + number) * tiling.chunk + iota(tiling.chunk)
            )
            reach = self._reach - (tiling.chunks - 1 - number) * tiling.chunk
            if self._skip is None:
                inside = below(lanes, self.width, reach)
            else:
                inside = None if reach <= self.width - 2 * VECTOR else lanes < self._length
            chunks.append(Chunk(self.rows, lanes, inside, self._skip, rereads))
        return chunks

    @property
    def chunks(self) -> list[Chunk]:
        """The chunks of a tile that stays in registers."""
        return self._held + self._edges

    def exp(self, x: jax.Array, cheap: bool) -> jax.Array:
        """`cheap` is within 1e-5, which is far below what half precision can show."""
        if cheap or self.call.main.dtype.itemsize == 2:
            return self.rows.machine.instruction(FAST_EXP2, x * math.log2(math.e))
        return jnp.exp(x)

    def sums(self, terms: Terms) -> Values:
        """The sum of each term over the row. Terms are 0 past the row's end."""

        def add(chunks: list[Chunk]) -> list[jax.Array]:
            return _totals(map(terms, chunks))

        def step(number: Any, lanes: Values) -> Values:
            return _totals([lanes, add(self._step(number))])

        # Lanes are summed across only once, at the end, since that takes shuffles and barriers.
        if self._held:
            lanes = add(self._held)
        else:
            lanes = loop(self.tiling.steps, step, self._zeros(self._count(terms)))
        parts = [lanes, *map(terms, self._edges)]
        return _totals(map(row_sum, part) for part in parts)

    def exp_sums(
        self,
        logits: Callable[[Chunk], jax.Array],
        weights: Terms = no_terms,
        plain: Terms = no_terms,
        *,
        cheap: bool,
    ) -> Values:
        """The row's peak, the sum of `exp(logits - peak)`, and that sum under each of `weights`.

        The sums of the `plain` terms follow, taken in the same pass.
        """

        logits = functools.cache(logits)

        def under(peak: jax.Array, chunks: list[Chunk]) -> list[jax.Array]:
            def terms(chunk: Chunk) -> Values:
                mass = self.exp(logits(chunk) - peak, cheap)
                weighted = (jnp.where(mass != 0, mass * weight, 0) for weight in weights(chunk))
                return [mass, *weighted, *plain(chunk)]

            return _totals(map(terms, chunks))

        def highest(chunks: list[Chunk]) -> jax.Array:
            return functools.reduce(jnp.maximum, map(logits, chunks))

        def row_peak(*parts: jax.Array) -> jax.Array:
            peaks = (part.max(-1, keepdims=True) for part in parts)
            peak = functools.reduce(jnp.maximum, peaks)
            return jnp.where(peak > LOWEST, peak, LOWEST)

        def step(number: Any, lanes: Values) -> Values:
            """Online softmax: each lane rescales its sums when its own peak rises."""
            chunks = self._step(number)
            peak = jnp.maximum(lanes[0], highest(chunks))
            earlier = self._rescaled(lanes, scaled, peak, cheap)
            return [peak, *_totals([earlier, under(peak, chunks)])]

        if self._held:
            peak = row_peak(highest(self._held), *map(logits, self._edges))
            sums: Values = under(peak, self._held)
        else:
            scaled = 1 + self._count(weights)
            zeros = self._zeros(scaled + self._count(plain))
            lanes = loop(self.tiling.steps, step, [zeros[0] + LOWEST, *zeros])
            peak = row_peak(lanes[0], *map(logits, self._edges))
            sums = self._rescaled(lanes, scaled, peak, cheap)
        parts = [sums, *(under(peak, [edge]) for edge in self._edges)]
        return [peak, *_totals(map(row_sum, part) for part in parts)]

    def _rescaled(self, exp_sums: Values, count: int, peak: jax.Array, cheap: bool) -> Values:
        """The sums in `exp_sums`, with the first `count` moved from their own peak to `peak`."""
        own_peak, *sums = exp_sums
        factor = self.exp(own_peak - peak, cheap)
        return [value * factor for value in sums[:count]] + sums[count:]

    def _count(self, terms: Terms) -> int:
        return len(terms(self._step(0)[0]))  # The loads that this traces are dead code.

    def _zeros(self, count: int) -> list[jax.Array]:
        return [jnp.zeros((self.rows.count, self.tiling.chunk), jnp.float32)] * count

    def store(self, results: Callable[[Chunk], Arrays]) -> None:
        """Store full rows of those `results` that the call has."""

        def store(chunks: list[Chunk]) -> None:
            # All loads come first: the compiler will not move one above a store.
            for chunk, named in [(chunk, results(chunk)) for chunk in chunks]:
                self.put(chunk, named)

        if self.tiling.reloads:
            for chunk in self._step(0, rereads=True):
                store([chunk])
            return
        if not self._held:
            last = self.tiling.steps - 1
            # Backwards, to begin with the columns that are still in the L2 cache.
            loop(last + 1, lambda number, _: store(self._step(last - number, rereads=True)), None)
        store(self.chunks)

    def put(self, chunk: Chunk, results: Arrays) -> None:
        """Store one chunk of results, or add it to a sum over rows where the call has one."""
        for name, values in results.items():
            if name in self.call.sums and self.rows.layout.accumulates:
                exist = self.rows.exist
                values = values if exist is None else jnp.where(exist, values, 0)
                if self.tiling.parts:
                    self.summands.append(values)
                else:
                    chunk.store_sum(name, values)
            elif self.has(name):
                chunk.store(name, values)

    def store_per_row(self, **results: Any) -> None:
        """Store one value a row in those `results` that the call has."""
        for name, values in results.items():
            if self.has(name):
                self.rows.store(name, values, mask=self._leads)

    def owns(self, columns: jax.Array) -> Mask:
        """Which `columns` this program stores, for a tile that is not realigned."""
        if self.tiling.spans == 1:
            return None
        return (columns >= self._first) & (columns < self._first + self.tiling.span)
