"""Launches a row kernel over all the rows of a call."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxfused._kernels.call import Arrays, Call
from jaxfused._kernels.tiles.layout import Layout, divide
from jaxfused._kernels.tiles.machine import Kernel, Launch, Machine, both, loop
from jaxfused._kernels.tiles.rows import Rows, iota, is_full_size
from jaxfused._kernels.tiles.split import MOST_STATISTICS, STATISTICS, FinishingTile, MeasuringTile
from jaxfused._kernels.tiles.tile import Tile
from jaxfused._kernels.tiles.tiling import Tiling, ceil_div, next_power_of_two

Body = Callable[[Tile], None]


def over_rows(
    call: Call, operands: Arrays, launch: Launch, body: Body, tiling: Tiling, reduces: bool = True
) -> Arrays:
    """Run `body` on every tile, and return the call's results."""
    grid = functools.partial(_Grid, Layout(call), tiling, body)
    name = f"jaxfused_{call.op}"
    if tiling.spans == 1 or not reduces:
        return grid(Tile).run(name, launch, operands)

    size = call.rows * tiling.spans * MOST_STATISTICS
    scratch = {STATISTICS: jax.ShapeDtypeStruct((size,), jnp.float32)}
    measuring = grid(MeasuringTile)
    programs = measuring.count(measuring.blocks)
    first = Kernel(f"{name}_statistics", measuring.one_tile, programs, tiling.warps, scratch)
    finishing = grid(FinishingTile)
    if all(call.width_of(result) == 1 for result in call.results):
        finishing.spans = 1  # Nothing is left to do for each span.
    return finishing.run(name, launch, operands | launch(first, operands))


def program_number(machine: Machine, call: Call) -> jax.Array:
    return machine.program().astype(jnp.int64 if call.needs_64_bit_offsets else jnp.int32)


class _Grid:
    """Numbers the programs: by span first, then by block of rows, then by `layout.apart`."""

    def __init__(self, layout: Layout, tiling: Tiling, body: Body, tile: type[Tile]) -> None:
        self.layout, self.call, self.tiling = layout, layout.call, tiling
        self.body, self.tile = body, tile
        self.spans = tiling.spans
        self.blocks = ceil_div(layout.count(layout.along), tiling.rows)

    def count(self, blocks: int) -> int:
        return self.spans * blocks * self.layout.count(self.layout.apart)

    def _place(self, machine: Machine, blocks: int) -> tuple[Any, Any, Any]:
        number, span = divide(program_number(machine, self.call), self.spans)
        apart, block = divide(number, blocks) if self.layout.apart else (0, number)
        return jnp.int32(span), block, apart

    def _tile(self, machine: Machine, span: Any, block: Any, blocks: int, apart: Any) -> Tile:
        count = self.tiling.rows
        rows = Rows(machine, self.layout, count, block * count, blocks * count, apart)
        return self.tile(rows, self.tiling, span)

    def one_tile(self, machine: Machine) -> None:
        span, block, apart = self._place(machine, self.blocks)
        tile = self._tile(machine, span, block, self.blocks, apart)
        with self._warming(machine, block + self.tiling.ahead, apart):
            self.body(tile)

    @contextlib.contextmanager
    def _warming(self, machine: Machine, block: Any, apart: Any) -> Iterator[None]:
        """Meanwhile, bring a later tile into the L2 cache by loading one element a sector."""
        call, count, samples = self.call, self.tiling.rows, []
        for name, array in call.operands.items():
            sector = self.tiling.grain // array.dtype.itemsize
            down, across = (min(sector, count), 1) if call.strided else (1, sector)
            if self.tiling.ahead and array.size == call.rows * call.width:
                rows = Rows(machine, self.layout, count // down, block * count, 2**62, apart, down)
                columns = iota(next_power_of_two(ceil_div(call.width, across))) * across
                samples.append(rows.load(name, columns, columns < call.width))
        yield
        # A store that never happens, though the compiler cannot know, keeps those loads.
        name, result = next(item for item in call.results.items() if item[0] not in call.sums)
        for sample in samples:
            never = (machine.program() >= self.count(self.blocks)) & (sample == 1)
            offsets = jnp.zeros(sample.shape, jnp.int32)
            machine.store(name, offsets, offsets.astype(result.dtype), never)

    def run(self, name: str, launch: Launch, operands: Arrays) -> Arrays:
        call, warps, parts = self.call, self.tiling.warps, self.tiling.parts
        if not self.layout.accumulates:
            programs = self.count(self.blocks)
            return launch(Kernel(name, self.one_tile, programs, warps, call.results), operands)

        [summed] = call.sums
        types, final = dict(call.results), call.results[summed]
        if parts > 1:
            types[summed] = jax.ShapeDtypeStruct((parts * final.size,), jnp.float32)
        body = functools.partial(self._accumulate, summed, types[summed].dtype)
        results = launch(Kernel(name, body, self.count(parts), warps, types), operands)
        results[summed] = results[summed].reshape(parts, -1).sum(0).astype(final.dtype)
        return results

    def _accumulate(self, summed: str, dtype: Any, machine: Machine) -> None:
        """Work through every `parts`-th tile, with a sum over their rows kept in registers.

        That needs no atomics, and adds in the same order on every run.
        """
        tiling = self.tiling
        span, part, apart = self._place(machine, tiling.parts)
        turns = ceil_div(self.blocks, tiling.parts)
        blocks = (turns + tiling.prefetch) * tiling.parts

        def tile_at(turn: Any) -> Tile:
            return self._tile(machine, span, turn * tiling.parts + part, blocks, apart)

        def fetch(turn: Any) -> list[Arrays]:
            tile = tile_at(turn)
            names = [
                n for n in self.call.operands if tiling.prefetch and is_full_size(tile.rows, n)
            ]
            return [{name: chunk.raw(name) for name in names} for chunk in tile.chunks]

        def take_turn(turn: Any, state: Any) -> Any:
            sums, fetched = state
            tile, ahead = tile_at(turn), fetch(turn + 1)
            for chunk, loaded in zip(tile.chunks, fetched, strict=True):
                chunk.loaded.update(loaded)
            with self._warming(machine, (turn + tiling.ahead) * tiling.parts + part, apart):
                self.body(tile)
            return list(map(jnp.add, sums, tile.accumulated[summed])), ahead

        zeros = [jnp.zeros((tiling.rows, tiling.chunk), jnp.float32)] * tiling.chunks
        sums, _ = loop(turns, take_turn, (zeros, fetch(0)))
        for chunk, values in zip(tile_at(0).chunks, sums, strict=True):
            offsets = chunk.rows.offsets(summed, chunk.columns)
            offsets += part * self.call.results[summed].size
            values = values.sum(0, keepdims=True).astype(dtype)
            machine.store(summed, jnp.broadcast_to(offsets, values.shape), values, chunk.inside)
