"""`explain`: which implementation each call in a program gets, and why."""

import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from jaxfused._kernels.call import Call

_MARK = "jaxfused.record"


class Record(NamedTuple):
    op: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    implementation: str
    reason: str


class Explanation(tuple[Record, ...]):
    """Records that print as a table."""

    def __repr__(self) -> str:
        lines: list[Sequence[str]] = [Record._fields, *([*map(str, record)] for record in self)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


_records: contextvars.ContextVar[list[Record]] = contextvars.ContextVar("records")


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Lower `fn(*args, **kwargs)` without running it, and say what each jaxfused call gets.

    Args:
        fn: Any function that `jax.jit` can trace.
        *args: Its arguments. Arrays and `jax.ShapeDtypeStruct`s are traced, at any depth of a
            pytree. Everything else is static.
        **kwargs: Likewise.

    Returns:
        One record for each call, forward or backward, in program order, with the fields `op`,
        `shape`, `dtype`, `implementation` and `reason`. Printed, it is a table.
    """
    leaves, tree = jax.tree.flatten((args, kwargs))
    traced = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)
    arrays = {number: leaf for number, leaf in enumerate(leaves) if isinstance(leaf, traced)}

    def program(arrays: dict[int, jax.Array]) -> Any:
        args, kwargs = jax.tree.unflatten(tree, [arrays.get(*leaf) for leaf in enumerate(leaves)])
        return fn(*args, **kwargs)

    device = jax.sharding.get_abstract_mesh().abstract_device
    platforms = (device.platform,) if device and device.platform != "gpu" else None
    records: list[Record] = []
    token = _records.set(records)
    try:
        with jax.disable_jit(False):
            module = (
                jax.jit(program).trace(arrays).lower(lowering_platforms=platforms).compiler_ir()
            )
    finally:
        _records.reset(token)
    return Explanation(records[number] for number in _marks(module))


def note(call: Call, implementation: str, reason: str) -> None:
    """Record a choice, if `explain` is asking.

    JAX lowers equal calls once and reuses the code, so a mark is left in that code to be counted.
    """
    records = _records.get(None)
    if records is not None:
        mark = stablehlo.CreateTokenOp()  # Any operation that does nothing.
        mark.attributes[_MARK] = ir.StringAttr.get(str(len(records)))
        records.append(Record(call.op, call.main.shape, call.main.dtype, implementation, reason))


def _marks(module: Any) -> Iterator[int]:
    functions = ir.SymbolTable(module.operation)

    def visit(operation: Any) -> Iterator[int]:
        if _MARK in operation.attributes:
            yield int(operation.attributes[_MARK].value)
        if "callee" in operation.attributes:
            yield from visit(functions[operation.attributes["callee"].value])
        for region in operation.regions:
            for block in region:
                for inner in block:
                    yield from visit(inner)

    return visit(functions["main"])
