"""Drop-in replacements for `flax.nnx`'s norms and its `dot_product_attention`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn import dtypes
from flax.typing import Dtype, PrecisionLike, PromoteDtypeFn

import jaxfused
from jaxfused._layers import arguments, attention

__all__ = ["LayerNorm", "RMSNorm", "dot_product_attention"]


def _fused(
    norm: Callable[..., jax.Array],
    layer: nnx.RMSNorm | nnx.LayerNorm,
    x: jax.Array,
    mask: jax.Array | None,
    *params: nnx.Param[jax.Array] | None,
) -> jax.Array | None:
    """Apply `norm` as `layer` asks, or return None if the call needs Flax's own code."""
    weights = [None if param is None else param[...] for param in params]
    weight_axes = None if all(weight is None for weight in weights) else layer.feature_axes
    if not (
        mask is None
        and layer.axis_name is None
        and arguments.have_kernel_dtypes(layer.dtype, *weights)
        and (axes := arguments.norm_axes(x, layer.reduction_axes, weight_axes, layer.epsilon))
    ):
        return None

    promoted, *weights = layer.promote_dtype((x, *weights), dtype=layer.dtype)
    dtype = dtypes.canonicalize_dtype(promoted, *weights, dtype=layer.dtype)
    # The kernel widens in registers, so a cast to float32 would be a wasted pass.
    is_only_widened = (
        layer.promote_dtype is dtypes.promote_dtype and jnp.result_type(promoted) == jnp.float32
    )
    if not is_only_widened:
        x = jnp.asarray(promoted)
    weights = [w if w is None else w.reshape([x.shape[axis] for axis in axes]) for w in weights]
    return norm(x, *weights, axis=axes, epsilon=layer.epsilon, dtype=dtype)


class RMSNorm(nnx.RMSNorm):
    """`flax.nnx.RMSNorm`, computed by `jaxfused.rms_norm`.

    This subclass has the same arguments, state, partitioning metadata and result
    dtype, so a checkpoint saved by either class loads in the other.

    Flax's own code runs for a `mask`, an `axis_name`, `feature_axes` other than `reduction_axes`,
    an `epsilon` that is an array, and dtypes other than float32, bfloat16 and float16.

    Examples:
        >>> import jax.numpy as jnp, jaxfused.nnx
        >>> from flax import nnx
        >>> norm = jaxfused.nnx.RMSNorm(64, rngs=nnx.Rngs(0))
        >>> norm(jnp.ones((2, 64))).shape
        (2, 64)
    """

    def __call__(self, x: jax.Array, mask: jax.Array | None = None) -> jax.Array:
        y = _fused(jaxfused.rms_norm, self, x, mask, self.scale)
        return super().__call__(x, mask) if y is None else y


class LayerNorm(nnx.LayerNorm):
    """`flax.nnx.LayerNorm`, computed by `jaxfused.layer_norm`.

    This subclass has the same arguments, state, partitioning metadata and result
    dtype, so a checkpoint saved by either class loads in the other. It ignores
    `use_fast_variance`, and so stays accurate where Flax's default cancels.

    Flax's own code runs for a `mask`, an `axis_name`, `feature_axes` other than `reduction_axes`,
    an `epsilon` that is an array, and dtypes other than float32, bfloat16 and float16.

    Examples:
        >>> import jax.numpy as jnp, jaxfused.nnx
        >>> from flax import nnx
        >>> norm = jaxfused.nnx.LayerNorm(64, rngs=nnx.Rngs(0))
        >>> norm(jnp.ones((2, 64))).shape
        (2, 64)
    """

    def __call__(self, x: jax.Array, *, mask: jax.Array | None = None) -> jax.Array:
        y = _fused(jaxfused.layer_norm, self, x, mask, self.scale, self.bias)
        return super().__call__(x, mask=mask) if y is None else y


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
    module: nnx.Module | None = None,
    promote_dtype: PromoteDtypeFn = dtypes.promote_dtype,
    is_causal: bool = False,
) -> jax.Array:
    """`flax.nnx.dot_product_attention`, with its softmax computed by `jaxfused.masked_softmax`.

    Pass it to `flax.nnx.MultiHeadAttention` as `attention_fn`. It takes Flax's arguments and
    gives Flax's results. A mask may have any dtype, and a row that is fully masked attends evenly
    to all keys. Dropout drops the same weights for the same key, and the same weights are sown.
    It takes `is_causal` and grouped key and value heads. Without a dropout rate or sown weights it
    keeps its logits in float32, as NNX does.

    One case differs: a bias of `-inf` hides its entry. A row whose visible entries all have that
    bias gets weights of zero, where Flax gives NaN or attends to the masked keys.

    Flax's own code runs for a single query, as in a decoding step, for empty inputs, for a mask or
    bias that does not broadcast to the logits, and for dtypes other than float32, bfloat16 and
    float16.

    Returns:
        The weighted values, of shape `(batch..., queries, heads, value_depth)`.

    Examples:
        >>> import jax.numpy as jnp, jaxfused.nnx
        >>> from flax import nnx
        >>> attend = jaxfused.nnx.dot_product_attention
        >>> layer = nnx.MultiHeadAttention(4, 64, attention_fn=attend, rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((2, 16, 64)), decode=False).shape
        (2, 16, 64)
    """
    q, k, v = promote_dtype((query, key, value), dtype=dtype)
    drops = not deterministic and dropout_rate > 0.0
    if (
        not 0.0 <= dropout_rate < 1.0
        or (drops and dropout_rng is None)
        or not arguments.attention_is_fusable(q, k, v, bias, mask)
    ):
        return nnx.dot_product_attention(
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
            promote_dtype=promote_dtype,
            is_causal=is_causal,
        )
    if dropout_rate == 0.0 and module is None:
        return _attend_with_float32_logits(q, k, v, bias, mask, is_causal)

    def weigh(weights: jax.Array, value: jax.Array) -> jax.Array:
        return attention.grouped_sum(weights, value, precision=precision)

    logits = attention.grouped_logits(attention.scale_query(q), k, precision=precision)
    softmax = attention.Softmax(logits, bias, mask, q.dtype, is_causal=is_causal)
    if not (module or drops):
        return softmax.attend(v, weigh)

    weights = softmax.weights()
    if module:
        module.sow(nnx.Intermediate, "attention_weights", weights)
    if drops and dropout_rng is not None:
        weights = attention.dropout(weights, dropout_rng, dropout_rate, broadcast_dropout, q.dtype)
    return weigh(weights, v)


def _attend_with_float32_logits(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None,
    mask: jax.Array | None,
    is_causal: bool,
) -> jax.Array:
    """Compute what `jax.nn.dot_product_attention` does, to which NNX hands the plain case."""
    # Naming the algorithm keeps the backward products in bfloat16 too.
    is_bfloat16 = query.dtype == jnp.bfloat16
    algorithm = jax.lax.DotAlgorithmPreset.BF16_BF16_F32 if is_bfloat16 else None
    logits = attention.grouped_logits(
        query, key, precision=algorithm, preferred_element_type=jnp.float32
    )
    softmax = attention.Softmax(logits, bias, mask, query.dtype, query.shape[-1] ** -0.5, is_causal)
    return softmax.attend(value, attention.grouped_sum)
