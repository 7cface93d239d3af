"""Compile, check and time the JAX providers, inside a worker process."""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any

import jax
import jax.numpy as jnp

import jaxfused
from bench import checking, jax_expressions, timing
from bench.case import Case, Operand, Shape
from bench.providers import Job, Result, failure

COMPILE_THREADS = 3
# When no compile ends for this long, those left are given up.
COMPILE_PATIENCE_SECONDS = 40
# Smaller arrays come from the host, which needs no compile.
DEVICE_ELEMENTS = 2**22
# CUDA graphs may reorder launches between iterations, which the profiler refuses.
COMPILER_OPTIONS = {"xla_gpu_enable_command_buffer": ""}


def ceiling(nbytes: int) -> float:
    """The bytes a second that a float32 negation moves, reads and writes together."""
    x = _noise((nbytes // 4,), "float32").compile()(0)
    negate = jax.jit(jnp.negative).lower(x).compile()
    # The first runs also wake the card from idle.
    return 2e6 * nbytes / min(timing.microseconds(negate, x, iterations=15) for _ in range(3))


def _spec(operand: Operand) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(operand.shape, jnp.dtype(operand.dtype))


def _arguments(job: Job) -> tuple[Any, ...]:
    operands = job.case.operands
    return (operands, job.case.cotangents) if job.direction == "train" else (operands,)


def _program(job: Job) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    build = jax_expressions.train if job.direction == "train" else jax_expressions.forward
    return build(job.case, job.provider), jax.tree.map(_spec, _arguments(job))


def _lower(job: Job) -> jax.stages.Lowered:
    function, specs = _program(job)
    return jax.jit(function).lower(*specs)


def _noise(shape: Shape, dtype: str, deviation: float = 1.0) -> jax.stages.Lowered:
    def draw(seed: jax.Array) -> jax.Array:
        # Drawn in half precision, there would be only a few hundred distinct values.
        noise = jax.random.normal(jax.random.key(seed), shape, jnp.float32)
        return (deviation * noise).astype(dtype)

    return jax.jit(draw).lower(0)


def _comparison(shape: Shape, dtype: Any, axis: int, tolerance: float) -> jax.stages.Lowered:
    def compare(*arrays: jax.Array) -> tuple[jax.Array, jax.Array]:
        actual, expected = (array.astype(jnp.float32) for array in arrays)
        return checking.compare(actual, expected, axis, tolerance)

    spec = jax.ShapeDtypeStruct(shape, dtype)
    return jax.jit(compare).lower(spec, spec)


def _reference(job: Job) -> Job:
    return dataclasses.replace(job, provider="xla")


class Runner:
    """Traces on this thread, since tracing holds the GIL, and compiles on others."""

    def __init__(self, jobs: list[Job]) -> None:
        jax.config.update("jax_enable_compilation_cache", False)
        self.jobs = jobs
        self.pool = futures.ThreadPoolExecutor(COMPILE_THREADS)
        self.programs: dict[tuple[str, ...], futures.Future[jax.stages.Compiled]] = {}
        self.helpers: dict[tuple[Any, ...], futures.Future[jax.stages.Compiled]] = {}
        self.settled: dict[tuple[str, ...], Result] = {}
        self.compile_seconds: dict[tuple[str, ...], float] = {}
        self.implementations: dict[tuple[str, ...], str] = {}
        self.wall_clock: dict[tuple[str, ...], float] = {}
        # This also starts the compiler and the profiler, which is no op's cost.
        self.probe = _noise((1024,), "float32").compile()
        timing.microseconds(self.probe, 0)

    def start(self) -> None:
        """Compile the cold cases one after another, while no pool is busy."""
        for job in self.jobs:
            if job.case.cold and job.provider == "jaxfused":
                with self._recording_failure(job):
                    begin = time.perf_counter()
                    futures.wait([self._submit(job)], COMPILE_PATIENCE_SECONDS)
                    self.compile_seconds[job.key] = time.perf_counter() - begin

    def prepare(self) -> Iterator[None]:
        """Compile everything else, and yield once a job."""
        for job in self.jobs:
            with self._recording_failure(job):
                if self._repeats_default(job):
                    self.settled[job.key] = {"status": "same"}
                else:
                    self._submit(job)
                    self._submit(_reference(job))
                if job.provider == "jaxfused":
                    self._explain(job)
            yield
        pending = {*self.programs.values(), *self.helpers.values()}
        while pending:
            done, pending = futures.wait(pending, COMPILE_PATIENCE_SECONDS, futures.FIRST_COMPLETED)
            if not done:
                break
        self.pool.shutdown(wait=False, cancel_futures=True)

    def measure(self, job: Job) -> Result:
        if job.key in self.settled:
            return self.settled[job.key]
        try:
            return self._measure(job)
        except Exception as error:
            # A fault on the device spoils the process. Then this raises too, and ends the worker.
            jax.block_until_ready(self.probe(0))
            return failure(error)

    @contextlib.contextmanager
    def _recording_failure(self, job: Job) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.settled[job.key] = failure(error)

    def _repeats_default(self, job: Job) -> bool:
        default = dataclasses.replace(job, provider="jaxfused")
        return job.provider == "pallas_triton" and self._explain(default) == "pallas_triton"

    def _submit(self, job: Job) -> futures.Future[Any]:
        if job.key not in self.programs:
            lowered = _lower(job)
            self.programs[job.key] = self.pool.submit(lowered.compile, COMPILER_OPTIONS)
            if job.provider == "xla":
                self._submit_helpers(job, lowered.out_info)
        return self.programs[job.key]

    def _submit_helpers(self, job: Job, outputs: Any) -> None:
        for operand in jax.tree.leaves(_arguments(job)):
            if _drawn_on_device(operand):
                self._drawer(operand)
        for output in outputs:
            self._comparer(job.case, output)

    def _helper(self, lower: Callable[..., jax.stages.Lowered], *key: Any) -> futures.Future[Any]:
        if key not in self.helpers:
            # Their speed does not matter, so the time of tuning them is saved.
            options = {"xla_gpu_autotune_level": 0}
            self.helpers[key] = self.pool.submit(lower(*key).compile, options)
        return self.helpers[key]

    def _drawer(self, operand: Operand) -> futures.Future[Any]:
        return self._helper(_noise, operand.shape, operand.dtype, operand.deviation)

    def _comparer(self, case: Case, output: Any) -> futures.Future[Any]:
        tolerance = checking.tolerance(case, jnp.issubdtype(output.dtype, jnp.floating))
        return self._helper(_comparison, output.shape, output.dtype, case.axis, tolerance)

    def _explain(self, job: Job) -> str:
        """What runs, forward and then backward where they differ."""
        if job.key not in self.implementations:
            function, specs = _program(job)
            names = (record.implementation for record in jaxfused.explain(function, *specs))
            self.implementations[job.key] = "+".join(dict.fromkeys(names))
        return self.implementations[job.key]

    def _draw(self, operand: Operand, seed: int) -> jax.Array:
        if _drawn_on_device(operand):
            return self._drawer(operand).result(0)(seed)
        return _from_host(operand, seed)

    def _measure(self, job: Job) -> Result:
        program = self.programs[job.key].result(0)
        operands, structure = jax.tree.flatten(_arguments(job))
        arguments = structure.unflatten(self._draw(x, seed) for seed, x in enumerate(operands))
        result = self._check(job, program(*arguments), arguments)
        launches = self._launches(job, arguments)
        result["us"] = sum(duration for _, duration in launches)
        result["launches"] = len(launches)
        result["temp_bytes"] = program.memory_analysis().temp_size_in_bytes
        if job.key in self.compile_seconds:
            result["compile_s"] = self.compile_seconds[job.key]
        if job.key in self.implementations:
            result["implementation"] = self.implementations[job.key]
        return result

    def _launches(self, job: Job, arguments: Any) -> list[tuple[str, float]]:
        if jax.default_backend() == "gpu":
            return timing.kernel_times(self.programs[job.key].result(0), *arguments)
        if job.key not in self.wall_clock:
            rivals = [key for key in self.programs if key[::2] == job.key[::2]]
            programs = [self.programs[key].result(0) for key in rivals]
            self.wall_clock |= zip(rivals, timing.in_turns(programs, *arguments), strict=True)
        return [("wall clock", self.wall_clock[job.key])]

    def _check(self, job: Job, actual: tuple[jax.Array, ...], arguments: Any) -> Result:
        if job.case.op.implausible:
            return checking.of_draws(job.case, arguments[0], actual)
        expected = self.programs[_reference(job).key].result(0)(*arguments)
        if job.provider != "xla":
            expected = job.case.op.complete(expected)
        pairs = zip(actual, expected, strict=True)
        comparisons = [self._comparer(job.case, b).result(0)(a, b) for a, b in pairs]
        return checking.verdict(job.case, comparisons)


def _drawn_on_device(operand: Operand) -> bool:
    return operand.is_float and math.prod(operand.shape) >= DEVICE_ELEMENTS


@functools.lru_cache(maxsize=32)
def _from_host(operand: Operand, seed: int) -> jax.Array:
    return jax.device_put(operand.on_host(seed).astype(jnp.dtype(operand.dtype)))
