"""The "triton" back end, which prints a kernel as Triton source and launches it by jax-triton."""

import functools
import hashlib
import linecache
import warnings

import jax
import jax_triton
import triton
import triton.language as tl
from triton.language.extra import libdevice

from jaxfused._kernels.call import Arrays, Call, Unusable
from jaxfused._kernels.tiles.machine import Kernel
from jaxfused._kernels.triton.source import triton_source

_IS_0_3 = jax_triton.__version_info__ < (0, 4)
# The first PTX for the cards up to each compute capability. Triton would write the newest that its
# own assembler reads, but XLA assembles it, with an older one.
_OLDEST_PTX = {90: 80, 101: 86, 103: 88, 110: 90, 120: 87, 121: 88}


def run(call: Call, operands: Arrays) -> Arrays:
    if triton.knobs.runtime.interpret:
        raise Unusable("Triton compiles nothing under TRITON_INTERPRET; unset it")
    if not hasattr(jax_triton.triton_lib.triton_kernel_call_lib, "TritonKernel"):
        raise Unusable(f"jax-triton finds no CUDA plugin for JAX {jax.__version__}")
    if _IS_0_3 and not triton.__version__.startswith("3.6."):
        raise Unusable(f"jax-triton 0.3 needs Triton 3.6, and this is {triton.__version__}")
    return call.run(operands, functools.partial(_launch, call.card.capability))


def _launch(capability: int, kernel: Kernel, operands: Arrays) -> Arrays:
    types = {name: jax.ShapeDtypeStruct(a.shape, a.dtype) for name, a in operands.items()}
    flat = [jax.ShapeDtypeStruct((r.size,), r.dtype) for r in kernel.results.values()]
    ptx = next((ptx for last, ptx in _OLDEST_PTX.items() if capability <= last), None)
    options = {"enable_fp_fusion": True, "ptx_version": ptx}
    versioned = {"out_shape": flat} if _IS_0_3 else {"out_type": flat, "backend_options": options}
    # From 0.4 on, a result that replaces an operand has no pointer of its own.
    source = triton_source(kernel, types, one_pointer=kernel.in_place and not _IS_0_3)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "input_output_aliases is deprecated")  # 0.3 has no refs.
        results = jax_triton.triton_call(
            *operands.values(),
            kernel=_jit(kernel.name, source),
            name=kernel.name,
            grid=(kernel.programs,),
            num_warps=kernel.warps,
            num_stages=kernel.stages,
            compute_capability=capability,
            input_output_aliases={0: 0} if kernel.in_place else None,
            **versioned,
        )
    return dict(zip(kernel.results, results, strict=True))


@functools.cache
def _jit(name: str, source: str) -> triton.JITFunction:
    # Triton compiles a function's text, which it looks up by file name.
    path = f"<{name}-{hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
    scope: dict[str, object] = {"__name__": __name__, "tl": tl, "libdevice": libdevice}
    exec(compile(source, path, "exec"), scope)
    return triton.jit(scope[name])
