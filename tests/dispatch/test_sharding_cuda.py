"""What a mesh of H100s would launch, read from the lowered program."""

import math
import re

import jax
import jax.numpy as jnp
import pytest
from jax.interpreters import mlir

import jaxfused
from jaxfused._dispatch import hook
from tests.dispatch.meshes import (
    AUTO,
    COLUMNS,
    EXPLICIT,
    MESH_SHAPE,
    ROWS,
    abstract_inputs,
    cpu_mesh,
    h100_mesh,
    shard_mapped,
    sharded_inputs,
)
from tests.dispatch.ops import (
    BY_ID,
    DIFFERENTIABLE,
    DIFFERENTIABLE_FUNCTIONS,
    SIZES,
    for_typical,
)
from tests.dispatch.programs import (
    both_directions_on,
    fused_program,
    launches,
    lower_for,
    ran,
    ran_on_triton,
    with_gradients,
)
from tests.support import abstract_h100


def largest_array(launch):
    """The number of elements in the largest operand or result of a launch."""
    shapes = re.findall(r"tensor<((?:\d+x)+)", launch.rpartition(" : ")[2])
    return max(math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes)


def explain_on_h100s(op, program, axis_types, layout):
    mesh = h100_mesh(axis_types)
    with jax.sharding.use_abstract_mesh(mesh):
        return jaxfused.explain(program, *abstract_inputs(op, mesh, layout))


@pytest.mark.internals
@pytest.mark.parametrize("manual", [False, True], ids=["explicit", "shard_map"])
@for_typical(DIFFERENTIABLE)
def test_each_kernel_gets_one_shard(op, manual):
    call = shard_mapped(op, op.call(None), ROWS) if manual else op.call(None)
    program, mesh = with_gradients(op, call), h100_mesh(EXPLICIT)
    shard = tuple(SIZES[axis] // MESH_SHAPE.get(ROWS.get(axis), 1) for axis in op.axes[0])

    records = explain_on_h100s(op, program, EXPLICIT, ROWS)
    assert ran_on_triton(records) == list(op.directions)
    assert records[0].shape == shard

    with jax.sharding.use_abstract_mesh(mesh):
        text = lower_for("cuda", program, *abstract_inputs(op, mesh, ROWS))
    assert [largest_array(launch) for launch in launches(text)] == [math.prod(shard)] * 2
    assert "all_gather" not in text


@for_typical(DIFFERENTIABLE_FUNCTIONS)
def test_an_abstract_auto_mesh_gets_xla_and_a_reason(op):
    records = explain_on_h100s(op, fused_program(op, None), AUTO, ROWS)
    assert ran(records) == both_directions_on(op, "xla")
    assert all("real devices" in record.reason for record in records)


def test_an_abstract_explicit_mesh_with_the_switch_on(monkeypatch):
    monkeypatch.setenv("JAXFUSED_PARTITION", "1")
    op = BY_ID["log_softmax"]
    assert ran_on_triton(explain_on_h100s(op, op.call(None), EXPLICIT, ROWS)) == [op.name]


def test_arrays_on_real_devices_under_an_abstract_h100():
    op = BY_ID["rms_norm"]
    inputs = sharded_inputs(op, cpu_mesh(EXPLICIT), ROWS)
    with abstract_h100():
        records = jaxfused.explain(fused_program(op, None), *inputs)
    assert ran_on_triton(records) == list(op.directions)
    assert records[0].shape == (2, 5, 12)
    assert "adds an all-reduce of dscale over 8 devices" in records[1].reason


@for_typical(DIFFERENTIABLE_FUNCTIONS)
def test_split_rows_get_kernels_and_no_gathering_is_called_the_fastest(op):
    program, mesh = fused_program(op, None), h100_mesh(EXPLICIT)
    records = explain_on_h100s(op, program, EXPLICIT, COLUMNS)
    assert set(ran_on_triton(records)) == set(op.directions)
    assert "over 2 devices along 'model'" in records[0].reason
    assert not any("gather" in r.reason and "fastest" in r.reason for r in records)

    with jax.sharding.use_abstract_mesh(mesh):
        text = lower_for("cuda", program, *abstract_inputs(op, mesh, COLUMNS))
    assert len(launches(text)) >= 2
    if "gather" not in records[0].reason:
        assert f"jaxfused_{op.name}_statistics" in text
        assert max(map(largest_array, launches(text))) == op.inputs()[0].size // 8
        assert "all_gather" not in text


@pytest.mark.parametrize("layout", [ROWS, COLUMNS], ids=["rows", "columns"])
@for_typical(DIFFERENTIABLE_FUNCTIONS)
def test_rows_of_several_warps_print_as_triton_under_a_mesh(op, layout):
    mesh = h100_mesh(EXPLICIT)
    inputs = abstract_inputs(op, mesh, layout, k=2048, h=1024)
    with jax.sharding.use_abstract_mesh(mesh):
        records = jaxfused.explain(fused_program(op, "triton"), *inputs)
    assert set(ran(records)) == set(both_directions_on(op, "triton"))


@pytest.mark.parametrize("layout", [ROWS, COLUMNS], ids=["rows", "columns"])
def test_what_the_callback_of_an_auto_mesh_gives_each_h100(layout, monkeypatch):
    """XLA partitions only for real devices, so this calls back as it would."""
    op, mesh, callbacks = BY_ID["cross_entropy"], h100_mesh(AUTO), []

    def keep(ctx, values, partition, rule, key):
        callbacks.append((partition, ctx.avals_in))
        return mlir.lower_fun(lambda: [jnp.zeros(a.shape, a.dtype) for a in ctx.avals_out])(
            ctx.replace(avals_in=())
        )

    monkeypatch.setattr(hook, "obstacle", lambda *_: None)
    monkeypatch.setattr(hook, "call_back", keep)
    inputs = abstract_inputs(op, mesh, layout)
    with jax.sharding.use_abstract_mesh(mesh):
        lower_for("cuda", op.call(None), *inputs)

    [(partition, avals)] = callbacks
    specs = [jax.P(*x.sharding.spec, None) if x.ndim < 3 else x.sharding.spec for x in inputs]
    chosen = [jax.NamedSharding(mesh, spec)._to_xla_hlo_sharding(3) for spec in specs]
    decoded, local, results, operands = partition(None, chosen, None)
    decoded = decoded.update(abstract_device=mesh.abstract_device)
    in_specs, out_specs = jax.tree.map(lambda sharding: sharding.spec, (operands, results))
    program = jax.shard_map(
        local, mesh=decoded, in_specs=in_specs, out_specs=out_specs, check_vma=False
    )
    text = lower_for("cuda", program, *(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in avals))
    assert max(map(largest_array, launches(text))) == inputs[0].size // 8
