"""Traces a call with any arguments and results, and evaluates another program in its place."""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr

Result = TypeVar("Result")
Evaluate = Callable[[ClosedJaxpr], Sequence[jax.Array]]


def call(
    evaluate: Evaluate,
    fn: Callable[..., Result],
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> Result:
    """Return `fn(*args, **kwargs)`, whose arrays `evaluate` computes from its jaxpr."""
    # Flax is optional, and nobody has a module of it without having imported it.
    nnx = sys.modules.get("flax.nnx")
    kinds = (nnx.Module, nnx.Variable, nnx.Rngs, nnx.RngStream) if nnx else ()
    method: object = fn
    if inspect.ismethod(method) and isinstance(method.__self__, kinds):
        fn, args = method.__func__, (method.__self__, *args)
    leaves, tree = jax.tree.flatten((fn, args, kwargs), lambda x: isinstance(x, kinds))
    modules = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, kinds)}

    def call_with(modules: dict[int, object]) -> Result:
        own_leaves = [modules.get(i, leaf) for i, leaf in enumerate(leaves)]
        fn, args, kwargs = jax.tree.unflatten(tree, own_leaves)
        return fn(*args, **kwargs)

    if not (nnx and modules):
        return _traced(evaluate, lambda: fn(*args, **kwargs))

    # NNX lets only the trace that made a variable write to it. So the function gets copies, and
    # what it writes to them is written to the originals afterwards.
    structure, state = nnx.split(modules)

    def call_with_copies() -> tuple[Result, object]:
        copies = nnx.merge(structure, state, copy=True)
        before = {path: jax.tree.leaves(v) for path, v in nnx.to_flat_state(nnx.state(copies))}
        result = call_with(copies)
        written = [
            (path, variable)
            for path, variable in nnx.to_flat_state(nnx.state(copies))
            if list(map(id, jax.tree.leaves(variable))) != list(map(id, before.get(path, ())))
        ]
        return result, nnx.from_flat_state(written)

    result, written = _traced(evaluate, call_with_copies)
    nnx.update(modules, written)
    return result


def _traced(evaluate: Evaluate, fn: Callable[[], Result]) -> Result:
    """Trace a function that closes over its arguments, so that Python values stay what they are."""
    results = []

    def traced_leaves() -> list[jax.Array]:
        leaves, tree = jax.tree.flatten(fn())
        results.append((tree, [None if _is_traced(leaf) else leaf for leaf in leaves]))
        return list(filter(_is_traced, leaves))

    arrays = iter(evaluate(jax.make_jaxpr(traced_leaves)()))
    [(tree, leaves)] = results
    return jax.tree.unflatten(tree, [jnp.asarray(next(arrays)) if x is None else x for x in leaves])


def _is_traced(leaf: object) -> bool:
    return isinstance(leaf, jax.core.Tracer)
