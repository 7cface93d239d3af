"""Arguments as people write them, and what they are told when they get one wrong."""

import functools

import jax
import numpy as np
import pytest

import jaxfused
from jaxfused import (
    add_rms_norm,
    dispatch_plan,
    masked_softmax,
    rms_norm,
    routing_bitmatrix,
    softmax,
    top_k,
    top_k_routing,
)
from tests.ops import oracles
from tests.ops.calls import CALLS, cross_entropy
from tests.ops.harness import check, coin_flips, integers, oracle_of, split
from tests.support import IMPLEMENTATIONS, assert_close, normal

X = normal((4, 6))
LABELS = integers(4, 0, 6)
INDICES = integers((4, 2), 0, 6)


@pytest.mark.parametrize("name", CALLS)
def test_an_eager_call_on_64_bit_numpy(name):
    op, arguments = CALLS[name](X)
    expected, _ = oracle_of(op)(**arguments)
    wide = {
        key: array.astype({"f": "float64", "i": "int64", "b": "int64"}[array.dtype.kind])
        for key, array in split(arguments)[0].items()
    }
    outputs = op(**arguments | wide)
    for y, want in zip(jax.tree.leaves(outputs), expected, strict=True):
        assert isinstance(y, jax.Array)
        assert y.dtype == want.dtype
        assert_close(y, want.value)


@pytest.mark.parametrize(
    ("op", "arguments"),
    [
        (softmax, dict(x=X, axis=np.int64(-2), where=coin_flips(6).astype("int32") * 7)),
        (masked_softmax, dict(x=X, scale=1 / np.sqrt(6), softcap=3, local_window_size=np.int32(1))),
        (rms_norm, dict(x=X, scale=X[0], epsilon=np.float32(0.5), scale_offset=1)),
        (top_k, dict(operand=X, k=np.int64(2), axis=np.int32(-2))),
        (top_k_routing, dict(logits=X, k=np.int64(2), scale=2, token_mask=np.int32([1, 0, 2, 1]))),
        (cross_entropy, dict(logits=X, labels=LABELS, axis=np.int64(1), ignore_index=np.int64(1))),
        (dispatch_plan, dict(indices=INDICES.astype("int64"), num_experts=np.int64(6))),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_numpy_scalars_and_integer_masks(op, arguments, kernel):
    check(op, kernel, **arguments)


def test_integer_logits_become_float32():
    assert_close(softmax(LABELS), oracles.softmax(LABELS)[0][0].value)
    assert softmax(LABELS).dtype == np.float32


def test_results_have_named_fields():
    assert jaxfused.Routing._fields == ("weights", "indices")
    assert jaxfused.DispatchPlan._fields == ("group_sizes", "order", "inverse_order")
    assert type(jax.eval_shape(lambda: top_k_routing(X, 2))) is jaxfused.Routing
    assert type(jax.eval_shape(lambda: dispatch_plan(INDICES, 6))) is jaxfused.DispatchPlan


GOOD = {
    softmax: dict(x=X),
    masked_softmax: dict(x=X),
    rms_norm: dict(x=X),
    add_rms_norm: dict(x=X, residual=X),
    top_k: dict(operand=X, k=2),
    top_k_routing: dict(logits=X, k=2),
    cross_entropy: dict(logits=X, labels=LABELS),
    dispatch_plan: dict(indices=INDICES, num_experts=6),
    routing_bitmatrix: dict(indices=INDICES, num_experts=6),
}
# The message must name the first argument in each.
MISTAKES = [
    (softmax, TypeError, dict(x=[1.0, 2.0])),
    (softmax, ValueError, dict(axis=2)),
    (softmax, ValueError, dict(where=coin_flips(5))),
    (softmax, TypeError, dict(where=X)),
    (masked_softmax, TypeError, dict(mask=X)),
    (masked_softmax, ValueError, dict(mask=coin_flips(4))),
    (masked_softmax, ValueError, dict(bias=X.T)),
    (masked_softmax, TypeError, dict(bias=X > 0)),
    (masked_softmax, ValueError, dict(sinks=X[0])),
    (masked_softmax, ValueError, dict(scale=X[0])),
    (masked_softmax, ValueError, dict(softcap=0.0)),
    (masked_softmax, ValueError, dict(local_window_size=(1, 2, 3))),
    (masked_softmax, TypeError, dict(local_window_size=1.5)),
    (masked_softmax, ValueError, dict(is_causal=True, x=X[0])),
    (masked_softmax, ValueError, dict(x=1.0)),
    (rms_norm, ValueError, dict(scale=X[:, 0])),
    (rms_norm, ValueError, dict(axis=(1, -1))),
    (rms_norm, ValueError, dict(epsilon=-1e-6)),
    (rms_norm, TypeError, dict(epsilon="1e-6")),
    (rms_norm, TypeError, dict(dtype="int32")),
    (rms_norm, TypeError, dict(x=X.astype("complex64"))),
    (add_rms_norm, ValueError, dict(residual=X.T)),
    (add_rms_norm, TypeError, dict(residual=None)),
    (top_k, ValueError, dict(k=7)),
    (top_k, ValueError, dict(k=-1)),
    (top_k, TypeError, dict(k=2.0)),
    (top_k, ValueError, dict(axis=-3)),
    (top_k_routing, ValueError, dict(k=7)),
    (top_k_routing, ValueError, dict(k=3, num_groups=3, top_groups=1)),
    (top_k_routing, ValueError, dict(num_groups=4, top_groups=2)),
    (top_k_routing, ValueError, dict(num_groups=0)),
    (top_k_routing, ValueError, dict(top_groups=3, num_groups=2)),
    (top_k_routing, ValueError, dict(top_groups=0, num_groups=2)),
    (top_k_routing, ValueError, dict(score="tanh")),
    (top_k_routing, ValueError, dict(selection_bias=X[:, 0])),
    (top_k_routing, ValueError, dict(indices=INDICES[:, :1])),
    (top_k_routing, TypeError, dict(indices=X[:, :2])),
    (top_k_routing, ValueError, dict(token_mask=coin_flips(6))),
    (top_k_routing, ValueError, dict(logits=1.0)),
    (cross_entropy, TypeError, dict(labels=X[:, 0])),
    (cross_entropy, ValueError, dict(labels=LABELS[:3])),
    (cross_entropy, ValueError, dict(labels=integers(X.shape, 0, 2))),
    (cross_entropy, ValueError, dict(where=coin_flips((4, 5)))),
    (cross_entropy, ValueError, dict(label_smoothing=1.5)),
    (cross_entropy, ValueError, dict(softcap=-1.0)),
    (cross_entropy, TypeError, dict(ignore_index=0.5)),
    (dispatch_plan, TypeError, dict(indices=X)),
    (dispatch_plan, ValueError, dict(num_experts=0)),
    (dispatch_plan, ValueError, dict(num_experts=2**31)),
    (routing_bitmatrix, ValueError, dict(num_experts=2**31)),
    (routing_bitmatrix, TypeError, dict(indices=X)),
    (routing_bitmatrix, ValueError, dict(num_experts=-1)),
]


@pytest.mark.parametrize(
    ("op", "error", "wrong"),
    MISTAKES,
    ids=[f"{op.__name__}-{'-'.join(wrong)}" for op, _, wrong in MISTAKES],
)
def test_a_mistake_is_named_in_the_same_words_on_every_back_end(op, error, wrong):
    choices = [{"implementation": name} for name in IMPLEMENTATIONS if op is not routing_bitmatrix]
    messages = set()
    for choice in [{}, *choices]:
        with pytest.raises(error, match=rf"\b{next(iter(wrong))}\b") as raised:
            op(**GOOD[op] | wrong, **choice)
        messages.add(str(raised.value))
    assert len(messages) == 1


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "bool", "int32"])
@pytest.mark.parametrize(
    "loss",
    [
        functools.partial(cross_entropy, X),
        functools.partial(jaxfused.log_probs, X),
        functools.partial(jaxfused.linear_cross_entropy, X[:, :2], X[:2]),
        functools.partial(jaxfused.linear_log_probs, X[:, :2], X[:2]),
    ],
    ids=lambda loss: loss.func.__name__,
)
def test_soft_labels_are_pointed_to_a_loss_that_takes_them(loss, dtype):
    with pytest.raises((TypeError, ValueError), match=r"optax\.softmax_cross_entropy\b") as raised:
        loss(np.eye(*X.shape).astype(dtype))
    assert "astype" not in str(raised.value)


def test_a_float_mask_is_told_both_fixes():
    with pytest.raises(TypeError, match=r"mask > 0.*bias="):
        masked_softmax(X, X)


@pytest.mark.parametrize("op", [top_k, top_k_routing])
def test_a_traced_k_is_told_to_be_static(op):
    with pytest.raises(TypeError, match=r"\bk\b.*static"):
        jax.jit(op)(X, 2)


@pytest.mark.parametrize("op", [op for op in GOOD if op is not routing_bitmatrix])
def test_an_unknown_implementation_is_told_the_known_ones(op):
    with pytest.raises(ValueError, match=r"cuda.*xla.*pallas_triton"):
        op(**GOOD[op], implementation="cuda")


@pytest.mark.parametrize("name", ["softmax", "masked_softmax", "add_rms_norm"])
def test_a_donated_input(name, kernel):
    op, arguments = CALLS[name](normal((8, 32)))
    expected, _ = oracle_of(op)(**arguments)
    x = jax.device_put(arguments.pop("x").copy())
    outputs = jax.jit(lambda x: op(x, **arguments, implementation=kernel), donate_argnums=0)(x)
    for y, want in zip(jax.tree.leaves(outputs), expected, strict=True):
        assert_close(y, want.value)
