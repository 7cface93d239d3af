"""Rows that several programs or devices share. No program waits: each reduction is a launch.

Every launch runs the whole body. It combines the statistics that earlier launches have written,
and writes those of one more reduction; only the last stores results. The compiler drops the rest.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfused._kernels.call import Arrays, RowCall
from jaxfused._kernels.language import LOWEST, Values, no_terms
from jaxfused._kernels.row import Row
from jaxfused._kernels.tiles.machine import both
from jaxfused._kernels.tiles.rows import RegisterChunk, Rows, below, iota
from jaxfused._kernels.tiles.tile import (
    Move,
    RegisterTile,
    Terms,
    recentred,
    recentred_pair,
    rescaled,
)
from jaxfused._kernels.tiles.tiling import Tiling, next_power_of_two
from jaxfused._kernels.types import Index, Scalar


class SpanStatistics(NamedTuple):
    """An array with `size` values for each of a row's `spans`."""

    name: str
    size: int
    scaled: int  # For `exp_sums`, how many of the sums are relative to the peak that leads them.
    spans: int
    moments: bool = False  # Whether they are `Tile.moments`. Between devices, their scale follows.
    pair_scale: float | None = None  # Their scale, if they are `Tile.paired_sums`.

    @property
    def peaks(self) -> int:
        """How many peaks lead the sums."""
        return min(self.scaled, 1) if self.pair_scale is None else 2


class Pick(NamedTuple):
    """An array with operand `source` at the columns that operand `at` holds."""

    name: str
    source: str
    at: str


def across_devices(call: RowCall, statistics: SpanStatistics, spans: jax.Array) -> jax.Array:
    """Combine the statistics of all devices' spans, as if each row were a single span."""
    row = Row((-1,), call.row.across)
    spans = spans.reshape(call.rows, statistics.size, statistics.spans)
    if not statistics.scaled:
        return row.sum(spans).ravel()
    peaks = spans[:, : statistics.peaks]
    peak = row.peak(peaks)
    if (base := statistics.pair_scale) is not None:
        pair, highest = jnp.split(spans, statistics.size, 1), jnp.split(peak, 2, 1)
        moved = recentred_pair(pair, *highest, mass_of=lambda gap: jnp.exp2(gap * base))
        return jnp.concatenate([peak, row.sum(jnp.concatenate(moved, 1))], 1).ravel()
    if statistics.moments:
        *moments, scale = jnp.split(spans, 4, 1)
        sums = jnp.concatenate(recentred(moments, peak, lambda gap: jnp.exp(gap * scale)), 1)
        return jnp.concatenate([peak, row.sum(sums), scale[..., :1]], 1).ravel()
    moves = np.arange(statistics.size - 1)[:, None] < statistics.scaled
    sums = row.sum(spans[:, 1:] * jnp.where(moves, jnp.exp(peaks - peak), 1))
    return jnp.concatenate([peak, sums], 1).ravel()


def picked(call: RowCall, pick: Pick, operands: Arrays) -> jax.Array:
    source, at = (operands[n].reshape(call.operands[n].shape) for n in (pick.source, pick.at))
    return jnp.broadcast_to(call.row.pick(source, at), call.row_shape).ravel()


class SplitTile(RegisterTile):
    """One span of split rows, in one launch.

    It reads the `known` statistics, and lists the others in `unknown`. It writes the first of
    those, or the results if it is in the `last` launch.
    """

    def __init__(
        self,
        rows: Rows,
        tiling: Tiling,
        span: Index = 0,
        *,
        known: Sequence[SpanStatistics],
        last: bool,
    ) -> None:
        super().__init__(rows, tiling, span)
        self._known, self._last, self._reductions = known, last, 0
        self.unknown: list[SpanStatistics] = []
        self.picks: dict[Pick, int] = {}  # How many reductions come before each.

    def pick(self, name: str, at: str) -> jax.Array:
        if not self.call.row.across:
            return super().pick(name, at)
        pick = Pick(f"{name}_at_{at}", name, at)
        self.picks.setdefault(pick, self._reductions)
        if self.unknown:
            return jnp.zeros((1, 1), jnp.float32)  # This launch has done its work.
        offsets = self.rows.scratch_offsets(0, 1)
        offsets = jnp.broadcast_to(offsets, (self.rows.count, 1))
        return jnp.float32(self.rows.machine.load(pick.name, offsets, self.rows.exist, 0))

    def _offsets(self, statistics: SpanStatistics, number: int, span: Index) -> jax.Array:
        size, spans = statistics.size, statistics.spans
        offsets = self.rows.scratch_offsets(number * spans + span, size * spans)
        return jnp.broadcast_to(offsets, (self.rows.count, offsets.shape[1]))

    def _reduce(
        self,
        measure: Callable[[], Values],
        scaled: int,
        move: Move | None = None,
        moments: bool = False,
        pair_scale: float | None = None,
    ) -> Values:
        """One reduction: an earlier launch's result if there is one, or else this span's."""
        number, self._reductions = self._reductions, self._reductions + 1
        if number < len(self._known):
            return self._combine(self._known[number], move)
        values = measure()
        name, spans = f"statistics{number}", self.tiling.spans
        self.unknown.append(SpanStatistics(name, len(values), scaled, spans, moments, pair_scale))
        for place, value in enumerate(values if len(self.unknown) == 1 else ()):
            offsets = self._offsets(self.unknown[0], place, self.span)
            value = jnp.broadcast_to(value, offsets.shape)
            self.rows.machine.store(self.unknown[0].name, offsets, value, self.rows.exist)
        return values

    def _combine(self, statistics: SpanStatistics, move: Move | None) -> Values:
        spans = iota(next_power_of_two(statistics.spans))
        mask = both(below(spans, statistics.spans, spans.size), self.rows.exist)

        def load(place: int) -> jax.Array:
            fill = LOWEST if place < statistics.peaks else 0
            offsets = self._offsets(statistics, place, spans)
            return self.rows.machine.load(statistics.name, offsets, mask, fill)

        values: Values = list(map(load, range(statistics.size)))
        peaks = [self._per_row(jnp.max, own) for own in values[: statistics.peaks]]
        if peaks and move:
            values = move(values, *peaks)
        return [*peaks, *(self._per_row(jnp.sum, value) for value in values)]

    def _per_row(self, reduction: Callable[..., jax.Array], spans: jax.Array) -> jax.Array:
        if self.rows.count > 1:
            return reduction(spans, -1, keepdims=True)
        # Unless this goes through a scalar, Triton lays the whole tile out like this small array.
        return reduction(spans).reshape(1, 1)

    def sums(self, terms: Terms) -> Values:
        return self._reduce(lambda: RegisterTile.sums(self, terms), scaled=0)

    def exp_sums(
        self,
        logits: Callable[[RegisterChunk], jax.Array],
        weights: Terms = no_terms,
        plain: Terms = no_terms,
        *,
        cheap: bool = False,
    ) -> Values:
        def measure() -> Values:
            return RegisterTile.exp_sums(self, logits, weights, plain, cheap=cheap)

        def move(spans: Values, peak: jax.Array) -> Values:
            return rescaled(spans, scaled, self.exp(spans[0] - peak, cheap))

        scaled = 1 + self._count(weights)
        return self._reduce(measure, scaled, move)

    def moments(self, logits: Callable[[RegisterChunk], jax.Array], scale: Scalar) -> Values:
        def measure() -> Values:
            shared = [jnp.float32(scale)] if self.call.row.across else []
            return [*RegisterTile.moments(self, logits, scale), *shared]

        move = functools.partial(recentred, mass_of=functools.partial(self.scaled_exp, scale))
        return self._reduce(measure, 2, move, moments=True)[:3]

    def paired_sums(self, first: str, second: str, scale: float, *, lead: bool = False) -> Values:
        def measure() -> Values:
            return RegisterTile.paired_sums(self, first, second, scale, lead=lead)

        move = functools.partial(recentred_pair, mass_of=lambda gap: self.exp2(gap * scale))
        return self._reduce(measure, 3 if lead else 2, move, pair_scale=scale)

    def store(self, results: Callable[[RegisterChunk], Arrays]) -> None:
        if self._last:
            super().store(results)

    def store_per_row(self, **results: Scalar) -> None:
        if self._last:
            super().store_per_row(**results)
