"""Separates a fragment's even and odd columns, and merges them again.

A thread's two neighbouring registers are an even and an odd column. Once those are separated, the
four lanes of a row hold every fourth column each, and trade values to hold neighbours again. That
takes two shuffles. In each, a lane sends one register and receives one.
"""

from collections.abc import Sequence

import jax

from jaxfused._kernels.mosaic_gpu import assembly
from jaxfused._kernels.mosaic_gpu.assembly import REGISTERS, Memory
from jaxfused._kernels.mosaic_gpu.products.rows import pair_rounding

# A part of a fragment says which 8 columns it is in, and which of the thread's two rows.
_PARTS = [(piece, half) for piece in range(REGISTERS // 4) for half in range(2)]


def _trade(first: str, second: str, results: tuple[int, int]) -> str:
    return f"""
        selp.b32 x, {second}, {first}, $swaps_before;
        selp.b32 y, {first}, {second}, $swaps_before;
        shfl.sync.idx.b32 x, x, $source, 31, -1;
        shfl.sync.idx.b32 y, y, $other_source, 31, -1;
        selp.b32 $out{results[0]}, y, x, $swaps_after;
        selp.b32 $out{results[1]}, x, y, $swaps_after;
    """


def _partners(lane: jax.Array, separates: bool) -> dict[str, assembly.Operand]:
    """The operands of `_trade`."""
    low, high = lane & 1, lane >> 1 & 1
    source = (lane & ~3) + 2 * low + high
    return {
        "swaps_before": (low if separates else high) != 0,
        "swaps_after": (high if separates else low) != 0,
        "source": source,
        "other_source": source ^ (1 if separates else 2),
    }


def separated(left: jax.Array, right: jax.Array, lane: jax.Array) -> list[jax.Array]:
    """The even and the odd columns of two fragments that lie side by side."""
    lines = [".reg .b32 x, y;"]
    for parity in range(2):
        for piece, half in _PARTS:
            source = 8 * piece + 2 * half + parity
            target = REGISTERS * parity + 4 * piece + 2 * half
            lines.append(_trade(f"$values{source}", f"$values{source + 4}", (target, target + 1)))
    fragments = [assembly.fragment("float32")] * 2
    return assembly.run("\n".join(lines), fragments, values=[left, right], **_partners(lane, True))


def merged(even: jax.Array, odd: jax.Array, array: Memory, lane: jax.Array) -> Sequence[jax.Array]:
    """The inverse of `separated`, as the registers of two fragments that are rounded for `array`.

    Rounding first packs each even and odd pair into one register, which halves the shuffles.
    """
    lines, rounding = [".reg .b32 x, y, pair<2>;"], pair_rounding(array)
    for piece, half in _PARTS:
        source, target = 4 * piece + 2 * half, 4 * piece + half
        lines += [f"{rounding} pair{n}, $odd{source + n}, $even{source + n};" for n in range(2)]
        lines.append(_trade("pair0", "pair1", (target, target + 2)))
    registers = [assembly.scalar("int32")] * REGISTERS
    return assembly.run("\n".join(lines), registers, even=even, odd=odd, **_partners(lane, False))
