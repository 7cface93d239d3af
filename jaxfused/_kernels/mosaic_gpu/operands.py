"""Two ways to treat an operand of a row kernel that Mosaic GPU has no word for."""

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxfused._kernels.mosaic_gpu import assembly
from jaxfused._kernels.mosaic_gpu.assembly import Memory

_PREFETCH = """
    .reg .pred first;
    .reg .u32 thread;
    mov.u32 thread, %tid.x;
    setp.eq.u32 first, thread, 0;
    @first cp.async.bulk.prefetch.L2.global [$start], $size;
"""


def prefetch(ref: jax.Ref) -> None:
    """Bring contiguous global memory into the L2 cache. Mosaic's own takes 256 elements."""
    assembly.run(
        _PREFETCH, start=Memory(ref, is_read_only=True), size=ref.size * ref.dtype.itemsize
    )


_bytes_p = Primitive("jaxfused_bytes")
_bytes_p.def_abstract_eval(lambda mask: mask.update(dtype=jnp.dtype("int8")))
mlir.register_lowering(_bytes_p, lambda ctx, mask: [mask], cacheable=False)


def as_bytes(mask: jax.Array) -> jax.Array:
    """A boolean array as int8, without the copy that a cast would make."""
    return _bytes_p.bind(mask)
