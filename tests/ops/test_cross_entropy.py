"""Cross-entropy with integer labels. Its non-finite rows are in test_softmax.py."""

import numpy as np
import optax
import pytest

from tests.ops.calls import cross_entropy
from tests.ops.harness import check, coin_flips, integers, random_cotangent, run
from tests.support import assert_close, normal

ROWS, CLASSES = SHAPE = (9, 45)
OPTIONS = dict(
    where=coin_flips(SHAPE), ignore_index=-100, label_smoothing=0.1, z_loss=0.01, softcap=3.0
)


def visible_labels(where):
    return np.argmax(where * np.random.default_rng(0).random(where.shape), -1).astype(np.int32)


@pytest.mark.parametrize("option", OPTIONS)
def test_each_option(option, implementation):
    labels = visible_labels(OPTIONS["where"])
    if option == "ignore_index":
        labels[::3] = -100
    logits = normal(SHAPE, std=3)
    check(cross_entropy, implementation, logits=logits, labels=labels, **{option: OPTIONS[option]})


def test_unsigned_labels_may_be_ignored_by_their_largest_value(implementation):
    labels, options = np.uint32([1, 2**32 - 1]), dict(implementation=implementation)
    losses = cross_entropy(np.zeros((2, 4), np.float32), labels, ignore_index=2**32 - 1, **options)
    assert_close(losses, [np.log(4), 0])


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [(SHAPE, "float32"), ((2, 3, 301), "float16"), ((4, 50_257), "bfloat16")],
    ids=str,
)
def test_every_option_together(shape, dtype, implementation):
    where = coin_flips(shape)
    labels = np.where(coin_flips(shape[:-1], heads=0.6), visible_labels(where), -100)
    logits = np.where(where, normal(shape, std=3), np.nan).astype(dtype)
    check(cross_entropy, implementation, logits=logits, labels=labels, **OPTIONS | {"where": where})


@pytest.mark.parametrize(
    ("shape", "axis", "labels_shape", "where_shape"),
    [
        ((4, 3, 10), -1, (4, 3), None),
        ((10, 4), 0, (4,), None),
        ((4, 10, 3), -2, (4, 3), (1, 10, 3)),
        ((4, 2, 5), (1, 2), (4,), None),
        ((6, 10), -1, (6,), (6,)),
    ],
    ids=str,
)
def test_parity_with_optax(shape, axis, labels_shape, where_shape, implementation):
    """Some labels are hidden here, and some whole rows."""
    arguments = dict(logits=normal(shape), labels=integers(labels_shape, 0, 10), axis=axis)
    if where_shape:
        arguments["where"] = coin_flips(where_shape, heads=0.6)
    cotangents = [random_cotangent(labels_shape)]
    [loss], gradients = run(cross_entropy, implementation, cotangents, **arguments)
    theirs = optax.softmax_cross_entropy_with_integer_labels
    [expected], expected_gradients = run(theirs, None, cotangents, **arguments)
    assert_close(loss, expected)
    assert_close(gradients["logits"], expected_gradients["logits"], axis=axis)


def test_each_row_takes_its_own_cotangent(implementation):
    logits, labels = np.zeros((3, 2), "float32"), np.zeros(3, "int32")
    _, gradients = check(
        cross_entropy, implementation, logits=logits, labels=labels, cotangent=[0, 1, -2]
    )
    assert_close(gradients["logits"], [[0, 0], [-0.5, 0.5], [1, -1]])


@pytest.mark.parametrize(("ignored", "width"), [(-100, 3), (0, 3), (-100, 40_000)])
def test_an_ignored_row_is_zero_whatever_it_holds(ignored, width, implementation):
    logits = normal((2, width))
    logits[1] = np.nan
    labels = np.int32([1, ignored])
    [loss], gradients = check(
        cross_entropy, implementation, logits=logits, labels=labels, ignore_index=ignored
    )
    assert loss[1] == 0
    assert not gradients["logits"][1].any()


def test_minus_infinity_is_not_multiplied_by_zero(implementation):
    logits = np.float32([[0, -np.inf, 0]] * 2)
    [loss], gradients = check(
        cross_entropy, implementation, logits=logits, labels=np.int32([0, 1]), cotangent=1
    )
    assert_close(loss, [np.log(2), np.inf])
    assert_close(gradients["logits"][0], [-0.5, 0, 0.5])


@pytest.mark.parametrize("width", [45, 40_000])
def test_a_label_out_of_range_spoils_its_row_alone(width, implementation):
    labels = np.int32([0, -1, -100, width, 2**31 - 1, -(2**31), width - 1])
    logits = np.zeros((7, width), "float32")
    [loss], gradients = run(cross_entropy, implementation, [[1] * 7], logits=logits, labels=labels)
    assert_close(loss, [np.log(width), *[np.nan] * 5, np.log(width)])
    one_hot = labels[[0, -1], None] == np.arange(width)
    assert_close(gradients["logits"][[0, -1]], 1 / width - one_hot)


def test_narrow_labels_do_not_wrap(implementation):
    """In uint8, -100 is 156 and 300 is 44."""
    logits, labels = normal((3, 300)), np.uint8([156, 255, 44])
    check(cross_entropy, implementation, logits=logits, labels=labels, ignore_index=-100)


def test_a_float16_loss_may_exceed_float16(implementation):
    logits = np.float16([[60_000, -60_000, 0]])
    [loss], _ = check(cross_entropy, implementation, logits=logits, labels=np.int32([1]))
    assert_close(loss, [120_000])
