"""Back ends that are installed but cannot work, and cards that are not what device 0 is."""

import sys
import types
import warnings
from importlib.metadata import version

import jax
import pytest

import jaxfused
from jaxfused import __main__ as self_check
from jaxfused._dispatch import backends, compat
from jaxfused._dispatch.backends import BACKENDS
from jaxfused._kernels import cards
from tests.dispatch.programs import abstract_device, ran
from tests.support import (
    DEFAULT,
    HAS_CUDA_PLUGIN,
    HAS_JAX_TRITON,
    HAS_PALLAS_TRITON,
    abstract_h100,
    needs_jax_for_clusters,
    normal,
)

pytestmark = pytest.mark.internals

X = normal((4, 24))
needs_pallas_triton = pytest.mark.skipif(not HAS_PALLAS_TRITON, reason="needs Pallas-Triton")
needs_jax_triton = pytest.mark.skipif(
    not (HAS_JAX_TRITON and (HAS_CUDA_PLUGIN or version("jax-triton") >= "0.4")),
    reason="needs jax-triton, which before 0.4 imports only beside the CUDA plugin",
)


@pytest.fixture
def spoil(monkeypatch):
    """Makes back ends fail as they lower, in a process that has not warned yet."""
    monkeypatch.setattr(backends, "_warned", [])

    def fail(call, operands):
        raise AttributeError("no such thing\nas this")

    def spoil(*names):
        for name in names:
            module = f"jaxfused._kernels.{BACKENDS[name].module}"
            monkeypatch.setitem(sys.modules, module, types.SimpleNamespace(run=fail))

    return spoil


def on_an_h100(x, **options):
    with abstract_h100():
        [record] = jaxfused.explain(lambda x: jaxfused.softmax(x, **options), x)
    return record


@needs_pallas_triton
def test_a_back_end_that_fails_gives_way_to_the_next(spoil):
    spoil("triton")
    record = on_an_h100(X)
    assert record.implementation == "pallas_triton"
    assert record.reason == "triton failed with AttributeError: no such thing"


@needs_pallas_triton
def test_a_back_end_that_is_not_installed_is_no_fault(monkeypatch):
    monkeypatch.setitem(sys.modules, "jaxfused._kernels.triton.backend", None)
    record = on_an_h100(X)
    assert record.implementation == "pallas_triton"
    assert record.reason == "the fastest that is installed"


@needs_jax_for_clusters
def test_clusters_that_fail_give_way_to_triton(spoil):
    spoil("mosaic_gpu")
    record = on_an_h100(jax.ShapeDtypeStruct((256, 32_768), "float32"))
    assert record.implementation == DEFAULT
    assert record.reason.startswith("mosaic_gpu failed")


def test_a_named_back_end_that_fails_says_why(spoil):
    spoil("triton")
    with pytest.raises(ValueError, match=r"'triton' cannot run softmax.*no such thing"):
        on_an_h100(X, implementation="triton")


def test_one_warning_a_process_says_what_to_install(spoil):
    spoil("pallas_triton", "triton")
    with pytest.warns(UserWarning, match=r"install jaxfused\[cuda13\]") as caught:
        records = [on_an_h100(x) for x in (X, X[:2])]
    assert len(caught) == 1
    assert ran(records) == [("softmax", "xla")] * 2


def test_what_would_get_no_kernel_anyway_is_quiet(spoil):
    spoil("pallas_triton", "triton")
    with warnings.catch_warnings(action="error"), jax.enable_x64():
        records = [on_an_h100(X.astype("float64")), on_an_h100(X, implementation="xla")]
        for device in (("TPU v5 lite", "tpu"), ("Tesla T4", "cuda")):
            with abstract_device(*device):
                records += jaxfused.explain(jaxfused.softmax, X)
        records += jaxfused.explain(jaxfused.softmax, jax.device_put(X, jax.devices("cpu")[0]))
    assert ran(records) == [("softmax", "xla")] * 5


def test_the_self_check_says_so_at_the_top(spoil, monkeypatch, capsys):
    spoil("pallas_triton", "triton")
    monkeypatch.setattr(self_check, "cases", lambda millions: [])
    with abstract_h100():
        self_check.main()
    assert "install jaxfused[cuda13]" in capsys.readouterr().out.splitlines()[1]


@pytest.fixture
def real_triton(monkeypatch):
    name = "jaxfused._kernels.triton.backend"
    monkeypatch.setitem(sys.modules, name, None)
    del sys.modules[name]


@needs_jax_triton
@pytest.mark.usefixtures("real_triton")
def test_tritons_interpreter_is_named(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(ValueError, match="TRITON_INTERPRET; unset it"):
        on_an_h100(X, implementation="triton")


@needs_jax_triton
@pytest.mark.usefixtures("real_triton")
def test_a_missing_cuda_plugin_is_named(monkeypatch):
    if HAS_CUDA_PLUGIN:
        monkeypatch.delattr("jaxlib.gpu_triton.TritonKernel")
    with pytest.raises(ValueError, match="no CUDA plugin"):
        on_an_h100(X, implementation="triton")


def card_of(program_devices, *local_devices):
    backend = types.SimpleNamespace(platform="gpu", local_devices=lambda: local_devices)
    axes = types.SimpleNamespace(device_assignment=program_devices)
    module = types.SimpleNamespace(backend=backend, axis_context=axes)
    return compat.target_card(types.SimpleNamespace(module_context=module))


def gpu(kind, capability, multiprocessors):
    return types.SimpleNamespace(
        device_kind=kind, compute_capability=capability, core_count=multiprocessors
    )


def test_another_vendors_card_is_no_nvidia_card():
    assert card_of(None, gpu("AMD Instinct MI300X", "gfx942", 304)) is None


def test_the_card_is_that_of_the_program():
    h100, l4 = gpu("NVIDIA H100", "9.0", 132), gpu("NVIDIA L4", "8.9", 58)
    card = card_of([l4], h100, l4)
    assert (card.capability, card.resident_programs, card.cluster_blocks) == (89, 24, 0)


def test_a_mig_slice_gets_clusters_of_its_own_size():
    name = "NVIDIA H100 80GB HBM3 MIG 1g.10gb"
    assert card_of(None, gpu(name, "9.0", 16)).cluster_blocks == 8
    assert cards.by_name(name) is None
