"""Each op's line in `python -m jaxfused`, and inputs for it."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np


class Line(NamedTuple):
    function: str
    plain: Callable[..., Any]
    inputs: Callable[[int], Sequence[np.ndarray]]
    options: dict[str, Any]
    leading: tuple[Any, ...]


LINES: dict[str, Line] = {}


def add(
    function: Any, plain: Any, inputs: Any, name: str = "", leading: Any = (), **options: Any
) -> None:
    """Have a public `function` checked against `plain` JAX. Both get the `options`.

    `inputs(n)` makes arrays of up to `n` times 2^20 elements. They follow the `leading` arguments.
    """
    LINES[name or function.__name__] = Line(function.__name__, plain, inputs, options, leading)


@functools.cache
def _noise(size: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(size, np.float32)


def normal(*shape: int, seed: int = 0) -> np.ndarray:
    return _noise(math.prod(shape), seed).reshape(shape)


def untied(rows: int, width: int) -> np.ndarray:
    """Rows of distinct values, so that no result depends on how plain JAX breaks ties."""
    ascending = np.tile(np.linspace(-4, 4, width, dtype=np.float32), (rows, 1))
    return np.random.default_rng(0).permuted(ascending, axis=1)


def integers(*shape: int, below: int) -> np.ndarray:
    return np.random.default_rng(0).integers(below, size=shape, dtype=np.int32)
