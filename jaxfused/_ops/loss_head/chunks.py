"""The loop in which one device works through its tokens, a chunk at a time."""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxfused._kernels.tiles.tiling import ceil_div
from jaxfused._kernels.types import Index, Size

_BLOCK_TOKENS = 128  # Chunks hold whole blocks of a product.

# Pytrees of arrays. In the first two, every array has a leading axis of tokens.
Inputs = TypeVar("Inputs")
Outputs = TypeVar("Outputs")
Sums = TypeVar("Sums")


def counted(counts: jax.Array | None, values: jax.Array, otherwise: float = 0) -> jax.Array:
    """`values` for the tokens that count. The other tokens may hold anything, even NaN."""
    if counts is None:
        return values
    return jnp.where(jnp.expand_dims(counts, range(1, values.ndim)), values, otherwise)


def is_one_chunk(tokens: Size, most_tokens: int) -> bool:
    return isinstance(tokens, int) and tokens <= most_tokens


def over_chunks(
    work: Callable[[Inputs, jax.Array | None], tuple[Outputs, Sums]],
    inputs: Inputs,
    counts: jax.Array | None,
    most_tokens: int,
) -> tuple[Outputs, Sums]:
    """Call `work(inputs, counts)` on each chunk, join its outputs and add up its sums.

    `counts` says which tokens count, and None means all. The last chunk is filled up with tokens
    that do not.
    """
    first_input = jax.tree.leaves(inputs)[0]
    tokens = first_input.shape[0]
    if is_one_chunk(tokens, most_tokens):
        return work(inputs, counts)

    chunks, size = _cut(tokens, most_tokens)
    lengthened = functools.partial(_lengthened, rows=chunks * size)
    if chunks * size != tokens:
        if counts is None:
            counts = jnp.ones_like(first_input, bool, shape=(tokens,))
        inputs, counts = jax.tree.map(lengthened, (inputs, counts))

    # Without the checkpoint, derivatives of higher order would keep every chunk's logits.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def chunk_at(start: Index) -> tuple[Outputs, Sums]:
        cut_out = functools.partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=size)
        return work(*jax.tree.map(cut_out, (inputs, counts)))

    def step(so_far: tuple[Outputs, Sums], start: jax.Array) -> tuple[tuple[Outputs, Sums], None]:
        outputs, sums = so_far
        own_outputs, own_sums = chunk_at(start)
        put_in = functools.partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
        outputs = jax.tree.map(put_in, outputs, own_outputs)
        return (outputs, jax.tree.map(jnp.add, sums, own_sums)), None

    # The first chunk starts the sums, which spares filling them with zeros and reading those.
    outputs, sums = chunk_at(0)
    starts = (1 + jnp.arange(chunks - 1, dtype=jnp.int32)) * size
    (outputs, sums), _ = lax.scan(step, (jax.tree.map(lengthened, outputs), sums), starts)
    return jax.tree.map(lambda output: output[:tokens], outputs), sums


def _cut(tokens: Size, most_tokens: int) -> tuple[Size, int]:
    """The number of chunks, and the tokens in each."""
    if not isinstance(tokens, int):
        # JAX has to know that the loop after the first chunk is not empty.
        return jax.core.max_dim((tokens + most_tokens - 1) // most_tokens, 2), most_tokens
    chunks = ceil_div(tokens, most_tokens)
    return chunks, min(most_tokens, ceil_div(tokens, chunks * _BLOCK_TOKENS) * _BLOCK_TOKENS)


def _lengthened(array: jax.Array, rows: Size) -> jax.Array:
    return jnp.pad(array, [(0, rows - array.shape[0])] + [(0, 0)] * (array.ndim - 1))
