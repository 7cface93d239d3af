"""A run as tables, for the terminal and for Markdown."""

import collections
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from bench.case import Case, Target
from bench.providers import PEERS, PROVIDERS
from bench.results import Run
from bench.targets import outcomes

# The first row is the header.
Table = list[list[str]]

DIRECTIONS = ("forward", "train")
# Times vary by this factor from one run to the next.
TIE = 1.01


def markdown(table: Table) -> str:
    header, *rows = table
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def text(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join(" ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def _both(case: Case, cell: Callable[[str], str]) -> str:
    """Forward / train."""
    cells = [cell(direction) for direction in case.directions]
    return "-" if set(cells) == {"-"} else " / ".join(cells)


def _microseconds(value: float) -> str:
    return f"{value:.1f}" if value < 100 else f"{value:.0f}"


def time(run: Run, case: Case, direction: str, provider: str) -> str:
    result = run.result(case, direction, provider)
    status = result.get("status", "-")
    return _microseconds(result["us"]) if status == "ok" else status


def _times(run: Run, case: Case, provider: str) -> str:
    return _both(case, lambda direction: time(run, case, direction, provider))


def _field(run: Run, case: Case, provider: str, field: str, show: Callable[[Any], str]) -> str:
    def cell(direction: str) -> str:
        value = run.value(case, direction, provider, field)
        return "-" if value is None else show(value)

    return _both(case, cell)


def _best_peer(run: Run, case: Case) -> str:
    def cell(direction: str) -> str:
        peer = run.best_peer(case, direction)
        return f"{time(run, case, direction, peer)} {peer}" if peer else "-"

    return _both(case, cell)


def _gain(run: Run, case: Case, direction: str, rival: str = "xla") -> float | None:
    ours, theirs = (run.value(case, direction, name) for name in ("jaxfused", rival))
    return theirs / ours if ours and theirs else None


def _speedup(run: Run, case: Case) -> str:
    def cell(direction: str) -> str:
        gain = _gain(run, case, direction)
        return f"{gain:.2f}x" if gain else "-"

    return _both(case, cell)


def _target(case: Case) -> str:
    """The case's own aim. Those that all cases share appear only when they are missed."""

    def show(target: Target) -> str:
        return f"{target.value:.0%}" if target.measure == "ceiling" else f"{target.value:.2g}x"

    def cell(direction: str) -> str:
        return next(
            show(target)
            for target in case.targets
            if target.direction == direction and target.measure in ("ceiling", "speedup")
        )

    return _both(case, cell)


def _verdict(run: Run, case: Case) -> str:
    judged = outcomes(run, case)
    return "-" if not judged else "met" if all(each.met for each in judged) else "missed"


def _implementation(run: Run, case: Case) -> str:
    return run.result(case, case.directions[-1], "jaxfused").get("implementation", "-")


def _mebibytes(nbytes: int) -> str:
    return f"{nbytes / 2**20:.1f}"


COLUMNS: dict[str, Callable[[Run, Case], str]] = {
    "Case": lambda run, case: case.name,
    "Floor": lambda run, case: _both(case, lambda d: _microseconds(run.floor(case, d))),
    "XLA": lambda run, case: _times(run, case, "xla"),
    "Best peer": _best_peer,
    "Of ceiling": lambda run, case: _field(run, case, "jaxfused", "share", "{:.0%}".format),
    "Over XLA": _speedup,
    "Target": lambda run, case: _target(case),
    "Result": _verdict,
    "Back end": _implementation,
    "Launches": lambda run, case: _field(run, case, "jaxfused", "launches", str),
    "XLA launches": lambda run, case: _field(run, case, "xla", "launches", str),
    "Temporary MiB": lambda run, case: _field(run, case, "jaxfused", "temp_bytes", _mebibytes),
    "XLA temporary MiB": lambda run, case: _field(run, case, "xla", "temp_bytes", _mebibytes),
    "Compile seconds": lambda run, case: _field(
        run, case, "jaxfused", "compile_s", "{:.1f}".format
    ),
}


def table(run: Run, cases: Sequence[Case], *columns: str) -> Table:
    """A row for each case in the run. A column is a key of `COLUMNS`, or a provider's times."""
    header = ["Case", *columns]
    return [header] + [
        [
            COLUMNS[name](run, case) if name in COLUMNS else _times(run, case, name)
            for name in header
        ]
        for case in cases
        if case.name in run.cases
    ]


def peers(run: Run, cases: Sequence[Case]) -> Table:
    return table(run, [case for case in cases if case.peers], "jaxfused", "XLA", *PEERS)


def _shares(run: Run, cases: Sequence[Case], direction: str) -> Iterable[float | None]:
    return (run.value(case, direction, "jaxfused", "share") for case in cases if case.memory_bound)


def _gains(run: Run, cases: Sequence[Case], direction: str) -> Iterable[float | None]:
    return (_gain(run, case, direction) for case in cases)


# What to collect from each case, how to make one number of them, and how to show it.
STATISTICS = {
    "Median of ceiling": (_shares, statistics.median, "{:.0%}"),
    "Least of ceiling": (_shares, min, "{:.0%}"),
    "Median over XLA": (_gains, statistics.median, "{:.2f}x"),
    "Most over XLA": (_gains, max, "{:.1f}x"),
}


def _statistics(run: Run, cases: Sequence[Case]) -> list[str]:
    cells = []
    for collect, reduce, form in STATISTICS.values():
        samples = (list(filter(None, collect(run, cases, direction))) for direction in DIRECTIONS)
        cells.append(" / ".join(form.format(reduce(each)) for each in samples if each) or "-")
    return cells


def headlines(run: Run, cases: Sequence[Case]) -> Table:
    """A row for each op."""
    by_op: dict[str, list[Case]] = {}
    for case in cases:
        if case.name in run.cases:
            by_op.setdefault(case.op.name, []).append(case)
    rows = [[f"`{name}`", str(len(own)), *_statistics(run, own)] for name, own in by_op.items()]
    return [["Op", "Cases", *STATISTICS], *rows]


def runs(named: Mapping[str, Run], cases: Sequence[Case]) -> Table:
    """A row for each run, over all its cases."""

    def row(name: str, run: Run) -> list[str]:
        used = {each for case in cases for each in _implementation(run, case).split("+")} - {"-"}
        setup = run.environment["card"], run.environment["versions"]["jax"]
        return [f"`{name}`", *setup, ", ".join(sorted(used)), *_statistics(run, cases)]

    header = ["Run", "Card", "JAX", "Back ends", *STATISTICS]
    return [header, *(row(name, run) for name, run in named.items())]


def losses(run: Run, cases: Sequence[Case]) -> Table:
    """Where XLA or a peer is ahead by more than a tie."""

    def loss(case: Case, direction: str) -> str | None:
        gains = {rival: _gain(run, case, direction, rival) or 1 for rival in ("xla", *PEERS)}
        rival = min(gains, key=gains.__getitem__)
        if gains[rival] * TIE >= 1:
            return None
        ours, theirs = (time(run, case, direction, name) for name in ("jaxfused", rival))
        return f"{ours} against {theirs} ({rival})"

    rows = [
        [case.name, *(cell or "-" for cell in cells)]
        for case in cases
        if any(cells := [loss(case, direction) for direction in DIRECTIONS])
    ]
    return [["Case", "Forward", "Train"], *rows]


def misses(run: Run, cases: Sequence[Case]) -> Table:
    rows = [
        [case.name, "; ".join(dict.fromkeys(missed))]
        for case in cases
        if (missed := [str(each) for each in outcomes(run, case) if not each.met])
    ]
    return [["Case", "Missed"], *rows]


def problems(run: Run, cases: Sequence[Case]) -> Table:
    rows = [
        [case.name, provider, direction, f"{result['status']}: {result['reason'][:100]}"]
        for case in cases
        for provider in PROVIDERS
        for direction, results in run.cases.get(case.name, {}).items()
        if "reason" in (result := results.get(provider, {}))
    ]
    return [["Case", "Provider", "Direction", "Problem"], *rows]


def tally(run: Run, cases: Sequence[Case]) -> str:
    judged = [each.met for case in cases for each in outcomes(run, case)]
    return f"{sum(judged)} of {len(judged)} targets met."


def conditions(environment: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in environment["versions"].items())
    timer = f" Timer: {environment['timer']}." if "timer" in environment else ""
    return f"Measured on {environment['card']}, {environment['date']}, with {versions}.{timer}"


def setting(run: Run) -> str:
    ceiling = f"The ceiling was {run.ceiling_bytes_per_second / 1e9:,.0f} GB/s."
    return f"{conditions(run.environment)} {ceiling}"


def costliest(title: str, launches: Sequence[tuple[str, float]]) -> str:
    """The ten kernels on which a program spends the most time."""
    by_kernel = collections.defaultdict(list)
    for name, microseconds in launches:
        by_kernel[name].append(microseconds)
    ranked = sorted(by_kernel.items(), key=lambda item: -sum(item[1]))[:10]
    lines = (f"  {sum(us) / 1e3:8.3f} ms {len(us):3} x {name[:50]}" for name, us in ranked)
    return "\n".join([f"  {title}, {len(launches)} launches", *lines])


def models(rows: Sequence[dict[str, Any]]) -> Table:
    header = ["Model", "Step", "Plain ms", "jaxfused ms", "Speedup"]
    header += ["Plain temporary GiB", "jaxfused temporary GiB", "Target", "Result"]
    return [header] + [
        [
            row["model"],
            row["step"],
            f"{row['plain_ms']:.2f}",
            f"{row['fused_ms']:.2f}",
            f"{row['plain_ms'] / row['fused_ms']:.2f}x",
            f"{row['plain_temp_gib']:.2f}",
            f"{row['fused_temp_gib']:.2f}",
            str(row["target"] or "-"),
            {True: "met", False: "missed", None: "-"}[row["met"]],
        ]
        for row in rows
    ]
