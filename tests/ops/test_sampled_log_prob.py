"""`sample(..., return_log_prob=True)`, against the float64 oracle of `log_probs`."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxfused
from tests.dispatch.meshes import EXPLICIT, cpu_mesh, each_mesh_type
from tests.ops import oracles
from tests.ops.drawing import KEY
from tests.support import abstract_h100, assert_close, normal, readable

with_log_prob = functools.partial(jaxfused.sample, return_log_prob=True)


def expected_at(logits, tokens, temperature=1.0):
    """The log-probabilities, and the gradients of their sum."""
    temperature = np.where(np.asarray(temperature) > 0, temperature, 1)
    [log_prob, *_], backward = oracles.log_probs(logits, np.asarray(tokens), temperature)
    ones = np.ones(tokens.shape)
    return log_prob.value, backward(ones, 0 * ones, 0 * ones)


def assert_right(logits, tokens, log_prob, temperature=1.0):
    assert log_prob.dtype == np.float32
    assert_close(log_prob, expected_at(logits, tokens, temperature)[0], axis=(), size=1.0)


@pytest.mark.ragged
@pytest.mark.parametrize(
    "filters", [{}, dict(top_k=5), dict(top_p=0.6), dict(top_k=9, top_p=0.8, min_p=0.1)], ids=str
)
@pytest.mark.parametrize(("width", "dtype"), [(45, "float32"), (8301, "bfloat16")])
def test_it_is_taken_before_the_filters_and_changes_no_token(width, dtype, filters, implementation):
    logits, temperature = normal((6, width), dtype, std=3), np.float32([1, 0.5, 2, 0, -1, np.nan])
    logits[:, 7:20] = -np.inf
    options = dict(temperature=temperature, implementation=implementation, **filters)
    tokens, log_prob = with_log_prob(KEY, logits, **options)
    np.testing.assert_array_equal(tokens, jaxfused.sample(KEY, logits, **options))
    assert_right(logits, tokens, log_prob, temperature)


def test_a_static_temperature_of_0(implementation):
    logits = np.log(np.float32([0.2, 0.4, 0.4]))
    token, log_prob = with_log_prob(KEY, logits, temperature=0, implementation=implementation)
    assert token == 1
    assert_close(log_prob, np.log(0.4))


def test_rows_without_a_distribution(implementation):
    logits = normal((4, 300))
    logits[0, 200], logits[1], logits[2, 7] = np.nan, -np.inf, np.inf
    tokens, log_prob = with_log_prob(KEY, logits, implementation=implementation)
    assert tokens[:3].tolist() == [-1, -1, 7]
    assert np.isnan(log_prob).tolist() == [True, True, True, False]
    assert np.isnan(with_log_prob(KEY, logits[:, :0])[1]).tolist() == [True] * 4


def test_it_has_the_gradient_of_log_probs(implementation):
    def total(logits, temperature):
        options = dict(temperature=temperature, top_k=4, implementation=implementation)
        tokens, log_prob = with_log_prob(KEY, logits, **options)
        return log_prob.sum(), tokens

    logits, temperature = normal((3, 20)), np.float32([0.7, 0, 1.5])
    gradients, tokens = jax.jit(jax.grad(total, (0, 1), has_aux=True))(logits, temperature)
    _, expected = expected_at(logits, tokens, temperature)
    assert_close(gradients[0], expected["logits"].value)
    assert_close(gradients[1], expected["temperature"].value * (temperature > 0))
    alone, _ = jax.jit(jax.jacfwd(total, has_aux=True))(logits, temperature)
    assert_close(alone, expected["logits"].value)


def test_a_key_for_each_row(implementation):
    logits, each = normal((5, 40)), functools.partial(with_log_prob, implementation=implementation)
    assert_right(logits, *jax.vmap(each)(jax.random.split(KEY, 5), logits))


@each_mesh_type
def test_on_a_mesh(axis_types):
    logits = normal((8, 40))
    with jax.set_mesh(cpu_mesh(axis_types)):
        split = jax.device_put(logits, P("data", "model"))
        found = jax.jit(functools.partial(with_log_prob, implementation="interpret"))(KEY, split)
    assert_right(logits, *jax.device_get(found))


def test_classes_split_by_axis_name():
    logits = normal((3, 40))
    own = functools.partial(with_log_prob, KEY, axis_name="model", implementation="interpret")

    def total(logits):
        tokens, log_prob = jax.shard_map(own, out_specs=P())(logits)
        return log_prob.sum(), (tokens, log_prob)

    with jax.set_mesh(cpu_mesh(EXPLICIT)):
        split = jax.device_put(logits, P(None, "model"))
        gradient, found = jax.device_get(jax.jit(jax.grad(total, has_aux=True))(split))
    assert_right(logits, *found)
    assert_close(gradient, expected_at(logits, found[0])[1]["logits"].value)


def test_it_takes_no_more_launches():
    def launches(sample):
        logits = jax.ShapeDtypeStruct((64, 151_936), "bfloat16")
        with abstract_h100():
            traced = jax.jit(functools.partial(sample, temperature=0.7)).trace(KEY, logits)
            return readable(traced.lower(lowering_platforms=("cuda",))).count("custom_call")

    assert launches(with_log_prob) == launches(jaxfused.sample) == 2
