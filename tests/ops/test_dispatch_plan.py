"""What is built from routed indices: the bit matrix and the dispatch plan."""

import jax
import numpy as np
import pytest

import jaxfused
from tests.ops.harness import check, integers
from tests.support import assert_close, normal


@pytest.mark.parametrize(
    ("shape", "experts"),
    [((4,), 8), ((9, 3), 32), ((2, 5, 8), 33), ((7, 8), 384), ((0, 2), 40)],
    ids=str,
)
def test_bitmatrix(shape, experts):
    indices = integers(shape, -2, experts + 3)
    check(jaxfused.routing_bitmatrix, None, indices=indices, num_experts=experts)


def test_bitmatrix_layout():
    words = jaxfused.routing_bitmatrix(np.int32([[0, 31, 33, 33, 40, -1]]), 40)
    assert words.tolist() == [[1 | 1 << 31, 1 << 1]]


@pytest.mark.parametrize(
    ("shape", "experts"),
    [
        ((1, 1), 1),
        ((1, 8), 256),
        ((129,), 3),
        ((2, 33, 6), 160),
        ((2049, 8), 256),
        ((70_000, 2), 8),
        ((300, 4), 4096),
        ((0, 2), 8),
    ],
    ids=str,
)
def test_plan(shape, experts, implementation):
    indices = integers(shape, 0, experts)
    check(jaxfused.dispatch_plan, implementation, indices=indices, num_experts=experts)


@pytest.mark.parametrize(
    "values",
    [[0], [255], [256], [255, 0], [3, 256, 200], [-1, 7, 257, 2**31 - 1, 0, -(2**31)]],
    ids=["first", "last", "all_padding", "two", "some_padding", "out_of_range"],
)
def test_lopsided_plans(values, implementation):
    indices = np.int32(values)[integers((2049, 8), 0, len(values))]
    check(jaxfused.dispatch_plan, implementation, indices=indices, num_experts=256)


def test_narrow_indices_do_not_wrap(implementation):
    indices = integers((40, 4), 0, 256).astype("uint8")
    check(jaxfused.dispatch_plan, implementation, indices=indices, num_experts=256)
    check(jaxfused.routing_bitmatrix, None, indices=indices, num_experts=256)


@pytest.mark.ragged
def test_ragged_plan(kernel):
    check(jaxfused.dispatch_plan, kernel, indices=integers((343, 3), -5, 45), num_experts=37)


def test_the_plan_feeds_ragged_dot(implementation):
    tokens, matrices, indices = normal((21, 8)), normal((5, 8, 4)), integers((21, 2), 0, 5)

    @jax.jit
    def expert_outputs(tokens, matrices, indices):
        plan = jaxfused.dispatch_plan(indices, 5, implementation=implementation)
        rows = jax.lax.ragged_dot(
            tokens[plan.order // 2], matrices, plan.group_sizes, precision="highest"
        )
        return rows[plan.inverse_order].reshape(21, 2, 4)

    expected = np.einsum("td,tkdf->tkf", tokens.astype("float64"), matrices[indices])
    assert_close(expert_outputs(tokens, matrices, indices), expected)
