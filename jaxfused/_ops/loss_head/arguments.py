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
    x: ArrayLike, kernel: ArrayLike, bias: ArrayLike | None, transpose: bool, prefix: str = ""
) -> Linear:
    """One model's checked arrays, whose arguments' names begin with `prefix`."""
    x_name, kernel_name, bias_name = (prefix + name for name in ("x", "kernel", "bias"))
    flag = f"transpose_{kernel_name}"
    x = checks.floats(x_name, x)
    kernel = checks.parameter(kernel_name, kernel, x)
    transposed = checks.flag(flag, transpose)
    checks.has_axes(x_name, x, 1, "a last axis of features")
    features = x.shape[-1]
    feature_axis, class_axis = (1, 0) if transposed else (0, 1)
    if kernel.ndim != 2 or kernel.shape[feature_axis] != features:
        wanted = f"(classes, {features})" if transposed else f"({features}, classes)"
        flipped = kernel.ndim == 2 and kernel.shape[class_axis] == features
        fix = f"Pass {flag}={not transposed}." if flipped else "Give it that shape."
        raise ValueError(
            f"{kernel_name} has shape {kernel.shape}, but {x_name} of shape {x.shape} needs "
            f"{wanted} with {flag}={transposed}. {fix}"
        )
    classes = kernel.shape[class_axis]
    if classes == 0:
        raise ValueError(f"{kernel_name} has shape {kernel.shape}. Give it at least one class.")
    bias = None if bias is None else checks.parameter(bias_name, bias, x)
    if bias is not None and bias.shape != (classes,):
        raise ValueError(
            f"{bias_name} has shape {bias.shape}. Give it shape {(classes,)}, one number for each "
            f"class of {kernel_name}, whose shape is {kernel.shape}."
        )
    return Linear(x, kernel, bias, transposed)


def targets(labels: ArrayLike, ignore_index: int | None, linear: Linear) -> Targets:
    shape = linear.x.shape
    labels = checks.labels(labels, len(shape))
    tokens = checks.one_class_each(labels, shape[:-1], "token", f"x of shape {shape}")
    counts = None if ignore_index is None else labels != checks.index("ignore_index", ignore_index)
    return Targets(labels, counts, tokens)
