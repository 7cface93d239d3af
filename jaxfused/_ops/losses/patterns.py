"""How `fuse` recognises the cross-entropy of logits that stay in memory."""

import functools
from collections.abc import Iterator

import jax

from jaxfused._fuse.replacement import Operand, Replacement
from jaxfused._fuse.terms import FLOATS, Term
from jaxfused._ops.losses import spellings, weighting
from jaxfused._ops.losses.cross_entropy import softmax_cross_entropy_with_integer_labels
from jaxfused._ops.losses.log_probs import log_probs
from jaxfused._ops.losses.spellings import LabelLogProb
from jaxfused._ops.softmax.spellings import Logits, logits_of


def log_prob_of_label(term: Term) -> Iterator[Replacement]:
    weighted = weighting.weighted_log_probs(term)
    if weighted is None:
        return
    found, rows = weighted.found, weighted.rows
    # The op reduces the last axis, and a transpose of the logits would cost more than it saves.
    layout = (*rows, found.pick.classes)
    logits = logits_of(found.softmax.x)
    if not logits.x.spans(layout) or logits.x.dtype not in FLOATS:
        return

    def compute(x: jax.Array, labels: jax.Array, **weights: list[jax.Array]) -> jax.Array:
        return weighted.finish(_of_each_row(found, logits, x, labels), **weights)

    operands = weighted.operands | {"x": Operand(logits.x, layout)}
    yield Replacement(compute, operands, [found.softmax.term.value])


def _of_each_row(found: LabelLogProb, logits: Logits, x: jax.Array, labels: jax.Array) -> jax.Array:
    softcap, temperature = spellings.cap_and_temperature(logits.outer, logits.inner)
    cross_entropy = functools.partial(softmax_cross_entropy_with_integer_labels, x, softcap=softcap)
    tempered = functools.partial(log_probs, x, softcap=softcap, temperature=temperature)
    return found.compute(labels, cross_entropy if temperature == 1 else None, tempered)
