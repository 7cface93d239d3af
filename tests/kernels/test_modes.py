"""Each way of tiling a call, against the oracles, on the smallest array that gets it."""

import math

import pytest

from jaxfused._kernels.call import RowCall
from jaxfused._kernels.tiles import tiling
from tests.kernels.planning import SMALL_CARD, checked_calls, modes_of, planned_calls

FORWARD, BACKWARD = 0, 1
MANY = 2 * SMALL_CARD.multiprocessors + 3
# Neither fills its last chunk. Rows of the second start at every offset from a 16-byte boundary.
ALIGNED = [int(3 * 1.2**power) * 8 | 8 for power in range(52)]
ODD = [width + 3 for width in ALIGNED]

pytestmark = pytest.mark.ragged


def run_smallest(kernel, variant, dtype, shapes, direction, modes):
    """Checks the smallest of `shapes` that has `modes`, and returns the calls that ran."""
    wanted = set(modes.split())

    def suits(shape):
        return wanted <= modes_of(planned_calls(variant, dtype, shape)[direction])

    shape = next(filter(suits, sorted(shapes, key=math.prod)), None)
    assert shape, f"no shape gives {variant} the modes {modes}"
    calls = checked_calls(variant, kernel, dtype, shape)
    assert wanted <= modes_of(calls[direction])
    return calls


def run_in_mode(kernel, variant, dtype, sizes, widths, direction, modes):
    """`sizes` are those of the axes that are not reduced. The first grows if the modes need it."""
    batches, other = [sizes[0] + 2**power - 2 for power in range(1, 11)], sizes[1]
    shapes = [
        (batch, width, other) if variant.startswith("middle") else (batch, other, width)
        for batch in batches
        for width in widths
    ]
    return run_smallest(kernel, variant, dtype, shapes, direction, modes)


def cases(*rows):
    """Each row is a variant, a dtype, two sizes, widths, a direction and the modes wanted."""
    ids = [f"{row[0]}-{row[-1].replace(' ', '+')}" for row in rows]
    return pytest.mark.parametrize("case", rows, ids=ids)


@cases(
    ("softmax_where", "float16", (3, 23), ODD, FORWARD, "held several_rows"),
    ("softmax_where", "bfloat16", (2, MANY), ODD, FORWARD, "held realigned"),
    ("log_softmax", "float32", (1, MANY), ODD, FORWARD, "streamed realigned"),
    ("capped", "float32", (1, MANY), ALIGNED, FORWARD, "streamed"),
    ("capped", "float32", (1, 3), ODD, FORWARD, "split realigned"),
    ("window", "float32", (1, 70), ODD, FORWARD, "held realigned"),
    ("wide_window", "bfloat16", (1, MANY), ODD, FORWARD, "streamed realigned"),
    ("smoothed_cross_entropy", "bfloat16", (1, 3), ODD, FORWARD, "split realigned"),
    ("smoothed_cross_entropy", "float32", (1, MANY), ALIGNED, FORWARD, "split_by_warp"),
    ("cross_entropy", "float16", (3, MANY), ODD, FORWARD, "split_by_warp finished_together"),
    ("smoothed_cross_entropy", "bfloat16", (3, MANY), ODD, FORWARD, "finished_together realigned"),
    ("top_k", "float32", (1, 3), ODD, BACKWARD, "split"),
    ("layer_norm", "float32", (1, 3), ODD, FORWARD, "split realigned"),
    ("add_layer_norm", "bfloat16", (1, MANY), ODD, FORWARD, "streamed realigned"),
)
def test_rows_along_the_last_axis(case, kernel):
    run_in_mode(kernel, *case)


@cases(
    ("cross_entropy", "bfloat16", (1, MANY), ODD, FORWARD, "split_by_warp streamed realigned"),
    ("smoothed_cross_entropy", "float32", (1, MANY), ALIGNED, FORWARD, "split streamed"),
    ("tempered_log_probs", "float32", (1, MANY), ODD, FORWARD, "split streamed realigned"),
    ("distillation_loss", "float32", (1, MANY), ODD, FORWARD, "split streamed realigned"),
    ("smoothed_cross_entropy", "float32", (1, MANY), ODD, FORWARD, "split streamed realigned"),
)
def test_rows_too_wide_for_one_step_a_span(case, kernel, monkeypatch):
    monkeypatch.setattr(tiling, "MOST_SPANS", 2)
    run_in_mode(kernel, *case)


@cases(
    ("middle_softmax", "bfloat16", (3, 37), ODD, FORWARD, "strided held"),
    ("middle_softmax", "float32", (3, 37), ODD, FORWARD, "strided streamed"),
    ("middle_softmax", "float32", (2, 5), ODD, FORWARD, "strided split"),
    ("middle_cross_entropy", "float32", (1, 37), ODD, FORWARD, "strided split"),
    ("middle_top_k", "bfloat16", (1, 37), ODD, BACKWARD, "strided split"),
    ("middle_rms_norm", "float32", (3, 37), ODD, BACKWARD, "strided streamed sum_per_tile"),
    ("middle_rms_norm", "float32", (1, 37), ODD, BACKWARD, "strided split sum_per_tile"),
)
def test_rows_along_a_middle_axis(case, kernel):
    run_in_mode(kernel, *case)


@cases(
    ("rms_norm", "float32", (1, 2), ODD, BACKWARD, "held sum_per_tile"),
    ("bias", "float32", (2, 5), ODD, BACKWARD, "held sum_per_tile"),
)
def test_a_sum_over_one_tile_a_program(case, kernel):
    run_in_mode(kernel, *case)


@cases(
    ("rms_norm", "float32", (7, 1001), ODD, BACKWARD, "sum_of_tiles several_rows"),
    ("add_rms_norm", "bfloat16", (1, 23), ODD[20:], BACKWARD, "sum_of_tiles held"),
    ("add_rms_norm", "float32", (1, 23), ALIGNED, BACKWARD, "sum_of_tiles reloads"),
    ("rms_norm", "float32", (1, 23), ODD, BACKWARD, "sum_of_tiles split"),
    ("layer_norm", "float32", (1, 23), ODD, BACKWARD, "sum_of_tiles split"),
    ("layer_norm", "float32", (1, 23), ALIGNED, BACKWARD, "sum_of_tiles reloads"),
    ("rms_norm_rope", "bfloat16", (7, 1001), ALIGNED, BACKWARD, "sum_of_tiles several_rows"),
    ("rms_norm", "bfloat16", (7, 9), ALIGNED[20:], BACKWARD, "sum_of_tiles keeps_weights"),
    ("capped_row_bias", "float32", (7, 9), ALIGNED[20:], BACKWARD, "sum_of_tiles keeps_weights"),
    ("bias", "float32", (7, 2), ALIGNED, BACKWARD, "sum_of_tiles reloads"),
    ("bias", "bfloat16", (7, 2), ODD, BACKWARD, "sum_of_tiles split"),
    ("middle_rms_norm", "float32", (7, 1001), ODD, BACKWARD, "sum_of_tiles strided"),
)
def test_a_sum_over_many_tiles_a_program(case, kernel):
    run_in_mode(kernel, *case)


@pytest.mark.parametrize(
    ("variant", "dtype", "batch", "modes"),
    [
        ("causal", "float32", 1, "banded"),
        ("causal_capped", "float32", 1, "banded"),
        ("window", "float32", 1, "banded"),
        ("causal_bias", "float32", 2, "banded sum_of_tiles"),
        ("window_bias", "bfloat16", 3, "banded sum_of_tiles"),
    ],
)
def test_bands(variant, dtype, batch, modes, kernel):
    """Queries outnumber keys, so every band is chosen and the last windows pass the row's end."""
    shapes = [(batch + more, width + 40, width) for more in range(3) for width in ALIGNED]
    forward, _ = run_smallest(kernel, variant, dtype, shapes, BACKWARD, modes)
    assert "banded" in modes_of(forward)


@pytest.fixture
def long_offsets(monkeypatch):
    monkeypatch.setattr(RowCall, "needs_64_bit_offsets", True)


@pytest.mark.usefixtures("long_offsets")
@cases(
    ("softmax_where", "float32", (2, MANY), ODD, FORWARD, "streamed realigned"),
    ("smoothed_cross_entropy", "bfloat16", (1, 3), ODD, FORWARD, "split realigned"),
    ("smoothed_cross_entropy", "bfloat16", (3, MANY), ODD, FORWARD, "finished_together realigned"),
    ("add_rms_norm", "float32", (1, 23), ODD, BACKWARD, "sum_of_tiles split"),
    ("window_bias", "float32", (2, 50), ALIGNED, BACKWARD, "banded sum_of_tiles"),
    ("top_k", "float32", (2, 3), ODD, FORWARD, "by_blocks"),
    ("middle_top_k", "bfloat16", (2, 5), ODD, FORWARD, "held"),
    ("top_k_routing", "float32", (2, 5), ODD, FORWARD, "held"),
)
def test_64_bit_offsets(case, kernel):
    assert all(call.needs_64_bit_offsets for call in run_in_mode(kernel, *case))
