"""The expert layer from its public parts, for a gating that no kernel can run."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxfused._kernels.call import Arrays
from jaxfused._kernels.types import DType
from jaxfused._ops.experts.layout import Layout
from jaxfused._ops.experts.pairs import combine, dispatch
from jaxfused._ops.experts.ragged_dot import ragged_dot
from jaxfused._ops.experts.split import Split
from jaxfused._ops.routing.dispatch_plan import dispatch_plan
from jaxfused._ops.rows import accumulator, take_rows


def unfused_layer(
    arrays: Arrays,
    layout: Layout,
    split: Split,
    middle: Callable[..., jax.Array],
    dtype: DType,
    implementation: str | None,
) -> jax.Array:
    """Run the layer as `dispatch`, `ragged_dot`, `middle` in jnp, `ragged_dot` and `combine`."""
    if split.moves("x") and arrays["x"].ndim == 1:  # One token has no axis to gather along.
        tokens = {name: arrays[name][None] for name in ("x", "weights", "indices")}
        return unfused_layer(arrays | tokens, layout, split, middle, dtype, implementation)[0]
    parameters = split.gathered(arrays)
    x, weights, indices = (parameters.pop(name) for name in ("x", "weights", "indices"))

    # Mosaic GPU has kernels for the products alone.
    moving = None if implementation == "mosaic_gpu" else implementation
    plan = dispatch_plan(indices, parameters["up"].shape[0], implementation=moving)

    def multiply(rows: jax.Array, name: str, transposed: bool, result: DType) -> jax.Array:
        matrices = parameters[name].mT if transposed else parameters[name]
        bias = parameters.get(f"{name}_bias")
        total = ragged_dot(
            rows.astype(dtype),
            matrices.astype(dtype),
            plan.group_sizes,
            preferred_element_type=result if bias is None else accumulator(dtype),
            implementation=implementation,
        )
        if bias is None:
            return total
        experts = jnp.ravel(indices)[plan.order]
        return (total + take_rows(bias.astype(total.dtype), experts)).astype(result)

    rows = dispatch(x, plan, implementation=moving)
    stored = {n: multiply(rows, n, layout.transpose_up, accumulator(dtype)) for n in layout.stored}
    count = plan.group_sizes.sum(dtype=jnp.int32)
    hidden = middle(*(_with_safe_padding(own, count) for own in layout.unpacked(stored)))
    results = multiply(hidden, "down", layout.transpose_down, dtype)
    return split.sent_back({"y": combine(results, weights, plan, implementation=moving)})["y"]


def _with_safe_padding(rows: jax.Array, count: jax.Array) -> jax.Array:
    """Replace the zeros from row `count` on by the first row, or by ones if all are padding.

    A gating may be singular at 0. The padding's cotangent of 0 would then put a NaN into the
    gradient of an array that the gating holds.
    """
    filling = jnp.where(count > 0, jax.lax.stop_gradient(rows[:1]), 1)
    is_real = jnp.arange(rows.shape[0], dtype=jnp.int32)[:, None] < count
    return jnp.where(is_real, rows, filling)
