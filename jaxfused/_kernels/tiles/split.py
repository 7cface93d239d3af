"""Rows that several programs share. No program waits for another: there are two launches.

Both run the same kernel. In the first, reductions write each span's statistics and stores do
nothing. In the second, reductions combine those statistics. The compiler drops what is unused.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jaxfused._kernels.tiles.machine import both
from jaxfused._kernels.tiles.rows import Rows, below, iota
from jaxfused._kernels.tiles.tile import LOWEST, Terms, Tile, Values, no_terms
from jaxfused._kernels.tiles.tiling import Tiling, next_power_of_two

STATISTICS = "statistics"
MOST_STATISTICS = 5


class _SharedTile(Tile):
    def __init__(self, rows: Rows, tiling: Tiling, span: Any = 0) -> None:
        super().__init__(rows, tiling, span)
        self._span, self._slots = span, iter(range(MOST_STATISTICS))

    def _next_slot(self, spans: Any) -> jax.Array:
        count = self.tiling.spans
        offsets = self.rows.scratch_offsets(
            next(self._slots) * count + spans, MOST_STATISTICS * count
        )
        return jnp.broadcast_to(offsets, (self.rows.count, offsets.shape[1]))


class MeasuringTile(_SharedTile):
    def _publish(self, statistics: Values) -> Values:
        for values in statistics:
            offsets = self._next_slot(self._span)
            values = jnp.broadcast_to(values, offsets.shape)
            self.rows.machine.store(STATISTICS, offsets, values, self.rows.exist)
        return statistics

    def sums(self, *args: Any) -> Values:
        return self._publish(super().sums(*args))

    def exp_sums(self, *args: Any, **kwargs: Any) -> Values:
        return self._publish(super().exp_sums(*args, **kwargs))

    def store(self, results: Any) -> None:
        pass

    def store_per_row(self, **results: jax.Array) -> None:
        pass


class FinishingTile(_SharedTile):
    def _collect(self, fill: float = 0) -> jax.Array:
        count = self.tiling.spans
        spans = iota(next_power_of_two(count))
        mask = both(below(spans, count, spans.size), self.rows.exist)
        return self.rows.machine.load(STATISTICS, self._next_slot(spans), mask, fill)

    def _per_row(self, reduction: Any, spans: jax.Array) -> jax.Array:
        # Through a scalar, or Triton lays the whole tile out like this small array.
        return (
            reduction(spans).reshape(1, 1)
            if self.rows.count == 1
            else reduction(spans, -1, keepdims=True)
        )

    def sums(self, terms: Terms) -> Values:
        return [self._per_row(jnp.sum, self._collect()) for _ in range(self._count(terms))]

    def exp_sums(
        self, logits: Any, weights: Terms = no_terms, plain: Terms = no_terms, *, cheap: bool
    ) -> Values:
        scaled = 1 + self._count(weights)
        spans = [self._collect(LOWEST)]
        spans += [self._collect() for _ in range(scaled + self._count(plain))]
        peak = self._per_row(jnp.max, spans[0])
        sums = self._rescaled(spans, scaled, peak, cheap)
        return [peak, *(self._per_row(jnp.sum, values) for values in sums)]
