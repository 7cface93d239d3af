"""A router's arithmetic, in jnp that both XLA and the kernels can compile."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

SCORES = ("softmax", "sigmoid", "sqrt_softplus", "identity")

# Below this, softplus(x) is exp(x) to the last bit of a float64.
_DEEP = -37.0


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

    def scores(self, logits: jax.Array, row: Any) -> jax.Array:
        """`row` is the peak and the total of the row's softmax, where that is the score."""
        if self.score == "softmax":
            peak, total = row
            return jnp.exp(logits - peak) * (1 / total)
        if self.score == "sigmoid":
            return jax.nn.sigmoid(logits)
        return jnp.sqrt(jax.nn.softplus(logits)) if self.score == "sqrt_softplus" else logits

    def weights(self, chosen: jax.Array, valid: jax.Array, row: Any) -> jax.Array:
        """The weights of the `chosen` logits before `scale`, and 0 where they are not `valid`."""
        if self.renormalize:
            # Through logarithms, so that scores which underflow keep their ratios.
            logs = jnp.where(valid, self._log_scores(chosen), -jnp.inf)
            peak = jnp.maximum(logs.max(-1, keepdims=True), jnp.finfo(logs.dtype).min)
            weights = jnp.exp(logs - jax.lax.stop_gradient(peak))
            weights *= 1 / jnp.where(valid, weights.sum(-1, keepdims=True), 1)
        elif self.score == "sqrt_softplus":
            weights = jnp.exp(self._log_scores(chosen))  # The root's slope is infinite at 0.
        else:
            weights = self.scores(chosen, row)
        return jnp.where(valid, weights, 0)

    def gradients(self, chosen: jax.Array, valid: jax.Array, row: Any, dweights: Any) -> jax.Array:
        """The gradients of the `chosen` logits, leaving out the path through `row`."""
        dweights = jnp.where(valid, dweights, 0) * self.scale
        if self.score == "identity":
            return dweights
        weights = self.weights(chosen, valid, row)
        if self.renormalize:
            dweights -= (weights * dweights).sum(-1, keepdims=True)
        return jnp.where(valid, weights * self._log_slopes(chosen) * dweights, 0)

    def _log_scores(self, logits: jax.Array) -> jax.Array:
        if self.score == "sigmoid":
            return -jax.nn.softplus(-logits)
        if self.score == "sqrt_softplus":
            deep = logits < _DEEP
            shallow = jnp.log(jax.nn.softplus(jnp.where(deep, _DEEP, logits)))
            return 0.5 * jnp.where(deep, logits, shallow)
        return logits

    def _log_slopes(self, logits: jax.Array) -> Any:
        if self.score == "sigmoid":
            return jax.nn.sigmoid(-logits)
        if self.score == "sqrt_softplus":
            logits = jnp.where(logits < _DEEP, _DEEP, logits)
            return 0.5 * jax.nn.sigmoid(logits) / jax.nn.softplus(logits)
        return 1


def competing(ranking: jax.Array) -> jax.Array:
    """`ranking` with NaN and `-inf` raised to the lowest number, so that `-inf` can exclude.

    A NaN that arithmetic made has no dependable sign, so it cannot rank as in `top_k`.
    """
    lowest = jnp.finfo(ranking.dtype).min
    return jnp.where(ranking > lowest, ranking, lowest)
