"""The sizes on both sides of each change of tiling, found by scanning."""

import itertools

import pytest

from tests.kernels.planning import (
    SMALL_CARD,
    checked_calls,
    modes_of,
    planned_calls,
    subject,
    tiling_of,
)

FULL = 2 * SMALL_CARD.multiprocessors + 1
WIDEST = 2**17


def kind_of(call):
    """A tiling's modes. Streamed ones are told apart by their sizes too, since they are few."""
    modes, tiling = modes_of(call), tiling_of(call)
    sizes = (tiling.chunk, tiling.chunks, tiling.warps) if "streamed" in modes else ()
    return modes - {"several_rows", "keeps_weights"}, sizes


def changes(kind_at, most):
    """Each `n` up to `most` whose kind is not that of `n + 1`."""

    def between(low, high):
        if kind_at(low) == kind_at(high):
            return []
        middle = (low + high) // 2
        return [low] if middle == low else between(low, middle) + between(middle, high)

    probes = sorted({round(most ** (step / 64)) for step in range(65)})
    return [n for low, high in itertools.pairwise(probes) for n in between(low, high)]


def check_both_sides(kernel, variant, dtype, shape_at, most):
    def kind_at(n):
        return list(map(kind_of, planned_calls(variant, dtype, shape_at(n))))

    thresholds = changes(kind_at, most)
    assert thresholds
    for n in sorted({*thresholds, *(n + 1 for n in thresholds)}):
        with subject(variant, shape_at(n)):
            calls = checked_calls(variant, kernel, dtype, shape_at(n))
            assert list(map(kind_of, calls)) == kind_at(n)


@pytest.mark.parametrize(
    ("variant", "dtype"),
    [
        ("softmax", "bfloat16"),
        ("rms_norm", "float32"),
        ("cross_entropy", "float32"),
        ("top_k", "bfloat16"),
    ],
)
def test_widths(variant, dtype, kernel):
    most = WIDEST if variant == "softmax" else WIDEST // 4
    check_both_sides(kernel, variant, dtype, lambda n: (1, FULL, 8 * n), most // 8)


@pytest.mark.ragged
def test_the_width_from_which_rows_are_realigned(kernel):
    check_both_sides(kernel, "log_softmax", "float16", lambda n: (1, FULL, 2 * n + 1), 2048)


def test_the_width_from_which_windows_are_banded(kernel):
    check_both_sides(kernel, "window", "float32", lambda n: (1, 50, 8 * n), 512)


@pytest.mark.ragged
def test_widths_along_a_middle_axis(kernel):
    check_both_sides(kernel, "middle_softmax", "float32", lambda n: (1, n, 37), 4096)


@pytest.mark.parametrize(
    ("variant", "width"), [("softmax", 40_000), ("cross_entropy", 40_000), ("rms_norm", 1000)]
)
def test_numbers_of_rows(variant, width, kernel):
    check_both_sides(kernel, variant, "float32", lambda n: (1, n, width), 4 * FULL)
