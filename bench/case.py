"""What a benchmark case is: an op, its operands and the bytes that it must move.

Nothing here imports a framework, because JAX's and PyTorch's processes both read it.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

Shape = tuple[int, ...]

ITEM_BYTES = {"bool": 1, "bfloat16": 2, "float16": 2, "float32": 4, "int32": 4}

# Full-size reads and writes, forward and backward.
PASSES = {
    "softmax": (2, 3),
    "log_softmax": (2, 3),
    "rms_norm": (2, 3),
    "add_rms_norm": (4, 4),
    "cross_entropy": (1, 2),
    "top_k_routing": (1, 1),
    "top_k": (1, 1),
    "dispatch_plan": (3, 0),
}


@dataclasses.dataclass(frozen=True)
class Operand:
    """A random array. Floats are normal, masks are 80% true, integers are below `high`."""

    shape: Shape
    dtype: str
    differentiated: bool = False
    mean: float = 0.0
    deviation: float = 1.0
    high: int = 0

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    def on_host(self, seed: int) -> np.ndarray:
        """Values for this operand. Floats are float32, and still to be rounded to `dtype`."""
        rng = np.random.default_rng(seed)
        if self.dtype == "int32":
            return rng.integers(self.high, size=self.shape, dtype=np.int32)
        if self.dtype == "bool":
            mask = rng.random(self.shape, np.float32) < 0.8
            mask[..., 0] = True  # The peers give NaN for a row with nothing visible.
            return mask
        noise = rng.standard_normal(self.shape, np.float32)
        return np.asarray(self.mean + self.deviation * noise, np.float32)


@dataclasses.dataclass(frozen=True)
class Target:
    """`measure` reaches `value` in `direction`. A speedup is over the provider `against`."""

    direction: str
    measure: Literal["ceiling", "speedup", "launches", "temporary", "compile"]
    value: float
    against: str = "xla"


@dataclasses.dataclass(frozen=True)
class Case:
    """One call of an op.

    Attributes:
        options: The op's static keywords.
        extras: Its optional array keywords. A size of -1 is the main operand's on that axis.
        peers: Whether PyTorch, Liger and tokamax run it too.
        triton: Whether the `triton` back end runs it too.
        cold: Whether it is compiled first and by itself, to time the compiler.
    """

    op: str
    shape: Shape
    dtype: str = "bfloat16"
    label: str = ""
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    extras: Mapping[str, Operand] = dataclasses.field(default_factory=dict)
    targets: tuple[Target, ...] = ()
    peers: bool = False
    triton: bool = False
    cold: bool = False

    @property
    def name(self) -> str:
        dtype = "" if self.dtype == "bfloat16" else self.dtype
        words = (self.op, "x".join(map(str, self.shape)), dtype, self.label)
        return " ".join(word for word in words if word)

    @property
    def axis(self) -> int:
        return self.options.get("axis", -1)

    @property
    def directions(self) -> tuple[str, ...]:
        return ("forward",) if self.op in ("top_k", "dispatch_plan") else ("forward", "train")

    @property
    def operands(self) -> dict[str, Operand]:
        """Every array argument by keyword, the main one first as `x`."""
        if self.op == "dispatch_plan":
            return {"x": Operand(self.shape, self.dtype, high=self.options["num_experts"])}
        operands = {"x": Operand(self.shape, self.dtype, differentiated=True)}
        if self.op == "add_rms_norm":
            # Its gradient is the very array that x gets. Returning it twice would time a copy.
            operands["residual"] = Operand(self.shape, self.dtype)
        if self.op.endswith("rms_norm"):
            width = self.shape[self.axis]
            operands["scale"] = Operand((width,), self.dtype, True, mean=1.0, deviation=0.1)
        if self.op == "cross_entropy":
            operands["labels"] = Operand(self.shape[:-1], "int32", high=self.shape[-1])
        for name, extra in self.extras.items():
            shape = (self.shape[i] if size == -1 else size for i, size in enumerate(extra.shape))
            operands[name] = dataclasses.replace(extra, shape=tuple(shape))
        return operands

    @property
    def cotangents(self) -> tuple[Operand, ...]:
        """One for each float output. Those come before any integer output."""
        if "train" not in self.directions:
            return ()
        if self.op == "cross_entropy":
            return (Operand(self.shape[:-1], "float32"),)
        if self.op == "top_k_routing":
            return (Operand((*self.shape[:-1], self.options["k"]), self.dtype),)
        return (Operand(self.shape, self.dtype),) * (2 if self.op == "add_rms_norm" else 1)

    def floor_bytes(self, direction: str) -> float:
        """The fewest bytes that any implementation moves. Vectors of one row are left out."""
        operands = self.operands
        if self.op == "masked_softmax":
            forward, backward = self._masked_bytes()
        else:
            forward, backward = (passes * operands["x"].nbytes for passes in PASSES[self.op])
        if "where" in operands:
            forward += operands["where"].nbytes
        return forward if direction == "forward" else forward + backward

    def _masked_bytes(self) -> tuple[float, float]:
        operands = self.operands
        size = operands["x"].nbytes
        bias, mask = (operands[name].nbytes if name in operands else 0 for name in ("bias", "mask"))
        visible = self._visible_share()
        forward = visible * (size + bias + mask) + size
        backward = 2 * visible * size + size + bias
        if "softcap" in self.options or "scale" in operands:
            # These gradients need the logits. Reading those instead of the weights costs nothing
            # more, except that recomputing the weights takes the bias and the mask too.
            backward += visible * (bias + mask)
        return forward, backward

    def _visible_share(self) -> float:
        """The share of entries that causality and the window leave, which alone need loading."""
        queries, keys = self.shape[-2:]
        left, right = self.options.get("local_window_size", (queries, keys))
        if self.options.get("is_causal"):
            right = 0
        query = np.arange(queries)
        counts = np.minimum(query + right, keys - 1) - np.maximum(query - left, 0) + 1
        return float(counts.clip(min=0).mean() / keys)

    def shrunk(self, elements: int) -> "Case":
        """The same rows, but fewer of them, down to about `elements` in all."""
        shape = list(self.shape)
        for axis in range(len(shape)):
            if axis != self.axis % len(shape):
                shape[axis] = min(shape[axis], max(1, shape[axis] * elements // math.prod(shape)))
        return dataclasses.replace(self, shape=tuple(shape))
