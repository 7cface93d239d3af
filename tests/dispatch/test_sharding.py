"""Every op and its gradient on eight CPU devices: right answers, and no hidden gathering."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxfused
from tests.dispatch.meshes import (
    AUTO,
    EXPLICIT,
    ROWS,
    check_on_mesh,
    collectives,
    cpu_mesh,
    each_mesh_type,
    shard_mapped,
    sharded_inputs,
    specs,
    sums_for_shared_operands,
)
from tests.dispatch.ops import (
    BY_ID,
    DIFFERENTIABLE_FUNCTIONS,
    FUNCTIONS,
    OPS,
    ROW_WISE,
    for_each,
    for_typical,
)
from tests.dispatch.programs import (
    assert_same,
    both_directions_on,
    expected,
    fused_program,
    ran,
    stack,
    with_gradients,
)
from tests.support import normal

BATCH = {"b": "data"}
PLAN = BY_ID["dispatch_plan"]


def check_no_more_collectives_than_plain_jax(op, implementation, axis_types, wrap=lambda fn: fn):
    def count(fn):
        return check_on_mesh(op, with_gradients(op, wrap(fn)), cpu_mesh(axis_types), ROWS)

    found = count(op.call(implementation))
    assert not found or found <= count(op.plain)


@for_each(ROW_WISE)
def test_explicit_mesh_keeps_rows_on_their_devices(op):
    found = check_on_mesh(op, fused_program(op, "interpret"), cpu_mesh(EXPLICIT), ROWS)
    assert found <= sums_for_shared_operands(op)


@for_typical(DIFFERENTIABLE_FUNCTIONS)
def test_explicit_mesh_without_kernels(op):
    found = check_on_mesh(op, fused_program(op, None), cpu_mesh(EXPLICIT), ROWS)
    assert found <= sums_for_shared_operands(op)


@for_typical(ROW_WISE)
def test_explicit_results_and_gradients_are_sharded_like_the_operands(op):
    mesh = cpu_mesh(EXPLICIT)
    inputs = sharded_inputs(op, mesh, ROWS)
    with jax.set_mesh(mesh):
        outputs = jax.jit(fused_program(op, "interpret")).trace(*inputs).out_info
    all_axes = [*op.results, *(op.axes[i] for i in op.differentiable)]
    assert [leaf.sharding.spec for leaf in jax.tree.leaves(outputs)] == specs(all_axes, ROWS)


@pytest.mark.parametrize("check_vma", [True, False], ids=["check_vma", "no_check_vma"])
@for_typical(ROW_WISE)
def test_inside_shard_map(op, check_vma):
    # Only the batch is split: inside a shard_map, a causal softmax sees its own queries alone.
    layout = {"b": ("data", "model")}
    call = shard_mapped(op, op.call("interpret"), layout, check_vma=check_vma)
    found = check_on_mesh(op, with_gradients(op, call), cpu_mesh(AUTO), layout)
    assert found <= sums_for_shared_operands(op)


@for_typical(OPS)
def test_auto_mesh_adds_no_collective_to_plain_jax(op):
    check_no_more_collectives_than_plain_jax(op, None, AUTO)


@for_typical(ROW_WISE)
def test_auto_mesh_keeps_rows_on_their_devices(op):
    found = check_on_mesh(op, fused_program(op, "interpret"), cpu_mesh(AUTO), ROWS)
    assert found <= sums_for_shared_operands(op)


@each_mesh_type
def test_the_scale_gradient_costs_exactly_one_all_reduce(axis_types):
    op = BY_ID["rms_norm"]
    found = check_on_mesh(op, fused_program(op, "interpret"), cpu_mesh(axis_types), ROWS)
    assert found == {"all-reduce": 1}


@each_mesh_type
def test_causal_window_with_queries_split_over_two_mesh_axes(axis_types):
    def weights(x):
        return jaxfused.masked_softmax(
            x, is_causal=True, local_window_size=(3, 0), implementation="interpret"
        )

    x, mesh = normal((2, 16, 16)), cpu_mesh(axis_types)
    sharded = jax.device_put(x, NamedSharding(mesh, P(None, ("model", "data"))))
    with jax.set_mesh(mesh):
        compiled = jax.jit(weights).lower(sharded).compile()
    band = np.tri(16, dtype=bool) & ~np.tri(16, k=-4, dtype=bool)
    assert_same(compiled(sharded), jax.jit(jax.nn.softmax)(x, where=band))
    assert not collectives(compiled)


@each_mesh_type
@pytest.mark.parametrize(
    ("name", "operand_specs"),
    [
        ("softmax_where", [P(), P("data")]),
        ("softmax_where", [P("data"), P(None, None, "model")]),
        ("masked_softmax_causal", [P("data"), P(), P("model"), P("model")]),
        ("rms_norm", [P("data"), P("model")]),
        ("add_rms_norm", [P("data"), P("data"), P("data")]),
        ("routing_grouped", [P("data"), P("model")]),
        ("cross_entropy", [P("data"), P()]),
    ],
    ids=["mask_rows", "mask_columns", "bias", "scale", "fsdp_scale", "selection_bias", "labels"],
)
def test_a_mask_or_scale_split_unlike_the_main_operand(name, operand_specs, axis_types):
    op, mesh = BY_ID[name], cpu_mesh(axis_types)
    inputs = jax.device_put(op.inputs(), [NamedSharding(mesh, spec) for spec in operand_specs])
    with jax.set_mesh(mesh):
        actual = jax.jit(fused_program(op, "interpret"))(*inputs)
    assert_same(actual, expected(op, op.inputs()))


@pytest.mark.internals
@for_typical(DIFFERENTIABLE_FUNCTIONS)
def test_manual_batch_with_explicit_queries(op):
    manual_batch = functools.partial(shard_mapped, op, layout=BATCH, axis_names={"data"})
    check_no_more_collectives_than_plain_jax(op, "interpret", EXPLICIT, manual_batch)


@for_each([BY_ID[name] for name in ("masked_softmax_causal", "rms_norm", "cross_entropy")])
def test_manual_batch_with_auto_queries(op):
    """A back end that is named raises an error if it cannot have the call."""
    call = shard_mapped(op, op.call("interpret"), BATCH, axis_names={"data"})
    found = check_on_mesh(op, with_gradients(op, call), cpu_mesh(AUTO), ROWS)
    assert set(found) <= {"all-reduce"}


@pytest.mark.internals
@pytest.mark.parametrize("manual", ["data", "model"])
def test_a_row_that_is_split_over_the_auto_axis_of_a_shard_map(manual):
    op, [auto] = BY_ID["cross_entropy"], {"data", "model"} - {manual}
    call = shard_mapped(op, op.call("interpret"), {"b": manual}, axis_names={manual})
    found = check_on_mesh(op, with_gradients(op, call), cpu_mesh(AUTO), {"b": manual, "k": auto})
    assert set(found) == {"all-reduce"}


@pytest.mark.internals
@pytest.mark.parametrize(("manual", "queries", "columns"), ["abc", "bca", "cba"])
def test_a_shard_map_that_leaves_two_axes_auto(manual, queries, columns):
    """XLA numbers the devices in the order in which an array uses the axes, not the mesh's."""
    op = BY_ID["rms_norm"]
    mesh = jax.make_mesh((2, 2, 2), tuple("abc"), (AxisType.Auto,) * 3, devices=jax.devices("cpu"))
    call = shard_mapped(op, op.call("interpret"), {"b": manual}, axis_names={manual})
    layout = {"b": manual, "q": queries, "k": columns}
    assert set(check_on_mesh(op, with_gradients(op, call), mesh, layout)) == {"all-reduce"}


@for_each([BY_ID[name] for name in ("masked_softmax_causal", "rms_norm", "top_k_routing")])
def test_mesh_with_one_explicit_and_one_auto_axis(op):
    mesh = cpu_mesh((AxisType.Explicit, AxisType.Auto))
    found = check_on_mesh(op, fused_program(op, "interpret"), mesh, ROWS)
    assert found <= sums_for_shared_operands(op)


@pytest.mark.internals
@for_typical(FUNCTIONS)
def test_vmap_over_a_sharded_axis(op):
    mesh = cpu_mesh(EXPLICIT)
    examples = [op.inputs(seed) for seed in range(8)]
    inputs = jax.device_put(stack(examples), NamedSharding(mesh, P("data")))
    with jax.set_mesh(mesh):
        compiled = jax.jit(jax.vmap(fused_program(op, "interpret"))).lower(*inputs).compile()
        actual = compiled(*inputs)
    assert_same(actual, stack([expected(op, example) for example in examples]))
    assert not collectives(compiled)


def test_a_weight_whose_gradient_is_to_stay_unreduced():
    op, mesh = BY_ID["rms_norm"], cpu_mesh(EXPLICIT)
    with jax.set_mesh(mesh):
        inputs = jax.device_put(op.inputs(), [P("data"), P(None, reduced={"data"})])
        results, (dx, dscale) = jax.jit(fused_program(op, "interpret"))(*inputs)
        dscale = jax.sharding.reshard(dscale, P())
    assert_same((results, [dx, dscale]), expected(op, op.inputs()))


def test_sharded_arrays_outside_jit_and_outside_any_mesh_context():
    op = BY_ID["rms_norm"]
    inputs = sharded_inputs(op, cpu_mesh(EXPLICIT), ROWS)
    y = op.call("interpret")(*inputs)
    assert y.sharding.is_equivalent_to(inputs[0].sharding, y.ndim)
    assert_same(y, expected(op, op.inputs())[0])


@each_mesh_type
def test_dispatch_plan_of_split_indices_is_the_plan_of_them_all(axis_types):
    check_on_mesh(PLAN, fused_program(PLAN, "interpret"), cpu_mesh(axis_types), ROWS)


def test_dispatch_plan_inside_shard_map_is_a_plan_for_each_shard():
    mesh = cpu_mesh(AUTO)
    (indices,) = PLAN.inputs()
    call = jax.shard_map(PLAN.call("interpret"), mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    sharded = sharded_inputs(PLAN, mesh, BATCH)
    plans = [jax.jit(PLAN.plain)(shard) for shard in np.split(indices, 4)]
    assert_same(jax.jit(call)(*sharded), jax.tree.map(np.ravel, stack(plans)))
    assert ran(jaxfused.explain(call, *sharded)) == both_directions_on(PLAN, "interpret")
