"""The cross-entropy's kernels. Each reads the logits once, and the backward one writes once."""

import functools

import jax
import jax.numpy as jnp

from jaxfused._kernels.call import Arrays, RowCall
from jaxfused._kernels.language import Chunk, Tile
from jaxfused._kernels.softcap import capped
from jaxfused._kernels.tiles import tiling
from jaxfused._kernels.tiles.grid import row_kernel

_MOST_SAFE_CAP = 32  # float32 holds the sum of 2^30 times exp(2 * cap).


def _where_visible(tile: Tile, chunk: Chunk, values: jax.Array, fill: float) -> jax.Array:
    return jnp.where(chunk.load("where") != 0, values, fill) if tile.has("where") else values


def _counted(
    tile: Tile, values: jax.Array, classes: int | jax.Array, ignore_index: int | None
) -> jax.Array:
    """`values`, but NaN for a label that is no class and 0 for a row that does not count."""
    label = tile.load("labels")
    values = jnp.where((label >= 0) & (label < tile.width), values, jnp.nan)
    if ignore_index is not None:
        values = jnp.where(label == ignore_index, 0, values)
    return jnp.where(classes == 0, 0, values) if tile.has("where") else values


def forward(
    tile: Tile, ignore_index: int | None, smoothing: float, z_loss: float, softcap: float | None
) -> None:
    def logits(chunk: Chunk) -> jax.Array:
        return capped(tile, chunk.load("logits", -jnp.inf), softcap)[0]

    def visible_logits(chunk: Chunk) -> jax.Array:
        visible = _where_visible(tile, chunk, logits(chunk), -jnp.inf)
        if softcap is None or chunk.inside is None:
            return visible
        return jnp.where(chunk.inside, visible, -jnp.inf)  # The cap has raised the padding.

    @functools.cache
    def label_logit() -> jax.Array:
        return capped(tile, tile.pick("logits", at="labels"), softcap)[0]

    # If the label's logit is asked for now, it arrives during the reduction. Where devices share
    # the row it is asked for later, so that it travels with the sums.
    if not tile.call.row.across:
        label_logit()
    if smoothing:  # Logits are averaged relative to one, so that shifting the row changes nothing.
        pivot = jnp.where(abs(label_logit()) < jnp.inf, label_logit(), 0)

    def plain_terms(chunk: Chunk) -> list[jax.Array]:
        terms = [logits(chunk) - pivot] if smoothing else []
        terms += [jnp.ones(chunk.columns.shape, jnp.float32)] if tile.has("where") else []
        return [_where_visible(tile, chunk, term, 0) for term in terms]

    if softcap and softcap <= _MOST_SAFE_CAP and tile.call.main.dtype.itemsize == 2:
        peak = label_logit()  # No logit is far enough from it to overflow, so none is sought.

        def terms(chunk: Chunk) -> list[jax.Array]:
            masses = _where_visible(tile, chunk, tile.exp(logits(chunk) - peak), 0)
            return [masses, *plain_terms(chunk)]

        total, *sums = tile.sums(terms)
    else:
        peak, total, *sums = tile.exp_sums(visible_logits, plain=plain_terms)
    classes = sums[-1] if tile.has("where") else tile.width
    target = label_logit() - peak
    if smoothing:
        own = (1 - smoothing) * target if smoothing < 1 else 0  # 0 times -inf is NaN.
        target = own + smoothing * (sums[0] / classes + (pivot - peak))
    loss = jnp.log(total) - target
    if z_loss:
        loss += z_loss * (peak + jnp.log(total)) ** 2
    loss = _counted(tile, loss, classes, ignore_index)
    tile.store_per_row(loss=loss, peak=peak, total=total, classes=classes)


def backward(
    tile: Tile, ignore_index: int | None, smoothing: float, z_loss: float, softcap: float | None
) -> None:
    label, peak, total = tile.load("labels"), tile.load("peak"), tile.load("total")
    classes = tile.load("classes") if tile.has("where") else tile.width
    dloss = _counted(tile, tile.load("dloss"), classes, ignore_index)
    counts = _counted(tile, jnp.float32(1), classes, ignore_index) != 0
    share = (1 + 2 * z_loss * (peak + jnp.log(total))) / total if z_loss else 1 / total

    def results(chunk: Chunk) -> Arrays:
        logits, slope = capped(tile, chunk.load("logits"), softcap)
        dlogits = tile.exp(logits - peak) * share
        dlogits = _where_visible(
            tile, chunk, dlogits - smoothing / classes if smoothing else dlogits, 0
        )
        is_label = chunk.columns == label
        dlogits = jnp.where(is_label, dlogits - (1 - smoothing), dlogits)
        if softcap is not None:
            dlogits *= jnp.where(
                is_label, slope, _where_visible(tile, chunk, jnp.asarray(slope), 0)
            )
        return {"dlogits": jnp.where(counts, dlogits * dloss, 0)}

    tile.store(results)


def _forward_tiling(call: RowCall) -> tiling.Tiling:
    return tiling.for_reducing(call, "where" in call.operands and call.width_of("where") > 1)


FORWARD = row_kernel(forward, _forward_tiling)
BACKWARD = row_kernel(
    backward, tiling.for_mapping, prefers_pallas=lambda call: call.width % tiling.VECTOR != 0
)
