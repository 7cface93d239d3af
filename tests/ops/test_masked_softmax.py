"""Attention's softmax: each option alone and together, with all of its gradients."""

import itertools

import numpy as np
import pytest

from jaxfused import masked_softmax
from tests.ops.harness import check, coin_flips, integers
from tests.support import assert_close, normal

B, H, Q, K = SHAPE = (2, 3, 19, 37)

OPTIONS = {
    "mask": dict(mask=coin_flips((B, 1, Q, K))),
    "bias": dict(bias=normal((1, H, Q, K), seed=1)),
    "scale": dict(scale=0.3),
    "traced_scale": dict(scale=np.array(-0.7, np.float32)),
    "softcap": dict(softcap=2.5),
    "causal": dict(is_causal=True),
    "window": dict(local_window_size=(5, 2)),
    "sinks": dict(sinks=normal((H, 1), seed=2, std=3)),
}
EVERYTHING = "mask+bias+traced_scale+softcap+causal+window+sinks"


def options(names):
    return {key: value for name in names.split("+") for key, value in OPTIONS[name].items()}


@pytest.mark.parametrize(
    ("names", "dtype"),
    [
        *((name, "float32") for name in OPTIONS),
        ("scale+softcap+bias", "float32"),
        ("scale+causal+window+sinks", "bfloat16"),
        ("mask+bias+traced_scale", "float16"),
        (EVERYTHING, "float32"),
    ],
)
def test_options(names, dtype, implementation):
    check(masked_softmax, implementation, x=normal(SHAPE, dtype, std=3), **options(names))


@pytest.mark.parametrize("names", ["mask+bias", EVERYTHING])
def test_a_narrower_result(names, implementation):
    check(masked_softmax, implementation, x=normal(SHAPE), dtype="bfloat16", **options(names))


@pytest.mark.ragged
@pytest.mark.parametrize("names", ["scale+causal", EVERYTHING])
def test_ragged_attention(names, kernel):
    check(masked_softmax, kernel, x=normal(SHAPE, "bfloat16", std=3), **options(names))


@pytest.mark.parametrize(
    ("axes", "heads"),
    [("...K", 2), ("..QK", 3), ("BH..", 3), *itertools.product(["B..K", "B.QK", ".HQK"], [2, 3])],
)
def test_broadcast_shapes(axes, heads, implementation):
    x = normal((2, heads, 5, 9))
    shape = tuple(1 if letter == "." else n for letter, n in zip(axes, x.shape, strict=True))
    shape = shape[{"...K": 3, "..QK": 2}.get(axes, 0) :]
    check(masked_softmax, implementation, x=x, mask=coin_flips(shape), bias=normal(shape, seed=1))


@pytest.mark.parametrize("shape", [(), (B, 1, Q)], ids=str)
def test_sink_shapes(shape, implementation):
    check(masked_softmax, implementation, x=normal(SHAPE), sinks=normal(shape, seed=1, std=3))


@pytest.mark.parametrize(
    ("shape", "band"),
    [
        ((2, 40, 7), dict(is_causal=True)),
        ((2, 1, 40), dict(is_causal=True)),
        ((130, 130), dict(is_causal=True, local_window_size=(17, 0))),
        ((70, 200), dict(local_window_size=33)),
        ((40, 7), dict(local_window_size=(0, 0))),
        ((9, 9), dict(local_window_size=(2, 2**31 - 1))),
    ],
    ids=str,
)
def test_entries_outside_the_band_are_zero_whatever_they_hold(shape, band, implementation):
    x = normal(shape)
    [y], _ = check(masked_softmax, implementation, x=x, **band)
    hidden = y == 0
    cotangent = np.where(hidden, np.inf, integers(shape, -3, 4))
    x[hidden] = np.nan
    [y], gradients = check(masked_softmax, implementation, x=x, cotangent=cotangent, **band)
    assert not y[hidden].any()
    assert not gradients["x"][hidden].any()


def test_every_option_on_wide_rows(implementation):
    shape = (2, 3, 40_001)
    check(
        masked_softmax,
        implementation,
        x=normal(shape, std=3),
        mask=coin_flips(shape[-1:]),
        bias=normal(shape[1:], seed=1),
        sinks=normal((2, 1), seed=2) + 10,
        local_window_size=(1, 30_000),
        **options("traced_scale+softcap"),
    )


@pytest.mark.parametrize("dtype", ["int32", "uint8"])
def test_any_non_zero_integer_is_visible(dtype, implementation):
    mask = np.array([0, 1, 2, 256, -1, 0, -(2**31)]).astype(dtype)
    check(masked_softmax, implementation, x=normal((3, 7)), mask=mask)


def test_hidden_values_do_not_leak(implementation):
    x, mask = np.array([0, np.nan, 0], "float32"), np.array([True, False, True])
    [y], gradients = check(masked_softmax, implementation, x=x, mask=mask, cotangent=[1, np.inf, 3])
    assert_close(y, [0.5, 0, 0.5])
    assert_close(gradients["x"], [-0.5, 0, 0.5])


@pytest.mark.parametrize("hidden_by", ["mask", "bias"])
def test_hidden_values_reach_no_gradient(hidden_by, implementation):
    arguments = options(EVERYTHING)
    if hidden_by == "bias":
        arguments["bias"] = np.where(coin_flips((1, H, Q, K)), arguments["bias"], -np.inf)
    hidden = np.broadcast_to(~arguments["mask"] | np.isinf(arguments["bias"]), SHAPE)
    x = np.where(hidden, np.resize(np.float32([np.nan, np.inf, -np.inf]), SHAPE), normal(SHAPE))
    cotangent = np.where(hidden, np.inf, integers(SHAPE, -3, 4))
    [y], gradients = check(masked_softmax, implementation, x=x, cotangent=cotangent, **arguments)
    assert not y[hidden].any()
    assert not gradients["x"][hidden].any()


@pytest.mark.parametrize(
    "hiding",
    [
        dict(mask=np.zeros((B, 1, Q, K), bool)),
        dict(bias=np.full((1, H, Q, K), -np.inf, "float32")),
        {**options(EVERYTHING), "mask": np.zeros((B, 1, Q, K), bool)},
    ],
    ids=["mask", "bias", "with_sinks"],
)
def test_nothing_visible(hiding, implementation):
    [y], gradients = check(masked_softmax, implementation, x=normal(SHAPE), **hiding)
    assert not y.any()
    assert not any(gradient.any() for gradient in gradients.values())


def test_the_maximum_is_taken_after_the_bias(implementation):
    x, bias = np.float32([[0, 1000, 0], [0, -10_000, 0]])
    [y], _ = check(masked_softmax, implementation, x=x, bias=bias)
    assert_close(y, [0.5, 0, 0.5])


@pytest.mark.parametrize("sink", [1000, -1000, -np.inf])
def test_extreme_sinks(sink, implementation):
    sinks = np.full((H, 1), sink, "float32")
    check(masked_softmax, implementation, x=normal(SHAPE), sinks=sinks)


def test_float16_scores_may_overflow_once_scaled(implementation):
    x = np.float16([[60_000, 60_000, 0], [-60_000, -59_968, -60_000]])
    check(masked_softmax, implementation, x=x, scale=4.0, bias=np.float16([1, 0, 0]))
