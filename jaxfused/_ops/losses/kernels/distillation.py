"""The kernels of `distillation_loss`.

A KL divergence takes one pass over both rows. The Jensen-Shannon divergence needs both normalisers
before it can mix the models, so it takes two: on Hopper from a cluster's shared memory, and
elsewhere from registers or partly from the L2 cache. The backward kernel reduces nothing.
"""

import math
import sys

import jax
import jax.numpy as jnp

from jaxfused._kernels.call import Arrays, RowCall
from jaxfused._kernels.language import Chunk, Tile, Values
from jaxfused._kernels.row import unfused
from jaxfused._kernels.tiles import tiling
from jaxfused._kernels.tiles.grid import row_kernel
from jaxfused._ops.losses.divergence import MODELS, Divergence, other, reconciled


class _Distributions:
    """Both models' rows, once their peaks and the sums of their masses are known."""

    def __init__(self, tile: Tile, scale: float, peaks: Arrays, totals: Arrays) -> None:
        self._tile, self._scale, self._peaks, self._totals = tile, scale, peaks, totals
        # Otherwise a compiler may fuse another product for each model, and part equal ones.
        self._log_totals = {model: unfused(tile.log2(total)) for model, total in totals.items()}

    def logs(self, chunk: Chunk) -> Arrays:
        """The log-probabilities. The peak goes first, so that a common offset costs no digits."""
        gaps = {m: chunk.load(f"{m}logits", -jnp.inf) - self._peaks[m] for m in MODELS}
        return {model: gap * self._scale - self._log_totals[model] for model, gap in gaps.items()}

    def finish(self, divergence: Divergence, bits: Arrays) -> None:
        """Store the loss, and all that the backward kernel starts from."""
        first, second = self._totals.values()
        bits = {m: jnp.where(first * second > 0, own, jnp.nan) for m, own in bits.items()}
        kinds = {"peak": self._peaks, "total": self._totals, "bits": bits}
        saved = {m + kind: own for kind, arrays in kinds.items() for m, own in arrays.items()}
        self._tile.store_per_row(loss=divergence.loss(bits), **saved)


def _log_of_ratio(above: jax.Array, below: jax.Array) -> jax.Array:
    """`log(above / below)`. It is exactly 0 for equal numbers, whose quotient need not be 1."""
    size = jnp.log1p(abs(above - below) / jnp.minimum(above, below))
    return jnp.where(above < below, -size, size)


def _by_model(models: tuple[str, str], values: Values) -> Arrays:
    return dict(zip(models, values, strict=True))


def kullback_leibler(tile: Tile, divergence: Divergence) -> None:
    [model] = divergence.weights
    models, scale = (model, other(model)), divergence.scale
    first, second = (f"{own}logits" for own in models)
    *peaks, total, other_total, lead = tile.paired_sums(first, second, scale, lead=True)
    other_total = jnp.where(lead == 0, reconciled(other_total, total), other_total)
    bits = lead / total * scale + _log_of_ratio(other_total, total) * math.log2(math.e)
    totals = _by_model(models, [total, other_total])
    _Distributions(tile, scale, _by_model(models, peaks), totals).finish(divergence, {model: bits})


def jensen_shannon(tile: Tile, divergence: Divergence) -> None:
    scale = divergence.scale
    *peaks, total, teacher_total = tile.paired_sums("logits", "teacher_logits", scale)
    totals = _by_model(MODELS, [total, reconciled(teacher_total, total)])
    rows = _Distributions(tile, scale, _by_model(MODELS, peaks), totals)
    bits = tile.sums(lambda chunk: list(divergence.terms(tile, rows.logs(chunk)).values()))
    rows.finish(divergence, _by_model(MODELS, bits))


def backward(tile: Tile, divergence: Divergence, models: tuple[str, ...]) -> None:
    peaks, totals = ({m: tile.load(m + kind) for m in MODELS} for kind in ("peak", "total"))
    rows = _Distributions(tile, divergence.scale, peaks, totals)
    bits = {model: tile.load(f"{model}bits") for model in divergence.weights}
    factors = {model: tile.load("dloss") * divergence.slope_factor(model) for model in models}

    def results(chunk: Chunk) -> Arrays:
        logs = rows.logs(chunk)
        return {f"d{m}logits": divergence.slopes(tile, logs, bits, m) * factors[m] for m in models}

    tile.store(results)


def _clusters_from(call: RowCall) -> int:
    """Past what registers hold. On float32, a cluster has no fast logarithm and little room."""
    return call.card.most_held // 2 + 1 if call.main.dtype.itemsize == 2 else sys.maxsize


KULLBACK_LEIBLER = row_kernel(kullback_leibler, lambda call: tiling.for_reducing(call, held=2))
JENSEN_SHANNON = row_kernel(
    jensen_shannon, lambda call: tiling.for_normalising(call, held=3), _clusters_from
)
BACKWARD = row_kernel(backward, tiling.for_mapping)
