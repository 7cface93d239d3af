"""The softmaxes that `fuse` finds, and what they give where little or nothing is visible."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxfused
from tests.frameworks import nn
from tests.fuse.comparing import check, equations
from tests.support import normal

pytestmark = pytest.mark.all_cases

X = normal((2, 8, 8), std=3)
MASK = normal((8, 8), seed=1) > 0
MASK[3] = False
MASKED = ["masked_softmax"]


def by_hand(x, shift=lambda x: x.max(-1, keepdims=True), total=lambda e: e.sum(-1, keepdims=True)):
    masses = jnp.exp(x - shift(x))
    return masses / total(masses)


def hidden(x, mask, fill=-2e38):
    return jax.nn.softmax(jnp.where(mask, x, fill))


def scores(x):
    """The same numbers as a matrix product, which cannot hold a mask."""
    return x @ jnp.eye(8)


CASES = {
    "softmax": (lambda x, m: jax.nn.softmax(x), ["softmax"]),
    "another axis": (lambda x, m: jax.nn.softmax(x, 1), ["softmax"]),
    "by hand": (lambda x, m: by_hand(x), ["softmax"]),
    "log_softmax": (lambda x, m: jax.nn.log_softmax(x), ["log_softmax"]),
    "less logsumexp": (lambda x, m: x - jax.nn.logsumexp(x, -1, keepdims=True), ["log_softmax"]),
    "log_softmax of a sum": (lambda x, m: jax.nn.log_softmax(x + m - x[0]), ["log_softmax"]),
    "of a transpose": (lambda x, m: jax.nn.softmax(x.swapaxes(1, 2)), ["softmax"]),
    "a mask on a transpose": (lambda x, m: hidden(scores(x).swapaxes(0, 1), m[:, None]), MASKED),
    "a scale": (lambda x, m: jax.nn.softmax(x / jnp.sqrt(8)), MASKED),
    "a cap": (lambda x, m: jax.nn.softmax(jnp.tanh(x * 0.5 / 2) * 2), MASKED),
    "a bias": (lambda x, m: jax.nn.softmax(x * 0.5 + x[0] + 0), MASKED),
    "a mask": (lambda x, m: hidden(scores(x), m), MASKED),
    "a reshape": (lambda x, m: hidden(scores(x.reshape(16, 8)).reshape(x.shape), m), MASKED),
    "a traced scale": (lambda x, m: hidden(x[0, 0, 0] * scores(x) / x.max(), m), MASKED),
    "a mask of what to hide": (
        lambda x, m: jax.nn.softmax(jnp.where(~m, -1e30, scores(x))),
        MASKED,
    ),
    "causal": (lambda x, m: hidden(scores(x), jnp.tril(jnp.ones((8, 8), bool))), MASKED),
    "causal and a mask": (lambda x, m: hidden(scores(x), jnp.tril(m)), MASKED),
    "anticausal": (lambda x, m: hidden(scores(x), jnp.arange(8)[:, None] <= jnp.arange(8)), MASKED),
    "below the diagonal": (lambda x, m: hidden(scores(x), jnp.tri(8, k=-1, dtype=bool)), MASKED),
    "a cap and a small fill": (lambda x, m: hidden(5 * jnp.tanh(x), m, -1e4), MASKED),
    "a fill that shows": (lambda x, m: hidden(scores(x), m, -3.0), ["softmax"]),
    "a fill that logits reach": (lambda x, m: hidden(scores(x) * 1e9, m, -1e9), ["softmax"]),
    "two masks": (lambda x, m: hidden(jnp.where(m.T, x, -2e38), m), ["softmax"]),
    "two masks and a reshape": (
        lambda x, m: hidden(jnp.where(~m.ravel(), x.reshape(2, 64), -2e38).reshape(x.shape), m),
        ["softmax"],
    ),
    "an additive mask too": (lambda x, m: hidden(scores(x) + m.T * -2e38, m), ["softmax"]),
    "a stopped sum": (
        lambda x, m: by_hand(x, total=lambda e: lax.stop_gradient(e.sum(-1, keepdims=True))),
        [],
    ),
    "the sum of another row": (lambda x, m: by_hand(x, total=lambda e: e.sum(-1)[:, None]), []),
    "a sink": (lambda x, m: by_hand(x, total=lambda e: 1 + e.sum(-1, keepdims=True)), []),
    "a stopped logsumexp": (
        lambda x, m: x - lax.stop_gradient(jax.nn.logsumexp(x, -1, keepdims=True)),
        [],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_spelling(name):
    fn, ops = CASES[name]
    check(fn, (X, MASK), ops)


@pytest.mark.internals
def test_the_custom_derivative_that_jax_gives_its_softmax():
    with jax.softmax_custom_jvp(True):
        check(lambda x: jax.nn.softmax(x), (X,), ["softmax"])


def test_a_row_with_nothing_visible_stays_uniform_even_over_nans():
    x = X.copy()
    x[:, 3] = np.nan
    [weights] = check(lambda x, m: hidden(scores(x), m), (x, MASK), MASKED)
    np.testing.assert_array_equal(weights[:, 3], 1 / 8)


@pytest.mark.parametrize("low", [-2e38, -np.inf])
def test_logits_that_arrive_masked_do_not_outweigh_the_fill(low):
    check(hidden, (np.where(MASK, np.float32(low), X), MASK), ["softmax"])


def test_a_log_softmax_that_rounds_only_its_result_keeps_its_exact_gradient():
    def widened(x):
        return jax.nn.log_softmax(x.astype(jnp.float32)).astype(x.dtype)

    check(widened, (X.astype(jnp.bfloat16),), [], tolerance=0)
    check(jax.nn.log_softmax, (X.astype(jnp.bfloat16),), ["log_softmax"])


def test_a_row_that_minus_infinity_hides_gives_zeros_for_nans():
    fused = jaxfused.fuse(hidden)(X, MASK, -jnp.inf)
    np.testing.assert_allclose(fused, jnp.nan_to_num(hidden(X, MASK, -jnp.inf)), atol=1e-6)


def requests(fn, *args):
    jaxpr = jax.make_jaxpr(jaxfused.fuse(fn))(*args)
    return [eqn.params["request"] for eqn in equations(jaxpr) if "request" in eqn.params]


@pytest.mark.parametrize(
    "attend",
    [
        lambda q: nn.dot_product_attention(q, q, q, mask=nn.make_causal_mask(q[..., 0, 0])),
        lambda q: jax.nn.dot_product_attention(q, q, q, is_causal=True),
    ],
)
def test_a_causal_mask_is_not_read(attend):
    query = normal((2, 8, 2, 4))
    check(attend, (query,), MASKED)
    [request] = requests(attend, query)
    assert (request.operands, request.op.window) == (("x",), (None, 0))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_uniform_rows_are_put_in_after_the_product_with_the_values(dtype):
    def attend(query, value, mask):
        return nn.dot_product_attention(query, query, value, mask=mask)

    inputs = normal((2, 8, 2, 4), dtype), normal((2, 8, 2, 4), dtype, seed=1), MASK
    check(attend, inputs, MASKED)
    program = equations(jax.make_jaxpr(jaxfused.fuse(attend))(*inputs))
    chosen = [eqn.outvars[0].aval.shape for eqn in program if eqn.primitive.name == "select_n"]
    assert chosen
    assert (2, 2, 8, 8) not in chosen


def test_a_decoding_step_keeps_its_softmax():
    check(lambda x, m: hidden(scores(x), m), (X[:, :1], MASK[:1]), [])


def test_top_k():
    check(lambda x: lax.top_k(x, 3), (X.round(),), ["top_k"])


@pytest.mark.parametrize("sizes", [[3, 0, 5], [1, 2, 1]])
def test_ragged_dot(sizes):
    check(lax.ragged_dot, (X[0], normal((3, 8, 4)), np.int32(sizes)), ["ragged_dot"])
