"""Terms: values seen through broadcasts, transposes and exact casts, with named axes.

A rule names the axes of the value that it is offered. The names follow the walk back through the
graph, so two terms are equal only if they hold the same numbers along the same axes.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp

from jaxfused._fuse.graph import Node, Value
from jaxfused._kernels.types import DType, Size

# A cast to or from any other dtype may be quantisation, or a wish for more than float32.
FLOATS = tuple(map(jnp.dtype, ("float32", "bfloat16", "float16")))

# For each operation, the operands that leave the other one as it is: their place and number.
_NEUTRAL = {
    "add": ((0, 0.0), (1, 0.0)),
    "sub": ((1, 0.0),),
    "mul": ((0, 1.0), (1, 1.0)),
    "div": ((1, 1.0),),
    "max": ((0, -math.inf), (1, -math.inf)),
}


class Axis(NamedTuple):
    name: Hashable
    size: Size


# One entry for each axis of an array. An axis of size 1 has no name.
Axes: TypeAlias = tuple[Axis | None, ...]


def new_axes(value: Value) -> Axes:
    """Give each axis of `value` a name that no other value's axis has."""
    return tuple(None if n == 1 else Axis((value, i), n) for i, n in enumerate(value.shape))


def named(axes: Sequence[Axis | None]) -> list[Axis]:
    return [axis for axis in axes if axis is not None]


@dataclass(frozen=True)
class Term:
    """A value whose axes have names. It is constant along every axis that it does not name."""

    value: Value
    axes: Axes

    @staticmethod
    def of(value: Value, axes: Sequence[Axis | None]) -> "Term":
        """Return the earliest value that holds the same numbers as `value`."""
        own = axes if value.shape else ()  # A scalar operand stands for any shape.
        term = Term(value, tuple(None if n == 1 else own[i] for i, n in enumerate(value.shape)))
        return _viewed(term) or term

    @property
    def number(self) -> float | None:
        return self.value.number

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def unrounded(self) -> "Term":
        """The term before any cast to half precision.

        A rule may skip a rounding inside what it replaces. Its operands keep theirs.
        """
        node = self.value.node
        if node and _is_float_cast(node):
            return Term.of(node.inputs[0], self.axes).unrounded
        if self.value.primitive == "transpose":  # Only the term that a rule is offered can be one.
            return Term.of(self.value, self.axes).unrounded
        return self

    @property
    def primitive(self) -> str:
        """The name of the operation that made the unrounded term, or "" for an argument."""
        return self.unrounded.value.primitive

    @property
    def node(self) -> Node:
        """The operation that made the unrounded term."""
        node = self.unrounded.value.node
        assert node is not None
        return node

    @property
    def operands(self) -> list["Term"]:
        """The operands of that operation, which must be elementwise."""
        return [Term.of(value, self.unrounded.axes) for value in self.node.inputs]

    def inside(self, primitive: str) -> "Term | None":
        """Return `x` if the term is `primitive(x)`."""
        return self.operands[0] if self.primitive == primitive else None

    def without(self, primitive: str) -> "Term":
        """Return `x` if the term is `primitive(x)`, and otherwise the term."""
        return self.inside(primitive) or self

    def spans(self, axes: Axes) -> bool:
        """Whether the term varies along all of `axes` and no other, in their order."""
        return named(self.axes) == named(axes)

    def covers(self, axes: Axes) -> bool:
        """Whether the term varies along all of `axes` and no other, in any order."""
        return set(named(self.axes)) == set(named(axes))


def is_view(value: Value) -> bool:
    """Whether `value` only presents an earlier value in another shape or a wider dtype."""
    return _viewed(Term(value, new_axes(value))) is not None


def _is_float_cast(node: Node) -> bool:
    is_cast = node.eqn.primitive.name == "convert_element_type"
    return is_cast and all(value.dtype in FLOATS for value in (*node.inputs, *node.outputs))


def _viewed(term: Term) -> Term | None:
    """Return the term of which `term` is a view, if it is one."""
    node, axes = term.value.node, term.axes
    if node is None or not node.inputs:
        return None
    name, params, source = node.eqn.primitive.name, node.eqn.params, node.inputs[0]
    if name in ("copy", "pvary"):
        return Term.of(source, axes) if len(node.inputs) == 1 else None
    if _is_float_cast(node) and term.dtype in (source.dtype, jnp.float32):
        return Term.of(source, axes)
    if name == "broadcast_in_dim":
        return Term.of(source, [axes[i] for i in params["broadcast_dimensions"]])
    if name == "transpose":
        order = params["permutation"]
        return Term.of(source, [axes[order.index(i)] for i in range(len(axes))])
    if _moves_no_entry(node):
        names = iter(named(axes))
        return Term.of(source, [None if size == 1 else next(names) for size in source.shape])
    if name == "select_n" and source.number is not None:
        return Term.of(node.inputs[1 + int(source.number)], axes)
    for place, number in _NEUTRAL.get(name, ()):
        if node.inputs[place].number == number and node.inputs[1 - place].dtype == term.dtype:
            return Term.of(node.inputs[1 - place], axes)
    return None


def _moves_no_entry(node: Node) -> bool:
    """Whether an operation at most adds or removes axes of size 1."""
    name, params = node.eqn.primitive.name, node.eqn.params
    if name == "gather":  # This is how `jnp.take` removes an axis of size 1.
        is_in_order = node.inputs[1].number == 0 and math.prod(node.inputs[1].shape) == 1
    elif name == "reshape":
        is_in_order = params["dimensions"] is None
    else:
        is_in_order = name in ("squeeze", "slice", "dynamic_slice")
    if not is_in_order:
        return False
    before, after = node.inputs[0].shape, node.outputs[0].shape
    return [size for size in before if size != 1] == [size for size in after if size != 1]
