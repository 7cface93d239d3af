"""`log_probs`: its options and hard values. The shared tests cover shapes and transformations."""

import functools

import jax
import numpy as np
import pytest

from jaxfused import log_probs
from tests.ops.harness import check, integers
from tests.support import assert_close, normal


@pytest.mark.parametrize(
    ("shape", "dtype", "softcap"),
    [((9, 45), "float32", 3.0), ((2, 3, 301), "float16", 3.0), ((4, 20_011), "bfloat16", None)],
    ids=str,
)
def test_every_option_together_and_ignored_rows_of_nan(shape, dtype, softcap, implementation):
    logits, labels = normal(shape, dtype, std=3), integers(shape[:-1], 0, shape[-1])
    temperature = 0.3 + abs(normal(shape[:-1], seed=5))
    logits[..., 1, :], labels[..., 1], temperature[..., 1] = np.nan, -100, 0
    options = dict(temperature=temperature, softcap=softcap, ignore_index=-100)
    outputs, gradients = check(log_probs, implementation, logits=logits, labels=labels, **options)
    assert not any(a[..., 1].any() for a in (*outputs, gradients["temperature"]))


@pytest.mark.parametrize("width", [3, 20_000])
def test_offsets_impossible_classes_and_labels_out_of_range(width, implementation):
    logits = np.zeros((6, width), np.float32)
    logits[0] = 2.0**30
    logits[1] = 2.0**20 + normal(width)
    logits[2, 1:-1] = -np.inf
    logits[3, 1:] = np.finfo(np.float32).min
    logits[4, 1] = 200
    labels, temperature = np.int32([0, 1, 0, 0, 0, width]), np.float32([0.7, 0.7, 1, 0.5, 1, 1])
    arguments = dict(logits=logits, labels=labels, temperature=temperature)
    (log_prob, entropy, _), gradients = check(log_probs, implementation, **arguments)
    assert_close(entropy[[0, 2, 3]], np.log([width, 2, 1]))
    assert log_prob[4] == -200
    assert np.isnan(log_prob).tolist() == [False] * 5 + [True]
    assert np.isfinite(gradients["logits"][:5]).all()


def test_a_traced_temperature_that_is_not_positive_gives_nan(implementation):
    fn = jax.jit(functools.partial(log_probs, implementation=implementation))
    results = fn(normal((3, 4)), np.arange(3), temperature=np.float32([1, 0, -1]))
    assert np.isnan(results).tolist() == [[False, True, True]] * 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(temperature=0), "temperature is 0.0. It must be positive"),
        (dict(temperature=np.ones((4, 8))), r"temperature has shape \(4, 8\).*\(4,\)"),
        (dict(labels=np.zeros((4, 8), int)), r"labels has shape \(4, 8\).*\(4,\)"),
        (dict(logits=1.0), "logits has shape .*last axis of classes"),
        (dict(softcap=0.0), "softcap is 0.0"),
    ],
)
def test_errors(arguments, message):
    with pytest.raises(ValueError, match=message):
        log_probs(**dict(logits=normal((4, 8)), labels=np.arange(4)) | arguments)
