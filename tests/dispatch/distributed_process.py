"""One of two processes that share a mesh. Checks its own shards, and prints each op it checked."""

import sys

import jax


def check_every_op():
    # Importing these starts the devices, which must wait for `jax.distributed.initialize`.
    from tests.dispatch.meshes import (
        EXPLICIT,
        ROWS,
        collectives,
        cpu_mesh,
        shardings,
        sums_for_shared_operands,
    )
    from tests.dispatch.ops import DIFFERENTIABLE_FUNCTIONS
    from tests.dispatch.programs import assert_same, expected, fused_program

    mesh = cpu_mesh(EXPLICIT)
    for op in DIFFERENTIABLE_FUNCTIONS:
        inputs = [
            jax.make_array_from_callback(x.shape, sharding, x.__getitem__)
            for x, sharding in zip(op.inputs(), shardings(op, mesh, ROWS), strict=True)
        ]
        with jax.set_mesh(mesh):
            compiled = jax.jit(fused_program(op, "interpret")).lower(*inputs).compile()
            outputs = jax.tree.leaves(compiled(*inputs))
        assert collectives(compiled) <= sums_for_shared_operands(op)
        for actual, wanted in zip(outputs, jax.tree.leaves(expected(op, op.inputs())), strict=True):
            assert not actual.is_fully_addressable
            for shard in actual.addressable_shards:
                assert_same(shard.data, wanted[shard.index])
        print("checked", op.id)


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
