"""The steps of the expert layer, each with the jnp that defines it.

A pair is a token and one of its `slots` experts, and is numbered `token * slots + slot`. The
products work on rows, which are the pairs sorted by expert. These operands say how:

- `order[r]` is the pair of row `r`.
- `places[token, slot]` is the row of a pair. Rows from `count` on are padding.
- Group `g` has the rows from `edges[g]` to `edges[g + 1]`.
- `matrices[g]` is the matrix of group `g`. Without that operand, it is matrix `g`.

With `by_pair`, a step stores and reads the pre-activations and `dweights` in the order of the
pairs, which does not depend on how a mesh splits the tokens. Without it, they are in the order of
the rows, and `order` may list only some of the pairs.

The kernels leave the rows outside all groups unwritten, so no later step may read those.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax

from jaxfused._dispatch.matrix_op import Step
from jaxfused._kernels.call import Arrays
from jaxfused._kernels.row import widen
from jaxfused._kernels.types import DType, Size
from jaxfused._ops.experts.gating import Gating
from jaxfused._ops.experts.jnp_products import grouped, summed_by_group
from jaxfused._ops.experts.kernels import pairs, products, sums
from jaxfused._ops.experts.layout import Layout
from jaxfused._ops.rows import accumulator, product, take_rows


def _tokens(pairs: jax.Array, slots: Size) -> jax.Array:
    return pairs // jax.core.max_dim(slots, 1)


def _pairs(rows: jax.Array, order: jax.Array) -> jax.Array:
    """The pairs of some rows, with -1 for a row of -1."""
    return jnp.where(rows < 0, -1, order[rows])


def _by_pair(rows: jax.Array, order: jax.Array) -> jax.Array:
    return jnp.zeros_like(rows).at[order].set(rows, unique_indices=True)


@dataclass(frozen=True)
class Hidden(Step):
    """The experts' first products and their gating. Each row gathers its token from `x`.

    If it `saves`, the pre-activations are results too, in the arrays that `Layout.saved` names.
    """

    precision: lax.Precision
    gating: Gating
    layout: Layout
    slots: Size
    saves: bool
    by_pair: bool = True

    kernels = products.HIDDEN

    def reference(
        self,
        x: jax.Array,
        order: jax.Array,
        edges: jax.Array,
        matrices: jax.Array | None = None,
        **parameters: jax.Array,
    ) -> Arrays:
        layout, rows = self.layout, take_rows(x, _tokens(order, self.slots))
        stored = {
            name: grouped(
                rows,
                parameters[name],
                edges,
                self.precision,
                matrices=matrices,
                bias=parameters.get(f"{name}_bias"),
                transposed=layout.transpose_up,
            )
            for name in layout.stored
        }
        pre_activations = layout.unpacked(stored)
        hidden, *_ = self.gating.with_slopes(*pre_activations)
        results = {"hidden": hidden.astype(x.dtype)}
        if self.saves:
            if not layout.saves_two_arrays:
                pre_activations = [jnp.concatenate(pre_activations, axis=1)]
            for name, values in zip(layout.saved, pre_activations, strict=True):
                saved = values.astype(x.dtype)
                results[name] = _by_pair(saved, order) if self.by_pair else saved
        return results


@dataclass(frozen=True)
class HiddenGradient(Step):
    """From `dy` back through `down` and the gating, to the pre-activations and routing weights.

    `dpre_gate` and `dpre_up` are packed as their matrices are. The result `hidden` is the middle
    once more, for the gradient of `down`. With `weighs`, it is multiplied by the routing weight.
    """

    precision: lax.Precision
    gating: Gating
    layout: Layout
    slots: Size
    weighs: bool
    by_pair: bool = True

    kernels = products.HIDDEN_GRADIENT

    def reference(
        self,
        dy: jax.Array,
        down: jax.Array,
        weights: jax.Array,
        order: jax.Array,
        edges: jax.Array,
        **saved: jax.Array,
    ) -> Arrays:
        layout, rows = self.layout, take_rows(dy, _tokens(order, self.slots))
        unweighted = grouped(
            rows, down, edges, self.precision, transposed=not layout.transpose_down
        )
        numbers = jnp.arange(order.shape[0], dtype=jnp.int32)
        real = jnp.where(numbers < edges[-1], order, -1)
        at = real if self.by_pair else jnp.where(real < 0, -1, numbers)
        pre_activations = [widen(take_rows(saved[name], at)) for name in layout.saved]
        if not layout.saves_two_arrays:
            pre_activations = jnp.split(pre_activations[0], len(layout.projections), axis=1)
        hidden, *slopes = self.gating.with_slopes(*pre_activations)
        own_weights = take_rows(weights[:, None], real).astype(hidden.dtype)

        gradients = [unweighted * own_weights * slope for slope in slopes]
        if layout.packed:
            both = jnp.stack(gradients, axis=1 if layout.packed == "halves" else 2)
            gradients = [both.reshape(hidden.shape[0], 2 * hidden.shape[1])]
        results = {f"dpre_{name}": g for name, g in zip(layout.stored, gradients, strict=True)}
        results["hidden"] = hidden * own_weights if self.weighs else hidden
        rounded = {name: values.astype(dy.dtype) for name, values in results.items()}
        dweights = (unweighted * hidden).sum(1)
        return rounded | {"dweights": _by_pair(dweights, order) if self.by_pair else dweights}


@dataclass(frozen=True)
class GroupedProduct(Step):
    """Each group's `lhs @ rhs + bias`, plus `other_lhs @ other_rhs` if it has those."""

    precision: lax.Precision
    dtype: DType
    transposed: bool = False  # Whether the matrices are stored as (columns, inner).

    kernels = products.GROUPED_PRODUCT

    def reference(
        self,
        lhs: jax.Array,
        rhs: jax.Array,
        edges: jax.Array,
        matrices: jax.Array | None = None,
        bias: jax.Array | None = None,
        other_lhs: jax.Array | None = None,
        other_rhs: jax.Array | None = None,
    ) -> Arrays:
        def multiply(lhs: jax.Array, rhs: jax.Array, bias: jax.Array | None) -> jax.Array:
            return grouped(
                lhs,
                rhs,
                edges,
                self.precision,
                matrices=matrices,
                bias=bias,
                transposed=self.transposed,
            )

        total = multiply(lhs, rhs, bias)
        if other_lhs is not None and other_rhs is not None:
            total += multiply(other_lhs, other_rhs, None)
        return {"out": total.astype(self.dtype)}


@dataclass(frozen=True)
class GroupedOuter(Step):
    """Each group's `left.T @ right`, which is the gradient of its matrix.

    With `slots` and the operand `order`, each row gathers its token from `left`. With the operand
    `other_right`, it also returns `other_out`, which is `left.T @ other_right`.
    """

    precision: lax.Precision
    dtype: DType
    transposed: bool = False  # Whether each group's result is stored transposed.
    slots: Size | None = None

    kernels = products.GROUPED_OUTER

    def reference(
        self,
        left: jax.Array,
        right: jax.Array,
        edges: jax.Array,
        order: jax.Array | None = None,
        other_right: jax.Array | None = None,
    ) -> Arrays:
        results = {"out": self._outer(left, right, edges, order)}
        if other_right is not None:
            results["other_out"] = self._outer(left, other_right, edges, order)
        return results

    def _outer(
        self, left: jax.Array, right: jax.Array, edges: jax.Array, order: jax.Array | None
    ) -> jax.Array:
        def of_rows(rows: jax.Array) -> jax.Array:
            sources = rows if order is None else _tokens(_pairs(rows, order), self.slots or 1)
            return product(take_rows(left, sources).T, take_rows(right, rows), self.precision)

        shape = edges.shape[0] - 1, left.shape[1], right.shape[1]
        zeros = jnp.zeros_like(right, accumulator(left.dtype), shape)
        out = summed_by_group(of_rows, edges, right.shape[0], zeros)
        return (out.mT if self.transposed else out).astype(self.dtype)


@dataclass(frozen=True)
class GroupedSum(Step):
    """The sum of each group's `rows`, which is the gradient of its bias.

    With the operands `order` and `weights`, each row is its token's times its routing weight.
    """

    dtype: DType
    slots: Size = 1

    kernels = sums.GROUPED_SUM

    def reference(
        self,
        rows: jax.Array,
        edges: jax.Array,
        order: jax.Array | None = None,
        weights: jax.Array | None = None,
    ) -> Arrays:
        def of_rows(at: jax.Array) -> jax.Array:
            if order is None or weights is None:
                return widen(take_rows(rows, at)).sum(0)
            pairs = _pairs(at, order)
            own = widen(take_rows(rows, _tokens(pairs, self.slots)))
            return (own * take_rows(weights[:, None], pairs).astype(own.dtype)).sum(0)

        zeros = jnp.zeros_like(rows, accumulator(rows.dtype), (edges.shape[0] - 1, rows.shape[1]))
        count = (rows if order is None else order).shape[0]
        return {"out": summed_by_group(of_rows, edges, count, zeros).astype(self.dtype)}


def _real(places: jax.Array, count: jax.Array) -> jax.Array:
    """`places`, with -1 for padding."""
    return jnp.where((places >= 0) & (places < count), places, -1)


@dataclass(frozen=True)
class Collect(Step):
    """For each token, the sum of its `rows`, each times its weight if there are `weights`.

    Given `onto`, which must be the first operand, it adds the sums to that in place.
    """

    kernels = pairs.COLLECT

    def reference(
        self,
        rows: jax.Array,
        places: jax.Array,
        count: jax.Array,
        weights: jax.Array | None = None,
        onto: jax.Array | None = None,
    ) -> Arrays:
        places = _real(places, count)
        terms = widen(take_rows(rows, places))
        if weights is not None:
            terms *= jnp.where(places < 0, 0, weights)[..., None].astype(terms.dtype)
        total = terms.sum(1) if onto is None else widen(onto) + terms.sum(1)
        return {"y": total.astype(rows.dtype)}


@dataclass(frozen=True)
class Spread(Step):
    """Copies each token of `x` to its rows, times their weights if there are `weights`.

    Given `rows`, it also returns the `dots` of each token with its own rows.
    """

    kernels = pairs.SPREAD

    def reference(
        self,
        x: jax.Array,
        places: jax.Array,
        count: jax.Array,
        weights: jax.Array | None = None,
        rows: jax.Array | None = None,
    ) -> Arrays:
        places, size = _real(places, count), places.size
        unset = jnp.full(size, -1, jnp.int32).at[places.reshape(size)]
        order = unset.set(
            jnp.arange(size, dtype=jnp.int32), mode="drop", wrap_negative_indices=False
        )
        out = take_rows(x, _tokens(order, places.shape[1]))
        if weights is not None:
            out = (widen(out) * take_rows(weights.reshape(size, 1), order)).astype(x.dtype)
        if rows is None:
            return {"out": out}
        own = jnp.where(places[..., None] < 0, 0, widen(x)[:, None])
        return {"out": out, "dots": (own * widen(take_rows(rows, places))).sum(-1)}
