"""Every op, forward and backward, over sizes, ranks, layouts and float types."""

import itertools

import jax
import numpy as np
import pytest

import jaxfused
from tests.ops.calls import ANY_WIDTH_OPS, CALLS, MOSAIC_OPS, check_call
from tests.ops.harness import FLOATS, check, coin_flips, integers
from tests.support import ON_GPU, assert_close, normal

every_op = pytest.mark.parametrize("name", CALLS)
# Enough that the rows alone fill the card. The interpreter takes too long over that many.
MANY_ROWS = 600 if ON_GPU else 20


def cases(*rows):
    """Gives each case a float type, so that each op meets all three without tripling the list."""
    return pytest.mark.parametrize(
        ("shape", "dtype"), list(zip(rows, itertools.cycle(FLOATS))), ids=str
    )


@every_op
@cases((5, 1), (1, 2), (1025, 3), (1, 128), (33, 129))
def test_size_boundaries(name, shape, dtype, implementation):
    check_call(name, implementation, normal(shape, dtype, std=2))


@pytest.mark.ragged
@every_op
@cases((5, 127), (3, 1025))
def test_ragged_shapes(name, shape, dtype, kernel):
    check_call(name, kernel, normal(shape, dtype, std=2))


@pytest.mark.ragged
@pytest.mark.parametrize("name", ["softmax", "rms_norm", "top_k", "cross_entropy"])
def test_ragged_wide_rows(name, kernel):
    check_call(name, kernel, normal((3, 40_003), "float16", std=3))


@pytest.mark.ragged
def test_ragged_middle_axis(kernel):
    x = normal((3, 37, 13), "bfloat16")
    check(jaxfused.softmax, kernel, x=x, axis=1, where=coin_flips((37, 13)))
    check(jaxfused.rms_norm, kernel, x=x, axis=1, scale=normal(37))


@every_op
@cases((11,), (2, 1, 3, 2, 10))
def test_rank(name, shape, dtype, implementation):
    check_call(name, implementation, normal(shape, dtype))


def strided_and_transposed(fn):
    """The op's operands and its cotangents each come out of a transpose and a strided slice."""

    def view(a):
        return jax.lax.optimization_barrier(a.T.repeat(2, axis=0))[::2].T

    return lambda **arrays: jax.tree.map(view, fn(**jax.tree.map(view, arrays)))


@every_op
def test_layout(name, implementation):
    x = normal((24, 6)).T[:, ::2]
    check_call(name, implementation, x, through=strided_and_transposed, cotangent=1.5)


@every_op
def test_no_rows(name, implementation):
    _, gradients = check_call(name, implementation, normal((3, 0, 2520)))
    assert not any(gradient.any() for gradient in gradients.values())


@pytest.mark.parametrize("name", [n for n in CALLS if n not in ("top_k_routing", "cross_entropy")])
def test_no_columns(name, implementation):
    check_call(name, implementation, normal((3, 0), "bfloat16"))


def mapped_over_rows(fn):
    def mapped(scale=None, **rows):
        shared = {} if scale is None else {"scale": scale}
        return jax.vmap(lambda row: fn(**row, **shared))(rows)

    return mapped


@every_op
@pytest.mark.parametrize("through", [None, mapped_over_rows], ids=["direct", "vmap"])
def test_more_rows_than_a_grid_axis_holds(name, through, implementation):
    check_call(name, implementation, normal((70_000, 4)), through=through)


@pytest.mark.parametrize("name", ANY_WIDTH_OPS)
@cases((2, 50_257), (MANY_ROWS, 32_769))
def test_wide_odd_rows(name, shape, dtype, implementation):
    check_call(name, implementation, normal(shape, dtype, std=3))


@pytest.mark.parametrize("name", MOSAIC_OPS)
@cases((1, 128_256), (MANY_ROWS, 32_000), (3, 151_936))
def test_vocabularies(name, shape, dtype, wide_implementation):
    check_call(name, wide_implementation, normal(shape, dtype, std=3))


@pytest.mark.parametrize(
    ("width", "dtype"), [(65_537, "float16"), (151_936, "bfloat16"), (2**20 + 1, "float32")]
)
def test_very_wide_zeros(width, dtype, implementation):
    zeros = np.zeros((1, width), dtype)
    [p], _ = check_call("softmax", implementation, zeros, cotangent=integers(width, -1, 2))
    [loss], _ = check_call("cross_entropy", implementation, zeros)
    assert p.all()
    assert_close(loss, [np.log(width)])


@pytest.mark.parametrize(
    "name", [n for n in ANY_WIDTH_OPS if n not in ("softmax", "cross_entropy")]
)
def test_a_million_columns(name, implementation):
    check_call(name, implementation, normal((1, 2**20 + 1)))
