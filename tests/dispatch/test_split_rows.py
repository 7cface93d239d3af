"""Rows that are split over CPU devices: the whole row's results, for a few numbers a row."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxfused
from tests.dispatch.meshes import (
    AUTO,
    COLUMNS,
    EXPLICIT,
    check_on_mesh,
    collectives,
    cpu_mesh,
    each_mesh_type,
    exchanged_bytes,
    shard_mapped,
    sharded_inputs,
)
from tests.dispatch.ops import BY_ID, DIFFERENTIABLE, DIFFERENTIABLE_FUNCTIONS, for_each
from tests.dispatch.programs import fused_program, with_gradients
from tests.ops.calls import RECORDS, cross_entropy
from tests.ops.harness import check, coin_flips, integers
from tests.support import assert_close, normal

WITH_AXIS_NAME = [
    op for op in DIFFERENTIABLE_FUNCTIONS if "axis_name" in RECORDS[op.name].signature
] + [BY_ID["log_probs_tempered"], BY_ID["distillation_mixed"]]
GATHERS = {"top_k", "top_k_routing", "rms_norm_rope"}  # Candidates, or rows that are always short.
each_implementation = pytest.mark.parametrize("implementation", ["xla", "interpret"])


@each_mesh_type
@for_each(DIFFERENTIABLE)
def test_kernels_run_on_the_parts(op, axis_types):
    """The mask, the bias and the scale are split along with the row."""
    found = check_on_mesh(op, fused_program(op, "interpret"), cpu_mesh(axis_types), COLUMNS)
    assert op.name in GATHERS or set(found) == {"all-reduce"}


@for_each(DIFFERENTIABLE_FUNCTIONS)
def test_an_explicit_mesh_without_kernels(op):
    found = check_on_mesh(op, fused_program(op, "xla"), cpu_mesh(EXPLICIT), COLUMNS)
    assert op.name in GATHERS or set(found) == {"all-reduce"}


@pytest.mark.parametrize("check_vma", [True, False], ids=["check_vma", "no_check_vma"])
@for_each(WITH_AXIS_NAME)
def test_axis_name_inside_shard_map(op, check_vma):
    call = functools.partial(op.fused, axis_name="model", implementation="interpret")
    program = with_gradients(op, shard_mapped(op, call, COLUMNS, check_vma=check_vma))
    check_on_mesh(op, program, cpu_mesh(AUTO), COLUMNS)


@for_each([BY_ID["cross_entropy"], BY_ID["top_k"]])
def test_a_tuple_of_axis_names_counts_columns_in_its_own_order(op):
    names = "model", "data"
    call = functools.partial(op.fused, axis_name=names, implementation="interpret")
    program = with_gradients(op, shard_mapped(op, call, {"k": names}))
    check_on_mesh(op, program, cpu_mesh(AUTO, (2, 2)), {"k": names})


@for_each(WITH_AXIS_NAME)
def test_an_unknown_axis_name_lists_the_known_ones(op):
    mesh, call = cpu_mesh(AUTO), functools.partial(op.fused, axis_name="tensor")
    with jax.set_mesh(mesh), pytest.raises(ValueError, match=r"axis_name.*tensor.*data.*model"):
        jax.eval_shape(shard_mapped(op, call, COLUMNS), *sharded_inputs(op, mesh, COLUMNS))
    with pytest.raises(ValueError, match=r"axis_name.*tensor.*shard_map"):
        call(*op.inputs())


@pytest.mark.parametrize(
    ("in_specs", "cause"),
    [((P(), P()), "logits is the same"), ((P(None, "model"), P("model")), "labels may differ")],
    ids=["whole_rows", "split_labels"],
)
def test_operands_that_are_not_split_as_axis_name_says(in_specs, cause):
    loss = functools.partial(cross_entropy, axis_name="model")
    mapped = jax.shard_map(loss, mesh=cpu_mesh(AUTO), in_specs=in_specs, out_specs=P())
    with pytest.raises(ValueError, match=cause):
        jax.eval_shape(mapped, normal((2, 8)), np.arange(2))


@pytest.mark.parametrize("axis_types", [EXPLICIT[:1] + AUTO[1:], AUTO[:1] + EXPLICIT[1:]], ids=str)
@for_each([BY_ID["layer_norm"], BY_ID["cross_entropy"]])
def test_a_mixed_mesh(op, axis_types):
    found = check_on_mesh(op, fused_program(op, "interpret"), cpu_mesh(axis_types), COLUMNS)
    assert set(found) == {"all-reduce"}


@functools.cache
def in_parts(parts):
    """Wraps a function of arrays by keyword, so that its widest last axes are split."""
    mesh = cpu_mesh(AUTO, (1, parts))

    def through(fn):
        def placed(**arrays):
            width = max(array.shape[-1] for array in arrays.values())
            for name, array in arrays.items():
                spec = P(*[None] * (array.ndim - 1), "model") if array.shape[-1] == width else P()
                arrays[name] = jax.lax.with_sharding_constraint(array, NamedSharding(mesh, spec))
            return fn(**arrays)

        return placed

    return through


def hard_logits():
    """Of eight parts of five columns, the second is `-inf` in one row and huge in the next."""
    x = normal((6, 40), std=3)
    x[0, 5:10], x[1, 5:10] = -np.inf, x[1, 5:10] + 1e4
    return x


def hard_mask():
    """The third part is hidden in every row, and the last row altogether."""
    where = coin_flips((6, 40))
    where[:, 10:15] = where[-1] = False
    return where


@each_implementation
@pytest.mark.parametrize("op", [jaxfused.softmax, jaxfused.log_softmax])
def test_a_softmax_with_parts_that_are_hidden_or_infinite(op, implementation):
    check(op, implementation, through=in_parts(8), x=hard_logits(), where=hard_mask())


@pytest.mark.parametrize("parts", [4, 8])
@pytest.mark.parametrize(
    "options",
    [
        dict(ignore_index=-100, z_loss=1e-3),
        dict(ignore_index=-100, label_smoothing=0.1, softcap=5.0, where=hard_mask()),
    ],
    ids=["z_loss", "smoothed_capped_and_masked"],
)
def test_every_option_of_the_cross_entropy_is_about_the_whole_row(options, parts):
    labels = np.int32([0, 39, 20, -100, 19, 4])
    arguments = dict(logits=hard_logits(), labels=labels, **options)
    if "where" in options:
        arguments["where"] = options["where"] | (np.arange(40) == labels[:, None])
    check(cross_entropy, "interpret", through=in_parts(parts), **arguments)


@each_implementation
def test_the_entropy_and_the_temperature_are_about_the_whole_row(implementation):
    labels, temperature = np.int32([0, 7, 20, -100, 39, 4]), 0.5 + abs(normal(6))
    arguments = dict(logits=hard_logits(), labels=labels, temperature=temperature)
    check(jaxfused.log_probs, implementation, through=in_parts(8), ignore_index=-100, **arguments)


@each_implementation
def test_a_part_is_not_taken_for_the_vocabulary(implementation):
    logits = np.log(np.float32([[1, 1, 3, 3]]))
    [loss], gradients = check(
        cross_entropy,
        implementation,
        through=in_parts(2),
        cotangent=1.0,
        logits=logits,
        labels=np.int32([0]),
        label_smoothing=0.2,
    )
    assert_close(loss, [1.9696], tolerance=1e-4)
    assert_close(gradients["logits"], [[-0.725, 0.075, 0.325, 0.325]])


def test_a_label_past_the_whole_row_gives_nan():
    loss = in_parts(4)(functools.partial(cross_entropy, implementation="interpret"))
    losses = jax.jit(loss)(logits=normal((3, 8)), labels=np.int32([7, 8, -1]))
    assert np.isnan(losses).tolist() == [False, True, True]


@pytest.mark.parametrize("k", [3, 12])
def test_top_k_breaks_ties_across_parts_and_takes_more_than_one_holds(k):
    x = integers((6, 40), 0, 4).astype("bfloat16")
    check(jaxfused.top_k, "interpret", through=in_parts(8), operand=x, k=k)


def test_a_split_layer_norm_takes_the_variance_of_centred_values():
    x = 10_000 + np.float32([[0, 1, 2, 3]])
    [y], _ = check(jaxfused.layer_norm, "interpret", through=in_parts(4), x=x)
    assert_close(y, [[-1.3416, -0.4472, 0.4472, 1.3416]], tolerance=1e-4)


@each_mesh_type
@pytest.mark.parametrize("shape", [(1, 4), (2, 4)], ids=["4_devices", "8_devices"])
@pytest.mark.parametrize("name", ["cross_entropy", "top_k"])
def test_the_bytes_exchanged_do_not_grow_with_the_vocabulary(name, shape, axis_types):
    op, mesh = BY_ID[name], cpu_mesh(axis_types, shape)

    def compiled(width):
        logits, *labels = op.inputs(k=width)
        with jax.set_mesh(mesh):
            inputs = jax.device_put(logits, P("data", None, "model")), *labels
            return jax.jit(fused_program(op, "interpret")).lower(*inputs).compile()

    narrow, wide = compiled(16), compiled(512)
    rows = op.inputs()[0][..., 0].size // shape[0]
    # A peak, a sum and the label's logit; or three candidates and their columns from four parts.
    numbers, kind = (3, "all-reduce") if name == "cross_entropy" else (3 * 2 * 4, "all-gather")
    assert exchanged_bytes(narrow) == exchanged_bytes(wide) == 4 * numbers * rows
    assert collectives(wide) <= collectives(narrow)
    assert set(collectives(wide)) == {kind}


@each_mesh_type
@pytest.mark.parametrize(
    ("name", "shape", "collective"),
    [
        ("cross_entropy", (2, 10, 6), "adds all-reduces of a few numbers a row over 2 devices"),
        ("top_k", (2, 10, 6), "adds an all-gather of candidates over 2 devices"),
        ("top_k_routing", (2, 10, 12), "gathers logits over 2 devices"),
    ],
)
def test_explain_gives_the_part_and_the_collectives(name, shape, collective, axis_types):
    op, mesh = BY_ID[name], cpu_mesh(axis_types)
    with jax.set_mesh(mesh):
        first, *_ = jaxfused.explain(op.call("interpret"), *sharded_inputs(op, mesh, COLUMNS))
    assert (first.shape, first.implementation) == (shape, "interpret")
    assert collective in first.reason
