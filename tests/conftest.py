"""Sets up the devices, and gives each test the back ends that this machine has.

`selection.py` says which of the resulting cases run by default.
"""

import gc
import os

import jax
import pytest

# These are read when JAX starts its devices, which importing tests.support does.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
# XLA takes seconds to tune a product, and the tests run each product only once.
_UNTUNED = "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false"
os.environ["XLA_FLAGS"] = f"{_UNTUNED} {os.environ.get('XLA_FLAGS', '')}"
jax.config.update("jax_num_cpu_devices", 8)

from tests import selection, support  # noqa: E402
from tests.ops import calls  # noqa: E402, F401  Importing it registers the oracles.
from tests.support import IMPLEMENTATIONS, KERNELS, ON_GPU, WIDE_ROW_KERNELS  # noqa: E402

support.stand_in_for_jax_triton()

if not ON_GPU:
    # Each program runs once on a few rows, so optimising it costs more than it saves.
    jax.config.update("jax_disable_most_optimizations", True)


def pytest_addoption(parser):
    parser.addoption(
        "--exhaustive",
        action="store_true",
        help="run every combination of each test's parameters, and not a covering set",
    )


@pytest.hookimpl(trylast=True)  # `-k` and `-m` go first, so that what they leave is covered.
def pytest_collection_modifyitems(config, items):
    if config.option.exhaustive:
        return
    kept = selection.chosen(items)
    config.hook.pytest_deselected(items=list(set(items) - set(kept)))
    items[:] = kept


def pytest_collection_finish():
    # Tracing makes millions of objects, and by default Python spends a quarter of the suite's
    # time searching them, and all the imported modules, for cycles.
    gc.freeze()
    gc.set_threshold(100_000, 20, 100)


def pytest_unconfigure():
    gc.unfreeze()  # Otherwise Triton reports its frozen objects as leaks.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not ON_GPU:
        pytest.skip("needs a CUDA GPU")


@pytest.fixture
def exact_products():
    """Multiply in exact float32. By default a GPU rounds float32 factors to TF32."""
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture(scope="session", params=IMPLEMENTATIONS)
def implementation(request):
    """Every back end that covers every op."""
    return request.param


@pytest.fixture(scope="session", params=KERNELS)
def kernel(request):
    """The same, without the jnp reference."""
    return request.param


@pytest.fixture(scope="session", params=["xla", *WIDE_ROW_KERNELS])
def wide_implementation(request):
    """Adds Mosaic GPU: for last axes of 8,192 or more."""
    return request.param
