"""The ring of stages in shared memory, and the barriers that order its use.

A stage's `full` barrier completes when its boxes have arrived. Its `empty` barrier completes
when every warp that multiplies, in both programs of the cluster, has read them, since either
program's copy may overwrite the stage of both. A barrier is waited for by its phase, which flips
each time round the ring.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax

from jaxfused._kernels.mosaic_gpu import assembly
from jaxfused._kernels.mosaic_gpu.assembly import Memory
from jaxfused._kernels.mosaic_gpu.products.plan import BOX, CLUSTER, Plan
from jaxfused._kernels.types import Index

BARRIER_BYTES = 8
_WARPS = 4  # Of a warpgroup.

WAIT = """
    .reg .pred complete;
again:
    mbarrier.try_wait.parity.shared::cta.b64 complete, [$barrier], $phase;
    @!complete bra again;
"""
_OPEN_CLUSTER = """
    fence.mbarrier_init.release.cluster;
    barrier.cluster.arrive.relaxed.aligned;
    barrier.cluster.wait.aligned;
    bar.sync 0;
"""


def address(ref: jax.Ref) -> jax.Array:
    """The address of an array in shared memory."""
    memory = Memory(ref, is_shared=True)
    return assembly.compute("mov.u32 $out, $at;", [assembly.scalar("int32")], at=memory)[0]


def steps_of(length: jax.Array) -> jax.Array:
    """The steps for an inner axis. An empty one takes a step of zeros, to spare a special case."""
    return jnp.maximum((length + (BOX - 1)) >> 6, 1)


@dataclass(frozen=True)
class Thread:
    """A thread's place in its warpgroup."""

    number: jax.Array
    warp: jax.Array
    lane: jax.Array

    @classmethod
    def current(cls) -> "Thread":
        # The shuffle tells the compiler that the warp's number is the same in all its lanes.
        text = """
            .reg .u32 thread, warp;
            mov.u32 thread, %tid.x;
            and.b32 $out0, thread, 127;
            bfe.u32 warp, thread, 5, 2;
            shfl.sync.idx.b32 $out1, warp, 0, 31, -1;
            and.b32 $out2, thread, 31;
        """
        return cls(*assembly.run(text, [assembly.scalar("int32")] * 3))


class Ring:
    def __init__(self, plan: Plan, stages: jax.Ref, barriers: jax.Ref, arrivals: int) -> None:
        """Set up the cluster's barriers. A stage is full after this many `arrivals`."""
        self.plan, self.stages, self.address = plan, stages, address(stages)
        self._barriers = address(barriers)
        readers = CLUSTER * (_WARPS if plan.ping_pong else 2 * _WARPS)
        counts = [arrivals] * plan.stages + [readers] * plan.stages + [_WARPS] * 2
        lines = [".reg .pred first; .reg .u32 thread;", "mov.u32 thread, %tid.x;"]
        lines.append("setp.eq.u32 first, thread, 0;")
        for number, count in enumerate(counts):
            at = f"[$barriers+{number * BARRIER_BYTES}]"
            lines.append(f"@first mbarrier.init.shared::cta.b64 {at}, {count};")
        lines.append(_OPEN_CLUSTER)
        assembly.run("\n".join(lines), barriers=self._barriers)

    @staticmethod
    def barrier_count(plan: Plan) -> int:
        return 2 * plan.stages + 2

    def block_steps(self, length: jax.Array) -> jax.Array:
        """All the steps of a block: those of its inner axis, and then its epilogue's."""
        return steps_of(length) + self.plan.epilogue_steps

    def position(self, step: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The stage and the phase of a step, counted from the program's start."""
        stages = jnp.uint32(self.plan.stages)
        rounds = lax.div(step.astype(jnp.uint32), stages).astype(jnp.int32)
        return step - rounds * self.plan.stages, rounds & 1

    def full(self, stage: Index) -> jax.Array:
        return self._barriers + stage * BARRIER_BYTES

    def empty(self, stage: Index) -> jax.Array:
        return self.full(stage + self.plan.stages)

    def empty_in_cluster(self, stage: Index, lane: jax.Array) -> jax.Array:
        """Lane n gets the address of a stage's `empty` barrier in the cluster's program n."""
        [first] = assembly.compute(
            "mapa.shared::cluster.u32 $out, $own, $program;",
            [assembly.scalar("int32")],
            own=self.empty(0),
            program=lane & (CLUSTER - 1),
        )
        return first + stage * BARRIER_BYTES

    def turn(self, warpgroup: Index) -> jax.Array:
        """In ping-pong, the barrier that lets a warpgroup start on its next block."""
        return self.full(warpgroup + 2 * self.plan.stages)

    def acquire(self, step: jax.Array) -> jax.Array:
        """Wait until the stage of a step may be filled, and return it."""
        stage, phase = self.position(step)
        # The first time round, this waits for phase 1, which a new barrier passes at once.
        assembly.run(WAIT, barrier=self.empty(stage), phase=phase ^ 1)
        return stage
