"""The steps that make a chunk's logits and keep only what follows from them.

Each has its jnp reference here, and its kernels in `kernels/`.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxfused._dispatch.matrix_op import Step
from jaxfused._dispatch.row_op import WithRow
from jaxfused._kernels.call import Arrays
from jaxfused._kernels.matrices.product import COLUMN_UNIT
from jaxfused._kernels.row import Row, widen
from jaxfused._kernels.types import DType, Size
from jaxfused._ops.loss_head.kernels import gaps as gap_kernels
from jaxfused._ops.loss_head.kernels import logits as kernels
from jaxfused._ops.loss_head.kernels.logits import UNDERFLOW
from jaxfused._ops.loss_head.kernels.rescale import RESCALE
from jaxfused._ops.rows import positions, product, soft_capped


class Statistics(NamedTuple):
    """What a chunk's logits are reduced to. Those that were not asked for are None.

    A class's gap is its logit less the token's peak, divided by the temperature. Its mass is
    `exp(gap)`. Sums cover the classes of all devices.
    """

    peak: jax.Array  # The highest logit. Kernels that store masses may give a lower one.
    label: jax.Array  # The label's logit.
    others: jax.Array  # The sum of the masses of the other classes.
    moment: jax.Array | None = None  # The sum of those masses times their gaps.
    spread: jax.Array | None = None  # The sum of the gaps of the visible classes.
    # Each class's mass times the cap's slope and the `mass_scale`, with 0 for the label.
    masses: jax.Array | None = None
    mass_scale: jax.Array | None = None  # It keeps the masses' sum within `largest_total`.
    slopes: jax.Array | None = None  # The cap's slope at each logit.


class LogitsGradient(NamedTuple):
    """The results of `GradientStep`."""

    dlogits: jax.Array
    moment: jax.Array | None = None  # The sum of `p * (flat + tilt * log(p)) * log(p)`.


class LogProbabilities(NamedTuple):
    """A chunk's binary log-probabilities. A class's is its gap plus the offset of its group."""

    gaps: jax.Array  # `(tokens, classes)`, in float16 if the factors have 16 bits.
    offsets: jax.Array  # `(tokens, groups)`, for groups of `COLUMN_UNIT` neighbouring classes.
    logsumexp: jax.Array  # Binary too. It is NaN for a token that has no distribution.


def stored_dtype(factors: DType) -> DType:
    """The dtype for an array of the logits' size.

    float16 lacks the range for masses and for small gradients.
    """
    return jnp.dtype("float32") if factors == jnp.float16 else factors


def tempered(gaps: jax.Array, inverse_temperature: jax.Array | None) -> jax.Array:
    """Gaps over the temperature. One of -inf stays so, and gives the temperature no gradient."""
    if inverse_temperature is None:
        return gaps
    impossible = gaps == -jnp.inf
    scaled = jnp.where(impossible, 0, gaps) * inverse_temperature[:, None]
    return jnp.where(impossible, gaps, scaled)


@dataclass(frozen=True)
class _LogitsStep(WithRow, Step):
    """A step whose `labels` count along this device's classes, and are -1 for any other class."""

    classes: Size  # Later columns of the kernel are padding.
    transposed: bool
    softcap: float | None
    precision: lax.Precision

    def _sum(self, terms: jax.Array) -> jax.Array:
        return self.row.sum(terms)[:, 0]

    def _logits(
        self, x: jax.Array, kernel: jax.Array, bias: jax.Array | None
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The capped logits, the cap's slopes, and which classes are visible.

        Padding and the classes that a bias of -inf hides have a logit of -inf.
        """
        logits = product(x, kernel.T if self.transposed else kernel, self.precision)
        visible = positions(logits, 1) < self.classes
        if bias is not None:
            logits += widen(bias).astype(logits.dtype)
            visible &= bias != -jnp.inf
        slopes = jnp.ones((), logits.dtype)
        if self.softcap is not None:
            logits = soft_capped(logits, self.softcap)
            slopes = 1 - (logits / self.softcap) ** 2
        return jnp.where(visible, logits, -jnp.inf), slopes, visible


@dataclass(frozen=True)
class StatisticsStep(_LogitsStep):
    """Reduces each token's logits to its `Statistics`.

    The masses are still to be multiplied by `factors`, which `RescaleStep` does. Those are 1 but
    for a token that `disagrees`, of which a kernel's blocks have taken different peaks.
    """

    with_moment: bool
    with_spread: bool
    with_masses: bool
    with_slopes: bool

    kernels = kernels.STATISTICS

    def reference(
        self,
        x: jax.Array,
        kernel: jax.Array,
        labels: jax.Array,
        bias: jax.Array | None = None,
        inverse_temperature: jax.Array | None = None,
    ) -> Arrays:
        logits, slopes, visible = self._logits(x, kernel, bias)
        peak = self.row.peak(logits)
        is_label = positions(logits, 1) == labels[:, None]
        gaps = tempered(logits - peak, inverse_temperature)
        masses = jnp.where(is_label, 0, jnp.exp(gaps))
        label, others = self._sum(jnp.where(is_label, logits, 0)), self._sum(masses)
        results = {"peak": peak[:, 0], "label": label, "others": others}
        if self.with_moment:
            results["moment"] = self._sum(masses * jnp.maximum(gaps, UNDERFLOW))
        if self.with_spread:
            results["spread"] = self._sum(jnp.where(visible, gaps, 0))
        if self.with_masses:
            results["masses"] = (masses * slopes).astype(stored_dtype(x.dtype))
            count = (logits.shape[1] + COLUMN_UNIT - 1) // COLUMN_UNIT
            results["factors"] = jnp.ones_like(label, shape=(count, logits.shape[0]))
            results["disagrees"] = jnp.zeros_like(label, bool)
        if self.with_slopes:
            results["slopes"] = slopes.astype(stored_dtype(x.dtype))
        return results


@dataclass(frozen=True)
class RescaleStep(Step):
    """Multiplies the masses by `factors` and `scale`, which are 1 unless a token `changes`."""

    kernels = RESCALE

    def reference(
        self,
        masses: jax.Array,
        factors: jax.Array,
        changes: jax.Array,
        scale: jax.Array | None = None,
    ) -> Arrays:
        each = factors.T.repeat(COLUMN_UNIT, axis=1)[:, : masses.shape[1]]
        rescaled = masses * (each if scale is None else each * scale[:, None])
        return {"rescaled": rescaled.astype(masses.dtype)}


@dataclass(frozen=True)
class GradientStep(_LogitsStep):
    """Makes the logits' gradient from a few numbers for each token.

    Before the temperature and the cap are accounted for, a class of probability `p` gets
    `p * (flat + tilt * log(p))`, and the label gets `at_label` more.
    """

    with_moment: bool

    kernels = kernels.GRADIENT

    def reference(
        self,
        x: jax.Array,
        kernel: jax.Array,
        labels: jax.Array,
        peak: jax.Array,
        log_total: jax.Array,
        flat: jax.Array,
        tilt: jax.Array,
        at_label: jax.Array,
        bias: jax.Array | None = None,
        inverse_temperature: jax.Array | None = None,
    ) -> Arrays:
        logits, slopes, _ = self._logits(x, kernel, bias)
        logs = tempered(logits - peak[:, None], inverse_temperature) - log_total[:, None]
        probabilities, logs = jnp.exp(logs), jnp.maximum(logs, UNDERFLOW)
        dlogits = probabilities * (flat[:, None] + tilt[:, None] * logs)
        results = {"moment": self._sum(dlogits * logs)} if self.with_moment else {}
        dlogits += jnp.where(positions(logits, 1) == labels[:, None], at_label[:, None], 0)
        if inverse_temperature is not None:
            slopes *= inverse_temperature[:, None]
        return results | {"dlogits": (dlogits * slopes).astype(stored_dtype(x.dtype))}


@dataclass(frozen=True)
class LogProbabilitiesStep(_LogitsStep):
    """Makes the `LogProbabilities` of the distribution `exp2(scale * logits)`, normalised."""

    scale: float

    kernels = gap_kernels.GAPS

    def reference(self, x: jax.Array, kernel: jax.Array, bias: jax.Array | None = None) -> Arrays:
        logits, _, _ = self._logits(x, kernel, bias)
        groups = logits.reshape(logits.shape[0], logits.shape[1] // COLUMN_UNIT, COLUMN_UNIT)
        peaks = Row().peak(groups)
        gaps = (groups - peaks) * self.scale
        totals = jnp.exp2(gaps).sum(-1)
        if x.dtype.itemsize == 2:
            gaps = gap_kernels.within_float16(gaps).astype(jnp.float16)
        normalisers = gap_kernels.normalisers(self.row, peaks[..., 0], totals, self.scale)
        return {"gaps": gaps.reshape(logits.shape), **normalisers}
