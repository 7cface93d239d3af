"""`linear_cross_entropy`."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxfused._dispatch.apply import apply
from jaxfused._dispatch.op import Apply, Differentiable, Op, Wanted
from jaxfused._dispatch.reference import standard_promotion
from jaxfused._kernels.call import Arrays
from jaxfused._ops import checks, self_check
from jaxfused._ops.loss_head import head
from jaxfused._ops.loss_head.chunks import Chunk, Label, Projection
from jaxfused._ops.loss_head.head import Head
from jaxfused._ops.self_check import integers, normal

_REDUCTIONS = ("none", "sum", "mean")
_LEAST_GROWTH = 1e-6  # The gradient is divided by its growth, which a z-loss can bring to 0.


def linear_cross_entropy(
    x: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    transpose_kernel: bool = False,
    weights: ArrayLike | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    axis_name: checks.AxisName = None,
    implementation: str | None = None,
) -> jax.Array:
    """The cross-entropy of the logits `x @ kernel + bias`, a chunk of tokens at a time.

    Args:
        x: `(..., features)` tokens.
        kernel: `(features, classes)`. If it is wider than `x`, it is multiplied in `x`'s dtype.
        labels: `(...)` integers. One that is neither a class nor `ignore_index` gives NaN.
        bias: `(classes,)`.
        transpose_kernel: Whether `kernel` is `(classes, features)`, as a tied embedding is.
        weights: Multiplies each token's loss, and broadcasts against `labels`. A mask will do.
            A token of weight 0 is ignored.
        reduction: "none", "sum" or "mean". The mean divides by the sum of the weights of the
            tokens that count, and is 0 when none does.
        ignore_index: Tokens with this label have loss and gradient 0.
        label_smoothing: The share of the target that is spread evenly over the classes.
        z_loss: Adds `z_loss * logsumexp**2`.
        softcap: Replaces each logit `s` by `softcap * tanh(s / softcap)` first.
        axis_name: Inside `shard_map`, the mesh axis or axes over which the classes of `kernel`
            and `bias` are split. Labels count along all the classes.
        implementation: The back end. None picks the fastest that can run the call.

    Returns:
        The loss, in at least float32.
    """
    operands, tokens, transposed = head.checked(
        x, kernel, labels, bias, transpose_kernel, ignore_index
    )
    if not (isinstance(reduction, str) and reduction in _REDUCTIONS):
        raise ValueError(f"reduction is {reduction!r}. Use one of {_REDUCTIONS}.")
    if weights is not None:
        weights = checks.parameter("weights", weights, operands["x"])
        checks.broadcasts_to("weights", weights, tokens, of="the tokens")
        weights = jnp.expand_dims(weights, range(len(tokens) - weights.ndim))
        counts = operands["counts"]
        operands["counts"] = weights != 0 if counts is None else counts & (weights != 0)

    op = Loss(
        len(tokens),
        checks.row(-1, 1, axis_name),
        transposed,
        checks.softcap(softcap),
        checks.precision(),
        checks.number("label_smoothing", label_smoothing, 0, 1),
        checks.number("z_loss", z_loss),
        summed_rank=0 if reduction == "none" else len(tokens),
        ahead=reduction != "none"
        and _has_chunks(operands["x"], operands["kernel"].shape[not transposed]),
    )
    loss = apply(op, implementation, **operands, weights=weights)["loss"]
    if reduction == "mean":
        return _mean(loss, math.prod(tokens), operands["counts"], weights)
    return loss


def _has_chunks(x: jax.Array, classes: Any) -> bool:
    """Whether a GPU would get more than one, as far as the types tell."""
    sharding = jax.typeof(x).sharding
    devices = math.prod(sharding.mesh.shape[name] for name in jax.tree.leaves(sharding.spec[:-1]))
    tokens = math.prod(x.shape[:-1]) // devices
    return not isinstance(tokens, int) or tokens > head.ON_A_GPU.most_tokens(x.shape[-1], classes)


def _mean(loss: jax.Array, count: Any, counts: Any, weights: Any) -> jax.Array:
    with standard_promotion():
        total = jnp.asarray(count, loss.dtype)
        if counts is not None:
            own = counts if weights is None else jnp.where(counts, weights, 0)
            total = own.sum(dtype=loss.dtype) * (count // own.size if own.size != 0 else 0)
        return jnp.where(total == 0, 0, loss / jnp.where(total == 0, 1, total))


@dataclass(frozen=True)
class _Loss(Head):
    smoothing: float
    z_loss: float
    summed_rank: int  # How many of the last axes of tokens the loss sums.
    # Whether the forward pass makes the gradients too, for the backward pass to scale. That spares
    # several chunks a fourth product, and keeps a float32 `dkernel` in between.
    ahead: bool

    @property
    def layout(self) -> Mapping[str, str]:
        kept = self.token_axes[: self.token_rank - self.summed_rank]
        return {**super().layout, "loss": " ".join(kept)}

    def unflattened(self, results: Arrays, tokens: tuple[int, ...]) -> Arrays:
        results = super().unflattened(results, tokens)
        if "loss" in results:
            results["loss"] = results["loss"].reshape(tokens).sum(range(-self.summed_rank, 0))
        return results

    def _of_chunk(self, chunk: Chunk, with_masses: bool) -> Arrays:
        extras = ["spread"] * bool(self.smoothing) + ["masses"] * with_masses
        extras += ["slopes"] * bool(with_masses and self.smoothing and self.softcap)
        name = f"{Loss.name}_with_gradients" if with_masses else Loss.name
        found, label = chunk.statistics(name, extras)
        losses, log_total = -label.log_prob, jnp.log(label.total)
        if self.smoothing:
            # A label with no share may be impossible, and 0 times -inf is NaN.
            own = (1 - self.smoothing) * losses if self.smoothing < 1 else 0
            evenly = log_total - found["spread"] / jnp.asarray(chunk.all_classes, losses.dtype)
            losses = (own + self.smoothing * evenly) * chunk.nan_unless_a_class
        logsumexp = found["peak"] + log_total
        losses = chunk.counted(losses + self.z_loss * logsumexp**2 if self.z_loss else losses)
        weights = math.prod(
            chunk.counted(chunk.own[name]).astype(losses.dtype)
            for name in ("weights", "scale")
            if name in chunk.own
        )
        results = {"losses": losses, "loss": losses * weights}
        if self.wanted:
            growth = 1 + 2 * self.z_loss * logsumexp if self.z_loss else 1
            results |= self._gradients(chunk, found, label, growth, weights)
        return results

    def _gradients(
        self, chunk: Chunk, found: Arrays, label: Label, growth: Any, weights: Any
    ) -> Arrays:
        """The logits' gradient is `growth * p - target`: the masses, less the target, scaled."""
        if self.z_loss:
            growth = jnp.where(abs(growth) < _LEAST_GROWTH, _LEAST_GROWTH, growth)
        masses = found["masses"]
        share = self.smoothing / jnp.asarray(chunk.all_classes, label.total.dtype)
        if self.smoothing:
            evenly = (share * label.total / growth)[:, None] * found.get("slopes", 1)
            masses = (masses - evenly).astype(masses.dtype)
        # In this form nothing cancels where the label is nearly certain.
        own = label.total * (1 - (1 - self.smoothing + share) / growth) - found["others"]
        if self.softcap is not None:
            own *= 1 - (found["label"] / self.softcap) ** 2
        masses = masses.at[jnp.arange(own.shape[0]), chunk.labels].set(
            own.astype(masses.dtype), mode="drop", wrap_negative_indices=False, unique_indices=True
        )
        scale = chunk.counted(growth / label.total * chunk.nan_unless_a_class)
        return chunk.gradients(masses, scale * weights)


@dataclass(frozen=True)
class Loss(_Loss, Differentiable):
    name = "linear_cross_entropy"
    differentiable = ("loss",)
    is_per_token = True

    def steps(self, apply: Apply, **operands: jax.Array) -> Arrays:
        projection = Projection(self, apply, operands)
        return {"loss": projection.over_chunks(lambda c: self._of_chunk(c, False))["loss"]}

    def batched(self, mapped: Sequence[str], operands: Arrays) -> tuple[Op, Arrays]:
        op: Any
        op, operands = super().batched(mapped, operands)
        # Sequences that share a kernel would each keep a gradient of it.
        shares_kernel = "kernel" not in mapped
        return dataclasses.replace(op, ahead=self.ahead and not shares_kernel), operands

    def saving(self, wanted: Wanted) -> Any:
        return self.turned_into(SavingLoss, wanted=_of_logits(wanted) if self.ahead else ())

    def keeps(self, wanted: Wanted) -> tuple[str, ...]:
        operands = "x", "kernel", "bias", "labels", "counts", "weights"
        kept = ("dx", "dkernel", "dbias") if self.ahead else operands
        return (*kept, *["losses"] * ("weights" in wanted))

    def backward(self, apply: Apply, wanted: Wanted, kept: Arrays) -> Arrays:
        dloss = kept.pop("dloss")

        def spread(rank: int) -> jax.Array:
            return jnp.expand_dims(dloss, range(dloss.ndim, rank))

        gradients = {}
        if "weights" in wanted:
            losses = kept.pop("losses")
            gradients["dweights"] = losses * spread(losses.ndim)
        if self.ahead:
            return gradients | {name: saved * spread(saved.ndim) for name, saved in kept.items()}
        if names := _of_logits(wanted):
            op = self.turned_into(LossBackward, wanted=names, rounds=True)
            gradients |= apply(op, **kept, scale=spread(kept["labels"].ndim))
        return gradients


def _of_logits(wanted: Wanted) -> tuple[str, ...]:
    return tuple(name for name in wanted if name != "weights")


@dataclass(frozen=True)
class SavingLoss(_Loss):
    name = Loss.name

    def steps(self, apply: Apply, **operands: jax.Array) -> Arrays:
        projection = Projection(self, apply, operands)
        # A lone chunk takes the very step that the backward pass repeats, and XLA runs it once.
        with_masses = bool(self.wanted) or projection.is_one_chunk
        return projection.over_chunks(lambda chunk: self._of_chunk(chunk, with_masses))


@dataclass(frozen=True)
class LossBackward(_Loss):
    name = "linear_cross_entropy_backward"

    def steps(self, apply: Apply, **operands: jax.Array) -> Arrays:
        found = Projection(self, apply, operands).over_chunks(lambda c: self._of_chunk(c, True))
        return {f"d{name}": found[f"d{name}"] for name in self.wanted}


def _plain(x: jax.Array, kernel: jax.Array, labels: jax.Array) -> jax.Array:
    return -jnp.take_along_axis(jax.nn.log_softmax(x @ kernel), labels[:, None], -1).mean()


def inputs(n: int) -> list[Any]:
    return [normal(256 * n, 64), normal(64, 4096, seed=1) / 8, integers(256 * n, below=4096)]


self_check.add(linear_cross_entropy, _plain, inputs)
