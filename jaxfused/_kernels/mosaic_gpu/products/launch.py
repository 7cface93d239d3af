"""Launches a product, and gives each of a program's three warpgroups its role."""

import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxfused._kernels.call import Arrays, Call, Types
from jaxfused._kernels.matrices.product import Block as AnyBlock
from jaxfused._kernels.matrices.product import (
    Columns,
    Multiplied,
    OuterProduct,
    Product,
    RowProduct,
    Term,
    per_block_type,
)
from jaxfused._kernels.mosaic_gpu import assembly
from jaxfused._kernels.mosaic_gpu.assembly import FRAGMENT_COLUMNS, Memory
from jaxfused._kernels.mosaic_gpu.products import plan as plans
from jaxfused._kernels.mosaic_gpu.products import schedule
from jaxfused._kernels.mosaic_gpu.products.epilogue import Block
from jaxfused._kernels.mosaic_gpu.products.loading import Loader, all_threads_copy
from jaxfused._kernels.mosaic_gpu.products.multiplying import Multiplier
from jaxfused._kernels.mosaic_gpu.products.plan import BOX, MULTIPLYING_WARPS, Plan
from jaxfused._kernels.mosaic_gpu.products.ring import WAIT, Ring, Thread, steps_of
from jaxfused._kernels.mosaic_gpu.products.rows import WARP_ROWS, Mover, rows_from
from jaxfused._kernels.mosaic_gpu.products.schedule import Schedule, Work
from jaxfused._kernels.tiles.tiling import ceil_div

_REGISTERS = 504  # Of three threads, one from each warpgroup.


def multiply(call: Call, product: Product, operands: Arrays) -> Multiplied:
    plan, operands = plans.for_product(call, product), dict(operands)
    if isinstance(product, OuterProduct):
        groups, height, width = product.out.shape
        work = schedule.for_outer(plan, operands.pop("edges"), height, width)
        out = jax.ShapeDtypeStruct((groups * height, width), product.out.dtype)
        results = _launch(call, product, plan, work, operands, {"out": out})
        return Multiplied({"out": results["out"].reshape(product.out.shape)}, plan.columns)

    rows, block_columns = product.rows(call.operands), plan.columns // product.totals
    edges = operands.pop("edges", jnp.array([0, rows], jnp.int32))
    matrices = operands.pop("matrices", jnp.arange(edges.size - 1, dtype=jnp.int32))
    if (right := operands[product.terms[0].rights[0].name]).ndim == 3:
        matrices = jnp.where((matrices >= 0) & (matrices < right.shape[0]), matrices, -1)
    length = sum(ceil_div(operands[term.left].shape[1], BOX) * BOX for term in product.terms)
    across = ceil_div(product.columns, block_columns)
    work = schedule.for_rows(plan, edges, matrices, rows, across, length)
    per_block = dict.fromkeys(product.per_block, per_block_type(product, rows, block_columns))
    results = _launch(call, product, plan, work, operands, {**product.results, **per_block})
    return Multiplied(results, block_columns)


def _launch(
    call: Call, product: Product, plan: Plan, work: Schedule, operands: Arrays, results: Types
) -> Arrays:
    operands = operands | work._asdict()
    clusters = min(call.card.multiprocessors // plan.cluster, work.table.shape[0])
    names, dtype = [*operands, *results], call.main.dtype

    loading_registers = 56 if isinstance(product, OuterProduct) else 40

    def kernel(*refs: jax.Ref, stages: jax.Ref, staging: jax.Ref, barriers: jax.Ref) -> None:
        arrays = {
            name: Memory(ref, is_read_only=name in operands)
            for name, ref in zip(names, refs, strict=True)
        }
        ring = Ring(plan, stages, barriers, arrivals=1 + 128 * all_threads_copy(product))
        over_work = functools.partial(_over_work, plan, arrays, clusters)
        warpgroup = lax.axis_index("warpgroup")

        def load() -> None:
            plgpu.set_max_registers(loading_registers, action="decrease")
            loader = Loader(product, arrays, ring)
            loader.run(lambda load: over_work(lambda work, step, _: load(work, step)))

        def multiply() -> None:
            plgpu.set_max_registers((_REGISTERS - loading_registers) // 2, action="increase")
            over_work(_Consumer(call, product, arrays, ring, staging, warpgroup).take)
            assembly.run("cp.async.bulk.wait_group 0;")

        lax.cond(warpgroup == 2, load, multiply)

    # A box on its way out holds a result, whose 16-bit dtype may differ from the factors'.
    narrow = [result.dtype for result in results.values() if result.dtype.itemsize == 2]
    staging_shape = MULTIPLYING_WARPS, plan.staging, WARP_ROWS, BOX
    found = plgpu.kernel(
        kernel,
        kernel_name=f"jaxfused_{call.op}_{product.name}",
        out_type=list(results.values()),
        grid=(clusters,),
        grid_names=("cluster",),
        cluster=(plan.cluster,),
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


def _over_work(
    plan: Plan,
    arrays: Mapping[str, Memory],
    clusters: int,
    take: Callable[[Work, jax.Array, jax.Array], None],
) -> jax.Array:
    """Give `take` each of this program's blocks, its first step and its number. Count the steps."""
    table, cluster = arrays["table"].ref, lax.axis_index("cluster")
    rank = lax.axis_index("rank") if plan.cluster > 1 else 0

    def read(number: jax.Array | int) -> Work:
        item = jnp.minimum(cluster + number * clusters, table.shape[0] - 1)
        return Work(*(table[item, rank, field] for field in range(len(Work._fields))))

    def turn(number: jax.Array, state: tuple[Work, jax.Array]) -> tuple[Work, jax.Array]:
        work, step = state
        following = read(number + 1)  # It arrives while this block is worked on.
        take(work, step, number)
        return following, step + steps_of(work.length)

    turns = lax.div(arrays["items"].ref[0] - cluster + (clusters - 1), jnp.int32(clusters))
    return lax.fori_loop(0, turns, turn, (read(0), jnp.int32(0)))[1]


def _store(block: AnyBlock) -> None:
    for strip in block.strips():
        strip.store({Columns("out"): strip.totals[0]})


class _Consumer:
    """A warpgroup that multiplies."""

    def __init__(
        self,
        call: Call,
        product: Product,
        arrays: Mapping[str, Memory],
        ring: Ring,
        staging: jax.Ref,
        warpgroup: jax.Array,
    ) -> None:
        self._call, self._arrays, self._ring, self._staging = call, arrays, ring, staging
        self._plan, self._warpgroup, self._thread = ring.plan, warpgroup, Thread.current()
        self._multiplier = Multiplier(product, call.main.dtype, ring, self._thread, warpgroup)
        if isinstance(product, OuterProduct):
            terms = (Term("left", (Columns("right"),)),)
            product = RowProduct(product.name, terms, product.out.shape[2], _store, {})
        self._product = product

    def take(self, work: Work, first_step: jax.Array, number: jax.Array) -> None:
        if not self._plan.ping_pong:
            first = work.first + self._warpgroup * (self._plan.slabs * BOX)
            return self._block(work, first, first_step, number)
        is_own = number & 1 == self._warpgroup
        pl.when(is_own)(lambda: self._block(work, work.first, first_step, number))

    def _block(self, work: Work, first: jax.Array, step: jax.Array, number: jax.Array) -> None:
        plan, product, arrays, lane = self._plan, self._product, self._arrays, self._thread.lane
        mover = Mover(plan, self._staging, self._thread, self._warpgroup)
        across = plan.columns // FRAGMENT_COLUMNS

        # Whatever the epilogue reads is asked for before the product, so that it need not wait.
        rows = []
        for slab in range(plan.slabs):
            own = first + slab * BOX + self._thread.warp * WARP_ROWS
            order = None if product.slots is None else arrays["order"]
            rows.append({False: rows_from(own, work.end, lane, None)})
            rows[slab][True] = rows_from(own, work.end, lane, order)
            for name in product.loads:
                column = work.column_block * plan.columns
                mover.prefetch(arrays[name], rows[slab][product.reorders], column, plan.columns)

        if plan.ping_pong:
            # The first warpgroup's first turn is the phase before the barrier's first.
            phase = (number >> 1 & 1) ^ self._warpgroup ^ 1
            assembly.run(WAIT, barrier=self._ring.turn(self._warpgroup), phase=phase)

        def multiplied(slabs: int) -> list[jax.Array]:
            """The fragments of up to so many slabs. Those past the group's end are skipped."""

            def all_of_them() -> list[jax.Array]:
                zeros = plgpu.layout_cast(
                    jnp.zeros((BOX, FRAGMENT_COLUMNS), jnp.float32), plgpu.Layout.WGMMA
                )
                found = self._multiplier.multiply(slabs, step, work.length)
                return found + [zeros] * (plan.slabs - slabs) * across

            if slabs == 1:
                return all_of_them()
            has_all = first + (slabs - 1) * BOX < work.end
            return lax.cond(has_all, all_of_them, lambda: multiplied(slabs - 1))

        def finish(slab: int, fragments: list[jax.Array]) -> None:
            own = fragments[slab * across : (slab + 1) * across]
            place = rows[slab], work.column_block, work.matrix
            Block(self._call, product, arrays, mover, lane, *place, own).finish()

        def work_on() -> None:
            fragments = multiplied(plan.slabs)
            finish(0, fragments)
            for slab in range(1, plan.slabs):
                pl.when(first + slab * BOX < work.end)(functools.partial(finish, slab, fragments))

        def pass_over() -> None:
            self._multiplier.multiply(0, step, work.length)

        lax.cond(first < work.end, work_on, pass_over)
