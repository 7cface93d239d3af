"""SmolLM2 in Flax NNX, with and without the kernels: `python examples/smollm.py`.

Answers a prompt, then compares the perplexity of a text under plain Flax and under jaxfused.
"""

import argparse
import json
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from huggingface_hub import snapshot_download
from safetensors.flax import load_file
from tokenizers import Tokenizer

import jaxfused
import jaxfused.nnx

TEXT = (
    "The Moon is the only natural satellite of the Earth. It circles our planet about once a "
    "month, and its gravity is the main cause of the tides."
)


class Parts(NamedTuple):
    """All that differs between the two models."""

    norm: type[nnx.RMSNorm]
    attention: Callable[..., jax.Array]
    cross_entropy: Callable[..., jax.Array]


PLAIN = Parts(
    nnx.RMSNorm, nnx.dot_product_attention, optax.softmax_cross_entropy_with_integer_labels
)
FUSED = Parts(
    jaxfused.nnx.RMSNorm,
    jaxfused.nnx.dot_product_attention,
    jaxfused.softmax_cross_entropy_with_integer_labels,
)


def rotate(x: jax.Array, theta: float) -> jax.Array:
    """Rotary position embedding of a (length, heads, depth) array."""
    length, _, depth = x.shape
    angles = jnp.arange(length)[:, None, None] * theta ** (-jnp.arange(0, depth, 2) / depth)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


class Block(nnx.Module):
    """One Llama layer. The attributes are named after the checkpoint's tensors."""

    def __init__(self, config: dict, parts: Parts, rngs: nnx.Rngs) -> None:
        def linear(inputs: int, outputs: int) -> nnx.Linear:
            return nnx.Linear(inputs, outputs, use_bias=False, rngs=rngs)

        width, hidden = config["hidden_size"], config["intermediate_size"]
        self.depth = width // config["num_attention_heads"]
        self.theta = float(config["rope_theta"])
        self.attention = parts.attention
        shared_width = self.depth * config["num_key_value_heads"]
        self.input_layernorm = parts.norm(width, epsilon=config["rms_norm_eps"], rngs=rngs)
        self.q_proj, self.o_proj = linear(width, width), linear(width, width)
        self.k_proj, self.v_proj = linear(width, shared_width), linear(width, shared_width)
        self.post_attention_layernorm = parts.norm(width, epsilon=config["rms_norm_eps"], rngs=rngs)
        self.gate_proj, self.up_proj = linear(width, hidden), linear(width, hidden)
        self.down_proj = linear(hidden, width)

    def __call__(self, x: jax.Array) -> jax.Array:
        h = self.input_layernorm(x)
        projections = (self.q_proj, self.k_proj, self.v_proj)
        q, k, v = (project(h).reshape(len(x), -1, self.depth) for project in projections)
        h = self.attention(rotate(q, self.theta), rotate(k, self.theta), v, is_causal=True)
        x += self.o_proj(h.reshape(x.shape))
        h = self.post_attention_layernorm(x)
        return x + self.down_proj(nnx.silu(self.gate_proj(h)) * self.up_proj(h))


class Decoder(nnx.Module):
    def __init__(self, config: dict, parts: Parts, rngs: nnx.Rngs) -> None:
        width = config["hidden_size"]
        self.embed_tokens = nnx.Embed(config["vocab_size"], width, rngs=rngs)
        self.layers = nnx.List(
            [Block(config, parts, rngs) for _ in range(config["num_hidden_layers"])]
        )
        self.norm = parts.norm(width, epsilon=config["rms_norm_eps"], rngs=rngs)
        self.cross_entropy = parts.cross_entropy

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.embed_tokens(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.embed_tokens.attend(self.norm(x))


def load(folder: Path, config: dict, parts: Parts) -> Decoder:
    model = nnx.eval_shape(lambda: Decoder(config, parts, nnx.Rngs(0)))
    tensors = {
        name.replace(".self_attn", "").replace(".mlp", ""): tensor
        for name, tensor in load_file(folder / "model.safetensors").items()
    }
    state = nnx.state(model)
    for (*owner, kind), parameter in nnx.to_flat_state(state):
        tensor = tensors[".".join(map(str, ["model", *owner, "weight"]))].astype(jnp.float32)
        parameter.set_value(tensor.T if kind == "kernel" else tensor)
    nnx.update(model, state)
    return model


@nnx.jit
def perplexity(model: Decoder, tokens: jax.Array) -> jax.Array:
    return jnp.exp(model.cross_entropy(model(tokens[:-1]), tokens[1:]).mean())


@nnx.jit
def next_token(model: Decoder, tokens: jax.Array, length: int) -> jax.Array:
    return model(tokens)[length - 1].argmax()


def generate(model: Decoder, prompt: list[int], limit: int, stop: int) -> list[int]:
    """Greedy decoding. The tokens are padded to one length, so that it compiles once."""
    tokens = prompt + [stop] * limit
    for length in range(len(prompt), len(tokens)):
        tokens[length] = int(next_token(model, jnp.array(tokens), length))
        if tokens[length] == stop:
            return tokens[len(prompt) : length]
    return tokens[len(prompt) :]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    parser.add_argument("--prompt", default="What is the capital of France?")
    parser.add_argument("--max-tokens", type=int, default=16, help="the longest answer")
    args = parser.parse_args()

    if jax.default_backend() == "cpu":
        os.environ.setdefault("JAXFUSED_IMPLEMENTATION", "interpret")
    # A GPU's default TF32 products would blur the comparison.
    jax.config.update("jax_default_matmul_precision", "highest")
    folder = Path(args.model)
    if not folder.is_dir():
        files = ["config.json", "model.safetensors", "tokenizer.json"]
        folder = Path(snapshot_download(args.model, allow_patterns=files))
    config = json.loads((folder / "config.json").read_text())
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()

    model = load(folder, config, FUSED)
    chat = f"<|im_start|>user\n{args.prompt}<|im_end|>\n<|im_start|>assistant\n"
    answer = generate(model, tokenizer.encode(chat).ids, args.max_tokens, config["eos_token_id"])
    print(args.prompt, tokenizer.decode(answer), sep="\n")

    tokens = jnp.array(tokenizer.encode(TEXT).ids)
    calls = jaxfused.explain(perplexity, model, tokens)
    print("ran:", ", ".join(sorted({f"{call.op} ({call.implementation})" for call in calls})))
    fused = float(perplexity(model, tokens))
    plain = float(perplexity(load(folder, config, PLAIN), tokens))
    print(f"perplexity of {len(tokens)} tokens: plain {plain:.5f}, jaxfused {fused:.5f}")
    if not math.isclose(fused, plain, rel_tol=1e-3):
        raise SystemExit("The perplexities differ.")


if __name__ == "__main__":
    main()
