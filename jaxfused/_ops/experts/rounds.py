"""The passes on a device that has only some of the experts, and so only some of the pairs.

How many pairs those are is known only at run time. The first round has room for the device's fair
share and a margin, and costs what the layer costs on that many pairs. Whatever is left takes
further rounds in a loop, which save nothing for the backward pass. So no pair is dropped, and no
buffer has room for them all.
"""

import math
from collections.abc import Callable, Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxfused._kernels.call import Arrays
from jaxfused._kernels.types import DType, Index, Size
from jaxfused._ops.experts.lineup import Rows
from jaxfused._ops.experts.passes import Passes

MARGIN = 1 / 8  # Of the fair share.
LEAST_MARGIN = 256  # Rows. Chance alone moves a small share by more than `MARGIN`.

Total = TypeVar("Total")


def room_for(pairs: Size, parts: int, saved_rows: Size) -> Size:
    """The rows of the first round, on a device that has one of `parts` parts of the experts."""
    if not isinstance(pairs, int):
        return pairs
    fair = pairs / parts
    return min(pairs, max(saved_rows, math.ceil(fair + max(fair * MARGIN, LEAST_MARGIN))))


def slots_with_margin(k: Size, copies: int) -> Size:
    """How many rows a device saves for each of its tokens: its fair share and the margin.

    The `copies` devices that start with the same tokens share their `k` pairs.
    """
    return math.ceil(k * (1 + MARGIN) / copies) if isinstance(k, int) else 0


def forward(passes: Passes, room: Size, saves: bool) -> tuple[jax.Array, Arrays]:
    """Return the result, and the first round's pre-activations if it `saves`."""
    rows = passes.line_up()
    y, saved = passes.forward(rows.window(0, room), saves)
    if room == rows.order.size:
        return y, saved
    return _further(rows, room, room, lambda own, y: passes.forward(own, False, y)[0], y), saved


def backward(
    passes: Passes,
    room: Size,
    saved: Arrays,
    in_order: jax.Array | None,
    wanted: Mapping[str, DType],
) -> Arrays:
    """Return the gradients, given the pre-activations of any number of the first rows.

    If those are not `in_order`, all of this device's pairs take further rounds.
    """
    rows = passes.line_up()
    first = rows.window(0, room)
    if not saved:
        saved = passes.pre_activations(first)
    elif (saved_rows := saved[passes.layout.saved[0]].shape[0]) != room:
        rest = passes.pre_activations(rows.window(saved_rows, room - saved_rows))
        saved = {name: jnp.concatenate([saved[name], rest[name]]) for name in saved}

    if in_order is not None:
        first = first._replace(edges=jnp.where(in_order, first.edges, 0))
    gradients = passes.backward(first, saved, wanted)
    if room == rows.order.size and in_order is None:
        return gradients

    def one_round(own: Rows, gradients: Arrays) -> Arrays:
        return passes.backward(own, passes.pre_activations(own), wanted, gradients)

    return _further(rows, first.real, room, one_round, gradients)


def _further(
    rows: Rows, done: Index, room: Size, one_round: Callable[[Rows, Total], Total], total: Total
) -> Total:
    """Add the rows from `done` on to `total`."""
    # The totals take memory throughout these rounds. Half as many rows make up for that.
    size = (room + 1) // 2

    def body(state: tuple[jax.Array, Total]) -> tuple[jax.Array, Total]:
        first, total = state
        return first + size, one_round(rows.window(first, size), total)

    return lax.while_loop(lambda state: state[0] < rows.real, body, (jnp.int32(done), total))[1]
