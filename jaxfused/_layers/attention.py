"""Attention around `masked_softmax`, with Flax's meaning of masks and dropout.

Flax spreads a fully masked row evenly over the keys, where `masked_softmax` gives zeros.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

import jaxfused


@dataclasses.dataclass(frozen=True)
class Softmax:
    """Logits of shape (batch..., heads, queries, keys), and how they become weights of `dtype`."""

    logits: jax.Array
    bias: ArrayLike | None
    mask: ArrayLike | None
    dtype: DTypeLike
    scale: float = 1.0
    is_causal: bool = False

    def weights(self) -> jax.Array:
        """Return the attention weights, which are uniform where a row is fully masked."""
        weights = self._weights_or_zeros()
        if self.mask is None:
            return weights
        return jnp.where(self._fully_masked_rows(), 1 / jnp.asarray(weights.shape[-1]), weights)

    def attend(self, value: jax.Array, weigh: Callable[..., jax.Array]) -> jax.Array:
        """Compute `weigh(self.weights(), value)`, without a second pass over large weights."""
        heads, queries, _ = self.logits.shape[-3:]
        value_heads, depth = value.shape[-2:]
        # The length is no int when a program is exported with symbolic shapes.
        weights_are_smaller = isinstance(queries, int) and heads * queries < value_heads * depth
        if self.mask is None or weights_are_smaller:
            return weigh(self.weights(), value)
        output = weigh(self._weights_or_zeros(), value)
        # `jnp.repeat` refuses a sharded axis, so a stack gives each head of a group the mean.
        means = [value.mean(axis=-3)] * (heads // value_heads)
        mean = jnp.stack(means, axis=-2).reshape(*value.shape[:-3], heads, depth)[..., None, :, :]
        return jnp.where(self._fully_masked_rows().swapaxes(-3, -2), mean, output)

    def _visible(self) -> jax.Array:
        return jnp.array(self.mask, dtype=bool, ndmin=self.logits.ndim, copy=False)

    def _weights_or_zeros(self) -> jax.Array:
        return jaxfused.masked_softmax(
            self.logits,
            None if self.mask is None else self._visible(),
            bias=self.bias,
            scale=self.scale,
            is_causal=self.is_causal,
            dtype=self.dtype,
        )

    def _fully_masked_rows(self) -> jax.Array:
        """Mark the rows that see no key. The result has the mask's shape, with one column."""
        visible = self._visible()
        if not self.is_causal:
            return ~visible.any(axis=-1, keepdims=True)
        queries = self.logits.shape[-2]
        key_positions = jnp.broadcast_to(jnp.arange(visible.shape[-1]), visible.shape)
        first_visible = key_positions.min(axis=-1, keepdims=True, where=visible, initial=queries)
        return first_visible > jnp.array(jnp.arange(queries)[:, None], ndmin=visible.ndim)


def scale_query(query: jax.Array) -> jax.Array:
    """Divide by the root of the depth, which Flax rounds to the query's dtype first."""
    return query / jnp.sqrt(query.shape[-1]).astype(query.dtype)


def grouped_logits(
    query: jax.Array,
    key: jax.Array,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
) -> jax.Array:
    """Multiply queries and keys. Neighbouring query heads may share one key head."""
    *batch, queries, heads, depth = query.shape
    # With the heads moved first, the product is born in the layout that the kernel reads.
    query = query.swapaxes(-3, -2).reshape(*batch, key.shape[-2], -1, queries, depth)
    logits = jnp.einsum(
        "...hgqd,...khd->...hgqk",
        query,
        key,
        precision=precision,
        preferred_element_type=preferred_element_type,
    )
    return logits.reshape(*batch, heads, queries, -1)


def grouped_sum(weights: jax.Array, value: jax.Array, precision: PrecisionLike = None) -> jax.Array:
    """Sum the values by their weights. Neighbouring heads may share one value head."""
    *batch, heads, queries, keys = weights.shape
    weights = weights.reshape(*batch, value.shape[-2], -1, queries, keys)
    output = jnp.einsum("...hgqk,...khd->...hgqd", weights, value, precision=precision)
    return output.reshape(*batch, heads, queries, -1).swapaxes(-3, -2)


def dropout(
    weights: jax.Array, rng: jax.Array, rate: float, broadcast: bool, dtype: DTypeLike
) -> jax.Array:
    """Drop the weights that Flax would drop with this key, and scale up the rest."""
    shape = (1,) * (weights.ndim - 2) + weights.shape[-2:] if broadcast else weights.shape
    kept = jax.random.bernoulli(rng, 1.0 - rate, shape)
    gain = jnp.reciprocal(jnp.asarray(1.0 - rate, dtype))
    return weights * (kept.astype(dtype) * gain)
