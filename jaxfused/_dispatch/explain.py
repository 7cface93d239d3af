"""`explain`: which implementation each call in a program gets, and why."""

import contextlib
import contextvars
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.sharding import AbstractMesh

from jaxfused._dispatch import hook
from jaxfused._dispatch.op import Log, Record, Request
from jaxfused._kernels.types import MeshAxis

_MARK = "jaxfused.record"
_REPLACED_LINE = re.compile(r"fuse\[(.+?)\]")
# XLA does not tell us the names of Auto axes, so we make some up, which begin with this.
UNNAMED = "jaxfused_axis"

# The arguments that `explain` traces, by their position among the leaves of all the arguments.
Traced: TypeAlias = dict[int, jax.Array | np.ndarray | jax.ShapeDtypeStruct]
Callers: TypeAlias = tuple[ir.OpView, ...]


class LaterStep(Record):
    """A record that belongs to the same call as the one before it."""


class Explanation(tuple[Record, ...]):
    """Records that print as a table."""

    def __repr__(self) -> str:
        lines: list[Sequence[str]] = [Record._fields]
        for record in self:
            indent = "  " if isinstance(record, LaterStep) else ""
            lines.append([indent + record.op, *map(str, record[1:])])
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


_log: contextvars.ContextVar[Log | None] = contextvars.ContextVar("log", default=None)


def explain(fn: Callable[..., object], /, *args: object, **kwargs: object) -> Explanation:
    """Say which implementation each jaxfused call in `fn(*args, **kwargs)` gets, and why.

    The function is lowered and not run. Under an Auto mesh it is also compiled, since only then
    are the shardings chosen. Under an abstract mesh that names a device, `explain` answers for
    that device, which need not be present.

    Args:
        fn: A function that `jax.jit` can trace.
        *args: Its positional arguments. Arrays and `jax.ShapeDtypeStruct`s are traced, at any
            depth of a pytree. Everything else is static.
        **kwargs: Its keyword arguments, which are treated in the same way.

    Returns:
        A tuple with a record for each call, forward or backward, in program order. A record has
        the fields `op`, `shape`, `dtype`, `implementation` and `reason`. The shape is that of the
        main operand on one device, and under a mesh the reason names the collectives that the
        call adds. A call in a loop is listed once, and a call whose result is unused is not
        listed. The loss head and the expert layer have a record for each of their steps, with the
        shape that the step works on. The tuple prints as a table, which indents all the steps of
        a call but the first. If `fuse` made a call, its reason ends with the line that it replaces.

    Examples:
        >>> import jax, jax.numpy as jnp, jaxfused
        >>> logits = jax.ShapeDtypeStruct((64, 1000), jnp.bfloat16)
        >>> jaxfused.explain(jaxfused.top_k, logits, 5, implementation="interpret")
        op     shape       dtype     implementation  reason
        top_k  (64, 1000)  bfloat16  interpret       requested
    """
    leaves, tree = jax.tree.flatten((args, kwargs))
    arrays: Traced = {
        number: leaf
        for number, leaf in enumerate(leaves)
        if isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct)
    }

    def program(arrays: dict[int, jax.Array]) -> tuple[object, list[jax.Array]]:
        traced_leaves = [arrays.get(number, leaf) for number, leaf in enumerate(leaves)]
        args, kwargs = jax.tree.unflatten(tree, traced_leaves)
        result = fn(*args, **kwargs)
        # What `fn` has written into its arguments, as NNX does, counts as used.
        before = set(map(id, arrays.values()))
        after = jax.tree.leaves((args, kwargs))
        return result, [a for a in after if isinstance(a, jax.Array) and id(a) not in before]

    mesh, platforms = jax.sharding.get_abstract_mesh(), None
    if device := mesh.abstract_device:
        platforms = (device.platform,) if device.platform != "gpu" else None
        mesh, arrays = _on_abstract_devices(mesh, arrays)
    log = Log([], lacks_devices=_has_only_abstract_meshes(mesh, arrays))
    token = _log.set(log)
    try:
        with jax.disable_jit(False), jax.sharding.use_abstract_mesh(mesh):
            lowered = jax.jit(program).trace(arrays).lower(lowering_platforms=platforms)
    finally:
        _log.reset(token)
    return Explanation(itertools.chain.from_iterable(_records(lowered, log)))


def _has_only_abstract_meshes(mesh: AbstractMesh, arrays: Traced) -> bool:
    shardings = [getattr(array, "sharding", None) for array in arrays.values()]
    meshes = [s.mesh for s in shardings if isinstance(s, jax.NamedSharding)]
    if not jax.sharding.get_mesh().empty or any(isinstance(m, jax.sharding.Mesh) for m in meshes):
        return False
    return bool(meshes) or not mesh.empty


def _records(lowered: jax.stages.Lowered, log: Log) -> list[list[Record]]:
    """Return the records of each call, in program order."""
    module = lowered.compiler_ir()
    assert isinstance(module, ir.Module)
    # Equal calls share their code, but XLA may shard each differently and asks in any order.
    apart = any(hook.is_callback(operation) for operation, _ in _in_order(module))
    found: list[list[Record]] = []
    callbacks = []
    lines = []
    for operation, callers in _in_order(module, apart):
        if _MARK in operation.attributes:
            number = int(ir.StringAttr(operation.attributes[_MARK]).value)
            found.append([log.records[number]])
        elif hook.is_callback(operation):
            found.append([])  # The callback fills this list while XLA compiles.
            callbacks.append((operation, Log(found[-1])))
        else:
            continue
        lines.append(
            _REPLACED_LINE.search(" ".join(str(o.location) for o in (*callers, operation)))
        )
    if callbacks:
        hook.compile_apart(lowered, callbacks)
    for records, line in zip(found, lines, strict=True):
        if line and records and not isinstance(records[0], LaterStep):
            records[0] = records[0]._replace(reason=f"{records[0].reason}; replaces {line[1]}")
    return found


def replacing(line: str) -> contextlib.AbstractContextManager[object]:
    """Mark the calls made in this context as standing for a line of the user's source.

    The mark is a name scope, so it follows a call into its backward pass and into a profile.
    """
    return jax.named_scope(f"fuse[{line}]")


def _on_abstract_devices(mesh: AbstractMesh, arrays: Traced) -> tuple[AbstractMesh, Traced]:
    """Move arrays that are sharded over real devices to the abstract device that `mesh` names."""
    moved = dict(arrays)
    for number, array in arrays.items():
        sharding = getattr(array, "sharding", None)
        if isinstance(sharding, jax.NamedSharding) and isinstance(sharding.mesh, jax.sharding.Mesh):
            own_mesh = sharding.mesh.abstract_mesh.update(abstract_device=mesh.abstract_device)
            if mesh.empty:
                mesh = own_mesh
            abstract = jax.NamedSharding(own_mesh, sharding.spec)
            moved[number] = jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=abstract)
    return mesh, moved


def over(axes: Mapping[MeshAxis, int]) -> str:
    """Say which devices take part in a collective over `axes`."""
    names = ", ".join(repr(name) for name in axes if not str(name).startswith(UNNAMED))
    return f"over {math.prod(axes.values())} devices" + (f" along {names}" if names else "")


def is_asking(request: Request) -> bool:
    return bool(request.log or _log.get())


def lacks_devices() -> bool:
    """Whether `explain` is asking about a mesh that it cannot compile for."""
    return bool((log := _log.get()) and log.lacks_devices)


def note(request: Request, main: ShapedArray, implementation: str, reason: str) -> None:
    """Record a choice, if `explain` is asking."""
    kind = LaterStep if request.is_later_step else Record
    record = kind(request.op.name, main.shape, main.dtype, implementation, reason)
    if request.log:
        request.log.records.append(record)
    elif log := _log.get():
        # JAX lowers equal calls once and reuses the code, so a mark is left in it to be counted.
        mark = stablehlo.CreateTokenOp()  # This operation does nothing.
        mark.attributes[_MARK] = ir.StringAttr.get(str(len(log.records)))
        log.records.append(record)


def _in_order(module: ir.Module, apart: bool = False) -> Iterator[tuple[ir.OpView, Callers]]:
    """Yield the operations in the order in which they run, each with the calls that lead to it.

    With `apart`, each call is first given its own copy of the function that it calls.
    """
    functions = ir.SymbolTable(module.operation)

    def visit(operation: ir.OpView, callers: Callers) -> Iterator[tuple[ir.OpView, Callers]]:
        yield operation, callers
        if "callee" in operation.attributes:
            callee = functions[ir.FlatSymbolRefAttr(operation.attributes["callee"]).value]
            if apart:
                callee = callee.operation.clone(ip=ir.InsertionPoint(module.body)).opview
                name = functions.insert(callee).value  # The table picks a name that is free.
                operation.attributes["callee"] = ir.FlatSymbolRefAttr.get(name, module.context)
            yield from visit(callee, (*callers, operation))
        for region in operation.regions:
            for block in region:
                for inner in block:
                    yield from visit(inner, callers)

    return visit(functions["main"], ())
