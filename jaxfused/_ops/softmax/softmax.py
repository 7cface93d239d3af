"""`softmax` and `log_softmax`."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxfused._dispatch.apply import apply
from jaxfused._dispatch.op import Apply, Differentiable, Wanted
from jaxfused._dispatch.row_op import RowOp
from jaxfused._kernels.call import Arrays
from jaxfused._kernels.row import widen
from jaxfused._ops import checks
from jaxfused._ops.rows import whole_rows
from jaxfused._ops.softmax.kernels import softmax as kernels


def softmax(
    x: ArrayLike,
    axis: checks.Axis = -1,
    where: ArrayLike | None = None,
    *,
    approximate: bool = False,
    axis_name: checks.AxisName = None,
    implementation: str | None = None,
) -> jax.Array:
    """`jax.nn.softmax`, computed in at least float32 and rounded once.

    Args:
        x: Logits of any shape.
        axis: The axis or axes that the probabilities sum to 1 over. None means all axes.
        where: A mask that broadcasts against `x`. Where it is false, the result is 0 and the
            gradient is 0.
        approximate: Permits the card's cheaper exponential, which keeps a probability within a
            relative error of 1e-5.
        axis_name: Inside `shard_map`, the mesh axis or axes over which `axis` is split.
        implementation: The back end. None picks the fastest that can run the call.

    Returns:
        The probabilities, in the dtype of `x`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxfused
        >>> print(*(f"{p:.2f}" for p in jaxfused.softmax(jnp.array([1.0, 2.0, 3.0]))))
        0.09 0.24 0.67
    """
    return _softmax(x, axis, where, False, approximate, axis_name, implementation)


def log_softmax(
    x: ArrayLike,
    axis: checks.Axis = -1,
    where: ArrayLike | None = None,
    *,
    approximate: bool = False,
    axis_name: checks.AxisName = None,
    implementation: str | None = None,
) -> jax.Array:
    """`jax.nn.log_softmax`, computed in at least float32 and rounded once.

    Args:
        x: Logits of any shape.
        axis: The axis or axes that the probabilities sum to 1 over. None means all axes.
        where: A mask that broadcasts against `x`. Where it is false, the result is `-inf` and the
            gradient is 0.
        approximate: Permits the card's cheaper exponential, which keeps a probability within a
            relative error of 1e-5.
        axis_name: Inside `shard_map`, the mesh axis or axes over which `axis` is split.
        implementation: The back end. None picks the fastest that can run the call.

    Returns:
        The log-probabilities, in the dtype of `x`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxfused
        >>> x = jnp.array([1.0, 2.0, 3.0])
        >>> print(*(f"{y:.2f}" for y in jaxfused.log_softmax(x, where=x < 3)))
        -1.31 -0.31 -inf
    """
    return _softmax(x, axis, where, True, approximate, axis_name, implementation)


def _softmax(
    x: ArrayLike,
    axis: checks.Axis,
    where: ArrayLike | None,
    log: bool,
    approximate: bool,
    axis_name: checks.AxisName,
    implementation: str | None,
) -> jax.Array:
    x = checks.array("x", x)
    x = x if jnp.issubdtype(x.dtype, jnp.inexact) else checks.floats("x", x)
    where = checks.mask("where", where)
    shape = checks.broadcast_shape(x, where=where)
    row = checks.row(axis, len(shape), axis_name)
    if where is not None:
        x = whole_rows(x, shape, row.axes)
        # Kernels see a row as flat, so a mask cannot vary along only some of its axes.
        where = whole_rows(where, shape, row.axes) if len(row.axes) > 1 else where
    op = Softmax(row, log, checks.flag("approximate", approximate))
    return apply(op, implementation, x=x, where=where)["y"]


@dataclass(frozen=True)
class Softmax(RowOp, Differentiable):
    log: bool
    approximate: bool

    kernels = kernels.FORWARD

    @property
    def name(self) -> str:
        return "log_softmax" if self.log else "softmax"

    def reference(self, x: jax.Array, where: jax.Array | None = None) -> Arrays:
        visible = None if where is None else where.astype(bool)
        if not self.row.across:
            function = jax.nn.log_softmax if self.log else jax.nn.softmax
            return {"y": function(widen(x), self.row.axes, visible).astype(x.dtype)}
        logits = widen(x) if visible is None else jnp.where(visible, widen(x), -jnp.inf)
        peak, total = self.row.peak_and_total(logits)
        y = logits - peak - jnp.log(total) if self.log else jnp.exp(logits - peak) / total
        y = y if visible is None else jnp.where(visible, y, -jnp.inf if self.log else 0)
        return {"y": y.astype(x.dtype)}

    def keeps(self, wanted: Wanted) -> tuple[str, ...]:
        return "y", "where"

    def backward(self, apply: Apply, wanted: Wanted, kept: Arrays) -> Arrays:
        return apply(SoftmaxBackward(self.row, **self.options), **kept)


@dataclass(frozen=True)
class SoftmaxBackward(RowOp):
    log: bool
    approximate: bool

    kernels = kernels.BACKWARD

    @property
    def name(self) -> str:
        return "log_softmax_backward" if self.log else "softmax_backward"

    def reference(self, y: jax.Array, dy: jax.Array, where: jax.Array | None = None) -> Arrays:
        def visible(values: jax.Array) -> jax.Array:
            return values if where is None else jnp.where(where, values, 0)

        dtype, y, dy = y.dtype, widen(y), visible(widen(dy))
        if self.log:
            dx = dy - jnp.exp(y) * self.row.sum(dy)
        else:
            # Rounded probabilities do not sum to 1, and a confident row's gradient is that gap.
            mass = self.row.sum(y) if dtype != y.dtype else 1
            dx = y * (dy - self.row.sum(y * dy) / jnp.where(mass == 0, 1, mass))
        return {"dx": visible(dx).astype(dtype)}
