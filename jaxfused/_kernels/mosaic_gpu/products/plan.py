"""How a product is cut into blocks on Hopper. Pure Python, from shapes, dtypes and the card."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxfused._kernels.call import Call
from jaxfused._kernels.matrices.product import OuterProduct, Product
from jaxfused._kernels.tiles.tiling import ceil_div

# Everything in shared memory is made of boxes of 64 rows by 128 bytes, whose 16-byte pieces are
# swizzled. So 64 is also a step of the inner axis, the rows of a slab and the columns of a strip.
BOX = 64
ROW_BYTES = 128
BOX_BYTES = BOX * ROW_BYTES
STAGING_BYTES = 16 * ROW_BYTES  # A warp's part of a strip, on its way to global memory.
MULTIPLYING_WARPS = 8
_PIECE = 8  # Elements in 16 bytes, which is the least that the copy engine can address.
_RESERVED_BYTES = 2048  # For barriers and alignment.


class Shape(NamedTuple):
    """A product as `groups` results that have `rows` rows in all."""

    groups: int
    rows: int
    columns: int  # Of each total.
    inner: int  # On average.


def shape_of(call: Call, product: Product) -> Shape:
    groups = call.operands["edges"].size - 1 if "edges" in call.operands else 1
    if isinstance(product, OuterProduct):
        _, height, width = product.out.shape
        return Shape(
            groups, groups * height, width, ceil_div(call.operands["right"].shape[0], groups)
        )
    inner = sum(call.operands[term.left].shape[1] for term in product.terms)
    return Shape(groups, product.rows(call.operands), product.columns, inner)


@dataclass(frozen=True)
class Plan:
    rows: int  # Of a block.
    columns: int  # Of a block, with all its totals side by side.
    # Whether the two warpgroups take turns on whole blocks, so that one multiplies during the
    # other's epilogue. Otherwise each has half of every block's rows.
    ping_pong: bool
    stages: int
    cluster: int = 2
    # Whether a cluster's blocks lie side by side and share the left factor. Otherwise one lies
    # above the other, and they share the right factor.
    shares_left: bool = False
    staging: int = 2  # Strips that each warp can have on their way out.
    bulk_stores: bool = True

    @property
    def slabs(self) -> int:
        """How many times 64 rows a warpgroup multiplies."""
        return self.rows // BOX // (1 if self.ping_pong else 2)

    @property
    def stage_bytes(self) -> int:
        return (self.rows + self.columns) * ROW_BYTES

    @property
    def shared_bytes(self) -> int:
        staging = MULTIPLYING_WARPS * self.staging * STAGING_BYTES
        return self.stages * self.stage_bytes + staging + _RESERVED_BYTES


def for_product(call: Call, product: Product) -> Plan:
    if isinstance(product, OuterProduct):
        if product.transposed and product.slots is not None:
            return Plan(256, 128, False, 4, shares_left=True)
        return Plan(128, 256, False, 4)
    if product.has_long_epilogue:
        return Plan(128, 128, True, 6)
    return Plan(128, 256, False, 4)


def declines(call: Call, product: Product) -> str | None:
    if call.main.dtype not in (jnp.bfloat16, jnp.float16):
        return f"its products take bfloat16 and float16, and these factors are {call.main.dtype}"
    for name, width in _widths(call, product).items():
        if width % _PIECE:
            return f"the copy engine takes rows of whole 16 bytes, and {name} has {width} columns"
    if shape_of(call, product).rows >= 2**30:
        return "its products take fewer than 2^30 rows"
    return None


def _widths(call: Call, product: Product) -> dict[str, int]:
    """The row length of every array that moves in 16-byte pieces."""
    if isinstance(product, OuterProduct):
        return {f"the {side} factor": call.operands[side].shape[1] for side in ("left", "right")}
    types: dict[str, jax.ShapeDtypeStruct] = dict(product.results)
    for left, rights in product.terms:
        types |= {name: call.operands[name] for name in (left, *(right.name for right in rights))}
    return {name: type_.shape[-1] for name, type_ in types.items()}


def discourages(call: Call, product: Product) -> str | None:
    shape = shape_of(call, product)
    if shape.rows < BOX * shape.groups:
        return "with so few rows for each matrix, Triton's low blocks read the matrices as fast"
    blocks = ceil_div(shape.rows, 128) * ceil_div(shape.columns, 128)
    if blocks < call.card.multiprocessors:
        return "Triton's small blocks spread so small a product over more of the card"
    return None
