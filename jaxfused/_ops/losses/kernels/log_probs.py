"""The kernels of `log_probs`. Each reads the logits once, and the backward one writes once.

A logit's gap is its distance below the row's peak. Gaps are taken before the temperature and are
what the entropy averages, so that an offset common to the row costs no precision.
"""

import jax
import jax.numpy as jnp

from jaxfused._kernels.call import Arrays
from jaxfused._kernels.language import LOWEST, Chunk, Tile
from jaxfused._kernels.softcap import capped
from jaxfused._kernels.tiles import tiling
from jaxfused._kernels.tiles.grid import row_kernel
from jaxfused._kernels.types import Scalar


def _inverse_temperature(tile: Tile) -> Scalar:
    if not tile.has("temperature"):
        return 1.0
    temperature = tile.load("temperature")
    return jnp.where(temperature > 0, 1 / temperature, jnp.nan)


def _if_a_class(tile: Tile, values: jax.Array) -> jax.Array:
    label = tile.load("labels")
    return jnp.where((label >= 0) & (label < tile.width), values, jnp.nan)


def _unless_ignored(tile: Tile, values: jax.Array, ignore_index: int | None) -> jax.Array:
    if ignore_index is None:
        return values
    return jnp.where(tile.load("labels") == ignore_index, 0, values)


def forward(tile: Tile, ignore_index: int | None, softcap: float | None) -> None:
    def logits(chunk: Chunk) -> jax.Array:
        values = capped(tile, chunk.load("logits", -jnp.inf), softcap)[0]
        if softcap is None or chunk.inside is None:
            return values
        return jnp.where(chunk.inside, values, -jnp.inf)  # The cap has raised the padding.

    # If the label's logit is asked for now, it arrives during the reduction. Where devices share
    # the row it is asked for later, so that it travels with the sums.
    picked = None if tile.call.row.across else tile.pick("logits", at="labels")
    scale = _inverse_temperature(tile)
    peak, total, moment = tile.moments(logits, scale)
    picked = tile.pick("logits", at="labels") if picked is None else picked
    label_gap, log_total = capped(tile, picked, softcap)[0] - peak, jnp.log(total)
    results = {
        "log_prob": _if_a_class(tile, label_gap * scale - log_total),
        "entropy": log_total - moment / total * scale,
        "logsumexp": peak * scale + log_total,
    }
    results = {name: _unless_ignored(tile, a, ignore_index) for name, a in results.items()}
    tile.store_per_row(**results, peak=peak, total=total, moment=moment)


def backward(tile: Tile, ignore_index: int | None, softcap: float | None) -> None:
    scale, label, peak = _inverse_temperature(tile), tile.load("labels"), tile.load("peak")
    share = 1 / tile.load("total")
    # The gradient is `mass * (level + tilt * gap)`, and `own` more at the label.
    own = _if_a_class(tile, tile.load("dlog_prob") * scale)
    tilt = -tile.load("dentropy") * scale * scale * share
    level = (tile.load("dlogsumexp") * scale - own - tilt * tile.load("moment")) * share

    def results(chunk: Chunk) -> Arrays:
        logits, slope = capped(tile, chunk.load("logits"), softcap)
        mass = tile.exp((logits - peak) * scale)
        dlogits = mass * level + mass * jnp.maximum(logits - peak, LOWEST) * tilt
        dlogits = jnp.where(chunk.columns == label, dlogits + own, dlogits) * slope
        return {"dlogits": _unless_ignored(tile, dlogits, ignore_index)}

    tile.store(results)


FORWARD = row_kernel(forward, tiling.for_reducing)
BACKWARD = row_kernel(backward, tiling.for_mapping)
