"""Launches a row kernel over all the rows of a call."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxfused._kernels.call import Arrays, Call
from jaxfused._kernels.tiles.layout import Layout, divide
from jaxfused._kernels.tiles.machine import Kernel, Launch, Machine, loop
from jaxfused._kernels.tiles.rows import Rows
from jaxfused._kernels.tiles.split import MOST_STATISTICS, STATISTICS, FinishingTile, MeasuringTile
from jaxfused._kernels.tiles.tile import Tile
from jaxfused._kernels.tiles.tiling import Tiling, ceil_div, over_statistics

Body = Callable[[Tile], None]


def over_rows(
    call: Call, operands: Arrays, launch: Launch, body: Body, tiling: Tiling, reduces: bool = True
) -> Arrays:
    """Run `body` on every tile, and return the call's results."""
    grid = functools.partial(_Grid, Layout(call), body)
    name = f"jaxfused_{call.op}"
    if tiling.spans == 1 or not reduces:
        return grid(tiling, Tile, tiling.spans).run(name, launch, operands)

    size = call.rows * tiling.spans * MOST_STATISTICS
    scratch = {STATISTICS: jax.ShapeDtypeStruct((size,), jnp.float32)}
    measure = grid(tiling, MeasuringTile, tiling.spans).tile_each(f"{name}_statistics", scratch)
    if any(call.width_of(result) > 1 for result in call.results):
        finishing = grid(tiling, FinishingTile, tiling.spans)
    else:
        finishing = grid(over_statistics(call, tiling), FinishingTile, 1)
    return finishing.run(name, launch, operands | launch(measure, operands))


def program_number(machine: Machine, call: Call) -> jax.Array:
    return machine.program().astype(jnp.int64 if call.needs_64_bit_offsets else jnp.int32)


class _Grid:
    """Numbers the programs: by span first, then by part of the rows, then by `layout.apart`.

    A result that is summed over rows is written once by each part, and XLA adds those up. That
    needs no atomics, and adds in the same order on every run.
    """

    def __init__(
        self, layout: Layout, body: Body, tiling: Tiling, tile: type[Tile], spans: int
    ) -> None:
        self.layout, self.call, self.tiling = layout, layout.call, tiling
        self.body, self.tile, self.spans = body, tile, spans
        self.blocks = ceil_div(layout.count(layout.along), tiling.rows)

    def run(self, name: str, launch: Launch, operands: Arrays) -> Arrays:
        call, types = self.call, dict(self.call.results)
        parts = self.tiling.parts or self.blocks
        partial = list(call.sums) if self.layout.accumulates and parts > 1 else []
        for summed in partial:
            types[summed] = jax.ShapeDtypeStruct((parts * types[summed].size,), jnp.float32)
        kernel = self._many_tiles_each if self.tiling.parts else self.tile_each
        results = launch(kernel(name, types), operands)
        for summed in partial:
            sums = results[summed].reshape(parts, -1).sum(0)
            results[summed] = sums.astype(call.results[summed].dtype)
        return results

    def _kernel(self, name: str, types: Any, parts: int, work: Callable[..., None]) -> Kernel:
        def body(machine: Machine) -> None:
            number, span = divide(program_number(machine, self.call), self.spans)
            apart, part = divide(number, parts) if self.layout.apart else (0, number)

            def tile_at(block: Any, blocks: int) -> Tile:
                count = self.tiling.rows
                rows = Rows(machine, self.layout, count, block * count, blocks * count, apart, part)
                return self.tile(rows, self.tiling, jnp.int32(span))

            work(tile_at, part)

        programs = self.spans * parts * self.layout.count(self.layout.apart)
        return Kernel(name, body, programs, self.tiling.warps, types)

    def tile_each(self, name: str, types: Any) -> Kernel:
        def work(tile_at: Any, block: Any) -> None:
            self.body(tile_at(block, self.blocks))

        return self._kernel(name, types, self.blocks, work)

    def _many_tiles_each(self, name: str, types: Any) -> Kernel:
        """Each program takes every `parts`-th tile, and keeps its sum in registers."""
        tiling, [summed] = self.tiling, self.call.sums
        parts = tiling.parts or 1
        turns = ceil_div(self.blocks, parts)
        call, along = self.call, self.layout.along
        # What a window hides is not to be read at all.
        windowed = call.options.get("window", (None, None)) != (None, None)
        operands = {} if windowed else call.operands
        # Few such programs run at once, so each asks for its next tile before it uses this one.
        early = list(filter(call.is_full_size, operands))
        constant = [n for n, a in operands.items() if all(a.shape[axis] == 1 for axis in along)]

        def work(tile_at: Any, part: Any) -> None:
            def tile_of(turn: Any) -> Tile:
                return tile_at(turn * parts + part, (turns + 1) * parts)

            def fetch(names: list[str], turn: Any) -> list[Arrays]:
                return [{n: chunk.raw(n) for n in names} for chunk in tile_of(turn).chunks]

            kept = fetch(constant if tiling.keeps_weights else [], 0)

            def take_turn(turn: Any, state: Any) -> Any:
                sums, fetched = state
                tile, ahead = tile_of(turn), fetch(early, turn + 1)
                for chunk, loaded, weights in zip(tile.chunks, fetched, kept, strict=True):
                    chunk.loaded.update(loaded | weights)
                self.body(tile)
                return list(map(jnp.add, sums, tile.summands)), ahead

            zeros = [jnp.zeros((tiling.rows, tiling.chunk), jnp.float32)] * tiling.chunks
            sums, _ = loop(turns, take_turn, (zeros, fetch(early, 0)))
            for chunk, values in zip(tile_of(0).chunks, sums, strict=True):
                chunk.store_sum(summed, values)

        return self._kernel(name, types, parts, work)
