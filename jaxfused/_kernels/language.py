"""The language that row kernels are written in.

A body is a function of a `Tile` and of its op's options. It describes each pass over the rows as a
function of a `Chunk`: reductions first, then `store`. The same body runs with the rows held in
registers, streamed through them, split between programs, or held by a cluster. Values are jnp
arrays that broadcast against one another, and floats are float32.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import jax
import jax.numpy as jnp

from jaxfused._kernels.call import Arrays, RowCall
from jaxfused._kernels.types import Scalar

Values = Sequence[jax.Array]

# Peaks start here, not at -inf, so that subtracting one from -inf is never NaN.
LOWEST = float(jnp.finfo(jnp.float32).min)


class Loads(Protocol):
    """The part of a `Chunk` that a cluster has too."""

    def load(self, name: str, fill: float = 0) -> jax.Array:
        """An operand, with `fill` past the row's end. Loading it again costs nothing."""


class Chunk(Loads, Protocol):
    """Some columns of a tile's rows."""

    columns: jax.Array
    inside: jax.Array | None  # Which columns are short of the row's end. None means all.


Terms = Callable[[Chunk], Values]


def no_terms(chunk: Chunk) -> Values:
    return ()


@dataclass(frozen=True)
class MaskedOperand:
    """Logits that are an operand as it stands, with `-inf` wherever operand `where` is 0.

    It does what a plain function of a chunk could do. But a cluster then knows that the logits are
    exact in the operand's dtype, and applies the mask only once, by overwriting the operand.
    """

    name: str
    where: str | None = None

    def __call__(self, chunk: Loads) -> jax.Array:
        values = chunk.load(self.name, -jnp.inf)
        if self.where is None:
            return values
        return jnp.where(chunk.load(self.where) != 0, values, -jnp.inf)


class Tile(Protocol):
    """The rows that one program works on at a time.

    A cluster lacks `pick`, `instruction`, `moments`, the extra sums of `exp_sums` and
    `paired_sums`, and a chunk's `columns` and `inside`. A body that uses any of them fails there
    while it is traced.
    """

    call: RowCall
    width: int

    def has(self, name: str) -> bool:
        """Whether the call has this operand or result."""

    def load(self, name: str) -> jax.Array:
        """An operand that has one value a row."""

    def pick(self, name: str, at: str) -> jax.Array:
        """Operand `name` at the column that operand `at` holds, or 0 if there is none such."""

    def exp(self, x: jax.Array, cheap: bool = False) -> jax.Array:
        """The exponential. It is within 1e-5 if `cheap` or if the input has half precision."""

    def exp2(self, x: jax.Array) -> jax.Array:
        """`2**x`, within 3e-7 of itself."""

    def log2(self, x: jax.Array) -> jax.Array:
        """The binary logarithm, within 3e-7 of itself or of 1. It is exactly 0 at 1."""

    def instruction(self, name: str, *operands: Scalar) -> jax.Array:
        """One of the PTX instructions that `tiles/machine.py` names."""

    def sums(self, terms: Terms) -> Values:
        """The sum of each term over the row. Terms may use the results of earlier reductions."""

    def exp_sums(
        self,
        logits: Callable[[Chunk], jax.Array],
        weights: Terms = no_terms,
        plain: Terms = no_terms,
        *,
        cheap: bool = False,
    ) -> Values:
        """The row's peak, the sum of `exp(logits - peak)`, and that sum under each of `weights`.

        The sums of the `plain` terms follow. `logits` must be `-inf` past the row's end.
        """

    def moments(self, logits: Callable[[Chunk], jax.Array], scale: Scalar) -> Values:
        """The row's peak, the sum of `exp(scale * gap)`, and that sum under `gap = logits - peak`.

        `scale` is positive, with one value a row. `logits` must be `-inf` past the row's end.
        """

    def paired_sums(self, first: str, second: str, scale: float, *, lead: bool = False) -> Values:
        """The peaks of two operands, and then each one's sum of `exp2(scale * gap)`, in one pass.

        A gap is an element less its operand's peak. With `lead`, the first sum follows once more,
        under the weight of the first gap less the second.
        """

    def recall(self, logits: Callable[[Chunk], jax.Array], chunk: Chunk) -> jax.Array:
        """`logits(chunk)` once more after `exp_sums`, in the way that repeats the least work."""

    def store(self, results: Callable[[Chunk], Arrays]) -> None:
        """Store those `results` that the call has. One of its `sums` is summed over the rows."""

    def store_per_row(self, **results: Scalar) -> None:
        """Store one value a row in those `results` that the call has."""
