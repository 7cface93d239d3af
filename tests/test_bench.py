"""The benchmark's cases, its inputs, its check and its workers."""

import dataclasses
import functools
import pickle
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from bench import __main__ as command
from bench import checking, jax_runner, measuring, noise, providers
from bench.case import Job, Operand, fewer_rows
from bench.cases import OPS, cases_on
from bench.results import Results
from tests.frameworks import require

CASES, SMALL = cases_on("gpu"), cases_on("cpu")
SOFTMAX = CASES["softmax 32768x4096"]
HEAD = CASES["linear_cross_entropy 16384x1024x151936"]
QWEN3 = "x2048x768 8 of 128 Qwen3-30B-A3B"
CEILING = 3.03e12


def test_case_names_are_unique():
    assert len(CASES) == sum(len(list(op.cases(op))) for op in OPS)


def test_charts_and_targets_name_what_exists():
    assert {name for op in OPS for name in op.chart} <= set(CASES)
    for case in CASES.values():
        assert set(case.providers) <= set(providers.PROVIDERS)
        for target in case.targets:
            assert target.direction in case.directions
            assert target.against in ("", "best peer", *case.providers, *CASES)


def test_a_worker_reads_every_case_without_importing_a_framework():
    code = "import pickle, sys; pickle.load(sys.stdin.buffer); print(*sys.modules)"
    modules = subprocess.check_output(
        [sys.executable, "-c", code], input=pickle.dumps(CASES), cwd=Path(__file__).parent.parent
    ).split()
    assert b"bench.ops.models" in modules
    assert not {b"jax", b"torch"} & set(modules)


def test_cpu_cases_are_small_and_keep_their_rows():
    large, small = ([c for c in x.values() if c.op.suite == "rows"] for x in (CASES, SMALL))
    assert {(c.op, c.shape[c.axis]) for c in small} == {(c.op, c.shape[c.axis]) for c in large}
    assert max(case.operands["x"].nbytes for case in small) <= 2**21


@pytest.mark.parametrize(
    ("name", "microseconds"),
    [
        ("softmax 32768x4096", [177, 443]),
        ("masked_softmax 2x16x2048x2048 causal", [133, 310]),
        ("masked_softmax 2x16x2048x2048 bias", [221, 532]),
        ("add_rms_norm 32768x4096", [354, 709]),
        ("layer_norm 32768x4096", [177, 443]),
        ("rms_norm_rope 16x2048x32x128", [177, 443]),
        ("softmax 4096x32768 where", [221, 487]),
        ("cross_entropy 512x262144", [89, 266]),
        ("cross_entropy 1046x128256 where", [133, 354]),
        ("distillation_loss 883x151936 KL", [177, 443]),
        ("split_cross_entropy 4096x32768 1/8 of 262144", [89, 266]),
        ("top_k_routing 16384x256 float32 k=8", [5.5, 11.1]),
        (f"dispatch 8192{QWEN3}", [99.7, 199]),
        (f"combine 8192{QWEN3}", [99.7, 288]),
        (f"mixture_of_experts 1{QWEN3}", [24.9]),
    ],
)
def test_floors(name, microseconds):
    floors = [1e6 * CASES[name].floor_bytes(d) / CEILING for d in CASES[name].directions]
    assert floors == pytest.approx(microseconds, rel=0.01)


def results_of(job):
    arguments = jax_runner.arguments_of(job, noise.on_host)
    outputs = jax.jit(jax_runner.function_of(job))(*arguments)
    return [np.asarray(x, np.int32 if x.dtype == np.int32 else np.float32) for x in outputs]


def test_a_window_counts_only_its_visible_entries():
    case = fewer_rows(CASES["masked_softmax 2x16x2048x2048 causal window sinks"], 2048 * 2048)
    (weights,) = results_of(Job(case, "xla", "forward"))
    assert case.floor_bytes("forward") == 2 * (np.count_nonzero(weights) + weights.size)


@pytest.mark.parametrize(
    ("op", "products"),
    [("linear_cross_entropy", 3), ("linear_log_probs", 4), ("linear_distillation_loss", 5)],
)
def test_the_compiler_keeps_every_product_of_the_floor(op, products):
    """A teacher has twice the features, so its product counts as two."""
    case = next(case for case in SMALL.values() if case.op.name == op)
    job = case.op.stand_ins["floor"](case, "train")
    # XLA counts no flops for a call of cuBLAS.
    arguments = jax.device_put(jax_runner.arguments_of(job, noise.on_host), jax.devices("cpu")[0])
    floor = jax.jit(jax_runner.function_of(job)).lower(*arguments).compile()
    flops = 2 * products * np.prod(case.shape)
    assert floor.cost_analysis()["flops"] == pytest.approx(flops, rel=0.05)


def test_the_noise_is_standard_and_the_same_in_jax_and_numpy():
    operand = Operand((256, 256), "float32")
    first, second = (noise.on_host(operand, seed) for seed in (0, 1))
    index, table = jax.numpy.arange(operand.size), jax.numpy.asarray(noise.normals())
    np.testing.assert_array_equal(noise.values(operand, index, 0, table), first.ravel())
    assert (first.mean(), first.std()) == pytest.approx((0, 1), abs=0.02)
    assert np.abs(np.corrcoef(first, second) - np.eye(512)).max() < 0.35
    mask = noise.on_host(Operand((256, 256), "bool"), 0)
    assert mask[:, 0].all()
    assert mask.mean() == pytest.approx(0.8, abs=0.01)


def one_case_of_each_kind():
    """The narrowest case of each op and set of arguments. The command's test runs a model."""
    rows = sorted(
        (c for c in CASES.values() if c.op.suite == "rows"), key=lambda c: -c.shape[c.axis]
    )
    blocks = [case for case in SMALL.values() if case.op.suite in ("heads", "experts")]
    cases = [fewer_rows(case, 2**12) for case in rows] + blocks[::-1]
    kinds = {(case.op, case.only, *case.options, *case.operands): case for case in cases}
    return list(kinds.values())


@pytest.mark.parametrize("case", one_case_of_each_kind(), ids=lambda case: case.name)
def test_providers_compute_the_same_function(case):
    jobs = providers.jobs_for([case], ["jaxfused", "xla", "argmax"])
    jobs = [job for job in jobs if job.direction == case.directions[-1]]
    if case.op.implausible:
        operands, _ = jax_runner.arguments_of(jobs[0], noise.on_host)
        verdicts = [checking.of_draws(case, operands, results_of(job)) for job in jobs]
    else:
        expected = results_of(dataclasses.replace(jobs[0], provider=case.reference))
        rivals = [job for job in jobs if job.provider != case.reference]
        verdicts = [checking.verdict(job, results_of(job), expected) for job in rivals]
    assert {verdict["status"] for verdict in verdicts} == {"ok"}, verdicts


@pytest.mark.parametrize(("choose", "reason"), [(np.argmin, "kept set"), (np.argmax, "average")])
def test_the_check_of_a_sampler_sees_a_dropped_token_and_a_greedy_one(choose, reason):
    x = np.random.default_rng(0).standard_normal((64, 500))
    case = CASES["sample 64x151936 flat top-p"]
    assert reason in checking.of_draws(case, dict(x=x, key=0), [choose(x, -1)])["reason"]


def status(case, actual, expected, provider="jaxfused"):
    draw = functools.partial(noise.on_host, seed=0)
    digests = ([checking.digest(x, draw) for x in arrays] for arrays in (actual, expected))
    return checking.verdict(Job(case, provider, "train"), *digests)["status"]


@pytest.mark.parametrize("shape", [(2000, 64), (2000, 640), (2**19 + 2, 2)])
@pytest.mark.parametrize(
    ("factor", "verdict"), [(1.004, "ok"), (1.2, "wrong"), (0.0, "wrong"), (np.nan, "wrong")]
)
def test_the_check_sees_a_bad_last_row_of_small_numbers(factor, verdict, shape):
    expected = np.full(shape, 1e-6, np.float32)
    actual = expected.copy()
    actual[-1] *= factor
    assert status(SOFTMAX, [expected, actual], [expected, expected]) == verdict


@pytest.mark.parametrize(
    ("name", "rows", "verdict"),
    [
        ("top_k 64x151936 k=50", 1, "wrong"),
        ("top_k_routing 16384x256 float32 k=8", 1, "ok"),
        ("top_k_routing 16384x256 float32 k=8", 20, "wrong"),
    ],
)
def test_indices_are_exact_but_for_a_rare_routing_tie(name, rows, verdict):
    expected = np.full((16384, 8), 100_000, np.int32)
    actual = expected.copy()
    actual[:rows, 0] += 1
    assert status(CASES[name], [actual], [expected]) == verdict


@pytest.mark.parametrize(
    ("provider", "factor", "verdict"),
    [
        ("jaxfused", 1.005, "ok"),
        ("jaxfused", 1.05, "wrong"),
        ("cce", 1.05, "ok"),
        ("cce", 0, "wrong"),
    ],
)
def test_the_check_sees_one_bad_tile_of_a_gradient(provider, factor, verdict):
    expected = np.ones((16_384, 32))
    actual = np.where(np.arange(16_384)[:, None] < 64, factor, expected)
    assert status(HEAD, [actual], [expected], provider) == verdict


def test_the_check_of_a_model_sees_a_bad_loss_or_gradient():
    model = CASES["training 8x2048 Qwen3-0.6B size, a loop"]
    loss, gradient = np.array(3.0), np.ones((4, 4))
    assert status(model, [loss, 1.05 * gradient], [loss, gradient]) == "ok"
    assert status(model, [1.05 * loss, gradient], [loss, gradient]) == "wrong"
    assert status(model, [loss, np.nan * gradient], [loss, gradient]) == "wrong"


DYING_RUNNER = """
import os
import numpy as np

class Runner:
    def start(self, jobs):
        self.jobs = jobs

    def compile(self, seconds):
        if any(job.provider == "tokamax" for job in self.jobs):
            os._exit(1)

    def load(self, job):
        if (job.provider, job.direction) == ("argmax", "forward"):
            os._exit(1)
        if job.provider == "triton":
            raise ValueError("too\\nwide")
        return None if job.provider == "pallas_triton" else ({}, [np.ones(4)])

    def kernel_times(self, job):
        return [("a kernel", 2.0)]

    compile_cold = unload = check_device = lambda self: None
"""


@pytest.mark.parametrize(
    ("rival", "outcomes"),
    [
        ("argmax", ["crashed or hung", 2]),
        ("tokamax", 2 * ["its worker died before reaching it"]),
        ("triton", 2 * ["ValueError: too wide"]),
        ("pallas_triton", [2, 2]),
    ],
)
def test_a_failure_spares_the_other_providers(rival, outcomes, tmp_path, monkeypatch):
    (tmp_path / "dying_runner.py").write_text(DYING_RUNNER)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(measuring.RUNNERS, "jax", "dying_runner")
    jobs = [Job(SOFTMAX, name, d) for name in (rival, "jaxfused") for d in SOFTMAX.directions]
    got = {job.key: result for job, result in measuring.run(jobs, True, 10)}
    assert [got[job.key].get("reason") or got[job.key]["us"] for job in jobs] == [*outcomes, 2, 2]


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU runs the full sizes")
@pytest.mark.parametrize(
    ("only", "count"),
    [("^(rms_norm 32x4096$|dispatch_plan)", 6), ("tied|^ragged_dot", 9), ("decoding 1x", 3)],
)
def test_the_command_measures_and_stores(only, count, tmp_path, capsys):
    require("flax.linen")
    assert command.main(["run", "--only", only, "--output", str(tmp_path)]) == 0
    results = Results.load(tmp_path / "latest.json")
    assert [run.versions["jax"] for run in results.runs] == [jax.__version__]
    directions = [each for case in results.cases.values() for each in case.values()]
    measured = [result for by_provider in directions for result in by_provider.values()]
    assert [result["status"] for result in measured] == count * ["ok"], measured
    assert all(result["us"] > 0 for result in measured)
    assert "targets met" in capsys.readouterr().out
