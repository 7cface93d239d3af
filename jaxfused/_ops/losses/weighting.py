"""The weights, masks and sums that programs put around a label's log-probability."""

import functools
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp

from jaxfused._fuse import forms
from jaxfused._fuse.replacement import Operand, rearranged
from jaxfused._fuse.terms import Axes, Axis, Term, named
from jaxfused._ops.losses import spellings
from jaxfused._ops.losses.spellings import LabelLogProb

_MOST_LEVELS = 6  # How many sums, products and masks may lie around the log-probability.


@dataclass(frozen=True)
class _Around:
    """A sum over `summed` of `number` times the factors, where all the masks allow."""

    summed: tuple[Axis, ...] = ()
    number: float = 1.0
    factors: tuple[tuple[Term, float], ...] = ()
    masks: tuple[tuple[Term, bool], ...] = ()  # Each has the value at which a row counts.


@dataclass(frozen=True)
class Weighted:
    """A term with the axes `result`, which is a weighted sum of labels' log-probabilities."""

    found: LabelLogProb
    around: _Around
    result: Axes

    @property
    def rows(self) -> Axes:
        return spellings.rows_of(self.found)

    @property
    def operands(self) -> dict[str, Operand | list[Operand]]:
        return {
            "labels": Operand(self.found.pick.labels, self.rows),
            "factors": [Operand(factor, self.rows) for factor, _ in self.around.factors],
            "masks": [Operand(mask, self.rows) for mask, _ in self.around.masks],
        }

    def weights(self, factors: list[jax.Array], counts: jax.Array) -> jax.Array | None:
        """Multiply the factors. A row that does not count gets 0, whatever its factors hold."""
        parts = []
        for factor, (_, power) in zip(factors, self.around.factors, strict=True):
            safe = jnp.where(counts, factor.astype(jnp.float32), 1)
            parts.append(safe if power == 1 else 1 / safe)
        return jnp.where(counts, functools.reduce(jnp.multiply, parts), 0) if parts else None

    def counts(self, masks: list[jax.Array]) -> jax.Array:
        pairs = zip(masks, self.around.masks, strict=True)
        allowed = [mask if when else ~mask for mask, (_, when) in pairs]
        return functools.reduce(jnp.logical_and, allowed, jnp.asarray(True))

    def finish(
        self, each: jax.Array, factors: list[jax.Array], masks: list[jax.Array]
    ) -> jax.Array:
        """Compute the term from each row's result."""
        counts = self.counts(masks)
        weights = self.weights(factors, counts)
        each = jnp.where(counts, each, 0) * self.around.number
        each = each if weights is None else each * weights
        places = [i for i, axis in enumerate(self.rows) if axis in self.around.summed]
        kept = tuple(axis for axis in self.rows if axis not in self.around.summed)
        return rearranged(each.sum(places), kept, self.result)


def weighted_log_probs(term: Term, across_sums: bool = False) -> Weighted | None:
    """Read `term` as labels' log-probabilities, with the weights that its spelling mixes in.

    With `across_sums`, the log-probabilities may also lie inside the products, masks and sums of
    which `term` is the sum.
    """
    if term.primitive not in ("reduce_sum", "gather", "dot_general", "sub", "add"):
        return None
    found = _descend(term, _Around(), _MOST_LEVELS if across_sums else 0)
    if found is None:
        return None
    weighted = Weighted(*found, term.axes)
    rows, around = set(named(weighted.rows)), weighted.around
    is_by_row = all(set(named(part.axes)) <= rows for part, _ in (*around.factors, *around.masks))
    # A sum along an axis that the logits lack would count each row several times.
    has_each_row_once = rows == {*named(term.axes), *around.summed}
    return weighted if is_by_row and has_each_row_once else None


def _descend(term: Term, around: _Around, levels: int) -> tuple[LabelLogProb, _Around] | None:
    if found := spellings.label_log_prob(term):
        return found, around
    if total := forms.summed(term):
        addends, axes = total
        around = replace(around, summed=(*around.summed, *axes))
        with_one_hot = _with_one_hot(addends, axes, around)
        return with_one_hot or (_descend(addends, around, levels - 1) if levels else None)
    if not levels:
        return None
    if (choice := forms.choice(term)) and choice.fill == 0:
        masks = (*around.masks, (choice.condition, choice.when))
        return _descend(choice.chosen, replace(around, masks=masks), levels - 1)
    number, factors = forms.product_of(term)
    if factors == [(term, 1)] or any(abs(power) != 1 for _, power in factors):
        return None
    for i, (factor, power) in enumerate(factors):
        others = (*around.factors, *factors[:i], *factors[i + 1 :])
        outside = replace(around, number=around.number * number, factors=others)
        if power == 1 and (inside := _descend(factor, outside, levels - 1)):
            return inside
    return None


def _with_one_hot(
    term: Term, axes: list[Axis], around: _Around
) -> tuple[LabelLogProb, _Around] | None:
    """Read `term` as a log-softmax times a one-hot along one of `axes`, times any weights."""
    number, factors = forms.product_of(term)
    if any(abs(power) != 1 for _, power in factors):
        return None
    for classes in axes:
        by_class = [(factor, power) for factor, power in factors if classes in factor.axes]
        if [power for _, power in by_class] != [1, 1]:
            continue
        (left, _), (right, _) = by_class
        if found := spellings.of_pick(spellings.times_one_hot(left, right, classes)):
            weights = [factor for factor in factors if factor not in by_class]
            return found, _Around(
                tuple(axis for axis in around.summed if axis != classes),
                around.number * number,
                (*around.factors, *weights),
                around.masks,
            )
    return None
