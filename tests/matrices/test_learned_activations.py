"""Activations that no kernel can run, such as one that holds a trained array."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfused


@pytest.mark.parametrize("indices", [[[0, 1], [-1, 1], [2, 0]], [[-1, 2]] * 3])
def test_padding_adds_nothing_to_the_gradient_of_an_activation_that_is_singular_at_0(indices):
    random, indices = np.random.default_rng(0), np.array(indices)
    shapes = (6,), (3, 4), (3, 2), (2, 4, 6), (2, 6, 4)
    arrays = [random.normal(size=shape).astype("f4") for shape in shapes]

    def fused(scale, x, weights, up, down):
        return jaxfused.mixture_of_experts(
            x, weights, indices, None, up, down, activation=lambda h: scale * h * jnp.log(h * h)
        ).sum()

    def plain(scale, x, weights, up, down):
        h = jnp.einsum("tf,efh->teh", x, up)
        factors = weights, jax.nn.one_hot(indices, 2), scale * h * jnp.log(h * h), down
        return jnp.einsum("tk,tke,teh,ehf->", *factors)

    with jax.default_matmul_precision("highest"):
        found, wanted = (jax.jit(jax.grad(f, range(5)))(*arrays) for f in (fused, plain))
    for own, expected in zip(found, wanted, strict=True):
        np.testing.assert_allclose(own, expected, rtol=1e-4, atol=1e-4)


def layer(activation, up, down):
    x, weights, indices = np.ones((2, 4), "f4"), np.ones((2, 1), "f4"), np.array([[0], [1]])
    return jaxfused.mixture_of_experts(x, weights, indices, None, up, down, activation=activation)


def test_an_explicit_mesh_may_split_the_array_along_hidden():
    def loss(scale, up, down):
        return layer(lambda h: scale * h, up, down).sum()

    arrays = np.ones(6, "f4"), np.ones((2, 4, 6), "f4"), np.ones((2, 6, 4), "f4")
    specs = jax.P("hidden"), jax.P(None, None, "hidden"), jax.P(None, "hidden")
    explicit = (jax.sharding.AxisType.Explicit,)
    with jax.set_mesh(jax.make_mesh((2,), ("hidden",), explicit, devices=jax.devices("cpu"))):
        gradient = jax.jit(jax.grad(loss))(*jax.device_put(arrays, specs))
    np.testing.assert_array_equal(gradient, np.full(6, 2 * 4 * 4))


def test_a_forward_pass_needs_no_derivative_of_the_activation():
    def halved_below_1(h):
        return jax.lax.while_loop(lambda h: (h >= 1).any(), lambda h: h / 2, h)

    y = layer(halved_below_1, np.ones((2, 4, 6), "f4"), np.ones((2, 6, 4), "f4"))
    np.testing.assert_array_equal(y, np.full((2, 4), 3))
