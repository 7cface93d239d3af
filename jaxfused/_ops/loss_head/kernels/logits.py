"""A product whose logits stay in registers, where they become statistics or gradients.

For a cross-entropy it also stores the masses `exp(logit - peak)`. A row's gradient is its masses
times one number, which can move to the other factor of the two products that follow. So nothing
else has to read or write an array of the logits' size.

That needs one `peak` for the row before its logits are known. Floats have the range for a guess:
the highest of the row's first logits. A block that is far above the guess uses its own peak, and
`rescale.py` then mends the rows, if there are any, whose blocks disagree.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxfused._kernels.call import Arrays, Call
from jaxfused._kernels.language import LOWEST
from jaxfused._kernels.matrices.pointers import multiplying
from jaxfused._kernels.matrices.product import (
    COLUMN_UNIT,
    Block,
    Columns,
    Multiply,
    RowProduct,
    Strip,
    Term,
)
from jaxfused._kernels.row import Row
from jaxfused._kernels.softcap import capped
from jaxfused._kernels.types import Scalar

# How far a logit may be above the guess. The rest of the exponent is for the sum and its inverse.
HEADROOM = 40.0
UNDERFLOW = -1e4  # Stands for a lower log-probability where that is multiplied by its mass of 0.
_GUESSED_FROM = 256  # Classes.
BIAS = Columns("bias")
_SUMS = ("label", "others", "moment", "spread")


class Logits(NamedTuple):
    strip: Strip
    values: jax.Array  # Capped, and -inf for padding and for hidden classes.
    slopes: Scalar  # Of the cap.
    is_shown: jax.Array | None  # Which classes the bias does not hide, where that matters.


def logits_of(block: Block, strip: Strip) -> Logits:
    [values], options, is_shown = strip.totals, block.call.options, None
    if block.has("bias"):
        bias = strip.bias(BIAS)
        values += bias
        # A bias of -inf hides its class. Without these two options, the sum above sees to that.
        if options["softcap"] is not None or block.has("spread"):
            is_shown = bias != -jnp.inf
    values, slopes = capped(block.math, values, options["softcap"])
    if is_shown is not None:
        values = jnp.where(is_shown, values, -jnp.inf)
    return Logits(strip, strip.before(options["classes"], values, -jnp.inf), slopes, is_shown)


def has_bias_or_softcap(call: Call) -> bool:
    """Whether the logits differ from the totals, and so take registers of their own."""
    return "bias" in call.operands or call.options["softcap"] is not None


def peaks_of(block: Block, logits: list[Logits]) -> jax.Array:
    peaks = block.row_max([own.values for own in logits])
    return jnp.where(peaks > LOWEST, peaks, LOWEST)


def _guess(block: Block) -> None:
    block.store_per_row(
        "peak", peaks_of(block, [logits_of(block, strip) for strip in block.strips()])
    )


def _statistics(block: Block) -> None:
    labels, logits = block.per_row("labels"), [logits_of(block, strip) for strip in block.strips()]
    peaks = peaks_of(block, logits)
    if block.has("guess"):
        guess = block.per_row("guess")
        peaks = jnp.where(peaks - guess > HEADROOM, peaks, guess)
    block.store_per_row("peak", peaks)

    scale = block.per_row("inverse_temperature") if block.has("inverse_temperature") else None
    for strip, values, slopes, is_shown in logits:
        gaps, is_label = values - peaks, strip.is_column(labels)
        if scale is not None:
            gaps *= scale
        masses = jnp.where(is_label, 0, block.math.exp(gaps))
        block.add_per_row("others", masses)
        block.add_per_row("label", jnp.where(is_label, values, 0))
        if block.has("moment"):
            block.add_per_row("moment", masses * jnp.maximum(gaps, UNDERFLOW))
        if block.has("spread"):
            shown = gaps if is_shown is None else jnp.where(is_shown, gaps, 0)
            block.add_per_row("spread", strip.before(block.call.options["classes"], shown, 0))
        if block.has("masses"):
            strip.store({Columns("masses"): masses * slopes})
        if block.has("slopes"):
            strip.store({Columns("slopes"): jnp.asarray(slopes)})


def _gradient(block: Block) -> None:
    names = "labels", "peak", "log_total", "flat", "tilt", "at_label"
    labels, peak, log_total, flat, tilt, at_label = map(block.per_row, names)
    scale = block.per_row("inverse_temperature") if block.has("inverse_temperature") else 1
    for strip in block.strips():
        logits = logits_of(block, strip)
        logs = (logits.values - peak) * scale - log_total
        probabilities, logs = block.math.exp(logs), jnp.maximum(logs, UNDERFLOW)
        dlogits = probabilities * (flat + tilt * logs)
        if block.has("moment"):
            block.add_per_row("moment", dlogits * logs)
        dlogits = jnp.where(strip.is_column(labels), dlogits + at_label, dlogits)
        strip.store({Columns("dlogits"): dlogits * scale * logits.slopes})


def _product(name: str, epilogue: Callable[[Block], None], call: Call) -> RowProduct:
    transposed = call.options["transposed"]
    stored = ("masses", "slopes", "dlogits")
    return RowProduct(
        name,
        (Term("x", (Columns("kernel"),)),),
        call.operands["kernel"].shape[0 if transposed else 1],
        epilogue,
        {name: type_ for name, type_ in call.results.items() if name in stored},
        transposed,
        per_block=tuple(name for name in ("peak", *_SUMS) if name in call.results),
        biases=(BIAS,),
        has_long_epilogue=True,
        epilogue_needs_registers=has_bias_or_softcap(call),
    )


_statistics_product = functools.partial(_product, "statistics", _statistics)
_gradient_product = functools.partial(_product, "gradient", _gradient)


def _blocks_of_a_row(call: Call) -> Row:
    return Row((-2,), call.options["row"].across)


def _visible_classes(call: Call, bias: jax.Array | None, blocks: int, columns: int) -> jax.Array:
    """How many columns of each block are neither padding nor hidden."""
    visible = jnp.arange(blocks * columns, dtype=jnp.int32) < call.options["classes"]
    if bias is not None:
        visible &= jnp.pad(bias != -jnp.inf, (0, visible.size - bias.size))
    return visible.reshape(blocks, columns).sum(1, dtype=jnp.int32)


def _run_statistics(call: Call, operands: Arrays, multiply: Multiply) -> Arrays:
    product, row = _statistics_product(call), _blocks_of_a_row(call)
    if "masses" in call.results:
        first_classes = dataclasses.replace(
            product,
            name="guess",
            columns=min(product.columns, _GUESSED_FROM),
            epilogue=_guess,
            results={},
            per_block=("peak",),
        )
        guess = row.peak(multiply(first_classes, operands).results["peak"])
        operands = operands | {"guess": guess[0]}
    parts, block_columns = multiply(product, operands)

    # Bring each block's sums from its own peak to that of the whole row.
    peak = row.peak(parts["peak"])
    gaps = (parts["peak"] - peak) * operands.get("inverse_temperature", 1)
    factors = jnp.exp(gaps)
    terms = {"others": parts["others"] * factors, "label": parts["label"]}
    if "moment" in parts:
        terms["moment"] = (parts["moment"] + parts["others"] * gaps.clip(UNDERFLOW)) * factors
    if "spread" in parts:
        visible = _visible_classes(call, operands.get("bias"), len(gaps), block_columns)[:, None]
        terms["spread"] = parts["spread"] + jnp.where(visible > 0, gaps, 0) * visible
    results = parts | {"peak": peak} | {name: row.sum(term) for name, term in terms.items()}
    if "masses" in parts:
        repeated = factors.repeat(max(block_columns // COLUMN_UNIT, 1), axis=0)
        results["factors"] = repeated[: call.results["factors"].shape[0]]
        results["disagrees"] = (gaps != 0).any(0)
    return results


def _run_gradient(call: Call, operands: Arrays, multiply: Multiply) -> Arrays:
    results = multiply(_gradient_product(call), operands).results
    if "moment" in results:
        results["moment"] = _blocks_of_a_row(call).sum(results["moment"])
    return results


STATISTICS = multiplying(_statistics_product, _run_statistics)
GRADIENT = multiplying(_gradient_product, _run_gradient)
