"""Lowered for an H100, each op's program holds its kernels. This needs no GPU."""

import functools

import jax
import numpy as np
import pytest

import jaxfused
from tests.ops.calls import CALLS, MOSAIC_OPS, cross_entropy, taking
from tests.ops.harness import FLOATS, both_directions, is_float, split
from tests.ops.test_routing import ROUTERS
from tests.support import DEFAULT, cuda_kernels, needs_jax_for_clusters


def blank(*shape, dtype="bfloat16"):
    """Any size for free: lowering reads only the shape and dtype."""
    return np.broadcast_to(np.zeros((), dtype), shape)


def assert_kernels(name, op, implementation=DEFAULT, **arguments):
    arrays, options = split(arguments)
    fn = functools.partial(op, **options, implementation=implementation)
    outputs = jax.tree.leaves(jax.eval_shape(fn, **arrays))
    cotangents = [y for y in outputs if is_float(y)]
    kernels = cuda_kernels(functools.partial(both_directions, fn), arrays, cotangents)

    backward = [k for k in kernels if k.startswith(f"jaxfused_{name}_backward")]
    forward = [k for k in kernels if k.startswith(f"jaxfused_{name}") and k not in backward]
    assert forward, kernels
    assert bool(backward) == bool(cotangents), kernels


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_the_default_is_a_kernel_in_both_directions(name, dtype):
    op, arguments = CALLS[name](blank(4096, 256, dtype=dtype))
    assert_kernels(name, op, None, **arguments)


@pytest.mark.parametrize(
    ("name", "shape"),
    [(name, s) for s in [(1, 3), (1000, 257), (3, 32_767)] for name in taking(s[1])],
    ids=str,
)
def test_odd_shapes(name, shape):
    op, arguments = CALLS[name](blank(*shape))
    assert_kernels(name, op, **arguments)


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "rms_norm", "cross_entropy"])
def test_vocabularies(name):
    op, arguments = CALLS[name](blank(1024, 50_257))
    assert_kernels(name, op, **arguments)


@needs_jax_for_clusters
@pytest.mark.parametrize("name", MOSAIC_OPS)
@pytest.mark.parametrize(("width", "dtype"), [(32_000, "float32"), (151_936, "bfloat16")])
def test_clusters(name, width, dtype):
    op, arguments = CALLS[name](blank(1024, width, dtype=dtype))
    assert_kernels(name, op, "mosaic_gpu", **arguments)


@needs_jax_for_clusters
@pytest.mark.parametrize("dtype", FLOATS)
def test_clusters_at_an_odd_width(dtype):
    x = blank(1024, 50_257, dtype=dtype)
    assert_kernels(
        "softmax", jaxfused.softmax, "mosaic_gpu", x=x, where=blank(*x.shape, dtype=bool)
    )
    assert_kernels("rms_norm", jaxfused.rms_norm, "mosaic_gpu", x=x, scale=x[0])


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "rms_norm", "layer_norm"])
def test_a_middle_axis(name):
    assert_kernels(name, getattr(jaxfused, name), x=blank(64, 512, 4096), axis=1)


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_where_and_approximate(name):
    where = blank(8, 1, 1, 1024, dtype=bool)
    x = blank(8, 16, 1024, 1024)
    assert_kernels(name, getattr(jaxfused, name), x=x, where=where, approximate=True)


@pytest.mark.parametrize(
    "options",
    [
        dict(is_causal=True, scale=0.125),
        dict(mask=blank(2, 1, 1, 2048, dtype="int32"), bias=blank(1, 16, 2048, 2048)),
        dict(local_window_size=(128, 0), sinks=blank(16, 1)),
        dict(softcap=30.0, scale=blank(dtype="float32"), is_causal=True, sinks=blank(16, 1)),
    ],
    ids="+".join,
)
def test_attention(options):
    x = blank(2, 16, 2048, 2048)
    assert_kernels("masked_softmax", jaxfused.masked_softmax, None, x=x, **options)


@pytest.mark.parametrize("router", ROUTERS)
def test_routers(router):
    experts, options = ROUTERS[router]
    logits = blank(16_384, experts)
    assert_kernels("top_k_routing", jaxfused.top_k_routing, None, logits=logits, **options)


@pytest.mark.parametrize("score", ["softmax", "sigmoid", "sqrt_softplus", "identity"])
def test_replay_with_padding(score):
    options = dict(indices=blank(100, 4, dtype="int32"), token_mask=blank(100, dtype=bool))
    logits = blank(100, 60)
    assert_kernels(
        "top_k_routing", jaxfused.top_k_routing, logits=logits, k=4, score=score, **options
    )


@pytest.mark.parametrize(("rows", "k"), [(1, 50), (64, 50), (64, 256)])
def test_top_k_over_a_vocabulary(rows, k):
    assert_kernels("top_k", jaxfused.top_k, None, operand=blank(rows, 151_936), k=k)


def test_dispatch_plan():
    indices = blank(16_384, 8, dtype="int32")
    assert_kernels("dispatch_plan", jaxfused.dispatch_plan, None, indices=indices, num_experts=256)


def test_cross_entropy_with_every_option():
    assert_kernels(
        "cross_entropy",
        cross_entropy,
        None,
        logits=blank(1024, 128_256),
        labels=blank(1024, dtype="int32"),
        where=blank(1, 128_256, dtype=bool),
        ignore_index=-100,
        label_smoothing=0.1,
        z_loss=1e-4,
        softcap=30.0,
    )


@pytest.mark.parametrize("name", CALLS)
def test_xla_holds_no_kernel(name):
    op, arguments = CALLS[name](blank(4096, 256))
    arrays, options = split(arguments)
    assert not cuda_kernels(lambda a: op(**a, **options, implementation="xla"), arrays)
