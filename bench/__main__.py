"""Time jaxfused beside plain JAX and the peers that are installed, and keep the results.

A FILE is a path, or the name of a file in bench/results/.
"""

import argparse
import re
import time
from pathlib import Path

from bench import compare, measuring, pages, providers, tables
from bench.case import Case
from bench.cases import cases_on
from bench.results import DIRECTORY, Results
from bench.targets import outcomes


def _path(name: str) -> Path:
    return Path(name) if name.endswith(".json") else DIRECTORY / f"{name}.json"


def _chosen(arguments: argparse.Namespace, platform: str) -> list[Case]:
    cases = (case for case in cases_on(platform).values() if case.op.suite in arguments.suites)
    return [case for case in cases if re.search(arguments.only, case.name)]


def _print(results: Results, cases: list[Case]) -> None:
    cases = [case for case in cases if case.name in results.cases]
    shown = [[case for case in cases if case.op.suite == suite] for suite in measuring.SUITES]
    # The row ops have hundreds of targets, so only their misses are listed.
    judged = [x for x in outcomes(results, cases) if not x.met or x.case.op.suite != "rows"]
    for table in (*(tables.times(results, own) for own in shown), tables.targets(judged)):
        if len(table) > 1:
            print(tables.text(table), end="\n\n")
    for problem in tables.problems(results, cases)[1:]:
        print(" | ".join(problem))
    print(f"{tables.runs(results)}\n{tables.tally(results, cases)}")


def run(arguments: argparse.Namespace) -> int:
    """Check and time the cases. Each result is saved at once, beside those already in the file."""
    begin, path = time.perf_counter(), arguments.output / f"{arguments.name}.json"
    this_run, installed = measuring.survey()
    on_gpu = this_run.platform == "gpu"
    chosen = arguments.providers or (installed if on_gpu else providers.ON_A_CPU)
    if absent := [name for name in chosen if name not in installed]:
        raise ValueError(f"--providers: {', '.join(absent)} cannot run here, only {installed}")
    cases = _chosen(arguments, this_run.platform)
    runnable = [case for case in cases if case.reference in ("reference", *installed)]
    if not (jobs := providers.jobs_for(runnable, chosen)):
        raise ValueError("no case matches --only, --suites and --providers")
    results = Results.load(path) if path.exists() else Results()
    results.admit(this_run)
    if arguments.resume:
        jobs = [job for job in jobs if not results.value(job.case, job.direction, job.provider)]
    path.parent.mkdir(parents=True, exist_ok=True)
    print(f"{len(jobs)} timings on {this_run.card}: {', '.join(chosen)}", flush=True)
    for job, result in measuring.run(jobs, on_gpu, arguments.compile_seconds, arguments.profile):
        results.add(job, result, this_run)
        results.save(path)
        print(*job.key, tables.time(results, job.case, job.direction, job.provider), flush=True)
    _print(results, cases)
    print(f"Wrote {path} after {time.perf_counter() - begin:.0f} s.")
    return 0


def show(arguments: argparse.Namespace) -> int:
    """Print a file's times, and the targets that they meet and miss."""
    results = Results.load(arguments.file)
    _print(results, _chosen(arguments, results.platform))
    return 0


def merge(arguments: argparse.Namespace) -> int:
    """Copy results into another file. Each still names the run that it came from."""
    new = Results.load(arguments.new)
    into = Results.load(arguments.into) if arguments.into.exists() else Results()
    chosen = arguments.providers or providers.PROVIDERS
    for job in providers.jobs_for(_chosen(arguments, new.platform), chosen):
        if result := new.result(job.case, job.direction, job.provider):
            into.add(job, result, new.runs[result["run"]])
    into.save(arguments.into)
    return 0


def compare_files(arguments: argparse.Namespace) -> int:
    """Compare the times that two files share. The exit status is 1 if one is slower or invalid."""
    old, new = Results.load(arguments.old), Results.load(arguments.new)
    compared = compare.pairs(old, new, _chosen(arguments, old.platform), arguments.provider)
    if not compared:
        raise ValueError("the files share no time for this --provider, --only and --suites")
    failing = [pair for pair in compared if pair.fails(arguments.within)]
    if listed := compared if arguments.all else failing:
        print(tables.text(compare.table(old, new, listed, arguments.provider)), end="\n\n")
    print(compare.summary(compared, arguments.within))
    return int(bool(failing))


def report(arguments: argparse.Namespace) -> int:
    """Write the manual's tables and charts from the stored results."""
    from bench import chart  # Only this command needs Matplotlib.

    stored, page = pages.load(arguments.results), arguments.docs / "benchmarks.md"
    if pages.MAIN not in stored:
        raise ValueError(f"--results: {arguments.results} has no {pages.MAIN}.json")
    page.write_text(pages.fill(page.read_text(), pages.sections(stored)))
    (arguments.docs / "results.md").write_text(pages.full_page(stored))
    main = stored[pages.MAIN]
    chart.draw(main, tables.measured(main, "rows"), arguments.docs / "benchmark.png")
    chart.draw_shares(main, tables.measured(main, "rows"), arguments.docs / "ceiling.png")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    commands = parser.add_subparsers(required=True)
    options = {}
    for function in (run, show, merge, compare_files, report):
        name, doc = function.__name__.removesuffix("_files"), function.__doc__
        command = commands.add_parser(name, help=doc, description=doc)
        command.set_defaults(function=function, parser=command)
        options[name] = command.add_argument
    for name in ("run", "show", "merge", "compare"):
        suites = list(measuring.SUITES)
        options[name]("--only", metavar="REGEX", default="", help="the cases whose names match")
        options[name]("--suites", nargs="+", choices=suites, default=suites)
    for name in ("run", "merge"):
        options[name]("--providers", nargs="+", choices=providers.PROVIDERS, help="default: all")
    for name, files in dict(show=["file"], merge=["new", "into"], compare=["old", "new"]).items():
        for file in files:
            options[name](file, type=_path, help="a FILE")
    add = options["run"]
    add("--output", metavar="DIR", type=Path, default=DIRECTORY, help="the folder of NAME.json")
    add("--name", default=pages.SCRATCH, help="default: %(default)s")
    add("--resume", action="store_true", help="skip what the file has a valid result for")
    add("--profile", action="store_true", help="print our costliest kernels in the long cases")
    add("--compile-seconds", type=float, default=300, help="a suite's limit (%(default)s)")
    add = options["compare"]
    add("--within", metavar="PERCENT", type=float, default=2, help="the slowdown allowed (2)")
    add("--provider", choices=providers.PROVIDERS, default="jaxfused")
    add("--all", action="store_true", help="list the times that pass as well")
    options["report"]("--results", metavar="DIR", type=Path, default=DIRECTORY)
    options["report"]("--docs", metavar="DIR", type=Path, default=pages.DOCS)
    return parser


def main(argv: list[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        return arguments.function(arguments)
    except re.error as error:
        arguments.parser.error(f"--only: {error}")
    except (ValueError, FileNotFoundError) as error:
        arguments.parser.error(str(error))


if __name__ == "__main__":
    raise SystemExit(main())
