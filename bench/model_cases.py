"""The models and steps that `bench.models` times, and their targets."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from bench import decoder, providers, timing


@dataclasses.dataclass(frozen=True)
class Target:
    text: str
    speedup: float
    memory_ratio: float = float("inf")


NEVER_SLOWER = Target("never slower", 1.0)
MATERIALISED = Target("1.15x, 25% less memory", 1.15, 0.75)


@dataclasses.dataclass(frozen=True)
class Case:
    model: str
    step: str
    target: Target
    # Takes `fused`, then the arguments. Returns a scalar, and arrays that must agree too.
    run: Callable[..., tuple[jax.Array, Any]]
    arguments: tuple[Any, ...]
    vocabulary: int
    compiler_options: dict[str, Any] = dataclasses.field(default_factory=dict)


def training(
    name: str, config: decoder.Config | decoder.RotaryConfig, batch: int, target: Target
) -> Case:
    def run(fused: bool, *arguments: Any) -> tuple[jax.Array, Any]:
        model = decoder.build(config, fused)
        return jax.value_and_grad(functools.partial(decoder.loss, model))(*arguments)

    ids = jax.ShapeDtypeStruct((batch, config.length), jnp.int32)
    variables = jax.eval_shape(decoder.build(config, False).init, jax.random.key(0), ids, ids)
    # Tuning the expanded products of `lax.ragged_dot` takes minutes, so neither side is tuned.
    options = timing.UNTUNED if getattr(config, "experts", 0) else {}
    step = f"training, {ids.size:,} tokens"
    return Case(
        name, step, target, run, (variables["params"], ids, ids), config.vocabulary, options
    )


def decoding(name: str, config: decoder.Config, batch: int) -> Case:
    def run(fused: bool, params: Any, cache: Any, tokens: jax.Array) -> tuple[jax.Array, Any]:
        position = jnp.full((1,), config.length // 2)
        variables = {"params": params, "cache": jax.tree.map(lambda ref: ref[...], cache)}
        model = decoder.Decoder(config, fused, decode=True)
        hidden, updated = model.apply(variables, tokens, position, mutable="cache")
        logits = decoder.logits(*hidden)
        for ref, value in zip(*map(jax.tree.leaves, (cache, updated)), strict=True):
            if ref.ndim:  # The cache's index stays, so that every call repeats one step.
                ref[...] = value
        return jnp.square(logits[0].astype(jnp.float32)).sum(), logits

    ids = jax.ShapeDtypeStruct((batch, config.length), jnp.int32)
    model = decoder.Decoder(config, False, decode=True)
    variables = jax.eval_shape(model.init, jax.random.key(0), ids, ids)
    params = jax.tree.map(lambda p: p.update(dtype=decoder.DTYPE), variables["params"])
    # The timer cannot donate, so references keep the cache's update in place.
    device = jnp.zeros(()).sharding
    cache = jax.tree.map(lambda c: c.update(sharding=device, is_ref=True), variables["cache"])
    arguments = (params, cache, ids.update(shape=(batch, 1)))
    return Case(name, f"decoding, batch {batch}", NEVER_SLOWER, run, arguments, config.vocabulary)


def cases(full_size: bool) -> Iterator[Case]:
    if full_size:
        gpt2 = decoder.Config(layers=12, width=768, heads=12, vocabulary=50_257, length=1024)
        wide = decoder.Config(8, 1024, 8, vocabulary=151_936, length=2048, attention="cudnn")
        qwen3 = decoder.RotaryConfig(
            layers=28,
            width=1024,
            heads=16,
            key_heads=8,
            head_width=128,
            hidden=3072,
            vocabulary=151_936,
            length=2048,
        )
        sparse = dict(layers=4, width=2048, heads=32, key_heads=4, hidden=768, experts=128, k=8)
    else:
        gpt2 = decoder.Config(layers=1, width=32, heads=2, vocabulary=257, length=32)
        wide = dataclasses.replace(gpt2, attention="cudnn")
        qwen3 = decoder.RotaryConfig(2, 32, 4, 2, 16, hidden=48, vocabulary=257, length=32)
        sparse = dict(layers=1, experts=8, k=2)
    yield training("GPT-2 size, linen attention", gpt2, 8, MATERIALISED)
    if reason := decoder.why_no_nnx():
        print(f"Skipping NNX attention: {reason}", flush=True)
    else:
        gpt2_nnx = dataclasses.replace(gpt2, attention="nnx")
        yield training("GPT-2 size, NNX attention", gpt2_nnx, 8, MATERIALISED)
    yield training("Large vocabulary, cuDNN attention", wide, 4, Target("1.03x", 1.03))
    yield training("Qwen3-0.6B size, a loop", qwen3, 8, Target("1.10x", 1.1))
    scanned = dataclasses.replace(qwen3, layers_as="scan")
    target = Target("1.08x, 60% less memory", 1.08, 0.4)
    yield training("Qwen3-0.6B size, a checkpointed scan", scanned, 8, target)
    yield decoding("GPT-2 size, linen attention", gpt2, batch=1)
    yield decoding("GPT-2 size, linen attention", gpt2, batch=32)

    # `lax.ragged_dot` needs 8 GiB for each 1,024 tokens of one layer, so plain JAX gets one
    # sequence, and a checkpoint on each layer so that no two layers' arrays are held at once.
    moe = dataclasses.replace(qwen3, layers_as="checkpointed loop", **sparse)
    yield training("4 layers of Qwen3-30B-A3B", moe, 1, NEVER_SLOWER)
    if providers.installed("tokamax"):
        moe = dataclasses.replace(moe, ragged_dot="tokamax")
        yield training("4 layers of Qwen3-30B-A3B, plain on tokamax", moe, 4, NEVER_SLOWER)
