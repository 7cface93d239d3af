"""The pieces of a softmax as programs spell them. The rules for the losses read them too."""

import math
from typing import NamedTuple

from jaxfused._fuse import forms
from jaxfused._fuse.terms import FLOATS, Axis, Term


class Exponentials(NamedTuple):
    """`term` is `exp(x - peak)`, where `peak` is the maximum of a row of `x`, or is left out."""

    term: Term
    x: Term
    peak: Term | None


class Logits(NamedTuple):
    """`outer * tanh(inner * x)`, or `outer * x` if `inner` is None. Both numbers are positive."""

    x: Term
    outer: float
    inner: float | None


def logits_of(term: Term) -> Logits:
    """Take the scale and the soft cap off `term`."""
    x, outer = forms.scaled(term)
    capped = x.inside("tanh")
    if capped is None:
        return Logits(x, outer, None)
    x, inner = forms.scaled(capped)
    return Logits(x, outer, inner)


def exponentials(term: Term, axis: Axis) -> Exponentials | None:
    exponent = term.inside("exp")
    if exponent is None or axis not in exponent.axes or exponent.dtype not in FLOATS:
        return None
    if exponent.primitive == "sub":
        x, peak = exponent.operands
        if x.without("stop_gradient") == _maximum_of(peak, axis):
            return Exponentials(term.unrounded, x, peak)
    return Exponentials(term.unrounded, exponent, None)


def summed_exponentials(term: Term, axis: Axis) -> Exponentials | None:
    # `logsumexp` takes the magnitude of its sum, for the sake of negative weights.
    addends = forms.reduced(term.without("abs"), "reduce_sum", axis)
    return exponentials(addends, axis) if addends else None


def _maximum_of(peak: Term, axis: Axis) -> Term | None:
    """Return `x` if `peak` is its maximum. It cancels, so its gradient may be stopped."""
    peak = peak.without("stop_gradient")
    guard = forms.choice(peak)
    # `logsumexp` subtracts 0 from a row whose maximum is not finite.
    if guard and guard.when and guard.condition.inside("is_finite") == guard.chosen:
        peak = guard.chosen if math.isfinite(guard.fill) else peak
    x = forms.reduced(peak.without("stop_gradient"), "reduce_max", axis)
    return x.without("stop_gradient") if x else None


def softmax_of(term: Term, axis: Axis) -> Exponentials | None:
    """Read `term` as a softmax along `axis`."""
    number, factors = forms.product_of(term)
    match sorted(factors, key=lambda factor: factor[1]):
        case [(total, -1), (masses, 1)] if number == 1:
            below, above = summed_exponentials(total, axis), exponentials(masses, axis)
            if below and above and (below.x, below.peak) == (above.x, above.peak):
                return below
    return None


def less_logsumexp(term: Term, axis: Axis, sign: int = 1) -> tuple[Term, Exponentials] | None:
    """If `sign * term` is `rest - logsumexp(x)`, return `rest` and the exponentials of `x`."""
    for addend, own_sign in forms.sum_of(term).addends:
        total = addend.inside("log") if own_sign == -sign else None
        found = summed_exponentials(total, axis) if total else None
        if found is None:
            continue
        logsumexp = [(part, -sign) for part in (addend, found.peak) if part]
        match forms.sum_of(term, whole=[found.x, found.peak]).less(*logsumexp):
            case [(rest, rest_sign)] if rest_sign == sign:
                return rest, found
    return None


def log_softmax_of(term: Term, axis: Axis) -> Exponentials | None:
    """Read `term` as a log-softmax along `axis`."""
    match less_logsumexp(term, axis):
        case (rest, found) if rest == found.x:
            return found
    return None
