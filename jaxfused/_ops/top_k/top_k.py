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
    operand: ArrayLike,
    k: int,
    *,
    axis: int = -1,
    is_stable: bool = True,
    axis_name: checks.AxisName = None,
    implementation: str | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The `k` largest values and their indices, bit for bit as `jax.lax.top_k` gives them.

    Ties go to the lower index, and +NaN > +inf > +0 > -0 > -inf > -NaN.

    Args:
        operand: A real array of any shape and dtype.
        k: How many values to keep. Under `jax.export` it may be a symbolic dimension that is
            constrained to fit the axis.
        axis: The axis to choose along.
        is_stable: False permits any order of ties. The result is the stable one either way.
        axis_name: Inside `shard_map`, the mesh axis or axes over which `axis` is split. Indices
            count along the whole row.
        implementation: The back end. None picks the fastest that can run the call.

    Returns:
        The values in descending order, and their int32 indices.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxfused
        >>> print(*jaxfused.top_k(jnp.array([1.0, 3.0, 3.0, 7.0]), 2))
        [7. 3.] [3 1]
    """
    x = checks.array("operand", operand)
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        raise TypeError(f"operand has dtype {x.dtype}, which has no order. Pass a real array.")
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
        """Choose among each device's own winners.

        Tied winners are gathered in the order of their columns, so the result is stable too.
        """
        [axis] = self.row.axes
        unsplit = Row(self.row.axes)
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
    """Half-precision floats as integers. XLA may move them through float32 and change a NaN."""
    return lax.bitcast_convert_type(x, jnp.uint16) if x.dtype.itemsize == 2 else x


@dataclass(frozen=True)
class TopKBackward(RowOp):
    """Scatters the gradient. Operand `like` is never read: it gives a row's width and sharding."""

    name = "top_k_backward"
    kernels = kernels.BACKWARD
    replicated = ("dvalues", "indices")

    def reference(self, dvalues: jax.Array, indices: jax.Array, like: jax.Array) -> Arrays:
        [axis] = self.row.axes
        own = indices - self.row.first_column(like)
        # The select makes the values vary between devices, as their sum must not be taken.
        dvalues = jnp.where(own >= 0, dvalues, 0) if self.row.across else dvalues
        return {"dx": scatter(dvalues, own, like.shape[axis], axis)}
