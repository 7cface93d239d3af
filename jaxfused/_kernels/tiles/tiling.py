"""How a call is cut into programs. Pure Python, from shapes, dtypes and the card."""

from dataclasses import dataclass

from jaxfused._kernels.call import Call
from jaxfused._kernels.tiles.layout import Layout

WARP = 32


def ceil_div(number: int, divisor: int) -> int:
    return -(-number // divisor)


def next_power_of_two(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


def clamp(number: int, least: int, most: int) -> int:
    return max(least, min(number, most))


@dataclass(frozen=True)
class Tiling:
    rows: int  # Rows in a tile.
    chunk: int  # Columns in a chunk. Triton needs this and `rows` to be powers of two.
    chunks: int  # Chunks in registers at once: 768 columns are three of 256, with no padding.
    warps: int
    steps: int = 1  # More than one streams the row through the registers.
    spans: int = 1  # More than one splits the row between programs.
    realigned: bool = False  # Whether chunks start at each row's first 16-byte boundary.
    parts: int = 1  # Programs that share one sum over rows.
    prefetch: bool = False  # Whether such a program loads its next tile before using this one.
    bands: tuple[int, ...] = ()
    ahead: int = 0
    grain: int = 32
    evict: int = 0

    @property
    def span(self) -> int:
        return self.steps * self.chunks * self.chunk


def for_rows(call: Call, held: int) -> Tiling:
    layout = Layout(call)
    width, rows = call.width, layout.count(layout.along)
    if width * held <= 32768:
        chunk = next_power_of_two(width)
        count = clamp(2048 // chunk, 1, next_power_of_two(rows))
        parts = min(ceil_div(rows, count * 2), 528)
        return Tiling(count, chunk, 1, clamp(count * chunk // 512, 1, 16), parts=parts)
    odd = width % 8 != 0 and not call.strided and not layout.accumulates
    if layout.accumulates or rows < 8:
        return Tiling(1, 2048, 2, 8, spans=ceil_div(width, 4096), realigned=odd, parts=min(rows, 4))
    return Tiling(1, 4096, 2, 16, steps=ceil_div(width, 8192), realigned=odd)


def for_selection(call: Call, k: int, span: int) -> Tiling:
    span = next_power_of_two(span)
    rows = clamp(1024 // span, 1, next_power_of_two(call.rows))
    return Tiling(rows, span, 1, clamp(span // 1024, 1, 32))


def for_scatter(call: Call, k: int) -> Tiling:
    return for_rows(call, 1)
