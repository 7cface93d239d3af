"""Whole models with and without jaxfused: `python -m bench.models`.

A training step is the loss and its gradients, without an optimiser. A CPU runs tiny sizes.
"""

import argparse
import contextlib
import json
import traceback
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bench import environment, results, tables, timing
from bench.model_cases import Case, cases

# Both sides round to bfloat16, in different places.
LOSS_TOLERANCE = 0.01
ARRAY_TOLERANCE = 0.1
LARGEST_COMPARED_ARRAY = 2**21
# Larger arrays are repeated on the device, which is worth a compile.
LARGEST_FROM_HOST = 2**25

Row = dict[str, Any]


def random_arguments(case: Case) -> Any:
    """Fills shapes from the host, so that initialising a model compiles next to nothing."""
    rng = np.random.default_rng(0)
    noise = 0.03 * rng.standard_normal(2**20 + 7, np.float32)

    def fill(path: Any, leaf: jax.ShapeDtypeStruct) -> Any:
        if jnp.issubdtype(leaf.dtype, jnp.integer):  # Token ids, and a cache's index.
            values = rng.integers(8, case.vocabulary if leaf.ndim else 32, leaf.shape, leaf.dtype)
        elif "scale" in jax.tree_util.keystr(path):
            values = np.ones(leaf.shape, leaf.dtype)
        else:
            start = np.roll(noise, rng.integers(noise.size))[: leaf.size]
            resize = np.resize if leaf.size <= LARGEST_FROM_HOST else jnp.resize
            values = resize(start.astype(leaf.dtype), leaf.shape)
        array = jax.device_put(values, jax.devices()[0])
        return jax.new_ref(array) if leaf.is_ref else array

    return jax.tree.map_with_path(fill, case.arguments)


def disagreement(plain: tuple[jax.Array, Any], fused: tuple[jax.Array, Any]) -> str | None:
    """How two steps' results differ, if they do. The largest arrays stay on the device."""

    def flatten(tree: Any) -> np.ndarray:
        small = [leaf for leaf in jax.tree.leaves(tree) if leaf.size <= LARGEST_COMPARED_ARRAY]
        return np.concatenate([np.asarray(leaf).astype(np.float32).ravel() for leaf in small])

    tolerances = {"losses": LOSS_TOLERANCE, "arrays": ARRAY_TOLERANCE}
    for (name, tolerance), *both in zip(tolerances.items(), plain, fused, strict=True):
        expected, actual = map(flatten, both)
        error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
        if not error <= tolerance:
            return f"the {name} differ by {error:.3g} of their size"
    return None


def measure(case: Case, programs: list[jax.stages.Compiled], profile: bool) -> Row | None:
    """One row of results, or None if the plain and the fused program disagree."""
    arguments = random_arguments(case)
    problem = disagreement(*(program(*arguments) for program in programs))
    if case.step.startswith("training"):
        # Steps this long make a card throttle, which taking turns shares between the two.
        times = timing.in_turns(programs, *arguments, iterations=5)
    else:
        times = [timing.microseconds(program, *arguments, iterations=5) for program in programs]
    plain_ms, fused_ms = (time / 1e3 for time in times)
    plain_gib, fused_gib = (p.memory_analysis().temp_size_in_bytes / 2**30 for p in programs)
    met = plain_ms / fused_ms >= case.target.speedup
    met = met and fused_gib / plain_gib <= case.target.memory_ratio
    verdict = f"{case.target.text}: {'met' if met else 'missed'}"
    print(
        f"{title(case.model, case.step)} {plain_ms:8.3f} {fused_ms:8.3f} "
        f"{plain_ms / fused_ms:7.3f}x {plain_gib:9.2f} {fused_gib:9.2f}  "
        f"{f'not stored: {problem}' if problem else verdict}",
        flush=True,
    )
    if profile:
        for variant, program in zip(("plain", "fused"), programs, strict=True):
            print(tables.costliest(variant, timing.kernel_times(program, *arguments, iterations=1)))
    if problem:
        return None
    return {
        "model": case.model,
        "step": case.step,
        "plain_ms": plain_ms,
        "fused_ms": fused_ms,
        "plain_temp_gib": plain_gib,
        "fused_temp_gib": fused_gib,
        "target": case.target.text,
        "met": met,
    }


def title(model: str, step: str) -> str:
    return f"{model:43} {step:23}"


@contextlib.contextmanager
def reporting_failure(case: Case) -> Iterator[None]:
    """One step's failure does not cost the others their compiled programs."""
    try:
        yield
    except Exception:
        print(f"{title(case.model, case.step)} failed:\n{traceback.format_exc(-3)}", flush=True)


def kept_rows(path: Path, described: dict[str, Any]) -> tuple[Path, list[Row]]:
    """Where part of a run goes, and the rows that it joins. It joins none of another setup."""
    if not path.exists():
        return path, []
    stored = json.loads(path.read_text())
    if results.setup(stored["environment"]) == results.setup(described):
        return path, stored["rows"]
    return path.with_stem(f"{path.stem}-partial"), []


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.models", description=__doc__)
    parser.add_argument("--output", metavar="DIR", type=Path, default=results.DIRECTORY)
    parser.add_argument("--name", default="models", help="of the file, for a further run")
    parser.add_argument("--profile", action="store_true", help="print the costliest kernels")
    parser.add_argument(
        "--only",
        metavar="REGEX",
        type=results.pattern,
        help="measure the steps whose 'model step' matches, and keep the other stored rows",
    )
    args = parser.parse_args(argv)

    every = cases(full_size=jax.default_backend() == "gpu")
    chosen = [c for c in every if not args.only or args.only.search(f"{c.model} {c.step}")]
    if not chosen:
        parser.error(f"no model or step matches {args.only.pattern!r}")
    compiling = []
    with ThreadPoolExecutor() as pool:
        for case in chosen:
            print(f"compiling {case.model}: {case.step}", flush=True)
            step = jax.jit(case.run, static_argnums=0)
            with reporting_failure(case):
                lowered = (step.lower(fused, *case.arguments) for fused in (False, True))
                futures = [pool.submit(each.compile, case.compiler_options) for each in lowered]
                compiling.append((case, futures))

    args.output.mkdir(parents=True, exist_ok=True)
    path, described = args.output / f"{args.name}.json", environment.describe()
    path, kept = kept_rows(path, described) if args.only else (path, [])
    rows, measured = {(row["model"], row["step"]): row for row in kept}, 0
    print(f"{title('model', 'step')} plain ms fused ms speed-up plain GiB fused GiB  target")
    for case, futures in compiling:
        with reporting_failure(case):
            if row := measure(case, [future.result() for future in futures], args.profile):
                rows[case.model, case.step], measured = row, measured + 1
                stored = {"environment": described, "rows": list(rows.values())}
                path.write_text(json.dumps(stored, indent=2) + "\n")
    if measured < len(chosen):
        raise SystemExit("Some steps failed, or disagree with plain JAX.")


if __name__ == "__main__":
    main()
