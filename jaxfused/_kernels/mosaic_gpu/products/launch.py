"""Launches a product, and gives each of a program's three warpgroups its role."""

import functools
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxfused._kernels.call import Arrays, Call, Types
from jaxfused._kernels.matrices.product import (
    Multiplied,
    OuterProduct,
    Product,
)
from jaxfused._kernels.mosaic_gpu import assembly
from jaxfused._kernels.mosaic_gpu.assembly import Memory
from jaxfused._kernels.mosaic_gpu.products import plan as plans
from jaxfused._kernels.mosaic_gpu.products import schedule
from jaxfused._kernels.mosaic_gpu.products.consumer import Consumer
from jaxfused._kernels.mosaic_gpu.products.loading import Loader, all_threads_copy
from jaxfused._kernels.mosaic_gpu.products.plan import (
    BOX,
    CLUSTER,
    MULTIPLYING_WARPS,
    STAGING_BOXES,
    Plan,
)
from jaxfused._kernels.mosaic_gpu.products.ring import Ring
from jaxfused._kernels.mosaic_gpu.products.rows import WARP_ROWS
from jaxfused._kernels.mosaic_gpu.products.schedule import Schedule, Work
from jaxfused._kernels.tiles.tiling import ceil_div

# One thread from each of the three warpgroups may have this many registers in all.
_REGISTERS = 504


def multiply(call: Call, product: Product, operands: Arrays) -> Multiplied:
    """Plan a product, list its blocks and launch it. This is the entry to this folder."""
    plan, operands = plans.for_product(call, product), dict(operands)
    if isinstance(product, OuterProduct):
        groups, height, width = product.out.shape
        blocks = schedule.for_outer(
            plan, operands.pop("edges"), height, width, len(product.right_of_result)
        )
        out = jax.ShapeDtypeStruct((groups * height, width), product.out.dtype)
        results = _launch(
            call, product, plan, blocks, operands, dict.fromkeys(product.right_of_result, out)
        )
        results = {name: array.reshape(product.out.shape) for name, array in results.items()}
        return Multiplied(results, plan.columns)

    rows, block_columns = product.rows(call.operands), plan.columns // product.totals
    edges = operands.pop("edges", jnp.array([0, rows], jnp.int32))
    matrices = operands.pop("matrices", jnp.arange(edges.size - 1, dtype=jnp.int32))
    if (right := operands[product.terms[0].rights[0].name]).ndim == 3:
        matrices = jnp.where((matrices >= 0) & (matrices < right.shape[0]), matrices, -1)
    length = sum(ceil_div(operands[term.left].shape[1], BOX) * BOX for term in product.terms)
    across = ceil_div(product.columns, block_columns)
    blocks = schedule.for_rows(plan, edges, matrices, rows, across, length)
    results = _launch(
        call, product, plan, blocks, operands, product.all_results(rows, block_columns)
    )
    return Multiplied(results, block_columns)


def _launch(
    call: Call, product: Product, plan: Plan, blocks: Schedule, operands: Arrays, results: Types
) -> Arrays:
    operands = operands | blocks._asdict()
    clusters = min(call.card.multiprocessors // CLUSTER, blocks.table.shape[0])
    names, dtype = [*operands, *results], call.main.dtype

    # With 40 registers, a loader would spill if it held two steps' tokens, or the epilogue's rows.
    loading_registers = 56 if isinstance(product, OuterProduct) or product.loads else 40
    # A stage is full once the warp that starts the copy engine has arrived, and with it each of the
    # loader's 128 threads if they copy too.
    arrivals = 129 if all_threads_copy(product) else 1

    def kernel(*refs: jax.Ref, stages: jax.Ref, staging: jax.Ref, barriers: jax.Ref) -> None:
        arrays = {
            name: Memory(ref, is_read_only=name in operands)
            for name, ref in zip(names, refs, strict=True)
        }
        ring = Ring(plan, stages, barriers, arrivals)
        over_work = functools.partial(_over_work, arrays, ring, clusters)
        warpgroup = lax.axis_index("warpgroup")

        def as_loader() -> None:
            plgpu.set_max_registers(loading_registers, action="decrease")
            loaders = [Loader(product, own, ring) for own in _array_sets(arrays)]
            loaders[0].run(lambda: over_work([loader.load for loader in loaders]))

        def as_consumer() -> None:
            plgpu.set_max_registers((_REGISTERS - loading_registers) // 2, action="increase")
            consumers = [
                Consumer(call, product, own, ring, staging, warpgroup)
                for own in _array_sets(arrays)
            ]
            over_work([consumer.take for consumer in consumers])
            assembly.run("cp.async.bulk.wait_group 0;")

        lax.cond(warpgroup == 2, as_loader, as_consumer)

    # A box on its way out holds a result, whose 16-bit dtype may differ from the factors'.
    narrow = [result.dtype for result in results.values() if result.dtype.itemsize == 2]
    staging_shape = MULTIPLYING_WARPS, STAGING_BOXES, WARP_ROWS, BOX
    found = plgpu.kernel(
        kernel,
        kernel_name=f"jaxfused_{call.op}_{product.name}",
        out_type=list(results.values()),
        grid=(clusters,),
        grid_names=("cluster",),
        cluster=(CLUSTER,),
        cluster_names=("rank",),
        num_threads=3,
        thread_name="warpgroup",
        scratch_types={
            "stages": plgpu.SMEM((plan.stages, plan.rows + plan.columns, BOX), dtype),
            "staging": plgpu.SMEM(staging_shape, narrow[0] if narrow else dtype),
            "barriers": plgpu.SMEM((Ring.barrier_count(plan), 2), jnp.int32),
        },
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane,
            unsafe_no_auto_barriers=True,
            reduction_scratch_bytes=0,
        ),
    )(*operands.values())
    return dict(zip(results, found, strict=True))


def _array_sets(arrays: dict[str, Memory]) -> list[dict[str, Memory]]:
    """One set of arrays for each right factor.

    The copy engine cannot choose an array at run time, so each set gets its own code.
    """
    if "other_out" not in arrays:
        return [arrays]
    return [arrays, arrays | {"right": arrays["other_right"], "out": arrays["other_out"]}]


def _over_work(
    arrays: Mapping[str, Memory],
    ring: Ring,
    clusters: int,
    handlers: Sequence[Callable[[Work, jax.Array, jax.Array], None]],
) -> jax.Array:
    """Call the handler of each of this program's blocks, and return the number of steps.

    `work.right_index` picks the handler, which gets the block, its first step and its number.
    """
    table, cluster = arrays["table"].ref, lax.axis_index("cluster")
    rank = lax.axis_index("rank")

    def read(number: jax.Array) -> Work:
        item = jnp.minimum(schedule.item_of(cluster, number, clusters), table.shape[0] - 1)
        return Work(*(table[item, rank, field] for field in range(len(Work._fields))))

    def turn(number: jax.Array, state: tuple[Work, jax.Array]) -> tuple[Work, jax.Array]:
        work, step = state
        following = read(number + 1)  # It arrives while this block is worked on.
        lax.switch(
            work.right_index, [functools.partial(own, work, step, number) for own in handlers]
        )
        return following, step + ring.block_steps(work.length)

    turns, zero = schedule.turn_count(cluster, arrays["items"].ref[0], clusters), jnp.int32(0)
    return lax.fori_loop(0, turns, turn, (read(zero), zero))[1]
