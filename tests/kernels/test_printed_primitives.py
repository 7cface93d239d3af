"""Each primitive is printed as Triton source that gives what JAX gives, or is refused."""

import functools
import importlib.util
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxfused._kernels.tiles.machine import Kernel
from jaxfused._kernels.triton.source import triton_source
from tests.kernels.planning import subject
from tests.ops.harness import integers, is_float
from tests.support import TOLERANCES, normal

HAS_TRITON = importlib.util.find_spec("triton") is not None
needs_triton = pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")
if HAS_TRITON:
    import triton.language as tl

    from tests.kernels import triton_interpreter

FLOATS = ("float32", "bfloat16", "float16")
SIGNED = ("int32", "int8")
INTEGERS = (*SIGNED, "uint32", "uint16")
NUMBERS = (*FLOATS, *INTEGERS)
BITS = (*INTEGERS, "bool")
EVERY = (*NUMBERS, "bool")
SHAPE = (2, 4, 8)


def _unary(function, *args, **kwargs):
    return lambda x, y: function(x, *args, **kwargs)


def _shift(function):
    return lambda x, y: function(x, y & 7)


def _without_nan(function):
    """The kernels' max and min drop NaN."""
    return lambda x, y: function(jnp.where(x == x, x, y), y)


def _reduction(function, axes):
    return _without_nan(_unary(function, axes))


def _wholes(dtype):
    return lambda x, y: lax.bitcast_convert_type(x.reshape(8, 4, 2), dtype)


def _swap_neighbours(x, y):
    even, odd = jnp.unstack(x.reshape(8, 4, 2), axis=-1)
    return jnp.stack([odd, even], -1).reshape(x.shape)


def _swaps(x, y):
    return lax.fori_loop(0, 3, lambda i, xy: (xy[1], jnp.maximum(xy[0], xy[1] + 1)), (x, y))[0]


def _switch(x, y):
    branches = [lambda: x, lambda: y, lambda: x + y]
    return lax.fori_loop(-1, 4, lambda i, total: 2 * total + lax.switch(i, branches), x)


def _empty_blocks(x, y):
    lax.cond(y.sum() > 0, lambda: None, lambda: None)
    lax.scan(lambda *_: (None, None), None, length=2)
    return x


def _reversed_loop(x, y):
    return lax.scan(lambda total, _: (2 * total + y, None), x, length=3, reverse=True, unroll=2)[0]


@jax.custom_vjp
def _custom_vjp(x, y):
    return x - y


_custom_vjp.defvjp(lambda x, y: (x - y, None), lambda _, dz: (dz, -dz))


def _each(names, dtypes, adapt=lambda function: function):
    return {name: (adapt(getattr(lax, name)), dtypes) for name in names.split()}


# A function of two arrays of `SHAPE`, and the dtypes to give it.
PRINTED = {
    **_each("add sub mul div rem", NUMBERS),
    **_each("eq ne lt le gt ge", ("float32", "bfloat16", "int8", "uint32", "bool")),
    **_each("bitwise_and bitwise_or bitwise_xor", BITS),
    **_each("shift_left shift_right_arithmetic shift_right_logical", INTEGERS, _shift),
    **_each("max min", EVERY, _without_nan),
    **_each("erf exp exp2 expm1 log log1p logistic rsqrt sqrt tanh", FLOATS, _unary),
    **_each("square", NUMBERS, _unary),
    "neg": (lambda x, y: -jnp.where(x == 0, y, x), NUMBERS),  # Triton 3.6 negates 0.0 to 0.0.
    **_each("abs", (*FLOATS, *SIGNED), _unary),
    **_each("bitwise_not", BITS, _unary),
    **_each("stop_gradient", ["float32"], _unary),
    "clamp": (_without_nan(lambda x, y: lax.clamp(x.dtype.type(1), x, y)), NUMBERS),
    "select": (lambda x, y: lax.select(x < y, x, y), EVERY),
    **{f"power_{n}": (_unary(lax.integer_pow, n), ("bfloat16", "int8")) for n in (1, 3)},
    "to_bool": (_unary(lax.convert_element_type, "bool"), NUMBERS),
    "to_bfloat16": (_unary(lax.convert_element_type, "bfloat16"), EVERY),
    "to_int16": (lambda x, y: y.astype("int16"), EVERY),
    "bitcast": (_unary(lax.bitcast_convert_type, "int16"), ("bfloat16", "uint16")),
    "halves": (_unary(lax.bitcast_convert_type, "int16"), ("float32", "int32", "uint32")),
    "float_halves": (lambda x, y: lax.bitcast_convert_type(y * 0.3, "bfloat16"), ["float32"]),
    "wholes": (_wholes("int32"), ("bfloat16", "float16", "int16", "uint16")),
    "float_wholes": (lambda x, y: _wholes("float32")(y, x), ["bfloat16"]),
    "stack": (lambda x, y: jnp.stack([x, y], -1), EVERY),
    "unstack": (_swap_neighbours, EVERY),
    "unstack_loop": (
        lambda x, y: lax.fori_loop(0, 3, lambda i, x: _swap_neighbours(x, y), x),
        BITS,
    ),
    "sum": (_reduction(lax.reduce_sum, [1]), NUMBERS),
    "sum_of_all": (lambda x, y: lax.reduce_sum(y, [0, 1, 2]), SIGNED),
    "reduce_max": (_reduction(lax.reduce_max, [2]), EVERY),
    "reduce_min": (_reduction(lax.reduce_min, [0]), EVERY),
    "cumsum": (lambda x, y: lax.cumsum(y, 1), NUMBERS),
    "reshape": (_unary(lax.reshape, (8, 8)), ["int32"]),
    "reshape_of_scalar": (lambda x, y: lax.reshape(y.sum(), (1, 1)), ["int32"]),
    "reshape_to_scalar": (lambda x, y: lax.reshape(y.sum(keepdims=True), ()), ["int32"]),
    "broadcast": (lambda x, y: lax.broadcast_in_dim(x.sum(1), (2, 2, 8, 4), (0, 2)), ["int32"]),
    "stretch": (lambda x, y: jnp.broadcast_to(x.sum(1, keepdims=True), SHAPE), ["int32"]),
    "iota": (lambda x, y: lax.broadcasted_iota(x.dtype, SHAPE, 1), NUMBERS),
    **{
        f"constant_{value}": (lambda x, y, value=value: jnp.where(x < y, x, value), FLOATS)
        for value in (0.1, -np.inf, np.nan)
    },
    "largest_integer": (lambda x, y: x ^ x.dtype.type(np.iinfo(x.dtype).max), INTEGERS),
    "loop": (_without_nan(_swaps), ("bfloat16", "int8")),
    "reversed_loop": (_reversed_loop, ["int32"]),
    "while": (lambda x, y: lax.fori_loop(0, abs(y).max(), lambda i, x: x + i, x), ["int32"]),
    "switch": (_switch, ["int32"]),
    "empty_blocks": (_empty_blocks, ["int32"]),
    "custom_jvp": (_without_nan(_unary(jax.nn.relu)), ["int32"]),
    "custom_vjp": (_custom_vjp, ["float32"]),
}

# What the refusal says, and a function of a float32 and an int32 array.
REFUSED = {
    "reshape with dimensions": lambda x, n: lax.reshape(x, (8, 8), (2, 0, 1)),
    "select_n with other": lambda x, n: lax.select_n(n, x, -x, x * x),
    "select_n with other than a bool": lambda x, n: lax.select_n(n, x, -x),
    "select_n with .* 2 cases": lambda x, n: lax.select_n(n > 0, x),
    "cumsum with reverse=True": lambda x, n: lax.cumsum(x, reverse=True),
    "integer_pow with .*-2": lambda x, n: lax.integer_pow(x, -2),
    "integer_pow with .*0": lambda x, n: lax.integer_pow(x, 0),
    "with broadcast_dimensions": lambda x, n: lax.broadcast_in_dim(x, (8, 4, 2), (2, 1, 0)),
    "print stack with other": lambda x, n: jnp.stack([x, x], 0),
    "print stack with .* of 2": lambda x, n: jnp.stack([x] * 4, -1),
    "unstack with other": lambda x, n: jnp.unstack(x, axis=0),
    "unstack with .* of 2": lambda x, n: jnp.unstack(x, axis=-1),
    "slice": lambda x, n: x[..., :2],
    "reduce_sum with axes": lambda x, n: x.sum((0, 2)),
    "constant with value -0.0": lambda x, n: jnp.where(n > 0, x, -0.0),
    "reduce_prod": lambda x, n: x.prod(0),
    "reduce_and": lambda x, n: lax.reduce_and(n, [0]),
    "reduce_or": lambda x, n: lax.reduce_or(n, [0]),
    "reduce_xor": lambda x, n: lax.reduce_xor(n > 0, [0]),
    "cummax": lambda x, n: lax.cummax(x),
    "bitcast with 32 bits to 8": lambda x, n: lax.bitcast_convert_type(x, "int8"),
    "dtype complex64": lambda x, n: x.astype("complex64"),
    "dtype float8": lambda x, n: x.astype(jnp.float8_e5m2),
    "exp with accuracy": lambda x, n: lax.exp(x, accuracy=lax.AccuracyMode.HIGHEST),
    "mul with out_dtype": lambda x, n: lax.mul(*[n.astype("int8")] * 2, out_dtype="int32"),
    r"iota with shape \(3,\)": lambda x, n: lax.iota("int32", 3),
    r"constant with shape \(8,\)": lambda x, n: x + np.arange(8, dtype="float32"),
    "scan with xs": lambda x, n: lax.scan(lambda c, row: (c + row, None), x.sum(0), x)[0],
    "scan with .*ys": lambda x, n: lax.scan(lambda c, _: (c + 1, c), x, length=2)[1],
    "print reduce with": lambda x, n: lax.reduce(x, 1.0, lambda a, b: a * b + 1, [0]),
    "remat": lambda x, n: jax.checkpoint(jnp.exp)(x),
    "debug_": lambda x, n: jax.debug.print("{}", x) or x,
}


def operand_pair(dtype):
    """The first has a dtype's awkward values. The second is finite, never 0, and sums exactly."""
    y = (integers(SHAPE, 1, 9) * (2 * integers(SHAPE, 0, 2, seed=3) - 1)).astype(dtype)
    if dtype == "bool":
        return normal(SHAPE) > 0, normal(SHAPE, seed=1) > 0
    x = (
        normal(SHAPE, dtype, std=2)
        if is_float(y)
        else integers(SHAPE, -(2**31), 2**31).astype(dtype)
    )
    x.flat[::13] = [0.0, -0.0, np.inf, -np.inf, np.nan] if is_float(x) else [0, 1, 127, 2, 64]
    x.flat[1] = y.flat[1]
    return x, y


def _offsets(shape):
    return lax.iota("int32", int(np.prod(shape))).reshape(shape) if shape else jnp.int32(0)


def _bits(array):
    """Triton converts what it stores. This fails instead, if a value has the wrong width."""
    unsigned = f"uint{8 * array.dtype.itemsize}"
    return (
        array.astype("int8") if array.dtype == bool else lax.bitcast_convert_type(array, unsigned)
    )


def kernel_of(applications):
    """A kernel that stores the bits of each `function(x, y)`, and its operands."""
    operands, results = {}, {}
    for number, (function, x, y) in enumerate(applications):
        operands |= {f"x_{x.dtype}": x.ravel(), f"y_{y.dtype}": y.ravel()}
        results[f"z{number}"] = jax.eval_shape(lambda *xy, f=function: _bits(f(*xy)), x, y)

    def body(machine):
        loaded = {name: machine.load(name, _offsets(SHAPE), None, 0) for name in operands}
        for name, (function, x, y) in zip(results, applications, strict=True):
            z = function(loaded[f"x_{x.dtype}"], loaded[f"y_{y.dtype}"])
            machine.store(name, _offsets(z.shape), _bits(z), None)

    return Kernel("primitives", body, programs=1, warps=1, results=results), operands


@pytest.mark.internals
@needs_triton
@pytest.mark.parametrize("name", PRINTED)
def test_a_primitive_gives_what_jax_gives(name):
    function, dtypes = PRINTED[name]
    pairs = [operand_pair(dtype) for dtype in dtypes]
    kernel, operands = kernel_of([(function, *pair) for pair in pairs])
    results = triton_interpreter.interpret(kernel, triton_source(kernel, operands), operands)
    expected = jax.device_get(jax.jit(lambda pairs: [function(*pair) for pair in pairs])(pairs))
    for dtype, bits, want in zip(dtypes, results.values(), expected, strict=True):
        got = bits.view(want.dtype).reshape(want.shape)
        with subject(dtype):
            if not is_float(want):
                np.testing.assert_array_equal(got, want)
                continue
            tolerance = 4 * TOLERANCES[want.dtype.name]
            got, want = got.astype("float64"), want.astype("float64")
            np.testing.assert_allclose(got, want, rtol=tolerance)
            np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))


@pytest.mark.parametrize("message", REFUSED)
def test_what_would_be_misprinted_is_refused(message):
    def body(machine):
        REFUSED[message](*(machine.load(name, _offsets(SHAPE), None, 0) for name in operands))

    operands = {"x": normal(64), "n": integers(64, 0, 3)}
    with pytest.raises(NotImplementedError, match=message):
        triton_source(Kernel("refused", body, programs=1, warps=1, results={}), operands)


def _copying(count):
    def body(machine):
        offsets = lax.iota("int32", 8)
        machine.store("y", offsets, machine.load("x", offsets, offsets < count, 0), offsets < count)

    return Kernel("copy", body, 1, 1, {"y": jax.ShapeDtypeStruct((6,), "float32")})


@needs_triton
def test_unwritten_results_are_nan():
    y = triton_interpreter.launch(_copying(4), {"x": np.ones(6, "float32")})["y"]
    np.testing.assert_array_equal(y, [1, 1, 1, 1, np.nan, np.nan])


@needs_triton
def test_a_stray_access_raises_and_leaves_triton_unpatched():
    def members():
        # Python adds a class's `__annotations__` when they are first read.
        return {
            (owner, name): inspect.getattr_static(owner, name)
            for owner in (tl, tl.core, tl.math, tl.tensor, tl.dtype)
            for name in set(dir(owner)) - {"__annotations__"}
        }

    before, kernel, operands = members(), _copying(7), {"x": np.ones(6, "float32")}
    with pytest.raises(AssertionError, match="outside x"):
        triton_interpreter.interpret(kernel, triton_source(kernel, operands), operands)
    assert members() == before


@needs_triton
def test_every_primitive_compiles(tmp_path):
    """The compiler checks what the interpreter does not: overloads, and types across branches."""
    narrowest = functools.partial(min, key=lambda dtype: jnp.dtype(dtype).itemsize)
    applications = [(f, *operand_pair(narrowest(dtypes))) for f, dtypes in PRINTED.values()]
    assert ".entry primitives" in triton_interpreter.ptx(*kernel_of(applications), tmp_path)
