"""A warpgroup that multiplies: it takes its blocks from the ring, and runs their epilogues."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxfused._kernels.call import Call
from jaxfused._kernels.matrices import product as language
from jaxfused._kernels.matrices.product import Columns, OuterProduct, Product, RowProduct, Term
from jaxfused._kernels.mosaic_gpu import assembly
from jaxfused._kernels.mosaic_gpu.assembly import FRAGMENT_COLUMNS, REGISTERS, Memory
from jaxfused._kernels.mosaic_gpu.products.biases import Bias
from jaxfused._kernels.mosaic_gpu.products.epilogue import Block, Slab
from jaxfused._kernels.mosaic_gpu.products.multiplying import Multiplier
from jaxfused._kernels.mosaic_gpu.products.plan import BOX
from jaxfused._kernels.mosaic_gpu.products.reader import Reader
from jaxfused._kernels.mosaic_gpu.products.ring import WAIT, Ring, Thread, steps_of
from jaxfused._kernels.mosaic_gpu.products.rows import WARP_ROWS, Writer, rows_from
from jaxfused._kernels.mosaic_gpu.products.schedule import Work


def _as_rows(product: Product) -> RowProduct:
    """Treat an outer product as a `RowProduct` whose epilogue only stores."""
    if not isinstance(product, OuterProduct):
        return product

    def store(block: language.Block) -> None:
        for strip in block.strips():
            strip.store({Columns("out"): strip.totals[0]})

    terms = (Term("left", (Columns("right"),)),)
    return RowProduct(product.name, terms, product.out.shape[2], store, {})


class Consumer:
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
        self._product = _as_rows(product)

    def take(self, work: Work, step: jax.Array, number: jax.Array) -> None:
        """Do this warpgroup's part of the program's block `number`, whose first step is `step`."""
        first = work.first
        if not self._plan.ping_pong:
            first += self._warpgroup * (self._plan.slabs * BOX)

        def pass_over() -> None:
            self._wait_for_turn(number)
            self._multiplier.multiply(0, step, self._ring.block_steps(work.length) * BOX)

        def own_part() -> None:
            lax.cond(first < work.end, lambda: self._work_on(work, first, step, number), pass_over)

        if self._plan.ping_pong:
            pl.when(number & 1 == self._warpgroup)(own_part)
        else:
            own_part()

    def _wait_for_turn(self, number: jax.Array) -> None:
        if self._plan.ping_pong:
            # A new barrier passes phase 1 at once, which gives the first warpgroup its first turn.
            phase = (number >> 1 & 1) ^ self._warpgroup ^ 1
            assembly.run(WAIT, barrier=self._ring.turn(self._warpgroup), phase=phase)

    def _work_on(self, work: Work, first: jax.Array, step: jax.Array, number: jax.Array) -> None:
        plan, product, arrays, lane = self._plan, self._product, self._arrays, self._thread.lane

        # Row numbers, routing weights and biases load now, so that the epilogue need not wait.
        tops = [first + slab * BOX + self._thread.warp * WARP_ROWS for slab in range(plan.slabs)]
        rows = reordered = [rows_from(top, work.end, lane, None) for top in tops]
        if product.slots is not None:
            reordered = [rows_from(top, work.end, lane, arrays["order"]) for top in tops]
        per_pair = [
            {name: own.entries(arrays[name]) for name in product.per_pair} for own in reordered
        ]
        span = plan.columns // product.totals
        biases = {
            own: Bias(arrays[own.name], own, work, span, product.columns, lane)
            for own in product.biases
            if own.name in arrays
        }

        self._wait_for_turn(number)
        slabs = self._multiplied(plan.slabs, work, first, step)
        writer = Writer(self._staging, self._thread, self._warpgroup)
        top, after_factors = tops[0] - work.first, step + steps_of(work.length)
        reader = Reader(self._ring, after_factors, top, lane, len(product.loads))

        def finish(which: int) -> None:
            slab = Slab(
                work,
                slabs[which],
                rows[which],
                reordered[which],
                lane,
                writer,
                reader,
                biases,
                per_pair[which],
            )
            Block(self._call, product, arrays, slab).finish()

        finish(0)
        for later in range(1, plan.slabs):
            pl.when(first + later * BOX < work.end)(functools.partial(finish, later))

    def _multiplied(
        self, count: int, work: Work, first: jax.Array, step: jax.Array
    ) -> list[list[jax.Array]]:
        """Each slab's fragments. Of the first `count`, those that have rows are multiplied."""

        def all_of_them() -> list[list[jax.Array]]:
            zeros = assembly.fragment_of([jnp.float32(0)] * REGISTERS)
            skipped = [zeros] * (self._plan.columns // FRAGMENT_COLUMNS)
            found = self._multiplier.multiply(count, step, work.length)
            return found + [skipped] * (self._plan.slabs - count)

        if count == 1:
            return all_of_them()
        has_all = first + (count - 1) * BOX < work.end
        return lax.cond(
            has_all, all_of_them, lambda: self._multiplied(count - 1, work, first, step)
        )
