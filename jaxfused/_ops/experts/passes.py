"""The expert layer's forward and backward pass on one device, as lists of steps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxfused._dispatch.matrix_op import MatrixOp
from jaxfused._dispatch.op import Apply, Differentiable, Op, Specs, Wanted
from jaxfused._kernels.call import Arrays
from jaxfused._kernels.matrices.groups import edges_of
from jaxfused._kernels.row import Row, widen
from jaxfused._kernels.types import DType, Mesh, Size
from jaxfused._ops.experts.gating import Gating
from jaxfused._ops.experts.layout import Layout
from jaxfused._ops.experts.steps import (
    Collect,
    GroupedOuter,
    GroupedProduct,
    GroupedSum,
    Hidden,
    HiddenGradient,
    Spread,
)
from jaxfused._ops.routing.dispatch_plan import Plan
from jaxfused._ops.rows import take_rows

PRE_ACTIVATIONS = ("pre_gate", "pre_up")
# With this many experts for each pair, few pairs share one, and sorting them gains nothing.
_EXPERTS_FOR_A_PAIR = 8


class Rows(NamedTuple):
    """How the pairs are lined up for the products. `steps.py` describes the fields."""

    order: jax.Array
    places: jax.Array
    edges: jax.Array
    matrices: jax.Array | None = None

    @property
    def by_token(self) -> Arrays:
        """The operands with which a token finds its rows."""
        return {"places": self.places, "count": self.edges[-1:]}


def _sorted(apply: Apply, name: str, indices: jax.Array, experts: Size) -> Rows:
    """Sort the pairs by expert, with padding last."""
    plan = apply(Plan(Row(), experts, name), indices=indices.reshape(indices.size))
    places = plan["inverse_order"].reshape(indices.shape)
    return Rows(plan["order"], places, edges_of(plan["group_sizes"], indices.size))


def _unsorted(indices: jax.Array, experts: Size) -> Rows:
    """Leave the pairs as they are, each a group of its own."""
    edges = jnp.arange(indices.size + 1, dtype=jnp.int32)
    places = jnp.where(_is_real(indices, experts), edges[:-1].reshape(indices.shape), -1)
    return Rows(edges[:-1], places, edges, matrices=indices.ravel())


def _is_real(indices: jax.Array, experts: Size) -> jax.Array:
    return (indices >= 0) & (indices < experts)


def _given(**operands: jax.Array | None) -> Arrays:
    return {name: array for name, array in operands.items() if array is not None}


@dataclass(frozen=True)
class _Pass(MatrixOp):
    precision: lax.Precision
    gating: Gating
    storage: Layout
    dtype: DType  # Of the products' factors.

    @property
    def layout(self) -> Mapping[str, str]:
        return {
            **dict.fromkeys(("x", "y"), "... features"),
            **dict.fromkeys(("weights", "indices"), "... slots"),
            **dict.fromkeys(PRE_ACTIVATIONS, "... slots hidden"),
            **self.storage.axes,
        }

    @property
    def whole(self) -> Sequence[str]:
        packed = ("hidden", "packed_hidden") if self.storage.packed else ()
        return "experts", "features", "slots", *packed

    def on_device(self, apply: Apply, specs: Specs, mesh: Mesh, operands: Arrays) -> Arrays:
        """Devices that split `hidden` add up their results, so only the first adds `down_bias`."""
        axes = self.splitting(specs, mesh, "hidden")
        if not axes or "down_bias" not in operands:
            return super().on_device(apply, specs, mesh, operands)
        is_first = lax.axis_index(axes) == 0

        def applying(op: Op, **operands: jax.Array) -> Arrays:
            results = apply(op, **operands)
            if "ddown_bias" in results:
                results["ddown_bias"] = jnp.where(is_first, results["ddown_bias"], 0)
            return results

        bias = jnp.where(is_first, operands["down_bias"], 0)
        return super().on_device(applying, specs, mesh, operands | {"down_bias": bias})

    def _as_factors(self, operands: Arrays) -> Arrays:
        factors = ("x", "dy", "gate", "up", "down")
        return {n: a.astype(self.dtype) if n in factors else a for n, a in operands.items()}


@dataclass(frozen=True)
class Forward(_Pass):
    """The forward pass, which also returns the pre-activations for a backward pass."""

    name = "mixture_of_experts"
    is_per_token = True
    saves: ClassVar[bool] = True

    def steps(
        self, apply: Apply, weights: jax.Array, indices: jax.Array, **rest: jax.Array
    ) -> Arrays:
        parameters = self._as_factors(rest)
        x, down = parameters.pop("x"), parameters.pop("down")
        down_bias = parameters.pop("down_bias", None)
        experts, pairs, slots = down.shape[0], indices.size, indices.shape[1]

        # 1. Line the pairs up by expert.
        are_few = isinstance(pairs * experts, int) and 0 < pairs * _EXPERTS_FOR_A_PAIR <= experts
        if are_few and not self.saves:
            rows = _unsorted(indices, experts)
        else:
            rows = _sorted(apply, self.name, indices, experts)

        # 2. Multiply by gate and up, and apply the gating. Saved padding is a last group without a
        # matrix, so that JAX's checks for NaN find no unwritten memory there.
        edges = jnp.append(rows.edges, jnp.int32(pairs)) if self.saves else rows.edges
        middle = apply(
            Hidden(self.name, self.precision, self.gating, self.storage, slots, self.saves),
            x=x,
            **parameters,
            **_given(order=rows.order, edges=edges, matrices=rows.matrices),
        )

        # 3. Multiply by down.
        results = apply(
            GroupedProduct(self.name, self.precision, self.dtype, self.storage.transpose_down),
            lhs=middle.pop("hidden"),
            rhs=down,
            **_given(bias=down_bias, edges=rows.edges, matrices=rows.matrices),
        )

        # 4. Add up each token's results under its routing weights.
        y = apply(Collect(self.name), rows=results["out"], **rows.by_token, weights=weights)
        return y | {name: a.reshape(*indices.shape, a.shape[1]) for name, a in middle.items()}


@dataclass(frozen=True)
class Layer(Forward, Differentiable):
    """The op that a call starts with. Only a derivative makes it save anything."""

    saves = False
    checkpoint_names: ClassVar[Mapping[str, str]] = dict.fromkeys(
        PRE_ACTIVATIONS, "jaxfused_pre_activations"
    )

    def saving(self, wanted: Wanted) -> Forward:
        return Forward(**vars(self))

    def keeps(self, wanted: Wanted) -> tuple[str, ...]:
        return "x", "weights", "indices", *self.storage.axes, *PRE_ACTIVATIONS

    def backward(self, apply: Apply, wanted: Wanted, kept: Arrays) -> Arrays:
        return apply(Backward(**vars(self), wanted=tuple(wanted)), **kept)


@dataclass(frozen=True)
class Backward(_Pass):
    wanted: tuple[str, ...]

    name = "mixture_of_experts_backward"

    def steps(self, apply: Apply, indices: jax.Array, **operands: jax.Array) -> Arrays:
        storage, arrays = self.storage, self._as_factors(operands)
        x, dy, weights = arrays["x"], arrays["dy"], arrays["weights"]
        experts, pairs, slots = arrays["down"].shape[0], indices.size, indices.shape[1]

        # 1. Sort again, which XLA merges with the forward pass's sort.
        rows = _sorted(apply, self.name, indices, experts)
        grouped = {"edges": rows.edges}
        gathered = {"edges": rows.edges, "order": rows.order}

        # 2. Go back through down and the gating. The routing weights can move from `dy` to the
        # narrower middle, unless that would underflow, as it does in float16 under loss scaling.
        weighs = jnp.finfo(self.dtype).minexp <= jnp.finfo(jnp.float32).minexp
        saved = {name: arrays[name] for name in PRE_ACTIVATIONS if name in arrays}
        middle = apply(
            HiddenGradient(self.name, self.precision, self.gating, storage, slots, weighs),
            dy=dy,
            down=arrays["down"],
            **{name: array.reshape(pairs, array.shape[2]) for name, array in saved.items()},
            weights=weights.reshape(pairs),
            **gathered,
        )

        # 3. Each gradient that is wanted follows from that.
        def of_x() -> jax.Array:
            first, *others = storage.stored
            factors = {"lhs": middle[f"dpre_{first}"], "rhs": arrays[first]}
            for other in others:
                factors |= {"other_lhs": middle[f"dpre_{other}"], "other_rhs": arrays[other]}
            product = GroupedProduct(
                self.name, self.precision, self.dtype, not storage.transpose_up
            )
            drows = apply(product, **factors, **grouped)["out"]
            return apply(Collect(self.name), rows=drows, **rows.by_token)["y"]

        def of_weights() -> jax.Array:
            dweights = middle["dweights"].reshape(indices.shape)
            if "down_bias" in arrays:
                biases = take_rows(arrays["down_bias"], indices).astype(dweights.dtype)
                dweights += (widen(dy)[:, None] * biases).sum(-1)
            return jnp.where(_is_real(indices, experts), dweights, 0).astype(weights.dtype)

        def of_down(dtype: DType) -> jax.Array:
            outer = GroupedOuter(
                self.name,
                self.precision,
                dtype,
                not storage.transpose_down,
                slots if weighs else None,
            )
            if weighs:
                return apply(outer, left=dy, right=middle["hidden"], **gathered)["out"]
            drows = apply(Spread(self.name), x=dy, weights=weights, **rows.by_token)["out"]
            return apply(outer, left=drows, right=middle["hidden"], **grouped)["out"]

        def gradient(name: str) -> jax.Array:
            dtype = operands[name].dtype
            match name:
                case "x":
                    return of_x()
                case "weights":
                    return of_weights()
                case "down":
                    return of_down(dtype)
                case "gate" | "up":
                    outer = GroupedOuter(
                        self.name, self.precision, dtype, storage.transpose_up, slots
                    )
                    return apply(outer, left=x, right=middle[f"dpre_{name}"], **gathered)["out"]
                case "down_bias":
                    step = GroupedSum(self.name, dtype, slots)
                    return apply(step, rows=dy, weights=weights.reshape(pairs), **gathered)["out"]
                case _:
                    dpre = middle[f"dpre_{name.removesuffix('_bias')}"]
                    return apply(GroupedSum(self.name, dtype), rows=dpre, **grouped)["out"]

        return {f"d{name}": gradient(name) for name in self.wanted}
