"""A `Tile` on a cluster: one block's span of a row, in shared memory."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxfused._kernels.call import Arrays, RowCall, Unusable
from jaxfused._kernels.language import LOWEST, MaskedOperand
from jaxfused._kernels.mosaic_gpu.span import Span, for_each_chunk
from jaxfused._kernels.mosaic_gpu.tiling import Cluster
from jaxfused._kernels.row import widen
from jaxfused._kernels.tiles.tile import total
from jaxfused._kernels.types import Index

Terms = Callable[["_Chunk"], Sequence[jax.Array]]
# Takes this block's statistics, and gives every block's value of each.
Share = Callable[[Sequence[jax.Array]], list[list[jax.Array]]]


def exp_is_cheap(call: RowCall) -> bool:
    return call.main.dtype.itemsize == 2 or call.options.get("approximate", False)


def chunk_layout(call: RowCall, cluster: Cluster) -> Any:
    return plgpu.Layout.WG_STRIDED((cluster.chunk,), vec_size=16 // call.main.dtype.itemsize)


class _Chunk:
    """Some columns of a span. Past the span's end they hold anything, which reductions mask."""

    def __init__(self, tile: "ClusterTile", number: Index) -> None:
        self._tile = tile
        self._slice = pl.ds(number * tile.cluster.chunk, tile.cluster.chunk)
        self._loaded: Arrays = {}

    def load(self, name: str, fill: float = 0) -> jax.Array:
        if name in self._tile.overwritten:
            raise Unusable(f"the kernel loads {name} after a cluster has overwritten it")
        return self.read(name)

    def read(self, name: str) -> jax.Array:
        """What the shared memory of operand `name` holds now."""
        if name not in self._loaded:
            ref = self._tile.shared[name].at[self._slice]
            values = plgpu.load(ref, layout=self._tile.layout)  # type: ignore[call-arg]  # JAX 0.10
            self._loaded[name] = widen(values)
        return self._loaded[name]

    def put(self, name: str, values: jax.Array) -> None:
        ref = self._tile.shared[name]
        ref[self._slice] = values.astype(ref.dtype)


class ClusterTile:
    """One block's span of a row. Its reductions cover the spans of all the cluster's blocks."""

    def __init__(self, call: RowCall, span: Span, exchange: Share, arrived: jax.Ref) -> None:
        self.call, self.cluster, self.width = call, span.cluster, call.width
        self.shared, self.layout = span.shared, chunk_layout(call, span.cluster)
        self._span, self._exchange = span, exchange
        # Each chunk's barrier, until the first pass has waited on them.
        self._arrived: jax.Ref | None = arrived
        # Operands whose shared memory now holds masked logits or, for None, a result.
        self.overwritten: dict[str, MaskedOperand | None] = {}
        # For each result that is summed over rows, this row's terms, chunk by chunk.
        self.summands: dict[str, list[jax.Array]] = {}

    def has(self, name: str) -> bool:
        return name in self.call.arrays

    def load(self, name: str) -> jax.Array:
        return self._span.arrays[name][self._span.row]

    def store_per_row(self, **results: jax.Array) -> None:
        @pl.when(self._span.block == 0)
        def _() -> None:
            for name in filter(self.has, results):
                self._span.arrays[name][self._span.row] = results[name]

    def exp(self, x: jax.Array, cheap: bool = False) -> jax.Array:
        return jnp.exp2(x * math.log2(math.e)) if exp_is_cheap(self.call) else jnp.exp(x)

    def exp2(self, x: jax.Array) -> jax.Array:
        return jnp.exp2(x)

    def log2(self, x: jax.Array) -> jax.Array:
        return jnp.log(x) * math.log2(math.e)

    def _fold(
        self, combine: Callable[[jax.Array, jax.Array], jax.Array], terms: Terms, neutral: float
    ) -> list[jax.Array]:
        """Combine each term's chunks lane by lane, over the columns that are this block's own."""
        cluster, last = self.cluster, self.cluster.chunks - 1
        lanes = plgpu.broadcasted_iota(jnp.int32, (cluster.chunk,), 0, layout=self.layout)
        arrived, self._arrived = self._arrived, None

        def terms_at(number: Index) -> Sequence[jax.Array]:
            if arrived is not None:
                plgpu.barrier_wait(arrived.at[number])
            return terms(_Chunk(self, number))

        def masked(number: int, own: jax.Array | None) -> list[jax.Array]:
            return [t if own is None else jnp.where(own, t, neutral) for t in terms_at(number)]

        def step(number: Index, state: list[jax.Array]) -> list[jax.Array]:
            return list(map(combine, state, terms_at(number)))

        overlaps = cluster.span * cluster.blocks != self.width
        state = masked(0, lanes >= self._span.repeated if overlaps else None)
        state = lax.fori_loop(1, last, step, state)
        held = cluster.tail + self._span.edge
        tail = masked(last, lanes < held if cluster.tail < cluster.chunk else None)
        return list(map(combine, state, tail))

    def _span_sums(self, terms: Terms) -> list[jax.Array]:
        return [lanes.sum() for lanes in self._fold(jnp.add, terms, 0.0)]

    def sums(self, terms: Terms) -> list[jax.Array]:
        return [total(values) for values in self._exchange(self._span_sums(terms))]

    def exp_sums(
        self, logits: Callable[[_Chunk], jax.Array], *, cheap: bool = False
    ) -> list[jax.Array]:
        def first_pass(chunk: _Chunk) -> list[jax.Array]:
            if not isinstance(logits, MaskedOperand):
                return [logits(chunk)]
            # These logits are exact in the operand's dtype, which may compare two at a time.
            values = logits(chunk).astype(self.call.operands[logits.name].dtype)
            if logits.where is not None:
                chunk.put(logits.name, values)  # Later passes then need not apply the mask.
            return [values]

        [peaks] = self._fold(jnp.maximum, first_pass, -jnp.inf)
        if isinstance(logits, MaskedOperand) and logits.where is not None:
            self.overwritten[logits.name] = logits
        own_peak = jnp.maximum(peaks.astype(jnp.float32).max(), LOWEST)
        [own_mass] = self._span_sums(
            lambda chunk: [self.exp(self.recall(logits, chunk) - own_peak, cheap)]
        )
        block_peaks, block_masses = self._exchange([own_peak, own_mass])
        peak = functools.reduce(jnp.maximum, block_peaks)
        blocks = zip(block_peaks, block_masses, strict=True)
        return [peak, total(mass * self.exp(own - peak, cheap) for own, mass in blocks)]

    def paired_sums(self, first: str, second: str, scale: float) -> list[jax.Array]:
        def unwidened(chunk: _Chunk) -> list[jax.Array]:
            return [chunk.load(n).astype(self.call.operands[n].dtype) for n in (first, second)]

        lanes = self._fold(jnp.maximum, unwidened, -jnp.inf)
        own_peaks = [jnp.maximum(peaks.astype(jnp.float32).max(), LOWEST) for peaks in lanes]

        def masses(chunk: _Chunk) -> list[jax.Array]:
            named = zip((first, second), own_peaks, strict=True)
            return [self.exp2((chunk.load(name) - peak) * scale) for name, peak in named]

        shared = self._exchange([*own_peaks, *self._span_sums(masses)])
        peaks = [functools.reduce(jnp.maximum, of_blocks) for of_blocks in shared[:2]]

        def of_row(which: int) -> jax.Array:
            blocks = zip(shared[which], shared[2 + which], strict=True)
            return total(mass * self.exp2((own - peaks[which]) * scale) for own, mass in blocks)

        return [*peaks, of_row(0), of_row(1)]

    def recall(self, logits: Callable[[_Chunk], jax.Array], chunk: _Chunk) -> jax.Array:
        if isinstance(logits, MaskedOperand) and self.overwritten.get(logits.name) == logits:
            return chunk.read(logits.name)
        return logits(chunk)

    def store(self, results: Callable[[_Chunk], Arrays]) -> None:
        """Store through the copy engine, since Mosaic's own stores may not be vectorised."""

        def store_chunk(number: int | jax.Array, length: int) -> None:
            chunk = _Chunk(self, number)
            named = {name: values for name, values in results(chunk).items() if self.has(name)}
            for name in self.call.sums.names:
                self.summands.setdefault(name, []).append(named.pop(name))
            for name, values in named.items():
                chunk.put(name, values)
            self._span.send_chunk(list(named), number, length)

        for_each_chunk(self.cluster, store_chunk, unrolled=bool(self.call.sums.names))
        for name in self.call.operands:
            buffer = self.shared.get(name)
            if buffer is not None and any(self.shared.get(r) is buffer for r in self.call.results):
                self.overwritten[name] = None
