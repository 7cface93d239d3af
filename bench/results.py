"""The record of a run, and its JSON file."""

import argparse
import dataclasses
import json
import re
from pathlib import Path
from typing import Any

from bench.case import Case
from bench.providers import PEERS, Job, Result

DIRECTORY = Path(__file__).parent / "results"


def setup(described: dict[str, Any]) -> tuple[str, ...]:
    """What must be the same for two times to belong in one run."""
    return described["card"], f"JAX {described['versions']['jax']}", described.get("timer", "")


@dataclasses.dataclass
class Run:
    """Results by case name, then direction, then provider."""

    environment: dict[str, Any]
    ceiling_bytes_per_second: float
    cases: dict[str, dict[str, dict[str, Result]]] = dataclasses.field(default_factory=dict)

    @classmethod
    def load(cls, path: Path) -> "Run":
        return cls(**json.loads(path.read_text()))

    @classmethod
    def reopen(cls, path: Path, described: dict[str, Any]) -> "Run":
        """A stored run, to add to. Raises ValueError if its times would not compare."""
        run = cls.load(path)
        if (stored := setup(run.environment)) != setup(described):
            raise ValueError(
                f"{path} is of another setup ({', '.join(stored)}): use another --name"
            )
        versions = run.environment["versions"] | described["versions"]
        run.environment = described | {"versions": versions}
        return run

    def save(self, path: Path) -> None:
        """Write one case a line, so that diffs are readable, and never leave half a file."""
        compact = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
        lines = ",\n".join(f"{compact(name)}:{compact(case)}" for name, case in self.cases.items())
        draft = path.with_suffix(".draft")
        draft.write_text(
            f'{{"environment":{compact(self.environment)},\n'
            f'"ceiling_bytes_per_second":{self.ceiling_bytes_per_second:.4e},\n'
            f'"cases":{{\n{lines}\n}}}}\n'
        )
        draft.replace(path)

    def add(self, job: Job, result: Result) -> None:
        if "us" in result and (floor := self.floor(job.case, job.direction)):
            result = result | {"share": floor / result["us"]}
        rounded = {k: float(f"{v:.4g}") if isinstance(v, float) else v for k, v in result.items()}
        self.cases.setdefault(job.case.name, {}).setdefault(job.direction, {})[job.provider] = (
            rounded
        )

    def floor(self, case: Case, direction: str) -> float:
        """The microseconds that the case's bytes take at the ceiling."""
        return 1e6 * case.floor_bytes(direction) / self.ceiling_bytes_per_second

    def result(self, case: Case, direction: str, provider: str) -> Result:
        """Empty if the provider did not run."""
        result = self.cases.get(case.name, {}).get(direction, {}).get(provider, {})
        if result.get("status") == "same":
            return self.result(case, direction, "jaxfused")
        return result

    def value(self, case: Case, direction: str, provider: str, field: str = "us") -> Any:
        """A field of a result that passed its check, else None."""
        result = self.result(case, direction, provider)
        return result.get(field) if result.get("status") == "ok" else None

    def best_peer(self, case: Case, direction: str) -> str | None:
        times = {peer: us for peer in PEERS if (us := self.value(case, direction, peer))}
        return min(times, key=times.__getitem__, default=None)


def stored(text: str) -> Run:
    """For a command line: the run in a file, or stored under a name."""
    for path in (Path(text), DIRECTORY / f"{text}.json"):
        if path.is_file():
            try:
                return Run.load(path)
            except (TypeError, ValueError) as error:
                raise argparse.ArgumentTypeError(f"{path} is not a run of the ops") from error
    raise argparse.ArgumentTypeError(f"{text} is neither a file nor a run in {DIRECTORY}")


def pattern(text: str) -> re.Pattern[str]:
    """For a command line: a regular expression for the names of cases."""
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(str(error)) from error
