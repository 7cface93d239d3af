"""A `Machine` made of Pallas references."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from jaxfused._kernels.call import Arrays
from jaxfused._kernels.tiles.machine import EVICT, Kernel, Mask


class PallasMachine:
    def __init__(self, refs: dict[str, Any]) -> None:
        self.refs = refs

    def program(self) -> jax.Array:
        return pl.program_id(0)

    def load(self, name: str, offsets: jax.Array, mask: Mask, fill: Any) -> jax.Array:
        ref = self.refs[name]
        other = None if mask is None else jnp.full(offsets.shape, fill, ref.dtype)
        return plt.load(
            ref.at[offsets], mask=_spread(mask, offsets), other=other, eviction_policy=EVICT[0]
        )

    def store(self, name: str, offsets: jax.Array, values: jax.Array, mask: Mask) -> None:
        plt.store(
            self.refs[name].at[offsets],
            values,
            mask=_spread(mask, offsets),
            eviction_policy=EVICT[1],
        )

    def barrier(self) -> None:
        plt.debug_barrier()

    def instruction(self, name: str, x: jax.Array) -> jax.Array:
        type_ = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return plt.elementwise_inline_asm(
            f"{name} $0, $1;", args=[x], constraints="=f,f", pack=1, result_shape_dtypes=[type_]
        )[0]


def _spread(mask: Mask, offsets: jax.Array) -> Mask:
    return None if mask is None else jnp.broadcast_to(mask, offsets.shape)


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
