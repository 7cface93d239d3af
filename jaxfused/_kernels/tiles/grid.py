"""Launches a row kernel over all the rows of a call."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxfused._kernels.call import Arrays, Declaration, RowCall, Types, never, no_reason
from jaxfused._kernels.tiles import split
from jaxfused._kernels.tiles.layout import Layout, divide
from jaxfused._kernels.tiles.machine import Fill, Kernel, Launch, Machine, Mask, loop
from jaxfused._kernels.tiles.rows import FIRST_COLUMN, Rows
from jaxfused._kernels.tiles.split import SplitTile
from jaxfused._kernels.tiles.tile import RegisterTile
from jaxfused._kernels.tiles.tiling import Tiling, ceil_div, over_statistics
from jaxfused._kernels.types import Index

Body = Callable[[RegisterTile], None]
TileAt = Callable[[Index], RegisterTile]  # Gives the tile that has this number.


def row_kernel(
    body: Callable[..., None],
    tiling: Callable[[RowCall], Tiling],
    clusters_from: Callable[[RowCall], int] | None = None,
    *,
    declines: Callable[[RowCall], str | None] = no_reason,
    discourages: Callable[[RowCall], str | None] = no_reason,
    prefers_pallas: Callable[[RowCall], bool] = never,
) -> Declaration:
    """Declare a body, which gets a tile and its op's options by keyword.

    Args:
        body: What to compute.
        tiling: How to cut a call into programs.
        clusters_from: The width from which clusters are faster, if the body suits them.
        declines: Why the kernel cannot run a call, if it cannot.
        discourages: Why XLA runs a call faster, if it does.
        prefers_pallas: Whether a call runs faster through Pallas than through jax-triton.
    """

    def run(call: RowCall, operands: Arrays, launch: Launch) -> Arrays:
        return over_rows(
            call, operands, launch, functools.partial(body, **call.options), tiling(call)
        )

    cluster_body = body if clusters_from else None
    return Declaration(
        run,
        declines,
        discourages,
        prefers_pallas,
        cluster_body=cluster_body,
        clusters_from=clusters_from,
    )


def over_rows(
    call: RowCall, operands: Arrays, launch: Launch, body: Body, tiling: Tiling
) -> Arrays:
    """Run `body` on every tile, and return the call's results."""
    grid, name = functools.partial(_Grid, Layout(call), body), f"jaxfused_{call.op}"
    if tiling.spans == 1 and not call.row.across:
        return grid(tiling, RegisterTile, 1).run(name, launch, operands)

    if call.row.across:
        first = call.row.first_column(call.arrays[call.widest])
        operands = operands | {FIRST_COLUMN: jnp.int32(first)[None]}
    survey = _survey(call, body, tiling)
    known: list[split.SpanStatistics] = []

    def with_picks() -> Arrays:
        """The operands, with the picks that are due.

        A pick joins as late as it can, so that XLA can merge its collective with another.
        """
        due = [pick for pick, after in survey.picks.items() if after == len(known)]
        return operands | {pick.name: split.picked(call, pick, operands) for pick in due}

    for statistics in survey.unknown:
        operands = with_picks()
        tile = functools.partial(SplitTile, known=known, last=False)
        size = call.rows * statistics.size * statistics.spans
        scratch = {statistics.name: jax.ShapeDtypeStruct((size,), jnp.float32)}
        kernel = grid(tiling, tile, tiling.spans).tile_each(f"{name}_statistics", scratch)
        [values] = launch(kernel, operands).values()
        if call.row.across:
            values = split.across_devices(call, statistics, values)
            statistics = statistics._replace(spans=1)
        operands, known = operands | {statistics.name: values}, [*known, statistics]
    last = functools.partial(SplitTile, known=known, last=True)
    if any(call.width_of(result) > 1 for result in call.results):
        return grid(tiling, last, tiling.spans).run(name, launch, with_picks())
    return grid(over_statistics(call, tiling), last, 1).run(name, launch, with_picks())


@dataclass(frozen=True)
class _Unconnected:
    """A machine on which a body is traced only to see what it asks for."""

    arrays: Types

    def program(self) -> jax.Array:
        return jnp.int32(0)

    def load(
        self, name: str, offsets: jax.Array, mask: Mask, fill: Fill, last_use: bool = False
    ) -> jax.Array:
        return jnp.zeros(offsets.shape, self.arrays[name].dtype if name in self.arrays else "int32")

    def store(
        self, name: str, offsets: jax.Array, values: jax.Array, mask: Mask, last_use: bool = False
    ) -> None:
        pass

    def barrier(self) -> None:
        pass

    def instruction(self, name: str, *operands: jax.Array) -> jax.Array:
        return operands[-1]

    def dot(self, a: jax.Array, b: jax.Array, total: jax.Array, exact: bool) -> jax.Array:
        return total


def _survey(call: RowCall, body: Body, tiling: Tiling) -> SplitTile:
    """A tile that has seen what the body reduces and picks."""
    machine = _Unconnected(call.arrays)
    tiles = []

    def trace() -> None:
        rows = Rows(machine, Layout(call), tiling.rows, 0)
        tiles.append(SplitTile(rows, tiling, known=(), last=False))
        body(*tiles)

    jax.eval_shape(trace)
    return tiles[0]


def program_number(machine: Machine, call: RowCall) -> jax.Array:
    return machine.program().astype(jnp.int64 if call.needs_64_bit_offsets else jnp.int32)


class _Fetched(NamedTuple):
    """The operands of a tile, loaded an iteration before it is worked on."""

    chunks: list[Arrays]
    per_row: Arrays


# What a persistent program carries from tile to tile: its sums, chunk by chunk, and its next tile.
_Carried = tuple[dict[str, list[jax.Array]], _Fetched]


class _Grid:
    """Numbers the programs: by span first, then along the rows, then by `layout.apart`.

    Each program writes its own partial sum of a result that is summed over rows, and XLA adds
    those up. That needs no atomics, and adds in the same order on every run.
    """

    def __init__(
        self,
        layout: Layout,
        body: Body,
        tiling: Tiling,
        tile: Callable[[Rows, Tiling, Index], RegisterTile],
        spans: int,
    ) -> None:
        self.layout, self.call, self.tiling = layout, layout.call, tiling
        self.body, self.tile, self.spans = body, tile, spans
        self.tiles = ceil_div(layout.count(layout.along), tiling.rows)

    def run(self, name: str, launch: Launch, operands: Arrays) -> Arrays:
        call, types = self.call, dict(self.call.results)
        partials = self.tiling.partials or self.tiles
        summed = call.sums.names if self.layout.accumulates and partials > 1 else ()
        for result in summed:
            types[result] = jax.ShapeDtypeStruct((partials * types[result].size,), jnp.float32)
        kernel = self._persistent if self.tiling.partials else self.tile_each
        results = launch(kernel(name, types), operands)
        for result in summed:
            sums = results[result].reshape(partials, -1).sum(0)
            results[result] = sums.astype(call.results[result].dtype)
        return results

    def _kernel(
        self, name: str, types: Types, along: int, work: Callable[[TileAt, Index], None]
    ) -> Kernel:
        def body(machine: Machine) -> None:
            number, span = divide(program_number(machine, self.call), self.spans)
            apart, own = divide(number, along) if self.layout.apart else (0, number)

            def tile_at(number: Index) -> RegisterTile:
                rows = Rows(machine, self.layout, self.tiling.rows, number, apart, own)
                return self.tile(rows, self.tiling, jnp.int32(span))

            work(tile_at, own)

        programs = self.spans * along * self.layout.count(self.layout.apart)
        return Kernel(name, body, programs, self.tiling.warps, types)

    def tile_each(self, name: str, types: Types) -> Kernel:
        def work(tile_at: TileAt, own: Index) -> None:
            self.body(tile_at(own))

        return self._kernel(name, types, self.tiles, work)

    def _persistent(self, name: str, types: Types) -> Kernel:
        """Each program takes many tiles in turn, and keeps its sums in registers."""
        call, tiling, along = self.call, self.tiling, self.layout.along
        programs = tiling.partials or 1
        operands = call.operands if tiling.prefetches else {}
        # Few such programs run at once, so each asks for its next tile before it uses this one.
        early = list(filter(call.is_full_size, operands))
        # With several rows to a tile, statistics that the loop carried would cross shared memory.
        per_row = list(filter(call.is_per_row, operands)) if tiling.rows == 1 else []
        constant = [n for n, a in operands.items() if all(a.shape[axis] == 1 for axis in along)]

        def work(tile_at: TileAt, own: Index) -> None:
            def tile_of(iteration: Index) -> RegisterTile:
                # Fetching the last tile again, in place of one past it, spares a mask.
                return tile_at(jnp.minimum(iteration * programs + own, self.tiles - 1))

            def fetch(
                iteration: Index, names: Sequence[str] = early, scalars: Sequence[str] = per_row
            ) -> _Fetched:
                tile = tile_of(iteration)
                chunks = [{name: chunk.raw(name) for name in names} for chunk in tile.chunks]
                return _Fetched(chunks, {name: tile.load(name) for name in scalars})

            kept, _ = fetch(0, constant if tiling.keeps_weights else [], [])

            def iterate(iteration: Index, state: _Carried) -> _Carried:
                tile, ahead = tile_of(iteration), fetch(iteration + 1)
                sums, fetched = state
                tile.rows.loaded = fetched.per_row
                for chunk, loaded, weights in zip(tile.chunks, fetched.chunks, kept, strict=True):
                    chunk.loaded.update(loaded | weights)
                self.body(tile)
                return jax.tree.map(jnp.add, sums, tile.summands), ahead

            zeros = [jnp.zeros((tiling.rows, tiling.chunk), jnp.float32)] * tiling.chunks
            start = dict.fromkeys(call.sums.names, zeros), fetch(0)
            iterations = jnp.int32(divide(jnp.asarray(self.tiles - 1 - own), programs)[0] + 1)
            for result, sums in loop(iterations, iterate, start)[0].items():
                for chunk, values in zip(tile_of(0).chunks, sums, strict=True):
                    chunk.store_sum(result, values)

        return self._kernel(name, types, programs, work)
