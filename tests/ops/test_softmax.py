"""softmax and log_softmax over any axes and masks, and the faults that the family shares."""

import numpy as np
import pytest

from jaxfused import log_softmax, softmax
from tests.ops import oracles
from tests.ops.calls import check_call
from tests.ops.harness import check, coin_flips, random_cotangent, run
from tests.support import assert_close, normal

both = pytest.mark.parametrize("op", [softmax, log_softmax])
FAMILY = ["softmax", "log_softmax", "masked_softmax", "cross_entropy"]
WIDE = 100_000


@pytest.mark.parametrize(
    ("op", "shape", "axis", "dtype"),
    [
        (softmax, (37, 20), 0, "float32"),
        (softmax, (2, 5, 6, 7), (1, 2), "float16"),
        (softmax, (5, 6), None, "float32"),
        (softmax, (2, 9001, 3), 1, "float32"),
        (log_softmax, (3, 50, 9), -2, "bfloat16"),
        (log_softmax, (3, 5, 6), (-1, 1), "float32"),
        (log_softmax, (9001, 3), 0, "float32"),
    ],
)
def test_axes(op, shape, axis, dtype, implementation):
    check(op, implementation, x=normal(shape, dtype, std=2), axis=axis)


@both
def test_scattered_axes(op):
    check(op, None, x=normal((3, 4, 5), "bfloat16"), axis=(0, 2), where=coin_flips((4, 5)))


@pytest.mark.parametrize(
    ("op", "shape", "where_shape", "axis", "dtype"),
    [
        (softmax, (2, 3, 5, 21), (21,), -1, "bfloat16"),
        (softmax, (2, 3, 5, 4), (3, 1, 4), (1, 2), "float32"),
        (softmax, (2, 40_001), (40_001,), -1, "float32"),
        (log_softmax, (2, 3, 5, 21), (2, 1, 5, 1), -1, "float32"),
        (log_softmax, (3, 21, 5), (3, 21, 1), 1, "float16"),
    ],
)
def test_where(op, shape, where_shape, axis, dtype, implementation):
    x = normal(shape, dtype, std=2)
    check(op, implementation, x=x, axis=axis, where=coin_flips(where_shape))


@pytest.mark.parametrize(("op", "hidden"), [(softmax, 0), (log_softmax, -np.inf)])
@pytest.mark.parametrize("width", [3, WIDE])
def test_nothing_visible(op, hidden, width, implementation):
    x = normal((1, width))
    [y], gradients = check(op, implementation, x=x, where=np.zeros(x.shape, bool))
    assert (y == hidden).all()
    assert not gradients["x"].any()


@both
@pytest.mark.parametrize("width", [3, WIDE])
@pytest.mark.parametrize("held", [np.nan, np.inf, 1000])
def test_hidden_values_do_not_leak(op, width, held, implementation):
    where = np.arange(width)[None] != 1
    x = np.where(where, 0, held).astype(np.float32)
    cotangent = np.where(where, random_cotangent(x.shape), np.inf)
    _, gradients = check(op, implementation, x=x, where=where, cotangent=cotangent)
    assert gradients["x"][0, 1] == 0


def unmasked(name):
    return {"mask": None} if name == "masked_softmax" else {}


def with_non_finite_rows(width):
    x = normal((6, width))
    x[1, -1], x[2, 1], x[3], x[4, ::2] = np.nan, np.inf, -np.inf, -np.inf
    return x


def with_one_finite_logit(width):
    x = np.full((6, width), -np.inf, np.float32)
    finite = np.linspace(0, width - 1, 6).astype(np.int32)
    x[np.arange(6), finite] = normal(6, std=100)
    return x, finite


@pytest.mark.parametrize("name", FAMILY)
def test_non_finite_rows(name, implementation):
    labels = {"labels": np.full(6, 3, np.int32)} if name == "cross_entropy" else {}
    [y], _ = check_call(name, implementation, with_non_finite_rows(37), **unmasked(name), **labels)
    assert np.isnan(y).reshape(6, -1).all(-1).tolist() == [False, True, True, True, False, False]


@pytest.mark.ragged
@both
def test_non_finite_wide_rows(op, wide_implementation):
    check(op, wide_implementation, x=with_non_finite_rows(WIDE))


@both
def test_chunks_of_minus_infinity(op, wide_implementation):
    x, finite = with_one_finite_logit(WIDE)
    [y], _ = check(op, wide_implementation, x=x)
    assert_close(y[np.arange(6), finite], np.full(6, float(op is softmax)), size=1)


@pytest.mark.parametrize("name", ["masked_softmax", "cross_entropy"])
def test_wide_rows_of_the_other_ops(name, implementation):
    x, finite = with_one_finite_logit(WIDE)
    options = unmasked(name) or {"labels": finite}
    check_call(name, implementation, x, **options)
    check_call(name, implementation, with_non_finite_rows(WIDE), **options)
    check_call(name, implementation, far_from_zero(WIDE), **options)


def far_from_zero(width):
    """Multiples of 1/8 near 2^20: exact in float32, but with no bits to spare for a log."""
    shifts = np.resize([2**20, -(2**20)], (6, 1))
    return (np.round(8 * normal((6, width))) / 8 + shifts).astype(np.float32)


@pytest.mark.parametrize("name", FAMILY)
def test_a_shift_of_the_row_changes_nothing(name, implementation):
    check_call(name, implementation, far_from_zero(37), **unmasked(name))


@both
def test_a_shift_of_a_wide_row_changes_nothing(op, wide_implementation):
    check(op, wide_implementation, x=far_from_zero(WIDE))


@pytest.mark.parametrize("name", [*FAMILY, "top_k_routing"])
def test_confident_rows_keep_their_relative_accuracy(name, implementation):
    """The winner's probability rounds to 1 in bfloat16, where 1 - p would be 0."""
    x = np.array([[7, 0, -1], [8, 1, 0.5]], "bfloat16")
    options = {"labels": np.zeros(2, np.int32)} if name == "cross_entropy" else unmasked(name)
    cotangent = {"cross_entropy": [1, -2], "top_k_routing": [2, -1], "log_softmax": [1, 0, 0]}
    cotangent = np.array(cotangent.get(name, [2, -1, 0.5]))
    outputs, gradients = check_call(name, implementation, x, cotangent=cotangent, **options)

    width = 2 if name == "top_k_routing" else 3
    log_p = oracles.log_probabilities(oracles.f64(x[:, :width]), -1, True)
    p = np.exp(log_p)
    if name == "cross_entropy":
        y, dx = -log_p[:, 0], (p - [1, 0, 0]) * cotangent[:, None]
    elif name == "log_softmax":
        y, dx = log_p, cotangent - p
    else:
        y, dx = p, p * (cotangent - (p * cotangent).sum(-1, keepdims=True))
    [gradient] = gradients.values()
    assert_close(outputs[0], y, axis=(), tolerance=2**-7)
    assert_close(gradient[:, :width], dx, slack=4)


@pytest.mark.parametrize(("op", "width"), [(softmax, 1000), (softmax, 32_768), (log_softmax, 1000)])
def test_approximate_is_within_1e_5_of_each_probability(op, width, implementation):
    check_approximate(op, width, implementation)


@pytest.mark.gpu
@both
def test_approximate_over_a_vocabulary(op, wide_implementation):
    check_approximate(op, 128_256, wide_implementation)


def check_approximate(op, width, implementation):
    # Steps of 2^-10 subtract exactly, so the error left is the exponential's and the sum's.
    x = np.round(np.random.default_rng(0).uniform(-30, 30, (3, width)) * 1024) / 1024
    cotangent = random_cotangent(x.shape)
    [y], gradients = run(op, implementation, [cotangent], x=x.astype("float32"), approximate=True)
    [expected], backward = getattr(oracles, op.__name__)(x)
    dx = backward(cotangent)["x"]
    assert_close(y, expected.value, axis=(), size=expected.size, tolerance=1e-5)
    assert_close(gradients["x"], dx.value, size=dx.size, slack=2)
