"""The loss head with hidden classes, weights of 0, and numbers near the ends of float32's range."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from jaxfused import linear_cross_entropy, linear_log_probs
from tests.dispatch.meshes import EXPLICIT, cpu_mesh
from tests.matrices.calls import head
from tests.ops.harness import check, run
from tests.support import assert_close, normal

LOG_2 = math.log(2)


def fresh(fn):
    """As `through`, this keeps a test from sharing a program that was traced with other chunks."""
    return lambda **arrays: fn(**arrays)


def one_feature(implementation, logits, x=(1,), dtype="float32", cotangent=1.0, **options):
    """The loss and the gradients for tokens of one feature, whose label is the first class."""
    arrays = dict(x=np.array(x, dtype)[:, None], kernel=np.array([logits], dtype))
    options = dict(labels=np.zeros(len(x), np.int32), reduction="sum") | options
    [loss], gradients = run(linear_cross_entropy, implementation, [cotangent], **arrays, **options)
    return loss, gradients


def with_hidden_classes(dtype="float32"):
    """Hidden are the kernels' whole first block, a few classes after it, and the last ones."""
    arguments = head((9,), 8, 603, dtype)
    classes = np.arange(603)
    hidden = (classes < 256) | (classes % 50 == 1) | (classes > 590)
    arguments["kernel"][:, 595:] = np.nan
    arguments["labels"] = classes[~hidden][::30][:9].astype(np.int32)
    return arguments | {"bias": np.where(hidden, -np.inf, normal(603)).astype(dtype)}, hidden


@pytest.mark.parametrize("options", [dict(softcap=5.0), dict(label_smoothing=0.1)], ids=str)
def test_a_hidden_class_changes_no_loss(options, implementation):
    bias = np.float32([0, 0, -np.inf])
    loss, gradients = one_feature(implementation, [-5, -5, 0], bias=bias, **options)
    assert_close(loss, LOG_2)
    assert gradients["kernel"][0, 2] == gradients["bias"][2] == 0


@pytest.mark.parametrize(
    ("op", "dtype", "options"),
    [
        (linear_cross_entropy, "float32", dict(label_smoothing=0.1, z_loss=0.01)),
        (linear_cross_entropy, "bfloat16", dict(softcap=3.0, label_smoothing=0.2, z_loss=0.01)),
        (linear_cross_entropy, "float16", dict(softcap=3.0, reduction="none")),
        (linear_log_probs, "float32", dict(softcap=3.0, temperature=np.float32([0.7]))),
        (linear_log_probs, "bfloat16", {}),
    ],
)
def test_hidden_classes_reach_no_result_and_no_gradient(op, dtype, options, implementation):
    arguments, hidden = with_hidden_classes(dtype)
    _, gradients = check(op, implementation, **arguments, **options)
    assert not gradients["kernel"][:, hidden].any()
    assert not gradients["bias"][hidden].any()


def test_a_hidden_label_is_impossible_and_gets_no_gradient(implementation):
    bias = np.float32([-np.inf, 0, 0])
    loss, gradients = one_feature(implementation, [1, 0, 0], bias=bias, softcap=5.0)
    assert loss == np.inf
    assert_close(gradients["bias"], [0, 0.5, 0.5])
    arguments, _ = with_hidden_classes()
    arguments["labels"][0] = 3
    (log_prob, *_), _ = check(linear_log_probs, implementation, **arguments)
    assert log_prob[0] == -np.inf


@pytest.mark.parametrize("implementation", ["xla", "interpret"])
def test_a_device_may_hold_only_hidden_classes(implementation):
    def loss(kernel, bias):
        options = dict(softcap=5.0, label_smoothing=0.2, implementation=implementation)
        return linear_cross_entropy(np.float32([[1]]), kernel, np.int32([0]), bias=bias, **options)

    arrays = np.float32([[0, 0, 9, 9]]), np.float32([0, 0, -np.inf, -np.inf])
    with jax.set_mesh(cpu_mesh(EXPLICIT, (1, 2))):
        arrays = jax.device_put(arrays, (P(None, "model"), P("model")))
        value, (dkernel, dbias) = jax.jit(jax.value_and_grad(loss, (0, 1)))(*arrays)
    assert_close(value, LOG_2)
    assert_close(dkernel, [[-0.4, 0.4, 0, 0]])
    assert_close(dbias, [-0.4, 0.4, 0, 0])


def test_the_gradient_of_a_weight_of_0_is_its_tokens_loss(implementation):
    _, gradients = one_feature(implementation, [0, 0], x=[1, 1], weights=np.float32([0, 1]))
    assert_close(gradients["weights"], [LOG_2, LOG_2])


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("tokens", [9, 37])
def test_weights_of_0_on_sound_and_unsound_tokens(reduction, tokens, implementation):
    arguments = head((tokens,), 8, 40)
    weights = np.where(np.arange(tokens) < 6, 0, 1 + normal(tokens) ** 2).astype(np.float32)
    arguments["x"][:3, 0] = np.nan, np.inf, 3e38
    arguments["labels"][3] = -100
    options = dict(weights=weights, reduction=reduction, z_loss=0.01, through=fresh)
    check(linear_cross_entropy, implementation, **arguments, **options)


def test_a_weight_of_0_hides_an_infinite_loss_and_a_nan_cotangent(implementation):
    options = dict(weights=np.float32([0, 1]), bias=np.float32([0, 0, -np.inf]), reduction="none")
    options |= dict(labels=np.int32([2, 0]), cotangent=[np.nan, 1])
    loss, gradients = one_feature(implementation, [0, 0, 0], x=[1, 1], **options)
    assert_close(loss, [0, LOG_2])
    assert_close(gradients["weights"], [0, LOG_2])
    assert_close(gradients["kernel"], [[-0.5, 0.5, 0]])


def test_a_weight_of_0_has_mixed_derivatives(implementation):
    """Learning to reweight examples differentiates a gradient at weights of 0."""

    def first_of_dkernel(weights):
        options = dict(weights=weights, reduction="sum", implementation=implementation)
        x, labels = np.float32([[2]]), np.int32([0])
        dkernel = jax.grad(lambda k: linear_cross_entropy(x, k, labels, **options))
        return dkernel(jnp.zeros((1, 2)))[0, 0]

    assert_close(jax.jit(jax.grad(first_of_dkernel))(np.float32([0])), [-1])


# The kernels guess a row's peak from its first classes, so these masses sum to 300 * exp(39).
FAR_ABOVE_THE_GUESS = [0] * 300 + [39] * 300


@pytest.mark.parametrize(
    ("x", "weight", "cotangent"), [(1, 1e-19, 1), (1, 1, 1e-19), (1, 1e-36, 1), (1, 1e30, 1)]
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_tiny_and_huge_factors_on_the_gradient(x, weight, cotangent, dtype, implementation):
    options = dict(weights=np.float32([weight]), cotangent=cotangent, bias=np.zeros(600, dtype))
    _, gradients = one_feature(implementation, FAR_ABOVE_THE_GUESS, [x], dtype, **options)
    factor = weight * cotangent
    assert_close(gradients["x"], [[39 * factor]], slack=2)
    assert_close(gradients["kernel"][0, 0], -factor, slack=2)
    assert_close(gradients["bias"][0], -factor, slack=2)


def test_a_tiny_feature_keeps_its_gradient(implementation):
    bias = np.float32(FAR_ABOVE_THE_GUESS)
    _, gradients = one_feature(implementation, [0] * 600, x=[1e-25], bias=bias)
    assert_close(gradients["kernel"][0, [0, 599]], [-1e-25, 1e-25 / 300], axis=())


@pytest.mark.usefixtures("small_chunks")
def test_tiny_weights_in_several_chunks_with_every_option(implementation):
    arguments = head((20,), 4, 600) | dict(bias=np.float32(FAR_ABOVE_THE_GUESS) * 0.9)
    options = dict(reduction="sum", label_smoothing=0.1, z_loss=0.01, softcap=100.0, through=fresh)
    weights = np.where(np.arange(20) % 2, 1e-25, 3e-25).astype(np.float32)
    check(linear_cross_entropy, implementation, **arguments, weights=weights, **options)


@pytest.mark.parametrize("weight", [1e-30, 1e38])
def test_a_mean_does_not_depend_on_the_size_of_its_weights(weight, implementation):
    options = dict(weights=np.float32([weight] * 4), reduction="mean", labels=np.int32([0, 1] * 2))
    loss, gradients = one_feature(implementation, [0, 8], x=[1] * 4, **options)
    assert_close(loss, 4 + math.log1p(math.exp(-8)))
    assert_close(gradients["kernel"], np.array([[-0.5, 0.5]]) * math.tanh(4))
    if weight < 1:  # Otherwise these underflow.
        assert_close(gradients["weights"], np.array([1, -1, 1, -1]) / weight)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_blocks_that_disagree_on_the_peak_are_rescaled(dtype, kernel):
    _, gradients = one_feature(kernel, [0] * 512 + [64] * 256 + [63] * 256, dtype=dtype)
    share = 1 / (256 * (1 + math.exp(-1)))
    expected = [share * math.exp(-64), share, share / math.e]
    assert_close(gradients["kernel"][0, [1, 512, 1023]], expected, axis=(), slack=2)
