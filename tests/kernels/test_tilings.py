"""Every tiling is one that its compiler accepts and a card can launch. Nothing is compiled."""

import random

import pytest

from jaxfused._kernels.cards import H100, H200, Card
from jaxfused._kernels.mosaic_gpu import backend as mosaic
from jaxfused._kernels.mosaic_gpu import tiling as clusters
from jaxfused._kernels.tiles.layout import Layout
from tests.kernels.planning import SMALL_CARD, blocks_of, planned_calls, subject, tiling_of
from tests.kernels.variants import VARIANTS
from tests.ops.calls import MOSAIC_OPS
from tests.ops.harness import FLOATS
from tests.support import needs_jax_for_clusters

CARDS = (H100, SMALL_CARD, Card("NVIDIA L4", 89, 58), Card("NVIDIA B200", 100, 148))
SHAPES_EACH = 200

# Limits of the hardware.
MOST_WARPS = 32
MOST_PROGRAMS = 2**31 - 1
MOST_SHARED_BYTES = 227 * 1024
# Past these a kernel spills its registers, and takes many seconds to compile.
# These reduce nothing, so no program holds a statistic for each span.
MAPPING = [f"{op}_backward" for op in ("cross_entropy", "distillation_loss", "log_probs", "top_k")]
MOST_PER_THREAD = 64
MOST_PER_PROGRAM = 2**15
MOST_CHUNKS = 16


def random_size(rng, bits):
    """Log-uniform, and often at or beside a round number, where tilings change."""
    power = 2 ** rng.randint(0, bits)
    beside = rng.choice([power, power * 3 // 4]) + rng.choice([-8, -1, 0, 1, 8])
    size = int(2 ** rng.uniform(0, bits))
    return max(rng.choice([beside, size, size // 8 * 8]), 1)


def is_power_of_two(number):
    return number > 0 and number & (number - 1) == 0


def assert_legal(call, tiling):
    layout, blocks = Layout(call), blocks_of(call, tiling)
    assert all(map(is_power_of_two, (tiling.rows, tiling.chunk, tiling.warps)))
    assert tiling.warps <= MOST_WARPS
    assert 1 <= tiling.chunks <= MOST_CHUNKS
    assert tiling.per_thread <= MOST_PER_THREAD
    assert tiling.rows * tiling.chunks * tiling.chunk <= MOST_PER_PROGRAM
    if tiling.cuts:
        columns = [first + n for first, length in tiling.cuts for n in range(length)]
        assert columns == list(range(call.width))
    else:
        assert (tiling.spans - 1) * tiling.span < call.width <= tiling.spans * tiling.span
    assert (tiling.partials or blocks) * tiling.spans * layout.count(layout.apart) <= MOST_PROGRAMS
    if call.op not in MAPPING:
        assert tiling.spans * tiling.rows <= MOST_PER_THREAD * 32 * tiling.warps
    if call.op.startswith("top_k"):
        assert not tiling.realigned
        assert call.op == "top_k_backward" or tiling.steps == tiling.spans == 1
    if tiling.realigned:
        assert not (call.strided or layout.accumulates or tiling.reloads)
        assert tiling.chunk % 8 == 0
    if tiling.partials is not None:
        assert layout.accumulates
        assert 1 <= tiling.partials <= blocks
    if tiling.partials or tiling.reloads:
        assert tiling.steps == 1
    if tiling.bands:
        assert_legal_bands(call, tiling)


def assert_legal_bands(call, tiling):
    assert tiling.steps == tiling.spans == 1
    assert not (tiling.realigned or tiling.reloads)
    assert tiling.rows == 1 or -2 not in Layout(call).along, "a band follows one query"
    assert list(tiling.bands) == sorted(set(tiling.bands))
    assert 1 <= tiling.bands[0] <= tiling.bands[-1] <= tiling.chunks
    left, right = call.options["window"]
    # A moving band starts up to 15 columns before its window.
    needed = call.width if left is None or tiling.partials else min(left + right + 16, call.width)
    assert tiling.bands[-1] * tiling.chunk >= needed


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_triton_tilings_are_legal(variant, dtype):
    rng, tiled = random.Random(f"{variant} {dtype}"), 0
    for _ in range(SHAPES_EACH):
        width = random_size(rng, rng.choice([10, 17, 26]))
        width = min(width, 2048) * 2 if "rope" in variant else width
        rows = random_size(rng, min(13, 29 - width.bit_length()))
        inner = (width, rows) if variant.startswith("middle") else (rows, width)
        shape, card = (random_size(rng, 5), *inner), rng.choice(CARDS)
        for call in planned_calls(variant, dtype, shape, card):
            if not call.declines() and (tiling := tiling_of(call)):
                with subject(call.op, shape, card, tiling):
                    assert_legal(call, tiling)
                tiled += 1
    assert tiled > SHAPES_EACH


def assert_legal_cluster(call, cluster):
    assert 1 <= cluster.blocks <= call.card.cluster_blocks
    # The whole vectors in a row. One of an odd width may start just past a boundary, and lose one.
    most = call.width - call.width % 8
    least = most - 8 if call.width % 8 else most
    assert cluster.span <= least and most <= cluster.blocks * cluster.span
    if call.width % 8:
        assert cluster.blocks > 1, "one block holds the edge at one end"
        assert cluster.tail + 7 <= cluster.chunk
    assert cluster.chunk % (128 * 8) == 0, "each of 128 threads takes whole vectors"
    assert cluster.chunks >= 2, "a reduction reads a first chunk and a last one"
    assert cluster.chunks < 32, "each has a barrier, as the weights do, and Mosaic allows 32"
    repeated = cluster.blocks * cluster.span - least
    assert repeated <= cluster.chunk, "only the last block's first chunk masks repeated columns"
    for array in call.arrays.values():
        assert cluster.span * array.dtype.itemsize % 128 == 0
        assert repeated * array.dtype.itemsize % 16 == 0
    # Mosaic keeps a few kilobytes for its reductions and barriers.
    held = cluster.chunks * cluster.chunk * clusters.column_bytes(call)
    assert held + 4096 <= MOST_SHARED_BYTES
    assert 1 <= cluster.count <= call.rows


@needs_jax_for_clusters
@pytest.mark.parametrize("variant", MOSAIC_OPS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_mosaic_clusters_are_legal(variant, dtype):
    rng, sizes = random.Random(f"{variant} {dtype}"), set()
    for _ in range(3 * SHAPES_EACH):
        width = rng.choice([2560, 8192]) + rng.choice([1, 8]) * (random_size(rng, 18) - 1)
        shape, card = (1, random_size(rng, 11), width), rng.choice([H100, H200, SMALL_CARD])
        for call in planned_calls(variant, dtype, shape, card):
            if not mosaic.declines(call):
                cluster = clusters.for_call(call)
                with subject(call.op, shape, card, cluster):
                    assert_legal_cluster(call, cluster)
                sizes.add(cluster.blocks)
    assert len(sizes) > 2
