"""Where a block's span of a row lies, and how it is copied to and from shared memory."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxfused._kernels.call import RowCall
from jaxfused._kernels.mosaic_gpu import tiling
from jaxfused._kernels.mosaic_gpu.operands import prefetch
from jaxfused._kernels.mosaic_gpu.tiling import Cluster
from jaxfused._kernels.tiles.layout import Layout
from jaxfused._kernels.tiles.rows import round_up

Refs = dict[str, jax.Ref]

_IN_BOUNDS = plgpu.OOBFillMode.PROMISE_IN_BOUNDS


def for_each_chunk(
    cluster: Cluster, visit: Callable[[int | jax.Array, int], None], unrolled: bool = False
) -> None:
    """Call `visit` with each chunk's number and length."""
    if unrolled:
        for number in range(cluster.chunks - 1):
            visit(number, cluster.chunk)
    else:
        pl.loop(0, cluster.chunks - 1)(lambda number: visit(number, cluster.chunk))
    visit(cluster.chunks - 1, cluster.tail)


class Span:
    """One block's span of one row.

    The copy engine moves whole 16-byte vectors, so the spans cover the row's whole vectors.
    A ragged row has edges of a few columns before and after those. The first and the last block
    each move theirs one by one, and hold them past their span, outermost first.

    Attributes:
        repeated: How many of the span's first columns are also the last of the block before.
        edge: How many columns of an edge the block holds.
    """

    def __init__(
        self,
        call: RowCall,
        cluster: Cluster,
        arrays: Refs,
        shared: Refs,
        block: jax.Array,
        row: jax.Array,
    ) -> None:
        """`arrays` are flat and in global memory. `shared` has room for a span of each."""
        self.cluster, self.shared = cluster, shared
        self._call, self.arrays, self.row, self.block = call, arrays, row, block
        self._is_ragged, self._alignment = tiling.is_ragged(call), tiling.alignment(call)
        before: int | jax.Array = 0
        after: int | jax.Array = 0
        self.edge: int | jax.Array = 0
        if self._is_ragged:
            before = round_up(row * call.width, self._alignment) - row * call.width
            after = (row + 1) * call.width & (self._alignment - 1)
            is_last = block == cluster.blocks - 1
            self.edge = jnp.where(block == 0, before, jnp.where(is_last, after, 0))
        share = before + block * cluster.span
        self._start = jnp.minimum(share, call.width - after - cluster.span)
        self.repeated = share - self._start

    def _offset(self, name: str, column: int | jax.Array) -> int | jax.Array:
        call, layout = self._call, Layout(self._call)
        if name in call.results or call.is_full_size(name):
            return self.row * call.width + column
        if self._is_ragged:  # A weight has a copy for each way in which a row can start.
            return (self.row & (self._alignment - 1)) * call.width + column
        strides = layout.strides(call.operands[name].shape)
        return layout.offset(self.row, sorted(layout.along + layout.apart), strides) + column

    # Mosaic annotates its copies and barriers with private types, which `jax.Ref` does not match.
    def _global(self, name: str, column: int | jax.Array, length: int) -> Any:
        return self.arrays[name].at[pl.ds(self._offset(name, self._start + column), length)]

    def _edge_offset(self, name: str, number: int | jax.Array) -> int | jax.Array:
        column = jnp.where(self.block == 0, number, self._call.width - 1 - number)
        return self._offset(name, column)

    def _request(
        self, names: Sequence[str], column: int | jax.Array, length: int, barrier: Any
    ) -> None:
        for name in names:
            source, target = self._global(name, column, length), self.shared[name]
            plgpu.copy_gmem_to_smem(
                source, target.at[pl.ds(column, length)], barrier, oob_mode=_IN_BOUNDS
            )

    def _load_edge(self, names: Sequence[str]) -> None:
        """Load as many columns as an edge can have, all at once. Those past `edge` go unused."""
        places = [
            (name, n) for name in names for n in range(self._alignment - 1) if self._is_ragged
        ]
        values = [self.arrays[name][self._edge_offset(name, n)] for name, n in places]
        for (name, number), value in zip(places, values, strict=True):
            self.shared[name][self.cluster.span + number] = value

    def fetch(self, names: Sequence[str], arrived: jax.Ref) -> None:
        """Ask for operands. With a barrier for each chunk, work begins before all are in."""

        def request(number: int | jax.Array, length: int) -> None:
            self._request(names, number * self.cluster.chunk, length, arrived.at[number])

        for_each_chunk(self.cluster, request)
        self._load_edge(names)

    def fetch_and_wait(self, names: Sequence[str], arrived: Any) -> None:
        self._request(names, 0, self.cluster.span, arrived)
        self._load_edge(names)
        plgpu.barrier_wait(arrived)

    def prefetch(self, names: Sequence[str]) -> None:
        for name in names:
            prefetch(self._global(name, 0, self.cluster.span))

    def send_chunk(self, names: Sequence[str], number: int | jax.Array, length: int) -> None:
        """Start to store a chunk. A column that two blocks hold is stored twice, alike."""
        column = number * self.cluster.chunk
        plgpu.commit_smem()
        for name in names:
            source = self.shared[name].at[pl.ds(column, length)]
            plgpu.copy_smem_to_gmem(source, self._global(name, column, length))

    def finish(self, names: Sequence[str]) -> None:
        """Store the edge, and wait until the copy engine has read shared memory."""

        def send_edge(number: int | jax.Array) -> None:
            for name in names:
                value = self.shared[name][self.cluster.span + number]
                self.arrays[name][self._edge_offset(name, number)] = value

        if self._is_ragged:
            pl.loop(0, self.edge)(send_edge)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
