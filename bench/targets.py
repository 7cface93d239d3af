"""Judge a run against the targets of its cases."""

import dataclasses

from bench.case import Case, Target
from bench.results import Run


@dataclasses.dataclass(frozen=True)
class Outcome:
    target: Target
    measured: float | None
    met: bool

    def __str__(self) -> str:
        target = self.target
        subject = "triton " if target.against == "pallas_triton" else ""
        number, unit = {
            "ceiling": ("{:.1%}", "of the ceiling"),
            "speedup": ("{:.2f}x", target.against),
            "launches": ("{:.0f}", "launches"),
            "temporary": ("{:.2f}x", "the input in temporaries"),
            "compile": ("{:.1f} s", "to compile"),
        }[target.measure]
        if self.measured is None:
            return f"{target.direction} {subject}has no valid result"
        measured, wanted = number.format(self.measured), number.format(target.value)
        return f"{target.direction} {subject}{measured} {unit} (target {wanted})"


def _judge(run: Run, case: Case, target: Target) -> Outcome | None:
    """None if a provider that the target needs did not run."""
    direction = target.direction
    provider = "triton" if target.against == "pallas_triton" else "jaxfused"
    if not run.result(case, direction, provider):
        return None
    time = run.value(case, direction, provider)
    if time is None:
        return Outcome(target, None, met=False)

    if target.measure == "speedup":
        rival = run.best_peer(case, direction) if target.against == "best peer" else target.against
        baseline = rival and run.value(case, direction, rival)
        return (
            Outcome(target, baseline / time, baseline / time >= target.value) if baseline else None
        )
    result = run.result(case, direction, provider)
    if target.measure == "ceiling":
        return Outcome(target, result["share"], result["share"] >= target.value)
    if target.measure == "launches":
        return Outcome(target, result["launches"], result["launches"] <= target.value)
    if target.measure == "temporary":
        measured = result["temp_bytes"] / case.operands["x"].nbytes
    else:
        measured = result["compile_s"]
    return Outcome(target, measured, measured < target.value)


def outcomes(run: Run, case: Case) -> list[Outcome]:
    return [outcome for target in case.targets if (outcome := _judge(run, case, target))]
