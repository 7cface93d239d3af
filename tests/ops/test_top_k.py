"""top_k against jax.lax.top_k on the CPU, bit for bit."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxfused import top_k
from tests.ops.harness import FLOATS, assert_same_bits, check, integers
from tests.support import normal

VOCABULARY = 151_936


def check_bits(implementation, x, k, axis=-1):
    outputs, _ = check(top_k, implementation, operand=x, k=k, axis=axis)
    with jax.default_device(jax.devices("cpu")[0]):
        assert_same_bits(outputs, jax.lax.top_k(x, k, axis=axis))
    return outputs


def special_values(shape, dtype):
    limits = jnp.finfo(dtype)
    values = np.array([np.nan, np.inf, limits.max, 1, limits.tiny, 0], "float32")
    return np.concatenate([values, -values]).astype(dtype)[integers(shape, 0, 12)]


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_order_of_special_values(dtype, implementation):
    check_bits(implementation, special_values((9, 21), dtype), 21)


@pytest.mark.parametrize(
    ("row", "k", "expected"),
    [
        ([1, 3, 3, 3, 0], 2, [1, 2]),
        ([1, 1 + 2**-23], 1, [1]),
        ([np.nan] * 6, 4, [0, 1, 2, 3]),
        ([-np.inf, -np.inf, 5, -np.inf], 3, [2, 0, 1]),
    ],
    ids=["ties", "one_ulp", "all_nan", "minus_infinity"],
)
def test_known_rows(row, k, expected, implementation):
    _, indices = check_bits(implementation, np.float32(row), k)
    assert indices.tolist() == expected


@pytest.mark.parametrize(
    ("shape", "k", "axis", "dtype"),
    [
        ((200, 256), 8, -1, "bfloat16"),
        ((3, 1000), 100, -1, "float16"),
        ((2, 600), 590, -1, "float32"),  # The gradient takes several steps, the last one partial.
        ((37, 5), 4, 0, "float32"),
        ((3, 50, 7), 5, -2, "bfloat16"),
        ((4, 9), 0, -1, "float32"),
    ],
    ids=str,
)
def test_shapes(shape, k, axis, dtype, implementation):
    check_bits(implementation, normal(shape, dtype), k, axis)


def vocabulary_rows(width, k, dtype):
    """One row for each way to defeat a search that is split into pieces."""
    x = normal((9, width))
    x[1] = 0
    x[2, :k] += 10
    x[3, -k:] += 10
    x[4, width // 2 - k : width // 2 + k] = 10
    x[5, 7::128][: 2 * k] += 10
    x[6] = np.sort(x[6])
    x[7, k // 2 :] = -np.inf
    x = x.astype(dtype)
    x[8] = special_values(width, dtype)
    return x


@pytest.mark.parametrize(
    ("width", "k", "dtype"),
    [
        (VOCABULARY, 50, "bfloat16"),
        (50_257, 256, "float32"),
        (65_537, 1, "float16"),
        (32_000, 256, "bfloat16"),
    ],
)
def test_vocabulary_rows(width, k, dtype, implementation):
    check_bits(implementation, vocabulary_rows(width, k, dtype), k)


def test_one_vocabulary_row(implementation):
    for row in vocabulary_rows(VOCABULARY, 50, "bfloat16")[[0, 1, 4]]:
        check_bits(implementation, row[None], 50)


def test_k_above_what_the_kernels_take():
    check_bits(None, normal((2, 50_257), "bfloat16"), 3000)


@pytest.mark.parametrize("dtype", ["int32", "int16", "uint8", "bool"])
def test_other_dtypes(dtype, implementation):
    x = integers((4, 30), -3, 4).astype(dtype)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.lax.top_k(x, 7)
    named = None if dtype == "bool" else implementation  # No kernel ranks booleans.
    assert_same_bits(top_k(x, 7, implementation=named), expected)
