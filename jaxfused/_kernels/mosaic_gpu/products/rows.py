"""Writes a warp's 16 rows of a block from registers to global memory.

In a fragment a thread has only two neighbouring columns, so its own stores would waste most of
each cache line. The 16-bit values therefore pass through a swizzled box in shared memory. On the
other side of it, eight lanes take one row's 128 bytes, or the copy engine takes all 16 rows.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxfused._kernels.mosaic_gpu import assembly
from jaxfused._kernels.mosaic_gpu.assembly import REGISTERS, Memory
from jaxfused._kernels.mosaic_gpu.products import copy_engine
from jaxfused._kernels.mosaic_gpu.products.multiplying import PTX_TYPES
from jaxfused._kernels.mosaic_gpu.products.plan import (
    BOX,
    ROW_BYTES,
    STAGING_BOXES,
    STAGING_BYTES,
)
from jaxfused._kernels.mosaic_gpu.products.ring import Thread, address
from jaxfused._kernels.types import Index

WARP_ROWS = 16
PAIRS = REGISTERS // 2  # The registers of a fragment of 16-bit values.
_SYNC = "bar.warp.sync -1;"
_COMMIT = "cp.async.bulk.commit_group;"

# The copy engine would write past the end of a group, so there the lanes store. That is rare, and
# a rolled loop holds no registers for it. Every four rows, the swizzle flips a piece's highest bit.
_STORE_PART = """
    .reg .pred done;
    .reg .b32 row, column, line, own, v<4>;
    .reg .b64 at;
    bar.warp.sync -1;
    shr.u32 row, $lane, 3;
    and.b32 column, $lane, 7;
    mad.lo.s32 column, column, 8, $column;
    mov.b32 line, $line;
    setp.ge.s32 done, column, $end;
again:
    .pragma "nounroll";
    setp.ge.or.s32 done, row, $count, done;
    @done bra stored;
    ld.shared.v4.b32 {v0, v1, v2, v3}, [line];
    add.s32 own, $first, row;
    mad.wide.u32 at, own, $row_bytes, $array;
    mad.wide.u32 at, column, 2, at;
    st.global.v4.b32 [at], {v0, v1, v2, v3};
    add.s32 row, row, 4;
    add.s32 line, line, 512;
    xor.b32 line, line, 64;
    bra again;
stored:
    bar.warp.sync -1;
"""


class Rows(NamedTuple):
    """Where a thread's rows lie in an array. A row that does not exist is -1."""

    in_fragment: Sequence[jax.Array]  # The two rows that it holds in a fragment.
    in_lines: Sequence[jax.Array]  # The four rows that it copies 16 bytes of.
    first: jax.Array | None  # The first of the warp's, if they are consecutive.
    end: jax.Array

    def entries(self, vector: Memory) -> list[jax.Array]:
        """A vector's entries for the two rows of a fragment."""
        return [vector.ref[jnp.maximum(row, 0)] for row in self.in_fragment]


def rows_from(first: jax.Array, end: jax.Array, lane: jax.Array, order: Memory | None) -> Rows:
    """A warp's rows from `first` on, or the rows that `order` maps those to."""

    def located(row: jax.Array) -> jax.Array:
        at = row if order is None else order.ref[jnp.minimum(row, order.ref.shape[0] - 1)]
        return jnp.where(row < end, at, -1)

    return Rows(
        [located(first + (lane >> 2) + offset) for offset in range(0, WARP_ROWS, 8)],
        [located(first + (lane >> 3) + offset) for offset in range(0, WARP_ROWS, 4)],
        first if order is None else None,
        end,
    )


def _vector(name: str, number: int) -> str:
    return "{" + ", ".join(f"{name}{4 * number + i}" for i in range(4)) + "}"


def _row_address(array: Memory, row: str) -> str:
    """Sets `at` from `base`. The offset has 64 bits, so an array may have any size."""
    row_bytes = array.ref.shape[-1] * array.ref.dtype.itemsize
    return f"mad.wide.u32 at, {row}, {row_bytes}, base;"


def pair_rounding(array: Memory) -> str:
    """The instruction that rounds two floats to the array's 16-bit dtype, in one register."""
    return f"cvt.rn.{PTX_TYPES[array.ref.dtype]}x2.f32"


def rounded(values: jax.Array, array: Memory) -> list[jax.Array]:
    """A fragment as registers that each have two values of the array's 16-bit dtype."""
    rounding = pair_rounding(array)
    lines = [f"{rounding} $out{n}, $values{2 * n + 1}, $values{2 * n};" for n in range(PAIRS)]
    return assembly.run("\n".join(lines), [assembly.scalar("int32")] * PAIRS, values=values)


class Writer:
    """Writes one warp's rows of one block to global memory, using its boxes in turn."""

    def __init__(self, staging: jax.Ref, thread: Thread, warpgroup: jax.Array) -> None:
        self._staging, self._lane = staging, thread.lane
        self._warp, self._uses = 4 * warpgroup + thread.warp, 0
        lane, base = thread.lane, address(staging) + self._warp * (STAGING_BOXES * STAGING_BYTES)
        # `stmatrix` moves 16 columns, and takes the address of 8 from each lane.
        matrix_piece = (lane >> 4) ^ (lane & 7)
        self._matrices = [
            base + (lane & 15) * ROW_BYTES + (matrix_piece ^ 2 * number) * 16 for number in range(4)
        ]
        self._lines = []
        for offset in range(0, WARP_ROWS, 4):
            row = (lane >> 3) + offset
            self._lines.append(base + row * ROW_BYTES + ((lane ^ row) & 7) * 16)

    def _next_box(self) -> int:
        """Wait until nothing reads the next box any more, and return its number."""
        # Every use commits a group of copies. The previous block may have ended on any box.
        pending = STAGING_BOXES - 1 if self._uses else 0
        assembly.run(f"cp.async.bulk.wait_group.read {pending}; {_SYNC}")
        self._uses += 1
        return (self._uses - 1) % STAGING_BOXES

    def store(
        self, array: Memory, rows: Rows, column: Index, end: int, pairs: Sequence[jax.Array]
    ) -> None:
        """Write 64 rounded columns from `column` on, as far as they are before `end`."""
        box, lines = self._next_box(), []
        for number in range(4):
            to, own = f"[$to{number}+{box * STAGING_BYTES}]", _vector("$pairs", number)
            lines.append(f"stmatrix.sync.aligned.m8n8.x4.shared.b16 {to}, {own};")
        assembly.run("\n".join(lines), pairs=pairs, to=self._matrices)

        if rows.first is None:
            self._scatter(array, rows, column, end, box)
        else:
            self._store_consecutive(array, rows.first, rows.end, column, end, box)
        assembly.run(_COMMIT)

    def _store_consecutive(
        self, array: Memory, first: jax.Array, stop: jax.Array, column: Index, end: int, box: int
    ) -> None:
        def by_the_engine() -> None:
            assembly.run(f"fence.proxy.async.shared::cta; {_SYNC}")
            copy_engine.store(self._staging.at[self._warp, box], array, (first, column))

        def by_lanes() -> None:
            assembly.run(
                _STORE_PART,
                array=array,
                row_bytes=2 * array.ref.shape[1],
                first=first,
                count=jnp.minimum(stop - first, WARP_ROWS),
                column=jnp.int32(column),
                end=end,
                line=self._lines[0] + box * STAGING_BYTES,
                lane=self._lane,
            )

        lax.cond((first + WARP_ROWS <= stop) & (column + BOX <= end), by_the_engine, by_lanes)

    def _scatter(self, array: Memory, rows: Rows, column: Index, end: int, box: int) -> None:
        lines = [".reg .pred inside, exists; .reg .b32 v<16>; .reg .b64 base, at;", _SYNC]
        for row in range(4):
            lines.append(
                f"ld.shared.v4.b32 {_vector('v', row)}, [$lines{row}+{box * STAGING_BYTES}];"
            )
        lines.append(f"setp.lt.s32 inside, $column, {end};")
        lines.append("mad.wide.u32 base, $column, 2, $array;")
        for row in range(4):
            lines.append(f"setp.ge.and.s32 exists, $rows{row}, 0, inside;")
            lines.append(_row_address(array, f"$rows{row}"))
            lines.append(f"@exists st.global.v4.b32 [at], {_vector('v', row)};")
        column += (self._lane & 7) * 8
        assembly.run(
            "\n".join(lines), array=array, rows=rows.in_lines, column=column, lines=self._lines
        )

    def store_float32(
        self, array: Memory, rows: Rows, column: Index, end: int, values: jax.Array
    ) -> None:
        """Write one fragment. Four lanes' float32 values fill a sector, so they need no box."""
        lines = [".reg .pred has_row, exists; .reg .b64 base, at;"]
        lines.append("mad.wide.u32 base, $column, 4, $array;")
        for half in range(2):
            lines.append(f"setp.ge.s32 has_row, $rows{half}, 0;")
            lines.append(_row_address(array, f"$rows{half}"))
            for piece in range(REGISTERS // 4):
                register = 4 * piece + 2 * half
                pair = f"{{$values{register}, $values{register + 1}}}"
                lines.append(f"setp.lt.and.s32 exists, $column, {end - 8 * piece}, has_row;")
                lines.append(f"@exists st.global.v2.f32 [at+{32 * piece}], {pair};")
        column += (self._lane & 3) * 2
        assembly.run(
            "\n".join(lines), array=array, rows=rows.in_fragment, column=column, values=values
        )
