"""What a benchmark case is: one call of an op, with its operands and its targets.

Nothing here imports a framework, because JAX's and PyTorch's processes both read it.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

if TYPE_CHECKING:
    from bench.ops.record import Op

Shape = tuple[int, ...]

ITEM_BYTES = {"bool": 1, "bfloat16": 2, "float16": 2, "float32": 4, "int32": 4, "uint32": 4}

# Five times an H100's L2 cache, so that every pass goes to memory.
GPU_BYTES = 2**28

# The flags of the main cases, on which every provider runs.
MAIN: dict[str, Any] = dict(peers=True, triton=True)


@dataclasses.dataclass(frozen=True)
class Operand:
    """A random array. Floats are normal, masks are 80% true, integers `mean` + [0, `high`)."""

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
        if "int" in self.dtype:
            return int(self.mean) + rng.integers(self.high, size=self.shape, dtype=self.dtype)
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


def ceiling(forward: float, train: float) -> tuple[Target, ...]:
    return Target("forward", "ceiling", forward), Target("train", "ceiling", train)


def speedup(forward: float, train: float, against: str = "xla") -> tuple[Target, ...]:
    return Target("forward", "speedup", forward, against), Target(
        "train", "speedup", train, against
    )


TIES_XLA = speedup(1 / 1.03, 1 / 1.03)
NEVER_SLOWER = speedup(1, 1)
BEATS_PEERS = speedup(1, 1, "best peer")


@dataclasses.dataclass(frozen=True)
class Case:
    """One call of an op.

    Attributes:
        options: The op's static keywords.
        extras: Its optional array keywords. A size of -1 is the main operand's on that axis.
        peers: Whether the other libraries that have the op run it too.
        triton: Whether the `triton` back end runs it too.
        cold: Whether it is compiled first and by itself, to time the compiler.
    """

    op: "Op"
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
        words = (self.op.name, "x".join(map(str, self.shape)), dtype, self.label)
        return " ".join(word for word in words if word)

    @property
    def axis(self) -> int:
        return self.options.get("axis", -1)

    @property
    def directions(self) -> tuple[str, ...]:
        return self.op.directions

    @property
    def memory_bound(self) -> bool:
        """Whether the ceiling is its yardstick. Small inputs and selections have XLA for theirs."""
        return any(target.measure == "ceiling" for target in self.targets)

    @property
    def operands(self) -> dict[str, Operand]:
        """Every array argument by keyword, the main one first as `x`."""
        operands = self.op.operands(self)
        for name, extra in self.extras.items():
            shape = (self.shape[i] if size == -1 else size for i, size in enumerate(extra.shape))
            operands[name] = dataclasses.replace(extra, shape=tuple(shape))
        return operands

    @property
    def cotangents(self) -> tuple[Operand, ...]:
        return self.op.cotangents(self) if self.op.cotangents else ()

    def floor_bytes(self, direction: str) -> float:
        """The fewest bytes that any implementation moves. Vectors of one row are left out."""
        forward, backward = self.op.floor_bytes(self)
        return forward if direction == "forward" else forward + backward

    def shrunk(self, elements: int) -> "Case":
        """The same rows, but fewer of them, down to about `elements` in all."""
        shape = list(self.shape)
        for axis in range(len(shape)):
            if axis != self.axis % len(shape):
                shape[axis] = min(shape[axis], max(1, shape[axis] * elements // math.prod(shape)))
        return dataclasses.replace(self, shape=tuple(shape))


def rows_of(width: int, item_bytes: int = 2) -> Shape:
    return GPU_BYTES // item_bytes // width, width


def middle_axes(op: "Op") -> Iterator[Case]:
    for shape in ((64, 512, 4096), (32, 64, 256, 256)):
        yield Case(op, shape, label="axis 1", options=dict(axis=1), targets=ceiling(0.85, 0.85))
