"""Each `RMSNorm` against the class that it replaces."""

import pickle

import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx, serialization

import jaxfused.haiku
import jaxfused.linen
import jaxfused.nnx
from tests.layers.parity import assert_replaces, assert_same_error, assert_same_trees
from tests.support import assert_close, normal

SHAPE = (2, 6, 24)
KERNEL, FRAMEWORK = ["rms_norm"], []
MASK = normal(SHAPE, seed=1) > -0.5
bf16, f16, f32 = jnp.bfloat16, jnp.float16, jnp.float32


def uneven(*args):
    """An initialiser for Flax (key, shape, dtype) and for Haiku (shape, dtype)."""
    shape, dtype = args[-2:]
    return jnp.asarray(normal(tuple(shape), seed=2) + 1, dtype)


def with_named_batch(fn):
    return jax.vmap(fn, in_axes=(None, 0), axis_name="batch")


def halving_promotion(arrays, dtype):
    return tuple(a.astype(f32) / 2 for a in arrays)


FLAX_CASES = {
    "no scale": (bf16, dict(use_scale=False, reduction_axes=1), KERNEL),
    "defaults": (f32, {}, KERNEL),
    "half input is promoted": (bf16, {}, KERNEL),
    "half result": (f32, dict(dtype=bf16, use_fast_variance=False), KERNEL),
    "half parameters": (f16, dict(param_dtype=f16), KERNEL),
    "two axes": (f32, dict(reduction_axes=(-1, 1), feature_axes=(1, 2)), KERNEL),
    "middle axis, epsilon": (f32, dict(reduction_axes=1, feature_axes=-2, epsilon=0.5), KERNEL),
    "scale on other axes": (f32, dict(reduction_axes=(1, 2)), FRAMEWORK),
    "array epsilon": (f32, dict(epsilon=np.array(0.5, np.float32)), FRAMEWORK),
    "mask": (f32, dict(mask=MASK), FRAMEWORK),
    "axis name": (f32, dict(axis_name="batch"), FRAMEWORK),
}
LINEN_CASES = {"half reductions": (bf16, dict(force_float32_reductions=False), FRAMEWORK)}
NNX_CASES = {"own promotion": (bf16, dict(promote_dtype=halving_promotion, epsilon=1.0), KERNEL)}
HAIKU_CASES = {
    "eps and name": (f32, dict(axis=2, eps=0.5, name="final"), KERNEL),
    "half": (bf16, dict(axis=-1), KERNEL),
    "no scale": (f16, dict(axis=(1, 2), create_scale=False, scale_init=None), KERNEL),
    "slice": (f32, dict(axis=slice(1, None), param_axis=(2, 1)), KERNEL),
    "middle axis": (f32, dict(axis=1, param_axis=slice(1, 2)), KERNEL),
    "scale on other axes": (f32, dict(axis=(1, 2)), FRAMEWORK),
}


def over(cases):
    return pytest.mark.parametrize(("dtype", "options", "kernels"), cases.values(), ids=cases)


@over(FLAX_CASES | LINEN_CASES)
def test_linen(dtype, options, kernels):
    options, x = dict(options), normal(SHAPE, dtype)
    mask = options.pop("mask", None)

    def build(cls):
        layer = cls(scale_init=uneven, **options)

        def apply(variables, x):
            return layer.apply(variables, x, mask=mask)

        variables = jax.jit(layer.clone(axis_name=None).init)(jax.random.key(0), x)
        return variables, with_named_batch(apply) if layer.axis_name else apply

    (variables, ours), (expected, theirs) = map(build, (jaxfused.linen.RMSNorm, nn.RMSNorm))
    assert_same_trees(variables, expected, tolerance=0)
    assert_replaces(ours, theirs, variables, x, kernels=kernels)


@over(FLAX_CASES | NNX_CASES)
def test_nnx(dtype, options, kernels):
    options, x = dict(options), normal(SHAPE, dtype)
    mask = options.pop("mask", None)
    features = int(np.prod(np.take(SHAPE, options.get("feature_axes", -1))))

    def build(cls):
        layer = cls(features, scale_init=uneven, rngs=nnx.Rngs(0), **options)
        graph, params, rest = nnx.split(layer, nnx.Param, ...)

        def apply(params, x):
            return nnx.merge(graph, params, rest)(x, mask)

        return params, with_named_batch(apply) if layer.axis_name else apply

    (params, ours), (expected, theirs) = map(build, (jaxfused.nnx.RMSNorm, nnx.RMSNorm))
    assert_same_trees(params, expected, tolerance=0)
    assert_replaces(ours, theirs, params, x, kernels=kernels)


def haiku_model(cls, **options):
    options = {"scale_init": uneven, **options}
    return hk.without_apply_rng(hk.transform(lambda x: cls(**options)(x)))


@over(HAIKU_CASES)
def test_haiku(dtype, options, kernels):
    x = normal(SHAPE, dtype)
    ours, theirs = (haiku_model(cls, **options) for cls in (jaxfused.haiku.RMSNorm, hk.RMSNorm))
    params = jax.jit(ours.init)(None, x)
    assert_same_trees(params, jax.jit(theirs.init)(None, x), tolerance=0)
    assert_replaces(ours.apply, theirs.apply, params, x, kernels=kernels)


def test_haiku_promotes_to_the_dtype_of_a_loaded_scale():
    ours, theirs = (haiku_model(cls, axis=-1) for cls in (jaxfused.haiku.RMSNorm, hk.RMSNorm))
    params = {"rms_norm": {"scale": uneven(SHAPE[-1:], f32)}}
    assert_replaces(ours.apply, theirs.apply, params, normal(SHAPE, bf16), kernels=KERNEL)


def linen_checkpoint(writer, reader, x):
    def model(cls, **options):
        return nn.Sequential([lambda x: cls(**options)(x)])

    written, blank = model(writer, scale_init=uneven), model(reader)
    variables = jax.jit(written.init)(jax.random.key(0), x)
    assert list(variables["params"]) == ["RMSNorm_0"]
    template = jax.eval_shape(blank.init, jax.random.key(0), x)
    loaded = serialization.from_bytes(template, serialization.to_bytes(variables))
    return jax.jit(blank.apply)(loaded, x), jax.jit(written.apply)(variables, x)


def nnx_checkpoint(writer, reader, x):
    written = writer(x.shape[-1], scale_init=uneven, rngs=nnx.Rngs(0))
    blank = reader(x.shape[-1], rngs=nnx.Rngs(0))
    saved = serialization.msgpack_serialize(nnx.to_pure_dict(nnx.state(written)))
    nnx.update(blank, serialization.msgpack_restore(saved))
    return jax.jit(lambda: (blank(x), written(x)))()


def haiku_checkpoint(writer, reader, x):
    written, blank = haiku_model(writer, axis=-1), haiku_model(reader, axis=-1, scale_init=None)
    params = jax.jit(written.init)(None, x)
    loaded = pickle.loads(pickle.dumps(params))
    return jax.jit(blank.apply)(loaded, x), jax.jit(written.apply)(params, x)


@pytest.mark.parametrize("direction", [1, -1], ids=["from ours", "to ours"])
@pytest.mark.parametrize(
    ("move", "classes"),
    [
        (linen_checkpoint, (jaxfused.linen.RMSNorm, nn.RMSNorm)),
        (nnx_checkpoint, (jaxfused.nnx.RMSNorm, nnx.RMSNorm)),
        (haiku_checkpoint, (jaxfused.haiku.RMSNorm, hk.RMSNorm)),
    ],
    ids=["linen", "nnx", "haiku"],
)
def test_a_checkpoint_moves(move, classes, direction):
    assert_close(*move(*classes[::direction], normal(SHAPE)))


def test_linen_keeps_partitioning_metadata():
    layer = jaxfused.linen.RMSNorm(scale_init=nn.with_partitioning(uneven, ("model",)))
    variables = jax.eval_shape(layer.init, jax.random.key(0), normal(SHAPE))
    assert nn.get_partition_spec(variables) == {"params": {"scale": jax.P("model")}}


def test_nnx_keeps_metadata():
    layer = jaxfused.nnx.RMSNorm(4, scale_metadata={"role": "gain"}, rngs=nnx.Rngs(0))
    assert layer.scale.get_metadata()["role"] == "gain"


@pytest.mark.parametrize("mask", [None, MASK], ids=["kernel", "framework"])
def test_linen_captures_one_intermediate_a_call(mask):
    layer = jaxfused.linen.RMSNorm(use_scale=False)
    _, state = jax.eval_shape(
        lambda x: layer.apply({}, x, mask=mask, capture_intermediates=True), normal(SHAPE)
    )
    assert len(state["intermediates"]["__call__"]) == 1


def test_nnx_widens_half_input_inside_the_kernel():
    layer = jaxfused.nnx.RMSNorm(SHAPE[-1], rngs=nnx.Rngs(0))
    (call,) = jaxfused.explain(lambda x: layer(x), normal(SHAPE, bf16))
    assert jnp.dtype(call.dtype) == bf16


@pytest.mark.parametrize("dtype", [np.int32, np.complex64])
def test_other_dtypes_give_the_frameworks_result(dtype):
    x = normal(SHAPE, dtype, std=9)

    def results(linen_norm, nnx_norm, haiku_norm):
        return (
            linen_norm(use_scale=False).apply({}, x),
            nnx_norm(SHAPE[-1], rngs=nnx.Rngs(0))(x),
            haiku_model(haiku_norm, axis=-1, create_scale=False, scale_init=None).apply({}, x),
        )

    ours = results(jaxfused.linen.RMSNorm, jaxfused.nnx.RMSNorm, jaxfused.haiku.RMSNorm)
    for actual, expected in zip(ours, results(nn.RMSNorm, nnx.RMSNorm, hk.RMSNorm), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("options", [dict(dtype=jnp.int32), dict(reduction_axes=3)], ids=str)
def test_linen_raises_flaxs_errors(options):
    def call(cls):
        return lambda: cls(use_scale=False, **options).apply({}, normal(SHAPE))

    assert_same_error(call(jaxfused.linen.RMSNorm), call(nn.RMSNorm))
