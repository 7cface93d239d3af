"""The router's kernels, which choose and weigh at once. Arithmetic bounds them, not memory."""

import jax
import jax.numpy as jnp

from jaxfused._kernels.call import Arrays, RowCall, always
from jaxfused._kernels.tiles.grid import row_kernel
from jaxfused._kernels.tiles.layout import divide
from jaxfused._kernels.tiles.machine import FAST_RECIPROCAL, loop, masked
from jaxfused._kernels.tiles.rows import RegisterChunk, below, iota
from jaxfused._kernels.tiles.tile import RegisterTile, row_sum
from jaxfused._kernels.tiles.tiling import Tiling, next_power_of_two
from jaxfused._kernels.types import Index
from jaxfused._ops.routing.router import Router, SoftmaxSums, competing
from jaxfused._ops.top_k.kernels import selection
from jaxfused._ops.top_k.kernels.selection import best_columns, ranks, slots

_MOST_GROUPS = 32  # Each group is compared with every other.


def _softmax_sums(tile: RegisterTile) -> SoftmaxSums:
    return tile.exp_sums(lambda chunk: chunk.load("logits", -jnp.inf))


def _ranking(
    tile: RegisterTile, chunk: RegisterChunk, router: Router, softmax_sums: SoftmaxSums
) -> jax.Array:
    if not tile.has("bias"):
        return chunk.raw("logits", -jnp.inf)
    logits = chunk.load("logits", -jnp.inf)
    if router.score == "sigmoid":
        # This sigmoid is within 2e-7. The library's would take half as long as the selection.
        scores = tile.instruction(FAST_RECIPROCAL, 1 + tile.exp(-logits, cheap=True))
    else:
        scores = router.scores(logits, softmax_sums)
    return competing(scores + chunk.load("bias"))


def _choose(tile: RegisterTile, router: Router, softmax_sums: SoftmaxSums) -> jax.Array:
    chunks = tile.chunks
    if router.groups == 1:
        rankings = [_ranking(tile, chunk, router, softmax_sums) for chunk in chunks]
    else:
        chunks, rankings = _in_best_groups(tile, router, softmax_sums)
    ranked = [ranks(ranking, c.inside) for ranking, c in zip(rankings, chunks, strict=True)]
    columns = [chunk.columns for chunk in chunks]
    return best_columns(ranked, columns, router.k, 8 * rankings[0].dtype.itemsize)


def _in_best_groups(
    tile: RegisterTile, router: Router, softmax_sums: SoftmaxSums
) -> tuple[list[RegisterChunk], list[jax.Array]]:
    """One chunk with each group padded to a power of two, and its ranking of the kept groups."""
    size = tile.width // router.groups
    shape = (tile.rows.count, next_power_of_two(router.groups), next_power_of_two(size))
    lanes = iota(shape[1] * shape[2])
    if size == shape[2]:
        chunk = RegisterChunk(tile.rows, lanes, below(lanes, tile.width, lanes.size))
    else:
        group, member = divide(lanes, shape[2])
        inside = (group < router.groups) & (member < size)
        # Padding gets the highest column, to lose every tie.
        chunk = RegisterChunk(
            tile.rows, jnp.where(inside, group * size + member, 2**16 - 1), inside
        )

    ranking = competing(_ranking(tile, chunk, router, softmax_sums).astype(jnp.float32))
    if chunk.inside is not None:
        ranking = jnp.where(chunk.inside, ranking, -jnp.inf)
    grouped = jnp.broadcast_to(ranking, (shape[0], lanes.size)).reshape(shape)
    group_scores = grouped.max(-1)
    if tile.has("bias") and size > 1:
        is_best = grouped == group_scores[..., None]
        runner_up = jnp.where(is_best, -jnp.inf, grouped).max(-1)
        tied = is_best.astype(jnp.float32).sum(-1) > 1
        group_scores = competing(group_scores + jnp.where(tied, group_scores, runner_up))

    groups = iota(shape[1])
    group_ranks = ranks(group_scores, below(groups, router.groups, groups.size))
    other = group_ranks[:, None, :]
    is_better, ties = other < group_ranks[..., None], other == group_ranks[..., None]
    beaten = is_better | (ties & (groups[:, None, :] < groups[..., None]))
    kept = beaten.astype(jnp.float32).sum(-1, keepdims=True) < router.top_groups
    return [chunk], [jnp.where(kept, grouped, -jnp.inf).reshape(shape[0], lanes.size)]


def forward(tile: RegisterTile, router: Router) -> None:
    slot = slots(router.k)
    used = below(slot, router.k, slot.size)
    ranks_by_softmax = router.score == "softmax" and tile.has("bias")
    softmax_sums = _softmax_sums(tile) if router.weighs_whole_row or ranks_by_softmax else ()
    indices = (
        tile.load("replay", slot, used)
        if tile.has("replay")
        else _choose(tile, router, softmax_sums)
    )

    valid = masked((indices >= 0) & (indices < tile.width), used)
    if tile.has("token_mask"):
        valid &= tile.load("token_mask") != 0
    chosen = tile.load("logits", indices, valid)  # These come from the L1 cache.
    tile.rows.store(
        "weights", router.weights(chosen, valid, softmax_sums) * router.scale, slot, used
    )
    tile.rows.store("indices", jnp.where(valid, indices, tile.width), slot, used)


def backward(tile: RegisterTile, router: Router, may_repeat: bool) -> None:
    slot = slots(router.k)
    used = below(slot, router.k, slot.size)
    indices = tile.load("indices", slot, used)
    valid = masked(indices < tile.width, used)
    chosen = tile.load("logits", indices, valid)
    softmax_sums = _softmax_sums(tile) if router.weighs_whole_row else ()
    dchosen = router.gradients(chosen, valid, softmax_sums, tile.load("dweights", slot, used))
    dtotal = row_sum(dchosen)
    if may_repeat:
        dchosen = _pooled(dchosen, indices, router.k)

    def through_row(logits: jax.Array) -> jax.Array:
        # A padding token may hold NaN, and has `dtotal == 0`.
        return jnp.where(dtotal == 0, 0, router.scores(logits, softmax_sums) * -dtotal)

    def background(chunk: RegisterChunk) -> Arrays:
        return {"dlogits": through_row(chunk.load("logits")) if softmax_sums else jnp.float32(0)}

    # Overwriting k entries is cheaper than comparing every expert with every index.
    tile.store(background)
    tile.rows.machine.barrier()
    dchosen = dchosen + through_row(chosen) if softmax_sums else dchosen
    tile.rows.store("dlogits", dchosen, indices, valid)


def _pooled(values: jax.Array, indices: jax.Array, k: int) -> jax.Array:
    """For each slot, the sum of `values` over all the slots with the same index."""

    def add(slot: Index, pooled: jax.Array) -> jax.Array:
        index = row_sum(jnp.where(slots(k) == slot, indices, 0))
        value = row_sum(jnp.where(slots(k) == slot, values, 0))
        return pooled + jnp.where(indices == index, value, 0)

    return loop(k, add, jnp.zeros_like(values))


def _grouped_width(call: RowCall) -> int:
    groups = call.options["router"].groups
    return next_power_of_two(groups) * next_power_of_two(call.width // groups)


def _tiling(call: RowCall) -> Tiling:
    if call.options["router"].groups == 1 or "dweights" in call.operands:
        return selection.for_selecting(call, call.width)
    return selection.for_selecting(call, _grouped_width(call), one_chunk=True)


def _declines(call: RowCall) -> str | None:
    most = selection.MOST_COLUMNS
    if _grouped_width(call) <= most and call.options["router"].groups <= _MOST_GROUPS:
        return None
    return (
        f"the kernels take up to {most} experts in up to {_MOST_GROUPS} groups, with the number "
        "of groups and their size rounded up to powers of two"
    )


def _discourages(call: RowCall) -> str | None:
    return None if "replay" in call.operands else selection.too_many_rounds(call)


FORWARD = row_kernel(
    forward, _tiling, declines=_declines, discourages=_discourages, prefers_pallas=always
)
BACKWARD = row_kernel(backward, _tiling, declines=_declines)
