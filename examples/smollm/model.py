"""The model, with or without the kernels, and its checkpoint."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxfused.nnx

# SmolLM2-135M's, for running without its checkpoint.
CONFIG = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "num_hidden_layers": 30,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100_000,
    "vocab_size": 49_152,
}

# One layer's keys and values, each (batch, length, heads, depth).
Cache = tuple[jax.Array, jax.Array]


class Parts(NamedTuple):
    """All that differs between the two models."""

    norm: type[nnx.RMSNorm]
    attention: Callable[..., jax.Array]


PLAIN = Parts(nnx.RMSNorm, nnx.dot_product_attention)
FUSED = Parts(jaxfused.nnx.RMSNorm, jaxfused.nnx.dot_product_attention)


def rotate(x: jax.Array, positions: jax.Array, theta: float) -> jax.Array:
    """Rotary position embedding of a (batch, length, heads, depth) array."""
    depth = x.shape[-1]
    angles = positions[:, None, None] * theta ** (-jnp.arange(0, depth, 2) / depth)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = jnp.split(x, 2, axis=-1)
    rotated = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
    return rotated.astype(x.dtype)


class Block(nnx.Module):
    """One Llama layer. The attributes are named after the checkpoint's tensors."""

    def __init__(self, config: dict, parts: Parts, rngs: nnx.Rngs) -> None:
        def linear(inputs: int, outputs: int) -> nnx.Linear:
            return nnx.Linear(inputs, outputs, use_bias=False, rngs=rngs)

        width, hidden = config["hidden_size"], config["intermediate_size"]
        self.depth = width // config["num_attention_heads"]
        self.shared_heads = config["num_key_value_heads"]
        self.theta = float(config["rope_theta"])
        self.attention = parts.attention
        shared_width = self.depth * self.shared_heads
        self.input_layernorm = parts.norm(width, epsilon=config["rms_norm_eps"], rngs=rngs)
        self.q_proj, self.o_proj = linear(width, width), linear(width, width)
        self.k_proj, self.v_proj = linear(width, shared_width), linear(width, shared_width)
        self.post_attention_layernorm = parts.norm(width, epsilon=config["rms_norm_eps"], rngs=rngs)
        self.gate_proj, self.up_proj = linear(width, hidden), linear(width, hidden)
        self.down_proj = linear(hidden, width)

    def __call__(
        self, x: jax.Array, positions: jax.Array, cache: Cache | None = None
    ) -> tuple[jax.Array, Cache]:
        h = self.input_layernorm(x)
        projections = (self.q_proj, self.k_proj, self.v_proj)
        q, k, v = (project(h).reshape(*x.shape[:2], -1, self.depth) for project in projections)
        q, k = rotate(q, positions, self.theta), rotate(k, positions, self.theta)
        if cache is None:
            h = self.attention(q, k, v, is_causal=True)
        else:
            k = jax.lax.dynamic_update_slice_in_dim(cache[0], k, positions[0], axis=1)
            v = jax.lax.dynamic_update_slice_in_dim(cache[1], v, positions[0], axis=1)
            seen = jnp.arange(k.shape[1]) <= positions[:, None]
            h = self.attention(q, k, v, mask=seen[None, None])
        x += self.o_proj(h.reshape(x.shape))
        h = self.post_attention_layernorm(x)
        return x + self.down_proj(nnx.silu(self.gate_proj(h)) * self.up_proj(h)), (k, v)


class Decoder(nnx.Module):
    """Its output layer is `embed_tokens`, which the caller applies."""

    def __init__(self, config: dict, parts: Parts, rngs: nnx.Rngs) -> None:
        width = config["hidden_size"]
        self.embed_tokens = nnx.Embed(config["vocab_size"], width, rngs=rngs)
        self.layers = nnx.List(
            [Block(config, parts, rngs) for _ in range(config["num_hidden_layers"])]
        )
        self.norm = parts.norm(width, epsilon=config["rms_norm_eps"], rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """The last hidden state of (batch, length) tokens."""
        x = self.embed_tokens.embedding[...][tokens]
        for layer in self.layers:
            x, _ = layer(x, jnp.arange(tokens.shape[1]))
        return self.norm(x)

    def empty_caches(self, batch: int, length: int) -> list[Cache]:
        shape = (batch, length, self.layers[0].shared_heads, self.layers[0].depth)
        empty = jnp.zeros(shape, self.embed_tokens.embedding.dtype)
        return [(empty, empty)] * len(self.layers)

    def step(
        self, tokens: jax.Array, position: jax.Array, caches: list[Cache]
    ) -> tuple[jax.Array, list[Cache]]:
        """The logits that follow one more token of each sequence, and the caches with it."""
        embedding = self.embed_tokens.embedding[...]
        x, updated = embedding[tokens[:, None]], []
        for layer, cache in zip(self.layers, caches, strict=True):
            x, cache = layer(x, position[None], cache)
            updated.append(cache)
        return self.norm(x[:, 0]) @ embedding.T, updated


def _filled(config: dict, parts: Parts, value: Callable[[str, str, tuple], jax.Array]) -> Decoder:
    """A model whose parameters are `value(name in the checkpoint, kind, shape)`."""
    model = nnx.eval_shape(lambda: Decoder(config, parts, nnx.Rngs(0)))
    state = nnx.state(model)
    for (*owner, kind), parameter in nnx.to_flat_state(state):
        name = ".".join(map(str, ["model", *owner, "weight"]))
        parameter.set_value(value(name, kind, parameter.shape))
    nnx.update(model, state)
    return model


def with_random_weights(config: dict, parts: Parts, dtype: Any = jnp.float32) -> Decoder:
    rng = np.random.default_rng(0)

    def value(name: str, kind: str, shape: tuple) -> jax.Array:
        noise = rng.standard_normal(shape, np.float32) / config["hidden_size"] ** 0.5
        return jax.device_put((noise + (kind == "scale")).astype(dtype))

    return _filled(config, parts, value)


class Checkpoint:
    def __init__(self, name: str) -> None:
        """`name` is a hub name or a folder."""
        from huggingface_hub import snapshot_download
        from tokenizers import Tokenizer

        self.folder = Path(name)
        if not self.folder.is_dir():
            files = ["config.json", "model.safetensors", "tokenizer.json"]
            self.folder = Path(snapshot_download(name, allow_patterns=files))
        self.config = json.loads((self.folder / "config.json").read_text())
        self.tokenizer = Tokenizer.from_file(str(self.folder / "tokenizer.json")).compile()

    def load(self, parts: Parts, dtype: Any = jnp.float32) -> Decoder:
        from safetensors.flax import load_file

        tensors = {
            name.replace(".self_attn", "").replace(".mlp", ""): tensor
            for name, tensor in load_file(self.folder / "model.safetensors").items()
        }

        def value(name: str, kind: str, shape: tuple) -> jax.Array:
            return (tensors[name].T if kind == "kernel" else tensors[name]).astype(dtype)

        return _filled(self.config, parts, value)


def argument_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    return parser
