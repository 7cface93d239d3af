"""Time each op beside XLA and the peers that are installed, checking every result first.

The file is saved after every result, so a run that is cut off keeps what it has measured.
"""

import os
import time

from bench import environment, jax_runner, providers, tables, workers
from bench.arguments import Parser
from bench.case import GPU_BYTES
from bench.cases import CPU_ELEMENTS, cases_on
from bench.results import Run


def _summary(run: Run) -> str:
    platform = run.environment["platform"]
    cases = cases_on(platform)
    columns = ["jaxfused", "XLA", "Over XLA", "Target", "Result"]
    if platform == "gpu":
        columns[2:2] = ["Best peer", "Of ceiling"]
    parts = ["Microseconds, forward / train:\n" + tables.text(tables.table(run, cases, *columns))]
    for extra in (tables.misses(run, cases), tables.problems(run, cases)):
        if len(extra) > 1:
            parts.append("\n".join(" | ".join(row) for row in extra))
    parts.append(f"{tables.setting(run)}\n{tables.tally(run, cases)}")
    return "\n\n".join(parts)


def main(argv: list[str] | None = None) -> None:
    parser = Parser("bench", __doc__, providers.PROVIDERS, "gpu or cpu")
    parser.modes.add_argument(
        "--resume", action="store_true", help="add to the file what it has no valid result for"
    )
    arguments = parser.parse_args(argv)
    if arguments.show:
        print(_summary(arguments.show))
        return
    begin = time.perf_counter()
    os.environ.update(workers.ENVIRONMENT)
    described = environment.describe()
    platform = described["platform"]

    available = providers.available(platform)
    chosen = arguments.providers or available
    parser.check_providers(chosen, available)
    cases = cases_on(platform)
    if arguments.only:
        cases = [case for case in cases if arguments.only.search(case.name)]
    jobs = providers.jobs_for(cases, chosen)
    if not jobs:
        parser.error("no case matches --only and --providers")

    # Part of a run does not replace the stored whole.
    adds = arguments.resume or arguments.update
    partial = (arguments.only or arguments.providers) and not adds
    name = arguments.name or f"{platform}{'-partial' if partial else ''}"
    path = arguments.output / f"{name}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    if adds and path.exists():
        run = parser.reopen(path, described)
    else:
        nbytes = GPU_BYTES if platform == "gpu" else 4 * CPU_ELEMENTS
        run = Run(described, jax_runner.ceiling(nbytes))
    if arguments.resume:
        jobs = [job for job in jobs if not run.value(job.case, job.direction, job.provider)]
    for job in jobs:
        run.cases.setdefault(job.case.name, {})
    print(f"{len(jobs)} timings on {described['card']}: {', '.join(chosen)}", flush=True)

    # One framework after the other, because each tunes its kernels by timing them as it compiles.
    for runner, max_workers in workers.MAX_WORKERS.items():
        own = [job for job in jobs if providers.PROVIDERS[job.provider].runner == runner]
        for job, result in workers.run(f"bench.{runner}_runner", own, max_workers):
            run.add(job, result)
            run.save(path)
    print(_summary(run))
    print(f"Wrote {path} after {time.perf_counter() - begin:.0f} s.")


if __name__ == "__main__":
    main()
