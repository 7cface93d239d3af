"""Compile, check and time PyTorch and Liger, inside a worker process."""

import math
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch._dynamo
import torch.nn.functional as F

from bench import checking
from bench.case import Operand
from bench.providers import Job, Result, failure

ITERATIONS = 7
EPSILON = 1e-6
DEVICE = "cuda"

Tensors = tuple[torch.Tensor, ...]


def _softmax(x: torch.Tensor, where: torch.Tensor | None = None) -> Tensors:
    return (torch.softmax(x if where is None else torch.where(where, x, -math.inf), -1),)


def _log_softmax(x: torch.Tensor) -> Tensors:
    return (torch.log_softmax(x, -1),)


def _masked_softmax(x: torch.Tensor, is_causal: bool) -> Tensors:
    queries, keys = (torch.arange(size, device=x.device) for size in x.shape[-2:])
    return _softmax(x, keys <= queries[:, None] if is_causal else None)


def _rms_norm(x: torch.Tensor, scale: torch.Tensor) -> Tensors:
    return (F.rms_norm(x, scale.shape, scale, EPSILON),)


def _add_rms_norm(x: torch.Tensor, residual: torch.Tensor, scale: torch.Tensor) -> Tensors:
    total = x + residual
    return (*_rms_norm(total, scale), total)


def _routing(x: torch.Tensor, k: int) -> Tensors:
    logits, indices = torch.topk(x, k)
    return torch.softmax(logits, -1), indices


def _cross_entropy(x: torch.Tensor, labels: torch.Tensor) -> Tensors:
    return (F.cross_entropy(x.float(), labels, reduction="none"),)


EAGER: dict[str, Callable[..., Tensors]] = {
    "softmax": _softmax,
    "log_softmax": _log_softmax,
    "masked_softmax": _masked_softmax,
    "rms_norm": _rms_norm,
    "add_rms_norm": _add_rms_norm,
    "top_k_routing": _routing,
    "cross_entropy": _cross_entropy,
}


def _liger(op: str) -> Callable[..., Tensors]:
    from liger_kernel import ops

    # Offset, casting in float32 throughout, and no writing over the cotangent.
    norm = (EPSILON, 0.0, "gemma", False)
    # Weight, ignored label, z-loss, smoothing, reduction, softcap, three unwanted statistics,
    # the loss's dtype, and the gradient written over the logits, which is Liger's fastest way.
    loss = (None, -100, 0.0, 0.0, "none", None, False, False, False, torch.float32, True)
    functions: dict[str, Callable[..., Tensors]] = {
        "softmax": lambda x: (ops.LigerSoftmaxFunction.apply(x),),
        "rms_norm": lambda x, scale: (ops.LigerRMSNormFunction.apply(x, scale, *norm, None),),
        "add_rms_norm": lambda x, residual, scale: ops.LigerFusedAddRMSNormFunction.apply(
            x, residual, scale, *norm
        ),
        "cross_entropy": lambda x, labels: ops.LigerCrossEntropyFunction.apply(x, labels, *loss)[
            :1
        ],
    }
    return functions[op]


def _function(job: Job) -> Callable[..., Tensors]:
    if job.provider == "liger":
        return _liger(job.case.op)
    if job.provider == "torch.compile":
        return torch.compile(EAGER[job.case.op], dynamic=False, fullgraph=True)
    return EAGER[job.case.op]


def _draw(operand: Operand, seed: int, widen: bool) -> torch.Tensor:
    if not operand.is_float:
        tensor = torch.from_numpy(operand.on_host(seed)).to(DEVICE)
        return tensor.long() if operand.dtype == "int32" else tensor
    generator = torch.Generator(DEVICE).manual_seed(seed)
    dtype = getattr(torch, operand.dtype)
    tensor = torch.empty(operand.shape, dtype=dtype, device=DEVICE)
    tensor.normal_(operand.mean, operand.deviation, generator=generator)
    return tensor.float() if widen else tensor


def _bind(job: Job, function: Callable[..., Tensors], widen: bool = False) -> Callable[[], Tensors]:
    """A call on fresh inputs that returns the outputs and then any gradients."""
    case, train = job.case, job.direction == "train"
    operands = {
        name: _draw(operand, seed, widen).requires_grad_(train and operand.differentiated)
        for seed, (name, operand) in enumerate(case.operands.items())
    }
    if not train:
        return lambda: function(**operands, **case.options)
    leaves = [tensor for tensor in operands.values() if tensor.requires_grad]
    cotangents = [_draw(x, seed, widen) for seed, x in enumerate(case.cotangents, len(operands))]

    def run() -> Tensors:
        outputs = function(**operands, **case.options)
        return (*outputs, *torch.autograd.grad(outputs[: len(cotangents)], leaves, cotangents))

    return run


def _kernel_times(run: Callable[[], Any]) -> list[float]:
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
    expected = _bind(job, EAGER[job.case.op], widen=True)()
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
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]):
            torch.ones(1, device=DEVICE).item()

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
        launches = _kernel_times(run)
        return result | {"us": sum(launches), "launches": len(launches), "temp_bytes": temporary}
