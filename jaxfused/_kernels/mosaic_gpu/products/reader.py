"""Reads the arrays that an epilogue loads, from the ring.

After a block's factors, the loader fills one more stage for every 64 columns of the block. It holds
those columns of each array in `loads`. So the values are on their way while the product ends, and
take no registers until the epilogue uses them. Reading them ahead into registers would spill.
"""

from collections.abc import Sequence

import jax

from jaxfused._kernels.mosaic_gpu import assembly
from jaxfused._kernels.mosaic_gpu.assembly import FRAGMENT_COLUMNS
from jaxfused._kernels.mosaic_gpu.products.multiplying import PTX_TYPES
from jaxfused._kernels.mosaic_gpu.products.plan import BOX, CLUSTER, ROW_BYTES
from jaxfused._kernels.mosaic_gpu.products.ring import WAIT, Ring
from jaxfused._kernels.mosaic_gpu.products.rows import PAIRS
from jaxfused._kernels.types import DType

# The fence keeps the copy engine from overwriting the stage before the warp has read it.
_RELEASE = """
    fence.proxy.async.shared::cta;
    bar.warp.sync -1;
    @$releases mbarrier.arrive.shared::cluster.b64 _, [$barrier];
"""


class Reader:
    def __init__(
        self, ring: Ring, first_step: jax.Array, top: jax.Array, lane: jax.Array, array_count: int
    ) -> None:
        """For the warp whose rows start at the block's row `top`."""
        self._ring, self._first_step, self._array_count = ring, first_step, array_count
        self._top, self._lane = top, lane

    def fragments(self, offset: int) -> list[jax.Array]:
        """Each array's next fragment, which starts `offset` columns into the block."""
        ring, lane = self._ring, self._lane
        box, column = divmod(offset, BOX)
        if column == 0:
            self._stage, phase = ring.position(self._first_step + box)
            assembly.run(WAIT, barrier=ring.full(self._stage), phase=phase)

        # `ldmatrix` moves 16 columns. Each lane gives the swizzled address of 8 columns of a row.
        row = self._top + (lane & 15)
        piece = (lane >> 4) ^ (lane & 7) ^ (column // 8)
        at = ring.address + self._stage * ring.plan.stage_bytes + (row * ROW_BYTES + piece * 16)
        found = [
            assembly.run(
                "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$out}, [$at+$array_offset];",
                [assembly.scalar("int32")] * PAIRS,
                at=at,
                array_offset=number * ring.plan.rows * ROW_BYTES,
            )
            for number in range(self._array_count)
        ]
        if column + FRAGMENT_COLUMNS == BOX:
            barrier = ring.empty_in_cluster(self._stage, lane)
            assembly.run(_RELEASE, barrier=barrier, releases=lane < CLUSTER)
        return [_widened(pairs, ring.stages.dtype) for pairs in found]


def _widened(pairs: Sequence[jax.Array], dtype: DType) -> jax.Array:
    """Unpack pairs of 16-bit values into a float32 fragment."""
    lines, type_ = [".reg .b16 low, high;"], PTX_TYPES[dtype]
    for n in range(PAIRS):
        lines.append(f"mov.b32 {{low, high}}, $pairs{n};")
        lines.append(f"cvt.f32.{type_} $out{2 * n}, low; cvt.f32.{type_} $out{2 * n + 1}, high;")
    return assembly.run("\n".join(lines), [assembly.fragment("float32")], pairs=pairs)[0]
