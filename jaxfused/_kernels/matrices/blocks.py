"""How a product is cut into programs. Pure Python, from shapes, the dtype and the card."""

from dataclasses import dataclass

from jax import lax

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

    @property
    def heights(self) -> tuple[int, ...]:
        """The heights that a tile may have. Half of the groups end in one that is half empty."""
        return (self.rows // 2, self.rows) if self.rows == _MOST_ROWS else (self.rows,)


def for_product(
    call: Call, groups: int, rows: int, columns: int, depth: int, totals: int = 1
) -> Blocks:
    """Choose the blocks for `groups` products of about these sizes, with `totals` accumulators."""
    card, item = call.card, call.main.dtype.itemsize
    # Exact float32 has no tensor cores, and its unrolled multiply-adds would spill a large block.
    exact = item == 4 and call.options["precision"] == lax.Precision.HIGHEST
    height = clamp(next_power_of_two(rows + rows // 4), _LEAST, 64 if exact else _MOST_ROWS)
    streams = height <= _STREAMING_ROWS
    # Smaller blocks wait for the L2 cache: 128 by 128 is a quarter slower than 128 by 256. The
    # latter takes half of the registers, and 144 KB of shared memory for three stages.
    roomy = item == 2 and card.shared_bytes > 3 * (128 + 256) * _SWIZZLED_BYTES
    widest = (256 if roomy else 64 if exact else 128) // (2 if streams and roomy else totals)
    width = clamp(next_power_of_two(columns), _LEAST, widest)
    down = groups * ceil_div(rows, height)
    while not streams and width > 64 and down * ceil_div(columns, width) < card.multiprocessors:
        width //= 2
    step = clamp(next_power_of_two(depth), _LEAST, _SWIZZLED_BYTES // item)
    stage_bytes = (height + width * totals) * step * item
    warps = 8 if height * width * totals > 128 * 64 else 4
    return Blocks(height, width, step, warps, clamp(card.shared_bytes // stage_bytes, 2, 4))
