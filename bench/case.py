"""What the benchmark times: an `Op` has `Case`s, and a `Job` is one provider's run of a case.

Nothing here imports a framework, because JAX's and PyTorch's processes both read it.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal

import numpy as np

Shape = tuple[int, ...]
Suite = Literal["rows", "heads", "experts", "models"]

ITEM_BYTES = {"bool": 1, "bfloat16": 2, "float16": 2, "float32": 4, "int32": 4, "uint32": 4}
# This is five times an H100's L2 cache, so that every pass goes to memory.
GPU_BYTES = 2**28
CPU_ELEMENTS = 2**19


@dataclasses.dataclass(frozen=True)
class Operand:
    """A random array. Floats are normal, masks are 80% true, integers `mean` + [0, `high`).

    Attributes:
        in_place: Whether the op writes to it, so that JAX must pass it as a reference.
        given: Returns its values, if they are not random.
    """

    shape: Shape
    dtype: str = "bfloat16"
    differentiated: bool = False
    mean: float = 0.0
    deviation: float = 1.0
    high: int = 0
    in_place: bool = False
    given: Callable[[], np.ndarray] | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * ITEM_BYTES[self.dtype]


@dataclasses.dataclass(frozen=True)
class Target:
    """A bound on one figure of `provider`'s result.

    Attributes:
        measure: A key of `bench.targets.MEASURES`.
        against: What a ratio compares with: a provider, "best peer", or another case's name.
    """

    direction: str
    measure: str
    value: float
    against: str = ""
    provider: str = "jaxfused"


@dataclasses.dataclass(frozen=True)
class Case:
    """One call of an op.

    Attributes:
        options: The op's static keywords.
        extras: Its optional array keywords. A size of -1 is that of `shape` on the same axis.
        sizes: Sizes that the operands need, beyond `shape`.
        providers: Who runs it. A row op's list follows from `peers` and `triton`.
        peers: Whether the other libraries that have the row op run it too.
        triton: Whether the `triton` back end runs the row op too.
        reference: The provider whose results the others' are checked against.
        skipped: The reason for which a provider cannot run it, by provider.
        untuned: The providers for which XLA does not tune its products.
        only: Its one direction, if it does not have all of the op's.
        cold: Whether it is compiled first and by itself, to time the compiler.
        in_turns: Whether it takes milliseconds. The card then throttles, so the providers take
            turns by the wall clock. Otherwise a profiler times their kernels.
        copies: How many copies of the inputs the calls rotate through, to defeat the cache.
    """

    op: Op
    shape: Shape
    dtype: str = "bfloat16"
    label: str = ""
    options: Mapping[str, object] = dataclasses.field(default_factory=dict)
    extras: Mapping[str, Operand] = dataclasses.field(default_factory=dict)
    targets: tuple[Target, ...] = ()
    sizes: Mapping[str, int] = dataclasses.field(default_factory=dict)
    providers: tuple[str, ...] = ()
    peers: bool = False
    triton: bool = False
    reference: str = "xla"
    skipped: Mapping[str, str] = dataclasses.field(default_factory=dict)
    untuned: tuple[str, ...] = ()
    only: str | None = None
    cold: bool = False
    in_turns: bool = False
    copies: int = 1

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
        if self.only:
            return (self.only,)
        return ("forward", "train") if self.op.cotangents else ("forward",)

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

    def floor_bytes(self, direction: str) -> float:
        """The fewest bytes that any implementation moves, or 0 where arithmetic is the bound."""
        forward, backward = self.op.floor_bytes(self) if self.op.floor_bytes else (0, 0)
        return forward if direction == "forward" else forward + backward


@dataclasses.dataclass(frozen=True)
class Job:
    """One thing to compile, check and time."""

    case: Case
    provider: str
    direction: str

    @property
    def key(self) -> tuple[str, str, str]:
        return self.case.name, self.provider, self.direction

    @property
    def cotangents(self) -> tuple[Operand, ...]:
        return self.case.op.cotangents(self.case) if self.direction == "train" else ()


def directly(function: Callable[..., object], x: object, **keywords: object) -> object:
    return function(x, **keywords)


def only_x(case: Case) -> dict[str, Operand]:
    return {"x": Operand(case.shape, case.dtype, differentiated=True)}


def like_x(case: Case) -> tuple[Operand, ...]:
    return (Operand(case.shape, case.dtype),)


def fewer_rows(case: Case, elements: int = CPU_ELEMENTS) -> Case:
    """The case with rows of the same length, and about `elements` entries in all."""
    shape = list(case.shape)
    for axis in range(len(shape)):
        if axis != case.axis % len(shape):
            shape[axis] = min(shape[axis], max(1, shape[axis] * elements // math.prod(shape)))
    return dataclasses.replace(case, shape=tuple(shape))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Op:
    """All that the benchmark knows of one op. It is pickled for the workers, so it has no lambda.

    Attributes:
        name: The first word of its cases' names.
        expressions: By provider, a function of the operands and options, all by keyword. `xla` is
            plain JAX, and `torch` also serves `torch.compile`. PyTorch's return tuples.
        cases: Its cases on a GPU, given this record.
        note: What a reader of its table must know, such as the passes that its floor counts.
        floor_bytes: The fewest bytes that any implementation moves, forward and backward.
        function: jaxfused's name for it if that is not `name`, or a function that calls jaxfused.
        call: Applies a JAX provider's function to the operands and options.
        operands: A case's array arguments by keyword, the main one first as `x`.
        cotangents: One for each float output; those come before any integer output. A scalar
            loss has none, and an op without a backward pass has no such function.
        stand_ins: By provider, the job that it runs, unchecked, in place of a case and direction.
        layouts: By PyTorch provider, a function that stores the operands as it needs them.
        shrink: Makes a case small enough for a CPU.
        tolerance: The error allowed in a row, if not that of the dtype.
        tied_rows: The share of rows that may differ from the reference's, because of near ties.
        complete: Adds to the reference's outputs those that only jaxfused returns.
        implausible: For a random op, in place of a comparison: why its outputs cannot come from
            its operands and options, if so. It gets NumPy arrays.
        selects: Whether it ranks or sorts, so that its yardstick is XLA and not the memory.
        chart: The label of each case that the chart shows, by the case's name.
    """

    name: str
    expressions: Mapping[str, Callable[..., object]]
    cases: Callable[[Op], Iterable[Case]] | None = None
    note: str = ""
    suite: Suite = "rows"
    floor_bytes: Callable[[Case], tuple[float, float]] | None = None
    function: str | Callable[..., object] | None = None
    call: Callable[..., object] = directly
    operands: Callable[[Case], dict[str, Operand]] = only_x
    cotangents: Callable[[Case], tuple[Operand, ...]] | None = like_x
    stand_ins: Mapping[str, Callable[[Case, str], Job]] = dataclasses.field(default_factory=dict)
    layouts: Mapping[str, Callable[..., dict]] = dataclasses.field(default_factory=dict)
    shrink: Callable[[Case], Case] = fewer_rows
    tolerance: float | None = None
    tied_rows: float = 0.0
    complete: Callable[[Sequence[np.ndarray]], Sequence[np.ndarray]] = tuple
    implausible: Callable[..., str | None] | None = None
    selects: bool = False
    chart: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def __repr__(self) -> str:
        return self.name
