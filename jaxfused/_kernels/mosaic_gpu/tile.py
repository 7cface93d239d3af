"""One block's piece of a row, with the reductions and stores that `programs` are written in."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir.dialects import nvvm

from jaxfused._kernels.call import Arrays, Call
from jaxfused._kernels.mosaic_gpu.tiling import VECTOR, Cluster
from jaxfused._kernels.tiles.tile import LOWEST, total
from jaxfused._kernels.tiles.tiling import ceil_div

BLOCK_AXIS = "block"


# The hardware's cluster barrier. `plgpu.ClusterBarrier` does not make one block's writes to its
# shared memory visible to the others, and gives wrong sums here.
@plgpu.inline_mgpu()
def _arrive(_: Any) -> None:
    nvvm.cluster_arrive()


@plgpu.inline_mgpu()
def _wait(_: Any) -> None:
    nvvm.cluster_wait()


def exp_is_cheap(call: Call) -> bool:
    return call.main.dtype.itemsize == 2 or call.options.get("approximate", False)


def chunk_layout(cluster: Cluster) -> Any:
    return plgpu.Layout.WG_STRIDED((cluster.chunk,), vec_size=VECTOR)


def chunk_count(cluster: Cluster) -> int:
    return ceil_div(cluster.piece, cluster.chunk)


def chunk_start(cluster: Cluster, number: Any) -> Any:
    """The last chunk starts early enough to end with the piece, so no access needs a mask."""
    least = min if isinstance(number, int) else jnp.minimum
    return least(number * cluster.chunk, cluster.piece - cluster.chunk)


class _Chunk:
    def __init__(self, tile: "ClusterTile", number: Any) -> None:
        self.tile, self.number, self._loaded = tile, number, {}  # type: ignore[var-annotated]
        self.columns = pl.ds(chunk_start(tile.cluster, number), tile.cluster.chunk)

    def load(self, name: str, fill: Any = None) -> jax.Array:
        if name not in self._loaded:
            ref, layout = self.tile.pieces[name].at[self.columns], chunk_layout(self.tile.cluster)
            self._loaded[name] = plgpu.load(ref, layout=layout, optimized=False).astype(jnp.float32)
        return self._loaded[name]


class ClusterTile:
    def __init__(
        self, call: Call, cluster: Cluster, pieces: dict[str, Any], mailbox: Any, repeated: Any
    ) -> None:
        """`pieces` has this block's columns of each array. The block before has `repeated` too."""
        self.call, self.cluster, self.width = call, cluster, call.width
        self.pieces, self._mailbox, self._repeated = pieces, mailbox, repeated

    def has(self, name: str) -> bool:
        return name in self.call.arrays

    def exp(self, x: jax.Array, cheap: bool) -> jax.Array:
        return jnp.exp2(x * math.log2(math.e)) if exp_is_cheap(self.call) else jnp.exp(x)

    def _piece_sums(self, terms: Callable[[_Chunk], Sequence[jax.Array]]) -> list[jax.Array]:
        """Sums in which a column that two chunks or two blocks cover counts once."""
        cluster, last = self.cluster, chunk_count(self.cluster) - 1
        lanes = plgpu.broadcasted_iota(jnp.int32, (cluster.chunk,), 0, layout=chunk_layout(cluster))

        def from_lane(first: Any, number: int) -> list[jax.Array]:
            return [jnp.where(lanes >= first, term, 0.0) for term in terms(_Chunk(self, number))]

        def add(number: Any, sums: list[jax.Array]) -> list[jax.Array]:
            return list(map(jnp.add, sums, terms(_Chunk(self, number))))

        sums = from_lane(self._repeated, 0)
        if last > 1:
            sums = lax.fori_loop(1, last, add, sums)
        if last:
            sums = list(map(jnp.add, sums, from_lane(-cluster.piece % cluster.chunk, last)))
        return [values.sum() for values in sums]

    def _exchange(self, statistics: Sequence[jax.Array]) -> list[Sequence[jax.Array]]:
        """For each statistic, every block's value, in the same order in all blocks."""
        if self.cluster.blocks == 1:
            return [[value] for value in statistics]
        for slot, value in enumerate(statistics):
            self._mailbox[slot] = value
        _arrive()
        _wait()
        peers = [
            plgpu.cluster_ref(self._mailbox, {BLOCK_AXIS: jnp.int32(block)})
            for block in range(self.cluster.blocks)
        ]
        gathered: Any = [[peer[slot] for peer in peers] for slot in range(len(statistics))]
        _arrive()
        return gathered

    def finish(self) -> None:
        """No block may exit, or reuse its mailbox, while a peer can still read it."""
        if self.cluster.blocks > 1:
            _wait()

    def sums(self, terms: Callable[[_Chunk], Sequence[jax.Array]]) -> list[jax.Array]:
        return [total(values) for values in self._exchange(self._piece_sums(terms))]

    def exp_sums(self, logits: Callable[[_Chunk], jax.Array], *, cheap: bool) -> list[jax.Array]:
        def raise_peaks(number: Any, peaks: jax.Array) -> jax.Array:
            return jnp.maximum(peaks, logits(_Chunk(self, number)))

        peaks = lax.fori_loop(1, chunk_count(self.cluster), raise_peaks, logits(_Chunk(self, 0)))
        own = jnp.maximum(peaks.max(), LOWEST)
        [mass] = self._piece_sums(lambda chunk: [self.exp(logits(chunk) - own, cheap)])
        owns, masses = self._exchange([own, mass])
        peak = functools.reduce(jnp.maximum, owns)
        rescaled = (m * self.exp(p - peak, cheap) for p, m in zip(owns, masses, strict=True))
        return [peak, total(rescaled)]

    def store(self, results: Callable[[_Chunk], Arrays]) -> None:
        """A column that two chunks or two blocks cover is stored twice, with the same value."""

        @pl.loop(0, chunk_count(self.cluster))
        def _(number: Any) -> None:
            chunk = _Chunk(self, number)
            for name, values in results(chunk).items():
                if name in self.call.sums:
                    own_slot = self.pieces[name].at[number]
                    own_slot[...] = plgpu.load(own_slot, layout=chunk_layout(self.cluster)) + values
                elif self.has(name):
                    self.pieces[name][chunk.columns] = values.astype(self.call.results[name].dtype)
