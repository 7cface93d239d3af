"""The SmolLM example, on a tiny model of its architecture."""

import functools

import jax
import numpy as np

import jaxfused
from tests.frameworks import require

require("flax.nnx")

from examples.smollm import distil, finetune, generate, model  # noqa: E402

CONFIG = model.CONFIG | dict(
    hidden_size=36, intermediate_size=16, num_hidden_layers=2, vocab_size=50
)
TOKENS = np.random.default_rng(0).integers(50, size=(2, 9), dtype=np.int32)


def test_generating_with_a_cache_follows_the_whole_sequence(monkeypatch):
    monkeypatch.setenv("JAXFUSED_IMPLEMENTATION", "xla")
    fused, plain = (model.with_random_weights(CONFIG, p) for p in (model.FUSED, model.PLAIN))
    greedy = functools.partial(jaxfused.sample, temperature=0.0)
    answers = generate.generate(fused, jax.random.key(0), TOKENS, greedy, 6)
    whole = np.concatenate([TOKENS, answers[:, :-1]], axis=1)
    logits = jax.jit(lambda m: m.embed_tokens.attend(m(whole)))(plain)
    assert len(np.unique(answers)) > 3
    np.testing.assert_array_equal(answers, logits[:, -6:].argmax(-1))


def test_the_sorting_sampler_draws_from_the_nucleus():
    logits = np.tile(np.log(np.float32([0.1, 0.5, 0.15, 0.25])) / 2, (4000, 1))
    sampler = functools.partial(generate.sample_by_sorting, temperature=0.5, top_p=0.7)
    shares = np.bincount(jax.jit(sampler)(jax.random.key(0), logits), minlength=4) / 4000
    np.testing.assert_allclose(shares, [0, 2 / 3, 0, 1 / 3], atol=0.03)


def test_both_losses_give_one_curve(monkeypatch):
    monkeypatch.setenv("JAXFUSED_IMPLEMENTATION", "xla")
    plain, fused = (
        finetune.train(model.with_random_weights(CONFIG, model.PLAIN), f, [TOKENS] * 8, 1e-2)
        for f in (finetune.optax_loss, finetune.fused_loss)
    )
    assert fused[-1] < fused[0] / 2
    np.testing.assert_allclose(fused, plain, rtol=1e-3)


def test_both_distillation_losses_give_one_curve():
    teacher = model.with_random_weights(CONFIG | dict(hidden_size=54), model.PLAIN)
    lessons = distil.lessons_of(teacher, [TOKENS]) * 8
    losses = (functools.partial(f, temperature=2.0) for f in (distil.optax_loss, distil.fused_loss))
    plain, fused = (
        finetune.train(model.with_random_weights(CONFIG, model.PLAIN), loss, lessons, 1e-2)
        for loss in losses
    )
    assert fused[-1] < fused[0] / 2
    np.testing.assert_allclose(fused, plain, rtol=1e-3)
