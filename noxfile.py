"""Checks in fresh environments. None of them needs a GPU. `nox -l` lists them."""

import tempfile
from pathlib import Path

import nox

nox.options.default_venv_backend = "uv|virtualenv"

PYTHON = "3.12"
IS_INSTALLED_AND_TYPED = """
import pathlib, sys, jaxfused
package = pathlib.Path(jaxfused.__file__).parent
assert package.is_relative_to(sys.prefix), f"{package} is not the installed copy"
assert (package / "py.typed").is_file(), "py.typed is missing"
"""


@nox.session(python="3.11")
def lint(session: nox.Session) -> None:
    """Run ruff on all the code, and mypy on the package."""
    session.install("-e", ".[flax,haiku]", "mypy", "ruff")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")


@nox.session
@nox.parametrize(
    ("python", "jax"),
    [
        nox.param("3.11", "jax==0.10.2", id="oldest"),
        nox.param(PYTHON, "jax==0.11.2", id="0.11.2"),
        nox.param(PYTHON, "jax", id="newest"),
    ],
)
def tests(session: nox.Session, jax: str) -> None:
    """Run the tests on one version of JAX. Arguments after `--` go to pytest."""
    session.install("--upgrade", "-e", ".[test]", jax)
    session.run("pytest", "-n", "auto", *session.posargs)


@nox.session(python=PYTHON)
@nox.parametrize(
    "pair",
    [
        nox.param(("jax-triton==0.3.1", "triton==3.6.*"), id="0.3.1"),
        nox.param(("jax-triton==0.4.1", "triton>=3.7"), id="0.4.1"),
    ],
)
def triton(session: nox.Session, pair: tuple[str, str]) -> None:
    """Lower every op's kernels through jax-triton, with warnings as errors."""
    # jax-triton needs the CUDA plugin's wheel to lower a kernel, but not CUDA's libraries.
    session.install("-e", ".[test]", *pair, "jax==0.11.2", "jax-cuda13-plugin==0.11.2")
    session.run(
        "pytest",
        "tests/test_self_check.py::test_every_case_lowers_for_an_h100[triton]",
        "tests/dispatch/test_imports.py::test_jax_triton_takes_over_without_pallas_triton",
        env={"JAX_PLATFORMS": "cpu", "PYTHONWARNINGS": "error"},
    )


@nox.session(python=PYTHON)
def docs(session: nox.Session) -> None:
    """Build the manual into site/, and fail on any warning."""
    session.install("-e", ".[docs]")
    session.run("mkdocs", "build", "--strict")


@nox.session(python=PYTHON)
def examples(session: nox.Session) -> None:
    """Run every example. SmolLM's download a model from the Hugging Face hub."""
    session.install("-e", ".[examples]")
    for example in sorted(Path("examples").glob("*.py")):
        session.run("python", example)
    for name in "generate", "perplexity", "finetune", "distil":
        session.run("python", "-m", f"examples.smollm.{name}")


@nox.session(python=PYTHON)
@nox.parametrize("form", [nox.param("wheel", id="wheel"), nox.param("sdist", id="sdist")])
def wheel(session: nox.Session, form: str) -> None:
    """Build a distribution, install it with JAX alone, and run it away from the sources."""
    session.install("hatchling")
    with tempfile.TemporaryDirectory() as folder:
        session.run("hatchling", "build", "--target", form, "--directory", folder)
        (distribution,) = Path(folder).iterdir()
        with session.chdir(folder):
            session.install("--force-reinstall", str(distribution))
            session.run("python", "-c", IS_INSTALLED_AND_TYPED)
            session.run("python", "-m", "jaxfused")
