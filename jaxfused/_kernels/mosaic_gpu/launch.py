"""Launches a row kernel on clusters, a row at a time. Each row is read from memory once."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxfused._kernels.call import Arrays, Call
from jaxfused._kernels.mosaic_gpu import tile as tiles
from jaxfused._kernels.mosaic_gpu.mailbox import BLOCK_AXIS, Mailbox, scratch_types
from jaxfused._kernels.mosaic_gpu.piece import Piece, for_each_chunk
from jaxfused._kernels.mosaic_gpu.tiling import Cluster, buffer_of


def launch(
    call: Call, operands: Arrays, body: Callable[..., None], cluster: Cluster, interpret: Any = None
) -> Arrays:
    homes = buffer_of(call)
    types = {
        name: jax.ShapeDtypeStruct(
            ((cluster.parts if name in call.sums else call.rows) * call.width,), r.dtype
        )
        for name, r in call.results.items()
    }

    def kernel(*refs: Any, buffers: dict[str, Any], mail: Any, arrived: Any) -> None:
        arrays = dict(zip([*operands, *types], refs, strict=True))
        shared = {name: buffers[home] for name, home in homes.items()}
        part = lax.axis_index("part")
        block = lax.axis_index(BLOCK_AXIS) if cluster.blocks > 1 else jnp.int32(0)
        mailbox = Mailbox(*mail)

        def take(turn: Any) -> None:
            piece = Piece(call, cluster, arrays, shared, part + turn * cluster.parts, block)
            piece.fetch(arrived)
            body(tiles.ClusterTile(call, piece, functools.partial(mailbox.exchange, turn), arrived))
            piece.finish()

        if not call.sums:
            return take(0)

        [summed] = call.sums
        zeros = jnp.zeros(cluster.chunk, jnp.float32)

        @pl.loop(0, cluster.chunks)
        def _(number: Any) -> None:
            columns = pl.ds(number * cluster.chunk, cluster.chunk)
            shared[summed][columns] = plgpu.layout_cast(zeros, tiles.chunk_layout(call, cluster))

        turns = lax.div(call.rows - part + cluster.parts - 1, cluster.parts)
        pl.loop(0, turns)(take)
        sums = Piece(call, cluster, arrays, shared, part, block)
        for_each_chunk(cluster, functools.partial(sums.send_chunk, [summed]))
        sums.finish()

    length = cluster.chunks * cluster.chunk
    buffers = {home: plgpu.SMEM((length,), call.arrays[home].dtype) for home in homes.values()}
    clustered: Any = {"cluster": (cluster.blocks,), "cluster_names": (BLOCK_AXIS,)}
    outputs = plgpu.kernel(
        kernel,
        kernel_name=f"jaxfused_{call.op}_cluster",
        out_type=list(types.values()),
        grid=(cluster.parts,),
        grid_names=("part",),
        scratch_types={
            "buffers": buffers,
            "mail": scratch_types(cluster.blocks),
            "arrived": plgpu.Barrier(num_arrivals=len(operands), num_barriers=cluster.chunks),
        },
        compiler_params=plgpu.CompilerParams(
            approx_math=tiles.exp_is_cheap(call),
            lowering_semantics=plgpu.LoweringSemantics.Lane,
        ),
        interpret=interpret,
        **(clustered if cluster.blocks > 1 else {}),
    )(*(array.reshape(-1) for array in operands.values()))
    results = dict(zip(types, outputs, strict=True))
    return results | {name: results[name].reshape(cluster.parts, -1).sum(0) for name in call.sums}
