"""Seeded random shapes, float types, masks and options, against the oracles."""

import numpy as np
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import jaxfused
from tests.ops.calls import cross_entropy
from tests.ops.harness import FLOATS, check, coin_flips, integers
from tests.ops.selection_oracles import probabilities
from tests.support import normal

# Each example is a compile, so there are few of them and a failure is not shrunk.
seeded = settings(
    max_examples=5,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=[HealthCheck.too_slow],
)
seeds = st.integers(0, 2**16)


@st.composite
def arrays(draw, least_rank=1):
    leading = draw(st.lists(st.integers(1, 7), min_size=least_rank - 1, max_size=3))
    shape = (*leading, draw(st.integers(1, 300)))
    spread = draw(st.sampled_from([1, 0.01, 10]))
    return normal(shape, draw(st.sampled_from(FLOATS)), draw(seeds), std=spread)


@st.composite
def shapes_broadcasting_to(draw, shape):
    kept = shape[draw(st.integers(0, len(shape))) :]
    return tuple(draw(st.sampled_from([size, 1])) for size in kept)


def masks(shape):
    heads = st.sampled_from([0.7, 0.05, 1])
    return st.builds(coin_flips, shapes_broadcasting_to(shape), seeds, heads=heads)


def floats(shape):
    return st.builds(normal, shapes_broadcasting_to(shape), st.just("float32"), seeds)


def axes(x):
    return st.integers(-x.ndim, x.ndim - 1)


def some_of(**options):
    return st.fixed_dictionaries({}, optional=options)


@seeded
@given(op=st.sampled_from([jaxfused.softmax, jaxfused.log_softmax]), x=arrays(), data=st.data())
def test_softmax(implementation, op, x, data):
    check(op, implementation, x=x, **data.draw(some_of(axis=axes(x), where=masks(x.shape))))


@seeded
@given(x=arrays(least_rank=2), data=st.data())
def test_masked_softmax(implementation, x, data):
    options = some_of(
        mask=masks(x.shape),
        bias=floats(x.shape),
        sinks=floats(x.shape[:-1]),
        scale=st.just(0.125) | floats(()),
        softcap=st.just(5.0),
        is_causal=st.just(True),
        local_window_size=st.tuples(st.integers(0, 5), st.integers(0, 100)),
    )
    check(jaxfused.masked_softmax, implementation, x=x, **data.draw(options))


@seeded
@given(x=arrays(), adds=st.booleans(), data=st.data())
def test_rms_norm(implementation, x, adds, data):
    axis = data.draw(axes(x))
    scale = normal(x.shape[axis], data.draw(st.sampled_from(FLOATS)), seed=1)
    op = jaxfused.add_rms_norm if adds else jaxfused.rms_norm
    residual = {"residual": normal(x.shape, x.dtype, seed=2)} if adds else {}
    check(op, implementation, x=x, scale=scale, axis=axis, **residual)


@seeded
@given(x=arrays(), adds=st.booleans(), data=st.data())
def test_layer_norm(implementation, x, adds, data):
    axis = data.draw(axes(x))
    weight = st.builds(normal, st.just(x.shape[axis]), st.sampled_from(FLOATS), seeds)
    op = jaxfused.add_layer_norm if adds else jaxfused.layer_norm
    residual = {"residual": normal(x.shape, x.dtype, seed=2)} if adds else {}
    weights = data.draw(some_of(scale=weight, bias=weight))
    check(op, implementation, x=x, axis=axis, **weights, **residual)


@seeded
@given(x=arrays(), interleaved=st.booleans(), data=st.data())
def test_rms_norm_rope(implementation, x, interleaved, data):
    pairs = data.draw(st.integers(0, x.shape[-1] // 2))
    shape = (*data.draw(shapes_broadcasting_to(x.shape[:-1])), pairs)
    arrays = dict(scale=normal(x.shape[-1], seed=1), cos=normal(shape, seed=2), sin=normal(shape))
    options = dict(interleaved=interleaved, rotary_dim=2 * pairs)
    check(jaxfused.rms_norm_rope, implementation, x=x, **arrays, **options)


@seeded
@given(x=arrays(), data=st.data())
def test_top_k(implementation, x, data):
    axis = data.draw(axes(x))
    k = data.draw(st.integers(1, min(x.shape[axis], 20)))
    check(jaxfused.top_k, implementation, operand=np.round(x).astype(x.dtype), k=k, axis=axis)


@seeded
@given(logits=arrays(), data=st.data())
def test_routing(implementation, logits, data):
    k = data.draw(st.integers(1, min(logits.shape[-1], 10)))
    options = some_of(
        score=st.sampled_from(["sigmoid", "sqrt_softplus", "identity"]),
        renormalize=st.just(False),
        token_mask=masks(logits.shape[:-1]),
    )
    check(jaxfused.top_k_routing, implementation, logits=logits, k=k, **data.draw(options))


@seeded
@given(logits=arrays(), data=st.data())
def test_cross_entropy(implementation, logits, data):
    axis = data.draw(axes(logits))
    labels = integers(tuple(np.delete(logits.shape, axis)), 0, logits.shape[axis])
    options = some_of(
        where=st.just(coin_flips(logits.shape)),
        ignore_index=st.just(0),
        label_smoothing=st.just(0.2),
        z_loss=st.just(1e-3),
        softcap=st.just(5.0),
    )
    arguments = dict(logits=logits, labels=labels, axis=axis, **data.draw(options))
    check(cross_entropy, implementation, **arguments)


@seeded
@given(logits=arrays(), data=st.data())
def test_log_probs(implementation, logits, data):
    rows = logits.shape[:-1]
    options = some_of(
        temperature=st.just(0.7) | floats(rows).map(lambda noise: np.asarray(0.5 + abs(noise))),
        ignore_index=st.just(0),
        softcap=st.just(5.0),
    )
    arguments = dict(logits=logits, labels=integers(rows, 0, logits.shape[-1]))
    check(jaxfused.log_probs, implementation, **arguments, **data.draw(options))


@seeded
@given(logits=arrays(), beta=st.sampled_from([0, 1, 0.5, 0.1, 0.8]), data=st.data())
def test_distillation_loss(implementation, logits, beta, data):
    rows = data.draw(shapes_broadcasting_to(logits.shape[:-1]))
    teacher = normal((*rows, logits.shape[-1]), seed=data.draw(seeds), std=3)
    options = data.draw(some_of(temperature=st.sampled_from([0.7, 4])))
    arguments = dict(logits=logits, teacher_logits=teacher, beta=beta)
    check(jaxfused.distillation_loss, implementation, **arguments, **options)


@seeded
@given(logits=arrays(), seed=seeds, data=st.data())
def test_sample_draws_only_what_is_kept(implementation, logits, seed, data):
    rng, rows = np.random.default_rng(seed), logits.shape[:-1]

    def up_to(most, dtype="float32"):
        return shapes_broadcasting_to(rows).map(lambda s: rng.uniform(0.01, most, s).astype(dtype))

    filters = dict(top_k=up_to(20, "int32"), top_p=up_to(1), min_p=up_to(1))
    options = data.draw(some_of(temperature=up_to(3), **filters))
    tokens = jaxfused.sample(np.uint32([0, seed]), logits, implementation=implementation, **options)
    assert tokens.shape == rows
    for row, token in np.ndenumerate(tokens):
        own = {name: np.broadcast_to(option, rows)[row] for name, option in options.items()}
        assert token >= 0
        assert probabilities(logits[row], **own)[token] > 0
