"""`log_probs`."""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxfused._ops import checks


class LogProbs(NamedTuple):
    """Three numbers a row, of the distribution `softmax(cap(logits) / temperature)`."""

    log_prob: jax.Array  # Of the label.
    entropy: jax.Array
    logsumexp: jax.Array


def checked_temperature(
    temperature: Any, rows_shape: Sequence[Any], *data: jax.Array | None
) -> jax.Array | None:
    """A float array that broadcasts to the rows, or None for a static 1."""
    if isinstance(temperature, numbers.Real | np.generic):
        number = checks.number("temperature", temperature)
        if number <= 0:
            raise ValueError(f"temperature is {number}. It must be positive.")
        if number == 1:
            return None
    result = checks.parameter("temperature", temperature, *data)
    checks.broadcasts_to("temperature", result, rows_shape, of="the rows")
    return result
