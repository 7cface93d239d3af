"""`top_k`."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxfused._dispatch.apply import apply
from jaxfused._dispatch.op import Apply, DifferentiableOp, Op, Wanted
from jaxfused._kernels.call import Arrays
from jaxfused._ops import checks
from jaxfused._ops.rows import gather, scatter


def top_k(
    x: ArrayLike, k: int, *, axis: int = -1, implementation: str | None = None
) -> tuple[jax.Array, jax.Array]:
    """`jax.lax.top_k`, bit for bit: the `k` largest values and their int32 indices.

    They come in descending order, with ties going to the lower index and
    +NaN > +inf > +0 > -0 > -inf > -NaN.

    Args:
        x: A real array of any shape and dtype.
        k: How many to keep.
        axis: The axis to choose along.
        implementation: The back end. None picks the fastest that can run the call.
    """
    x = checks.array("x", x)
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        raise TypeError(f"x has dtype {x.dtype}, which has no order. Pass a real array.")
    axes = checks.axes(checks.integer("axis", axis), x.ndim)
    k = checks.integer("k", k, least=0)
    if k > x.shape[axis]:
        raise ValueError(f"k is {k}. It must be at most {x.shape[axis]}, the size of axis {axis}.")
    results = apply(TopK(axes, k), implementation, x=x)
    return results["values"], results["indices"]


@dataclass(frozen=True)
class TopK(DifferentiableOp):
    k: int

    name = "top_k"
    differentiable = ("values",)

    def reference(self, x: jax.Array) -> Arrays:
        values, indices = lax.top_k(x, self.k, axis=self.axes[0])
        if x.dtype == jnp.bfloat16:  # On a GPU, XLA's sort turns every such NaN into the same one.
            bits = gather(lax.bitcast_convert_type(x, jnp.uint16), indices, self.axes[0])
            values = lax.bitcast_convert_type(bits, x.dtype)
        return {"values": values, "indices": indices}

    def keeps(self, wanted: Wanted) -> tuple[str, ...]:
        return ("indices",)

    def backward(self, apply: Apply, wanted: Wanted, kept: Arrays) -> Arrays:
        op = TopKBackward(self.axes, wanted["x"].shape[self.axes[0]])
        return apply(op, dvalues=kept["dvalues"], indices=kept["indices"])


@dataclass(frozen=True)
class TopKBackward(Op):
    width: Any

    name = "top_k_backward"

    def reference(self, dvalues: jax.Array, indices: jax.Array) -> Arrays:
        return {"dx": scatter(dvalues, indices, self.width, self.axes[0])}
