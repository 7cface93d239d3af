"""Checks on the arguments that all the loss heads take."""

from typing import NamedTuple

import jax
from jax.typing import ArrayLike

from jaxfused._kernels.types import Size
from jaxfused._ops import checks


class Linear(NamedTuple):
    """The arrays whose logits are `x @ kernel + bias`."""

    x: jax.Array
    kernel: jax.Array
    bias: jax.Array | None
    transposed: bool  # Whether the kernel is `(classes, features)`.

    @property
    def classes(self) -> Size:
        return self.kernel.shape[0 if self.transposed else 1]


class Targets(NamedTuple):
    labels: jax.Array
    counts: jax.Array | None  # Which labels are not ignored. None means all.
    tokens: tuple[Size, ...]  # The shape to which the labels and the tokens broadcast.


def linear(
    x: ArrayLike, kernel: ArrayLike, bias: ArrayLike | None, transpose_kernel: bool
) -> Linear:
    x = checks.floats("x", x)
    kernel = checks.parameter("kernel", kernel, x)
    transposed = checks.flag("transpose_kernel", transpose_kernel)
    checks.has_axes("x", x, 1, "a last axis of features")
    features = x.shape[-1]
    feature_axis, class_axis = (1, 0) if transposed else (0, 1)
    if kernel.ndim != 2 or kernel.shape[feature_axis] != features:
        wanted = f"(classes, {features})" if transposed else f"({features}, classes)"
        flipped = kernel.ndim == 2 and kernel.shape[class_axis] == features
        fix = f"Pass transpose_kernel={not transposed}." if flipped else "Give it that shape."
        raise ValueError(
            f"kernel has shape {kernel.shape}, but x of shape {x.shape} needs {wanted} with "
            f"transpose_kernel={transposed}. {fix}"
        )
    classes = kernel.shape[class_axis]
    if classes == 0:
        raise ValueError(f"kernel has shape {kernel.shape}. Give it at least one class.")
    bias = None if bias is None else checks.parameter("bias", bias, x)
    if bias is not None and bias.shape != (classes,):
        raise ValueError(
            f"bias has shape {bias.shape}. Give it shape {(classes,)}, one number for each class "
            f"of kernel, whose shape is {kernel.shape}."
        )
    return Linear(x, kernel, bias, transposed)


def targets(labels: ArrayLike, ignore_index: int | None, linear: Linear) -> Targets:
    shape = linear.x.shape
    labels = checks.labels(labels, len(shape))
    tokens = checks.one_class_each(labels, shape[:-1], "token", f"x of shape {shape}")
    counts = None if ignore_index is None else labels != checks.index("ignore_index", ignore_index)
    return Targets(labels, counts, tokens)
