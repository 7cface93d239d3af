"""A label's log-probability as programs spell it. The rules for the loss head read it too."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxfused._fuse import forms
from jaxfused._fuse.terms import Axes, Axis, Term, named
from jaxfused._ops.losses.log_probs import LogProbs
from jaxfused._ops.softmax import spellings
from jaxfused._ops.softmax.spellings import Exponentials

IGNORED = -1  # The `ignore_index` that stands for every label that is not a class.


class Pick(NamedTuple):
    """The entry of each row of `source` that its label names."""

    source: Term
    classes: Axis
    labels: Term
    # What a label that is not a class picks. None means the entry of the nearest class.
    fill: float | None


@dataclass(frozen=True)
class LabelLogProb:
    """`sign` times the log-probability of each row's label."""

    pick: Pick
    softmax: Exponentials
    sign: float
    # Whether the label's logit is picked before the logsumexp is subtracted, and not after.
    picks_first: bool

    def labels(self, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the labels as int32, and which of them pick a class."""
        last = self.pick.classes.size - 1
        if labels.dtype.itemsize < 4:
            labels = labels.astype(jnp.int32)
        nearest = jnp.clip(labels, 0, last)
        is_class = jnp.ones_like(labels, bool) if self.pick.fill is None else nearest == labels
        return nearest.astype(jnp.int32), is_class

    def compute(
        self,
        labels: jax.Array,
        cross_entropy: Callable[..., jax.Array] | None,
        log_probs: Callable[..., LogProbs],
    ) -> jax.Array:
        """Compute it by one of two ops, which lack only their labels and `ignore_index`."""
        labels, is_class = self.labels(labels)
        fill = self.pick.fill or 0.0
        if self.picks_first and self.pick.fill is not None:
            # A row without a class still has its logsumexp, and the gradient of that.
            found = log_probs(labels)
            log_prob = jnp.where(is_class, found.log_prob, -found.logsumexp)
            return self.sign * (log_prob + jnp.where(is_class, 0, fill))
        labels = jnp.where(is_class, labels, IGNORED)
        if cross_entropy:
            log_prob = -cross_entropy(labels, ignore_index=IGNORED)
        else:
            log_prob = log_probs(labels, ignore_index=IGNORED).log_prob
        return self.sign * jnp.where(is_class, log_prob, fill)


def label_log_prob(term: Term) -> LabelLogProb | None:
    """Read `term` as the log-probability of a label, or as its negative."""
    if term.primitive not in ("sub", "add"):
        return of_pick(_pick(term))
    for addend, sign in forms.sum_of(term).addends:
        pick = _pick(addend)
        if pick is None:
            continue
        match spellings.less_logsumexp(term, pick.classes, sign):
            case (rest, found) if rest == addend and found.x == pick.source:
                return _checked(LabelLogProb(pick, found, sign, picks_first=True))
    return None


def of_pick(pick: Pick | None) -> LabelLogProb | None:
    """Read `pick` as one from a log-softmax, or from its negative."""
    if pick is None:
        return None
    negated = pick.source.inside("neg")
    found = spellings.log_softmax_of(negated or pick.source, pick.classes)
    if found is None or (negated and pick.fill and not math.isnan(pick.fill)):
        return None
    return _checked(LabelLogProb(pick, found, -1 if negated else 1, picks_first=False))


def _checked(found: LabelLogProb) -> LabelLogProb | None:
    """Refuse several labels for one row, and logits that are the same for all the classes."""
    axes, pick = set(named(found.softmax.x.axes)), found.pick
    has_one_label = set(named(pick.labels.axes)) <= axes - {pick.classes}
    return found if has_one_label and pick.classes in axes else None


def _pick(term: Term) -> Pick | None:
    if term.primitive == "gather":
        return _gathered(term)
    if (total := forms.summed(term)) and len(total[1]) == 1:
        addends, [classes] = total
        return _masked_by_label(addends, classes)
    if (product := forms.contraction(term)) and len(product.axes) == 1:
        return times_one_hot(product.left, product.right, product.axes[0])
    return None


def _masked_by_label(term: Term, classes: Axis) -> Pick | None:
    if term.primitive == "mul":
        left, right = term.operands
        return times_one_hot(left, right, classes)
    choice = forms.choice(term)
    if choice and choice.when and choice.fill == 0:
        labels = _one_hot_labels(choice.condition, classes)
        return Pick(choice.chosen, classes, labels, 0.0) if labels else None
    return None


def times_one_hot(left: Term, right: Term, classes: Axis) -> Pick | None:
    for source, one_hot in ((left, right), (right, left)):
        if labels := _one_hot_labels(one_hot, classes):
            return Pick(source, classes, labels, 0.0)
    return None


def _one_hot_labels(term: Term, classes: Axis) -> Term | None:
    """Return the labels if `term` is their one-hot encoding along `classes`."""
    cast = term.inside("convert_element_type")
    matches = cast if cast and cast.dtype == bool else term
    if matches.primitive != "eq":
        return None
    left, right = matches.operands
    for labels, counter in ((left, right), (right, left)):
        if forms.counts_along(counter) == classes and classes not in labels.axes:
            return labels
    return None


def _gathered(term: Term) -> Pick | None:
    """Read a gather of one entry a row, as `take_along_axis` and `x[arange(n), labels]` make."""
    (source, indices), params = term.node.inputs, term.node.eqn.params
    numbers = params["dimension_numbers"]
    if any(size != 1 for size in params["slice_sizes"]):
        return None
    rows = [axis for i, axis in enumerate(term.unrounded.axes) if i not in numbers.offset_dims]
    batching = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    axes = {place: rows[row] for place, row in batching}

    columns = _columns(Term.of(indices, (*rows, Axis("column", indices.shape[-1]))))
    if len(columns) != len(numbers.start_index_map):
        return None
    picked = []
    for place, column in zip(numbers.start_index_map, columns, strict=True):
        row = _row_counter(column)
        if row and row.size == source.shape[place] and row not in axes.values():
            axes[place] = row
        elif not (source.shape[place] == 1 and column.number == 0):
            axes[place] = Axis((term.value, "classes"), source.shape[place])
            picked.append((axes[place], column))
    if len(picked) != 1 or any(size != 1 for i, size in enumerate(source.shape) if i not in axes):
        return None

    [(classes, labels)] = picked
    fill = None
    if params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        fill = math.nan if params["fill_value"] is None else float(params["fill_value"])
    layout = [axes.get(i) for i in range(len(source.shape))]
    return Pick(Term.of(source, layout), classes, labels, fill) if classes else None


def _columns(indices: Term) -> list[Term]:
    """Split a gather's indices into one term for each axis that they index."""
    if not any(axis.name == "column" for axis in named(indices.axes)):
        return [indices]
    last = indices.axes[-1]
    if indices.primitive != "concatenate" or last is None or last.name != "column":
        return []
    parts = indices.node.inputs
    is_column = all(part.shape[-1] == 1 for part in parts)
    return [Term.of(part, indices.axes) for part in parts] if is_column else []


def _row_counter(index: Term) -> Axis | None:
    """Return the axis that `index` counts along, even if jnp has wrapped negative entries."""
    if index.primitive == "select_n" and len(index.operands) == 3:
        is_negative, kept, _ = index.operands
        if is_negative.primitive == "lt":
            tested, bound = is_negative.operands
            index = kept if tested == kept and bound.number == 0 else index
    return forms.counts_along(index)


def rows_of(found: LabelLogProb) -> Axes:
    """The axes of the logits, without that of the classes."""
    return tuple(axis for axis in found.softmax.x.axes if axis != found.pick.classes)


def cap_and_temperature(outer: float, inner: float | None) -> tuple[float | None, float]:
    """Express `outer * tanh(inner * x)`, or `outer * x`, in the options of `log_probs`."""
    softcap, gain = (None, outer) if inner is None else (1 / inner, outer * inner)
    return softcap, 1.0 if forms.is_one(gain) else 1 / gain
