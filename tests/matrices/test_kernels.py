"""What a GPU would get: the launches, their source, and their limits. Most need no GPU."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfused
from jaxfused._kernels import cards
from jaxfused._kernels.call import Call
from jaxfused._kernels.matrices import blocks
from jaxfused._ops.experts.kernels import products as grouped
from tests.kernels.planning import recorded_calls
from tests.matrices import calls
from tests.matrices.calls import CALLS
from tests.matrices.oracles import ACTIVATIONS, combining, dispatching
from tests.ops.harness import (
    FLOATS,
    assert_same_bits,
    both_directions,
    check,
    is_float,
    random_cotangent,
    run,
    split,
)
from tests.support import DEFAULT, TRITON_BACKENDS, abstract_h100, assert_close, normal


def explained(op, arguments, implementation=None):
    arrays, options = split(arguments)
    fn = functools.partial(op, **options, implementation=implementation)
    cotangents = [y for y in jax.tree.leaves(jax.eval_shape(fn, **arrays)) if is_float(y)]
    with abstract_h100():
        records = jaxfused.explain(functools.partial(both_directions, fn), arrays, cotangents)
    return [record for record in records if record.op != "dispatch_plan"]


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("implementation", [None, DEFAULT])
def test_every_step_is_a_kernel(name, dtype, implementation):
    op, arguments = CALLS[name]
    records = explained(op, arguments(dtype=dtype), implementation)
    assert len(records) >= 2
    for record in records:
        is_the_sort = record.op.startswith("mixture_of_experts") and len(record.shape) == 1
        default = TRITON_BACKENDS[-1] if is_the_sort else DEFAULT
        assert record.implementation == (implementation or default), record


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda f: f.__name__)
@pytest.mark.parametrize("implementation", TRITON_BACKENDS)
def test_activations_lower(activation, implementation):
    arguments = calls.layer(dtype="bfloat16") | {"activation": activation}
    records = explained(jaxfused.mixture_of_experts, arguments, implementation)
    assert {record.implementation for record in records} == {implementation}


def test_past_the_most_slots_xla_moves_the_rows():
    records = explained(combining, calls.rows_back(k=65))
    assert {(r.implementation, r.reason) for r in records} == {
        ("xla", "the kernels take up to 64 experts a token")
    }
    check(combining, None, **calls.rows_back(k=65))


@pytest.mark.parametrize("capability", [80, 86, 89, 90, 100, 120])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_blocks_fit_each_card(capability, dtype):
    card, main = cards.Card("any", capability, 108), jax.ShapeDtypeStruct((1, 1), dtype)
    call = Call("product", grouped.GROUPED_PRODUCT, {"precision": None}, {"lhs": main}, {}, card)
    for rows, totals in ((rows, totals) for rows in (1, 20, 50, 4096) for totals in (1, 2)):
        cut = blocks.for_product(call, 64, rows, 4096, 4096, totals)
        step_bytes = (cut.rows + totals * cut.columns) * cut.depth * main.dtype.itemsize
        assert cut.stages * step_bytes <= card.shared_bytes
        assert cut.rows * cut.columns * totals <= 128 * 32 * cut.warps  # Half a thread's registers.


# A block is 256 columns, in strips of 64. These widths end at a strip's edge, and inside one.
@pytest.mark.ragged
@pytest.mark.parametrize("width", [320, 384, 296])
@pytest.mark.parametrize("name", ["mixture_of_experts", "ragged_dot", "linear_cross_entropy"])
def test_the_largest_blocks_at_an_edge(name, width, kernel):
    op, make = CALLS[name]
    shape = {
        "mixture_of_experts": ((200,), width, width, 3, 2),
        "ragged_dot": ((130, 250), 400, width, width),
        "linear_cross_entropy": ((400,), 64, width),
    }[name]
    cut, cuts = blocks.for_product, set()

    def recorded(*arguments, **options):
        cuts.add(found := cut(*arguments, **options))
        return found

    jax.clear_caches()
    with recorded_calls(), mock.patch.object(blocks, "for_product", recorded):
        check(op, kernel, through=lambda fn: fn, **make(*shape, dtype="bfloat16"))
    assert {found.rows for found in cuts} == {128}
    assert {found.columns for found in cuts} <= {128, 256}
    assert 256 in {found.columns for found in cuts}


# Large enough for the full blocks, and for none of them to divide a size.
LARGE = {
    "linear_cross_entropy": dict(tokens=(4500,), features=72, classes=33_003),
    "linear_log_probs": dict(tokens=(700,), features=200, classes=9001),
    "ragged_dot": dict(sizes=(900, 0, 4100, 3, 2000), rows=7100, inner=328, outer=1032),
    "dispatch": dict(tokens=(900,), features=2880, k=4),
    "combine": dict(tokens=(900,), features=2880, k=4),
    "mixture_of_experts": dict(tokens=(3000,), features=584, hidden=704, k=4, experts=16),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_full_blocks_are_right_and_repeatable(name, dtype, kernel):
    op, arguments = CALLS[name]
    arguments = arguments(**LARGE[name], dtype=dtype)
    first = check(op, kernel, **arguments)
    cotangents = [random_cotangent(y.shape, 100 + i) for i, y in enumerate(first[0])]
    assert_same_bits(run(op, kernel, cotangents, **arguments), first)


def _after_zeros(count, array):
    return jnp.pad(array, [(count, 0)] + [(0, 0)] * (array.ndim - 1))


@pytest.mark.gpu
@pytest.mark.huge
@pytest.mark.parametrize("far", ["rows", "matrices"])
def test_offsets_past_32_bits_in_the_layer(far, kernel):
    """Only the last tokens or experts hold data, which an offset that wrapped around would miss."""
    arguments = calls.layer((16,), 2048, 512 if far == "matrices" else 64, 8, 4, "bfloat16")

    def through(fn):
        def far_rows(x, weights, indices, **matrices):
            padded = (_after_zeros(2**17, array) for array in (x, weights, indices))
            return fn(*padded, **matrices)[-16:]

        def far_matrices(x, weights, indices, **matrices):
            matrices = {name: _after_zeros(2048, array) for name, array in matrices.items()}
            return fn(x, weights, indices + 2048, **matrices)

        return far_rows if far == "rows" else far_matrices

    check(jaxfused.mixture_of_experts, kernel, through=through, **arguments)


@pytest.mark.gpu
@pytest.mark.huge
def test_offsets_past_32_bits_in_dispatch(kernel):
    x, indices = normal((16, 2048), "bfloat16"), np.ones((16, 8), np.int32)

    @jax.jit
    def last_rows(x, indices):
        padded = _after_zeros(2**17, x), _after_zeros(2**17, indices)
        return dispatching(*padded, experts=2, implementation=kernel)[-128:]

    assert_close(last_rows(x, indices), x.repeat(8, 0))


@pytest.mark.gpu
@pytest.mark.huge
@pytest.mark.parametrize("op", [jaxfused.linear_cross_entropy, jaxfused.linear_log_probs])
def test_offsets_past_32_bits_in_a_chunk(op, kernel):
    def through(fn):
        def padded(x, kernel, labels):
            results = fn(_after_zeros(4088, x), kernel, _after_zeros(4088, labels))
            return jax.tree.map(lambda rows: rows[-8:], results)

        return padded

    options = dict(reduction="none") if op is jaxfused.linear_cross_entropy else {}
    arguments = calls.head((8,), 16, 2**19 + 4096, "bfloat16")
    check(op, kernel, through=through, **arguments, **options)
