"""`linear_log_probs`, and the steps in which one device works it out."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxfused._dispatch.apply import apply
from jaxfused._dispatch.op import Apply, Differentiable, Op, Wanted
from jaxfused._kernels.call import Arrays
from jaxfused._kernels.types import DType
from jaxfused._ops import checks
from jaxfused._ops.loss_head import arguments
from jaxfused._ops.loss_head.chunks import over_chunks
from jaxfused._ops.loss_head.head import Head
from jaxfused._ops.loss_head.kernels.logits import UNDERFLOW
from jaxfused._ops.loss_head.projection import (
    Label,
    ParameterGradients,
    Projection,
    TokenChunk,
    present,
)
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
    """`log_probs` of the logits `x @ kernel + bias`, without ever holding all of them.

    The logits are worked out in the same chunks of tokens as in `linear_cross_entropy`. The results
    alone take one matrix product, and with their gradients four.

    Args:
        x: The tokens, of shape `(..., features)`.
        kernel: `(features, classes)`, as in Flax's `Dense`. A float32 kernel beside a bfloat16 `x`
            is multiplied in bfloat16, and gets a float32 gradient.
        labels: Integers of shape `(...)`. A label that is neither a class nor `ignore_index` gives
            a NaN `log_prob` and gradient.
        bias: `(classes,)`. An entry of `-inf` hides its class, which then has no probability and
            no gradient, under `softcap` too.
        transpose_kernel: Whether `kernel` is `(classes, features)`, as a tied embedding is.
        temperature: A positive number, or an array that broadcasts to the tokens. An entry that is
            not positive gives NaN.
        softcap: First replaces each logit `s` by `softcap * tanh(s / softcap)`.
        ignore_index: Tokens with this label have three zeros, and a gradient of 0.
        axis_name: Inside `shard_map`, the mesh axis or axes over which the classes of `kernel`
            and `bias` are split. Labels count along all the classes.
        implementation: The back end. None picks the fastest that can run the call.

    Returns:
        Each token's `log_prob`, `entropy` and `logsumexp`, in at least float32. All three are
        differentiable.

    Examples:
        DPO's loss, for pairs of a chosen and a rejected answer:

        >>> import jax
        >>> import jax.numpy as jnp
        >>> import jaxfused
        >>> def dpo_loss(embedding, hidden, answers, reference_scores, beta=0.1):
        ...     tokens = jaxfused.linear_log_probs(
        ...         hidden, embedding, answers, transpose_kernel=True, ignore_index=-100
        ...     )
        ...     chosen, rejected = (tokens.log_prob.sum(-1) - reference_scores).T
        ...     return -jax.nn.log_sigmoid(beta * (chosen - rejected)).mean()
        >>> embedding = jnp.zeros((4, 8))
        >>> hidden = jnp.ones((1, 2, 2, 8))  # (pairs, 2, length, features)
        >>> answers = jnp.array([[[0, 1], [2, -100]]])
        >>> print(f"{dpo_loss(embedding, hidden, answers, jnp.array([[-2.8, -1.4]])):.2f}")
        0.69
    """
    linear = arguments.linear(x, kernel, bias, transpose_kernel)
    targets = arguments.targets(labels, ignore_index, linear)
    temperatures = checked_temperature(temperature, targets.tokens, linear.x)
    if temperatures is not None:
        temperatures = jnp.expand_dims(temperatures, range(len(targets.tokens) - temperatures.ndim))
    op = LinearLogProbs(
        token_rank=len(targets.tokens),
        row=checks.row(-1, 1, axis_name),
        transposed=linear.transposed,
        softcap=checks.softcap(softcap),
        precision=checks.precision(),
    )
    results = apply(
        op,
        implementation,
        x=linear.x,
        kernel=linear.kernel,
        bias=linear.bias,
        labels=targets.labels,
        counts=targets.counts,
        temperature=temperatures,
    )
    return LogProbs(results["log_prob"], results["entropy"], results["logsumexp"])


def _inverse(temperature: jax.Array | None, chunk: TokenChunk, dtype: DType) -> jax.Array | None:
    if temperature is None:
        return None
    temperature = chunk.counted(temperature, 1).astype(dtype)
    return jnp.where(temperature > 0, 1 / temperature, jnp.nan)


class _Inputs(NamedTuple):
    x: jax.Array
    labels: jax.Array
    temperature: jax.Array | None


class _Results(NamedTuple):
    """The three public results, and the two statistics that the backward pass starts from."""

    log_prob: jax.Array
    entropy: jax.Array
    logsumexp: jax.Array
    peak: jax.Array
    log_total: jax.Array


def _forward_steps(
    head: Head,
    apply: Apply,
    x: jax.Array,
    kernel: jax.Array,
    labels: jax.Array,
    bias: jax.Array | None = None,
    counts: jax.Array | None = None,
    temperature: jax.Array | None = None,
) -> Arrays:
    projection = Projection(head, apply, x, kernel, bias)

    def of_chunk(own: _Inputs, counts: jax.Array | None) -> tuple[_Results, None]:
        chunk = projection.chunk(own.x, own.labels, counts)
        inverse_temperature = _inverse(own.temperature, chunk, projection.wide_dtype)
        found = projection.statistics(
            head.name, chunk, inverse_temperature=inverse_temperature, with_moment=True
        )
        assert found.moment is not None
        label = Label.of(chunk, found, inverse_temperature)
        log_total = jnp.log(label.total)
        moment = found.moment + label.mass * jnp.maximum(label.gap, UNDERFLOW)
        scaled_peak = found.peak * (1 if inverse_temperature is None else inverse_temperature)
        results = _Results(
            log_prob=chunk.counted(label.log_prob),
            entropy=chunk.counted(log_total - moment / label.total),
            logsumexp=chunk.counted(scaled_peak + log_total),
            peak=found.peak,
            log_total=log_total,
        )
        return results, None

    inputs = _Inputs(x, labels, temperature)
    results, _ = over_chunks(of_chunk, inputs, counts, projection.most_tokens)
    return results._asdict()


@dataclass(frozen=True)
class LinearLogProbs(Head, Differentiable):
    name = "linear_log_probs"
    differentiable = LogProbs._fields
    is_per_token = True

    def steps(self, apply: Apply, **operands: jax.Array) -> Arrays:
        return _forward_steps(self, apply, **operands)

    def saving(self, wanted: Wanted) -> Op:
        return self.turned_into(_ForwardPass)

    def keeps(self, wanted: Wanted) -> tuple[str, ...]:
        return "x", "kernel", "bias", "labels", "counts", "temperature", *_Results._fields

    def backward(self, apply: Apply, wanted: Wanted, kept: Arrays) -> Arrays:
        return apply(self.turned_into(_BackwardPass, wanted=tuple(wanted), rounds=True), **kept)


@dataclass(frozen=True)
class _ForwardPass(Head):
    """The same steps, differentiated through jnp.

    Derivatives of higher order need those of `peak` and `log_total`, which `LinearLogProbs` treats
    as constants.
    """

    name = "linear_log_probs"
    is_per_token = True

    def steps(self, apply: Apply, **operands: jax.Array) -> Arrays:
        return _forward_steps(self, apply, **operands)


@dataclass(frozen=True)
class _BackwardPass(Head):
    name = "linear_log_probs_backward"

    def steps(
        self,
        apply: Apply,
        x: jax.Array,
        kernel: jax.Array,
        labels: jax.Array,
        dlog_prob: jax.Array,
        dentropy: jax.Array,
        dlogsumexp: jax.Array,
        bias: jax.Array | None = None,
        counts: jax.Array | None = None,
        temperature: jax.Array | None = None,
        **saved: jax.Array,
    ) -> Arrays:
        projection = Projection(self, apply, x, kernel, bias)

        def of_chunk(
            arrays: tuple[_Inputs, _Results, LogProbs], counts: jax.Array | None
        ) -> tuple[tuple[jax.Array | None, jax.Array | None], ParameterGradients]:
            own, results, cotangents = arrays
            chunk = projection.chunk(own.x, own.labels, counts)
            inverse_temperature = _inverse(own.temperature, chunk, projection.wide_dtype)
            dlog_prob, dentropy, dlogsumexp = map(chunk.counted, cotangents)
            dlog_prob *= chunk.nan_unless_a_class
            found = projection.logits_gradient(
                self.name,
                chunk,
                with_moment="temperature" in self.wanted,
                # No logit is above this, so a token that does not count has no mass to overflow.
                peak=chunk.counted(results.peak, float(jnp.finfo(results.peak.dtype).max)),
                log_total=chunk.counted(results.log_total),
                flat=dlogsumexp - dlog_prob - dentropy * results.entropy,
                tilt=-dentropy,
                at_label=dlog_prob,
                inverse_temperature=inverse_temperature,
            )
            dx, sums = projection.pull_back(chunk.x, found.dlogits)
            dtemperature = None
            if found.moment is not None and inverse_temperature is not None:
                # A logit over the temperature is its log-probability plus the logsumexp.
                log_prob = jnp.where(results.log_prob == -jnp.inf, 0, results.log_prob)
                moment = found.moment + dlog_prob * log_prob + dlogsumexp * results.logsumexp
                dtemperature = -moment * inverse_temperature
            return (dx, dtemperature), sums

        cotangents = LogProbs(dlog_prob, dentropy, dlogsumexp)
        arrays = _Inputs(x, labels, temperature), _Results(**saved), cotangents
        per_token, sums = over_chunks(of_chunk, arrays, counts, projection.most_tokens)
        dx, dtemperature = per_token
        gradients = projection.gradients(dx, sums) | present(dtemperature=dtemperature)
        return self.rounded(gradients, present(temperature=temperature))
