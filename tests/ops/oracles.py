"""Each op in float64 NumPy, with derivatives worked out by hand. No JAX, no shared code.

An oracle takes its op's arguments. It returns the expected outputs, and a function from the
cotangents of the float outputs to the expected gradients, by argument name.
"""

from typing import NamedTuple

import numpy as np


class Expected(NamedTuple):
    value: np.ndarray
    dtype: object = None  # Gradients leave it out: JAX itself checks theirs.
    axis: object = -1  # What makes a row; () judges each element by itself.
    size: object = 0.0  # The magnitude of the terms that cancel in it.


def f64(x):
    return np.asarray(x).astype(np.float64)


def largest(x, axis=-1):
    return np.where(np.isfinite(x), np.abs(x), 0).max(axis, keepdims=True, initial=0)


def sum_to(terms, shape):
    """Undoes broadcasting."""
    padded = (1,) * (terms.ndim - len(shape)) + shape
    return terms.sum(tuple(i for i, n in enumerate(padded) if n == 1)).reshape(shape)


def summed_gradient(terms, magnitudes, shape):
    """Rounding errors are independent, so those of a sum grow as the norm of its terms."""
    norm = np.sqrt(sum_to(np.broadcast_to(magnitudes, terms.shape) ** 2, shape))
    return Expected(sum_to(terms, shape), size=largest(norm, None))


def visible_in(x, mask):
    return np.broadcast_to(True if mask is None else np.asarray(mask) != 0, x.shape)


def log_probabilities(x, axis, visible):
    shifted = x - x.max(axis, where=visible, initial=-np.inf, keepdims=True)
    total = np.exp(shifted).sum(axis, where=visible, keepdims=True)
    return np.where(visible, shifted - np.log(total), -np.inf)


def through_softmax(p, cotangent, axis, visible):
    """The logits' gradient, and the terms that cancel in it."""
    terms = np.where(visible, p * cotangent, 0)
    return np.where(visible, terms - p * terms.sum(axis, keepdims=True), 0), terms


def capped(x, softcap):
    """The values and their slopes."""
    if softcap is None:
        return x, 1.0
    return softcap * np.tanh(x / softcap), np.cosh(x / softcap) ** -2


def softmax(x, axis=-1, where=None, approximate=False):
    visible = visible_in(x, where)
    p = np.exp(log_probabilities(f64(x), axis, visible))

    def backward(cotangent):
        dx, terms = through_softmax(p, cotangent, axis, visible)
        return {"x": Expected(dx, axis=axis, size=largest(terms, axis))}

    return [Expected(p, x.dtype, axis)], backward


def log_softmax(x, axis=-1, where=None, approximate=False):
    visible = visible_in(x, where)
    y = log_probabilities(f64(x), axis, visible)

    def backward(cotangent):
        cotangent = np.where(visible, cotangent, 0)
        share = np.where(visible, np.exp(y) * cotangent.sum(axis, keepdims=True), 0)
        # Rounding the saved y changes exp(y) by |y| roundings.
        size = np.maximum(largest(cotangent, axis), largest(share * y, axis))
        return {"x": Expected(cotangent - share, axis=axis, size=size)}

    return [Expected(y, x.dtype, axis, size=1.0)], backward


def band(shape, is_causal, window):
    if not is_causal and window is None:
        return True
    ahead = np.arange(shape[-1]) - np.arange(shape[-2])[:, None]
    left, right = np.broadcast_to(np.inf if window is None else window, 2)
    return (-left <= ahead) & (ahead <= (0 if is_causal else right))


def masked_softmax(
    x,
    mask=None,
    bias=None,
    scale=1.0,
    softcap=None,
    is_causal=False,
    local_window_size=None,
    sinks=None,
    dtype=None,
):
    offset = 0.0 if bias is None else f64(bias)
    visible = visible_in(x, mask) & band(x.shape, is_causal, local_window_size)
    visible = visible & (offset != -np.inf)
    scores, slope = capped(f64(x) * f64(scale), softcap)

    # The sink is one more column, whose cotangent is 0.
    def with_column(array, column):
        return np.concatenate([array, np.broadcast_to(column, x.shape[:-1])[..., None]], -1)

    joined = with_column(scores + offset, 0.0 if sinks is None else f64(sinks))
    joined_visible = with_column(visible, sinks is not None)
    p = np.exp(log_probabilities(joined, -1, joined_visible))

    def backward(cotangent):
        d_joined, terms = through_softmax(p, with_column(cotangent, 0.0), -1, joined_visible)
        d_scores, size = d_joined[..., :-1], largest(terms)
        d_scaled = np.where(visible, d_scores * slope, 0)
        gradients = {"x": Expected(d_scaled * f64(scale), size=size * np.abs(f64(scale)))}
        seen = np.where(visible, f64(x), 0)
        by_scale = terms[..., :-1] * largest(seen)
        gradients["scale"] = summed_gradient(d_scaled * seen, by_scale, np.shape(scale))
        if bias is not None:
            gradients["bias"] = summed_gradient(d_scores, terms[..., :-1], np.shape(bias))
        if sinks is not None:
            gradients["sinks"] = summed_gradient(d_joined[..., -1], size[..., 0], np.shape(sinks))
        return gradients

    return [Expected(p[..., :-1], dtype or x.dtype)], backward


def softmax_cross_entropy_with_integer_labels(
    logits,
    labels,
    axis=-1,
    where=None,
    ignore_index=None,
    label_smoothing=0.0,
    z_loss=0.0,
    softcap=None,
):
    if where is not None and where.ndim < logits.ndim:
        where = np.expand_dims(where, axis)
    x, slope = capped(np.moveaxis(f64(logits), axis, -1), softcap)
    visible = np.moveaxis(visible_in(logits, where), axis, -1)
    labels = labels.astype(np.int64)[..., None]
    counts = visible.any(-1, keepdims=True)
    if ignore_index is not None:
        counts = counts & (labels != ignore_index)

    is_label = np.arange(x.shape[-1]) == labels
    target = (1 - label_smoothing) * is_label
    target = target + label_smoothing * visible / visible.sum(-1, keepdims=True)
    peak = x.max(-1, where=visible, initial=-np.inf, keepdims=True)
    log_total = np.log(np.exp(x - peak).sum(-1, where=visible, keepdims=True))
    loss = log_total - (target * (x - peak)).sum(-1, where=target > 0, keepdims=True)
    loss = loss + z_loss * (peak + log_total) ** 2
    loss = np.where(is_label.any(-1, keepdims=True), loss, np.nan)

    def backward(cotangent):
        p = np.where(visible, np.exp(x - peak - log_total), 0)
        dx = (p * (1 + 2 * z_loss * (peak + log_total)) - target) * slope
        dx = np.where(counts & (visible | is_label), dx * cotangent[..., None], 0)
        dx = np.moveaxis(dx, -1, axis)
        # p - 1 is formed in float32, so a confident row keeps that much absolute error.
        size = np.expand_dims(np.abs(cotangent), axis) * (1 if logits.itemsize > 2 else 1e-3)
        return {"logits": Expected(dx, axis=axis, size=size)}

    return [Expected(np.where(counts, loss, 0)[..., 0], np.float32, (), size=1.0)], backward


def log_probs(logits, labels, temperature=1.0, softcap=None, ignore_index=None):
    (x, slope), t = capped(f64(logits), softcap), f64(temperature)[..., None]
    labels = labels.astype(np.int64)[..., None]
    counts, is_label = labels != ignore_index, np.arange(x.shape[-1]) == labels
    known = np.where(is_label.any(-1, keepdims=True), 1, np.nan)
    peak = x.max(-1, initial=-np.inf, keepdims=True)
    log_total = np.log(np.exp((x - peak) / t).sum(-1, keepdims=True))
    logs = (x - peak) / t - log_total
    p, finite_logs = np.exp(logs), np.where(logs == -np.inf, 0, logs)
    entropy = -(p * finite_logs).sum(-1, keepdims=True) / p.sum(-1, keepdims=True)
    log_prob = known * logs.sum(-1, where=is_label, keepdims=True)
    logsumexp = peak / t + log_total

    def backward(*cotangents):
        dlog_prob, dentropy, dlogsumexp = (cotangent[..., None] for cotangent in cotangents)
        dy = known * dlog_prob * (is_label - p) + dlogsumexp * p
        dy = np.where(counts, dy - dentropy * p * (finite_logs + entropy), 0)
        size = np.where(counts, (abs(dlog_prob) + abs(dentropy) + abs(dlogsumexp)) / t, 0)
        by_row = -(dy * (finite_logs + logsumexp) / t).sum(-1, where=counts)
        magnitudes = (size * (1 + largest(logsumexp) + largest(log_prob)))[..., 0]
        # p - 1 is formed in float32, so a confident row keeps that much absolute error.
        size = size * (1 if logits.itemsize > 2 else 1e-3)
        return {
            "logits": Expected(np.where(counts, dy * slope / t, 0), size=size),
            "temperature": summed_gradient(by_row, magnitudes, np.shape(temperature)),
        }

    results = (np.where(counts, result, 0)[..., 0] for result in (log_prob, entropy, logsumexp))
    return [Expected(result, np.float32, (), size=1.0) for result in results], backward
