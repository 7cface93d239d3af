"""Which kernel serves which op, and the calls that none can serve."""

import functools
from collections.abc import Callable

import jax.numpy as jnp

from jaxfused._kernels.call import Arrays, Call
from jaxfused._kernels.programs import (
    cross_entropy,
    dispatch_plan,
    masked_softmax,
    rms_norm,
    routing,
    softmax,
    top_k,
    wide_top_k,
)
from jaxfused._kernels.programs.selection import MOST_COLUMNS
from jaxfused._kernels.tiles import tiling
from jaxfused._kernels.tiles.grid import over_rows
from jaxfused._kernels.tiles.machine import Launch

_FLOATS = (jnp.float32, jnp.bfloat16, jnp.float16)

# Each kernel, and how many float32 values an element it holds across its reduction.
_ROW_KERNELS: dict[str, tuple[Callable[..., None], int]] = {
    "softmax": (softmax.forward, 1),
    "softmax_backward": (softmax.backward, 2),
    "log_softmax": (softmax.forward, 1),
    "log_softmax_backward": (softmax.backward, 2),
    "masked_softmax": (masked_softmax.forward, 1),
    "masked_softmax_backward": (masked_softmax.backward, 2),
    "rms_norm": (rms_norm.forward, 1),
    "rms_norm_backward": (rms_norm.backward, 2),
    "add_rms_norm": (rms_norm.forward, 1),
    "add_rms_norm_backward": (rms_norm.backward, 2),
    "cross_entropy": (cross_entropy.forward, 1),
    "cross_entropy_backward": (cross_entropy.backward, 0),
}


def run(call: Call, operands: Arrays, launch: Launch) -> Arrays:
    operands = {name: array.reshape(-1) for name, array in operands.items()}
    reduces = True
    if call.op == "dispatch_plan":
        return dispatch_plan.run(call, operands, launch)
    if call.op == "top_k" and _is_wide(call):
        return wide_top_k.run(call, operands, launch)
    if call.op == "top_k":
        kernel, tiles = top_k.forward, tiling.for_selection(call, call.options["k"], call.width)
    elif call.op == "top_k_backward":
        kernel, tiles, reduces = top_k.backward, tiling.for_scatter(call, 1), False
    elif call.op == "top_k_routing":
        kernel, tiles = routing.forward, tiling.for_selection(call, 1, call.width)
    elif call.op == "top_k_routing_backward":
        kernel, tiles = routing.backward, tiling.for_selection(call, 1, call.width)
    else:
        kernel, held = _ROW_KERNELS[call.op]
        tiles, reduces = tiling.for_rows(call, max(held, 1)), held > 0
    body = functools.partial(kernel, **call.options)
    return over_rows(call, operands, launch, body, tiles, reduces)


def _is_wide(call: Call) -> bool:
    k = call.options["k"]
    return call.width > 2048 and wide_top_k.fits(call.width, k)


def declines(call: Call) -> str | None:
    if not call.axes or call.axes != tuple(range(call.axes[0], call.axes[-1] + 1)):
        return "the kernels reduce one axis or neighbouring axes; transpose them together"
    for name, array in call.arrays.items():
        exact = not jnp.issubdtype(array.dtype, jnp.inexact)
        if not (array.dtype in _FLOATS or exact):
            return f"{name} is {array.dtype}; the kernels take float32, bfloat16 and float16"
    if call.op == "top_k" and (call.main.dtype.itemsize > 4 or call.main.dtype == bool):
        return f"x is {call.main.dtype}; the kernels rank numbers of up to 32 bits"
    if "top_k" in call.op and call.op != "top_k_backward" and call.width > MOST_COLUMNS:
        if call.op != "top_k" or not _is_wide(call):
            return "too wide"
    return None


def discourages(call: Call) -> str | None:
    return None
