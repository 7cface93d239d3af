"""Arguments for typical calls, with results of order 1."""

import numpy as np

import jaxfused
from tests.matrices.oracles import combining, dispatching
from tests.ops.harness import integers
from tests.support import normal


def matrix(*shape, dtype="float32", seed=1):
    return normal(shape, dtype, seed, std=max(shape[-2], 1) ** -0.5)


def head(tokens=(37,), features=24, classes=300, dtype="float32"):
    return dict(
        x=normal((*tokens, features), dtype, std=2),
        kernel=matrix(features, classes, dtype=dtype),
        labels=integers(tokens, 0, classes),
    )


def ragged(sizes=(20, 0, 41, 3), rows=70, inner=24, outer=40, dtype="float32"):
    return dict(
        lhs=normal((rows, inner), dtype),
        rhs=matrix(len(sizes), inner, outer, dtype=dtype),
        group_sizes=np.array(sizes, np.int32),
    )


def routing(tokens, k, experts):
    """With some padding, and some tokens that choose an expert twice."""
    return dict(
        weights=normal((*tokens, k), seed=5, std=0.5),
        indices=integers((*tokens, k), -1, experts + 1),
    )


def layer(tokens=(37,), features=24, hidden=40, k=2, experts=5, dtype="float32"):
    return dict(
        x=normal((*tokens, features), dtype),
        **routing(tokens, k, experts),
        gate=matrix(experts, features, hidden, dtype=dtype, seed=2),
        up=matrix(experts, features, hidden, dtype=dtype, seed=3),
        down=matrix(experts, hidden, features, dtype=dtype, seed=4),
    )


def stored_as(arguments, packed=None, transpose_up=False, transpose_down=False, biases=False):
    """The arguments of `layer`, with the same matrices in another layout."""
    arguments = dict(arguments)
    if biases:
        for seed, name in enumerate(("gate", "up", "down"), 6):
            if (matrices := arguments[name]) is not None:
                arguments[f"{name}_bias"] = normal(
                    matrices.shape[::2], matrices.dtype, seed, std=0.5
                )
    for gate, up in ("gate", "up"), ("gate_bias", "up_bias"):
        if packed and up in arguments:
            both = np.stack([arguments[gate], arguments[up]], -2 if packed == "halves" else -1)
            arguments |= {gate: None, up: both.reshape(*both.shape[:-2], -1)}
    for name, transposed in dict(gate=transpose_up, up=transpose_up, down=transpose_down).items():
        if transposed and arguments[name] is not None:
            arguments[name] = arguments[name].swapaxes(1, 2).copy()
    return arguments | dict(packed=packed, transpose_up=transpose_up, transpose_down=transpose_down)


LAYOUTS = {
    "plain": {},
    "biases": dict(biases=True),
    "halves": dict(packed="halves", biases=True),
    "interleaved": dict(packed="interleaved", biases=True),
    "transposed": dict(transpose_up=True, transpose_down=True, biases=True),
    "transposed halves": dict(packed="halves", transpose_up=True, transpose_down=True),
    "transposed interleaved": dict(packed="interleaved", transpose_up=True),
}


def tokens_out(tokens=(13,), features=24, k=3, experts=5, dtype="float32"):
    indices = routing(tokens, k, experts)["indices"]
    return dict(x=normal((*tokens, features), dtype), indices=indices, experts=experts)


def rows_back(tokens=(13,), features=24, k=3, experts=5, dtype="float32"):
    chosen = routing(tokens, k, experts)
    return dict(rows=normal((chosen["indices"].size, features), dtype), **chosen, experts=experts)


# By the name that `explain` gives: the function, and what makes its arguments.
CALLS = {
    "linear_cross_entropy": (jaxfused.linear_cross_entropy, head),
    "linear_log_probs": (jaxfused.linear_log_probs, head),
    "ragged_dot": (jaxfused.ragged_dot, ragged),
    "dispatch": (dispatching, tokens_out),
    "combine": (combining, rows_back),
    "mixture_of_experts": (jaxfused.mixture_of_experts, layer),
}
