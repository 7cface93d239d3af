"""The summed loss that `fuse` calls for `logsumexp(logits) - logits[label]`, as optax spells it.

A stray label is one that is no class. It makes that loss NaN, but the logsumexp keeps its gradient.
`linear_cross_entropy` would make the gradient NaN too.
"""

import jax
import jax.numpy as jnp

from jaxfused._ops.loss_head import arguments
from jaxfused._ops.loss_head.cross_entropy import CrossEntropy, loss_of
from jaxfused._ops.loss_head.logits import Statistics
from jaxfused._ops.loss_head.projection import Label, Projection, TokenChunk


class _LogsumexpLessLabel(CrossEntropy):
    def _logits_gradient(
        self,
        projection: Projection,
        chunk: TokenChunk,
        found: Statistics,
        label: Label,
        softcap: float | None,
    ) -> tuple[jax.Array, jax.Array]:
        # A label that is on another device leaves the softmax as the gradient, and so does this.
        chunk = chunk._replace(has_label=jnp.ones_like(chunk.has_label))
        return super()._logits_gradient(projection, chunk, found, label, softcap)


def summed_with_stray_labels(
    x: jax.Array,
    kernel: jax.Array,
    labels: jax.Array,
    *,
    bias: jax.Array | None,
    transpose_kernel: bool,
    weights: jax.Array | None,
    ignore_index: int,
    softcap: float | None,
) -> jax.Array:
    """The sum of `linear_cross_entropy`, in which a stray label has its logsumexp's gradient."""
    linear = arguments.linear(x, kernel, bias, transpose_kernel)
    targets = arguments.targets(labels, ignore_index, linear)
    objective = _LogsumexpLessLabel(smoothing=0.0, z_loss=0.0)
    return loss_of(objective, linear, targets, weights=weights, reduction="sum", softcap=softcap)
