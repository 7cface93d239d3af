"""Forward mode and second derivatives, which a bare `custom_vjp` refuses.

Each op becomes a scalar function of two numbers, the steps along two random directions in all
its float operands at once. Every way to differentiate it must give plain JAX's gradient or Hessian.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.dispatch.all_ops import DIFFERENTIABLE, DIFFERENTIABLE_FUNCTIONS
from tests.dispatch.ops import for_typical, unless_typical
from tests.dispatch.programs import floats, with_operands
from tests.support import KERNEL, assert_close

pytestmark = pytest.mark.usefixtures("exact_products")

ORIGIN = np.zeros(2, np.float32)
DIRECTION = np.array([0.6, -0.8], np.float32)


def on_a_plane(op, fn):
    inputs, first, second = (op.inputs(seed) for seed in range(3))

    def loss(steps):
        moved = [inputs[i] + steps[0] * first[i] + steps[1] * second[i] for i in op.differentiable]
        results = fn(*with_operands(inputs, op.differentiable, moved))
        return sum(jnp.sin(2 * y + 1).sum() for y in floats(results))

    return loss


@functools.cache
def plain_gradient_and_hessian(op):
    gradient = jax.grad(on_a_plane(op, op.plain))
    both = jax.jacfwd(lambda steps: (gradient(steps),) * 2, has_aux=True)
    return jax.device_get(jax.jit(both)(ORIGIN))[::-1]


def jvp(loss, steps):
    return jax.jvp(loss, (steps,), (DIRECTION,))[1]


def linearize(loss, steps):
    return jax.linearize(loss, steps)[1](DIRECTION)


def jacfwd(loss, steps):
    return jax.jacfwd(loss)(steps) @ DIRECTION


def hessian(loss, steps):
    return jax.hessian(loss)(steps) @ DIRECTION


def grad_of_grad(loss, steps):
    return jax.grad(lambda steps: jax.grad(loss)(steps) @ DIRECTION)(steps)


def grad_of_jvp(loss, steps):
    return jax.grad(functools.partial(jvp, loss))(steps)


def cases(derivative, *, also):
    """Every entry of the table with `derivative`, and typical functions with its relatives."""

    def case(op, way, marks=()):
        return pytest.param(op, way, id=f"{op.id}-{way.__name__}", marks=marks)

    main = [case(op, derivative) for op in DIFFERENTIABLE]
    pairs = itertools.product(DIFFERENTIABLE_FUNCTIONS, also)
    related = [case(op, way, unless_typical(op)) for op, way in pairs]
    return pytest.mark.parametrize(("op", "derivative"), main + related)


def differentiate(op, derivative):
    with jax.default_matmul_precision("highest"):  # a GPU would round the products with DIRECTION
        return jax.jit(functools.partial(derivative, on_a_plane(op, op.call(KERNEL))))(ORIGIN)


def assert_derivative_close(actual, wanted):
    # The loss sums about a thousand terms of order 1 and of either sign.
    assert_close(actual, wanted, slack=10, size=10.0)


@pytest.mark.parametrize("derivative", [jacfwd, jvp, linearize])
@for_typical(DIFFERENTIABLE)
def test_forward_mode(op, derivative):
    gradient, _ = plain_gradient_and_hessian(op)
    assert_derivative_close(differentiate(op, derivative), gradient @ DIRECTION)


@cases(hessian, also=[grad_of_grad, grad_of_jvp])
def test_second_order(op, derivative):
    _, second_derivatives = plain_gradient_and_hessian(op)
    assert_derivative_close(differentiate(op, derivative), second_derivatives @ DIRECTION)
