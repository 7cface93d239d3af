"""The distillation losses, of logits and as a loss head. Only the student is differentiated."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator

from bench.case import Case, Job, Op, Operand, only_x
from bench.lazy import Tensor, jax, jaxfused, jnp
from bench.ops.common import BEATS_PEERS, ceiling, passes, rows_of, scalar_loss, train
from bench.ops.loss_head import LINEAR_CROSS_ENTROPY, REFERENCE_TOKENS, head_case

BETAS = {"KL": 0.0, "reverse KL": 1.0, "Jensen-Shannon": 0.5}
QWEN3 = (8192, 1024, 151_936)
TEACHER_FEATURES = 2  # For each of the student's.


def _losses(x: jax.Array, teacher_logits: jax.Array, beta: float) -> jax.Array:
    student, teacher = (jax.nn.log_softmax(a.astype(jnp.float32)) for a in (x, teacher_logits))

    def divergence(logs: jax.Array, other_logs: jax.Array) -> jax.Array:
        return (jnp.exp(logs) * (logs - other_logs)).sum(-1)

    if beta in (0, 1):
        return divergence(student, teacher) if beta else divergence(teacher, student)
    mixture = jnp.logaddexp(teacher + math.log(beta), student + math.log(1 - beta))
    return beta * divergence(teacher, mixture) + (1 - beta) * divergence(student, mixture)


def _torch_losses(x: Tensor, teacher_logits: Tensor, beta: float) -> Tensor:
    student, teacher = x.float().log_softmax(-1), teacher_logits.float().log_softmax(-1)
    if beta in (0, 1):
        logs, other_logs = (student, teacher) if beta else (teacher, student)
        return (logs.exp() * (logs - other_logs)).sum(-1)
    mixture = (teacher + math.log(beta)).logaddexp(student + math.log(1 - beta))
    terms = beta * teacher.exp() * (teacher - mixture)
    return (terms + (1 - beta) * student.exp() * (student - mixture)).sum(-1)


def _ours(
    x: jax.Array, teacher_logits: jax.Array, beta: float, implementation: str | None
) -> jax.Array:
    losses = jaxfused.distillation_loss(x, teacher_logits, beta=beta, implementation=implementation)
    return losses.mean()


def _mean(x: jax.Array, teacher_logits: jax.Array, beta: float) -> jax.Array:
    return _losses(x, teacher_logits, beta).mean()


def _torch_mean(x: Tensor, teacher_logits: Tensor, beta: float) -> tuple[Tensor]:
    return (_torch_losses(x, teacher_logits, beta).mean(),)


def _liger(x: Tensor, teacher_logits: Tensor, beta: float) -> tuple[Tensor]:
    import torch
    from liger_kernel.ops import LigerJSDFunction

    student, teacher = (a.log_softmax(-1, dtype=torch.float32) for a in (x, teacher_logits))
    return (LigerJSDFunction.apply(student, teacher, None, beta, -100, None, None),)


def _two_rows(case: Case) -> dict[str, Operand]:
    return only_x(case) | {"teacher_logits": Operand(case.shape, case.dtype)}


def _row_cases(op: Op) -> Iterator[Case]:
    for label, beta in BETAS.items():
        share = 0.9 if beta in (0, 1) else 0.7
        targets = ceiling(share, share) + BEATS_PEERS
        options = dict(beta=beta)
        yield Case(
            op,
            rows_of(151_936),
            label=label,
            options=options,
            targets=targets,
            peers=True,
            triton=share < 0.9,
        )


DISTILLATION_LOSS = Op(
    "distillation_loss",
    expressions=dict(xla=_mean, torch=_torch_mean, liger=_liger),
    cases=_row_cases,
    floor_bytes=passes(x=(1, 2), teacher_logits=(1, 1)),
    note=(
        "2 + 3 passes. Every provider takes the mean over the rows, as Liger's loss does. Its time "
        "includes the two `log_softmax` that it needs."
    ),
    function=_ours,
    operands=_two_rows,
    cotangents=scalar_loss,
)


def _plain_head(
    x: jax.Array, kernel: jax.Array, teacher_x: jax.Array, teacher_kernel: jax.Array, beta: float
) -> jax.Array:
    return _mean(x @ kernel, teacher_x @ teacher_kernel, beta)


def _head_in_float32(
    x: jax.Array, kernel: jax.Array, teacher_x: jax.Array, teacher_kernel: jax.Array, beta: float
) -> jax.Array:
    size = math.gcd(len(x), REFERENCE_TOKENS)
    kernel, teacher_kernel = kernel.astype(jnp.float32), teacher_kernel.astype(jnp.float32)

    @jax.checkpoint
    def of_chunk(both: list[jax.Array]) -> jax.Array:
        return _plain_head(both[0], kernel, both[1], teacher_kernel, beta)

    return jax.lax.map(of_chunk, [a.reshape(-1, size, a.shape[1]) for a in (x, teacher_x)]).mean()


def _products(
    x: jax.Array, kernel: jax.Array, teacher_x: jax.Array, teacher_kernel: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The floor. Each model's logits stand in for the gradient in one of the last two products."""
    logits, teacher_logits = jax.lax.optimization_barrier((x @ kernel, teacher_x @ teacher_kernel))
    return logits @ kernel.T, x.T @ teacher_logits


def _as_pytorch_stores_them(**arrays: Tensor) -> dict[str, Tensor]:
    return {name: a.T.contiguous() if "kernel" in name else a for name, a in arrays.items()}


def _torch_head(
    x: Tensor, kernel: Tensor, teacher_x: Tensor, teacher_kernel: Tensor, beta: float
) -> tuple[Tensor]:
    return _torch_mean(x @ kernel.T, teacher_x @ teacher_kernel.T, beta)


def _liger_head(
    x: Tensor, kernel: Tensor, teacher_x: Tensor, teacher_kernel: Tensor, beta: float
) -> tuple[Tensor]:
    from liger_kernel.transformers import LigerFusedLinearJSD

    return (LigerFusedLinearJSD(beta)(x, kernel, teacher_x, teacher_kernel, None),)


def _two_models(case: Case) -> dict[str, Operand]:
    (tokens, features, classes), operands = case.shape, {}
    for model, size in ("", features), ("teacher_", TEACHER_FEATURES * features):
        operands[f"{model}x"] = Operand((tokens, size), differentiated=not model)
        operands[f"{model}kernel"] = Operand(
            (size, classes), differentiated=not model, deviation=size**-0.5
        )
    return operands


def _floor(case: Case, direction: str) -> Job:
    op = Op("distillation_products", dict(xla=_products), suite="heads", operands=_two_models)
    return Job(dataclasses.replace(case, op=op, options={}, untuned=("xla",)), "xla", "forward")


def _head_cases(op: Op) -> Iterator[Case]:
    for label, beta in BETAS.items():
        near_floor = train("time", 1.25 if beta in (0, 1) else 1.35, "floor")
        targets = near_floor, train("GiB", 2.5), train("speedup", 1, "best peer")
        case = head_case(op, QWEN3, *targets, peers=("torch.compile", "liger"))
        yield dataclasses.replace(case, label=label, options=dict(beta=beta))


LINEAR_DISTILLATION_LOSS = dataclasses.replace(
    LINEAR_CROSS_ENTROPY,
    name="linear_distillation_loss",
    expressions=dict(
        xla=_plain_head, reference=_head_in_float32, torch=_torch_head, liger=_liger_head
    ),
    cases=_head_cases,
    note="The teacher has twice the student's features. The floor is the four products alone.",
    operands=_two_models,
    stand_ins=dict(floor=_floor),
    layouts=dict.fromkeys(("torch.compile", "liger"), _as_pytorch_stores_them),
)
