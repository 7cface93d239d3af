"""Time the loss head and the experts beside their floors and the peers that are installed.

Every result is checked first, and the file is saved after each. A CPU runs tiny sizes.
"""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

from bench import tables
from bench.arguments import Parser
from bench.products import measuring
from bench.products import tables as product_tables
from bench.products.cases import PROVIDERS, cases_on
from bench.providers import Job
from bench.results import Run

ON_A_CPU = ("floor", "jaxfused", "xla")


def _summary(run: Run) -> str:
    parts = [
        f"{caption}\n{tables.text(table)}"
        for caption, table in product_tables.times(run).values()
        if len(table) > 1
    ]
    parts += [tables.text(product_tables.back_ends(run)), tables.text(product_tables.targets(run))]
    parts.append("\n".join(" | ".join(row) for row in product_tables.problems(run)[1:]))
    return "\n\n".join(
        [*filter(None, parts), f"{tables.setting(run)}\n{product_tables.tally(run)}"]
    )


def main(argv: list[str] | None = None) -> None:
    parser = Parser("bench.products", __doc__, PROVIDERS, "products")
    parser.add_argument("--profile", action="store_true", help="print our costliest kernels")
    arguments = parser.parse_args(argv)
    if arguments.show:
        print(_summary(arguments.show))
        return
    begin = time.perf_counter()
    # In a process that ends, since JAX keeps the device memory that it once used.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        run, available = pool.submit(measuring.survey).result()
    described = run.environment
    on_gpu = described["platform"] == "gpu"

    chosen = arguments.providers or [name for name in available if on_gpu or name in ON_A_CPU]
    parser.check_providers(chosen, available)
    jobs = [
        Job(case, name, case.direction)
        for case in cases_on(described["platform"])
        for name in PROVIDERS
        if name in chosen and name in case.providers
        if not arguments.only or arguments.only.search(case.name)
    ]
    if not jobs:
        parser.error("no case matches --only and --providers")

    # Neither part of a run nor a CPU's replaces the stored whole.
    partial = not on_gpu or ((arguments.only or arguments.providers) and not arguments.update)
    path = arguments.output / f"{arguments.name or 'products' + '-partial' * bool(partial)}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    if arguments.update and path.exists():
        run = parser.reopen(path, described)
    print(f"{len(jobs)} timings on {described['card']}: {', '.join(chosen)}", flush=True)
    for job, result in measuring.run(jobs, arguments.profile):
        run.add(job, result)
        run.save(path)
    print(_summary(run))
    print(f"Wrote {path} after {time.perf_counter() - begin:.0f} s.")


if __name__ == "__main__":
    main()
