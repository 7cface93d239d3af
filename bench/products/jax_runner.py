"""Compile and run the JAX providers, inside a worker process."""

import functools
import time
from collections.abc import Callable
from concurrent import futures
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxfused
from bench import timing
from bench.jax_runner import COMPILER_OPTIONS
from bench.products import arrays, jax_functions
from bench.products.cases import BACK_ENDS, AnyCase
from bench.products.measuring import COPIES, is_out_of_memory
from bench.providers import Job, Result

COMPILE_THREADS = 6

Program = futures.Future[jax.stages.Compiled]


def _options(job: Job) -> dict[str, Any]:
    # Tuning the expanded products of `lax.ragged_dot` would take longer than the whole run.
    expands = job.provider == "xla" and job.case.op in ("mixture_of_experts", "ragged_dot")
    untuned = expands or job.provider in ("floor", "reference")
    return COMPILER_OPTIONS | (timing.UNTUNED if untuned else {})


def _draw(noises: tuple[arrays.Noise, ...]) -> list[jax.Array]:
    values = (x.values(jnp.arange(x.size, dtype=jnp.int32)) for x in noises)
    return [flat.astype(x.dtype).reshape(x.shape) for flat, x in zip(values, noises, strict=True)]


def _digests(results: dict[str, jax.Array]) -> dict[str, jax.Array]:
    return {
        name: arrays.digest(array.astype(jnp.float32), *_draw((arrays.probe_for(array.shape),)))
        for name, array in results.items()
    }


class Runner:
    """Traces on this thread, since tracing holds the GIL, and compiles on others."""

    def __init__(self, jobs: list[Job]) -> None:
        jax.config.update("jax_enable_compilation_cache", False)
        self.pool = futures.ThreadPoolExecutor(COMPILE_THREADS)
        self.programs: dict[Job, Program] = {}
        self.helpers: dict[Any, Program] = {}
        self.implementations: dict[AnyCase, str] = {}
        self.inputs: dict[Any, list[jax.Array]] = {}
        self.calls: dict[Job, timing.Rotating] = {}
        for job in jobs:
            try:
                self._submit(job)
            except Exception as error:
                self.programs[job] = futures.Future()
                self.programs[job].set_exception(error)
        if any(job.case.short for job in jobs):
            timing.method()  # The profiler is slow to start.
        futures.wait([*self.programs.values(), *self.helpers.values()])

    def _submit(self, job: Job) -> None:
        case = job.case
        if job.provider in BACK_ENDS and self.implementations.get(case) == job.provider:
            return
        noises = jax_functions.float_inputs(case, job.provider)
        specs = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in noises.items()}
        function = jax_functions.program(case, job.provider)
        lowered = jax.jit(function).lower(specs, case.integers())
        self.programs[job] = self.pool.submit(lowered.compile, _options(job))
        self._drawer(job)
        if job.provider != "floor":
            self._digester(lowered.out_info)
        if job.provider == "jaxfused":
            records = jaxfused.explain(function, specs, case.integers())
            names = (r.implementation for r in records if "routing" not in r.op)
            self.implementations[case] = "+".join(dict.fromkeys(names))

    def _helper(self, key: Any, function: Callable[..., Any], *specs: Any) -> Program:
        if key not in self.helpers:
            self.helpers[key] = self.pool.submit(
                jax.jit(function).lower(*specs).compile, timing.UNTUNED
            )
        return self.helpers[key]

    def _drawer(self, job: Job) -> Program:
        noises = tuple(jax_functions.float_inputs(job.case, job.provider).values())
        return self._helper(noises, functools.partial(_draw, noises))

    def _digester(self, results: dict[str, Any]) -> Program:
        specs = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in results.items()}
        return self._helper(tuple(sorted(specs.items())), _digests, specs)

    def _arguments(self, job: Job, copy: int) -> tuple[dict[str, jax.Array], ...]:
        drawer = self._drawer(job).result()
        if (key := (id(drawer), copy)) not in self.inputs:
            self.inputs[key] = drawer()
        names = jax_functions.float_inputs(job.case, job.provider)
        return dict(zip(names, self.inputs[key], strict=True)), jax.device_put(job.case.integers())

    def load(self, job: Job) -> Result:
        """Run it once. Returns its digests, and what else is known without timing it."""
        if job not in self.programs:
            return {"status": "same"}
        if is_out_of_memory(self.programs[job].exception()):
            self._submit(job)  # Other processes had the memory then.
        program = self.programs[job].result()
        count = COPIES if job.case.short and job.provider != "reference" else 1
        self.calls[job] = timing.Rotating(program, [self._arguments(job, i) for i in range(count)])
        results = jax.block_until_ready(self.calls[job]())
        result: Result = {"temp_bytes": program.memory_analysis().temp_size_in_bytes}
        if job.provider != "floor":
            digests = self._digester(results).result()(results)
            result["digests"] = jax.tree.map(np.asarray, digests)
        if job.provider == "jaxfused":
            result["implementation"] = self.implementations[job.case]
        return result

    def seconds(self, job: Job, calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls - 1):
            self.calls[job]()
        jax.block_until_ready(self.calls[job]())
        return (time.perf_counter() - start) / calls

    def kernel_times(self, job: Job) -> list[tuple[str, float]]:
        iterations = timing.ITERATIONS if job.case.short else 1
        return timing.kernel_times(self.calls[job], iterations=iterations)

    def unload(self) -> None:
        self.inputs.clear()
        self.calls.clear()

    def check_device(self) -> None:
        jax.device_put(np.ones(1)).block_until_ready()
