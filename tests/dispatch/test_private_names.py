"""A JAX that has renamed one of the private names that jaxfused uses."""

import importlib
import pathlib
import re
import sys
import types
import warnings

import jax
import pytest

import jaxfused
from jaxfused._dispatch import backends, compat, hook, lowering, reference
from tests.dispatch.all_ops import OPS
from tests.dispatch.meshes import (
    AUTO,
    COLUMNS,
    EXPLICIT,
    ROWS,
    check_on_mesh,
    cpu_mesh,
    shard_mapped,
    sharded_inputs,
)
from tests.dispatch.programs import both_directions_on, fused_program, ran, with_gradients
from tests.support import DEFAULT, abstract_h100, normal

pytestmark = pytest.mark.internals

BY_ID = {op.id: op for op in OPS}
NORM, SOFTMAX, LOSS = BY_ID["rms_norm"], BY_ID["log_softmax"], BY_ID["linear_cross_entropy_rows"]
ROPE = BY_ID["rms_norm_rope"]  # It takes the default back end in both directions, at any size.
# Without one of these, there is another way to the same kernels.
REPLACEABLE = [
    "config._check_vma",
    "config.default_device",
    "config.eager_constant_folding",
    "config.persistent_cache_min_compile_time_secs",
    "core.extend_axis_env_nd",
    "xla_bridge.backends_are_initialized",
]
FOR_AUTO_MESHES = [
    "custom_partitioning._custom_partitioning_lowering_rule",
    "custom_partitioning._sharding_callbacks",
    "custom_partitioning.custom_partitioning",
    "sharding_impls.parse_flatten_op_sharding",
]
FOR_MIXED_CARDS = "dispatch.prim_requires_devices_during_lowering"


@pytest.fixture
def rename(monkeypatch):
    """Hide a name from jaxfused alone, since JAX would have changed its own uses of it."""

    def rename(path):
        module_name, hidden = path.split(".")

        class Renamed(types.ModuleType):
            def __getattribute__(self, name):
                if name == hidden and sys._getframe(1).f_globals["__name__"].startswith("jaxfused"):
                    raise AttributeError(name)
                return super().__getattribute__(name)

        module = importlib.import_module(f"jax._src.{module_name}")
        monkeypatch.setattr(module, "__class__", Renamed)

    monkeypatch.setattr(backends, "_warned", [])
    jax.clear_caches()
    reference._result_shapes.cache_clear()
    yield rename
    jax.clear_caches()


def test_these_tests_cover_every_private_name():
    sources = {path: path.read_text() for path in pathlib.Path(jaxfused.__path__[0]).rglob("*.py")}
    assert [path.name for path, text in sources.items() if "jax._src" in text] == ["private.py"]
    used = set(re.findall(r'private\.Name\("(.+?)"\)', "".join(sources.values())))
    assert used <= {*REPLACEABLE, *FOR_AUTO_MESHES, FOR_MIXED_CARDS}
    # If this fails, JAX has renamed one, and users of that version have lost what it gave.
    for module, name in (path.split(".") for path in used):
        assert hasattr(importlib.import_module(f"jax._src.{module}"), name)


@pytest.mark.parametrize("name", REPLACEABLE)
def test_the_kernels_stay(name, rename):
    rename(name)
    with abstract_h100():
        records = jaxfused.explain(fused_program(ROPE, None), *ROPE.inputs())
    assert ran(records) == both_directions_on(ROPE, DEFAULT)
    inputs = sharded_inputs(NORM, cpu_mesh(AUTO), ROWS)
    records = jaxfused.explain(fused_program(NORM, "interpret"), *inputs)
    assert ran(records) == both_directions_on(NORM, "interpret")


@pytest.mark.all_cases
@pytest.mark.parametrize("name", ["config._check_vma", "core.extend_axis_env_nd"])
@pytest.mark.parametrize(
    ("op", "implementation", "check_vma"),
    [(SOFTMAX, "interpret", True), (LOSS, "xla", True), (LOSS, "xla", False)],
    ids=["kernel", "reference", "unchecked"],
)
def test_split_rows_inside_shard_map_stay_right(name, op, implementation, check_vma, rename):
    rename(name)

    def call(*inputs):
        return op.fused(*inputs, axis_name="model", implementation=implementation)

    program = with_gradients(op, shard_mapped(op, call, COLUMNS, check_vma=check_vma))
    check_on_mesh(op, program, cpu_mesh(EXPLICIT), COLUMNS)


@pytest.mark.parametrize("name", FOR_AUTO_MESHES)
def test_an_auto_mesh_gets_the_reference_and_one_warning(name, rename, monkeypatch):
    rename(name)
    monkeypatch.setattr(lowering, "_gpu_obstacle", lambda *_: None)
    mesh = cpu_mesh(AUTO)
    with pytest.warns(UserWarning, match=f"without its kernel.*{name}") as caught:
        check_on_mesh(NORM, fused_program(NORM, None), mesh, ROWS)
        records = jaxfused.explain(fused_program(NORM, None), *sharded_inputs(NORM, mesh, ROWS))
    assert len(caught) == 1
    assert ran(records) == both_directions_on(NORM, "xla")


def test_a_cpu_has_no_kernel_to_lose_and_is_not_warned(rename):
    rename(FOR_AUTO_MESHES[0])
    with warnings.catch_warnings(action="error"):
        check_on_mesh(LOSS, fused_program(LOSS, None), cpu_mesh(AUTO), ROWS)


def test_mixed_cards_that_cannot_be_told_apart_get_the_reference(rename, monkeypatch):
    rename(FOR_MIXED_CARDS)
    monkeypatch.setattr(compat, "has_mixed_cards", lambda: True)
    with abstract_h100(), pytest.warns(UserWarning, match=FOR_MIXED_CARDS):
        assert ran(jaxfused.explain(jaxfused.softmax, normal((4, 24)))) == [("softmax", "xla")]


@pytest.mark.parametrize(
    ("backend", "platform", "has_devices"),
    [("gpu", "cuda", True), ("gpu", "rocm", True), ("cpu", "rocm", False), ("gpu", "tpu", False)],
)
def test_both_vendors_gpus_can_be_partitioned(backend, platform, has_devices):
    module = types.SimpleNamespace(
        axis_context=None, backend=types.SimpleNamespace(platform=backend), platforms=(platform,)
    )
    obstacle = hook.obstacle(types.SimpleNamespace(module_context=module), imagined=False)
    assert (obstacle is None) == has_devices
