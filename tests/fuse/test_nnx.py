"""Flax NNX modules keep their state under `fuse`."""

import jax.numpy as jnp
import pytest

import jaxfused
from tests.frameworks import require
from tests.fuse.comparing import assert_same, replaced
from tests.support import normal

nnx = require("flax.nnx")
pytestmark = pytest.mark.all_cases

X = normal((4, 8))


class Model(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.norm, self.statistics = nnx.RMSNorm(8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.same_dropout = self.dropout

    def __call__(self, x):
        y = self.same_dropout(self.dropout(self.norm(self.statistics(x) ** 3)))
        self.last_output = nnx.Intermediate(y)
        return jnp.sin(y).sum()


@pytest.mark.internals
def test_nnx_state_survives():
    def two_steps(loss):
        model, step = Model(), nnx.jit(nnx.value_and_grad(loss))
        results = [step(model, X) for _ in range(2)]
        state = nnx.state(model, nnx.Not(nnx.RngKey))
        return results, state, model.dropout.rngs.count[...]

    fused = two_steps(jaxfused.fuse(Model.__call__))
    assert_same(fused, two_steps(Model.__call__))
    assert fused[2] == 4
    assert replaced(Model.__call__, Model(), X) == ["rms_norm"]


@pytest.mark.parametrize("part", [lambda model: model, lambda model: model.__call__])
def test_an_nnx_module_or_its_method_is_a_function(part):
    model, twin = Model(), Model()
    assert_same(jaxfused.fuse(part(model))(jnp.asarray(X)), twin(jnp.asarray(X)))
    assert model.dropout.rngs.count[...] == 2
