"""Cross-entropy with integer labels."""

from __future__ import annotations

from collections.abc import Iterator

from bench.case import Case, Op, Operand
from bench.lazy import Tensor, jax, jnp
from bench.ops.common import BEATS_PEERS, TIES_XLA, ceiling, passes, rows_of, with_labels


def _cross_entropy(
    x: jax.Array, labels: jax.Array, where: jax.Array | None = None, softcap: float | None = None
) -> jax.Array:
    logits = x.astype(jnp.float32)
    if softcap is not None:
        logits = softcap * jnp.tanh(logits / softcap)
    # A gather would make the gradient a scatter, which XLA runs far slower.
    is_label = jnp.arange(x.shape[-1]) == labels[:, None]
    return jax.nn.logsumexp(logits, -1, where=where) - jnp.where(is_label, logits, 0).sum(-1)


def _torch_cross_entropy(x: Tensor, labels: Tensor) -> tuple[Tensor]:
    import torch

    return (torch.nn.functional.cross_entropy(x.float(), labels, reduction="none"),)


def _liger_cross_entropy(x: Tensor, labels: Tensor) -> tuple[Tensor]:
    import torch
    from liger_kernel import ops

    # Weight, ignored label, z-loss, smoothing, reduction, softcap, three unwanted statistics,
    # the loss's dtype, and the gradient written over the logits, which is Liger's fastest way.
    options = (None, -100, 0.0, 0.0, "none", None, False, False, False, torch.float32, True)
    return ops.LigerCrossEntropyFunction.apply(x, labels, *options)[:1]


def _cotangents(case: Case) -> tuple[Operand, ...]:
    return (Operand(case.shape[:-1], "float32"),)


def _cases(op: Op) -> Iterator[Case]:
    targets = ceiling(0.9, 0.9) + BEATS_PEERS
    for width in (16385, 32000, 50257, 119944, 128256, 151936, 262144):
        yield Case(op, rows_of(width), targets=targets, peers=True, cold=width == 50257)
    yield Case(op, rows_of(32000, 4), "float32", targets=ceiling(0.9, 0.9))
    for shape in ((8, 151936), (1024, 1000)):
        yield Case(op, shape, targets=TIES_XLA)
    targets = ceiling(0.88, 0.9)
    for width in (50257, 256000):
        yield Case(op, rows_of(width), label="softcap", options=dict(softcap=2.0), targets=targets)
    for width, label, rows in ((128256, "where", -1), (50304, "shared where", 1)):
        where = dict(where=Operand((rows, -1), "bool"))
        yield Case(op, rows_of(width), label=label, extras=where, targets=targets)


CROSS_ENTROPY = Op(
    "cross_entropy",
    function="softmax_cross_entropy_with_integer_labels",
    expressions=dict(xla=_cross_entropy, torch=_torch_cross_entropy, liger=_liger_cross_entropy),
    cases=_cases,
    floor_bytes=passes(x=(1, 2), where=(1, 1)),
    note="1 + 2 passes, and a mask once each way. A shared `where` is one row of classes for all.",
    operands=with_labels,
    cotangents=_cotangents,
    chart={"cross_entropy 1046x128256": "cross-entropy, 128,256 classes"},
)
