"""The loss head. A shape is tokens x features x classes."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator

from bench.case import Case, Job, Op, Operand, Shape, Target
from bench.lazy import Module, Tensor, jax, jnp
from bench.ops.common import scalar_loss, train

optax = Module("optax")

QWEN3, LLAMA, GPT2 = (16_384, 1024, 151_936), (8192, 4096, 128_256), (16_384, 768, 50_257)
REFERENCE_TOKENS = 2048


def _losses(logits: jax.Array, labels: jax.Array) -> jax.Array:
    # XLA fuses a one-hot away. With integer labels it stores a float32 gradient to scatter into.
    return optax.softmax_cross_entropy(logits, jax.nn.one_hot(labels, logits.shape[-1]))


def _three_numbers(logits: jax.Array, labels: jax.Array) -> jax.Array:
    log_p = jax.nn.log_softmax(logits)
    entropy = -(jnp.exp(log_p) * log_p).sum(-1)
    return jnp.stack([-_losses(logits, labels), entropy, jax.nn.logsumexp(logits, -1)], -1)


def _plain(
    of_logits: Callable[[jax.Array, jax.Array], jax.Array],
    x: jax.Array,
    kernel: jax.Array,
    labels: jax.Array,
    transpose_kernel: bool = False,
    in_float32: bool = False,
) -> jax.Array | tuple[jax.Array, ...]:
    """The mean of a loss, or the columns of several numbers a row."""
    kernel = kernel.T if transpose_kernel else kernel
    if in_float32:
        # Whole float32 logits would not fit, so the reference takes a chunk at a time.
        size, wide = math.gcd(len(x), REFERENCE_TOKENS), kernel.astype(jnp.float32)
        chunks = x.reshape(-1, size, x.shape[1]), labels.reshape(-1, size)
        rows = jax.lax.map(
            jax.checkpoint(lambda chunk: of_logits(chunk[0] @ wide, chunk[1])), chunks
        )
    else:
        rows = of_logits((x @ kernel).astype(jnp.float32), labels)
    return rows.mean() if of_logits is _losses else tuple(rows.reshape(-1, 3).T)


def _products(
    x: jax.Array, kernel: jax.Array, labels: jax.Array, count: int, transpose_kernel: bool = False
) -> tuple[jax.Array, jax.Array]:
    """The floor. The logits stand in for their own gradient."""
    kernel = kernel.T if transpose_kernel else kernel
    logits = jax.lax.optimization_barrier(x @ kernel)
    dx = jax.lax.optimization_barrier(logits @ kernel.T)
    if count == 4:
        logits = jax.lax.optimization_barrier(dx @ kernel)
    return dx, logits.T @ x if transpose_kernel else x.T @ logits


def _as_pytorch_stores_it(kernel: Tensor, **others: Tensor) -> dict[str, Tensor]:
    return others | {"kernel": kernel.T.contiguous()}


def _torch_cross_entropy(x: Tensor, kernel: Tensor, labels: Tensor) -> tuple[Tensor]:
    import torch

    logits = torch.nn.functional.linear(x, kernel).float()
    return (torch.nn.functional.cross_entropy(logits, labels),)


def _torch_log_probs(x: Tensor, kernel: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
    import torch

    logits = torch.nn.functional.linear(x, kernel).float()
    logsumexp = logits.logsumexp(-1)
    log_p = logits - logsumexp[:, None]
    log_prob = torch.nn.functional.nll_loss(log_p, labels, reduction="none").neg()
    return log_prob, -(log_p.exp() * log_p).sum(-1), logsumexp


def _liger(x: Tensor, kernel: Tensor, labels: Tensor) -> tuple[Tensor]:
    from liger_kernel.ops import LigerFusedLinearCrossEntropyFunction

    return LigerFusedLinearCrossEntropyFunction.apply(x, kernel, labels)[:1]


def _cut_cross_entropy(x: Tensor, kernel: Tensor, labels: Tensor) -> tuple[Tensor]:
    from cut_cross_entropy import linear_cross_entropy

    return (linear_cross_entropy(x, kernel, labels),)


def _operands(case: Case) -> dict[str, Operand]:
    tokens, features, classes = case.shape
    shape = (classes, features) if case.options.get("transpose_kernel") else (features, classes)
    return {
        "x": Operand((tokens, features), differentiated=True),
        "kernel": Operand(shape, differentiated=True, deviation=features**-0.5),
        "labels": Operand((tokens,), "int32", high=classes),
    }


def _three_cotangents(case: Case) -> tuple[Operand, ...]:
    return (Operand(case.shape[:1], "float32"),) * 3


def _floor(count: int, case: Case, direction: str) -> Job:
    op = Op(f"{count}_products", dict(xla=_products), suite="heads", operands=_operands)
    options = dict(case.options, count=count)
    return Job(
        dataclasses.replace(case, op=op, options=options, untuned=("xla",)), "xla", "forward"
    )


def _shrink(case: Case) -> Case:
    tokens, features, classes = case.shape
    return dataclasses.replace(case, shape=(tokens // 256, features // 32, classes // 512))


def head_case(op: Op, shape: Shape, *targets: Target, peers: tuple[str, ...] = ()) -> Case:
    providers = ("floor", "jaxfused", "xla", "triton", *peers)
    fields = dict(reference="reference", only="train", in_turns=True)
    # The default back end must be no slower than `triton`, and take little more memory.
    targets += (train("speedup", 1, "triton"), train("memory", 1.1, "triton"))
    return Case(op, shape, targets=targets, providers=providers, **fields)


QUARTER, MOST, AS_MUCH = (train("memory", share, "xla") for share in (0.25, 0.6, 1))


def _loss_cases(op: Op) -> Iterator[Case]:
    peers, ahead = ("torch.compile", "liger", "cce"), train("speedup", 1, "best peer")
    near_floor = train("time", 1.12, "floor")
    first = head_case(op, QWEN3, near_floor, QUARTER, ahead, peers=(*peers, "pallas_triton"))
    yield first
    tied = head_case(op, QWEN3, near_floor, QUARTER)
    yield dataclasses.replace(tied, label="tied", options=dict(transpose_kernel=True))
    yield head_case(op, LLAMA, train("time", 1.03, "floor"), MOST, ahead, peers=peers)
    yield head_case(op, GPT2, train("speedup", 2.2, "xla"), AS_MUCH, ahead, peers=peers)
    in_proportion = train("time", 8 * 1.05, first.name), train("extra GiB", 1, first.name)
    longer = (8 * QWEN3[0], *QWEN3[1:])
    yield dataclasses.replace(first, shape=longer, providers=("jaxfused",), targets=in_proportion)


def _log_probs_cases(op: Op) -> Iterator[Case]:
    near_floor = train("time", 1.15, "floor")
    yield head_case(op, QWEN3, near_floor, QUARTER, peers=("torch.compile",))
    yield head_case(op, LLAMA, near_floor, MOST)
    yield head_case(op, GPT2, near_floor, AS_MUCH)


LINEAR_CROSS_ENTROPY = Op(
    "linear_cross_entropy",
    expressions=dict(
        xla=functools.partial(_plain, _losses),
        reference=functools.partial(_plain, _losses, in_float32=True),
        torch=_torch_cross_entropy,
        liger=_liger,
        cce=_cut_cross_entropy,
    ),
    cases=_loss_cases,
    note="Shapes are tokens x features x classes. The floor is the three products alone.",
    suite="heads",
    operands=_operands,
    cotangents=scalar_loss,
    stand_ins=dict(floor=functools.partial(_floor, 3)),
    layouts=dict.fromkeys(("torch.compile", "liger", "cce"), _as_pytorch_stores_it),
    shrink=_shrink,
    tolerance=0.02,
    tied_rows=0.002,  # A few projections only estimate a row's error.
)
LINEAR_LOG_PROBS = dataclasses.replace(
    LINEAR_CROSS_ENTROPY,
    name="linear_log_probs",
    expressions=dict(
        xla=functools.partial(_plain, _three_numbers),
        reference=functools.partial(_plain, _three_numbers, in_float32=True),
        torch=_torch_log_probs,
    ),
    cases=_log_probs_cases,
    note="All three results have a cotangent. The floor is the four products alone.",
    cotangents=_three_cotangents,
    stand_ins=dict(floor=functools.partial(_floor, 4)),
)
