"""Transformations and modes that must leave an op's results and gradients as they are."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfused
from tests.dispatch.all_ops import DIFFERENTIABLE, DIFFERENTIABLE_FUNCTIONS, FUNCTIONS, OPS
from tests.dispatch.ops import MATRIX_SIZES, SIZES, for_each, for_typical
from tests.dispatch.programs import (
    assert_same,
    both_directions_on,
    expected,
    fused_program,
    launches,
    ran,
    ran_on_triton,
    stack,
    with_gradients,
)
from tests.support import KERNEL, abstract_h100, assert_close, cuda_kernels, normal

pytestmark = pytest.mark.usefixtures("exact_products")


def scanned(fn):
    return lambda *stacked: jax.lax.scan(lambda _, inputs: (None, fn(*inputs)), None, stacked)[1]


@for_typical(DIFFERENTIABLE)
def test_checkpoint(op):
    program = with_gradients(op, jax.checkpoint(op.call(KERNEL)))
    assert_same(jax.jit(program)(*op.inputs()), expected(op, op.inputs()))


@pytest.mark.internals
@for_typical(OPS)
def test_scan(op):
    steps = [op.inputs(seed) for seed in range(3)]
    program = with_gradients(op, scanned(op.call(KERNEL)))
    assert_same(jax.jit(program)(*stack(steps)), stack([expected(op, step) for step in steps]))


@pytest.mark.internals
@for_typical(DIFFERENTIABLE)
def test_backward_kernel_survives_checkpoint_inside_scan(op):
    program = with_gradients(op, scanned(jax.checkpoint(op.call(None))))
    kernels = cuda_kernels(program, *stack([op.inputs()] * 3))
    assert any(name.startswith(f"jaxfused_{op.directions[-1]}") for name in kernels), kernels


@pytest.mark.parametrize("wrap", [jax.checkpoint, scanned], ids=["checkpoint", "scan"])
@for_typical(DIFFERENTIABLE_FUNCTIONS)
def test_backward_kernel_survives(op, wrap):
    inputs = stack([op.inputs()] * 3) if wrap is scanned else op.inputs()
    with abstract_h100():
        records = jaxfused.explain(with_gradients(op, wrap(op.call(None))), *inputs)
    assert set(ran_on_triton(records)) >= set(op.directions)


@for_typical(FUNCTIONS)
def test_cond(op):
    def zeros(*inputs):
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(op.call(KERNEL), *inputs))

    @jax.jit
    def program(taken, inputs):
        branches = op.call(KERNEL), zeros
        return with_gradients(op, lambda *xs: jax.lax.cond(taken, *branches, *xs))(*inputs)

    wanted = expected(op, op.inputs())
    assert_same(program(True, op.inputs()), wanted)
    assert_same(program(False, op.inputs()), jax.tree.map(np.zeros_like, wanted))


@for_typical(FUNCTIONS)
def test_disable_jit(op):
    with jax.disable_jit():
        actual = fused_program(op, KERNEL)(*op.inputs())
    assert_same(actual, expected(op, op.inputs()))


@for_each(OPS)
def test_x64_leaves_32_bit_operands_alone(op):
    with jax.enable_x64():
        actual = jax.jit(fused_program(op, KERNEL))(*op.inputs())
    assert_same(actual, expected(op, op.inputs()))


@for_each(DIFFERENTIABLE_FUNCTIONS)
def test_float64_is_computed_in_float64(op):
    wide = {"f": np.float64, "i": np.int64, "b": bool}
    inputs = [x.astype(wide[x.dtype.kind]) for x in op.inputs()]
    with jax.enable_x64():
        actual = jax.jit(fused_program(op, None))(*inputs)
        assert_same(actual, expected(op, inputs))


@for_each(OPS)
def test_strict_dtype_and_rank_promotion(op):
    """Tracing and lowering raise on any implicit promotion, which half precision invites."""
    inputs = [x.astype(jnp.bfloat16) if x.dtype.kind == "f" else x for x in op.inputs()]
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        for implementation in ("xla", KERNEL):
            records = jaxfused.explain(fused_program(op, implementation), *inputs)
            assert set(ran(records)) == set(both_directions_on(op, implementation))


@pytest.mark.filterwarnings("ignore:Some donated buffers were not usable")
@for_typical(FUNCTIONS)
def test_donation(op):
    donated = jax.device_put([x.copy() for x in op.inputs()])
    program = jax.jit(fused_program(op, KERNEL), donate_argnums=range(len(donated)))
    assert_same(program(*donated), expected(op, op.inputs()))


def test_a_donated_cotangent_can_be_used_twice():
    x, cotangent = normal((5, 12)), normal((5, 12), seed=1)

    def pulled_back_twice(softmax):
        def program(x, cotangent):
            (first,), (second,) = (jax.vjp(softmax, y)[1](cotangent) for y in (x, 2 * x))
            return first + second + cotangent

        return jax.jit(program, donate_argnums=1)(x, jnp.array(cotangent))

    actual = pulled_back_twice(lambda x: jaxfused.softmax(x, implementation=KERNEL))
    assert_close(actual, pulled_back_twice(jax.nn.softmax))


def export_symbolically(op, letters):
    letters = [letter for letter in letters if letter in "".join(op.axes)]
    sizes = SIZES | MATRIX_SIZES | ({"r": f"{SIZES['c']} * q"} if "q" in letters else {})
    constraints = [f"{letter} >= {SIZES['c']}" for letter in letters]  # top-k needs k columns
    scope = jax.export.SymbolicScope(constraints)
    specs = []
    for axes, x in zip(op.axes, op.inputs(), strict=True):
        shape = ",".join(axis if axis in letters else str(sizes[axis]) for axis in axes)
        specs.append(jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape, scope=scope), x.dtype))
    with abstract_h100():
        program = jax.jit(fused_program(op, None))
        return jax.export.export(program, platforms=("cpu", "cuda"))(*specs)


@for_each(OPS)
def test_export_with_symbolic_rows(op):
    exported = export_symbolically(op, "bq")
    assert_same(jax.jit(exported.call)(*op.inputs()), expected(op, op.inputs()))


@for_each([op for op in DIFFERENTIABLE if op.id not in ("routing_grouped", "rms_norm_rope")])
def test_export_with_a_symbolic_width(op):
    """Groups and pairs are left out: they must divide the width."""
    exported = export_symbolically(op, "k")
    assert_same(jax.jit(exported.call)(*op.inputs()), expected(op, op.inputs()))


@for_typical(FUNCTIONS)
def test_export_with_fixed_shapes_passes_the_check_for_unstable_custom_calls(op):
    with abstract_h100():
        program = jax.jit(fused_program(op, None))
        exported = jax.export.export(program, platforms=("cuda",))(*op.inputs())
    assert not launches(exported.mlir_module())


@pytest.mark.gpu
@for_typical(OPS)
def test_arrays_on_the_cpu_of_a_gpu_host(op):
    cpu = jax.devices("cpu")[0]
    inputs = jax.device_put(op.inputs(), cpu)
    program = fused_program(op, None)
    actual = jax.jit(program)(*inputs)
    assert all(leaf.devices() == {cpu} for leaf in jax.tree.leaves(actual))
    assert_same(actual, expected(op, op.inputs()))
    assert set(ran(jaxfused.explain(program, *inputs))) == set(both_directions_on(op, "xla"))
