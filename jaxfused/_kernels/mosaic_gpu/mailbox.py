"""How the blocks of a cluster tell each other their statistics of a row.

Each block pushes its values into every block's shared memory, where a barrier counts the bytes that
arrive. Reading a peer's memory instead takes a cluster barrier before and after, and each of those
waits on a fence across the whole card. Mosaic has no word for pushing a scalar, so this is PTX.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic.gpu.utils import memref_ptr
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

BLOCK_AXIS = "block"

# The PTX below is written for these two sizes.
# A block can be one row ahead of a peer that has yet to read its mail, so rows take turns between
# two sides. It cannot be two ahead, since that takes the peer's next letter.
_SIDES = 2
_LETTER = 2  # float32 values

_OPEN = """{
    .reg .pred first;
    .reg .u32 thread;
    mov.u32 thread, %tid.x;
    setp.eq.u32 first, thread, 0;
    @first mbarrier.init.shared::cta.b64 [$0], 1;
    @first mbarrier.init.shared::cta.b64 [$1], 1;
    fence.mbarrier_init.release.cluster;
    barrier.cluster.arrive.relaxed.aligned;
    barrier.cluster.wait.aligned;
}"""

# Thread n writes to block n. No block can leave while a letter to it is on its way.
_SEND_AND_WAIT = """{
    .reg .pred first, sends, complete;
    .reg .u32 thread, barrier, slot;
    mov.u32 thread, %tid.x;
    setp.eq.u32 first, thread, 0;
    setp.lt.u32 sends, thread, $2;
    @first mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $3;
    @sends mapa.shared::cluster.u32 barrier, $0, thread;
    @sends mapa.shared::cluster.u32 slot, $1, thread;
    @sends st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [slot], {$5, $6}, [barrier];
waiting:
    mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 complete, [$0], $4;
    @!complete bra waiting;
}"""


def _run(ptx: str, refs: Sequence[Any], scalars: Sequence[Any] = ()) -> None:
    """Run `ptx`, whose operands are the addresses of `refs` and then the 32-bit `scalars`."""
    types: Any = ([plgpu.RefType()] * len(refs), [plgpu.Layout.WG_SPLAT(())] * len(scalars))

    @plgpu.inline_mgpu(arg_types=types)
    def emit(_: Any, refs: Any, scalars: Any) -> None:
        operands = [llvm.ptrtoint(ir.IntegerType.get_signless(32), memref_ptr(r)) for r in refs]
        operands += [scalar.registers.item() for scalar in scalars]
        constraints = "r," * len(operands) + "~{memory}"
        void = ir.Type.parse("!llvm.void")
        llvm.inline_asm(void, operands, ptx, constraints, has_side_effects=True)

    emit(list(refs), list(scalars))


def scratch_types(blocks: int) -> list[Any]:
    # `inline_mgpu` takes no `plgpu.Barrier`, so each side's barrier is 8 plain bytes.
    return [plgpu.SMEM((_SIDES, 2), jnp.int32), plgpu.SMEM((_SIDES, blocks, _LETTER), jnp.float32)]


class Mailbox:
    def __init__(self, barriers: Any, letters: Any) -> None:
        """Returns once every block of the cluster is ready to receive."""
        self._barriers, self._letters, self._blocks = barriers, letters, letters.shape[1]
        self._used = False  # A loop over rows traces its body once.
        if self._blocks > 1:
            _run(_OPEN, [barriers.at[side] for side in range(_SIDES)])

    def exchange(self, turn: Any, statistics: Sequence[jax.Array]) -> list[list[jax.Array]]:
        """For each statistic, every block's value, in the same order in all blocks.

        Call it once for each of the cluster's rows, which `turn` counts from 0.
        """
        assert len(statistics) <= _LETTER and not self._used, "one letter of two values a row"
        self._used = True
        if self._blocks == 1:
            return [[value] for value in statistics]
        side, phase = jnp.int32(turn) & 1, jnp.int32(turn) >> 1 & 1
        sizes = map(jnp.int32, (self._blocks, self._blocks * _LETTER * 4))
        letter = [*statistics, *[jnp.float32(0)] * (_LETTER - len(statistics))]
        slot = self._letters.at[side, lax.axis_index(BLOCK_AXIS)]
        _run(_SEND_AND_WAIT, [self._barriers.at[side], slot], [*sizes, phase, *letter])
        return [
            [self._letters[side, block, place] for block in range(self._blocks)]
            for place in range(len(statistics))
        ]
