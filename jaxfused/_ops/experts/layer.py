"""`mixture_of_experts`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxfused._dispatch.apply import apply
from jaxfused._dispatch.matrix_op import MatrixOp
from jaxfused._dispatch.op import Apply, Differentiable, Wanted
from jaxfused._kernels.call import Arrays
from jaxfused._kernels.row import Row
from jaxfused._ops import checks, self_check
from jaxfused._ops.experts.activation import Activation, traced
from jaxfused._ops.experts.groups import edges_of
from jaxfused._ops.experts.hidden import Hidden, HiddenGradient
from jaxfused._ops.experts.kernels.hidden import PRE_ACTIVATIONS
from jaxfused._ops.experts.pairs import Collect, combine, dispatch
from jaxfused._ops.experts.products import Outer, Product
from jaxfused._ops.experts.ragged_dot import ragged_dot
from jaxfused._ops.routing.dispatch_plan import Plan, dispatch_plan
from jaxfused._ops.rows import accumulator
from jaxfused._ops.self_check import integers, normal

_MATRICES = ("gate", "up", "down")
# With this many experts for each pair, few pairs share one, and sorting them gains nothing.
_EXPERTS_FOR_A_PAIR = 8


def mixture_of_experts(
    x: ArrayLike,
    weights: ArrayLike,
    indices: ArrayLike,
    gate: ArrayLike | None,
    up: ArrayLike,
    down: ArrayLike,
    *,
    activation: Callable[[jax.Array], jax.Array] = jax.nn.silu,
    implementation: str | None = None,
) -> jax.Array:
    """The layer after a router. No token is dropped.

    A token's result is the sum, over its experts `e`, of
    `weight * (activation(x @ gate[e]) * (x @ up[e])) @ down[e]`.

    Args:
        x: `(..., features)` tokens. Matrices that are wider are multiplied in this dtype.
        weights: `(..., k)`, as `top_k_routing` gives them.
        indices: `(..., k)` experts. An index out of range is padding, and adds nothing.
        gate: `(experts, features, hidden)`. With None, the middle is `activation(x @ up[e])`.
        up: `(experts, features, hidden)`.
        down: `(experts, hidden, features)`.
        activation: Any elementwise function.
        implementation: The back end. None picks the fastest that can run the call.
    """
    x, indices = checks.floats("x", x), checks.indices("indices", indices)
    weights = checks.parameter("weights", weights, x)
    given = {"up": up, "down": down} if gate is None else {"gate": gate, "up": up, "down": down}
    matrices = {name: checks.parameter(name, matrix, x) for name, matrix in given.items()}
    _check_shapes(x, weights, indices, **matrices)
    if not callable(activation):
        raise TypeError(f"activation is {activation!r}. Pass a function, such as jax.nn.silu.")
    dtype = checks.factor_dtype(x, *matrices.values())
    wide = accumulator(dtype)
    if fused := traced(activation, matrices["up"].shape[2], wide):
        op = Layer(x.ndim - 1, checks.precision(), fused, dtype)
        return apply(op, implementation, x=x, weights=weights, indices=indices, **matrices)["y"]

    def multiply(rows: jax.Array, name: str, result: Any) -> jax.Array:
        factors = rows.astype(dtype), matrices[name].astype(dtype)
        return ragged_dot(*factors, plan.group_sizes, None, result, implementation=implementation)

    plan = dispatch_plan(indices, matrices["up"].shape[0], implementation=implementation)
    rows = dispatch(x, plan, implementation=implementation)
    raised = multiply(rows, "up", wide)
    hidden = (
        activation(raised) if gate is None else activation(multiply(rows, "gate", wide)) * raised
    )
    return combine(multiply(hidden, "down", dtype), weights, plan, implementation=implementation)


def _check_shapes(x: jax.Array, weights: jax.Array, indices: jax.Array, **matrices: Any) -> None:
    def require(name: str, array: jax.Array, fits: bool, shape: Any, other: str, of: Any) -> None:
        if not fits:
            raise ValueError(
                f"{name} has shape {array.shape}, and {other} has shape {of.shape}. "
                f"Give {name} the shape {shape}."
            )

    checks.has_axes("x", x, 1, "a last axis of features")
    (*tokens, features), up = x.shape, matrices["up"]
    fits = indices.ndim == x.ndim and list(indices.shape[:-1]) == tokens
    require("indices", indices, fits, f"({', '.join(map(str, [*tokens, 'k']))})", "x", x)
    require("weights", weights, weights.shape == indices.shape, indices.shape, "indices", indices)
    fits = up.ndim == 3 and up.shape[1] == features and up.shape[0] != 0
    require("up", up, fits, f"(experts, {features}, hidden), with at least one expert", "x", x)
    for name, shape in ("gate", up.shape), ("down", (up.shape[0], up.shape[2], features)):
        if name in matrices:
            require(name, matrices[name], matrices[name].shape == shape, shape, "up", up)
    checks.countable("indices", indices.size, "entries")


@dataclass(frozen=True)
class _Experts(MatrixOp):
    precision: lax.Precision
    activation: Activation
    dtype: Any

    layout: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(("x", "y"), "... features"),
        **dict.fromkeys(("weights", "indices"), "... slots"),
        **dict.fromkeys(("gate", "up"), "experts features hidden"),
        **dict.fromkeys(PRE_ACTIVATIONS.values(), "... slots hidden"),
        "down": "experts hidden features",
    }
    whole = ("experts", "features", "slots")

    def _sorted(self, apply: Apply, indices: jax.Array, experts: Any) -> tuple[Arrays, Arrays]:
        """What the products need to know of this device's pairs, and what `Collect` does."""
        plan = apply(Plan(Row(), experts, self.name), indices=indices.reshape(indices.size))
        edges = edges_of(plan["group_sizes"], indices.size)
        places = {"places": plan["inverse_order"].reshape(indices.shape), "count": edges[-1:]}
        return {"order": plan["order"], "edges": edges}, places

    def _factors(self, operands: Arrays, *names: str) -> Arrays:
        return {name: operands[name].astype(self.dtype) for name in names if name in operands}


def _unsorted(indices: jax.Array, experts: int) -> tuple[Arrays, Arrays]:
    """As `_sorted`, with each pair a group of its own."""
    edges = jnp.arange(indices.size + 1, dtype=jnp.int32)
    is_real = (indices >= 0) & (indices < experts)
    places = jnp.where(is_real, edges[:-1].reshape(indices.shape), -1)
    groups = {"order": edges[:-1], "edges": edges, "matrices": indices.ravel()}
    return groups, {"places": places, "count": edges[-1:]}


@dataclass(frozen=True)
class _Forward(_Experts):
    """If it `saves`, the pre-activations are results too, with derivatives from the reference."""

    name = "mixture_of_experts"
    is_per_token = True
    saves = True

    def steps(self, apply: Apply, weights: jax.Array, indices: jax.Array, **rest: Any) -> Arrays:
        (experts, _, width), pairs = rest["up"].shape, indices.size
        are_few = isinstance(pairs * experts, int) and 0 < pairs * _EXPERTS_FOR_A_PAIR <= experts
        if are_few and not self.saves:
            groups, places = _unsorted(indices, experts)
        else:
            groups, places = self._sorted(apply, indices, experts)
        middle = Hidden(self.name, self.precision, self.activation, indices.shape[1], self.saves)
        found = apply(middle, **self._factors(rest, "x", "gate", "up"), **groups)
        del groups["order"]
        down = Product(self.name, self.precision, self.dtype)
        rows = apply(down, lhs=found.pop("hidden"), rhs=rest["down"].astype(self.dtype), **groups)
        saved = {name: array.reshape(*indices.shape, width) for name, array in found.items()}
        return saved | apply(Collect(self.name), rows=rows["out"], **places, weights=weights)


@dataclass(frozen=True)
class Layer(_Forward, Differentiable):
    saves = False

    def saving(self, wanted: Wanted) -> _Forward:
        return _Forward(**vars(self))

    def keeps(self, wanted: Wanted) -> tuple[str, ...]:
        return "x", "weights", "indices", *_MATRICES, *PRE_ACTIVATIONS.values()

    def backward(self, apply: Apply, wanted: Wanted, kept: Arrays) -> Arrays:
        return apply(_Backward(**vars(self), wanted=tuple(wanted)), **kept)


@dataclass(frozen=True)
class _Backward(_Experts):
    wanted: tuple[str, ...]

    name = "mixture_of_experts_backward"

    def steps(self, apply: Apply, indices: jax.Array, **operands: jax.Array) -> Arrays:
        (experts, _, width), pairs, k = operands["up"].shape, indices.size, indices.shape[1]
        groups, places = self._sorted(apply, indices, experts)
        factors = self._factors(operands, "x", "dy", *_MATRICES)
        firsts = {name: saved for name, saved in PRE_ACTIVATIONS.items() if name in operands}
        middle = apply(
            HiddenGradient(self.name, self.precision, self.activation, k),
            dy=factors["dy"],
            down=factors["down"],
            **{saved: operands[saved].reshape(pairs, width) for saved in firsts.values()},
            weights=operands["weights"].reshape(pairs),
            **groups,
        )
        tokens = groups["order"] // jax.core.max_dim(k, 1)

        def gradient(name: str) -> jax.Array:
            dtype = operands[name].dtype
            if name == "weights":
                is_real = (indices >= 0) & (indices < experts)
                dweights = middle["dweights"].reshape(indices.shape)
                return jnp.where(is_real, dweights, 0).astype(dtype)
            if name == "x":
                terms: Arrays = {}
                for number, (matrix, saved) in zip(("", "2"), firsts.items(), strict=False):
                    terms |= {f"lhs{number}": middle[f"d{saved}"], f"rhs{number}": factors[matrix]}
                product = Product(self.name, self.precision, self.dtype, transposed=True)
                rows = apply(product, **terms, edges=groups["edges"])["out"]
                return apply(Collect(self.name), rows=rows, **places)["y"]
            lhs, rhs = ("dy", "weighted") if name == "down" else ("x", f"d{firsts[name]}")
            outer = Outer(self.name, self.precision, dtype, transposed=name == "down")
            arrays = {"lhs": factors[lhs], "rhs": middle[rhs], "edges": groups["edges"]}
            return apply(outer, **arrays, tokens=tokens)["out"]

        return {f"d{name}": gradient(name) for name in self.wanted}


def _plain(x: Any, weights: Any, indices: Any, gate: Any, up: Any, down: Any) -> jax.Array:
    shares = (jax.nn.one_hot(indices, len(up)) * weights[..., None]).sum(1)
    return jnp.einsum("te,etf->tf", shares, (jax.nn.silu(x @ gate) * (x @ up)) @ down)


def _inputs(n: int) -> list[Any]:
    matrices = (normal(8, 128, 128, seed=seed) / 11 for seed in (1, 2, 3))
    return [normal(256 * n, 128), normal(256 * n, 2), integers(256 * n, 2, below=8), *matrices]


self_check.add(mixture_of_experts, _plain, _inputs)
