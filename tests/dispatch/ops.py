"""The table of ops that every transformation, mesh and fallback is tested against.

It has an entry for each record in `tests/ops/calls.py`, and more for some ops' options.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfused
from tests.dispatch import plain
from tests.ops.calls import RECORDS
from tests.ops.harness import is_float, split
from tests.support import normal

# Operands and results are described by one letter an axis: batch, query, the axis that the op
# reduces, half of that, chosen experts, an axis that broadcasts, and one of any size.
SIZES = {"b": 8, "q": 10, "k": 12, "h": 6, "c": 3, "1": 1}
# The ops on matrices add features, experts, the middle of an expert, and pairs in a plan.
MATRIX_SIZES = {"f": 5, "e": 4, "m": 14, "r": SIZES["q"] * SIZES["c"]}
NUM_EXPERTS = 64


def mask(shape, seed):
    return normal(shape, seed=seed) > -0.7


def labels(shape, seed):
    return np.random.default_rng(seed).integers(SIZES["k"], size=shape, dtype=np.int32)


def experts(shape, seed):
    ranking = normal((*shape[:-1], NUM_EXPERTS), seed=seed).argsort()
    return ranking[..., : shape[-1]].astype(np.int32)


@dataclasses.dataclass(frozen=True, eq=False)
class Op:
    id: str
    name: str | None  # as `explain` reports it; None for an op without a kernel
    fused: Callable
    plain: Callable
    operands: tuple  # the axes of each, paired with its maker unless it is normal float32
    results: tuple[str, ...] = ("bqk",)

    @property
    def axes(self):
        return [operand if isinstance(operand, str) else operand[0] for operand in self.operands]

    @property
    def differentiable(self):
        """The positions of the float operands."""
        return [i for i, operand in enumerate(self.operands) if isinstance(operand, str)]

    @property
    def directions(self):
        """What `explain` lists for a call and its gradient."""
        if self.name is None:
            return []
        return [self.name, f"{self.name}_backward"] if self.differentiable else [self.name]

    def inputs(self, seed=0, **sizes):
        sizes = SIZES | MATRIX_SIZES | sizes
        makers = [normal if isinstance(operand, str) else operand[1] for operand in self.operands]
        return [
            make(tuple(sizes[letter] for letter in axes), seed=10 * seed + position)
            for position, (axes, make) in enumerate(zip(self.axes, makers, strict=True))
        ]

    def call(self, implementation):
        """A new function each time, so that no test gets another's trace."""
        return lambda *inputs: self.fused(*inputs, implementation=implementation)


def _from_record(name, record):
    letters = {size: letter for letter, size in SIZES.items()}
    arrays, options = split(record.arguments(normal([SIZES[axis] for axis in "bqk"])))

    def positional(fn):
        return lambda *inputs, **how: fn(**dict(zip(arrays, inputs, strict=True)), **options, **how)

    def axes(array):
        return "".join(letters.get(size, "_") for size in array.shape)

    def operand(array):
        return (
            axes(array)
            if is_float(array)
            else (axes(array), mask if array.dtype == bool else labels)
        )

    fused, unfused = positional(record.function), positional(record.plain)
    results = jax.tree.leaves(jax.eval_shape(unfused, *arrays.values()))
    return Op(
        name, name, fused, unfused, tuple(map(operand, arrays.values())), tuple(map(axes, results))
    )


OPS = [
    *(_from_record(name, record) for name, record in RECORDS.items() if record.plain),
    Op(
        "softmax_where",
        "softmax",
        lambda x, where, **how: jaxfused.softmax(x, where=where, **how),
        lambda x, where: jax.nn.softmax(x, where=where),
        ("bqk", ("b1k", mask)),
    ),
    Op(
        "softmax_middle_axis",
        "softmax",
        functools.partial(jaxfused.softmax, axis=1),
        functools.partial(jax.nn.softmax, axis=1),
        ("bkq",),
        ("bkq",),
    ),
    Op(
        "masked_softmax_causal",
        "masked_softmax",
        lambda x, mask, bias, sinks, **how: jaxfused.masked_softmax(
            x, mask, bias=bias, scale=0.5, is_causal=True, sinks=sinks, **how
        ),
        plain.causal_attention_weights,
        ("bqk", ("b1k", mask), "qk", "q"),
    ),
    Op(
        "masked_softmax_softcap",
        "masked_softmax",
        lambda x, scale, **how: jaxfused.masked_softmax(x, scale=scale, softcap=2.0, **how),
        lambda x, scale: jax.nn.softmax(2.0 * jnp.tanh(x * scale / 2.0)),
        ("bqk", ""),
    ),
    Op(
        "log_probs_tempered",
        "log_probs",
        lambda x, labels, t, **how: jaxfused.log_probs(x, labels, temperature=1 + t * t, **how),
        lambda x, labels, t: plain.log_probs(x, labels, 1 + t * t),
        ("bqk", ("bq", labels), "q"),
        ("bq", "bq", "bq"),
    ),
    *(
        Op(
            f"distillation_{kind}",
            "distillation_loss",
            functools.partial(jaxfused.distillation_loss, beta=beta, temperature=2.0),
            functools.partial(plain.distillation_loss, beta=beta, temperature=2.0),
            ("bqk", teacher),
            ("bq",),
        )
        for kind, beta, teacher in [("reverse", 1.0, "qk"), ("mixed", 0.3, "bqk")]
    ),
    Op(
        "routing_grouped",
        "top_k_routing",
        lambda logits, bias, **how: jaxfused.top_k_routing(
            logits,
            3,
            score="sigmoid",
            selection_bias=bias,
            num_groups=4,
            top_groups=2,
            scale=2.5,
            **how,
        ),
        plain.grouped_routing,
        ("bqk", "k"),
        ("bqc", "bqc"),
    ),
    Op(
        "routing_unnormalised",
        "top_k_routing",
        functools.partial(jaxfused.top_k_routing, k=3, renormalize=False),
        lambda logits: jax.lax.top_k(jax.nn.softmax(logits), 3),
        ("bqk",),
        ("bqc", "bqc"),
    ),
    Op(
        "dispatch_plan",
        "dispatch_plan",
        functools.partial(jaxfused.dispatch_plan, num_experts=NUM_EXPERTS),
        functools.partial(plain.dispatch_plan, num_experts=NUM_EXPERTS),
        (("bqc", experts),),
        ("_", "_", "_"),
    ),
    Op(
        "routing_bitmatrix",
        None,
        lambda indices, implementation: jaxfused.routing_bitmatrix(indices, NUM_EXPERTS),
        functools.partial(plain.routing_bitmatrix, num_experts=NUM_EXPERTS),
        (("bqc", experts),),
        ("bq_",),
    ),
]

BY_ID = {op.id: op for op in OPS}
WITH_KERNEL = [op for op in OPS if op.name]
DIFFERENTIABLE = [op for op in OPS if op.differentiable]
ROW_WISE = [op for op in OPS if all("b" in axes for axes in op.results)]
# One entry for each function, for what does not depend on the function's options.
FUNCTIONS = list({op.name: op for op in reversed(WITH_KERNEL)}.values())[::-1]
DIFFERENTIABLE_FUNCTIONS = [op for op in FUNCTIONS if op.differentiable]


# Between them, these have an offset for each shard's rows, a gradient that is summed over rows,
# integer results, an integer operand, a forward pass that makes the gradients, and many steps.
TYPICAL = (
    "masked_softmax_causal",
    "rms_norm",
    "top_k_routing",
    "cross_entropy",
    "linear_cross_entropy",
    "mixture_of_experts",
)


def for_each(ops):
    return pytest.mark.parametrize("op", ops, ids=lambda op: op.id)


def unless_typical(op):
    """The marks that leave an op's case of a test to `--exhaustive`, unless the op is typical."""
    return () if op.id in TYPICAL else pytest.mark.exhaustive


def for_typical(ops):
    """Like `for_each`, for a test of code that all ops share."""
    cases = [pytest.param(op, id=op.id, marks=unless_typical(op)) for op in ops]
    return pytest.mark.parametrize("op", cases)
