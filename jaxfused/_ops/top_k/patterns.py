"""How `fuse` recognises `top_k`."""

from collections.abc import Iterator

import jax

from jaxfused._fuse.replacement import Operand, Replacement
from jaxfused._fuse.terms import Term
from jaxfused._ops.top_k.top_k import top_k


def largest(term: Term) -> Iterator[Replacement]:
    if term.value.primitive != "top_k":
        return
    [source], params = term.node.inputs, term.node.eqn.params

    def compute(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return top_k(x, params["k"], axis=params["axis"])

    yield Replacement(compute, {"x": Operand.unchanged(source)})
