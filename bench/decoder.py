"""bfloat16 decoders in Flax linen, built with or without jaxfused on the same parameters."""

import functools
import importlib
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import jaxfused
import jaxfused.linen
from bench import plain_experts
from bench.configs import Config, RotaryConfig
from bench.ops.rms_norm_rope import rms_norm_rope

DTYPE = jnp.bfloat16


def fused_attention(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
    implementation = "cudnn" if jax.default_backend() == "gpu" else "xla"
    return jax.nn.dot_product_attention(
        query, key, value, is_causal=True, implementation=implementation
    )


class AddNorm(nn.Module):
    """Adds a layer's output, if any, to the stream. Returns the sum normalised, and the sum."""

    fused: bool

    @nn.compact
    def __call__(self, output: jax.Array | None, stream: jax.Array) -> tuple[jax.Array, jax.Array]:
        scale = self.param("scale", nn.initializers.ones, stream.shape[-1:])
        if self.fused and output is None:
            return jaxfused.rms_norm(stream, scale, dtype=DTYPE), stream
        if self.fused:
            return jaxfused.add_rms_norm(output, stream, scale)
        stream = stream if output is None else stream + output
        norm = nn.RMSNorm(dtype=DTYPE, parent=None)
        return norm.apply({"params": {"scale": scale}}, stream), stream


class Decoder(nn.Module):
    """Pre-norm, with learnt positions and a tied output layer. `decode` adds a key-value cache."""

    config: Config
    fused: bool
    decode: bool = False

    @nn.compact
    def __call__(self, tokens: jax.Array, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The last hidden state, and the `(classes, width)` matrix of the output layer."""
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
        return x, embed.embedding

    @nn.nowrap
    def attention_fn(self) -> Callable[..., jax.Array]:
        if self.config.attention == "linen":
            return (jaxfused.linen if self.fused else nn).dot_product_attention
        if self.config.attention == "cudnn":
            return fused_attention
        nnx = importlib.import_module("jaxfused.nnx" if self.fused else "flax.nnx")
        return lambda query, key, value: nnx.dot_product_attention(
            query, key, value, is_causal=True
        )


class RotaryAttention(nn.Module):
    """Grouped-query attention whose queries and keys are normalised and then rotated."""

    config: RotaryConfig
    fused: bool

    @nn.compact
    def __call__(self, x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
        config = self.config
        dense = functools.partial(nn.Dense, use_bias=False, dtype=DTYPE)
        rotate = jaxfused.rms_norm_rope if self.fused else rms_norm_rope
        query, key, value = (
            dense(heads * config.head_width)(x).reshape(*x.shape[:-1], heads, -1)
            for heads in (config.heads, config.key_heads, config.key_heads)
        )
        query, key = (
            rotate(heads, self.param(name, nn.initializers.ones, config.head_width), cos, sin)
            for name, heads in (("query_scale", query), ("key_scale", key))
        )
        return dense(config.width)(fused_attention(query, key, value).reshape(*x.shape[:-1], -1))


class Experts(nn.Module):
    config: RotaryConfig
    fused: bool

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        config, initializer = self.config, nn.initializers.normal()
        width, hidden, experts = config.width, config.hidden, config.experts
        router = self.param("router", initializer, (width, experts), DTYPE)
        gate = self.param("gate", initializer, (experts, width, hidden), DTYPE)
        up = self.param("up", initializer, (experts, width, hidden), DTYPE)
        down = self.param("down", initializer, (experts, hidden, width), DTYPE)
        tokens = x.reshape(-1, width)
        logits = jnp.dot(tokens, router, preferred_element_type=jnp.float32)
        if self.fused:
            route, mix = jaxfused.top_k_routing, jaxfused.mixture_of_experts
        else:
            route = plain_experts.route
            mix = functools.partial(plain_experts.mixture_of_experts, provider=config.ragged_dot)
        return mix(tokens, *route(logits, config.k), gate, up, down).reshape(x.shape)


class RotaryBlock(nn.Module):
    """Leaves its last output for the next norm to add to the stream."""

    config: RotaryConfig
    fused: bool

    @nn.compact
    def __call__(
        self, output: jax.Array | None, stream: jax.Array, cos: jax.Array, sin: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        config = self.config
        dense = functools.partial(nn.Dense, use_bias=False, dtype=DTYPE)
        x, stream = AddNorm(self.fused)(output, stream)
        x, stream = AddNorm(self.fused)(RotaryAttention(config, self.fused)(x, cos, sin), stream)
        if config.experts:
            return Experts(config, self.fused)(x), stream
        hidden = nn.silu(dense(config.hidden)(x)) * dense(config.hidden)(x)
        return dense(config.width)(hidden), stream


class WholeBlock(nn.Module):
    """From stream to stream, so that a checkpoint keeps one array and not two."""

    config: RotaryConfig
    fused: bool

    @nn.compact
    def __call__(self, stream: jax.Array, cos: jax.Array, sin: jax.Array) -> tuple[jax.Array, None]:
        output, stream = RotaryBlock(self.config, self.fused)(None, stream, cos, sin)
        return stream + output, None


class RotaryDecoder(nn.Module):
    """Qwen3's layout: pre-norm, `RotaryAttention`, and SwiGLU or a mixture of experts."""

    config: RotaryConfig
    fused: bool

    @nn.compact
    def __call__(self, tokens: jax.Array, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The last hidden state, and the `(classes, width)` matrix of the output layer."""
        config = self.config
        frequencies = 1e6 ** -(jnp.arange(0, config.head_width, 2) / config.head_width)
        angles = positions[..., None, None] * frequencies
        cos, sin = jnp.cos(angles), jnp.sin(angles)

        embed = nn.Embed(config.vocabulary, config.width, dtype=DTYPE)
        output, stream = None, embed(tokens)
        if config.layers_as == "scan":
            stack = nn.scan(
                nn.remat(WholeBlock, prevent_cse=False),
                variable_axes={"params": 0},
                split_rngs={"params": True},
                in_axes=nn.broadcast,
                length=config.layers,
            )
            stream, _ = stack(config, self.fused)(stream, cos, sin)
        elif config.layers_as == "checkpointed loop":
            for _ in range(config.layers):
                stream, _ = nn.remat(WholeBlock)(config, self.fused)(stream, cos, sin)
        else:
            for _ in range(config.layers):
                output, stream = RotaryBlock(config, self.fused)(output, stream, cos, sin)
        x, _ = AddNorm(self.fused)(output, stream)
        if config.experts:
            return x, self.param("head", nn.initializers.normal(), embed.embedding.shape)
        return x, embed.embedding


def build(config: Config | RotaryConfig, fused: bool) -> nn.Module:
    return Decoder(config, fused) if isinstance(config, Config) else RotaryDecoder(config, fused)


def logits(x: jax.Array, head: jax.Array) -> jax.Array:
    return x @ head.astype(DTYPE).T


def loss(model: nn.Module, params: dict, tokens: jax.Array, labels: jax.Array) -> jax.Array:
    """The mean cross-entropy, which both variants compute in float32."""
    x, head = model.apply({"params": params}, tokens, jnp.arange(tokens.shape[-1]))
    if model.fused:
        return jaxfused.linear_cross_entropy(x, head, labels, transpose_kernel=True)
    # XLA fuses a one-hot away. With integer labels it stores a float32 gradient to scatter into.
    one_hot = jax.nn.one_hot(labels, len(head))
    return optax.softmax_cross_entropy(logits(x, head).astype(jnp.float32), one_hot).mean()
