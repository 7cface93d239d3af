"""`linear_distillation_loss` in float64 NumPy, as `tests/ops/oracles.py` describes."""

import math

import numpy as np

import jaxfused
from tests.matrices.oracles import _projected, _visible
from tests.ops import harness, oracles
from tests.ops.distillation_oracle import distillation_loss
from tests.ops.oracles import Expected, f64, sum_to
from tests.support import TOLERANCES

# From 16-bit tokens, gaps are rounded to float16. A float32 loss then has float16's tolerance.
_ROUNDED_GAPS = TOLERANCES["float16"] / TOLERANCES["float32"]


def linear_distillation_loss(beta=0.0, temperature=1.0, weights=None, reduction="mean", **given):
    x, teacher_x = given["x"], given["teacher_x"]
    own = np.broadcast_to(1.0 if weights is None else f64(weights), x.shape[:-1])
    counts = (own != 0) | ((abs(f64(x)) < 1e12).all(-1) & (abs(f64(teacher_x)) < 1e12).all(-1))

    logits, slopes, to_operands = {}, {}, {}
    for model in ("", "teacher_"):
        arrays = [given.get(model + name) for name in ("x", "kernel", "bias")]
        transposed = given.get(f"transpose_{model}kernel", False)
        raw, to_operands[model] = _projected(*arrays, transposed, counts)
        capped, slopes[model] = oracles.capped(raw, given.get(f"{model}softcap"))
        logits[model] = np.where(_visible(arrays[2], raw.shape[-1]), capped, -np.inf)
    [losses], to_logits = distillation_loss(*logits.values(), beta, temperature)
    losses = np.where(counts, losses.value, 0)
    divisor = (own.sum() or np.inf) if reduction == "mean" else 1
    loss = losses * own if reduction == "none" else (losses * own).sum() / divisor
    coarser = _ROUNDED_GAPS if min(x.itemsize, teacher_x.itemsize) == 2 else 1

    def backward(cotangent):
        each, gradients = cotangent * own / divisor, {}
        for model, found in zip(logits, to_logits(each).values(), strict=True):
            pulled = to_operands[model](found.value * slopes[model], found.size.max(initial=0))
            gradients |= {model + name: gradient for name, gradient in pulled.items()}
        if weights is not None:
            terms = cotangent * (losses - (loss if reduction == "mean" else 0)) / divisor
            size = abs(cotangent * (1 + losses) / divisor).max(initial=0) * math.sqrt(own.size)
            gradients["weights"] = Expected(sum_to(terms, weights.shape), size=coarser * size)
        return gradients

    size = coarser * np.maximum(abs(loss), 1)
    return [Expected(np.asarray(loss), np.float32, (), size=size)], backward


harness.ORACLES[jaxfused.linear_distillation_loss] = linear_distillation_loss
