"""Clusters of many sizes against the oracles, on widths that their blocks do not divide."""

import pytest

from jaxfused._kernels.mosaic_gpu import tiling
from tests.kernels.planning import checked_calls
from tests.ops.calls import MOSAIC_OPS
from tests.support import ON_HOPPER

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.ragged,
    pytest.mark.skipif(not ON_HOPPER, reason="needs thread-block clusters"),
]

ROWS = 19  # Clusters that share a sum take several each, and not all the same number.


@pytest.mark.parametrize("name", MOSAIC_OPS)
@pytest.mark.parametrize(
    ("blocks", "piece", "dtype"),
    [
        (1, 8256, "float16"),
        (2, 4224, "float32"),
        (3, 6144, "bfloat16"),
        (8, 2112, "float16"),
        (13, 4160, "bfloat16"),
        (16, 4032, "float32"),
    ],
)
def test_mosaic_cluster_of(blocks, piece, dtype, name, monkeypatch):
    monkeypatch.setattr(tiling, "_blocks", lambda call: blocks)
    # The last block overlaps the one before it, by as much as it can.
    width = piece if blocks == 1 else blocks * (piece - tiling.LINE) + tiling.VECTOR
    calls = checked_calls(name, "mosaic_gpu", dtype, (1, ROWS, width))
    assert [tiling.for_call(call).piece for call in calls] == [piece, piece]
