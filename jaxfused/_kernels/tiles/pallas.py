"""A kernel as a call of generic Pallas, which every JAX has."""

from collections.abc import Callable
from typing import Any

import jax
from jax.experimental import pallas as pl

from jaxfused._kernels.call import Arrays
from jaxfused._kernels.tiles.machine import Kernel, Machine


class PallasProgram:
    """The part of a `Machine` that is the same on every Pallas back end."""

    def __init__(self, refs: dict[str, jax.Ref]) -> None:
        self.refs = refs

    def program(self) -> jax.Array:
        return pl.program_id(0)

    def dot(self, a: jax.Array, b: jax.Array, total: jax.Array, exact: bool) -> jax.Array:
        precision = "highest" if exact else "default"
        return total + jax.lax.dot(a, b, precision=precision, preferred_element_type=total.dtype)


def pallas_call(
    kernel: Kernel,
    operands: Arrays,
    machine: Callable[[dict[str, jax.Ref]], Machine],
    **options: Any,
) -> Arrays:
    def body(*refs: jax.Ref) -> None:
        kernel.body(machine(dict(zip([*operands, *kernel.results], refs, strict=True))))

    flat = [jax.ShapeDtypeStruct((r.size,), r.dtype) for r in kernel.results.values()]
    options["input_output_aliases"] = {0: 0} if kernel.in_place else {}
    call = pl.pallas_call(body, flat, name=kernel.name, grid=(kernel.programs,), **options)
    return dict(zip(kernel.results, call(*operands.values()), strict=True))
