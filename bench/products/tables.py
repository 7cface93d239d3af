"""Judge a run of the products against its targets, and show it as tables."""

from collections.abc import Callable, Sequence

from bench.products.cases import OURS, PEERS, PROVIDERS, AnyCase, Head, Target, cases_on
from bench.results import Run
from bench.tables import Table

TITLES = {"floor": "Floor", "xla": "Plain JAX", "liger": "Liger", "cce": "Cut Cross-Entropy"}


def _cases(run: Run) -> list[AnyCase]:
    return [case for case in cases_on(run.environment["platform"]) if run.cases.get(case.name)]


def _rival(run: Run, case: AnyCase, against: str, field: str) -> float | None:
    if against == "best peer":
        values = (run.value(case, case.direction, peer, field) for peer in PEERS)
        return min(filter(None, values), default=None)
    if against in PROVIDERS:
        return run.value(case, case.direction, against, field)
    other = next((each for each in _cases(run) if each.name == against), None)
    return other and run.value(other, other.direction, "jaxfused", field)


def judge(run: Run, case: AnyCase, target: Target) -> tuple[float | None, bool] | None:
    """The figure and whether it meets the target, or None if what it needs did not run."""
    result = run.result(case, case.direction, "jaxfused")
    if result.get("status") != "ok":
        return (None, False) if result else None
    field = "temp_bytes" if target.measure in ("memory", "extra GiB") else "us"
    ours = result[field]
    theirs = _rival(run, case, target.against, field) if target.against else 1
    if not theirs:
        return None
    figure = {
        "time": ours / theirs,
        "memory": ours / theirs,
        "speedup": theirs / result["us"],
        "extra GiB": (ours - theirs) / 2**30,
        "ms": ours / 1e3,
        "ceiling": result.get("share", 0),
    }[target.measure]
    is_least = target.measure in ("speedup", "ceiling")
    return figure, figure >= target.value if is_least else figure <= target.value


def targets(run: Run) -> Table:
    rows = []
    for case in _cases(run):
        for target in case.targets:
            if not (judged := judge(run, case, target)):
                continue
            figure, met = judged
            rival = TITLES.get(target.against, target.against)
            words, number = {
                "time": (f"Time over {rival}", "{:.2f}x"),
                "memory": (f"Temporary memory over {rival}", "{:.2f}x"),
                "speedup": (f"Speed over {rival}", "{:.2f}x"),
                "extra GiB": (f"Temporary memory beyond {rival}", "{:.2f} GiB"),
                "ms": ("Time", "{:.2f} ms"),
                "ceiling": ("Share of the ceiling", "{:.1%}"),
            }[target.measure]
            measured = "no valid result" if figure is None else number.format(figure)
            verdict = "met" if met else "missed"
            rows.append([case.name, words, measured, number.format(target.value), verdict])
    return [["Case", "Measure", "Measured", "Target", "Result"], *rows]


def tally(run: Run) -> str:
    verdicts = [row[-1] for row in targets(run)[1:]]
    return f"{verdicts.count('met')} of {len(verdicts)} targets met."


def _cell(run: Run, case: AnyCase, provider: str) -> str:
    result = run.result(case, case.direction, provider)
    if "us" not in result:
        return result.get("status", "-")
    cell = f"{result['us']:.1f}" if case.short else f"{result['us'] / 1e3:.2f}"
    if result["status"] != "ok":
        return f"{cell} ({result['status']})"
    if not case.short and provider != "floor" and "temp_bytes" in result:
        return f"{cell}, {result['temp_bytes'] / 2**30:.2f} GiB"
    return f"{cell} ({result['share']:.0%})" if "share" in result else cell


def _times(run: Run, keep: Callable[[AnyCase], bool], providers: Sequence[str]) -> Table:
    cases = list(filter(keep, _cases(run)))
    ran = [name for name in providers if any(run.result(c, c.direction, name) for c in cases)]
    rows = [[case.name, *(_cell(run, case, name) for name in ran)] for case in cases]
    return [["Case", *(TITLES.get(name, name) for name in ran)], *rows]


def back_ends(run: Run) -> Table:
    def row(case: AnyCase) -> list[str]:
        chosen = run.result(case, case.direction, "jaxfused").get("implementation") or "-"
        return [case.name, chosen, *(_cell(run, case, name) for name in OURS)]

    return [["Case", "Back end", *OURS], *map(row, _cases(run))]


def problems(run: Run) -> Table:
    rows = [
        [case.name, provider, f"{result['status']}: {result['reason']}"]
        for case in _cases(run)
        for provider, result in run.cases[case.name][case.direction].items()
        if "reason" in result
    ]
    return [["Case", "Provider", "Problem"], *rows]


def times(run: Run) -> dict[str, tuple[str, Table]]:
    """Each table with its caption, by the name of its marker in docs/benchmarks.md."""
    shown = ("floor", "jaxfused", *PEERS)
    return {
        "loss-head": (
            "The loss head with both gradients: milliseconds, and temporary memory.",
            _times(run, lambda case: isinstance(case, Head), shown),
        ),
        "experts": (
            "The router, the experts and all gradients: milliseconds, and temporary memory.",
            _times(run, lambda case: not (isinstance(case, Head) or case.short), shown),
        ),
        "expert-parts": (
            "The layer's parts, and decoding: microseconds, and the share of the memory ceiling.",
            _times(run, lambda case: case.short, shown),
        ),
    }
