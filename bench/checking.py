"""Decide whether a result is right.

A worker makes a small digest of each array that a job returns. The main process compares those
with the digests of the case's reference, which had the same inputs.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from bench.case import Case, Job, Operand
from bench.noise import Array
from bench.providers import PROVIDERS
from bench.results import Result

# Half precision leaves room for a gradient that is computed from a rounded output and cancels.
TOLERANCE = {"bfloat16": 2**-4, "float16": 2**-7, "float32": 2**-12}
# A model's two versions round to bfloat16 in different places.
LOSS_TOLERANCE, MODEL_TOLERANCE = 0.01, 0.1
LARGEST_CHECKED_IN_A_MODEL = 2**21

LARGEST_WHOLE = 2**18
MOST_ROWS = 2**19
PROJECTIONS = 8


def digest(array: Array, draw: Callable[[Operand], Array]) -> Array:
    """A small array as it is, or a few random projections of each row of a large float32 one."""
    size = math.prod(array.shape)
    if size <= LARGEST_WHOLE:
        return array
    rows = array.reshape(-1, array.shape[-1])
    # Of very many rows it takes a sample, which includes the last. An odd step meets every head.
    step = math.ceil(len(rows) / MOST_ROWS) | 1
    rows = rows[(len(rows) - 1) % step :: step]
    if rows.shape[1] <= 2 * PROJECTIONS:
        return rows
    return rows @ draw(
        Operand((rows.shape[1], PROJECTIONS), "float32", False, 0, PROJECTIONS**-0.5)
    )


def row_errors(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Each row's error over its norm, or over the typical norm where that is the larger.

    Each entry of a vector is a row.
    """
    shape = (-1, expected.shape[-1] if expected.ndim > 1 else 1)
    actual, expected = (x.astype(np.float32).reshape(shape) for x in (actual, expected))
    size = (expected**2).sum(-1)
    return np.sqrt(((actual - expected) ** 2).sum(-1) / size.clip(min=size.mean() + 1e-30))


def verdict(job: Job, actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> Result:
    """The status and the largest error of a job's digests."""
    op, provider = job.case.op, PROVIDERS[job.provider]
    if job.provider != job.case.reference:
        expected = op.complete(expected)
    if [x.size for x in actual] != [x.size for x in expected]:
        return {"status": "wrong", "reason": "its arrays differ from the reference's in size"}
    if op.suite == "models":
        return _of_a_model(actual, expected)
    tolerance = max(op.tolerance or TOLERANCE.get(job.case.dtype, 0), provider.tolerance)
    errors = [row_errors(*pair) for pair in zip(actual, expected, strict=True)]
    shares = [
        np.mean(~(each <= (0 if reference.dtype.kind == "i" else tolerance)))
        for each, reference in zip(errors, expected, strict=True)
    ]
    largest = float(np.max([each.max() for each in errors]))
    if not math.isfinite(largest):
        return {"status": "wrong", "reason": "it is not finite"}
    if max(shares) <= max(op.tied_rows, provider.tied_rows):
        return {"status": "ok", "error": largest}
    reason = "share of wrong rows in each array: " + ", ".join(f"{share:.2g}" for share in shares)
    return {"status": "wrong", "error": largest, "reason": reason}


def _of_a_model(actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> Result:
    """Rounding grows from layer to layer, so all that follows the loss counts as one vector."""
    parts = ("losses", slice(1), LOSS_TOLERANCE), ("arrays", slice(1, None), MODEL_TOLERANCE)
    for name, part, tolerance in parts:
        ours, theirs = (np.concatenate(arrays[part], axis=None) for arrays in (actual, expected))
        error = float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))
        if not error <= tolerance:
            return {"status": "wrong", "reason": f"the {name} differ by {error:.3g} of their size"}
    return {"status": "ok", "error": error}


def of_draws(case: Case, operands: Mapping[str, Array], outputs: Iterable[Array]) -> Result:
    """The status of a random op's result. The worker decides it, since it needs the operands."""
    arrays = {name: np.asarray(array) for name, array in operands.items()}
    reason = case.op.implausible(*map(np.asarray, outputs), **arrays, **case.options)
    return {"status": "wrong", "reason": reason} if reason else {"status": "ok"}
