"""Evaluates a plan, under whatever transformation is tracing the caller."""

import functools
import os
import sys
import sysconfig
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr
from jax.extend.source_info_util import SourceInfo

from jaxfused._dispatch.explain import replacing
from jaxfused._fuse.graph import Node, Value
from jaxfused._fuse.plan import BODIES, Plan, Step
from jaxfused._fuse.replacement import Operand, Replacement, rearranged

# A user wants the line that calls a framework's layer, and not a line inside that layer.
_FRAMEWORKS = ("jaxfused", "jax", "flax", "haiku", "equinox", "optax", "qwix", "jaxtyping")
_PYTHON = sysconfig.get_path("stdlib")


def run(plan: Plan, *arguments: jax.Array) -> list[jax.Array]:
    arrays = dict(zip(plan.graph.inputs, arguments, strict=True))
    last_reader = {value: step for step in plan.steps for value in step.inputs}
    outputs = set(plan.graph.outputs)

    def read(value: Value) -> jax.Array:
        return arrays[value] if value.constant is None else value.constant

    for step in plan.steps:
        source = step.node.source
        names = source_info_util.current_name_stack() + source.name_stack
        place = source_info_util.user_context(source.traceback, name_stack=names)
        with place, step.node.eqn.ctx.manager:
            results = _run_step(step, {value: read(value) for value in step.inputs})
        arrays.update(zip(step.outputs, results, strict=True))
        # An eager call frees each array as early as the function itself would.
        for value in step.inputs:
            if last_reader[value] is step and value not in outputs:
                arrays.pop(value, None)
    return [read(value) for value in plan.graph.outputs]


def _run_step(step: Step, arrays: Mapping[Value, jax.Array]) -> Sequence[jax.Array]:
    node = step.node
    if step.replacement:
        with replacing(_line_of(node.source)):
            return list(map(_like, step.outputs, _compute(step.replacement, arrays)))
    operands = [arrays[value] for value in node.inputs]
    if not step.changes:
        return node.bind(*operands)
    if node.eqn.primitive.name == "shard_map":
        return _shard_map(node, step.bodies[0], operands)
    name, bodies = BODIES[node.eqn.primitive.name], tuple(map(_as_jaxpr, step.bodies))
    has_several = isinstance(node.eqn.params[name], tuple)
    return node.bind(*operands, **{name: bodies if has_several else bodies[0]})


def _compute(replacement: Replacement, arrays: Mapping[Value, jax.Array]) -> Sequence[jax.Array]:
    def array_of(operand: Operand) -> jax.Array:
        array = jnp.asarray(arrays[operand.term.value], operand.term.dtype)
        return rearranged(array, operand.term.axes, operand.layout)

    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        results = replacement.compute(**jax.tree.map(array_of, replacement.operands))
    return jax.tree.leaves(results)


def _like(value: Value, array: jax.Array) -> jax.Array:
    """Give an array the whole type of the value that it replaces."""
    wanted = value.type
    array = array.astype(wanted.dtype)
    assert array.shape == wanted.shape
    if (
        jax.typeof(array).sharding.spec != wanted.sharding.spec
        and wanted.sharding.mesh.explicit_axes
    ):
        array = jax.sharding.reshard(array, wanted.sharding)
    missing = wanted.manual_axis_type.varying - jax.typeof(array).manual_axis_type.varying
    return lax.pcast(array, tuple(sorted(missing, key=str)), to="varying") if missing else array


def _as_jaxpr(body: Plan) -> Jaxpr | ClosedJaxpr:
    if not body.changes:
        return body.jaxpr
    if body.rewritten is None:
        avals = [value.aval for value in body.graph.inputs]
        closed = jax.make_jaxpr(functools.partial(run, body))(*avals)
        body.rewritten = closed if isinstance(body.jaxpr, ClosedJaxpr) else closed.jaxpr
    return body.rewritten


def _shard_map(node: Node, body: Plan, operands: Sequence[jax.Array]) -> Sequence[jax.Array]:
    """Map the body again, since only `shard_map` can trace it with its mesh axes bound."""
    params = node.eqn.params
    mapped = jax.shard_map(
        lambda *shards: tuple(run(body, *shards)),
        mesh=params["mesh"],
        in_specs=tuple(params["in_specs"]),
        out_specs=tuple(params["out_specs"]),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )
    return mapped(*operands)


def _line_of(source: SourceInfo) -> str:
    """Name the innermost line of a traceback that is the user's, as in `model.py:12`."""
    if source.traceback is not None:
        for frame in source.traceback.frames:
            if _is_users(frame.file_name):
                return f"{os.path.basename(frame.file_name)}:{frame.line_num}"
    return "a framework's code"


@functools.cache
def _is_users(file: str) -> bool:
    # A framework may be installed anywhere, so only its imported module knows its folder.
    for name in _FRAMEWORKS:
        for folder in getattr(sys.modules.get(name), "__path__", ()):
            if file.startswith(folder + os.sep):
                return False
    # Installed packages may lie inside Python's own folder.
    return f"-packages{os.sep}" in file or not file.startswith(_PYTHON)
