"""Where a block's piece of a row lies, and how it is copied to and from shared memory."""

from collections.abc import Callable, Iterable
from typing import Any

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxfused._kernels.call import Call
from jaxfused._kernels.mosaic_gpu.tiling import Cluster
from jaxfused._kernels.tiles.rows import round_up
from jaxfused._kernels.tiles.tiling import VECTOR

Refs = dict[str, Any]

_IN_BOUNDS = plgpu.OOBFillMode.PROMISE_IN_BOUNDS


def for_each_chunk(cluster: Cluster, visit: Callable[[Any, int], None]) -> None:
    """Call `visit` with each chunk's number and length."""
    pl.loop(0, cluster.chunks - 1)(lambda number: visit(number, cluster.chunk))
    visit(cluster.chunks - 1, cluster.tail)


class Piece:
    """The copy engine moves whole 16-byte vectors, so the pieces cover the row's whole vectors.

    A row of an odd width has a few loose columns before and after those. The first and the last
    block each move theirs one by one, and hold them past their piece, outermost first.

    Attributes:
        repeated: How many of the piece's first columns are also the last of the block before.
        loose: How many loose columns the block holds.
    """

    def __init__(
        self, call: Call, cluster: Cluster, arrays: Refs, shared: Refs, row: Any, block: Any
    ) -> None:
        """`arrays` are flat and in global memory. `shared` has room for a piece of each."""
        self.cluster, self.shared = cluster, shared
        self._call, self._arrays, self._first, self._block = call, arrays, row * call.width, block
        self.is_ragged = call.width % VECTOR != 0
        before = after = 0
        self.loose: Any = 0
        if self.is_ragged:
            before = round_up(self._first, VECTOR) - self._first
            after = (self._first + call.width) & (VECTOR - 1)
            is_last = block == cluster.blocks - 1
            self.loose = jnp.where(block == 0, before, jnp.where(is_last, after, 0))
        share = before + block * cluster.piece
        self._start = jnp.minimum(share, call.width - after - cluster.piece)
        self.repeated = share - self._start

    def _offset(self, name: str, column: Any) -> Any:
        is_one_row = self._arrays[name].size == self._call.width  # As a scale is.
        return column if is_one_row else self._first + column

    def _chunk(self, name: str, number: Any, length: int) -> tuple[Any, Any]:
        """A chunk in global memory, and in shared memory."""
        column = number * self.cluster.chunk
        outside = self._arrays[name].at[pl.ds(self._offset(name, self._start + column), length)]
        return outside, self.shared[name].at[pl.ds(column, length)]

    def _loose_offset(self, name: str, number: Any) -> Any:
        column = jnp.where(self._block == 0, number, self._call.width - 1 - number)
        return self._offset(name, column)

    def fetch(self, arrived: Any) -> None:
        """Ask for the operands. With a barrier for each chunk, work begins before all are in."""

        def request(number: Any, length: int) -> None:
            for name in self._call.operands:
                source, target = self._chunk(name, number, length)
                plgpu.copy_gmem_to_smem(source, target, arrived.at[number], oob_mode=_IN_BOUNDS)

        for_each_chunk(self.cluster, request)
        if self.is_ragged:
            # Every block loads as many as there can be at once, and ignores those past `loose`.
            places = [(name, n) for name in self._call.operands for n in range(VECTOR - 1)]
            values = [self._arrays[name][self._loose_offset(name, n)] for name, n in places]
            for (name, number), value in zip(places, values, strict=True):
                self.shared[name][self.cluster.piece + number] = value

    def send_chunk(self, names: Iterable[str], number: Any, length: int) -> None:
        """A column that two blocks hold is stored twice, with the same value."""
        plgpu.commit_smem()
        for name in names:
            target, source = self._chunk(name, number, length)
            plgpu.copy_smem_to_gmem(source, target)

    def finish(self) -> None:
        """Store the loose columns, and wait until the copy engine has read shared memory."""

        def send_loose(number: Any) -> None:
            for name in self._call.results:
                value = self.shared[name][self.cluster.piece + number]
                self._arrays[name][self._loose_offset(name, number)] = value

        if self.is_ragged:
            pl.loop(0, self.loose)(send_loose)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
