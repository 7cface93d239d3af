"""`dispatch` and `combine`. Each is the other's gradient, and neither needs an atomic."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxfused._dispatch.apply import apply
from jaxfused._dispatch.matrix_op import MatrixOp, Step
from jaxfused._dispatch.op import Apply, Differentiable, Wanted
from jaxfused._kernels.call import Arrays
from jaxfused._kernels.row import widen
from jaxfused._ops import checks, self_check
from jaxfused._ops.experts.kernels import pairs as kernels
from jaxfused._ops.routing.dispatch_plan import DispatchPlan
from jaxfused._ops.rows import take_rows
from jaxfused._ops.self_check import integers, normal


def dispatch(x: ArrayLike, plan: DispatchPlan, *, implementation: str | None = None) -> jax.Array:
    """A copy of each token for each of its `k` experts, in the plan's order. Padding is 0.

    Args:
        x: `(..., features)` tokens.
        plan: `dispatch_plan` of the `(..., k)` indices.
        implementation: The back end. None picks the fastest that can run the call.

    Returns:
        `(tokens * k, features)` rows.
    """
    x, (sizes, places) = checks.array("x", x), _checked(plan)
    checks.has_axes("x", x, 1, "a last axis of features")
    tokens = math.prod(x.shape[:-1])
    k = places.size // tokens if tokens != 0 else 0
    if k * tokens != places.size:
        raise ValueError(
            f"x has shape {x.shape}, but plan has {places.size} pairs, which is no multiple of its "
            f"{tokens} tokens. Make the plan from indices of shape {(*x.shape[:-1], 'k')}."
        )
    operands = {"x": x, "places": places.reshape(*x.shape[:-1], k), "sizes": sizes}
    return apply(Dispatch(x.ndim - 1, "dispatch"), implementation, **operands)["out"]


def combine(
    rows: ArrayLike, weights: ArrayLike, plan: DispatchPlan, *, implementation: str | None = None
) -> jax.Array:
    """Each token's rows, each times its weight, summed. Padding is not read.

    Args:
        rows: `(tokens * k, features)`, in the plan's order.
        weights: `(..., k)`.
        plan: `dispatch_plan` of the `(..., k)` indices.
        implementation: The back end. None picks the fastest that can run the call.

    Returns:
        `(..., features)` tokens, in the dtype of `rows`.
    """
    rows, (sizes, places) = checks.floats("rows", rows), _checked(plan)
    weights = checks.parameter("weights", weights, rows)
    checks.has_axes("weights", weights, 1, "a last axis of k slots")
    if rows.ndim != 2 or rows.shape[0] != places.size:
        raise ValueError(
            f"rows has shape {rows.shape}, but plan has {places.size} pairs. Give rows the shape "
            f"({places.size}, features)."
        )
    if weights.size != places.size:
        raise ValueError(
            f"weights has shape {weights.shape}, but plan has {places.size} pairs. Give weights "
            "the shape of the indices that the plan was made from."
        )
    operands = {"weights": weights, "places": places.reshape(weights.shape), "sizes": sizes}
    return apply(Combine(weights.ndim - 1, "combine"), implementation, rows=rows, **operands)["y"]


def _checked(plan: Any) -> tuple[jax.Array, jax.Array]:
    if not isinstance(plan, DispatchPlan):
        raise TypeError(f"plan is a {type(plan).__name__}. Pass the result of dispatch_plan.")
    sizes = checks.indices("plan.group_sizes", plan.group_sizes)
    places = checks.indices("plan.inverse_order", plan.inverse_order)
    if sizes.ndim != 1 or places.ndim != 1:
        raise ValueError(
            f"plan has group_sizes of shape {sizes.shape} and inverse_order of shape "
            f"{places.shape}. Pass one plan, and map over several with jax.vmap."
        )
    return sizes, places


def _real(places: jax.Array, count: jax.Array) -> jax.Array:
    """`places`, with -1 for padding."""
    return jnp.where((places >= 0) & (places < count), places, -1)


@dataclass(frozen=True)
class Collect(Step):
    kernels = kernels.COLLECT

    def reference(
        self, rows: jax.Array, places: jax.Array, count: jax.Array, weights: Any = None
    ) -> Arrays:
        places = _real(places, count)
        terms = widen(take_rows(rows, places))
        if weights is not None:
            terms *= jnp.where(places < 0, 0, weights)[..., None].astype(terms.dtype)
        return {"y": terms.sum(1).astype(rows.dtype)}


@dataclass(frozen=True)
class Spread(Step):
    """Given `rows`, it also takes the `dots` of each token with its own."""

    kernels = kernels.SPREAD

    def reference(
        self,
        x: jax.Array,
        places: jax.Array,
        count: jax.Array,
        weights: Any = None,
        rows: Any = None,
    ) -> Arrays:
        places, size = _real(places, count), places.size
        unset = jnp.full(size, -1, jnp.int32).at[places.reshape(size)]
        pairs = unset.set(
            jnp.arange(size, dtype=jnp.int32), mode="drop", wrap_negative_indices=False
        )
        out = take_rows(x, pairs // jax.core.max_dim(places.shape[1], 1))
        if weights is not None:
            out = (widen(out) * take_rows(weights.reshape(size, 1), pairs)).astype(x.dtype)
        if rows is None:
            return {"out": out}
        own = jnp.where(places[..., None] < 0, 0, widen(x)[:, None])
        return {"out": out, "dots": (own * widen(take_rows(rows, places))).sum(-1)}


@dataclass(frozen=True)
class _Pairs(MatrixOp):
    name: str

    layout: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(("x", "y"), "... features"),
        **dict.fromkeys(("rows", "out"), "rows features"),
        **dict.fromkeys(("places", "weights", "dots"), "... slots"),
        "sizes": "sizes",
    }

    @property
    def whole(self) -> Sequence[str]:
        return "rows", "slots", "sizes"

    def _run(self, apply: Apply, step: Any, sizes: jax.Array, **operands: jax.Array) -> Arrays:
        return apply(step(self.name), **operands, count=sizes.sum(keepdims=True, dtype=jnp.int32))


@dataclass(frozen=True)
class _Spreading(_Pairs):
    @property
    def whole(self) -> Sequence[str]:
        """The plan's order mixes all the devices' tokens."""
        return *super().whole, *self.token_axes

    def steps(self, apply: Apply, **operands: jax.Array) -> Arrays:
        return self._run(apply, Spread, **operands)


@dataclass(frozen=True)
class Dispatch(_Spreading, Differentiable):
    differentiable = ("out",)

    def keeps(self, wanted: Wanted) -> tuple[str, ...]:
        return "places", "sizes"

    def backward(self, apply: Apply, wanted: Wanted, kept: Arrays) -> Arrays:
        op = Combine(self.token_rank, "dispatch_backward")
        return {"dx": apply(op, rows=kept.pop("dout"), **kept)["y"]}


@dataclass(frozen=True)
class Combine(_Pairs, Differentiable):
    def steps(self, apply: Apply, **operands: jax.Array) -> Arrays:
        return self._run(apply, Collect, **operands)

    def keeps(self, wanted: Wanted) -> tuple[str, ...]:
        return "places", "sizes", "weights", *["rows"] * ("weights" in wanted)

    def backward(self, apply: Apply, wanted: Wanted, kept: Arrays) -> Arrays:
        found = apply(_Spreading(self.token_rank, "combine_backward"), x=kept.pop("dy"), **kept)
        return {"drows": found["out"]} | ({"dweights": found["dots"]} if "dots" in found else {})


def _plan(n: int) -> DispatchPlan:
    indices = integers(1024 * n, below=16)
    order = indices.argsort(kind="stable")
    parts: Any = np.bincount(indices, minlength=16), order, order.argsort()
    return DispatchPlan(*(part.astype(np.int32) for part in parts))


def _plain_combine(rows: jax.Array, weights: jax.Array, plan: DispatchPlan) -> jax.Array:
    return (rows[plan.inverse_order.reshape(weights.shape)] * weights[..., None]).sum(1)


self_check.add(
    dispatch, lambda x, plan: x[plan.order // 4], lambda n: [normal(256 * n, 1024), _plan(n)]
)
self_check.add(
    combine, _plain_combine, lambda n: [normal(1024 * n, 1024), normal(256 * n, 4), _plan(n)]
)
