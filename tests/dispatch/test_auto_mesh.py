"""Kernels under an Auto mesh, where XLA calls back to have each call partitioned."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxfused
from tests.dispatch.meshes import (
    AUTO,
    ROWS,
    check_on_mesh,
    collectives,
    cpu_mesh,
    sharded_inputs,
    sums_for_shared_operands,
)
from tests.dispatch.ops import BY_ID, for_each
from tests.dispatch.programs import (
    assert_same,
    both_directions_on,
    expected,
    fused_program,
    ran,
    stack,
    with_gradients,
)
from tests.frameworks import Pair, nn, nnx
from tests.support import normal

pytestmark = pytest.mark.internals

SOME = [BY_ID[name] for name in ("layer_norm", "cross_entropy", "top_k_routing")]
NORM = BY_ID["rms_norm"]
SHARD = (2, 5, 12)


def scanned(fn):
    return lambda *stacked: jax.lax.scan(lambda _, inputs: (None, fn(*inputs)), None, stacked)[1]


@for_each(SOME)
def test_sharded_arrays_with_no_mesh_set(op):
    inputs = sharded_inputs(op, cpu_mesh(AUTO), ROWS)
    compiled = jax.jit(fused_program(op, "interpret")).lower(*inputs).compile()
    assert_same(compiled(*inputs), expected(op, op.inputs()))
    assert collectives(compiled) <= sums_for_shared_operands(op)
    records = jaxfused.explain(fused_program(op, "interpret"), *inputs)
    assert ran(records) == both_directions_on(op, "interpret")
    assert records[0].shape == SHARD


@for_each(SOME)
@pytest.mark.parametrize(
    "wrap",
    [jax.vmap, scanned, lambda fn: scanned(jax.checkpoint(fn))],
    ids=["vmap", "scan", "checkpointed_scan"],
)
def test_inside_a_transformation(op, wrap):
    mesh, steps = cpu_mesh(AUTO), [op.inputs(seed) for seed in range(3)]
    specs = [P(None, *map(ROWS.get, axes)) for axes in op.axes]
    with jax.set_mesh(mesh):
        inputs = jax.device_put(stack(steps), specs)
        program = jax.jit(with_gradients(op, wrap(op.call("interpret"))))
        compiled = program.lower(*inputs).compile()
        assert_same(compiled(*inputs), stack([expected(op, step) for step in steps]))
    assert set(collectives(compiled)) <= {"all-reduce"}


def test_one_call_with_two_shardings_in_one_program():
    x, scale = NORM.inputs()
    with jax.set_mesh(cpu_mesh(AUTO)):
        inputs = jax.device_put((x, x), (P("data"), P(None, None, "model")))

        def both(first, second):
            norm = NORM.call("interpret")
            return norm(first, scale), jax.lax.map(lambda _: norm(second, scale), np.arange(2))[0]

        assert_same(jax.jit(both)(*inputs), [NORM.plain(x, scale)] * 2)
        assert [r.shape for r in jaxfused.explain(both, *inputs)] == [(2, 10, 12), (8, 10, 6)]


@pytest.mark.parametrize("shape", [(3, 2), (2, 3)], ids=str)
def test_a_mesh_whose_size_is_no_power_of_two(shape):
    x, scale = normal((6, 6, 12)), normal(12)
    with jax.set_mesh(cpu_mesh(AUTO, shape)):
        sharded = jax.device_put(x, P("model", "data"))
        compiled = jax.jit(NORM.call("interpret")).lower(sharded, scale).compile()
        assert_same(compiled(sharded, scale), NORM.plain(x, scale))
    assert not collectives(compiled)


def test_a_limit_is_judged_on_one_devices_part():
    with jax.set_mesh(cpu_mesh(AUTO, (2, 4))):
        x = jax.device_put(normal((2, 65536)), P("data", "model"))
        first, second = jaxfused.explain(jaxfused.top_k, x, 300, implementation="interpret")
    assert (first.shape, second.shape) == ((1, 16384), (1, 1200))
    assert "all-gather" in first.reason and "all-gather" not in second.reason


def test_rows_that_the_devices_do_not_divide():
    def program(x, scale):
        x = jax.lax.with_sharding_constraint(x[:7], P("data"))
        return NORM.call("interpret")(x, scale)

    x, scale = NORM.inputs()
    with jax.set_mesh(cpu_mesh(AUTO)):
        assert_same(jax.jit(program)(x, scale), NORM.plain(x[:7], scale))


def test_64_bit_operands_where_compiling_comes_after_the_x64_context():
    op, mesh = BY_ID["cross_entropy"], cpu_mesh(AUTO)
    logits, labels = op.inputs()
    with jax.enable_x64(), jax.set_mesh(mesh):
        inputs = jax.device_put([logits, labels.astype(np.int64)], P("data"))
        lowered = jax.jit(fused_program(op, "interpret")).lower(*inputs)
    compiled = lowered.compile()
    with jax.enable_x64():
        assert_same(compiled(*inputs), expected(op, op.inputs()))


@pytest.mark.parametrize("value", ["1", "true"])
def test_setting_the_switch_to_1_keeps_the_kernels(value, monkeypatch):
    monkeypatch.setenv("JAXFUSED_PARTITION", value)
    found = check_on_mesh(NORM, fused_program(NORM, "interpret"), cpu_mesh(AUTO), ROWS)
    assert found == {"all-reduce": 1}


def test_without_the_callback_xla_runs_the_call(monkeypatch):
    monkeypatch.setenv("JAXFUSED_PARTITION", "0")
    monkeypatch.setattr("jaxfused._dispatch.lowering._gpu_obstacle", lambda *_: None)
    mesh = cpu_mesh(AUTO)
    check_on_mesh(NORM, fused_program(NORM, None), mesh, ROWS)
    records = jaxfused.explain(fused_program(NORM, None), *sharded_inputs(NORM, mesh, ROWS))
    assert ran(records) == both_directions_on(NORM, "xla")
    assert all("JAXFUSED_PARTITION=0" in record.reason for record in records)


def test_a_mutating_nnx_step(monkeypatch):
    def trained(norm_class):
        @nnx.jit
        def step(norm, x):
            gradients = nnx.grad(lambda norm: (norm(x) ** 3).mean())(norm)
            nnx.update(norm, jax.tree.map(lambda p, g: p - g, nnx.state(norm), gradients))

        norm, x = norm_class(12, rngs=nnx.Rngs(0)), jax.device_put(NORM.inputs()[0], P("data"))
        records = jaxfused.explain(step, norm, x)
        step(norm, x)
        return nnx.state(norm), [(r.op, r.shape, r.implementation) for r in records]

    monkeypatch.setenv("JAXFUSED_IMPLEMENTATION", "interpret")
    with jax.set_mesh(cpu_mesh(AUTO)):
        (ours, records), (theirs, _) = map(trained, Pair("flax.nnx", "LayerNorm"))
    assert_same(ours, theirs)
    assert records == [(op, (2, 10, 12), "interpret") for op in BY_ID["layer_norm"].directions]


def test_linens_logical_partitioning(monkeypatch):
    def gradients(norm_class):
        norm = norm_class(scale_init=nn.with_logical_partitioning(nn.initializers.ones, ("embed",)))

        def loss(params, x):
            return (
                norm.apply(params, nn.with_logical_constraint(x, ("batch", None, None))) ** 3
            ).sum()

        x = NORM.inputs()[0]
        step = functools.partial(jax.grad(loss), norm.init(jax.random.key(0), x))
        return jax.jit(step)(x), jaxfused.explain(step, x)

    monkeypatch.setenv("JAXFUSED_IMPLEMENTATION", "interpret")
    rules = [("batch", "data"), ("embed", "model")]
    with jax.set_mesh(cpu_mesh(AUTO)), nn.logical_axis_rules(rules):
        (ours, records), (theirs, _) = map(gradients, Pair("flax.linen", "RMSNorm"))
    assert_same(ours, theirs)
    assert ran(records) == both_directions_on(NORM, "interpret")
    assert [record.shape[0] for record in records] == [2, 2]
