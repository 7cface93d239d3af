"""The loop on the tensor cores, which is the same for every product."""

import jax
import jax.numpy as jnp

from jaxfused._kernels.matrices.product import OuterProduct, Product
from jaxfused._kernels.mosaic_gpu import assembly
from jaxfused._kernels.mosaic_gpu.products.plan import (
    BOX,
    BOX_BYTES,
    CLUSTER,
    ROW_BYTES,
)
from jaxfused._kernels.mosaic_gpu.products.ring import BARRIER_BYTES, Ring, Thread
from jaxfused._kernels.types import DType

PTX_TYPES = {jnp.dtype("bfloat16"): "bf16", jnp.dtype("float16"): "f16"}
_DEPTH = 16  # Inner positions of one instruction.

# An instruction finds a factor by a descriptor, whose fields count 16 bytes. The low word has the
# address and the distance between boxes. The high word has the distance between groups of eight
# rows, and the code for a swizzle over 128 bytes.
_BETWEEN_BOXES = BOX_BYTES >> 4 << 16
_HIGH_WORD = 8 * ROW_BYTES >> 4 | 1 << 30

_STEP = """{
    mad.lo.s32 barrier, stage, $barrier_bytes, $full;
    mad.lo.s32 left, stage, $stage_size, $left;
    mad.lo.s32 right, stage, $stage_size, $right;
waiting:
    mbarrier.try_wait.parity.shared::cta.b64 complete, [barrier], phase;
    @!complete bra waiting;
    MULTIPLY
}"""

# A step's instructions run while the next step's are issued, so a stage is released a step late.
# The first step is written separately, so that `ptxas` sees that it overwrites the totals.
# Otherwise their registers would stay live throughout, and the epilogue could not reuse any.
_LOOP = """
    .reg .pred complete, ends, wraps;
    .reg .b32 stage, phase, length, barrier, previous, left, right, low;
    .reg .b64 a, b;
    mov.b32 stage, $stage;
    mov.b32 phase, $phase;
    mov.b32 length, $length;
    FIRST_STEP
again:
    mad.lo.s32 previous, stage, $barrier_bytes, $empty;
    sub.s32 length, length, 64;
    setp.le.s32 ends, length, 0;
    @ends bra done;
    add.s32 stage, stage, 1;
    setp.eq.s32 wraps, stage, $stages;
    selp.b32 stage, 0, stage, wraps;
    @wraps xor.b32 phase, phase, 1;

    LATER_STEP
    wgmma.wait_group.sync.aligned 1;
    @$releases mbarrier.arrive.shared::cluster.b64 _, [previous];
    bra again;
done:
    @$passes_turn mbarrier.arrive.shared::cta.b64 _, [$turn];
    wgmma.wait_group.sync.aligned 0;
    @$releases mbarrier.arrive.shared::cluster.b64 _, [previous];
"""


class Multiplier:
    def __init__(
        self, product: Product, dtype: DType, ring: Ring, thread: Thread, warpgroup: jax.Array
    ) -> None:
        self._product, self._dtype, self._ring = product, dtype, ring
        plan = ring.plan
        # In shared memory a factor's inner axis runs along the rows of its boxes, or down them.
        is_outer = isinstance(product, OuterProduct)
        self._ends_anywhere = is_outer
        self._left_runs_down = is_outer
        self._right_runs_down = is_outer or not product.transposed

        first_slab = 0 if plan.ping_pong else warpgroup * plan.slabs
        low_word = (ring.address & 0x3FFFF) >> 4 | _BETWEEN_BOXES
        self._operands: dict[str, assembly.Operand] = {
            "left": low_word + first_slab * (BOX_BYTES >> 4),
            "right": low_word + (plan.rows * ROW_BYTES >> 4),
            "stage_size": plan.stage_bytes >> 4,
            "stages": plan.stages,
            "barrier_bytes": BARRIER_BYTES,
            "full": ring.full(0),
            "empty": ring.empty_in_cluster(0, thread.lane),
            "releases": thread.lane < CLUSTER,
            "turn": ring.turn(1 - warpgroup),
            "passes_turn": thread.lane < int(plan.ping_pong),
        }

    def multiply(
        self, slabs: int, first_step: jax.Array, length: jax.Array
    ) -> list[list[jax.Array]]:
        """Work through a block's stages, and return the fragments of each of its first `slabs`.

        With no slabs it only releases the stages.
        """
        fragments = self._ring.plan.columns // assembly.FRAGMENT_COLUMNS
        stage, phase = self._ring.position(first_step)
        first, later = (
            _STEP.replace("MULTIPLY", self._step(slabs, adds)) for adds in (False, True)
        )
        found = assembly.run(
            _LOOP.replace("FIRST_STEP", first).replace("LATER_STEP", later),
            [assembly.fragment("float32")] * (slabs * fragments),
            stage=stage,
            phase=phase,
            length=length,
            **self._operands,
        )
        return [found[slab * fragments : (slab + 1) * fragments] for slab in range(slabs)]

    def _step(self, slabs: int, adds: bool) -> str:
        """One step's PTX. If a group ends inside it, it skips the instructions that add zeros."""
        if not (self._ends_anywhere and slabs):
            return self._instructions(slabs, BOX, adds)
        # A branch inside one batch of instructions would make the assembler run them one by one.
        lines = []
        for depth in range(BOX, _DEPTH, -_DEPTH):
            lines.append(f"setp.le.s32 ends, length, {depth - _DEPTH}; @ends bra below{depth};")
            lines.append(f"{self._instructions(slabs, depth, adds)} bra issued; below{depth}:")
        return "\n".join([*lines, self._instructions(slabs, _DEPTH, adds), "issued:"])

    def _instructions(self, slabs: int, depth: int, adds: bool) -> str:
        columns, type_ = self._ring.plan.columns, PTX_TYPES[self._dtype]
        wgmma = f"wgmma.mma_async.sync.aligned.m64n{columns}k{_DEPTH}.f32.{type_}.{type_}"
        transposes = f"{int(self._left_runs_down)}, {int(self._right_runs_down)}"

        def describe(descriptor: str, factor: str, offset: int) -> str:
            low = f"add.s32 low, {factor}, {offset >> 4};"
            return f"{low} mov.b64 {descriptor}, {{low, {_HIGH_WORD}}};"

        lines = ["wgmma.fence.sync.aligned;"]
        for inner in range(0, depth, _DEPTH):
            down, along = inner * ROW_BYTES, inner * self._dtype.itemsize
            lines.append(describe("b", "right", down if self._right_runs_down else along))
            for slab in range(slabs):
                offset = slab * BOX_BYTES + (down if self._left_runs_down else along)
                lines.append(describe("a", "left", offset))
                registers = range(slab * columns // 2, (slab + 1) * columns // 2)
                totals = ", ".join(f"$out{register}" for register in registers)
                lines.append(
                    f"{wgmma} {{{totals}}}, a, b, {int(adds or inner > 0)}, 1, 1, {transposes};"
                )
        return "\n".join([*lines, "wgmma.commit_group.sync.aligned;"])
