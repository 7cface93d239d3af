"""Time a compiled JAX program: kernel time where CUPTI works, and else wall-clock time."""

import contextlib
import functools
import itertools
import statistics
import time
from collections.abc import Sequence

import jax

ITERATIONS = 7
SHORT_BURST, LONG_BURST = 8, 48


class Rotating(jax.stages.Wrapped):
    """Calls a program on each set of arguments in turn, so that the cache holds none of them.

    The profiler would trace a plain function, and see one set only.
    """

    def __init__(
        self, compiled: jax.stages.Compiled, arguments: Sequence[Sequence[object]]
    ) -> None:
        self.compiled, self.arguments = compiled, itertools.cycle(arguments)

    def __call__(self) -> object:
        return self.compiled(*next(self.arguments))


def _negation(x: jax.Array | float) -> Rotating:
    return Rotating(jax.jit(lambda x: -x).lower(x).compile(), [(x,)])


@functools.cache
def method() -> str:
    """JAX's CUPTI timer needs a CUPTI library that matches the plugin, which not all have."""
    if jax.default_backend() == "gpu":
        with contextlib.suppress(Exception):
            _profiled(_negation(1.0), iterations=2)
            return "CUPTI"
    return "wall clock"


def ceiling(x: jax.Array) -> float:
    """The bytes a second that negating `x` moves, reads and writes together."""
    negate = _negation(x)
    # The first runs also wake the card from idle.
    return 2e6 * x.nbytes / min(sum(us for _, us in kernel_times(negate, 15)) for _ in range(3))


def burst_seconds(call: Rotating, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls - 1):
        call()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def kernel_times(call: Rotating, iterations: int) -> list[tuple[str, float]]:
    """The name and median microseconds of each kernel launch, in launch order.

    The outputs of all iterations are alive at once, and copies that need no kernel are not seen.
    Without CUPTI there is one entry: what one more call adds to a burst by the wall clock.
    """
    if method() == "CUPTI":
        return _profiled(call, iterations)
    short, long = (min(burst_seconds(call, n) for _ in range(3)) for n in (SHORT_BURST, LONG_BURST))
    return [("wall clock", 1e6 * (long - short) / (LONG_BURST - SHORT_BURST))]


def _profiled(call: Rotating, iterations: int) -> list[tuple[str, float]]:
    from jax.experimental.mosaic.gpu.profiler import Cupti

    # Detaching CUPTI after every measurement is slow, and unsafe beside CUDA graphs.
    _, runs = Cupti(finalize=False).measure(call, aggregate=False, iterations=iterations)()
    if runs is None:
        raise RuntimeError("the profiler saw no kernel")
    if iterations == 1:
        runs = [runs]
    return [
        (launches[0][0], 1e3 * statistics.median(milliseconds for _, milliseconds in launches))
        for launches in zip(*runs, strict=True)
    ]
