"""`ragged_dot`."""

from collections.abc import Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxfused._dispatch.apply import apply
from jaxfused._dispatch.matrix_op import MatrixOp
from jaxfused._dispatch.op import Apply, Differentiable, Specs, Wanted
from jaxfused._dispatch.reference import standard_promotion
from jaxfused._kernels.call import Arrays
from jaxfused._kernels.matrices.groups import edges_of
from jaxfused._kernels.types import DType, Mesh, Size
from jaxfused._ops import checks
from jaxfused._ops.experts.steps import GroupedOuter, GroupedProduct


def ragged_dot(
    lhs: ArrayLike,
    rhs: ArrayLike,
    group_sizes: ArrayLike,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: ArrayLike | None = None,
    out_sharding: jax.NamedSharding | jax.P | None = None,
    *,
    implementation: str | None = None,
) -> jax.Array:
    """`jax.lax.ragged_dot`: consecutive groups of rows, each times a matrix of its own.

    It takes the same arguments and gives the same dtypes. As in JAX, mixed dtypes are promoted, so
    cast float32 matrices to bfloat16 yourself if you want them multiplied in bfloat16.

    Args:
        lhs: `(rows, inner)`, sorted by group.
        rhs: `(groups, inner, outer)`.
        group_sizes: `(groups,)` integers. Rows past the last group give 0. A negative size counts
            as 0, and the groups stop at the last row.
        precision: As for `jax.lax.dot`.
        preferred_element_type: The result's dtype. None is the wider of the factors' dtypes.
        group_offset: The group of `rhs[0]`, where `rhs` holds only some of `group_sizes`' groups.
            The other groups' rows give 0.
        out_sharding: The result's sharding under an Explicit mesh. With None, its rows are split
            as those of `lhs` are, and its columns as those of `rhs`.
        implementation: The back end. None picks the fastest that can run the call.

    Returns:
        `(rows, outer)`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxfused
        >>> matrices = jnp.array([[[2.0]], [[3.0]]])
        >>> print(jaxfused.ragged_dot(jnp.ones((4, 1)), matrices, jnp.array([1, 2])).ravel())
        [2. 3. 3. 0.]
    """
    lhs, rhs = checks.array("lhs", lhs), checks.array("rhs", rhs)
    sizes = checks.indices("group_sizes", group_sizes)
    if lhs.ndim != 2 or rhs.ndim != 3 or lhs.shape[1] != rhs.shape[1]:
        raise ValueError(
            f"lhs has shape {lhs.shape} and rhs has shape {rhs.shape}. Give them the shapes "
            "(rows, inner) and (groups, inner, outer)."
        )
    if sizes.ndim != 1 or (group_offset is None and sizes.shape != rhs.shape[:1]):
        raise ValueError(
            f"group_sizes has shape {sizes.shape} and rhs has shape {rhs.shape}. Give group_sizes "
            f"one size a matrix, shape {rhs.shape[:1]}, or pass group_offset with more."
        )
    checks.countable("lhs", lhs.shape[0], "rows")
    offset = checks.indices("group_offset", 0 if group_offset is None else group_offset)
    if offset.size != 1:
        raise ValueError(f"group_offset has shape {offset.shape}. Pass one integer.")
    if preferred_element_type is None:
        corners = (jax.ShapeDtypeStruct((1, 1), factor.dtype) for factor in (lhs, rhs))
        preferred_element_type = jax.eval_shape(lax.dot, *corners).dtype
    dtype = jax.dtypes.canonicalize_dtype(preferred_element_type)
    op = RaggedDot(1, checks.precision(precision), _common_dtype(lhs, rhs), dtype)
    operands = {"lhs": lhs, "rhs": rhs, "sizes": sizes}
    if group_offset is not None:
        operands["offset"] = offset.reshape(())
    out = apply(op, implementation, **operands)["out"]
    return out if out_sharding is None else jax.sharding.reshard(out, out_sharding)


def _common_dtype(*factors: jax.Array | DType) -> DType:
    """A dtype that holds all the factors. JAX promotes no float8, which bfloat16 holds exactly."""

    def promotable(factor: jax.Array | DType) -> DTypeLike | jax.Array:
        dtype = jnp.result_type(factor)
        is_float8 = dtype.itemsize == 1 and jnp.issubdtype(dtype, jnp.floating)
        return jnp.bfloat16 if is_float8 else dtype

    with standard_promotion():
        return jnp.result_type(*map(promotable, factors))


@dataclass(frozen=True)
class _Ragged(MatrixOp):
    precision: lax.Precision
    factors_dtype: DType
    dtype: DType

    whole = ("groups", "sizes")

    @property
    def layout(self) -> Mapping[str, str]:
        return {"lhs": "... inner", "sizes": "sizes", "offset": "", "first_row": ""}

    def on_device(self, apply: Apply, specs: Specs, mesh: Mesh, operands: Arrays) -> Arrays:
        if axes := self.splitting(specs, mesh, *self.token_axes):
            lhs = operands["lhs"]
            first = jnp.int32(lax.axis_index(axes) * lhs.shape[-2]).reshape((1,) * (lhs.ndim - 2))
            operands = operands | {"first_row": operands.get("first_row", 0) + first}
        return super().on_device(apply, specs, mesh, operands)

    def _edges(
        self,
        rows: Size,
        groups: Size,
        sizes: jax.Array,
        offset: jax.Array | None = None,
        first_row: jax.Array | None = None,
    ) -> jax.Array:
        """The groups' edges among this device's `rows`, which start at `first_row` of all."""
        edges = edges_of(sizes, rows if first_row is None else np.iinfo(np.int32).max)
        if offset is not None:
            offset = offset.clip(-groups, sizes.shape[0])
            edges = edges[(offset + jnp.arange(groups + 1)).clip(0, sizes.shape[0])]
        return edges if first_row is None else (edges - first_row).clip(0, rows)


@dataclass(frozen=True)
class RaggedDot(_Ragged, Differentiable):
    transposed: bool = (
        False  # Whether the matrices are read transposed, as for the gradient of lhs.
    )

    differentiable = ("out",)

    @property
    def name(self) -> str:
        return "ragged_dot_backward" if self.transposed else "ragged_dot"

    @property
    def layout(self) -> Mapping[str, str]:
        rhs = "groups outer inner" if self.transposed else "groups inner outer"
        return {**super().layout, "rhs": rhs, "out": "... outer"}

    def steps(self, apply: Apply, lhs: jax.Array, rhs: jax.Array, **sizes: jax.Array) -> Arrays:
        rows, groups = lhs.shape[0], rhs.shape[0]
        # The rows before and after the groups form two more groups. They have no matrix, so give 0.
        edges = jnp.pad(self._edges(rows, groups, **sizes), 1).at[-1].set(rows)
        return apply(
            GroupedProduct(self.name, self.precision, self.dtype, self.transposed),
            lhs=lhs.astype(self.factors_dtype),
            rhs=rhs.astype(self.factors_dtype),
            edges=edges,
            matrices=jnp.arange(-1, groups + 1, dtype=jnp.int32),
        )

    def keeps(self, wanted: Wanted) -> tuple[str, ...]:
        others = [other for name, other in (("rhs", "lhs"), ("lhs", "rhs")) if name in wanted]
        return *others, "sizes", "offset"

    def backward(self, apply: Apply, wanted: Wanted, kept: Arrays) -> Arrays:
        sizes = {name: kept[name] for name in ("sizes", "offset") if name in kept}
        gradients, factors_dtype = {}, self.factors_dtype
        if factors_dtype == jnp.float16:  # A wider cotangent may be far outside float16's range.
            factors_dtype = _common_dtype(factors_dtype, kept["dout"])
        if "lhs" in wanted:
            op = RaggedDot(
                1, self.precision, factors_dtype, wanted["lhs"].dtype, not self.transposed
            )
            gradients["dlhs"] = apply(op, lhs=kept["dout"], rhs=kept["rhs"], **sizes)["out"]
        if "rhs" in wanted:
            type_, factors = wanted["rhs"], (kept["lhs"], kept["dout"])
            lhs, rhs = factors[::-1] if self.transposed else factors
            outer = RaggedOuter(1, self.precision, factors_dtype, type_.dtype, type_.shape[-3])
            gradients["drhs"] = apply(outer, lhs=lhs, dout=rhs, **sizes)["drhs"]
        return gradients


@dataclass(frozen=True)
class RaggedOuter(_Ragged):
    """The gradient of `rhs`."""

    groups: Size

    name = "ragged_dot_backward"

    @property
    def layout(self) -> Mapping[str, str]:
        return {**super().layout, "out": "... outer", "rhs": "groups inner outer"}

    def steps(self, apply: Apply, lhs: jax.Array, dout: jax.Array, **sizes: jax.Array) -> Arrays:
        found = apply(
            GroupedOuter(self.name, self.precision, self.dtype),
            left=lhs.astype(self.factors_dtype),
            right=dout.astype(self.factors_dtype),
            edges=self._edges(lhs.shape[0], self.groups, **sizes),
        )
        return {"drhs": found["out"]}
