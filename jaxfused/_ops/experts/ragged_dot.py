"""`ragged_dot`."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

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
from jaxfused._ops import checks, self_check
from jaxfused._ops.experts.groups import edges_of
from jaxfused._ops.experts.products import Outer, Product
from jaxfused._ops.self_check import normal


def ragged_dot(
    lhs: ArrayLike,
    rhs: ArrayLike,
    group_sizes: ArrayLike,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: ArrayLike | None = None,
    *,
    implementation: str | None = None,
) -> jax.Array:
    """`jax.lax.ragged_dot`: consecutive groups of rows, each times a matrix of its own.

    Args:
        lhs: `(rows, inner)`, sorted by group.
        rhs: `(groups, inner, outer)`.
        group_sizes: `(groups,)` integers. Rows past the last group give 0. A negative size counts
            as 0, and the groups stop at the last row.
        precision: As for `jax.lax.dot`.
        preferred_element_type: The result's dtype. None is that of `lhs @ rhs`.
        group_offset: The group of `rhs[0]`, where `rhs` holds only some of `group_sizes`' groups.
            The other groups' rows give 0.
        implementation: The back end. None picks the fastest that can run the call.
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
    with standard_promotion():
        factors = jnp.result_type(lhs, rhs)
    dtype = factors if preferred_element_type is None else preferred_element_type
    op = RaggedDot(1, checks.precision(precision), factors, jax.dtypes.canonicalize_dtype(dtype))
    operands = {"lhs": lhs, "rhs": rhs, "sizes": sizes}
    operands |= {} if group_offset is None else {"offset": offset.reshape(())}
    return apply(op, implementation, **operands)["out"]


@dataclass(frozen=True)
class _Ragged(MatrixOp):
    precision: lax.Precision
    factors_dtype: Any
    dtype: Any

    whole = ("groups", "sizes")

    @property
    def layout(self) -> Mapping[str, str]:
        return {"lhs": "... inner", "sizes": "sizes", "offset": "", "first_row": ""}

    def on_device(self, apply: Apply, specs: Specs, mesh: Any, operands: Arrays) -> Arrays:
        if axes := self.splitting(specs, mesh, *self.token_axes):
            lhs = operands["lhs"]
            first = jnp.int32(lax.axis_index(axes) * lhs.shape[-2]).reshape((1,) * (lhs.ndim - 2))
            operands = operands | {"first_row": operands.get("first_row", 0) + first}
        return super().on_device(apply, specs, mesh, operands)

    def _edges(
        self, rows: Any, groups: Any, sizes: jax.Array, offset: Any = None, first_row: Any = None
    ) -> jax.Array:
        """Among this device's rows."""
        edges = edges_of(sizes, rows if first_row is None else np.iinfo(np.int32).max)
        if offset is not None:
            offset = offset.clip(-groups, sizes.shape[0])
            edges = edges[(offset + jnp.arange(groups + 1)).clip(0, sizes.shape[0])]
        return edges if first_row is None else (edges - first_row).clip(0, rows)


@dataclass(frozen=True)
class RaggedDot(_Ragged, Differentiable):
    transposed: bool = False  # As in the backward pass.

    differentiable = ("out",)

    @property
    def name(self) -> str:
        return "ragged_dot" + "_backward" * self.transposed

    @property
    def layout(self) -> Mapping[str, str]:
        rhs = "groups outer inner" if self.transposed else "groups inner outer"
        return {**super().layout, "rhs": rhs, "out": "... outer"}

    def steps(self, apply: Apply, lhs: jax.Array, rhs: jax.Array, **sizes: jax.Array) -> Arrays:
        rows, groups = lhs.shape[0], rhs.shape[0]
        # The rows before and after the groups are two more, which have no matrix.
        edges = jnp.pad(self._edges(rows, groups, **sizes), 1).at[-1].set(rows)
        return apply(
            Product(self.name, self.precision, self.dtype, self.transposed, clears=True),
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
        gradients = {}
        if "lhs" in wanted:
            dtype = wanted["lhs"].dtype
            op = dataclasses.replace(self, dtype=dtype, transposed=not self.transposed)
            gradients["dlhs"] = apply(op, lhs=kept["dout"], rhs=kept["rhs"], **sizes)["out"]
        if "rhs" in wanted:
            type_, factors = wanted["rhs"], (kept["lhs"], kept["dout"])
            lhs, rhs = factors[::-1] if self.transposed else factors
            outer = RaggedOuter(1, self.precision, self.factors_dtype, type_.dtype, type_.shape[-3])
            gradients["drhs"] = apply(outer, lhs=lhs, dout=rhs, **sizes)["drhs"]
        return gradients


@dataclass(frozen=True)
class RaggedOuter(_Ragged):
    groups: Any

    name = "ragged_dot_backward"

    @property
    def layout(self) -> Mapping[str, str]:
        return {**super().layout, "out": "... outer", "rhs": "groups inner outer"}

    def steps(self, apply: Apply, lhs: jax.Array, dout: jax.Array, **sizes: jax.Array) -> Arrays:
        found = apply(
            Outer(self.name, self.precision, self.dtype),
            lhs=lhs.astype(self.factors_dtype),
            rhs=dout.astype(self.factors_dtype),
            edges=self._edges(lhs.shape[0], self.groups, **sizes),
        )
        return {"drhs": found["out"]}


def _inputs(n: int) -> list[Any]:
    sizes = np.array([3, 0, 1, 4, 2, 1, 5, 0], np.int32) * 31 * n
    return [normal(512 * n, 128), normal(8, 128, 256, seed=1), sizes]


self_check.add(ragged_dot, lax.ragged_dot, _inputs)
