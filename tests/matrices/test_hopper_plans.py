"""Hopper's products without a card: their schedules, their limits, and that they lower.

Their epilogues are those of the other back ends, which the other tests run on a CPU.
"""

import functools

import jax
import numpy as np
import pytest

import jaxfused
from jaxfused._kernels.mosaic_gpu.products import schedule
from jaxfused._kernels.mosaic_gpu.products.plan import Plan
from jaxfused._kernels.mosaic_gpu.products.schedule import Work
from tests.matrices.calls import LAYOUTS, head, layer, ragged, stored_as
from tests.matrices.oracles import ACTIVATIONS
from tests.matrices.test_kernels import explained
from tests.support import abstract_h100, needs_jax_for_clusters, normal

pytestmark = needs_jax_for_clusters
HOPPER = "mosaic_gpu"


def random_edges(random, groups, rows):
    """With empty groups, and rows past the last one."""
    shares = random.dirichlet(np.full(groups + 1, 0.4))
    return np.r_[0, random.multinomial(rows, shares)[:-1].cumsum()].astype(np.int32)


def items_of(found):
    """Each item's blocks, one for each program of the cluster."""
    [count], table = jax.device_get(found)
    assert count <= len(table)
    return [[Work(*entry) for entry in item] for item in table[:count]]


def assert_in_lockstep(item, shared):
    """Programs that release each other's stages take the same steps, and share only equal loads."""
    assert len({(work.length, work.is_shared) for work in item}) == 1
    assert not item[0].is_shared or len({shared(work) for work in item}) == 1


@pytest.mark.all_cases
@pytest.mark.parametrize(("groups", "rows", "across"), [(1, 5000, 3), (7, 3000, 4), (600, 900, 1)])
def test_every_row_and_column_is_in_one_block(groups, rows, across):
    plan, random = Plan(128, 256), np.random.default_rng(groups)
    make = jax.jit(lambda *arrays: schedule.for_rows(plan, *arrays, rows, across, 192))
    for _ in range(10):
        edges, matrices = random_edges(random, groups, rows), random.integers(-1, 9, groups)
        covered, spare = np.zeros((rows, across), int), 0
        for item in items_of(make(edges, matrices.astype(np.int32))):
            assert_in_lockstep(item, lambda work: (work.matrix, work.column_block))
            for work in item:
                covered[work.first : work.end, work.column_block] += 1
                spare += work.first == work.end
                if work.first < work.end:
                    group = np.searchsorted(edges, work.first, "right") - 1
                    assert work.end <= min(edges[group + 1], work.first + plan.rows)
                    assert (work.matrix, work.length) == (matrices[group], 192 * (work.matrix >= 0))
        assert (covered == (np.arange(rows) < edges[-1])[:, None]).all()
        assert spare <= groups * (across % 2)


@pytest.mark.all_cases
@pytest.mark.parametrize("shares_left", [False, True])
@pytest.mark.parametrize("rights", [1, 2])
@pytest.mark.parametrize(("height", "width"), [(72, 8), (2880, 1408), (384, 2600)])
def test_every_entry_of_an_outer_product_is_in_one_block(height, width, rights, shares_left):
    plan, groups = Plan(128, 256, shares_left=shares_left), 5
    edges = random_edges(np.random.default_rng(height), groups, 1000)
    covered, lengths = np.zeros((rights, groups * height, -(-width // plan.columns)), int), []
    make = jax.jit(lambda edges: schedule.for_outer(plan, edges, height, width, rights))

    def shared(work):
        return work.matrix, work.right_index, work.first if shares_left else work.column_block

    for item in items_of(make(edges)):
        assert_in_lockstep(item, shared)
        lengths.append(item[0].length)
        for work in item:
            covered[work.right_index, work.first : work.end, work.column_block] += 1
            assert work.matrix * height <= work.first <= work.end <= (work.matrix + 1) * height
            assert work.inner_start == edges[work.matrix]
            assert work.inner_start + work.length == edges[work.matrix + 1]
    assert (covered == 1).all()
    assert lengths == sorted(lengths, reverse=True)


@pytest.mark.all_cases
@pytest.mark.parametrize("items", [0, 1, 65, 66, 67, 131, 132, 200, 3000])
def test_the_clusters_take_every_item_once_and_share_the_work_evenly(items):
    clusters = np.arange(66, dtype=np.int32)[:, None]
    turns = np.arange(items // 66 + 2, dtype=np.int32)
    is_taken = turns < np.asarray(schedule.turn_count(clusters, np.int32(items), 66))
    taken = np.asarray(schedule.item_of(clusters, turns, 66))
    assert sorted(taken[is_taken]) == list(range(items))
    loads = np.where(is_taken, items - taken, 0).sum(1)  # Each item is 1 shorter than the last.
    assert np.ptp(loads) <= 66


def products_on_hopper(op, arguments, implementation=HOPPER):
    return [r.implementation for r in explained(op, arguments, implementation)].count(HOPPER)


@pytest.mark.parametrize("layout", ["plain", "interleaved", "transposed halves"])
def test_the_layer_lowers(layout):
    arguments = stored_as(layer(dtype="bfloat16"), **LAYOUTS[layout])
    assert products_on_hopper(jaxfused.mixture_of_experts, arguments) == 6


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda f: f.__name__)
def test_activations_lower(activation):
    arguments = layer(dtype="float16") | {"activation": activation, "implementation": HOPPER}
    with abstract_h100():
        records = jaxfused.explain(jaxfused.mixture_of_experts, **arguments)
    assert [record.implementation for record in records].count(HOPPER) >= 2


@pytest.mark.internals
def test_the_other_products_lower():
    arguments = ragged(dtype="bfloat16") | {"preferred_element_type": "float32"}
    assert products_on_hopper(jaxfused.ragged_dot, arguments) == 3
    arguments = head(dtype="float16") | {"bias": normal(300), "softcap": 5.0}
    assert products_on_hopper(jaxfused.linear_cross_entropy, arguments | {"label_smoothing": 0.1})
    assert products_on_hopper(jaxfused.linear_log_probs, arguments | {"temperature": 0.7}) == 2


def first_product(rows, inner, outer, groups, dtype="bfloat16", **options):
    types = [
        jax.ShapeDtypeStruct(shape, dtype) for shape in ((rows, inner), (groups, inner, outer))
    ]
    sizes = jax.ShapeDtypeStruct((groups,), "int32")
    with abstract_h100():
        return jaxfused.explain(functools.partial(jaxfused.ragged_dot, **options), *types, sizes)[0]


@pytest.mark.internals
@pytest.mark.parametrize(
    "shape", [(65_536, 2048, 768, 128), (2**20, 7168, 4096, 256), (512, 2048, 8192, 8)], ids=str
)
def test_it_is_the_default_for_large_products_of_any_size(shape):
    assert first_product(*shape).implementation == HOPPER


@pytest.mark.all_cases
@pytest.mark.parametrize(
    ("shape", "reason"),
    [
        (
            (65_536, 2048, 768, 128, "float32"),
            "bfloat16 and float16, and these factors are float32",
        ),
        ((65_536, 2044, 768, 128), "multiples of 8, and one is 2044"),
        ((65_536, 2048, 772, 128), "multiples of 8, and one is 772"),
        ((511, 2048, 8192, 8), "under 64 rows for each matrix"),
        ((512, 2048, 768, 2), "too small to fill the card"),
    ],
    ids=str,
)
def test_explain_says_why_a_product_stays_on_triton(shape, reason):
    record = first_product(*shape)
    assert "triton" in record.implementation
    assert reason in record.reason


@pytest.mark.all_cases
@pytest.mark.parametrize("dtype", ["int32", "uint32", "int16", "bool"])
def test_a_result_that_is_no_float_goes_to_another_back_end(dtype):
    record = first_product(16_384, 1024, 1024, 8, preferred_element_type=dtype)
    assert record.implementation != HOPPER
    assert f"this one gives {dtype}" in record.reason


def test_naming_it_for_a_product_that_it_cannot_take():
    with pytest.raises(ValueError, match=r"mosaic_gpu.*cannot run ragged_dot.*multiples of 8"):
        first_product(64, 12, 8, 2, implementation=HOPPER)
