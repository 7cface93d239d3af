"""The "triton" back end."""

import functools
import hashlib
import linecache
from typing import Any

import jax
import jax_triton
import triton
import triton.language as tl
from triton.language.extra import libdevice

from jaxfused._kernels.call import Arrays, Call
from jaxfused._kernels.programs import limits, table
from jaxfused._kernels.tiles.machine import Kernel
from jaxfused._kernels.triton.source import triton_source

declines, discourages = limits.declines, limits.discourages

_IS_0_3 = jax_triton.__version_info__ < (0, 4)


def run(call: Call, operands: Arrays) -> Arrays:
    return table.run(call, operands, functools.partial(_launch, call.card.capability))


def _launch(capability: int, kernel: Kernel, operands: Arrays) -> Arrays:
    types = {name: jax.ShapeDtypeStruct(a.shape, a.dtype) for name, a in operands.items()}
    flat = [
        jax.ShapeDtypeStruct((result.size,), result.dtype) for result in kernel.results.values()
    ]
    versioned: dict[str, Any] = (
        {"out_shape": flat}
        if _IS_0_3
        else {"out_type": flat, "backend_options": {"enable_fp_fusion": True}}
    )
    results = jax_triton.triton_call(
        *operands.values(),
        kernel=_jit(kernel.name, triton_source(kernel, types)),
        name=kernel.name,
        grid=(kernel.programs,),
        num_warps=kernel.warps,
        num_stages=1,
        compute_capability=capability,
        **versioned,
    )
    return dict(zip(kernel.results, results, strict=True))


@functools.cache
def _jit(name: str, source: str) -> Any:
    # Triton compiles a function's text, which it looks up by file name.
    path = f"<{name}-{hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
    scope: dict[str, Any] = {"__name__": __name__, "tl": tl, "libdevice": libdevice}
    exec(compile(source, path, "exec"), scope)
    return triton.jit(scope[name])
