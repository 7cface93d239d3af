"""Programs that are drawn at random from spellings, half of them with one fault put in.

Each seed draws its shapes, dtypes, casts and order of factors. A program with a fault must not get
the op that it resembles, and every program must keep its results and gradients.
"""

import functools
import operator
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxfused
from tests.fuse.comparing import TOLERANCES, assert_same, replaced, with_gradients
from tests.support import normal

pytestmark = pytest.mark.all_cases

SEEDS = [pytest.param(n, marks=[pytest.mark.exhaustive] * (n >= 16)) for n in range(160)]


class Spelling(random.Random):
    """Draws the ways to write each piece. The same seed always writes the same program."""

    def __init__(self, seed, faults):
        super().__init__(seed)
        self.fault = faults[seed // 2 % len(faults)] if seed % 2 else None

    def arrays(self):
        """The shape of the rows, their width, and a dtype. Sizes repeat, to confuse the axes."""
        width = self.choice([4, 6, 7])
        rows = self.choice([(width,), (width, width), (1, width), (2, 1, width)])
        return rows, width, self.choice([jnp.float32, jnp.float32, jnp.bfloat16, jnp.float16])

    def product(self, *factors):
        return functools.reduce(operator.mul, self.sample(factors, len(factors)))

    def square(self, x):
        return self.choice([lambda: x * x, lambda: x**2, lambda: jnp.square(x), lambda: x**2.0])()

    def total(self, x, axis=-1):
        if self.random() < 0.5:
            return x.sum(axis, keepdims=True)
        return jnp.expand_dims(x.sum(axis), axis)

    def mean(self, x, axis=-1):
        if self.random() < 0.5:
            return x.mean(axis, keepdims=True)
        return self.total(x, axis) / x.shape[axis]

    def inverse_root(self, x):
        ways = lax.rsqrt, lambda x: 1 / jnp.sqrt(x), lambda x: x**-0.5, lambda x: jnp.sqrt(x) ** -1
        return self.choice(ways)(x)

    def widened(self, x):
        return x.astype(jnp.float32) if self.random() < 0.7 else x

    def wrapped(self, fn):
        return self.choice([lambda f: f, jax.jit, jax.checkpoint])(fn)

    def unless(self, fault, right, wrong):
        return wrong() if self.fault == fault else right


def holds(program, seed, faults, inputs, ops):
    """Check the program of a seed, which must get one of `ops` exactly if it has no fault."""

    def fn(*arrays):
        spelling = Spelling(seed, faults)
        return spelling.wrapped(functools.partial(program, spelling))(*arrays)

    found = replaced(fn, *inputs)
    assert bool(set(found) & ops) == (Spelling(seed, faults).fault is None), found
    fused, plain = (with_gradients(f)(*inputs) for f in (jaxfused.fuse(fn), fn))
    assert_same(fused, plain, 2 * TOLERANCES[inputs[0].dtype.name])


@pytest.mark.parametrize("seed", SEEDS)
def test_norms(seed):
    faults = ["axis", "sum", "stopped", "other", "fourth power", "root", "epsilon", "row scale"]
    rows, width, dtype = Spelling(seed, faults).arrays()

    def norm(s, x, scale, bias):
        wide = s.widened(x)
        centres = s.random() < 0.5
        centred = wide - s.mean(wide) if centres else wide
        squares = s.square(s.unless("other", centred, lambda: centred + 1))
        squares = s.unless("fourth power", squares, lambda: s.square(squares))
        variance = s.mean(squares, s.unless("axis", -1, lambda: -2))
        variance = s.unless("sum", variance, lambda: s.total(squares))
        inverse = s.inverse_root(s.choice([lambda: variance + 0.1, lambda: 0.1 + variance])())
        inverse = s.unless("root", inverse, lambda: 1 / (variance + 0.1))
        inverse = s.unless("epsilon", inverse, lambda: 1 / (jnp.sqrt(variance) + 0.1))
        inverse = s.unless("stopped", inverse, lambda: lax.stop_gradient(inverse))
        scale = s.choice([scale, 1 + scale, scale.astype(dtype), scale[None]])
        scale = s.unless("row scale", scale, lambda: scale.reshape(-1, 1))
        if s.random() < 0.5:
            y = s.product(centred, inverse, scale)
        else:
            y = s.product(s.product(centred, inverse).astype(dtype), scale)
        return (y + bias if s.random() < 0.5 else y).astype(dtype)

    inputs = normal((*rows, width), dtype, seed), normal(width, seed=1), normal(width, seed=2)
    holds(norm, seed, faults, inputs, {"rms_norm", "layer_norm"})


@pytest.mark.parametrize("seed", SEEDS)
def test_softmaxes(seed):
    faults = ["axis", "stopped", "other", "sink", "half shifted"]
    rows, width, dtype = Spelling(seed, faults).arrays()

    def softmax(s, x, mask):
        x = s.widened(x)
        x = s.choice([x, x * 0.5, x / 4, 2 * jnp.tanh(x / 2)])
        x = s.choice([x, jnp.where(mask, x, jnp.finfo(x.dtype).min), x + mask * x.dtype.type(-2)])
        peak = x.max(-1, keepdims=True)
        masses = jnp.exp(x - s.choice([peak, lax.stop_gradient(peak)]))
        addends = s.unless("other", masses, lambda: masses * masses)
        addends = s.unless("half shifted", addends, lambda: jnp.exp(x - peak / 2).clip(0.1, 9))
        total = s.unless("axis", s.total(addends), lambda: s.total(addends + 0.1, -2))
        total = s.unless("stopped", total, lambda: lax.stop_gradient(total))
        total = s.unless("sink", total, lambda: total + 1)
        return s.choice([masses / total, s.product(masses, 1 / total)]).astype(dtype)

    mask = normal((width, width), seed=seed) > 0.3
    mask[0] = False
    inputs = normal((*rows, width), dtype, seed), mask
    holds(softmax, seed, faults, inputs, {"softmax", "masked_softmax"})


@pytest.mark.parametrize("seed", SEEDS)
def test_heads(seed):
    faults = ["axis", "stopped", "used", "two-hot", "class weights", "adapter", "quantised"]
    rows, width, dtype = Spelling(seed, faults).arrays()

    def loss(s, x, kernel, bias, labels, weights):
        kernel = kernel.astype(dtype)
        logits = s.choice([lambda: x @ kernel, lambda: jnp.einsum("cf,...f->...c", kernel, x)])()
        logits = s.unless("adapter", logits, lambda: logits + x[..., :1] @ kernel[:1])
        logits = s.unless("quantised", logits, lambda: lax.reduce_precision(logits, 8, 7))
        logits = s.widened(s.choice([logits, logits + bias.astype(dtype)]))
        logits = s.choice([logits, 4 * jnp.tanh(logits / 4), logits / 2])
        axis = s.unless("axis", -1, lambda: -2)
        normaliser = jax.nn.logsumexp(logits, axis, keepdims=True)
        log_probs = s.choice([jax.nn.log_softmax(logits, axis), logits - normaliser])
        log_probs = s.unless("stopped", log_probs, lambda: logits - lax.stop_gradient(normaliser))
        one_hot = jax.nn.one_hot(labels, width)
        if s.fault in ("two-hot", "class weights") or s.random() < 0.5:
            one_hot = s.unless("two-hot", one_hot, lambda: one_hot + one_hot[..., ::-1])
            one_hot = s.unless("class weights", one_hot, lambda: one_hot * bias)
            picked = s.product(log_probs, one_hot).sum(-1)
        else:
            picked = jnp.take_along_axis(log_probs, labels[..., None], -1).squeeze(-1)
        losses = s.choice([-picked, s.product(-picked, weights), jnp.where(weights > 0, picked, 0)])
        total = s.choice([losses, losses.sum(), losses.mean(), losses.sum(-1).mean()])
        return total, s.unless("used", None, logits.max)

    labels = np.random.default_rng(seed).integers(-width, width, rows, np.int32)
    x, kernel = normal((*rows, width), dtype, seed), normal((width, width), seed=1, std=0.5)
    inputs = x, kernel, normal(width, seed=2), labels, normal(rows, seed=3).clip(0)
    holds(loss, seed, faults, inputs, {"linear_cross_entropy", "linear_log_probs"})
