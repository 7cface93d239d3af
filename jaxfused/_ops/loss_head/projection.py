"""One device's kernel and bias, and the products that a chunk of tokens takes with them."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxfused._dispatch.op import Apply
from jaxfused._kernels.call import Arrays
from jaxfused._kernels.row import Row
from jaxfused._kernels.types import Scalar
from jaxfused._ops import checks
from jaxfused._ops.loss_head.chunks import counted, is_one_chunk
from jaxfused._ops.loss_head.head import Head
from jaxfused._ops.loss_head.logits import (
    GradientStep,
    LogitsGradient,
    LogProbabilities,
    LogProbabilitiesStep,
    RescaleStep,
    Statistics,
    StatisticsStep,
    tempered,
)
from jaxfused._ops.rows import accumulator, product, take_rows

_ALIGNED = 8  # cuBLAS is 2.6 times slower on rows whose length is not a multiple of this.
_CACHE_LINE = 64  # Such rows are padded to a multiple of this many elements.


class TokenChunk(NamedTuple):
    """Tokens whose logits are worked out together."""

    x: jax.Array  # Cast and padded for the product, and 0 for a token that does not count.
    counts: jax.Array | None
    has_label: jax.Array  # Whether the token counts, and its label is a class on some device.
    labels: jax.Array  # Among this device's classes, or -1.

    def counted(self, values: jax.Array, otherwise: float = 0) -> jax.Array:
        return counted(self.counts, values, otherwise)

    @property
    def nan_unless_a_class(self) -> jax.Array:
        """A factor that is NaN for a token that counts and has no valid label, and otherwise 1."""
        return self.counted(jnp.where(self.has_label, 1, jnp.nan), 1)


class Label(NamedTuple):
    """Where each token's label stands among its logits."""

    gap: jax.Array  # The label's logit less the peak, divided by the temperature.
    mass: jax.Array  # `exp(gap)`.
    total: jax.Array  # The sum of all the token's masses.
    log_prob: jax.Array

    @classmethod
    def of(
        cls, chunk: TokenChunk, found: Statistics, inverse_temperature: jax.Array | None = None
    ) -> "Label":
        gap = jnp.where(chunk.has_label, found.label - found.peak, 0)
        gap = tempered(gap[:, None], inverse_temperature)[:, 0]
        mass = jnp.where(chunk.has_label, jnp.exp(gap), 0)
        total = mass + found.others
        # Where the label is nearly certain, its gap and the total's logarithm would cancel.
        leads = mass > found.others
        certain = -jnp.log1p(found.others / jnp.where(leads, mass, 1))
        log_prob = jnp.where(leads, certain, gap - jnp.log(total))
        return cls(gap, mass, total, log_prob * chunk.nan_unless_a_class)


class ParameterGradients(NamedTuple):
    """The gradients that are summed over the chunks. Those that are not wanted are None."""

    dkernel: jax.Array | None = None
    dbias: jax.Array | None = None


class Projection:
    """One device's kernel and bias, made ready once for all the chunks of `x`."""

    def __init__(
        self,
        head: Head,
        apply: Apply,
        x: jax.Array,
        kernel: jax.Array,
        bias: jax.Array | None,
        *,
        most_tokens: int | None = None,
        whole_classes: int = _ALIGNED,
    ) -> None:
        """A second model is given the first one's `most_tokens`, since they share their chunks.

        The classes are padded unless they are a multiple of `whole_classes`, which divides 64.
        """
        self._head, self._apply = head, apply
        self._given = {"x": x, "kernel": kernel} | ({} if bias is None else {"bias": bias})
        class_axis, feature_axis = (-2, -1) if head.transposed else (-1, -2)
        self._along_classes = Row((class_axis,), head.row.across)
        self.classes = kernel.shape[class_axis]
        self.all_classes = self._along_classes.width(kernel)  # Those of other devices too.
        self.dtype = checks.factor_dtype(x, kernel)
        self.wide_dtype = accumulator(self.dtype)
        self.most_tokens = head.chunking.most_tokens(x.shape[1], self.classes)
        if not isinstance(x.shape[0], int):  # Even one token then takes two chunks.
            self.most_tokens = head.chunking.tokens
        self.most_tokens = most_tokens or self.most_tokens
        self.is_one_chunk = is_one_chunk(x.shape[0], self.most_tokens)

        # A bias of -inf hides its class, whose column may then hold anything.
        self._visible = None if bias is None else bias != -jnp.inf
        if self._visible is not None:
            kernel = jnp.where(jnp.expand_dims(self._visible, feature_axis), kernel, 0)
        kernel = _aligned(kernel, {feature_axis: _ALIGNED, class_axis: whole_classes})
        self._parameters = {"kernel": kernel.astype(self.dtype)}
        self._aligned_classes = functools.partial(_aligned, multiples={0: whole_classes})
        if bias is not None:
            self._parameters["bias"] = self._aligned_classes(bias)

    def count_visible(self) -> jax.Array:
        """How many classes the bias does not hide, on all the devices."""
        if self._visible is None:
            return jnp.asarray(self.all_classes, self.wide_dtype)
        return self._head.row.sum(self._visible)[0].astype(self.wide_dtype)

    def where_visible(self, values: jax.Array) -> jax.Array:
        """`values`, which broadcast against a chunk's logits, with 0 for the hidden classes."""
        if self._visible is None:
            return values
        return jnp.where(self._aligned_classes(self._visible), values, 0)

    def visible_labels(self, chunk: TokenChunk) -> jax.Array:
        """The chunk's labels, with -1 for a hidden class, which gets no gradient."""
        if self._visible is None:
            return chunk.labels
        return jnp.where(take_rows(self._visible, chunk.labels), chunk.labels, -1)

    def is_class(self, labels: jax.Array) -> jax.Array:
        return (labels >= 0) & (labels < self.all_classes)

    def tokens(self, x: jax.Array, counts: jax.Array | None) -> jax.Array:
        """A chunk of `x`, cast and padded for the product, with 0 for those that do not count."""
        return _aligned(counted(counts, x).astype(self.dtype), {1: _ALIGNED})

    def chunk(self, x: jax.Array, labels: jax.Array, counts: jax.Array | None) -> TokenChunk:
        x = self.tokens(x, counts)
        has_label = counted(counts, self.is_class(labels), False)
        labels -= self._along_classes.first_column(self._given["kernel"])
        is_here = has_label & (labels >= 0) & (labels < self.classes)
        return TokenChunk(x, counts, has_label, jnp.where(is_here, labels, -1))

    def statistics(
        self,
        name: str,
        chunk: TokenChunk,
        *,
        inverse_temperature: jax.Array | None = None,
        largest_total: jax.Array | None = None,
        with_moment: bool = False,
        with_spread: bool = False,
        with_masses: bool = False,
        with_slopes: bool = False,
    ) -> Statistics:
        """The statistics of the chunk's logits. `explain` lists the step as `name`."""
        head = self._head
        step = StatisticsStep(
            *(name, head.row, self.classes, head.transposed, head.softcap, head.precision),
            with_moment=with_moment,
            with_spread=with_spread,
            with_masses=with_masses,
            with_slopes=with_slopes,
        )
        per_token = present(inverse_temperature=inverse_temperature)
        found = self._apply(step, x=chunk.x, **self._parameters, labels=chunk.labels, **per_token)
        if with_masses:
            changes, scale = found.pop("disagrees"), None
            if largest_total is not None:
                total = found["others"] + jnp.exp(found["label"] - found["peak"])
                scale = lax.stop_gradient(jnp.where(total > largest_total, 1 / total, 1))
                found["mass_scale"], changes = scale, changes | (scale != 1)
            found["masses"] = self._apply(
                RescaleStep(name),
                masses=found["masses"],
                factors=found.pop("factors"),
                **present(changes=changes.astype(jnp.int32), scale=scale),
            )["rescaled"]
        return Statistics(**found)

    def logits_gradient(
        self, name: str, chunk: TokenChunk, *, with_moment: bool, **per_token: jax.Array | None
    ) -> LogitsGradient:
        """Make the chunk's logits once more, and from them their gradient, as `GradientStep`."""
        head = self._head
        step = GradientStep(
            *(name, head.row, self.classes, head.transposed, head.softcap, head.precision),
            with_moment=with_moment,
        )
        operands = present(labels=self.visible_labels(chunk), **per_token)
        return LogitsGradient(**self._apply(step, x=chunk.x, **self._parameters, **operands))

    def log_probabilities(self, name: str, x: jax.Array, scale: float) -> LogProbabilities:
        """Those of all classes, for `tokens` whose logits are multiplied by `scale`."""
        head = self._head
        step = LogProbabilitiesStep(
            *(name, head.row, self.classes, head.transposed, head.softcap, head.precision), scale
        )
        return LogProbabilities(**self._apply(step, x=x, **self._parameters))

    def pull_back(
        self, x: jax.Array, dlogits: jax.Array, scale: jax.Array | None = None
    ) -> tuple[jax.Array | None, ParameterGradients]:
        """The wanted gradients of a chunk's `tokens` and of the parameters.

        The logits' gradient is `dlogits` times one `scale` for each token. The scale goes to the
        smaller arrays, so that no pass over `dlogits` is needed.
        """
        head = self._head
        factor: Scalar = 1 if scale is None else scale[:, None]
        dx = dkernel = dbias = None
        if "x" in head.wanted:
            kernel = self._parameters["kernel"].astype(dlogits.dtype)
            dx = product(dlogits, kernel if head.transposed else kernel.T, head.precision) * factor
        if "kernel" in head.wanted:
            x = (x * factor).astype(dlogits.dtype)
            left, right = (dlogits.T, x) if head.transposed else (x.T, dlogits)
            # A lone chunk's product rounds its own result, which spares a float32 array.
            final = self._given["kernel"].dtype
            is_final = head.rounds and self.is_one_chunk and final == dlogits.dtype
            dkernel = product(left, right, head.precision, final if is_final else None)
        if "bias" in head.wanted:
            dbias = (dlogits.astype(self.wide_dtype) * factor).sum(0)
        return dx, ParameterGradients(dkernel, dbias)

    def gradients(self, dx: jax.Array | None, sums: ParameterGradients) -> Arrays:
        """The gradients over all chunks, as results of the op, without the padding."""
        results = {}
        for name, padded in present(x=dx, kernel=sums.dkernel, bias=sums.dbias).items():
            results[f"d{name}"] = padded[tuple(slice(size) for size in self._given[name].shape)]
        if "dx" in results:
            results["dx"] = lax.psum(results["dx"], self._head.row.mesh_axes)
        return self._head.rounded(results, self._given)


def present(**arrays: jax.Array | None) -> Arrays:
    """Those of the arrays that are not None."""
    return {name: array for name, array in arrays.items() if array is not None}


def _aligned(array: jax.Array, multiples: dict[int, int]) -> jax.Array:
    """`array`, padded along each of some axes whose size is not the multiple that it should be."""
    padding = [(0, 0)] * array.ndim
    for axis, multiple in multiples.items():
        size = array.shape[axis]
        # A symbolic size is padded only where a step depends on it.
        if size % multiple if isinstance(size, int) else multiple != _ALIGNED:
            padding[axis] = 0, -size % _CACHE_LINE
    return jnp.pad(array, padding)
