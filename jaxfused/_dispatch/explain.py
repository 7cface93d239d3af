"""`explain`: which implementation each call in a program gets, and why."""

import contextvars
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from jaxfused._dispatch import hook
from jaxfused._dispatch.op import Request

_MARK = "jaxfused.record"
UNNAMED = "jaxfused_axis"  # Begins the name of an Auto axis, whose own name XLA does not tell.


class Record(NamedTuple):
    op: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    implementation: str
    reason: str


class LaterStep(Record):
    """A record that belongs to the same call as the one before it."""


class Explanation(tuple[Record, ...]):
    """Records that print as a table."""

    def __repr__(self) -> str:
        rows = (["  " * isinstance(r, LaterStep) + r.op, *map(str, r[1:])] for r in self)
        lines: list[Sequence[str]] = [Record._fields, *rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


@dataclasses.dataclass(frozen=True, eq=False)
class _Log:
    """What one lowering noted."""

    records: list[Record]
    lacks_devices: bool = False


_log: contextvars.ContextVar[_Log | None] = contextvars.ContextVar("log", default=None)


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Lower `fn(*args, **kwargs)` without running it, and say what each jaxfused call gets.

    Under an Auto mesh it also compiles, since only then are the shardings chosen.

    Args:
        fn: Any function that `jax.jit` can trace.
        *args: Its arguments. Arrays and `jax.ShapeDtypeStruct`s are traced, at any depth of a
            pytree. Everything else is static.
        **kwargs: Likewise.

    Returns:
        One record for each call, forward or backward, in program order, with the fields `op`,
        `shape` (on one device), `dtype`, `implementation` and `reason`. Printed, it is a table,
        in which a call's later steps are indented.
    """
    leaves, tree = jax.tree.flatten((args, kwargs))
    traced = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)
    arrays = {number: leaf for number, leaf in enumerate(leaves) if isinstance(leaf, traced)}

    def program(arrays: dict[int, jax.Array]) -> Any:
        args, kwargs = jax.tree.unflatten(tree, [arrays.get(*leaf) for leaf in enumerate(leaves)])
        result, before = fn(*args, **kwargs), set(map(id, arrays.values()))
        # What `fn` has written into its arguments, as NNX does, counts as used.
        after = jax.tree.leaves((args, kwargs))
        return result, [a for a in after if isinstance(a, jax.Array) and id(a) not in before]

    mesh, platforms = jax.sharding.get_abstract_mesh(), None
    if device := mesh.abstract_device:
        platforms = (device.platform,) if device.platform != "gpu" else None
        mesh, arrays = _imagined(mesh, arrays)
    meshes = [getattr(getattr(a, "sharding", None), "mesh", None) for a in arrays.values()]
    real = not jax.sharding.get_mesh().empty or any(
        isinstance(m, jax.sharding.Mesh) for m in meshes
    )
    abstract = not mesh.empty or any(m is not None for m in meshes)
    token = _log.set(log := _Log([], lacks_devices=abstract and not real))
    try:
        with jax.disable_jit(False), jax.sharding.use_abstract_mesh(mesh):
            lowered = jax.jit(program).trace(arrays).lower(lowering_platforms=platforms)
    finally:
        _log.reset(token)
    return Explanation(itertools.chain(*_records(lowered, log)))


def _records(lowered: Any, log: _Log) -> list[list[Record]]:
    """Those of each call, in program order."""
    module: Any = lowered.compiler_ir()
    # Equal calls share their code, but XLA may shard each differently and asks in any order.
    apart = any(map(hook.is_callback, _in_order(module)))
    found: list[list[Record]] = []
    callbacks = []
    for operation in _in_order(module, apart):
        if _MARK in operation.attributes:
            found.append([log.records[int(operation.attributes[_MARK].value)]])
        elif hook.is_callback(operation):
            found.append([])
            callbacks.append((operation, _Log(found[-1])))
    if callbacks:
        hook.compile_apart(lowered, callbacks)
    return found


def _imagined(mesh: Any, arrays: dict[int, Any]) -> tuple[Any, dict[int, Any]]:
    """Arrays that are sharded over real devices, as if those were `mesh`'s abstract ones."""
    shardings = {number: getattr(array, "sharding", None) for number, array in arrays.items()}
    arrays = dict(arrays)
    for number, sharding in shardings.items():
        if isinstance(sharding, jax.NamedSharding) and isinstance(sharding.mesh, jax.sharding.Mesh):
            own = sharding.mesh.abstract_mesh.update(abstract_device=mesh.abstract_device)
            mesh, array = own if mesh.empty else mesh, arrays[number]
            imagined = jax.NamedSharding(own, sharding.spec)
            arrays[number] = jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=imagined)
    return mesh, arrays


def over(axes: Mapping[Any, int]) -> str:
    """Which devices a collective is among."""
    names = ", ".join(repr(name) for name in axes if not str(name).startswith(UNNAMED))
    return f"over {math.prod(axes.values())} devices" + (f" along {names}" if names else "")


def is_asking(request: Request) -> bool:
    return bool(request.log or _log.get())


def lacks_devices() -> bool:
    """Whether `explain` is asking about a mesh that it cannot compile for."""
    return bool((log := _log.get()) and log.lacks_devices)


def note(request: Request, main: Any, implementation: str, reason: str) -> None:
    """Record a choice, if `explain` is asking."""
    kind = LaterStep if request.is_later_step else Record
    record = kind(request.op.name, main.shape, main.dtype, implementation, reason)
    if request.log:
        request.log.records.append(record)
    elif log := _log.get():
        # JAX lowers equal calls once and reuses the code, so a mark is left in it to be counted.
        mark = stablehlo.CreateTokenOp()  # Any operation that does nothing.
        mark.attributes[_MARK] = ir.StringAttr.get(str(len(log.records)))
        log.records.append(record)


def _in_order(module: Any, apart: bool = False) -> Iterator[Any]:
    """The operations as they run. To set them `apart`, each call gets a copy of its function."""
    functions = ir.SymbolTable(module.operation)

    def visit(operation: Any) -> Iterator[Any]:
        yield operation
        if "callee" in operation.attributes:
            callee: Any = functions[operation.attributes["callee"].value]
            if apart:
                callee = callee.operation.clone(ip=ir.InsertionPoint(module.body))
                name = functions.insert(callee).value  # One that is not taken.
                operation.attributes["callee"] = ir.FlatSymbolRefAttr.get(name, module.context)
            yield from visit(callee)
        for region in operation.regions:
            for block in region:
                for inner in block:
                    yield from visit(inner)

    return visit(functions["main"])
