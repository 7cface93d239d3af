"""The little that a back end has to provide for the kernels to run on it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import numpy as np
from jax import lax

from jaxfused._kernels.call import Arrays, Types

Mask = jax.Array | None  # None selects everything, and costs nothing.

FAST_EXP2 = "ex2.approx.ftz.f32"
FAST_RECIPROCAL = "rcp.approx.ftz.f32"


class Machine(Protocol):
    """One program of a grid. Its arrays are flat, and go by name."""

    def program(self) -> jax.Array:
        """This program's number."""

    def load(
        self, name: str, offsets: jax.Array, mask: Mask, fill: Any, last_use: bool = False
    ) -> jax.Array:
        """The elements at `offsets`, with `fill` in place of those that `mask` leaves unread.

        `last_use` lets the L2 cache drop them first.
        """

    def store(
        self, name: str, offsets: jax.Array, values: jax.Array, mask: Mask, last_use: bool = False
    ) -> None:
        """Round `values` to the array's dtype, and write those that `mask` selects."""

    def barrier(self) -> None:
        """Order this program's stores before its later loads and stores."""

    def instruction(self, name: str, x: jax.Array) -> jax.Array:
        """`FAST_EXP2` or `FAST_RECIPROCAL` of float32 values."""


@dataclass(frozen=True)
class Kernel:
    name: str
    body: Callable[[Machine], None]
    programs: int
    warps: int
    results: Types


# Runs a kernel on flat operands, and returns its flat results.
Launch = Callable[[Kernel, Arrays], Arrays]


def both(first: Mask, second: Mask) -> Mask:
    return first if second is None else second if first is None else first & second


def loop(count: int, body: Callable[[Any, Any], Any], state: Any) -> Any:
    """A `fori_loop` with an int32 counter, or no loop at all around a single step."""
    if count == 1:
        return body(np.int32(0), state)
    return lax.fori_loop(np.int32(0), np.int32(count), body, state)
