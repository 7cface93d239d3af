"""The kernels of attention's softmax. They write entries outside a window, but read none."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxfused._kernels.call import Arrays, RowCall
from jaxfused._kernels.softcap import capped
from jaxfused._kernels.tiles.band import with_bands, within
from jaxfused._kernels.tiles.grid import row_kernel
from jaxfused._kernels.tiles.machine import Mask, both
from jaxfused._kernels.tiles.rows import RegisterChunk
from jaxfused._kernels.tiles.summing import for_gradients
from jaxfused._kernels.tiles.tile import RegisterTile
from jaxfused._kernels.tiles.tiling import Tiling
from jaxfused._kernels.types import Scalar

# How many keys before and after its own position a query sees. None is no limit.
Window = tuple[int | None, int | None]


class _Attention:
    """The logits of a tile, built from whichever operands the call has."""

    def __init__(
        self,
        tile: RegisterTile,
        first: jax.Array | None,
        last: jax.Array | None,
        factor: float,
        softcap: float | None,
    ) -> None:
        """Each row sees the columns from `first` to `last`, where None is no limit."""
        self.tile, self.first, self.last, self.softcap = tile, first, last, softcap
        self.scale: Scalar = tile.load("scale") if tile.has("scale") else factor
        # Each pass asks for these again, and tracing them once keeps compiling quick.
        self.visible = functools.cache(self._visible)
        self.capped = functools.cache(self._capped)
        self.logits = functools.cache(self._logits)

    def load(self, chunk: RegisterChunk, name: str) -> jax.Array:
        return chunk.load(name, needed=chunk.covering(self.first, self.last))

    def _visible(self, chunk: RegisterChunk) -> Mask:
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

    def where_visible(self, chunk: RegisterChunk, values: jax.Array, fill: float) -> jax.Array:
        visible = self.visible(chunk)
        return values if visible is None else jnp.where(visible, values, fill)

    def _capped(self, chunk: RegisterChunk) -> tuple[jax.Array, Scalar]:
        scale = self.scale if self.tile.has("scale") or self.scale != 1 else None
        return capped(self.tile, self.load(chunk, "x"), self.softcap, scale)

    def _logits(self, chunk: RegisterChunk) -> jax.Array:
        logits, _ = self.capped(chunk)
        if self.tile.has("bias"):
            logits += self.load(chunk, "bias")
        return self.where_visible(chunk, logits, -jnp.inf)

    def shares(self, peak: jax.Array, total: jax.Array) -> tuple[jax.Array, Scalar]:
        """The factor that turns masses into probabilities, and the sink's probability."""
        if not self.tile.has("sinks"):
            return 1 / total, 0
        sink = self.tile.load("sinks")
        highest = jnp.maximum(peak, sink)
        keys, sink_mass = jnp.exp(peak - highest), jnp.exp(sink - highest)
        share = 1 / (keys * total + sink_mass)
        return keys * share, jnp.where(sink_mass == 0, 0, sink_mass * share)

    def masses(self, chunk: RegisterChunk, peak: jax.Array) -> jax.Array:
        return self.tile.exp(self.logits(chunk) - peak)


def _in_window(
    body: Callable[[RegisterTile, _Attention], None],
    tile: RegisterTile,
    factor: float,
    softcap: float | None,
    window: Window,
) -> None:
    """Run `body` on the band of columns that the window leaves visible."""
    first = last = None
    if window != (None, None):
        query = tile.rows.position(-2) + (tile.load("first_row") if tile.has("first_row") else 0)
        first = None if window[0] is None else query - window[0]
        last = None if window[1] is None else query + window[1]

    def on_band(band: RegisterTile) -> None:
        body(band, _Attention(band, first, last, factor, softcap))

    within(tile, first, last, on_band)


def forward(
    tile: RegisterTile, factor: float, softcap: float | None, window: Window, **_: object
) -> None:
    _in_window(_forward, tile, factor, softcap, window)


def backward(
    tile: RegisterTile, factor: float, softcap: float | None, window: Window, **_: object
) -> None:
    body = _backward_from_output if tile.has("y") else _backward_from_logits
    _in_window(body, tile, factor, softcap, window)


def _forward(tile: RegisterTile, attention: _Attention) -> None:
    peak, total = tile.exp_sums(attention.logits)
    share, sink_share = attention.shares(peak, total)
    tile.store(
        lambda chunk: {
            "y": attention.where_visible(chunk, attention.masses(chunk, peak) * share, 0)
        }
    )
    tile.store_per_row(sink_share=sink_share)


def _used(p: jax.Array, values: jax.Array) -> jax.Array:
    """Only entries with a probability count, which spares reading the mask and bias."""
    return jnp.where(p != 0, values, 0)


def _backward_from_output(tile: RegisterTile, attention: _Attention) -> None:
    def terms(chunk: RegisterChunk) -> list[jax.Array]:
        p = attention.load(chunk, "y")
        return [_used(p, p * attention.load(chunk, "dy")), p]

    # Rounded probabilities do not sum to 1, and a confident row's gradient is that gap.
    weighted, mass = tile.sums(terms)
    sink_share = tile.load("sink_share") if tile.has("sink_share") else 0
    mean = jnp.where(mass == 0, 0, weighted / (mass + sink_share))

    def results(chunk: RegisterChunk) -> Arrays:
        p = attention.load(chunk, "y")
        dlogits = _used(p, p * (attention.load(chunk, "dy") - mean))
        return {"dx": dlogits * attention.scale, "dbias": dlogits}

    tile.store(results)
    tile.store_per_row(dsinks=-sink_share * mean)


def _backward_from_logits(tile: RegisterTile, attention: _Attention) -> None:
    def weights(chunk: RegisterChunk) -> list[jax.Array]:
        dy = attention.load(chunk, "dy")
        if not tile.has("dscale"):
            return [dy]
        by_scale = attention.load(chunk, "x") * attention.capped(chunk)[1]
        return [dy, by_scale * dy, by_scale]

    peak, total, *sums = tile.exp_sums(attention.logits, weights)
    share, sink_share = attention.shares(peak, total)
    mean, *moments = (jnp.where(total == 0, 0, value * share) for value in sums)

    def results(chunk: RegisterChunk) -> Arrays:
        mass = attention.masses(chunk, peak)
        dlogits = _used(mass, mass * share * (attention.load(chunk, "dy") - mean))
        slope = attention.capped(chunk)[1]
        dx = dlogits * slope * attention.scale
        return {"dx": dx if attention.softcap is None else _used(mass, dx), "dbias": dlogits}

    tile.store(results)
    tile.store_per_row(dsinks=-sink_share * mean)
    if moments:
        tile.store_per_row(dscale=moments[0] - mean * moments[1])


def _tiling(call: RowCall, held: int) -> Tiling:
    tiling, window = for_gradients(call, held), call.options["window"]
    if window == (None, None):
        return tiling
    # Each band adds to the compile time, so only the heaviest arithmetic gets four.
    heavy = held == 3 or not call.operands.keys().isdisjoint(["mask", "bias"])
    return with_bands(call, tiling, window, most=4 if heavy and not call.sums.names else 2)


def _recomputes(call: RowCall) -> bool:
    return "y" not in call.operands


FORWARD = row_kernel(forward, lambda call: _tiling(call, held=1))
BACKWARD = row_kernel(
    backward,
    lambda call: _tiling(call, held=3 if _recomputes(call) else 2),
    prefers_pallas=_recomputes,
)
