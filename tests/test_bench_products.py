"""The benchmarks of the loss head, the experts and whole models."""

import json

import jax
import numpy as np
import pytest

from bench import models, pages, results
from bench.products import __main__ as command
from bench.products import arrays, jax_functions, measuring, tables
from bench.products.cases import cases_on
from bench.providers import Job, failure
from bench.results import Run
from tests.test_bench import CEILING, ENVIRONMENT, timed

CASES = {case.name: case for case in cases_on("gpu")}
HEAD = CASES["linear_cross_entropy 16384x1024x151936"]
LONG_HEAD = CASES["linear_cross_entropy 131072x1024x151936"]
QWEN3 = "Qwen3-30B-A3B {}x2048x768 8 of 128"


def test_the_noise_is_standard_and_the_same_in_jax_and_numpy():
    first, second = (arrays.Noise((256, 256), seed, dtype="float32") for seed in (0, 1))
    in_jax = first.values(jax.numpy.arange(first.size))
    np.testing.assert_allclose(in_jax, first.on_host().ravel(), rtol=1e-6)
    assert (in_jax.mean(), in_jax.std()) == pytest.approx((0, 1), abs=0.02)
    correlations = np.corrcoef(first.on_host(), second.on_host()) - np.eye(512)
    assert np.abs(correlations).max() < 0.35


@pytest.mark.parametrize(
    ("name", "microseconds"),
    [
        (f"dispatch {QWEN3.format(8192)} forward", 99.7),
        (f"combine {QWEN3.format(8192)}", 288),
        (f"mixture_of_experts {QWEN3.format(1)} forward", 24.9),
    ],
)
def test_floors(name, microseconds):
    case = CASES[name]
    floor = Run(ENVIRONMENT, CEILING).floor(case, case.direction)
    assert floor == pytest.approx(microseconds, rel=0.01)


@pytest.mark.parametrize(("op", "products"), [("linear_cross_entropy", 3), ("linear_log_probs", 4)])
def test_the_compiler_keeps_every_product_of_the_floor(op, products):
    case = next(case for case in cases_on("cpu") if case.op == op)
    floats = {name: x.on_host() for name, x in jax_functions.float_inputs(case, "floor").items()}
    # XLA counts no flops for a call of cuBLAS.
    floats = jax.device_put(floats, jax.devices("cpu")[0])
    floor = jax.jit(jax_functions.program(case, "floor")).lower(floats, {}).compile()
    one = 2 * case.tokens * case.features * case.classes
    assert floor.cost_analysis()["flops"] == pytest.approx(products * one, rel=0.05)


@pytest.mark.parametrize(
    ("provider", "factor", "status"),
    [
        ("jaxfused", 1.005, "ok"),
        ("jaxfused", 1.05, "wrong"),
        ("cce", 1.05, "ok"),
        ("cce", 0, "wrong"),
        ("cce", np.nan, "wrong"),
    ],
)
def test_the_check_sees_one_bad_tile_of_a_gradient(provider, factor, status):
    expected = {"output": np.ones((1, 8)), "x": np.ones((16_384, 8))}
    actual = expected | {"x": np.where(np.arange(16_384)[:, None] < 64, factor, expected["x"])}
    assert measuring.verdict(Job(HEAD, provider, "train"), actual, expected)["status"] == status


def test_targets_are_judged_and_reported(tmp_path):
    run = Run(ENVIRONMENT, CEILING)
    for case, provider, result in [
        (HEAD, "floor", timed(20_000)),
        (HEAD, "jaxfused", timed(22_000, temp_bytes=2**31)),
        (HEAD, "xla", timed(30_000, temp_bytes=6 * 2**30)),
        (HEAD, "liger", timed(1000, status="wrong", reason="share of wrong rows: x 1")),
        (HEAD, "cce", failure("no such kernel")),
        (LONG_HEAD, "jaxfused", timed(198_000, temp_bytes=5 * 2**29)),
        (CASES[f"dispatch {QWEN3.format(8192)} forward"], "jaxfused", timed(105)),
        (CASES[f"ragged_dot {QWEN3.format(8192)}"], "jaxfused", timed(900)),
    ]:
        run.add(Job(case, provider, case.direction), result)
    assert [(row[2], row[4]) for row in tables.targets(run)[1:]] == [
        ("1.10x", "met"),
        ("0.33x", "missed"),
        ("1.36x", "met"),
        ("9.00x", "missed"),
        ("0.50 GiB", "met"),
        ("94.9%", "met"),
    ]
    run.save(tmp_path / "products.json")
    stored = pages.Stored.load(tmp_path)
    assert not stored.others
    row = "| 20.00 | 22.00, 2.00 GiB | 30.00, 6.00 GiB | 1.00 (wrong) | failed |"
    assert row in pages.summary_sections(stored)["loss-head"]
    assert "| cce | failed: no such kernel |" in pages.full_page(stored)


def test_the_command_measures_and_updates(tmp_path, monkeypatch):
    argv = ["--output", str(tmp_path), "--name", "run", "--providers", "jaxfused"]
    command.main([*argv, "--only", "tied|Qwen3-30B-A3B 1x"])
    before = results.stored(str(tmp_path / "run.json")).cases
    measured = [by_provider["jaxfused"] for c in before.values() for by_provider in c.values()]
    assert [result["status"] for result in measured] == ["ok", "ok"]
    assert all(result["us"] > 0 and result["implementation"] for result in measured)

    monkeypatch.setattr(measuring, "run", lambda jobs, profile: ((job, timed(7)) for job in jobs))
    command.main([*argv, "--only", "tied", "--update"])
    after = results.stored(str(tmp_path / "run.json")).cases
    assert [name.endswith("tied") for name in before if after[name] != before[name]] == [True]


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU runs the full sizes")
def test_one_model_joins_the_stored_rows_of_its_own_setup_only(tmp_path):
    path, described = tmp_path / "models.json", models.environment.describe()
    other = {"model": "another", "step": "training"}
    path.write_text(json.dumps({"environment": described, "rows": [other]}))
    models.main(["--only", "A3B training", "--output", str(tmp_path)])
    kept, added = json.loads(path.read_text())["rows"]
    assert kept == other
    assert added["fused_ms"] > 0
    elsewhere = described | {"card": "another card"}
    assert models.kept_rows(path, elsewhere) == (tmp_path / "models-partial.json", [])
