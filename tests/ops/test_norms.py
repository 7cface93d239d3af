"""rms_norm and layer_norm, with and without the residual."""

import numpy as np
import pytest

from jaxfused import add_rms_norm, layer_norm, rms_norm
from tests.ops import norm_oracles as oracles
from tests.ops.calls import CALLS, check_call
from tests.ops.harness import assert_same_bits, check, random_cotangent, run
from tests.support import ON_GPU, assert_close, normal

both = pytest.mark.parametrize("name", ["rms_norm", "add_rms_norm"])
centring = pytest.mark.parametrize("name", ["layer_norm", "add_layer_norm"])


def alone(name, x):
    """A residual of zeros, so that both ops normalise `x` itself."""
    return {"residual": np.zeros_like(x)} if name.startswith("add") else {}


@both
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("float32", dict(scale=None, epsilon=0.5)),
        ("bfloat16", dict(scale=normal(40), scale_offset=1.0)),
        ("float32", dict(dtype="float16")),
    ],
    ids=["no_scale", "offset_float32_scale", "narrower_result"],
)
def test_options(name, dtype, options, implementation):
    check_call(name, implementation, normal((7, 40), dtype), **options)


@pytest.mark.parametrize(
    ("name", "shape", "axis", "dtype"),
    [
        ("rms_norm", (37, 20), 0, "float32"),
        ("rms_norm", (2, 5, 6, 7), (1, 2), "float32"),
        ("rms_norm", (3, 5, 6), (-2, -1), "bfloat16"),
        ("rms_norm", (2, 9001, 3), 1, "float32"),
        ("add_rms_norm", (3, 50, 9), -2, "float16"),
    ],
    ids=str,
)
def test_axes(name, shape, axis, dtype, implementation):
    scale = normal([shape[i] for i in np.atleast_1d(axis)], seed=1)
    check_call(name, implementation, normal(shape, dtype), axis=axis, scale=scale)


@both
def test_scattered_axes(name):
    check_call(name, None, normal((3, 4, 5)), axis=(0, 2), scale=normal((3, 5), seed=1))


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_a_float32_residual_beside_bfloat16(dtype, implementation):
    x, residual = normal((7, 40), "bfloat16"), normal((7, 40), seed=1)
    check_call("add_rms_norm", implementation, x, residual=residual, dtype=dtype)


def test_the_sum_is_rounded_before_it_is_normalised(kernel):
    x, residual = normal((7, 40), "bfloat16"), normal((7, 40), "bfloat16", seed=1)
    cotangents = [random_cotangent(x.shape)] * 2
    [y, total], _ = run(add_rms_norm, kernel, cotangents, x=x, residual=residual, dtype="float32")
    assert_same_bits(total, x + residual)
    assert_close(y, oracles.rms_norm(x + residual)[0][0].value)


@pytest.mark.ragged
def test_wide_rows_with_every_option(wide_implementation):
    x, scale = normal((5, 16_392), "bfloat16"), normal(16_392, seed=1)
    options = dict(scale_offset=1.0, epsilon=0.5, dtype="float32")
    check(rms_norm, wide_implementation, x=x, scale=scale, **options)
    check(rms_norm, wide_implementation, x=x)


@both
@pytest.mark.parametrize("value", [2, 300, 60_000])
def test_constant_float16_rows(name, value, implementation):
    """Padding in the mean would lower it, and 300 squared overflows float16."""
    x = np.full((3, 769), value, "float16")
    [y, *_], _ = check_call(name, implementation, x, scale=None, **alone(name, x))
    assert (y == 1).all()


def test_constant_wide_float16_rows(wide_implementation):
    x = np.float16([[2], [300], [60_000]]).repeat(20_008, axis=1)
    [y], _ = check(rms_norm, wide_implementation, x=x)
    assert (y == 1).all()


@both
def test_zero_and_non_finite_rows_stay_in_their_rows(name, implementation):
    x = normal((7, 40))
    x[1], x[3, 5], x[5, -1] = 0, np.nan, np.inf
    [y, *_], _ = check_call(name, implementation, x, scale=None, epsilon=0.5, **alone(name, x))
    assert np.isfinite(y).all(-1).tolist() == [True, True, True, False, True, False, True]


@both
def test_the_scale_gradient_is_summed_in_float32(name, implementation):
    x = np.ones((4096, 8), "bfloat16")
    _, gradients = check_call(name, implementation, x, scale=x[0], cotangent=1, **alone(name, x))
    assert (gradients["scale"] == 4096).all()


def test_a_small_scale_is_offset_in_float32(implementation):
    x, scale = normal((7, 40), "bfloat16"), normal(40, "bfloat16", seed=1, std=0.01)
    check(rms_norm, implementation, x=x, scale=scale, scale_offset=1.0, dtype="float32")


def test_a_float32_scale_gets_a_float32_accurate_gradient(implementation):
    x, scale = normal((7, 40), "bfloat16"), normal(40, seed=1)
    cotangent = random_cotangent(x.shape)
    _, gradients = run(rms_norm, implementation, [cotangent], x=x, scale=scale)
    assert_close(gradients["scale"], oracles.rms_norm(x, scale)[1](cotangent)["scale"].value)


@both
def test_the_scale_gradient_repeats_bit_for_bit(name, implementation):
    x = normal((3001 if ON_GPU else 301, 200))
    _, first = check_call(name, implementation, x)
    op, arguments = CALLS[name](x)
    cotangents = [random_cotangent(x.shape)] * (2 if op is add_rms_norm else 1)
    for _ in range(50 if ON_GPU else 2):
        _, again = run(op, implementation, cotangents, **arguments)
        assert_same_bits(again["scale"], first["scale"])


@centring
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("float32", dict(scale=None, epsilon=0.5, dtype="float16")),
        ("bfloat16", dict(scale=normal(40), scale_offset=1.0, bias=None)),
    ],
    ids=["bias_alone", "scale_alone"],
)
def test_layer_norm_options(name, dtype, options, implementation):
    check_call(name, implementation, normal((7, 40), dtype) + np.array(3, dtype), **options)


@pytest.mark.parametrize(("shape", "axis"), [((2, 5, 6, 7), (1, 2)), ((2, 9001, 3), 1)], ids=str)
def test_layer_norm_axes(shape, axis, implementation):
    scale, bias = (normal([shape[i] for i in np.atleast_1d(axis)], seed=seed) for seed in (1, 2))
    check(layer_norm, implementation, x=normal(shape), scale=scale, bias=bias, axis=axis)


def test_a_large_mean_does_not_cancel_the_variance(implementation):
    [y], _ = check(layer_norm, implementation, x=np.float32(10_000 + np.arange(4)))
    np.testing.assert_allclose(y, [-1.3416, -0.4472, 0.4472, 1.3416], atol=1e-4)


@pytest.mark.ragged
@centring
def test_padding_is_no_part_of_the_variance(name, implementation):
    check_call(name, implementation, 10_000 + normal((3, 769)))


@pytest.mark.ragged
def test_padding_is_no_part_of_the_variance_of_a_wide_row(wide_implementation):
    check_call("layer_norm", wide_implementation, 10_000 + normal((3, 40_003)))


def test_rows_that_only_fill_a_tile_add_nothing_to_the_scale_gradient(implementation):
    """Such rows hold zeros, whose norm is NaN without an epsilon."""
    check_call("rms_norm", implementation, normal((7, 40)), epsilon=0.0)


def test_a_constant_row_gives_the_bias(implementation):
    x, bias = np.float32([[0.1], [-7e4]]).repeat(769, axis=1), normal(769)
    y = layer_norm(x, None, bias, implementation=implementation)
    assert_close(y, np.stack([bias, bias]))


@centring
def test_non_finite_rows_stay_in_their_rows(name, implementation):
    x = normal((7, 40))
    x[3, 5], x[5, -1] = np.nan, np.inf
    [y, *_], _ = check_call(name, implementation, x, scale=None)
    assert np.isfinite(y).all(-1).tolist() == [True, True, True, False, True, False, True]


def test_the_bias_gradient_is_summed_in_float32(implementation):
    x = normal((4096, 8), "bfloat16")
    _, gradients = check_call("layer_norm", implementation, x, cotangent=1)
    assert (gradients["bias"] == 4096).all()


@pytest.mark.parametrize("name", ["scale", "bias"])
def test_a_weight_of_the_wrong_shape(name):
    with pytest.raises(ValueError, match=rf"{name} has shape \(7,\). Give it shape \(40,\)"):
        layer_norm(normal((7, 40)), **{name: normal(7)})
