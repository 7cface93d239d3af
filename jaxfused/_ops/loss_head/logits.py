"""The steps that make a chunk's logits and keep only what follows from them."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxfused._dispatch.matrix_op import Step
from jaxfused._dispatch.row_op import WithRow
from jaxfused._kernels.call import Arrays
from jaxfused._kernels.row import widen
from jaxfused._ops.loss_head.kernels import logits as kernels
from jaxfused._ops.loss_head.kernels.logits import UNDERFLOW
from jaxfused._ops.rows import positions, product, soft_capped


def stored_dtype(factors: Any) -> Any:
    """Of an array of the logits' size. float16 lacks the range for masses and small gradients."""
    return jnp.dtype("float32") if factors == jnp.float16 else factors


@dataclass(frozen=True)
class _Logits(WithRow, Step):
    """`labels` count along this device's classes, and are -1 where it has no such class."""

    classes: Any  # Later columns of the kernel are padding.
    transposed: bool
    softcap: float | None
    precision: lax.Precision
    extras: tuple[str, ...]  # The optional results that are wanted.

    def _sum(self, terms: jax.Array) -> jax.Array:
        return self.row.sum(terms)[:, 0]

    def _capped(self, x: jax.Array, kernel: jax.Array, bias: Any) -> tuple[jax.Array, Any]:
        """The logits, with -inf for padding, and the slope of the cap."""
        slopes: Any
        logits, slopes = product(x, kernel.T if self.transposed else kernel, self.precision), 1
        if bias is not None:
            logits += widen(bias).astype(logits.dtype)
        if self.softcap is not None:
            logits = soft_capped(logits, self.softcap)
            slopes = 1 - (logits / self.softcap) ** 2
        return jnp.where(positions(logits, 1) < self.classes, logits, -jnp.inf), slopes


def cooled(gaps: jax.Array, coldness: Any) -> jax.Array:
    """An impossible class is so at every temperature, and gives it no gradient."""
    if coldness is None:
        return gaps
    impossible = gaps == -jnp.inf
    return jnp.where(impossible, gaps, jnp.where(impossible, 0, gaps) * coldness[:, None])


@dataclass(frozen=True)
class Statistics(_Logits):
    """A row's `peak`, its `label`'s logit, and the sum of the `others`' masses below that peak.

    With `masses` among the extras, the kernels' peak may be short of the highest logit.
    """

    kernels = kernels.STATISTICS

    def reference(
        self,
        x: jax.Array,
        kernel: jax.Array,
        labels: jax.Array,
        bias: Any = None,
        coldness: Any = None,
    ) -> Arrays:
        logits, slopes = self._capped(x, kernel, bias)
        columns, peak = positions(logits, 1), self.row.peak(logits)
        is_label, gaps = columns == labels[:, None], cooled(logits - peak, coldness)
        masses, stored = jnp.where(is_label, 0, jnp.exp(gaps)), stored_dtype(x.dtype)
        extras = {
            "moment": lambda: self._sum(masses * jnp.maximum(gaps, UNDERFLOW)),
            "spread": lambda: self._sum(jnp.where(columns < self.classes, gaps, 0)),
            "masses": lambda: (masses * slopes).astype(stored),
            "slopes": lambda: slopes.astype(stored),
        }
        label = self._sum(jnp.where(is_label, logits, 0))
        results = {"peak": peak[:, 0], "label": label, "others": self._sum(masses)}
        return results | {name: extras[name]() for name in self.extras}


@dataclass(frozen=True)
class Gradient(_Logits):
    """The logits' gradient, where that of the cooled ones is `p * (flat + tilt * log(p))`.

    The label's gets `at_label` more. The extra `moment` is the sum of the rest under `log(p)`.
    """

    kernels = kernels.GRADIENT

    def reference(
        self,
        x: jax.Array,
        kernel: jax.Array,
        bias: Any = None,
        coldness: Any = None,
        **per_row: jax.Array,
    ) -> Arrays:
        rows = {name: array[:, None] for name, array in per_row.items()}
        logits, cap_slopes = self._capped(x, kernel, bias)
        logs = cooled(logits - rows["peak"], coldness) - rows["log_total"]
        probabilities, logs = jnp.exp(logs), jnp.maximum(logs, UNDERFLOW)
        slopes = probabilities * (rows["flat"] + rows["tilt"] * logs)
        results = {"moment": self._sum(slopes * logs)} if self.extras else {}
        slopes += jnp.where(positions(logits, 1) == rows["labels"], rows["at_label"], 0)
        slopes *= cap_slopes * (1 if coldness is None else coldness[:, None])
        return results | {"dlogits": slopes.astype(stored_dtype(x.dtype))}
