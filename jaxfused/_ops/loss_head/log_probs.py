"""`linear_log_probs`."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxfused._dispatch.apply import apply
from jaxfused._dispatch.op import Apply, Differentiable, Wanted
from jaxfused._kernels.call import Arrays
from jaxfused._ops import checks, self_check
from jaxfused._ops.loss_head import cross_entropy, head
from jaxfused._ops.loss_head.chunks import Chunk, Projection
from jaxfused._ops.loss_head.head import Head
from jaxfused._ops.loss_head.kernels.logits import UNDERFLOW
from jaxfused._ops.loss_head.logits import Gradient
from jaxfused._ops.losses import log_probs
from jaxfused._ops.losses.log_probs import LogProbs, checked_temperature


def linear_log_probs(
    x: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    transpose_kernel: bool = False,
    temperature: ArrayLike = 1.0,
    softcap: float | None = None,
    ignore_index: int | None = None,
    axis_name: checks.AxisName = None,
    implementation: str | None = None,
) -> LogProbs:
    """`log_probs` of the logits `x @ kernel + bias`, a chunk of tokens at a time.

    Args:
        x: `(..., features)` tokens.
        kernel: `(features, classes)`. If it is wider than `x`, it is multiplied in `x`'s dtype.
        labels: `(...)` integers. One that is neither a class nor `ignore_index` gives a NaN
            `log_prob` and gradient.
        bias: `(classes,)`.
        transpose_kernel: Whether `kernel` is `(classes, features)`, as a tied embedding is.
        temperature: A positive number, or an array that broadcasts to the tokens.
        softcap: Replaces each logit `s` by `softcap * tanh(s / softcap)` first.
        ignore_index: Tokens with this label have three zeros, and gradient 0.
        axis_name: Inside `shard_map`, the mesh axis or axes over which the classes of `kernel`
            and `bias` are split. Labels count along all the classes.
        implementation: The back end. None picks the fastest that can run the call.
    """
    operands, tokens, transposed = head.checked(
        x, kernel, labels, bias, transpose_kernel, ignore_index
    )
    tempers = checked_temperature(temperature, tokens, operands["x"])
    if tempers is not None:
        tempers = jnp.expand_dims(tempers, range(len(tokens) - tempers.ndim))
    row = checks.row(-1, 1, axis_name)
    op = LinearLogProbs(len(tokens), row, transposed, checks.softcap(softcap), checks.precision())
    results = apply(op, implementation, **operands, temperature=tempers)
    return LogProbs(*(results[name] for name in LogProbs._fields))


def _coldness(chunk: Chunk) -> Arrays:
    """The inverse of the temperature as an operand, if there is one."""
    if "temperature" not in chunk.own:
        return {}
    temperature = chunk.counted(chunk.own["temperature"], 1).astype(chunk.projection.wide)
    return {"coldness": jnp.where(temperature > 0, 1 / temperature, jnp.nan)}


@dataclass(frozen=True)
class _Forward(Head):
    """JAX differentiates this one's statistics too, as derivatives of higher order need."""

    name = "linear_log_probs"
    is_per_token = True

    def steps(self, apply: Apply, **operands: jax.Array) -> Arrays:
        return Projection(self, apply, operands).over_chunks(self._of_chunk)

    def _of_chunk(self, chunk: Chunk) -> Arrays:
        coldness = _coldness(chunk)
        found, label = chunk.statistics(self.name, ["moment"], **coldness)
        log_total = jnp.log(label.total)
        moment = found["moment"] + label.mass * jnp.maximum(label.gap, UNDERFLOW)
        results = LogProbs(
            label.log_prob,
            log_total - moment / label.total,
            found["peak"] * coldness.get("coldness", 1) + log_total,
        )
        counted = {name: chunk.counted(result) for name, result in results._asdict().items()}
        return counted | {"peak": found["peak"], "log_total": log_total}


@dataclass(frozen=True)
class LinearLogProbs(_Forward, Differentiable):
    differentiable = LogProbs._fields

    def saving(self, wanted: Wanted) -> _Forward:
        return self.turned_into(_Forward)

    def keeps(self, wanted: Wanted) -> tuple[str, ...]:
        operands = "x", "kernel", "bias", "labels", "counts", "temperature"
        return *operands, *LogProbs._fields, "peak", "log_total"

    def backward(self, apply: Apply, wanted: Wanted, kept: Arrays) -> Arrays:
        return apply(self.turned_into(_Backward, wanted=tuple(wanted), rounds=True), **kept)


@dataclass(frozen=True)
class _Backward(Head):
    name = "linear_log_probs_backward"

    def steps(self, apply: Apply, **operands: jax.Array) -> Arrays:
        return Projection(self, apply, operands).over_chunks(self._of_chunk)

    def _of_chunk(self, chunk: Chunk) -> Arrays:
        own, coldness = chunk.own, _coldness(chunk)
        dlog_prob, dentropy, dlogsumexp = (chunk.counted(own[f"d{n}"]) for n in LogProbs._fields)
        dlog_prob *= chunk.nan_unless_a_class
        found = chunk.run(
            Gradient,
            self.name,
            ["moment"] * ("temperature" in self.wanted),
            # No logit is above this, so a token that does not count has no mass to overflow.
            peak=chunk.counted(own["peak"], jnp.finfo(own["peak"].dtype).max),
            log_total=chunk.counted(own["log_total"]),
            flat=dlogsumexp - dlog_prob - dentropy * own["entropy"],
            tilt=-dentropy,
            at_label=dlog_prob,
            **coldness,
        )
        results = chunk.gradients(found["dlogits"])
        if "moment" in found:
            # A cooled logit is its log-probability plus the logsumexp.
            log_prob = jnp.where(own["log_prob"] == -jnp.inf, 0, own["log_prob"])
            moment = found["moment"] + dlog_prob * log_prob + dlogsumexp * own["logsumexp"]
            results["dtemperature"] = -moment * coldness["coldness"]
        return results


def _plain(x: jax.Array, kernel: jax.Array, labels: jax.Array, temperature: float) -> LogProbs:
    return log_probs.plain(x @ kernel, labels, temperature)


self_check.add(linear_log_probs, _plain, cross_entropy.inputs, temperature=0.7)
