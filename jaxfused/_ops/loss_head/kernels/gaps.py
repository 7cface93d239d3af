"""A product that stores its log-probabilities in 16 bits, and keeps the digits that matter.

A logit of 20 in bfloat16 is off by up to 0.06. So this stores each logit's gap below the peak of
its block instead, in float16. The likeliest class of a block is then exact, and any other is off
by at most 2^-11 of its gap. The peaks, and the sums that normalise them, stay float32.
"""

import jax
import jax.numpy as jnp

from jaxfused._kernels.call import Arrays, Call
from jaxfused._kernels.matrices.pointers import multiplying
from jaxfused._kernels.matrices.product import (
    COLUMN_UNIT,
    Block,
    Columns,
    Multiply,
    RowProduct,
    Term,
)
from jaxfused._kernels.row import Row
from jaxfused._ops.loss_head.kernels.logits import BIAS, has_bias_or_softcap, logits_of, peaks_of

_LOWEST_GAP = float(jnp.finfo(jnp.float16).min)


def within_float16(gaps: jax.Array) -> jax.Array:
    """Clip finite gaps to float16's range. Rounding one to `-inf` would rule its class out."""
    return jnp.where(gaps == -jnp.inf, gaps, jnp.maximum(gaps, _LOWEST_GAP))


def normalisers(row: Row, peaks: jax.Array, totals: jax.Array, scale: float) -> Arrays:
    """Each block's `offsets` and each token's `logsumexp`, from the blocks' peaks and sums."""
    peak = row.peak(peaks)
    gaps = (peaks - peak) * scale
    total = row.sum(totals * jnp.exp2(gaps))
    log_total = jnp.where(total > 0, jnp.log2(total), jnp.nan)
    return {"offsets": gaps - log_total, "logsumexp": (peak * scale + log_total).squeeze(row.axes)}


def _store_gaps(block: Block) -> None:
    logits = [logits_of(block, strip) for strip in block.strips()]
    peaks = peaks_of(block, logits)
    block.store_per_row("peaks", peaks)
    for own in logits:
        gaps = (own.values - peaks) * block.call.options["scale"]
        block.add_per_row("totals", block.math.exp2(gaps))
        if block.call.results["gaps"].dtype == jnp.float16:
            # Without a bias only the padding is -inf, and it has no probability either way.
            gaps = within_float16(gaps) if block.has("bias") else jnp.maximum(gaps, _LOWEST_GAP)
        own.strip.store({Columns("gaps"): gaps})


def _product(call: Call) -> RowProduct:
    return RowProduct(
        "gaps",
        (Term("x", (Columns("kernel"),)),),
        call.results["gaps"].shape[1],
        _store_gaps,
        {"gaps": call.results["gaps"]},
        call.options["transposed"],
        per_block=("peaks", "totals"),
        biases=(BIAS,),
        has_long_epilogue=True,
        epilogue_needs_registers=has_bias_or_softcap(call),
    )


def _run(call: Call, operands: Arrays, multiply: Multiply) -> Arrays:
    parts, block_columns = multiply(_product(call), operands)
    blocks = Row((-2,), call.options["row"].across)
    results = normalisers(blocks, parts["peaks"], parts["totals"], call.options["scale"])
    offsets = results["offsets"].T.repeat(block_columns // COLUMN_UNIT, axis=1)
    groups = call.results["offsets"].shape[1]
    return results | {"gaps": parts["gaps"], "offsets": offsets[:, :groups]}


GAPS = multiplying(_product, _run)
