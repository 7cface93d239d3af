"""`routing_bitmatrix` and `dispatch_plan`: a routing, in the forms that expert layers take."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxfused._dispatch.apply import apply
from jaxfused._dispatch.reference import standard_promotion
from jaxfused._dispatch.row_op import RowOp
from jaxfused._kernels.call import Arrays
from jaxfused._kernels.row import Row
from jaxfused._ops import checks
from jaxfused._ops.routing.kernels import dispatch_plan as kernels
from jaxfused._ops.rows import positions


class DispatchPlan(NamedTuple):
    """How to line up the flattened `(token, slot)` pairs by expert. All three are int32.

    Attributes:
        group_sizes: How many pairs each expert has, as `jax.lax.ragged_dot` takes it.
        order: The pairs, stably sorted by expert, with padding last.
        inverse_order: Each pair's place in `order`.
    """

    group_sizes: jax.Array
    order: jax.Array
    inverse_order: jax.Array


def routing_bitmatrix(indices: ArrayLike, num_experts: int) -> jax.Array:
    """Each token's experts as a set of bits. This is plain jnp on every device.

    Args:
        indices: Each token's experts, of shape `(..., k)`. An index out of range is padding, and
            sets no bit.
        num_experts: How many experts there are.

    Returns:
        uint32 words of shape `(..., ceil(num_experts / 32))`. Expert `e` is bit `e % 32` of word
        `e // 32`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxfused
        >>> print(jaxfused.routing_bitmatrix(jnp.array([[1, 2], [0, 2]]), 4).tolist())
        [[6], [5]]
    """
    indices = checks.indices("indices", indices)
    checks.has_axes("indices", indices, 1, "an axis of chosen experts")
    return _bitmatrix(indices, _checked_experts(num_experts))


@functools.partial(jax.jit, static_argnums=1)
def _bitmatrix(indices: jax.Array, num_experts: int) -> jax.Array:
    # Devices cannot combine words with `or`, so each needs all of a token's experts.
    sharding = jax.typeof(indices).sharding
    if sharding.spec[-1] is not None:
        whole = jax.P(*sharding.spec[:-1], None)
        indices = jax.sharding.reshard(indices, sharding.update(spec=whole))
    if sharding.mesh.auto_axes:
        whole = jax.P(*[jax.P.UNCONSTRAINED] * (indices.ndim - 1), None)
        indices = lax.with_sharding_constraint(indices, sharding.update(spec=whole))
    with standard_promotion():
        experts, words = indices[..., None], jnp.arange(-(-num_experts // 32), dtype=jnp.int32)
        bits = jnp.uint32(1) << (experts & 31).astype(jnp.uint32)
        bits = jnp.where((experts >> 5 == words) & (experts < num_experts), bits, 0)
        return lax.reduce_or(bits, (bits.ndim - 2,))


def dispatch_plan(
    indices: ArrayLike, num_experts: int, *, implementation: str | None = None
) -> DispatchPlan:
    """Sort the flattened `(token, slot)` pairs by expert, stably, and count each expert's pairs.

    The plan is what `dispatch`, `ragged_dot` and `combine` take. Do not edit it: to drop a pair,
    give it an index out of range first.

    Args:
        indices: Experts, of any shape, with fewer than 2^31 entries. An index out of range is
            padding, which counts for no expert and comes last.
        num_experts: How many experts there are.
        implementation: The back end. None picks the fastest that can run the call.

    Returns:
        The `group_sizes`, the `order` and the `inverse_order`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxfused
        >>> print(*jaxfused.dispatch_plan(jnp.array([[1, 2], [0, 2]]), 4))
        [1 1 2 0] [2 0 1 3] [1 2 0 3]
    """
    experts = checks.indices("indices", indices)
    checks.countable("indices", experts.size, "entries")
    sharding = jax.typeof(experts).sharding
    split = sharding.update(spec=jax.P(tuple(jax.tree.leaves(tuple(sharding.spec)))))
    experts = jnp.reshape(experts, -1, out_sharding=split if any(sharding.spec) else None)
    op = Plan(Row(), _checked_experts(num_experts))
    return DispatchPlan(**apply(op, implementation, indices=experts))


def _checked_experts(num_experts: int) -> int:
    return checks.integer("num_experts", num_experts, least=1, most=2**31 - 1)


@dataclass(frozen=True)
class Plan(RowOp):
    experts: int
    name: str = "dispatch_plan"  # As a step of another op, it has that op's name.

    kernels = kernels.SORT
    splits = False  # The sort is over all devices' tokens, so each needs them all.

    def reference(self, indices: jax.Array) -> Arrays:
        indices = jnp.where((indices >= 0) & (indices < self.experts), indices, self.experts)
        places = positions(indices, -1)
        _, order = lax.sort((indices, places), num_keys=1, is_stable=True)

        def add_at(where: jax.Array, values: jax.Array, width: int) -> jax.Array:
            return jnp.zeros(width, jnp.int32).at[where].add(values, mode="drop")

        for _ in indices.shape[:-1]:
            add_at = jax.vmap(add_at, (0, 0, None))
        return {
            "group_sizes": add_at(indices, jnp.ones_like(indices), self.experts),
            "order": order,
            "inverse_order": add_at(order, places, indices.shape[-1]),
        }
