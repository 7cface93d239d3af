"""`top_k`."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxfused._dispatch.apply import apply
from jaxfused._dispatch.op import Apply, Differentiable, Wanted
from jaxfused._dispatch.row_op import RowOp
from jaxfused._kernels.call import Arrays
from jaxfused._kernels.row import Row, gather
from jaxfused._ops import checks
from jaxfused._ops.rows import largest, scatter
from jaxfused._ops.top_k.kernels import top_k as kernels


def top_k(
    operand: ArrayLike | None = None,
    k: int | None = None,
    *,
    axis: int = -1,
    is_stable: bool = True,
    axis_name: checks.AxisName = None,
    implementation: str | None = None,
    x: ArrayLike | None = None,
) -> tuple[jax.Array, jax.Array]:
    """`jax.lax.top_k`, bit for bit: the `k` largest values and their int32 indices.

    They come in descending order, with ties going to the lower index and
    +NaN > +inf > +0 > -0 > -inf > -NaN.

    Args:
        operand: A real array of any shape and dtype.
        k: How many to keep. Required.
        axis: The axis to choose along.
        is_stable: False permits any order of ties. The result is the stable one either way.
        axis_name: Inside `shard_map`, the mesh axis or axes over which `axis` is split.
            Indices count along the whole row.
        implementation: The back end. None picks the fastest that can run the call.
        x: Another name for `operand`.
    """
    if x is not None and operand is not None:
        raise TypeError("operand and x are two names for one argument. Pass only one.")
    name = "operand" if x is None else "x"
    x = checks.array(name, operand if x is None else x)
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        raise TypeError(f"{name} has dtype {x.dtype}, which has no order. Pass a real array.")
    row = checks.row(checks.integer("axis", axis), x.ndim, axis_name)
    checks.flag("is_stable", is_stable)
    op = TopK(row, checks.k_of(k, row.width(x), f"the size of axis {axis}"))
    results = apply(op, implementation, x=x)
    return results["values"], results["indices"]


@dataclass(frozen=True)
class TopK(RowOp, Differentiable):
    k: int

    name = "top_k"
    kernels = kernels.FORWARD
    differentiable = ("values",)
    replicated = ("values", "indices")

    def reference(self, x: jax.Array) -> Arrays:
        [axis] = self.row.axes
        indices = largest(x, self.k, axis)
        return {"values": gather(_bits(x), indices, axis).view(x.dtype), "indices": indices}

    def in_steps(self) -> Callable[..., Arrays] | None:
        return self._from_candidates if self.row.across else None

    def _from_candidates(self, apply: Apply, x: jax.Array) -> Arrays:
        """The shards' winners stand in the row's order wherever they tie, so ties keep theirs."""
        [axis], unsplit = self.row.axes, Row(self.row.axes)
        own = apply(TopK(unsplit, min(self.k, x.shape[axis])), x=x)
        candidates = _bits(own["values"]), own["indices"] + self.row.first_column(x)
        bits, columns = lax.all_gather(
            candidates, self.row.mesh_axes, axis=axis % x.ndim, tiled=True
        )
        best = apply(TopK(unsplit, self.k), x=bits.view(x.dtype))
        return {"values": best["values"], "indices": gather(columns, best["indices"], axis)}

    def keeps(self, wanted: Wanted) -> tuple[str, ...]:
        return ("indices",)

    def backward(self, apply: Apply, wanted: Wanted, kept: Arrays) -> Arrays:
        x, axis = wanted["x"], self.row.axes[0] % wanted["x"].ndim
        shape = [size if n == axis else 1 for n, size in enumerate(x.shape)]
        spec = jax.P(*(names if n == axis else None for n, names in enumerate(x.sharding.spec)))
        sharding = x.sharding.update(spec=spec) if any(spec) else None
        like = jnp.zeros(shape, jnp.int8, out_sharding=sharding)
        op = TopKBackward(self.row)
        return apply(op, dvalues=kept["dvalues"], indices=kept["indices"], like=like)


def _bits(x: jax.Array) -> jax.Array:
    """XLA may move half-precision floats through float32, which changes a NaN's bits."""
    return lax.bitcast_convert_type(x, jnp.uint16) if x.dtype.itemsize == 2 else x


@dataclass(frozen=True)
class TopKBackward(RowOp):
    """`like` is never read. It has the width of a row, and is split as the rows are."""

    name = "top_k_backward"
    kernels = kernels.BACKWARD
    replicated = ("dvalues", "indices")

    def reference(self, dvalues: jax.Array, indices: jax.Array, like: jax.Array) -> Arrays:
        [axis], own = self.row.axes, indices - self.row.first_column(like)
        # The select makes the values vary between devices, as their sum must not be taken.
        dvalues = jnp.where(own >= 0, dvalues, 0) if self.row.across else dvalues
        return {"dx": scatter(dvalues, own, like.shape[axis], axis)}
