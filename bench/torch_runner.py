"""The `bench.workers.Runner` of PyTorch and the libraries on it."""

import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
import torch._dynamo
from torch import Tensor

from bench import checking, noise
from bench.case import Job, Operand
from bench.providers import is_out_of_memory
from bench.results import Result

ITERATIONS = 7
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The hash makes several arrays of this size.
DRAWN_AT_ONCE = 2**25

Tensors = tuple[Tensor, ...]


@functools.cache
def _table() -> Tensor:
    return torch.from_numpy(noise.normals()).to(DEVICE)


def _draw(operand: Operand, seed: int = 0) -> Tensor:
    if operand.given:
        return torch.from_numpy(operand.given()).to(DEVICE).long()
    dtype = torch.long if "int" in operand.dtype else getattr(torch, operand.dtype)
    flat = torch.empty(operand.size, dtype=dtype, device=DEVICE)
    for start in range(0, operand.size, DRAWN_AT_ONCE):
        stop = min(start + DRAWN_AT_ONCE, operand.size)
        index = torch.arange(start, stop, dtype=torch.int32, device=DEVICE)
        flat[start:stop] = noise.values(operand, index, seed, _table())
    return flat.reshape(operand.shape).detach()


def _widened(tensor: Tensor) -> Tensor:
    return tensor.detach().float() if tensor.is_floating_point() else tensor


def _function(job: Job) -> Callable[..., Tensors]:
    expressions = job.case.op.expressions
    if job.provider == "torch.compile":
        return torch.compile(expressions["torch"], dynamic=False, fullgraph=True)
    return expressions[job.provider]


class Call:
    """A job's function on fresh inputs. Calling it returns the outputs and any gradients."""

    def __init__(self, job: Job, function: Callable[..., Tensors]) -> None:
        self.operands = {
            name: _draw(x, seed).requires_grad_(x.differentiated and job.direction == "train")
            for seed, (name, x) in enumerate(job.case.operands.items())
        }
        seeds = enumerate(job.cotangents, len(self.operands))
        self.cotangents = [_draw(x, seed) for seed, x in seeds] or [None]
        self.stored = job.case.op.layouts.get(job.provider, dict)(**self.operands)
        inputs = {
            name: x.detach().requires_grad_(x.requires_grad) for name, x in self.stored.items()
        }
        self.leaves = [x for x in inputs.values() if x.requires_grad]
        self.forward = functools.partial(function, **inputs, **job.case.options)

    def __call__(self) -> tuple[Tensors, Tensors]:
        outputs = self.forward()
        if not self.leaves:
            return outputs, ()
        floats = outputs[: len(self.cotangents)]
        return outputs, torch.autograd.grad(floats, self.leaves, self.cotangents)

    def in_the_layout_of_the_case(self, gradients: Tensors) -> Tensors:
        """Storing an operand only moves its entries, so its derivative moves a gradient's back."""
        if not gradients:
            return ()
        stored = [x for x in self.stored.values() if x.requires_grad]
        operands = [x for x in self.operands.values() if x.requires_grad]
        return torch.autograd.grad(stored, operands, gradients)


def _profiler() -> torch.profiler.profile:
    return torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])


class Runner:
    def __init__(self) -> None:
        # Each shape and direction is a recompile of the same function.
        torch._dynamo.config.recompile_limit = 1000
        # This is for the router, whose bfloat16 inputs TF32 multiplies exactly.
        torch.set_float32_matmul_precision("high")
        self.jobs: Sequence[Job] = ()
        self.functions: dict[tuple[str, ...], Callable[..., Tensors]] = {}
        self.errors: dict[tuple[str, ...], Exception] = {}
        self.calls: dict[tuple[str, ...], Iterator[Call]] = {}

    def start(self, jobs: Sequence[Job]) -> None:
        self.jobs = jobs
        if DEVICE == "cuda" and not all(job.case.in_turns for job in jobs):
            with _profiler():
                torch.ones(1, device=DEVICE).item()

    def compile_cold(self) -> None:
        """Only jaxfused's compile time is measured."""

    def compile(self, seconds: float) -> None:
        deadline = time.perf_counter() + seconds
        for job in self.jobs:
            try:
                if time.perf_counter() > deadline:
                    raise TimeoutError("no time was left to compile it")
                self.functions[job.key] = _function(job)
                if job.provider != "torch":
                    Call(job, self.functions[job.key])()
            except Exception as error:
                if not is_out_of_memory(error):  # Otherwise `load` tries again on a quiet card.
                    self.errors[job.key] = error.with_traceback(None)
            self.unload()

    def load(self, job: Job) -> tuple[Result, list[np.ndarray]]:
        if job.key in self.errors:
            raise self.errors[job.key]
        calls = [Call(job, self.functions[job.key]) for _ in range(job.case.copies)]
        self.calls[job.key] = itertools.cycle(calls)
        outputs, gradients = calls[0]()
        if job.case.op.implausible:
            operands = {name: _widened(x).cpu() for name, x in calls[0].operands.items()}
            result, digests = checking.of_draws(job.case, operands, (x.cpu() for x in outputs)), []
        else:
            arrays = (*outputs, *calls[0].in_the_layout_of_the_case(gradients))
            result, digests = (
                {},
                [checking.digest(_widened(x), _draw).cpu().numpy() for x in arrays],
            )
        if DEVICE == "cuda":
            # The first call may have tuned a kernel, which takes memory that later calls do not.
            outputs = gradients = arrays = None
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            outputs = calls[0]()
            result["temp_bytes"] = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        return result, digests

    def seconds(self, job: Job, calls: int) -> float:
        self.check_device()
        start = time.perf_counter()
        for call in itertools.islice(self.calls[job.key], calls):
            call()
        self.check_device()
        return (time.perf_counter() - start) / calls

    def kernel_times(self, job: Job) -> list[tuple[str, float]]:
        with _profiler() as profile:
            # It can lose launches at the edges of its window: hence a spare run, and the pauses.
            time.sleep(0.005)
            self.seconds(job, ITERATIONS + 1)
            time.sleep(0.005)
        spans = sorted(
            (event.time_range.start, event.time_range.elapsed_us())
            for event in profile.events()
            if event.device_type == torch.autograd.DeviceType.CUDA
            and not event.is_user_annotation
            and not event.name.startswith(("Memcpy", "Memset"))  # JAX's leaves them out too.
        )
        if len(spans) < ITERATIONS:
            raise RuntimeError(f"the profiler saw {len(spans)} kernels in {ITERATIONS + 1} runs")
        launches = math.ceil(len(spans) / (ITERATIONS + 1))
        durations = [duration for _, duration in spans[-ITERATIONS * launches :]]
        return [("", statistics.median(durations[i::launches])) for i in range(launches)]

    def unload(self) -> None:
        self.calls.clear()
        torch.cuda.empty_cache()  # Many workers share the card.

    def check_device(self) -> None:
        if DEVICE == "cuda":
            torch.cuda.synchronize()
