"""Brings a block's biases to the threads that hold their columns.

An epilogue that read them from global memory would keep the tensor cores waiting. So they are read
before the product. Registers are scarce during it, so each lane holds one of every 32 values, and
the epilogue fetches them by shuffles.
"""

import jax
import jax.numpy as jnp

from jaxfused._kernels.cards import WARP
from jaxfused._kernels.matrices.product import Columns
from jaxfused._kernels.mosaic_gpu import assembly
from jaxfused._kernels.mosaic_gpu.assembly import REGISTERS, Memory, column_of
from jaxfused._kernels.mosaic_gpu.products.schedule import Work
from jaxfused._kernels.row import widen


class Bias:
    def __init__(
        self, array: Memory, columns: Columns, work: Work, span: int, width: int, lane: jax.Array
    ) -> None:
        """Start to read a block's `span` columns. Those past `width` repeat the last bias."""
        matrix = (jnp.maximum(work.matrix, 0),) if len(array.ref.shape) == 2 else ()
        self._lane, self._held = lane, []
        for offset in range(0, span, WARP):
            column = jnp.minimum(work.column_block * span + offset + lane, width - 1)
            self._held.append(array.ref[*matrix, columns.first + columns.stride * column])

    def fragment(self, offset: int) -> jax.Array:
        """The values of the fragment that starts `offset` columns into the block."""
        held = widen(self._held[offset // WARP])
        first_lane = offset % WARP + 2 * (self._lane & 3)
        values = {}
        for column in sorted({column_of(register) for register in range(REGISTERS)}):
            [values[column]] = assembly.run(
                "shfl.sync.idx.b32 $out, $held, $holder, 31, -1;",
                [assembly.scalar("float32")],
                held=held,
                holder=first_lane + column,
            )
        return assembly.fragment_of([values[column_of(register)] for register in range(REGISTERS)])
