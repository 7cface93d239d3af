"""Results as tables, for the terminal and for Markdown. A table's first row is its header."""

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence

from bench.case import Case
from bench.cases import cases_on
from bench.providers import PEERS, PROVIDERS
from bench.results import Results
from bench.targets import MEASURES, Outcome, outcomes

Table = list[list[str]]

DIRECTIONS = ("forward", "train")
TITLES = {"floor": "Floor", "xla": "Plain JAX", "liger": "Liger", "cce": "Cut Cross-Entropy"}
TITLES |= {"sonicmoe": "SonicMoE", "flashinfer": "FlashInfer", "plainest": "Default layout"}
TITLES |= {"fuse": "`fuse`"}
# A row op's time varies by this factor from one run to the next.
TIE = 1.01


def markdown(table: Table) -> str:
    header, *rows = table
    lines = (f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
    return "\n".join(lines) if rows else "None."


def text(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def measured(results: Results, *suites: str) -> list[Case]:
    """The cases that have results, of the given suites or of all."""
    cases = (case for case in cases_on(results.platform).values() if case.name in results.cases)
    return [case for case in cases if not suites or case.op.suite in suites]


def _both(case: Case, cell: Callable[[str], str]) -> str:
    cells = [cell(direction) for direction in case.directions]
    return " / ".join(dict.fromkeys(cells) if set(cells) <= {"-", "skipped"} else cells)


def _figures(case: Case, form: str, figure: Callable[[str], float | None]) -> str:
    return _both(case, lambda d: "-" if (value := figure(d)) is None else form.format(value))


def time(results: Results, case: Case, direction: str, provider: str) -> str:
    """A dagger marks a time from another run than jaxfused's."""
    result = results.result(case, direction, provider)
    if "us" not in result:
        return result.get("status", "-")
    us = result["us"]
    cell = f"{us / 1e3:.2f} ms" if case.in_turns else f"{us:.1f}" if us < 100 else f"{us:.0f}"
    if result["run"] != results.result(case, direction, "jaxfused").get("run", result["run"]):
        cell += "†"
    return cell if result["status"] == "ok" else f"{cell} ({result['status']})"


def _gain(results: Results, case: Case, direction: str, rival: str = "xla") -> float | None:
    ours, theirs = (results.value(case, direction, name) for name in ("jaxfused", rival))
    return theirs / ours if ours and theirs else None


def _time_and_memory(results: Results, case: Case, provider: str) -> str:
    cell = _both(case, lambda direction: time(results, case, direction, provider))
    nbytes = results.value(case, "train", provider, "temp_bytes")
    if case.in_turns and nbytes is not None and provider != "floor":
        return f"{cell}, {nbytes / 2**30:.2f} GiB"
    return cell


def _without_empty_columns(table: Table) -> Table:
    kept = [i for i in range(len(table[0])) if i == 0 or any(row[i] != "-" for row in table[1:])]
    return [[row[i] for i in kept] for row in table]


def times(results: Results, cases: Sequence[Case], hidden: Iterable[str] = ()) -> Table:
    """Each provider's microseconds, or milliseconds and memory, and then figures of jaxfused's."""

    def row(case: Case) -> list[str]:
        ours = results.result(case, case.directions[-1], "jaxfused")
        plain = case.reference if case.op.suite == "models" else "xla"
        return [
            case.name,
            *(_time_and_memory(results, case, name) for name in PROVIDERS),
            _figures(case, "{:.0%}", lambda d: results.value(case, d, "jaxfused", "share")),
            _figures(case, "{:.2f}x", lambda d: _gain(results, case, d, plain)),
            ours.get("implementation") or "-",
            str(ours.get("run", "-")),
        ]

    header = ["Case", *(TITLES.get(name, name) for name in PROVIDERS)]
    header += ["Of ceiling", "Over plain", "Back end", "Run"]
    shown = [i for i, title in enumerate(header) if title not in hidden]
    return _without_empty_columns([[each[i] for i in shown] for each in (header, *map(row, cases))])


def costs(results: Results, cases: Sequence[Case]) -> Table:
    def cell(case: Case, provider: str, field: str, form: str) -> str:
        return _figures(case, form, lambda d: results.value(case, d, provider, field))

    columns = {
        "Compile seconds": ("jaxfused", "compile_s", "{:.1f}"),
        "Launches": ("jaxfused", "launches", "{}"),
        "XLA's launches": ("xla", "launches", "{}"),
        "Temporary bytes": ("jaxfused", "temp_bytes", "{:,}"),
        "XLA's temporary bytes": ("xla", "temp_bytes", "{:,}"),
    }
    rows = [[case.name, *(cell(case, *each) for each in columns.values())] for case in cases]
    return [["Case", *columns], *rows]


def _shares(results: Results, cases: Sequence[Case], direction: str) -> list[float | None]:
    bound = (case for case in cases if case.memory_bound)
    return [results.value(case, direction, "jaxfused", "share") for case in bound]


def _gains(results: Results, cases: Sequence[Case], direction: str) -> list[float | None]:
    return [_gain(results, case, direction) for case in cases]


# Each says what to collect from the cases, how to make one number of that, and how to show it.
STATISTICS = {
    "Median of ceiling": (_shares, statistics.median, "{:.0%}"),
    "Least of ceiling": (_shares, min, "{:.0%}"),
    "Median over XLA": (_gains, statistics.median, "{:.2f}x"),
    "Most over XLA": (_gains, max, "{:.1f}x"),
}


def summaries(title: str, groups: Mapping[str, tuple[Results, Sequence[Case]]]) -> Table:
    """A row of `STATISTICS` for each group of cases."""
    table = [[title, "Cases", *STATISTICS]]
    for name, (results, cases) in groups.items():
        table.append([f"`{name}`", str(len(cases))])
        for collect, reduce, form in STATISTICS.values():
            samples = (list(filter(None, collect(results, cases, d))) for d in DIRECTIONS)
            table[-1].append(" / ".join(form.format(reduce(x)) for x in samples if x) or "-")
    return table


def losses(results: Results, cases: Sequence[Case]) -> Table:
    """Where plain JAX or a peer is ahead by more than a tie."""
    table = [["Case", "Direction", "jaxfused", "The fastest", "Its time"]]
    for case in cases:
        for direction in case.directions:
            gains = {name: _gain(results, case, direction, name) or 1 for name in ("xla", *PEERS)}
            rival = min(gains, key=gains.__getitem__)
            if gains[rival] * TIE < 1:
                ours, theirs = (time(results, case, direction, x) for x in ("jaxfused", rival))
                table.append([case.name, direction, ours, TITLES.get(rival, rival), theirs])
    return table


def targets(judged: Iterable[Outcome]) -> Table:
    table = [["Case", "Direction", "Measure", "Measured", "Target", "Result"]]
    for outcome in judged:
        target, measure = outcome.target, MEASURES[outcome.target.measure]
        subject = "" if target.provider == "jaxfused" else f"{target.provider}: "
        words = f"{subject}{measure.words} {TITLES.get(target.against, target.against)}".strip()
        figure = (
            "no valid result" if outcome.figure is None else measure.form.format(outcome.figure)
        )
        figure += "†" * outcome.across_runs
        wanted, verdict = measure.form.format(target.value), "met" if outcome.met else "missed"
        table.append([outcome.case.name, target.direction, words, figure, wanted, verdict])
    return table


def misses(results: Results, cases: Sequence[Case]) -> Table:
    return targets(outcome for outcome in outcomes(results, cases) if not outcome.met)


def tally(results: Results, cases: Sequence[Case]) -> str:
    judged = [outcome.met for outcome in outcomes(results, cases)]
    return f"{sum(judged)} of {len(judged)} targets met."


def problems(results: Results, cases: Sequence[Case]) -> Table:
    rows = [
        [case.name, direction, provider, f"{result['status']}: {result['reason']}"]
        for case in cases
        for direction, by_provider in results.cases[case.name].items()
        for provider, result in by_provider.items()
        if "reason" in result
    ]
    return [["Case", "Direction", "Provider", "Problem"], *rows]


def runs(results: Results) -> str:
    """A list of the runs that some result still comes from."""
    directions = (each for case in results.cases.values() for each in case.values())
    used = {result["run"] for by_provider in directions for result in by_provider.values()}
    return "\n".join(f"- Run {number}: {results.runs[number]}" for number in sorted(used))
