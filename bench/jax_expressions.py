"""Each case as a JAX function, for each provider."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jaxfused
from bench.case import Case

Arrays = dict[str, jax.Array]
Function = Callable[[Arrays], tuple[jax.Array, ...]]

EPSILON = 1e-6


def _softmax(x: jax.Array, **options: Any) -> jax.Array:
    return jax.nn.softmax(x.astype(jnp.float32), **options).astype(x.dtype)


def _log_softmax(x: jax.Array, **options: Any) -> jax.Array:
    return jax.nn.log_softmax(x.astype(jnp.float32), **options).astype(x.dtype)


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


def _rms_norm(x: jax.Array, scale: jax.Array, axis: int = -1) -> jax.Array:
    wide = x.astype(jnp.float32)
    scale = scale.astype(jnp.float32).reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))
    inverse = jax.lax.rsqrt(jnp.mean(wide**2, axis, keepdims=True) + EPSILON)
    return (wide * inverse * scale).astype(x.dtype)


def _add_rms_norm(x: jax.Array, residual: jax.Array, scale: jax.Array) -> tuple[jax.Array, ...]:
    total = x + residual
    return _rms_norm(total, scale), total


def _top_k_by_argmax(x: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    values, indices = [], []
    for _ in range(k):
        indices.append(x.argmax(-1))
        chosen = jnp.arange(x.shape[-1]) == indices[-1][..., None]
        values.append(jnp.where(chosen, x, 0).sum(-1))
        x = jnp.where(chosen, -jnp.inf, x)
    return jnp.stack(values, -1), jnp.stack(indices, -1)


def _keep_best_groups(ranking: jax.Array, num_groups: int, top_groups: int) -> jax.Array:
    groups = ranking.reshape(len(ranking), num_groups, -1)
    _, best = jax.lax.top_k(jax.lax.top_k(groups, 2)[0].sum(-1), top_groups)
    kept = (best[..., None] == jnp.arange(num_groups)).any(-2)
    return jnp.where(kept[..., None], groups, -jnp.inf).reshape(ranking.shape)


def _routing(
    x: jax.Array,
    k: int,
    score: str = "softmax",
    renormalize: bool = True,
    selection_bias: jax.Array | None = None,
    num_groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
    top_k: Callable[..., Any] = jax.lax.top_k,
) -> tuple[jax.Array, jax.Array]:
    activation: Any = jax.nn.softmax if score == "softmax" else jax.nn.sigmoid
    if selection_bias is not None:
        scores = activation(x.astype(jnp.float32))
        ranking = jax.lax.stop_gradient(scores) + selection_bias
        if num_groups > 1:
            ranking = _keep_best_groups(ranking, num_groups, top_groups)
        _, indices = top_k(ranking, k)
        weights = jnp.take_along_axis(scores, indices, -1)
    elif score == "softmax" and not renormalize:
        weights, indices = top_k(activation(x.astype(jnp.float32)), k)
    else:
        logits, indices = top_k(x, k)
        weights = activation(logits.astype(jnp.float32))
    if renormalize and (score != "softmax" or selection_bias is not None):
        weights /= weights.sum(-1, keepdims=True)
    return (scale * weights).astype(x.dtype), indices


def _dispatch_plan(x: jax.Array, num_experts: int) -> tuple[jax.Array, ...]:
    # No inverse order: the baseline is spared work that jaxfused does.
    return jnp.bincount(x.ravel(), length=num_experts), jnp.argsort(x.ravel(), stable=True)


def _cross_entropy(x: jax.Array, labels: jax.Array) -> jax.Array:
    logits = x.astype(jnp.float32)
    # A gather would make the gradient a scatter, which XLA runs far slower.
    is_label = jnp.arange(x.shape[-1]) == labels[:, None]
    return jax.nn.logsumexp(logits, -1) - jnp.where(is_label, logits, 0).sum(-1)


def _tokamax_rms_norm(x: jax.Array, scale: jax.Array) -> jax.Array:
    import tokamax

    logging.getLogger("absl").setLevel(logging.ERROR)  # It warns of every shape not in its table.
    return tokamax.layer_norm(
        x, scale, None, epsilon=EPSILON, subtract_mean=False, implementation="triton"
    )


EXPRESSIONS: dict[str, dict[str, Callable[..., Any]]] = {
    "xla": {
        "softmax": _softmax,
        "log_softmax": _log_softmax,
        "masked_softmax": _masked_softmax,
        "rms_norm": _rms_norm,
        "add_rms_norm": _add_rms_norm,
        "top_k": jax.lax.top_k,
        "top_k_routing": _routing,
        "dispatch_plan": _dispatch_plan,
        "cross_entropy": _cross_entropy,
    },
    "argmax": {"top_k_routing": functools.partial(_routing, top_k=_top_k_by_argmax)},
    "tokamax": {"rms_norm": _tokamax_rms_norm},
}


def forward(case: Case, provider: str) -> Function:
    """From the case's operands to a tuple of its outputs."""
    if provider in EXPRESSIONS:
        op = EXPRESSIONS[provider][case.op]
    else:
        name = case.op.replace("cross_entropy", "softmax_cross_entropy_with_integer_labels")
        implementation = None if provider == "jaxfused" else provider
        op = functools.partial(getattr(jaxfused, name), implementation=implementation)

    def run(operands: Arrays) -> tuple[jax.Array, ...]:
        keywords = {**operands, **case.options}
        return tuple(jax.tree.leaves(op(keywords.pop("x"), **keywords)))

    return run


def train(case: Case, provider: str) -> Callable[..., tuple[jax.Array, ...]]:
    """From operands and cotangents to a tuple of the outputs and then the gradients."""
    function = forward(case, provider)
    names = [name for name, operand in case.operands.items() if operand.differentiated]

    def run(operands: Arrays, cotangents: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        def differentiable(*values: jax.Array) -> tuple[Any, Any]:
            outputs = function(operands | dict(zip(names, values, strict=True)))
            return outputs[: len(cotangents)], outputs[len(cotangents) :]

        floats, pull_back, integers = jax.vjp(
            differentiable, *(operands[name] for name in names), has_aux=True
        )
        # In a model the rest of the network runs here, so the two directions cannot fuse.
        floats, arrived = jax.lax.optimization_barrier((floats, cotangents))
        return (*floats, *integers, *pull_back(arrived))

    return run
