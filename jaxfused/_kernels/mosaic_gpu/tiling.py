"""How a row is shared among the blocks of a cluster. Pure Python."""

from dataclasses import dataclass

from jaxfused._kernels.call import Call
from jaxfused._kernels.tiles.tiling import ceil_div, clamp, next_power_of_two

VECTOR = 8  # The copy engine needs 16-byte boundaries.
LINE = 64  # Mosaic copies multiples of 128 bytes.
MOST_BLOCKS = 16
MOST_BYTES = 200 * 1024  # Of a multiprocessor's 227 KB of shared memory.


@dataclass(frozen=True)
class Cluster:
    blocks: int
    piece: int  # Columns a block holds. The last piece starts early enough to end with the row.
    chunk: int  # Columns in registers at once, over a block's 128 threads.
    parts: int  # Clusters in the grid. With fewer than there are rows, each takes several.

    @property
    def chunks(self) -> int:
        return ceil_div(self.piece, self.chunk)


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
    blocks = clamp(
        next_power_of_two(ceil_div(call.width * column_bytes(call), 2**15)),
        2 if call.width % LINE else 1,
        MOST_BLOCKS,
    )
    parts = min(ceil_div(call.rows, 4), 132 * 6 // blocks) if call.sums else call.rows
    return Cluster(
        blocks, piece_of(call.width, blocks), 1024 if call.width < 2**15 else 2048, parts
    )
