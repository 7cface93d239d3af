"""Which kernel and which tiling serve each op."""

import functools
from collections.abc import Callable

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
from jaxfused._kernels.tiles import tiling
from jaxfused._kernels.tiles.grid import over_rows
from jaxfused._kernels.tiles.machine import Launch
from jaxfused._kernels.tiles.tiling import Tiling

Run = Callable[[Call, Arrays, Launch], Arrays]


def _rows(body: Callable[..., None], tiles: Callable[[Call], Tiling], reduces: bool = True) -> Run:
    def run(call: Call, operands: Arrays, launch: Launch) -> Arrays:
        configured = functools.partial(body, **call.options)
        return over_rows(call, operands, launch, configured, tiles(call), reduces)

    return run


def _holding(values: int) -> Callable[[Call], Tiling]:
    return lambda call: tiling.for_normalising(call, held=values)


def _attention_tiles(call: Call) -> Tiling:
    held = {"masked_softmax": 1}.get(call.op, 2 if "y" in call.operands else 3)
    tiles = tiling.for_normalising(call, held)
    # Each band adds to the compile time, so only the heaviest arithmetic gets four.
    heavy = not call.sums and (held == 3 or not call.operands.keys().isdisjoint(["mask", "bias"]))
    return tiling.with_bands(call, tiles, call.options["window"], most=4 if heavy else 2)


def _routing_tiles(call: Call) -> Tiling:
    groups = call.options["router"].groups
    if groups == 1 or call.op != "top_k_routing":
        return tiling.for_selecting(call, call.width)
    return tiling.for_selecting(call, routing.grouped_width(call.width, groups), one_chunk=True)


def _top_k(call: Call, operands: Arrays, launch: Launch) -> Arrays:
    in_rounds = _rows(top_k.forward, lambda call: tiling.for_selecting(call, call.width))
    return (wide_top_k.run if wide_top_k.suits(call) else in_rounds)(call, operands, launch)


_KERNELS: dict[str, Run] = {
    "softmax": _rows(softmax.forward, _holding(1)),
    "softmax_backward": _rows(softmax.backward, _holding(2)),
    "log_softmax": _rows(softmax.forward, _holding(1)),
    "log_softmax_backward": _rows(softmax.backward, _holding(2)),
    "masked_softmax": _rows(masked_softmax.forward, _attention_tiles),
    "masked_softmax_backward": _rows(masked_softmax.backward, _attention_tiles),
    "rms_norm": _rows(rms_norm.forward, _holding(1)),
    "rms_norm_backward": _rows(rms_norm.backward, _holding(2)),
    "add_rms_norm": _rows(rms_norm.forward, _holding(1)),
    "add_rms_norm_backward": _rows(rms_norm.backward, _holding(3)),
    "cross_entropy": _rows(cross_entropy.forward, tiling.for_reducing),
    "cross_entropy_backward": _rows(cross_entropy.backward, tiling.for_mapping, reduces=False),
    "top_k": _top_k,
    "top_k_backward": _rows(
        top_k.backward, lambda call: tiling.for_mapping(call, realign=False), reduces=False
    ),
    "top_k_routing": _rows(routing.forward, _routing_tiles),
    "top_k_routing_backward": _rows(routing.backward, _routing_tiles),
    "dispatch_plan": dispatch_plan.run,
}


def run(call: Call, operands: Arrays, launch: Launch) -> Arrays:
    flat = {name: array.reshape(-1) for name, array in operands.items()}
    return _KERNELS[call.op](call, flat, launch)
