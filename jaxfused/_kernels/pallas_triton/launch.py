"""A `Machine` made of Pallas references."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from jaxfused._kernels.call import Arrays
from jaxfused._kernels.tiles.machine import Kernel, Mask


class PallasMachine:
    def __init__(self, refs: dict[str, Any]) -> None:
        self.refs = refs

    def program(self) -> jax.Array:
        return pl.program_id(0)

    def load(
        self, name: str, offsets: jax.Array, mask: Mask, fill: Any, last_use: bool = False
    ) -> jax.Array:
        ref = self.refs[name]
        other = None if mask is None else jnp.full(offsets.shape, fill, ref.dtype)
        return plt.load(ref.at[offsets], other=other, **_access(offsets, mask, last_use))

    def store(
        self, name: str, offsets: jax.Array, values: jax.Array, mask: Mask, last_use: bool = False
    ) -> None:
        ref = self.refs[name]
        plt.store(ref.at[offsets], values.astype(ref.dtype), **_access(offsets, mask, last_use))

    def barrier(self) -> None:
        plt.debug_barrier()

    def instruction(self, name: str, x: jax.Array) -> jax.Array:
        type_ = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return plt.elementwise_inline_asm(
            f"{name} $0, $1;", args=[x], constraints="=f,f", pack=1, result_shape_dtypes=[type_]
        )[0]


def _access(offsets: jax.Array, mask: Mask, last_use: bool) -> dict[str, Any]:
    return {
        "mask": None if mask is None else jnp.broadcast_to(mask, offsets.shape),
        "eviction_policy": "evict_first" if last_use else None,
    }


def launch(
    kernel: Kernel, operands: Arrays, machine: type = PallasMachine, interpret: bool = False
) -> Arrays:
    def body(*refs: Any) -> None:
        kernel.body(machine(dict(zip([*operands, *kernel.results], refs, strict=True))))

    results = pl.pallas_call(
        body,
        name=kernel.name,
        grid=(kernel.programs,),
        out_shape=[jax.ShapeDtypeStruct((r.size,), r.dtype) for r in kernel.results.values()],
        compiler_params=plt.CompilerParams(num_warps=kernel.warps, num_stages=1),
        interpret=interpret,
    )(*operands.values())
    return dict(zip(kernel.results, results, strict=True))
