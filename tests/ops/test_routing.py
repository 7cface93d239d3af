"""top_k_routing: real routers, each option, and logits that break a naive selection."""

import numpy as np
import pytest

from jaxfused import top_k_routing
from tests.ops.harness import check, coin_flips, integers, random_cotangent, run
from tests.support import assert_close, normal


def bias(experts):
    return normal(experts, seed=5, std=0.1)


ROUTERS = {
    "mixtral": (8, dict(k=2)),
    "gpt_oss": (128, dict(k=4)),
    "qwen3": (128, dict(k=8)),
    "qwen3.5": (512, dict(k=10)),
    "llama4": (16, dict(k=1, score="sigmoid", renormalize=False)),
    "deepseek_v2": (160, dict(k=6, renormalize=False, num_groups=8, top_groups=3, scale=16.0)),
    "deepseek_v3": (
        256,
        dict(k=8, score="sigmoid", selection_bias=bias(256), num_groups=8, top_groups=4, scale=2.5),
    ),
    "kimi_k2": (384, dict(k=8, score="sigmoid", selection_bias=bias(384), scale=2.827)),
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("router", ROUTERS)
def test_routers(router, dtype, implementation):
    experts, options = ROUTERS[router]
    check(top_k_routing, implementation, logits=normal((67, experts), dtype), **options)


@pytest.mark.parametrize(
    ("score", "renormalize"),
    [("sqrt_softplus", True), ("sqrt_softplus", False), ("identity", True)],
)
def test_the_scores_that_no_router_above_uses(score, renormalize, implementation):
    options = dict(k=3, score=score, renormalize=renormalize, scale=1.5)
    check(top_k_routing, implementation, logits=normal((9, 12), std=3), **options)


@pytest.mark.parametrize(
    "options",
    [
        dict(score="softmax", selection_bias=bias(30)),
        dict(score="sqrt_softplus", selection_bias=bias(30), num_groups=3, top_groups=2),
        dict(score="identity", selection_bias=bias(30) - 9, num_groups=5, top_groups=2),
        dict(score="sigmoid", num_groups=15, top_groups=2),
        dict(score="sigmoid", selection_bias=bias(30), num_groups=30, top_groups=5),
        dict(num_groups=3),
    ],
    ids=["bias", "odd_groups", "negative_scores", "k_fills_the_groups", "groups_of_1", "all_kept"],
)
def test_selection(options, implementation):
    check(top_k_routing, implementation, logits=normal((2, 9, 30), "float16"), k=4, **options)


@pytest.mark.parametrize(
    ("experts", "k", "dtype", "renormalize"),
    [
        (7, 7, "float32", True),
        (300, 100, "bfloat16", True),
        (32_768, 8, "bfloat16", True),
        (32_767, 40, "float32", False),
    ],
)
def test_large_k_and_many_experts(experts, k, dtype, renormalize, implementation):
    logits = normal((3, experts), dtype)
    logits[0, -1] = 6
    check(top_k_routing, implementation, logits=logits, k=k, renormalize=renormalize)


@pytest.mark.parametrize(
    ("row", "options", "indices", "weights"),
    [
        ([1, 3, 3, 3, 0], dict(k=2), [1, 2], [0.5, 0.5]),
        ([1, 1 + 2**-23], dict(k=1), [1], [1]),
        ([-np.inf, -np.inf, 5, -np.inf], dict(k=3), [2, 0, 1], [1, 0, 0]),
        ([-200] * 4, dict(k=2, score="sigmoid"), [0, 1], [0.5, 0.5]),
        ([-200] * 4, dict(k=2, score="sqrt_softplus"), [0, 1], [0.5, 0.5]),
        ([30, 50, 40, 0], dict(k=2, score="sigmoid"), [1, 2], [0.5, 0.5]),
        ([0] * 4, dict(k=2, renormalize=False), [0, 1], [0.25, 0.25]),
        ([2**20] * 4, dict(k=2, renormalize=False), [0, 1], [0.25, 0.25]),
    ],
    ids=[
        "ties",
        "one_ulp",
        "minus_infinity",
        "sigmoid_underflows",
        "softplus_underflows",
        "sigmoid_saturates",
        "not_renormalised",
        "large_equal_logits",
    ],
)
def test_known_rows(row, options, indices, weights, implementation):
    routing, _ = check(top_k_routing, implementation, logits=np.float32([row]), **options)
    assert_close(routing[0], [weights])
    assert routing[1].tolist() == [indices]


def test_two_equal_best_experts_both_count_for_their_group(implementation):
    logits, groups = np.float32([[2, 2, -9, 3, 0, -9]]), dict(num_groups=2, top_groups=1)
    options = dict(k=2, score="sigmoid", selection_bias=np.zeros(6, np.float32), **groups)
    (_, indices), _ = check(top_k_routing, implementation, logits=logits, **options)
    assert indices.tolist() == [[0, 1]]


def test_ties_at_the_cut(implementation):
    logits = np.round(4 * normal((67, 256))).astype("bfloat16")
    check(top_k_routing, implementation, logits=logits, k=8)


@pytest.mark.parametrize("router", ["mixtral", "gpt_oss", "deepseek_v2", "deepseek_v3", "kimi_k2"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_non_finite_logits_give_distinct_experts(router, dtype, implementation):
    experts, options = ROUTERS[router]
    k = options["k"]
    clean = normal((67, experts), dtype)
    specials = np.array([np.nan, -np.nan, np.inf, -np.inf], dtype)
    logits = clean.copy()
    logits[:4] = specials[:, None]
    logits[4:8, 1] = specials
    logits[8:20] = specials[integers((12, experts), 0, 4)]
    logits[20:24, 1:] = specials[:, None]

    cotangents = [random_cotangent((67, k))]
    outputs, gradients = run(top_k_routing, implementation, cotangents, logits=logits, **options)
    indices = np.sort(outputs[1])
    assert indices.min() >= 0
    assert indices.max() < experts
    assert np.diff(indices).all()
    assert (outputs[1][:4] == np.arange(k)).all() or "selection_bias" in options

    expected, expected_gradients = check(top_k_routing, implementation, logits=clean, **options)
    assert_close(outputs[0][24:], expected[0][24:])
    assert_close(gradients["logits"][24:], expected_gradients["logits"][24:])


def test_nan_ranks_last_among_biased_scores(implementation):
    experts, options = ROUTERS["kimi_k2"]
    logits = normal((67, experts))
    logits[:, ::2] = np.nan
    [_, indices], _ = run(top_k_routing, implementation, [logits[:, :8]], logits=logits, **options)
    assert (indices % 2 == 1).all()


@pytest.mark.parametrize(
    "options",
    [
        dict(),
        dict(renormalize=False),
        dict(score="sigmoid", selection_bias=bias(12), num_groups=3, top_groups=1, scale=2.5),
        dict(score="identity"),
    ],
    ids=["default", "not_renormalised", "biased_groups", "identity"],
)
def test_replayed_indices(options, implementation):
    indices = np.int32(
        [
            [11, 0, 5],
            [3, 3, 7],
            [4, 4, 4],
            [12, 2, 1],
            [-1, 6, 2**31 - 1],
            [13, 15, -(2**31)],
            [16, 9, 9],
        ]
    )
    logits = normal((7, 12), std=2)
    check(top_k_routing, implementation, logits=logits, k=3, indices=indices, **options)


@pytest.mark.parametrize(
    "options",
    [dict(), dict(score="sigmoid", renormalize=False), dict(indices=integers((2, 9, 3), 0, 12))],
    ids=["default", "sigmoid", "replayed"],
)
def test_padding_tokens(options, implementation):
    real = coin_flips((2, 9))
    logits = np.where(real[..., None], normal((2, 9, 12)), np.nan)
    cotangent = np.where(real[..., None], random_cotangent((2, 9, 3)), np.inf)
    arguments = dict(logits=logits, k=3, token_mask=real, cotangent=cotangent, **options)
    [weights, indices], gradients = check(top_k_routing, implementation, **arguments)
    assert not weights[~real].any()
    assert not gradients["logits"][~real].any()
    assert (indices[~real] == 12).all()


@pytest.mark.ragged
@pytest.mark.parametrize(
    "options",
    [
        dict(selection_bias=bias(30), num_groups=3, top_groups=2),
        dict(indices=integers((37, 3), -(10**6), 10**6) * coin_flips((37, 3))),
    ],
    ids=["groups", "wild_indices"],
)
def test_ragged_routing(options, kernel):
    arguments = dict(logits=normal((37, 30)), k=3, score="sigmoid", token_mask=coin_flips(37))
    check(top_k_routing, kernel, **arguments, **options)
