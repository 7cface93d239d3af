"""Calls under settings and meshes that users have around them for other reasons."""

import functools

import jax
import numpy as np
import pytest

import jaxfused
from tests.support import assert_close, normal

cross_entropy = jaxfused.softmax_cross_entropy_with_integer_labels


def cpu_mesh(shape, names):
    return jax.make_mesh(shape, names, devices=jax.devices("cpu")[: np.prod(shape)])


def test_debug_nans_accepts_a_row_that_does_not_count():
    with jax.debug_nans(True):
        loss = cross_entropy(np.zeros((2, 4), "f"), np.arange(2), where=np.array([False, True]))
    assert_close(loss, np.float32([0, np.log(4)]))


def test_debug_nans_reports_a_nan():
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        jaxfused.softmax(np.float32([np.inf, 0]))


def test_a_mesh_axis_of_one_device_does_not_split_a_row():
    x, scale = normal((8, 32), np.float32, 0), normal((32,), np.float32, 1)

    def gradients(implementation, x, scale):
        norm = functools.partial(jaxfused.rms_norm, implementation=implementation)
        return jax.jit(jax.grad(lambda *args: (norm(*args) ** 3).sum(), (0, 1)))(x, scale)

    expected = gradients("xla", x, scale)
    with jax.set_mesh(cpu_mesh((4, 1), ("data", "model"))):
        sharded = jax.device_put((x, scale), (jax.P("data", "model"), jax.P("model")))
        actual = gradients("interpret", *sharded)
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours, theirs)


def test_dispatch_plan_sorts_tokens_that_are_sharded_along_the_sequence():
    indices = np.random.default_rng(0).integers(0, 4, (2, 8, 2), np.int32)
    with jax.set_mesh(cpu_mesh((4,), ("sequence",))):
        plan = jaxfused.dispatch_plan(jax.device_put(indices, jax.P(None, "sequence")), 4)
    np.testing.assert_array_equal(plan.order, np.argsort(indices.ravel(), kind="stable"))


def test_a_numpy_label_beyond_int32_does_not_wrap_to_a_class():
    assert np.isnan(cross_entropy(np.zeros((1, 4), "f"), np.array([2**32 + 1]))).all()
