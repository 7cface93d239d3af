"""The warpgroup that fills the ring.

One warp starts the copy engine on each factor whose rows are consecutive. The engine cannot
gather, nor stop at the end of a group, so such rows are copied by all 128 threads with `cp.async`.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxfused._kernels.matrices.product import OuterProduct, Product, RowProduct, Term
from jaxfused._kernels.mosaic_gpu import assembly
from jaxfused._kernels.mosaic_gpu.assembly import Memory
from jaxfused._kernels.mosaic_gpu.products import copy_engine
from jaxfused._kernels.mosaic_gpu.products.plan import (
    BOX,
    BOX_BYTES,
    ROW_BYTES,
)
from jaxfused._kernels.mosaic_gpu.products.ring import Ring, Thread, steps_of
from jaxfused._kernels.mosaic_gpu.products.schedule import Work
from jaxfused._kernels.tiles.tiling import ceil_div
from jaxfused._kernels.types import Index

_ROWS_AT_ONCE = 16  # Eight threads copy a row of a box.
_EXPECT = """
    .reg .pred elected;
    elect.sync _|elected, -1;
    @elected mbarrier.arrive.expect_tx.shared::cta.b64 _, [$barrier], $size;
"""


def all_threads_copy(product: Product) -> bool:
    return isinstance(product, OuterProduct) or product.slots is not None


def outer_factors(product: OuterProduct) -> tuple[str, str]:
    """The arrays along the result's rows and along its columns. Swapping them transposes it."""
    return ("right", "left") if product.transposed else ("left", "right")


class _Box(NamedTuple):
    """A copy for the engine."""

    name: str
    corner: tuple[Index, ...]
    at: int  # Its first row in the stage, where the right factor lies below the left one.
    rows: int


class Loader:
    def __init__(self, product: Product, arrays: Mapping[str, Memory], ring: Ring) -> None:
        self._product, self._arrays, self._ring = product, arrays, ring
        self._plan, self._thread = ring.plan, Thread.current()

    def run(self, load_blocks: Callable[[], jax.Array]) -> None:
        """Run `load_blocks`, which returns its number of steps, in the warps that it needs."""

        def load_all() -> None:
            steps = load_blocks()
            # The program must outlive its peer's last arrivals on its barriers.
            for stage in range(self._plan.stages):
                self._ring.acquire(steps + stage)

        if all_threads_copy(self._product):
            load_all()
        else:
            pl.when(self._thread.warp == 0)(load_all)

    def load(self, work: Work, first_step: jax.Array, number: jax.Array) -> None:
        if isinstance(self._product, OuterProduct):
            self._load_outer(self._product, work, first_step)
        else:
            self._load_rows(self._product, work, first_step)
            if self._product.loads:
                self._load_for_epilogue(self._product, work, first_step + steps_of(work.length))

    def _load_rows(self, product: RowProduct, work: Work, first_step: jax.Array) -> None:
        rows = []
        if product.slots is not None:
            rows = self._rows(work.first, work.end, self._plan.rows, product.slots)
        has_matrix = work.matrix >= 0

        def load_step(term: Term, offset: jax.Array, number: Index, _: None) -> None:
            inner, stage = number * BOX, self._ring.acquire(offset + number)
            own = [] if rows else [_Box(term.left, (work.first, inner), 0, self._plan.rows)]
            self._start(stage, work, own, self._right_boxes(product, term, work, inner))
            if rows:
                self._copy(stage, 0, term.left, rows, inner, boxes=1)
                self._arrive(stage)

        for number, term in enumerate(product.terms):
            steps = ceil_div(self._arrays[term.left].ref.shape[1], BOX)
            # A block without a matrix takes one step past the factors' end, where all is 0.
            start = jnp.where(has_matrix, 0, steps)
            stop = jnp.where(has_matrix, steps, steps + (number == 0))
            lax.fori_loop(start, stop, functools.partial(load_step, term, first_step - start), None)
            first_step += steps

    def _load_for_epilogue(self, product: RowProduct, work: Work, first_step: jax.Array) -> None:
        """Fill the stages that `reader.py` reads."""
        plan = self._plan
        # With one slot for each token, `_rows` gives the pairs themselves.
        rows = self._rows(work.first, work.end, plan.rows, 1 if product.reorders else None)

        def load_step(number: Index, _: None) -> None:
            stage = self._ring.acquire(first_step + number)
            column = work.column_block * plan.columns + number * BOX
            # The engine has nothing to copy, but the barrier still counts its warp's arrival.
            self._start(stage, work, [], [])
            for position, load in enumerate(product.loads):
                at = position * plan.rows
                self._copy(stage, at, load.name, rows, load.first + column, boxes=1)
            self._arrive(stage)

        lax.fori_loop(0, plan.epilogue_steps, load_step, None)

    def _right_boxes(self, product: RowProduct, term: Term, work: Work, inner: Index) -> list[_Box]:
        rights = term.rights[:1] if product.is_interleaved else term.rights
        span, boxes = self._plan.columns // len(rights), []
        for number, right in enumerate(rights):
            is_stack = len(self._arrays[right.name].ref.shape) == 3
            matrix = (jnp.maximum(work.matrix, 0),) if is_stack else ()
            column, at = work.column_block * span + right.first, self._plan.rows + number * span
            if product.transposed:
                boxes.append(_Box(right.name, (*matrix, column, inner), at, span))
            else:
                for offset in range(0, span, BOX):
                    boxes.append(
                        _Box(right.name, (*matrix, inner, column + offset), at + offset, BOX)
                    )
        return boxes

    def _load_outer(self, product: OuterProduct, work: Work, first_step: jax.Array) -> None:
        plan, stop = self._plan, work.inner_start + work.length
        down, across = outer_factors(product)
        # For each factor: its first column, its first row in the stage, and how many columns.
        windows = {
            down: (work.first - work.matrix * product.out.shape[1], 0, plan.rows),
            across: (work.column_block * plan.columns, plan.rows, plan.columns),
        }
        shared, own = (down, across) if plan.shares_left else (across, down)
        gathered = None if product.slots is None else "left"

        def boxes(name: str, row: jax.Array) -> list[_Box]:
            column, at, span = windows[name]
            offsets = range(0, span, BOX) if name != gathered else ()
            return [_Box(name, (row, column + offset), at + offset, BOX) for offset in offsets]

        def copy(stage: jax.Array, name: str, rows: Sequence[jax.Array]) -> None:
            column, at, span = windows[name]
            self._copy(stage, at, name, rows, column, span // BOX)

        def tokens_from(row: jax.Array) -> list[jax.Array]:
            return [] if product.slots is None else self._rows(row, stop, BOX, product.slots)

        def load_step(number: Index, tokens: list[jax.Array]) -> list[jax.Array]:
            row = work.inner_start + number * BOX
            next_tokens = tokens_from(row + BOX)  # They arrive while this step waits for its stage.
            stage = self._ring.acquire(first_step + number)

            def whole_step() -> None:
                self._start(stage, work, boxes(own, row), boxes(shared, row))

            def last_step() -> None:
                # The next group's rows may hold NaN, which a factor of 0 would not remove.
                self._start(stage, work, [], [])
                for name in windows:
                    if name != gathered:
                        copy(stage, name, self._rows(row, stop, BOX))

            lax.cond(row + BOX <= stop, whole_step, last_step)
            if gathered:
                copy(stage, gathered, tokens)
            self._arrive(stage)
            return next_tokens

        lax.fori_loop(0, steps_of(work.length), load_step, tokens_from(work.inner_start))

    def _rows(
        self, first: jax.Array, end: jax.Array, count: int, slots: int | None = None
    ) -> list[jax.Array]:
        """This thread's share of `count` rows, or of their tokens. From `end` on they are -1."""
        found = []
        for offset in range(0, count, _ROWS_AT_ONCE):
            row = source = first + (self._thread.number >> 3) + offset
            if slots is not None:
                order = self._arrays["order"].ref
                pair = order[jnp.minimum(row, order.shape[0] - 1)].astype(jnp.uint32)
                source = lax.div(pair, jnp.uint32(slots)).astype(jnp.int32)
            found.append(jnp.where(row < end, source, -1))
        return found

    def _start(
        self, stage: jax.Array, work: Work, own: Sequence[_Box], shared: Sequence[_Box]
    ) -> None:
        """Start the engine on some boxes, and tell the stage's barrier how much to expect."""
        barrier = self._ring.full(stage)

        def load(boxes: Sequence[_Box], is_shared: bool) -> None:
            for name, corner, at, rows in boxes:
                box = self._ring.stages.at[stage, pl.ds(at, rows)]
                copy_engine.load(self._arrays[name], corner, box, barrier, is_shared)

        def start() -> None:
            size = sum(box.rows for box in (*own, *shared)) * ROW_BYTES
            assembly.run(_EXPECT, barrier=barrier, size=size)
            if shared:
                lax.cond(
                    work.is_shared != 0, lambda: load(shared, True), lambda: load(shared, False)
                )
            load(own, False)

        if all_threads_copy(self._product):
            pl.when(self._thread.warp == 0)(start)
        else:
            start()

    def _copy(
        self,
        stage: jax.Array,
        at: int,
        name: str,
        rows: Sequence[jax.Array],
        column: Index,
        boxes: int,
    ) -> None:
        """Copy this thread's 16 bytes of each of its `rows` in each box, or else write zeros."""
        array, number = self._arrays[name], self._thread.number
        piece, width = number & 7, array.ref.shape[1]
        swizzled = (number >> 3) * ROW_BYTES + (piece ^ (number >> 3 & 7)) * 16
        lines = [f".reg .pred skips, outside<{boxes}>; .reg .b64 base, from;"]
        lines.append("mad.wide.u32 base, $column, 2, $array;")
        for box in range(boxes):
            lines.append(f"setp.ge.s32 outside{box}, $column, {width - box * BOX};")
        for row in range(len(rows)):
            lines.append(f"mad.wide.u32 from, $rows{row}, {2 * width}, base;")
            for box in range(boxes):
                offset = box * BOX_BYTES + row * _ROWS_AT_ONCE * ROW_BYTES
                lines.append(f"setp.lt.or.s32 skips, $rows{row}, 0, outside{box};")
                source = f"[from+{box * ROW_BYTES}]"
                lines.append(f"cp.async.cg.shared.global [$to+{offset}], {source}, 16, skips;")
        to = self._ring.address + stage * self._plan.stage_bytes + (at * ROW_BYTES + swizzled)
        assembly.run("\n".join(lines), array=array, column=column + piece * 8, rows=rows, to=to)

    def _arrive(self, stage: jax.Array) -> None:
        """Count this thread at the stage's barrier once its copies have landed."""
        text = "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$barrier];"
        assembly.run(text, barrier=self._ring.full(stage))
