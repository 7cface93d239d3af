"""What is measured, against whom, and the targets. This imports no framework."""

import dataclasses
import functools
from typing import Literal

import numpy as np

from bench.products.arrays import Noise, scramble

BACK_ENDS = ("triton", "pallas_triton")
OURS = ("jaxfused", *BACK_ENDS)
PEERS = ("xla", "tokamax", "torch.compile", "liger", "cce")
# What each provider needs, in the order of measuring: a peer's crash comes after our results.
PROVIDERS = {
    "floor": "jax",
    "jaxfused": "jax",
    "xla": "optax",
    "triton": "jax_triton",
    "pallas_triton": "jax.experimental.pallas.triton",
    "tokamax": "tokamax",
    "torch.compile": "torch",
    "liger": "liger_kernel",
    "cce": "cut_cross_entropy",
}
IN_PYTORCH = ("torch.compile", "liger", "cce")
# On a GPU `lax.ragged_dot` makes a copy of the rows for each expert, and holds several at once.
LARGEST_EXPANDED_BYTES = 2**32


@dataclasses.dataclass(frozen=True)
class Target:
    """A bound on one figure of jaxfused's, which `tables.judge` computes.

    time: at most `value` times the time of `against`, a provider or another case's jaxfused.
    speedup: at least `value` times the speed of `against`, a provider or "best peer".
    memory, extra GiB: temporaries of at most `value` times, or `value` GiB over, `against`'s.
    """

    measure: Literal["time", "speedup", "memory", "extra GiB", "ms", "ceiling"]
    value: float
    against: str = ""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Case:
    op: str
    tokens: int
    features: int
    providers: tuple[str, ...]
    targets: tuple[Target, ...] = ()
    direction: str = "train"
    # Cases of one group share their processes.
    group: str
    # Under a millisecond, the time is that of the kernels and not of the wall clock.
    short: bool = False

    def floor_bytes(self, direction: str) -> int:
        """What must be read and written, or 0 where arithmetic is the bound."""
        return 0

    def why_not(self, provider: str) -> str | None:
        return None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Head(Case):
    classes: int
    tied: bool = False

    tolerance = 0.02

    @property
    def name(self) -> str:
        return f"{self.op} {self.tokens}x{self.features}x{self.classes}{' tied' * self.tied}"

    def floats(self) -> dict[str, Noise]:
        shape = (self.classes, self.features) if self.tied else (self.features, self.classes)
        x = Noise((self.tokens, self.features), 0)
        return {"x": x, "kernel": Noise(shape, 1, self.features**-0.5)}

    def integers(self) -> dict[str, np.ndarray]:
        return {"labels": scramble(np.arange(self.tokens, dtype=np.int32), 2) % self.classes}

    def cotangent(self) -> Noise:
        """For the three numbers a row. That of a loss is 1."""
        return Noise((self.tokens, 3), 9, dtype="float32")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Experts(Case):
    model: str
    hidden: int
    k: int
    experts: int
    # A quarter of each token's slots go to the first expert, whatever the router says.
    skewed: bool = False

    tolerance = 2**-4

    @property
    def name(self) -> str:
        shape = f"{self.tokens}x{self.features}x{self.hidden} {self.k} of {self.experts}"
        notes = " skewed" * self.skewed + " forward" * (self.direction == "forward")
        return f"{self.op} {self.model} {shape}{notes}"

    @property
    def rows(self) -> int:
        return self.tokens * self.k

    def floats(self) -> dict[str, Noise]:
        features, hidden = self.features, self.hidden
        x, rows = Noise((self.tokens, features), 0), Noise((self.rows, features), 0)
        up = Noise((self.experts, features, hidden), 1, features**-0.5)
        return {
            "mixture_of_experts": {
                "x": x,
                "router": Noise((features, self.experts), 2, features**-0.5),
                "gate": dataclasses.replace(up, seed=3),
                "up": up,
                "down": Noise((self.experts, hidden, features), 4, hidden**-0.5),
            },
            "ragged_dot": {"lhs": rows, "rhs": up},
            "dispatch": {"x": x},
            "combine": {"rows": rows, "weights": Noise((self.tokens, self.k), 1, dtype="float32")},
        }[self.op]

    def integers(self) -> dict[str, np.ndarray]:
        """The plan of a random routing, for the ops that do not make their own."""
        if self.op == "mixture_of_experts":
            return {}
        scores = scramble(np.arange(self.tokens * self.experts, dtype=np.int32), 5)
        indices = scores.reshape(self.tokens, -1).argsort()[:, : self.k].ravel()
        order = indices.argsort(kind="stable")
        plan = {"group_sizes": np.bincount(indices, minlength=self.experts)}
        if self.op != "ragged_dot":
            plan |= {"order": order, "inverse_order": order.argsort()}
        return {name: array.astype(np.int32) for name, array in plan.items()}

    def cotangent(self) -> Noise:
        shapes = {"ragged_dot": (self.rows, self.hidden), "dispatch": (self.rows, self.features)}
        return Noise(shapes.get(self.op, (self.tokens, self.features)), 9)

    def floor_bytes(self, direction: str) -> int:
        if self.op == "mixture_of_experts" and direction == "forward":
            return 2 * 3 * self._chosen_experts * self.features * self.hidden
        # In arrays of the tokens' size. The gradient of `combine`'s weights reads the rows again.
        passes = {
            ("dispatch", "forward"): self.k + 1,
            ("dispatch", "train"): 2 * self.k + 2,
            ("combine", "forward"): self.k + 1,
            ("combine", "train"): 3 * self.k + 2,
        }
        return 2 * self.tokens * self.features * passes.get((self.op, direction), 0)

    @functools.cached_property
    def _chosen_experts(self) -> int:
        floats = self.floats()
        logits = floats["x"].on_host() @ floats["router"].on_host()
        return np.unique(logits.argsort()[:, -self.k :]).size

    def why_not(self, provider: str) -> str | None:
        expanded = 2 * self.rows * self.experts * max(self.features, self.hidden)
        multiplies = self.op in ("mixture_of_experts", "ragged_dot")
        if provider == "xla" and multiplies and expanded > LARGEST_EXPANDED_BYTES:
            return f"lax.ragged_dot expands its rows to arrays of {expanded / 2**30:.0f} GiB each"
        return None


AnyCase = Head | Experts


def _heads(full_size: bool) -> list[Head]:
    def head(op: str, *shape: int, **fields: object) -> Head:
        tokens, features, classes = shape
        if not full_size:
            tokens, features, classes = tokens // 256, features // 32, classes // 512
        sizes = dict(tokens=tokens, features=features, classes=classes)
        return Head(op=op, group="head", **sizes, **fields)

    qwen3, llama, gpt2 = (16_384, 1024, 151_936), (8192, 4096, 128_256), (16_384, 768, 50_257)
    quarter, most, as_much = (Target("memory", share, "xla") for share in (0.25, 0.6, 1))
    near_floor = Target("time", 1.15, "floor")
    plain = ("floor", "jaxfused", "xla")
    every = (*plain, *IN_PYTORCH)
    ahead = Target("speedup", 1, "best peer")

    loss = functools.partial(head, "linear_cross_entropy")
    first = loss(*qwen3, providers=(*every, *BACK_ENDS), targets=(near_floor, quarter, ahead))
    in_proportion = Target("time", 8 * 1.05, first.name), Target("extra GiB", 1, first.name)
    log_probs = functools.partial(head, "linear_log_probs")
    return [
        first,
        loss(*qwen3, tied=True, providers=plain, targets=(near_floor, quarter)),
        loss(*llama, providers=every, targets=(Target("time", 1.05, "floor"), most, ahead)),
        loss(*gpt2, providers=every, targets=(Target("speedup", 2.2, "xla"), as_much, ahead)),
        loss(8 * qwen3[0], *qwen3[1:], providers=("jaxfused",), targets=in_proportion),
        log_probs(*qwen3, providers=(*plain, "torch.compile"), targets=(near_floor, quarter)),
        log_probs(*llama, providers=plain, targets=(near_floor, most)),
        log_probs(*gpt2, providers=plain, targets=(near_floor, as_much)),
    ]


# Features, hidden, k and experts.
MODELS = {
    "Qwen3-30B-A3B": (2048, 768, 8, 128),
    "Mixtral": (4096, 14_336, 2, 8),
    "OLMoE": (2048, 1024, 8, 64),
    "gpt-oss-20b": (2880, 2880, 4, 32),
    "DeepSeek-V2-Lite": (2048, 1408, 6, 64),
}


def _experts(full_size: bool) -> list[Experts]:
    def case(op: str, model: str, *targets: Target, tokens: int = 8192, **fields: object):
        features, hidden, k, experts = MODELS[model]
        if not full_size:
            tokens, features, hidden = min(tokens, 64), features // 512 * 8, hidden // 512 * 8
        sizes = dict(tokens=tokens, features=features, hidden=hidden, k=k, experts=experts)
        return Experts(op=op, model=model, targets=targets, **sizes, **({"group": model} | fields))

    qwen3, mixtral, *others = MODELS
    every = ("floor", "jaxfused", "xla", "tokamax", "torch.compile")
    layer = functools.partial(case, "mixture_of_experts", providers=every)
    beat_tokamax = Target("speedup", 2, "tokamax"), Target("memory", 0.5, "tokamax")
    even = layer(qwen3, Target("ms", 4.4), *beat_tokamax, providers=(*every, *BACK_ENDS))
    as_even = Target("time", 1.15, even.name)
    cases = [
        even,
        layer(qwen3, as_even, skewed=True, providers=("jaxfused", "tokamax"), group="skewed"),
        layer(mixtral, Target("time", 1.2, "floor")),
        *(
            layer(m, Target("time", 1.3, "floor"), Target("speedup", 1, "best peer"))
            for m in others
        ),
    ]
    # "Level" allows for the few percent by which one run differs from the next.
    level = Target("speedup", 1, "tokamax"), Target("time", 1.05, "torch.compile")
    for op, targets, providers in (
        ("ragged_dot", level, (*every, *BACK_ENDS)),
        ("dispatch", [Target("ceiling", 0.9)], (*OURS, "xla")),
        ("combine", [Target("ceiling", 0.9)], (*OURS, "xla")),
    ):
        fields = dict(providers=providers, short=True, group=op)
        cases += [case(op, qwen3, *targets, direction=d, **fields) for d in ("forward", "train")]
    fields = dict(providers=every[1:-1], direction="forward", short=True, group="decoding")
    return cases + [layer(qwen3, Target("ceiling", 0.8), tokens=n, **fields) for n in (1, 8, 64)]


def cases_on(platform: str) -> list[AnyCase]:
    """A CPU's are tiny, and only show that the benchmark works."""
    return [*_heads(platform == "gpu"), *_experts(platform == "gpu")]
