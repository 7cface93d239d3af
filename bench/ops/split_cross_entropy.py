"""Cross-entropy on one card's part of a vocabulary that is split over a mesh axis."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator

from bench.case import Case, Op
from bench.lazy import jax, jnp
from bench.ops.common import ceiling, rows_of
from bench.ops.cross_entropy import CROSS_ENTROPY

AXIS = "model"
VOCABULARIES = (151936, 262144)
PARTS = (2, 4, 8)


def _split_cross_entropy(x: jax.Array, labels: jax.Array, axis_name: str) -> jax.Array:
    logits, width = x.astype(jnp.float32), x.shape[-1]
    peak = jax.lax.pmax(jax.lax.stop_gradient(logits).max(-1), axis_name)
    is_label = jnp.arange(width) + width * jax.lax.axis_index(axis_name) == labels[:, None]
    sums = jnp.exp(logits - peak[:, None]).sum(-1), jnp.where(is_label, logits, 0).sum(-1)
    total, target = jax.lax.psum(sums, axis_name)
    return jnp.log(total) + peak - target


def _in_shard_map(function: Callable[..., jax.Array], x: jax.Array, labels: jax.Array) -> jax.Array:
    from jaxfused._dispatch.row_op import RowOp

    # Otherwise an axis of one device is dropped, and the row runs unsplit.
    RowOp.without_idle_axes = lambda op: op
    mesh = jax.sharding.Mesh(jax.devices()[:1], (AXIS,))
    local = functools.partial(function, axis_name=AXIS)
    in_specs = jax.P(None, AXIS), jax.P()
    return jax.shard_map(local, mesh=mesh, in_specs=in_specs, out_specs=jax.P())(x, labels)


def part(op: Op, vocabulary: int, parts: int) -> Case:
    label = f"1/{parts} of {vocabulary}"
    return Case(op, rows_of(vocabulary // parts), label=label, targets=ceiling(0.9, 0.9))


def _cases(op: Op) -> Iterator[Case]:
    return (part(op, vocabulary, parts) for vocabulary in VOCABULARIES for parts in PARTS)


SPLIT_CROSS_ENTROPY = dataclasses.replace(
    CROSS_ENTROPY,
    name="split_cross_entropy",
    expressions=dict(xla=_split_cross_entropy),
    cases=_cases,
    call=_in_shard_map,
    note=(
        "1 + 2 passes over one card's part. The cross-entropy runs with `axis_name` inside a "
        "`shard_map` of one device: the launches of a real mesh, without the collectives between "
        "them. XLA runs the plain expression with `pmax` and `psum`."
    ),
    chart={},
)
