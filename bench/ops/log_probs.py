"""The label's log-probability, the entropy and the logsumexp."""

from __future__ import annotations

from collections.abc import Iterator

from bench.case import Case, Op, Operand
from bench.lazy import Tensor, jax, jnp
from bench.ops.common import BEATS_PEERS, TIES_XLA, ceiling, passes, rows_of, with_labels


def _log_probs(x: jax.Array, labels: jax.Array, temperature: float = 1.0) -> tuple[jax.Array, ...]:
    logits = x.astype(jnp.float32) / temperature
    logsumexp = jax.nn.logsumexp(logits, -1)
    logs = logits - logsumexp[:, None]
    # A gather would make the gradient a scatter, which XLA runs far slower.
    is_label = jnp.arange(x.shape[-1]) == labels[:, None]
    return jnp.where(is_label, logs, 0).sum(-1), -(jnp.exp(logs) * logs).sum(-1), logsumexp


def _torch_log_probs(x: Tensor, labels: Tensor, temperature: float = 1.0) -> tuple[Tensor, ...]:
    logits = x.float() / temperature
    logsumexp = logits.logsumexp(-1)
    logs = logits - logsumexp[:, None]
    return logs.gather(-1, labels[:, None])[:, 0], -(logs.exp() * logs).sum(-1), logsumexp


def _cotangents(case: Case) -> tuple[Operand, ...]:
    return (Operand(case.shape[:-1], "float32"),) * 3


def _cases(op: Op) -> Iterator[Case]:
    targets = ceiling(0.92, 0.92)
    for width in (32000, 50257, 128256, 151936, 262144):
        peers = width == 151936
        yield Case(op, rows_of(width), targets=targets + BEATS_PEERS * peers, peers=peers)
    tempered = dict(temperature=0.7)
    yield Case(op, rows_of(151936), label="temperature", options=tempered, targets=targets)
    yield Case(op, rows_of(128256, 4), "float32", targets=targets)
    yield Case(op, (8, 151936), targets=TIES_XLA)


LOG_PROBS = Op(
    "log_probs",
    expressions=dict(xla=_log_probs, torch=_torch_log_probs),
    cases=_cases,
    floor_bytes=passes(x=(1, 2)),
    note="1 + 2 passes. All three results have a cotangent.",
    operands=with_labels,
    cotangents=_cotangents,
)
