"""The products of the `mosaic_gpu` back end on a Hopper card, against float64.

A named back end raises where it cannot run a product, so none of these passes by falling back.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfused
from jaxfused import linear_cross_entropy, linear_log_probs, mixture_of_experts, ragged_dot
from tests.matrices.calls import LAYOUTS, head, layer, ragged, stored_as
from tests.matrices.oracles import ACTIVATIONS, clamped_gating
from tests.ops.harness import assert_same_bits, check, coin_flips, random_cotangent, run
from tests.support import assert_close, needs_hopper, needs_jax_for_clusters, normal

pytestmark = [pytest.mark.gpu, pytest.mark.all_cases, needs_hopper, needs_jax_for_clusters]
HOPPER = "mosaic_gpu"


@pytest.mark.ragged
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout(layout):
    arguments = stored_as(layer((700,), 200, 328, 3, 6, "bfloat16"), **LAYOUTS[layout])
    check(mixture_of_experts, HOPPER, **arguments)


@pytest.mark.parametrize(("tokens", "hidden"), [(300, 120), (700, 184), (300, 248)])
def test_each_width_of_a_block_that_loads_pre_activations(tokens, hidden):
    """With 300 tokens, gate's and up's are saved apart."""
    check(mixture_of_experts, HOPPER, **layer((tokens,), 200, hidden, 3, 6, "bfloat16"))


def test_float16_with_a_gating():
    arguments = stored_as(layer((300,), 136, 72, dtype="float16"), **LAYOUTS["interleaved"])
    check(mixture_of_experts, HOPPER, **arguments, gating=clamped_gating)


# No kernel has a sine.
@pytest.mark.parametrize(
    "activation", [f for f in ACTIVATIONS if f is not jnp.sin], ids=lambda f: f.__name__
)
def test_activations_without_a_gate(activation):
    arguments = layer((150,), 64, 72, dtype="float16") | {"gate": None}
    check(mixture_of_experts, HOPPER, **arguments, activation=activation)


def test_float32_experts_beside_bfloat16_tokens():
    arguments = layer((400,), 136, 264)
    check(mixture_of_experts, HOPPER, **arguments | {"x": arguments["x"].astype("bfloat16")})


def test_padding_and_unused_experts_may_hold_anything():
    arguments = layer((300,), 72, 136, dtype="bfloat16")
    arguments["indices"][:40] = 5
    arguments["x"][:40] = arguments["weights"][:40] = np.nan
    arguments["indices"][arguments["indices"] == 0] = 1
    arguments["up"][0] = arguments["down"][0] = np.nan
    check(mixture_of_experts, HOPPER, **arguments)


def test_decoding():
    arguments = layer((2,), 72, 136, 4, 64, "bfloat16")
    [y], _ = check(mixture_of_experts, HOPPER, **arguments)
    assert_close(mixture_of_experts(**arguments, implementation=HOPPER), y, size=1.0)


@pytest.mark.ragged
def test_any_group_sizes():
    for sizes in (
        (0, 0, 0, 0),
        (0, 0, 900, 0),
        (128, 1, 127, 64),
        (65, 256, 257, 16),
        (850, 99, 0, 9),
    ):
        check(ragged_dot, HOPPER, **ragged(sizes, 900, 136, 520, "bfloat16"))


def test_a_nan_stays_in_its_group():
    arguments = ragged((70, 100), 200, 72, 72, "bfloat16")
    cotangent = np.ones((200, 72), np.float32)
    arguments["lhs"][70:] = cotangent[70:] = np.nan
    [out], gradients = run(ragged_dot, HOPPER, [cotangent], **arguments)
    assert np.isfinite(out[:70]).all()
    assert not out[170:].any()
    assert np.isfinite(gradients["rhs"][0]).all()


@pytest.mark.ragged
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("bfloat16", {}),
        ("bfloat16", dict(transpose_kernel=True, bias=normal(1003), softcap=5.0)),
        ("float16", dict(bias=normal(1003), ignore_index=0)),
    ],
)
def test_the_loss_head(dtype, options):
    arguments = head((333,), 136, 1003, dtype) | options
    if "transpose_kernel" in options:
        arguments["kernel"] = arguments["kernel"].T.copy()
    loss = dict(weights=coin_flips(333), label_smoothing=0.1, z_loss=0.01) if options else {}
    check(linear_cross_entropy, HOPPER, **arguments, **loss)
    check(linear_log_probs, HOPPER, **arguments, temperature=1.5 if options else 1.0)


def test_blocks_far_above_the_guess():
    bias = np.where(np.arange(2000) // 300 == 4, 60, 0).astype(np.float32)
    check(linear_cross_entropy, HOPPER, **head((200,), 64, 2000, "bfloat16"), bias=bias)


@pytest.mark.parametrize("seed", range(8))
def test_random_layers_give_the_same_bits_every_time(seed):
    """A missed wait on a barrier shows as a rare difference, and most of all on a full card."""
    random = np.random.default_rng(seed)
    tokens, features, hidden = (int(random.integers(1, most)) for most in (6000, 100, 100))
    k, experts = int(random.integers(1, 5)), int(random.integers(1, 40))
    arguments = layer((tokens,), 8 * features, 8 * hidden, k, experts, "bfloat16")
    arguments = stored_as(arguments, **list(LAYOUTS.values())[seed % len(LAYOUTS)])
    cotangents = [random_cotangent((tokens, 8 * features))]
    for number in range(6):
        shares = random.dirichlet(np.full(experts + 1, 0.3))  # The last is padding.
        arguments["indices"] = random.choice(experts + 1, (tokens, k), p=shares).astype(np.int32)
        if number == 0:
            check(mixture_of_experts, HOPPER, **arguments)
        first = run(mixture_of_experts, HOPPER, cotangents, **arguments)
        on_the_card = jax.device_put({n: a for n, a in arguments.items() if hasattr(a, "shape")})
        for _ in range(10):
            again = run(mixture_of_experts, HOPPER, cotangents, **arguments | on_the_card)
            assert_same_bits(again, first)


@pytest.mark.huge
def test_pre_activations_past_32_bits():
    """Only the last tokens hold data, which an offset that wrapped around would miss."""

    def through(fn):
        def padded(x, weights, indices, **matrices):
            arrays = (jnp.pad(array, [(2**17, 0), (0, 0)]) for array in (x, weights, indices))
            return fn(*arrays, **matrices)[-16:]

        return padded

    arguments = layer((16,), 64, 2048, 8, 4, "bfloat16")
    arguments["indices"] %= 4
    check(mixture_of_experts, HOPPER, through=through, **arguments)


def test_a_large_product_may_give_integers():
    lhs, rhs = jnp.ones((4096, 64), "bfloat16"), jnp.ones((2, 64, 1024), "bfloat16")
    out = ragged_dot(lhs, rhs, np.array([96, 4000]), preferred_element_type="int32")
    np.testing.assert_array_equal(out, np.full((4096, 1024), 64, np.int32), strict=True)


def test_large_products_get_it_by_default():
    records = jaxfused.explain(mixture_of_experts, **layer((4096,), 512, 512, 4, 8, "bfloat16"))
    assert [record.implementation for record in records].count(HOPPER) == 2
