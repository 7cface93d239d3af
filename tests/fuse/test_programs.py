"""What surrounds a replacement: control flow, state, effects, meshes and odd arguments."""

import importlib.util
import inspect
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType

import jaxfused
from jaxfused._fuse.plan import Planner
from jaxfused._fuse.terms import Term
from jaxfused._ops.fuse import RULES
from tests.frameworks import nn
from tests.fuse.comparing import assert_same, check, equations, primitives, replaced
from tests.fuse.comparing import plain_rms_norm as norm
from tests.support import normal

pytestmark = pytest.mark.all_cases

X, W = normal((4, 8)), normal(8, seed=1)
TABLE = normal((4, 8), seed=2)
LABELS = np.int32([0, 5, -100, 7])
NORM = ["rms_norm"]
needs_devices = pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")

CONTROL_FLOW = {
    "jit": jax.jit(norm),
    "jit with a constant": jax.jit(lambda x, w: norm(x * TABLE, w)),
    "checkpoint": jax.checkpoint(norm),
    "checkpoint of a jit with a constant": jax.checkpoint(jax.jit(lambda x, w: norm(x * TABLE, w))),
    "scan": lambda x, w: lax.scan(
        jax.checkpoint(lambda x, w: (norm(x, w), x.sum())), x, jnp.stack([w, -w])
    ),
    "cond": lambda x, w: lax.cond(w[0] > -9, norm, jnp.multiply, x, w),
}


@pytest.mark.internals
@pytest.mark.parametrize("name", CONTROL_FLOW)
def test_the_search_goes_inside(name):
    check(CONTROL_FLOW[name], (X, W), NORM)


@pytest.mark.internals
def test_the_search_goes_inside_a_while_loop():
    def loop(x, w):
        return lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, norm(c[1], w)), (0, x))

    assert replaced(loop, X, W) == NORM
    assert_same(jaxfused.fuse(loop)(X, W), loop(X, W))


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint])
def test_a_body_that_is_used_28_times_is_rewritten_once(wrap):
    layer = wrap(lambda x, w: jnp.sin(norm(x, w)))

    def model(x, w):
        for _ in range(28):
            x = layer(x, w)
        return x

    calls = jax.make_jaxpr(jaxfused.fuse(model))(X, W).eqns
    assert len(calls) == 28
    assert len({id(call.params["jaxpr"]) for call in calls}) == 1
    assert replaced(model, X, W) == NORM * 28


def test_the_search_grows_with_the_layers_and_no_faster(monkeypatch):
    def terms_read(layers):
        def model(x, w):
            for _ in range(layers):
                x += jnp.sin(norm(x, w)) * 2
            return x

        read, original = [], Term.of
        with monkeypatch.context() as patch:
            patch.setattr(Term, "of", lambda *args: read.append(1) or original(*args))
            Planner(RULES).plan(jax.make_jaxpr(model)(X, W))
        return len(read)

    assert terms_read(64) < 2.2 * terms_read(32)


@pytest.mark.internals
def test_a_program_without_a_match_stays_the_same():
    def fn(x, key):
        noise = jax.random.normal(key, x.shape)
        return (
            jnp.linalg.qr(jax.nn.relu(x) + noise),
            abs(jnp.fft.fft(x)),
            jnp.where(x > 0, x, 1).sort(),
        )

    inputs = X, jax.random.key(0)
    assert primitives(jaxfused.fuse(fn), *inputs) == primitives(fn, *inputs)
    assert_same(jaxfused.fuse(fn)(*inputs), fn(*inputs))


def with_custom_vjp(fn):
    custom = jax.custom_vjp(fn)
    custom.defvjp(lambda x: (fn(x), None), lambda _, dy: (3 * dy,))
    return custom


def with_custom_jvp(fn):
    custom = jax.custom_jvp(fn)
    custom.defjvp(lambda xs, dxs: (fn(*xs), 3 * dxs[0]))
    return custom


def with_custom_jvps(fn):
    custom = jax.custom_jvp(fn)
    custom.defjvps(lambda dx, *_: 3 * dx)
    return custom


@pytest.mark.internals
@pytest.mark.parametrize("customise", [with_custom_vjp, with_custom_jvp, with_custom_jvps])
def test_a_custom_derivative_stays_the_users(customise):
    def softmax(x):
        return jax.nn.softmax(x)

    def normalised(x):
        return x * customise(lax.rsqrt)(jnp.mean(x * x, -1, keepdims=True) + 1e-6)

    check(lambda x: (customise(softmax)(x), normalised(x)), (X,), [])


@pytest.mark.internals
def test_names_and_policies_survive():
    policy = jax.checkpoint_policies.save_only_these_names("normalised")
    layer = jax.checkpoint(
        lambda x, w: jnp.sin(checkpoint_name(norm(x, w), "normalised")).sum(), policy=policy
    )
    check(layer, (X, W), NORM)
    records = jaxfused.explain(jax.value_and_grad(jaxfused.fuse(layer)), X, W)
    assert [record.op for record in records] == ["rms_norm", "rms_norm_backward"]


@pytest.mark.internals
def test_effects_and_refs_survive_in_their_order(capsys):
    def fn(x, w, total):
        jax.debug.print("before {}", total[...], ordered=True)
        total[...] += 1
        y = jax.jit(lambda x, total: norm(x, w * total[...]))(x, total)
        total[...] += 1
        jax.debug.print("after {}", total[...], ordered=True)
        return y

    total = jax.new_ref(jnp.float32(1))
    assert_same(jax.jit(jaxfused.fuse(fn))(X, W, total), norm(jnp.asarray(X), 2 * W))
    jax.effects_barrier()
    assert capsys.readouterr().out.split() == ["before", "1.0", "after", "3.0"]
    assert total[...] == 3
    assert replaced(lambda x, w: fn(x, w, jax.new_ref(jnp.float32(1))), X, W) == NORM


def test_python_values_go_in_and_come_out():
    def fn(x, name, *, repeats, options):
        for _ in range(repeats):
            x = norm(x, options["scale"], options["epsilon"])
        return {"y": x, "name": name, "nothing": None, "count": repeats, "one": jnp.float32(1)}

    options = {"scale": W, "epsilon": 0.5}
    fused = jaxfused.fuse(fn)
    results = fused(jnp.asarray(X), "first", repeats=2, options=options)
    assert_same(results.pop("y"), norm(norm(jnp.asarray(X), W, 0.5), W, 0.5))
    assert isinstance(results["one"], jax.Array)
    assert results == {"name": "first", "nothing": None, "count": 2, "one": 1}
    assert inspect.signature(fused) == inspect.signature(fn)


def test_a_result_in_place_of_the_function_is_an_error():
    with pytest.raises(TypeError, match="Pass the function itself"):
        jaxfused.fuse(jnp.ones(3))


def head(x, kernel, labels, constrain=lambda logits: logits):
    return optax.softmax_cross_entropy(constrain(x @ kernel), jax.nn.one_hot(labels, 8)).sum()


@pytest.mark.parametrize(
    "transform",
    [lambda f: jax.vmap(f, (0, None)), jax.hessian, jax.jacfwd, jaxfused.fuse, jax.checkpoint],
)
def test_transformations_of_a_fused_function(transform):
    def loss(x, w):
        return head(norm(x, w), jnp.outer(w, w), 3)

    with jax.numpy_dtype_promotion("strict"):
        fused = jax.jit(transform(jaxfused.fuse(loss)))(X, W)
    assert_same(fused, jax.jit(transform(loss))(X, W))


def test_symbolic_and_empty_shapes():
    def loss(x, w, labels):
        return head(norm(x, w), jnp.outer(w, w), labels)

    [rows] = jax.export.symbolic_shape("rows")
    types = jax.ShapeDtypeStruct((rows, 8), X.dtype), W, jax.ShapeDtypeStruct((rows,), np.int32)
    exported = jax.export.export(jax.jit(jaxfused.fuse(loss)))(*types)
    assert_same(exported.call(X, W, LABELS), loss(X, W, LABELS))
    assert jax.jit(jaxfused.fuse(loss))(X[:0], W, LABELS[:0]) == 0


@pytest.mark.internals
def test_explain_names_the_users_line_in_both_directions():
    layer = nn.RMSNorm().bind({"params": {"scale": W}})
    first = inspect.currentframe().f_lineno

    def fn(x):
        x = layer(x)
        x = layer(jnp.sin(x))
        return jax.nn.log_softmax(jaxfused.layer_norm(x))[0, 0]

    records = jaxfused.explain(jax.grad(jaxfused.fuse(fn)), X)
    lines = [record.reason.partition("; replaces ")[2] for record in records]
    forward = [f"test_programs.py:{first + n}" if n else "" for n in (3, 4, 0, 5)]
    assert lines == forward + forward[::-1]


def test_explain_skips_a_framework_that_is_outside_site_packages(tmp_path, monkeypatch):
    (file := tmp_path / "__init__.py").write_text("import jax\nnorm = lambda x: jax.nn.softmax(x)")
    spec = importlib.util.spec_from_file_location("equinox", file)
    framework = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(framework)
    monkeypatch.setitem(sys.modules, "equinox", framework)
    [record] = jaxfused.explain(jaxfused.fuse(lambda x: framework.norm(x)), X)
    assert "; replaces test_programs.py:" in record.reason


def mesh_of(kind):
    return jax.make_mesh((2, 2), ("data", "model"), (kind, kind))


@needs_devices
@pytest.mark.internals
def test_sharding_constraints_survive():
    def by_row(x):
        return lax.with_sharding_constraint(x, jax.P("data"))

    def by_class(logits):
        return lax.with_sharding_constraint(logits, jax.P("data", "model"))

    def fn(x, w, labels):
        stream = by_row(x + jnp.cos(x))
        a, b = jnp.split(by_row(norm(norm(stream, w) * x, w)), 2, -1)
        cos, sin = jnp.cos(w[:4]), jnp.sin(w[:4])
        y = jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)
        return head(y, jnp.outer(w, w), labels, by_class), stream

    with jax.set_mesh(mesh_of(AxisType.Auto)):
        ops = ["add_rms_norm", "rms_norm_rope", "linear_cross_entropy"]
        _, stream = check(fn, (X, W, LABELS), ops)
        program = equations(jax.make_jaxpr(jaxfused.fuse(fn))(X, W, LABELS))
    assert stream.sharding.spec[0] == "data"
    specs = [
        e.params["sharding"].spec for e in program if e.primitive.name == "sharding_constraint"
    ]
    assert jax.P(jax.P.UNCONSTRAINED, "model") in specs


@needs_devices
@pytest.mark.internals
@pytest.mark.parametrize("features", [None, "model"])
def test_an_explicit_mesh(features):
    def fn(x, w, kernel, labels):
        y = norm(x, w)
        logits = jnp.dot(y, kernel, out_sharding=jax.P("data", None))
        return optax.softmax_cross_entropy(logits, jax.nn.one_hot(labels, 8)).mean(), y

    specs = jax.P("data", features), jax.P(features), jax.P(features, None), jax.P("data")
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        inputs = jax.device_put((X, W, normal((8, 8)), LABELS), specs)
        check(fn, inputs, ["rms_norm", "linear_cross_entropy"])


@needs_devices
@pytest.mark.internals
@pytest.mark.parametrize("check_vma", [True, False])
def test_the_search_goes_inside_shard_map(check_vma):
    def shard(x, w, labels):
        y, _ = lax.scan(lambda x, _: (norm(x, w), None), x, length=2)
        return lax.psum(head(y, jnp.outer(w, w), labels), "data")

    specs = jax.P("data"), jax.P(), jax.P("data")
    mesh = mesh_of(AxisType.Auto)
    fn = jax.shard_map(shard, mesh=mesh, in_specs=specs, out_specs=jax.P(), check_vma=check_vma)
    check(fn, (X, W, LABELS), ["rms_norm", "linear_cross_entropy"])


@needs_devices
def test_a_statistic_that_devices_share_is_left_alone():
    def shard(x):
        return x * lax.rsqrt(lax.pmean(jnp.mean(x * x, -1, keepdims=True), "model") + 1e-6)

    spec = jax.P("data", "model")
    check(
        jax.shard_map(shard, mesh=mesh_of(AxisType.Auto), in_specs=spec, out_specs=spec), (X,), []
    )
