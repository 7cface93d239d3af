"""`distillation_loss` in float64 NumPy, in the form that `oracles.py` describes."""

import numpy as np

from tests.ops.oracles import Expected, f64, largest, log_probabilities, sum_to


def _log_ratio(logs, other_logs):
    """It is 0 for a class without probability, which so adds nothing."""
    return np.where(np.exp(logs) == 0, 0, logs - other_logs)


def distillation_loss(logits, teacher_logits, beta=0.0, temperature=1.0):
    given = {"logits": logits, "teacher_logits": teacher_logits}
    scaled = np.broadcast_arrays(*(f64(a) / temperature for a in given.values()))
    student, teacher = (log_probabilities(a, -1, True) for a in scaled)
    logs = dict(zip(given, (student, teacher), strict=True))
    if beta in (0, 1):
        weights, mixture = [beta, 1 - beta], teacher if beta else student
    else:
        weights = [1 - beta, beta]
        mixture = np.logaddexp(student + np.log1p(-beta), teacher + np.log(beta))
    weights = {name: weight for name, weight in zip(given, weights, strict=True) if weight}
    ratios = {name: _log_ratio(logs[name], mixture) for name in weights}
    means = {name: (np.exp(logs[name]) * ratios[name]).sum(-1, keepdims=True) for name in weights}
    loss = sum(weight * means[name] for name, weight in weights.items())[..., 0]

    def backward(cotangent):
        gradients, factor = {}, cotangent[..., None] / temperature
        for name, array in given.items():
            p = np.exp(logs[name])
            if name in weights:
                slopes = weights[name] * p * (ratios[name] - means[name])
                # Log-probabilities cancel in a ratio, and the ratio and its mean cancel too.
                size = weights[name] * largest(p * (1 + abs(logs[name]) + abs(means[name])))
            else:
                [other] = weights
                slopes, size = p - np.exp(logs[other]), largest(p)
            size = sum_to(size * abs(factor), (*array.shape[:-1], 1))
            gradients[name] = Expected(sum_to(slopes * factor, array.shape), size=size)
        return gradients

    return [Expected(loss, np.float32, (), size=1.0)], backward
