"""Compares a layer with the one that it replaces."""

import jax
import jax.numpy as jnp
import pytest

import jaxfused
from tests.support import assert_close, normal


def kernels_in(fn, *args):
    """The ops of `fn` that run as kernels."""
    return {call.op for call in jaxfused.explain(fn, *args) if call.implementation != "xla"}


def both_ways(*ops):
    return {*ops, *(f"{op}_backward" for op in ops)}


def with_gradients(fn):
    """Adds the gradients of `fn`'s arguments under a random cotangent."""

    def run(*args):
        output, pull_back = jax.vjp(fn, *args)
        return output, pull_back(jax.tree.map(lambda y: normal(y.shape, y.dtype, 99), output))

    return run


def assert_same_trees(actual, expected, tolerance):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, leaf), wanted in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        name = jax.tree_util.keystr(path)
        assert leaf.dtype == wanted.dtype, name
        assert_close(leaf, wanted, axis=None, tolerance=tolerance, name=name)


def assert_replaces(ours, theirs, *args, kernels):
    """Checks outputs, gradients and dtypes, and that exactly these ops ran as kernels."""
    ours, theirs = jax.jit(with_gradients(ours)), with_gradients(theirs)
    assert kernels_in(ours, *args) == both_ways(*kernels)
    actual, expected = jax.jit(lambda *args: (ours(*args), theirs(*args)))(*args)
    # The frameworks round every step to the narrowest dtype in play.
    coarsest = max(float(jnp.finfo(a.dtype).eps) for a in jax.tree.leaves((args, expected)))
    assert_same_trees(actual, expected, tolerance=max(2e-5, 4 * coarsest))


def assert_same_error(ours, theirs):
    with pytest.raises((AssertionError, IndexError, TypeError, ValueError)) as expected:
        jax.eval_shape(theirs)
    with pytest.raises(expected.type) as actual:
        jax.eval_shape(ours)
    assert str(actual.value) == str(expected.value)
