"""How `fuse` recognises an RMSNorm and the rotary embedding that follows it."""

from collections.abc import Iterator
from typing import NamedTuple

import jax

from jaxfused._fuse import forms
from jaxfused._fuse.graph import Node
from jaxfused._fuse.replacement import Operand, Replacement, operand
from jaxfused._fuse.terms import FLOATS, Axes, Axis, Term
from jaxfused._ops.norms.patterns import spelt_norm
from jaxfused._ops.norms.rope import rms_norm_rope


class _Layout(NamedTuple):
    """The axes of the rotated array, and those that stand for its features once they are paired."""

    whole: Axes
    pair: Axis  # It counts the pairs.
    side: Axis  # It has a pair's two features.

    @property
    def half(self) -> Axes:
        return (*self.whole[:-1], self.pair)

    def unfolded(self, interleaved: bool) -> Axes:
        last = (self.pair, self.side) if interleaved else (self.side, self.pair)
        return (*self.whole[:-1], *last)


class _Half(NamedTuple):
    """The first or the second feature of each pair of `whole`."""

    whole: Term
    side: int
    interleaved: bool


class _Rotation(NamedTuple):
    source: Term
    cos: Term
    sin: Term
    interleaved: bool
    table_axes: Axes


def rotated_norm(term: Term) -> Iterator[Replacement]:
    features = term.axes[-1] if term.axes else None
    if not (features and isinstance(features.size, int)) or features.size % 2 or features.size < 6:
        return
    layout = _Layout(term.axes, Axis("pair", features.size // 2), Axis("side", 2))
    rotation = (_by_swapping if term.primitive == "add" else _by_halves)(term, layout)
    if rotation is None or not {rotation.cos.dtype, rotation.sin.dtype} <= set(FLOATS):
        return
    normalised, constraint = forms.constrained(rotation.source)
    found = spelt_norm(normalised, term.axes)
    if found is None or found.centres or (constraint and constraint.axes != term.axes):
        return

    def constrain(array: jax.Array) -> jax.Array:
        return constraint.node.bind(array)[0] if constraint else array

    def compute(x: jax.Array, scale: jax.Array | None, tables: list[jax.Array]) -> jax.Array:
        cos, sin = (table[..., : layout.pair.size] for table in tables)
        rotated = rms_norm_rope(
            constrain(x),
            scale,
            cos,
            sin,
            epsilon=found.epsilon,
            scale_offset=found.scale_offset,
            interleaved=rotation.interleaved,
            dtype=term.dtype,
        )
        return constrain(rotated)

    tables = [Operand(table, rotation.table_axes) for table in (rotation.cos, rotation.sin)]
    x, scale = Operand(found.x, term.axes), operand(found.scale, (features,))
    yield Replacement(compute, {"x": x, "scale": scale, "tables": tables}, [found.variance.value])


def _by_halves(term: Term, layout: _Layout) -> _Rotation | None:
    """Read `term` as `a * cos - b * sin` joined to `b * cos + a * sin`."""
    joined = _joined(term, layout)
    if joined is None:
        return None
    first, second, interleaved = joined
    upper, lower = _weighted_halves(first, layout), _weighted_halves(second, layout)
    if upper is None or lower is None:
        return None
    source = next(iter(upper)).whole
    a, b = (_Half(source, side, interleaved) for side in (0, 1))
    if set(upper) != {a, b}:
        return None
    (cos, _), (sin, _) = upper[a], upper[b]
    if upper != {a: (cos, 1), b: (sin, -1)} or lower != {b: (cos, 1), a: (sin, 1)}:
        return None
    has_columns = layout.pair in cos.axes and layout.pair in sin.axes
    return _Rotation(source, cos, sin, interleaved, layout.half) if has_columns else None


def _weighted_halves(term: Term, layout: _Layout) -> dict[_Half, tuple[Term, int]] | None:
    """Read `term` as a sum of two halves, and return the table and the sign that each has."""
    number, addends = forms.sum_of(term)
    if number or len(addends) != 2 or any(addend.primitive != "mul" for addend, _ in addends):
        return None
    weighted = {}
    for addend, sign in addends:
        left, right = addend.operands
        for factor, table in ((left, right), (right, left)):
            if half := _half(factor, layout):
                weighted[half] = table, sign
                break
    return weighted if len(weighted) == 2 else None


def _by_swapping(term: Term, layout: _Layout) -> _Rotation | None:
    """Read `term` as `x * cos + concatenate([-b, a]) * sin`, as Hugging Face's models spell it."""
    if any(addend.primitive != "mul" for addend in term.operands):
        return None
    left, right = (addend.operands for addend in term.operands)
    for straight, crossed in ((left, right), (right, left)):
        for swapped, sin in (crossed, crossed[::-1]):
            source = _swapped(swapped, layout)
            if source in straight:
                cos = straight[1 - straight.index(source)]
                if _repeats_its_half(cos, layout) and _repeats_its_half(sin, layout):
                    return _Rotation(source, cos, sin, False, layout.whole)
    return None


def _swapped(term: Term, layout: _Layout) -> Term | None:
    match _joined(term, layout):
        case (first, second, False) if negated := first.inside("neg"):
            a, b = _half(second, layout), _half(negated, layout)
            if a and (a, b) == (_Half(a.whole, 0, False), _Half(a.whole, 1, False)):
                return a.whole
    return None


def _repeats_its_half(table: Term, layout: _Layout) -> bool:
    table, _ = forms.scaled(table)
    joined = _joined(table.without("cos").without("sin"), layout)
    return joined is not None and joined[0] == joined[1] and not joined[2]


def _joined(term: Term, layout: _Layout) -> tuple[Term, Term, bool] | None:
    """If `term` joins two halves, return them and whether it interleaves them."""
    axes = term.unrounded.axes
    if axes[-1:] != layout.whole[-1:]:
        return None
    if term.primitive == "concatenate":
        halves = _two_parts(term, layout.whole[-1], layout.pair)
        return (*halves, False) if halves else None
    if term.primitive != "reshape" or term.node.eqn.params["dimensions"] is not None:
        return None
    [source] = term.node.inputs
    for interleaved in (False, True):
        unfolded = layout._replace(whole=axes).unfolded(interleaved)
        if source.shape == _shape(unfolded):
            halves = _two_parts(Term.of(source, unfolded), layout.side, None)
            return (*halves, interleaved) if halves else None
    return None


def _two_parts(term: Term, axis: Axis | None, part_axis: Axis | None) -> tuple[Term, Term] | None:
    """Return the two equal parts that `term` joins along `axis`, which they call `part_axis`."""
    if term.primitive not in ("concatenate", "stack") or len(term.node.inputs) != 2:
        return None
    (first, second), params = term.node.inputs, term.node.eqn.params
    axes = list(term.unrounded.axes)
    place = params["axis" if term.primitive == "stack" else "dimension"]
    if axes[place] != axis or first.shape != second.shape:
        return None
    axes[place : place + 1] = [] if term.primitive == "stack" else [part_axis]
    return Term.of(first, axes), Term.of(second, axes)


def _half(term: Term, layout: _Layout) -> _Half | None:
    """If `term` is one feature of each pair of an array, say which."""
    if term.primitive not in ("split", "unstack", "slice") or not term.spans(layout.half):
        return None
    node, axes = term.node, list(term.unrounded.axes)
    cut = _cut(node, node.outputs.index(term.unrounded.value))
    if cut is None:
        return None
    (place, side, has_stride), [source] = cut, node.inputs
    if term.primitive == "unstack":
        axes.insert(place, None)
    if axes[place] == layout.pair:
        axes[place] = layout.whole[-1]
        return _Half(Term.of(source, axes), side, has_stride)
    if axes[place] is not None:
        return None

    # The cut is along an axis of size 2, which must have been unfolded from the features.
    axes[place] = layout.side
    unfolded = Term.of(source, axes).unrounded
    if unfolded.primitive != "reshape" or unfolded.node.eqn.params["dimensions"] is not None:
        return None
    [whole] = unfolded.node.inputs
    for interleaved in (False, True):
        if unfolded.spans(layout.unfolded(interleaved)) and whole.shape == _shape(layout.whole):
            return _Half(Term.of(whole, layout.whole), side, interleaved)
    return None


def _cut(node: Node, output: int) -> tuple[int, int, bool] | None:
    """If a result is half of one axis, return the axis, which half, and whether it is strided."""
    params, shape = node.eqn.params, node.inputs[0].shape
    if node.eqn.primitive.name != "slice":
        is_halved = len(node.outputs) == 2 and node.outputs[0].shape == node.outputs[1].shape
        return (params["axis"], output, False) if is_halved else None
    part = node.outputs[0].shape
    places = [i for i, size in enumerate(shape) if part[i] != size]
    if len(places) != 1 or 2 * part[places[0]] != shape[places[0]]:
        return None
    [place] = places
    start = params["start_indices"][place]
    stride = params["strides"][place] if params["strides"] else 1
    starts = {1: (0, part[place]), 2: (0, 1)}.get(stride, ())
    return (place, starts.index(start), stride == 2) if start in starts else None


def _shape(axes: Axes) -> tuple[int, ...]:
    return tuple(axis.size if axis else 1 for axis in axes)
