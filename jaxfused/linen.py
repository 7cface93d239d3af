"""Drop-in replacements for `flax.linen`'s norms and its `dot_product_attention`."""

import functools
import inspect
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.linen import dtypes
from flax.typing import Dtype, PrecisionLike

import jaxfused
from jaxfused._layers import arguments, attention

__all__ = ["LayerNorm", "RMSNorm", "dot_product_attention"]


def _fusable_axes(
    layer: nn.RMSNorm | nn.LayerNorm, x: jax.Array, mask: jax.Array | None, has_weights: bool
) -> tuple[int, ...]:
    """Return the axes to normalise, or none if the call needs Flax's own code."""
    if not (
        mask is None
        and layer.axis_name is None
        and layer.force_float32_reductions
        and arguments.have_kernel_dtypes(layer.dtype, layer.param_dtype)
    ):
        return ()
    weight_axes = layer.feature_axes if has_weights else None
    return arguments.norm_axes(x, layer.reduction_axes, weight_axes, layer.epsilon)


def _weight(layer: nn.Module, name: str, x: jax.Array, axes: tuple[int, ...]) -> jax.Array | None:
    if not getattr(layer, f"use_{name}"):
        return None
    shape = [x.shape[axis] for axis in axes]
    return layer.param(name, getattr(layer, f"{name}_init"), shape, layer.param_dtype)


class RMSNorm(nn.RMSNorm):
    """`flax.linen.RMSNorm`, computed by `jaxfused.rms_norm`.

    This subclass has the same arguments, name, parameters, partitioning metadata and result
    dtype, so a checkpoint saved by either class loads in the other.

    Flax's own code runs for a `mask`, an `axis_name`, `force_float32_reductions=False`,
    `feature_axes` other than `reduction_axes`, an `epsilon` that is an array, and dtypes other
    than float32, bfloat16 and float16.

    Examples:
        >>> import jax, jax.numpy as jnp, jaxfused.linen
        >>> variables = jaxfused.linen.RMSNorm().init(jax.random.key(0), jnp.ones((2, 64)))
        >>> jax.tree.map(jnp.shape, variables)
        {'params': {'scale': (64,)}}
    """

    @nn.compact
    def __call__(self, x: jax.Array, *, mask: jax.Array | None = None) -> jax.Array:
        if not (axes := _fusable_axes(self, x, mask, self.use_scale)):
            # Through Flax's wrapper, interceptors and `capture_intermediates` would see two calls.
            return inspect.unwrap(super().__call__)(self, x, mask=mask)
        scale = _weight(self, "scale", x, axes)
        dtype = dtypes.canonicalize_dtype(x, scale, dtype=self.dtype)
        return jaxfused.rms_norm(x, scale, axis=axes, epsilon=self.epsilon, dtype=dtype)


class LayerNorm(nn.LayerNorm):
    """`flax.linen.LayerNorm`, computed by `jaxfused.layer_norm`.

    This subclass has the same arguments, name, parameters, partitioning metadata and result
    dtype, so a checkpoint saved by either class loads in the other. It ignores
    `use_fast_variance`, and so stays accurate where Flax's default cancels.

    Flax's own code runs for a `mask`, an `axis_name`, `force_float32_reductions=False`,
    `feature_axes` other than `reduction_axes`, an `epsilon` that is an array, and dtypes other
    than float32, bfloat16 and float16.

    Examples:
        >>> import jax, jax.numpy as jnp, jaxfused.linen
        >>> variables = jaxfused.linen.LayerNorm().init(jax.random.key(0), jnp.ones((2, 64)))
        >>> jax.tree.map(jnp.shape, variables)
        {'params': {'bias': (64,), 'scale': (64,)}}
    """

    @nn.compact
    def __call__(self, x: jax.Array, *, mask: jax.Array | None = None) -> jax.Array:
        if not (axes := _fusable_axes(self, x, mask, self.use_scale or self.use_bias)):
            return inspect.unwrap(super().__call__)(self, x, mask=mask)
        scale, bias = _weight(self, "scale", x, axes), _weight(self, "bias", x, axes)
        dtype = dtypes.canonicalize_dtype(x, scale, bias, dtype=self.dtype)
        return jaxfused.layer_norm(x, scale, bias, axis=axes, epsilon=self.epsilon, dtype=dtype)


# Linen passes an `attention_fn` only the keywords that its signature names, so all are spelt out.
def dot_product_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None = None,
    mask: jax.Array | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: jax.Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: Dtype | None = None,
    precision: PrecisionLike = None,
    module: nn.Module | None = None,
    force_fp32_for_softmax: bool = False,
    einsum_dot_general: Callable[..., jax.Array] | None = None,
    qk_attn_weights_einsum: Callable[..., jax.Array] | None = None,
    attn_weights_value_einsum: Callable[..., jax.Array] | None = None,
) -> jax.Array:
    """`flax.linen.dot_product_attention`, with its softmax computed by `jaxfused.masked_softmax`.

    Pass it to `flax.linen.MultiHeadAttention` as `attention_fn`. It takes Flax's arguments and
    gives Flax's results. A mask may have any dtype, and a row that is fully masked attends evenly
    to all keys. Dropout drops the same weights for the same key, and the same weights are sown.

    One case differs: a bias of `-inf` hides its entry. A row whose visible entries all have that
    bias gets weights of zero, where Flax gives NaN or attends to the masked keys.

    Flax's own code runs for a single query, as in a decoding step, for empty inputs, for a mask or
    bias that does not broadcast to the logits, and for dtypes other than float32, bfloat16 and
    float16.

    Returns:
        The weighted values, of shape `(batch..., queries, heads, value_depth)`.

    Examples:
        >>> import flax.linen as nn, jax, jax.numpy as jnp, jaxfused.linen
        >>> layer = nn.MultiHeadAttention(4, attention_fn=jaxfused.linen.dot_product_attention)
        >>> y, variables = layer.init_with_output(jax.random.key(0), jnp.ones((2, 16, 64)))
        >>> y.shape
        (2, 16, 64)
    """
    query, key, value = dtypes.promote_dtype(query, key, value, dtype=dtype)
    einsums = (qk_attn_weights_einsum, attn_weights_value_einsum)
    einsums_conflict = any(einsums) and (precision or einsum_dot_general or not all(einsums))
    drops = not deterministic and dropout_rate > 0.0
    if (
        einsums_conflict
        or (drops and dropout_rng is None)
        or not arguments.attention_is_fusable(query, key, value, bias, mask)
        or not query.shape[-2] == key.shape[-2] == value.shape[-2]
    ):
        return nn.dot_product_attention(
            query,
            key,
            value,
            bias=bias,
            mask=mask,
            broadcast_dropout=broadcast_dropout,
            dropout_rng=dropout_rng,
            dropout_rate=dropout_rate,
            deterministic=deterministic,
            dtype=dtype,
            precision=precision,
            module=module,
            force_fp32_for_softmax=force_fp32_for_softmax,
            einsum_dot_general=einsum_dot_general,
            qk_attn_weights_einsum=qk_attn_weights_einsum,
            attn_weights_value_einsum=attn_weights_value_einsum,
        )

    einsum = functools.partial(
        jnp.einsum, precision=precision, _dot_general=einsum_dot_general or jax.lax.dot_general
    )
    multiply = functools.partial(qk_attn_weights_einsum or einsum, "...qhd,...khd->...hqk")
    weigh = functools.partial(attn_weights_value_einsum or einsum, "...hqk,...khd->...qhd")

    logits = multiply(attention.scale_query(query), key)
    weights_dtype = jnp.float32 if force_fp32_for_softmax else query.dtype
    softmax = attention.Softmax(logits, bias, mask, weights_dtype)
    # A product of the caller's own may quantise, so it has to see the true weights.
    if not (module or drops or einsum_dot_general or attn_weights_value_einsum):
        return softmax.attend(value, weigh)

    weights = softmax.weights()
    if module:
        module.sow("intermediates", "attention_weights", weights)
    if drops and dropout_rng is not None:
        weights = attention.dropout(
            weights, dropout_rng, dropout_rate, broadcast_dropout, query.dtype
        )
    return weigh(weights, value)
