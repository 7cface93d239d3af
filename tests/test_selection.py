"""The rule by which the default suite picks its cases."""

import itertools

import pytest

from tests import selection

TESTS = """
import pytest

@pytest.mark.parametrize("implementation", ["xla", "interpret"])
@pytest.mark.parametrize(("rows", "options"), [(1, {}), (1, {"a": 1}), (2, {}), (2, {"a": 1})])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_grid(implementation, rows, options, dtype): ...

@pytest.mark.all_cases
@pytest.mark.parametrize("a", [1, 2])
@pytest.mark.parametrize("b", [1, 2])
def test_marked(a, b): ...

@pytest.mark.parametrize("a", [1, pytest.param(2, marks=pytest.mark.exhaustive)])
def test_plain(a): ...
"""


@pytest.mark.parametrize("sizes", [(1,), (9, 3), (2, 2, 2), (3, 7, 2)], ids=str)
def test_a_covering_set_is_as_long_as_the_longest_list(sizes):
    grid = {case: set(enumerate(case)) for case in itertools.product(*map(range, sizes))}
    picked = selection.covering(grid)
    assert len(picked) == max(sizes)
    assert [len(set(column)) for column in zip(*picked, strict=True)] == list(sizes)


def test_every_entry_runs_on_a_kernel_and_marked_tests_stay_whole(pytester):
    pytester.makeini("[pytest]\nmarkers =\n all_cases\n exhaustive")
    kept = selection.chosen(pytester.getitems(TESTS))
    names = [item.originalname for item in kept]
    assert [names.count(name) for name in ("test_grid", "test_marked", "test_plain")] == [8, 4, 1]
    grid = [item.callspec.params for item in kept if item.originalname == "test_grid"]
    on_a_kernel = [case for case in grid if case["implementation"] == "interpret"]
    assert len({(case["rows"], len(case["options"])) for case in on_a_kernel}) == 4
    assert {case["dtype"] for case in on_a_kernel} == {"float32", "bfloat16"}
