"""The ops on matrices over eight CPU devices: the same results, and no needless exchange."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxfused
from tests.dispatch.all_ops import EXPERTS, MATRIX_OPS, plain_layer
from tests.dispatch.meshes import (
    AUTO,
    COLUMNS,
    EXPLICIT,
    ROWS,
    abstract_inputs,
    check_on_mesh,
    cpu_mesh,
    each_mesh_type,
    h100_mesh,
    shard_mapped,
    sharded_inputs,
)
from tests.dispatch.ops import for_each
from tests.dispatch.programs import assert_same, expected, fused_program, with_gradients
from tests.matrices.calls import head, layer
from tests.support import assert_close

BY_ID = {op.id: op for op in MATRIX_OPS}
HEADS = [op for op in MATRIX_OPS if op.id.startswith("linear")]
LOCAL = [*HEADS, BY_ID["ragged_dot"], BY_ID["mixture_of_experts"]]
# The classes or features of the pairs, and an expert's middle, go with COLUMNS.
LAYOUTS = {"tokens": ROWS, "columns": COLUMNS | {"m": "model"}, "experts": {"e": "data"}}


@for_each(MATRIX_OPS)
@each_mesh_type
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("implementation", ["xla", "interpret"])
def test_results_and_gradients(op, axis_types, layout, implementation):
    if op.id in ("dispatch", "combine"):  # Their plan here is plain JAX's, which has no rules.
        op = _with_our_plan(op)
    mesh = cpu_mesh(axis_types)
    found = check_on_mesh(op, fused_program(op, implementation), mesh, LAYOUTS[layout])
    if op in LOCAL and layout != "experts":
        assert set(found) <= {"all-reduce"}, found


@functools.cache
def _with_our_plan(op):
    def fused(x, *rest, **how):
        plan = jaxfused.dispatch_plan(rest[-1], EXPERTS)
        return getattr(jaxfused, op.id)(x * 0.25, *rest[:-1], plan, **how)

    return type(op)(**vars(op) | {"fused": fused})


@for_each(LOCAL)
@each_mesh_type
def test_vmap_over_a_sharded_axis(op, axis_types):
    examples = [op.inputs(seed) for seed in range(4)]
    shared = examples[0][1:]
    x = np.stack([example[0] for example in examples])
    program = jax.vmap(lambda x: op.call("interpret")(x, *shared))
    with jax.set_mesh(cpu_mesh(axis_types)):
        actual = jax.jit(program)(jax.device_put(x, P("data")))
    assert_same(actual, jax.vmap(lambda x: op.plain(x, *shared))(x))


@for_each(LOCAL)
def test_each_device_of_an_h100_mesh_gets_kernels(op):
    mesh = h100_mesh(EXPLICIT)
    with jax.sharding.use_abstract_mesh(mesh):
        inputs = abstract_inputs(op, mesh, LAYOUTS["columns"])
        records = jaxfused.explain(fused_program(op, None), *inputs)
    assert {record.op for record in records} == set(op.directions)
    assert "xla" not in {record.implementation for record in records}
    assert any("all-reduce" in record.reason for record in records)


@each_mesh_type
@pytest.mark.parametrize(
    ("tokens", "devices"),
    [(P(), {"dx": "2"}), (P("data"), {"loss": "4", "dkernel": "4", "dx": "2"})],
    ids=["whole", "split"],
)
def test_explain_does_not_sum_the_loss_over_classes(axis_types, tokens, devices):
    step = jax.value_and_grad(jaxfused.linear_cross_entropy, (0, 1))
    with jax.set_mesh(cpu_mesh(axis_types)):
        inputs = jax.device_put([*head((16,), 8, 32).values()], [tokens, P(None, "model"), tokens])
        records = jaxfused.explain(step, *inputs)
    assert dict(re.findall(r"all-reduce of (\w+) over (\d+)", str(records))) == devices


@for_each(HEADS)
@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("implementation", ["xla", "interpret"])
def test_classes_split_by_axis_name(op, check_vma, implementation):
    layout, mesh = {"k": "model"}, cpu_mesh(EXPLICIT)
    fn = functools.partial(op.fused, axis_name="model", implementation=implementation)
    with jax.set_mesh(mesh):
        program = with_gradients(op, shard_mapped(op, fn, layout, check_vma=check_vma))
        actual = jax.jit(program)(*sharded_inputs(op, mesh, layout))
    assert_same(actual, expected(op, op.inputs()))


@for_each([BY_ID[name] for name in ("linear_log_probs", "mixture_of_experts")])
def test_forward_mode_inside_shard_map(op):
    mesh = cpu_mesh(EXPLICIT)

    def pushed(fn, x, *rest):
        return jax.jvp(lambda x: jax.tree.leaves(fn(x, *rest)), (x,), (x,))[1]

    with jax.set_mesh(mesh):
        program = functools.partial(pushed, shard_mapped(op, op.call("xla"), ROWS))
        actual = jax.jit(program)(*sharded_inputs(op, mesh, ROWS))
    assert_same(actual, pushed(op.plain, *op.inputs()))


def _on_two_devices(x, kernel, implementation, **options):
    def loss(x, kernel):
        how = dict(implementation=implementation, **options)
        return jaxfused.linear_cross_entropy(x, kernel, np.int32([0]), **how)

    with jax.set_mesh(cpu_mesh(EXPLICIT, (1, 2))):
        kernel = jax.device_put(np.float32(kernel), P(None, "model"))
        return jax.jit(jax.value_and_grad(loss, (0, 1)))(np.float32(x), kernel)


@pytest.mark.parametrize("implementation", ["xla", "interpret"])
def test_a_shard_is_not_taken_for_the_classes(implementation):
    logits = [[0, 0, np.log(3), np.log(3)]]
    loss, (_, dkernel) = _on_two_devices([[1]], logits, implementation, label_smoothing=0.2)
    assert_close(loss, 1.96958)
    assert_close(dkernel, [[-0.725, 0.075, 0.325, 0.325]])
    _, (dx, _) = _on_two_devices([[0]], [[1, 2, 3, 4]], implementation)
    assert [shard.data.item() for shard in dx.addressable_shards] == [1.5, 1.5]


@pytest.mark.usefixtures("small_chunks")
@each_mesh_type
@pytest.mark.parametrize("spec", [P("data", None), P(None, "data")], ids=["features", "classes"])
def test_a_kernel_sharded_for_fsdp_is_gathered_once(axis_types, spec):
    x, kernel, labels = head((256,), 8, 64).values()
    step = jax.value_and_grad(jaxfused.linear_cross_entropy, (0, 1))
    with jax.set_mesh(cpu_mesh(axis_types)):
        inputs = jax.device_put([x, kernel, labels], [P("data"), spec, P("data")])
        compiled = jax.jit(step).lower(*inputs).compile()
        actual = compiled(*inputs)
    assert_same(actual, jax.device_get(step(x, kernel, labels)))
    before, entry = compiled.as_text().split("\nENTRY")
    assert " while(" in entry
    assert entry.count(" all-gather(") == 1
    assert not any(f" {kind}(" in before for kind in ("all-gather", "all-reduce"))


@each_mesh_type
@pytest.mark.parametrize("implementation", ["xla", "interpret"])
def test_devices_add_their_shares_before_rounding(axis_types, implementation):
    """Two devices' shares are 128.5 and -128. In bfloat16 the first would be 128, and the sum 0."""
    x, labels = np.ones((4 * 257, 1), "bfloat16"), np.int32([0] * 257 + [1] * 257 * 3)
    x[257 + 256 :] = 0

    def loss(kernel, x, labels):
        how = dict(reduction="none", implementation=implementation)
        return jaxfused.linear_cross_entropy(x, kernel, labels, **how).sum()

    with jax.set_mesh(cpu_mesh(axis_types)):
        inputs = np.zeros((1, 2), "bfloat16"), *jax.device_put([x, labels], P("data"))
        assert jax.jit(jax.grad(loss))(*inputs).tolist() == [[-0.5, 0.5]]


@pytest.mark.parametrize("implementation", ["xla", "interpret"])
def test_expert_parallelism_by_hand(implementation):
    """Each device holds two experts and a quarter of the tokens."""
    arguments = layer((32,), 8, 16, 3, 8)
    indices = arguments.pop("indices")

    @functools.partial(jax.shard_map, in_specs=P("data"), out_specs=P("data"))
    def parallel(x, weights, indices, gate, up, down):
        x, weights, indices = lax.all_gather((x, weights, indices), "data", tiled=True)
        own = indices - lax.axis_index("data") * len(up)
        y = jaxfused.mixture_of_experts(
            x, weights, own, gate, up, down, implementation=implementation
        )
        return lax.psum_scatter(y, "data", tiled=True)

    def step(fn):
        def loss(x, weights, gate, up, down, indices):
            return jnp.sin(fn(x, weights, indices, gate, up, down)).sum()

        return jax.jit(jax.value_and_grad(loss, range(5)))

    inputs = [*arguments.values(), indices]
    with jax.set_mesh(cpu_mesh(AUTO)):
        actual = step(parallel)(*jax.device_put(inputs, P("data")))
    assert_same(actual, step(plain_layer)(*inputs))
