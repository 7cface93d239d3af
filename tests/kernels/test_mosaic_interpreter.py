"""The Mosaic kernels under Mosaic's own interpreter, which also looks for races.

It cannot run the PTX through which blocks exchange their statistics, so it runs clusters of one
block. tests/ops/test_races.py runs the larger ones on a GPU.
"""

import dataclasses
import functools
import importlib

import jax
import numpy as np
import pytest

from jaxfused._kernels import language
from jaxfused._kernels.call import Unusable
from jaxfused._kernels.mosaic_gpu import backend, tiling
from tests.kernels.planning import planned_calls
from tests.kernels.variants import VARIANTS
from tests.ops.harness import integers, oracle_of, random_cotangent
from tests.support import assert_close, needs_jax_for_clusters, normal

pytestmark = needs_jax_for_clusters

ROWS = 3
CLUSTERS = 2  # Of a sum over rows: one cluster takes two rows, and reuses its shared memory.


@pytest.fixture
def interpret(monkeypatch):
    """Runs a call on one block a row, and returns its results and whether it had a race."""
    plgpu = importlib.import_module("jax.experimental.pallas.mosaic_gpu")
    detector = importlib.import_module("jax._src.pallas.mosaic_gpu.interpret.gpu_callbacks")
    launch = importlib.import_module("jaxfused._kernels.mosaic_gpu.launch")
    # From JAX 0.12 a race raises by default, inside a callback.
    quiet = {"on_race": "warn"} if hasattr(plgpu.InterpretGPUParams, "on_race") else {}
    params = plgpu.InterpretGPUParams(detect_races=True, **quiet)

    def one_block(call):
        count = CLUSTERS if call.sums.names else call.rows
        return dataclasses.replace(tiling.in_blocks(call, 1, 2048), count=count)

    def run(call, arrays):
        assert backend.declines(call) is None
        operands = {name: arrays[name].reshape(a.shape) for name, a in call.operands.items()}
        # The interpreter works through host callbacks.
        with jax.default_device(jax.devices("cpu")[0]):
            results = jax.device_get(jax.jit(functools.partial(backend.run, call))(operands))
        results = {name: results[name].reshape(a.shape) for name, a in call.results.items()}
        return results, detector.get_races().races_found

    monkeypatch.setattr(launch, "launch", functools.partial(launch.launch, interpret=params))
    monkeypatch.setattr(tiling, "for_call", one_block)
    return run


def run_both_directions(interpret, variant, dtype, width):
    """Checks values and gradients, and returns whether either direction had a race."""
    shape = (1, ROWS, width)
    op, arguments = VARIANTS[variant](normal(shape, dtype, std=2))
    forward, backward = planned_calls(variant, dtype, shape)
    [expected], gradients_for = oracle_of(op)(**arguments)
    dy = random_cotangent(shape)

    outputs, forward_raced = interpret(forward, arguments)
    assert_close(outputs["y"], expected.value, size=expected.size)
    gradients, backward_raced = interpret(backward, arguments | outputs | {"dy": dy.astype(dtype)})
    for name, want in gradients_for(dy).items():
        gradient = gradients[f"d{name}"].reshape(want.value.shape)
        assert_close(gradient, want.value, axis=want.axis, size=want.size, slack=2, name=name)
    return forward_raced or backward_raced


@pytest.mark.parametrize(
    ("variant", "dtype", "width"),
    [
        ("softmax", "float32", 8192 + 64),
        ("log_softmax", "bfloat16", 8192),
        ("rms_norm", "bfloat16", 8192 + 64),
        ("layer_norm", "float32", 8192),
    ],
)
def test_one_block_is_right_and_has_no_race(variant, dtype, width, interpret):
    assert not run_both_directions(interpret, variant, dtype, width)


def test_two_rows_in_one_block(interpret):
    shape = (1, ROWS, 8192 + 64)
    op, arguments = VARIANTS["jensen_shannon"](normal(shape, "bfloat16", std=2))
    arguments["teacher_logits"][0, 0] = arguments["logits"][0, 0]
    forward, _ = planned_calls("jensen_shannon", "bfloat16", shape)
    [expected], _ = oracle_of(op)(**arguments)
    results, raced = interpret(forward, arguments)
    assert_close(results["loss"][..., 0], expected.value)
    assert results["loss"][0, 0] == 0
    assert not raced


def with_body(body, dtype="float32"):
    call, _ = planned_calls("softmax", dtype, (1, ROWS, 8192))
    return dataclasses.replace(call, kernels=dataclasses.replace(call.kernels, cluster_body=body))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_exp_sums_takes_any_function_of_a_chunk(dtype, interpret):
    def body(tile, **options):
        def logits(chunk):
            return 2.1 * chunk.load("x", -np.inf)

        peak, total = tile.exp_sums(logits)
        tile.store(lambda chunk: {"y": tile.exp(tile.recall(logits, chunk) - peak) / total})

    x = normal((1, ROWS, 8192), dtype)
    results, _ = interpret(with_body(body, dtype), {"x": x})
    masses = np.exp(2.1 * x.astype(np.float64))
    assert_close(results["y"], masses / masses.sum(-1, keepdims=True))


def loads_after_masking(tile, **options):
    tile.exp_sums(language.MaskedOperand("x", where="x"))
    tile.store(lambda chunk: {"y": chunk.load("x")})


def loads_after_storing(tile, **options):
    tile.sums(lambda chunk: [chunk.load("x")])
    tile.store(lambda chunk: {"y": 2 * chunk.load("x")})
    tile.sums(lambda chunk: [chunk.load("x")])


@pytest.mark.parametrize("body", [loads_after_masking, loads_after_storing])
def test_an_operand_that_was_overwritten_is_refused(body, interpret):
    with pytest.raises(Unusable, match="loads x after"):
        interpret(with_body(body), {"x": normal((1, ROWS, 8192))})


def test_the_detector_notices_a_missing_fence(interpret, monkeypatch):
    monkeypatch.setattr("jax.experimental.pallas.mosaic_gpu.commit_smem", lambda: None)
    assert run_both_directions(interpret, "softmax", "bfloat16", 8192)


@pytest.mark.parametrize("width", [8192 + 8, 8192 + 3, 3 * 4096 + 1])
def test_blocks_count_each_column_once_and_store_it(width, monkeypatch):
    """Without their exchange, three blocks each add the sum of their own columns to those."""
    plgpu = importlib.import_module("jax.experimental.pallas.mosaic_gpu")
    launch = importlib.import_module("jaxfused._kernels.mosaic_gpu.launch")
    monkeypatch.setattr(launch, "Exchange", lambda *refs: lambda _, sums: [[s] for s in sums])
    monkeypatch.setattr(tiling, "_blocks", lambda call: 3)

    def body(tile, **options):
        [own] = tile.sums(lambda chunk: [chunk.load("x")])
        tile.store(lambda chunk: {"y": chunk.load("x") + own})

    x = integers((8, width), 1, 100).astype(np.float32)  # Rows start at every offset.
    call, _ = planned_calls("softmax", "float32", (1, *x.shape))
    call = dataclasses.replace(call, kernels=dataclasses.replace(call.kernels, cluster_body=body))
    with jax.default_device(jax.devices("cpu")[0]):
        results = launch.launch(call, {"x": x}, tiling.for_call(call), plgpu.InterpretGPUParams())
    for row, sums in zip(x, np.reshape(results["y"], x.shape) - x, strict=True):
        assert np.unique(sums).sum() == row.sum()
