"""How `fuse` recognises RMSNorm and LayerNorm, and the residual sum before them."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

import jax

from jaxfused._fuse import forms
from jaxfused._fuse.graph import Value
from jaxfused._fuse.replacement import Operand, Replacement, operand
from jaxfused._fuse.terms import FLOATS, Axes, Axis, Term
from jaxfused._ops.norms.norms import add_layer_norm, add_rms_norm, layer_norm, rms_norm

Result = TypeVar("Result")


@dataclass(frozen=True)
class SpeltNorm:
    """`(x - mean) * rsqrt(variance + epsilon) * (scale + scale_offset) + bias`, as it was found."""

    x: Term
    centres: bool  # Whether the mean is taken out, as LayerNorm does.
    variance: Term  # It is the mean square if not.
    epsilon: float
    scale: Term | None = None
    scale_offset: float = 0.0
    bias: Term | None = None


def norm(term: Term) -> Iterator[Replacement]:
    found = _with_bias(term) if term.primitive == "add" else spelt_norm(term, term.axes)
    # XLA fuses a norm with a factor that is no weight of ours, and a kernel would part the two.
    if found is None or (found.scale is None and _is_multiplied(term.value)):
        return
    if term.value.primitive == "transpose" and not found.x.spans(term.axes):
        return  # The transpose is the program's own, and stays after the norm.
    weights = {
        name: operand(weight, term.axes[-1:])
        for name, weight in (("scale", found.scale), ("bias", found.bias))
        if weight
    }
    absorbs = [found.variance.value]
    total, constraint = forms.constrained(found.x)
    addends = _addends(total, term) if found.x.axes == term.axes else None

    def with_options(op: Callable[..., Result]) -> Callable[..., Result]:
        return functools.partial(
            op, epsilon=found.epsilon, scale_offset=found.scale_offset, dtype=term.dtype
        )

    def constrain(array: jax.Array) -> jax.Array:
        return constraint.node.bind(array)[0] if constraint else array

    def compute_with_sum(addends: list[jax.Array], **weights: jax.Array) -> list[jax.Array]:
        op = with_options(add_layer_norm if found.centres else add_rms_norm)
        normalised, stream = op(*map(constrain, addends), **weights)
        return [normalised, constrain(stream)]

    if addends and total.dtype == found.x.dtype:
        yield Replacement(
            compute_with_sum, {"addends": addends} | weights, absorbs, [found.x.value]
        )
    else:
        compute = with_options(layer_norm if found.centres else rms_norm)
        yield Replacement(compute, {"x": Operand(found.x, term.axes)} | weights, absorbs)


def spelt_norm(term: Term, axes: Axes) -> SpeltNorm | None:
    """Read `term` as a norm along the last of `axes`, without a bias."""
    if term.primitive not in ("mul", "div", "dot_general") or not axes or axes[-1] is None:
        return None
    for root, power in forms.product_of(term).factors:
        variance, epsilon = forms.offset(root)
        if power == -0.5 and epsilon >= 0 and (spread := _spread(variance, axes[-1])):
            x, centres = spread
            found = _with_scale(term, root, SpeltNorm(x, centres, variance, epsilon), axes[-1])
            if found and x.covers(axes) and x.dtype in FLOATS:
                return found
    return None


def _spread(variance: Term, axis: Axis) -> tuple[Term, bool] | None:
    """If `variance` is the variance or the mean square of `x`, return `x` and which it is."""
    if base := _mean_square_of(variance, axis):
        x = _centred(base, axis)
        return (x, True) if x else (base, False)
    # Flax's variance is `maximum(0, mean(x**2) - mean(x)**2)`, whose clamp only hides rounding.
    if variance.primitive == "max":
        others = [side for side in variance.operands if side.number != 0]
        variance = others[0] if len(others) == 1 else variance
    if variance.primitive != "sub":
        return None
    mean_square, squared_mean = variance.operands
    x, mean = _mean_square_of(mean_square, axis), forms.squared(squared_mean)
    return (x, True) if x and mean and forms.averaged(mean, axis) == x else None


def _mean_square_of(term: Term, axis: Axis) -> Term | None:
    squares = forms.averaged(term, axis)
    return forms.squared(squares) if squares else None


def _centred(term: Term, axis: Axis) -> Term | None:
    """Return `x` if `term` is `x - mean(x)`."""
    if term.primitive != "sub":
        return None
    x, mean = term.operands
    return x if forms.averaged(mean, axis) == x else None


def _with_scale(term: Term, root: Term, found: SpeltNorm, axis: Axis) -> SpeltNorm | None:
    """Check that `term` is the norm, whose deviation is `sqrt(root)`, times at most one weight."""

    def is_whole(factor: Term) -> bool:
        # A weight may be a product too. In a single row, any factor has the axes of a weight.
        return factor == found.x or (_is_weight(factor, axis) and not found.x.spans((axis,)))

    number, factors = forms.product_of(term, is_whole)
    if (root, -0.5) not in factors or number != 1:
        return None
    factors.remove((root, -0.5))
    for factor, power in factors:
        if power == 1 and (_centred(factor, axis) if found.centres else factor) == found.x:
            factors.remove((factor, power))
            break
    else:
        return None
    match factors:
        case []:
            return found
        case [(weight, 1)]:
            scale, offset = forms.offset(weight)
            if _is_weight(scale, axis):
                return replace(found, scale=scale, scale_offset=offset)
    return None


def _with_bias(term: Term) -> SpeltNorm | None:
    left, right = term.operands
    for rest, bias in ((left, right), (right, left)):
        if term.axes and term.axes[-1] and _is_weight(bias, term.axes[-1]):
            found = spelt_norm(rest, term.axes)
            if found and found.centres:
                return replace(found, bias=bias)
    return None


def _is_weight(term: Term, axis: Axis) -> bool:
    return term.spans((axis,)) and term.dtype in FLOATS


def _is_multiplied(value: Value) -> bool:
    for user in value.users:
        name = user.eqn.primitive.name
        if name == "mul" or (name == "convert_element_type" and _is_multiplied(user.outputs[0])):
            return True
    return False


def _addends(total: Term, normalised: Term) -> list[Operand] | None:
    """Return the two arrays of which `total` is the sum, if neither is broadcast."""
    if total.value.primitive != "add" or total.value.type.weak_type:
        return None
    if not all(addend.spans(normalised.axes) for addend in total.operands):
        return None
    return [Operand(Term(value, total.axes), normalised.axes) for value in total.node.inputs]
