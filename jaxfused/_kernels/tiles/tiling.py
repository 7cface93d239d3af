"""How a call is cut into programs. Pure Python, from shapes, dtypes and the card."""

import dataclasses
from dataclasses import dataclass

from jaxfused._kernels.call import RowCall
from jaxfused._kernels.cards import WARP
from jaxfused._kernels.tiles.layout import LINE_BYTES, Layout

VECTOR_BYTES = 16  # The widest access.
VECTOR = 8  # The half-precision elements in one such access.
SHORT = 512  # A row up to this width shares its program with others.
MOST_SPANS = 2048  # One program holds the statistics of them all.
_EIGHT_WARPS_UP_TO = 12288  # In columns. More warps would spend longer at each barrier.
_ONE_PROGRAM_REDUCES = 8192  # Columns up to which a second launch costs more than it gains.
_ONE_PROGRAM_MAPS = 4096  # Columns past which spans of half as many fill the card more evenly.
_FILLING = 2**15  # Elements for each multiprocessor, which then has 16 or more one-warp spans.
_STREAMED_AT_ONCE = 4096  # Elements in a chunk: a vector for each thread of 16 warps.
_TWO_STREAMS_FIT = 2**16  # Columns up to which the L2 cache holds two rows a multiprocessor.
_THREAD_HOLDS = 64  # A thread that holds more elements than this spills registers.
_ONE_WARP_HOLDS = 1024  # Elements of short, odd rows, with their padding.
_STRIDED_HELD = 1024, 8192  # The least and the most elements in a held tile of strided rows.


def ceil_div(number: int, divisor: int) -> int:
    return -(-number // divisor)


def next_power_of_two(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


def previous_power_of_two(number: int) -> int:
    return 1 << (max(number, 1).bit_length() - 1)


def clamp(number: int, least: int, most: int) -> int:
    return max(least, min(number, most))


@dataclass(frozen=True)
class Tiling:
    """The shape of a tile, and how programs cover the rows with such tiles."""

    rows: int  # Rows in a tile.
    chunk: int  # Columns in a chunk. Triton needs this and `rows` to be powers of two.
    chunks: int  # Chunks in registers at once: 768 columns are three of 256, with no padding.
    warps: int
    steps: int = 1  # More than one streams the row through the registers, once for each pass.
    spans: int = 1  # More than one splits the row between programs.
    realigned: bool = False  # Whether chunks start at each row's first 16-byte boundary.
    cuts: tuple[tuple[int, int], ...] = ()  # Each chunk's first column and length, if not in line.
    bands: tuple[int, ...] = ()  # Numbers of chunks to choose from, where a window hides the rest.
    # Persistent programs that share a sum over rows. None is a program for each tile.
    partials: int | None = None
    prefetches: bool = True  # Whether such a program loads its next tile early, and whole.
    keeps_weights: bool = False  # Whether what its tiles share stays in its registers.
    reloads: bool = False  # Whether the last pass reads the tile again, to spare registers.

    @property
    def span(self) -> int:
        return self.steps * self.chunks * self.chunk

    @property
    def per_thread(self) -> int:
        return ceil_div(self.rows * self.chunks * self.chunk, self.warps * WARP)


def for_normalising(
    call: RowCall, held: int = 1, weighted: bool = False, busy: bool = False
) -> Tiling:
    """The tiling of a kernel that reduces a row and then stores one.

    The kernel keeps `held` values for each element between its passes. It is `weighted` if it also
    reads a row that all rows share, and `busy` if it has so much arithmetic that padding costs
    time. For sums over rows, see `summing.py`.
    """
    card, width = call.card, call.width
    if call.strided:
        return strided(call)
    full = call.rows >= card.multiprocessors
    if full and held == 1 and width % VECTOR and 4 < width / _STREAMED_AT_ONCE <= 8:
        # Realigning takes registers, and with larger tiles only one program would fit.
        return _realigned(call, _streamed(call, 1, _STREAMED_AT_ONCE, 2, warps=16))
    if width * min(held, 2) <= card.most_held:
        waits = weighted and width >= 4 * SHORT  # A shorter weight stays in the L1 cache.
        per_thread = card.per_thread_weighted if waits else card.per_thread
        tiling = in_registers(call, card.per_thread_crowded if held > 2 else per_thread)
        return _realigned(call, _less_padded(call, tiling) if busy and full else tiling)
    if not full:
        return _realigned(call, split(call))
    # Large programs keep few rows in flight, so that the second read finds them in the L2 cache.
    if held == 1 and _TWO_STREAMS_FIT // 2 < width <= _TWO_STREAMS_FIT:
        return _realigned(call, _streamed(call, 1, _STREAMED_AT_ONCE, 4, warps=16))
    chunks = 1 if width <= _TWO_STREAMS_FIT else 2
    return _realigned(call, _streamed(call, 1, 2 * _STREAMED_AT_ONCE, chunks, warps=32))


def for_reducing(call: RowCall, reads_bytes: bool = False, held: int = 1) -> Tiling:
    """The tiling of a kernel that only reduces, and reads `held` arrays of the main one's size.

    One that `reads_bytes` also has a mask of columns.
    """
    if call.strided or call.width <= _ONE_PROGRAM_REDUCES:
        return for_normalising(call, held)
    card = call.card
    # More warps hide latency: that of an idle card, or of a mask that is read a byte at a time.
    if call.rows * call.width < _FILLING * card.multiprocessors or (
        reads_bytes and call.width % VECTOR
    ):
        return _realigned(call, split(call, warps=4))
    # One warp reduces without a barrier, where enough such programs can be resident.
    chunks = card.reduced_span_bytes // (WARP * VECTOR * call.main.dtype.itemsize * held)
    chunks -= chunks // 4 if reads_bytes else 0  # The mask takes registers too.
    return _realigned(call, split(call, ceil_div(WARP, card.resident_programs), chunks))


def for_mapping(call: RowCall, realign: bool = True) -> Tiling:
    """The tiling of a kernel with no reduction, whose spans are independent."""
    if call.strided:
        return strided(call)
    if call.width <= _ONE_PROGRAM_MAPS:
        tiling = in_registers(call, call.card.per_thread_crowded)
    else:
        span = _ONE_PROGRAM_MAPS // 2
        tiling = Tiling(1, span // 2, 2, warps=4, spans=ceil_div(call.width, span))
    return _realigned(call, tiling) if realign else tiling


def clusters_from(call: RowCall, on_a_full_card: int) -> int:
    """The width from which a forward kernel is faster on clusters.

    If there are few rows, any row that fits in registers is done sooner there.
    """
    return call.card.most_held + 1 if call.rows < 3 * call.card.multiprocessors else on_a_full_card


def over_statistics(call: RowCall, tiling: Tiling) -> Tiling:
    """The tiling of the launch that only combines the statistics of a split `tiling`."""
    if call.strided:
        return tiling  # Its tiles have many rows already.
    # Two programs for each multiprocessor, and no more than a statistic for each thread.
    rows = previous_power_of_two(call.rows // (2 * call.card.multiprocessors))
    most = max(4 * WARP // next_power_of_two(tiling.spans), 1)
    return dataclasses.replace(tiling, rows=min(rows, most), warps=4)


def covering(width: int, rows: int, chunk: int, warps: int) -> Tiling:
    return Tiling(rows, chunk, ceil_div(width, chunk), warps)


def _less_padded(call: RowCall, tiling: Tiling) -> Tiling:
    if call.width <= SHORT or tiling.warps == 1:
        return tiling
    halved = covering(call.width, 1, tiling.chunk // 2, tiling.warps // 2)
    return halved if halved.span < tiling.span and halved.per_thread <= _THREAD_HOLDS else tiling


def _streamed(call: RowCall, rows: int, chunk: int, chunks: int, warps: int) -> Tiling:
    return Tiling(rows, chunk, chunks, warps, steps=ceil_div(call.width, chunk * chunks))


def _realigned(call: RowCall, tiling: Tiling) -> Tiling:
    """`tiling`, realigned if its rows would otherwise be read one element at a time."""
    ragged = call.width * call.main.dtype.itemsize % VECTOR_BYTES != 0
    whole = any(map(call.is_full_size, call.arrays))
    return dataclasses.replace(tiling, realigned=ragged and whole and call.width > SHORT)


def in_registers(call: RowCall, per_thread: int, warps: int = 4) -> Tiling:
    """A tiling that holds whole rows. A long row gives a thread at least `per_thread` elements."""
    width, padded = call.width, next_power_of_two(call.width)
    if width > SHORT:
        if call.rows < 2 * call.card.multiprocessors:
            per_thread = VECTOR  # The card is not full, so latency counts.
        most = 8 if width <= _EIGHT_WARPS_UP_TO and per_thread > 2 * VECTOR else 16
        warps = min(previous_power_of_two(width // (WARP * per_thread)), most)
        return covering(width, 1, warps * WARP * VECTOR, warps)
    if width % 4 and width != padded:
        # Each row needs addresses of its own, so a thread takes few rows and several columns.
        chunk = max(padded // 4, 1)
        rows, warps = (2, 1) if chunk > WARP else (warps * WARP // chunk, warps)
        if WARP <= chunk <= 2 * WARP and width <= 0.8 * padded and not call.sums.names:
            chunk, rows, warps = WARP, _ONE_WARP_HOLDS // padded, 1  # Finer chunks pad less.
    else:
        chunk = padded // 4 if width * 4 <= padded * 3 else padded
        rows = max(warps * WARP * VECTOR // padded, 1) * (2 if chunk < padded else 1)
    rows = min(rows, next_power_of_two(Layout(call).count(Layout(call).along)))
    return covering(width, rows, chunk, warps)


def split(call: RowCall, warps: int = 8, most_chunks: int = 4) -> Tiling:
    """A tiling with the longest spans that still give each multiprocessor four programs."""
    chunk = warps * WARP * VECTOR
    filling = call.rows * call.width // (chunk * 4 * call.card.multiprocessors)
    chunks = clamp(filling, 1, most_chunks)
    steps = ceil_div(call.width, chunk * chunks * MOST_SPANS)
    return Tiling(1, chunk, chunks, warps, steps, ceil_div(call.width, chunk * chunks * steps))


def strided(call: RowCall) -> Tiling:
    """The tiling of rows along a middle axis. A tile takes a cache line of neighbouring rows."""
    rows = min(LINE_BYTES // call.main.dtype.itemsize, next_power_of_two(call.rows))
    padded, (least, most) = next_power_of_two(call.width), _STRIDED_HELD
    if rows * padded <= most:
        rows = min(max(rows, least // padded), next_power_of_two(call.rows))
        return covering(call.width, rows, max(padded // 4, 1), clamp(rows * padded // least, 4, 8))
    tiling = _streamed(call, rows, _STREAMED_AT_ONCE // rows, 2, warps=16)
    # Spans of two steps or more, until the card is full.
    spans = min(call.card.multiprocessors // ceil_div(call.rows, rows), tiling.steps // 2)
    steps = ceil_div(tiling.steps, clamp(spans, 1, MOST_SPANS))
    return dataclasses.replace(tiling, steps=steps, spans=ceil_div(tiling.steps, steps))
