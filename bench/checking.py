"""Decide whether a result is right, with operations that JAX and PyTorch arrays both have."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from bench.case import Case

# Half precision leaves room for a gradient that is computed from a rounded output and cancels.
TOLERANCE = {"bfloat16": 2**-4, "float16": 2**-7, "float32": 2**-12, "int32": 0.0}


def compare(actual: Any, expected: Any, axis: int, tolerance: float) -> tuple[Any, Any]:
    """The largest error of a row of float32 `actual`, and the share of rows beyond `tolerance`.

    A row's error is relative to its norm, or to the typical norm where cancellation has made it
    smaller than that. Each entry of a vector is a row.
    """
    if expected.ndim < 2:
        actual, expected, axis = actual.reshape(-1, 1), expected.reshape(-1, 1), -1
    size = (expected**2).sum(axis)
    size = size.clip(min=size.mean() + 1e-30)
    errors = (((actual - expected) ** 2).sum(axis) / size) ** 0.5
    return errors.max(), (~(errors <= tolerance)).sum() / math.prod(errors.shape)


def tolerance(case: Case, is_float: bool) -> float:
    return TOLERANCE[case.dtype if is_float else "int32"]


def of_draws(case: Case, operands: Mapping[str, Any], outputs: Iterable[Any]) -> dict[str, Any]:
    """The status of a random op's result."""
    arrays = {name: np.asarray(array) for name, array in operands.items()}
    reason = case.op.implausible(*map(np.asarray, outputs), **arrays, **case.options)
    return {"status": "wrong", "reason": reason} if reason else {"status": "ok"}


def verdict(case: Case, comparisons: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    """The status and error of a result, from what `compare` says of each of its arrays."""
    errors, shares = zip(
        *((float(error), float(share)) for error, share in comparisons), strict=True
    )
    error = max(errors) if all(map(math.isfinite, errors)) else None
    if error is not None and max(shares) <= case.op.tied_rows:
        return {"status": "ok", "error": error}
    reason = "share of wrong rows in each array: " + ", ".join(f"{share:.2g}" for share in shares)
    return {"status": "wrong", "error": error, "reason": reason}
