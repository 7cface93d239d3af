"""The `bench.workers.Runner` of the JAX providers."""

import dataclasses
import datetime
import functools
import importlib.metadata
import platform
import time
from collections.abc import Callable, Sequence
from concurrent import futures

import jax
import jax.numpy as jnp
import numpy as np

import jaxfused
from bench import checking, noise, providers, timing
from bench.case import CPU_ELEMENTS, GPU_BYTES, Job, Operand
from bench.results import Result, Run

PACKAGES = (
    *("jax", "jaxlib", "flax", "triton", "jax-triton", "tokamax", "torch", "liger-kernel"),
    *("cut-cross-entropy", "flashinfer-python", "sonic-moe"),
)
COMPILE_THREADS = 6
# CUDA graphs may reorder launches between iterations, which the profiler refuses.
NO_GRAPHS = {"xla_gpu_enable_command_buffer": ""}
# These options leave the choice of a product's kernel to cuBLAS, which makes it at once and
# without memory, and which a busy card cannot mislead.
UNTUNED = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}

Arrays = tuple[jax.Array, ...]
Program = futures.Future[jax.stages.Compiled]


def function_of(job: Job) -> Callable[[dict[str, jax.Array], Arrays], Arrays]:
    """A function from the operands and cotangents to the outputs, and then any gradients."""
    case, op = job.case, job.case.op
    if job.provider in op.expressions:
        expression = op.expressions[job.provider]
    else:
        ours = op.function if callable(op.function) else getattr(jaxfused, op.function or op.name)
        implementation = None if job.provider == "jaxfused" else job.provider
        expression = functools.partial(ours, implementation=implementation)
    names = [name for name, operand in case.operands.items() if operand.differentiated]

    def forward(operands: dict[str, jax.Array], cotangents: Arrays = ()) -> Arrays:
        return tuple(jax.tree.leaves(op.call(expression, **operands, **case.options)))

    def train(operands: dict[str, jax.Array], cotangents: Arrays) -> Arrays:
        cotangents = cotangents or (jnp.ones(()),)

        def differentiable(*values: jax.Array) -> tuple[Arrays, Arrays]:
            outputs = forward(operands | dict(zip(names, values, strict=True)))
            return outputs[: len(cotangents)], outputs[len(cotangents) :]

        primals = (operands[name] for name in names)
        floats, pull_back, integers = jax.vjp(differentiable, *primals, has_aux=True)
        if op.suite == "rows":
            # In a model the rest of the network runs here, so the two directions cannot fuse.
            floats, cotangents = jax.lax.optimization_barrier((floats, cotangents))
        arrived = tuple(x.astype(y.dtype) for x, y in zip(cotangents, floats, strict=True))
        return (*floats, *integers, *pull_back(arrived))

    return train if job.direction == "train" else forward


def arguments_of(
    job: Job, make: Callable[[Operand, int], object]
) -> tuple[dict[str, object], tuple[object, ...]]:
    """The operands and cotangents. The seed of each is its position, in PyTorch too."""
    operands = {name: make(x, seed) for seed, (name, x) in enumerate(job.case.operands.items())}
    return operands, tuple(make(x, seed) for seed, x in enumerate(job.cotangents, len(operands)))


def _spec(operand: Operand, seed: int) -> jax.ShapeDtypeStruct:
    spec = jax.ShapeDtypeStruct(operand.shape, jnp.dtype(operand.dtype))
    if operand.in_place:
        return spec.update(
            sharding=jax.sharding.SingleDeviceSharding(jax.devices()[0]), is_ref=True
        )
    return spec


def _draw(operand: Operand, table: jax.Array, seed: jax.Array | int) -> jax.Array:
    flat = noise.values(operand, jnp.arange(operand.size, dtype=jnp.int32), seed, table)
    return flat.astype(operand.dtype).reshape(operand.shape)


def _digest(array: jax.Array, table: jax.Array) -> jax.Array:
    if jnp.issubdtype(array.dtype, jnp.floating):
        array = array.astype(jnp.float32)
    with jax.default_matmul_precision("highest"):
        return checking.digest(array, lambda probe: _draw(probe, table, 0))


def _checked(job: Job, outputs: Sequence[jax.Array]) -> Sequence[jax.Array]:
    if job.case.op.suite == "models":
        return [x for x in outputs if x.size <= checking.LARGEST_CHECKED_IN_A_MODEL]
    return outputs


class Runner:
    """Traces on this thread, since tracing holds the GIL, and compiles on others."""

    def __init__(self) -> None:
        jax.config.update("jax_enable_compilation_cache", False)
        self.pool = futures.ThreadPoolExecutor(COMPILE_THREADS)
        self.table = jax.device_put(noise.normals())
        self.jobs: Sequence[Job] = ()
        self.programs: dict[tuple[str, ...], Program] = {}
        self.helpers: dict[object, Program] = {}
        self.outputs: dict[tuple[str, ...], Sequence[jax.ShapeDtypeStruct]] = {}
        self.known: dict[tuple[str, ...], Result] = {}
        self.inputs: dict[tuple[Operand, int, int], jax.Array] = {}
        self.calls: dict[tuple[str, ...], timing.Rotating] = {}

    def survey(self) -> tuple[Run, list[str]]:
        device = jax.devices()[0]
        versions = {"python": platform.python_version()}
        for name in PACKAGES:
            for distribution in importlib.metadata.distributions(name=name):
                versions.setdefault(name, distribution.version)
        size = GPU_BYTES // 4 if device.platform == "gpu" else CPU_ELEMENTS
        ceiling = timing.ceiling(self._input(Operand((size,), "float32"), 0))
        # The time of day tells apart two runs that measure the same ceiling.
        date = datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%d %H:%M")
        run = Run(device.device_kind, device.platform, versions, timing.method(), date, ceiling)
        return run, providers.installed()

    def start(self, jobs: Sequence[Job]) -> None:
        self.jobs = jobs
        self._input(Operand((1024,), "float32"), 0).block_until_ready()
        if not all(job.case.in_turns for job in jobs):
            timing.method()

    def compile_cold(self) -> None:
        for job in self.jobs:
            if job.case.cold and job.provider == "jaxfused":
                begin = time.perf_counter()
                futures.wait([self._submit(job)], 40)
                self.known[job.key]["compile_s"] = time.perf_counter() - begin

    def compile(self, seconds: float) -> None:
        deadline = time.perf_counter() + seconds
        for job in self.jobs:
            if self._repeats_default(job):
                continue
            if job.key not in self.programs:
                self._submit(job)
            if job.key in self.outputs:
                self._prepare_helpers(job)
        pending = [*self.programs.values(), *self.helpers.values()]
        futures.wait(pending, max(0, deadline - time.perf_counter()))

    def _submit(self, job: Job) -> Program:
        options = {} if job.case.op.suite == "models" else NO_GRAPHS
        if job.provider in ("reference", *job.case.untuned):
            options = options | UNTUNED
        self.known.setdefault(job.key, {})
        try:
            traced = jax.jit(function_of(job)).trace(*arguments_of(job, _spec))
            self.programs[job.key] = self.pool.submit(traced.lower().compile, options)
            self.outputs[job.key] = traced.out_info
        except Exception as error:
            self.programs[job.key] = futures.Future()
            self.programs[job.key].set_exception(error)
        return self.programs[job.key]

    def _prepare_helpers(self, job: Job) -> None:
        for operand in (*job.case.operands.values(), *job.cotangents):
            if not operand.given:
                self._drawer(operand)
        for output in _checked(job, self.outputs[job.key]):
            self._digester(output)
        if job.provider == "jaxfused" and job.case.op.suite != "models":
            records = jaxfused.explain(function_of(job), *arguments_of(job, _spec))
            if job.case.op.suite == "experts":  # Every back end gets the default router.
                records = [record for record in records if "routing" not in record.op]
            names = dict.fromkeys(record.implementation for record in records)
            self.known[job.key]["implementation"] = "+".join(names)

    def _repeats_default(self, job: Job) -> bool:
        default = self.known.get(dataclasses.replace(job, provider="jaxfused").key, {})
        return job.provider in providers.BACK_ENDS and job.provider == default.get("implementation")

    def _helper(self, key: object, function: Callable[..., jax.Array], *specs: object) -> Program:
        if key not in self.helpers:
            self.helpers[key] = self.pool.submit(jax.jit(function).lower(*specs).compile, UNTUNED)
        return self.helpers[key]

    def _drawer(self, operand: Operand) -> Program:
        return self._helper(operand, functools.partial(_draw, operand), self.table, 0)

    def _digester(self, array: jax.Array) -> Program:
        spec = jax.ShapeDtypeStruct(array.shape, array.dtype)
        return self._helper(spec, _digest, spec, self.table)

    def _input(self, operand: Operand, seed: int, copy: int = 0) -> jax.Array:
        if operand.given:
            return jax.device_put(operand.given())
        if (operand, seed, copy) not in self.inputs:
            array = self._drawer(operand).result()(self.table, seed)
            if operand.in_place:
                array = jax.new_ref(jax.device_put(array, jax.devices()[0]))
            self.inputs[operand, seed, copy] = array
        return self.inputs[operand, seed, copy]

    def load(self, job: Job) -> tuple[Result, list[np.ndarray]] | None:
        if self._repeats_default(job):
            return None
        if providers.is_out_of_memory(self.programs[job.key].exception(0)):
            self._submit(job)  # Other processes had the memory then.
        program = self.programs[job.key].result()
        copies = range(1 if job.provider == "reference" else job.case.copies)
        inputs = [arguments_of(job, functools.partial(self._input, copy=i)) for i in copies]
        self.calls[job.key] = timing.Rotating(program, inputs)
        outputs = jax.block_until_ready(self.calls[job.key]())
        result = self.known[job.key] | {"temp_bytes": program.memory_analysis().temp_size_in_bytes}
        if job.case.op.implausible:
            return result | checking.of_draws(job.case, inputs[0][0], outputs), []
        checked = _checked(job, outputs)
        return result, [np.asarray(self._digester(x).result()(x, self.table)) for x in checked]

    def seconds(self, job: Job, calls: int) -> float:
        return timing.burst_seconds(self.calls[job.key], calls) / calls

    def kernel_times(self, job: Job) -> list[tuple[str, float]]:
        return timing.kernel_times(
            self.calls[job.key], 1 if job.case.in_turns else timing.ITERATIONS
        )

    def unload(self) -> None:
        self.inputs.clear()
        self.calls.clear()

    def check_device(self) -> None:
        jnp.negative(self.table).block_until_ready()
