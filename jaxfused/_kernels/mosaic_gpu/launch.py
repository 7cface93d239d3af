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
from jaxfused._kernels.mosaic_gpu.tiling import Cluster, buffer_of

_IN_BOUNDS = plgpu.OOBFillMode.PROMISE_IN_BOUNDS


def launch(
    call: Call, operands: Arrays, body: Callable[..., None], cluster: Cluster, interpret: Any = None
) -> Arrays:
    width, piece, homes = call.width, cluster.piece, buffer_of(call)
    types = {
        name: jax.ShapeDtypeStruct(
            (cluster.parts if name in call.sums else call.rows, width), r.dtype
        )
        for name, r in call.results.items()
    }

    def kernel(*refs: Any, buffers: dict[str, Any], mail: Any, arrived: Any) -> None:
        arrays = dict(zip([*operands, *types], refs, strict=True))
        shared = {name: buffers[home] for name, home in homes.items()}
        part = lax.axis_index("part")
        share = piece * lax.axis_index(BLOCK_AXIS) if cluster.blocks > 1 else jnp.int32(0)
        start = jnp.minimum(share, width - piece)
        mailbox = Mailbox(*mail)

        def piece_of(name: str, row: Any) -> Any:
            return arrays[name].at[row if arrays[name].shape[0] > 1 else 0, pl.ds(start, piece)]

        def take(turn: Any) -> None:
            row = part + turn * cluster.parts

            def request(number: Any, length: int) -> None:
                columns = pl.ds(number * cluster.chunk, length)
                for name in operands:
                    source, target = piece_of(name, row).at[columns], shared[name].at[columns]
                    plgpu.copy_gmem_to_smem(source, target, arrived.at[number], oob_mode=_IN_BOUNDS)

            # A barrier for each chunk lets the first pass begin while the rest is on its way.
            tiles.for_each_chunk(cluster, request)
            results = {name: piece_of(name, row) for name in types}
            exchange = functools.partial(mailbox.exchange, turn)
            body(
                tiles.ClusterTile(call, cluster, shared, results, exchange, arrived, share - start)
            )
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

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
        plgpu.copy_smem_to_gmem(shared[summed].at[:piece], piece_of(summed, part))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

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
    )(*(array.reshape(-1, width) for array in operands.values()))
    results = dict(zip(types, outputs, strict=True))
    return results | {name: results[name].sum(0) for name in call.sums}
