"""The passes over two models' stored log-probabilities, which give divergences and gradients.

Each row of these steps is one group of one token's classes, so that a group's offset is a number
for each row. Kernels and references have the same arithmetic.
"""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxfused._dispatch.op import Apply
from jaxfused._dispatch.row_op import RowOp
from jaxfused._kernels.call import Arrays, RowCall
from jaxfused._kernels.cards import WARP
from jaxfused._kernels.language import Chunk, Tile
from jaxfused._kernels.matrices.product import COLUMN_UNIT
from jaxfused._kernels.row import Row, widen
from jaxfused._kernels.tiles.grid import row_kernel
from jaxfused._kernels.tiles.tiling import Tiling, next_power_of_two
from jaxfused._kernels.types import DType
from jaxfused._ops.loss_head.logits import LogProbabilities
from jaxfused._ops.losses.divergence import MODELS, Divergence, Logarithms

# The threads that share a row. Fewer take fewer shuffles, and four still read whole sectors.
_THREADS_A_ROW = 4
_WARPS = 4

Load = Callable[[str], jax.Array]  # Gives an operand by name, widened.


@dataclass(frozen=True)
class Gradient:
    """A model whose logits' gradient is wanted."""

    model: str
    dtype: DType
    softcap: float | None
    hides: bool  # Whether a bias may hide some of its classes.


def _logs(gaps: Load, per_row: Load) -> Arrays:
    logs = {model: gaps(f"{model}gaps") + per_row(f"{model}offsets") for model in MODELS}
    dtype = jnp.result_type(*logs.values())
    return {model: log.astype(dtype) for model, log in logs.items()}


def _slopes(
    math: Logarithms, divergence: Divergence, of: Gradient, logs: Arrays, per_row: Load
) -> jax.Array:
    model = of.model
    bits = {model: per_row(f"{model}bits")} if model in divergence.weights else {}
    slopes = divergence.slopes(math, logs, bits, model)
    is_hidden = logs[model] == -jnp.inf
    if of.softcap is not None:
        scaled = jnp.where(is_hidden, 0, logs[model] + per_row(f"{model}logsumexp"))
        # Padding is far below the cap's range, where the square would overflow.
        tanh = jnp.maximum(scaled * (1 / (divergence.scale * of.softcap)), -1)
        slopes *= 1 - tanh * tanh
    return jnp.where(is_hidden, 0, slopes) if of.hides else slopes


def _body(
    tile: Tile, name: str, divergence: Divergence, sums_terms: bool, wanted: tuple[Gradient, ...]
) -> None:
    def terms(chunk: Chunk) -> list[jax.Array]:
        return list(divergence.terms(tile, _logs(chunk.load, tile.load)).values())

    def gradients(chunk: Chunk) -> Arrays:
        logs = _logs(chunk.load, tile.load)
        return {
            f"d{of.model}logits": _slopes(tile, divergence, of, logs, tile.load) for of in wanted
        }

    sums = tile.sums(terms) if sums_terms else []
    tile.store(gradients)
    tile.store_per_row(
        **{f"{m}terms": own for m, own in zip(divergence.weights, sums, strict=False)}
    )


def _tiling(call: RowCall) -> Tiling:
    chunk = _THREADS_A_ROW * 16 // call.main.dtype.itemsize
    rows = min(_WARPS * WARP // _THREADS_A_ROW, next_power_of_two(call.rows))
    return Tiling(rows, chunk, COLUMN_UNIT // chunk, _WARPS)


@dataclass(frozen=True)
class _Pass(RowOp):
    """Sums each group's terms of the divergences, or makes the `wanted` gradients, or both."""

    name: str
    divergence: Divergence
    sums_terms: bool
    wanted: tuple[Gradient, ...]

    kernels = row_kernel(_body, _tiling)

    def reference(self, **operands: jax.Array) -> Arrays:
        def load(name: str) -> jax.Array:
            return widen(operands[name])

        logs = _logs(load, load)
        terms = self.divergence.terms(jnp, logs) if self.sums_terms else {}
        results = {f"{model}terms": self.row.sum(own) for model, own in terms.items()}
        for of in self.wanted:
            slopes = _slopes(jnp, self.divergence, of, logs, load)
            results[f"d{of.model}logits"] = slopes.astype(of.dtype)
        return results


def compare(
    apply: Apply,
    name: str,
    classes: Row,
    divergence: Divergence,
    models: dict[str, LogProbabilities],
    wanted: tuple[Gradient, ...],
) -> tuple[jax.Array, Arrays]:
    """Each token's loss, and the `wanted` models' logit gradients, divided by `slope_factor`."""
    operands = {}
    for model, (gaps, offsets, _) in models.items():
        operands[f"{model}gaps"] = gaps.reshape(*offsets.shape, COLUMN_UNIT)
        operands[f"{model}offsets"] = offsets[..., None]
    per_token = {
        f"{of.model}logsumexp": models[of.model].logsumexp[:, None, None]
        for of in wanted
        if of.softcap is not None
    }

    def run(sums_terms: bool, wanted: tuple[Gradient, ...]) -> Arrays:
        step = _Pass(Row(), f"{name}_backward" if wanted else name, divergence, sums_terms, wanted)
        return apply(step, **operands, **(per_token if wanted else {}))

    # The gradient of `KL(p, q)` in the logits of `p` needs the KL itself, and so a second pass.
    takes_two = any(of.model in divergence.weights for of in wanted)
    results = run(True, () if takes_two else wanted)
    first, second = (found.logsumexp for found in models.values())
    is_valid = ~(jnp.isnan(first) | jnp.isnan(second))
    bits = {
        model: jnp.where(is_valid, classes.sum(results[f"{model}terms"][..., 0])[:, 0], jnp.nan)
        for model in divergence.weights
    }
    if takes_two:
        per_token |= {f"{model}bits": own[:, None, None] for model, own in bits.items()}
        results = run(False, wanted)
    gradients = {
        of.model: results[f"d{of.model}logits"].reshape(models[of.model].gaps.shape)
        for of in wanted
    }
    return divergence.loss(bits), gradients
