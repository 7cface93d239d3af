"""Stored runs as Markdown: the parts of docs/benchmarks.md, and the page of full tables."""

import dataclasses
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from bench import compare, estimate, tables
from bench.case import Case
from bench.cases import cpu_cases, gpu_cases
from bench.ops import OPS
from bench.products import tables as product_tables
from bench.results import Run

SPEED = ("jaxfused", "XLA", "Best peer", "Of ceiling", "Over XLA", "Target", "Result", "Back end")
COSTS = ("Compile seconds", "Launches", "XLA launches", "Temporary MiB", "XLA temporary MiB")
# How much slower than gpu.json another run on its card may be.
RUNS_AGREE_PERCENT = 5

PREFACE = """\
# Benchmark results

`python -m bench.report` writes this page from the JSON files beside it. Cells read
**forward / train**, in microseconds. Passes are the full-size reads and writes, forward + backward,
that an op cannot do without. [Benchmarks](../../docs/benchmarks.md) has the method."""


@dataclasses.dataclass
class Stored:
    """A folder of results. The dictionaries hold the further GPU runs of each kind, by name."""

    gpu: Run | None
    cpu: Run | None
    models: dict[str, Any] | None
    others: dict[str, Run]
    products: Run | None = None
    other_products: dict[str, Run] = dataclasses.field(default_factory=dict)
    other_models: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)

    @classmethod
    def load(cls, directory: Path) -> "Stored":
        paths = (path for path in directory.glob("*.json") if not path.stem.endswith("-partial"))
        files = {path.stem: json.loads(path.read_text()) for path in sorted(paths)}
        runs = {name: Run(**fields) for name, fields in files.items() if "cases" in fields}
        gpu, cpu = runs.pop("gpu", None), runs.pop("cpu", None)
        row_cases = {case.name for case in gpu_cases()}
        products, models = runs.pop("products", None), files.pop("models", None)
        further = {name: run for name, run in runs.items() if run.environment["platform"] == "gpu"}
        others = {name: run for name, run in further.items() if row_cases & set(run.cases)}
        other_products = {name: run for name, run in further.items() if name not in others}
        other_models = {name: fields for name, fields in files.items() if "rows" in fields}
        return cls(gpu, cpu, models, others, products, other_products, other_models)


def _show(table: tables.Table) -> str:
    return tables.markdown(table) if len(table) > 1 else "None."


def summary_sections(stored: Stored) -> dict[str, str]:
    """By the name of their marker in docs/benchmarks.md."""
    sections, cases = {}, gpu_cases()
    if run := stored.gpu:
        sections["environment"] = f"{tables.setting(run)}\n{tables.tally(run, cases)}"
        sections["headlines"] = _show(tables.headlines(run, cases))
        sections["losses"] = _show(tables.losses(run, cases))
        sections["runs"] = _show(tables.runs({"gpu": run} | stored.others, cases))
    if stored.models:
        sections["models"] = _show(tables.models(stored.models["rows"]))
    if run := stored.products:
        sections["products"] = f"{tables.setting(run)}\n{product_tables.tally(run)}"
        sections |= {name: _show(table) for name, (_, table) in product_tables.times(run).items()}
        header, *rows = product_tables.targets(run)
        sections["product-misses"] = _show([header, *(row for row in rows if row[-1] != "met")])
    return sections


def _gpu(run: Run) -> Iterator[str]:
    cases = gpu_cases()

    def where(keep: Callable[[Case], object], *columns: str) -> str:
        return _show(tables.table(run, list(filter(keep, cases)), *columns))

    def ran(provider: str) -> Callable[[Case], object]:
        return lambda case: run.result(case, "forward", provider)

    yield f"{tables.setting(run)}\n{tables.tally(run, cases)}"
    for op in OPS:
        if own := [case for case in cases if case.op is op and case.name in run.cases]:
            yield from (f"## {op.name}", op.note, _show(tables.table(run, own, *SPEED)))
    yield from ("## Several cards", estimate.FORMULA, _show(estimate.table(run)))
    yield from ("## Missed targets", _show(tables.misses(run, cases)))
    yield from ("## Failed or wrong results", _show(tables.problems(run, cases)))
    yield from ("## Peers", _show(tables.peers(run, cases)))
    yield from ("## Repeated argmax", where(ran("argmax"), "jaxfused", "XLA", "argmax"))
    yield "## Back ends"
    yield where(ran("triton"), "Back end", "jaxfused", "pallas_triton", "triton")
    yield from ("## Compile time, launches and memory", where(lambda case: case.cold, *COSTS))


def _product_times(title: str, run: Run) -> Iterator[str]:
    yield from (f"## {title}", tables.setting(run))
    for caption, table in product_tables.times(run).values():
        if len(table) > 1:
            yield from (caption, tables.markdown(table))


def _models(title: str, models: dict[str, Any]) -> Iterator[str]:
    yield from (f"## {title}", tables.conditions(models["environment"]))
    yield _show(tables.models(models["rows"]))


def _products(run: Run) -> Iterator[str]:
    yield from _product_times("The loss head and the experts", run)
    yield from ("### Targets", product_tables.tally(run), _show(product_tables.targets(run)))
    yield from ("### By back end", _show(product_tables.back_ends(run)))
    yield from ("### Skipped, failed or wrong", _show(product_tables.problems(run)))


def _other(name: str, run: Run, main: Run | None) -> Iterator[str]:
    cases = gpu_cases()
    yield from (f"## Run {name}", f"{tables.setting(run)}\n{tables.tally(run, cases)}")
    if main and main.environment["card"] == run.environment["card"]:
        compared = [pair for pair in compare.pairs(main, run) if pair.case.name in run.cases]
        yield f"Against `gpu.json`: {compare.summary(compared, RUNS_AGREE_PERCENT)}"
        if slower := [pair for pair in compared if pair.is_slower(RUNS_AGREE_PERCENT)]:
            yield _show(compare.table(main, run, slower))
    yield _show(tables.table(run, cases, "jaxfused", "XLA", "Of ceiling", "Over XLA", "Back end"))
    if len(problems := tables.problems(run, cases)) > 1:
        yield _show(problems)


def full_page(stored: Stored) -> str:
    parts = [PREFACE]
    if stored.gpu:
        parts += _gpu(stored.gpu)
    if stored.products:
        parts += _products(stored.products)
    if stored.models:
        parts += _models("Whole models", stored.models)
    for name, models in stored.other_models.items():
        parts += _models(f"Run {name}", models)
    for name, run in stored.other_products.items():
        parts += _product_times(f"Run {name}", run)
        if len(problems := product_tables.problems(run)) > 1:
            parts.append(_show(problems))
    for name, run in stored.others.items():
        parts += _other(name, run, stored.gpu)
    if run := stored.cpu:
        cases = cpu_cases()
        parts += ["## CPU", f"{tables.conditions(run.environment)}\n{tables.tally(run, cases)}"]
        parts += [_show(tables.table(run, cases, "jaxfused", "XLA", "Over XLA", "Result"))]
    return "\n\n".join(parts) + "\n"
