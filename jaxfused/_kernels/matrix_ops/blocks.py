"""How a product is cut into programs. Pure Python, from shapes, the dtype and the card."""

from dataclasses import dataclass

from jaxfused._kernels.call import Call
from jaxfused._kernels.tiles.tiling import ceil_div, clamp, next_power_of_two

_LEAST = 16  # Of each side of a product, on tensor cores.
_MOST_ROWS = 128
_SWIZZLED_BYTES = 128  # Of a block's row in shared memory, which tensor cores read fastest.
_STREAMING_ROWS = 32  # Up to which reading the right factor takes longer than the arithmetic.


@dataclass(frozen=True)
class Blocks:
    rows: int
    columns: int
    depth: int = 1  # Inner positions in a step of the product.
    warps: int = 4
    stages: int = 1
    band: int = 16  # Blocks of rows that take their columns together.


def for_product(
    call: Call, groups: int, rows: int, columns: int, depth: int, totals: int = 1, held: int = 1
) -> Blocks:
    """For `groups` products of about these sizes.

    A program adds up `totals` blocks, and ends with `held` times as many values in registers.
    """
    card, item = call.card, call.main.dtype.itemsize
    height = clamp(next_power_of_two(rows + rows // 4), _LEAST, _MOST_ROWS)
    streams = height <= _STREAMING_ROWS
    # 128 by 256 totals take half of the registers, and three steps of them 144 KB.
    roomy = item == 2 and card.shared_bytes > 3 * (128 + 256) * _SWIZZLED_BYTES
    widest = (256 if roomy and not streams else 128) // (totals * held)
    width = clamp(next_power_of_two(columns), _LEAST, widest)
    while width > 64 and groups * ceil_div(rows, height) * ceil_div(columns, width) < (
        card.multiprocessors * (4 if streams else 1)
    ):
        width //= 2
    step = clamp(next_power_of_two(depth), _LEAST, _SWIZZLED_BYTES * (1 + streams) // item)
    stage_bytes = (height + width * totals) * step * item
    warps = 8 if height * width * totals * held > 128 * 128 else 4
    return Blocks(height, width, step, warps, clamp(card.shared_bytes // stage_bytes, 2, 4))
