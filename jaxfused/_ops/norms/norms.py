"""`rms_norm` and `layer_norm`, each with or without the residual sum before it."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxfused._dispatch.apply import apply
from jaxfused._dispatch.op import Apply, Differentiable, Wanted
from jaxfused._dispatch.row_op import RowOp
from jaxfused._kernels.call import Arrays
from jaxfused._kernels.row import Sums, unfused, widen
from jaxfused._ops import checks
from jaxfused._ops.norms.kernels import norms as kernels


def rms_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    *,
    axis: checks.Axis = -1,
    epsilon: float = 1e-6,
    scale_offset: float = 0.0,
    dtype: DTypeLike | None = None,
    axis_name: checks.AxisName = None,
    implementation: str | None = None,
) -> jax.Array:
    """`x * rsqrt(mean(x**2) + epsilon) * (scale + scale_offset)`, in at least float32.

    Args:
        x: An array of any shape.
        scale: One weight a feature, with the shape that `x` has along `axis`, in the order of
            `x`'s own axes. Its gradient is summed in float32, the same bit for bit on every run.
        axis: The axis or axes that the mean is taken over.
        epsilon: Added to the mean square.
        scale_offset: Added to `scale`. Gemma uses 1.
        dtype: The result's dtype. None means that of `x`.
        axis_name: Inside `shard_map`, the mesh axis or axes over which `axis` is split. `scale`
            is then split in the same way.
        implementation: The back end. None picks the fastest that can run the call.
    """
    options = axis, epsilon, scale_offset, dtype, axis_name, implementation
    return _normalise(False, checks.floats("x", x), None, scale, None, *options)["y"]


def add_rms_norm(
    x: ArrayLike,
    residual: ArrayLike,
    scale: ArrayLike | None = None,
    *,
    axis: checks.Axis = -1,
    epsilon: float = 1e-6,
    scale_offset: float = 0.0,
    dtype: DTypeLike | None = None,
    axis_name: checks.AxisName = None,
    implementation: str | None = None,
) -> tuple[jax.Array, jax.Array]:
    """`rms_norm(x + residual, ...)` and `x + residual`, in one kernel.

    `residual` has the shape of `x`, and may have another float dtype. The other arguments are
    those of `rms_norm`.
    """
    options = axis, epsilon, scale_offset, dtype, axis_name, implementation
    x, residual = _addends(x, residual)
    results = _normalise(False, x, residual, scale, None, *options)
    return results["y"], results["sum"]


def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: checks.Axis = -1,
    epsilon: float = 1e-6,
    scale_offset: float = 0.0,
    dtype: DTypeLike | None = None,
    axis_name: checks.AxisName = None,
    implementation: str | None = None,
) -> jax.Array:
    """`rms_norm(x - mean(x), scale, ...) + bias`, in at least float32 and rounded once.

    The variance is that of the centred values, so a large mean costs no accuracy. `bias` has the
    shape of `scale`, and the other arguments are those of `rms_norm`.
    """
    options = axis, epsilon, scale_offset, dtype, axis_name, implementation
    return _normalise(True, checks.floats("x", x), None, scale, bias, *options)["y"]


def add_layer_norm(
    x: ArrayLike,
    residual: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: checks.Axis = -1,
    epsilon: float = 1e-6,
    scale_offset: float = 0.0,
    dtype: DTypeLike | None = None,
    axis_name: checks.AxisName = None,
    implementation: str | None = None,
) -> tuple[jax.Array, jax.Array]:
    """`layer_norm(x + residual, ...)` and `x + residual`, in one kernel, as `add_rms_norm`."""
    options = axis, epsilon, scale_offset, dtype, axis_name, implementation
    x, residual = _addends(x, residual)
    results = _normalise(True, x, residual, scale, bias, *options)
    return results["y"], results["sum"]


def _addends(x: Any, residual: Any) -> tuple[jax.Array, jax.Array]:
    """Both as floats. One that is weakly typed takes the dtype that their sum has."""

    def addend(name: str, value: jax.Array, other: jax.Array) -> jax.Array:
        weak = jax.typeof(value).weak_type and jnp.issubdtype(other.dtype, jnp.floating)
        return checks.floats(name, value.astype(jnp.result_type(value, other)) if weak else value)

    x, residual = checks.array("x", x), checks.array("residual", residual)
    if residual.shape != x.shape:
        raise ValueError(
            f"residual has shape {residual.shape}. Give it the shape of x, {x.shape}; "
            "the arguments begin with x and residual, and the weights follow."
        )
    return addend("x", x, residual), addend("residual", residual, x)


def _normalise(
    centres: bool,
    x: jax.Array,
    residual: jax.Array | None,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    axis: checks.Axis,
    epsilon: float,
    scale_offset: float,
    dtype: DTypeLike | None,
    axis_name: checks.AxisName,
    implementation: str | None,
) -> Arrays:
    row = checks.row(axis, x.ndim, axis_name)
    scale = checks.weight("scale", scale, row, x, residual)
    bias = checks.weight("bias", bias, row, x, residual)
    numbers = checks.number("epsilon", epsilon, least=0), checks.scale_offset(scale_offset, scale)
    op = Norm(row, centres, residual is not None, *numbers, checks.dtype(dtype))
    return apply(op, implementation, x=x, residual=residual, scale=scale, bias=bias)


def _rounded_sum(x: jax.Array, residual: jax.Array) -> tuple[jax.Array, Any]:
    """`widen(x + residual)` with the rounding, which XLA would drop, and the sum's dtype."""
    dtype = jnp.promote_types(x.dtype, residual.dtype)
    total = widen(x) + widen(residual)
    if total.dtype == dtype:
        return total, dtype
    # Fewer exponent bits would flush float16's subnormal numbers to 0.
    total = lax.reduce_precision(total, exponent_bits=8, mantissa_bits=jnp.finfo(dtype).nmant)
    if dtype != jnp.bfloat16:  # Which overflows where float32 does.
        total = jnp.where(abs(total) > float(jnp.finfo(dtype).max), total * jnp.inf, total)
    return total, dtype


@dataclass(frozen=True)
class _Normalisation(RowOp):
    centres: bool
    adds: bool
    epsilon: float
    scale_offset: float

    replicated = ("mean", "drift", "inverse")

    @property
    def name(self) -> str:
        return f"{'add_' if self.adds else ''}{'layer' if self.centres else 'rms'}_norm"

    def unit(self, x: jax.Array) -> tuple[jax.Array, Arrays]:
        """`x` normalised as the kernels do it, and the statistics that took."""
        if not self.centres:  # Without the variance's clamp, a CPU makes this one fusion.
            inverse = lax.rsqrt(self.row.mean(x * x) + self.epsilon)
            return x * inverse, {"inverse": inverse}
        x -= (mean := unfused(self.row.mean(lax.stop_gradient(x))))
        drift = self.row.mean(x)
        inverse = kernels.inverse_deviation(self.row.mean(x * x), drift, self.epsilon)
        return (x - drift) * inverse, {"mean": mean, "drift": drift, "inverse": inverse}

    def scaled(self, x: jax.Array, scale: jax.Array | None) -> jax.Array:
        return x if scale is None else x * (widen(scale) + self.scale_offset)


@dataclass(frozen=True)
class Norm(_Normalisation, Differentiable):
    dtype: Any
    saves: bool = False

    kernels = kernels.FORWARD
    differentiable = ("y", "sum")

    def reference(
        self, x: jax.Array, residual: Any = None, scale: Any = None, bias: Any = None
    ) -> Arrays:
        x, dtype = _rounded_sum(x, residual) if self.adds else (widen(x), x.dtype)
        unit, statistics = self.unit(x)
        y = self.scaled(unit, scale)
        y = (y if bias is None else y + widen(bias)).astype(self.dtype or dtype)
        results = {"y": y} | ({"sum": x.astype(dtype)} if self.adds else {})
        return results | statistics if self.saves else results

    def saving(self, wanted: Wanted) -> "Norm":
        return replace(self, saves=self.centres)

    def keeps(self, wanted: Wanted) -> tuple[str, ...]:
        return "sum" if self.adds else "x", "scale", *self.replicated

    def backward(self, apply: Apply, wanted: Wanted, kept: Arrays) -> Arrays:
        x = kept.pop("sum" if self.adds else "x")
        # `x` and `residual` have the same gradient, which is written once for each dtype.
        dtypes = {name: wanted[name].dtype for name in ("x", "residual") if name in wanted}
        dtype = tuple(dict.fromkeys(dtypes.values())) or (x.dtype,)
        sums = Sums.for_weights(self.row, wanted, "scale", "bias")
        op = NormBackward(
            self.row, self.centres, self.adds, self.epsilon, self.scale_offset, dtype, sums=sums
        )
        gradients = apply(op, x=x, **kept)
        return {"dresidual": gradients["dx"]} | gradients


@dataclass(frozen=True)
class NormBackward(_Normalisation):
    dtype: tuple[Any, ...]  # Of `dx`, and of `dresidual` if that differs.

    kernels = kernels.BACKWARD

    @property
    def name(self) -> str:
        return f"{super().name}_backward"

    def reference(
        self, x: jax.Array, dy: jax.Array, scale: Any = None, dsum: Any = None, **_: Any
    ) -> Arrays:
        """The saved statistics are constants to autodiff, so this takes them again."""
        (unit, statistics), dunit = self.unit(widen(x)), self.scaled(widen(dy), scale)
        dx = dunit - unit * self.row.mean(dunit * unit)
        dx = statistics["inverse"] * (dx - self.row.mean(dunit) if self.centres else dx)
        dx = dx + widen(dsum) if self.adds else dx
        results = dict(zip(("dx", "dresidual"), map(dx.astype, self.dtype), strict=False))
        return results | self.sums.of(dscale=widen(dy) * unit, dbias=widen(dy))
