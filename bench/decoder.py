"""A bfloat16 decoder in Flax linen, built with or without jaxfused on the same parameters."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import nnx

import jaxfused
import jaxfused.linen
import jaxfused.nnx

DTYPE = jnp.bfloat16


@dataclasses.dataclass(frozen=True)
class Config:
    layers: int
    width: int
    heads: int
    vocabulary: int
    length: int
    # Linen's attention reads a mask array. The other two are told that they are causal.
    attention: Literal["linen", "nnx", "cudnn"] = "linen"


class AddNorm(nn.Module):
    """Adds a layer's output to the residual stream. Returns the sum normalised, and the sum."""

    fused: bool

    @nn.compact
    def __call__(self, output: jax.Array, stream: jax.Array) -> tuple[jax.Array, jax.Array]:
        scale = self.param("scale", nn.initializers.ones, stream.shape[-1:])
        if self.fused:
            return jaxfused.add_rms_norm(output, stream, scale)
        stream = stream + output
        norm = nn.RMSNorm(dtype=DTYPE, parent=None)
        return norm.apply({"params": {"scale": scale}}, stream), stream


class Decoder(nn.Module):
    """Pre-norm, with learnt positions and a tied output layer. `decode` adds a key-value cache."""

    config: Config
    fused: bool
    decode: bool = False

    @nn.compact
    def __call__(self, tokens: jax.Array, positions: jax.Array) -> jax.Array:
        config = self.config
        dense = functools.partial(nn.Dense, use_bias=False, dtype=DTYPE)
        attention = functools.partial(
            nn.MultiHeadAttention,
            config.heads,
            use_bias=False,
            dtype=DTYPE,
            decode=self.decode,
            attention_fn=self.attention_fn(),
        )
        needs_mask = config.attention == "linen" and not self.decode
        mask = nn.make_causal_mask(tokens[:1], dtype=bool) if needs_mask else None

        embed = nn.Embed(config.vocabulary, config.width, dtype=DTYPE)
        stream = embed(tokens) + nn.Embed(config.length, config.width, dtype=DTYPE)(positions)
        x = (jaxfused.linen.RMSNorm if self.fused else nn.RMSNorm)(dtype=DTYPE)(stream)
        for _ in range(config.layers):
            x, stream = AddNorm(self.fused)(attention()(x, mask=mask), stream)
            x = dense(config.width)(nn.gelu(dense(4 * config.width)(x)))
            x, stream = AddNorm(self.fused)(x, stream)
        return embed.attend(x)

    @nn.nowrap
    def attention_fn(self) -> Callable[..., jax.Array]:
        if self.config.attention == "linen":
            return (jaxfused.linen if self.fused else nn).dot_product_attention
        if self.config.attention == "nnx":
            attend = (jaxfused.nnx if self.fused else nnx).dot_product_attention
        else:
            implementation = "cudnn" if jax.default_backend() == "gpu" else "xla"
            attend = functools.partial(jax.nn.dot_product_attention, implementation=implementation)
        return lambda query, key, value: attend(query, key, value, is_causal=True)


def loss(model: Decoder, params: Any, tokens: jax.Array, labels: jax.Array) -> jax.Array:
    """The mean cross-entropy, which both variants compute in float32."""
    logits = model.apply({"params": params}, tokens, jnp.arange(tokens.shape[-1]))
    if model.fused:
        return jaxfused.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
    # XLA fuses a one-hot away. With integer labels it stores a float32 gradient to scatter into.
    one_hot = jax.nn.one_hot(labels, logits.shape[-1])
    return optax.softmax_cross_entropy(logits.astype(jnp.float32), one_hot).mean()
