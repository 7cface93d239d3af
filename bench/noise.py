"""Random inputs that come out the same in NumPy, JAX and PyTorch.

So every provider routes the same tokens, and one reference checks them all across processes.
An entry is a hash of its position, which picks from one table of normal numbers.
"""

import functools
from typing import TypeVar

import numpy as np

from bench.case import Operand

# An array of any one of the three libraries.
Array = TypeVar("Array")

# The table is long enough that a float32 router seldom meets a tie.
TABLE_SIZE = 2**23
EIGHTIETH_PERCENTILE = 0.8416


@functools.cache
def normals() -> np.ndarray:
    return np.random.default_rng(9).standard_normal(TABLE_SIZE, np.float32)


def scramble(index: Array, seed: int) -> Array:
    """A non-negative hash of int32 positions. The masks make the shifts logical ones."""
    bits = (index + 7919 * (seed + 1)) * 0x2C1B3C6D
    bits = (bits ^ ((bits >> 16) & 0xFFFF)) * (0x7FEB352D + 2 * seed)
    bits = (bits ^ ((bits >> 15) & 0x1FFFF)) * 0x297A2D39
    return (bits ^ ((bits >> 16) & 0xFFFF)) & 0x7FFFFFFF


def values(operand: Operand, index: Array, seed: int, table: Array) -> Array:
    """The entries at flat int32 positions, still to be cast to the operand's dtype."""
    bits = scramble(index, seed)
    if "int" in operand.dtype:
        return int(operand.mean) + bits % operand.high
    normal = table[bits & (TABLE_SIZE - 1)]
    if operand.dtype == "bool":
        # The first entry is always visible, since the peers give NaN for a row with none.
        return (normal < EIGHTIETH_PERCENTILE) | (index % operand.shape[-1] == 0)
    return operand.mean + operand.deviation * normal


def on_host(operand: Operand, seed: int) -> np.ndarray:
    import ml_dtypes

    if operand.given:
        return operand.given()
    flat = values(operand, np.arange(operand.size, dtype=np.int32), seed, normals())
    return flat.astype(getattr(ml_dtypes, operand.dtype, operand.dtype)).reshape(operand.shape)
