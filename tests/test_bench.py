"""The benchmark's harness: its cases, its check, its workers and what it reports."""

import dataclasses
import pickle
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from bench import __main__ as command
from bench import (
    checking,
    jax_expressions,
    providers,
    results,
    targets,
    workers,
)
from bench.case import Target
from bench.cases import cases_on, cpu_cases, gpu_cases
from bench.ops import OPS
from bench.providers import Job
from bench.results import Run

CASES = {case.name: case for case in gpu_cases()}
SOFTMAX = CASES["softmax 32768x4096"]
ENVIRONMENT = {"card": "a card", "platform": "gpu", "versions": {"jax": "0"}, "date": "2000-01-01"}
CEILING = 3.03e12


def timed(us, **fields):
    return dict(status="ok", us=float(us), launches=1, temp_bytes=0, compile_s=1.0) | fields


def test_case_names_are_unique():
    assert len(CASES) == len(gpu_cases())


@pytest.mark.parametrize("name", ["gpu", "cpu"])
def test_stored_results_still_name_cases_and_keep_their_bytes(name):
    run = results.stored(name)
    cases = {case.name: case for case in cases_on(name)}
    for case in map(cases.__getitem__, run.cases):
        for direction in case.directions:
            if time := run.value(case, direction, "xla"):
                share = run.value(case, direction, "xla", "share")
                assert run.floor(case, direction) == pytest.approx(share * time, rel=0.002)


def test_the_chart_names_cases_that_exist():
    assert {name for op in OPS for name in op.chart} <= set(CASES)


def test_a_worker_reads_every_case_without_importing_a_framework():
    code = "import pickle, sys; pickle.load(sys.stdin.buffer); print(*sys.modules)"
    modules = subprocess.check_output(
        [sys.executable, "-c", code], input=pickle.dumps(CASES), cwd=Path(__file__).parent.parent
    ).split()
    assert b"bench.ops.softmax" in modules
    assert not {b"jax", b"torch"} & set(modules)


def test_cpu_cases_are_small_and_keep_their_rows():
    def rows(cases):
        return {(case.op, case.shape[case.axis]) for case in cases}

    assert rows(cpu_cases()) == rows(gpu_cases())
    assert max(case.operands["x"].nbytes for case in cpu_cases()) <= 2**21


@pytest.mark.parametrize(
    ("name", "forward", "train"),
    [
        ("softmax 32768x4096", 177, 443),
        ("masked_softmax 2x16x2048x2048 causal", 133, 310),
        ("masked_softmax 2x16x2048x2048 bias", 221, 532),
        ("add_rms_norm 32768x4096", 354, 709),
        ("layer_norm 32768x4096", 177, 443),
        ("rms_norm_rope 16x2048x32x128", 177, 443),
        ("softmax 4096x32768 where", 221, 487),
        ("cross_entropy 512x262144", 89, 266),
        ("cross_entropy 1046x128256 where", 133, 354),
        ("split_cross_entropy 4096x32768 1/8 of 262144", 89, 266),
        ("top_k_routing 16384x256 float32 k=8", 5.5, 11.1),
    ],
)
def test_floors(name, forward, train):
    floors = [Run(ENVIRONMENT, CEILING).floor(CASES[name], d) for d in ("forward", "train")]
    assert floors == pytest.approx([forward, train], rel=0.01)


def test_a_window_counts_only_its_visible_entries():
    case = CASES["masked_softmax 2x16x2048x2048 causal window sinks"].shrunk(2048 * 2048)
    operands = {name: operand.on_host(0) for name, operand in case.operands.items()}
    (weights,) = jax.jit(jax_expressions.forward(case, "xla"))(operands)
    assert case.floor_bytes("forward") == 2 * (np.count_nonzero(weights) + weights.size)


def one_case_of_each_kind():
    """The narrowest case of each op and set of arguments."""
    widest_first = sorted(gpu_cases(), key=lambda case: -case.shape[case.axis])
    kinds = {(case.op, *case.options, *case.operands): case.shrunk(2**12) for case in widest_first}
    return list(kinds.values())


@pytest.mark.parametrize("case", one_case_of_each_kind(), ids=lambda case: case.name)
def test_providers_compute_the_same_function(case):
    def draw(operand, seed):
        return operand.on_host(seed).astype(jax.numpy.dtype(operand.dtype))

    arguments = [{name: draw(x, seed) for seed, (name, x) in enumerate(case.operands.items())}]
    build = jax_expressions.forward
    if case.cotangents:
        arguments.append(tuple(draw(x, seed) for seed, x in enumerate(case.cotangents, 10)))
        build = jax_expressions.train
    rivals = [job.provider for job in providers.jobs_for([case], ["xla", "argmax"])]
    ours = jax.jit(build(case, "jaxfused"))(*arguments)
    for rival in set(rivals):
        theirs = jax.jit(build(case, rival))(*arguments)
        if case.op.implausible:
            assert checking.of_draws(case, *arguments, ours) == {"status": "ok"}
            assert checking.of_draws(case, *arguments, theirs) == {"status": "ok"}
        else:
            assert verdict(case, ours[: len(theirs)], theirs)["status"] == "ok"


@pytest.mark.parametrize(("choose", "reason"), [(np.argmin, "kept set"), (np.argmax, "average")])
def test_the_check_of_a_sampler_sees_a_dropped_token_and_a_greedy_one(choose, reason):
    x = np.random.default_rng(0).standard_normal((64, 500))
    case = CASES["sample 64x151936 flat top-p"]
    assert reason in checking.of_draws(case, dict(x=x, key=0), [choose(x, -1)])["reason"]


def verdict(case, actual, expected):
    comparisons = [
        checking.compare(
            np.asarray(a, np.float32),
            np.asarray(b, np.float32),
            case.axis,
            checking.tolerance(case, b.dtype != np.int32),
        )
        for a, b in zip(actual, expected, strict=True)
    ]
    return checking.verdict(case, comparisons)


@pytest.mark.parametrize(
    ("factor", "status"), [(1.004, "ok"), (1.2, "wrong"), (0.0, "wrong"), (np.nan, "wrong")]
)
def test_the_check_sees_one_bad_row_of_small_numbers(factor, status):
    expected = np.full((2000, 64), 1e-6, np.float32)
    actual = expected.copy()
    actual[-1] *= factor
    assert verdict(SOFTMAX, [expected, actual], [expected, expected])["status"] == status


@pytest.mark.parametrize(
    ("name", "rows", "status"),
    [
        ("top_k 64x151936 k=50", 1, "wrong"),
        ("top_k_routing 16384x256 float32 k=8", 1, "ok"),
        ("top_k_routing 16384x256 float32 k=8", 20, "wrong"),
    ],
)
def test_indices_are_exact_but_for_a_rare_routing_tie(name, rows, status):
    expected = np.full((16384, 8), 100_000, np.int32)
    actual = expected.copy()
    actual[:rows, 0] += 1
    assert verdict(CASES[name], [actual], [expected])["status"] == status


@pytest.mark.parametrize(
    ("target", "met"),
    [
        (Target("forward", "ceiling", 0.88), True),
        (Target("forward", "ceiling", 0.89), False),
        (Target("forward", "speedup", 2), True),
        (Target("forward", "speedup", 2.1), False),
        (Target("forward", "speedup", 1, "best peer"), False),
        (Target("forward", "speedup", 0.9, "best peer"), True),
        (Target("forward", "speedup", 1 / 1.05, "pallas_triton"), False),
        (Target("forward", "speedup", 1, "argmax"), None),
        (Target("forward", "launches", 1), False),
        (Target("forward", "temporary", 1), False),
        (Target("forward", "compile", 3), True),
        (Target("train", "ceiling", 0.1), False),
    ],
    ids=str,
)
def test_targets(target, met):
    run = Run(ENVIRONMENT, CEILING)
    for provider, result in {
        "jaxfused": timed(200, launches=2, temp_bytes=2**28),
        "xla": timed(400),
        "pallas_triton": {"status": "same"},
        "triton": timed(211),
        "torch": timed(190),
        "liger": timed(1, status="wrong"),
    }.items():
        run.add(Job(SOFTMAX, provider, "forward"), result)
    run.add(Job(SOFTMAX, "jaxfused", "train"), timed(1, status="wrong"))
    outcomes = targets.outcomes(run, dataclasses.replace(SOFTMAX, targets=(target,)))
    assert [outcome.met for outcome in outcomes] == ([] if met is None else [met])


@pytest.fixture
def runner_module(tmp_path, monkeypatch):
    """A `Runner` whose process dies on some jobs, as it would after a kernel's fault."""
    (tmp_path / "dying_runner.py").write_text("""
import os

class Runner:
    def __init__(self, jobs):
        self.jobs = jobs

    def start(self):
        pass

    def prepare(self):
        for job in self.jobs:
            if job.provider == "liger":
                os._exit(1)
            yield

    def measure(self, job):
        if job.key[1:] == ("argmax", "forward"):
            os._exit(1)
        return {"status": "ok"}
""")
    monkeypatch.syspath_prepend(tmp_path)
    return "dying_runner"


@pytest.mark.parametrize(
    ("dying", "statuses"), [("argmax", ["failed", "ok"]), ("liger", ["failed", "failed"])]
)
def test_a_crash_spares_the_other_providers(runner_module, dying, statuses):
    jobs = [Job(SOFTMAX, name, d) for name in (dying, "jaxfused") for d in SOFTMAX.directions]
    got = {job.key: result["status"] for job, result in workers.run(runner_module, jobs, 1)}
    assert [got[job.key] for job in jobs] == [*statuses, "ok", "ok"]


def test_the_command_measures_and_stores(tmp_path, capsys):
    only = ["--only", "^(rms_norm 32x4096$|dispatch_plan)", "--providers", "xla", "jaxfused"]
    command.main([*only, "--output", str(tmp_path)])
    (path,) = tmp_path.iterdir()
    assert path.name == f"{jax.default_backend()}-partial.json"
    run = Run.load(path)
    assert run.environment["versions"]["jax"] == jax.__version__
    assert run.environment["timer"]
    measured = [result for case in run.cases.values() for result in case.values()]
    assert len(measured) == 3
    for result in measured:
        assert result["xla"]["status"] == result["jaxfused"]["status"] == "ok"
        assert result["jaxfused"]["us"] > 0
        assert result["jaxfused"]["implementation"]
    assert "rms_norm 32x4096" in capsys.readouterr().out


def test_a_named_run_that_is_cut_off_can_be_resumed_and_updated(tmp_path, monkeypatch, capsys):
    times = []

    def measure(runner_module, jobs, max_workers):
        for job in jobs:
            if not times:
                raise KeyboardInterrupt
            yield job, timed(times.pop(0))

    def stored():
        case = Run.load(path).cases["rms_norm 32x4096"]
        return sorted(result["us"] for direction in case.values() for result in direction.values())

    monkeypatch.setattr(workers, "run", measure)
    monkeypatch.setattr(command.jax_runner, "ceiling", lambda nbytes: CEILING)
    path = tmp_path / "new" / "other.json"
    argv = ["--only", "^rms_norm 32x4096$", "--output", str(path.parent), "--name", "other"]
    argv += ["--providers", "jaxfused"]
    times += [1, 2, 3]
    with pytest.raises(KeyboardInterrupt):
        command.main([*argv, "xla"])
    assert stored() == [1, 2, 3]
    command.main(["--show", str(path)])
    assert "3.0 / -" in capsys.readouterr().out
    times += [4]
    command.main([*argv, "xla", "--resume"])
    assert stored() == [1, 2, 3, 4]
    times += [5, 6]
    command.main([*argv, "--update"])
    assert stored() == [1, 2, 5, 6]

    Run(ENVIRONMENT, CEILING).save(path)
    with pytest.raises(SystemExit):
        command.main([*argv, "--update"])
    assert "another setup (a card" in capsys.readouterr().err


@pytest.mark.parametrize(
    "argv",
    [["--only", "no such case"], ["--only", "("], ["--providers", "nobody"], ["--show", "models"]],
    ids=str,
)
def test_the_command_refuses_a_selection_of_nothing(argv, capsys):
    with pytest.raises(SystemExit):
        command.main(argv)
    assert argv[0] in capsys.readouterr().err.splitlines()[-1]
