"""Each op as its JAX providers compute it, and the slow float32 reference that checks them."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

import jaxfused
from bench import plain_experts
from bench.products.arrays import Noise
from bench.products.cases import BACK_ENDS, OURS, AnyCase, Experts, Head

Arrays = dict[str, Array]

REFERENCE_TOKENS = 2048


def _ours(name: str, provider: str) -> Callable[..., Any]:
    implementation = provider if provider in BACK_ENDS else None
    return functools.partial(getattr(jaxfused, name), implementation=implementation)


def _wide(array: Array) -> Array:
    return array.astype(jnp.float32)


def _plain_head(case: Head, x: Array, kernel: Array, labels: Array) -> Array:
    """A loss for each row, or its three numbers."""
    logits = _wide(x @ (kernel.T if case.tied else kernel))
    # XLA fuses a one-hot away. With integer labels it stores a float32 gradient to scatter into.
    loss = optax.softmax_cross_entropy(logits, jax.nn.one_hot(labels, case.classes))
    if case.op == "linear_cross_entropy":
        return loss
    log_p = jax.nn.log_softmax(logits)
    return jnp.stack([-loss, -(jnp.exp(log_p) * log_p).sum(-1), jax.nn.logsumexp(logits, -1)], -1)


def _head(case: Head, provider: str, x: Array, kernel: Array, labels: Array) -> Array:
    is_loss = case.op == "linear_cross_entropy"
    if provider in OURS:
        result = _ours(case.op, provider)(x, kernel, labels, transpose_kernel=case.tied)
        return result if is_loss else jnp.stack(result, -1)
    if provider == "xla":
        rows = _plain_head(case, x, kernel, labels)
    else:
        kernel, size = _wide(kernel), math.gcd(case.tokens, REFERENCE_TOKENS)
        chunks = x.reshape(-1, size, case.features), labels.reshape(-1, size)
        rows = lax.map(
            jax.checkpoint(lambda c: _plain_head(case, _wide(c[0]), kernel, c[1])), chunks
        )
    return rows.mean() if is_loss else rows.reshape(-1, 3)


def _head_floor(case: Head, x: Array, kernel: Array) -> Arrays:
    """The products alone. The logits stand in for their own gradient."""
    kernel = kernel.T if case.tied else kernel
    logits = lax.optimization_barrier(x @ kernel)
    dx = lax.optimization_barrier(logits @ kernel.T)
    if case.op == "linear_log_probs":
        logits = lax.optimization_barrier(dx @ kernel)
    return {"x": dx, "kernel": logits.T @ x if case.tied else x.T @ logits}


def _sum_over_experts(term: Callable[..., Array], shape: tuple[int, ...], *stacked: Array) -> Array:
    def add(total: Array, expert: tuple[Array, ...]) -> tuple[Array, None]:
        return total + jax.checkpoint(term)(*expert), None

    return lax.scan(add, jnp.zeros(shape), stacked)[0]


def _mixture_of_experts(
    case: Experts, provider: str, x: Array, router: Array, gate: Array, up: Array, down: Array
) -> Array:
    logits = jnp.dot(x, router, preferred_element_type=jnp.float32)
    route = jaxfused.top_k_routing if provider in OURS else plain_experts.route
    weights, indices = route(logits, case.k)
    if case.skewed:
        indices = jnp.where(jnp.arange(case.k) < case.k // 4, 0, indices)
    if provider in OURS:
        return _ours(case.op, provider)(x, weights, indices, gate, up, down)
    if provider != "reference":
        return plain_experts.mixture_of_experts(x, weights, indices, gate, up, down, provider)
    wide = _wide(x)

    def term(expert: Array, gate: Array, up: Array, down: Array) -> Array:
        weight = jnp.where(indices == expert, weights, 0).sum(-1, keepdims=True)
        return weight * ((jax.nn.silu(wide @ _wide(gate)) * (wide @ _wide(up))) @ _wide(down))

    return _sum_over_experts(term, x.shape, jnp.arange(case.experts), gate, up, down)


def _ragged_dot(case: Experts, provider: str, lhs: Array, rhs: Array, group_sizes: Array) -> Array:
    if provider in OURS:
        return _ours(case.op, provider)(lhs, rhs, group_sizes)
    if provider != "reference":
        return plain_experts.RAGGED_DOTS[provider](lhs, rhs, group_sizes)
    row, ends = jnp.arange(case.rows)[:, None], group_sizes.cumsum()

    def term(start: Array, end: Array, matrix: Array) -> Array:
        product = jnp.dot(lhs, matrix, preferred_element_type=jnp.float32)
        return jnp.where((start <= row) & (row < end), product, 0)

    return _sum_over_experts(term, (case.rows, case.hidden), ends - group_sizes, ends, rhs)


def _dispatch(case: Experts, provider: str, x: Array, **plan: Array) -> Array:
    if provider in OURS:
        return _ours(case.op, provider)(x, jaxfused.DispatchPlan(**plan))
    return (_wide(x) if provider == "reference" else x)[plan["order"] // case.k]


def _combine(case: Experts, provider: str, rows: Array, weights: Array, **plan: Array) -> Array:
    if provider in OURS:
        return _ours(case.op, provider)(rows, weights, jaxfused.DispatchPlan(**plan))
    rows = _wide(rows) if provider == "reference" else rows
    return plain_experts.combine(rows, weights, plan["inverse_order"])


def _dense(case: Experts, floats: Arrays) -> Array:
    """The floor: batched products on rows that are shared evenly and are already in order."""
    if case.op == "ragged_dot":
        return floats["lhs"].reshape(case.experts, -1, case.features) @ floats["rhs"]
    rows = floats["rows"].reshape(case.experts, -1, case.features)
    return (jax.nn.silu(rows @ floats["gate"]) * (rows @ floats["up"])) @ floats["down"]


FUNCTIONS = {
    "linear_cross_entropy": _head,
    "linear_log_probs": _head,
    "mixture_of_experts": _mixture_of_experts,
    "ragged_dot": _ragged_dot,
    "dispatch": _dispatch,
    "combine": _combine,
}


def float_inputs(case: AnyCase, provider: str) -> dict[str, Noise]:
    """The cotangent among them. The layer's floor starts from rows and not from tokens."""
    inputs = case.floats() | {"cotangent": case.cotangent()}
    if provider == "floor" and case.op == "mixture_of_experts":
        del inputs["x"], inputs["router"]
        shape = (case.rows, case.features)
        inputs |= {"rows": Noise(shape, 7), "cotangent": Noise(shape, 8)}
    return inputs


def program(case: AnyCase, provider: str) -> Callable[[Arrays, Arrays], Arrays]:
    """From the inputs to the output and, in training, each float input's gradient, by name."""

    def run(floats: Arrays, integers: Arrays) -> Arrays:
        def function(floats: Arrays) -> Array:
            if provider == "floor":
                return _dense(case, floats)
            return FUNCTIONS[case.op](case, provider, **floats, **integers)

        floats = dict(floats)
        cotangent = floats.pop("cotangent")
        if provider == "floor" and isinstance(case, Head):
            return _head_floor(case, **floats)
        if case.direction == "forward":
            return {"output": function(floats)}
        output, pull_back = jax.vjp(function, floats)
        cotangent = cotangent.reshape(output.shape) if output.ndim else jnp.ones(())
        (gradients,) = pull_back(cotangent.astype(output.dtype))
        return {"output": output, **gradients}

    return run
