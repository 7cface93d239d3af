"""Runs and compiles printed Triton source without a GPU. Importing this needs Triton."""

import contextlib
import dataclasses
import functools
import linecache
import math
import threading
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

from jaxfused._kernels.tiles.machine import FAST_EXP2, FAST_LOG2, FAST_RECIPROCAL, ROUNDED_PRODUCT
from jaxfused._kernels.triton.source import triton_source

# Triton's interpreter is global state, and XLA may run two callbacks at once.
_ONE_AT_A_TIME = threading.Lock()
# Addresses are made up, and this far apart, so that a stray one raises and corrupts nothing.
_SPACING = 2**48

_LIBDEVICE = {
    **{f.__name__: f for f in (np.exp, np.exp2, np.expm1, np.fmod, np.log, np.log1p, np.sqrt)},
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf),
    "rsqrt": lambda x: 1 / np.sqrt(x),
}
_INSTRUCTIONS = {
    FAST_EXP2: np.exp2,
    FAST_RECIPROCAL: np.reciprocal,
    ROUNDED_PRODUCT: np.multiply,
    FAST_LOG2: np.log2,
}


def _triton_dtype(dtype):
    return tl.int1 if dtype == np.bool_ else getattr(tl, dtype.name)


_DTYPES = "bool bfloat16 float16 float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64"
_NUMPY_DTYPES = {_triton_dtype(dtype).name: dtype for dtype in map(jnp.dtype, _DTYPES.split())}


def _numpy_dtype(type_):
    """The interpreter's own choice for bfloat16 is uint16, on which it then does arithmetic."""
    return np.dtype("uint64") if type_.scalar.is_ptr() else _NUMPY_DTYPES[type_.scalar.name]


def _elementwise(function, *operands):
    assert all(x.dtype in (tl.float32, tl.float64) for x in operands), "there is no such overload"
    like = max(operands, key=lambda x: len(x.shape))
    values = function(*(x.handle.data for x in operands)).astype(like.handle.data.dtype)
    shaped = tl.block_type(like.dtype, list(values.shape)) if like.shape else like.dtype
    return tl.tensor(TensorHandle(values, like.dtype), shaped)


def _inline_asm(asm, constraints, operands, dtype, is_pure, pack):
    assert all(x.dtype == tl.float32 for x in operands)
    return _elementwise(_INSTRUCTIONS[asm.split()[0]], *operands)


class _Builder(interpreter.InterpreterBuilder):
    """Adds checked memory, and conversions that round to nearest."""

    def __init__(self, arrays):
        super().__init__()
        self.arrays = arrays
        self.options = dataclasses.replace(self.options, sanitize_overflow=False)

    def pointers(self):
        for number, array in enumerate(self.arrays.values()):
            type_ = tl.pointer_type(_triton_dtype(array.dtype))
            address = np.uint64([number * _SPACING + _SPACING // 2])
            yield tl.tensor(TensorHandle(address, type_), type_)

    def _locate(self, pointers, mask):
        number, addresses = np.divmod(pointers.data.astype(np.int64), _SPACING)
        name, array = list(self.arrays.items())[number.flat[0]]
        offsets = (addresses[mask.data] - _SPACING // 2) // array.itemsize
        assert ((offsets >= 0) & (offsets < array.size)).all(), f"an access outside {name}"
        return array.view(_numpy_dtype(pointers.get_element_ty())), offsets

    def create_masked_load(self, pointers, mask, fill, *_):
        array, offsets = self._locate(pointers, mask)
        values = np.full(pointers.data.shape, 0 if fill is None else fill.data, array.dtype)
        values[mask.data] = array[offsets]
        return TensorHandle(values, pointers.get_element_ty())

    def create_masked_store(self, pointers, values, mask, *_):
        array, offsets = self._locate(pointers, mask)
        array[offsets] = values.data[mask.data]

    def cast_impl(self, source, type_, rounding=None):
        return TensorHandle(source.data.astype(_numpy_dtype(type_)), type_.scalar)

    create_fp_to_fp = cast_impl

    def create_splat(self, type_, value):
        """Triton's own gives a comparison's result its operands' type, which makes no mask."""
        return TensorHandle(np.full(type_.shape, value.data.flat[0]), value.dtype.scalar)

    def create_dot(self, a, b, total, *_):
        product = a.data.astype(np.float32) @ b.data.astype(np.float32)
        return TensorHandle(total.data + product, total.dtype.scalar)

    def get_bf16(self, value):
        return TensorHandle(np.array([value], jnp.bfloat16), tl.bfloat16)

    def get_all_ones_value(self, type_):
        return TensorHandle(~np.zeros(1, _numpy_dtype(type_)), type_.scalar)


@contextlib.contextmanager
def _interpreting(function, builder):
    """Patches `triton.language` for as long as one kernel runs."""
    with _ONE_AT_A_TIME, np.errstate(all="ignore"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter, "_get_np_dtype", _numpy_dtype)
        patch.setattr(interpreter, "interpreter_builder", builder)
        patch.setattr(interpreter.interpreter_semantic, "builder", builder)
        patch.setattr(tl, "inline_asm_elementwise", _inline_asm)
        # `tl.sum` and its like were defined for the compiler, which alone may call them.
        patch.setattr(triton.JITFunction, "__call__", lambda self, *a, **k: self.fn(*a, **k))
        scope = interpreter._patch_lang(function)
        # Triton's own calls `int` on an array of one element, which recent NumPy refuses.
        scope.set_attr(tl.tensor, "__index__", lambda self: self.handle.data.item())
        try:
            yield
        finally:
            scope.restore()


def _define(name, source, **scope):
    path = f"<printed {name}>"
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
    scope |= {"__name__": __name__, "tl": tl}
    exec(compile(source, path, "exec"), scope)
    return scope[name]


def _range(*bounds):
    """Compiled, a loop's counter is a tensor."""
    return (tl.full([], step, tl.int32) for step in range(*bounds))


def _poisoned(type_):
    if jnp.issubdtype(type_.dtype, jnp.floating):
        return np.full(type_.size, np.nan, type_.dtype)
    return np.full(type_.size, 0x5B5B5B5B).astype(type_.dtype)


def interpret(kernel, source, operands):
    """The flat results of `source`, on flat NumPy operands."""
    stand_ins = {name: functools.partial(_elementwise, f) for name, f in _LIBDEVICE.items()}
    # The interpreter patches the modules that it finds among the function's globals.
    scope = dict(libdevice=types.SimpleNamespace(**stand_ins), core=tl.core, range=_range)
    function = _define(kernel.name, source, **scope)
    results = {name: _poisoned(type_) for name, type_ in kernel.results.items()}
    if kernel.in_place:
        results[next(iter(results))] = np.array(next(iter(operands.values())))
    builder = _Builder({name: np.asarray(array) for name, array in operands.items()} | results)
    builder.set_grid_dim(kernel.programs, 1, 1)
    with _interpreting(function, builder):
        for program in range(kernel.programs):
            builder.set_grid_idx(program, 0, 0)
            function(*builder.pointers())
    return results


def launch(kernel, operands, on_run=lambda kernel: None):
    """A `Launch`. It calls `on_run` each time that the printed source has run."""
    names, source = list(operands), triton_source(kernel, operands)

    def run(*arrays):
        results = interpret(kernel, source, dict(zip(names, arrays, strict=True)))
        on_run(kernel)
        return list(results.values())

    flat = [jax.ShapeDtypeStruct((r.size,), r.dtype) for r in kernel.results.values()]
    return dict(zip(kernel.results, jax.pure_callback(run, flat, *operands.values()), strict=True))


def compiled(kernel, operands, cache, capability=90):
    """The printed source, through Triton's compiler, which writes to the folder `cache`."""
    function = _define(kernel.name, triton_source(kernel, operands), libdevice=libdevice)
    arrays = {**operands, **kernel.results}
    signature = {f"{name}_ptr": f"*{_triton_dtype(a.dtype)}" for name, a in arrays.items()}
    signature = {k: v.replace("uint", "u").replace("int", "i") for k, v in signature.items()}
    # As jax-triton does, promise 16-byte alignment, which is what lets accesses be vectorised.
    aligned = {(number,): [["tt.divisibility", 16]] for number in range(len(arrays))}
    source = triton.compiler.ASTSource(triton.jit(function), signature, attrs=aligned)
    options = {"num_warps": kernel.warps, "num_stages": kernel.stages, "enable_fp_fusion": True}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_CACHE_DIR", str(cache))
        return triton.compile(source, GPUTarget("cuda", capability, 32), options)


def ptx(kernel, operands, cache):
    return compiled(kernel, operands, cache).asm["ptx"]
