"""The "interpret" back end: the same kernels and launches, on any device."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxfused._kernels.call import Arrays, Call
from jaxfused._kernels.row import unfused
from jaxfused._kernels.tiles import machine
from jaxfused._kernels.tiles.machine import Fill, Kernel, Mask
from jaxfused._kernels.tiles.pallas import PallasProgram, pallas_call

_INSTRUCTIONS: dict[str, Callable[..., jax.Array]] = {
    machine.FAST_EXP2: jnp.exp2,
    machine.FAST_LOG2: jnp.log2,
    machine.FAST_RECIPROCAL: jnp.reciprocal,
    machine.ROUNDED_PRODUCT: lambda a, b: unfused(a * b),
}


class _InterpretedMachine(PallasProgram):
    def load(
        self, name: str, offsets: jax.Array, mask: Mask, fill: Fill, last_use: bool = False
    ) -> jax.Array:
        # Out of bounds, this gives NaN or an extreme integer, where Pallas would clamp and hide it.
        values = self.refs[name][...].at[offsets].get(mode="fill", wrap_negative_indices=False)
        return values if mask is None else jnp.where(mask, values, jnp.array(fill, values.dtype))

    def store(
        self, name: str, offsets: jax.Array, values: jax.Array, mask: Mask, last_use: bool = False
    ) -> None:
        # Pallas would write the old value back to a masked offset, which another lane may share.
        ref = self.refs[name]
        offsets = offsets if mask is None else jnp.where(mask, offsets, ref.size)
        values = values.astype(ref.dtype)
        ref[...] = ref[...].at[offsets].set(values, mode="drop", wrap_negative_indices=False)

    def barrier(self) -> None:
        pass

    def instruction(self, name: str, *operands: jax.Array) -> jax.Array:
        return _INSTRUCTIONS[name](*operands)


def launch(kernel: Kernel, operands: Arrays) -> Arrays:
    return pallas_call(kernel, operands, _InterpretedMachine, interpret=True)


def run(call: Call, operands: Arrays) -> Arrays:
    return call.run(operands, launch)
