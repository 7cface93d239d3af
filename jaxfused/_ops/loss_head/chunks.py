"""How one device works through its tokens, a chunk at a time."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxfused._dispatch.op import Apply
from jaxfused._kernels.call import Arrays
from jaxfused._kernels.row import Row
from jaxfused._kernels.tiles.tiling import ceil_div
from jaxfused._ops import checks
from jaxfused._ops.loss_head.head import Head
from jaxfused._ops.loss_head.logits import Statistics, cooled
from jaxfused._ops.rows import accumulator, product

_PARAMETERS = ("kernel", "bias")
_ALIGNED = 8  # cuBLAS is 2.6 times slower on rows that are not a multiple of this.
_CACHE_LINE = 64  # Elements. Such rows are padded to whole lines.
_TILE = 128  # Tokens in a block of a product.


class Label(NamedTuple):
    """A chunk's labels against their rows. Masses are relative to the row's peak."""

    gap: jax.Array
    mass: jax.Array
    total: jax.Array
    log_prob: jax.Array


class Projection:
    """One device's kernel and bias, made ready once for all the chunks."""

    def __init__(self, op: Head, apply: Apply, operands: Arrays) -> None:
        self.op, self.apply, self.operands = op, apply, operands
        x, kernel = operands["x"], operands["kernel"]
        self.features, self.classes = x.shape[1], kernel.shape[not op.transposed]
        self.dtype = checks.factor_dtype(x, kernel)
        self.wide = accumulator(self.dtype)
        self.parameters = {
            name: _aligned(operands[name]) for name in _PARAMETERS if name in operands
        }
        self.parameters["kernel"] = self.parameters["kernel"].astype(self.dtype)
        self.most_tokens = op.chunking.most_tokens(self.features, self.classes)
        self.is_one_chunk = isinstance(x.shape[0], int) and x.shape[0] <= self.most_tokens

    def _looping(self, work: Callable[["Chunk"], Arrays], per_token: Arrays) -> Arrays:
        tokens, size = per_token["x"].shape[0], self.op.chunking.tokens
        if isinstance(tokens, int):
            count = ceil_div(tokens, self.most_tokens)
            size = min(self.most_tokens, ceil_div(tokens, count * _TILE) * _TILE)
        else:  # JAX has to know that the loop is not empty.
            count = jax.core.max_dim((tokens + size - 1) // size, 2)
        if count * size != tokens:
            per_token.setdefault("counts", jnp.ones_like(per_token["labels"], bool))
            per_token = {name: _lengthened(a, count * size) for name, a in per_token.items()}
        totals = [f"d{name}" for name in _PARAMETERS]

        # Derivatives of higher order would keep every chunk's logits.
        @functools.partial(jax.checkpoint, prevent_cse=False)
        def of_chunk(first: Any) -> Arrays:
            own = {name: lax.dynamic_slice_in_dim(a, first, size) for name, a in per_token.items()}
            return work(Chunk(self, own))

        def step(so_far: Arrays, first: jax.Array) -> tuple[Arrays, None]:
            return {
                name: so_far[name] + own
                if name in totals
                else lax.dynamic_update_slice_in_dim(so_far[name], own, first, 0)
                for name, own in of_chunk(first).items()
            }, None

        # The first chunk starts the sums, which spares filling them with zeros and reading those.
        start = {
            n: a if n in totals else _lengthened(a, count * size) for n, a in of_chunk(0).items()
        }
        results, _ = lax.scan(step, start, (1 + jnp.arange(count - 1, dtype=jnp.int32)) * size)
        return {name: a if name in totals else a[:tokens] for name, a in results.items()}

    def over_chunks(self, work: Callable[["Chunk"], Arrays]) -> Arrays:
        """`work`'s results: the parameters' gradients summed, and the rest for every token."""
        per_token = {name: a for name, a in self.operands.items() if name not in _PARAMETERS}
        results = (
            work(Chunk(self, per_token)) if self.is_one_chunk else self._looping(work, per_token)
        )
        for name in self.op.wanted:
            results[f"d{name}"] = results[f"d{name}"][tuple(map(slice, self.operands[name].shape))]
        if "dx" in results:
            results["dx"] = lax.psum(results["dx"], self.op.row.mesh_axes)
        return self.op.rounded(results, self.operands)


class Chunk:
    """Some tokens. Those that do not count may hold anything, and reach no sum."""

    def __init__(self, projection: Projection, own: Arrays) -> None:
        self.projection, self.op, self.own = projection, projection.op, own
        x, labels, classes = own["x"], own["labels"], projection.classes
        self.x = _aligned(self.counted(x).astype(projection.dtype), axes=(1,))
        kernel = projection.operands["kernel"]
        along_classes = Row((-2 if self.op.transposed else -1,), self.op.row.across)
        self.all_classes = along_classes.width(kernel)
        self.has_label = self.counted((labels >= 0) & (labels < self.all_classes), False)
        self.nan_unless_a_class = self.counted(jnp.where(self.has_label, 1, jnp.nan), 1)
        labels -= along_classes.first_column(kernel)
        self.labels = jnp.where(self.has_label & (labels >= 0) & (labels < classes), labels, -1)

    def counted(self, values: jax.Array, otherwise: Any = 0) -> jax.Array:
        if "counts" not in self.own:
            return values
        counts = jnp.expand_dims(self.own["counts"], range(1, values.ndim))
        return jnp.where(counts, values, otherwise)

    def run(self, kind: Any, name: str, extras: Any, **per_row: jax.Array) -> Arrays:
        """Apply a step of this `kind` to the chunk's logits."""
        op, projection = self.op, self.projection
        options = op.transposed, op.softcap, op.precision, tuple(extras)
        step = kind(name, op.row, projection.classes, *options)
        return projection.apply(
            step, x=self.x, **projection.parameters, labels=self.labels, **per_row
        )

    def statistics(self, name: str, extras: Any, **coldness: jax.Array) -> tuple[Arrays, Label]:
        found = self.run(Statistics, name, extras, **coldness)
        gap = jnp.where(self.has_label, found["label"] - found["peak"], 0)
        gap = cooled(gap[:, None], coldness.get("coldness"))[:, 0]
        mass, others = jnp.where(self.has_label, jnp.exp(gap), 0), found["others"]
        # Where the label is nearly certain, its gap and the total's logarithm would cancel.
        leads = mass > others
        certain = -jnp.log1p(others / jnp.where(leads, mass, 1))
        log_prob = jnp.where(leads, certain, gap - jnp.log(mass + others))
        return found, Label(gap, mass, mass + others, log_prob * self.nan_unless_a_class)

    def gradients(self, dlogits: jax.Array, scale: Any = None) -> Arrays:
        """From the logits' gradient `dlogits * scale`. The scale goes to the small arrays."""
        op, projection = self.op, self.projection
        scale = 1 if scale is None else scale[:, None]
        kernel = projection.parameters["kernel"].astype(dlogits.dtype)
        multiply = functools.partial(product, precision=op.precision)

        def dkernel() -> jax.Array:
            x = (self.x * scale).astype(dlogits.dtype)
            final = projection.operands["kernel"].dtype
            # Straight from the product's accumulator, which spares a float32 array.
            is_final = op.rounds and projection.is_one_chunk and final == dlogits.dtype
            factors = (dlogits.T, x) if op.transposed else (x.T, dlogits)
            return multiply(*factors, dtype=final if is_final else None)

        rules = {
            "x": lambda: multiply(dlogits, kernel if op.transposed else kernel.T) * scale,
            "kernel": dkernel,
            "bias": lambda: (dlogits.astype(projection.wide) * scale).sum(0),
        }
        return {f"d{name}": rule() for name, rule in rules.items() if name in op.wanted}


def _lengthened(array: jax.Array, rows: Any) -> jax.Array:
    return jnp.pad(array, [(0, rows - array.shape[0])] + [(0, 0)] * (array.ndim - 1))


def _aligned(array: jax.Array, axes: tuple[int, ...] = (0, 1)) -> jax.Array:
    padding = [(0, 0)] * array.ndim
    for axis, size in enumerate(array.shape):
        if axis in axes and isinstance(size, int) and size % _ALIGNED:
            padding[axis] = 0, -size % _CACHE_LINE
    return jnp.pad(array, padding)
