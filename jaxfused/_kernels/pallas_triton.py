"""The "pallas_triton" back end, which lowers a kernel through Pallas to XLA's own Triton."""

from typing import TypedDict

import jax
import jax.experimental.pallas.triton as plt
import jax.numpy as jnp

from jaxfused._kernels.call import Arrays, Call, Unusable
from jaxfused._kernels.tiles.machine import Fill, Kernel, Mask, assembly, for_tensor_cores
from jaxfused._kernels.tiles.pallas import PallasProgram, pallas_call


class _TritonMachine(PallasProgram):
    def load(
        self, name: str, offsets: jax.Array, mask: Mask, fill: Fill, last_use: bool = False
    ) -> jax.Array:
        ref = self.refs[name]
        other = None if mask is None else jnp.full(offsets.shape, fill, ref.dtype)
        return plt.load(ref.at[offsets], other=other, **_access(offsets, mask, last_use))

    def store(
        self, name: str, offsets: jax.Array, values: jax.Array, mask: Mask, last_use: bool = False
    ) -> None:
        ref = self.refs[name]
        plt.store(ref.at[offsets], values.astype(ref.dtype), **_access(offsets, mask, last_use))

    def dot(self, a: jax.Array, b: jax.Array, total: jax.Array, exact: bool) -> jax.Array:
        a, b = (for_tensor_cores(self, factor, exact) for factor in (a, b))
        return super().dot(a, b, total, exact)

    def barrier(self) -> None:
        plt.debug_barrier()

    def instruction(self, name: str, *operands: jax.Array) -> jax.Array:
        text, constraints = assembly(name, len(operands))
        type_ = jax.ShapeDtypeStruct(operands[0].shape, jnp.float32)
        return plt.elementwise_inline_asm(
            text, args=operands, constraints=constraints, pack=1, result_shape_dtypes=[type_]
        )[0]


class _Access(TypedDict):
    mask: Mask
    eviction_policy: str | None


def _access(offsets: jax.Array, mask: Mask, last_use: bool) -> _Access:
    return {
        "mask": None if mask is None else jnp.broadcast_to(mask, offsets.shape),
        "eviction_policy": "evict_first" if last_use else None,
    }


def launch(kernel: Kernel, operands: Arrays) -> Arrays:
    params = plt.CompilerParams(num_warps=kernel.warps, num_stages=kernel.stages)
    return pallas_call(kernel, operands, _TritonMachine, compiler_params=params)


def run(call: Call, operands: Arrays) -> Arrays:
    if not call.card.name.startswith("NVIDIA"):
        raise Unusable(f"Pallas does not know the card {call.card.name!r}")
    for name, array in call.arrays.items():
        # Pallas goes by an array's bytes when it decides on 64-bit offsets.
        if array.dtype.itemsize == 1 and 2**31 < array.size <= 2**32:
            raise Unusable(f"Pallas cannot address {name}, with 2^31 to 2^32 bytes, unless int16")
    return call.run(operands, launch)
