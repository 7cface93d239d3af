"""Which cases of each parametrised test run without `--exhaustive`.

A test's grid is the product of its `parametrize` lists and its fixtures' parameters. Most faults
need one value to show and not a certain combination, so the default suite runs a covering set:

1. Each back end gets a few cases in which every entry of every list appears at least once. A
   test with 9 options and 3 dtypes runs 9 of its 27 cases on a back end.
2. `pallas_triton` gets one case if `triton` is installed too, since it runs the kernels that
   `triton` has just run.
3. A test that is marked `all_cases` keeps its whole grid, and a case that is marked `exhaustive`
   is left out.

A combination that matters belongs in one `parametrize` list, as `("dtype", "width")`, or under
`all_cases`. The choice depends only on the order of the lists, so it is the same on every run.
"""

import collections

from tests.support import DEFAULT

BACKEND_PARAMETERS = ("implementation", "wide_implementation", "kernel", "backend")


def chosen(items):
    """Return those of pytest's items that the default suite runs."""
    groups = collections.defaultdict(list)
    for item in items:
        if not item.get_closest_marker("exhaustive"):
            test = item.nodeid.partition("[")[0]
            groups[test, _backend(item)].append(item)
    kept = set()
    for (_, backend), cases in groups.items():
        kept.update(case for case in cases if case.get_closest_marker("all_cases"))
        if backend == "pallas_triton" and backend != DEFAULT:
            kept.add(cases[0])
        else:
            kept.update(covering({case: _entries(case) for case in cases}))
    return [item for item in items if item in kept]


def covering(cases):
    """Return a few keys of `cases` whose sets of entries together hold every entry."""
    uses = dict.fromkeys(set().union(*cases.values()), 0)

    def merit(case):
        """New entries count first. Rarely used ones break a tie, which varies the combinations."""
        counts = [uses[entry] for entry in cases[case]]
        return counts.count(0), -sum(counts)

    picked = []
    while not picked or 0 in uses.values():
        best = max(cases, key=merit)
        picked.append(best)
        for entry in cases[best]:
            uses[entry] += 1
    return picked


def _parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _backend(item):
    values = (_parameters(item).get(name) for name in BACKEND_PARAMETERS)
    return next((value for value in values if isinstance(value, str)), None)


def _entries(item):
    """Return the entry that a case takes from each of its test's lists."""
    parameters = _parameters(item)
    lists = {name: (name,) for name in parameters}
    for mark in item.iter_markers("parametrize"):
        names = mark.args[0] if mark.args else mark.kwargs["argnames"]
        if isinstance(names, str):
            names = names.replace(",", " ").split()
        lists |= dict.fromkeys(names, tuple(names))
    # Cases share a list's objects, and not all of those can be hashed or compared.
    return {(names, *(id(parameters[name]) for name in names)) for names in lists.values()}
