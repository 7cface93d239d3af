"""Attention's softmax."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np

from bench.case import Case, Op, Operand
from bench.lazy import Tensor, jax, jnp
from bench.ops.common import MAIN, TIES_XLA, ceiling
from bench.ops.softmax import torch_softmax


def _masked_softmax(
    x: jax.Array,
    mask: jax.Array | None = None,
    bias: jax.Array | None = None,
    scale: jax.Array | float = 1.0,
    softcap: float | None = None,
    is_causal: bool = False,
    local_window_size: tuple[int, int] | None = None,
    sinks: jax.Array | None = None,
) -> jax.Array:
    scores = x.astype(jnp.float32) * scale
    if softcap is not None:
        scores = softcap * jnp.tanh(scores / softcap)
    if bias is not None:
        scores += bias
    ahead = jnp.arange(x.shape[-1]) - jnp.arange(x.shape[-2])[:, None]
    conditions = [] if mask is None else [mask]
    if is_causal:
        conditions.append(ahead <= 0)
    if local_window_size is not None:
        conditions += [-ahead <= local_window_size[0], ahead <= local_window_size[1]]
    visible = functools.reduce(jnp.logical_and, conditions) if conditions else None
    if sinks is None:
        return jax.nn.softmax(scores, where=visible).astype(x.dtype)
    if visible is not None:
        scores = jnp.where(visible, scores, -jnp.inf)
    sinks = sinks[..., None]
    top = jax.lax.stop_gradient(jnp.maximum(scores.max(-1, keepdims=True), sinks))
    weights = jnp.exp(scores - top)
    return (weights / (weights.sum(-1, keepdims=True) + jnp.exp(sinks - top))).astype(x.dtype)


def _torch_masked_softmax(x: Tensor, is_causal: bool) -> tuple[Tensor]:
    import torch

    queries = torch.arange(x.shape[-2], device=x.device)
    keys = torch.arange(x.shape[-1], device=x.device)
    return torch_softmax(x, keys <= queries[:, None] if is_causal else None)


def _floor_bytes(case: Case) -> tuple[float, float]:
    operands = case.operands
    size = operands["x"].nbytes
    bias, mask = (operands[name].nbytes if name in operands else 0 for name in ("bias", "mask"))
    visible = _visible_share(case)
    forward = visible * (size + bias + mask) + size
    backward = 2 * visible * size + size + bias
    if "softcap" in case.options or "scale" in operands:
        # These gradients need the logits. Reading those instead of the weights costs nothing
        # more, except that recomputing the weights takes the bias and the mask too.
        backward += visible * (bias + mask)
    return forward, backward


def _visible_share(case: Case) -> float:
    """The share of entries that causality and the window leave, which alone need loading."""
    queries, keys = case.shape[-2:]
    left, right = case.options.get("local_window_size", (queries, keys))
    if case.options.get("is_causal"):
        right = 0
    query = np.arange(queries)
    counts = np.minimum(query + right, keys - 1) - np.maximum(query - left, 0) + 1
    return float(counts.clip(min=0).mean() / keys)


def _cases(op: Op) -> Iterator[Case]:
    scores = (2, 16, 2048, 2048)
    mask = Operand((-1, 1, -1, -1), "bool")
    padding = Operand((-1, 1, 1, -1), "bool")
    bias = Operand((1, -1, -1, -1), "bfloat16", differentiated=True)
    sinks = Operand((1, -1, 1), "float32", differentiated=True)
    scale = Operand((), "float32", differentiated=True, mean=0.5, deviation=0.0)
    causal = dict(is_causal=True)
    window = dict(is_causal=True, local_window_size=(511, 0))

    plain = ceiling(0.93, 0.93)
    yield Case(op, scores, label="causal", options=causal, targets=plain, **MAIN)
    yield Case(op, scores, label="padding", extras=dict(mask=padding), targets=plain)

    combinations: dict[str, tuple[dict[str, object], dict[str, Operand]]] = {
        "causal mask": (dict(causal, scale=0.125), dict(mask=mask)),
        "bias": ({}, dict(bias=bias)),
        "causal bias": (causal, dict(bias=bias)),
        "softcap": (dict(softcap=2.0), {}),
        "causal softcap": (dict(causal, softcap=2.0), {}),
        "causal sinks": (causal, dict(sinks=sinks)),
        "causal traced scale": (causal, dict(scale=scale)),
        "window": (dict(local_window_size=(256, 256)), {}),
        "causal window sinks": (window, dict(sinks=sinks)),
        "every option": (
            dict(window, softcap=2.0),
            dict(bias=bias, sinks=sinks, scale=scale, mask=padding),
        ),
    }
    for label, (options, extras) in combinations.items():
        yield Case(
            op,
            scores,
            label=label,
            options=options,
            extras=extras,
            targets=ceiling(0.9, 0.9),
            cold=label == "every option",
        )
    decoding = (32, 16, 1, 4096)
    yield Case(op, decoding, extras=dict(mask=padding), targets=TIES_XLA)


MASKED_SOFTMAX = Op(
    "masked_softmax",
    expressions=dict(xla=_masked_softmax, torch=_torch_masked_softmax),
    cases=_cases,
    floor_bytes=_floor_bytes,
    note=(
        "2 + 3 passes, less the entries that causality or a window spares loading: 1.5 + 2 when "
        "causal. A mask or bias counts in its own shape."
    ),
    chart={"masked_softmax 2x16x2048x2048 causal": "causal softmax, 2,048 keys"},
)
