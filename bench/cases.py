"""The cases that the benchmark runs, each with its targets on an H100."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from bench.case import Case, Operand, Shape, Target

# Five times an H100's L2 cache, so that every pass goes to memory.
GPU_BYTES = 2**28
CPU_ELEMENTS = 2**19

# The flags of the main cases, on which every provider runs.
MAIN: dict[str, Any] = dict(peers=True, triton=True)

# Experts and options.
ROUTERS: dict[str, tuple[int, dict[str, Any]]] = {
    "Mixtral": (8, dict(k=2)),
    "gpt-oss": (128, dict(k=4)),
    "Qwen3": (128, dict(k=8)),
    "Qwen3.5": (512, dict(k=10)),
    "Llama-4": (16, dict(k=1, score="sigmoid", renormalize=False)),
    "DeepSeek-V2": (160, dict(k=6, renormalize=False)),
    "DeepSeek-V3": (256, dict(k=8, score="sigmoid", num_groups=8, top_groups=4, scale=2.5)),
    "Kimi-K2": (384, dict(k=8, score="sigmoid", scale=2.827)),
}
BIASED_ROUTERS = ("DeepSeek-V3", "Kimi-K2")


def ceiling(forward: float, train: float) -> tuple[Target, ...]:
    return Target("forward", "ceiling", forward), Target("train", "ceiling", train)


def speedup(forward: float, train: float, against: str = "xla") -> tuple[Target, ...]:
    return Target("forward", "speedup", forward, against), Target(
        "train", "speedup", train, against
    )


TIES_XLA = speedup(1 / 1.03, 1 / 1.03)
NEVER_SLOWER = speedup(1, 1)
BEATS_PEERS = speedup(1, 1, "best peer")


def rows_of(width: int, item_bytes: int = 2) -> Shape:
    return GPU_BYTES // item_bytes // width, width


def _softmax() -> Iterator[Case]:
    narrow = ceiling(0.95, 0.95)
    for width in (128, 1000, 4096, 8192):
        yield Case("softmax", rows_of(width), targets=narrow, cold=width == 4096, **MAIN)
    yield Case("softmax", rows_of(1024, 4), "float32", targets=narrow, **MAIN)
    yield Case("softmax", rows_of(16384), targets=narrow)
    yield Case("softmax", rows_of(2560), "float16", targets=narrow)
    for width in (1000, 4096, 16384):
        yield Case("log_softmax", rows_of(width), targets=narrow, triton=width == 4096)
    for width in (49, 257, 1025):
        yield Case("softmax", rows_of(width), targets=ceiling(0.75, 0.75))
    yield Case("log_softmax", rows_of(257), targets=ceiling(0.75, 0.75))
    for width in (2, 3, 8, 16):
        yield Case("softmax", rows_of(width), targets=TIES_XLA)
    for shape in ((8, 1024), (512, 4096), (32, 12, 197, 197)):
        yield Case("softmax", shape, targets=TIES_XLA)


def _wide_softmax() -> Iterator[Case]:
    even, odd = ceiling(0.88, 0.8) + BEATS_PEERS, ceiling(0.65, 0.65) + BEATS_PEERS
    for width in (32768, 131072, 262144):
        yield Case("softmax", rows_of(width), targets=even, cold=width == 262144, **MAIN)
    yield Case("softmax", rows_of(32768, 4), "float32", targets=even, **MAIN)
    yield Case("softmax", rows_of(50257), targets=odd, **MAIN)
    for width in (16385, 200019):
        yield Case("softmax", rows_of(width), targets=odd, peers=True)
    for width in (32000, 128256, 151936):
        yield Case("softmax", rows_of(width), targets=even, peers=True)
    for width in (32000, 151936):
        yield Case("log_softmax", rows_of(width), targets=even, peers=True, cold=width == 151936)
    yield Case("log_softmax", rows_of(50257), targets=odd, peers=True)
    for batch in (1, 8, 32):
        yield Case("softmax", (batch, 151936), targets=NEVER_SLOWER)
    yield Case("softmax", (8, 50257), "float32", targets=NEVER_SLOWER)
    yield Case("log_softmax", (8, 128256), "float32", targets=NEVER_SLOWER)


def _middle_axes() -> Iterator[Case]:
    for op in ("softmax", "log_softmax", "rms_norm"):
        for shape in ((64, 512, 4096), (32, 64, 256, 256)):
            yield Case(op, shape, label="axis 1", options=dict(axis=1), targets=ceiling(0.85, 0.85))


def _masked_softmax() -> Iterator[Case]:
    scores = (2, 16, 2048, 2048)
    mask = Operand((-1, 1, -1, -1), "bool")
    padding = Operand((-1, 1, 1, -1), "bool")
    bias = Operand((1, -1, -1, -1), "bfloat16", differentiated=True)
    sinks = Operand((1, -1, 1), "float32", differentiated=True)
    scale = Operand((), "float32", differentiated=True, mean=0.5, deviation=0.0)
    causal = dict(is_causal=True)
    window = dict(is_causal=True, local_window_size=(511, 0))

    plain = ceiling(0.93, 0.93)
    where = dict(where=mask)
    yield Case("softmax", (8, 16, 1024, 1024), label="where", extras=where, targets=plain, **MAIN)
    yield Case("masked_softmax", scores, label="causal", options=causal, targets=plain, **MAIN)
    yield Case("masked_softmax", scores, label="padding", extras=dict(mask=padding), targets=plain)

    combinations: dict[str, tuple[dict[str, Any], dict[str, Operand]]] = {
        "causal mask": (dict(causal, scale=0.125), dict(mask=mask)),
        "bias": ({}, dict(bias=bias)),
        "causal bias": (causal, dict(bias=bias)),
        "softcap": (dict(softcap=2.0), {}),
        "causal softcap": (dict(causal, softcap=2.0), {}),
        "causal sinks": (causal, dict(sinks=sinks)),
        "causal traced scale": (causal, dict(scale=scale)),
        "window": (dict(local_window_size=(256, 256)), {}),
        "causal window sinks": (window, dict(sinks=sinks)),
        "every option": (
            dict(window, softcap=2.0),
            dict(bias=bias, sinks=sinks, scale=scale, mask=padding),
        ),
    }
    for label, (options, extras) in combinations.items():
        yield Case(
            "masked_softmax",
            scores,
            label=label,
            options=options,
            extras=extras,
            targets=ceiling(0.9, 0.9),
            cold=label == "every option",
        )
    decoding = (32, 16, 1, 4096)
    yield Case("masked_softmax", decoding, extras=dict(mask=padding), targets=TIES_XLA)


def _rms_norm() -> Iterator[Case]:
    for width in (128, 768, 2880, 4096, 7168, 16384):
        targets = ceiling(0.95, 0.9 if width <= 8192 else 0.85)
        yield Case("rms_norm", rows_of(width), targets=targets, cold=width == 7168, **MAIN)
    yield Case("rms_norm", rows_of(5120), targets=ceiling(0.95, 0.9))
    yield Case("rms_norm", rows_of(2048, 4), "float32", targets=ceiling(0.95, 0.9))
    # Flax keeps its parameters in float32, whatever the activations are.
    for width in (3584, 4096, 6144):
        scale = dict(scale=Operand((width,), "float32", True, mean=1.0, deviation=0.1))
        targets = ceiling(0.95, 0.9)
        yield Case("rms_norm", rows_of(width), label="float32 scale", extras=scale, targets=targets)
    for width in (12288, 32768):
        yield Case("rms_norm", rows_of(width), targets=ceiling(0.95, 0.85))
    yield Case("rms_norm", rows_of(1025), targets=ceiling(0.75, 0.75))
    for shape in ((1, 4096), (32, 4096), (2048, 1024)):
        yield Case("rms_norm", shape, targets=TIES_XLA)
    yield Case("add_rms_norm", rows_of(4096), targets=ceiling(0.95, 0.9), cold=True, **MAIN)
    yield Case("add_rms_norm", rows_of(2880), targets=ceiling(0.95, 0.9))
    yield Case("add_rms_norm", (32, 4096), targets=TIES_XLA)


def _router(name: str, tokens: int, dtype: str, targets: tuple[Target, ...], **flags: Any) -> Case:
    experts, options = ROUTERS[name]
    bias = Operand((experts,), "float32", deviation=0.05)
    extras = dict(selection_bias=bias) if name in BIASED_ROUTERS else {}
    if options["k"] <= 2:
        targets += speedup(1, 1, "argmax")
    return Case("top_k_routing", (tokens, experts), dtype, name, options, extras, targets, **flags)


def _routing() -> Iterator[Case]:
    one_launch = (Target("forward", "launches", 1),)
    top_8: dict[str, Any] = dict(dtype="float32", label="k=8", options=dict(k=8))
    yield Case("top_k_routing", (16384, 256), targets=speedup(9, 6), **top_8, **MAIN)
    for name in ROUTERS:
        flags = MAIN if name in ("Mixtral", "gpt-oss", "Qwen3.5") else {}
        yield _router(name, 16384, "float32", speedup(10, 7), cold=name == "DeepSeek-V3", **flags)
        yield _router(name, 16384, "bfloat16", speedup(10, 7))
    for tokens in (1, 64):
        flags = MAIN if tokens == 64 else {}
        targets = one_launch + speedup(3, 1)
        yield Case("top_k_routing", (tokens, 256), targets=targets, **top_8, **flags)
        yield _router("DeepSeek-V3", tokens, "float32", targets)
        yield _router("Mixtral", tokens, "bfloat16", one_launch + NEVER_SLOWER)
    yield Case(
        "dispatch_plan",
        (16384, 8),
        "int32",
        "256 experts",
        dict(num_experts=256),
        targets=(Target("forward", "speedup", 2),),
        cold=True,
    )


def _top_k() -> Iterator[Case]:
    for shape, dtype, k, factor in (
        ((64, 151936), "bfloat16", 50, 20),
        ((1, 151936), "bfloat16", 50, 3),
        ((8, 128256), "float32", 256, 1 / 1.03),
        ((4096, 1000), "float32", 5, 1 / 1.03),
    ):
        targets = (Target("forward", "speedup", factor),)
        yield Case("top_k", shape, dtype, f"k={k}", dict(k=k), targets=targets, cold=factor == 20)


def _cross_entropy() -> Iterator[Case]:
    targets = ceiling(0.9, 0.9) + BEATS_PEERS
    for width in (16385, 32000, 50257, 119944, 128256, 151936, 262144):
        yield Case(
            "cross_entropy", rows_of(width), targets=targets, peers=True, cold=width == 50257
        )
    yield Case("cross_entropy", rows_of(32000, 4), "float32", targets=ceiling(0.9, 0.9))
    for shape in ((8, 151936), (1024, 1000)):
        yield Case("cross_entropy", shape, targets=TIES_XLA)


def _shared_targets(case: Case) -> Iterator[Target]:
    for direction in case.directions:
        # Beside a smaller input, the allocator's padding would count as a temporary.
        if case.operands["x"].nbytes >= 2**20:
            yield Target(direction, "temporary", 1)
        if case.cold:
            yield Target(direction, "compile", 3)
        if case.triton:
            yield Target(direction, "speedup", 1 / 1.05, "pallas_triton")


def gpu_cases() -> list[Case]:
    families = (
        _softmax,
        _wide_softmax,
        _middle_axes,
        _masked_softmax,
        _rms_norm,
        _routing,
        _top_k,
        _cross_entropy,
    )
    return [
        dataclasses.replace(case, targets=(*case.targets, *_shared_targets(case)))
        for family in families
        for case in family()
    ]


def cpu_cases() -> list[Case]:
    """The same calls on fewer rows. The one target is plain JAX's time, give or take noise."""
    cases = {}
    for case in gpu_cases():
        targets = tuple(Target(direction, "speedup", 0.8) for direction in case.directions)
        small = case.shrunk(CPU_ELEMENTS)
        cases[small.name] = dataclasses.replace(small, targets=targets, cold=False)
    return list(cases.values())
