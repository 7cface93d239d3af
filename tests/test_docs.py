"""The examples in the manual and in the docstrings run, and print what they show.

A comment that starts a line of an example is the output of the code above it.
"""

import doctest
import pkgutil
import re
import sys
import tomllib
import types
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxfused
from tests.frameworks import require
from tests.ops import harness
from tests.ops.test_routing import ROUTERS
from tests.support import DEFAULT, ON_GPU, assert_close, normal

ROOT = Path(__file__).parent.parent


REFERENCE = re.findall(r"^::: (.*)", (ROOT / "docs/api.md").read_text(), re.M)


def blocks(page, start="", stop=None):
    """The examples of a page, or those from the heading `start` to the heading `stop`."""
    text = (ROOT / page).read_text()
    text = text[text.index(start) : stop and text.index(stop)]
    return re.findall(r"^```python\n(.*?)^```", text, re.M | re.S)


def run(page, **part):
    """Runs a page's examples in order, and returns the names that they define."""
    names = {}
    with np.printoptions(), jax.default_matmul_precision("highest"):
        for block in blocks(page, **part):
            exec(compile(block, page, "exec"), names)
    return names


def shown(page, **part):
    return re.findall(r"^# (.*)", "".join(blocks(page, **part)), re.M)


@pytest.fixture(autouse=True)
def default_back_end(monkeypatch):
    monkeypatch.delenv("JAXFUSED_IMPLEMENTATION", raising=False)


def anchors(path):
    headings = re.findall(r"^#+ (.*)", re.sub(r"(?s)```.*?```", "", path.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    pages = *ROOT.glob("*.md"), *ROOT.glob("docs/*.md")
    pattern = re.compile(r"\]\(([\w./-]*)(?:#([\w-]+))?\)")
    links = [(page, *link) for page in pages for link in pattern.findall(page.read_text())]
    assert links
    for page, file, anchor in links:
        target = page.parent / (file or page.name)
        assert target.exists(), f"{page.name} links to {file}"
        assert not anchor or anchor in anchors(target), f"{page.name} links to {file}#{anchor}"


@pytest.mark.parametrize("page", ["docs/recipes.md", "docs/numerics.md"])
def test_every_back_end_prints_what_the_page_shows(page, implementation, monkeypatch, capsys):
    monkeypatch.setenv("JAXFUSED_IMPLEMENTATION", implementation)
    run(page)
    assert capsys.readouterr().out.splitlines() == shown(page) != []


def test_fuse(capsys):
    run("docs/fuse.md")
    assert capsys.readouterr().out.splitlines() == shown("docs/fuse.md") != []


def test_meshes(capsys):
    run("docs/meshes.md")
    assert capsys.readouterr().out.splitlines() == shown("docs/meshes.md") != []


def test_adopting(implementation, monkeypatch, capsys):
    require("flax.linen")
    monkeypatch.setenv("JAXFUSED_IMPLEMENTATION", implementation)
    records = run("docs/adopting.md", stop="## qwix")["records"]
    assert capsys.readouterr().out.splitlines() == shown("docs/adopting.md", stop="## qwix") != []
    assert {record.implementation for record in records} == {implementation}


def test_adopting_with_qwix(capsys):
    require("qwix")
    run("docs/adopting.md")
    assert capsys.readouterr().out.splitlines() == shown("docs/adopting.md")


def test_the_readme_names_a_gpu_install_that_needs_no_triton():
    """PyTorch pins a Triton of its own, which jax-triton may not accept."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    [extra] = re.findall(r'those, install\s+`"\.\[(.+?)]"`', (ROOT / "README.md").read_text())
    requirements = " ".join(project["dependencies"] + project["optional-dependencies"][extra])
    assert "jax[cuda" in requirements
    assert "triton" not in requirements


def test_what_runs_where(capsys):
    page = "docs/what-runs-where.md"
    run(page)
    # The page shows an install that has jax-triton.
    printed = capsys.readouterr().out.replace(f" {DEFAULT} ", " triton ")
    printed = printed.replace("the fastest that is installed", "the fastest for this call")
    assert printed.split() == " ".join(shown(page)).split() != []


def follow_guide(page, monkeypatch):
    """Makes a module of each example that starts with a file's name, and runs the last example."""
    *files, tests = blocks(page)
    for source in files:
        name = re.match(r"# (\S+)\.py", source)[1].replace("/", ".")
        package = name.rpartition(".")[0]
        monkeypatch.setitem(sys.modules, package, types.ModuleType(package))
        monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
        exec(source, vars(sys.modules[name]))
    exec(tests, names := {})
    return names


def test_the_guide_to_a_row_op(implementation, monkeypatch):
    names = follow_guide("docs/adding-a-row-op.md", monkeypatch)
    record = names["record"]
    monkeypatch.setitem(harness.ORACLES, record.function, record.oracle)
    for x in normal((5, 769), "bfloat16"), normal((2, 30_000)):
        harness.check(record.function, implementation, **record.arguments(x))


def test_the_guide_to_a_matrix_op(implementation, exact_products, monkeypatch):
    follow_guide("docs/adding-a-matrix-op.md", monkeypatch)["test_dense_relu"](implementation)


def test_readme(capsys):
    names = run("README.md")
    assert float(names["value"]) == pytest.approx(np.log(names["VOCABULARY"]), rel=0.01)
    assert all(0 < abs(gradient).max() < np.inf for gradient in names["gradients"].values())
    _, *records = map(str.split, capsys.readouterr().out.splitlines())
    assert {"mixture_of_experts", "linear_cross_entropy_with_gradients"} <= {r[0] for r in records}
    assert all(("xla" in record) != ON_GPU for record in records)


def test_layers():
    require("flax.nnx")
    y = run("docs/layers.md")["y"]
    assert y.shape == (2, 16, 64)
    # Every token is the same, so every query gets the same result, however many keys it sees.
    assert_close(y, np.broadcast_to(y[0, 0], y.shape))


def test_the_reference_lists_every_public_name():
    assert {f"jaxfused.{name}" for name in jaxfused.__all__} <= set(REFERENCE)


@pytest.mark.parametrize("name", REFERENCE)
def test_every_back_end_prints_what_the_docstring_shows(name, implementation, monkeypatch):
    monkeypatch.setenv("JAXFUSED_IMPLEMENTATION", implementation)
    require(name.rpartition(".")[0])
    subject = pkgutil.resolve_name(name)
    examples = doctest.DocTestParser().get_doctest(subject.__doc__, {}, name, None, None)
    runner = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE)
    with np.printoptions(), jax.default_matmul_precision("highest"):
        failed, attempted = runner.run(examples)
    assert not failed
    assert attempted or isinstance(subject, type), "every public function has an example"


@pytest.mark.parametrize(("row", "router"), list(enumerate(ROUTERS)))
def test_the_router_table_has_the_tested_calls(row, router):
    table = re.findall(
        r"\| (\d+) \| `(top_k_routing.*)` \|", (ROOT / "docs/recipes.md").read_text()
    )
    (listed, call), (experts, options) = table[row], ROUTERS[router]
    assert int(listed) == experts
    logits = normal((4, experts))
    names = {**vars(jaxfused), "logits": logits, "bias": options.get("selection_bias")}
    expected = jaxfused.top_k_routing(logits, **options)
    jax.tree.map(np.testing.assert_array_equal, eval(call, names), expected)
