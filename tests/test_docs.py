"""The documentation's examples run and print what they show, and its signatures are the real ones.

A comment that starts a line of an example is the output of the code above it.
"""

import inspect
import re
import sys
import types
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxfused
from jaxfused._ops import self_check
from tests.frameworks import require
from tests.ops import harness
from tests.ops.test_routing import ROUTERS
from tests.support import DEFAULT, KERNEL, ON_GPU, assert_close, normal

ROOT = Path(__file__).parent.parent


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def run(page):
    """Runs a page's examples in order, and returns the names that they define."""
    names = {}
    with np.printoptions(), jax.default_matmul_precision("highest"):
        for block in blocks(page, "python"):
            exec(compile(block, page, "exec"), names)
    return names


def shown(page):
    return re.findall(r"^# (.*)", "".join(blocks(page, "python")), re.M)


@pytest.fixture(autouse=True)
def default_back_end(monkeypatch):
    monkeypatch.delenv("JAXFUSED_IMPLEMENTATION", raising=False)


def anchors(path):
    headings = re.findall(r"^#+ (.*)", re.sub(r"(?s)```.*?```", "", path.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    pages = ROOT / "README.md", *ROOT.glob("docs/*.md")
    pattern = re.compile(r"\]\(([\w./-]*)(?:#([\w-]+))?\)")
    links = [(page, *link) for page in pages for link in pattern.findall(page.read_text())]
    assert links
    for page, file, anchor in links:
        target = page.parent / (file or page.name)
        assert target.exists(), f"{page.name} links to {file}"
        assert not anchor or anchor in anchors(target), f"{page.name} links to {file}#{anchor}"


@pytest.mark.parametrize("page", ["docs/api.md", "docs/numerics.md"])
def test_every_back_end_prints_what_the_page_shows(page, implementation, monkeypatch, capsys):
    monkeypatch.setenv("JAXFUSED_IMPLEMENTATION", implementation)
    run(page)
    assert capsys.readouterr().out.splitlines() == shown(page) != []


def test_meshes(capsys):
    run("docs/meshes.md")
    assert capsys.readouterr().out.splitlines() == shown("docs/meshes.md") != []


def test_adopting(implementation, monkeypatch, capsys):
    require("flax.linen")
    monkeypatch.setenv("JAXFUSED_IMPLEMENTATION", implementation)
    records = run("docs/adopting.md")["records"]
    assert capsys.readouterr().out.splitlines() == shown("docs/adopting.md") != []
    assert {record.implementation for record in records} == {implementation}


def test_what_runs_where(capsys):
    page = "docs/what-runs-where.md"
    run(page)
    # The page shows a JAX that has Pallas-Triton.
    printed = capsys.readouterr().out.replace(f" {DEFAULT} ", " pallas_triton ")
    printed = printed.replace("this JAX has no Pallas-Triton", "the fastest for this call")
    assert printed.split() == " ".join(shown(page)).split() != []


def test_the_op_in_the_contributing_page(implementation, monkeypatch):
    monkeypatch.setattr(self_check, "LINES", {})
    monkeypatch.setitem(sys.modules, "jaxfused._ops.l2", types.ModuleType("jaxfused._ops.l2"))
    *files, tests = blocks("docs/contributing.md", "python")
    for source in files:
        module = types.ModuleType(re.match(r"# (\S+)\.py", source)[1].replace("/", "."))
        monkeypatch.setitem(sys.modules, module.__name__, module)
        exec(source, vars(module))
    exec(tests, names := {})
    record = names["record"]
    monkeypatch.setitem(harness.ORACLES, record.function, record.oracle)
    for x in normal((5, 769), "bfloat16"), normal((2, 30_000)):
        harness.check(record.function, implementation, **record.arguments(x))
    assert list(self_check.LINES) == [record.function.__name__]


def test_readme(capsys):
    names = run("README.md")
    for gradient, name in zip(names["gradients"], ("x", "scale"), strict=True):
        assert jax.typeof(gradient).shape == names[name].shape
        assert 0 < float(abs(gradient).max()) < np.inf
    _, *records = map(str.split, capsys.readouterr().out.splitlines())
    ops = ["rms_norm", "top_k_routing", "cross_entropy"]
    assert [record[0] for record in records] == ops + [f"{op}_backward" for op in ops[::-1]]
    assert all((KERNEL if ON_GPU else "xla") in record for record in records)


def test_layers():
    require("flax.nnx")
    y = run("docs/layers.md")["y"]
    assert y.shape == (2, 16, 64)
    # Every token is the same, so every query gets the same result, however many keys it sees.
    assert_close(y, np.broadcast_to(y[0, 0], y.shape))


@pytest.mark.parametrize("name", jaxfused.__all__)
def test_the_api_page_has_the_real_signature(name):
    parameters = inspect.signature(getattr(jaxfused, name)).parameters.values()
    signature = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    signature = str(signature).replace(repr(jax.nn.silu), "jax.nn.silu")
    assert f" {name}{signature}" in " ".join(["", *"".join(blocks("docs/api.md", "text")).split()])


@pytest.mark.parametrize(("row", "router"), list(enumerate(ROUTERS)))
def test_the_router_table_has_the_tested_calls(row, router):
    table = re.findall(r"\| (\d+) \| `(top_k_routing.*)` \|", (ROOT / "docs/api.md").read_text())
    (listed, call), (experts, options) = table[row], ROUTERS[router]
    assert int(listed) == experts
    logits = normal((4, experts))
    names = {**vars(jaxfused), "logits": logits, "bias": options.get("selection_bias")}
    expected = jaxfused.top_k_routing(logits, **options)
    jax.tree.map(np.testing.assert_array_equal, eval(call, names), expected)
