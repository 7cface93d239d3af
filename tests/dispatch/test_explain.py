"""`explain`: one record for each call, whatever JAX has already cached."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfused
from tests.dispatch.ops import DIFFERENTIABLE, OPS, for_typical
from tests.dispatch.programs import fused_program, ran, ran_on_triton
from tests.support import DEFAULT, KERNEL, ON_GPU, abstract_h100, normal

pytestmark = pytest.mark.internals

X = normal((4, 24))
SCALE = normal(24)


def block(x, scale):
    return jaxfused.softmax(jaxfused.rms_norm(x, scale))


def names(records):
    return [record.op for record in records]


@for_typical(OPS)
def test_forward_and_backward_records(op):
    with abstract_h100():
        records = jaxfused.explain(fused_program(op, None), *op.inputs())
    assert ran_on_triton(records) == list(op.directions)


@for_typical(DIFFERENTIABLE)
def test_a_record_describes_the_main_operand(op):
    x, *others = op.inputs()
    (record,) = jaxfused.explain(op.call(None), x.astype(jnp.bfloat16), *others)
    assert (record.shape, record.dtype) == (x.shape, jnp.dtype(jnp.bfloat16))


def test_records_are_in_program_order():
    records = jaxfused.explain(jax.grad(lambda x: block(x, SCALE)[0, 0]), X)
    assert names(records) == ["rms_norm", "softmax", "softmax_backward", "rms_norm_backward"]


def test_the_default_follows_the_device():
    (record,) = jaxfused.explain(jaxfused.softmax, X)
    assert record.implementation == (DEFAULT if ON_GPU else "xla")


@pytest.mark.parametrize("layer", [block, jax.jit(block)], ids=["plain", "jitted"])
def test_identical_calls_each_get_a_record(layer):
    def model(x):
        return layer(layer(layer(x, SCALE), SCALE), SCALE)

    assert names(jaxfused.explain(model, X)) == ["rms_norm", "softmax"] * 3
    records = jaxfused.explain(jax.grad(lambda x: model(x)[0, 0]), X)
    assert names(records)[6:] == ["softmax_backward", "rms_norm_backward"] * 3


def test_a_function_that_was_already_jitted_run_and_explained():
    jitted = jax.jit(lambda x: jaxfused.softmax(x, implementation=KERNEL))
    jitted(X)
    for _ in range(2):
        assert ran(jaxfused.explain(jitted, X)) == [("softmax", KERNEL)]


def test_one_function_explained_for_two_devices():
    jitted = jax.jit(jaxfused.softmax)
    on_cpu = jax.device_put(X, jax.devices("cpu")[0])
    assert ran(jaxfused.explain(jitted, on_cpu)) == [("softmax", "xla")]
    with abstract_h100():
        assert ran(jaxfused.explain(jitted, X)) == [("softmax", DEFAULT)]


def test_later_programs_add_nothing_to_the_records():
    records = jaxfused.explain(jaxfused.softmax, X)
    jax.jit(block).lower(X, SCALE)
    assert names(records) == ["softmax"]


def test_calls_inside_control_flow():
    def model(x):
        x = jax.lax.fori_loop(0, 5, lambda _, x: jaxfused.rms_norm(x), x)
        return jax.lax.cond(x[0, 0] > 0, jaxfused.softmax, jnp.negative, x)

    assert names(jaxfused.explain(model, X)) == ["rms_norm", "softmax"]


def test_leaves_that_are_not_arrays_are_static():
    def model(batch, k, *, score):
        return jaxfused.top_k_routing(batch["logits"][: batch["rows"]], k, score=score)

    (record,) = jaxfused.explain(model, {"logits": X, "rows": 3}, 2, score="sigmoid")
    assert (record.op, record.shape) == ("top_k_routing", (3, 24))


def test_arrays_passed_by_keyword():
    assert names(jaxfused.explain(block, x=X, scale=SCALE)) == ["rms_norm", "softmax"]


def test_shapes_stand_in_for_arrays_too_large_to_make():
    (record,) = jaxfused.explain(jaxfused.softmax, jax.ShapeDtypeStruct((2**30, 512), jnp.bfloat16))
    assert (record.shape, record.dtype) == ((2**30, 512), jnp.dtype(jnp.bfloat16))


def test_nothing_runs():
    seen = []

    def model(x):
        jax.debug.callback(seen.append, x)
        return jaxfused.softmax(x)

    assert names(jaxfused.explain(model, X)) == ["softmax"]
    jax.effects_barrier()
    assert not seen


def test_a_program_without_jaxfused_has_no_records():
    records = jaxfused.explain(jax.nn.softmax, X)
    assert len(records) == 0
    assert str(records)


def test_an_error_in_the_function_reaches_the_caller_and_leaves_no_trace():
    with pytest.raises(ZeroDivisionError):
        jaxfused.explain(lambda x: (jaxfused.rms_norm(x), 1 / 0), X)
    assert names(jaxfused.explain(jaxfused.softmax, X)) == ["softmax"]


def test_printed_as_a_table_with_aligned_columns():
    records = jaxfused.explain(block, X, SCALE)
    header, *rows = (line for line in str(records).splitlines() if line.strip("-+| "))
    assert header.split() == ["op", "shape", "dtype", "implementation", "reason"]
    for row, record in zip(rows, records, strict=True):
        assert row.startswith(record.op)
        assert row[header.index("dtype") :].startswith("float32")
        assert row[header.index("implementation") :].startswith(record.implementation)
        assert row[header.index("reason") :].strip() == record.reason


def test_later_steps_are_indented_and_keep_their_own_reason():
    def layer(x):
        matrices, indices = jnp.ones((2, 24, 24)), jnp.zeros((4, 1), int)
        arguments = x[:, :1], indices, None, matrices, matrices
        return jaxfused.mixture_of_experts(x, *arguments, implementation="xla")

    records = jaxfused.explain(lambda x: layer(layer(x)), X)
    _, *rows = str(records).splitlines()
    assert [row.startswith(" ") for row in rows] == [False, True, True, True] * 2
    assert {(op, reason) for op, _, _, _, reason in records} == {
        ("mixture_of_experts", "requested")
    }


@pytest.mark.parametrize(
    ("fn", "x", "cause"),
    [
        (jaxfused.softmax, X.astype(np.float64), "float64"),
        (jaxfused.rms_norm, X.astype(np.float64), "float64"),
        (lambda x: jaxfused.top_k(x, 2), X.astype(np.int64), "int64"),
        (lambda x: jaxfused.softmax(x, (0, 2)), normal((3, 4, 5)), "axes"),
        (lambda x: jaxfused.top_k(x, 20_000), jax.ShapeDtypeStruct((2, 65536), np.float32), "k"),
        (lambda x: jaxfused.softmax(x, implementation="xla"), X, "requested"),
    ],
    ids=[
        "softmax_float64",
        "rms_norm_float64",
        "top_k_int64",
        "scattered_axes",
        "large_k",
        "named",
    ],
)
def test_a_fallback_on_an_h100_names_its_cause(fn, x, cause):
    with jax.enable_x64(), abstract_h100():
        (record,) = jaxfused.explain(fn, x)
    assert record.implementation == "xla"
    assert re.search(rf"\b{cause}\b", record.reason)
