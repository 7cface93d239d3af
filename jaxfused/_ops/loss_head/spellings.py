"""Logits as programs spell them: a product, and what happens to it on its way to the loss."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from jaxfused._fuse import forms
from jaxfused._fuse.graph import Node
from jaxfused._fuse.replacement import Operand, operand
from jaxfused._fuse.terms import FLOATS, Axes, Axis, Term, named, new_axes
from jaxfused._kernels.types import DType

# Does to the tokens' features what the program did to their logits.
Move: TypeAlias = Callable[[jax.Array], jax.Array]


@dataclass(frozen=True)
class Path:
    """What lies between the product and the loss.

    The logits are `outer * tanh(inner * (product + bias)) / divisor`, less the parts that are None.
    """

    moves: tuple[Move, ...] = ()  # The first is the one that is nearest to the product.
    outer: float = 1.0
    inner: float | None = None
    divisor: Operand | None = None
    bias: Operand | None = None
    class_sharding: jax.NamedSharding | None = None  # Its spec has one entry, for the classes.


@dataclass(frozen=True)
class SpeltHead:
    product: Node
    x: Operand
    kernel: Operand
    transposed: bool
    features: Axis
    path: Path

    @property
    def dtype(self) -> DType:
        """The dtype in which the program multiplies."""
        return jnp.promote_types(*(value.dtype for value in self.product.inputs))

    def arrays(self, x: jax.Array, kernel: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the features of the tokens that reach the loss, and the kernel."""
        x = x.astype(self.dtype)
        for move in self.path.moves:
            x = move(x)
        if sharding := self.path.class_sharding:
            spec = (*sharding.spec, jax.P.UNCONSTRAINED)[:: 1 if self.transposed else -1]
            kernel = lax.with_sharding_constraint(kernel, sharding.update(spec=jax.P(*spec)))
        return x, kernel


def spelt_head(logits: Term, rows: Axes, classes: Axis) -> SpeltHead | None:
    """Read `logits` as the result of an output layer."""
    return _follow(logits, rows, classes, Path())


def _follow(term: Term, rows: Axes, classes: Axis, path: Path) -> SpeltHead | None:
    """Follow the logits back to their product. `path` has the operations that come after `term`."""
    # The bias is the first thing that the head applies, so no arithmetic may come before it.
    if path.bias is None and (found := _arithmetic(term, rows, classes, path)):
        term, path = found
        return _follow(term, rows, classes, path)
    if term.primitive == "dot_general":
        return _product(term, rows, classes, path)
    if term.primitive not in ("slice", "reshape", "sharding_constraint"):
        return None

    node, result = term.node, term.unrounded
    [source] = node.inputs
    keeps_classes = source.shape[-1:] == (classes.size,) and result.axes[-1] == classes
    move = _move(node) if keeps_classes and result.spans((*rows, classes)) else None
    if move is None:
        return None
    if term.primitive == "sharding_constraint":
        sharding = _sharding(node)
        path = replace(path, class_sharding=sharding.update(spec=jax.P(sharding.spec[-1])))
    shape = [axis.size if axis else 1 for axis in rows]
    path = replace(path, moves=(move, functools.partial(_reshaped, shape), *path.moves))
    rows = new_axes(source)[:-1]
    return _follow(Term.of(source, (*rows, classes)), rows, classes, path)


def _arithmetic(term: Term, rows: Axes, classes: Axis, path: Path) -> tuple[Term, Path] | None:
    """Take one scale, cap, temperature or bias off `term`."""
    rest, number = forms.scaled(term)
    if rest != term and path.inner is None:
        return rest, replace(path, outer=path.outer * number)
    if rest != term and path.inner is not None:
        return rest, replace(path, inner=path.inner * number)
    if term.primitive == "tanh" and path.inner is None:
        return term.operands[0], replace(path, inner=1.0)
    if term.primitive == "div" and path.inner is None and path.divisor is None:
        rest, divisor = term.operands
        if not divisor.spans(()):
            return None
        return rest, replace(path, divisor=Operand(divisor, ()))
    if term.primitive == "add":
        left, right = term.operands
        for rest, bias in ((left, right), (right, left)):
            if bias.spans((classes,)) and bias.dtype in FLOATS:
                return rest, replace(path, bias=operand(bias, (classes,)))
    return None


def _product(term: Term, rows: Axes, classes: Axis, path: Path) -> SpeltHead | None:
    product = forms.contraction(term)
    if product is None or len(product.axes) != 1:
        return None
    [features], node = product.axes, term.node
    x, kernel = product.left, product.right
    if classes in x.axes:
        x, kernel = kernel, x
    if any(value.dtype not in FLOATS for value in (*node.inputs, *node.outputs)):
        return None
    if set(named(x.axes)) != {*named(rows), features}:
        return None
    if set(named(kernel.axes)) != {features, classes}:
        return None

    if node.eqn.params["out_sharding"] is not None:
        result = term.unrounded
        specs = dict(zip(result.axes, result.value.type.sharding.spec, strict=True))
        spec = jax.P(*(specs[axis] if axis else None for axis in rows), None)
        reshard = functools.partial(_resharded, result.value.type.sharding.update(spec=spec))
        path = replace(path, moves=(reshard, *path.moves))
    # The head casts a float32 kernel itself, and then sums its gradient without rounding it.
    if kernel.unrounded.dtype == jnp.float32 and {v.dtype for v in node.inputs} == {kernel.dtype}:
        kernel = kernel.unrounded if _is_one_cast(kernel) else kernel
    layout = tuple(named(kernel.axes))
    x_operand = Operand(x, (*rows, features))
    return SpeltHead(node, x_operand, Operand(kernel, layout), layout[0] == classes, features, path)


def _is_one_cast(kernel: Term) -> bool:
    node = kernel.value.node
    return node is not None and Term.of(node.inputs[0], kernel.axes) == kernel.unrounded


def _move(node: Node) -> Move | None:
    """Return the same slice, reshape or constraint for features in place of classes."""
    name, params = node.eqn.primitive.name, node.eqn.params
    if name == "slice":
        starts, limits, strides = (
            params["start_indices"],
            params["limit_indices"],
            params["strides"],
        )
        return lambda x: lax.slice(x, starts, (*limits[:-1], x.shape[-1]), strides)
    if name == "reshape":
        is_plain = params["dimensions"] is None and params["sharding"] is None
        return functools.partial(_reshaped, node.outputs[0].shape[:-1]) if is_plain else None
    if not isinstance(params["sharding"], jax.NamedSharding) or params["layout"] is not None:
        return None
    sharding = _sharding(node)
    spec = jax.P(*sharding.spec[:-1], jax.P.UNCONSTRAINED)
    return lambda x: lax.with_sharding_constraint(x, sharding.update(spec=spec))


def _sharding(constraint: Node) -> jax.NamedSharding:
    """Return a constraint's sharding, with an entry for every axis."""
    sharding, rank = constraint.eqn.params["sharding"], len(constraint.outputs[0].shape)
    return sharding.update(spec=jax.P(*sharding.spec, *[None] * (rank - len(sharding.spec))))


def _reshaped(tokens: tuple[int, ...] | list[int], x: jax.Array) -> jax.Array:
    return x.reshape(*tokens, x.shape[-1])


def _resharded(sharding: jax.NamedSharding, x: jax.Array) -> jax.Array:
    return jax.sharding.reshard(x, sharding)
