"""`sample`, against a float64 sort. Draws are seeded, so every verdict repeats."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.random import threefry_2x32
from jax.sharding import PartitionSpec as P

import jaxfused
from jaxfused._kernels import interpret
from jaxfused._ops.sampling import rules as sampling_rules
from jaxfused._ops.sampling.kernels import blocks as sampling_blocks
from tests.dispatch.meshes import AUTO, EXPLICIT, cpu_mesh
from tests.ops.drawing import KEY, SETTINGS, assert_drawn_from, draws, fits, program, replayed
from tests.ops.selection_oracles import probabilities
from tests.support import TRITON_BACKENDS, abstract_h100, cuda_kernels, normal

INF, NAN = np.inf, np.nan
WIDE = 8300  # Just enough for top-p to have candidates.


@pytest.mark.ragged
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_the_kept_set_and_the_distribution(dtype, implementation):
    logits = normal(300, dtype, std=2)
    tokens = draws(implementation, 600, logits, SETTINGS)
    for own, setting in zip(tokens, SETTINGS, strict=True):
        expected = probabilities(logits, **setting)
        assert_drawn_from(own, expected)
        assert set(own) >= set(np.flatnonzero(expected > 0.02)), setting
    assert not fits(tokens[0], probabilities(logits, temperature=0.8)), "the test has no power"


@pytest.mark.ragged
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_candidates_are_fair_whether_or_not_one_is_accepted(dtype, implementation):
    """Most rows reject all their candidates under a top-p of 0.1, and few under one of 0.8."""
    logits = normal(WIDE, dtype, std=1.5)
    settings = [dict(top_p=0.1), dict(top_p=0.8), dict(top_p=0.9, min_p=0.2, temperature=1.3)]
    for own, setting in zip(draws(implementation, 200, logits, settings), settings, strict=True):
        assert_drawn_from(own, probabilities(logits, **setting))


def test_every_row_and_attempt_has_random_numbers_of_its_own(kernel):
    """A replay shows a reused counter or a wrong mass in far fewer draws than a histogram."""
    logits, top_p = normal((96, WIDE), std=1.5), np.resize(np.float32([0.02, 0.1, 0.5]), 96)
    # In these, the second best token is kept by 3% of the mass above it.
    logits[64:], top_p[64:] = hard_row(WIDE, np.log([0.105, 0.1, *[0.0795] * 10])), 0.108
    tokens = jaxfused.sample(KEY, logits, top_p=top_p, implementation=kernel)
    candidates = sampling_blocks.CANDIDATES
    expected, attempts = np.transpose(
        [replayed(logits[row], row, candidates, top_p[row]) for row in range(96)]
    )
    assert set(attempts) >= set(range(1, candidates + 3))
    np.testing.assert_array_equal(tokens, expected)


@pytest.mark.parametrize(
    ("width", "options", "launches"),
    [(WIDE, {}, 4), (WIDE, dict(top_k=5), 2), (8192, {}, 2)],
    ids=str,
)
def test_only_top_p_on_wide_rows_has_candidates(width, options, launches):
    fn = functools.partial(jaxfused.sample, KEY, top_p=0.9, **options)
    assert len(cuda_kernels(fn, normal((2, width)))) == launches


def hard_row(width, logits):
    """They lie in different blocks, among impossible classes."""
    row = np.full(width, -INF, np.float32)
    row[70 * np.arange(len(logits))] = logits
    return row


# Logits, options, and the tokens' probabilities or the one result.
HARD = [
    *(((0, 1, 5, 2), dict(top_p=p), 2) for p in (0, 1e-8, 1e-3, -1)),
    (np.log([0.5, 0.3, 0.2]), dict(temperature=0.5, top_p=0.6), 0),
    (np.log([0.4, 0.3, 0.2, 0.1]), dict(top_k=2, top_p=0.55), 0),
    (np.log([0.5, 0.3, 0.2]), dict(top_p=0.55, min_p=0.5), [0.625, 0.375]),
    *(((-INF, 1, 3, 3), dict(temperature=t, top_p=0.9), 2) for t in (0, -1, NAN)),
    ((-INF, 1, 3), {}, [0, 0.119, 0.881]),
    ((-INF, 1, 3), dict(top_k=-1, top_p=NAN, min_p=NAN), [0, 0.119, 0.881]),
    ((-INF, 1, 3), dict(top_k=2**31 - 1, top_p=7, min_p=-1), [0, 0.119, 0.881]),
    ((-INF, 1, 3), dict(top_k=3), [0, 0.119, 0.881]),
    ((-INF, 1, 3), dict(temperature=INF), [0, 0.5, 0.5]),
    ((3, 1, 3), dict(temperature=1e-36), [0.5, 0, 0.5]),
    *(
        ((0.0, -1, -0.0), option, [0.5, 0, 0.5])
        for option in (dict(top_k=1), dict(top_p=0.1), dict(min_p=1), dict(min_p=9))
    ),
    ((-3, -2, -3, -4), dict(top_k=2), [0.212, 0.576, 0.212]),
    (2**23 + np.arange(3), dict(min_p=0.2), [0, 0.269, 0.731]),
    ((3e38, -3e38, 3e38), dict(top_k=3, top_p=0.9), [0.5, 0, 0.5]),
    ((1, INF, INF), dict(top_k=1, top_p=0.5), 1),
    *((row, {"temperature": t, "top_k": 2}, -1) for t in (0, 1) for row in ((1, 2, NAN), (-INF,))),
    ((1, INF, INF), dict(top_p=0.5), 1),
    *((row, dict(top_p=0.5), -1) for row in ((INF, 2, NAN), (1, 2, NAN), (-INF,))),
]


@pytest.mark.ragged
@pytest.mark.parametrize("width", [300, WIDE])
def test_hard_rows(width, implementation):
    cases = [case for case in HARD if width < WIDE or "top_k" not in case[1]]
    logits = np.stack([hard_row(width, row) for row, _, _ in cases])
    tokens = draws(implementation, 60, logits, [setting for _, setting, _ in cases])
    for own, (row, setting, result) in zip(tokens, cases, strict=True):
        if isinstance(result, int):
            assert set(own) == {max(70 * result, -1)}, (row, setting)
        else:
            assert set(own) == set(70 * np.flatnonzero(result)), (row, setting)
            assert fits(own // 70, np.array(result)), (row, setting)


@pytest.mark.ragged
@pytest.mark.parametrize(("width", "dtype"), [(100_000, "float32"), (50_257, "bfloat16")])
def test_a_vocabulary_with_no_bound_on_what_is_kept(width, dtype, implementation):
    """A few rows have all their blocks live, and others so few that one load takes them."""
    noise = normal(width)
    logits = np.stack([0 * noise, 1e-3 * noise, noise, noise, 4 * noise]).astype(dtype)
    settings = [dict(top_p=0.9), dict(top_p=0.5), dict(top_k=3000), dict(top_k=5), dict(top_p=0.6)]
    for own, row, setting in zip(
        draws(implementation, 24, logits, settings), logits, settings, strict=True
    ):
        assert_drawn_from(own, probabilities(row, **setting))


@pytest.mark.parametrize("k", [50, 700])
def test_the_floor_of_top_k_is_exact_in_a_vocabulary(k, implementation):
    """Half of the row ties just after the k-th, or with it, so a floor that is off by one shows."""
    logits = np.tile(np.float32([1, -INF]), (2, 10_000))
    logits[:, np.random.default_rng(0).choice(20_000, k, False)] = 1 + 2.0**-23 * (1 + np.arange(k))
    exact, tied = draws(implementation, 8, logits, [dict(top_k=k), dict(top_k=k + 1)])
    assert (logits[0, exact] > 1).all()
    assert (logits[1, tied] == 1).any()


@pytest.mark.parametrize("options", [{}, *SETTINGS[:4], dict(temperature=0)], ids=str)
def test_static_options_and_rows_that_share_a_key(options, implementation):
    logits = normal(20, std=2)
    fn = functools.partial(jaxfused.sample, implementation=implementation, **options)
    tokens = fn(KEY, np.tile(logits, (2, 200, 1)))
    assert (tokens.shape, tokens.dtype) == ((2, 200), np.int32)
    greedy = options.get("temperature") == 0
    expected = probabilities(logits, **dict(top_k=1) if greedy else options)
    assert_drawn_from(np.ravel(tokens), expected)


@pytest.mark.parametrize("shape", [(0, 5), (3, 0), (1,)], ids=str)
def test_shapes_with_nothing_to_choose(shape, implementation):
    tokens = jaxfused.sample(KEY, normal(shape), top_p=0.5, implementation=implementation)
    np.testing.assert_array_equal(tokens, np.full(shape[:-1], shape[-1] - 1), strict=False)
    assert tokens.shape == shape[:-1]


def test_the_kernels_hash_is_jaxs():
    counts = np.uint32([5, 2**32 - 1, 9, 0])
    ours = jax.jit(sampling_rules.threefry)(tuple(KEY), counts[:2], counts[2:])
    np.testing.assert_array_equal(np.concatenate(ours), threefry_2x32(KEY, counts))


@pytest.mark.parametrize("loop", ["scan", "while_loop"])
def test_loops_and_vmap_agree_on_raw_and_typed_keys(loop, implementation):
    logits, keys = normal((2, 40)), jax.random.split(KEY, 3)
    fn = functools.partial(jaxfused.sample, logits=logits, top_p=0.9, implementation=implementation)

    def step(state):
        return state[0] + 1, state[1].at[state[0]].set(fn(keys[state[0]]))

    if loop == "scan":
        looped = lax.map(fn, keys)
    else:
        looped = lax.while_loop(lambda s: s[0] < 3, step, (0, jnp.zeros((3, 2), "int32")))[1]
    np.testing.assert_array_equal(looped, jax.vmap(fn)(jax.random.wrap_key_data(keys)))
    assert len(np.unique(looped, axis=0)) == 3


def test_vmap_over_an_option_shares_the_key_and_logs_nothing(capfd):
    def fn(top_p):
        return jaxfused.sample(KEY, normal((3, 40)), top_p=top_p, implementation="xla")

    first, second = jax.jit(jax.vmap(fn))(np.float32([0.9, 0.9]))
    np.testing.assert_array_equal(first, second)
    assert "simplifier" not in capfd.readouterr().err


def test_jax_notices_a_key_that_is_used_twice():
    def twice(key):
        return [jaxfused.sample(key, normal(5)) for _ in range(2)]

    with jax.debug_key_reuse(True), pytest.raises(jax.errors.KeyReuseError):
        jax.jit(twice)(jax.random.key(0))


def test_another_kind_of_key_and_a_gradient_around_the_call(implementation):
    def loss(logits, key):
        how = dict(temperature=1 + logits[0] ** 2, implementation=implementation)
        token = jaxfused.sample(key, logits, **how)
        return logits[token], token

    keys = jax.random.split(jax.random.key(0, impl="rbg"), 4)
    gradients, tokens = jax.jit(jax.vmap(jax.grad(loss, has_aux=True), (None, 0)))(normal(99), keys)
    np.testing.assert_array_equal(gradients, np.eye(99)[np.asarray(tokens)])
    assert len(set(tokens.tolist())) > 1


MESH_INPUTS = normal((8, 520), std=2), np.linspace(0.5, 1, 8, dtype=np.float32)


@functools.cache
def on_one_device(implementation):
    logits, top_p = MESH_INPUTS
    return np.asarray(jaxfused.sample(KEY, logits, top_p=top_p, implementation=implementation))


@pytest.mark.parametrize("implementation", ["xla", "interpret"])
@pytest.mark.parametrize("spec", [P(("data", "model")), P("data", "model")], ids=["rows", "both"])
@pytest.mark.parametrize("axis_types", [EXPLICIT, AUTO], ids=["explicit", "auto"])
def test_a_mesh_changes_no_token(axis_types, spec, implementation):
    def fn(logits, top_p):
        return jaxfused.sample(KEY, logits, top_p=top_p, implementation=implementation)

    with jax.set_mesh(cpu_mesh(axis_types)):
        inputs = jax.device_put(MESH_INPUTS, (spec, P()))
        tokens, [call] = jax.jit(fn)(*inputs), jaxfused.explain(fn, *inputs)
    with jax.default_device(jax.devices("cpu")[0]):
        np.testing.assert_array_equal(tokens, on_one_device(implementation))
    assert call.implementation == implementation
    assert implementation == "xla" or call.shape == (len(spec), 520)


@pytest.mark.parametrize("check_vma", [True, False])
def test_axis_name_counts_tokens_along_the_whole_row(check_vma):
    def fn(logits, top_p):
        options = dict(axis_name=("model", "data"), implementation="interpret")
        return jaxfused.sample(KEY, logits, top_p=top_p, **options)

    specs = dict(in_specs=(P(None, ("model", "data")), P()), out_specs=P(), check_vma=check_vma)
    tokens = jax.jit(jax.shard_map(fn, mesh=cpu_mesh(AUTO), **specs))(*MESH_INPUTS)
    with jax.default_device(jax.devices("cpu")[0]):
        np.testing.assert_array_equal(tokens, on_one_device("interpret"))


@pytest.mark.gpu
@pytest.mark.parametrize("top_p", [None, 0.6])
def test_a_lone_row_gets_the_token_that_it_gets_among_others(top_p, kernel):
    """Sums in another order would change only a rare draw, so there are many."""
    logits, keys = normal((3, 50_257), "bfloat16"), jax.random.split(KEY, 20_000)

    def first_tokens(logits):
        options = dict(top_p=top_p, implementation=kernel)
        return lax.map(lambda key: jaxfused.sample(key, logits, **options)[0], keys)

    np.testing.assert_array_equal(first_tokens(logits[:1]), first_tokens(logits))


@pytest.mark.gpu
@pytest.mark.parametrize(("width", "dtype"), [(151_936, "bfloat16"), (262_144, "float32")])
@pytest.mark.parametrize("with_top_k", [True, False])
def test_many_draws_from_a_vocabulary_are_fair_and_repeat(width, dtype, with_top_k, kernel):
    """Warps hand blocks to each other through memory, so a race would show only now and then."""
    noise = normal(width)
    logits = np.stack([noise, 5 * noise] * 3).astype(dtype)
    settings = [*[dict(top_p=0.5)] * 2, *[dict(top_k=9000, top_p=0.7)] * 2, *SETTINGS[4:]]
    if not with_top_k:
        settings = [{name: v for name, v in one.items() if name != "top_k"} for one in settings]
    tokens, again = (draws(kernel, 4000, logits, settings) for _ in range(2))
    np.testing.assert_array_equal(tokens, again)
    for own, row, setting in zip(tokens, logits, settings, strict=True):
        assert_drawn_from(own, probabilities(row, **setting))


@pytest.mark.parametrize(
    ("width", "settings", "launches"),
    [(300, SETTINGS, 2), (WIDE, SETTINGS, 2), (WIDE, [dict(top_p=p) for p in (1, 0.1, 0.9)], 4)],
    ids=["narrow", "wide", "candidates"],
)
def test_the_printed_source_draws_the_interpreters_tokens_and_compiles(
    width, settings, launches, monkeypatch, tmp_path
):
    pytest.importorskip("triton", reason="needs Triton")
    from tests.kernels import triton_interpreter

    compiled = []

    def launch(kernel, operands):
        compiled.append(triton_interpreter.ptx(kernel, operands, tmp_path))
        return triton_interpreter.launch(kernel, operands)

    logits = normal((len(settings), width), "bfloat16")
    logits[0, 5] = NAN
    expected = draws("interpret", 1, logits, settings)
    monkeypatch.setattr(interpret, "launch", launch)
    program.cache_clear()
    actual = draws("interpret", 1, logits, settings)
    program.cache_clear()
    np.testing.assert_array_equal(actual, expected)
    assert len(compiled) == launches


@pytest.mark.parametrize("backend", TRITON_BACKENDS)
@pytest.mark.parametrize(
    ("shape", "dtype", "setting"),
    [
        *(((64, 151_936), "bfloat16", setting) for setting in range(5)),
        ((1, 50_257), "float32", -1),
        ((3, 1), "float16", -1),
        *(((2**14, 2**18), "bfloat16", setting) for setting in (2, -1)),
    ],
    ids=str,
)
def test_it_lowers_for_an_h100(shape, dtype, setting, backend):
    fn = functools.partial(jaxfused.sample, KEY, implementation=backend, **SETTINGS[setting])
    with abstract_h100():
        [call] = jaxfused.explain(fn, jax.ShapeDtypeStruct(shape, dtype))
    assert call.implementation == backend


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (dict(key=np.uint32([KEY, KEY])), ValueError, r"key is a batch .*\(2,\).*jax.vmap"),
        (dict(key=normal((4, 8))), TypeError, r"key is float32\[4, 8\].*jax.random.key"),
        (dict(key=0), TypeError, r"key has type int\..*jax.random.key"),
        (dict(logits=1.0), ValueError, "logits has shape .*last axis"),
        (dict(temperature=-1), ValueError, "temperature is -1.0. It must be at least 0"),
        (dict(temperature=NAN), ValueError, "temperature is nan"),
        (dict(top_k=0.9), TypeError, "top_k is 0.9.*integer"),
        (dict(top_k=np.ones(4)), TypeError, "top_k has dtype float"),
        (dict(top_p=90), ValueError, "top_p is 90.0. It must be at most 1"),
        (dict(min_p=1.5), ValueError, "min_p is 1.5. It must be at most 1"),
        (dict(top_p=np.ones((4, 1))), ValueError, r"top_p has shape \(4, 1\).*\(4,\)"),
    ],
)
def test_errors(arguments, error, message):
    with pytest.raises(error, match=message):
        jaxfused.sample(**dict(key=KEY, logits=normal((4, 8))) | arguments)


@pytest.mark.parametrize("top_k", [-1, np.int64(-2), -(2**40)])
def test_a_negative_top_k_keeps_all(top_k, implementation):
    draw = functools.partial(jaxfused.sample, KEY, normal((64, 8)), implementation=implementation)
    np.testing.assert_array_equal(draw(top_k=top_k), draw())
