"""How `fuse` recognises `ragged_dot`."""

from collections.abc import Iterator

import jax
from jax import lax

from jaxfused._fuse.replacement import Operand, Replacement
from jaxfused._fuse.terms import FLOATS, Term
from jaxfused._ops.experts.ragged_dot import ragged_dot

# This is how `lax.ragged_dot` calls `lax.ragged_dot_general`.
_GROUPS_OF_ROWS = lax.RaggedDotDimensionNumbers((((1,), (1,)), ((), ())), (0,), (0,))


def grouped_product(term: Term) -> Iterator[Replacement]:
    if term.value.primitive != "ragged_dot_general":
        return
    (lhs, rhs, sizes), params = term.node.inputs, term.node.eqn.params
    is_plain = (
        params["ragged_dot_dimension_numbers"] == _GROUPS_OF_ROWS
        and params["group_offset"] is None
        and [len(value.shape) for value in (lhs, rhs, sizes)] == [2, 3, 1]
    )
    if not is_plain or lhs.dtype not in FLOATS or rhs.dtype not in FLOATS:
        return

    def compute(lhs: jax.Array, rhs: jax.Array, sizes: jax.Array) -> jax.Array:
        return ragged_dot(lhs, rhs, sizes, params["precision"] or "default", term.dtype)

    values = {"lhs": lhs, "rhs": rhs, "sizes": sizes}
    yield Replacement(compute, {name: Operand.unchanged(value) for name, value in values.items()})
