"""Attention's softmax. Entries outside a row's window are written, but never read."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxfused._kernels.call import Arrays
from jaxfused._kernels.programs.softcap import capped
from jaxfused._kernels.tiles.machine import Mask, both
from jaxfused._kernels.tiles.rows import Chunk
from jaxfused._kernels.tiles.tile import Tile


class _Attention:
    """The logits of a tile, built from whichever operands the call has."""

    def __init__(
        self, tile: Tile, factor: float, softcap: float | None, window: Any, **_: Any
    ) -> None:
        self.tile, self.softcap = tile, softcap
        self.scale: Any = tile.load("scale") if tile.has("scale") else factor
        left, right = window
        self.first = None if left is None else self._query() - left
        self.last = None if right is None else self._query() + right

    def _query(self) -> jax.Array:
        query = self.tile.rows.position(-2)
        return query + self.tile.load("first_row") if self.tile.has("first_row") else query

    def load(self, chunk: Chunk, name: str) -> jax.Array:
        return chunk.load(name, needed=chunk.covering(self.first, self.last))

    def shown(self, chunk: Chunk, values: jax.Array, fill: float) -> jax.Array:
        visible: Mask = chunk.inside
        if self.first is not None:
            visible = both(visible, chunk.columns >= self.first)
        if self.last is not None:
            visible = both(visible, chunk.columns <= self.last)
        if self.tile.has("mask"):
            visible = both(visible, self.load(chunk, "mask") != 0)
        if self.tile.has("bias"):
            visible = both(visible, self.load(chunk, "bias") != -jnp.inf)
        return values if visible is None else jnp.where(visible, values, fill)

    def capped(self, chunk: Chunk) -> tuple[jax.Array, Any]:
        return capped(self.tile, self.load(chunk, "x") * self.scale, self.softcap)

    def logits(self, chunk: Chunk) -> jax.Array:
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

    def probabilities(self, chunk: Chunk, peak: jax.Array, share: jax.Array) -> jax.Array:
        return self.shown(chunk, self.tile.exp(self.logits(chunk) - peak, False) * share, 0)


def forward(tile: Tile, **options: Any) -> None:
    attention = _Attention(tile, **options)
    peak, total = tile.exp_sums(attention.logits, cheap=False)
    share, sunk = attention.shares(peak, total)
    tile.store(lambda chunk: {"y": attention.probabilities(chunk, peak, share)})
    tile.store_per_row(sunk=sunk)


def backward(tile: Tile, **options: Any) -> None:
    attention = _Attention(tile, **options)
    (_backward_from_output if tile.has("y") else _backward_from_logits)(tile, attention)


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
        p = attention.probabilities(chunk, peak, share)
        dlogits = p * (attention.load(chunk, "dy") - mean)
        dx = dlogits * attention.capped(chunk)[1] * attention.scale
        return {"dx": _used(p, dx), "dbias": _used(p, dlogits)}

    tile.store(results)
    tile.store_per_row(dsinks=-sunk * mean)
    if moments:
        tile.store_per_row(dscale=moments[0] - mean * moments[1])
