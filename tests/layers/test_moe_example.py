"""The mixture-of-experts example with padding, and under meshes."""

import functools

import jax
import numpy as np
import pytest

import jaxfused
from examples import moe
from tests.dispatch.meshes import AUTO, EXPLICIT, collectives, cpu_mesh
from tests.layers.parity import assert_same_trees
from tests.support import assert_close, normal

SHAPES = (8, 4), (4, 8, 6), (4, 8, 6), (4, 6, 8)
PARAMS = moe.Experts(*(normal(shape, std=0.3, seed=seed) for seed, shape in enumerate(SHAPES, 3)))
X, COTANGENT = normal((16, 8), seed=1), normal((16, 8), seed=2)
REAL = np.arange(16) % 3 > 0


@jax.jit
@functools.partial(jax.value_and_grad, argnums=(0, 1), has_aux=True)
def step(params, x, cotangent, token_mask=None):
    mixed, balance = moe.moe_layer(params, x, 2, token_mask)
    return (mixed * cotangent).sum() + balance, mixed


@pytest.mark.parametrize(("real_tokens", "loss"), [(8, 1.0), (4, 1.0), (0, 0.0)])
def test_the_balance_loss_of_an_even_routing(real_tokens, loss):
    logits = np.tile(np.eye(4, dtype="f"), (2, 1))
    _, indices = jaxfused.top_k_routing(logits, 1, token_mask=np.arange(8) < real_tokens)
    assert_close(jax.jit(moe.balance_loss)(logits, indices), loss)


def test_padding_changes_nothing():
    (loss, mixed), (dparams, dx) = step(PARAMS, np.where(REAL[:, None], X, np.nan), COTANGENT, REAL)
    actual = (loss, mixed[REAL]), (dparams, dx[REAL])
    assert_same_trees(actual, step(PARAMS, X[REAL], COTANGENT[REAL]), tolerance=2e-5)
    assert not mixed[~REAL].any()
    assert not dx[~REAL].any()


@pytest.mark.parametrize("axis_types", [EXPLICIT, AUTO], ids=["explicit", "auto"])
def test_sharded_tokens(axis_types, monkeypatch):
    expected = step(PARAMS, X, COTANGENT, REAL)
    monkeypatch.setenv("JAXFUSED_IMPLEMENTATION", "interpret")
    with jax.set_mesh(cpu_mesh(axis_types)):
        inputs = PARAMS, *jax.device_put((X, COTANGENT, REAL), jax.P("data"))
        compiled = step.lower(*inputs).compile()
        actual = compiled(*inputs)
    assert_same_trees(actual, expected, tolerance=2e-5)
    assert axis_types == AUTO or set(collectives(compiled)) == {"all-reduce"}


@pytest.mark.parametrize("axis_types", [EXPLICIT, AUTO], ids=["explicit", "auto"])
def test_training_with_split_experts(axis_types, monkeypatch):
    monkeypatch.setenv("JAXFUSED_IMPLEMENTATION", "xla")
    (first, _), *_, (last, _) = moe.train(cpu_mesh(axis_types), steps=10)
    assert last < first
