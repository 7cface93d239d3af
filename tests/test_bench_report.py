"""What the benchmark makes of stored runs: comparisons, the estimate and the pages."""

import json

import pytest

from bench import compare, estimate, pages, providers, report, results, tables
from bench.cases import gpu_cases
from bench.providers import Job
from bench.results import Run
from tests.test_bench import CASES, CEILING, ENVIRONMENT, SOFTMAX, timed
from tests.test_bench_products import HEAD


def whole_run(ours=180, names=tuple(providers.PROVIDERS)):
    run = Run(ENVIRONMENT, CEILING)
    for job in providers.jobs_for(gpu_cases(), list(names)):
        run.add(job, timed(ours if job.provider == "jaxfused" else 360, implementation="triton"))
    return run


def save_models(path):
    row = dict(model="GPT", step="train", plain_ms=3, fused_ms=2, target="1.15x", met=True)
    rows = [row | dict(plain_temp_gib=8, fused_temp_gib=6)]
    path.write_text(json.dumps({"environment": ENVIRONMENT, "rows": rows}))


@pytest.mark.parametrize(
    ("result", "within", "status", "words"),
    [
        (timed(183), "2", 0, "0 of"),
        (timed(185), "2", 1, "+2.8%"),
        (timed(185), "5", 0, "0 of"),
        (timed(90), "2", 0, "0 of"),
        (timed(90, status="wrong"), "2", 1, "Another 1 have no valid result"),
        ({}, "2", 1, "Another 1 have no valid result"),
    ],
)
def test_a_comparison_fails_on_a_slower_or_missing_time(
    result, within, status, words, tmp_path, capsys
):
    old, new = tmp_path / "old.json", tmp_path / "new.json"
    run = whole_run(names=["jaxfused"])
    run.save(old)
    run.add(Job(SOFTMAX, "jaxfused", "train"), result)
    run.save(new)
    assert compare.main([str(old), str(new), "--within", within]) == status
    printed = capsys.readouterr().out
    assert words in printed
    assert (SOFTMAX.name in printed) == bool(status)


def test_the_wall_clock_is_not_asked_about_short_kernels():
    old, new = whole_run(names=["jaxfused"]), whole_run(names=["jaxfused"])
    old.add(Job(SOFTMAX, "jaxfused", "train"), {"status": "ok", "us": 5.0})
    profiled = compare.pairs(old, new)
    new.environment = new.environment | {"timer": "wall clock"}
    resolved = compare.pairs(old, new)
    left_out = [pair for pair in profiled if pair not in resolved]
    assert (SOFTMAX, "train") in [(pair.case, pair.direction) for pair in left_out]
    assert all(pair.old < compare.SHORTEST_BY_WALL_CLOCK for pair in left_out)


def test_the_estimate_follows_its_formula():
    assert estimate.all_reduce_us(0, 8) == pytest.approx(15.2)
    assert estimate.all_reduce_us(0, 64) == pytest.approx(45.2)
    assert estimate.all_reduce_us(450_000, 2) == pytest.approx(8 + 1)
    # A card has 16 times the measured logits, and exchanges 786 kB.
    row = ["262,144", "8", "8", "33", "2913 / 2913", "5793 / 5793", "1.99x / 1.99x"]
    assert row in estimate.table(whole_run())
    assert estimate.table(Run(ENVIRONMENT, CEILING))[1:] == []


def test_the_report_writes_both_pages_and_draws_the_charts(tmp_path):
    run = whole_run()
    run.add(Job(SOFTMAX, "liger", "train"), providers.failure(ValueError("too\nwide")))
    run.add(Job(SOFTMAX, "liger", "forward"), timed(170))
    run.save(tmp_path / "gpu.json")
    run.save(tmp_path / "gpu-partial.json")
    whole_run(198, ["jaxfused", "xla"]).save(tmp_path / "newer.json")
    save_models(tmp_path / "models.json")
    page = tmp_path / "benchmarks.md"
    names = ("headlines", "losses", "runs", "models")
    page.write_text(
        "".join(f"Prose.\n<!-- bench:{n} -->\nstale\n<!-- /bench:{n} -->\n" for n in names)
    )

    report.main(["--results", str(tmp_path), "--docs", str(tmp_path)])
    text, full = page.read_text(), (tmp_path / "README.md").read_text()
    assert text.count("Prose.") == len(names)
    assert "stale" not in text
    assert "partial" not in text + full
    assert "| `top_k` | 4 | - | - | 2.00x | 2.0x |" in text
    assert "| softmax 32768x4096 | 180 against 170 (liger) | - |" in text
    assert "| `newer` | a card | 0 | triton |" in text
    assert "| GPT | train | 3.00 | 2.00 | 1.50x | 8.00 | 6.00 | 1.15x | met |" in text
    assert "| softmax 32768x4096 | 180 / 180 | 360 / 360 | 170 liger / 360 torch | 98% /" in full
    assert "| liger | train | failed: ValueError: too wide |" in full
    assert "The median change is +10.0%." in full
    for name in ("benchmark.png", "ceiling.png"):
        assert (tmp_path / name).read_bytes().startswith(b"\x89PNG")


def test_further_runs_have_sections_of_their_own(tmp_path):
    whole_run().save(tmp_path / "gpu.json")
    few, head = Run(ENVIRONMENT, CEILING), Run(ENVIRONMENT, CEILING)
    for direction in ("forward", "train"):
        few.add(Job(SOFTMAX, "jaxfused", direction), timed(180, implementation="triton"))
    few.save(tmp_path / "few.json")
    head.add(Job(HEAD, "floor", HEAD.direction), timed(21_000))
    head.add(Job(HEAD, "xla", HEAD.direction), providers.failure("out of memory"))
    head.save(tmp_path / "head.json")
    save_models(tmp_path / "models-newer.json")

    sections = pages.full_page(pages.Stored.load(tmp_path)).split("\n## Run ")[1:]
    by_name = dict(section.split("\n", 1) for section in sections)
    assert by_name.keys() == {"few", "head", "models-newer"}
    assert f"| {HEAD.name} | 21.00 |" in by_name["head"]
    assert "failed: out of memory" in by_name["head"]
    assert "| GPT | train | 3.00 | 2.00 | 1.50x |" in by_name["models-newer"]
    assert "0 of 2 times" in by_name["few"]
    assert "no valid result" not in by_name["few"]


def test_the_pages_show_the_stored_results():
    """If not, run `python -m bench.report`."""
    stored = pages.Stored.load(results.DIRECTORY)
    text = (report.DOCS / "benchmarks.md").read_text()
    assert report.fill(text, pages.summary_sections(stored)) == text
    assert (results.DIRECTORY / "README.md").read_text() == pages.full_page(stored)


def test_a_run_that_was_cut_short_still_has_its_pages():
    run = Run(ENVIRONMENT, CEILING, {name: {} for name in CASES})
    run.add(Job(SOFTMAX, "xla", "forward"), timed(187))
    _, *rows = tables.table(run, gpu_cases(), "XLA", "Over XLA", "Result")
    assert [SOFTMAX.name, "187 / -", "-", "-"] in rows
    stored = pages.Stored(run, None, None, {"other": run})
    assert pages.summary_sections(stored)["losses"] == "None."
    assert "187 / -" in pages.full_page(stored)
