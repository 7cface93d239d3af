"""A jaxpr as a graph that can be walked in both directions, with its calls inlined."""

import collections
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
from jax.core import AbstractValue, ShapedArray
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from jax.extend.source_info_util import SourceInfo

from jaxfused._fuse import constants
from jaxfused._kernels.types import DType, Size

_JAX = os.path.dirname(jax.__file__) + os.sep
# A model that is called for a chosen and a rejected answer still has its head found. A function
# that is called more often is a layer, which is rewritten once and by itself.
_MOST_INLINED_CALLS = 2


@dataclass(eq=False)
class Value:
    """A variable or a literal. An argument and a constant have no `node`."""

    aval: AbstractValue
    node: "Node | None" = None
    constant: jax.Array | None = None
    number: float | None = None  # What all the entries are, if that is known.
    users: "list[Node]" = field(default_factory=list, repr=False)

    @property
    def type(self) -> ShapedArray:
        assert isinstance(self.aval, ShapedArray)
        return self.aval

    @property
    def shape(self) -> tuple[Size, ...]:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def primitive(self) -> str:
        return self.node.eqn.primitive.name if self.node else ""


@dataclass(eq=False)
class Node:
    """An equation. Its `source` also covers the calls from which it was inlined."""

    eqn: JaxprEqn
    source: SourceInfo
    position: int
    inputs: list[Value] = field(repr=False)
    outputs: list[Value] = field(default_factory=list, repr=False)

    def bind(self, *arrays: jax.Array, **changed_params: object) -> list[jax.Array]:
        """Apply the equation to other operands."""
        primitive = self.eqn.primitive
        params = primitive.get_bind_params(self.eqn.params | changed_params)
        results = primitive.bind(*arrays, **params)
        return list(results) if primitive.multiple_results else [results]


class InlinedCall(NamedTuple):
    """A call, and the nodes that stand for it. It runs as it was unless one of them changes."""

    call: Node
    nodes: list[Node]


class Graph:
    """The nodes of a jaxpr in their order. A loop or a checkpoint is a single node."""

    def __init__(self, jaxpr: Jaxpr | ClosedJaxpr, may_gain_constants: bool) -> None:
        self._may_gain_constants = may_gain_constants
        self.nodes: list[Node] = []
        self.calls: list[InlinedCall] = []  # An inner call comes before the one around it.
        self.inputs = [Value(var.aval) for var in _open(jaxpr).invars]
        self.outputs = self._add(jaxpr, self.inputs, None)

    def _add(
        self, jaxpr: Jaxpr | ClosedJaxpr, arguments: Sequence[Value], caller: Node | None
    ) -> list[Value]:
        body = _open(jaxpr)
        values = dict(zip(body.invars, arguments, strict=True))
        for var, constant in zip(body.constvars, _constants(jaxpr), strict=True):
            values[var] = Value(var.aval, constant=constant)

        def read(atom: Var | Literal) -> Value:
            if isinstance(atom, Literal):
                number = constants.as_number(atom.val, atom.aval)
                return Value(atom.aval, constant=atom.val, number=number)
            return values[atom]

        # JAX traces its own functions once, so their equations hold the first caller's line.
        has_own_lines = not _file(body).startswith(_JAX)
        calls = collections.Counter(id(eqn.params.get("jaxpr")) for eqn in body.eqns)
        for eqn in body.eqns:
            source = _within(caller, eqn.source_info, has_own_lines)
            node = Node(eqn, source, len(self.nodes), [read(atom) for atom in eqn.invars])
            if callee := self._callee(eqn, calls[id(eqn.params.get("jaxpr"))]):
                node.outputs = self._add(callee, node.inputs, node)
                self.calls.append(InlinedCall(node, self.nodes[node.position :]))
            else:
                self._append(node)
            values.update(zip(eqn.outvars, node.outputs, strict=True))
        return [read(atom) for atom in body.outvars]

    def _append(self, node: Node) -> None:
        number = constants.folded(node.eqn, [value.number for value in node.inputs])
        node.outputs = [Value(var.aval, node, number=number) for var in node.eqn.outvars]
        for value in node.inputs:
            value.users.append(node)
        self.nodes.append(node)

    def _callee(self, eqn: JaxprEqn, calls: int) -> ClosedJaxpr | None:
        """Return the function that `eqn` calls, if it is to be inlined."""
        if eqn.primitive.name == "custom_jvp_call" and _is_jax_softmax(eqn):
            return eqn.params["call_jaxpr"]
        if eqn.primitive.name != "jit" or _has_settings(eqn):
            return None
        callee = eqn.params["jaxpr"]
        if callee.consts and not self._may_gain_constants:
            return None
        is_jax_function = _file(callee.jaxpr).startswith(_JAX)
        return callee if is_jax_function or calls <= _MOST_INLINED_CALLS else None


def _open(jaxpr: Jaxpr | ClosedJaxpr) -> Jaxpr:
    return jaxpr.jaxpr if isinstance(jaxpr, ClosedJaxpr) else jaxpr


def _constants(jaxpr: Jaxpr | ClosedJaxpr) -> Sequence[jax.Array]:
    return jaxpr.consts if isinstance(jaxpr, ClosedJaxpr) else ()


def _file(jaxpr: Jaxpr) -> str:
    return jaxpr.debug_info.func_filename or ""


def _within(caller: Node | None, source: SourceInfo, has_own_line: bool) -> SourceInfo:
    if caller is None:
        return source
    traceback = source.traceback if has_own_line else caller.source.traceback
    names = caller.source.name_stack + source.name_stack
    return source_info_util.new_source_info().replace(traceback=traceback, name_stack=names)


def _has_settings(eqn: JaxprEqn) -> bool:
    """Whether a `jit` does more than call its function."""
    params = eqn.params
    shardings = (*params["in_shardings"], *params["out_shardings"])
    return (
        any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)
        or any(layout is not None for layout in (*params["in_layouts"], *params["out_layouts"]))
        or bool(params["compiler_options_kvs"])
    )


def _is_jax_softmax(eqn: JaxprEqn) -> bool:
    """Whether a custom derivative is the one that JAX gives its own softmax or logsumexp.

    Those are the true derivatives. Any other may differ from its function's on purpose.
    """
    function = eqn.params["call_jaxpr"].jaxpr
    rule = eqn.params["jvp_jaxpr_fun"].debug_info
    is_jax_pair = _file(function).startswith(_JAX) and rule.func_filename == _file(function)
    names = function.debug_info.func_name, rule.func_name
    return is_jax_pair and all("softmax" in name or "logsumexp" in name for name in names)
