"""Compile and run PyTorch, Liger and Cut Cross-Entropy, inside a worker process."""

import functools
import itertools
import time
from collections.abc import Callable

import torch
import torch._dynamo
import torch.nn.functional as F
from torch import Tensor

from bench import torch_runner
from bench.products import arrays
from bench.products.cases import AnyCase, Head
from bench.products.measuring import COPIES, is_out_of_memory
from bench.providers import Job, Result

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The hash makes several arrays of this size.
DRAWN_AT_ONCE = 2**25

Tensors = dict[str, Tensor]


def _cross_entropy(x: Tensor, kernel: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(x, kernel).float(), labels)


def _log_probs(x: Tensor, kernel: Tensor, labels: Tensor) -> Tensor:
    logits = F.linear(x, kernel).float()
    logsumexp = logits.logsumexp(-1)
    log_p = logits - logsumexp[:, None]
    log_prob = F.nll_loss(log_p, labels, reduction="none").neg()
    return torch.stack([log_prob, -(log_p.exp() * log_p).sum(-1), logsumexp], -1)


def _liger(x: Tensor, kernel: Tensor, labels: Tensor) -> Tensor:
    from liger_kernel.ops import LigerFusedLinearCrossEntropyFunction

    return LigerFusedLinearCrossEntropyFunction.apply(x, kernel, labels)[0]


def _cut_cross_entropy(x: Tensor, kernel: Tensor, labels: Tensor) -> Tensor:
    from cut_cross_entropy import linear_cross_entropy

    return linear_cross_entropy(x, kernel, labels)


def _ragged_dot(lhs: Tensor, rhs: Tensor, group_sizes: Tensor) -> Tensor:
    return torch._grouped_mm(lhs, rhs, offs=group_sizes.cumsum(0).int())


def _mixture(k: int, x: Tensor, router: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    # Float32 logits, as the others have, or the same tokens would choose other experts.
    chosen, indices = (x.float() @ router.float()).topk(k)
    order = indices.ravel().argsort(stable=True)
    ends = (indices.reshape(-1, 1) <= torch.arange(len(up), device=x.device)).sum(0).int()
    rows = x[order // k]
    hidden = F.silu(torch._grouped_mm(rows, gate, offs=ends)) * torch._grouped_mm(
        rows, up, offs=ends
    )
    places = torch.arange(len(order), device=x.device)
    inverse_order = torch.empty_like(order).scatter(0, order, places)
    by_token = torch._grouped_mm(hidden, down, offs=ends)[inverse_order].view(len(x), k, -1)
    return (by_token * chosen.softmax(-1)[..., None]).sum(1).to(x.dtype)


def _function(job: Job) -> Callable[..., Tensor]:
    if job.provider != "torch.compile":
        return {"liger": _liger, "cce": _cut_cross_entropy}[job.provider]
    compiled = functools.partial(torch.compile, dynamic=False, fullgraph=True)
    if job.case.op == "mixture_of_experts":
        return functools.partial(compiled(_mixture), job.case.k)
    functions = dict(
        linear_cross_entropy=_cross_entropy, linear_log_probs=_log_probs, ragged_dot=_ragged_dot
    )
    return compiled(functions[job.case.op])


def _draw(noise: arrays.Noise) -> Tensor:
    flat = torch.empty(noise.size, dtype=getattr(torch, noise.dtype), device=DEVICE)
    for start in range(0, noise.size, DRAWN_AT_ONCE):
        stop = min(start + DRAWN_AT_ONCE, noise.size)
        flat[start:stop] = noise.values(torch.arange(start, stop, dtype=torch.int32, device=DEVICE))
    return flat.reshape(noise.shape).detach()


def _transposed(case: AnyCase, tensors: Tensors) -> Tensors:
    """PyTorch's layers, and so its peers, hold a kernel as `(classes, features)`."""
    if isinstance(case, Head) and not case.tied:
        return tensors | {"kernel": tensors["kernel"].T.contiguous()}
    return tensors


def _bind(case: AnyCase, function: Callable[..., Tensor]) -> Callable[[], Tensors]:
    """A call on fresh inputs that returns the output and any gradients, by name."""
    floats = _transposed(case, {name: _draw(noise) for name, noise in case.floats().items()})
    integers = {name: torch.from_numpy(x).to(DEVICE).long() for name, x in case.integers().items()}
    if case.direction == "forward":
        return lambda: {"output": function(**floats, **integers)}
    leaves = [tensor.requires_grad_() for tensor in floats.values()]
    cotangent = _draw(case.cotangent())

    def run() -> Tensors:
        output = function(**floats, **integers)
        gradients = torch.autograd.grad(output, leaves, cotangent if output.ndim else None)
        return {"output": output.detach(), **dict(zip(floats, gradients, strict=True))}

    return run


class Runner:
    def __init__(self, jobs: list[Job]) -> None:
        torch._dynamo.config.recompile_limit = 1000
        # For the router, whose bfloat16 inputs it multiplies exactly.
        torch.set_float32_matmul_precision("high")
        self.functions = {job: _function(job) for job in jobs}
        self.errors: dict[Job, Exception] = {}
        self.calls: dict[Job, Callable[[], Tensors]] = {}
        for job, function in self.functions.items():
            try:
                call = _bind(job.case, function)
                torch.cuda.empty_cache()  # Many workers share the card.
                call()
            except Exception as error:
                if not is_out_of_memory(error):  # Otherwise `load` tries again on a quiet card.
                    self.errors[job] = error.with_traceback(None)
            call = None
            self.unload()
        if DEVICE == "cuda" and any(job.case.short for job in jobs):
            torch_runner.start_profiler()

    def load(self, job: Job) -> Result:
        """Run it once. Returns its digests, and what else is known without timing it."""
        if job in self.errors:
            raise self.errors[job]
        count = COPIES if job.case.short else 1
        copies = itertools.cycle([_bind(job.case, self.functions[job]) for _ in range(count)])
        self.calls[job] = lambda: next(copies)()
        result: Result = {}
        if DEVICE == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        results = self.calls[job]()
        if DEVICE == "cuda":
            result["temp_bytes"] = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        result["digests"] = {
            name: arrays.digest(x.float(), _draw(arrays.probe_for(x.shape))).cpu().numpy()
            for name, x in _transposed(job.case, results).items()
        }
        return result

    def seconds(self, job: Job, calls: int) -> float:
        self.check_device()
        start = time.perf_counter()
        for _ in range(calls):
            self.calls[job]()
        self.check_device()
        return (time.perf_counter() - start) / calls

    def kernel_times(self, job: Job) -> list[tuple[str, float]]:
        if DEVICE == "cpu":
            return [("wall clock", 1e6 * self.seconds(job, 1))]
        return [("", us) for us in torch_runner.kernel_times(self.calls[job])]

    def unload(self) -> None:
        self.calls.clear()
        torch.cuda.empty_cache()

    def check_device(self) -> None:
        if DEVICE == "cuda":
            torch.cuda.synchronize()
