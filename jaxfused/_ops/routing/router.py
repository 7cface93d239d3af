"""A router's arithmetic, in jnp that both XLA and the kernels can compile."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import jax
import jax.numpy as jnp

from jaxfused._kernels.types import Scalar

SCORES = ("softmax", "sigmoid", "sqrt_softplus", "identity")
# The peak of a row of logits and the sum of `exp(logits - peak)`. It is empty if not needed.
SoftmaxSums: TypeAlias = Sequence[jax.Array]

# Below this, softplus(x) is exp(x) to the last bit of a float64.
_TAIL = -37.0


@dataclass(frozen=True)
class Router:
    k: int
    score: str
    renormalize: bool
    groups: int
    top_groups: int
    scale: float

    @property
    def weighs_whole_row(self) -> bool:
        """Whether a weight depends on the experts that were not chosen."""
        return self.score == "softmax" and not self.renormalize

    def scores(self, logits: jax.Array, softmax_sums: SoftmaxSums) -> jax.Array:
        """Each expert's score, before any bias or renormalisation."""
        if self.score == "softmax":
            peak, total = softmax_sums
            return jnp.exp(logits - peak) * (1 / total)
        if self.score == "sigmoid":
            return jax.nn.sigmoid(logits)
        return jnp.sqrt(jax.nn.softplus(logits)) if self.score == "sqrt_softplus" else logits

    def weights(self, chosen: jax.Array, valid: jax.Array, softmax_sums: SoftmaxSums) -> jax.Array:
        """The weights of the `chosen` logits before `scale`, and 0 where they are not `valid`."""
        if self.renormalize:
            # This goes through logarithms, so that scores which underflow keep their ratios.
            logs = jnp.where(valid, self._log_scores(chosen), -jnp.inf)
            peak = jnp.maximum(logs.max(-1, keepdims=True), jnp.finfo(logs.dtype).min)
            weights = jnp.exp(logs - jax.lax.stop_gradient(peak))
            weights *= 1 / jnp.where(valid, weights.sum(-1, keepdims=True), 1)
        elif self.score == "sqrt_softplus":
            weights = jnp.exp(self._log_scores(chosen))  # The root's slope is infinite at 0.
        else:
            weights = self.scores(chosen, softmax_sums)
        return jnp.where(valid, weights, 0)

    def gradients(
        self, chosen: jax.Array, valid: jax.Array, softmax_sums: SoftmaxSums, dweights: jax.Array
    ) -> jax.Array:
        """The gradients of the `chosen` logits, except through `softmax_sums`."""
        dweights = jnp.where(valid, dweights, 0) * self.scale
        if self.score == "identity":
            return dweights
        weights = self.weights(chosen, valid, softmax_sums)
        if self.renormalize:
            dweights -= (weights * dweights).sum(-1, keepdims=True)
        return jnp.where(valid, weights * self._log_slopes(chosen) * dweights, 0)

    def _log_scores(self, logits: jax.Array) -> jax.Array:
        if self.score == "sigmoid":
            return -jax.nn.softplus(-logits)
        if self.score == "sqrt_softplus":
            in_tail = logits < _TAIL
            elsewhere = jnp.log(jax.nn.softplus(jnp.where(in_tail, _TAIL, logits)))
            return 0.5 * jnp.where(in_tail, logits, elsewhere)
        return logits

    def _log_slopes(self, logits: jax.Array) -> Scalar:
        if self.score == "sigmoid":
            return jax.nn.sigmoid(-logits)
        if self.score == "sqrt_softplus":
            logits = jnp.where(logits < _TAIL, _TAIL, logits)
            return 0.5 * jax.nn.sigmoid(logits) / jax.nn.softplus(logits)
        return 1


def competing(ranking: jax.Array) -> jax.Array:
    """`ranking` with NaN and `-inf` raised to the lowest number, so that `-inf` can exclude.

    A NaN that arithmetic made has no dependable sign, so it cannot rank as in `top_k`.
    """
    lowest = jnp.finfo(ranking.dtype).min
    return jnp.where(ranking > lowest, ranking, lowest)
