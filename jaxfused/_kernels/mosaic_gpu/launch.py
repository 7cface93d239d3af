"""Launches a row kernel with one cluster a row. Each row is read from memory once."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxfused._kernels.call import Arrays, Call
from jaxfused._kernels.mosaic_gpu import tile as tiles
from jaxfused._kernels.mosaic_gpu.tiling import Cluster, held_operands


def launch(
    call: Call, operands: Arrays, body: Callable[..., None], cluster: Cluster, interpret: Any = None
) -> Arrays:
    width, piece, held = call.width, cluster.piece, held_operands(call)
    count, layout = tiles.chunk_count(cluster), tiles.chunk_layout(cluster)
    types = {
        name: jax.ShapeDtypeStruct(
            (cluster.parts if name in call.sums else call.rows, width), r.dtype
        )
        for name, r in call.results.items()
    }

    def kernel(*refs: Any, shared: dict[str, Any], mailbox: Any, arrived: Any) -> None:
        arrays = dict(zip([*operands, *types], refs, strict=True))
        part = lax.axis_index("part")
        share = piece * lax.axis_index(tiles.BLOCK_AXIS) if cluster.blocks > 1 else jnp.int32(0)
        start = jnp.minimum(share, width - piece)

        def piece_of(name: str, row: Any) -> Any:
            return arrays[name].at[row if arrays[name].shape[0] > 1 else 0, pl.ds(start, piece)]

        def take(row: Any) -> None:
            for name in held:
                in_bounds = plgpu.OOBFillMode.PROMISE_IN_BOUNDS
                plgpu.copy_gmem_to_smem(
                    piece_of(name, row), shared[name], arrived, oob_mode=in_bounds
                )
            plgpu.barrier_wait(arrived)
            pieces = {name: piece_of(name, row) for name in arrays} | shared
            tile = tiles.ClusterTile(call, cluster, pieces, mailbox, share - start)
            body(tile)
            tile.finish()

        if not call.sums:
            return take(part)

        [summed] = call.sums

        @pl.loop(0, count)
        def _(number: Any) -> None:
            shared[summed][number] = plgpu.layout_cast(
                jnp.zeros(cluster.chunk, jnp.float32), layout
            )

        @pl.loop(0, lax.div(call.rows - part + cluster.parts - 1, cluster.parts))
        def _(turn: Any) -> None:
            take(part + turn * cluster.parts)
            plgpu.commit_smem()  # Every thread is done with this row before the next one lands.

        @pl.loop(0, count)
        def _(number: Any) -> None:
            columns = pl.ds(tiles.chunk_start(cluster, number), cluster.chunk)
            piece_of(summed, part)[columns] = plgpu.load(shared[summed].at[number], layout=layout)

    shared = {name: plgpu.SMEM((piece,), operands[name].dtype) for name in held}
    shared |= {name: plgpu.SMEM((count, cluster.chunk), jnp.float32) for name in call.sums}
    clustered = {"cluster": (cluster.blocks,), "cluster_names": (tiles.BLOCK_AXIS,)}
    outputs = plgpu.kernel(
        kernel,
        kernel_name=f"jaxfused_{call.op}_cluster",
        out_type=list(types.values()),
        grid=(cluster.parts,),
        grid_names=("part",),
        scratch_types={
            "shared": shared,
            "mailbox": plgpu.SMEM((4,), jnp.float32),
            "arrived": plgpu.Barrier(num_arrivals=len(held)),
        },
        compiler_params=plgpu.CompilerParams(
            approx_math=tiles.exp_is_cheap(call), lowering_semantics=plgpu.LoweringSemantics.Lane
        ),
        interpret=interpret,
        **(clustered if cluster.blocks > 1 else {}),
    )(*(array.reshape(-1, width) for array in operands.values()))
    results = dict(zip(types, outputs, strict=True))
    return results | {name: results[name].sum(0) for name in call.sums}
