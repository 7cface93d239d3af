"""Compares a function under `fuse` with the function itself."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxfused
from tests.support import normal

# The error that is allowed, relative to the largest entry of an array.
TOLERANCES = {"float32": 2e-5, "float16": 2**-7, "bfloat16": 2**-4}


def replaced(fn, *args):
    """The ops that `fuse` puts into `fn`, in program order."""
    records = jaxfused.explain(jaxfused.fuse(fn), *args)
    return [record.op for record in records if "; replaces " in record.reason]


def is_float(array):
    return jnp.issubdtype(array.dtype, jnp.floating)


def with_gradients(fn):
    """A function that returns the results of `fn`, and the gradients of its float arguments."""

    def run(*args):
        leaves, tree = jax.tree.flatten(args)
        floats = {i: leaf for i, leaf in enumerate(leaves) if is_float(leaf)}

        def of_floats(floats):
            given = [floats.get(i, leaf) for i, leaf in enumerate(leaves)]
            results = jax.tree.leaves(fn(*jax.tree.unflatten(tree, given)))
            return list(filter(is_float, results)), results

        differentiable, pull_back, results = jax.vjp(of_floats, floats, has_aux=True)
        cotangents = [jnp.zeros_like(y) + normal(y.shape, y.dtype, seed=7) for y in differentiable]
        return results, pull_back(cotangents)

    # On a GPU, XLA would otherwise drop a cast to a narrow float from one program only.
    return jax.jit(run, compiler_options={"xla_allow_excess_precision": False})


def assert_same(actual, expected, tolerance=None):
    """Compare types and values. NaNs and infinities must be in the same places."""
    actual, expected = jax.tree.leaves(actual), jax.tree.leaves(expected)
    assert list(map(jax.typeof, actual)) == list(map(jax.typeof, expected))
    if tolerance is None:
        tolerance = max(TOLERANCES.get(array.dtype.name, 0) for array in expected)
    for number, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        ours, theirs = np.asarray(ours, np.float64), np.asarray(theirs, np.float64)
        size = np.abs(theirs[np.isfinite(theirs)]).max(initial=0.01)
        np.testing.assert_allclose(ours, theirs, 0, tolerance * size, err_msg=f"array {number}")


def check(fn, args, ops, tolerance=None):
    """Assert that `fuse` makes exactly the calls `ops`, and keeps the results and gradients."""
    assert replaced(fn, *args) == list(ops)
    fused = with_gradients(jaxfused.fuse(fn))(*args)
    assert_same(fused, with_gradients(fn)(*args), tolerance)
    return fused[0]


def equations(jaxpr):
    """Yield the equations of a jaxpr and of all those inside it."""
    for eqn in getattr(jaxpr, "jaxpr", jaxpr).eqns:
        yield eqn
        for inner in jax.extend.core.jaxprs_in_params(eqn.params):
            yield from equations(inner)


def primitives(fn, *args):
    return [eqn.primitive.name for eqn in equations(jax.make_jaxpr(fn)(*args))]


def plain_rms_norm(x, scale, epsilon=1e-6):
    return x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + epsilon) * scale
