"""The expert layer's forward and backward pass over some rows, as lists of steps."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax

from jaxfused._dispatch.op import Apply
from jaxfused._kernels.call import Arrays
from jaxfused._kernels.row import widen
from jaxfused._kernels.types import DType, Size
from jaxfused._ops.experts.gating import Gating
from jaxfused._ops.experts.layout import Layout
from jaxfused._ops.experts.lineup import Rows, sorted_rows, unsorted_rows
from jaxfused._ops.experts.steps import (
    Collect,
    GroupedOuter,
    GroupedProduct,
    GroupedSum,
    Hidden,
    HiddenGradient,
)
from jaxfused._ops.rows import take_rows

# With this many times more experts than pairs, few pairs share an expert, so sorting gains nothing.
_EXPERTS_FOR_A_PAIR = 8


def _given(**operands: jax.Array | None) -> Arrays:
    return {name: array for name, array in operands.items() if array is not None}


@dataclass(frozen=True)
class Passes:
    """The layer on the tokens and the experts that one device has at hand."""

    apply: Apply
    name: str
    precision: lax.Precision
    gating: Gating
    layout: Layout
    arrays: Arrays  # The layer's arguments, and `dy` for a backward pass. Factors have one dtype.

    @property
    def slots(self) -> Size:
        return self.arrays["indices"].shape[1]

    @property
    def _pair_weights(self) -> jax.Array:
        return self.arrays["weights"].reshape(self.arrays["weights"].size)

    @property
    def _weighs_hidden(self) -> bool:
        """Whether the routing weights multiply `hidden`, rather than `dy`, in down's gradient.

        That is cheaper, but in float16 under loss scaling it would underflow.
        """
        return bool(jnp.finfo(self.arrays["dy"].dtype).minexp <= jnp.finfo(jnp.float32).minexp)

    def line_up(self, must_sort: bool = True) -> Rows:
        """Make a row of every pair. XLA merges the backward pass's sort with the forward pass's."""
        indices, experts = self.arrays["indices"], self.arrays["down"].shape[0]
        pairs = indices.size
        are_few = isinstance(pairs * experts, int) and 0 < pairs * _EXPERTS_FOR_A_PAIR <= experts
        if are_few and not must_sort:
            return unsorted_rows(indices, experts)
        return sorted_rows(self.apply, self.name, indices, experts)

    def forward(
        self, rows: Rows, saves: bool, onto: jax.Array | None = None
    ) -> tuple[jax.Array, Arrays]:
        """Return the result, added `onto` an earlier one, and the pre-activations if it `saves`."""
        arrays = self.arrays

        # 1. Multiply by gate and up, and apply the gating.
        hidden, saved = self._hidden(rows, saves)

        # 2. Multiply by down.
        results = self.apply(
            GroupedProduct(self.name, self.precision, hidden.dtype, self.layout.transpose_down),
            lhs=hidden,
            rhs=arrays["down"],
            **_given(bias=arrays.get("down_bias"), edges=rows.edges, matrices=rows.matrices),
        )

        # 3. Add up each token's results under its routing weights.
        return self._collect(results["out"], rows, arrays["weights"], onto), saved

    def pre_activations(self, rows: Rows) -> Arrays:
        """Compute what `forward` would have saved."""
        _, saved = self._hidden(rows, saves=True)
        return saved

    def backward(
        self, rows: Rows, saved: Arrays, wanted: Mapping[str, DType], onto: Arrays | None = None
    ) -> Arrays:
        """Return the `wanted` gradients in their dtypes, added `onto` those of other rows."""
        onto = onto or {}

        # 1. Go back through down and the gating.
        found = self._hidden_gradient(rows, saved)

        # 2. The gradient of down comes first, which frees `hidden` before `_dx` makes the largest
        # array. Without the barrier, XLA would pick an order of its own.
        gradients = {}
        if "down" in wanted:
            ddown = self._ddown(rows, found["hidden"], wanted["down"])
            found, gradients["ddown"] = lax.optimization_barrier((found, ddown))
        if "x" in wanted:
            gradients["dx"] = self._dx(rows, found, onto.get("dx"))

        # 3. `dweights` comes last, so the router's backward pass starts once `found` is freed.
        of_parameters = self._dgate_and_dup(rows, found, wanted)
        of_parameters |= self._dbiases(rows, found, wanted)
        dots, of_parameters = lax.optimization_barrier((found["dweights"], of_parameters))
        gradients |= of_parameters
        if "weights" in wanted:
            gradients["dweights"] = self._dweights(rows, dots).astype(wanted["weights"])

        for name, earlier in onto.items():
            if name != "dx":
                gradients[name] += earlier
        return gradients

    def _hidden(self, rows: Rows, saves: bool) -> tuple[jax.Array, Arrays]:
        # The kernels write only rows that are in a group. So the padding becomes one more group,
        # without a matrix, or JAX's checks for NaN would find unwritten memory in what is saved.
        edges = jnp.append(rows.edges, jnp.int32(rows.order.size)) if saves else rows.edges
        names = ("x", "gate", "up", "gate_bias", "up_bias")
        step = Hidden(
            self.name, self.precision, self.gating, self.layout, self.slots, saves, rows.by_pair
        )
        results = self.apply(
            step,
            **{name: self.arrays[name] for name in names if name in self.arrays},
            **_given(order=rows.order, edges=edges, matrices=rows.matrices),
        )
        return results.pop("hidden"), results

    def _hidden_gradient(self, rows: Rows, saved: Arrays) -> Arrays:
        step = HiddenGradient(
            self.name,
            self.precision,
            self.gating,
            self.layout,
            self.slots,
            self._weighs_hidden,
            rows.by_pair,
        )
        return self.apply(
            step,
            dy=self.arrays["dy"],
            down=self.arrays["down"],
            **saved,
            weights=self._pair_weights,
            edges=rows.edges,
            order=rows.order,
        )

    def _collect(
        self, values: jax.Array, rows: Rows, weights: jax.Array | None, onto: jax.Array | None
    ) -> jax.Array:
        operands = _given(onto=onto, rows=values, **rows.by_token, weights=weights)
        return self.apply(Collect(self.name), **operands)["y"]

    def _outer(self, rows: Rows, dtype: DType, transposed: bool, **factors: jax.Array) -> Arrays:
        step = GroupedOuter(self.name, self.precision, dtype, transposed, self.slots)
        return self.apply(step, **factors, edges=rows.edges, order=rows.order)

    def _dgate_and_dup(self, rows: Rows, dpre: Arrays, wanted: Mapping[str, DType]) -> Arrays:
        """Return the wanted gradients of gate and up. If their dtypes match, one step has both."""
        outer = functools.partial(
            self._outer, rows, transposed=self.layout.transpose_up, left=self.arrays["x"]
        )
        names = [name for name in self.layout.stored if name in wanted]
        if len(names) == 2 and wanted["gate"] == wanted["up"]:
            both = outer(wanted["up"], right=dpre["dpre_gate"], other_right=dpre["dpre_up"])
            return {"dgate": both["out"], "dup": both["other_out"]}
        return {
            f"d{name}": outer(wanted[name], right=dpre[f"dpre_{name}"])["out"] for name in names
        }

    def _dbiases(self, rows: Rows, dpre: Arrays, wanted: Mapping[str, DType]) -> Arrays:
        gradients = {}
        for name in self.layout.stored:
            if (dtype := wanted.get(f"{name}_bias")) is not None:
                step = GroupedSum(self.name, dtype)
                gradients[f"d{name}_bias"] = self.apply(
                    step, rows=dpre[f"dpre_{name}"], edges=rows.edges
                )["out"]
        if (dtype := wanted.get("down_bias")) is not None:
            step = GroupedSum(self.name, dtype, self.slots)
            gradients["ddown_bias"] = self.apply(
                step,
                rows=self.arrays["dy"],
                weights=self._pair_weights,
                edges=rows.edges,
                order=rows.order,
            )["out"]
        return gradients

    def _ddown(self, rows: Rows, hidden: jax.Array, dtype: DType) -> jax.Array:
        dy, transposed = self.arrays["dy"], not self.layout.transpose_down
        if self._weighs_hidden:
            return self._outer(rows, dtype, transposed, left=dy, right=hidden)["out"]
        weights = self._pair_weights[:, None]
        of_tokens = widen(take_rows(dy, rows.order // jax.core.max_dim(self.slots, 1)))
        drows = (of_tokens * take_rows(weights, rows.order)).astype(dy.dtype)
        step = GroupedOuter(self.name, self.precision, dtype, transposed)
        return self.apply(step, left=drows, right=hidden, edges=rows.edges)["out"]

    def _dx(self, rows: Rows, dpre: Arrays, onto: jax.Array | None) -> jax.Array:
        """Take the pre-activations' gradients back through gate and up, and sum each token's."""
        first, *others = self.layout.stored
        factors = {"lhs": dpre[f"dpre_{first}"], "rhs": self.arrays[first]}
        for other in others:
            factors |= {"other_lhs": dpre[f"dpre_{other}"], "other_rhs": self.arrays[other]}
        dtype = factors["lhs"].dtype
        step = GroupedProduct(self.name, self.precision, dtype, not self.layout.transpose_up)
        return self._collect(self.apply(step, **factors, edges=rows.edges)["out"], rows, None, onto)

    def _dweights(self, rows: Rows, dots: jax.Array) -> jax.Array:
        """Give each slot its entry of `HiddenGradient`'s `dweights`, plus `down_bias`'s share."""
        arrays, places = self.arrays, rows.places
        dweights = dots.reshape(places.shape) if rows.by_pair else take_rows(dots, places)
        if "down_bias" in arrays:
            # One small product with all the biases spares a gather of tokens * k * features.
            dy, biases = arrays["dy"], arrays["down_bias"].astype(arrays["dy"].dtype)
            with_each = jnp.inner(
                dy, biases, precision=self.precision, preferred_element_type=dots.dtype
            )
            dweights += jnp.take_along_axis(with_each, arrays["indices"], 1, mode="clip")
        return jnp.where((places >= 0) & (places < rows.real), dweights, 0)
