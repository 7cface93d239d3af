"""Models that call the ops and layers together, and the examples."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxfused
from examples import moe
from tests.frameworks import Lazy, require
from tests.layers.parity import (
    assert_replaces,
    assert_same_trees,
    both_ways,
    kernels_in,
    with_gradients,
)
from tests.support import cuda_kernels, normal

nn, train_haiku = require("flax.linen"), Lazy("examples.train_haiku")
decoder = Lazy("bench.decoder")
MAIN_OPS = ["softmax", "masked_softmax", "rms_norm", "top_k_routing"]


class RoutedBlock(nn.Module):
    """Causal attention, then a routed mix of gains, then probabilities."""

    fused: bool

    @nn.compact
    def __call__(self, x):
        scale = self.param("scale", nn.initializers.normal(1.0), x.shape[-1:])
        gains = self.param("gains", nn.initializers.normal(1.0), (8, x.shape[-1]))
        query, router = nn.Dense(x.shape[-1]), nn.Dense(8)
        if self.fused:
            x = jaxfused.rms_norm(x, scale)
            x += jaxfused.masked_softmax(query(x) @ x.mT, scale=0.25, is_causal=True) @ x
            weights, indices = jaxfused.top_k_routing(router(x), 2)
        else:
            x = x * jax.lax.rsqrt(jnp.mean(x**2, axis=-1, keepdims=True) + 1e-6) * scale
            causal = jnp.tri(x.shape[-2], dtype=bool)
            x += jax.nn.softmax(0.25 * query(x) @ x.mT, where=causal) @ x
            chosen, indices = jax.lax.top_k(router(x), 2)
            weights = jax.nn.softmax(chosen)
        x *= jnp.einsum("btk,btkd->btd", weights, gains[indices])
        return (jaxfused if self.fused else jax.nn).softmax(x)


def routed_block_arguments():
    x = normal((2, 12, 16))
    shapes = jax.eval_shape(RoutedBlock(False).init, jax.random.key(0), x)
    return jax.tree.map(lambda p: normal(p.shape, seed=p.size, std=0.5), shapes), x


def test_a_flax_model_runs_the_main_kernels_both_ways():
    ours, theirs = RoutedBlock(True).apply, RoutedBlock(False).apply
    assert_replaces(ours, theirs, *routed_block_arguments(), kernels=MAIN_OPS)


def test_the_same_model_lowers_to_kernels_for_cuda_by_default(monkeypatch):
    monkeypatch.delenv("JAXFUSED_IMPLEMENTATION", raising=False)
    names = cuda_kernels(with_gradients(RoutedBlock(True).apply), *routed_block_arguments())
    for op in both_ways(*MAIN_OPS):
        assert any(name.startswith(f"jaxfused_{op}") for name in names), op


def test_the_haiku_example_learns_on_the_kernels():
    digits = np.zeros((4, train_haiku.LENGTH), np.int32)
    params = jax.eval_shape(train_haiku.model.init, jax.random.key(0), digits)
    ran = kernels_in(jax.grad(train_haiku.loss), params, digits)
    assert ran == both_ways("softmax", "rms_norm", "cross_entropy")
    losses = train_haiku.train(steps=60)
    assert losses[-1] < 0.1 * losses[0]


def test_bfloat16_loss_curves_agree():
    config = decoder.Config(layers=1, width=32, heads=2, vocabulary=50, length=16)
    starts = np.random.default_rng(0).integers(50, size=(40, 4, 1))
    batches = (starts + 3 * np.arange(config.length + 1)) % 50
    ids = batches[0, :, 1:]
    params = jax.jit(decoder.Decoder(config, False).init)(jax.random.key(0), ids, ids)["params"]
    optimizer = optax.adam(5e-3)

    def curve(fused, params):
        loss = functools.partial(decoder.loss, decoder.Decoder(config, fused))

        def step(carry, batch):
            params, state = carry
            value, gradients = jax.value_and_grad(loss)(params, batch[:, :-1], batch[:, 1:])
            updates, state = optimizer.update(gradients, state)
            return (optax.apply_updates(params, updates), state), value

        return jax.lax.scan(step, (params, optimizer.init(params)), batches)[1]

    plain, fused = (jax.jit(functools.partial(curve, fused)) for fused in (False, True))
    ops = both_ways("masked_softmax", "rms_norm", "add_rms_norm")
    ops |= {"linear_cross_entropy_with_gradients"}
    assert kernels_in(fused, params) == ops
    expected = np.asarray(plain(params))
    assert expected[-1] < 0.25 * expected[0]
    np.testing.assert_allclose(fused(params), expected, rtol=0.02)


def dense_moe_layer(params, x, k):
    """Every expert on every token, with weight 0 where it was not chosen."""
    logits = x @ params.router
    chosen = logits >= jnp.sort(logits)[:, -k, None]
    gated, raised = (jnp.einsum("td,edh->teh", x, matrix) for matrix in (params.gate, params.up))
    hidden = jax.nn.silu(gated) * raised
    outputs = jnp.einsum("teh,ehd->ted", hidden, params.down)
    mixed = jnp.einsum("te,ted->td", jax.nn.softmax(logits, where=chosen), outputs)
    share = chosen.mean(axis=0) / k
    return mixed, len(share) * share @ jax.nn.softmax(logits).mean(axis=0)


def test_the_moe_example_matches_a_dense_layer():
    # More than 32 experts take two words of the bit matrix, and some get no token.
    shapes = (16, 40), (40, 16, 8), (40, 16, 8), (40, 8, 16)
    params = moe.Experts(*(normal(shape, std=0.3, seed=i) for i, shape in enumerate(shapes, 2)))
    x = normal((19, 16), seed=1)
    layers = moe.moe_layer, dense_moe_layer
    ours, dense = (with_gradients(functools.partial(layer, k=3)) for layer in layers)
    assert kernels_in(ours, params, x) == both_ways(
        "top_k_routing", "softmax", "mixture_of_experts"
    )
    assert_same_trees(jax.jit(ours)(params, x), jax.jit(dense)(params, x), tolerance=2e-5)
