"""How a row is shared among the blocks of a cluster. Pure Python."""

import dataclasses
from dataclasses import dataclass

from jaxfused._kernels.call import RowCall
from jaxfused._kernels.cards import REGISTERS
from jaxfused._kernels.tiles.layout import LINE_BYTES
from jaxfused._kernels.tiles.tiling import VECTOR, VECTOR_BYTES, ceil_div, clamp

_THREADS = 128  # The threads of a block.
_LEAST_CHUNK = _THREADS * VECTOR
_CHUNK = 2 * _LEAST_CHUNK  # With two vectors a thread, one's arithmetic hides the other's latency.
_MOST_CHUNKS = 31  # Each has a barrier, the weights have one, and Mosaic tracks no more.
_SHARED_BYTES = 228 * 1024  # The shared memory of a multiprocessor.
_MOST_BYTES = 192 * 1024  # The largest span. It leaves room for the last chunk's padding.
_SNUG_BYTES = 64 * 1024  # A span may grow to this to avoid padding. Three such blocks still fit.
_MOST_SUMS = 160 * _THREADS  # A block has registers for this many sums.
# The longest spans whose sums leave registers for two, three and four blocks a multiprocessor.
_SUMMING_SPAN, _THREE_BLOCKS_SPAN, _FOUR_BLOCKS_SPAN = 8192, 5120, 4096
# Beside its sums, a thread needs this many registers, and this many for each column of a chunk.
_THREAD_REGISTERS, _COLUMN_REGISTERS = 64, 4
_OVERHEAD_BYTES = 4 * 1024  # A block's barriers and reductions, and the driver's share.


@dataclass(frozen=True)
class Cluster:
    """How the blocks of a cluster share a row, and how many clusters there are."""

    blocks: int
    span: int  # Columns a block holds. The last starts early, to end with the row's vectors.
    chunk: int  # Columns in registers at once.
    count: int  # Clusters in the grid. With fewer than there are rows, they are persistent.
    prefetches: bool = False  # Whether the next row goes to the L2 cache while this one is used.

    @property
    def chunks(self) -> int:
        return ceil_div(self.span, self.chunk)

    @property
    def tail(self) -> int:
        """The last chunk's length."""
        return self.span - (self.chunks - 1) * self.chunk


def alignment(call: RowCall) -> int:
    """The fewest columns that are whole vectors in every array."""
    return max(VECTOR, *(VECTOR_BYTES // a.dtype.itemsize for a in call.arrays.values()))


def is_ragged(call: RowCall) -> bool:
    return call.width % alignment(call) != 0


def _line(call: RowCall) -> int:
    """The fewest columns that are whole cache lines, which is what Mosaic copies."""
    return alignment(call) * LINE_BYTES // VECTOR_BYTES


def buffer_of(call: RowCall) -> dict[str, str]:
    """For each array, the array whose shared memory it uses. Results reuse that of operands."""
    held = (n for n in call.arrays if not (call.is_per_row(n) or n in call.sums.names))
    buffers = {name: name for name in held}
    free = list(filter(call.is_full_size, call.operands))
    for name, result in call.results.items():
        alike = [operand for operand in free if call.operands[operand].dtype == result.dtype]
        if alike and name in buffers:
            buffers[name] = free.pop(free.index(alike[0]))
    return buffers


def column_bytes(call: RowCall) -> int:
    return sum(call.arrays[name].dtype.itemsize for name in set(buffer_of(call).values()))


def _span(call: RowCall, blocks: int) -> int:
    line = _line(call)
    span = ceil_div(call.width - call.width % alignment(call), blocks * line) * line
    # A row's edges need room in the last chunk.
    return span + line if is_ragged(call) and span % _LEAST_CHUNK == 0 else span


def fits(call: RowCall, blocks: int) -> bool:
    """Whether the shared memory of this many blocks holds a row, and their registers its sums."""
    span = _span(call, blocks)
    return span * column_bytes(call) <= _MOST_BYTES and span * len(call.sums.names) <= _MOST_SUMS


def for_call(call: RowCall) -> Cluster:
    if call.sums.names:
        return persistent(call, _summing(call))
    return in_blocks(call, _blocks(call), _CHUNK)


def _summing(call: RowCall) -> Cluster:
    """The cluster of a kernel with sums over rows.

    Registers limit how many of its blocks run at once, so each takes as long a span as it can.
    """
    longest = min(_SUMMING_SPAN, _columns_for(call, blocks_at_once=2))
    blocks = _possible(call, ceil_div(call.width, longest))
    span, starves = _span(call, blocks), call.card.starves_blocks
    full = span > _SUMMING_SPAN - _LEAST_CHUNK
    # With one sum and no padding to mask, four blocks with short spans fit a multiprocessor. That
    # is faster than two with long spans, unless one or two full-length spans cover the row.
    shorter, rest = divmod(call.width, _FOUR_BLOCKS_SPAN)
    light = len(call.sums.names) == 1 and call.main.dtype.itemsize == 2 and not rest
    if (
        light
        and not (starves or (full and blocks <= 2))
        and shorter <= min(8, call.card.cluster_blocks)
    ):
        return in_blocks(call, shorter, _LEAST_CHUNK)
    pads_less = -span % _LEAST_CHUNK < -span % _CHUNK and not is_ragged(call)
    chunk = _LEAST_CHUNK if pads_less or span <= _THREE_BLOCKS_SPAN else _CHUNK
    # Shorter spans have too few bytes in flight, unless the next row is on its way.
    return dataclasses.replace(in_blocks(call, blocks, chunk), prefetches=starves or not full)


def in_blocks(call: RowCall, blocks: int, chunk: int) -> Cluster:
    span = _span(call, blocks)
    # All that a span repeats of its neighbour's has to lie in its first chunk.
    least = max(chunk, 2 * _line(call) * blocks, ceil_div(span, _MOST_CHUNKS))
    return Cluster(blocks, span, ceil_div(least, _LEAST_CHUNK) * _LEAST_CHUNK, call.rows)


def persistent(call: RowCall, cluster: Cluster) -> Cluster:
    """`cluster`, in a grid of as many as the card holds at once.

    A cluster that had to wait for room would double the time.
    """
    card, blocks = call.card, cluster.blocks
    held = cluster.chunks * cluster.chunk * column_bytes(call) + _OVERHEAD_BYTES
    per_column = _COLUMN_REGISTERS + cluster.chunks * len(call.sums.names)
    registers = _THREAD_REGISTERS * _THREADS + cluster.chunk * per_column
    masked = cluster.span * blocks != call.width or cluster.tail < cluster.chunk
    most = 3 if masked and blocks > 1 else 4
    if cluster.span > _THREE_BLOCKS_SPAN:
        most = 2
    room = card.multiprocessors * clamp(min(_SHARED_BYTES // held, REGISTERS // registers), 1, most)
    if blocks > 2:
        # A cluster stays within one group of multiprocessors, which leaves gaps: allow for an
        # eighth of the card, rising to a quarter for clusters of 16.
        room -= room * max(blocks, 8) // 64
    count = clamp(call.rows // 3, 1, room // blocks)
    if is_ragged(call):  # All of a cluster's rows have to start equally far from a boundary.
        count = count - count % alignment(call) or min(alignment(call), call.rows)
    return dataclasses.replace(cluster, count=count)


def _columns_for(call: RowCall, blocks_at_once: int) -> int:
    """The longest span of whole chunks that lets this many blocks share a multiprocessor."""
    wanted_bytes = _SHARED_BYTES // blocks_at_once - _OVERHEAD_BYTES
    return max(wanted_bytes // (_CHUNK * column_bytes(call)), 2) * _CHUNK


def _possible(call: RowCall, blocks: int) -> int:
    # A row that is not whole lines needs two spans: to overlap, and to hold its two edges.
    return clamp(blocks, 2 if call.width % _line(call) else 1, call.card.cluster_blocks)


def _blocks(call: RowCall) -> int:
    """How many blocks share a row, in a kernel without sums over rows."""
    most = _possible(call, ceil_div(call.width, _columns_for(call, call.card.blocks_at_once)))
    if not any(array.size == call.width for array in call.operands.values()):
        return most
    # With weights to apply, the arithmetic on a last chunk's padding is no longer free.
    least = min(_possible(call, ceil_div(call.width * column_bytes(call), _SNUG_BYTES)), most)
    return min(range(most, least - 1, -1), key=lambda n: n * ceil_div(_span(call, n), _CHUNK))
