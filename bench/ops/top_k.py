"""The largest entries of a row."""

from __future__ import annotations

from collections.abc import Iterator

from bench.case import Case, Op, Target
from bench.lazy import jax
from bench.ops.common import passes


def _top_k(x: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    return jax.lax.top_k(x, k)


def _cases(op: Op) -> Iterator[Case]:
    for shape, dtype, k, factor in (
        ((64, 151936), "bfloat16", 50, 20),
        ((1, 151936), "bfloat16", 50, 3),
        ((8, 128256), "float32", 256, 1 / 1.03),
        ((4096, 1000), "float32", 5, 1 / 1.03),
    ):
        targets = (Target("forward", "speedup", factor, "xla"),)
        yield Case(op, shape, dtype, f"k={k}", dict(k=k), targets=targets, cold=factor == 20)


TOP_K = Op(
    "top_k",
    expressions=dict(xla=_top_k),
    cases=_cases,
    floor_bytes=passes(x=(1, 0)),
    cotangents=None,
    note="1 pass. XLA runs `jax.lax.top_k`.",
    selects=True,
)
