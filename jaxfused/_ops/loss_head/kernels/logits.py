"""A product whose logits stay in registers, where they become statistics or gradients.

For a cross-entropy it also stores the masses `exp(logit - peak)`. A row's gradient is its masses
times one number, which can move to the other factor of the two products that follow. So nothing
else has to read or write an array of the logits' size.

That needs one `peak` for the row before its logits are known. Floats have the range for a guess:
the highest logit of the first block. A block that is far above the guess uses its own peak, and a
last launch rescales the rows, if there are any, whose blocks disagree. It also rescales a row whose
masses sum to more than the caller's `largest_total`, so that they sum to 1.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxfused._kernels.call import Arrays, Call
from jaxfused._kernels.language import LOWEST
from jaxfused._kernels.matrices import blocks
from jaxfused._kernels.matrices.blocks import Blocks
from jaxfused._kernels.matrices.program import (
    Lanes,
    Program,
    clamped,
    lanes,
    multiplying,
    shaped,
    start,
    when,
)
from jaxfused._kernels.row import Row, widen
from jaxfused._kernels.softcap import capped
from jaxfused._kernels.tiles.machine import Launch, both, loop
from jaxfused._kernels.tiles.tiling import ceil_div

# How far a logit may be above the guess. The rest of the exponent is for the sum and its inverse.
HEADROOM = 40.0
UNDERFLOW = -1e4  # Stands for a lower log-probability where that is multiplied by its mass of 0.
_RESCALED_AT_ONCE = 8  # Blocks of a row.


def mass_scale(total: jax.Array, largest_total: jax.Array) -> jax.Array:
    """The factor on each row's stored masses, which is 1 unless their total is too large."""
    return lax.stop_gradient(jnp.where(total > largest_total, 1 / total, 1))


class _Logits(NamedTuple):
    values: jax.Array  # Capped, and -inf for padding and for hidden classes.
    slopes: Any  # Of the cap.
    is_label: jax.Array
    is_class: Any
    rows: Lanes
    columns: Lanes
    column_block: Any

    def per_row(self, program: Program, name: str) -> jax.Array:
        return program.read(name, *self.rows)[:, None]

    def store_per_row(self, program: Program, name: str, values: jax.Array) -> None:
        """In an array with a row for each block of columns."""
        at = self.column_block * program.arrays[name].shape[1] + self.rows.at
        program.write(name, at, self.rows.exist, values)


def _logits(program: Program, column_blocks: int) -> _Logits:
    cut, options, (tokens, features) = program.blocks, program.call.options, program.call.main.shape
    width = _width(program.call)
    row, column = program.place(ceil_div(tokens, cut.rows), column_blocks)
    rows = lanes(row * cut.rows, cut.rows, tokens)
    columns = lanes(column * cut.columns, cut.columns, width)

    def factors(inner: Lanes) -> list[jax.Array]:
        kernel = program.load("kernel", inner, columns, transposed=options["transposed"])
        return [program.load("x", clamped(rows, tokens - 1), inner), kernel]

    [values] = program.products(factors, features, program.zeros(rows))
    is_class = None
    if program.has("bias"):
        bias = widen(program.read("bias", *columns))[None, :]
        values += bias
        # A bias of -inf hides its class. Without these two options, the sum above sees to that.
        if options["softcap"] is not None or program.has("spread"):
            is_class = bias != -jnp.inf
    values, slopes = capped(program, values, options["softcap"])
    if options["classes"] < column_blocks * cut.columns:
        is_class = both(is_class, (columns.at < options["classes"])[None, :])
    if is_class is not None:
        values = jnp.where(is_class, values, -jnp.inf)
    is_label = columns.at[None, :] == program.read("labels", *rows)[:, None]
    return _Logits(values, slopes, is_label, is_class, rows, columns, column)


def _width(call: Call) -> int:
    return call.operands["kernel"].shape[0 if call.options["transposed"] else 1]


def _peaks(logits: _Logits) -> jax.Array:
    peaks = logits.values.max(1)
    return jnp.where(peaks > LOWEST, peaks, LOWEST)


def _guess(program: Program) -> None:
    logits = _logits(program, column_blocks=1)
    logits.store_per_row(program, "peak", _peaks(logits))


def _statistics(program: Program) -> None:
    logits = _logits(program, _cut(program.call)[2])
    peaks = _peaks(logits)
    if program.has("guess"):
        guess = program.read("guess", *logits.rows)
        peaks = jnp.where(peaks - guess > HEADROOM, peaks, guess)
    below = logits.values - peaks[:, None]
    if program.has("inverse_temperature"):
        below *= logits.per_row(program, "inverse_temperature")
    masses = jnp.where(logits.is_label, 0, program.exp(below))
    sums = {"others": masses, "label": jnp.where(logits.is_label, logits.values, 0)}
    if program.has("moment"):
        sums["moment"] = masses * jnp.maximum(below, UNDERFLOW)
    if program.has("spread"):
        sums["spread"] = below if logits.is_class is None else jnp.where(logits.is_class, below, 0)
    logits.store_per_row(program, "peak", peaks)
    for name, terms in sums.items():
        logits.store_per_row(program, name, terms.sum(1))
    if program.has("masses"):
        program.store("masses", logits.rows, logits.columns, masses * logits.slopes)
    if program.has("slopes"):
        program.store("slopes", logits.rows, logits.columns, logits.slopes)


def _rescale(program: Program) -> None:
    """Multiply the blocks of one row by their `factors` and its `scale`, unless all are 1."""
    length, (column_blocks, tokens) = program.blocks.columns, program.arrays["factors"].shape
    width = program.arrays["masses"].shape[1]

    def step(number: Any, _: None) -> None:
        own = lanes(number * _RESCALED_AT_ONCE, _RESCALED_AT_ONCE, column_blocks)
        factors = program.read("factors", own.at * tokens + program.number, own.exist)
        if program.has("scale"):
            factors *= program.read("scale", program.number)
        columns = own.at[:, None] * length + lanes(0, length).at[None, :]
        at, exist = program.offset(program.number) * width + columns, columns < width
        program.write("rescaled", at, exist, program.read("masses", at, exist) * factors[:, None])

    steps = ceil_div(column_blocks, _RESCALED_AT_ONCE)
    when(program.read("moves", program.number) != 0, lambda: loop(steps, step, None))


def _cut(call: Call) -> tuple[Blocks, int, int]:
    """The blocks, and how many there are down and across."""
    (tokens, features), width = call.main.shape, _width(call)
    cut = blocks.for_product(call, 1, tokens, width, features)
    return cut, ceil_div(tokens, cut.rows), ceil_div(width, cut.columns)


def _blocks_of_a_row(call: Call) -> Row:
    return Row((-2,), call.options["row"].across)


def _visible_classes(call: Call, bias: jax.Array | None) -> jax.Array:
    """How many columns of each block are neither padding nor hidden."""
    cut, _, column_blocks = _cut(call)
    visible = jnp.arange(column_blocks * cut.columns, dtype=jnp.int32) < call.options["classes"]
    if bias is not None:
        visible &= jnp.pad(bias != -jnp.inf, (0, visible.size - bias.size))
    return visible.reshape(column_blocks, cut.columns).sum(1, dtype=jnp.int32)


def _run_statistics(call: Call, operands: Arrays, launch: Launch) -> Arrays:
    operands, row = shaped(call, operands), _blocks_of_a_row(call)
    cut, down, column_blocks = _cut(call)
    run, tokens = functools.partial(start, launch, call), call.main.shape[0]

    # Only the last launch may depend on this. XLA merges the others with the forward pass's.
    largest_total = operands.pop("largest_total", None)

    def per_block(blocks: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((blocks, tokens), jnp.float32)

    if "masses" in call.results:
        first = run(_guess, down, cut, operands, {"peak": per_block(1)})
        operands["guess"] = row.peak(first["peak"])
    results = {n: per_block(column_blocks) if r.ndim == 1 else r for n, r in call.results.items()}
    results.pop("mass_scale", None)
    parts = run(_statistics, down * column_blocks, cut, operands, results)

    peak, inverse_temperature = row.peak(parts["peak"]), operands.get("inverse_temperature", 1)
    gaps = (parts["peak"] - peak) * inverse_temperature
    factors = jnp.exp(gaps)
    terms = {"others": parts["others"] * factors, "label": parts["label"]}
    if "moment" in parts:
        terms["moment"] = (parts["moment"] + parts["others"] * gaps.clip(UNDERFLOW)) * factors
    if "spread" in parts:
        visible = _visible_classes(call, operands.get("bias"))[:, None]
        terms["spread"] = parts["spread"] + jnp.where(visible > 0, gaps, 0) * visible
    sums = {name: row.sum(term) for name, term in terms.items()}
    if "masses" in parts:
        arrays = {"masses": parts["masses"], "factors": factors}
        moves = (gaps != 0).any(0)
        if largest_total is not None:
            total = (sums["others"] + jnp.exp(sums["label"] - peak))[0]
            arrays["scale"] = parts["mass_scale"] = mass_scale(total, largest_total)
            moves |= arrays["scale"] != 1
        arrays["moves"] = moves.astype(jnp.int32)
        rescaled = {"rescaled": call.results["masses"]}
        found = run(_rescale, tokens, Blocks(1, cut.columns), arrays, rescaled, in_place=True)
        parts["masses"] = found["rescaled"]
    return parts | {"peak": peak} | sums


def _gradient(program: Program) -> None:
    logits = _logits(program, _cut(program.call)[2])
    per_row = functools.partial(logits.per_row, program)
    inverse_temperature = (
        per_row("inverse_temperature") if program.has("inverse_temperature") else 1
    )
    logs = (logits.values - per_row("peak")) * inverse_temperature - per_row("log_total")
    probabilities, logs = program.exp(logs), jnp.maximum(logs, UNDERFLOW)
    dlogits = probabilities * (per_row("flat") + per_row("tilt") * logs)
    if program.has("moment"):
        logits.store_per_row(program, "moment", (dlogits * logs).sum(1))
    dlogits = jnp.where(logits.is_label, dlogits + per_row("at_label"), dlogits)
    program.store(
        "dlogits", logits.rows, logits.columns, dlogits * inverse_temperature * logits.slopes
    )


def _run_gradient(call: Call, operands: Arrays, launch: Launch) -> Arrays:
    (cut, down, column_blocks), results = _cut(call), dict(call.results)
    if "moment" in results:
        results["moment"] = jax.ShapeDtypeStruct((column_blocks, call.main.shape[0]), jnp.float32)
    found = start(
        launch, call, _gradient, down * column_blocks, cut, shaped(call, operands), results
    )
    if "moment" in found:
        found["moment"] = _blocks_of_a_row(call).sum(found["moment"])
    return found


STATISTICS = multiplying(_run_statistics)
GRADIENT = multiplying(_run_gradient)
