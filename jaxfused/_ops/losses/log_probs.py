"""`log_probs`."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxfused._dispatch.apply import apply
from jaxfused._dispatch.op import Apply, Differentiable, Wanted
from jaxfused._dispatch.row_op import RowOp
from jaxfused._kernels.call import Arrays
from jaxfused._kernels.row import widen
from jaxfused._kernels.types import Scalar, Size
from jaxfused._ops import checks
from jaxfused._ops.losses.kernels import log_probs as kernels
from jaxfused._ops.rows import saved_sum, soft_capped


class LogProbs(NamedTuple):
    """Three numbers for each row, of the distribution `softmax(cap(logits) / temperature)`.

    Attributes:
        log_prob: The label's log-probability.
        entropy: The distribution's entropy, in nats.
        logsumexp: The logarithm of the softmax's denominator.
    """

    log_prob: jax.Array
    entropy: jax.Array
    logsumexp: jax.Array


def checked_temperature(
    temperature: ArrayLike, rows_shape: Sequence[Size], *data: jax.Array | None
) -> jax.Array | None:
    """The temperature as a float array that broadcasts to the rows, or None for a static 1."""
    if isinstance(temperature, numbers.Real | np.generic):
        number = checks.number("temperature", temperature)
        if number <= 0:
            raise ValueError(f"temperature is {number}. It must be positive.")
        if number == 1:
            return None
    result = checks.parameter("temperature", temperature, *data)
    checks.broadcasts_to("temperature", result, rows_shape, of="the rows")
    return result


def log_probs(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    softcap: float | None = None,
    ignore_index: int | None = None,
    axis_name: checks.AxisName = None,
    implementation: str | None = None,
) -> LogProbs:
    """The label's log-probability, the entropy and the logsumexp of each row, from one read.

    All three belong to the distribution `softmax(cap(logits) / temperature)` over the last axis.

    Args:
        logits: Scores, with the classes along the last axis.
        labels: Integers with the shape of `logits` less that axis. Sizes of 1 in either broadcast.
            A label that is neither a class nor `ignore_index` gives a NaN `log_prob` and gradient.
        temperature: A positive number, or an array that broadcasts to the rows. An entry that is
            not positive gives NaN for its rows. Its own gradient, if wanted, runs in jnp.
        softcap: First replaces each logit `s` by `softcap * tanh(s / softcap)`.
        ignore_index: Rows with this label have three zeros, and a gradient of 0.
        axis_name: Inside `shard_map`, the mesh axis or axes over which the classes are split.
            Labels count along the whole row.
        implementation: The back end. None picks the fastest that can run the call.

    Returns:
        The three numbers for each row, in at least float32. All are differentiable.

    Examples:
        GRPO's clipped loss with a bonus for entropy, for two answers to one prompt:

        >>> import jax
        >>> import jax.numpy as jnp
        >>> import jaxfused
        >>> def grpo_loss(logits, answers, old_log_prob, rewards):
        ...     new = jaxfused.log_probs(logits, answers, ignore_index=-100)
        ...     advantage = ((rewards - rewards.mean()) / (rewards.std() + 1e-6))[:, None]
        ...     ratio = jnp.exp(new.log_prob - old_log_prob)
        ...     gain = jnp.minimum(ratio * advantage, jnp.clip(ratio, 0.8, 1.2) * advantage)
        ...     return -jnp.mean(gain + 0.01 * new.entropy, where=answers != -100)
        >>> logits, answers = jnp.zeros((2, 2, 4)), jnp.array([[0, 1], [2, -100]])
        >>> old = jaxfused.log_probs(logits, answers, ignore_index=-100)
        >>> print(f"{old.log_prob[0, 0]:.2f} {old.entropy[0, 0]:.2f}")
        -1.39 1.39
        >>> gradient = jax.grad(grpo_loss)(logits, answers, old.log_prob, jnp.array([1.0, 0.0]))
        >>> print(*(f"{slope:.2f}" for slope in gradient[0, 0]))
        -0.25 0.08 0.08 0.08
    """
    logits = checks.floats("logits", logits)
    labels = checks.labels(labels, logits.ndim)
    checks.has_axes("logits", logits, 1, "a last axis of classes")
    of = f"logits of shape {logits.shape}"
    rows = checks.one_class_each(labels, logits.shape[:-1], "row", of)
    temperatures = checked_temperature(temperature, rows, logits)
    op = LogProbsForward(
        checks.row(-1, logits.ndim, axis_name),
        None if ignore_index is None else checks.index("ignore_index", ignore_index),
        checks.softcap(softcap),
    )
    results = apply(
        op,
        implementation,
        logits=logits,
        labels=labels[..., None],
        temperature=None if temperatures is None else temperatures[..., None],
    )
    return LogProbs(*(results[name].squeeze(-1) for name in LogProbs._fields))


_STATISTICS = "peak", "total", "moment"  # As `Tile.moments` gives them.
_COTANGENTS = tuple(f"d{name}" for name in LogProbs._fields)


class _Rows(NamedTuple):
    """What the references share.

    A gap is a capped logit less the peak, or 0 for an impossible class. A mass is a probability
    over that of the peak.
    """

    capped: jax.Array
    scale: Scalar  # The inverse temperature.
    peak: jax.Array
    gaps: jax.Array
    masses: jax.Array


@dataclass(frozen=True)
class _Distribution(RowOp):
    ignore_index: int | None
    softcap: float | None

    replicated = (
        *("labels", "temperature", "dtemperature"),
        *(*LogProbs._fields, *_COTANGENTS, *_STATISTICS),
    )

    def _counted(self, labels: jax.Array, values: jax.Array, otherwise: float = 0) -> jax.Array:
        """`values` for the rows that are not ignored. Those may hold anything, even NaN."""
        if self.ignore_index is None:
            return values
        return jnp.where(labels == self.ignore_index, otherwise, values)

    def _nan_unless_a_class(self, labels: jax.Array, logits: jax.Array) -> jax.Array:
        is_class = (labels >= 0) & (labels < self.row.width(logits))
        return self._counted(labels, jnp.where(is_class, 1, jnp.nan), 1)

    def _rows(
        self, logits: jax.Array, temperature: jax.Array | None, peak: jax.Array | None = None
    ) -> _Rows:
        capped = widen(logits) if self.softcap is None else soft_capped(widen(logits), self.softcap)
        scale: Scalar = 1
        if temperature is not None:
            scale = jnp.where(temperature > 0, 1 / temperature.astype(capped.dtype), jnp.nan)
        peak = self.row.peak(capped) if peak is None else peak
        impossible = capped - peak == -jnp.inf
        gaps = jnp.where(impossible, 0, capped - peak)
        return _Rows(capped, scale, peak, gaps, jnp.where(impossible, 0, jnp.exp(gaps * scale)))

    def _recalled(self, operands: Arrays) -> tuple[_Rows, jax.Array, jax.Array]:
        """A backward op's rows, the sum of their masses, and their mean gap."""

        def counted(name: str, otherwise: float) -> jax.Array:
            return self._counted(operands["labels"], operands[name], otherwise)

        logits = counted("logits", 0)
        temperature = counted("temperature", 1) if "temperature" in operands else None
        rows = self._rows(logits, temperature, counted("peak", 0))
        total = saved_sum(self.row, counted("total", 1), rows.masses)
        moment = saved_sum(self.row, counted("moment", 0), rows.masses * rows.gaps)
        return rows, total, moment / total

    def _cotangents(self, operands: Arrays) -> list[jax.Array]:
        labels = operands["labels"]
        own, *others = (self._counted(labels, operands[name]) for name in _COTANGENTS)
        return [own * self._nan_unless_a_class(labels, operands["logits"]), *others]


@dataclass(frozen=True)
class LogProbsForward(_Distribution, Differentiable):
    name = "log_probs"
    kernels = kernels.FORWARD
    differentiable = LogProbs._fields

    def reference(
        self, logits: jax.Array, labels: jax.Array, temperature: jax.Array | None = None
    ) -> Arrays:
        capped, scale, peak, gaps, masses = self._rows(logits, temperature)
        total, moment = self.row.sum(masses), self.row.sum(masses * gaps)
        label_gap = self.row.pick(logits if self.softcap is None else capped, labels) - peak
        results = LogProbs(
            (label_gap * scale - jnp.log(total)) * self._nan_unless_a_class(labels, logits),
            jnp.log(total) - moment / total * scale,
            peak * scale + jnp.log(total),
        )
        counted = {name: self._counted(labels, a) for name, a in results._asdict().items()}
        return counted | {"peak": peak, "total": total, "moment": moment}

    def keeps(self, wanted: Wanted) -> tuple[str, ...]:
        return "logits", "labels", "temperature", *_STATISTICS

    def backward(self, apply: Apply, wanted: Wanted, kept: Arrays) -> Arrays:
        ops = {"logits": LogProbsBackward, "temperature": TemperatureBackward}
        return {
            f"d{name}": apply(ops[name](self.row, **self.options), **kept)[f"d{name}"]
            for name in wanted
        }


@dataclass(frozen=True)
class LogProbsBackward(_Distribution):
    name = "log_probs_backward"
    kernels = kernels.BACKWARD

    def reference(self, **operands: jax.Array) -> Arrays:
        logits = operands["logits"]
        rows, total, mean = self._recalled(operands)
        dlog_prob, dentropy, dlogsumexp = self._cotangents(operands)
        shares = dlogsumexp - dlog_prob + dentropy * (rows.scale * mean)
        slopes = rows.masses / total * shares
        slopes -= rows.masses * rows.gaps * (dentropy * (rows.scale / total))
        slopes += jnp.where(self.row.columns(logits) == operands["labels"], dlog_prob, 0)
        if self.softcap is not None:
            slopes *= 1 - (rows.capped / self.softcap) ** 2
        return {"dlogits": (slopes * rows.scale).astype(logits.dtype)}


@dataclass(frozen=True)
class TemperatureBackward(_Distribution):
    """The temperature's gradient. It is seldom wanted, so XLA reads the logits again for it."""

    name = "log_probs_temperature_backward"

    def reference(self, **operands: jax.Array) -> Arrays:
        (capped, scale, peak, gaps, masses), total, mean = self._recalled(operands)
        dlog_prob, dentropy, dlogsumexp = self._cotangents(operands)
        variance = self.row.sum(masses * (gaps - mean) * (gaps - mean)) / total
        label_gap = self.row.pick(capped, operands["labels"]) - peak
        # An impossible label is so at every temperature.
        lead = jnp.where(label_gap == -jnp.inf, 0, label_gap - mean)
        dscale = dlog_prob * lead + dlogsumexp * (peak + mean) - dentropy * (scale * variance)
        return {"dtemperature": dscale * -(scale * scale)}
