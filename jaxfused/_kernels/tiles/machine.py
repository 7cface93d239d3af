"""The little that a back end has to provide for the kernels to run on it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfused._kernels.call import Arrays, Call, Types
from jaxfused._kernels.types import Index, Scalar

Mask = jax.Array | None  # None selects everything, and costs nothing.
Fill = float | np.integer  # What a load gives where its mask leaves an element unread.
State = TypeVar("State")

FAST_EXP2 = "ex2.approx.ftz.f32"
FAST_LOG2 = "lg2.approx.ftz.f32"
FAST_RECIPROCAL = "rcp.approx.ftz.f32"
# This product is never fused into a later subtraction. If it were, a logit could differ from its
# own rounded peak.
ROUNDED_PRODUCT = "mul.rn.f32"
# Tensor cores drop a float32's last bits, which would shrink every product of like signs.
ROUNDED_TO_TF32 = "cvt.rna.tf32.f32"


class Machine(Protocol):
    """One program of a grid. Its arrays are flat, and go by name."""

    def program(self) -> jax.Array:
        """This program's number."""

    def load(
        self, name: str, offsets: jax.Array, mask: Mask, fill: Fill, last_use: bool = False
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

    def instruction(self, name: str, *operands: jax.Array) -> jax.Array:
        """One of the instructions above, on float32 operands of one shape."""

    def dot(self, a: jax.Array, b: jax.Array, total: jax.Array, exact: bool) -> jax.Array:
        """`total + a @ b` in float32. Unless it is `exact`, float32 factors are rounded to TF32."""


class Arithmetic:
    """The hardware's shortcuts, for any kind of kernel."""

    def __init__(self, machine: Machine, call: Call) -> None:
        self.machine, self.call = machine, call

    def instruction(self, name: str, *operands: Scalar) -> jax.Array:
        return self.machine.instruction(name, *jnp.broadcast_arrays(*map(jnp.float32, operands)))

    def exp(self, x: jax.Array, cheap: bool = False) -> jax.Array:
        if cheap or self.call.main.dtype.itemsize == 2:
            return self.instruction(FAST_EXP2, x * math.log2(math.e))
        return jnp.exp(x)

    def exp2(self, x: jax.Array) -> jax.Array:
        return self.instruction(FAST_EXP2, x)

    def log2(self, x: jax.Array) -> jax.Array:
        return self.instruction(FAST_LOG2, x)

    def reciprocal(self, x: jax.Array) -> jax.Array:
        return self.instruction(FAST_RECIPROCAL, x) if self.call.main.dtype.itemsize == 2 else 1 / x

    def logistic(self, x: jax.Array) -> jax.Array:
        return self.reciprocal(1 + self.exp(-x))

    def expm1(self, x: jax.Array) -> jax.Array:
        return jnp.expm1(x)

    def log1p(self, x: jax.Array) -> jax.Array:
        return jnp.log1p(x)

    def erfc(self, x: jax.Array) -> jax.Array:
        """erfc within 2e-7, by Abramowitz and Stegun's 7.1.26. Pallas has none of its own."""
        t, tail = self.reciprocal(1 + 0.3275911 * abs(x)), jnp.zeros_like(x)
        for coefficient in (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592):
            tail = (tail + coefficient) * t
        tail *= self.exp(-x * x)
        return jnp.where(x < 0, 2 - tail, tail)


@dataclass(frozen=True)
class Kernel:
    """One launch: `programs` programs of `warps` warps, each of which runs `body`."""

    name: str
    body: Callable[[Machine], None]
    programs: int
    warps: int
    results: Types
    stages: int = 1  # How many steps of a product's loop are in shared memory at once.
    in_place: bool = False  # Whether the first result is the first operand, where not stored to.


# Runs a kernel on flat operands, and returns its flat results.
Launch = Callable[[Kernel, Arrays], Arrays]


def assembly(name: str, operands: int) -> tuple[str, str]:
    """An instruction's text and constraints, as inline assembly."""
    return f"{name} {', '.join(f'${n}' for n in range(operands + 1))};", "=f" + ",f" * operands


def masked(condition: jax.Array, mask: Mask) -> jax.Array:
    return condition if mask is None else condition & mask


def for_tensor_cores(machine: Machine, factor: jax.Array, exact: bool) -> jax.Array:
    """A factor of `Machine.dot`, rounded as XLA rounds its own."""
    if exact or factor.dtype != jnp.float32:
        return factor
    return machine.instruction(ROUNDED_TO_TF32, factor)


def both(first: Mask, second: Mask) -> Mask:
    return second if first is None else masked(first, second)


def loop(count: Index, body: Callable[..., State], state: object) -> State:
    """A `fori_loop` of `body(number, state)` with an int32 counter. A single step needs no loop."""
    if isinstance(count, int) and count == 1:
        return body(np.int32(0), state)
    end = np.int32(count) if isinstance(count, int) else count
    return lax.fori_loop(np.int32(0), end, body, state)
