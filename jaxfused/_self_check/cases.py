"""One case for each public op. In each family, `n` scales the inputs to about n * 2^20 elements."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
from jax import lax

import jaxfused
from jaxfused._self_check import plain
from jaxfused._self_check.inputs import integers, normal, random_plan, untied

Function: TypeAlias = Callable[..., object]  # It returns a pytree of arrays.
Input: TypeAlias = np.ndarray | jax.Array | jaxfused.DispatchPlan


class Case(NamedTuple):
    name: str
    fused: Function
    plain: Function
    inputs: tuple[Input, ...]


def _case(name: str, in_plain_jax: Function, *inputs: Input, **options: float) -> Case:
    """The case of the public function of this name. Both functions get the `options`."""
    fused = functools.partial(getattr(jaxfused, name), **options)
    return Case(name, fused, functools.partial(in_plain_jax, **options), inputs)


def cases(millions: int) -> Iterator[Case]:
    for family in (_softmaxes, _norms, _losses, _selections, _experts):
        yield from family(millions)


def _softmaxes(n: int) -> Iterator[Case]:
    yield _case("softmax", jax.nn.softmax, normal(256 * n, 4096))
    yield _case("log_softmax", jax.nn.log_softmax, normal(32 * n, 32768))
    causal = functools.partial(jaxfused.masked_softmax, is_causal=True)
    yield Case("masked_softmax", causal, plain.causal_softmax, (normal(n, 1024, 1024),))


def _norms(n: int) -> Iterator[Case]:
    x, residual = normal(256 * n, 4096), normal(256 * n, 4096, seed=1)
    scale, bias = normal(4096, seed=2), normal(4096, seed=3)
    yield _case("rms_norm", plain.rms_norm, x, scale)
    yield _case("add_rms_norm", plain.add_rms_norm, x, residual, scale)
    yield _case("layer_norm", plain.layer_norm, x, scale, bias)
    yield _case("add_layer_norm", plain.add_layer_norm, x, residual, scale, bias)

    queries, scale = normal(256 * n, 32, 128), normal(128, seed=1)
    cos, sin = normal(256 * n, 1, 64, seed=2), normal(256 * n, 1, 64, seed=3)
    yield _case("rms_norm_rope", plain.rms_norm_rope, queries, scale, cos, sin)


def _losses(n: int) -> Iterator[Case]:
    logits, labels = normal(32 * n, 32768), integers(32 * n, below=32768)
    cross_entropy = jaxfused.softmax_cross_entropy_with_integer_labels
    yield Case("cross_entropy", cross_entropy, plain.cross_entropy, (logits, labels))
    yield _case("log_probs", plain.log_probs, logits, labels, temperature=0.7)
    teacher_logits = normal(32 * n, 32768, seed=1)
    yield _case("distillation_loss", plain.distillation_loss, logits, teacher_logits, beta=0.5)

    x, kernel = normal(256 * n, 64), normal(64, 4096, seed=1) / 8
    labels = integers(256 * n, below=4096)
    yield _case("linear_cross_entropy", plain.linear_cross_entropy, x, kernel, labels)
    yield _case("linear_log_probs", plain.linear_log_probs, x, kernel, labels, temperature=0.7)
    teacher = normal(256 * n, 128, seed=2), normal(128, 4096, seed=3) / 8
    yield _case("linear_distillation_loss", plain.linear_distillation_loss, x, kernel, *teacher)


def _selections(n: int) -> Iterator[Case]:
    logits = untied(2 * n, 131072)
    yield _case("top_k", lax.top_k, logits, k=50)
    # The best 50 logits are nearly equal, so these two options together keep only the best one,
    # which neither would do alone. The token then does not depend on the random numbers.
    key = np.zeros(2, np.uint32)
    fused = functools.partial(jaxfused.sample, top_k=50, top_p=0.01, return_log_prob=True)
    yield Case(
        "sample", fused, functools.partial(plain.sample, top_k=50, top_p=0.01), (key, logits)
    )

    yield _case("top_k_routing", plain.top_k_routing, untied(512 * n, 256), k=8)
    indices = integers(512 * n, 8, below=256)
    yield _case("routing_bitmatrix", plain.routing_bitmatrix, indices, num_experts=256)
    yield _case("dispatch_plan", plain.dispatch_plan, indices, num_experts=256)


def _experts(n: int) -> Iterator[Case]:
    plan = random_plan(1024 * n, experts=16)
    yield _case("dispatch", plain.dispatch, normal(256 * n, 1024), plan)
    yield _case("combine", plain.combine, normal(1024 * n, 1024), normal(256 * n, 4), plan)

    sizes = np.array([3, 0, 1, 4, 2, 1, 5, 0], np.int32) * 31 * n
    lhs, rhs = normal(512 * n, 128), normal(8, 128, 256, seed=1)
    yield _case("ragged_dot", lax.ragged_dot, lhs, rhs, sizes)

    x, weights, indices = normal(256 * n, 128), normal(256 * n, 2), integers(256 * n, 2, below=8)
    gate, up, down = (normal(8, 128, 128, seed=seed) / 11 for seed in (1, 2, 3))
    yield _case("mixture_of_experts", plain.mixture_of_experts, x, weights, indices, gate, up, down)
