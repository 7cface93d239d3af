"""The oracles of the ops that choose: top-k, routing and what is built from its indices."""

import numpy as np

from tests.ops.oracles import Expected, f64, largest, log_probabilities, visible_in


def best_first(x, k):
    """+NaN > +inf > +0 > -0 > -inf > -NaN, with ties to the lower index."""
    sign = np.where(np.signbit(x), -1, 1)
    keys = (-sign, -np.where(np.isnan(x), 0, x), -sign * np.isnan(x))
    return np.lexsort(keys, axis=-1)[..., :k]


def scatter(values, indices, width):
    rows = np.zeros((*indices.shape[:-1], width))
    np.add.at(rows, (*np.indices(indices.shape)[:-1], indices), values)
    return rows


def top_k(operand, k, axis=-1):
    rows = np.moveaxis(f64(operand), axis, -1)
    indices = best_first(rows, k)
    values = np.take_along_axis(rows, indices, -1)

    def backward(cotangent):
        dx = scatter(np.moveaxis(cotangent, axis, -1), indices, rows.shape[-1])
        return {"operand": Expected(np.moveaxis(dx, -1, axis), axis=())}

    return [
        Expected(np.moveaxis(values, -1, axis), operand.dtype, ()),
        Expected(np.moveaxis(indices, -1, axis), np.int32),
    ], backward


def log_scores(x, score):
    """The log of each score, and its slope in its own logit, leaving out softmax's total."""
    if score == "softmax":
        return log_probabilities(x, -1, True), 1.0
    if score == "sigmoid":
        return -np.logaddexp(0, -x), np.exp(-np.logaddexp(0, x))
    softplus = np.logaddexp(0, x)
    return np.log(softplus) / 2, np.exp(-np.logaddexp(0, -x)) / (2 * softplus)


def best_scores(scores, k):
    order = np.argsort(-np.where(np.isnan(scores), -np.inf, scores), -1, kind="stable")
    top = np.take_along_axis(scores, order[..., : k + 1], -1)
    gaps = -np.diff(top) / np.abs(top[..., 1:])
    assert not ((gaps > 0) & (gaps < 2e-6)).any(), "float32 cannot rank this input: reseed it"
    return order[..., :k]


def choose(x, k, score, selection_bias, num_groups, top_groups):
    if selection_bias is None and num_groups == 1:
        return best_first(x, k)
    scores = x if score == "identity" else np.exp(log_scores(x, score)[0])
    if selection_bias is not None:
        scores = scores + f64(selection_bias)
    groups = np.sort(scores.reshape(*x.shape[:-1], num_groups, x.shape[-1] // num_groups))
    group_scores = groups[..., -1 if selection_bias is None else -2 :].sum(-1)
    kept = scatter(1, best_scores(group_scores, top_groups or num_groups), num_groups)
    return best_scores(np.where(np.repeat(kept, groups.shape[-1], -1), scores, -np.inf), k)


def top_k_routing(
    logits,
    k,
    score="softmax",
    renormalize=True,
    selection_bias=None,
    num_groups=1,
    top_groups=None,
    scale=1.0,
    indices=None,
    token_mask=None,
):
    x, experts = f64(logits), logits.shape[-1]
    if indices is None:
        indices = choose(x, k, score, selection_bias, num_groups, top_groups)
    indices = indices.astype(np.int64)
    real_token = visible_in(np.empty(x.shape[:-1]), token_mask)[..., None]
    valid = real_token & (indices >= 0) & (indices < experts)
    safe = np.where(valid, indices, 0)

    if score == "identity":
        weights = np.take_along_axis(x, safe, -1)
    else:
        # Renormalising cancels softmax's total, whatever the other experts hold.
        logs, slope = (x, 1.0) if score == "softmax" and renormalize else log_scores(x, score)
        chosen = np.take_along_axis(logs, safe, -1)
        weights = np.exp(log_probabilities(chosen, -1, valid) if renormalize else chosen)
    weights = np.where(valid, weights, 0)

    def backward(cotangent):
        terms = np.where(valid, scale * cotangent * (1 if score == "identity" else weights), 0)
        total = terms.sum(-1, keepdims=True)
        if score == "identity":
            dx = scatter(terms, safe, experts)
        elif renormalize:
            dx = scatter(terms - weights * total, safe, experts) * slope
        else:
            dx = scatter(terms, safe, experts) * slope
            dx = dx - np.exp(logs) * total if score == "softmax" else dx
        return {
            "logits": Expected(np.where(real_token, dx, 0), size=largest(terms)),
            "selection_bias": Expected(np.zeros(np.shape(selection_bias))),
        }

    return [
        Expected(scale * weights, logits.dtype),
        Expected(np.where(valid, indices, experts), np.int32),
    ], backward


def routing_bitmatrix(indices, num_experts):
    words = np.zeros((*indices.shape[:-1], -(-num_experts // 32)), np.uint32)
    for (*token, _), expert in np.ndenumerate(indices):
        if 0 <= expert < num_experts:
            words[(*token, expert // 32)] |= np.uint32(1 << int(expert % 32))
    return [Expected(words, np.uint32)], None


def dispatch_plan(indices, num_experts):
    flat = indices.astype(np.int64).ravel()
    flat = np.where((flat >= 0) & (flat < num_experts), flat, num_experts)
    order = np.argsort(flat, kind="stable")
    group_sizes = np.bincount(flat, minlength=num_experts + 1)[:num_experts]
    return [Expected(part, np.int32) for part in (group_sizes, order, np.argsort(order))], None


def probabilities(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """Of the tokens that `sample` draws from one row."""
    x = logits.astype(np.float64)
    ranked = np.sort(x)[::-1]
    masses = np.exp((ranked - ranked[0]) / temperature)
    if 0 < top_k < len(x):
        masses[ranked < ranked[top_k - 1]] = 0
    above = (masses.cumsum() - masses)[np.searchsorted(-ranked, -ranked)]
    kept = (masses > 0) & (above < top_p * masses.sum()) & (masses >= min_p) | (ranked == ranked[0])
    masses = np.where(x >= ranked[kept].min(), np.exp((x - ranked[0]) / temperature), 0)
    return masses / masses.sum()
