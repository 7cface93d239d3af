"""Time a compiled JAX program: kernel time where CUPTI works, and else wall-clock time."""

import contextlib
import functools
import itertools
import statistics
import time
from collections.abc import Sequence
from typing import Any

import jax

ITERATIONS = 7
BURSTS = 8, 48
WALL_CLOCK_SECONDS = 0.4
# Compiler options for cuBLAS's own choice of kernel, which is made at once and without memory,
# and which a busy card cannot mislead.
UNTUNED = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


class Rotating(jax.stages.Wrapped):
    """Calls a program on each set of arguments in turn, so that the cache holds none of them.

    The profiler would trace a plain function, and see one set only.
    """

    def __init__(self, compiled: jax.stages.Compiled, arguments: Sequence[Sequence[Any]]) -> None:
        self.compiled, self.arguments = compiled, itertools.cycle(arguments)

    def __call__(self) -> Any:
        return self.compiled(*next(self.arguments))


@functools.cache
def method() -> str:
    """JAX's CUPTI timer needs a CUPTI library that matches the plugin, which not all have."""
    if jax.default_backend() == "gpu":
        with contextlib.suppress(Exception):
            _profiled(jax.jit(lambda x: -x).lower(1.0).compile(), 1.0, iterations=2)
            return "CUPTI"
    return "wall clock"


def kernel_times(
    compiled: jax.stages.Compiled, *args: Any, iterations: int = ITERATIONS
) -> list[tuple[str, float]]:
    """The name and median microseconds of each kernel launch, in launch order.

    The outputs of all iterations are alive at once, and `args` must not be donated. Copies that
    need no kernel are not seen. Without CUPTI there is one entry, the wall-clock time of a call.
    """
    if method() == "CUPTI":
        return _profiled(compiled, *args, iterations=iterations)
    if jax.default_backend() == "gpu":
        return [("wall clock", _back_to_back(compiled, *args))]
    return [("wall clock", in_turns([compiled], *args, iterations=iterations)[0])]


def _back_to_back(compiled: jax.stages.Compiled, *args: Any) -> float:
    """What one more call adds to a burst, which leaves out the wait for the first and the last."""

    def seconds(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls - 1):
            compiled(*args)
        jax.block_until_ready(compiled(*args))
        return time.perf_counter() - start

    short, long = (min(seconds(calls) for _ in range(3)) for calls in BURSTS)
    return 1e6 * (long - short) / (BURSTS[1] - BURSTS[0])


def _profiled(
    compiled: jax.stages.Compiled, *args: Any, iterations: int
) -> list[tuple[str, float]]:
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
