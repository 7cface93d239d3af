"""`softmax_cross_entropy_with_integer_labels`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxfused._dispatch.apply import apply
from jaxfused._dispatch.op import Apply, Differentiable, Wanted
from jaxfused._dispatch.row_op import RowOp
from jaxfused._kernels.call import Arrays
from jaxfused._kernels.row import widen
from jaxfused._kernels.types import Size
from jaxfused._ops import checks
from jaxfused._ops.losses.kernels import cross_entropy as kernels
from jaxfused._ops.rows import saved_sum, soft_capped


def softmax_cross_entropy_with_integer_labels(
    logits: ArrayLike,
    labels: ArrayLike,
    axis: int | tuple[int, ...] = -1,
    where: ArrayLike | None = None,
    *,
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    axis_name: checks.AxisName = None,
    implementation: str | None = None,
) -> jax.Array:
    """The cross-entropy of each row of logits, as optax's function of this name gives it.

    Args:
        logits: Scores, with the classes along `axis`.
        labels: Integers with the shape of `logits` less `axis`. Sizes of 1 in either broadcast. A
            label that is neither a class nor `ignore_index` gives NaN for its row.
        axis: The axis of classes. Several axes are flattened, in the order given.
        where: With the rank of `logits`, it says which classes take part. With the rank of
            `labels`, it says which rows do. A row with no class has a loss and a gradient of 0.
        ignore_index: Rows with this label have a loss and a gradient of 0. Leave them out of a mean
            yourself.
        label_smoothing: The share of the target that is spread evenly over the classes that take
            part.
        z_loss: Adds `z_loss * logsumexp**2`.
        softcap: First replaces each logit `s` by `softcap * tanh(s / softcap)`.
        axis_name: Inside `shard_map`, the mesh axis or axes over which `axis` is split. Labels
            count along the whole row.
        implementation: The back end. None picks the fastest that can run the call.

    Returns:
        One loss for each row, in at least float32.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxfused
        >>> logits, labels = jnp.zeros((3, 4)), jnp.array([2, 0, -100])
        >>> losses = jaxfused.softmax_cross_entropy_with_integer_labels(
        ...     logits, labels, ignore_index=-100
        ... )
        >>> print(*(f"{loss:.2f}" for loss in losses))
        1.39 1.39 0.00
    """
    logits = checks.floats("logits", logits)
    labels = checks.labels(labels, logits.ndim)
    axes = checks.axes(axis, logits.ndim)
    others = [size for axis, size in enumerate(logits.shape, -logits.ndim) if axis not in axes]
    of = f"logits of shape {logits.shape} and axis={axis}"
    rows = checks.one_class_each(labels, others, "row", of)
    shape = jnp.broadcast_shapes(logits.shape, jnp.expand_dims(labels, axes).shape)
    where = checks.mask("where", where)
    if where is not None and where.ndim == len(rows):
        meaning = "labels (a mask of classes needs the rank of logits)"
        checks.broadcasts_to("where", where, rows, of=meaning)
        where = jnp.expand_dims(where, axes)
    if where is not None and 0 < where.ndim < logits.ndim:
        raise ValueError(
            f"where has shape {where.shape}, which could mean rows or classes. Give it the rank "
            f"of logits, {logits.ndim}, or of labels, {len(rows)}."
        )
    checks.broadcasts_to("where", where, shape, of="logits")
    if len(axes) != 1:
        order = (
            axes if axis is None else [checks.integer("axis", one) for one in checks.several(axis)]
        )
        where = None if where is None else _classes_last(where, shape, order)
        logits, axes = _classes_last(logits, logits.shape, order), (-1,)

    op = CrossEntropy(
        checks.row(axes, logits.ndim, axis_name),
        None if ignore_index is None else checks.index("ignore_index", ignore_index),
        checks.number("label_smoothing", label_smoothing, 0, 1),
        checks.number("z_loss", z_loss),
        checks.softcap(softcap),
    )
    labels = jnp.expand_dims(labels, axes)
    loss = apply(op, implementation, logits=logits, labels=labels, where=where)["loss"]
    return loss.squeeze(axes)


def _classes_last(array: jax.Array, shape: tuple[int, ...], axes: Sequence[int]) -> jax.Array:
    array = jnp.moveaxis(jnp.broadcast_to(array, shape), axes, range(-len(axes), 0))
    rows = array.ndim - len(axes)
    return array.reshape(*array.shape[:rows], math.prod(array.shape[rows:]))


@dataclass(frozen=True)
class _Loss(RowOp):
    ignore_index: int | None
    smoothing: float
    z_loss: float
    softcap: float | None

    replicated = ("labels", "loss", "dloss", "peak", "total", "classes")

    def _rows(
        self, logits: jax.Array, labels: jax.Array, where: jax.Array | None
    ) -> tuple[jax.Array, Size | jax.Array, jax.Array]:
        """Which classes are visible, how many, and which rows count."""
        visible = jnp.broadcast_to(True if where is None else where.astype(bool), logits.shape)
        classes = self.row.width(logits) if where is None else self.row.sum(visible)
        counts = jnp.broadcast_to(where is None or classes > 0, labels.shape)
        if self.ignore_index is not None:
            counts &= labels != self.ignore_index
        return visible, classes, counts

    def _is_class(self, labels: jax.Array, logits: jax.Array) -> jax.Array:
        return (labels >= 0) & (labels < self.row.width(logits))

    def _capped(self, logits: jax.Array) -> jax.Array:
        return logits if self.softcap is None else soft_capped(logits, self.softcap)


@dataclass(frozen=True)
class CrossEntropy(_Loss, Differentiable):
    name = "cross_entropy"
    kernels = kernels.FORWARD
    differentiable = ("loss",)

    def reference(
        self, logits: jax.Array, labels: jax.Array, where: jax.Array | None = None
    ) -> Arrays:
        visible, classes, counts = self._rows(logits, labels, where)
        capped = self._capped(widen(logits))
        peak, total = self.row.peak_and_total(jnp.where(visible, capped, -jnp.inf))
        target = self.row.pick(logits if self.softcap is None else capped, labels) - peak
        if self.smoothing:
            spread = self.row.sum(jnp.where(visible, capped - peak, 0)) / classes
            # A label with no share may be impossible, and 0 times -inf is NaN.
            own = (1 - self.smoothing) * target if self.smoothing < 1 else 0
            target = own + self.smoothing * spread
        loss = jnp.log(total) - target
        if self.z_loss:
            loss += self.z_loss * (peak + jnp.log(total)) ** 2
        loss = jnp.where(counts, jnp.where(self._is_class(labels, logits), loss, jnp.nan), 0)
        saved = {"peak": peak, "total": total}
        if where is not None:
            saved["classes"] = jnp.asarray(classes).astype(loss.dtype)
        return {"loss": loss} | saved

    def keeps(self, wanted: Wanted) -> tuple[str, ...]:
        return "logits", "labels", "where", "peak", "total", "classes"

    def backward(self, apply: Apply, wanted: Wanted, kept: Arrays) -> Arrays:
        return apply(CrossEntropyBackward(self.row, **self.options), **kept)


@dataclass(frozen=True)
class CrossEntropyBackward(_Loss):
    name = "cross_entropy_backward"
    kernels = kernels.BACKWARD

    def reference(
        self,
        logits: jax.Array,
        labels: jax.Array,
        peak: jax.Array,
        total: jax.Array,
        dloss: jax.Array,
        where: jax.Array | None = None,
        **_: jax.Array,
    ) -> Arrays:
        visible, classes, counts = self._rows(logits, labels, where)
        is_label = self.row.columns(logits) == labels
        wide = widen(logits)
        if where is not None or self.ignore_index is not None:
            # What does not count may hold anything, NaN included.
            wide = jnp.where(counts & (visible | is_label), wide, 0)
            peak, total = jnp.where(counts, peak, 0), jnp.where(counts, total, 1)
        capped = self._capped(wide)
        masses = jnp.exp(jnp.where(visible, capped, -jnp.inf) - peak)
        total = saved_sum(self.row, total, masses)
        dlog_total = 1 + 2 * self.z_loss * (peak + jnp.log(total)) if self.z_loss else 1
        slopes = masses * (dlog_total / total)
        slopes = jnp.where(is_label, slopes - (1 - self.smoothing), slopes)
        if self.smoothing:
            share = self.smoothing / jnp.maximum(classes, 1).astype(slopes.dtype)
            slopes -= jnp.where(visible, share, 0)
        if self.softcap is not None:
            slopes *= 1 - (capped / self.softcap) ** 2
        known = jnp.where(self._is_class(labels, logits) | ~counts, 1, jnp.nan)
        return {"dlogits": (slopes * (known * jnp.where(counts, dloss, 0))).astype(logits.dtype)}
