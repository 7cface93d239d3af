"""The ops on matrices in float64 NumPy, in the form that `tests/ops/oracles.py` describes."""

import math

import jax
import jax.numpy as jnp
import numpy as np

import jaxfused
from tests.ops import harness, oracles
from tests.ops.oracles import Expected, f64, largest, sum_to
from tests.support import TOLERANCES


def rounded_like(matrix, tokens):
    """A matrix that is wider than the tokens is multiplied in their dtype."""
    return f64(matrix.astype(tokens.dtype) if matrix.itemsize > tokens.itemsize else matrix)


def whole(value, dtype, factors, size=0.0):
    """Judged against the largest entry of all, and no more finely than the factors are rounded."""
    coarser = max(1, TOLERANCES[np.dtype(factors).name] / TOLERANCES[np.dtype(dtype).name])
    return Expected(value, dtype, None, coarser * max(size, largest(value, None).max(initial=0)))


def _visible(bias, classes):
    return np.ones(classes, bool) if bias is None else f64(bias) != -np.inf


def _projected(x, kernel, bias, transpose_kernel, counts):
    """The logits, and a function from their gradient to the operands'."""
    matrix = rounded_like(kernel, x).T if transpose_kernel else rounded_like(kernel, x)
    tokens = np.where(counts[..., None], f64(x), 0)
    visible = _visible(bias, matrix.shape[1])
    matrix = np.where(visible, matrix, 0)

    def backward(dlogits, size):
        dlogits = np.where(visible, dlogits, 0)
        flat = dlogits.reshape(-1, matrix.shape[1])
        dmatrix = tokens.reshape(len(flat), len(matrix)).T @ flat
        found = {
            "x": (dlogits @ matrix.T, x, size * largest(matrix, None).max(initial=0)),
            "kernel": (dmatrix.T if transpose_kernel else dmatrix, kernel, size),
            "bias": (flat.sum(0), kernel if bias is None else bias, size),
        }
        return {name: whole(g, of.dtype, x.dtype, s) for name, (g, of, s) in found.items()}

    return tokens @ matrix + (0 if bias is None else f64(bias)), backward


def linear_cross_entropy(
    x, kernel, labels, bias=None, transpose_kernel=False, weights=None, reduction="mean", **options
):
    own = np.broadcast_to(1.0 if weights is None else f64(weights), labels.shape)
    classes = kernel.shape[0 if transpose_kernel else 1]
    kept = labels != options.pop("ignore_index", None)
    is_sound = (abs(f64(x)) < 1e12).all(-1) & (labels >= 0) & (labels < classes)
    counts = kept & ((own != 0) | is_sound)
    logits, to_operands = _projected(x, kernel, bias, transpose_kernel, counts)
    [losses], to_logits = oracles.softmax_cross_entropy_with_integer_labels(
        logits,
        np.where(counts, labels, -(2**30)),
        where=np.broadcast_to(_visible(bias, classes), logits.shape),
        ignore_index=-(2**30),
        **options,
    )
    own = np.where(counts, own, 0)
    divisor = (own.sum() or np.inf) if reduction == "mean" else 1
    loss = losses.value * own if reduction == "none" else (losses.value * own).sum() / divisor

    def backward(cotangent):
        each = cotangent * own / divisor
        gradients = to_operands(to_logits(each)["logits"].value, abs(each).max(initial=0))
        if weights is not None:
            terms = cotangent * (losses.value - (loss if reduction == "mean" else 0)) / divisor
            size = largest(cotangent * losses.value / divisor * np.ones(1), None).max(initial=0)
            dweights = sum_to(np.where(kept, terms, 0), weights.shape)
            gradients["weights"] = Expected(dweights, size=size * math.sqrt(own.size))
        return gradients

    return [Expected(np.asarray(loss), np.float32, (), size=1.0)], backward


def linear_log_probs(x, kernel, labels, bias=None, transpose_kernel=False, **options):
    counts = labels != options.get("ignore_index")
    logits, to_operands = _projected(x, kernel, bias, transpose_kernel, counts)
    logits, slopes = oracles.capped(logits, options.pop("softcap", None))
    logits = np.where(_visible(bias, logits.shape[-1]), logits, -np.inf)
    results, to_logits = oracles.log_probs(logits, labels, **options)

    def backward(*cotangents):
        found = to_logits(*cotangents)
        dlogits = found["logits"]
        return found | to_operands(dlogits.value * slopes, np.max(dlogits.size, initial=0))

    return results, backward


def ragged_dot(lhs, rhs, group_sizes, preferred_element_type=None, group_offset=0):
    edges = np.minimum(np.r_[0, f64(group_sizes).clip(0).cumsum()], len(lhs)).astype(int)
    first = int(np.reshape(group_offset, ()))
    held = [g for g in range(len(rhs)) if 0 <= first + g < len(group_sizes)]
    groups = {g: slice(edges[first + g], edges[first + g + 1]) for g in held}
    out, factors = np.zeros((len(lhs), rhs.shape[2])), jnp.result_type(lhs, rhs)
    for g, rows in groups.items():
        out[rows] = f64(lhs[rows]) @ f64(rhs[g])

    def backward(dout):
        dlhs, drhs = np.zeros(lhs.shape), np.zeros(rhs.shape)
        for g, rows in groups.items():
            dlhs[rows], drhs[g] = dout[rows] @ f64(rhs[g]).T, f64(lhs[rows]).T @ dout[rows]
        return {"lhs": Expected(dlhs, size=1.0), "rhs": Expected(drhs, size=1.0)}

    return [Expected(out, preferred_element_type or factors, size=1.0)], backward


def _places(indices, experts):
    """Each pair's row, and whether it is real."""
    real = (indices >= 0) & (indices < experts)
    order = np.where(real, indices, experts).ravel().argsort(kind="stable")
    return order.argsort().reshape(indices.shape), real


def dispatch(x, indices, experts):
    places, real = _places(indices, experts)
    rows = np.zeros((indices.size, x.shape[-1]))
    rows[places] = np.where(real[..., None], f64(x)[..., None, :], 0)
    return [Expected(rows, x.dtype)], lambda d: {
        "x": Expected(d[places].sum(-2, where=real[..., None]), size=1.0)
    }


def combine(rows, weights, indices, experts):
    places, real = _places(indices, experts)
    own = np.where(real[..., None], f64(rows)[places], 0)
    shares = np.where(real, f64(weights), 0)[..., None]

    def backward(dy):
        drows, dy = np.zeros(rows.shape), dy[..., None, :]
        drows[places] = shares * dy
        dweights = Expected((own * dy).sum(-1), size=math.sqrt(rows.shape[1]))
        return {"rows": Expected(drows), "weights": dweights}

    return [Expected((own * shares).sum(-2), rows.dtype, size=1.0)], backward


def _sigmoid(z):
    return 0.5 + 0.5 * np.tanh(z / 2)


def exact_gelu(x):
    return jax.nn.gelu(x, approximate=False)


def squared_relu(x):
    return jax.nn.relu(x) ** 2


def clipped(x):
    x = jnp.minimum(x, 0.7)
    return x * jax.nn.sigmoid(1.702 * x)


def constant(x):
    return jnp.ones_like(x)


# Each in NumPy. Their slopes are central differences.
ACTIVATIONS = {
    jax.nn.silu: lambda z: z * _sigmoid(z),
    jax.nn.gelu: lambda z: z * _sigmoid(2 * math.sqrt(2 / math.pi) * (z + 0.044715 * z**3)),
    exact_gelu: lambda z: z * (1 + np.vectorize(math.erf, [float])(z / math.sqrt(2))) / 2,
    squared_relu: lambda z: z.clip(0) ** 2,
    clipped: lambda z: z.clip(max=0.7) * _sigmoid(1.702 * z.clip(max=0.7)),
    constant: np.ones_like,
    jax.nn.softplus: lambda z: np.logaddexp(z, 0),
    jnp.sin: np.sin,
}


def clamped_gating(gate, up):
    """That of gpt-oss, with a limit that small inputs reach."""
    gate, up = jnp.minimum(gate, 0.7), jnp.clip(up, -0.7, 0.7)
    return gate * jax.nn.sigmoid(1.702 * gate) * (up + 1)


def waving_gating(gate, up):
    return jnp.sin(gate + 2 * up)


GATINGS = {
    clamped_gating: lambda gate, up: ACTIVATIONS[clipped](gate) * (up.clip(-0.7, 0.7) + 1),
    waving_gating: lambda gate, up: np.sin(gate + 2 * up),
}


def _plainly(stored, packed=None, transpose_up=False, transpose_down=False):
    """Views of the stored parameters in the default layout."""
    flipped = {"gate": transpose_up, "up": transpose_up, "down": transpose_down}
    views = {n: a.swapaxes(1, 2) if flipped.get(n) else a for n, a in stored.items()}
    for gate, up in ("gate", "up"), ("gate_bias", "up_bias"):
        if packed == "interleaved" and up in views:
            views[gate], views[up] = views[up][..., ::2], views[up][..., 1::2]
        elif packed == "halves" and up in views:
            views[gate], views[up] = np.split(views[up], 2, -1)
    return views


def mixture_of_experts(x, weights, indices, activation=jax.nn.silu, gating=None, **rest):
    layout = {n: rest.pop(n) for n in ("packed", "transpose_up", "transpose_down") if n in rest}
    stored = {name: array for name, array in rest.items() if array is not None}
    parameters, act = _plainly(stored, **layout), ACTIVATIONS[activation]
    firsts = [name for name in ("gate", "up") if name in parameters]
    middle = GATINGS[gating] if gating else lambda first, up=1: act(first) * up
    tokens = f64(x).reshape(math.prod(x.shape[:-1]), x.shape[-1])
    shares, chosen = (a.reshape(len(tokens), a.shape[-1]) for a in (f64(weights), indices))
    given = {"x": x, "weights": weights, **stored}

    def slope(before, which):
        def moved(step):
            return middle(*(z + step * (i == which) for i, z in enumerate(before)))

        return (moved(1e-6) - moved(-1e-6)) / 2e-6

    def run(dy):
        y, d = np.zeros_like(tokens), {name: np.zeros(a.shape) for name, a in given.items()}
        dx, dshares = d["x"].reshape(tokens.shape), d["weights"].reshape(shares.shape)
        dparameters = _plainly({name: d[name] for name in stored}, **layout)

        def layer(name, e, rows):
            bias = f64(parameters[f"{name}_bias"][e]) if f"{name}_bias" in parameters else 0
            return rows @ rounded_like(parameters[name][e], x) + bias

        def back(name, e, rows, cotangent):
            dparameters[name][e] = rows.T @ cotangent
            if f"{name}_bias" in parameters:
                dparameters[f"{name}_bias"][e] = cotangent.sum(0)
            return cotangent @ rounded_like(parameters[name][e], x).T

        for e in np.intersect1d(chosen, np.arange(len(parameters["up"]))):
            token, slot = np.nonzero(chosen == e)
            rows, share = tokens[token], shares[token, slot, None]
            before = [layer(name, e, rows) for name in firsts]
            out = layer("down", e, middle(*before))
            np.add.at(y, token, share * out)
            dshares[token, slot] = (dy[token] * out).sum(1)
            dhidden = back("down", e, middle(*before), share * dy[token])
            for which, name in enumerate(firsts):
                np.add.at(dx, token, back(name, e, rows, dhidden * slope(before, which)))
        return y.reshape(x.shape), d

    def backward(dy):
        _, d = run(dy.reshape(tokens.shape))
        return {name: whole(d[name], a.dtype, x.dtype, 1.0) for name, a in given.items()}

    return [whole(run(np.zeros_like(tokens))[0], x.dtype, x.dtype, 1.0)], backward


def dispatching(x, indices, experts, **how):
    return jaxfused.dispatch(x, jaxfused.dispatch_plan(indices, experts), **how)


def combining(rows, weights, indices, experts, **how):
    return jaxfused.combine(rows, weights, jaxfused.dispatch_plan(indices, experts), **how)


harness.ORACLES |= {
    jaxfused.linear_cross_entropy: linear_cross_entropy,
    jaxfused.linear_log_probs: linear_log_probs,
    jaxfused.ragged_dot: ragged_dot,
    jaxfused.mixture_of_experts: mixture_of_experts,
    dispatching: dispatch,
    combining: combine,
}
