"""How a product is cut into blocks on Hopper. Pure Python, from shapes, dtypes and the card."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp

from jaxfused._kernels.call import Call
from jaxfused._kernels.cards import H100
from jaxfused._kernels.matrices.product import OuterProduct, Product, RowProduct
from jaxfused._kernels.tiles.tiling import ceil_div

# Everything in shared memory is made of boxes whose rows have 64 elements, in swizzled pieces of
# 16 bytes. So a step takes 64 inner positions. An instruction multiplies a slab of 64 rows.
BOX = 64
ROW_BYTES = 128
BOX_BYTES = BOX * ROW_BYTES
STAGING_BYTES = 16 * ROW_BYTES  # A box of one warp's rows, on its way to global memory.
STAGING_BOXES = 2  # Of each warp, which fills one while the other leaves.
MULTIPLYING_WARPS = 8
CLUSTER = 2  # Programs.
_PIECE = 8  # Elements in 16 bytes, which is the least that the copy engine can address.
_RESERVED_BYTES = 2048  # For barriers and alignment.


class Shape(NamedTuple):
    """A product as `groups` results that have `rows` rows in all."""

    groups: int
    rows: int
    columns: int  # Of each total.


def shape_of(call: Call, product: Product) -> Shape:
    if isinstance(product, OuterProduct):
        groups, height, width = product.out.shape
        return Shape(groups, groups * height, width)
    right = call.operands[product.terms[0].rights[0].name]
    groups = right.shape[0] if right.ndim == 3 else 1
    return Shape(groups, product.rows(call.operands), product.columns)


@dataclass(frozen=True)
class Plan:
    rows: int  # Of a block.
    columns: int  # Of a block, with all its totals side by side.
    # Whether the two warpgroups take turns on whole blocks, so that one multiplies during the
    # other's epilogue. Otherwise each has half of every block's rows.
    ping_pong: bool = False
    # Whether a cluster's blocks lie side by side and share the left factor. Otherwise one lies
    # above the other, and they share the right factor.
    shares_left: bool = False
    # Whether the epilogue loads arrays. They come through the ring, which rules out ping-pong: the
    # other warpgroup's factors would wait behind them.
    has_loads: bool = False

    @property
    def epilogue_steps(self) -> int:
        return self.columns // BOX if self.has_loads else 0

    @property
    def slabs(self) -> int:
        """How many slabs of 64 rows a warpgroup multiplies in each block."""
        return self.rows // BOX // (1 if self.ping_pong else 2)

    @property
    def stage_bytes(self) -> int:
        return (self.rows + self.columns) * ROW_BYTES

    @property
    def stages(self) -> int:
        staging = MULTIPLYING_WARPS * STAGING_BOXES * STAGING_BYTES
        return (H100.shared_bytes - _RESERVED_BYTES - staging) // self.stage_bytes


# The measured time of a step for each column of a block, relative to the widest block's. A narrow
# block loads more for the same arithmetic.
_STEP_COSTS = {256: 1.0, 192: 1.03, 128: 1.13}
# Without ping-pong the tensor cores wait for the epilogue, for about this many steps.
_SHORT_EPILOGUE, _LONG_EPILOGUE = 1.5, 6.0


def for_product(call: Call, product: Product) -> Plan:
    if isinstance(product, OuterProduct):
        return _for_outer(product)
    shape = shape_of(call, product)
    inner = sum(call.operands[term.left].shape[1] for term in product.terms)

    def cost(plan: Plan) -> float:
        # On average, each group's last block is half empty, and so is the card's last turn.
        down = shape.rows / plan.rows + shape.groups / 2
        blocks = down * ceil_div(shape.columns * product.totals, plan.columns)
        turns = max(blocks / call.card.multiprocessors + 0.5, 1)
        steps = _STEP_COSTS[plan.columns] * ceil_div(inner, BOX)
        epilogue = _LONG_EPILOGUE if product.has_long_epilogue else _SHORT_EPILOGUE
        return turns * plan.columns * (steps + (0 if plan.ping_pong else epilogue))

    return min(_candidates(product), key=cost)


def _candidates(product: RowProduct) -> list[Plan]:
    if product.loads:
        # `reader.py` needs a loader that gathers, stages with room for all the arrays, and one slab
        # for each warpgroup.
        assert product.slots is not None
        assert len(product.loads) <= 2
        return [Plan(128, columns, has_loads=True) for columns in _STEP_COSTS]
    # Ping-pong needs a block that fits one warpgroup's registers. 192 columns leave few to spare,
    # and two totals of 96 columns would not be multiples of 64.
    fits_192 = (
        product.slots is None and product.totals == 1 and not product.epilogue_needs_registers
    )
    narrow = (192, 128) if fits_192 else (128,)
    return [Plan(128, 256), *(Plan(128, columns, ping_pong=True) for columns in narrow)]


def _for_outer(product: OuterProduct) -> Plan:
    """Wide and tall blocks are equally fast, so take those that waste less past the edges."""
    _, height, width = product.out.shape

    def cost(plan: Plan) -> float:
        # Slabs past the last row are loaded but not multiplied, which halves their cost.
        rows = height + -height % plan.rows / 2
        return rows * (width + -width % plan.columns)

    # Only the copy engine can serve two programs, so the gathered factor is not the shared one.
    # On a tie, take the block that shares its larger factor.
    wide, tall = (Plan(*size, shares_left=product.transposed) for size in ((128, 256), (256, 128)))
    return min((tall, wide) if product.transposed else (wide, tall), key=cost)


def declines(call: Call, product: Product) -> str | None:
    """Why these kernels cannot run the product, or None if they can."""
    if call.main.dtype not in (jnp.bfloat16, jnp.float16):
        return f"its products take bfloat16 and float16, and these factors are {call.main.dtype}"
    results = [product.out] if isinstance(product, OuterProduct) else product.results.values()
    for result in results:
        if not jnp.issubdtype(result.dtype, jnp.floating):
            return f"its products give floats, and this one gives {result.dtype}"
    for width in _widths(call, product):
        if width % _PIECE:
            return f"its products need widths that are multiples of {_PIECE}, and one is {width}"
    if shape_of(call, product).rows >= 2**30:
        return "its products take fewer than 2^30 rows"
    return None


def _widths(call: Call, product: Product) -> list[int]:
    """The row length of every array that moves in 16-byte pieces, and where each load starts."""
    if isinstance(product, OuterProduct):
        return [call.operands[side].shape[1] for side in ("left", "right")]
    arrays = list(product.results.values())
    for left, rights in product.terms:
        arrays += [call.operands[name] for name in (left, *(right.name for right in rights))]
    return [array.shape[-1] for array in arrays] + [load.first for load in product.loads]


def discourages(call: Call, product: Product) -> str | None:
    """Why Triton is the better default for a product that these kernels can run, if it is."""
    shape = shape_of(call, product)
    if shape.rows < BOX * shape.groups:
        if isinstance(product, OuterProduct):
            return f"the matrices have under {BOX} rows, and it multiplies that many at once"
        return f"with under {BOX} rows for each matrix, Triton is as fast"
    blocks = ceil_div(shape.rows, 128) * ceil_div(shape.columns, 128)
    if isinstance(product, OuterProduct):
        blocks *= len(product.right_of_result)
    if blocks < call.card.multiprocessors:
        return "the product is too small to fill the card with its blocks"
    return None
