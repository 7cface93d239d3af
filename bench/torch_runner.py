"""Compile, check and time PyTorch and the libraries on it, inside a worker process."""

import math
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch._dynamo

from bench import checking
from bench.case import Operand
from bench.providers import Job, Result, failure

ITERATIONS = 7
DEVICE = "cuda"

Tensors = tuple[torch.Tensor, ...]


def _function(job: Job) -> Callable[..., Tensors]:
    expressions = job.case.op.expressions
    if job.provider == "torch.compile":
        return torch.compile(expressions["torch"], dynamic=False, fullgraph=True)
    return expressions[job.provider]


def _draw(operand: Operand, seed: int, widen: bool) -> torch.Tensor:
    if not operand.is_float:
        tensor = torch.from_numpy(operand.on_host(seed)).to(DEVICE)
        return tensor.long() if operand.dtype == "int32" else tensor
    generator = torch.Generator(DEVICE).manual_seed(seed)
    dtype = getattr(torch, operand.dtype)
    tensor = torch.empty(operand.shape, dtype=dtype, device=DEVICE)
    tensor.normal_(operand.mean, operand.deviation, generator=generator)
    return tensor.float() if widen else tensor


def _operands(job: Job, widen: bool) -> dict[str, torch.Tensor]:
    train = job.direction == "train"
    return {
        name: _draw(operand, seed, widen).requires_grad_(train and operand.differentiated)
        for seed, (name, operand) in enumerate(job.case.operands.items())
    }


def _bind(job: Job, function: Callable[..., Tensors], widen: bool = False) -> Callable[[], Tensors]:
    """A call on fresh inputs that returns the outputs and then any gradients."""
    case, operands = job.case, _operands(job, widen)
    if job.direction != "train":
        return lambda: function(**operands, **case.options)
    leaves = [tensor for tensor in operands.values() if tensor.requires_grad]
    cotangents = [_draw(x, seed, widen) for seed, x in enumerate(case.cotangents, len(operands))]

    def run() -> Tensors:
        outputs = function(**operands, **case.options)
        return (*outputs, *torch.autograd.grad(outputs[: len(cotangents)], leaves, cotangents))

    return run


def start_profiler() -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]):
        torch.ones(1, device=DEVICE).item()


def kernel_times(run: Callable[[], Any]) -> list[float]:
    """The median microseconds of each kernel launch."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        # The profiler can lose launches at the edges of its window: hence a spare run, and pauses.
        time.sleep(0.005)
        for _ in range(ITERATIONS + 1):
            run()
        torch.cuda.synchronize()
        time.sleep(0.005)
    spans = sorted(
        (event.time_range.start, event.time_range.elapsed_us())
        for event in profile.events()
        if event.device_type == torch.autograd.DeviceType.CUDA
        and not event.is_user_annotation
        and not event.name.startswith(("Memcpy", "Memset"))  # JAX's profiler leaves them out too.
    )
    if len(spans) < ITERATIONS:
        raise RuntimeError(f"the profiler saw {len(spans)} kernels in {ITERATIONS + 1} runs")
    launches = math.ceil(len(spans) / (ITERATIONS + 1))
    durations = [duration for _, duration in spans[-ITERATIONS * launches :]]
    return [statistics.median(durations[launch::launches]) for launch in range(launches)]


def _check(job: Job, actual: Tensors) -> Result:
    if job.case.op.implausible:
        operands = {name: a.cpu() for name, a in _operands(job, widen=True).items()}
        return checking.of_draws(job.case, operands, (a.cpu() for a in actual))
    expected = _bind(job, job.case.op.expressions["torch"], widen=True)()
    with torch.no_grad():
        comparisons = [
            checking.compare(
                a.float(), b.float(), -1, checking.tolerance(job.case, b.is_floating_point())
            )
            for a, b in zip(actual, expected, strict=True)
        ]
    return checking.verdict(job.case, comparisons)


class Runner:
    def __init__(self, jobs: list[Job]) -> None:
        # Each shape and direction is a recompile of the same function.
        torch._dynamo.config.recompile_limit = 1000
        self.jobs = jobs
        self.functions: dict[tuple[str, ...], Callable[..., Tensors]] = {}
        self.settled: dict[tuple[str, ...], Result] = {}

    def start(self) -> None:
        """Pay for the profiler's slow first use now, while all workers run at once."""
        start_profiler()

    def prepare(self) -> Iterator[None]:
        """Compile each job by running it, and yield once a job."""
        for job in self.jobs:
            try:
                self.functions[job.key] = _function(job)
                if job.provider != "torch":
                    _bind(job, self.functions[job.key])()
            except Exception as error:
                self.settled[job.key] = failure(error)
            torch.cuda.synchronize()
            torch.cuda.empty_cache()  # A dozen workers share the card.
            yield

    def measure(self, job: Job) -> Result:
        if job.key in self.settled:
            return self.settled[job.key]
        try:
            return self._measure(job)
        except Exception as error:
            # A fault on the device spoils the process. Then this raises too, and ends the worker.
            torch.cuda.synchronize()
            return failure(error)

    def _measure(self, job: Job) -> Result:
        run = _bind(job, self.functions[job.key])
        torch.cuda.reset_peak_memory_stats()
        outputs = run()
        temporary = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        result = _check(job, outputs)
        launches = kernel_times(run)
        return result | {"us": sum(launches), "launches": len(launches), "temp_bytes": temporary}
