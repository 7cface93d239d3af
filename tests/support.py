"""Inputs, comparisons and CUDA lowering for all the tests."""

import importlib.util
import re
import sys
import types
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxfused._dispatch.backends import BACKENDS
from jaxfused._kernels.triton.source import triton_source

ON_GPU = jax.default_backend() == "gpu"
ON_HOPPER = ON_GPU and jax.devices()[0].compute_capability == "9.0"
HAS_PALLAS_TRITON = importlib.util.find_spec("jax.experimental.pallas.triton") is not None
HAS_JAX_TRITON = importlib.util.find_spec("jax_triton") is not None
HAS_CUDA_PLUGIN = any(importlib.util.find_spec(f"jax_cuda{major}_plugin") for major in (12, 13))
# jax-triton lowers a kernel only beside JAX's CUDA plugin, though it needs no card.
HAS_TRITON = HAS_JAX_TRITON and HAS_CUDA_PLUGIN
NEEDS_STAND_IN = not (HAS_TRITON or HAS_PALLAS_TRITON)
_LOWERS_HERE = {"triton": HAS_TRITON or NEEDS_STAND_IN, "pallas_triton": HAS_PALLAS_TRITON}
# The back ends that can lower every op for a GPU, real or abstract. The first is the default.
TRITON_BACKENDS = [name for name in BACKENDS if _LOWERS_HERE.get(name)]
DEFAULT = TRITON_BACKENDS[0]
KERNEL = DEFAULT if ON_GPU else "interpret"

needs_hopper = pytest.mark.skipif(not ON_HOPPER, reason="needs thread-block clusters")
needs_jax_for_clusters = pytest.mark.skipif(
    jax.__version_info__ < (0, 11, 2), reason="the cluster kernels need JAX 0.11.2"
)

_RUNS_HERE = {
    "interpret": not ON_GPU,
    "mosaic_gpu": ON_HOPPER,
    "pallas_triton": ON_GPU and HAS_PALLAS_TRITON,
    "triton": ON_GPU and HAS_JAX_TRITON,
}
WIDE_ROW_KERNELS = [name for name in BACKENDS if _RUNS_HERE[name]]
KERNELS = [name for name in WIDE_ROW_KERNELS if name != "mosaic_gpu"]
IMPLEMENTATIONS = ["xla", *KERNELS]

# Half precision rounds once, by at most half of eps. float32 also pays for its sums.
TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 2.0**-10, "bfloat16": 2.0**-7}


def normal(shape, dtype=np.float32, seed=0, *, std=1.0):
    """A seeded NumPy array, so that making an input compiles nothing."""
    return np.asarray(std * np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


def assert_close(actual, expected, *, axis=-1, tolerance=None, slack=1, size=0.0, name=""):
    """Checks each error against the largest finite value in its own row of `expected`.

    The tolerance is `slack` times that of `actual`'s dtype, unless given. NaNs and infinities
    must be in the same places. Where terms cancel, pass their magnitude as `size`: no row
    counts as smaller than that. Integers and booleans must be equal.
    """
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape, f"{name} shape {actual.shape} != {expected.shape}"
    if not jnp.issubdtype(actual.dtype, jnp.floating):
        np.testing.assert_array_equal(actual, expected, err_msg=name)
        return
    if tolerance is None:
        tolerance = slack * TOLERANCES[actual.dtype.name]
    # Below the smallest normal number a float has no relative precision left.
    size = np.maximum(size, float(jnp.finfo(actual.dtype).tiny))
    actual, expected = np.atleast_1d(actual.astype(np.float64), expected.astype(np.float64))

    finite = np.isfinite(expected)
    np.testing.assert_array_equal(
        np.where(np.isfinite(actual), 0, actual),
        np.where(finite, 0, expected),
        err_msg=f"{name} NaNs or infinities differ",
    )
    actual, expected = np.where(finite, actual, 0), np.where(finite, expected, 0)
    row_size = np.abs(expected).max(axis=axis, keepdims=True, initial=0)
    error = np.abs(actual - expected) / np.maximum(row_size, size)
    if error.max(initial=0) > tolerance:
        at = tuple(map(int, np.unravel_index(error.argmax(), error.shape)))
        raise AssertionError(
            f"{name} error {error[at]:.3g} of the row's size is above {tolerance:.3g} "
            f"at {at}: got {actual[at]}, expected {expected[at]}"
        )


def abstract_h100():
    """A context in which JAX lowers for an H100, whether or not there is one."""
    device = jax.sharding.AbstractDevice("NVIDIA H100", None, "cuda")
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device))


def stand_in_for_jax_triton():
    """Print kernels without compiling them, on a JAX so new that it has no CUDA plugin yet."""

    def launch(kernel, operands):
        flat = [jax.ShapeDtypeStruct((r.size,), r.dtype) for r in kernel.results.values()]
        source = triton_source(kernel, operands)
        call = jax.ffi.ffi_call("triton_kernel_call_ffi", flat)
        results = call(*operands.values(), opaque=zlib.compress(source.encode()))
        return dict(zip(kernel.results, results, strict=True))

    if NEEDS_STAND_IN:
        backend = types.SimpleNamespace(run=lambda call, operands: call.run(operands, launch))
        sys.modules["jaxfused._kernels.triton.backend"] = backend


def readable(lowered, pattern=rb"jaxfused_[a-z_]+"):
    """A lowered program's text, in which the kernels that jax-triton has compressed can be read.

    Each such kernel is replaced by its first match of `pattern`, which by default is its name.
    """

    def excerpt(match):
        escaped = re.sub(r"\\([0-9A-F]{2})", r"\\x\1", match[1].replace("\\\\", "\\5C"))
        unpacked = zlib.decompress(escaped.encode().decode("unicode_escape").encode("latin-1"))
        return re.search(pattern, unpacked)[0].decode("latin-1")

    return re.sub(r'(?:opaque|backend_config) = "(x\\9C[^"]*)"', excerpt, lowered.as_text())


def kernel_names(text):
    """The distinct jaxfused kernels that lowered text names, in order of first mention."""
    # Mosaic's names sit between the escaped zeros of its bytecode, some with suffixes of its own.
    pattern = r"(?:\b|\\00)(jaxfused_\w+?)(?:_\d+|_mosaic_gpu)?\b"
    return list(dict.fromkeys(re.findall(pattern, text)))


def cuda_kernels(fn, *args):
    """The names of the jaxfused kernels in `fn`'s lowering for an H100."""
    with abstract_h100():
        return kernel_names(readable(jax.jit(fn).trace(*args).lower(lowering_platforms=("cuda",))))
