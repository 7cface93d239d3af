"""Normal forms: what a term is as a product, a sum, a reduction or a choice, however it is spelt.

Nothing cancels in these forms, and no root is split over a product, so a form has the same
infinities and NaNs as the term.
"""

import collections
import math
from collections.abc import Callable, Collection
from typing import NamedTuple

import jax.numpy as jnp

from jaxfused._fuse.terms import FLOATS, Axis, Term, named, new_axes

_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "square": 2}
# A residual stream is one sum over all the layers. Opening only its last few operations keeps the
# search linear in the length of the program.
_MOST_OPENED = 8


class Product(NamedTuple):
    """`number` times each factor to its power."""

    number: float
    factors: list[tuple[Term, float]]


class Sum(NamedTuple):
    """`number` plus each addend times its sign."""

    number: float
    addends: list[tuple[Term, int]]

    def less(self, *addends: tuple[Term, int]) -> list[tuple[Term, int]] | None:
        """Return the other addends, or None if the sum lacks one of these or has a number."""
        own, given = collections.Counter(self.addends), collections.Counter(addends)
        return list((own - given).elements()) if given <= own and not self.number else None


class Contraction(NamedTuple):
    """The sum over `axes` of `left` times `right`."""

    left: Term
    right: Term
    axes: list[Axis]


class Choice(NamedTuple):
    """`chosen` where `condition` has the value `when`, and the number `fill` elsewhere."""

    condition: Term
    when: bool
    chosen: Term
    fill: float


def product_of(term: Term, is_whole: Callable[[Term], bool] = lambda factor: False) -> Product:
    """Open the products, quotients and powers in `term`, but not the factors that stay whole."""
    number, opened = 1.0, 0
    factors: list[tuple[Term, float]] = []
    waiting = collections.deque([(term, 1.0)])
    while waiting:
        factor, power = waiting.popleft()
        may_open = abs(power) == 1 and not is_whole(factor) and opened < _MOST_OPENED
        if may_open and factor.number and math.isfinite(factor.number):
            number *= factor.number**power
        elif may_open and (parts := _as_product(factor)):
            opened += 1
            number *= parts.number
            waiting.extend((part, power * own_power) for part, own_power in parts.factors)
        else:
            factors.append((factor, power))
    return Product(number, factors)


def _as_product(term: Term) -> Product | None:
    name = term.primitive if term.dtype in FLOATS else ""
    if name in ("mul", "div"):
        left, right = term.operands
        return Product(1, [(left, 1), (right, 1 if name == "mul" else -1)])
    if name == "neg":
        return Product(-1, [(term.operands[0], 1)])
    if name in _POWERS or name == "integer_pow":
        return Product(1, [(term.operands[0], _POWERS.get(name) or term.node.eqn.params["y"])])
    if name == "pow" and (power := term.operands[1].number) is not None:
        return Product(1, [(term.operands[0], power)])
    if name == "dot_general" and (product := contraction(term)) and not product.axes:
        return Product(1, [(product.left, 1), (product.right, 1)])
    return None


def squared(term: Term) -> Term | None:
    """Return `x` if `term` is its square."""
    match _as_product(term):
        case Product(1, [(base, 2)]):
            return base
        case Product(1, [(left, 1), (right, 1)]) if left == right:
            return left
    return None


def sum_of(term: Term, whole: Collection[Term | None] = ()) -> Sum:
    """Open the sums, differences and negations in `term`, but not the terms in `whole`."""
    signs = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}
    number, opened = 0.0, 0
    addends: list[tuple[Term, int]] = []
    waiting = collections.deque([(term, 1)])
    while waiting:
        addend, sign = waiting.popleft()
        if addend.number is not None:
            number += sign * addend.number
        elif addend.primitive in signs and addend not in whole and opened < _MOST_OPENED:
            opened += 1
            parts = zip(addend.operands, signs[addend.primitive], strict=True)
            waiting.extend((part, sign * own_sign) for part, own_sign in parts)
        else:
            addends.append((addend, sign))
    return Sum(number, addends)


def offset(term: Term) -> tuple[Term, float]:
    """Split `term` into a term and a number that is added to it, which may be 0."""
    if term.primitive == "add":
        left, right = term.operands
        for rest, other in ((left, right), (right, left)):
            if other.number is not None and math.isfinite(other.number):
                return rest, other.number
    return term, 0.0


def scaled(term: Term) -> tuple[Term, float]:
    """Split `term` into a term and a positive number that multiplies it, which may be 1."""
    match _as_product(term):
        case Product(1, [(left, 1), (right, (1 | -1) as power)]):
            for rest, other in ((left, right), (right, left))[: 2 if power == 1 else 1]:
                if other.number is not None and 0 < other.number < math.inf:
                    rest, number = scaled(rest)
                    return rest, number * other.number**power
    return term, 1.0


def summed(term: Term) -> tuple[Term, list[Axis]] | None:
    """If `term` is a sum over axes, return what is summed, and new names for those axes."""
    if term.primitive != "reduce_sum":
        return None
    [source], places = term.node.inputs, term.node.eqn.params["axes"]
    fresh, kept = new_axes(source), iter(term.unrounded.axes)
    axes = [axis if i in places else next(kept) for i, axis in enumerate(fresh)]
    return Term.of(source, axes), named([fresh[i] for i in places])


def reduced(term: Term, primitive: str, axis: Axis) -> Term | None:
    """Return `x` if `term` is the reduction `primitive` of `x` along `axis` alone."""
    if term.primitive != primitive or axis in term.unrounded.axes:
        return None
    [source], places = term.node.inputs, term.node.eqn.params["axes"]
    if [source.shape[i] for i in places if source.shape[i] != 1] != [axis.size]:
        return None
    kept = iter(term.unrounded.axes)
    return Term.of(source, [axis if i in places else next(kept) for i in range(len(source.shape))])


def averaged(term: Term, axis: Axis) -> Term | None:
    """Return `x` if `term` is its mean along `axis`."""
    total, number = scaled(term)
    is_mean = isinstance(axis.size, int) and is_one(number * axis.size)
    return reduced(total, "reduce_sum", axis) if is_mean else None


def is_one(number: float) -> bool:
    """Whether a product of float32 constants is 1, but for their rounding."""
    return abs(number - 1) < 2**-22


def contraction(term: Term) -> Contraction | None:
    """If `term` is a `dot_general`, return its operands, with new names for the summed axes."""
    if term.primitive != "dot_general":
        return None
    left, right = term.node.inputs
    summed_places, batch_places = term.node.eqn.params["dimension_numbers"]
    inner = [new_axes(left)[i] for i in summed_places[0]]
    # The result has the batch axes first, then the other axes of each operand.
    outer = iter(term.unrounded.axes)
    batch = [next(outer) for _ in batch_places[0]]
    operands = []
    for side, value in enumerate((left, right)):
        known = dict(zip((*summed_places[side], *batch_places[side]), inner + batch, strict=True))
        axes = [known[i] if i in known else next(outer) for i in range(len(value.shape))]
        operands.append(Term.of(value, axes))
    return Contraction(operands[0], operands[1], named(inner))


def choice(term: Term) -> Choice | None:
    """If `term` is a `where` between an array and a number, return its parts."""
    if term.primitive != "select_n" or term.operands[0].dtype != bool:
        return None
    condition, if_false, if_true = term.operands
    if if_false.number is not None:
        return Choice(condition, True, if_true, if_false.number)
    if if_true.number is not None:
        return Choice(condition, False, if_false, if_true.number)
    return None


def counts_along(term: Term) -> Axis | None:
    """Return the axis along which `term` is 0, 1, 2 and so on, if there is one."""
    if term.value.primitive != "iota" or term.dtype not in (jnp.int32, jnp.int64):
        return None
    return term.axes[term.node.eqn.params["dimension"]]


def constrained(term: Term) -> tuple[Term, Term | None]:
    """Return what is inside a sharding constraint, and the constraint if `term` is one."""
    inner = term.inside("sharding_constraint")
    return (inner, term.unrounded) if inner else (term, None)
