"""Compare one provider's times in two files of results."""

import dataclasses
import statistics
from collections.abc import Iterable

from bench import tables
from bench.case import Case
from bench.results import Results

# Python takes 30 to 60 microseconds to dispatch a call to a GPU, which hides a shorter kernel.
SHORTEST_BY_WALL_CLOCK = 80


@dataclasses.dataclass(frozen=True)
class Pair:
    """The microseconds in both files. `new` is None if the new result is not valid."""

    case: Case
    direction: str
    old: float
    new: float | None

    def fails(self, percent: float) -> bool:
        return self.new is None or 100 * self.new > (100 + percent) * self.old


def pairs(old: Results, new: Results, cases: Iterable[Case], provider: str) -> list[Pair]:
    """A pair for each valid old time that was measured again, by a timer that can resolve it."""
    found = []
    for case in cases:
        for direction in case.directions:
            before, after = (
                old.value(case, direction, provider),
                new.result(case, direction, provider),
            )
            if not (before and after):
                continue
            coarse = new.platform == "gpu" and new.runs[after["run"]].timer == "wall clock"
            if not coarse or before >= SHORTEST_BY_WALL_CLOCK:
                found.append(Pair(case, direction, before, new.value(case, direction, provider)))
    return found


def _change(old: float | None, new: float | None) -> str:
    return f"{new / old - 1:+.1%}" if old and new else "-"


def table(old: Results, new: Results, compared: Iterable[Pair], provider: str) -> tables.Table:
    """The largest slowdown comes last. The yardstick's change tells a slow card from a slow op."""
    rows = [["Case", "Direction", "Old", "New", "Change", "The floor's or XLA's change"]]
    for pair in sorted(compared, key=lambda pair: (pair.new or 0) / pair.old):
        where = pair.case, pair.direction
        yardstick = "floor" if "floor" in pair.case.providers else "xla"
        times = (tables.time(results, *where, provider) for results in (old, new))
        theirs = _change(old.value(*where, yardstick), new.value(*where, yardstick))
        rows.append([pair.case.name, pair.direction, *times, _change(pair.old, pair.new), theirs])
    return rows


def summary(compared: list[Pair], percent: float) -> str:
    ratios = [pair.new / pair.old for pair in compared if pair.new]
    slower = sum(pair.fails(percent) for pair in compared if pair.new)
    text = f"{slower} of {len(ratios)} times are more than {percent:g}% slower."
    if ratios:
        text += f" The median change is {statistics.median(ratios) - 1:+.1%}."
    if missing := len(compared) - len(ratios):
        text += f" Another {missing} have no valid result."
    return text
