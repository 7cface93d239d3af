"""`rms_norm_rope`: the norm of queries and keys, with the rotary embedding that follows it."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxfused._dispatch.apply import apply
from jaxfused._dispatch.op import Apply, Differentiable, Wanted
from jaxfused._dispatch.row_op import RowOp
from jaxfused._kernels.call import Arrays
from jaxfused._kernels.row import Row, Sums, widen
from jaxfused._kernels.types import DType, Size
from jaxfused._ops import checks
from jaxfused._ops.norms.kernels import rope as kernels
from jaxfused._ops.norms.norms import Norm, NormBackward


def rms_norm_rope(
    x: ArrayLike,
    scale: ArrayLike | None,
    cos: ArrayLike,
    sin: ArrayLike,
    *,
    epsilon: float = 1e-6,
    scale_offset: float = 0.0,
    interleaved: bool = False,
    rotary_dim: int | None = None,
    dtype: DTypeLike | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """`rms_norm` over the last axis and then the rotary embedding, as in Qwen3 and Gemma 3.

    After the norm, each pair of features `(a, b)` becomes `(a cos - b sin, b cos + a sin)`.

    Args:
        x: Queries or keys, such as `(batch, length, heads, features)`.
        scale: `(features,)`, or None.
        cos: One column for each pair, broadcast over the other axes of `x`. For the shape above
            that is `(length, 1, rotary_dim / 2)`. If a table repeats its half, as Hugging Face's
            do, pass its first half. The tables' own gradients, if wanted, run in jnp.
        sin: The sines, in the same form as `cos`.
        epsilon: Added to the mean square.
        scale_offset: Added to `scale`. Gemma uses 1.
        interleaved: Pairs feature `2i` with `2i + 1`, instead of `i` with `i + rotary_dim / 2`.
        rotary_dim: How many of the first features rotate. None means all.
        dtype: The result's dtype. None means that of `x`.
        implementation: The back end. None picks the fastest that can run the call.

    Returns:
        The normalised and rotated array, with the shape of `x`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxfused
        >>> queries = jnp.ones((1, 3, 2, 4))  # (batch, length, heads, features)
        >>> angles = jnp.arange(3.0)[:, None, None] * 10_000 ** -(jnp.arange(2) / 2)
        >>> rotated = jaxfused.rms_norm_rope(queries, None, jnp.cos(angles), jnp.sin(angles))
        >>> print(*(f"{y:.2f}" for y in rotated[0, 1, 0]))
        -0.30 0.99 1.38 1.01
    """
    x = checks.floats("x", x)
    checks.has_axes("x", x, 1, "an axis of features")
    rotating = x.shape[-1]
    if rotary_dim is not None:
        rotating = checks.integer("rotary_dim", rotary_dim, least=0, most=x.shape[-1])
    if rotating % 2:
        given = f"x has {rotating} features" if rotary_dim is None else f"rotary_dim is {rotating}"
        raise ValueError(f"{given}, and features rotate in pairs. Pass an even rotary_dim.")
    cos, sin = _table("cos", cos, x, rotating), _table("sin", sin, x, rotating)
    scale = checks.weight("scale", scale, Row(), x)
    op = Rope(
        Row(),
        checks.number("epsilon", epsilon, least=0),
        checks.scale_offset(scale_offset, scale),
        checks.flag("interleaved", interleaved),
        checks.dtype(dtype),
    )
    return apply(op, implementation, x=x, scale=scale, cos=cos, sin=sin)["y"]


def _table(name: str, value: ArrayLike, x: jax.Array, rotating: Size) -> jax.Array:
    table, pairs = checks.parameter(name, value, x), rotating // 2
    if table.shape[-1:] != (pairs,):
        raise ValueError(
            f"{name} has shape {table.shape}, but {rotating} rotating features need {pairs} "
            "columns, one a pair. If only some features rotate, say how many with rotary_dim. If "
            "the table repeats its half, as Hugging Face's do, pass its first half."
        )
    meaning = f"x with one column a pair (a table for all heads is often `{name}[..., None, :]`)"
    checks.broadcasts_to(name, table, (*x.shape[:-1], pairs), of=meaning)
    return table


@dataclass(frozen=True)
class _Rotation(RowOp):
    epsilon: float
    scale_offset: float
    interleaved: bool
    dtype: DType | None

    splits = False

    def _normalised(self, x: jax.Array, scale: jax.Array | None) -> jax.Array:
        norm = Norm(
            self.row,
            centres=False,
            adds=False,
            epsilon=self.epsilon,
            scale_offset=self.scale_offset,
            dtype=None,
        )
        return norm.reference(widen(x), scale=scale)["y"]

    def _pairs(self, x: jax.Array, count: Size) -> tuple[jax.Array, jax.Array]:
        if self.interleaved:
            return x[..., 0 : 2 * count : 2], x[..., 1 : 2 * count : 2]
        return x[..., :count], x[..., count : 2 * count]

    def _rotated(self, x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
        count = cos.shape[-1]
        a, b = self._pairs(x, count)
        cos, sin = widen(cos), widen(sin)
        pairs = jnp.stack([a * cos - b * sin, b * cos + a * sin], -1 if self.interleaved else -2)
        return jnp.concatenate([pairs.reshape(*x.shape[:-1], 2 * count), x[..., 2 * count :]], -1)


@dataclass(frozen=True)
class Rope(_Rotation, Differentiable):
    name = "rms_norm_rope"
    kernels = kernels.FORWARD

    def reference(
        self, x: jax.Array, cos: jax.Array, sin: jax.Array, scale: jax.Array | None = None
    ) -> Arrays:
        y = self._rotated(self._normalised(x, scale), cos, sin)
        return {"y": y.astype(self.dtype or x.dtype)}

    def keeps(self, wanted: Wanted) -> tuple[str, ...]:
        return "x", "scale", "cos", "sin"

    def backward(self, apply: Apply, wanted: Wanted, kept: Arrays) -> Arrays:
        sums = Sums.for_weights(self.row, wanted, "scale")
        gradients = apply(RopeBackward(self.row, **self.options, sums=sums), **kept)
        if "cos" in wanted or "sin" in wanted:
            gradients |= apply(TablesBackward(self.row, **self.options), **kept)
        return gradients


@dataclass(frozen=True)
class RopeBackward(_Rotation):
    name = "rms_norm_rope_backward"
    kernels = kernels.BACKWARD

    def reference(
        self,
        x: jax.Array,
        cos: jax.Array,
        sin: jax.Array,
        dy: jax.Array,
        scale: jax.Array | None = None,
    ) -> Arrays:
        norm = NormBackward(
            self.row,
            centres=False,
            adds=False,
            epsilon=self.epsilon,
            scale_offset=self.scale_offset,
            dtype=(x.dtype,),
            sums=self.sums,
        )
        return norm.reference(x, self._rotated(widen(dy), cos, -sin), scale)


@dataclass(frozen=True)
class TablesBackward(_Rotation):
    """The gradients of `cos` and `sin`.

    They have no kernel: few models learn their angles, and XLA fuses this with the sum over heads.
    """

    name = "rms_norm_rope_tables_backward"

    def reference(
        self,
        x: jax.Array,
        cos: jax.Array,
        sin: jax.Array,
        dy: jax.Array,
        scale: jax.Array | None = None,
    ) -> Arrays:
        a, b = self._pairs(self._normalised(x, scale), cos.shape[-1])
        da, db = self._pairs(widen(dy), cos.shape[-1])
        return {"dcos": a * da + b * db, "dsin": a * db - b * da}
