"""Lines up the pairs of a token and an expert, as the rows that the products work on."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxfused._dispatch.op import Apply
from jaxfused._kernels.call import Arrays
from jaxfused._kernels.matrices.groups import edges_of
from jaxfused._kernels.row import Row
from jaxfused._kernels.types import Index, Size
from jaxfused._ops.routing.dispatch_plan import Plan


class Rows(NamedTuple):
    """Which pair each row is, and which expert it goes to. `steps.py` describes the fields."""

    order: jax.Array
    places: jax.Array
    edges: jax.Array
    matrices: jax.Array | None = None
    by_pair: bool = True

    @property
    def real(self) -> jax.Array:
        """How many rows are not padding."""
        return self.edges[-1]

    @property
    def by_token(self) -> Arrays:
        """The operands with which a token finds its rows."""
        return {"places": self.places, "count": self.edges[-1:]}

    def window(self, first: Index, size: Size) -> "Rows":
        """Take `size` rows from `first` on. The pairs of all the other rows become padding."""
        rows = first + jnp.arange(size, dtype=jnp.int32)
        order = self.order.at[rows].get(mode="clip")
        edges = jnp.clip(self.edges - first, 0, size)
        return Rows(order, self.places - first, edges, by_pair=False)


def sorted_rows(apply: Apply, name: str, indices: jax.Array, experts: Size) -> Rows:
    """Sort the pairs by expert, with padding last."""
    plan = apply(Plan(Row(), experts, name), indices=indices.reshape(indices.size))
    places = plan["inverse_order"].reshape(indices.shape)
    return Rows(plan["order"], places, edges_of(plan["group_sizes"], indices.size))


def unsorted_rows(indices: jax.Array, experts: Size) -> Rows:
    """Leave the pairs as they are, each a group of its own."""
    edges = jnp.arange(indices.size + 1, dtype=jnp.int32)
    is_real = (indices >= 0) & (indices < experts)
    places = jnp.where(is_real, edges[:-1].reshape(indices.shape), -1)
    return Rows(edges[:-1], places, edges, matrices=indices.ravel())
