"""`dispatch` and `combine`. Each is the other's gradient, and neither needs an atomic."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxfused._dispatch.apply import apply
from jaxfused._dispatch.matrix_op import MatrixOp, Step
from jaxfused._dispatch.op import Apply, Differentiable, Wanted
from jaxfused._kernels.call import Arrays
from jaxfused._ops import checks
from jaxfused._ops.experts.steps import Collect, Spread
from jaxfused._ops.routing.dispatch_plan import DispatchPlan


def dispatch(x: ArrayLike, plan: DispatchPlan, *, implementation: str | None = None) -> jax.Array:
    """A copy of each token for each of its `k` experts, in the plan's order. Padding is 0.

    `dispatch`, `ragged_dot` and `combine` are the parts of an expert layer of your own. Do not edit
    the plan. To drop a pair, give it an index out of range before `dispatch_plan`.

    Args:
        x: `(..., features)` tokens.
        plan: `dispatch_plan` of the `(..., k)` indices.
        implementation: The back end. None picks the fastest that can run the call.

    Returns:
        `(tokens * k, features)` rows.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxfused
        >>> plan = jaxfused.dispatch_plan(jnp.array([[1, 2], [0, 2]]), 4)
        >>> print(jaxfused.dispatch(jnp.array([[10.0], [20.0]]), plan).ravel())
        [20. 10. 10. 20.]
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

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxfused
        >>> plan = jaxfused.dispatch_plan(jnp.array([[1, 2], [0, 2]]), 4)
        >>> rows = jnp.array([[20.0], [10.0], [30.0], [40.0]])
        >>> print(jaxfused.combine(rows, jnp.full((2, 2), 0.5), plan).ravel())
        [20. 30.]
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


def _checked(plan: object) -> tuple[jax.Array, jax.Array]:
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

    def _run(
        self, apply: Apply, step: type[Step], sizes: jax.Array, **operands: jax.Array
    ) -> Arrays:
        return apply(step(self.name), **operands, count=sizes.sum(keepdims=True, dtype=jnp.int32))


@dataclass(frozen=True)
class _Spreading(_Pairs):
    """From tokens to rows: `dispatch`, and the backward pass of `combine`."""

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
        kept = "places", "sizes", "weights"
        return (*kept, "rows") if "weights" in wanted else kept

    def backward(self, apply: Apply, wanted: Wanted, kept: Arrays) -> Arrays:
        found = apply(_Spreading(self.token_rank, "combine_backward"), x=kept.pop("dy"), **kept)
        gradients = {"drows": found["out"]}
        if "dots" in found:
            gradients["dweights"] = found["dots"]
        return gradients
