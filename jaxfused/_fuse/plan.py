"""Decides which values of a jaxpr are replaced, and which equations are still needed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr

from jaxfused._fuse.graph import Graph, Node, Value
from jaxfused._fuse.replacement import Replacement, Rule
from jaxfused._fuse.terms import FLOATS, Term, is_view, new_axes

# The parameter that holds the bodies of each primitive that is searched. Functions with a custom
# derivative are not, because their authors have chosen how they run.
BODIES = {
    **dict.fromkeys(("jit", "scan", "remat2", "checkpoint", "shard_map"), "jaxpr"),
    "cond": "branches",
    "while": "body_jaxpr",
}


@dataclass(frozen=True)
class Step:
    """A node to run: as it is, by a replacement, or with other bodies."""

    node: Node
    replacement: Replacement | None = None
    bodies: "Sequence[Plan]" = ()

    @property
    def changes(self) -> bool:
        return bool(self.replacement) or any(body.changes for body in self.bodies)

    @property
    def inputs(self) -> list[Value]:
        return self.replacement.inputs if self.replacement else self.node.inputs

    @property
    def outputs(self) -> list[Value]:
        return [*self.node.outputs, *(self.replacement.others if self.replacement else ())]


@dataclass(eq=False)
class Plan:
    """The steps that compute the outputs of `jaxpr`."""

    jaxpr: Jaxpr | ClosedJaxpr
    graph: Graph
    steps: list[Step]
    changes: bool
    rewritten: Jaxpr | ClosedJaxpr | None = None  # The steps as a jaxpr, once they are traced.


@dataclass(frozen=True)
class Planner:
    """Plans a program, and each of its bodies once however often it is used."""

    rules: Sequence[Rule]
    _bodies: dict[int, Plan] = field(default_factory=dict)

    def plan(self, jaxpr: Jaxpr | ClosedJaxpr, is_body: bool = False) -> Plan:
        # A loop or a checkpoint cannot take a body that has constants of its own.
        graph = Graph(jaxpr, may_gain_constants=not is_body)
        needed = set(graph.outputs)
        steps: dict[Node, Step] = {}
        for node in reversed(graph.nodes):
            if node.eqn.effects or not needed.isdisjoint(node.outputs):
                step = Step(node, self._replacement(node, needed), self._plan_bodies(node))
                needed.difference_update(step.outputs)
                needed.update(step.inputs)
                steps[node] = step
        changes = any(step.changes for step in steps.values())
        return Plan(jaxpr, graph, _with_calls_restored(graph, steps), changes)

    def _plan_bodies(self, node: Node) -> list[Plan]:
        if node.eqn.primitive.name not in BODIES:
            return []
        param = node.eqn.params[BODIES[node.eqn.primitive.name]]
        bodies = param if isinstance(param, tuple) else (param,)
        for body in bodies:
            if id(body) not in self._bodies:
                self._bodies[id(body)] = self.plan(body, is_body=True)
        return [self._bodies[id(body)] for body in bodies]

    def _replacement(self, node: Node, needed: set[Value]) -> Replacement | None:
        if not node.outputs or not _may_be_replaced(node.outputs[0]):
            return None
        term = Term(node.outputs[0], new_axes(node.outputs[0]))
        for rule in self.rules:
            for replacement in rule(term):
                if not _is_still_needed(replacement, node, needed):
                    return replacement
        return None


def _may_be_replaced(value: Value) -> bool:
    aval = value.aval
    if not isinstance(aval, ShapedArray) or aval.dtype not in FLOATS or aval.weak_type:
        return False
    if 0 in aval.shape or aval.sharding.spec.unreduced or aval.sharding.spec.reduced:
        return False
    # A view is free, or fuses into its user. But an `einsum` may need its last transpose.
    return value.primitive == "transpose" or not is_view(value)


def _is_still_needed(replacement: Replacement, replaced: Node, needed: set[Value]) -> bool:
    """Whether the program would compute a value that `replacement` absorbs all the same.

    `needed` has the values that the nodes after `replaced` use.
    """
    operands = set(replacement.inputs)
    waiting, seen = list(replacement.absorbs), {replaced}
    while waiting:
        value = waiting.pop()
        if value.node is replaced:
            continue
        if value in needed or value in operands:
            return True
        for user in value.users:
            if user.position < replaced.position and user not in seen:
                if user.eqn.effects:
                    return True
                seen.add(user)
                waiting.extend(user.outputs)
    return False


def _with_calls_restored(graph: Graph, steps: dict[Node, Step]) -> list[Step]:
    """Order the steps, and turn each inlined call in which nothing changes back into a call."""
    borrowed = {value for step in steps.values() if step.replacement for value in step.inputs}
    live = set(_live_nodes(graph))
    restored = dict(steps)
    for call, nodes in graph.calls:
        inner = {value for node in nodes for value in node.outputs}.difference(call.outputs)
        used = [node for node in nodes if node in live]
        is_intact = all(node in steps and not steps[node].changes for node in used)
        read = {value for node in used for value in node.inputs}
        has_inputs = all(value.node is None or value in read for value in call.inputs)
        if used and is_intact and has_inputs and borrowed.isdisjoint(inner):
            for node in nodes:
                restored.pop(node, None)
            restored[used[0]] = Step(call)
    return [restored[node] for node in graph.nodes if node in restored]


def _live_nodes(graph: Graph) -> Iterator[Node]:
    """Yield the nodes that the program needs if nothing is replaced."""
    needed = set(graph.outputs)
    for node in reversed(graph.nodes):
        if node.eqn.effects or not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            yield node
