"""Copies of boxes between global and shared memory, by Hopper's copy engine (TMA)."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu.utils import ThreadSubset, single_thread_predicate
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, gpu, llvm

from jaxfused._kernels.mosaic_gpu.assembly import Memory
from jaxfused._kernels.mosaic_gpu.products.plan import ROW_BYTES
from jaxfused._kernels.types import Index

_SCALAR = plgpu.Layout.WG_SPLAT(())


def load(
    array: Memory, corner: Sequence[Index], box: jax.Ref, barrier: jax.Array, is_shared: bool
) -> None:
    """Have the calling warp copy the `box` at `corner`. What lies outside the array becomes 0.

    If it `is_shared`, both programs of the cluster call this, and each sends half to both.
    """

    @plgpu.inline_mgpu(arg_types=(array.type, [_SCALAR] * len(corner), plgpu.RefType(), _SCALAR))
    def emit(
        context: mgpu.LaunchContext,
        array: ir.Value,
        corner: Sequence[mgpu.FragmentedArray],
        box: ir.Value,
        barrier: mgpu.FragmentedArray,
    ) -> None:
        pointer = llvm.inttoptr(ir.Type.parse("!llvm.ptr<3>"), barrier.registers.item())
        zero = mgpu.c(0, ir.IntegerType.get_signless(32))
        context.async_copy(
            src_ref=array,
            dst_ref=box,
            gmem_slice=_window(corner, box),
            barrier=mgpu.BarrierRef(pointer, offset=zero, phases=zero, num_barriers=1),
            swizzle=ROW_BYTES,
            arrive=False,
            collective=gpu.Dimension.x if is_shared else None,
            predicate=single_thread_predicate(ThreadSubset.WARP),
        )

    emit(array.ref, [jnp.int32(at) for at in corner], box, barrier)


def store(box: jax.Ref, array: Memory, corner: Sequence[Index]) -> None:
    """Have the calling warp copy a `box` to `corner`. The caller commits it and waits for it."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), array.type, [_SCALAR] * len(corner)))
    def emit(
        context: mgpu.LaunchContext,
        box: ir.Value,
        array: ir.Value,
        corner: Sequence[mgpu.FragmentedArray],
    ) -> None:
        context.async_copy(
            src_ref=box,
            dst_ref=array,
            gmem_slice=_window(corner, box),
            swizzle=ROW_BYTES,
            arrive=False,
            predicate=single_thread_predicate(ThreadSubset.WARP),
        )

    emit(box, array.ref, [jnp.int32(at) for at in corner])


def _window(
    corner: Sequence[mgpu.FragmentedArray], box: ir.Value
) -> tuple[ir.Value | mgpu.DynamicSlice, ...]:
    *matrix, row, column = (
        arith.index_cast(ir.IndexType.get(), c.registers.item()) for c in corner
    )
    height, width = ir.MemRefType(box.type).shape
    return *matrix, mgpu.ds(row, height), mgpu.ds(column, width)
