"""How `fuse` recognises an output layer together with its cross-entropy."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxfused._fuse.replacement import Replacement
from jaxfused._fuse.terms import Term, named
from jaxfused._ops import checks
from jaxfused._ops.loss_head.cross_entropy import linear_cross_entropy
from jaxfused._ops.loss_head.log_probs import linear_log_probs
from jaxfused._ops.loss_head.spellings import SpeltHead, spelt_head
from jaxfused._ops.loss_head.stray_labels import summed_with_stray_labels
from jaxfused._ops.losses.spellings import IGNORED, cap_and_temperature
from jaxfused._ops.losses.weighting import Weighted, weighted_log_probs

Result = TypeVar("Result")

# A loss for each token takes a fourth product with its gradients. On an H100 that costs less than
# the passes over the logits at 1,024 features, and more at 4,096.
_MOST_FEATURES_FOR_A_FOURTH_PRODUCT = 1024


def summed_loss(term: Term) -> Iterator[Replacement]:
    """Replace a weighted sum of all the tokens' losses. It takes no more products than before."""
    if named(term.axes) or term.primitive != "reduce_sum":
        return
    weighted = weighted_log_probs(term, across_sums=True)
    head = _head_of(weighted)
    if weighted is None or head is None:
        return
    found, fill = weighted.found, weighted.found.pick.fill
    softcap, temperature = cap_and_temperature(head.path.outer, head.path.inner)
    # The op cannot give a token without a class any loss but 0 or NaN.
    is_zero_or_nan = fill is None or math.isnan(fill) or (fill == 0 and not found.picks_first)
    if temperature != 1 or head.path.divisor or not is_zero_or_nan:
        return

    def compute(
        x: jax.Array,
        kernel: jax.Array,
        bias: jax.Array | None,
        labels: jax.Array,
        factors: list[jax.Array],
        masks: list[jax.Array],
    ) -> jax.Array:
        labels, is_class = found.labels(labels)
        counts = weighted.counts(masks)
        weights = weighted.weights(factors, counts)
        op: Callable[..., jax.Array]
        if found.picks_first:
            op, stray = summed_with_stray_labels, found.pick.classes.size
        else:
            op, stray = functools.partial(linear_cross_entropy, reduction="sum"), IGNORED
        with _precision(head):
            total = op(
                *head.arrays(x, kernel),
                jnp.where(counts, jnp.where(is_class, labels, stray), IGNORED),
                bias=_finite_under_cap(bias, softcap),
                transpose_kernel=head.transposed,
                weights=weights,
                ignore_index=IGNORED,
                softcap=softcap,
            )
        if fill is not None and math.isnan(fill):
            total += jnp.where((counts & ~is_class).any(), jnp.nan, 0)
        return (-found.sign * weighted.around.number * total).reshape(term.value.shape)

    yield _replacement(compute, weighted, head)


def loss_of_each_token(term: Term) -> Iterator[Replacement]:
    weighted = weighted_log_probs(term)
    head = _head_of(weighted)
    if weighted is None or head is None:
        return
    features = head.features.size
    if not isinstance(features, int) or features > _MOST_FEATURES_FOR_A_FOURTH_PRODUCT:
        return
    softcap, temperature = cap_and_temperature(head.path.outer, head.path.inner)

    def compute(
        x: jax.Array,
        kernel: jax.Array,
        bias: jax.Array | None,
        labels: jax.Array,
        divisor: jax.Array | None = None,
        **weights: list[jax.Array],
    ) -> jax.Array:
        x, kernel = head.arrays(x, kernel)
        temperatures: float | jax.Array = temperature
        if divisor is not None:  # The op takes only a positive one, so the logits take the sign.
            x = jnp.where(divisor < 0, -x, x)
            bias = None if bias is None else jnp.where(divisor < 0, -bias, bias)
            temperatures = temperature * abs(divisor.astype(jnp.float32))
        bias = _finite_under_cap(bias, softcap)

        def bound(op: Callable[..., Result]) -> Callable[..., Result]:
            return functools.partial(
                op, x, kernel, bias=bias, transpose_kernel=head.transposed, softcap=softcap
            )

        losses = functools.partial(bound(linear_cross_entropy), reduction="none")
        tempered = functools.partial(bound(linear_log_probs), temperature=temperatures)
        is_tempered = temperature != 1 or divisor is not None
        with _precision(head):
            each = weighted.found.compute(labels, None if is_tempered else losses, tempered)
        return weighted.finish(each, **weights)

    yield _replacement(compute, weighted, head)


def _head_of(weighted: Weighted | None) -> SpeltHead | None:
    if weighted is None:
        return None
    return spelt_head(weighted.found.softmax.x, weighted.rows, weighted.found.pick.classes)


def _replacement(
    compute: Callable[..., jax.Array], weighted: Weighted, head: SpeltHead
) -> Replacement:
    operands = {"x": head.x, "kernel": head.kernel, "bias": head.path.bias}
    if head.path.divisor:
        operands["divisor"] = head.path.divisor
    return Replacement(compute, {**weighted.operands, **operands}, head.product.outputs)


def _precision(head: SpeltHead) -> contextlib.AbstractContextManager[None]:
    """Make the op multiply as exactly as the product that it replaces."""
    level = checks.precision(head.product.eqn.params["precision"] or lax.Precision.DEFAULT)
    return jax.default_matmul_precision(level.name.lower())


def _finite_under_cap(bias: jax.Array | None, softcap: float | None) -> jax.Array | None:
    """The op hides a class whose bias is -inf, but a plain cap turns that into its lowest logit."""
    if bias is None or softcap is None:
        return bias
    return jnp.where(bias == -jnp.inf, -1e30, bias.astype(jnp.float32))
