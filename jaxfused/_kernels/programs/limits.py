"""The calls that the kernels cannot run, and those that XLA runs faster."""

import jax.numpy as jnp

from jaxfused._kernels.call import FLOATS, Call
from jaxfused._kernels.programs import dispatch_plan, routing, wide_top_k
from jaxfused._kernels.programs.selection import MOST_COLUMNS

_MOST_GROUPS = 32  # Each group is compared with every other.
_MOST_COUNTERS = 2**24


def declines(call: Call) -> str | None:
    if not call.axes or call.axes != tuple(range(call.axes[0], call.axes[-1] + 1)):
        return "the kernels reduce one axis or neighbouring axes; transpose them together"
    for name, array in call.arrays.items():
        if jnp.issubdtype(array.dtype, jnp.inexact) and array.dtype not in FLOATS:
            return f"{name} is {array.dtype}; the kernels take float32, bfloat16 and float16"
    if call.width >= 2**30:
        return "the kernels take rows of fewer than 2^30 elements"
    if call.op.startswith("top_k_routing"):
        return _declines_routing(call)
    if call.op.startswith("top_k"):
        return _declines_top_k(call)
    if call.op == "dispatch_plan" and (
        dispatch_plan.counters(call) > _MOST_COUNTERS or call.needs_64_bit_offsets
    ):
        return "a counting sort needs entries times experts to stay under 2^31; use fewer at once"
    return None


def _declines_routing(call: Call) -> str | None:
    groups = call.options["router"].groups
    if routing.grouped_width(call.width, groups) > MOST_COLUMNS or groups > _MOST_GROUPS:
        return (
            f"the kernels take up to {MOST_COLUMNS} experts in up to {_MOST_GROUPS} groups, with "
            "the number of groups and their size rounded up to powers of two"
        )
    return None


def _declines_top_k(call: Call) -> str | None:
    dtype, k = call.main.dtype, call.width_of("indices")
    if dtype not in FLOATS and not (dtype.kind in "iu" and dtype.itemsize <= 4):
        return f"x is {dtype}; the kernels rank floats and integers of 8 to 32 bits"
    too_wide = call.op == "top_k" and call.width > MOST_COLUMNS and not wide_top_k.suits(call)
    if too_wide or k > MOST_COLUMNS:
        return (
            f"past {MOST_COLUMNS} columns the kernels take k up to {wide_top_k.MOST_K}, "
            "and k times the width up to about 2^27"
        )
    return None


def discourages(call: Call) -> str | None:
    if call.op == "top_k_backward" and call.width_of("indices") > wide_top_k.MOST_K:
        return f"XLA's scatter is the default for k above {wide_top_k.MOST_K}"
    if call.op not in ("top_k", "top_k_routing") or "replay" in call.operands:
        return None
    k, many_rows = call.width_of("indices"), call.rows >= 1024
    by_blocks = call.op == "top_k" and wide_top_k.suits(call)
    if k <= 16 or (k <= 64 and many_rows) or (by_blocks and call.width >= 8192):
        return None
    return f"XLA's sort is faster for a k as large as {k} at this shape"
