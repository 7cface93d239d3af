"""The targets, shapes and floors that several records share."""

import functools
from collections.abc import Callable, Iterator

from bench.case import GPU_BYTES, Case, Op, Operand, Shape, Target, only_x

# These are the flags of a row op's main cases, on which every provider runs.
MAIN = dict(peers=True, triton=True)
# Runs differ by a few percent, so a speedup of this much is a tie.
TIE = 1 / 1.03

train = functools.partial(Target, "train")


def ceiling(forward: float, with_backward: float) -> tuple[Target, ...]:
    return Target("forward", "ceiling", forward), train("ceiling", with_backward)


def speedup(forward: float, with_backward: float, against: str = "xla") -> tuple[Target, ...]:
    return Target("forward", "speedup", forward, against), train("speedup", with_backward, against)


TIES_XLA = speedup(TIE, TIE)
NEVER_SLOWER = speedup(1, 1)
BEATS_PEERS = speedup(1, 1, "best peer")


def rows_of(width: int, item_bytes: int = 2) -> Shape:
    return GPU_BYTES // item_bytes // width, width


def middle_axes(op: Op) -> Iterator[Case]:
    for shape in ((64, 512, 4096), (32, 64, 256, 256)):
        yield Case(op, shape, label="axis 1", options=dict(axis=1), targets=ceiling(0.85, 0.85))


def with_labels(case: Case) -> dict[str, Operand]:
    return only_x(case) | {"labels": Operand(case.shape[:-1], "int32", high=case.shape[-1])}


def scalar_loss(case: Case) -> tuple[Operand, ...]:
    return ()


def passes(**counts: tuple[int, int]) -> Callable[[Case], tuple[float, float]]:
    """A floor of so many reads and writes, forward and backward, of each named operand's size."""
    return functools.partial(_bytes_in_passes, counts)


def _bytes_in_passes(counts: dict[str, tuple[int, int]], case: Case) -> tuple[float, float]:
    sizes = {name: operand.nbytes for name, operand in case.operands.items() if name in counts}
    forward, backward = (sum(counts[name][i] * sizes[name] for name in sizes) for i in (0, 1))
    return forward, backward
