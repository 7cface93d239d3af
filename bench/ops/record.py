"""`Op`: all that the benchmark knows of one op."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from bench.case import Case, Operand

# A tensor of PyTorch's, which only its own processes import.
Tensor = Any


def passes(**counts: tuple[int, int]) -> Callable[[Case], tuple[float, float]]:
    """A floor of so many reads and writes, forward and backward, of each named operand's size."""
    return functools.partial(_bytes_in_passes, counts)


def _bytes_in_passes(counts: dict[str, tuple[int, int]], case: Case) -> tuple[float, float]:
    sizes = {name: operand.nbytes for name, operand in case.operands.items() if name in counts}
    forward, backward = (sum(counts[name][i] * sizes[name] for name in sizes) for i in (0, 1))
    return forward, backward


def directly(function: Callable[..., Any], x: Any, **keywords: Any) -> Any:
    return function(x, **keywords)


def only_x(case: Case) -> dict[str, Operand]:
    return {"x": Operand(case.shape, case.dtype, differentiated=True)}


def like_x(case: Case) -> tuple[Operand, ...]:
    return (Operand(case.shape, case.dtype),)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Op:
    """An op's record. It is pickled for the workers, so it holds no lambda.

    Attributes:
        name: The first word of its cases' names.
        expressions: By provider, a function of the operands and options, all by keyword. `xla` is
            the plain JAX that results are checked against. `torch` also serves `torch.compile`;
            it and `liger` return tuples.
        cases: Its cases, given this record.
        floor_bytes: The fewest bytes that any implementation moves, forward and backward.
        note: For its table: the full-size passes of its floor, and what else a reader must know.
        function: jaxfused's name for it, if not `name`.
        call: Applies a JAX provider's function to the operands and options.
        operands: A case's array arguments by keyword, the main one first as `x`.
        cotangents: One for each float output, which come before any integer output. None for an
            op without a backward pass.
        tied_rows: The share of rows that may differ from XLA's, because of near ties.
        complete: Adds to `xla`'s outputs those that only jaxfused returns.
        implausible: For a random op, in place of a comparison with `xla`: why its outputs cannot
            come from its operands and options, if so. It gets NumPy arrays.
        selects: Whether it ranks or sorts, so that its yardstick is XLA and not the memory.
        chart: The label of each case that the chart shows, by the case's name.
    """

    name: str
    expressions: Mapping[str, Callable[..., Any]]
    cases: Callable[["Op"], Iterable[Case]]
    floor_bytes: Callable[[Case], tuple[float, float]]
    note: str
    function: str | None = None
    call: Callable[..., Any] = directly
    operands: Callable[[Case], dict[str, Operand]] = only_x
    cotangents: Callable[[Case], tuple[Operand, ...]] | None = like_x
    tied_rows: float = 0.0
    complete: Callable[[tuple[Any, ...]], tuple[Any, ...]] = tuple
    implausible: Callable[..., str | None] | None = None
    selects: bool = False
    chart: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @property
    def directions(self) -> tuple[str, ...]:
        return ("forward", "train") if self.cotangents else ("forward",)

    def __repr__(self) -> str:
        return self.name
