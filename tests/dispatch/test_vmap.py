"""`vmap` of every op, against plain JAX run on one example at a time."""

import jax
import pytest

from tests.dispatch.all_ops import OPS
from tests.dispatch.ops import FUNCTIONS, for_typical, unless_typical
from tests.dispatch.programs import (
    assert_same,
    expected,
    fused_program,
    launches,
    lower_for_h100,
    stack,
    with_gradients,
    with_operands,
)
from tests.support import KERNEL

pytestmark = pytest.mark.usefixtures("exact_products")


def unless_typical_or_first(op, position):
    return unless_typical(op) if position else ()


def each_operand_of(ops, marks):
    cases = [
        pytest.param(op, position, id=f"{op.id}-{position}", marks=marks(op, position))
        for op in ops
        for position in range(len(op.operands))
    ]
    return pytest.mark.parametrize(("op", "position"), cases)


def batch_one_operand(op, position):
    """Examples that differ in one operand, their batched inputs, and the matching `in_axes`."""
    shared = op.inputs()
    values = [op.inputs(seed)[position] for seed in range(3)]
    examples = [with_operands(shared, [position], [value]) for value in values]
    in_axes = with_operands([None] * len(shared), [position], [0])
    return examples, with_operands(shared, [position], [stack(values)]), tuple(in_axes)


@for_typical(OPS)
def test_gradient_of_nested_vmap_over_first_and_last_axes(op):
    examples = [[op.inputs(3 * outer + inner) for inner in range(3)] for outer in range(2)]
    inputs = stack([stack(row, axis=-1) for row in examples])
    wanted = stack([stack([expected(op, xs) for xs in row], axis=-1) for row in examples])
    nested = jax.vmap(jax.vmap(op.call(KERNEL), in_axes=-1, out_axes=-1))
    assert_same(jax.jit(with_gradients(op, nested))(*inputs), wanted)


@each_operand_of(OPS, unless_typical_or_first)
def test_per_example_gradients_with_one_operand_batched(op, position):
    """The operands that are shared, a scale for one, still get a gradient for each example."""
    examples, inputs, in_axes = batch_one_operand(op, position)
    actual = jax.jit(jax.vmap(fused_program(op, KERNEL), in_axes))(*inputs)
    assert_same(actual, stack([expected(op, example) for example in examples]))


@each_operand_of([op for op in OPS if len(op.differentiable) > 1], lambda op, _: unless_typical(op))
def test_gradient_of_vmap_sums_over_the_examples_that_share_an_operand(op, position):
    examples, inputs, in_axes = batch_one_operand(op, position)
    results, gradients = stack([expected(op, example) for example in examples])
    gradients = [
        gradient if operand == position else gradient.sum(0)
        for operand, gradient in zip(op.differentiable, gradients, strict=True)
    ]
    program = with_gradients(op, jax.vmap(op.call(KERNEL), in_axes))
    assert_same(jax.jit(program)(*inputs), (results, gradients))


@for_typical(FUNCTIONS)
def test_nested_vmap_adds_no_launch_and_no_loop(op):
    program = fused_program(op, None)
    alone = lower_for_h100(program, *op.inputs())
    inputs = stack([stack([op.inputs()] * 3)] * 2)
    batched = lower_for_h100(jax.vmap(jax.vmap(program)), *inputs)
    assert len(launches(batched)) == len(launches(alone)) >= len(op.directions)
    assert "stablehlo.while" not in batched
