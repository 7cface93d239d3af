"""The stored results as Markdown: the marked parts of docs/benchmarks.md, and docs/results.md."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from bench import compare, estimate, tables
from bench.cases import OPS
from bench.results import Results
from bench.tables import markdown, measured
from bench.targets import outcomes

DOCS = Path(__file__).parent.parent / "docs"
# The manual's figures come from the first of these files, and never from the second.
MAIN, SCRATCH = "h100", "latest"
MARKED = re.compile(r"(<!-- bench:([\w-]+) -->\n).*?(<!-- /bench:\2 -->)", re.DOTALL)
RUNS_AGREE_PERCENT = 5
BLOCKS = ("heads", "experts", "models")

PREFACE = """\
# All benchmark results

`python -m bench report` writes this page from the files in `bench/results/`.
[Benchmarks](benchmarks.md) has the summary and the method.

Times are microseconds unless they say otherwise, and two figures read **forward / train**. A dagger
(†) marks a figure that involves another run than jaxfused's. Passes are the full-size reads and
writes, forward + backward, that an op cannot do without."""


def load(directory: Path) -> dict[str, Results]:
    paths = sorted(path for path in directory.glob("*.json") if path.stem != SCRATCH)
    return {path.stem: Results.load(path) for path in paths}


def sections(stored: Mapping[str, Results]) -> dict[str, str]:
    """The text between `<!-- bench:NAME -->` and `<!-- /bench:NAME -->`, by name."""
    main = stored[MAIN]
    rows, experts = measured(main, "rows"), measured(main, "experts")
    layouts = [case for case in experts if "plainest" in case.providers]
    layers = [case for case in experts if case not in layouts]
    by_op = {op.name: (main, own) for op in OPS if (own := [c for c in rows if c.op is op])}
    by_file = {name: (x, measured(x, "rows")) for name, x in stored.items() if x.platform == "gpu"}
    groups = {
        "models": measured(main, "models"),
        "loss-head": measured(main, "heads"),
        "experts": [case for case in layers if case.in_turns],
        "expert-parts": [case for case in layers if not case.in_turns],
        "layouts": layouts,
    }
    hidden = ("triton", "pallas_triton", "Back end")
    made = {name: tables.times(main, cases, hidden) for name, cases in groups.items()} | {
        "headlines": tables.summaries("Op", by_op),
        "losses": tables.losses(main, measured(main)),
        "misses": tables.misses(main, measured(main, *BLOCKS)),
        "files": tables.summaries("File", by_file),
    }
    runs = f"{tables.runs(main)}\n\n{tables.tally(main, measured(main))}"
    return {name: markdown(table) for name, table in made.items()} | {"runs": runs}


def fill(page: str, texts: Mapping[str, str]) -> str:
    return MARKED.sub(lambda match: f"{match[1]}\n{texts[match[2]]}\n\n{match[3]}", page)


def _main_file(main: Results) -> Iterator[str]:
    cases = measured(main)
    yield from (tables.runs(main), tables.tally(main, cases))
    for op in OPS:
        if own := [case for case in cases if case.op is op]:
            yield from (f"## {op.name}", op.note, markdown(tables.times(main, own)))
    yield from ("## Several cards", estimate.FORMULA, markdown(estimate.table(main)))
    yield "## Missed targets of the row ops"
    yield markdown(tables.misses(main, measured(main, "rows")))
    yield from (
        "## Other targets",
        markdown(tables.targets(outcomes(main, measured(main, *BLOCKS)))),
    )
    yield from ("## Skipped, failed or wrong", markdown(tables.problems(main, cases)))
    yield "## Compile time, launches and memory"
    yield markdown(tables.costs(main, [case for case in cases if case.cold]))


def _further_file(name: str, results: Results, main: Results) -> Iterator[str]:
    cases = measured(results)
    yield from (f"## File {name}", tables.runs(results), tables.tally(results, cases))
    if results.runs[0].card == main.runs[0].card:
        compared = compare.pairs(main, results, measured(results, "rows"), "jaxfused")
        yield f"The row ops against `{MAIN}`: {compare.summary(compared, RUNS_AGREE_PERCENT)}"
        if slower := [pair for pair in compared if pair.fails(RUNS_AGREE_PERCENT)]:
            yield markdown(compare.table(main, results, slower, "jaxfused"))
    for suite in ("rows", *BLOCKS):
        if own := measured(results, suite):
            yield markdown(tables.times(results, own))
    if len(problems := tables.problems(results, cases)) > 1:
        yield markdown(problems)


def full_page(stored: Mapping[str, Results]) -> str:
    parts = [PREFACE, *_main_file(stored[MAIN])]
    for name, results in stored.items():
        if name != MAIN:
            parts += _further_file(name, results, stored[MAIN])
    return "\n\n".join(parts) + "\n"
