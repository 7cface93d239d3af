"""`python -m jaxfused`: check and time every op, in both directions, on the default device."""

import functools
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxfused
from jaxfused._dispatch.explain import Record
from jaxfused._self_check.cases import Case, Function, Input, cases
from jaxfused._self_check.inputs import normal

TOLERANCE = 1e-4
# XLA would spend seconds on tuning each product.
UNTUNED: dict[str, str | bool] = {
    "xla_gpu_autotune_level": "0",
    "xla_gpu_enable_triton_gemm": False,
}
LINE = "{:24} {:14} {:27} {:>9} {:>9} {:>10} {:>10} {:>8}  {}"


def floats(tree: object) -> list[jax.Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if leaf.dtype == jnp.float32]


def both_directions(
    fn: Function, inputs: Sequence[Input], cotangents: Sequence[jax.Array]
) -> tuple[Sequence[jax.Array], Sequence[jax.Array]]:
    """`fn`'s results, and its gradients in its float inputs."""

    def forward(*variables: jax.Array) -> tuple[list[jax.Array], list[jax.Array]]:
        remaining = iter(variables)
        arguments = [next(remaining) if floats(given) else given for given in inputs]
        results = jax.tree.leaves(fn(*arguments))
        return floats(results), results

    _, backward, results = jax.vjp(forward, *floats(inputs), has_aux=True)
    # In a model other layers run in between, so XLA cannot merge the two directions.
    results, backward = lax.optimization_barrier((results, backward))
    return results, backward(cotangents) if cotangents else ()


@jax.jit
def error(actual: jax.Array, expected: jax.Array) -> jax.Array:
    """The largest error relative to its row's size. A NaN or a wrong integer is infinite."""
    if expected.dtype != jnp.float32:
        return jnp.where(jnp.array_equal(actual, expected), 0, jnp.inf)
    sizes = jnp.abs(jnp.atleast_1d(expected)).max(-1, keepdims=True)
    # A gradient's terms can cancel to nothing, so no row counts as smaller than the average.
    errors = jnp.abs(actual - expected) / jnp.maximum(sizes, sizes.mean())
    return jnp.where(jnp.isnan(errors), jnp.inf, errors).max()


def microseconds(run: Callable[[], object], calls: int) -> float:
    """The wall-clock time of one call, in the best of three bursts."""

    def burst() -> float:
        start = time.perf_counter()
        for _ in range(calls - 1):
            run()
        jax.block_until_ready(run())
        return time.perf_counter() - start

    return 1e6 * min(burst() for _ in range(3)) / calls


class Prepared(NamedTuple):
    case: Case
    arguments: tuple[Sequence[Input], Sequence[np.ndarray]]  # The inputs and the cotangents.
    records: Sequence[Record]
    programs: list[Future[jax.stages.Compiled]]  # Ours comes before plain JAX's.


def prepare(case: Case, pool: Executor) -> Prepared:
    results = floats(jax.eval_shape(case.plain, *case.inputs))
    cotangents = [normal(*result.shape, seed=seed) for seed, result in enumerate(results, 2)]
    arguments, program = (case.inputs, cotangents), jax.jit(both_directions, static_argnums=0)
    with jax.default_matmul_precision("highest"):  # TF32's errors would be over the tolerance.
        records = jaxfused.explain(program, case.fused, *arguments)
        lowered = [program.lower(fn, *arguments) for fn in (case.fused, case.plain)]
    return Prepared(case, arguments, records, [pool.submit(x.compile, UNTUNED) for x in lowered])


def check(prepared: Prepared, calls: int) -> tuple[bool, set[str]]:
    """Print the case's line, and return whether it is right and why any call got no kernel."""
    case, records, arguments = prepared.case, prepared.records, jax.device_put(prepared.arguments)
    fused, plain = (functools.partial(each.result(), *arguments) for each in prepared.programs)
    errors = [
        max(float(error(*pair)) for pair in zip(actual, expected, strict=True))
        for actual, expected in zip(fused(), plain(), strict=True)
        if expected
    ]
    right = max(errors) <= TOLERANCE
    fused_time, plain_time = microseconds(fused, calls), microseconds(plain, calls)
    shape = (floats(case.inputs) or jax.tree.leaves(case.inputs))[0].shape
    line = LINE.format(
        case.name,
        "x".join(map(str, shape)),
        ", ".join(dict.fromkeys(record.implementation for record in records)) or "xla",
        f"{errors[0]:.1e}",
        f"{errors[1]:.1e}" if errors[1:] else "-",
        f"{fused_time:,.0f} us",
        f"{plain_time:,.0f} us",
        f"{plain_time / fused_time:.2f}x",
        "ok" if right else "WRONG",
    )
    print(line, flush=True)
    return right, {record.reason for record in records if record.implementation == "xla"}


def main() -> int:
    device = jax.devices()[0]
    # A GPU needs large arrays and many calls in flight before its kernels outweigh Python.
    millions, calls = (1, 2) if device.platform == "cpu" else (32, 20)
    print(f"JAX {jax.__version__} on {device.device_kind}, in float32.")
    with warnings.catch_warnings(action="ignore"):  # The warning would say the same.
        [probe] = jaxfused.explain(jaxfused.softmax, normal(8, 128))
    if probe.implementation == "xla":
        print(f"No kernels: {probe.reason}.")
    print("Errors are against plain JAX, relative to the row's size.")
    print("Times are wall-clock, for both directions, with products in full precision.\n")
    header = "op", "shape", "ran on", "error", "gradient", "jaxfused", "plain JAX", "speed-up", ""
    print(LINE.format(*header).rstrip(), flush=True)

    with ThreadPoolExecutor() as pool:  # Compiling takes most of the time.
        every = [prepare(case, pool) for case in cases(millions)]
    outcomes = {prepared.case.name: check(prepared, calls) for prepared in every}
    wrong = [name for name, (right, _) in outcomes.items() if not right]
    print()
    for reason in sorted({reason for _, reasons in outcomes.values() for reason in reasons}):
        print(f"Why xla: {reason}.")
    print(f"Wrong: {', '.join(wrong)}." if wrong else f"All {len(outcomes)} ops are right.")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
