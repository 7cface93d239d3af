"""Finds out how a call is tiled without compiling it, so that no test names a tuned number."""

import contextlib
import dataclasses
import functools
from unittest import mock

import jax

from jaxfused._dispatch import lowering
from jaxfused._kernels.cards import H100, Card
from jaxfused._kernels.tiles import grid
from jaxfused._kernels.tiles.layout import Layout
from jaxfused._kernels.tiles.tiling import over_statistics
from jaxfused._ops.top_k.kernels import wide_top_k
from tests.kernels.variants import VARIANTS
from tests.ops.harness import check, is_float, program, split
from tests.support import normal


class _SmallCard(Card):
    """A few rows fill it, so the tilings for a full card run on small arrays."""

    cluster_blocks = H100.cluster_blocks


SMALL_CARD = _SmallCard(H100.name, H100.capability, multiprocessors=4)

# Sizes that no other axis of a call has, by which to recognise the input's axes in it.
_MARKERS = (5, 7, 22)


@contextlib.contextmanager
def recorded_calls():
    """Collects the calls that are lowered, giving their card `SMALL_CARD`'s size."""
    calls, describe = [], lowering._describe

    def record(*args):
        call = describe(*args)
        card = _SmallCard(**vars(call.card) | {"multiprocessors": SMALL_CARD.multiprocessors})
        call = dataclasses.replace(call, card=card)
        if call.kernels:
            calls.append(call)
        return call

    with mock.patch.object(lowering, "_describe", record):
        yield calls


def _uncached():
    """A `through` that is new each time, so that no program lowered earlier is reused."""
    return lambda fn: fn


@functools.cache
def _marked_calls(variant, dtype):
    op, arguments = VARIANTS[variant](normal(_MARKERS, dtype))
    arrays, options = split(arguments)
    outputs = jax.tree.leaves(jax.eval_shape(functools.partial(op, **options), **arrays))
    with recorded_calls() as calls:
        both = program(op, _uncached(), **options, implementation="xla")
        both.lower(arrays, list(filter(is_float, outputs)))
    return calls


def planned_calls(variant, dtype, shape, card=SMALL_CARD):
    """The forward and the backward call of a variant."""
    sizes = dict(zip(_MARKERS, shape, strict=True)) | {_MARKERS[-1] // 2: shape[-1] // 2}

    def resized(types):
        return {
            name: jax.ShapeDtypeStruct([sizes.get(n, n) for n in array.shape], array.dtype)
            for name, array in types.items()
        }

    return [
        dataclasses.replace(c, operands=resized(c.operands), results=resized(c.results), card=card)
        for c in _marked_calls(variant, dtype)
    ]


def tiling_of(call):
    """The call's `Tiling`, or None for a top-k by blocks, which has none."""
    with (
        mock.patch.object(grid, "over_rows", lambda call, arrays, launch, body, tiles: tiles),
        mock.patch.object(wide_top_k, "run", lambda *_: None),
    ):
        return call.kernels.run(call, dict(call.operands), None)


def blocks_of(call, tiling):
    """How many tiles the rows of one sum make, or all the rows where there is no sum."""
    layout = Layout(call)
    return -(-layout.count(layout.along) // tiling.rows)


def modes_of(call):
    """The names of the code paths that the call's tiling takes."""
    tiling = tiling_of(call)
    if tiling is None:
        return {"by_blocks"}
    tiles_each = blocks_of(call, tiling) / tiling.partials if tiling.partials else 1
    modes = {
        "held": tiling.steps == tiling.spans == 1,
        "streamed": tiling.steps > 1,
        "split": tiling.spans > 1,
        "split_by_warp": tiling.spans > 1 and tiling.warps == 1,
        "finished_together": (
            call.op == "cross_entropy"
            and tiling.rows == 1 < tiling.spans
            and over_statistics(call, tiling).rows > 1
        ),
        "several_rows": tiling.rows > 1,
        "realigned": tiling.realigned,
        "banded": tiling.bands,
        "strided": call.strided,
        "sum_per_tile": Layout(call).accumulates and tiles_each == 1,
        "sum_of_tiles": tiles_each > 1,
        "reloads": tiling.reloads,
        "keeps_weights": tiling.keeps_weights,
    }
    return {name for name, taken in modes.items() if taken}


def checked_calls(variant, implementation, dtype, shape):
    """Judges a variant against its oracle, and returns the calls that really ran."""
    op, arguments = VARIANTS[variant](normal(shape, dtype, std=2))
    with recorded_calls() as calls:
        check(op, implementation, through=_uncached(), **arguments)
    return calls


@contextlib.contextmanager
def subject(*facts):
    """Says in a failure which of a test's many cases it was."""
    try:
        yield
    except Exception as error:
        error.add_note(f"For {', '.join(map(str, facts))}")
        raise
