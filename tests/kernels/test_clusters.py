"""Each size of cluster against the oracles, on widths that its blocks do not divide."""

import pytest

from jaxfused._kernels.mosaic_gpu import backend, tiling
from tests.kernels.planning import checked_calls, planned_calls
from tests.ops.calls import MOSAIC_OPS
from tests.support import ON_HOPPER

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.ragged,
    pytest.mark.skipif(not ON_HOPPER, reason="needs thread-block clusters"),
]

ROWS = 19  # Clusters that share a sum take several each, and not all the same number.
LINES = [int(129 * 1.1**power) for power in range(42)]
DTYPES = {1: "float16", 2: "float32", 4: "bfloat16", 8: "bfloat16", 16: "float32"}


@pytest.mark.parametrize("name", MOSAIC_OPS)
@pytest.mark.parametrize("blocks", DTYPES)
def test_mosaic_cluster_of(blocks, name):
    def sizes(calls):
        return [tiling.for_call(call).blocks for call in calls]

    # One block takes only whole lines. With more, the last overlaps the one before it.
    widths = [lines * tiling.LINE + (blocks > 1) * tiling.VECTOR for lines in LINES]
    plans = [planned_calls(name, DTYPES[blocks], (1, ROWS, width)) for width in widths]
    taken = [calls for calls in plans if not any(map(backend.declines, calls))]
    # The widest calls with such a cluster forward, and backward.
    chosen = {
        side: calls[0].width
        for calls in taken
        for side, size in enumerate(sizes(calls))
        if size == blocks
    }
    assert chosen
    for side, width in chosen.items():
        calls = checked_calls(name, "mosaic_gpu", DTYPES[blocks], (1, ROWS, width))
        assert sizes(calls)[side] == blocks
