"""Seeded random shapes and options."""

import numpy as np
import pytest

import jaxfused
from tests.matrices import calls
from tests.matrices.oracles import combining, dispatching
from tests.ops.harness import FLOATS, check, coin_flips
from tests.support import normal

each_seed = pytest.mark.parametrize("seed", range(6))


class Draw:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.dtype = FLOATS[seed % 3]

    def size(self, most):
        """Small sizes are as likely as large ones."""
        return round(most ** self.random.random())

    def some(self, **options):
        return {name: value for name, value in options.items() if self.random.random() < 0.5}


@each_seed
def test_the_loss_head(seed, kernel):
    draw = Draw(seed)
    tokens, classes = (draw.size(5), draw.size(60)), draw.size(2000)
    arguments = calls.head(tokens, draw.size(150), classes, draw.dtype)
    arguments |= draw.some(bias=normal(classes), softcap=5.0, ignore_index=0)
    loss = draw.some(weights=coin_flips(tokens), reduction="none", label_smoothing=0.1, z_loss=0.01)
    check(jaxfused.linear_cross_entropy, kernel, **arguments, **loss)
    check(jaxfused.linear_log_probs, kernel, **arguments, **draw.some(temperature=1.5))


@each_seed
def test_ragged_dot(seed, kernel):
    draw = Draw(seed)
    sizes = [draw.size(300) - 2 for _ in range(draw.size(12))]
    shape = draw.size(900), draw.size(200), draw.size(300)
    check(jaxfused.ragged_dot, kernel, **calls.ragged(sizes, *shape, draw.dtype))


@each_seed
def test_pairs(seed, kernel):
    draw = Draw(seed)
    shape = (draw.size(30),), draw.size(3000), draw.size(8), draw.size(20), draw.dtype
    check(dispatching, kernel, **calls.tokens_out(*shape))
    check(combining, kernel, **calls.rows_back(*shape))


@each_seed
def test_the_layer(seed, kernel):
    draw = Draw(seed)
    shape = (draw.size(300),), draw.size(150), draw.size(300), draw.size(6), draw.size(20)
    arguments = calls.layer(*shape, draw.dtype) | draw.some(gate=None)
    check(jaxfused.mixture_of_experts, kernel, **arguments)
