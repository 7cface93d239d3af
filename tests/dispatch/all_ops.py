"""The table of `ops.py` with the ops on matrices added, for tests that hold for both kinds."""

import dataclasses
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jaxfused
from jaxfused._ops.loss_head import head
from tests.dispatch import ops, plain
from tests.dispatch.ops import MATRIX_SIZES, Op, labels

EXPERTS = MATRIX_SIZES["e"]


class LossOp(Op):
    @property
    def directions(self):
        """Under differentiation, one step serves both."""
        return ["linear_cross_entropy_with_gradients"]


def chosen(shape, seed):
    """Experts, with some padding."""
    return np.random.default_rng(seed).integers(-1, EXPERTS + 1, shape, np.int32)


def sizes(shape, seed):
    return np.random.default_rng(seed).integers(0, 3, shape, np.int32)


def plain_losses(x, kernel, labels, bias=0):
    return plain.cross_entropy(x @ kernel + bias, labels)


def plain_ragged_dot(lhs, rhs, sizes):
    group = (jnp.arange(len(lhs))[:, None] >= sizes.cumsum()).sum(1)
    return jnp.einsum("re,rf,efm->rm", jax.nn.one_hot(group, len(rhs), dtype=lhs.dtype), lhs, rhs)


def plain_layer(x, weights, indices, gate, up, down):
    shares = (jax.nn.one_hot(indices, len(up), dtype=x.dtype) * weights[..., None]).sum(-2)
    gated, raised = (jnp.einsum("...f,efm->...em", x, matrix) for matrix in (gate, up))
    return jnp.einsum("...e,...em,emf->...f", shares, jax.nn.silu(gated) * raised, down)


def plan_of(indices):
    return jaxfused.DispatchPlan(
        *plain.dispatch_plan(jnp.where(indices < 0, EXPERTS, indices), EXPERTS)
    )


def plain_dispatch(x, indices):
    sizes, order, _ = plan_of(indices)
    return jnp.where(jnp.arange(order.size)[:, None] < sizes.sum(), x[order // indices.shape[1]], 0)


def plain_combine(rows, weights, indices):
    own = rows[plan_of(indices).inverse_order.reshape(indices.shape)] * weights[..., None]
    return jnp.where(((indices >= 0) & (indices < EXPERTS))[..., None], own, 0).sum(1)


def in_chunks(loss, *arguments, **options):
    """A loss as it runs on many tokens, with its gradients made in the forward pass."""
    with mock.patch.object(head, "ON_A_GPU", head.Chunking(32, 0)):
        return loss(*arguments, **options)


def _scaled(fn):
    """Products of several normal factors would be too large for the tests' sines."""
    return lambda x, *rest, **how: fn(x * 0.25, *rest, **how)


_MATRIX_OPS = [
    LossOp(
        "linear_cross_entropy",
        "linear_cross_entropy",
        lambda x, kernel, labels, bias, weights, **how: in_chunks(
            jaxfused.linear_cross_entropy,
            x,
            kernel,
            labels,
            bias=bias,
            weights=1 + weights * weights,
            **how,
        ),
        lambda x, kernel, labels, bias, weights: jnp.average(
            plain_losses(x, kernel, labels, bias), weights=1 + weights * weights
        ),
        ("bqf", "fk", ("bq", labels), "k", "bq"),
        ("",),
    ),
    LossOp(
        "linear_cross_entropy_rows",
        "linear_cross_entropy",
        functools.partial(jaxfused.linear_cross_entropy, reduction="none", transpose_kernel=True),
        lambda x, kernel, labels: plain_losses(x, kernel.T, labels),
        ("bqf", "kf", ("bq", labels)),
        ("bq",),
    ),
    Op(
        "linear_log_probs",
        "linear_log_probs",
        lambda x, kernel, labels, t, **how: jaxfused.linear_log_probs(
            x, kernel, labels, temperature=1 + t * t, **how
        ),
        lambda x, kernel, labels, t: plain.log_probs(x @ kernel, labels, 1 + t * t),
        ("bqf", "fk", ("bq", labels), "q"),
        ("bq", "bq", "bq"),
    ),
    Op(
        "linear_distillation_loss",
        "linear_distillation_loss",
        lambda x, kernel, teacher_x, teacher_kernel, bias, weights, **how: in_chunks(
            jaxfused.linear_distillation_loss,
            *(x, kernel, teacher_x / 4, teacher_kernel),
            **dict(bias=bias, weights=1 + weights * weights, **how),
        ),
        lambda x, kernel, teacher_x, teacher_kernel, bias, weights: jnp.average(
            plain.distillation_loss(x @ kernel + bias, teacher_x / 4 @ teacher_kernel),
            weights=1 + weights * weights,
        ),
        ("bqf", "fk", "bqc", "ck", "k", "bq"),
        ("",),
    ),
    Op(
        "linear_distillation_rows",
        "linear_distillation_loss",
        functools.partial(
            jaxfused.linear_distillation_loss,
            beta=0.7,
            reduction="none",
            transpose_teacher_kernel=True,
            teacher_softcap=2.0,
        ),
        lambda x, kernel, teacher_x, teacher_kernel: plain.distillation_loss(
            x @ kernel, 2 * jnp.tanh(teacher_x @ teacher_kernel.T / 2), beta=0.7
        ),
        ("bqf", "fk", "bqc", "kc"),
        ("bq",),
    ),
    Op(
        "ragged_dot",
        "ragged_dot",
        jaxfused.ragged_dot,
        plain_ragged_dot,
        ("bf", "efm", ("e", sizes)),
        ("bm",),
    ),
    Op(
        "dispatch",
        "dispatch",
        lambda x, indices, **how: jaxfused.dispatch(x, plan_of(indices), **how),
        plain_dispatch,
        ("qk", ("qc", chosen)),
        ("rk",),
    ),
    Op(
        "combine",
        "combine",
        lambda rows, weights, indices, **how: jaxfused.combine(
            rows, weights, plan_of(indices), **how
        ),
        plain_combine,
        ("rk", "qc", ("qc", chosen)),
        ("qk",),
    ),
    Op(
        "mixture_of_experts",
        "mixture_of_experts",
        jaxfused.mixture_of_experts,
        plain_layer,
        ("bqf", "bqc", ("bqc", chosen), "efm", "efm", "emf"),
        ("bqf",),
    ),
]
MATRIX_OPS = [
    dataclasses.replace(op, fused=_scaled(op.fused), plain=_scaled(op.plain)) for op in _MATRIX_OPS
]
MATRIX_FUNCTIONS = [op for op in MATRIX_OPS if op.id == op.name]

OPS = ops.OPS + MATRIX_OPS
DIFFERENTIABLE = ops.DIFFERENTIABLE + MATRIX_OPS
FUNCTIONS = ops.FUNCTIONS + MATRIX_FUNCTIONS
DIFFERENTIABLE_FUNCTIONS = ops.DIFFERENTIABLE_FUNCTIONS + MATRIX_FUNCTIONS
