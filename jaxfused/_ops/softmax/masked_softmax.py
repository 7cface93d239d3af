"""`masked_softmax`: everything between attention's two matrix products."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxfused._dispatch.apply import apply
from jaxfused._dispatch.op import Apply, Differentiable, Wanted
from jaxfused._dispatch.row_op import RowOp
from jaxfused._kernels.call import Arrays
from jaxfused._kernels.row import Row, Sums, unfused, widen
from jaxfused._kernels.types import DType, Index, Scalar
from jaxfused._ops import checks
from jaxfused._ops.rows import positions, soft_capped, whole_rows
from jaxfused._ops.softmax.kernels import masked_softmax as kernels
from jaxfused._ops.softmax.kernels.masked_softmax import Window


def masked_softmax(
    x: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    bias: ArrayLike | None = None,
    scale: ArrayLike = 1.0,
    softcap: float | None = None,
    is_causal: bool = False,
    local_window_size: int | Sequence[int] | None = None,
    sinks: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """Attention's softmax over the last axis, with its scale, cap, bias and masks.

    In this order, it scales the logits, caps them, adds the bias, hides entries and normalises. A
    hidden entry is exactly 0 with a gradient of 0, and so is a row with nothing visible. A `-inf`
    in `x` hides nothing: a row of them gives NaN, as in `jax.nn.softmax`.

    Args:
        x: Logits of shape `(..., queries, keys)`.
        mask: Booleans or integers that broadcast against `x`. Non-zero means visible. Pass a
            `(batch, keys)` padding mask as `mask[:, None, None, :]`.
        bias: An additive mask or a position bias that broadcasts against `x`. An entry of `-inf`
            hides its logit.
        scale: Multiplies `x`. It is a number, or an array that is constant along the keys and may
            be traced.
        softcap: Replaces each scaled logit `s` by `softcap * tanh(s / softcap)`.
        is_causal: Query `i` sees keys 0 to `i`, as in `jax.nn.dot_product_attention`. Both count
            from 0, so queries that follow a cache need a `mask` instead.
        local_window_size: `(left, right)`, or one number for both. Query `i` sees keys `i - left`
            to `i + right`.
        sinks: One more logit for each row, which joins only the denominator. It broadcasts to
            `x.shape[:-1]`, so one sink for each head has shape `(heads, 1)`.
        dtype: The result's dtype. None means that of `x`.
        implementation: The back end. None picks the fastest that can run the call.

    Returns:
        The attention weights.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxfused
        >>> scores = jnp.zeros((3, 3))
        >>> weights = jaxfused.masked_softmax(scores, is_causal=True, local_window_size=(1, 0))
        >>> print(weights.round(2))
        [[1.  0.  0. ]
         [0.5 0.5 0. ]
         [0.  0.5 0.5]]
        >>> print(jaxfused.masked_softmax(scores, sinks=0.0)[0].round(2))
        [0.25 0.25 0.25]
    """
    x = checks.floats("x", x)
    checks.has_axes("x", x, 1, "an axis of keys")
    mask = checks.mask("mask", mask, ", or pass it as `bias=` if it is additive")
    if bias is not None:
        if checks.array("bias", bias).dtype == bool:
            raise TypeError("bias has dtype bool. Pass a boolean array as `mask`.")
        bias = checks.parameter("bias", bias, x)
    shape = checks.broadcast_shape(x, mask=mask, bias=bias)
    window = _window(checks.flag("is_causal", is_causal), local_window_size)
    if window != (None, None):
        checks.has_axes("x", x, 2, "axes of queries and keys for is_causal or local_window_size")

    factor, scales = 1.0, None
    scale = checks.unwrapped(scale)
    if isinstance(scale, jax.Array) or np.ndim(scale):
        scales = checks.parameter("scale", scale, x)
        checks.broadcasts_to("scale", scales, (*shape[:-1], 1), of="one number a row")
    else:
        factor = checks.number("scale", scale)
    if sinks is not None:
        sinks = checks.parameter("sinks", sinks, x)
        checks.broadcasts_to(
            "sinks",
            sinks,
            shape[:-1],
            of="x without its last axis (one sink a head is `sinks[:, None]`)",
        )
        sinks = sinks[..., None]

    op = MaskedSoftmax(Row(), factor, checks.softcap(softcap), window, checks.dtype(dtype))
    x = whole_rows(x, shape, op.row.axes)
    bias = None if bias is None else whole_rows(bias, shape, op.row.axes)
    return apply(op, implementation, x=x, mask=mask, bias=bias, scale=scales, sinks=sinks)["y"]


def _window(is_causal: bool, size: int | Sequence[int] | None) -> Window:
    if size is None:
        return None, 0 if is_causal else None
    sides = checks.several(size, times=2)
    if len(sides) != 2 or any(side is None for side in sides):
        raise ValueError(f"local_window_size is {size}. Pass one integer, or two as (left, right).")
    # The sides are capped, so that positions stay within int32.
    left, right = (min(checks.integer("local_window_size", side, 0), 2**30) for side in sides)
    return left, 0 if is_causal else right


@dataclass(frozen=True)
class _Attention(RowOp):
    factor: float  # A static scale. A traced one is the operand `scale`.
    softcap: float | None
    window: Window

    differentiated = False  # Whether a hidden NaN could reach a derivative of the reference.

    @property
    def counted_axis(self) -> int | None:
        return None if self.window == (None, None) else -2

    def _visible(
        self, x: jax.Array, mask: jax.Array | None, bias: jax.Array | None, first_row: Index
    ) -> jax.Array | None:
        conditions = [] if mask is None else [mask.astype(bool)]
        if bias is not None:
            conditions.append(bias != -jnp.inf)
        left, right = self.window
        if left is not None:
            conditions.append(self.row.columns(x) >= positions(x, -2) + first_row - left)
        if right is not None:
            conditions.append(self.row.columns(x) <= positions(x, -2) + first_row + right)
        return functools.reduce(jnp.logical_and, conditions) if conditions else None

    def _probabilities(
        self,
        x: jax.Array,
        mask: jax.Array | None = None,
        bias: jax.Array | None = None,
        scale: jax.Array | None = None,
        sinks: jax.Array | None = None,
        first_row: Index = 0,
    ) -> tuple[jax.Array, jax.Array | None, Scalar]:
        """The probabilities, the sink's probability or None, and the slope of the cap."""
        visible = self._visible(x, mask, bias, first_row)

        def hide(values: jax.Array, fill: float) -> jax.Array:
            return values if visible is None else jnp.where(visible, values, fill)

        logits = hide(widen(x), 0) if self.differentiated else widen(x)
        logits *= self.factor if scale is None else scale.astype(logits.dtype)
        slope: Scalar = 1
        if self.softcap is not None:
            logits = soft_capped(logits, self.softcap)
            slope = 1 - (logits / self.softcap) ** 2
        elif scale is not None or self.factor != 1:
            logits = unfused(logits)
        logits = hide(logits if bias is None else logits + bias.astype(logits.dtype), -jnp.inf)

        if visible is None and sinks is None and not (self.row.across or self.differentiated):
            # XLA on a CPU compiles this form, which has no select, to a single pass.
            return jax.nn.softmax(logits), None, slope

        sink = -jnp.inf if sinks is None else sinks.astype(logits.dtype)
        peak = jnp.maximum(self.row.peak(logits), lax.stop_gradient(sink))
        weights, sink_weight = jnp.exp(logits - peak), jnp.exp(sink - peak)
        total = self.row.sum(weights) + sink_weight
        empty = total == 0
        share = 1 / jnp.where(empty, 1, total)
        # A visible entry in a row of `-inf` has no probability, as in `jax.nn.softmax`.
        probabilities = weights * share + jnp.where(empty, jnp.nan, 0)
        return hide(probabilities, 0), sink_weight * share, slope


@dataclass(frozen=True)
class MaskedSoftmax(_Attention, Differentiable):
    dtype: DType | None

    name = "masked_softmax"
    kernels = kernels.FORWARD

    def reference(self, x: jax.Array, **others: jax.Array) -> Arrays:
        y, sink_share, _ = self._probabilities(x, **others)
        results = {"y": y.astype(self.dtype or x.dtype)}
        if "sinks" in others and sink_share is not None:
            results["sink_share"] = sink_share
        return results

    def keeps(self, wanted: Wanted) -> tuple[str, ...]:
        if self.softcap is None and "scale" not in wanted:
            return "y", "sink_share", "scale"
        # These gradients need `x`, and recomputing `y` from it is cheaper than reading both.
        return "x", "mask", "bias", "scale", "sinks"

    def backward(self, apply: Apply, wanted: Wanted, kept: Arrays) -> Arrays:
        sums = Sums.for_weights(self.row, wanted, "bias")
        dbias_dtype = wanted["bias"].dtype if "bias" in wanted else None
        per_row = tuple(f"d{name}" for name in ("scale", "sinks") if name in wanted)
        dtype = wanted["x"].dtype if "x" in wanted else kept["dy"].dtype
        op = MaskedSoftmaxBackward(
            self.row, self.factor, self.softcap, self.window, dtype, dbias_dtype, per_row, sums=sums
        )
        return apply(op, **kept)


@dataclass(frozen=True)
class MaskedSoftmaxBackward(_Attention):
    dtype: DType  # The dtype of `dx`.
    dbias_dtype: DType | None
    per_row: tuple[str, ...]  # Which of `dscale` and `dsinks` to return.

    name = "masked_softmax_backward"
    kernels = kernels.BACKWARD
    differentiated = True

    def reference(
        self,
        dy: jax.Array,
        y: jax.Array | None = None,
        sink_share: jax.Array | None = None,
        **inputs: jax.Array,
    ) -> Arrays:
        """The gradients, from the saved result `y` or else from the forward pass's inputs."""
        total = self.row.sum
        if y is None:
            p, sink_share, slope = self._probabilities(**inputs)
            mass: Scalar = 1
        else:
            p, slope = widen(y), 1
            if sink_share is not None:  # The saved value gets the derivative of `1 - sum(p)`.
                sink_share += lax.stop_gradient(total(p)) - total(p)
            # Rounded probabilities do not sum to 1, and a confident row's gradient is that gap.
            mass = total(p) + (0 if sink_share is None else sink_share)

        def used(values: jax.Array) -> jax.Array:
            """Only entries with a probability count, which spares reading the mask and bias."""
            return jnp.where(p != 0, values, 0)

        dy = used(widen(dy))
        mean = total(p * dy) / jnp.where(mass == 0, 1, mass)
        dlogits = used(p * (dy - mean))
        scale = inputs["scale"].astype(p.dtype) if "scale" in inputs else self.factor
        results = {"dx": (dlogits * slope * scale).astype(self.dtype)}
        if self.sums.names:
            results["dbias"] = self.sums.of(dbias=dlogits)["dbias"].astype(self.dbias_dtype)
        if "dscale" in self.per_row:
            results["dscale"] = total(dlogits * slope * used(widen(inputs["x"])))
        if "dsinks" in self.per_row and sink_share is not None:
            results["dsinks"] = -sink_share * mean
        return results
