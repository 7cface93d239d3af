"""`rms_norm` and `layer_norm`, each with or without the residual sum before it."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxfused._dispatch.apply import apply
from jaxfused._dispatch.op import Apply, Differentiable, Wanted
from jaxfused._dispatch.row_op import RowOp
from jaxfused._kernels.call import Arrays
from jaxfused._kernels.row import Sums, unfused, widen
from jaxfused._kernels.types import DType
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
    """RMSNorm: `x * rsqrt(mean(x**2) + epsilon) * (scale + scale_offset)`, in at least float32.

    Args:
        x: An array of any shape.
        scale: One weight for each feature. It has the shape of the axes in `axis`, in the order
            that they have in `x`. Its gradient is summed in float32, with the same bits on every
            run.
        axis: The axis or axes that are normalised.
        epsilon: Added to the mean square.
        scale_offset: Added to `scale`. Gemma uses 1.
        dtype: The result's dtype. None means that of `x`, whatever `scale` has.
        axis_name: Inside `shard_map`, the mesh axis or axes over which `axis` is split. The
            weights are then split in the same way.
        implementation: The back end. None picks the fastest that can run the call.

    Returns:
        The normalised array, with the shape of `x`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxfused
        >>> x = jnp.array([3.0, 4.0], jnp.bfloat16)
        >>> y = jaxfused.rms_norm(x, jnp.array([1.0, 10.0]), dtype=jnp.float32)
        >>> print(*(f"{value:.2f}" for value in y))
        0.85 11.31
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
    """The residual sum `x + residual` and its `rms_norm`, from one kernel.

    Args:
        x: An array of any shape.
        residual: An array with the shape of `x`. If their dtypes differ, the sum has the promoted
            one. A weakly typed array, such as `jnp.full(shape, 0.0)`, takes the other's dtype, as
            in `x + residual`.
        scale: One weight for each feature. It has the shape of the axes in `axis`, in the order
            that they have in `x`. Its gradient is summed in float32, with the same bits on every
            run.
        axis: The axis or axes that are normalised.
        epsilon: Added to the mean square.
        scale_offset: Added to `scale`. Gemma uses 1.
        dtype: The norm's dtype. None means that of the sum, whatever `scale` has.
        axis_name: Inside `shard_map`, the mesh axis or axes over which `axis` is split. The
            weights are then split in the same way.
        implementation: The back end. None picks the fastest that can run the call.

    Returns:
        The norm of the sum, and the sum.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxfused
        >>> x, residual = jnp.array([3.0, 4.0], jnp.bfloat16), jnp.ones(2, jnp.float32)
        >>> normalised, stream = jaxfused.add_rms_norm(x, residual, dtype=x.dtype)
        >>> print(normalised.dtype, stream.dtype, stream)
        bfloat16 float32 [4. 5.]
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
    """LayerNorm: `rms_norm(x - mean(x), scale) + bias`, in at least float32 and rounded once.

    The variance is that of the centred values, so a large mean costs no accuracy.

    Args:
        x: An array of any shape.
        scale: One weight for each feature. It has the shape of the axes in `axis`, in the order
            that they have in `x`. Its gradient is summed in float32, with the same bits on every
            run.
        bias: Added last. It has the shape of `scale`.
        axis: The axis or axes that are normalised.
        epsilon: Added to the variance.
        scale_offset: Added to `scale`. Gemma uses 1.
        dtype: The result's dtype. None means that of `x`, whatever `scale` has.
        axis_name: Inside `shard_map`, the mesh axis or axes over which `axis` is split. The
            weights are then split in the same way.
        implementation: The back end. None picks the fastest that can run the call.

    Returns:
        The normalised array, with the shape of `x`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxfused
        >>> print(*(f"{y:.2f}" for y in jaxfused.layer_norm(10_000 + jnp.arange(4.0))))
        -1.34 -0.45 0.45 1.34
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
    """The residual sum `x + residual` and its `layer_norm`, from one kernel.

    Args:
        x: An array of any shape.
        residual: An array with the shape of `x`. If their dtypes differ, the sum has the promoted
            one. A weakly typed array, such as `jnp.full(shape, 0.0)`, takes the other's dtype, as
            in `x + residual`.
        scale: One weight for each feature. It has the shape of the axes in `axis`, in the order
            that they have in `x`. Its gradient is summed in float32, with the same bits on every
            run.
        bias: Added last. It has the shape of `scale`.
        axis: The axis or axes that are normalised.
        epsilon: Added to the variance.
        scale_offset: Added to `scale`. Gemma uses 1.
        dtype: The norm's dtype. None means that of the sum, whatever `scale` has.
        axis_name: Inside `shard_map`, the mesh axis or axes over which `axis` is split. The
            weights are then split in the same way.
        implementation: The back end. None picks the fastest that can run the call.

    Returns:
        The norm of the sum, and the sum.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxfused
        >>> normalised, stream = jaxfused.add_layer_norm(jnp.array([0.0, 2.0]), jnp.ones(2))
        >>> print(*(f"{y:.2f}" for y in normalised), stream)
        -1.00 1.00 [1. 3.]
    """
    options = axis, epsilon, scale_offset, dtype, axis_name, implementation
    x, residual = _addends(x, residual)
    results = _normalise(True, x, residual, scale, bias, *options)
    return results["y"], results["sum"]


def _addends(x: ArrayLike, residual: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """The two addends as floats. One that is weakly typed takes the dtype that their sum has."""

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
    op = Norm(
        row,
        centres=centres,
        adds=residual is not None,
        epsilon=checks.number("epsilon", epsilon, least=0),
        scale_offset=checks.scale_offset(scale_offset, scale),
        dtype=checks.dtype(dtype),
    )
    return apply(op, implementation, x=x, residual=residual, scale=scale, bias=bias)


def _rounded_sum(x: jax.Array, residual: jax.Array) -> tuple[jax.Array, DType]:
    """The sum in at least float32, and its own dtype. XLA would drop a rounding by two casts."""
    dtype = jnp.promote_types(x.dtype, residual.dtype)
    total = widen(x) + widen(residual)
    if total.dtype == dtype:
        return total, dtype
    # Fewer exponent bits would flush float16's subnormal numbers to 0.
    total = lax.reduce_precision(total, exponent_bits=8, mantissa_bits=jnp.finfo(dtype).nmant)
    if dtype != jnp.bfloat16:  # bfloat16 overflows where float32 does.
        total = jnp.where(abs(total) > float(jnp.finfo(dtype).max), total * jnp.inf, total)
    return total, dtype


@dataclass(frozen=True)
class _Normalisation(RowOp):
    centres: bool  # Whether the mean is taken out first, as LayerNorm does.
    adds: bool  # Whether a residual is added first.
    epsilon: float
    scale_offset: float

    replicated = ("mean", "drift", "inverse")

    @property
    def name(self) -> str:
        return f"{'add_' if self.adds else ''}{'layer' if self.centres else 'rms'}_norm"

    def normalised(self, x: jax.Array) -> tuple[jax.Array, Arrays]:
        """`x` normalised as the kernels do it, and the statistics that they save."""
        if not self.centres:  # Without the variance's clamp, a CPU makes this one fusion.
            inverse = lax.rsqrt(self.row.mean(x * x) + self.epsilon)
            return x * inverse, {"inverse": inverse}
        mean = unfused(self.row.mean(lax.stop_gradient(x)))
        x -= mean
        drift = self.row.mean(x)
        inverse = kernels.inverse_deviation(self.row.mean(x * x), drift, self.epsilon)
        return (x - drift) * inverse, {"mean": mean, "drift": drift, "inverse": inverse}

    def scaled(self, x: jax.Array, scale: jax.Array | None) -> jax.Array:
        return x if scale is None else x * (widen(scale) + self.scale_offset)


@dataclass(frozen=True)
class Norm(_Normalisation, Differentiable):
    dtype: DType | None
    saves: bool = False  # Whether the statistics are among the results.

    kernels = kernels.FORWARD
    differentiable = ("y", "sum")

    def reference(
        self,
        x: jax.Array,
        residual: jax.Array | None = None,
        scale: jax.Array | None = None,
        bias: jax.Array | None = None,
    ) -> Arrays:
        x, dtype = (widen(x), x.dtype) if residual is None else _rounded_sum(x, residual)
        unit, statistics = self.normalised(x)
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
    dtype: tuple[DType, ...]  # The dtype of `dx`, and that of `dresidual` if that differs.

    kernels = kernels.BACKWARD

    @property
    def name(self) -> str:
        return f"{super().name}_backward"

    def reference(
        self,
        x: jax.Array,
        dy: jax.Array,
        scale: jax.Array | None = None,
        dsum: jax.Array | None = None,
        **_: jax.Array,
    ) -> Arrays:
        """The saved statistics are constants to autodiff, so this takes them again."""
        unit, statistics = self.normalised(widen(x))
        dunit = self.scaled(widen(dy), scale)
        dx = dunit - unit * self.row.mean(dunit * unit)
        dx = statistics["inverse"] * (dx - self.row.mean(dunit) if self.centres else dx)
        dx = dx if dsum is None else dx + widen(dsum)
        results = {"dx": dx.astype(self.dtype[0])}
        if len(self.dtype) > 1:
            results["dresidual"] = dx.astype(self.dtype[1])
        return results | self.sums.of(dscale=widen(dy) * unit, dbias=widen(dy))
