"""The ops as a user would write them in plain JAX. None shares any code with the op."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfused import DispatchPlan


def causal_softmax(x: Array) -> Array:
    return jax.nn.softmax(x, where=jnp.tri(x.shape[-1], dtype=bool))


def rms_norm(x: Array, scale: Array) -> Array:
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * scale


def layer_norm(x: Array, scale: Array, bias: Array) -> Array:
    return rms_norm(x - x.mean(-1, keepdims=True), scale) + bias


def add_rms_norm(x: Array, residual: Array, scale: Array) -> tuple[Array, Array]:
    return rms_norm(x + residual, scale), x + residual


def add_layer_norm(x: Array, residual: Array, scale: Array, bias: Array) -> tuple[Array, Array]:
    return layer_norm(x + residual, scale, bias), x + residual


def rms_norm_rope(x: Array, scale: Array, cos: Array, sin: Array) -> Array:
    a, b = jnp.split(rms_norm(x, scale), 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def _at_labels(rows: Array, labels: Array) -> Array:
    return jnp.take_along_axis(rows, labels[:, None], -1)[:, 0]


def cross_entropy(logits: Array, labels: Array) -> Array:
    return jax.nn.logsumexp(logits, -1) - _at_labels(logits, labels)


def log_probs(logits: Array, labels: Array, temperature: float) -> tuple[Array, Array, Array]:
    logs = jax.nn.log_softmax(logits / temperature)
    entropy = -(jnp.exp(logs) * logs).sum(-1)
    return _at_labels(logs, labels), entropy, jax.nn.logsumexp(logits / temperature, -1)


def linear_cross_entropy(x: Array, kernel: Array, labels: Array) -> Array:
    return -_at_labels(jax.nn.log_softmax(x @ kernel), labels).mean()


def linear_log_probs(
    x: Array, kernel: Array, labels: Array, temperature: float
) -> tuple[Array, Array, Array]:
    return log_probs(x @ kernel, labels, temperature)


def _divergence(p: Array, q: Array) -> Array:
    return (p * jnp.log(p / q)).sum(-1)


def distillation_loss(logits: Array, teacher_logits: Array, beta: float) -> Array:
    student, teacher = jax.nn.softmax(logits), jax.nn.softmax(teacher_logits)
    mixture = beta * teacher + (1 - beta) * student
    return beta * _divergence(teacher, mixture) + (1 - beta) * _divergence(student, mixture)


def linear_distillation_loss(
    x: Array, kernel: Array, teacher_x: Array, teacher_kernel: Array
) -> Array:
    student, teacher = jax.nn.softmax(x @ kernel), jax.nn.softmax(teacher_x @ teacher_kernel)
    return _divergence(teacher, student).mean()


def sample(key: Array, logits: Array, top_k: int, top_p: float) -> tuple[Array, Array]:
    ranked = -jnp.sort(-logits)
    masses = jax.nn.softmax(ranked, where=ranked >= ranked[:, top_k - 1 : top_k])
    least = jnp.where(masses.cumsum(-1) - masses < top_p, ranked, jnp.inf).min(-1, keepdims=True)
    tokens = jax.random.categorical(key, jnp.where(logits >= least, logits, -jnp.inf))
    return tokens, _at_labels(jax.nn.log_softmax(logits), tokens)


def top_k_routing(logits: Array, k: int) -> tuple[Array, Array]:
    chosen, indices = lax.top_k(logits, k)
    return jax.nn.softmax(chosen), indices


def routing_bitmatrix(indices: Array, num_experts: int) -> Array:
    bits = (indices[..., None] == jnp.arange(num_experts)).any(1).reshape(len(indices), -1, 32)
    return (bits.astype(jnp.uint32) << jnp.arange(32, dtype=jnp.uint32)).sum(-1, dtype=jnp.uint32)


def dispatch_plan(indices: Array, num_experts: int) -> DispatchPlan:
    order = jnp.argsort(indices.ravel(), stable=True)
    inverse = jnp.zeros_like(order).at[order].set(jnp.arange(order.size), unique_indices=True)
    return DispatchPlan(jnp.bincount(indices.ravel(), length=num_experts), order, inverse)


def dispatch(x: Array, plan: DispatchPlan) -> Array:
    k = len(plan.order) // len(x)
    return x[plan.order // k]


def combine(rows: Array, weights: Array, plan: DispatchPlan) -> Array:
    return (rows[plan.inverse_order.reshape(weights.shape)] * weights[..., None]).sum(1)


def mixture_of_experts(
    x: Array, weights: Array, indices: Array, gate: Array, up: Array, down: Array
) -> Array:
    shares = (jax.nn.one_hot(indices, len(up)) * weights[..., None]).sum(1)
    return jnp.einsum("te,etf->tf", shares, (jax.nn.silu(x @ gate) * (x @ up)) @ down)
