"""The language that matrix products are written in.

A kernel describes its product: which arrays are the factors, and what becomes of the result. The
latter is its epilogue, a function of one `Block` of the result. The back ends bring the loop that
multiplies: `pointers.py` for Triton and `mosaic_gpu/products/` for Hopper. So an epilogue is
written once, in elementwise jnp on float32 values.

A product's *totals* are its float32 accumulators. It has two if one left factor meets two right
factors, as an expert's gate and up do, and otherwise one. The *inner* axis is the contracted one.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeAlias

import jax

from jaxfused._kernels.call import Arrays, Call, Types
from jaxfused._kernels.tiles.machine import Arithmetic
from jaxfused._kernels.tiles.tiling import ceil_div
from jaxfused._kernels.types import Scalar

# A block of any back end has a multiple of this many columns, or else whole rows. So a value for
# each block can be stored for each such unit, whichever back end made it.
COLUMN_UNIT = 64


class Columns(NamedTuple):
    """Columns of an array: the product's column `c` is the array's `first + stride * c`."""

    name: str
    first: int = 0
    stride: int = 1


class Strip(Protocol):
    """Neighbouring columns of a block. Whatever lies outside the result is never stored.

    With `reordered`, the product's row `r` is row `order[r]` of the array that is read or written.
    """

    totals: Sequence[jax.Array]  # One for each right factor.

    def is_column(self, at: jax.Array) -> jax.Array:
        """Which entries lie in the column that `at` holds for their row."""

    def before(self, end: int, values: jax.Array, otherwise: Scalar) -> jax.Array:
        """`values`, with `otherwise` in the columns from `end` on."""

    def bias(self, columns: Columns) -> jax.Array:
        """This strip of one of the product's `biases`, widened to float32."""

    def load(self) -> list[jax.Array]:
        """This strip of each of the product's `loads`. Call it once for each strip, in order."""

    def store(self, results: Mapping[Columns, jax.Array], reordered: bool = False) -> None:
        """Round each result to its array's dtype and write it.

        The even and the odd columns of an array have to come in one call.
        """


class Block(Protocol):
    """Some rows and columns of a product. A value for each row broadcasts against its strips."""

    call: Call
    math: Arithmetic

    def has(self, name: str) -> bool:
        """Whether the product has this operand or result."""

    def strips(self) -> Iterator[Strip]:
        """The block from left to right, in parts that leave registers for the arithmetic."""

    def per_row(self, name: str) -> jax.Array:
        """A vector's entry for each row. Floats are widened to float32."""

    def store_per_row(self, name: str, values: jax.Array) -> None:
        """Write one value for each row to one of the product's `per_block` results."""

    def add_per_row(self, name: str, values: jax.Array) -> None:
        """Add the sum of each row of a strip's `values` to one of the `per_block` results."""

    def row_max(self, strips: Sequence[jax.Array]) -> jax.Array:
        """The maximum of each row, over values of all the strips. It may or may not keep a NaN."""


class Term(NamedTuple):
    """A left factor, and the right factor that it multiplies for each of the totals."""

    left: str
    rights: tuple[Columns, ...]


@dataclass(frozen=True)
class RowProduct:
    """Rows times matrices. The products of the `terms` are added up.

    With the operand `edges`, the rows come in groups and the right factors are stacks of matrices.
    Group `g` has the rows from `edges[g]` to `edges[g + 1]`. Its matrix is `matrices[g]`, or `g`
    without that operand. Where there is no such matrix, the totals are 0.
    """

    name: str
    terms: tuple[Term, ...]
    columns: int  # Of each total.
    epilogue: Callable[[Block], None]
    results: Types
    transposed: bool = False  # Whether the matrices are stored as (columns, inner).
    # How many experts a token has. If this is set, row `r` is gathered from the left factor's row
    # `order[r] // slots`.
    slots: int | None = None
    # Further results, each a float32 for every block of columns and every row.
    per_block: tuple[str, ...] = ()
    # Up to two arrays that the epilogue reads entry by entry, in a product that has `slots`. They
    # have the factors' dtype and a stride of 1.
    loads: tuple[Columns, ...] = ()
    # Operands with one value for each column, or a row of such values for each matrix of a stack.
    # A call may lack them.
    biases: tuple[Columns, ...] = ()
    # Vectors with an entry for each pair, such as the routing weights. Row `r` reads `order[r]`.
    per_pair: tuple[str, ...] = ()
    reorders: bool = False  # Whether the rows of `per_block` and of `loads` are reordered.
    has_long_epilogue: bool = False  # Whether it does much more than store the totals.
    # Whether the epilogue holds a second block of values in registers, beside the totals.
    epilogue_needs_registers: bool = False

    @property
    def totals(self) -> int:
        return len(self.terms[0].rights)

    @property
    def is_interleaved(self) -> bool:
        """Whether the two right factors are the even and the odd columns of one array."""
        return self.terms[0].rights[0].stride == 2

    def rows(self, operands: Types) -> int:
        return operands[self.terms[0].left if self.slots is None else "order"].shape[0]

    def all_results(self, rows: int, block_columns: int) -> Types:
        """The types of `results` and of `per_block`, for blocks of this many columns."""
        per_block = jax.ShapeDtypeStruct((ceil_div(self.columns, block_columns), rows), "float32")
        return {**self.results, **dict.fromkeys(self.per_block, per_block)}


@dataclass(frozen=True)
class OuterProduct:
    """For each group of rows, `left.T @ right`. That is the gradient of a `RowProduct`'s matrices.

    The operands are `left`, `right`, `edges` and perhaps `order`, and the result is `out`. With
    `has_other_right`, it also computes `other_out = left.T @ other_right`, of the same type.
    """

    name: str
    out: jax.ShapeDtypeStruct
    transposed: bool = False  # Whether each group's result is stored transposed.
    slots: int | None = None  # As in `RowProduct`.
    has_other_right: bool = False

    @property
    def right_of_result(self) -> dict[str, str]:
        other = {"other_out": "other_right"} if self.has_other_right else {}
        return {"out": "right"} | other


Product: TypeAlias = RowProduct | OuterProduct


class Multiplied(NamedTuple):
    results: Arrays
    block_columns: int  # How many columns each row of a `per_block` result stands for.


# A back end's way to run a product on some operands.
Multiply: TypeAlias = Callable[[Product, Arrays], Multiplied]


@dataclass(frozen=True)
class ProductKernels:
    """The kernels of a step that multiplies, for any back end."""

    describe: Callable[[Call], Product]
    # For a step that does more than run its one product, such as adding up `per_block` results.
    custom_run: Callable[[Call, Arrays, Multiply], Arrays] | None = None

    def run(self, call: Call, operands: Arrays, multiply: Multiply) -> Arrays:
        if self.custom_run:
            return self.custom_run(call, operands, multiply)
        return multiply(self.describe(call), operands).results


def by_array(results: Mapping[Columns, jax.Array]) -> Iterator[tuple[Columns, list[jax.Array]]]:
    """Each array's results: one, or with a stride of 2 its even and its odd columns."""
    for columns, values in results.items():
        if columns.stride == 1:
            yield columns, [values]
        elif columns.first == 0:
            yield columns, [values, results[columns._replace(first=1)]]
