"""Time a compiled JAX program: kernel time on a GPU, wall-clock time elsewhere."""

import statistics
import time
from typing import Any

import jax

ITERATIONS = 7
WALL_CLOCK_SECONDS = 0.2


def kernel_times(
    compiled: jax.stages.Compiled, *args: Any, iterations: int = ITERATIONS
) -> list[tuple[str, float]]:
    """The name and median microseconds of each kernel launch, in launch order.

    The outputs of all iterations are alive at once, and `args` must not be donated. Copies that
    need no kernel are not seen. Without a GPU there is one entry, the best wall-clock time.
    """
    if jax.default_backend() != "gpu":
        return [("wall clock", _wall_clock(compiled, args, iterations))]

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


def _wall_clock(compiled: jax.stages.Compiled, args: tuple[Any, ...], iterations: int) -> float:
    jax.block_until_ready(compiled(*args))
    seconds: list[float] = []
    deadline = time.perf_counter() + WALL_CLOCK_SECONDS
    while len(seconds) < iterations or time.perf_counter() < deadline:
        start = time.perf_counter()
        jax.block_until_ready(compiled(*args))
        seconds.append(time.perf_counter() - start)
    return 1e6 * min(seconds)  # Other processes only ever add time.
