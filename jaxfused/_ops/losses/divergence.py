"""The arithmetic of a distillation loss for one class, which kernels and references share.

`s` is the student's distribution and `t` the teacher's. Each is compared with their mixture
`m = beta * t + (1 - beta) * s`. At the two ends `m` is one of them, so only the other has a
divergence from it. Logarithms are binary, as the hardware's are, and divergences are in bits.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import jax
import jax.numpy as jnp

from jaxfused._kernels.call import Arrays
from jaxfused._kernels.types import Size
from jaxfused._ops import checks

# Whatever belongs to a model has a name that begins with one of these.
STUDENT, TEACHER = MODELS = "", "teacher_"

_LOG2_E = math.log2(math.e)
_FAR = 1e4  # This many bits below a probability there is only 0, in any dtype.
_ROUNDINGS = 8  # By which two sums of the same terms may differ.
_LEAST_WEIGHT = 1e-30  # The logarithm of a weight in the mixture has to be finite in float32.


class Logarithms(Protocol):
    """A tile, or `jax.numpy` itself."""

    def exp2(self, x: jax.Array, /) -> jax.Array: ...

    def log2(self, x: jax.Array, /) -> jax.Array: ...


@dataclass(frozen=True)
class Divergence:
    """A loss's options. Its methods take and give a dictionary with an array for each model."""

    beta: float
    temperature: float

    @classmethod
    def checked(cls, beta: object, temperature: object) -> "Divergence":
        number = checks.number("temperature", temperature)
        if number <= 0:
            raise ValueError(f"temperature is {number}. It must be positive.")
        return cls(checks.number("beta", beta, 0, 1), number)

    @property
    def scale(self) -> float:
        """The factor that turns a logit into the binary logarithm of its mass."""
        return _LOG2_E / self.temperature

    @property
    def weights(self) -> dict[str, float]:
        """The weight in the loss of each model that has a divergence."""
        if self.beta in (0, 1):
            return {STUDENT if self.beta else TEACHER: 1.0}
        return {STUDENT: 1 - self.beta, TEACHER: self.beta}

    def terms(self, math: Logarithms, logs: Arrays) -> Arrays:
        """Each class's terms of the divergences, from its two log-probabilities."""
        probabilities, ratios = self._compared(math, logs)
        terms = {model: probabilities[model] * ratio for model, ratio in ratios.items()}
        if len(terms) == 2:
            return terms
        # Each term of `KL(p, q)` gets `q - p` added, which sums to 0. Then no term is negative,
        # and an error in a log-probability counts only as far as the models differ.
        [(model, term)] = terms.items()
        return {model: term + (probabilities[other(model)] - probabilities[model]) * _LOG2_E}

    def loss(self, bits: Arrays) -> jax.Array:
        """The loss in nats, from the divergences. Rounding does not take it below 0."""
        first, *rest = (bits[model] * (weight / _LOG2_E) for model, weight in self.weights.items())
        loss = sum(rest, first)
        return jnp.where(loss < 0, 0, loss)

    def slopes(
        self, math: Logarithms, logs: Arrays, bits: Mapping[str, jax.Array], model: str
    ) -> jax.Array:
        """The loss's gradient with respect to a model's logits, divided by `slope_factor`.

        Only a model that has a divergence needs its entry of `bits`.
        """
        probabilities, ratios = self._compared(math, logs)
        if model in ratios:
            return probabilities[model] * (ratios[model] - bits[model])
        return probabilities[model] - probabilities[other(model)]

    def slope_factor(self, model: str) -> float:
        return (self.weights[model] / _LOG2_E if model in self.weights else 1) / self.temperature

    def _compared(self, math: Logarithms, logs: Arrays) -> tuple[Arrays, Arrays]:
        """The probabilities, and for the models of `weights` their logarithms less that of `m`."""
        if len(self.weights) == 1:
            [model] = self.weights
            probabilities = {name: math.exp2(log) for name, log in logs.items()}
            ratio = jnp.where(probabilities[model] != 0, logs[model] - logs[other(model)], 0)
            return probabilities, {model: ratio}

        # All is relative to the larger probability. So nothing overflows, a class takes three of
        # the slow instructions, and between equal models the logarithm's argument is exactly 1.
        lead = logs[TEACHER] - logs[STUDENT]
        leads = lead >= 0
        lag = -jnp.where(abs(lead) < _FAR, abs(lead), _FAR)
        larger, share = math.exp2(jnp.where(leads, logs[TEACHER], logs[STUDENT])), math.exp2(lag)
        least = lead.dtype.type(max(min(self.beta, 1 - self.beta), _LEAST_WEIGHT))
        most = lead.dtype.type(1 - least)  # Rounded in this order, the two add up to 1.
        if least == most:
            mixture = most + least * share
        else:
            most_leads = leads if self.beta > 0.5 else ~leads
            mixture = jnp.where(most_leads, most + least * share, least + most * share)
        above = -math.log2(mixture)

        def by_model(leading: jax.Array, lagging: jax.Array) -> Arrays:
            student = jnp.where(leads, lagging, leading)
            return {STUDENT: student, TEACHER: jnp.where(leads, leading, lagging)}

        return by_model(larger, larger * share), by_model(above, above + lag)


def other(model: str) -> str:
    return STUDENT if model == TEACHER else TEACHER


def reconciled(total: jax.Array, other_total: jax.Array) -> jax.Array:
    """Return `total`, or the other model's if the two differ by no more than rounding errors.

    Equal rows then have equal normalisers, however a compiler lays each of them out.
    """
    slack = _ROUNDINGS * float(jnp.finfo(total.dtype).eps)
    return jnp.where(abs(total - other_total) <= slack * total, other_total, total)


def check_classes(name: str, classes: Size, teacher_classes: Size) -> None:
    """Refuse models whose arrays `name` have different numbers of classes."""
    if classes != teacher_classes:
        raise ValueError(
            f"{name} has {classes} classes, but {TEACHER}{name} has {teacher_classes}. The models "
            "need one vocabulary. If they only pad it differently, cut both to the same length."
        )
