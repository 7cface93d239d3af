"""Seeded inputs. They are made in NumPy, so that making them compiles nothing."""

import functools
import math

import jax
import numpy as np

from jaxfused import DispatchPlan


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


def random_plan(pairs: int, experts: int) -> DispatchPlan:
    indices = integers(pairs, below=experts)
    order = indices.argsort(kind="stable")
    parts = np.bincount(indices, minlength=experts), order, order.argsort()
    return DispatchPlan(*(jax.device_put(part.astype(np.int32)) for part in parts))
