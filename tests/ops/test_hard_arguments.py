"""Arguments and tracing contexts that plain JAX takes in its stride."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import checkify

import jaxfused
from jaxfused import (
    add_rms_norm,
    dispatch_plan,
    masked_softmax,
    rms_norm,
    routing_bitmatrix,
    softmax,
    top_k,
    top_k_routing,
)
from tests.dispatch.meshes import AUTO, EXPLICIT, collectives, cpu_mesh
from tests.frameworks import nnx
from tests.ops import selection_oracles
from tests.ops.calls import CALLS, cross_entropy
from tests.ops.harness import assert_same_bits, coin_flips, integers, oracle_of
from tests.support import assert_close, normal

X = normal((4, 6))
HALF = X.astype(jnp.bfloat16)
INDICES = integers((4, 2), 0, 6)
EVERY_CALL = {name: call(X) for name, call in CALLS.items()} | {
    "dispatch_plan": (dispatch_plan, dict(indices=INDICES, num_experts=6))
}


def assert_as_oracle(outputs, op, **arguments):
    expected, _ = oracle_of(op)(**arguments)
    for y, want in zip(jax.tree.leaves(outputs), expected, strict=True):
        assert y.dtype == want.dtype
        assert_close(y, want.value, axis=want.axis)


@pytest.mark.parametrize("weak", ["x", "residual"])
@pytest.mark.parametrize("fill", [0.5, 1])
def test_a_weak_addend_takes_the_other_dtype(weak, fill, implementation):
    arguments = dict(x=HALF, residual=HALF)
    outputs = add_rms_norm(
        **arguments | {weak: jnp.full(X.shape, fill)}, implementation=implementation
    )
    assert_as_oracle(outputs, add_rms_norm, **arguments | {weak: np.full_like(HALF, fill)})


@pytest.mark.parametrize("name", CALLS)
def test_a_weak_main_operand(name, implementation):
    op, arguments = CALLS[name](np.full_like(X, 0.5))
    weak = {next(iter(arguments)): jnp.full(X.shape, 0.5)}
    assert_as_oracle(op(**arguments | weak, implementation=implementation), op, **arguments)


def at_compile_time(fn):
    results = []

    @jax.jit
    def program():
        with jax.ensure_compile_time_eval():
            results.append(jax.tree.map(np.asarray, fn()))

    jax.clear_caches()  # A program that is already compiled would hide a failure to lower.
    program()
    return results[0]


@pytest.mark.parametrize("name", EVERY_CALL)
def test_compile_time_eval(name, implementation):
    op, arguments = EVERY_CALL[name]
    outputs = at_compile_time(lambda: op(**arguments, implementation=implementation))
    assert_as_oracle(outputs, op, **arguments)


def test_compile_time_eval_of_a_gradient(implementation):
    gradient = jax.grad(lambda x: cross_entropy(x, 0, implementation=implementation))
    assert_close(at_compile_time(lambda: gradient(np.zeros(4, "f"))), [-0.75, 0.25, 0.25, 0.25])


@pytest.mark.parametrize(
    ("op", "arguments", "name"),
    [
        (masked_softmax, dict(x=X), "scale"),
        (masked_softmax, dict(x=X), "sinks"),
        (masked_softmax, dict(x=X), "bias"),
        (top_k_routing, dict(logits=X, k=2), "scale"),
    ],
    ids=["scale", "sinks", "bias", "routing scale"],
)
def test_a_scalar_nnx_param(op, arguments, name, implementation):
    def call(value):
        return op(**arguments, **{name: value}, implementation=implementation)

    for fn in (call, nnx.jit(call)):
        assert_as_oracle(
            fn(nnx.Param(jnp.float32(0.5))), op, **arguments, **{name: np.float32(0.5)}
        )


def test_a_traced_routing_scale_has_a_gradient_and_spares_padding(implementation):
    real = np.array([True, False, True, True])

    def weights(scale):
        options = dict(scale=scale, token_mask=real, implementation=implementation)
        return top_k_routing(HALF, 2, **options).weights.astype(jnp.float32)

    assert_close(jax.jit(jax.grad(lambda scale: weights(scale).sum()))(2.5), 3.0)
    assert not jax.jit(weights)(np.inf)[1].any()


@pytest.mark.parametrize(
    ("op", "arguments"),
    [
        (masked_softmax, lambda: dict(x=HALF, sinks=0.5)),
        (masked_softmax, lambda: dict(x=HALF, scale=1 / jnp.sqrt(128))),
        (masked_softmax, lambda: dict(x=HALF, bias=jnp.arange(6.0))),
        (masked_softmax, lambda: dict(x=HALF, mask=jnp.arange(6))),
        (rms_norm, lambda: dict(x=HALF, scale=jnp.ones(6))),
        (add_rms_norm, lambda: dict(x=HALF, residual=HALF, scale=jnp.ones(6))),
        (top_k_routing, lambda: dict(logits=HALF, k=2, selection_bias=jnp.arange(6.0))),
        (cross_entropy, lambda: dict(logits=HALF, labels=jnp.arange(4))),
    ],
    ids=["sinks", "scale", "bias", "mask", "gain", "added gain", "selection_bias", "labels"],
)
def test_64_bit_defaults_keep_the_kernel(op, arguments, kernel):
    with jax.enable_x64():
        given = arguments()
        call = functools.partial(op, **given, implementation=kernel)
        assert [record.implementation for record in jaxfused.explain(call)] == [kernel]
        outputs = jax.device_get(call())
    assert_as_oracle(outputs, op, **jax.device_get(given))


def test_float64_data_keeps_its_64_bit_parameters():
    arguments = dict(x=X.astype("d"), scale=np.full((4, 1), 0.1), sinks=np.full(4, 0.1))
    with jax.enable_x64():
        y = jax.device_get(masked_softmax(**arguments))
    assert_as_oracle(y, masked_softmax, **arguments)


@pytest.mark.parametrize("options", [{}, dict(is_stable=True), dict(is_stable=False)], ids=str)
def test_top_k_takes_the_keywords_of_lax(options, implementation):
    ties = X.round()
    actual = top_k(operand=ties, k=2, **options, implementation=implementation)
    assert_same_bits(actual, jax.lax.top_k(ties, 2))


@pytest.mark.parametrize(
    ("op", "arguments", "name", "value"),
    [
        (softmax, dict(x=X), "axis", (0, 1)),
        (jaxfused.log_softmax, dict(x=X), "axis", (0, 1)),
        (rms_norm, dict(x=X), "axis", (0, 1)),
        (cross_entropy, dict(logits=X, labels=7), "axis", (1, 0)),
        (masked_softmax, dict(x=X), "local_window_size", (1, 2)),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_an_array_in_place_of_a_tuple(op, arguments, name, value, implementation):
    call = functools.partial(op, **arguments, implementation=implementation)
    for make in (np.array, jnp.array):
        assert_same_bits(call(**{name: make(value)}), call(**{name: value}))


@pytest.mark.parametrize(("rows", "labels"), [((1, 3), (2, 3)), ((2, 1), (1, 3))])
@pytest.mark.parametrize("masked", [False, True])
def test_logits_broadcast_against_labels(rows, labels, masked, implementation):
    logits, labels, cotangent = normal((*rows, 4)), integers(labels, 0, 4), normal((2, 3), seed=1)
    where = coin_flips((2, 3)) if masked else None

    def both(loss):
        value, pull_back = jax.vjp(loss, logits)
        return value, *pull_back(cotangent)

    def theirs(x):
        losses = optax.softmax_cross_entropy_with_integer_labels(x, labels)
        return losses * where if masked else losses

    def ours(x):
        return cross_entropy(x, labels, where=where, implementation=implementation)

    jax.tree.map(assert_close, *jax.jit(lambda: (both(ours), both(theirs)))())


def test_an_eager_bitmatrix_makes_nothing_larger_than_its_result():
    indices = integers((64, 8), 0, 4096)
    # Outside `jit`, each equation is a program whose results are stored.
    program = jax.make_jaxpr(lambda indices: routing_bitmatrix(indices, 4096))(indices)
    assert max(var.aval.size for eqn in program.eqns for var in eqn.outvars) == 64 * 128
    compiled = jax.jit(routing_bitmatrix, static_argnums=1).lower(indices, 4096).compile()
    assert compiled.memory_analysis().temp_size_in_bytes <= 64 * 128 * 4


@pytest.mark.parametrize(
    "axis_types",
    [EXPLICIT, AUTO, (EXPLICIT[0], AUTO[0]), (AUTO[0], EXPLICIT[0])],
    ids=["explicit", "auto", "auto k", "explicit k"],
)
def test_a_bitmatrix_of_sharded_indices(axis_types):
    indices, mesh = integers((8, 6), -2, 42), cpu_mesh(axis_types)
    [expected], _ = selection_oracles.routing_bitmatrix(indices, 40)
    by_token, by_slot = (
        jax.device_put(indices, jax.NamedSharding(mesh, spec))
        for spec in (jax.P("data"), jax.P("data", "model"))
    )
    jitted = jax.jit(routing_bitmatrix, static_argnums=1)
    assert_same_bits(routing_bitmatrix(by_slot, 40), expected.value)
    with jax.set_mesh(mesh):
        assert_same_bits(jitted(by_slot, 40), expected.value)
        assert not collectives(jitted.lower(by_token, 40).compile())


@pytest.mark.parametrize(
    ("op", "name"),
    [
        (rms_norm, "epsilon"),
        (functools.partial(add_rms_norm, X), "epsilon"),
        (masked_softmax, "softcap"),
        (functools.partial(cross_entropy, labels=INDICES[:, 0]), "label_smoothing"),
    ],
)
def test_an_option_made_with_jnp_under_jit_is_told_to_use_numpy(op, name):
    with pytest.raises(TypeError, match=rf"^{name} .*NumPy instead of jnp"):
        jax.jit(lambda x: op(x, **{name: jnp.sqrt(1e-12)}))(X)


def export_with_symbolic_k(op, constraints):
    shapes = jax.export.symbolic_shape("n, k", constraints=constraints)
    types = [jax.ShapeDtypeStruct((size,), "float32") for size in shapes]
    return jax.export.export(jax.jit(lambda x, like: op(x, like.shape[0])))(*types)


def test_top_k_with_a_symbolic_k():
    exported = export_with_symbolic_k(top_k, ["n >= k"])
    assert_same_bits(exported.call(X[0], X[0, :3]), jax.lax.top_k(X[0], 3))


def test_a_symbolic_k_that_cannot_work_is_told_the_fix():
    with pytest.raises(ValueError, match=r"^k is k.*'n >= k'"):
        export_with_symbolic_k(top_k, [])
    with pytest.raises(TypeError, match=r"^k is the symbolic dimension.*Python integer"):
        export_with_symbolic_k(top_k_routing, ["n >= k"])


def test_a_plan_past_int32_is_told_the_limit(implementation):
    plan = functools.partial(dispatch_plan, num_experts=8, implementation=implementation)
    with pytest.raises(ValueError, match=r"^indices has 2147483648 entries.*fewer than 2\^31"):
        jax.eval_shape(plan, jax.ShapeDtypeStruct((2**28, 8), "int32"))


@pytest.mark.parametrize("transform", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
def test_debug_nans_and_debug_infs_name_the_op(transform, implementation):
    norm = functools.partial(rms_norm, epsilon=0, implementation=implementation)
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match=r"nan.*'s rms_norm"):
        transform(norm)(0 * X)
    log_softmax = functools.partial(jaxfused.log_softmax, implementation=implementation)
    with jax.debug_infs(True), pytest.raises(FloatingPointError, match=r"inf.*'s log_softmax"):
        transform(log_softmax)(X, where=X > 0)


def test_debug_nans_names_a_backward_op(implementation):
    gradient = jax.grad(lambda x: np.inf * softmax(x, implementation=implementation)[0])
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="softmax_backward"):
        jax.jit(gradient)(X[0])


def test_checkify_finds_a_nan_at_the_next_step(implementation):
    def error(fn):
        return checkify.checkify(fn, checkify.float_checks)(0 * X)[0].get()

    norm = functools.partial(rms_norm, epsilon=0, implementation=implementation)
    assert error(norm) is None
    assert "nan generated by primitive: add" in error(lambda x: x + norm(x))
