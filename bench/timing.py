"""Time a compiled JAX program: kernel time on a GPU, wall-clock time elsewhere."""

import statistics
import time
from collections.abc import Sequence
from typing import Any

import jax

ITERATIONS = 7
WALL_CLOCK_SECONDS = 0.4


def kernel_times(
    compiled: jax.stages.Compiled, *args: Any, iterations: int = ITERATIONS
) -> list[tuple[str, float]]:
    """The name and median microseconds of each kernel launch, in launch order.

    The outputs of all iterations are alive at once, and `args` must not be donated. Copies that
    need no kernel are not seen. Without a GPU there is one entry, the wall-clock time of a call.
    """
    if jax.default_backend() != "gpu":
        return [("wall clock", in_turns([compiled], *args, iterations=iterations)[0])]

    from jax.experimental.mosaic.gpu.profiler import Cupti

    # Detaching CUPTI after every measurement is slow, and unsafe beside CUDA graphs.
    measure = Cupti(finalize=False).measure(compiled, aggregate=False, iterations=iterations)
    _, runs = measure(*args)
    if runs is None:
        raise RuntimeError("the profiler saw no kernel")
    if iterations == 1:
        runs = [runs]
    return [
        (launches[0][0], 1e3 * statistics.median(milliseconds for _, milliseconds in launches))
        for launches in zip(*runs, strict=True)
    ]


def microseconds(compiled: jax.stages.Compiled, *args: Any, iterations: int = ITERATIONS) -> float:
    """The sum of `kernel_times`."""
    return sum(duration for _, duration in kernel_times(compiled, *args, iterations=iterations))


def in_turns(
    programs: Sequence[jax.stages.Compiled], *args: Any, iterations: int = ITERATIONS
) -> list[float]:
    """Each program's median wall-clock microseconds. Taking turns, they meet the same noise."""

    def seconds(program: jax.stages.Compiled) -> float:
        start = time.perf_counter()
        jax.block_until_ready(program(*args))
        return time.perf_counter() - start

    rounds: list[list[float]] = []
    deadline = time.perf_counter() + WALL_CLOCK_SECONDS
    while len(rounds) < iterations or time.perf_counter() < deadline:
        rounds.append([seconds(program) for program in programs])
    return [1e6 * statistics.median(times) for times in zip(*rounds, strict=True)]
