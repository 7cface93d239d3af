"""How a row is shared among the blocks of a cluster. Pure Python."""

from dataclasses import dataclass

from jaxfused._kernels.call import Call
from jaxfused._kernels.tiles.tiling import ceil_div, clamp

VECTOR = 8  # The copy engine needs 16-byte boundaries.
LINE = 64  # Mosaic copies multiples of 128 bytes.
MOST_BLOCKS = 16
_SHARED_BYTES = 224 * 1024  # Of a multiprocessor.
MOST_BYTES = 192 * 1024
_WANTED_BYTES = 80 * 1024  # So that one block computes while its neighbours copy.


@dataclass(frozen=True)
class Cluster:
    blocks: int
    piece: int  # Columns a block holds. The last piece starts early enough to end with the row.
    chunk: int  # Columns in registers at once, over a block's 128 threads.
    parts: int  # Clusters in the grid. With fewer than there are rows, each takes several.

    @property
    def chunks(self) -> int:
        return ceil_div(self.piece, self.chunk)

    @property
    def tail(self) -> int:
        """The last chunk's length."""
        return self.piece - (self.chunks - 1) * self.chunk


def buffer_of(call: Call) -> dict[str, str]:
    """Whose shared memory each array uses. A result overwrites the main operand where it can."""
    main = next(iter(call.operands))
    reuses = {name for name, array in call.results.items() if array.dtype == call.main.dtype}
    return {name: main if name in reuses - set(call.sums) else name for name in call.arrays}


def column_bytes(call: Call) -> int:
    return sum(call.arrays[name].dtype.itemsize for name in set(buffer_of(call).values()))


def piece_of(width: int, blocks: int) -> int:
    return ceil_div(width, blocks * LINE) * LINE


def for_call(call: Call) -> Cluster:
    def block_bytes(blocks: int) -> int:
        return piece_of(call.width, blocks) * column_bytes(call)

    # As few blocks as will do, since each adds to the exchange. Clusters of 16 schedule badly.
    least = 2 if call.width % LINE else 1
    blocks = next((n for n in (1, 2, 4) if n >= least and block_bytes(n) <= _WANTED_BYTES), 8)
    blocks = blocks if block_bytes(blocks) <= _SHARED_BYTES * 2 // 3 else MOST_BLOCKS
    piece = piece_of(call.width, blocks)
    parts = call.rows
    if call.sums:
        at_once = call.card.multiprocessors * (_SHARED_BYTES // block_bytes(blocks)) // blocks
        parts = clamp(call.rows // 3, 1, at_once)
    # With few blocks on a multiprocessor, each needs more independent work a thread.
    few = block_bytes(blocks) > _SHARED_BYTES // 4
    long_chunks = few and call.main.dtype.itemsize == 2 and not call.sums
    return Cluster(blocks, piece, 4096 if long_chunks else 2048, parts)
