"""How `fuse` recognises a softmax, with the scale, the cap, the bias and the mask before it."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxfused._fuse import forms
from jaxfused._fuse.replacement import Operand, Replacement, operand, rearranged
from jaxfused._fuse.terms import FLOATS, Axes, Axis, Term, named, new_axes
from jaxfused._kernels.types import DType
from jaxfused._ops.softmax import spellings
from jaxfused._ops.softmax.masked_softmax import masked_softmax
from jaxfused._ops.softmax.softmax import log_softmax, softmax

# A fill of this size hides an entry beside any matrix product that is not about to overflow.
_HIDING_FILL = -1e30
# `exp` of anything less is 0 in float32.
_UNDERFLOW = -104


@dataclass(frozen=True)
class _Scores:
    """The argument of a softmax along the last of `axes`, in the terms of `masked_softmax`."""

    axes: Axes  # These are the result's. The op runs in `layout`.
    logits: spellings.Logits
    bias: Term | None = None
    masks: tuple[Term, ...] = ()
    shows_when: bool = True  # The value that the masks have at a visible entry.
    is_causal: bool = False
    fill: float = -math.inf

    @property
    def layout(self) -> Axes:
        return _layout(self.logits.x, self.axes)

    @property
    def has_uniform_rows(self) -> bool:
        """Whether a row may see nothing and have a finite fill, which makes its softmax uniform."""
        return bool(self.masks) and self.fill > -math.inf

    @property
    def operands(self) -> dict[str, Operand | list[Operand] | None]:
        masks = [Operand(mask, self.layout) for mask in self.masks]
        x, bias = Operand(self.logits.x, self.layout), operand(self.bias, self.layout)
        return {"x": x, "bias": bias, "masks": masks}

    def visible(self, masks: list[jax.Array]) -> jax.Array:
        mask = functools.reduce(jnp.logical_and, masks)
        return mask if self.shows_when else ~mask

    def weights(
        self, dtype: DType, x: jax.Array, bias: jax.Array | None, masks: list[jax.Array]
    ) -> jax.Array:
        """The softmax, with zeros in the rows that see nothing."""
        _, outer, inner = self.logits
        weights = masked_softmax(
            x,
            self.visible(masks) if masks else None,
            bias=bias,
            scale=outer if inner is None else outer * inner,
            softcap=None if inner is None else outer,
            is_causal=self.is_causal,
            dtype=dtype,
        )
        return rearranged(weights, self.layout, self.axes)

    def blind_rows(self, masks: list[jax.Array], layout: Axes) -> jax.Array:
        """Mark the rows that see nothing, in an array that broadcasts to `layout`."""
        visible = self.visible(masks)
        if self.is_causal:
            queries, keys = named(self.layout[-2:])
            visible &= jnp.tri(queries.size, keys.size, dtype=bool)
        is_blind = ~visible.any(-1, keepdims=True)
        sizes = zip(self.layout, is_blind.shape, strict=True)
        return rearranged(is_blind, tuple(None if n == 1 else axis for axis, n in sizes), layout)


def probabilities(term: Term) -> Iterator[Replacement]:
    if term.primitive not in ("div", "mul"):
        return
    for axis in reversed(named(term.axes)):
        found = spellings.softmax_of(term, axis)
        if found is None or not found.x.covers(term.axes):
            continue
        scores = _scores(found.x, term.axes) if axis == term.axes[-1] else None
        # XLA fuses a decoding step's masked softmax with its neighbours, which a kernel prevents.
        has_one_query = len(term.axes) > 2 and term.axes[-2] is None
        if scores and scores.has_uniform_rows and has_one_query:
            return
        if scores and (scores.logits.x != found.x or found.x.dtype != term.dtype):
            compute = functools.partial(_weights, scores, term.dtype)
            yield Replacement(compute, scores.operands, [found.term.value])
        elif found.x.dtype == term.dtype:
            yield _plain(softmax, found, axis, term.axes)


def log_probabilities(term: Term) -> Iterator[Replacement]:
    if term.primitive not in ("sub", "add"):
        return
    # The op takes its gradient from its rounded result. If the program rounds only at the end, its
    # own gradient is ten times as exact.
    if term.unrounded.dtype != term.dtype:
        return
    for axis in reversed(named(term.axes)):
        found = spellings.log_softmax_of(term, axis)
        # The op keeps its dtype, and a separate pass for a cast would cost more than it saves.
        if found and found.x.covers(term.axes) and found.x.dtype == term.dtype:
            yield _plain(log_softmax, found, axis, term.axes)


def attention(term: Term) -> Iterator[Replacement]:
    """Replace a masked softmax together with its product with the values.

    A uniform row gives the values' mean. Choosing that after the product spares a pass over the
    weights, which pays if they are the larger array.
    """
    if term.value.primitive != "dot_general" or (product := forms.contraction(term)) is None:
        return
    sides = product.left, product.right
    for side, weights in enumerate(sides):
        keys, values = weights.axes[-1] if weights.axes else None, sides[1 - side]
        if keys is None or product.axes != [keys] or keys not in values.axes:
            continue
        # The same product runs again, so its operands must have the layouts that it had.
        inputs = term.node.inputs
        is_direct = [weights.value, values.value] == [inputs[side], inputs[1 - side]]
        sizes = math.prod(weights.value.shape), math.prod(values.value.shape)
        are_larger = all(isinstance(size, int) for size in sizes) and sizes[0] >= sizes[1]
        found = spellings.softmax_of(weights, keys) if is_direct and are_larger else None
        scores = _scores(found.x, weights.axes) if found and found.x.covers(weights.axes) else None
        if found and scores and scores.has_uniform_rows and values.dtype in FLOATS:
            compute = functools.partial(_attended, term, scores, weights.dtype, values.axes, side)
            operands = scores.operands | {"values": Operand(values, values.axes)}
            yield Replacement(compute, operands, [found.term.value])


def _plain(
    op: Callable[..., jax.Array], found: spellings.Exponentials, axis: Axis, axes: Axes
) -> Replacement:
    layout = _layout(found.x, axes)

    def compute(x: jax.Array) -> jax.Array:
        return rearranged(op(x, axis=layout.index(axis)), layout, axes)

    return Replacement(compute, {"x": Operand(found.x, layout)}, [found.term.value])


def _weights(
    scores: _Scores, dtype: DType, x: jax.Array, bias: jax.Array | None, masks: list[jax.Array]
) -> jax.Array:
    weights = scores.weights(dtype, x, bias, masks)
    if scores.has_uniform_rows:
        return jnp.where(
            scores.blind_rows(masks, scores.axes), 1 / jnp.asarray(x.shape[-1]), weights
        )
    return weights


def _attended(
    product: Term,
    scores: _Scores,
    dtype: DType,
    value_axes: Axes,
    side: int,
    x: jax.Array,
    bias: jax.Array | None,
    masks: list[jax.Array],
    values: jax.Array,
) -> jax.Array:
    factors = [values]
    factors.insert(side, scores.weights(dtype, x, bias, masks))
    [attended] = product.node.bind(*factors)

    place = value_axes.index(scores.axes[-1])
    mean = values.mean(place, dtype=jnp.float32).astype(attended.dtype)
    mean = rearranged(mean, value_axes[:place] + value_axes[place + 1 :], product.axes)
    return jnp.where(scores.blind_rows(masks, product.axes), mean, attended)


def _scores(term: Term, axes: Axes) -> _Scores:
    """Take apart as much of a softmax's argument as `masked_softmax` can do itself."""
    whole = _Scores(axes, spellings.Logits(term, 1.0, None))
    choice = forms.choice(term)
    logits, bias = _biased(choice.chosen if choice else term, axes)
    if not logits.x.covers(axes) or logits.x.dtype not in FLOATS:
        return whole
    if choice is None:
        return _Scores(axes, logits, bias)
    if not _hides(choice.fill, term.dtype, logits, bias):
        return whole
    masks = _conditions(choice.condition) if choice.when else [choice.condition]
    layout = _layout(logits.x, axes)
    others = [mask for mask in masks if not (choice.when and _is_causal(mask, layout))]
    is_causal = len(others) < len(masks)
    return _Scores(axes, logits, bias, tuple(others), choice.when, is_causal, choice.fill)


def _layout(x: Term, axes: Axes) -> Axes:
    """Order all but the last of `axes` as `x` has them.

    XLA folds a transpose into the product before or after it, but not into a kernel.
    """
    if x.spans(axes):
        return axes
    return (*(axis for axis in named(x.axes) if axis != axes[-1]), axes[-1])


def _biased(term: Term, axes: Axes) -> tuple[spellings.Logits, Term | None]:
    """Split off an addend that is broadcast, such as an additive mask or a position bias."""
    if term.primitive == "add":
        left, right = term.operands
        for rest, bias in ((left, right), (right, left)):
            if rest.covers(axes) and axes[-1] in bias.axes and not bias.covers(axes):
                return spellings.logits_of(rest), bias
    return spellings.logits_of(term), None


def _hides(fill: float, dtype: DType, logits: spellings.Logits, bias: Term | None) -> bool:
    """Whether an entry that holds `fill` has no probability beside any visible entry."""
    if fill == -math.inf:
        return True
    if bias is None and logits.inner is not None:
        return fill < _UNDERFLOW - logits.outer
    # Logits from anywhere else may hold another mask, which is as low as this one.
    is_unmasked = bias is None and _is_matrix_product(logits.x)
    return is_unmasked and fill <= max(_HIDING_FILL, float(jnp.finfo(dtype).min))


def _is_matrix_product(term: Term) -> bool:
    """Whether `term` is a matrix product that has at most been scaled, reshaped or annotated."""
    if term.primitive in ("reshape", "sharding_constraint", "name"):
        source = term.node.inputs[0]
        return _is_matrix_product(Term.of(source, new_axes(source)))
    if term.primitive in ("mul", "div"):
        left, right = term.operands
        if term.primitive == "mul" and left.spans(()):
            left, right = right, left
        return right.spans(()) and _is_matrix_product(left)
    product = forms.contraction(term)
    return product is not None and bool(product.axes)


def _conditions(mask: Term) -> list[Term]:
    """List boolean terms that are all true exactly where `mask` is."""
    if mask.number == 1:
        return []
    if mask.primitive == "and":
        return [condition for side in mask.operands for condition in _conditions(side)]
    choice = forms.choice(mask)  # `jnp.tril` chooses between its argument and zeros.
    if choice and choice.when and choice.fill == 0:
        return _conditions(choice.condition) + _conditions(choice.chosen)
    # Flax keeps a mask as floats, and `where` compares those with 0.
    is_test = mask.primitive == "ne" and mask.operands[1].number == 0
    if is_test or mask.primitive == "convert_element_type":
        source = mask.operands[0].without("convert_element_type")
        if source.dtype == bool:
            return _conditions(source)
    return [mask]


def _is_causal(mask: Term, axes: Axes) -> bool:
    if mask.primitive not in ("ge", "le") or len(named(axes[-2:])) != 2:
        return False
    counted = tuple(forms.counts_along(side) for side in mask.operands)
    queries, keys = axes[-2:]
    return counted == ((queries, keys) if mask.primitive == "ge" else (keys, queries))
