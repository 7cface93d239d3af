"""The norms that `fuse` finds, and the near misses that it leaves."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from tests.frameworks import hk, nn, nnx
from tests.fuse.comparing import check, plain_rms_norm
from tests.support import normal

pytestmark = pytest.mark.all_cases

# All the axes have one size, so that only their names can tell them apart.
X, W, B = normal((8, 8, 8)) + 0.5, normal(8, seed=1), normal(8, seed=2)


def mean(x, axis=-1):
    return jnp.mean(x, axis, keepdims=True)


def inverse(x):
    return lax.rsqrt(mean(x * x) + 1e-6)


def in_haiku(name, scope, *options):
    def apply(x, w, b):
        model = hk.transform(lambda x: getattr(hk, name)(-1, *options)(x))
        return model.apply({scope: {"scale": w, "offset": b}}, None, x)

    return apply


def in_linen(name, **options):
    return lambda x, w, b: getattr(nn, name)(**options).apply(
        {"params": {"scale": w, "bias": b}}, x
    )


def in_nnx(name):
    def apply(x, w, b):
        layer = getattr(nnx, name)(8, rngs=nnx.Rngs(0))
        layer.scale[...] = w
        if name == "LayerNorm":
            layer.bias[...] = b
        return layer(x)

    return apply


RMS_NORMS = {
    "linen": in_linen("RMSNorm"),
    "nnx": in_nnx("RMSNorm"),
    "haiku": in_haiku("RMSNorm", "rms_norm"),
    "einsum": lambda x, w, b: jnp.einsum("...d,d->...d", x * inverse(x), w),
    "no scale": lambda x, w, b: x * inverse(x),
    "of a product": lambda x, w, b: plain_rms_norm(x * b * 3, w),
    "then a bias": lambda x, w, b: plain_rms_norm(x, w) + b,
    "of a transpose": lambda x, w, b: plain_rms_norm(x.swapaxes(0, 1), w),
    "then a transpose": lambda x, w, b: plain_rms_norm(x, w).T,
    "under vmap": lambda x, w, b: jax.vmap(plain_rms_norm, (0, None))(x, w),
}
LAYER_NORMS = {
    "linen": in_linen("LayerNorm"),
    "linen, centred": in_linen("LayerNorm", use_fast_variance=False, use_bias=False),
    "nnx": in_nnx("LayerNorm"),
    "haiku": in_haiku("LayerNorm", "layer_norm", True, True),
    "var": lambda x, w, b: (x - mean(x)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5) * w + b,
    "standardize": lambda x, w, b: jax.nn.standardize(x),
}
NEAR_MISSES = {
    "epsilon outside": lambda x, w, b: x / (jnp.sqrt(mean(x * x)) + 0.1) * w,
    "a sum": lambda x, w, b: x * lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-6) * w,
    "another axis": lambda x, w, b: x * lax.rsqrt(mean(x * x, 1) + 1e-6) * w,
    "no keepdims": lambda x, w, b: x * lax.rsqrt((x * x).mean(-1) + 1e-6) * w,
    "a scale for each row": lambda x, w, b: x * inverse(x) * w[:, None],
    "another's statistic": lambda x, w, b: x * inverse(x + 1) * w,
    "its transpose's statistic": lambda x, w, b: x * inverse(x.swapaxes(0, 1)) * w,
    "a stopped statistic": lambda x, w, b: x * lax.stop_gradient(inverse(x)) * w,
    "a stopped input": lambda x, w, b: x * inverse(lax.stop_gradient(x)) * w,
    "a rounded input": lambda x, w, b: x.astype(jnp.bfloat16).astype(x.dtype) * inverse(x) * w,
    "float8": lambda x, w, b: x * inverse(x).astype(jnp.float8_e4m3fn).astype(x.dtype) * w,
    "an integer": lambda x, w, b: x * (4 * inverse(x)).astype(jnp.int8).astype(x.dtype) / 4 * w,
    "reduce_precision": lambda x, w, b: x * lax.reduce_precision(inverse(x), 8, 2) * w,
    "a negative epsilon": lambda x, w, b: plain_rms_norm(x, w, -0.01),
    "unbiased": lambda x, w, b: (x - mean(x)) * lax.rsqrt(x.var(-1, ddof=1, keepdims=True) + 1e-5),
    "not centred": lambda x, w, b: x * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5) * w,
    "a statistic in use": lambda x, w, b: (lambda r: (x * r * w, r))(inverse(x)),
    "batch norm": lambda x, w, b: (x - mean(x, 0)) * lax.rsqrt(x.var(0) + 1e-5) * w + b,
}


@pytest.mark.parametrize("name", RMS_NORMS)
def test_rms_norm(name):
    check(RMS_NORMS[name], (X, W, B), ["rms_norm"])


@pytest.mark.parametrize("name", LAYER_NORMS)
def test_layer_norm(name):
    check(LAYER_NORMS[name], (X, W, B), ["layer_norm"])


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_miss(name):
    check(NEAR_MISSES[name], (X, W, B), [])


def test_float64_is_left_alone():
    with jax.enable_x64():
        check(lambda x, w: plain_rms_norm(x.astype(float), w).astype(x.dtype), (X, W), [])


@pytest.mark.parametrize("layer", ["RMSNorm", "LayerNorm"])
def test_the_residual_sum(layer):
    def block(x, residual, w, b):
        stream = x + residual
        return in_linen(layer, dtype=jnp.bfloat16)(stream, w, b), jnp.sin(stream)

    inputs = X.astype(jnp.bfloat16), normal(X.shape, jnp.bfloat16, seed=3), W, B
    check(block, inputs, ["add_rms_norm" if layer == "RMSNorm" else "add_layer_norm"])


def test_a_sum_that_its_norm_needs_first():
    def block(x, w):
        stream = x + jnp.cos(x)
        return plain_rms_norm(stream, w * stream.max()), stream

    check(block, (X, W), ["add_rms_norm"])


def test_a_broadcast_addend_is_no_residual():
    check(lambda x, w, b: plain_rms_norm(x + b, w), (X, W, B), ["rms_norm"])


def rotated(a, b, cos, sin):
    return [a * cos - b * sin, b * cos + a * sin]


def by_split(x, angles):
    return jnp.concatenate(rotated(*jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)), -1)


def by_strides(x, angles):
    a, b = (lax.slice_in_dim(x, start, None, 2, axis=-1) for start in (0, 1))
    return jnp.stack(rotated(a, b, jnp.cos(angles), jnp.sin(angles)), -1).reshape(x.shape)


def by_unfolding(x, angles):
    pairs = x.reshape(*x.shape[:-1], -1, 2)
    halves = rotated(pairs[..., 0], pairs[..., 1], jnp.cos(angles), jnp.sin(angles))
    return jnp.stack(halves, -1).reshape(x.shape)


def by_swapping(x, angles, second_angles=None):
    angles = jnp.concatenate([angles, angles if second_angles is None else second_angles], -1)
    return x * jnp.cos(angles) + jnp.concatenate([-x[..., 4:], x[..., :4]], -1) * jnp.sin(angles)


def with_one_sign(x, angles):
    (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos + b * sin, b * cos + a * sin], -1)


def split_but_interleaved(x, angles):
    halves = rotated(*jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles))
    return jnp.stack(halves, -1).reshape(x.shape)


def with_unequal_tables(x, angles):
    return by_swapping(x, angles, 2 * angles)


@pytest.mark.parametrize(
    ("rotate", "op"),
    [
        *((f, "rms_norm_rope") for f in (by_split, by_strides, by_unfolding, by_swapping)),
        *((f, "rms_norm") for f in (with_one_sign, split_but_interleaved, with_unequal_tables)),
    ],
)
def test_the_rotation(rotate, op):
    angles = normal((8, 1, 4), seed=4)
    check(lambda x, w, angles: rotate(plain_rms_norm(x, 1 + w), angles), (X, W, angles), [op])
