"""Judge results against the targets of their cases."""

import dataclasses
import operator
from collections.abc import Callable, Iterable

from bench.case import Case, Target
from bench.cases import cases_on
from bench.results import Result, Results


@dataclasses.dataclass(frozen=True)
class Measure:
    """How a figure follows from one field of our result and the rival's, and how it is shown."""

    words: str
    form: str
    field: str
    figure: Callable[[float, float], float] = lambda ours, theirs: ours
    meets: Callable[[float, float], bool] = operator.le


def _forgiving_2_microseconds(ours: float, theirs: float) -> float:
    """The ratio of two times, which counts as 1 at most if they are that close."""
    return min(ours / theirs, 1) if ours <= theirs + 2 else ours / theirs


MEASURES = {
    "ceiling": Measure("Share of the ceiling", "{:.1%}", "share", meets=operator.ge),
    "speedup": Measure("Speed over", "{:.2f}x", "us", lambda a, b: b / a, operator.ge),
    "time": Measure("Time over", "{:.2f}x", "us", operator.truediv),
    "ms": Measure("Time", "{:.2f} ms", "us", lambda a, b: a / 1e3),
    "memory": Measure("Temporary memory over", "{:.3f}x", "temp_bytes", lambda a, b: a / max(b, 1)),
    "GiB": Measure("Temporary memory", "{:.2f} GiB", "temp_bytes", lambda a, b: a / 2**30),
    "slowdown": Measure(
        "Time, unless within 2 microseconds, over", "{:.2f}x", "us", _forgiving_2_microseconds
    ),
    "extra GiB": Measure("Memory beyond", "{:.2f} GiB", "temp_bytes", lambda a, b: (a - b) / 2**30),
    "temporary": Measure(
        "Temporary memory over the input", "{:.2f}x", "temp_bytes", operator.truediv, operator.lt
    ),
    "launches": Measure("Launches", "{:.0f}", "launches"),
    "compile": Measure("Compile time", "{:.1f} s", "compile_s"),
}


@dataclasses.dataclass(frozen=True)
class Outcome:
    """`figure` is None if the provider has no valid result."""

    case: Case
    target: Target
    figure: float | None
    across_runs: bool = False

    @property
    def met(self) -> bool:
        meets = MEASURES[self.target.measure].meets
        return self.figure is not None and meets(self.figure, self.target.value)


def _rival(results: Results, case: Case, target: Target) -> Result:
    if other := cases_on(results.platform).get(target.against):
        return results.result(other, target.direction, "jaxfused")
    if target.against == "best peer":
        return results.result(case, target.direction, results.best_peer(case, target.direction))
    return results.result(case, target.direction, target.against)


def _judge(results: Results, case: Case, target: Target) -> Outcome | None:
    """None if a provider that the target needs has no figure to give."""
    measure, ours = (
        MEASURES[target.measure],
        results.result(case, target.direction, target.provider),
    )
    if ours.get("status") != "ok":
        return Outcome(case, target, None) if ours else None
    theirs = _rival(results, case, target) if target.against else ours
    if theirs.get("status") != "ok":
        return None
    baseline = case.operands["x"].nbytes if target.measure == "temporary" else theirs[measure.field]
    figure = measure.figure(ours[measure.field], baseline)
    return Outcome(case, target, figure, across_runs=ours["run"] != theirs["run"])


def outcomes(results: Results, cases: Iterable[Case]) -> list[Outcome]:
    judged = (_judge(results, case, target) for case in cases for target in case.targets)
    return [outcome for outcome in judged if outcome]
