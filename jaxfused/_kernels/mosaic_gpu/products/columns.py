"""Separates a fragment's even and odd columns, and merges them again.

A thread's two neighbouring registers are an even and an odd column. Once those are separated, the
four lanes of a row hold every fourth column each, and trade values to hold neighbours again. Each
of two shuffles lets every lane send one of two registers and receive one.
"""

import jax

from jaxfused._kernels.mosaic_gpu import assembly
from jaxfused._kernels.mosaic_gpu.assembly import REGISTERS

_FRAGMENTS = [assembly.fragment("float32")] * 2


def _trade(values: tuple[str, str], results: tuple[str, str]) -> str:
    first, second = values
    return f"""
        selp.f32 x, {second}, {first}, $swaps_before;
        selp.f32 y, {first}, {second}, $swaps_before;
        shfl.sync.idx.b32 x, x, $source, 31, -1;
        shfl.sync.idx.b32 y, y, $other_source, 31, -1;
        selp.f32 {results[0]}, y, x, $swaps_after;
        selp.f32 {results[1]}, x, y, $swaps_after;
    """


def _registers() -> list[tuple[tuple[int, int], tuple[int, int]]]:
    """Each two registers of the interleaved fragments, with their two among the separated ones."""
    found = []
    for parity in range(2):
        for piece in range(REGISTERS // 4):
            for half in range(2):
                interleaved = 8 * piece + 2 * half + parity
                separated = REGISTERS * parity + 4 * piece + 2 * half
                found.append(((interleaved, interleaved + 4), (separated, separated + 1)))
    return found


def _traded(fragments: list[jax.Array], lane: jax.Array, separates: bool) -> list[jax.Array]:
    lines = [".reg .f32 x, y;"]
    for interleaved, separated in _registers():
        (a, b), (c, d) = (interleaved, separated) if separates else (separated, interleaved)
        lines.append(_trade((f"$values{a}", f"$values{b}"), (f"$out{c}", f"$out{d}")))
    low, high = lane & 1, lane >> 1 & 1
    source = (lane & ~3) + 2 * low + high
    return assembly.run(
        "\n".join(lines),
        _FRAGMENTS,
        values=fragments,
        swaps_before=(low if separates else high) != 0,
        swaps_after=(high if separates else low) != 0,
        source=source,
        other_source=source ^ (1 if separates else 2),
    )


def separated(left: jax.Array, right: jax.Array, lane: jax.Array) -> list[jax.Array]:
    """The even and the odd columns of two fragments that lie side by side."""
    return _traded([left, right], lane, separates=True)


def interleaved(*even_and_odd: jax.Array, lane: jax.Array) -> list[jax.Array]:
    """The inverse of `separated`."""
    return _traded(list(even_and_odd), lane, separates=False)
