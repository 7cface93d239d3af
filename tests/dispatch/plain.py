"""What a user would write without jaxfused, for the ops that JAX has no single call for."""

import jax
import jax.numpy as jnp


def causal_attention_weights(x, mask, bias, sinks):
    queries, keys = x.shape[-2:]
    visible = mask & jnp.tril(jnp.ones((queries, keys), bool))
    logits = jnp.where(visible, 0.5 * x + bias, -jnp.inf)
    sink_column = jnp.broadcast_to(sinks[:, None], (*x.shape[:-1], 1))
    return jax.nn.softmax(jnp.concatenate([logits, sink_column], -1))[..., :-1]


def rms_norm(x, scale):
    return x / jnp.sqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * scale


def layer_norm(x, scale, bias):
    return (x - x.mean(-1, keepdims=True)) / jnp.sqrt(
        x.var(-1, keepdims=True) + 1e-6
    ) * scale + bias


def after_sum(norm, x, residual, **weights):
    return norm(x + residual, **weights), x + residual


def rms_norm_rope(x, scale, cos, sin):
    a, b = jnp.split(rms_norm(x, scale), 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def softmax_routing(logits, k):
    best, indices = jax.lax.top_k(logits, k)
    return jax.nn.softmax(best), indices


def grouped_routing(logits, bias):
    scores = jax.nn.sigmoid(logits)
    groups = (scores + bias).reshape(*scores.shape[:-1], 4, -1)
    group_scores = jax.lax.top_k(groups, 2)[0].sum(-1)
    kept = group_scores >= jax.lax.top_k(group_scores, 2)[0][..., -1:]
    ranking = jnp.where(kept[..., None], groups, -jnp.inf).reshape(scores.shape)
    indices = jax.lax.top_k(ranking, 3)[1]
    weights = jnp.take_along_axis(scores, indices, -1)
    return 2.5 * weights / weights.sum(-1, keepdims=True), indices


def distillation_loss(logits, teacher_logits, beta=0.0, temperature=1.0):
    student, teacher = (jax.nn.log_softmax(a / temperature) for a in (logits, teacher_logits))

    def divergence(logs, other_logs):
        return (jnp.exp(logs) * (logs - other_logs)).sum(-1)

    if beta in (0, 1):
        return divergence(student, teacher) if beta else divergence(teacher, student)
    mixture = jnp.log(beta * jnp.exp(teacher) + (1 - beta) * jnp.exp(student))
    return beta * divergence(teacher, mixture) + (1 - beta) * divergence(student, mixture)


def cross_entropy(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1)[..., 0]


def log_probs(logits, labels, temperature=1.0):
    logits = logits / jnp.asarray(temperature)[..., None]
    entropy = -(jax.nn.softmax(logits) * jax.nn.log_softmax(logits)).sum(-1)
    return -cross_entropy(logits, labels), entropy, jax.nn.logsumexp(logits, -1)


def dispatch_plan(indices, num_experts):
    flat = indices.ravel()
    order = jnp.argsort(flat, stable=True)
    return jnp.bincount(flat, length=num_experts), order, jnp.argsort(order)


def routing_bitmatrix(indices, num_experts):
    chosen = (indices[..., None] == jnp.arange(num_experts)).any(-2)
    bits = chosen.reshape(*chosen.shape[:-1], -1, 32).astype(jnp.uint32)
    return (bits << jnp.arange(32, dtype=jnp.uint32)).sum(-1, dtype=jnp.uint32)
