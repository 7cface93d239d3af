"""How the blocks of a cluster tell each other their statistics of a row.

Each block pushes its values into every block's shared memory, where a barrier counts the bytes that
arrive. Reading a peer's memory instead takes a cluster barrier before and after, and each of those
waits on a fence across the whole card.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxfused._kernels.call import Unusable
from jaxfused._kernels.mosaic_gpu import assembly
from jaxfused._kernels.mosaic_gpu.assembly import Memory
from jaxfused._kernels.types import Index

BLOCK_AXIS = "block"

_MOST_REDUCTIONS = 2  # The reductions of one row.
_MOST_VALUES = 4  # The values of one reduction, which travel as one vector of float32.
# A block can be one row ahead of a peer that has yet to read its values, so rows alternate between
# two slots. It cannot be two ahead, since that takes the peer's next values.
_SLOTS = 2 * _MOST_REDUCTIONS

_OPEN = """
    .reg .pred opens;
    .reg .u32 thread, barrier;
    mov.u32 thread, %tid.x;
    setp.lt.u32 opens, thread, $slots;
    mad.lo.u32 barrier, thread, 8, $barriers;
    @opens mbarrier.init.shared::cta.b64 [barrier], 1;
    fence.mbarrier_init.release.cluster;
    barrier.cluster.arrive.relaxed.aligned;
    barrier.cluster.wait.aligned;
"""

# Thread n writes to block n. No block can leave while values are on their way to it.
_SEND_AND_WAIT = """
    .reg .pred first, sends, complete;
    .reg .u32 thread, barrier, slot;
    mov.u32 thread, %tid.x;
    setp.eq.u32 first, thread, 0;
    setp.lt.u32 sends, thread, $blocks;
    @first mbarrier.arrive.expect_tx.shared::cta.b64 _, [$barrier], $size;
    @sends mapa.shared::cluster.u32 barrier, $barrier, thread;
    @sends mapa.shared::cluster.u32 slot, $slot, thread;
    @sends st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32
        [slot], {$values}, [barrier];
waiting:
    mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 complete, [$barrier], $phase;
    @!complete bra waiting;
"""


def scratch_types(blocks: int) -> list[pl.MemoryRef]:
    # `inline_mgpu` takes no `plgpu.Barrier`, so each slot's barrier is 8 plain bytes.
    values = plgpu.SMEM((_SLOTS, blocks, _MOST_VALUES), jnp.float32)
    return [plgpu.SMEM((_SLOTS, 2), jnp.int32), values]


class Exchange:
    def __init__(self, barriers: jax.Ref, values: jax.Ref) -> None:
        """Returns once every block of the cluster is ready to receive."""
        self._barriers, self._values, self._blocks = barriers, values, values.shape[1]
        self._reductions = 0  # A loop over rows traces its body once.
        if self._blocks > 1:
            assembly.run(_OPEN, barriers=Memory(barriers, is_shared=True), slots=_SLOTS)

    def __call__(self, iteration: Index, statistics: Sequence[jax.Array]) -> list[list[jax.Array]]:
        """For each statistic, every block's value, in the same order in all blocks."""
        reduction, self._reductions = self._reductions, self._reductions + 1
        if reduction >= _MOST_REDUCTIONS or len(statistics) > _MOST_VALUES:
            raise Unusable(f"clusters take {_MOST_REDUCTIONS} reductions of {_MOST_VALUES} values")
        if self._blocks == 1:
            return [[value] for value in statistics]
        slot, phase = 2 * reduction + (jnp.int32(iteration) & 1), jnp.int32(iteration) >> 1 & 1
        padded = [*statistics, *[jnp.float32(0)] * (_MOST_VALUES - len(statistics))]
        own = self._values.at[slot, lax.axis_index(BLOCK_AXIS)]
        assembly.run(
            _SEND_AND_WAIT,
            barrier=Memory(self._barriers.at[slot], is_shared=True),
            slot=Memory(own, is_shared=True),
            blocks=self._blocks,
            size=self._blocks * _MOST_VALUES * 4,
            phase=phase,
            values=padded,
        )
        return [
            [self._values[slot, block, place] for block in range(self._blocks)]
            for place in range(len(statistics))
        ]
