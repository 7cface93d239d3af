"""A mixture-of-experts layer as it is written without jaxfused, on JAX's or tokamax's product."""

import logging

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


RAGGED_DOTS = {"xla": jax.lax.ragged_dot, "tokamax": _tokamax_ragged_dot}


def route(logits: Array, k: int) -> tuple[Array, Array]:
    chosen, indices = jax.lax.top_k(logits, k)
    return jax.nn.softmax(chosen), indices


def combine(rows: Array, weights: Array, inverse_order: Array) -> Array:
    by_token = rows.at[inverse_order].get(unique_indices=True).reshape(*weights.shape, -1)
    return jnp.sum(by_token * weights[..., None], axis=-2).astype(rows.dtype)


def mixture_of_experts(
    x: Array, weights: Array, indices: Array, gate: Array, up: Array, down: Array, provider: str
) -> Array:
    """For `(tokens, features)`. `provider` is a key of `RAGGED_DOTS`."""
    ragged_dot = RAGGED_DOTS[provider]
    order = jnp.argsort(indices.ravel())
    sizes = jnp.bincount(indices.ravel(), length=len(up))
    rows = x[order // indices.shape[-1]]
    hidden = jax.nn.silu(ragged_dot(rows, gate, sizes)) * ragged_dot(rows, up, sizes)
    return combine(ragged_dot(hidden, down, sizes), weights, jnp.argsort(order))
