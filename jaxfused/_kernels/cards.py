"""What the launches need to know about a card."""

import dataclasses

WARP = 32
REGISTERS = 2**16  # A multiprocessor has this many on every card since Ampere.
_LEAST_HOPPER = 114  # Multiprocessors of the smallest whole card, the H100 PCIe.


@dataclasses.dataclass(frozen=True)
class Card:
    name: str
    capability: int  # 90 for compute capability 9.0
    multiprocessors: int

    # Measured on an H100. A card that does better with others has them in its own record.
    cached_bytes: int = 2 * 2**20  # A larger shared operand leaves the L2 cache as data streams by.
    most_held: int = 24576  # float32 values a program holds, so that two fit a multiprocessor.
    # The least elements a thread takes of a long row. Fewer make more warps, which hide the wait
    # for a weight from the L2 cache, and leave registers for a kernel that holds several values.
    per_thread: int = 20
    per_thread_weighted: int = 14
    per_thread_crowded: int = 10
    # How much of a row one warp reduces. Short programs leave no tail as the card empties.
    reduced_span_bytes: int = 4096
    # How many blocks of clusters share a multiprocessor. One computes while the others copy.
    blocks_at_once: int = 5
    starves_blocks: bool = False  # Whether every block that sums has to prefetch its next row.
    summing_blocks_from: int = 8192  # Columns from which one such block can beat a Triton program.

    @property
    def resident_programs(self) -> int:
        """How many programs a multiprocessor holds at once."""
        return {86: 16, 87: 16, 89: 24, 110: 24, 120: 24, 121: 24}.get(self.capability, 32)

    @property
    def resident_warps(self) -> int:
        return 64 if self.resident_programs == 32 else 48

    @property
    def shared_bytes(self) -> int:
        """The shared memory that one program can have."""
        return 1024 * {80: 163, 87: 163, 90: 227, 100: 227, 103: 227}.get(self.capability, 99)

    @property
    def cluster_blocks(self) -> int:
        """The largest cluster that is sure to find room. A MIG slice may have none for 16."""
        if self.capability != 90:
            return 0
        return 16 if self.multiprocessors >= _LEAST_HOPPER else min(self.multiprocessors, 8)


# The interpreter imitates this card, so that it checks the launches that a GPU gets.
H100 = Card("NVIDIA H100", capability=90, multiprocessors=132)
# Its memory is 1.4 times as fast, so it takes more loads in flight.
H200 = Card("NVIDIA H200", 90, 132, starves_blocks=True, summing_blocks_from=2560)

# The first entry whose name begins a card's name counts.
_KNOWN = (
    Card("NVIDIA H100 PCIe", capability=90, multiprocessors=114),
    H100,
    H200,
    Card("NVIDIA GH200", capability=90, multiprocessors=132),
    Card("NVIDIA A100", capability=80, multiprocessors=108),
    Card("NVIDIA B200", capability=100, multiprocessors=148),
    Card("Tesla T4", capability=75, multiprocessors=40),
)


def present(name: str, capability: int, multiprocessors: int) -> Card:
    """A card that is in the machine. If it is not a known one, it is tuned as an H100 is."""
    tuned = by_name(name) or H100
    return dataclasses.replace(
        tuned, name=name, capability=capability, multiprocessors=multiprocessors
    )


def by_name(name: str) -> Card | None:
    """The known card of this name. A MIG slice is never known, as its name gives no size."""
    known = (card for card in _KNOWN if name.startswith(card.name) and "MIG" not in name)
    return next(known, None)
