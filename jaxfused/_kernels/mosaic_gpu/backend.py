"""The "mosaic_gpu" back end."""

import functools

import jax

from jaxfused._kernels.call import Arrays, Call, RowCall, Unusable
from jaxfused._kernels.mosaic_gpu import tiling
from jaxfused._kernels.mosaic_gpu.products import plan

_LEAST_WIDTH = 8192
_LEAST_SUMMING_WIDTH = 2560  # Kernels that sum over rows have shorter chunks, and need two a block.
_COVERS = "it covers softmax, log_softmax, the norms, Jensen-Shannon losses and matrix products"


def declines(call: Call) -> str | None:
    if not (call.kernels.cluster_body or call.kernels.hopper):
        return _COVERS
    if not call.card.cluster_blocks:
        return f"it needs a Hopper card, and this one is {call.card.name}"
    if jax.__version_info__ < (0, 11, 2):
        return "it needs JAX 0.11.2 or newer"
    if call.kernels.hopper:
        return plan.declines(call, call.kernels.hopper.describe(call))
    return _declines_rows(call) if isinstance(call, RowCall) else _COVERS


def _declines_rows(call: RowCall) -> str | None:
    if call.row.across:
        return "it takes whole rows, and these are split over devices"
    least = _LEAST_SUMMING_WIDTH if call.sums.names else _LEAST_WIDTH
    if call.strided or call.width < least:
        return f"it takes the last axis, at widths from {least}"
    if not tiling.fits(call, call.card.cluster_blocks):
        return "a row this wide does not fit in a cluster"
    for name, array in call.arrays.items():
        if name in call.sums.names and array.size != call.width:
            return f"it needs {name} to be summed over all rows, and vmap makes it otherwise"
        if call.is_per_row(name):
            continue
        shared = not call.is_full_size(name) and array.size != call.width
        if call.width_of(name) != call.width or (shared and tiling.is_ragged(call)):
            return f"at this width it needs {name} to have one row, or all, and every column"
    if call.needs_64_bit_offsets or any(a.dtype.itemsize == 8 for a in call.arrays.values()):
        return "it takes arrays of fewer than 2^30 elements, of up to 32 bits each"
    return None


def discourages(call: Call) -> str | None:
    if call.kernels.hopper:
        return plan.discourages(call, call.kernels.hopper.describe(call))
    if not (isinstance(call, RowCall) and call.kernels.clusters_from):
        return _COVERS
    if call.rows < call.card.multiprocessors // 2:
        return "Triton spreads a few rows over more of the card"
    if call.width < call.kernels.clusters_from(call):
        return "Triton is as fast at this width"
    return None


def run(call: Call, operands: Arrays) -> Arrays:
    # Importing Mosaic takes a second, which calls that it declines should not pay.
    from jaxfused._kernels.mosaic_gpu.launch import launch
    from jaxfused._kernels.mosaic_gpu.products.launch import multiply

    if call.kernels.hopper:
        # The products form 64-bit addresses in PTX, and all their other numbers have 32 bits.
        with jax.enable_x64(False):
            return call.kernels.hopper.run(call, operands, functools.partial(multiply, call))
    if not isinstance(call, RowCall):
        raise Unusable(_COVERS)
    return launch(call, operands, tiling.for_call(call))
