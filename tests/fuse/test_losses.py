"""The cross-entropies and the heads that `fuse` finds, with labels that are no class."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxfused
from tests.fuse.comparing import assert_same, check, equations, primitives
from tests.support import normal

CLASSES = 11
X, KERNEL, BIAS = normal((3, 5, 8)), normal((8, CLASSES), seed=1), normal(CLASSES, seed=2)
LABELS = np.random.default_rng(0).integers(0, CLASSES, (3, 5), np.int32)
# A gather counts -2 from the end. The other two are out of range for it too.
ODD_LABELS = LABELS.copy()
ODD_LABELS[0, :3] = -2, -100, CLASSES
MASK = normal((3, 5), seed=3) > -0.5
MASK[0, :3] = True, False, False
HEAD, ENTROPY = ["linear_cross_entropy"], ["cross_entropy"]


def take(x, labels, **options):
    return jnp.take_along_axis(x, labels[..., None], -1, **options)[..., 0]


def one_hot(logits, labels):
    return -(jax.nn.one_hot(labels, CLASSES) * jax.nn.log_softmax(logits)).sum(-1)


def indexed(logits, labels):
    rows = jax.nn.log_softmax(logits.reshape(-1, CLASSES))
    return -rows[jnp.arange(labels.size), labels.ravel() % CLASSES].reshape(labels.shape)


integer = optax.softmax_cross_entropy_with_integer_labels
LOSSES = {
    "one-hot": (one_hot, "cross_entropy"),
    "optax, one-hot": (
        lambda s, y: optax.softmax_cross_entropy(s, jax.nn.one_hot(y, CLASSES)),
        "cross_entropy",
    ),
    "einsum": (
        lambda s, y: -jnp.einsum("btc,btc->bt", jax.nn.log_softmax(s), jax.nn.one_hot(y, CLASSES)),
        "cross_entropy",
    ),
    "gather": (lambda s, y: -take(jax.nn.log_softmax(s), y), "cross_entropy"),
    "gather, negated": (lambda s, y: take(-jax.nn.log_softmax(s), y), "cross_entropy"),
    "gather, clipped": (lambda s, y: take(jax.nn.log_softmax(s), y, mode="clip"), "cross_entropy"),
    "indexed": (indexed, "cross_entropy"),
    "less logsumexp": (lambda s, y: take(s, y) - jax.nn.logsumexp(s, -1), "log_probs"),
    "one-hot less logsumexp": (
        lambda s, y: jax.nn.logsumexp(s, -1) - (s * jax.nn.one_hot(y, CLASSES)).sum(-1),
        "log_probs",
    ),
    "optax, integers": (integer, "log_probs"),
    "a temperature": (lambda s, y: one_hot(s / 0.7, y), "log_probs"),
}


@pytest.mark.all_cases
@pytest.mark.parametrize("name", LOSSES)
def test_each_spelling_keeps_its_meaning_of_a_label_that_is_no_class(name):
    loss, op = LOSSES[name]
    check(loss, (X @ KERNEL, ODD_LABELS), [op])


def test_a_one_hot_of_no_class_has_no_loss():
    [losses] = check(lambda x, w, y: one_hot(x @ w, y), (X, KERNEL, ODD_LABELS), HEAD)
    np.testing.assert_array_equal(losses[0, :3], 0)


def test_the_log_probability_of_each_token():
    inputs = X, KERNEL, ODD_LABELS
    check(lambda x, w, y: integer(x @ w, y), inputs, ["linear_log_probs"])


LOGITS = {
    "dense": lambda x, w, b: x @ w + b,
    "tied": lambda x, w, b: jnp.einsum("btf,cf->btc", x, w.T),
    "flat": lambda x, w, b: (x.reshape(-1, 8) @ w).reshape(3, 5, -1),
    "capped": lambda x, w, b: 3 * jnp.tanh((x @ w + b) / 3),
    "capped, with a class hidden": lambda x, w, b: (
        3 * jnp.tanh((x @ w + b.at[1].set(-jnp.inf)) / 3)
    ),
    "shifted": lambda x, w, b: (jnp.concatenate([x, x[:, :1]], 1) @ w)[:, :-1],
    "in a jit": jax.jit(lambda x, w, b: jnp.tanh(x) @ w),
}
REDUCTIONS = {
    "mean": lambda losses, mask: jnp.where(mask, losses, 0).mean(),
    "mean where": lambda losses, mask: losses.mean(where=mask),
    "by sequence": lambda losses, mask: (jnp.where(mask, losses, 0).sum(1) / mask.sum(1)).mean(),
    "weighted": lambda losses, mask: (jnp.where(~mask, 0, losses) * jnp.arange(5.0)).sum(),
}


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("loss", ["one-hot", "gather", "indexed", "optax, integers"])
@pytest.mark.parametrize("logits", LOGITS)
def test_head(logits, loss, reduction):
    def fn(x, w, b, labels, mask):
        return REDUCTIONS[reduction](LOSSES[loss][0](LOGITS[logits](x, w, b), labels), mask)

    inputs = X, KERNEL, BIAS, ODD_LABELS, MASK
    check(fn, inputs, HEAD)
    assert "dot_general" not in primitives(jaxfused.fuse(fn), *inputs)


def test_weights_inside_the_one_hot_get_their_gradient():
    def loss(x, w, labels, weights):
        targets = jax.nn.one_hot(labels, CLASSES) * weights[..., None]
        return -jnp.sum(jax.nn.log_softmax(x @ w) * targets)

    check(loss, (X, KERNEL, ODD_LABELS, MASK * normal((3, 5))), HEAD)


@pytest.mark.all_cases
@pytest.mark.parametrize("logits", ["dense", "capped"])
@pytest.mark.parametrize("loss", ["gather", "optax, integers"])
def test_a_label_out_of_range_that_counts_keeps_its_nan_and_its_gradient(loss, logits):
    def fn(x, w, b, labels):
        return (LOSSES[loss][0](LOGITS[logits](x, w, b), labels) * jnp.arange(5.0)).sum()

    [total] = check(fn, (X, KERNEL, BIAS, ODD_LABELS), HEAD)
    assert np.isnan(total)


@pytest.mark.all_cases
@pytest.mark.parametrize("temperature", [0.7, -2.0])
def test_a_traced_temperature(temperature):
    inputs = X, KERNEL, BIAS, LABELS, np.float32(temperature)
    check(lambda x, w, b, y, t: one_hot((x @ w + b) / t, y).mean(), inputs, ["linear_log_probs"])


def test_mixed_precision_is_no_less_exact():
    def loss(x, w, labels):
        return integer((x @ w.astype(x.dtype)).astype(jnp.float32), labels).mean()

    half = X.astype(jnp.bfloat16)
    check(loss, (half, KERNEL, LABELS), HEAD)
    kernel = KERNEL.astype(jnp.bfloat16).astype(np.float32)
    exact = jax.grad(loss, 1)(half.astype(np.float32), kernel, LABELS)
    fused, plain = (jax.grad(f, 1)(half, kernel, LABELS) for f in (jaxfused.fuse(loss), loss))
    assert jnp.linalg.norm(fused - exact) <= jnp.linalg.norm(plain - exact)


def test_a_float32_kernel_is_not_rounded_for_half_precision_tokens():
    def loss(x, w, labels):
        return integer(x @ w, labels).mean()

    inputs = X.astype(jnp.bfloat16), KERNEL, LABELS
    assert_same(jaxfused.fuse(loss)(*inputs), loss(*inputs))


def test_the_product_keeps_its_precision():
    def loss(x, w, labels):
        return integer(jnp.dot(x, w, precision="highest"), labels).mean()

    program = equations(jax.make_jaxpr(jaxfused.fuse(loss))(X, KERNEL, LABELS))
    [request] = [eqn.params["request"] for eqn in program if "request" in eqn.params]
    assert request.op.precision == lax.Precision.HIGHEST


@pytest.mark.all_cases
@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize("other", [lambda s: s.argmax(-1), lambda s: jax.nn.logsumexp(s, -1) ** 2])
def test_logits_that_are_used_elsewhere_are_multiplied_once(other, is_first):
    def loss(x, w, labels):
        logits = x @ w
        if is_first:
            return other(logits), one_hot(logits, labels).mean()
        return one_hot(logits, labels).mean(), other(logits)

    check(loss, (X, KERNEL, LABELS), ENTROPY)
    assert primitives(jaxfused.fuse(loss), X, KERNEL, LABELS).count("dot_general") == 1


NOT_HEADS = {
    "an adapter": lambda x, w: x @ w + (x @ w[:, :2]) @ w[:2],
    "a bias after the cap": lambda x, w: jnp.tanh(x @ w) + w[0],
    "a scale before the bias": lambda x, w: (x @ w) * 2 + w[0],
    "a bias for each token": lambda x, w: x @ w + x[..., :1],
    "float8": lambda x, w: (x @ w).astype(jnp.float8_e4m3fn).astype(x.dtype),
    "a stopped gradient": lambda x, w: lax.stop_gradient(x @ w),
    "a name": lambda x, w: jax.ad_checkpoint.checkpoint_name(x @ w, "logits"),
    "a kernel for each sequence": lambda x, w: x @ jnp.stack([w, 2 * w, -w]),
}


@pytest.mark.all_cases
@pytest.mark.parametrize("name", NOT_HEADS)
def test_other_logits_get_only_the_cross_entropy(name):
    check(lambda x, w, y: one_hot(NOT_HEADS[name](x, w), y).mean(), (X, KERNEL, LABELS), ENTROPY)


def test_a_wide_head_with_a_loss_for_each_token_keeps_its_product():
    inputs = normal((3, 5, 2048), std=0.02), normal((2048, CLASSES)), LABELS
    check(lambda x, w, y: one_hot(x @ w, y), inputs, ENTROPY)


NOT_CROSS_ENTROPIES = {
    "soft labels": lambda s, y: optax.softmax_cross_entropy(s, jax.nn.one_hot(y, CLASSES) + 0.1),
    "two labels a row": lambda s, y: jnp.take_along_axis(
        jax.nn.log_softmax(s), jnp.stack([y, y // 2], -1), -1
    ),
    "a softmax over tokens": lambda s, y: take(jax.nn.log_softmax(s, 1), y),
}


@pytest.mark.all_cases
@pytest.mark.parametrize("name", NOT_CROSS_ENTROPIES)
def test_other_losses_get_only_the_log_softmax(name):
    check(NOT_CROSS_ENTROPIES[name], (X @ KERNEL, LABELS), ["log_softmax"])


def test_the_logsumexp_of_other_logits():
    check(lambda s, y: take(s, y) - jax.nn.logsumexp(2 * s, -1), (X @ KERNEL, LABELS), [])
