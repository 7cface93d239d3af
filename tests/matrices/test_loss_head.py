"""`linear_cross_entropy` and `linear_log_probs` against float64."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfused
from jaxfused import linear_cross_entropy, linear_log_probs
from tests.matrices.calls import head
from tests.ops.harness import FLOATS, check, coin_flips, run
from tests.support import TRITON_BACKENDS, abstract_h100, assert_close, normal

each_head = pytest.mark.parametrize("op", [linear_cross_entropy, linear_log_probs])
TOKENS, CLASSES = (5, 13), 300
LOSS_OPTIONS = {
    "plain": {},
    "sum": dict(reduction="sum", bias=normal(CLASSES)),
    "none": dict(reduction="none", weights=normal(TOKENS)),
    "mask": dict(weights=coin_flips(TOKENS[1:]), ignore_index=7),
    "weights": dict(weights=1 + normal((5, 1)) ** 2),
    "smoothing": dict(label_smoothing=0.1, z_loss=1e-2),
    "only_smoothing": dict(label_smoothing=1.0, reduction="none"),
    "cap": dict(softcap=2.0),
    "all": dict(softcap=3.0, label_smoothing=0.2, z_loss=-0.05, bias=normal(CLASSES)),
}
LOG_PROB_OPTIONS = {
    "plain": {},
    "temperature": dict(temperature=0.7, ignore_index=7),
    "all": dict(temperature=0.5 + normal((5, 1)) ** 2, softcap=3.0, bias=normal(CLASSES)),
}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("options", LOSS_OPTIONS)
def test_the_loss(options, dtype, implementation):
    arguments = head(TOKENS, 24, CLASSES, dtype) | LOSS_OPTIONS[options]
    arguments["labels"][1, :4] = 7
    check(linear_cross_entropy, implementation, **arguments)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("options", LOG_PROB_OPTIONS)
def test_log_prob_entropy_and_logsumexp(options, dtype, implementation):
    arguments = head(TOKENS, 24, CLASSES, dtype) | LOG_PROB_OPTIONS[options]
    arguments["labels"][1, :4] = 7
    check(linear_log_probs, implementation, **arguments)


@pytest.mark.ragged
@each_head
@pytest.mark.parametrize(
    "shape",
    [((), 1, 1), ((1,), 3, 2), ((130,), 72, 1001), ((3,), 133, 264), ((0, 2), 8, 5), ((3,), 0, 5)],
    ids=str,
)
def test_shapes_with_a_tied_kernel(op, shape, implementation):
    arguments = head(*shape, "bfloat16")
    arguments["kernel"] = arguments["kernel"].T
    implementation = None if 0 in (*shape[0], shape[1]) else implementation
    check(op, implementation, **arguments, transpose_kernel=True)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(
    ("op", "options"),
    [
        (linear_cross_entropy, {}),
        (linear_cross_entropy, dict(reduction="none", label_smoothing=0.1)),
        (linear_log_probs, dict(temperature=np.float32([0.8]))),
    ],
)
@pytest.mark.parametrize("tokens", [48, 53])
def test_several_chunks(op, options, tokens, implementation):
    arguments = head((tokens,), 8, 41) | options
    check(op, implementation, through=lambda fn: fn, bias=normal(41), **arguments)


@pytest.mark.usefixtures("small_chunks")
@each_head
@pytest.mark.parametrize("tokens", [9, 90])
def test_a_float32_kernel_beside_bfloat16_tokens(op, tokens, implementation):
    arguments = head((tokens,))
    arguments["x"] = arguments["x"].astype("bfloat16")
    _, gradients = check(op, implementation, **arguments)
    dkernel = gradients["kernel"]
    assert dkernel.dtype == np.float32
    assert (dkernel != dkernel.astype("bfloat16")).mean() > 0.9


@each_head
def test_ignored_tokens_may_hold_anything(op, implementation):
    arguments = head()
    arguments["x"][:3], arguments["labels"][:3] = np.nan, -100
    bias = np.full(300, 200, np.float32)
    outputs, gradients = run(
        op, implementation, _ones(op), **arguments, bias=bias, ignore_index=-100
    )
    assert all(np.isfinite(a).all() for a in (*outputs, *gradients.values()))
    assert not gradients["x"][:3].any()


def _ones(op):
    return [1.0] if op is linear_cross_entropy else [np.ones(37)] * 3


def test_a_token_of_weight_0_is_ignored_and_none_left_gives_0(implementation):
    arguments = head()
    arguments["x"][0], arguments["labels"][1] = np.inf, 10**6
    check(linear_cross_entropy, implementation, **arguments, weights=np.arange(37) > 1)
    [loss], gradients = check(
        linear_cross_entropy, implementation, **arguments, weights=np.zeros(37, bool)
    )
    assert loss == 0
    assert not gradients["kernel"].any()


@pytest.mark.parametrize("label", [-1, 300, 303])
def test_a_label_that_is_no_class_gives_nan_for_its_token(label, implementation):
    arguments = head()
    arguments["labels"][2] = label
    losses = linear_cross_entropy(**arguments, reduction="none", implementation=implementation)
    log_prob, entropy, _ = linear_log_probs(**arguments, implementation=implementation)
    assert np.flatnonzero(np.isnan(losses)) == np.flatnonzero(np.isnan(log_prob)) == [2]
    assert np.isfinite(entropy).all()


@each_head
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_logits_far_from_those_of_the_first_block(op, dtype, implementation):
    """The kernels guess a row's peak from the first classes."""
    arguments = head((40,), 16, 1100, dtype)
    arguments["x"][::2] *= 16
    arguments["kernel"][:, 600:] *= 4
    bias = np.where(np.arange(1100) < 256, -np.inf, 0).astype(np.float32)
    check(op, implementation, **arguments)
    check(op, implementation, **arguments | {"labels": arguments["labels"].clip(256)}, bias=bias)


def _summed(implementation, x, kernel, dtype="float32", **options):
    arrays = dict(x=np.array(x, dtype), kernel=np.array(kernel, dtype))
    options = dict(labels=np.zeros(len(x), np.int32), reduction="sum") | options
    cotangent = options.pop("cotangent", 1.0)
    [loss], gradients = run(linear_cross_entropy, implementation, [cotangent], **arrays, **options)
    return loss, gradients["kernel"]


def test_each_token_has_its_own_cotangent(implementation):
    options = dict(labels=np.int32([0, 1]), reduction="none", cotangent=[0, 3])
    assert _summed(implementation, [[1], [2]], [[0, 0]], **options)[1].tolist() == [[3, -3]]


@pytest.mark.usefixtures("small_chunks")
def test_the_gradient_is_rounded_once(implementation):
    """Past 256 times a chunk's share, a bfloat16 sum would stop growing."""
    x, options = np.ones((8192, 1)), dict(through=lambda fn: fn)
    _, dkernel = _summed(implementation, x, [[0, 0]], "bfloat16", **options)
    assert dkernel.tolist() == [[-4096, 4096]]


@pytest.mark.parametrize(
    ("logits", "options", "loss", "gradient"),
    [
        ([2**30] * 3, {}, math.log(3), [-2 / 3, 1 / 3, 1 / 3]),
        ([0, 200], {}, 200, [-1, 1]),
        ([10, 0], dict(softcap=2.0), 0.126950, [-2.165e-5, 0.119222]),
        ([20, 0], {}, math.exp(-20), [-math.exp(-20), math.exp(-20)]),
    ],
)
@pytest.mark.parametrize("tokens", [1, 32])
@pytest.mark.usefixtures("small_chunks")
def test_hard_rows(logits, options, loss, gradient, tokens, implementation):
    found, dkernel = _summed(implementation, [[1]] * tokens, [logits], **options)
    assert_close(found / tokens, loss, tolerance=1e-4)
    assert_close(dkernel / tokens, [gradient], tolerance=1e-4)


@pytest.mark.usefixtures("small_chunks")
def test_small_float16_gradients_survive_loss_scaling(implementation):
    arguments = head((200,), 8, 2000, "float16") | dict(weights=np.float32([2**-20]))
    check(linear_cross_entropy, implementation, **arguments, reduction="sum", cotangent=2.0**20)


@each_head
def test_memory_does_not_grow_with_the_tokens(op):
    def temporary(tokens):
        x, kernel = (jax.ShapeDtypeStruct(s, "float32") for s in ((tokens, 16), (16, 32_768)))
        loss = jax.grad(lambda *a: sum(map(jnp.sum, jax.tree.leaves(op(*a)))), (0, 1))
        lowered = jax.jit(loss).lower(x, kernel, jax.ShapeDtypeStruct((tokens,), "int32"))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert temporary(131_072) - temporary(16_384) < 16_384 * 32_768 * 4 / 20


@pytest.mark.parametrize(
    ("op", "tokens", "reduction", "products"),
    [
        (linear_cross_entropy, 200, dict(reduction="mean"), 3),
        (linear_cross_entropy, 20, dict(reduction="mean"), 3),
        (linear_log_probs, 200, {}, 4),
    ],
)
def test_how_many_products_a_gradient_takes(op, tokens, reduction, products, small_chunks):
    x, kernel, labels = jax.device_put(
        list(head((tokens,), 32, 512).values()), jax.devices("cpu")[0]
    )

    def loss(x, kernel, labels):
        return sum((a * a).sum() for a in jax.tree.leaves(op(x, kernel, labels, **reduction)))

    def count(fn):
        return jax.jit(fn).lower(x, kernel, labels).compile().as_text().count(" dot(")

    copies = 1 if tokens < 64 else 2  # The first of several chunks comes before the loop.
    assert count(loss) == copies
    assert copies * 3 <= count(jax.value_and_grad(loss, (0, 1))) <= copies * products


def test_a_scan_over_short_sequences_keeps_no_gradient_for_each():
    def temporary(steps):
        def loss(kernel, x, labels):
            return jax.lax.map(
                lambda a: linear_cross_entropy(a[0], kernel, a[1]), (x, labels)
            ).sum()

        arrays = normal((16, 32_768)), normal((steps, 512, 16)), np.zeros((steps, 512), np.int32)
        return jax.jit(jax.grad(loss)).lower(*arrays).compile().memory_analysis().temp_size_in_bytes

    assert temporary(64) - temporary(2) < 4 * 16 * 32_768 * 4


def test_a_frozen_kernel_gets_no_gradient():
    x, kernel, labels = head((200,), 32, 512).values()
    text = jax.jit(jax.grad(jaxfused.linear_cross_entropy)).lower(x, kernel, labels).as_text()
    assert "-> tensor<32x512xf32>" not in "".join(
        t for t in text.splitlines() if "dot_general" in t
    )


@pytest.mark.parametrize("backend", TRITON_BACKENDS)
def test_both_passes_of_a_lone_chunk_call_the_same_kernel(backend):
    """XLA merges two calls only if even their source locations agree."""
    step = jax.value_and_grad(functools.partial(linear_cross_entropy, implementation=backend))
    with abstract_h100():
        lowered = jax.jit(step).trace(*head().values()).lower(lowering_platforms=("cuda",))
    calls = re.findall(r"custom_call @\S*triton.*", lowered.as_text())
    distinct = {re.sub(r"%[\w#]+", "", call) for call in calls}
    assert len(distinct) == 3  # The guess, the statistics and the rescaling.
