"""Builds programs from the table of ops, and reads their results and their lowered text."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np

from tests.support import TRITON_BACKENDS, abstract_h100, assert_close, readable


def floats(tree):
    return [leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.floating)]


def with_operands(inputs, positions, values):
    replacements = dict(zip(positions, values, strict=True))
    return [replacements.get(position, x) for position, x in enumerate(inputs)]


def with_gradients(op, fn):
    """Makes `fn`, which takes `op`'s operands, return (results, gradients of the float ones)."""

    def program(*inputs):
        def forward(*values):
            results = jax.tree.leaves(fn(*with_operands(inputs, op.differentiable, values)))
            return floats(results), results

        values = [inputs[position] for position in op.differentiable]
        float_results, pullback, results = jax.vjp(forward, *values, has_aux=True)
        # These cotangents differ along a row, and have the results' sharding and shape for free.
        return results, list(pullback([jnp.sin(2 * y + 1) for y in float_results]))

    return program


def fused_program(op, implementation):
    return with_gradients(op, op.call(implementation))


@functools.cache
def _compiled_plain_program(op):
    return jax.jit(with_gradients(op, op.plain))


def expected(op, inputs):
    """Plain JAX's (results, gradients), compiled once for all the tests."""
    return jax.device_get(_compiled_plain_program(op)(*inputs))


def stack(trees, axis=0):
    return jax.tree.map(lambda *leaves: np.stack(leaves, axis), *trees)


def assert_same(actual, expected):
    """Compares whole arrays: the faults sought here move, drop or repeat entries."""
    pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    for position, (got, wanted) in enumerate(pairs):
        assert got.dtype == wanted.dtype, f"leaf {position}"
        # Operands and cotangents are of order 1, and a gradient's terms may cancel.
        assert_close(got, wanted, axis=None, slack=10, size=1.0, name=f"leaf {position}")


def lower_for(platform, fn, *args):
    return readable(jax.jit(fn).trace(*args).lower(lowering_platforms=(platform,)))


def lower_for_h100(fn, *args):
    with abstract_h100():
        return lower_for("cuda", fn, *args)


def launches(text):
    """The lines of lowered text that launch a jaxfused kernel."""
    return re.findall(r"^.*stablehlo\.custom_call.*jaxfused_.*$", text, re.MULTILINE)


def ran(records):
    return [(record.op, record.implementation) for record in records]


def ran_on_triton(records):
    """The ops of the records, all of which must have got one of the two Triton back ends."""
    assert {record.implementation for record in records} <= set(TRITON_BACKENDS), records
    return [record.op for record in records]


def both_directions_on(op, implementation):
    return [(direction, implementation) for direction in op.directions]


def abstract_device(kind, platform):
    """A context in which JAX lowers for a device that need not be here."""
    device = jax.sharding.AbstractDevice(kind, None, platform)
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device))
