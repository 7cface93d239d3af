"""The result format: a JSON file with the runs on one card, and what each of them measured."""

import dataclasses
import json
from pathlib import Path
from typing import Literal, Self, TypedDict

from bench.case import Case, Job
from bench.providers import PEERS

DIRECTORY = Path(__file__).parent / "results"


class Result(TypedDict, total=False):
    status: Literal["ok", "wrong", "failed", "skipped"]
    reason: str
    error: float  # The largest relative error of a row.
    us: float
    share: float  # Of the memory ceiling.
    launches: int
    temp_bytes: int
    compile_s: float
    implementation: str
    run: int  # Its position in `Results.runs`.


@dataclasses.dataclass(frozen=True)
class Run:
    """What one `python -m bench run` measured on. The ceiling is in bytes a second."""

    card: str
    platform: str
    versions: dict[str, str]
    timer: str
    date: str
    ceiling: float | None

    def __str__(self) -> str:
        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        ceiling = f" The ceiling was {self.ceiling / 1e9:,.0f} GB/s." if self.ceiling else ""
        return f"{self.card}, {self.date}, with {versions}. Timer: {self.timer}.{ceiling}"


@dataclasses.dataclass
class Results:
    """`cases` holds a `Result` by the case's name, then direction, then provider."""

    runs: list[Run] = dataclasses.field(default_factory=list)
    cases: dict[str, dict[str, dict[str, Result]]] = dataclasses.field(default_factory=dict)

    @classmethod
    def load(cls, path: Path) -> Self:
        fields = json.loads(path.read_text())
        return cls([Run(**run) for run in fields["runs"]], fields["cases"])

    def save(self, path: Path) -> None:
        """Write one case a line, so that diffs are readable, and never leave half a file."""
        compact = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
        runs = ",\n".join(compact(vars(run)) for run in self.runs)
        cases = ",\n".join(f"{compact(name)}:{compact(case)}" for name, case in self.cases.items())
        draft = path.with_suffix(".draft")
        draft.write_text(f'{{"runs":[\n{runs}\n],\n"cases":{{\n{cases}\n}}}}\n')
        draft.replace(path)

    @property
    def platform(self) -> str:
        return self.runs[0].platform

    def admit(self, run: Run) -> int:
        """The run's number here. Raises ValueError if its times would not compare with these."""
        held, new = (f"{x.card} with JAX {x.versions['jax']}" for x in ([*self.runs, run][0], run))
        if held != new:
            raise ValueError(f"the file holds times of {held}, not of {new}: use another name")
        if run not in self.runs:
            self.runs.append(run)
        return self.runs.index(run)

    def add(self, job: Job, result: Result, run: Run) -> None:
        result = result | {"run": self.admit(run)}
        if (
            "us" in result
            and "share" not in result
            and (floor := job.case.floor_bytes(job.direction))
        ):
            result["share"] = 1e6 * floor / run.ceiling / result["us"]
        rounded = {k: float(f"{v:.4g}") if isinstance(v, float) else v for k, v in result.items()}
        by_provider = self.cases.setdefault(job.case.name, {}).setdefault(job.direction, {})
        by_provider[job.provider] = rounded

    def result(self, case: Case, direction: str, provider: str) -> Result:
        """The result, which is empty if the provider did not run."""
        return self.cases.get(case.name, {}).get(direction, {}).get(provider, {})

    def value(self, case: Case, direction: str, provider: str, field: str = "us") -> float | None:
        """A figure of a result that passed its check, else None."""
        result = self.result(case, direction, provider)
        return result.get(field) if result.get("status") == "ok" else None

    def best_peer(self, case: Case, direction: str) -> str | None:
        """The fastest other library. Plain JAX counts as one for all but the row ops."""
        peers = PEERS if case.op.suite == "rows" else ("xla", *PEERS)
        times = {peer: us for peer in peers if (us := self.value(case, direction, peer))}
        return min(times, key=times.__getitem__, default=None)
