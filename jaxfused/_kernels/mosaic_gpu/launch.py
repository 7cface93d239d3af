"""Launches a row kernel on clusters, a row at a time. Each row is read from memory once."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxfused._kernels.call import Arrays, RowCall
from jaxfused._kernels.mosaic_gpu import tiling
from jaxfused._kernels.mosaic_gpu.exchange import BLOCK_AXIS, Exchange, scratch_types
from jaxfused._kernels.mosaic_gpu.operands import as_bytes
from jaxfused._kernels.mosaic_gpu.span import Refs, Span, for_each_chunk
from jaxfused._kernels.mosaic_gpu.tile import ClusterTile, chunk_layout, exp_is_cheap
from jaxfused._kernels.mosaic_gpu.tiling import Cluster
from jaxfused._kernels.types import Index

# For each result that is summed over rows, the sums so far, chunk by chunk.
_Totals = dict[str, list[jax.Array]]


def launch(call: RowCall, operands: Arrays, cluster: Cluster, interpret: Any = None) -> Arrays:
    """Run the call's `cluster_body`. `interpret` takes the settings of Mosaic's interpreter."""
    buffer_of, sums = tiling.buffer_of(call), call.sums.names
    persistent = cluster.count < call.rows
    operands = {name: _flat(call, name, array) for name, array in operands.items()}
    types = {
        name: jax.ShapeDtypeStruct((r.size * (cluster.count if name in sums else 1),), r.dtype)
        for name, r in call.results.items()
    }
    # A persistent cluster keeps these in shared memory for all its rows.
    weights = [n for n in buffer_of if persistent and call.arrays[n].size == call.width]
    streamed = [name for name in operands if name in buffer_of and name not in weights]
    stored = [name for name in types if name in buffer_of]

    def buffers_for(*names: str) -> dict[str, pl.MemoryRef]:
        length, typed = cluster.chunks * cluster.chunk, operands | types
        return {name: plgpu.SMEM((length,), typed[name].dtype) for name in names}

    def kernel(
        *refs: jax.Ref, slots: Sequence[jax.Ref], arrived: jax.Ref, weights_arrived: jax.Ref
    ) -> None:
        arrays = dict(zip([*operands, *types], refs, strict=True))
        own = lax.axis_index("cluster")
        block = lax.axis_index(BLOCK_AXIS) if cluster.blocks > 1 else jnp.int32(0)
        exchange = Exchange(*slots)

        def over_rows(buffers: Refs) -> _Totals:
            shared = {name: buffers[buffer] for name, buffer in buffer_of.items()}
            span_of = functools.partial(Span, call, cluster, arrays, shared, block)

            def iterate(iteration: Index, totals: _Totals) -> _Totals:
                row = own + iteration * cluster.count
                span = span_of(row)
                span.fetch(streamed, arrived)
                if cluster.prefetches:
                    span_of(jnp.minimum(row + cluster.count, call.rows - 1)).prefetch(streamed)
                tile = ClusterTile(call, span, functools.partial(exchange, iteration), arrived)
                call.kernels.cluster_body(tile, **call.options)
                span.finish(stored)
                return jax.tree.map(jnp.add, totals, tile.summands)

            if weights:
                span_of(own).fetch_and_wait(weights, weights_arrived)
            zeros = jnp.zeros(cluster.chunk, jnp.float32)
            zeros = plgpu.layout_cast(zeros, chunk_layout(call, cluster))
            totals = dict.fromkeys(sums, [zeros] * cluster.chunks)
            if not persistent:
                return iterate(0, totals)
            rows = lax.div(call.rows - own + cluster.count - 1, cluster.count)
            return lax.fori_loop(0, rows, iterate, totals)

        def send(name: str, chunks: list[jax.Array], shared: Refs) -> None:
            span = Span(call, cluster, arrays, shared, block, own)
            for number, values in enumerate(chunks):
                shared[name][pl.ds(number * cluster.chunk, cluster.chunk)] = values
            for_each_chunk(cluster, functools.partial(span.send_chunk, [name]))
            span.finish([name])

        # Sums stay in registers, and leave through the shared memory that the rows have freed.
        for name, chunks in pl.run_scoped(over_rows, buffers_for(*buffer_of.values())).items():
            pl.run_scoped(functools.partial(send, name, chunks), buffers_for(name))

    clustered: Any = {"cluster": (cluster.blocks,), "cluster_names": (BLOCK_AXIS,)}
    outputs = plgpu.kernel(
        kernel,
        kernel_name=f"jaxfused_{call.op}_cluster",
        out_type=list(types.values()),
        grid=(cluster.count,),
        grid_names=("cluster",),
        scratch_types={
            "slots": scratch_types(cluster.blocks),
            "arrived": plgpu.Barrier(num_arrivals=len(streamed), num_barriers=cluster.chunks),
            "weights_arrived": plgpu.Barrier(num_arrivals=len(weights) or 1),
        },
        compiler_params=plgpu.CompilerParams(
            approx_math=exp_is_cheap(call),
            lowering_semantics=plgpu.LoweringSemantics.Lane,
        ),
        interpret=interpret,
        **(clustered if cluster.blocks > 1 else {}),
    )(*operands.values())
    results = dict(zip(types, outputs, strict=True))
    return results | {name: results[name].reshape(cluster.count, -1).sum(0) for name in sums}


def _flat(call: RowCall, name: str, array: jax.Array) -> jax.Array:
    """An operand as the kernel reads it. A ragged weight gets a copy for each alignment."""
    array = array.reshape(-1)
    if tiling.is_ragged(call) and not (call.is_full_size(name) or call.is_per_row(name)):
        array = jnp.tile(array, tiling.alignment(call))
    return as_bytes(array) if array.dtype == bool else array
