"""Whole models: the benchmark's, and the spellings of published ones."""

import collections
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxfused
from bench.ops.models import GPT2, QWEN3
from tests.frameworks import Lazy, nn
from tests.fuse.comparing import check, equations
from tests.support import normal

decoder, qwix = Lazy("bench.decoder"), Lazy("qwix")
pytestmark = pytest.mark.all_cases

CONFIGS = {
    "GPT-2": dataclasses.replace(GPT2, layers=1),
    "Qwen3": dataclasses.replace(QWEN3, layers=2),
    "Qwen3, scanned": dataclasses.replace(QWEN3, layers_as="scan"),
    "experts": dataclasses.replace(QWEN3, layers=1, layers_as="checkpointed loop", experts=8, k=2),
}


def training_step(config, by_hand):
    """The equations of a model's loss and gradients, at its full size."""
    tokens = jax.ShapeDtypeStruct((4, config.length), jnp.int32)
    model = decoder.build(config, by_hand)
    params = jax.eval_shape(model.init, jax.random.key(0), tokens, tokens)["params"]
    loss = functools.partial(decoder.loss, model)
    step = jax.value_and_grad(loss if by_hand else jaxfused.fuse(loss))
    return list(equations(jax.make_jaxpr(step)(params, tokens, tokens)))


def costly_calls(program):
    names = (
        e.params["request"].op.name if "request" in e.params else e.primitive.name for e in program
    )
    return collections.Counter(
        name for name in names if any(w in name for w in ("dot", "norm", "linear"))
    )


@pytest.mark.parametrize("name", CONFIGS)
def test_the_benchmarks_models_get_the_calls_that_were_put_in_by_hand(name):
    config = CONFIGS[name]
    fused = training_step(config, by_hand=False)
    calls = costly_calls(fused)
    if name == "experts":
        assert calls.pop("ragged_dot") == calls.pop("ragged_dot_backward") == 6
    assert calls == costly_calls(training_step(config, by_hand=True))
    shapes = {var.aval.shape for eqn in fused for var in eqn.outvars}
    assert (4, config.length, config.vocabulary) not in shapes


CLASSES, WIDTH, HEADS, DEPTH = 19, 16, 2, 8
TOKENS = np.random.default_rng(0).integers(0, CLASSES, (2, 6), np.int32)
IS_REAL = np.arange(6) < np.array([[6], [4]])
PARAMS = {
    "embedding": normal((CLASSES, WIDTH), std=0.3),
    "projection": normal((WIDTH, HEADS, DEPTH), seed=1, std=0.3),
    "scale": normal(WIDTH, seed=2),
    "head_scale": normal(DEPTH, seed=3),
}


def rotate(x):
    angles = jnp.arange(x.shape[1])[None, :, None, None] / 100 ** jnp.linspace(0, 1, DEPTH // 2)
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    low, high = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], axis=-1)


def body(norm, cap, params, tokens, is_real):
    """One layer of attention whose heads lie between the queries and the keys."""
    stream = params["embedding"][tokens]
    heads = jnp.einsum("btf,fhd->bthd", norm(stream, params["scale"]), params["projection"])
    rotated = rotate(norm(heads, params["head_scale"]))
    scores = cap(jnp.einsum("bthd,bshd->bths", rotated * DEPTH**-0.5, rotated))
    visible = jnp.tri(6, dtype=bool) & is_real[:, None, :] & is_real[:, :, None]
    weights = jax.nn.softmax(jnp.where(visible[:, :, None], scores, -2.38e38))
    stream += jnp.einsum("bths,bshd->bthd", weights, heads).reshape(stream.shape)
    return cap(jnp.dot(norm(stream, params["scale"]), params["embedding"].T))


def as_tunix_spells_qwen3(params, tokens, is_real):
    def norm(x, scale):
        return scale * (x / jnp.sqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6))

    logits = body(norm, lambda x: x, params, tokens, is_real)[:, :-1, :]
    targets = jax.nn.one_hot(tokens[:, 1:], CLASSES) * is_real[:, 1:, None].astype(jnp.float32)
    return -jnp.sum(jax.nn.log_softmax(logits) * targets) / is_real[:, 1:].sum()


def as_gemma_spells_it(params, tokens, is_real):
    def norm(x, scale):
        unit = x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6)
        return unit * (1 + jnp.expand_dims(scale, range(x.ndim - 1)))

    logits = body(norm, lambda x: jnp.tanh(x / 30.0) * 30.0, params, tokens, is_real)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:])
    return losses.mean(where=is_real[:, 1:])


@pytest.mark.parametrize("loss", [as_tunix_spells_qwen3, as_gemma_spells_it])
def test_published_spellings(loss):
    ops = ["rms_norm", "rms_norm_rope", "masked_softmax", "add_rms_norm", "linear_cross_entropy"]
    check(loss, (PARAMS, TOKENS, IS_REAL), ops)


def test_an_adapter_that_qwix_puts_on_the_head_keeps_its_gradient():
    class Output(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(CLASSES, name="head")(nn.RMSNorm()(x))

    provider = qwix.LoraProvider(module_path="head", rank=2, alpha=4.0)
    model, x = qwix.apply_lora_to_model(Output(), provider), normal((2, 6, WIDTH))
    shapes = jax.eval_shape(model.init, jax.random.key(0), x)
    assert "kernel_lora_a" in shapes["params"]["head"]

    def loss(variables, x, labels):
        logits = model.apply(variables, x)
        return optax.softmax_cross_entropy(logits, jax.nn.one_hot(labels, CLASSES)).mean()

    variables = jax.tree.map(lambda leaf: normal(leaf.shape, std=0.3), shapes)
    check(loss, (variables, x, TOKENS), ["rms_norm", "cross_entropy"])
