"""A mixture-of-experts layer as it is written without jaxfused, on JAX's or tokamax's product."""

import logging
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array


def _tokamax_ragged_dot(lhs: Array, rhs: Array, group_sizes: Array) -> Array:
    import tokamax

    # It warns at length of every shape for which it has no tuned tiles.
    logging.getLogger("absl").setLevel(logging.ERROR)
    # On an H100 its Triton kernels are faster than its default, the Mosaic ones.
    implementation = "triton" if jax.default_backend() == "gpu" else "xla"
    return tokamax.ragged_dot(lhs, rhs, group_sizes, implementation=implementation)


def _sum_over_experts(term: Callable[..., Array], shape: tuple[int, ...], *stacked: Array) -> Array:
    def add(total: Array, expert: tuple[Array, ...]) -> tuple[Array, None]:
        return total + jax.checkpoint(term)(*expert), None

    return jax.lax.scan(add, jnp.zeros(shape), stacked)[0]


def _float32_ragged_dot(lhs: Array, rhs: Array, group_sizes: Array) -> Array:
    row, ends = jnp.arange(len(lhs))[:, None], group_sizes.cumsum()

    def term(start: Array, end: Array, matrix: Array) -> Array:
        product = jnp.dot(lhs, matrix, preferred_element_type=jnp.float32)
        return jnp.where((start <= row) & (row < end), product, 0)

    return _sum_over_experts(term, (len(lhs), rhs.shape[2]), ends - group_sizes, ends, rhs)


RAGGED_DOTS = {
    "xla": jax.lax.ragged_dot,
    "tokamax": _tokamax_ragged_dot,
    "reference": _float32_ragged_dot,
}


def route(logits: Array, k: int) -> tuple[Array, Array]:
    chosen, indices = jax.lax.top_k(logits, k)
    return jax.nn.softmax(chosen), indices


def combine(rows: Array, weights: Array, inverse_order: Array) -> Array:
    by_token = rows.at[inverse_order].get(unique_indices=True).reshape(*weights.shape, -1)
    return jnp.sum(by_token * weights[..., None], axis=-2).astype(rows.dtype)


def mixture_of_experts(
    x: Array, weights: Array, indices: Array, gate: Array, up: Array, down: Array, provider: str
) -> Array:
    """The layer on `(tokens, features)`. `provider` is a key of `RAGGED_DOTS`."""
    ragged_dot = RAGGED_DOTS[provider]
    order = jnp.argsort(indices.ravel())
    sizes = jnp.bincount(indices.ravel(), length=len(up))
    rows = x[order // indices.shape[-1]]
    hidden = jax.nn.silu(ragged_dot(rows, gate, sizes)) * ragged_dot(rows, up, sizes)
    return combine(ragged_dot(hidden, down, sizes), weights, jnp.argsort(order))


def every_expert_in_float32(
    x: Array,
    weights: Array,
    indices: Array,
    gate: Array | None,
    up: Array,
    down: Array,
    gating: Callable[[Array, Array], Array] = lambda gate, up: jax.nn.silu(gate) * up,
    packed: str | None = None,
    transpose_up: bool = False,
    transpose_down: bool = False,
    up_bias: Array | None = None,
    down_bias: Array | None = None,
) -> Array:
    """The slow reference: each expert takes all tokens, and most of them have a weight of 0."""
    wide = x.astype(jnp.float32)

    def project(rows: Array, matrix: Array, transposed: bool, bias: Array | None = None) -> Array:
        product = rows @ (matrix.T if transposed else matrix).astype(jnp.float32)
        return product if bias is None else product + bias

    def term(
        expert: Array, gate: Array, up: Array, down: Array, up_bias: Array, down_bias: Array
    ) -> Array:
        projected = project(wide, up, transpose_up, up_bias)
        if packed == "halves":
            hidden = gating(*jnp.split(projected, 2, -1))
        elif packed == "interleaved":
            hidden = gating(projected[:, ::2], projected[:, 1::2])
        else:
            hidden = gating(project(wide, gate, transpose_up), projected)
        weight = jnp.where(indices == expert, weights, 0).sum(-1, keepdims=True)
        return weight * project(hidden, down, transpose_down, down_bias)

    return _sum_over_experts(term, x.shape, jnp.arange(len(up)), gate, up, down, up_bias, down_bias)
