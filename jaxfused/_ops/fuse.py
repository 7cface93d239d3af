"""`fuse`, and the list of its rules."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax
from jax.extend.core import ClosedJaxpr

from jaxfused._fuse import tracing
from jaxfused._fuse.plan import Planner
from jaxfused._fuse.run import run
from jaxfused._ops.experts import patterns as experts
from jaxfused._ops.loss_head import patterns as loss_head
from jaxfused._ops.losses import patterns as losses
from jaxfused._ops.norms import patterns as norms
from jaxfused._ops.norms import rope_patterns as rope
from jaxfused._ops.softmax import patterns as softmax
from jaxfused._ops.top_k import patterns as top_k

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# Where two rules know the same value, the one that fuses more comes first.
RULES = (
    loss_head.summed_loss,
    loss_head.loss_of_each_token,
    losses.log_prob_of_label,
    softmax.attention,
    softmax.probabilities,
    softmax.log_probabilities,
    rope.rotated_norm,
    norms.norm,
    experts.grouped_product,
    top_k.largest,
)


def fuse(fn: Callable[Arguments, Result], /) -> Callable[Arguments, Result]:
    """Make a function call jaxfused's ops wherever it spells one of them in plain JAX.

    `fuse` finds norms, softmaxes, the cross-entropy with the product before it, `ragged_dot` and
    `top_k`, also inside `jit`, `scan`, `checkpoint`, `cond`, `while_loop` and `shard_map`. It
    leaves everything else as it is. `explain` lists each new call with the line that it replaces.

    Put `fuse` inside `grad`, because a derivative no longer looks like its function. Put `jit`
    around both, because the function is traced and searched at each call.

    Args:
        fn: A function that JAX can trace. It may take and return anything, and it may change the
            Flax NNX modules that it is passed.

    Returns:
        A function with the same arguments, results and gradients, up to rounding.

    Examples:
        >>> import jax, jax.numpy as jnp, jaxfused
        >>> def loss(kernel, x, labels):
        ...     x = x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6)
        ...     return -jnp.sum(jax.nn.one_hot(labels, 4) * jax.nn.log_softmax(x @ kernel))
        >>> inputs = jnp.zeros((8, 4)), jnp.ones((2, 8)), jnp.array([0, 3])
        >>> value, gradient = jax.jit(jax.value_and_grad(jaxfused.fuse(loss)))(*inputs)
        >>> print(f"{value:.2f}")
        2.77
        >>> print(*(record.op for record in jaxfused.explain(jaxfused.fuse(loss), *inputs)))
        rms_norm linear_cross_entropy
    """
    if not callable(fn):
        raise TypeError(
            f"fn is a {type(fn).__name__}, which cannot be called. Pass the function itself, as in "
            "fuse(loss)(params, batch)."
        )

    @functools.wraps(fn, updated=())
    def fused(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return tracing.call(_evaluate, fn, args, kwargs)

    return fused


def _evaluate(jaxpr: ClosedJaxpr) -> list[jax.Array]:
    return run(Planner(RULES).plan(jaxpr))
