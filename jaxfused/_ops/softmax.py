"""`softmax` and `log_softmax`."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxfused._dispatch.apply import apply
from jaxfused._dispatch.op import Apply, DifferentiableOp, Op, Wanted
from jaxfused._kernels.call import Arrays
from jaxfused._ops import checks
from jaxfused._ops.rows import whole_rows, widen


def softmax(
    x: ArrayLike,
    axis: checks.Axis = -1,
    where: ArrayLike | None = None,
    *,
    approximate: bool = False,
    implementation: str | None = None,
) -> jax.Array:
    """`jax.nn.softmax`, computed in at least float32 and rounded once.

    Args:
        x: Logits of any shape.
        axis: The axis or axes that sum to 1. None means all.
        where: A mask that broadcasts against `x`. Where it is false, result and gradient are 0.
        approximate: Permit a cheaper exponential, within a relative error of 1e-5.
        implementation: The back end. None picks the fastest that can run the call.
    """
    return _softmax(x, axis, where, False, approximate, implementation)


def log_softmax(
    x: ArrayLike,
    axis: checks.Axis = -1,
    where: ArrayLike | None = None,
    *,
    approximate: bool = False,
    implementation: str | None = None,
) -> jax.Array:
    """`jax.nn.log_softmax`. The arguments are those of `softmax`; hidden entries are `-inf`."""
    return _softmax(x, axis, where, True, approximate, implementation)


def _softmax(
    x: ArrayLike,
    axis: checks.Axis,
    where: ArrayLike | None,
    log: bool,
    approximate: bool,
    implementation: str | None,
) -> jax.Array:
    x = checks.array("x", x)
    x = x if jnp.issubdtype(x.dtype, jnp.inexact) else checks.floats("x", x)
    where = checks.mask("where", where)
    shape = checks.broadcast_shape(x, where=where)
    axes = checks.axes(axis, len(shape))
    if where is not None:
        x = whole_rows(x, shape, axes)
        # Kernels see a row as flat, so a mask cannot vary along only some of its axes.
        where = whole_rows(where, shape, axes) if len(axes) > 1 else where
    op = Softmax(axes, log, checks.flag("approximate", approximate))
    return apply(op, implementation, x=x, where=where)["y"]


@dataclass(frozen=True)
class Softmax(DifferentiableOp):
    log: bool
    approximate: bool

    differentiable = ("y",)

    @property
    def name(self) -> str:
        return "log_softmax" if self.log else "softmax"

    def reference(self, x: jax.Array, where: jax.Array | None = None) -> Arrays:
        function = jax.nn.log_softmax if self.log else jax.nn.softmax
        visible = None if where is None else where.astype(bool)
        return {"y": function(widen(x), self.axes, visible).astype(x.dtype)}

    def keeps(self, wanted: Wanted) -> tuple[str, ...]:
        return "y", "where"

    def backward(self, apply: Apply, wanted: Wanted, kept: Arrays) -> Arrays:
        return apply(SoftmaxBackward(self.axes, self.log, self.approximate), **kept)


@dataclass(frozen=True)
class SoftmaxBackward(Op):
    log: bool
    approximate: bool

    @property
    def name(self) -> str:
        return "log_softmax_backward" if self.log else "softmax_backward"

    def reference(self, y: jax.Array, dy: jax.Array, where: jax.Array | None = None) -> Arrays:
        def visible(values: jax.Array) -> jax.Array:
            return values if where is None else jnp.where(where, values, 0)

        def total(values: jax.Array) -> jax.Array:
            return values.sum(self.axes, keepdims=True)

        dtype, y, dy = y.dtype, widen(y), visible(widen(dy))
        if self.log:
            dx = dy - jnp.exp(y) * total(dy)
        else:
            # Rounded probabilities do not sum to 1, and a confident row's gradient is that gap.
            mass = total(y) if dtype != y.dtype else 1
            dx = y * (dy - total(y * dy) / jnp.where(mass == 0, 1, mass))
        return {"dx": visible(dx).astype(dtype)}
