"""softmax and log_softmax are jax.nn's, however they are called."""

import functools

import chex
import jax
import numpy as np
import pytest
from absl.testing import parameterized

import jaxfused
from tests.ops.harness import coin_flips, random_cotangent, run
from tests.support import IMPLEMENTATIONS, assert_close, normal

NAMES = ["softmax", "log_softmax"]
both = pytest.mark.parametrize("name", NAMES)


def awkward_rows():
    """An ordinary row, then NaN, +inf, all -inf, a hidden NaN and nothing visible."""
    x, where = normal((6, 9), std=3), np.ones((6, 9), bool)
    where[:, 4], where[5] = False, False
    x[1, 0], x[2, 0], x[3], x[4, 4] = np.nan, np.inf, -np.inf, np.nan
    return x, where


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True, without_device=True)
    @parameterized.named_parameters(
        (f"{name}_{implementation}", name, implementation)
        for name in NAMES
        for implementation in IMPLEMENTATIONS
    )
    def test_values(self, name, implementation):
        ours = self.variant(
            functools.partial(getattr(jaxfused, name), implementation=implementation)
        )
        theirs = jax.jit(getattr(jax.nn, name))
        x, where = awkward_rows()
        actual, expected = ours(x, where=where), theirs(x, where=where)
        chex.assert_trees_all_equal_shapes_and_dtypes(actual, expected)
        assert_close(actual, expected)


@both
def test_gradients_of_awkward_rows(name, implementation):
    x, where = awkward_rows()
    cotangents = [random_cotangent(x.shape)]
    _, actual = run(getattr(jaxfused, name), implementation, cotangents, x=x, where=where)
    _, expected = run(getattr(jax.nn, name), None, cotangents, x=x, where=where)
    assert_close(actual["x"], expected["x"], slack=2)


def outcome(fn, *args, **kwargs):
    """The result's shape and dtype, or the kind of error. Nothing is compiled."""
    try:
        result = jax.eval_shape(lambda: fn(*args, **kwargs))
    except (TypeError, ValueError) as error:
        return TypeError if isinstance(error, TypeError) else ValueError
    return result.shape, result.dtype


X = normal((2, 3, 4))
CALLS = {
    **{
        dtype: dict(x=X.astype(dtype))
        for dtype in ["float64", "bfloat16", "float16", "int8", "int32", "complex64"]
    },
    **{
        f"axis={axis!r}": dict(x=X, axis=axis)
        for axis in [0, -3, 3, -4, None, (), (2, 0), (1, 1), (1, -2), (0, 5), np.int64(1), 1.5]
    },
    **{
        f"where={shape}": dict(x=X, where=coin_flips(shape))
        for shape in [(), (1,), (4,), (3, 1), (2, 1, 4), (3,), (2, 4), (5, 2, 3, 4)]
    },
    "python_where": dict(x=X, where=False),
    "where_wider_than_x": dict(x=X[..., :1], where=coin_flips(4)),
    "list": dict(x=[1.0, 2.0]),
    "list_where": dict(x=X, where=[True] * 4),
    "none": dict(x=None),
    "string": dict(x="logits"),
    "scalar": dict(x=1.0),
    "scalar_over_no_axes": dict(x=np.float32(1), axis=None),
    "no_rows": dict(x=X[:0]),
    "no_columns": dict(x=X[..., :0]),
}


@both
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")  # jax.nn, on integers.
def test_the_same_shape_and_dtype_or_the_same_error(name, call):
    ours, theirs = getattr(jaxfused, name), getattr(jax.nn, name)
    assert outcome(ours, **CALLS[call]) == outcome(theirs, **CALLS[call])


@both
@pytest.mark.parametrize(
    "call", ["complex64", "axis=()", "python_where", "scalar_over_no_axes", "where_wider_than_x"]
)
def test_the_same_values_from_unusual_calls(name, call):
    def result(module):
        return jax.jit(lambda: getattr(module, name)(**CALLS[call]))()

    np.testing.assert_allclose(result(jaxfused), result(jax.nn), rtol=1e-6)
