"""One of two processes that share a mesh. Checks its own shards, and prints each op it checked."""

import itertools
import sys

import jax

# The devices along "data" belong to both processes.
LAYOUTS = {
    "layer_norm": {"b": "data", "q": "model"},
    "top_k_routing": {"b": "data", "q": "model"},
    "cross_entropy": {"b": "model", "k": "data"},
}


def check_every_op():
    # Importing these starts the devices, which must wait for `jax.distributed.initialize`.
    from tests.dispatch.meshes import (
        AUTO,
        EXPLICIT,
        collectives,
        cpu_mesh,
        shardings,
    )
    from tests.dispatch.ops import BY_ID
    from tests.dispatch.programs import assert_same, expected, fused_program

    for axis_types, (name, layout) in itertools.product([EXPLICIT, AUTO], LAYOUTS.items()):
        op, mesh = BY_ID[name], cpu_mesh(axis_types)
        inputs = [
            jax.make_array_from_callback(x.shape, sharding, x.__getitem__)
            for x, sharding in zip(op.inputs(), shardings(op, mesh, layout), strict=True)
        ]
        with jax.set_mesh(mesh):
            compiled = jax.jit(fused_program(op, "interpret")).lower(*inputs).compile()
            outputs = jax.tree.leaves(compiled(*inputs))
        assert set(collectives(compiled)) <= {"all-reduce"}
        for actual, wanted in zip(outputs, jax.tree.leaves(expected(op, op.inputs())), strict=True):
            assert not actual.is_fully_addressable
            for shard in actual.addressable_shards:
                assert_same(shard.data, wanted[shard.index])
        print("checked", op.id)


def check_split_experts():
    """One process's experts get most of the other's tokens, and so take further rounds."""
    from jaxfused._ops.experts import rounds
    from tests.dispatch.meshes import AUTO, EXPLICIT, collectives, cpu_mesh
    from tests.dispatch.programs import assert_same
    from tests.matrices.split_layers import SPLIT_TOKENS, Case, with_gradients

    rounds.LEAST_MARGIN = 0
    case = Case(**SPLIT_TOKENS)
    case.arrays["indices"][16:] %= 2
    expected = jax.tree.leaves(case.expected())
    for axis_types in EXPLICIT, AUTO:
        with jax.set_mesh(cpu_mesh(axis_types)):
            arrays = jax.device_put(case.arrays, case.specs)
            compiled = jax.jit(with_gradients(case.function())).lower(arrays).compile()
            outputs = jax.tree.leaves(compiled(arrays))
        assert set(collectives(compiled)) == {"all-gather", "reduce-scatter"}
        for actual, wanted in zip(outputs, expected, strict=True):
            for shard in actual.addressable_shards:
                assert_same(shard.data, wanted[shard.index])
        print("checked experts")


if __name__ == "__main__":
    address, process_id = sys.argv[1:]
    jax.config.update("jax_num_cpu_devices", 4)
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=int(process_id),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    check_every_op()
    check_split_experts()
