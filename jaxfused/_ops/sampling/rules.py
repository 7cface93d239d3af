"""What the sampling kernels and their reference share, in jnp of any shape.

Every option keeps the logits above some value, its floor, so the highest floor says what is kept.
A logit's mass is its probability over that of the row's peak.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfused._kernels.row import widen
from jaxfused._kernels.types import DType, Index, Scalar, Size

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)
_SCALES = 2.0**-100, 2.0**100  # Neither 0 times -inf nor infinity times 0 may make a mass NaN.


def threefry(
    key: tuple[jax.Array, jax.Array], first: jax.Array, second: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Threefry-2x32, as JAX has it, in operations that a kernel can run."""
    words = *key, key[0] ^ key[1] ^ _PARITY
    first, second = first + words[0], second + words[1]
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            first += second
            second = first ^ (second << np.uint32(bits) | second >> np.uint32(32 - bits))
        first, second = first + words[group % 3], second + words[(group + 1) % 3] + np.uint32(group)
    return first, second


def uniforms(key: tuple[jax.Array, jax.Array], row: jax.Array, attempt: Index) -> list[jax.Array]:
    """Two float32s in [0, 1), which depend on the row's number and not on where it is held."""
    # `split` and `fold_in` count from 0 in the first word, so their keys are never these bits.
    words = threefry(key, np.uint32(2**32 - 1) - jnp.uint32(attempt), jnp.uint32(row))
    return [jnp.float32(jnp.int32(word >> np.uint32(8))) * 2.0**-24 for word in words]


def keys_up_to(peak: jax.Array, dtype: DType) -> tuple[jax.Array, jax.Array]:
    """The keys of `-inf` and `peak`: integers that count upwards through the floats of `dtype`."""
    narrow = jnp.dtype(f"int{8 * dtype.itemsize}")
    bits = lax.bitcast_convert_type(peak.astype(dtype), narrow)
    highest = _mirrored(bits.astype(jnp.promote_types(narrow, jnp.int32)), narrow)
    return jnp.full_like(highest, ~np.array(np.inf, dtype).view(narrow)), highest


def value_of(keys: jax.Array, dtype: DType) -> jax.Array:
    """The floats that have these keys, in the sense of `keys_up_to`."""
    narrow = jnp.dtype(f"int{8 * dtype.itemsize}")
    return widen(lax.bitcast_convert_type(_mirrored(keys, narrow).astype(narrow), dtype))


def _mirrored(bits: jax.Array, narrow: DType) -> jax.Array:
    return jnp.where(bits < 0, bits ^ jnp.iinfo(narrow).max, bits)


def midpoint(low: jax.Array, high: jax.Array) -> jax.Array:
    """The mean of two integers, rounded down and without overflow."""
    return (low & high) + ((low ^ high) >> 1)


def scale_of(temperature: jax.Array | None) -> Scalar:
    """The factor that turns a logit's gap below the peak into the binary logarithm of its mass.

    A greedy row has that of a temperature of 1.
    """
    if temperature is None:
        return math.log2(math.e)
    scale = jnp.where(temperature > 0, math.log2(math.e) / temperature, math.log2(math.e))
    return jnp.minimum(jnp.maximum(scale, _SCALES[0]), _SCALES[1])


def log_prob(gap: jax.Array, scale: Scalar, total: jax.Array) -> jax.Array:
    """The log-probability of a token with this `gap`, in a row whose masses add up to `total`."""
    return gap * (scale * math.log(2)) - jnp.log(total)


class Options(NamedTuple):
    """A row's options. Those that the call leaves off are None."""

    temperature: jax.Array | None = None
    top_k: jax.Array | None = None
    top_p: jax.Array | None = None
    min_p: jax.Array | None = None

    def is_greedy(self, peak: jax.Array) -> jax.Array:
        greedy = peak == jnp.inf
        return greedy if self.temperature is None else greedy | ~(self.temperature > 0)

    def limits_count(self, width: Size) -> jax.Array:
        assert self.top_k is not None
        return (self.top_k > 0) & (self.top_k < width)

    def nucleus(self, total: jax.Array) -> jax.Array:
        """Top-p's share of the mass. A token is kept if the mass above it is less than this."""
        if self.top_p is None:
            return jnp.full_like(total, jnp.inf)
        # The peak's mass is 1, so only the peak itself has less than a half above it.
        return jnp.where(self.top_p < 1, jnp.maximum(self.top_p * total, 0.5), jnp.inf)

    def min_p_floor(self, peak: jax.Array) -> jax.Array:
        if self.min_p is None:
            return jnp.full_like(peak, -jnp.inf)
        gap = jnp.log(jnp.minimum(self.min_p, 1)) * (math.log2(math.e) / scale_of(self.temperature))
        edge, limits = peak + gap, jnp.finfo(peak.dtype)
        # The rounded edge may itself be kept. A little over half a unit reaches the float below it.
        below = edge - jnp.maximum(abs(edge) * (0.501 * float(limits.eps)), float(limits.tiny))
        return jnp.where(self.min_p > 0, jnp.where(edge - peak >= gap, below, edge), -jnp.inf)


def drawn(masses: jax.Array, target: jax.Array) -> jax.Array:
    """Where the running sum along the last axis passes `target`, or -1 if nothing has mass.

    However the sums round, it is never an entry without mass.
    """
    axis = masses.ndim - 1
    reached = (masses > 0) & (jnp.cumsum(masses, axis) <= target + masses)
    return jnp.where(reached, lax.broadcasted_iota(jnp.int32, masses.shape, axis), -1).max(axis)
