"""Attention's softmax. Entries outside a row's window are written, but never read."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxfused._kernels.call import Arrays
from jaxfused._kernels.programs.softcap import capped
from jaxfused._kernels.tiles.band import within
from jaxfused._kernels.tiles.machine import Mask, both
from jaxfused._kernels.tiles.rows import Chunk
from jaxfused._kernels.tiles.tile import Tile


class _Attention:
    """The logits of a tile, built from whichever operands the call has."""

    def __init__(self, tile: Tile, first: Any, last: Any, factor: float, softcap: Any) -> None:
        self.tile, self.first, self.last, self.softcap = tile, first, last, softcap
        self.scale: Any = tile.load("scale") if tile.has("scale") else factor
        # Each pass asks for these again, and tracing them once keeps compiling quick.
        self.visible = functools.cache(self._visible)
        self.capped = functools.cache(self._capped)
        self.logits = functools.cache(self._logits)

    def load(self, chunk: Chunk, name: str) -> jax.Array:
        return chunk.load(name, needed=chunk.covering(self.first, self.last))

    def _visible(self, chunk: Chunk) -> Mask:
        visible: Mask = chunk.inside
        if self.first is not None:
            visible = both(visible, chunk.columns >= self.first)
        if self.last is not None:
            visible = both(visible, chunk.columns <= self.last)
        if self.tile.has("mask"):
            visible = both(visible, self.load(chunk, "mask") != 0)
        if self.tile.has("bias"):
            visible = both(visible, self.load(chunk, "bias") != -jnp.inf)
        return visible

    def shown(self, chunk: Chunk, values: jax.Array, fill: float) -> jax.Array:
        visible = self.visible(chunk)
        return values if visible is None else jnp.where(visible, values, fill)

    def _capped(self, chunk: Chunk) -> tuple[jax.Array, Any]:
        return capped(self.tile, self.load(chunk, "x"), self.softcap, self.scale)

    def _logits(self, chunk: Chunk) -> jax.Array:
        logits, _ = self.capped(chunk)
        if self.tile.has("bias"):
            logits += self.load(chunk, "bias")
        return self.shown(chunk, logits, -jnp.inf)

    def shares(self, peak: jax.Array, total: jax.Array) -> tuple[jax.Array, Any]:
        """What turns `exp(logits - peak)` into probabilities, and the sink's probability."""
        if not self.tile.has("sinks"):
            return 1 / total, 0
        sink = self.tile.load("sinks")
        highest = jnp.maximum(peak, sink)
        keys, sunk = jnp.exp(peak - highest), jnp.exp(sink - highest)
        share = 1 / (keys * total + sunk)
        return keys * share, jnp.where(sunk == 0, 0, sunk * share)

    def masses(self, chunk: Chunk, peak: jax.Array) -> jax.Array:
        return self.tile.exp(self.logits(chunk) - peak, cheap=False)


def _in_window(
    body: Callable[[Tile, _Attention], None], tile: Tile, factor: float, softcap: Any, window: Any
) -> None:
    first = last = None
    if window != (None, None):
        query = tile.rows.position(-2) + (tile.load("first_row") if tile.has("first_row") else 0)
        first = None if window[0] is None else query - window[0]
        last = None if window[1] is None else query + window[1]
    within(
        tile, first, last, lambda band: body(band, _Attention(band, first, last, factor, softcap))
    )


def forward(tile: Tile, dtype: Any, **options: Any) -> None:
    _in_window(_forward, tile, **options)


def backward(tile: Tile, dtype: Any, dbias: Any, per_row: Any, **options: Any) -> None:
    _in_window(_backward_from_output if tile.has("y") else _backward_from_logits, tile, **options)


def _forward(tile: Tile, attention: _Attention) -> None:
    peak, total = tile.exp_sums(attention.logits, cheap=False)
    share, sunk = attention.shares(peak, total)
    tile.store(
        lambda chunk: {"y": attention.shown(chunk, attention.masses(chunk, peak) * share, 0)}
    )
    tile.store_per_row(sunk=sunk)


def _used(p: jax.Array, values: jax.Array) -> jax.Array:
    """Only entries with a probability count, which spares reading the mask and bias."""
    return jnp.where(p != 0, values, 0)


def _backward_from_output(tile: Tile, attention: _Attention) -> None:
    def terms(chunk: Chunk) -> list[jax.Array]:
        p = attention.load(chunk, "y")
        return [_used(p, p * attention.load(chunk, "dy")), p]

    # Rounded probabilities do not sum to 1, and a confident row's gradient is that gap.
    weighted, mass = tile.sums(terms)
    sunk = tile.load("sunk") if tile.has("sunk") else 0
    mean = jnp.where(mass == 0, 0, weighted / (mass + sunk))

    def results(chunk: Chunk) -> Arrays:
        p = attention.load(chunk, "y")
        dlogits = _used(p, p * (attention.load(chunk, "dy") - mean))
        return {"dx": dlogits * attention.scale, "dbias": dlogits}

    tile.store(results)
    tile.store_per_row(dsinks=-sunk * mean)


def _backward_from_logits(tile: Tile, attention: _Attention) -> None:
    def weights(chunk: Chunk) -> list[jax.Array]:
        dy = attention.load(chunk, "dy")
        if not tile.has("dscale"):
            return [dy]
        by_scale = attention.load(chunk, "x") * attention.capped(chunk)[1]
        return [dy, by_scale * dy, by_scale]

    peak, total, *sums = tile.exp_sums(attention.logits, weights, cheap=False)
    share, sunk = attention.shares(peak, total)
    mean, *moments = (jnp.where(total == 0, 0, value * share) for value in sums)

    def results(chunk: Chunk) -> Arrays:
        mass = attention.masses(chunk, peak)
        dlogits = _used(mass, mass * share * (attention.load(chunk, "dy") - mean))
        slope = attention.capped(chunk)[1]
        dx = dlogits * slope * attention.scale
        return {"dx": dx if attention.softcap is None else _used(mass, dx), "dbias": dlogits}

    tile.store(results)
    tile.store_per_row(dsinks=-sunk * mean)
    if moments:
        tile.store_per_row(dscale=moments[0] - mean * moments[1])
