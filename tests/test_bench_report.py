"""What the benchmark makes of results: targets, files, comparisons, the estimate and the pages."""

import dataclasses

import pytest

from bench import __main__ as command
from bench import compare, estimate, measuring, pages, providers, tables, targets
from bench.case import Job, Target
from bench.cases import cases_on
from bench.results import DIRECTORY, Results, Run
from tests.test_bench import CASES, CEILING, HEAD, SOFTMAX

RUN = Run("a card", "gpu", {"jax": "0"}, "CUPTI", "2000-01-01", CEILING)
LATER = dataclasses.replace(RUN, date="2000-01-02")
ROWS = [case for case in CASES.values() if case.op.suite == "rows"]


def timed(us, **fields):
    return dict(status="ok", us=float(us), launches=1, temp_bytes=0, compile_s=1.0) | fields


def results_with(case, direction, run=RUN, **by_provider):
    results = Results()
    for provider, result in by_provider.items():
        results.add(Job(case, provider, direction), result, run)
    return results


def all_rows(ours=180, names=tuple(providers.PROVIDERS)):
    results = Results()
    for job in providers.jobs_for(ROWS, names):
        results.add(job, timed(ours if job.provider == "jaxfused" else 360), RUN)
    return results


@pytest.mark.parametrize(
    ("target", "met"),
    [
        (Target("forward", "ceiling", 0.88), True),
        (Target("forward", "ceiling", 0.89), False),
        (Target("forward", "speedup", 2, "xla"), True),
        (Target("forward", "speedup", 2.1, "xla"), False),
        (Target("forward", "speedup", 1, "best peer"), False),
        (Target("forward", "speedup", 0.9, "best peer"), True),
        (Target("forward", "speedup", 1 / 1.05, "jaxfused", provider="triton"), False),
        (Target("forward", "speedup", 1, "argmax"), None),
        (Target("forward", "time", 0.5, "xla"), True),
        (Target("forward", "time", 0.95, "torch"), False),
        (Target("forward", "time", 1.1, "softmax 1048576x128"), False),
        (Target("forward", "ms", 0.2), True),
        (Target("forward", "memory", 0.25, "xla"), True),
        (Target("forward", "memory", 0.24, "xla"), False),
        (Target("forward", "extra GiB", 0.2, "torch"), False),
        (Target("forward", "launches", 1), False),
        (Target("forward", "temporary", 1), False),
        (Target("forward", "compile", 3), True),
        (Target("train", "ceiling", 0.1), False),
    ],
    ids=str,
)
def test_targets(target, met):
    rivals = dict(xla=timed(400, temp_bytes=2**30), triton=timed(211), torch=timed(190))
    ours, wrong = timed(200, launches=2, temp_bytes=2**28), timed(1, status="wrong")
    results = results_with(SOFTMAX, "forward", jaxfused=ours, liger=wrong, **rivals)
    results.add(Job(SOFTMAX, "jaxfused", "train"), wrong, RUN)
    results.add(Job(CASES["softmax 1048576x128"], "jaxfused", "forward"), timed(100), RUN)
    outcomes = targets.outcomes(results, [dataclasses.replace(SOFTMAX, targets=(target,))])
    assert [outcome.met for outcome in outcomes] == ([] if met is None else [met])


@pytest.mark.parametrize("path", sorted(DIRECTORY.glob("*.json")), ids=lambda path: path.stem)
def test_stored_results_still_name_cases_and_keep_their_bytes(path):
    results = Results.load(path)
    assert set(results.cases) <= set(cases_on(results.platform))
    for job in providers.jobs_for(tables.measured(results, "rows"), ["xla"]):
        if "share" in (result := results.result(job.case, job.direction, "xla")):
            moved = result["share"] * result["us"] * results.runs[result["run"]].ceiling / 1e6
            assert job.case.floor_bytes(job.direction) == pytest.approx(moved, rel=0.002)


@pytest.fixture
def times(monkeypatch):
    """The times that the next runs measure. A run is cut off when there are none left."""
    times = []

    def measure(jobs, *options):
        for job in jobs:
            if not times:
                raise KeyboardInterrupt
            yield job, timed(times.pop(0))

    monkeypatch.setattr(measuring, "run", measure)
    monkeypatch.setattr(measuring, "survey", lambda: (RUN, ["jaxfused", "xla"]))
    return times


def test_a_run_that_is_cut_off_can_be_resumed_and_repeated(times, tmp_path, capsys):
    def stored():
        case = Results.load(path).cases["rms_norm 32x4096"]
        return [result["us"] for direction in case.values() for result in direction.values()]

    path = tmp_path / "new" / "other.json"
    argv = ["run", "--only", "^rms_norm 32x4096$", "--output", str(path.parent), "--name", "other"]
    times += [1, 2, 3]
    with pytest.raises(KeyboardInterrupt):
        command.main(argv)
    command.main(["show", str(path)])
    assert "2.0 / -" in capsys.readouterr().out
    times += [4]
    command.main([*argv, "--resume"])
    assert stored() == [1, 2, 3, 4]
    times += [5, 6]
    command.main([*argv, "--providers", "jaxfused"])
    assert stored() == [5, 2, 6, 4]

    Results([dataclasses.replace(RUN, card="another card")]).save(path)
    with pytest.raises(SystemExit):
        command.main(argv)
    assert "times of another card" in capsys.readouterr().err


@pytest.mark.parametrize(
    "argv", [["--only", "no such case"], ["--only", "("], ["--providers", "liger"]], ids=str
)
def test_the_command_refuses_a_selection_of_nothing(argv, times, capsys):
    with pytest.raises(SystemExit):
        command.main(["run", *argv])
    assert argv[0] in capsys.readouterr().err.splitlines()[-1]


def test_merged_results_name_their_runs(tmp_path, capsys):
    old, new = tmp_path / "old.json", tmp_path / "new.json"
    results_with(HEAD, "train", jaxfused=timed(25_000), cce=timed(46_000)).save(old)
    results_with(HEAD, "train", LATER, jaxfused=timed(23_000), floor=timed(20_000)).save(new)
    command.main(["merge", str(new), str(old)])
    merged = Results.load(old)
    dates = {
        name: merged.runs[x["run"]].date for name, x in merged.cases[HEAD.name]["train"].items()
    }
    assert dates == dict(jaxfused=LATER.date, cce=RUN.date, floor=LATER.date)
    assert [row[2:] for row in tables.targets(targets.outcomes(merged, [HEAD]))[1:]] == [
        ["Time over Floor", "1.15x", "1.12x", "missed"],
        ["Speed over best peer", "2.00x†", "1.00x", "met"],
    ]
    assert tables.time(merged, HEAD, "train", "cce") == "46.00 ms†"


@pytest.mark.parametrize(
    ("result", "within", "status", "words"),
    [
        (timed(183), "2", 0, "0 of"),
        (timed(185), "2", 1, "+2.8%"),
        (timed(185), "5", 0, "0 of"),
        (timed(90), "2", 0, "0 of"),
        (timed(90, status="wrong"), "2", 1, "Another 1 have no valid result"),
    ],
)
def test_a_comparison_fails_on_a_slower_or_wrong_result(
    result, within, status, words, tmp_path, capsys
):
    old, new = tmp_path / "old.json", tmp_path / "new.json"
    all_rows(names=["jaxfused"]).save(old)
    results_with(SOFTMAX, "train", jaxfused=result).save(new)
    assert command.main(["compare", str(old), str(new), "--within", within]) == status
    printed = capsys.readouterr().out
    assert words in printed
    assert (SOFTMAX.name in printed) == bool(status)


@pytest.mark.parametrize(
    ("timer", "us", "count"), [("CUPTI", 5, 1), ("wall clock", 5, 0), ("wall clock", 180, 1)]
)
def test_the_wall_clock_is_not_asked_about_short_kernels(timer, us, count):
    old = results_with(SOFTMAX, "train", jaxfused=timed(us))
    new = results_with(SOFTMAX, "train", dataclasses.replace(RUN, timer=timer), jaxfused=timed(200))
    assert len(compare.pairs(old, new, ROWS, "jaxfused")) == count


def test_the_estimate_follows_its_formula():
    assert estimate.all_reduce_us(0, 8) == pytest.approx(15.2)
    assert estimate.all_reduce_us(0, 64) == pytest.approx(45.2)
    assert estimate.all_reduce_us(450_000, 2) == pytest.approx(8 + 1)
    # A card has 16 times the measured logits, and exchanges 786 kB.
    row = ["262,144", "8", "8", "33", "2913 / 2913", "5793 / 5793", "1.99x / 1.99x"]
    assert row in estimate.table(all_rows())
    assert estimate.table(Results([RUN]))[1:] == []


def test_the_report_writes_both_pages_and_draws_the_charts(tmp_path):
    results = all_rows()
    results.add(Job(SOFTMAX, "liger", "train"), measuring.failed("too wide"), RUN)
    results.add(Job(SOFTMAX, "liger", "forward"), timed(170), RUN)
    results.add(Job(HEAD, "jaxfused", "train"), timed(22_000, temp_bytes=2**31), RUN)
    results.save(tmp_path / "h100.json")
    results.save(tmp_path / "latest.json")
    all_rows(198, ["jaxfused", "xla"]).save(tmp_path / "newer.json")
    page, names = tmp_path / "benchmarks.md", ("headlines", "losses", "files", "loss-head")
    page.write_text(
        "".join(f"Prose.\n<!-- bench:{n} -->\nstale\n<!-- /bench:{n} -->\n" for n in names)
    )

    command.main(["report", "--results", str(tmp_path), "--docs", str(tmp_path)])
    text, full = page.read_text(), (tmp_path / "results.md").read_text()
    assert text.count("Prose.") == len(names)
    assert "stale" not in text
    assert "latest" not in text + full
    assert "| `top_k` | 4 | - | - | 2.00x | 2.0x |" in text
    assert "| softmax 32768x4096 | forward | 180 | Liger | 170 |" in text
    assert f"| {HEAD.name} | 22.00 ms, 2.00 GiB |" in text
    assert "| `newer` |" in text
    assert "| train | liger | failed: too wide |" in full
    assert "The median change is +10.0%." in full
    for name in ("benchmark.png", "ceiling.png"):
        assert (tmp_path / name).read_bytes().startswith(b"\x89PNG")


def test_the_pages_show_the_stored_results():
    """If not, run `python -m bench report`."""
    stored, text = pages.load(DIRECTORY), (pages.DOCS / "benchmarks.md").read_text()
    assert pages.fill(text, pages.sections(stored)) == text
    assert (pages.DOCS / "results.md").read_text() == pages.full_page(stored)
