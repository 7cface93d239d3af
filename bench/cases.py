"""Every op's record, and the cases that the benchmark runs on a GPU and on a CPU."""

import dataclasses
import functools
from collections.abc import Iterator

from bench.case import Case, Target
from bench.ops import (
    cross_entropy,
    distillation,
    expert_parts,
    expert_share,
    experts,
    layer_norm,
    log_probs,
    loss_head,
    masked_softmax,
    models,
    rms_norm,
    rms_norm_rope,
    routing,
    sampling,
    softmax,
    split_cross_entropy,
    top_k,
)
from bench.providers import PEERS

OPS = (
    *(softmax.SOFTMAX, softmax.LOG_SOFTMAX, masked_softmax.MASKED_SOFTMAX),
    *(rms_norm.RMS_NORM, rms_norm.ADD_RMS_NORM, layer_norm.LAYER_NORM, layer_norm.ADD_LAYER_NORM),
    rms_norm_rope.RMS_NORM_ROPE,
    *(cross_entropy.CROSS_ENTROPY, split_cross_entropy.SPLIT_CROSS_ENTROPY, log_probs.LOG_PROBS),
    distillation.DISTILLATION_LOSS,
    *(routing.TOP_K_ROUTING, routing.DISPATCH_PLAN, top_k.TOP_K, sampling.SAMPLE),
    *(loss_head.LINEAR_CROSS_ENTROPY, loss_head.LINEAR_LOG_PROBS),
    distillation.LINEAR_DISTILLATION_LOSS,
    *(experts.LAYER, expert_parts.RAGGED_DOT, expert_parts.DISPATCH, expert_parts.COMBINE),
    expert_share.EXPERT_SHARE,
    *(models.TRAINING, models.DECODING),
)


def _row_providers(case: Case) -> Iterator[str]:
    yield from ("jaxfused", "xla", "pallas_triton")
    if case.triton:
        yield "triton"
    if any(target.against == "argmax" for target in case.targets):
        yield "argmax"
    for peer in PEERS if case.peers else ():
        has_the_op = peer.removesuffix(".compile") in case.op.expressions
        if has_the_op and not (peer == "liger" and case.extras):  # Liger takes no optional arrays.
            yield peer


def _row_targets(case: Case) -> Iterator[Target]:
    yield from case.targets
    for direction in case.directions:
        # Beside a smaller input, the allocator's padding would count as a temporary.
        if case.operands["x"].nbytes >= 2**20:
            yield Target(direction, "temporary", 1)
        if case.cold:
            yield Target(direction, "compile", 3)
        if case.triton:
            yield Target(direction, "speedup", 1 / 1.05, "pallas_triton", provider="triton")


def _on_a_gpu(case: Case) -> Case:
    if case.op.suite != "rows":
        return case
    providers, targets = tuple(_row_providers(case)), tuple(_row_targets(case))
    return dataclasses.replace(case, providers=providers, targets=targets)


def _on_a_cpu(case: Case) -> Case:
    """A row op must match plain JAX, give or take noise. Other cases only show that they run."""
    directions = case.directions if case.op.suite == "rows" else ()
    targets = tuple(Target(direction, "speedup", 0.8, "xla") for direction in directions)
    return dataclasses.replace(case.op.shrink(case), targets=targets, skipped={}, cold=False)


@functools.cache
def cases_on(platform: str) -> dict[str, Case]:
    """The cases by name. A GPU's targets are for an H100."""
    cases = [_on_a_gpu(case) for op in OPS for case in op.cases(op)]
    return {case.name: case for case in (cases if platform == "gpu" else map(_on_a_cpu, cases))}
