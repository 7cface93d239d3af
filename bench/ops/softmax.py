"""Softmax and log-softmax."""

from __future__ import annotations

import math
from collections.abc import Iterator

from bench.case import Case, Op, Operand
from bench.lazy import Tensor, jax, jnp
from bench.ops.common import (
    BEATS_PEERS,
    MAIN,
    NEVER_SLOWER,
    TIES_XLA,
    ceiling,
    middle_axes,
    passes,
    rows_of,
)

NARROW = ceiling(0.95, 0.95)
ODD = ceiling(0.75, 0.75)
WIDE = ceiling(0.88, 0.8) + BEATS_PEERS
WIDE_ODD = ceiling(0.65, 0.65) + BEATS_PEERS


def _softmax(x: jax.Array, **options: object) -> jax.Array:
    return jax.nn.softmax(x.astype(jnp.float32), **options).astype(x.dtype)


def _log_softmax(x: jax.Array, **options: object) -> jax.Array:
    return jax.nn.log_softmax(x.astype(jnp.float32), **options).astype(x.dtype)


def torch_softmax(x: Tensor, where: Tensor | None = None) -> tuple[Tensor]:
    import torch

    return (torch.softmax(x if where is None else torch.where(where, x, -math.inf), -1),)


def _torch_log_softmax(x: Tensor) -> tuple[Tensor]:
    return (x.log_softmax(-1),)


def _liger_softmax(x: Tensor) -> tuple[Tensor]:
    from liger_kernel import ops

    return (ops.LigerSoftmaxFunction.apply(x),)


def _narrow_cases(op: Op) -> Iterator[Case]:
    for width in (128, 1000, 4096, 8192):
        yield Case(op, rows_of(width), targets=NARROW, cold=width == 4096, **MAIN)
    yield Case(op, rows_of(1024, 4), "float32", targets=NARROW, **MAIN)
    yield Case(op, rows_of(16384), targets=NARROW)
    yield Case(op, rows_of(2560), "float16", targets=NARROW)
    for width in (49, 257, 1025):
        yield Case(op, rows_of(width), targets=ODD)
    for width in (65, 77, 129, 197):
        yield Case(op, rows_of(width), targets=ceiling(0.8, 0.85))
    for width in (2, 3, 8, 16):
        yield Case(op, rows_of(width), targets=TIES_XLA)
    for shape in ((8, 1024), (512, 4096), (32, 12, 197, 197)):
        yield Case(op, shape, targets=TIES_XLA)


def _wide_cases(op: Op) -> Iterator[Case]:
    for width in (32768, 131072, 262144):
        yield Case(op, rows_of(width), targets=WIDE, cold=width == 262144, **MAIN)
    yield Case(op, rows_of(32768, 4), "float32", targets=WIDE, **MAIN)
    yield Case(op, rows_of(50257), targets=WIDE_ODD, **MAIN)
    for width in (16385, 200019):
        yield Case(op, rows_of(width), targets=WIDE_ODD, peers=True)
    for width in (32000, 128256, 151936):
        yield Case(op, rows_of(width), targets=WIDE, peers=True)
    for batch in (1, 8, 32):
        yield Case(op, (batch, 151936), targets=NEVER_SLOWER)
    yield Case(op, (8, 50257), "float32", targets=NEVER_SLOWER)


def _masked_cases(op: Op) -> Iterator[Case]:
    where = dict(where=Operand((-1, 1, -1, -1), "bool"))
    targets = ceiling(0.93, 0.93)
    yield Case(op, (8, 16, 1024, 1024), label="where", extras=where, targets=targets, **MAIN)
    for width, label, rows in (
        (32768, "where", -1),
        (151936, "where", -1),
        (50257, "shared where", 1),
    ):
        where = dict(where=Operand((rows, -1), "bool"))
        yield Case(op, rows_of(width), label=label, extras=where, targets=ceiling(0.85, 0.85))


def _softmax_cases(op: Op) -> Iterator[Case]:
    for family in (_narrow_cases, _wide_cases, middle_axes, _masked_cases):
        yield from family(op)


def _log_softmax_cases(op: Op) -> Iterator[Case]:
    for width in (1000, 4096, 16384):
        yield Case(op, rows_of(width), targets=NARROW, triton=width == 4096)
    yield Case(op, rows_of(257), targets=ODD)
    for width in (32000, 151936):
        yield Case(op, rows_of(width), targets=WIDE, peers=True, cold=width == 151936)
    yield Case(op, rows_of(50257), targets=WIDE_ODD, peers=True)
    yield Case(op, (8, 128256), "float32", targets=NEVER_SLOWER)
    yield from middle_axes(op)


SOFTMAX = Op(
    "softmax",
    expressions=dict(xla=_softmax, torch=torch_softmax, liger=_liger_softmax),
    cases=_softmax_cases,
    # A hidden entry's weight is 0, so the backward pass needs no mask.
    floor_bytes=passes(x=(2, 3), where=(1, 0)),
    note="2 + 3 passes, and a mask once in its own shape. A shared `where` is one row for all.",
    chart={
        "softmax 32768x4096": "softmax, width 4,096",
        "softmax 2670x50257": "softmax, width 50,257",
        "softmax 1024x131072": "softmax, width 131,072",
        "softmax 8x16x1024x1024 where": "softmax with a mask, 1,024 keys",
    },
)
LOG_SOFTMAX = Op(
    "log_softmax",
    expressions=dict(xla=_log_softmax, torch=_torch_log_softmax),
    cases=_log_softmax_cases,
    floor_bytes=passes(x=(2, 3)),
    note="2 + 3 passes.",
)
