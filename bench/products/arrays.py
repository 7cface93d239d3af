"""Inputs and digests that come out the same in NumPy, JAX and PyTorch.

So every contender routes the same tokens, and one reference checks them all across processes.
"""

import dataclasses
import math
from typing import Any

import numpy as np

PROJECTIONS = 8


def scramble(index: Any, seed: int) -> Any:
    """A hash of int32 positions. The masks make the shifts logical ones."""
    bits = (index + 7919 * (seed + 1)) * 0x2C1B3C6D
    bits = (bits ^ ((bits >> 16) & 0xFFFF)) * (0x7FEB352D + 2 * seed)
    bits = (bits ^ ((bits >> 15) & 0x1FFFF)) * 0x297A2D39
    return bits ^ ((bits >> 16) & 0xFFFF)


@dataclasses.dataclass(frozen=True)
class Noise:
    """A nearly normal array: each entry is the sum of a hash's four bytes."""

    shape: tuple[int, ...]
    seed: int
    deviation: float = 1.0
    dtype: str = "bfloat16"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def values(self, index: Any) -> Any:
        """The entries at flat int32 positions, in any framework, not yet rounded to `dtype`."""
        bits = scramble(index, self.seed)
        total = sum((bits >> shift) & 0xFF for shift in (0, 8, 16, 24)) - 510
        return total * (self.deviation / 147.8)

    def on_host(self) -> np.ndarray:
        """Rounded to `dtype`, and held in float32."""
        import ml_dtypes

        values = self.values(np.arange(self.size, dtype=np.int32)).astype(np.float32)
        rounded = values.astype(getattr(ml_dtypes, self.dtype, self.dtype))
        return rounded.astype(np.float32).reshape(self.shape)


def digest(array: Any, probe: Any) -> Any:
    """A few random projections of each float32 row, so that every entry counts."""
    return array.reshape(-1, len(probe)) @ probe


def probe_for(shape: tuple[int, ...]) -> Noise:
    return Noise((shape[-1] if shape else 1, PROJECTIONS), seed=99, dtype="float32")
