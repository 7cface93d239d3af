"""Arrays past 2^31 elements and grids past 65,535 programs, made on the device.

Only the last rows hold data, so those alone go to the oracle. An offset that wrapped around
would read zeros in their place, or leave them unwritten.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfused
from tests.ops.calls import CALLS, MOSAIC_OPS, check_call, sharing_weights
from tests.ops.harness import check, coin_flips
from tests.support import needs_hopper, normal

pytestmark = [pytest.mark.gpu, pytest.mark.huge]

ELEMENTS = 2**31
GIVEN = 16


def last_rows(*shape):
    return normal((GIVEN, *shape), "bfloat16", std=2)


def straddling_the_limit(fn, batch=None, limit=ELEMENTS):
    """Puts zeros before the rows given, so that half of those rows lie past the limit."""

    def padded(fn, rows):
        zeros = limit // max(a[0].size for a in rows.values()) - GIVEN // 2
        rows = {n: jnp.pad(a, [(zeros, 0)] + [(0, 0)] * (a.ndim - 1)) for n, a in rows.items()}
        if batch is None:
            return jax.tree.map(lambda y: y[zeros:], fn(**rows))
        rows = {n: a.reshape(batch, -1, *a.shape[1:]) for n, a in rows.items()}
        outputs = jax.vmap(lambda part: fn(**part))(rows)
        return jax.tree.map(lambda y: y[-1, -GIVEN:], outputs)

    return sharing_weights(fn, padded)


def through_vmap(fn):
    return straddling_the_limit(fn, batch=8)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("through", [straddling_the_limit, through_vmap])
def test_offsets(name, through, kernel):
    x = last_rows(2048)
    mask = {"mask": coin_flips(x.shape).astype("int16")} if name == "masked_softmax" else {}
    check_call(name, kernel, x, through=through, **mask)


@pytest.mark.parametrize("name", ["softmax", "rms_norm", "top_k", "cross_entropy"])
def test_offsets_in_wide_rows(name, kernel):
    check_call(name, kernel, last_rows(50_257), through=straddling_the_limit)


@pytest.mark.parametrize(
    ("op", "argument"), [(jaxfused.softmax, "where"), (jaxfused.masked_softmax, "mask")]
)
def test_offsets_in_a_full_size_boolean_mask(op, argument):
    """Pallas cannot address one, so the default must choose something that can."""
    x = last_rows(4096)
    check(op, None, x=x, through=straddling_the_limit, **{argument: coin_flips(x.shape)})


def test_offsets_in_rows_that_clusters_would_take():
    check_call("softmax", None, last_rows(131_072), through=straddling_the_limit)


@pytest.mark.parametrize("top_k", [5, None])
def test_offsets_in_sampling(top_k, kernel):
    def best(logits):
        options = dict(top_k=top_k, top_p=0.0, implementation=kernel)
        return jaxfused.sample(jax.random.key(0), logits, **options)

    logits = last_rows(50_257)
    padded = jnp.pad(logits, [(ELEMENTS // 50_257 - GIVEN // 2, 0), (0, 0)])
    tokens = np.asarray(best(padded))[-GIVEN:]
    np.testing.assert_array_equal(logits[np.arange(GIVEN), tokens], logits.max(-1))


def test_offsets_over_a_middle_axis(kernel):
    check(jaxfused.softmax, kernel, x=last_rows(64, 64), axis=1, through=straddling_the_limit)


@needs_hopper
@pytest.mark.parametrize("name", MOSAIC_OPS)
def test_the_largest_array_that_clusters_take(name):
    x = last_rows(32_768).astype("float32")
    through = functools.partial(straddling_the_limit, limit=2**30 - x.size)
    check_call(name, "mosaic_gpu", x, through=through)
