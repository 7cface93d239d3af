"""The door through which public functions reach the primitive."""

import functools
import os
from collections.abc import Sequence

import jax
from jax import lax

from jaxfused._dispatch import backends, compat, primitive
from jaxfused._dispatch.op import Op, Request
from jaxfused._kernels.call import Arrays


def apply(op: Op, implementation: str | None, /, **operands: jax.Array | None) -> Arrays:
    """Apply `op` to the operands that are not None. The first is the main one."""
    given = {name: array for name, array in operands.items() if array is not None}
    request = Request(op, tuple(given), backends.requested(implementation), _partition_switch())
    if compat.has_mixed_cards():
        compat.lower_with_devices(primitive.jaxfused_p)
    return _align_and_bind(request, *given.values())


def _partition_switch() -> bool:
    value = os.environ.get("JAXFUSED_PARTITION") or "1"
    if value.lower() not in ("0", "1", "false", "true"):
        raise ValueError(f"JAXFUSED_PARTITION is {value!r}. Set it to 1 or 0, or unset it.")
    return value.lower() in ("1", "true")


@functools.partial(jax.jit, static_argnums=0)
def _align_and_bind(request: Request, *arrays: jax.Array) -> Arrays:
    """Give the operands one rank and the same varying axes, and bind the primitive."""
    rank = max(array.ndim for array in arrays) if request.op.shares_rank else 0
    varying = frozenset().union(*map(compat.varying_axes, arrays))
    shared = frozenset(request.op.shared_axes)

    if shared and compat.checks_varying_axes():
        _check_split(request, arrays)

    def align(name: str, array: jax.Array) -> jax.Array:
        sharding = jax.typeof(array).sharding
        # Without its `reduced` axes, an operand has its gradient summed here, as any other has.
        if sharding.spec.reduced:
            plain_spec = sharding.spec.update(reduced=frozenset())
            array = jax.sharding.reshard(array, sharding.update(spec=plain_spec))
        # The cast drops a weak type, because the results' types must not depend on one.
        array = lax.expand_dims(array.astype(array.dtype), range(rank - array.ndim))
        # Inside `shard_map`, this cast transposes to the `psum` that a shared weight needs.
        wanted = varying - shared if name in request.op.replicated else varying | shared
        missing = tuple(sorted(wanted - compat.varying_axes(array), key=str))
        return lax.pcast(array, missing, to="varying") if missing else array

    return primitive.bind(request, list(map(align, request.operands, arrays)))


def _check_split(request: Request, arrays: Sequence[jax.Array]) -> None:
    """Refuse a row that is not split as `axis_name` says, which would give wrong numbers."""
    split = {name for name, size in request.op.shared_axes.items() if size > 1}
    lead = next((name for name in request.operands if name not in request.op.replicated), None)
    for name, array in request.named(arrays).items():
        varying = compat.varying_axes(array)
        if name in request.op.replicated and (axes := sorted(split & varying, key=str)):
            raise ValueError(
                f"{name} may differ between the devices along {axes}, over which axis_name splits "
                f"a row. Give every part the same {name}: leave {axes} out of its in_specs, or "
                "gather it with to='invarying'."
            )
        if name == lead and (axes := sorted(split - varying, key=str)):
            raise ValueError(
                f"axis_name has {axes}, but {name} is the same on the devices along it. Split the "
                "row over it in in_specs, or leave it out of axis_name."
            )
