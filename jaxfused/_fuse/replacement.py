"""What a rule answers when it recognises a value."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import jax
from jax import lax

from jaxfused._fuse.graph import Value
from jaxfused._fuse.terms import Axes, Term, named, new_axes


def rearranged(array: jax.Array, axes: Axes, layout: Axes) -> jax.Array:
    """Put the `axes` of an array in the order of `layout`, with size 1 for those that it lacks."""
    own = named(axes)
    wanted = tuple(axis if axis in own else None for axis in layout)
    if axes == wanted:
        return array
    array = lax.squeeze(array, [i for i, axis in enumerate(axes) if axis is None])
    array = lax.transpose(array, [own.index(axis) for axis in named(wanted)])
    return lax.expand_dims(array, [i for i, axis in enumerate(wanted) if axis is None])


@dataclass(frozen=True)
class Operand:
    """A term that a replacement wants as an array, with its axes where `layout` has them."""

    term: Term
    layout: Axes

    @staticmethod
    def unchanged(value: Value) -> "Operand":
        axes = new_axes(value)
        return Operand(Term(value, axes), axes)


def operand(term: Term | None, layout: Axes) -> Operand | None:
    return Operand(term, layout) if term else None


@dataclass(frozen=True)
class Replacement:
    """Another way to compute a value.

    Attributes:
        compute: Takes the operands by keyword, as arrays, and returns the value. If there are
            `others`, it returns the value and then those. Each is cast to the dtype that it had.
        operands: The arrays that `compute` takes, by name.
        absorbs: The costly values that the replacement makes needless. It is dropped if the program
            needs one of them for anything else, since that work would then be done twice.
        others: Further values that `compute` gives, for the rest of the program to use.
    """

    compute: Callable[..., jax.Array | Sequence[jax.Array]]
    operands: Mapping[str, Operand | Sequence[Operand] | None]
    absorbs: Sequence[Value] = ()
    others: Sequence[Value] = ()

    @property
    def inputs(self) -> list[Value]:
        return [operand.term.value for operand in jax.tree.leaves(self.operands)]


# A rule is offered the first result of an operation. It yields its replacements, the best first.
Rule: TypeAlias = Callable[[Term], Iterable[Replacement]]
