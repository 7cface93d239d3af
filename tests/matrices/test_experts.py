"""`ragged_dot`, `dispatch`, `combine` and `mixture_of_experts` against float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfused
from jaxfused import mixture_of_experts, ragged_dot
from tests.matrices.calls import CALLS, layer, ragged, rows_back, tokens_out
from tests.matrices.oracles import ACTIVATIONS, combining, dispatching
from tests.ops.harness import FLOATS, check, run
from tests.support import ON_GPU, assert_close, normal

MOST = np.iinfo(np.int32).max


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", ["ragged_dot", "dispatch", "combine", "mixture_of_experts"])
def test_each_dtype(name, dtype, implementation):
    op, arguments = CALLS[name]
    check(op, implementation, **arguments(dtype=dtype))


@pytest.mark.ragged
@pytest.mark.parametrize(
    "sizes",
    [
        (0, 0, 0, 0),
        (0, 0, 300, 0),
        (128, 1, 127, 44),
        (-5, 20, -MOST, 7),
        (250, 100, 0, 9),
        (MOST, MOST, MOST, 1),
    ],
    ids=str,
)
def test_any_group_sizes(sizes, implementation):
    check(ragged_dot, implementation, **ragged(sizes, 300, 37, 45, "bfloat16"))


def test_thousands_of_groups(implementation):
    sizes = np.random.default_rng(0).integers(-40, 3, 3000)
    check(ragged_dot, "xla", **ragged(sizes, 300, 2, 3))
    check(ragged_dot, implementation, **ragged(sizes[:520], 50, 2, 3))


@pytest.mark.parametrize("offset", [0, 2, 4, -1, MOST])
def test_a_group_offset(offset, implementation):
    arguments = ragged((20, 9, 0, 30, 3))
    arguments |= dict(rhs=arguments["rhs"][:2], group_offset=np.int32([offset]))
    check(ragged_dot, implementation, **arguments)


@pytest.mark.parametrize(
    ("lhs", "rhs", "preferred"),
    [
        ("bfloat16", "float32", None),
        ("bfloat16", "bfloat16", "float32"),
        ("float32", "float32", "bfloat16"),
        ("int8", "int8", "int32"),
        ("int32", "float32", None),
        ("bfloat16", "float16", None),
        ("bfloat16", "float8_e4m3fn", None),
        ("float8_e5m2", "float8_e4m3fn", "float32"),
    ],
)
def test_the_types_are_those_of_lax(lhs, rhs, preferred):
    arguments = ragged()
    arrays = (4 * arguments["lhs"]).astype(lhs), (20 * arguments["rhs"]).astype(rhs)
    ours = ragged_dot(*arrays, arguments["group_sizes"], None, preferred)
    with jax.default_device(jax.devices("cpu")[0]):
        theirs = jax.lax.ragged_dot(*arrays, arguments["group_sizes"], None, preferred)
    assert ours.dtype == theirs.dtype
    assert_close(ours, theirs, slack=2)


def test_out_sharding():
    arguments = ragged(rows=64)
    with jax.set_mesh(jax.make_mesh((2,), ("x",), devices=jax.devices("cpu")[:2])):
        out = jax.jit(lambda a: ragged_dot(**a, out_sharding=jax.P("x", None)))(arguments)
        assert jax.typeof(out).sharding.spec == jax.P("x", None)
    assert_close(out, ragged_dot(**arguments))


@pytest.mark.parametrize(
    ("factors", "result"),
    [("float16", "float32"), ("float16", "bfloat16"), ("float8_e4m3fn", "float32")],
)
def test_a_scaled_cotangent_is_not_rounded_to_the_factors(factors, result, implementation):
    small, expected = (2.0**-6, 1024) if factors == "float16" else (2.0**-9, 128)
    how = dict(implementation=implementation if factors == "float16" else None)

    def product(lhs, rhs):
        return ragged_dot(lhs, rhs, np.int32([1]), None, result, **how)

    _, pull_back = jax.vjp(product, *(jnp.full((1,) * rank, small, factors) for rank in (2, 3)))
    assert [float(g.sum()) for g in pull_back(jnp.full((1, 1), 2.0**16, result))] == [expected] * 2


def test_a_weakly_typed_float32_is_not_rounded_to_float16(implementation):
    def product(lhs, rhs):
        return ragged_dot(lhs, rhs, np.int32([1]), None, "float32", implementation=implementation)

    lhs, rhs = (jnp.full((1,) * rank, 2.0**-6, "float16") for rank in (2, 3))
    large = jnp.full((1, 1), 2.0**16)  # Without a dtype, it is weakly typed.
    assert product(large, rhs).item() == 1024
    assert [g.item() for g in jax.vjp(product, lhs, rhs)[1](large)] == [1024, 1024]


@pytest.mark.parametrize("transpose_down", [False, True])
def test_a_small_hidden_value_survives_loss_scaling(transpose_down, implementation):
    def loss(down):
        x, up = jnp.ones((1, 1), "float16"), jnp.full((1, 1, 1), 2.0**-14, "float16")
        routing = jnp.full((1, 1), 2.0**-11), np.int32([[0]])
        how = dict(activation=jax.nn.relu, transpose_down=transpose_down)
        y = mixture_of_experts(x, *routing, None, up, down, **how, implementation=implementation)
        return 2.0**15 * y.astype("float32").sum()

    assert jax.grad(loss)(jnp.ones((1, 1, 1), "float16")).item() == 2.0**-10


@pytest.mark.parametrize("jitted", [False, True])
def test_padding_raises_no_false_alarm(jitted, implementation):
    arguments = layer()

    def loss(x):
        return mixture_of_experts(**arguments | {"x": x}, implementation=implementation).sum()

    with jax.debug_nans(True):
        gradient = jax.grad(jax.jit(loss) if jitted else loss)(arguments["x"])
    assert_close(gradient, jax.grad(loss)(arguments["x"]))


def test_empty_groups_get_zeros(implementation):
    arrays = dict(lhs=np.ones((4, 2), np.float32), rhs=normal((4, 2, 3)))
    sizes = np.int32([3, 0, 1, 0])
    _, gradients = run(ragged_dot, implementation, [np.ones((4, 3))], **arrays, group_sizes=sizes)
    assert (gradients["rhs"] == sizes[:, None, None]).all()


def test_rows_past_the_last_group_are_not_read(implementation):
    arguments, cotangent = ragged((2, 1), 4), np.ones((4, 40))
    arguments["lhs"][3] = cotangent[3] = np.nan
    for _ in range(2):
        [out], gradients = run(ragged_dot, implementation, [cotangent], **arguments)
        assert not out[3].any()
        assert not gradients["lhs"][3].any()
        assert np.isfinite(gradients["rhs"]).all()


def test_padding_is_not_multiplied_by_its_weight(implementation):
    arrays = dict(rows=np.float32([[2], [np.nan]]), weights=np.float32([1, 0]))
    plan = dict(indices=np.int32([0, 1]), experts=1)
    [y], gradients = run(combining, implementation, [[1]], **arrays, **plan)
    assert (y.tolist(), gradients["weights"].tolist()) == ([2], [2, 0])


@pytest.mark.ragged
@pytest.mark.parametrize("shape", [((2, 3), 1, 1), ((5,), 1031, 3), ((), 4104, 8)], ids=str)
def test_shapes_of_pairs(shape, implementation):
    check(dispatching, implementation, **tokens_out(*shape, dtype="bfloat16"))
    check(combining, implementation, **rows_back(*shape, dtype="bfloat16"))


def test_dispatch_keeps_integers():
    arguments = tokens_out() | dict(x=MOST - np.arange(13, dtype=np.int32)[:, None])
    assert set(np.unique(dispatching(**arguments))) <= {0, *arguments["x"].ravel()}


@pytest.mark.ragged
@pytest.mark.parametrize(
    "shape",
    [
        ((), 1, 1, 1, 1),
        ((1,), 72, 136, 8, 64),
        ((3, 100), 67, 131, 3, 4),
        ((2,), 16, 16, 2, 300),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_shapes_of_the_layer(shape, dtype, implementation):
    arguments = layer(*shape, dtype)
    [y], _ = check(mixture_of_experts, implementation, **arguments)
    # Without a gradient nothing is saved, and a few tokens are not sorted.
    assert_close(mixture_of_experts(**arguments, implementation=implementation), y, size=1.0)


@pytest.mark.parametrize(
    "shape", [((0,), 8, 8, 2), ((3,), 0, 8, 2), ((3,), 8, 0, 2), ((3,), 8, 8, 0)], ids=str
)
def test_empty_layers(shape):
    check(mixture_of_experts, None, **layer(*shape))


def test_empty_rows():
    check(ragged_dot, None, **ragged(rows=0))
    check(ragged_dot, None, **ragged(sizes=()))
    check(dispatching, None, **tokens_out((0,)))
    check(combining, None, **rows_back((0,)))


@pytest.mark.parametrize("index", [3, -1])
def test_every_token_makes_the_same_choice(index, implementation):
    arguments = layer((150,))
    arguments["indices"][:] = index
    check(mixture_of_experts, implementation, **arguments)


def test_padding_may_hold_anything(implementation):
    arguments = layer()
    arguments["indices"][:2] = 5
    arguments["x"][:2] = arguments["weights"][:2] = np.nan
    arguments["indices"][arguments["indices"] == 0] = 1
    arguments["up"][0] = arguments["down"][0] = np.nan
    check(mixture_of_experts, implementation, **arguments)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda f: f.__name__)
@pytest.mark.parametrize("gated", [True, False])
def test_activations(activation, gated, implementation):
    arguments = layer() | ({} if gated else dict(gate=None))
    check(mixture_of_experts, implementation, **arguments, activation=activation)


def test_only_an_activation_that_no_kernel_can_run_splits_the_layer_into_other_ops():
    def steps(activation):
        records = jaxfused.explain(mixture_of_experts, **layer(), activation=activation)
        return {record.op for record in records}

    assert [f for f in ACTIVATIONS if steps(f) != {"mixture_of_experts"}] == [jnp.sin]


def test_an_activation_with_a_learned_parameter(implementation):
    arguments = layer()

    def scaled_inside(beta):
        how = dict(activation=lambda z: jax.nn.silu(beta * z), implementation=implementation)
        return mixture_of_experts(**arguments, **how).sum()

    def scaled_outside(beta):
        return mixture_of_experts(**arguments | {"gate": beta * arguments["gate"]}).sum()

    inside, outside = (jax.jit(jax.grad(f))(1.3) for f in (scaled_inside, scaled_outside))
    assert_close(inside, outside, slack=10)


@jax.custom_jvp
def straight_through(x):
    return jnp.tanh(x)


straight_through.defjvps(lambda tangent, *_: tangent)


@pytest.mark.parametrize(
    "activation",
    [
        straight_through,
        lambda x: x * jax.lax.stop_gradient(x),
        lambda x: jnp.where(jnp.logical_not(True), x, jnp.minimum(x * x, jnp.divide(1.0, 0.0))),
        "keyed",
    ],
    ids=["custom_jvp", "stop_gradient", "constants", "key"],
)
def test_an_activation_keeps_its_own_rules(activation, implementation):
    x, matrices, key = normal((3, 4)), normal((1, 4, 4), std=0.5), jax.random.key(0)
    if activation == "keyed":
        activation = lambda x: x * jax.random.uniform(key)  # noqa: E731

    def ours(scale):
        routing = np.ones((3, 1), np.float32), np.zeros((3, 1), np.int32)
        how = dict(activation=activation, implementation=implementation)
        y = mixture_of_experts(scale * x, *routing, None, matrices, matrices, **how)
        return (y * y).sum()

    def plain(scale):
        return ((activation(scale * x @ matrices[0]) @ matrices[0]) ** 2).sum()

    found = (jax.jit(jax.value_and_grad(jax.grad(f)))(1.0) for f in (ours, plain))
    assert_close(*map(np.array, found), slack=10)


def test_float32_experts_beside_bfloat16_tokens(implementation):
    arguments = layer()
    arguments["x"] = arguments["x"].astype("bfloat16")
    _, gradients = check(mixture_of_experts, implementation, **arguments)
    for name in ("gate", "up", "down"):
        assert (gradients[name] != gradients[name].astype("bfloat16")).mean() > 0.9


def test_gate_and_up_of_different_dtypes_get_gradients_in_their_own(implementation):
    arguments = layer(dtype="bfloat16")
    arguments["gate"] = arguments["gate"].astype("float32")
    _, gradients = check(mixture_of_experts, implementation, **arguments)
    assert (gradients["gate"].dtype, gradients["up"].dtype) == ("float32", "bfloat16")


@pytest.mark.parametrize("name", ["gate", "up", "down", "weights"])
def test_one_gradient_alone_is_the_same_as_among_all(name, implementation):
    arguments = layer()
    _, gradients = check(mixture_of_experts, implementation, cotangent=1.0, **arguments)

    def total(array):
        return mixture_of_experts(**arguments | {name: array}, implementation=implementation).sum()

    assert_close(jax.jit(jax.grad(total))(arguments[name]), gradients[name])


def test_the_memory_of_the_jnp_path_does_not_grow_with_the_experts():
    def temporary(experts):
        arguments = layer((4096,), 32, 32, 2, experts)
        loss = jax.grad(lambda x, **rest: mixture_of_experts(x, **rest, implementation="xla").sum())
        compiled = jax.jit(loss).lower(arguments.pop("x"), **arguments).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary(128) < 2 * temporary(4)


@pytest.mark.skipif(not ON_GPU, reason="a CPU has no TF32")
@pytest.mark.parametrize("name", ["ragged_dot", "mixture_of_experts", "linear_log_probs"])
def test_float32_follows_the_default_precision(name, kernel):
    op, arguments = CALLS[name]
    exact = jax.tree.leaves(op(**arguments(), implementation=kernel))[0]
    with jax.default_matmul_precision("default"):
        fast = jax.tree.leaves(op(**arguments(), implementation=kernel))[0]
    assert 1e-5 < abs(fast - exact).max() / abs(exact).max() < 1e-2


@pytest.mark.skipif(not ON_GPU, reason="a CPU has no TF32")
def test_tf32_rounds_and_does_not_truncate(kernel):
    """Truncating positive factors would make every entry 7e-4 too small."""
    arguments = ragged((256,), 256, 256, 256)
    arguments |= {name: abs(arguments[name]) for name in ("lhs", "rhs")}
    exact = ragged_dot(**arguments, implementation=kernel)
    fast = ragged_dot(**arguments, precision="default", implementation=kernel)
    assert abs((fast / exact).mean() - 1) < 2e-5
