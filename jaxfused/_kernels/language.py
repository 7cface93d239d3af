"""The language that row kernels are written in.

A body is a function of a `Tile` and of its op's options. It describes each pass over the rows as a
function of a `Chunk`: reductions first, then `store`. The same body runs with the rows held in
registers, streamed through them, split between programs, or held by a cluster. Values are jnp
arrays that broadcast against one another, and floats are float32.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from jaxfused._kernels.call import Arrays, RowCall

Values = Sequence[jax.Array]

# Peaks start here, not at -inf, so that subtracting one from -inf is never NaN.
LOWEST = float(jnp.finfo(jnp.float32).min)


class Chunk(Protocol):
    """Some columns of a tile's rows. Loading an operand again costs nothing."""

    columns: jax.Array
    inside: jax.Array | None  # Which columns are short of the row's end. None means all.

    def load(self, name: str, fill: Any = 0) -> jax.Array:
        """An operand, with `fill` past the row's end."""


Terms = Callable[[Chunk], Values]


def no_terms(chunk: Chunk) -> Values:
    return ()


class Tile(Protocol):
    """Some rows. Clusters lack `pick`, `instruction`, `moments` and `exp_sums`'s extra terms."""

    call: RowCall
    width: int

    def has(self, name: str) -> bool:
        """Whether the call has this operand or result."""

    def load(self, name: str) -> jax.Array:
        """An operand that has one value a row."""

    def pick(self, name: str, at: str) -> jax.Array:
        """Operand `name` at the column that operand `at` holds, or 0 if there is none such."""

    def exp(self, x: jax.Array, cheap: bool = False) -> jax.Array:
        """Within 1e-5 if `cheap`, and for half precision, which cannot show that."""

    def instruction(self, name: str, *operands: Any) -> jax.Array:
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

    def moments(self, logits: Callable[[Chunk], jax.Array], scale: Any) -> Values:
        """The row's peak, the sum of `exp(scale * gap)`, and that sum under `gap = logits - peak`.

        `scale` is positive, with one value a row. `logits` must be `-inf` past the row's end.
        """

    def recall(self, logits: Callable[[Chunk], jax.Array], chunk: Chunk) -> jax.Array:
        """The `logits` that `exp_sums` had, in whichever way repeats the least of its work."""

    def store(self, results: Callable[[Chunk], Arrays]) -> None:
        """Store those `results` that the call has. One of its `sums` is summed over the rows."""

    def store_per_row(self, **results: Any) -> None:
        """Store one value a row in those `results` that the call has."""
