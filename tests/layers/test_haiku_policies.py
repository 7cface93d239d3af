"""Haiku's mixed-precision policies, which it looks up by a module's exact class."""

import jax
import jax.numpy as jnp
import pytest

import jaxfused
from tests.frameworks import Lazy, hk
from tests.layers.test_norm_layers import SHAPE, each_norm
from tests.support import assert_close, normal

jmp = Lazy("jmp")
X = jnp.asarray(normal(SHAPE, "bfloat16"))


def run(norm, cls, **options):
    model = norm.haiku_model(cls, axis=-1, **options)
    params = model.init(jax.random.key(0), X)
    records = jaxfused.explain(model.apply, params, X)
    return jax.tree.leaves(params), model.apply(params, X), records


def dtypes(params, y):
    return [param.dtype for param in params], y.dtype


@each_norm
@pytest.mark.parametrize("policy", ["p=f32,c=f32,o=f32", "p=f32,c=bf16,o=f16"])
def test_a_policy_for_haikus_class_holds_for_ours(norm, policy):
    ours, theirs = norm.haiku
    with hk.mixed_precision.push_policy(theirs, jmp.get_policy(policy)):
        params, y, [record] = run(norm, ours)
        expected_params, expected, _ = run(norm, theirs)
    assert dtypes(params, y) == dtypes(expected_params, expected)
    assert (record.op, record.dtype) == (norm.op, jmp.get_policy(policy).compute_dtype)
    assert_close(y, expected, tolerance=2e-2 if "bf16" in policy else 1e-5)
    assert hk.mixed_precision.get_policy(ours) is None
    assert run(norm, ours)[1].dtype == X.dtype


@each_norm
def test_a_policy_for_our_class_wins_and_a_subclass_inherits_none(norm):
    ours, theirs = norm.haiku

    class Subclass(ours):
        pass

    with hk.mixed_precision.push_policy(theirs, jmp.get_policy("f32")):
        assert run(norm, Subclass)[1].dtype == X.dtype
        with hk.mixed_precision.push_policy(ours, jmp.get_policy("f16")):
            assert run(norm, ours)[1].dtype == jnp.float16


@each_norm
def test_an_interceptor_sees_one_call(norm):
    seen = []

    def record(call, args, kwargs, context):
        seen.append((type(context.module), context.method_name))
        return call(*args, **kwargs)

    def layer(**options):
        def call(x):
            with hk.intercept_methods(record):
                return module(x)

        module = norm.haiku[0](**options)
        return call

    norm.haiku_model(layer, axis=-1).init(jax.random.key(0), X)
    assert seen == [(norm.haiku[0], "__call__")]
