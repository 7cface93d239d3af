"""Turns a loss for each token into an op: its weights, its reduction and its gradients.

An `Objective` says how one device works out the losses, and `reduced_loss` does the rest.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxfused._dispatch.apply import apply
from jaxfused._dispatch.op import Apply, Differentiable, Op, Wanted
from jaxfused._dispatch.reference import standard_promotion
from jaxfused._kernels.call import Arrays
from jaxfused._kernels.row import widen
from jaxfused._kernels.types import DType, Size
from jaxfused._ops import checks
from jaxfused._ops.loss_head.chunks import counted, is_one_chunk
from jaxfused._ops.loss_head.head import Head

_REDUCTIONS = ("none", "sum", "mean")


class Objective(Protocol):
    """A loss for each token. It is part of an op, so it is hashable."""

    @property
    def name(self) -> str:
        """The name that `explain` gives the op."""

    @property
    def operands(self) -> tuple[str, ...]:
        """The arrays that the loss may take besides `counts` and `weights`, starting with `x`."""

    @property
    def steps(self) -> Callable[..., Arrays]:
        """One device's work, as `steps(head, apply, is_differentiated, **operands)`.

        The operands may include `counts`, `weights` and `cotangents`. The results are each token's
        `losses`, the same times its weight as `loss`, and the gradients that `head` wants.
        """


def reduced_loss(
    objective: Objective,
    head: Head,
    operands: dict[str, jax.Array | None],
    *,
    x: jax.Array,
    classes: Size,
    tokens: tuple[Size, ...],
    counts: jax.Array | None,
    weights: ArrayLike | None,
    reduction: str,
    implementation: str | None,
) -> jax.Array:
    """Apply `objective` to `x` and its other `operands`, with a user's weights and reduction."""
    if not (isinstance(reduction, str) and reduction in _REDUCTIONS):
        raise ValueError(f"reduction is {reduction!r}. Use one of {_REDUCTIONS}.")
    if weights is not None:
        is_mask = not jnp.issubdtype(checks.array("weights", weights).dtype, jnp.floating)
        weights = checks.parameter("weights", weights, x)
        checks.broadcasts_to("weights", weights, tokens, of="the tokens")
        weights = jnp.expand_dims(weights, range(len(tokens) - weights.ndim))
        if is_mask:  # It has no gradient, so the loss of a token of weight 0 is never needed.
            counts = weights != 0 if counts is None else counts & (weights != 0)
        elif reduction == "mean":
            weights = _at_most_one(weights, counts)

    is_reduced = reduction != "none"
    op = head.turned_into(
        Loss,
        objective=objective,
        summed_rank=len(tokens) if is_reduced else 0,
        ahead=is_reduced and _has_chunks(head, x, classes),
    )
    loss = apply(op, implementation, x=x, **operands, counts=counts, weights=weights)["loss"]
    return _mean(loss, math.prod(tokens), counts, weights) if reduction == "mean" else loss


def _has_chunks(head: Head, x: jax.Array, classes: Size) -> bool:
    """Whether a GPU would get more than one chunk of `x`, as far as its type tells."""
    sharding = jax.typeof(x).sharding
    devices = math.prod(sharding.mesh.shape[name] for name in jax.tree.leaves(sharding.spec[:-1]))
    tokens = math.prod(x.shape[:-1]) // devices
    return not is_one_chunk(tokens, head.chunking.most_tokens(x.shape[-1], classes))


def _at_most_one(weights: jax.Array, counts: jax.Array | None) -> jax.Array:
    """Weights with the same mean loss, whose sums can neither overflow nor underflow."""
    weights = widen(weights) if counts is None else jnp.where(counts, widen(weights), 0)
    tiny = float(jnp.finfo(weights.dtype).tiny)
    largest = abs(lax.stop_gradient(weights)).max(initial=0)
    with standard_promotion():
        return weights / largest.clip(tiny, 1 / tiny)


def _mean(
    loss: jax.Array, tokens: Size, counts: jax.Array | None, weights: jax.Array | None
) -> jax.Array:
    with standard_promotion():
        shares = counts if weights is None else weights
        if counts is not None and weights is not None:
            shares = jnp.where(counts, weights, 0)
        if shares is None:
            total = jnp.asarray(tokens, loss.dtype)
        else:
            repeats = tokens // shares.size if shares.size != 0 else 0  # By broadcasting.
            total = shares.sum(dtype=loss.dtype) * repeats
        return jnp.where(total == 0, 0, loss / jnp.where(total == 0, 1, total))


def is_moderate(x: jax.Array) -> jax.Array:
    """Which tokens are finite, and so small that not even their logits' squares overflow."""
    x = widen(x)
    return (abs(x) < float(jnp.finfo(x.dtype).max) ** (1 / 3)).all(1)


def counting(counts: jax.Array | None, weights: jax.Array, is_sound: jax.Array) -> jax.Array:
    """Which tokens of a weighted chunk count.

    A token of weight 0 counts, because its loss is that weight's gradient. It is left out only
    where `is_sound` is false, which means that it could put a NaN into the sums over tokens.
    """
    return counted(counts, (weights != 0) | is_sound, False)


def weighted(
    losses: jax.Array, counts: jax.Array | None, weights: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """A chunk's results `losses` and `loss`, which are without and with the weights."""
    losses = counted(counts, losses)
    if weights is None:
        return losses, losses
    losses = _finite_where_weightless(losses, weights)
    return losses, losses * counted(counts, weights).astype(losses.dtype)


def loss_cotangents(
    counts: jax.Array | None, weights: jax.Array | None, cotangents: jax.Array | None, dtype: DType
) -> jax.Array:
    """The factor on the gradient of each token's loss, or a single 1 for all of them."""
    factors = jnp.ones(1, dtype)
    if cotangents is not None:
        factors = counted(counts, cotangents).astype(dtype)
    if weights is not None:
        factors = _finite_where_weightless(factors, weights)
        factors *= counted(counts, weights).astype(dtype)
    return factors


def _finite_where_weightless(values: jax.Array, weights: jax.Array) -> jax.Array:
    """A weight of 0 hides an infinity or a NaN, which multiplying by it would not."""
    return jnp.where((weights != 0) | jnp.isfinite(values), values, 0)


@dataclass(frozen=True)
class Loss(Head, Differentiable):
    """The loss alone. Under `grad`, a `LossPass` runs in its place in each direction."""

    objective: Objective
    # Whether the forward pass makes the gradients too, for the backward pass to scale. That spares
    # several chunks a fourth product, at the price of keeping float32 gradients in between.
    ahead: bool

    differentiable = ("loss",)
    is_per_token = True

    @property
    def name(self) -> str:
        return self.objective.name

    def steps(self, apply: Apply, **operands: jax.Array) -> Arrays:
        return {"loss": self.objective.steps(self, apply, False, **operands)["loss"]}

    def batched(self, mapped: Sequence[str], operands: Arrays) -> tuple[Op, Arrays]:
        # Sequences that share a kernel would each keep a gradient of it.
        op = dataclasses.replace(self, ahead=self.ahead and "kernel" in mapped)
        return Head.batched(op, mapped, operands)

    def saving(self, wanted: Wanted) -> Op:
        early = _through_logits(wanted) if self.ahead else ()
        return self.turned_into(LossPass, objective=self.objective, wanted=early)

    def keeps(self, wanted: Wanted) -> tuple[str, ...]:
        kept = (*self.objective.operands, "counts", "weights")
        if self.ahead:
            kept = tuple(f"d{name}" for name in _through_logits(wanted))
        return (*kept, "losses") if "weights" in wanted else kept

    def backward(self, apply: Apply, wanted: Wanted, kept: Arrays) -> Arrays:
        dloss = kept.pop("dloss")

        def dloss_of_rank(rank: int) -> jax.Array:
            return jnp.expand_dims(dloss, range(dloss.ndim, rank))

        gradients = {}
        if "weights" in wanted:
            losses = kept.pop("losses")
            # An ignored token's loss is 0, and its cotangent may be anything.
            gradients["dweights"] = jnp.where(losses == 0, 0, losses * dloss_of_rank(losses.ndim))
        if self.ahead:
            for name, unscaled in kept.items():
                gradients[name] = unscaled * dloss_of_rank(unscaled.ndim)
        elif names := _through_logits(wanted):
            op = self.turned_into(
                LossPass, objective=self.objective, is_backward=True, wanted=names, rounds=True
            )
            gradients |= apply(op, **kept, cotangents=dloss_of_rank(kept["x"].ndim - 1))
        return gradients


def _through_logits(wanted: Wanted) -> tuple[str, ...]:
    return tuple(name for name in wanted if name != "weights")


@dataclass(frozen=True)
class LossPass(Head):
    """The forward or the backward pass of a `Loss`. Either may make the gradients."""

    objective: Objective
    is_backward: bool = False

    @property
    def name(self) -> str:
        return f"{self.objective.name}_backward" if self.is_backward else self.objective.name

    def steps(self, apply: Apply, **operands: jax.Array) -> Arrays:
        results = self.objective.steps(self, apply, True, **operands)
        if self.is_backward:
            return {f"d{name}": results[f"d{name}"] for name in self.wanted}
        return results
