"""`linear_cross_entropy`, and the steps in which one device works it out."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxfused._dispatch.op import Apply
from jaxfused._kernels.call import Arrays
from jaxfused._kernels.types import Scalar
from jaxfused._ops import checks
from jaxfused._ops.loss_head import arguments, reductions
from jaxfused._ops.loss_head.chunks import over_chunks
from jaxfused._ops.loss_head.head import Head
from jaxfused._ops.loss_head.logits import Statistics
from jaxfused._ops.loss_head.projection import Label, ParameterGradients, Projection, TokenChunk

_LEAST_GROWTH = 1e-6  # The gradient is divided by its growth, which a z-loss can bring to 0.


def linear_cross_entropy(
    x: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    transpose_kernel: bool = False,
    weights: ArrayLike | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    axis_name: checks.AxisName = None,
    implementation: str | None = None,
) -> jax.Array:
    """The cross-entropy of the logits `x @ kernel + bias`, without ever holding all of them.

    The logits are worked out a chunk of tokens at a time. On a GPU a chunk is 4,096 tokens, twice
    as many tokens as there are features, or 2^27 logits, whichever is most.

    The loss alone takes one matrix product. With its gradients, a sum or a mean takes three, as
    plain JAX does. If there is more than one chunk, `reduction="none"` and `jax.grad` of a
    `jax.vmap` take four, so prefer `weights` and a reduction to a mean of your own.

    The temporary memory is a float32 gradient of `kernel` and of `x`, and one chunk of the logits'
    gradient. With a `bias` there is also a copy of `kernel`. If there is more than one chunk, a sum
    or a mean keeps its float32 gradients for the backward pass. Under `jax.grad` of a `scan` it
    keeps them for every step, unless the body has `jax.checkpoint`.

    Args:
        x: The tokens, of shape `(..., features)`.
        kernel: `(features, classes)`, as in Flax's `Dense`. A float32 kernel beside a bfloat16 `x`
            is multiplied in bfloat16, and gets a float32 gradient.
        labels: Integers of shape `(...)`. A label that is neither a class nor `ignore_index` gives
            NaN.
        bias: `(classes,)`. An entry of `-inf` hides its class, which is how to pad a vocabulary.
            A hidden class has no probability, no share of `label_smoothing` and no gradient, under
            `softcap` too. A token that has it as its label has an infinite loss.
        transpose_kernel: Whether `kernel` is `(classes, features)`, as a tied embedding is.
        weights: Multiplies each token's loss, and broadcasts to the tokens. A mask will do. A token
            of weight 0 adds nothing to the loss or to the other gradients, even if it holds NaN or
            its label is no class. The gradient of its weight takes such a token's loss to be 0.
        reduction: `"none"`, `"sum"` or `"mean"`. The mean divides by the sum of the weights of the
            tokens that are not ignored, and is 0 if that sum is 0.
        ignore_index: Tokens with this label have a loss and a gradient of 0.
        label_smoothing: The share of the target that is spread evenly over the classes.
        z_loss: Adds `z_loss * logsumexp**2` to each token's loss.
        softcap: First replaces each logit `s` by `softcap * tanh(s / softcap)`.
        axis_name: Inside `shard_map`, the mesh axis or axes over which the classes of `kernel`
            and `bias` are split. Labels count along all the classes.
        implementation: The back end. None picks the fastest that can run the call.

    Returns:
        The loss in at least float32: a scalar, or one for each token with `reduction="none"`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxfused
        >>> hidden, kernel = jnp.ones((3, 8)), jnp.zeros((8, 4))
        >>> labels = jnp.array([2, 0, -100])
        >>> loss = jaxfused.linear_cross_entropy(hidden, kernel, labels, weights=labels >= 0)
        >>> print(f"{loss:.2f}")
        1.39
    """
    linear = arguments.linear(x, kernel, bias, transpose_kernel)
    targets = arguments.targets(labels, ignore_index, linear)
    objective = CrossEntropy(
        smoothing=checks.number("label_smoothing", label_smoothing, 0, 1),
        z_loss=checks.number("z_loss", z_loss),
    )
    return loss_of(
        objective,
        linear,
        targets,
        weights=weights,
        reduction=reduction,
        softcap=softcap,
        axis_name=axis_name,
        implementation=implementation,
    )


def loss_of(
    objective: "CrossEntropy",
    linear: arguments.Linear,
    targets: arguments.Targets,
    *,
    weights: ArrayLike | None,
    reduction: str,
    softcap: float | None,
    axis_name: checks.AxisName = None,
    implementation: str | None = None,
) -> jax.Array:
    """Apply a cross-entropy to an output layer and its labels, which are already checked."""
    head = Head(
        token_rank=len(targets.tokens),
        row=checks.row(-1, 1, axis_name),
        transposed=linear.transposed,
        softcap=checks.softcap(softcap),
        precision=checks.precision(),
    )
    return reductions.reduced_loss(
        objective,
        head,
        {"kernel": linear.kernel, "bias": linear.bias, "labels": targets.labels},
        x=linear.x,
        classes=linear.classes,
        tokens=targets.tokens,
        counts=targets.counts,
        weights=weights,
        reduction=reduction,
        implementation=implementation,
    )


class _Inputs(NamedTuple):
    x: jax.Array
    labels: jax.Array
    weights: jax.Array | None
    cotangents: jax.Array | None


class _Outputs(NamedTuple):
    losses: jax.Array
    weighted_losses: jax.Array
    dx: jax.Array | None = None


@dataclass(frozen=True)
class CrossEntropy:
    """The objective of `linear_cross_entropy`."""

    smoothing: float
    z_loss: float

    name = "linear_cross_entropy"
    operands = ("x", "kernel", "bias", "labels")

    def steps(
        self,
        head: Head,
        apply: Apply,
        is_differentiated: bool,
        x: jax.Array,
        kernel: jax.Array,
        labels: jax.Array,
        bias: jax.Array | None = None,
        counts: jax.Array | None = None,
        weights: jax.Array | None = None,
        cotangents: jax.Array | None = None,
    ) -> Arrays:
        projection = Projection(head, apply, x, kernel, bias)
        # For a lone chunk the forward pass stores the masses too. It then takes the very step that
        # the backward pass repeats, and XLA runs its product once.
        with_masses = bool(head.wanted) or (is_differentiated and projection.is_one_chunk)

        def of_chunk(own: _Inputs, counts: jax.Array | None) -> tuple[_Outputs, ParameterGradients]:
            if own.weights is not None:
                is_sound = reductions.is_moderate(own.x) & projection.is_class(own.labels)
                counts = reductions.counting(counts, own.weights, is_sound)
            chunk = projection.chunk(own.x, own.labels, counts)
            dlosses = reductions.loss_cotangents(
                counts, own.weights, own.cotangents, projection.wide_dtype
            )

            # The first product gives the statistics, and they give the losses.
            found = projection.statistics(
                f"{self.name}_with_gradients" if with_masses else self.name,
                chunk,
                largest_total=_largest_total(chunk, dlosses) if with_masses else None,
                with_spread=bool(self.smoothing),
                with_masses=with_masses,
                with_slopes=with_masses and bool(self.smoothing) and head.softcap is not None,
            )
            label = Label.of(chunk, found)
            losses = self._losses(projection, chunk, found, label)
            outputs = _Outputs(*reductions.weighted(losses, counts, own.weights))
            if not head.wanted:
                return outputs, ParameterGradients()

            # The masses become the logits' gradient, and two more products pull that back.
            dlogits, scale = self._logits_gradient(projection, chunk, found, label, head.softcap)
            dx, sums = projection.pull_back(chunk.x, dlogits, scale * dlosses)
            return outputs._replace(dx=dx), sums

        inputs = _Inputs(x, labels, weights, cotangents)
        outputs, sums = over_chunks(of_chunk, inputs, counts, projection.most_tokens)
        gradients = projection.gradients(outputs.dx, sums)
        return {"losses": outputs.losses, "loss": outputs.weighted_losses, **gradients}

    def _losses(
        self, projection: Projection, chunk: TokenChunk, found: Statistics, label: Label
    ) -> jax.Array:
        losses, log_total = -label.log_prob, jnp.log(label.total)
        if found.spread is not None:
            # A label with no share may be impossible, and 0 times infinity is NaN.
            own = (1 - self.smoothing) * losses if self.smoothing < 1 else 0
            uniform = log_total - found.spread / projection.count_visible()
            losses = (own + self.smoothing * uniform) * chunk.nan_unless_a_class
        if self.z_loss:
            losses += self.z_loss * (found.peak + log_total) ** 2
        return losses

    def _logits_gradient(
        self,
        projection: Projection,
        chunk: TokenChunk,
        found: Statistics,
        label: Label,
        softcap: float | None,
    ) -> tuple[jax.Array, jax.Array]:
        """The gradient `growth * p - target`, as an array and one scale for each of its rows.

        The scale is `growth / total`, so that the array is the masses less a multiple of the
        target. `growth` is the slope of the loss in the logsumexp.
        """
        assert found.masses is not None
        assert found.mass_scale is not None
        dlogits = found.masses
        total, others = label.total * found.mass_scale, found.others * found.mass_scale
        growth: Scalar = 1
        if self.z_loss:
            slope = 1 + 2 * self.z_loss * (found.peak + jnp.log(label.total))
            growth = jnp.where(abs(slope) < _LEAST_GROWTH, _LEAST_GROWTH, slope)

        share = self.smoothing / projection.count_visible()
        if self.smoothing:
            uniform = projection.where_visible((share * total / growth)[:, None])
            if found.slopes is not None:
                uniform *= found.slopes
            dlogits = (dlogits - uniform).astype(dlogits.dtype)

        # In this form nothing cancels where the label is nearly certain.
        at_label = total * (1 - (1 - self.smoothing + share) / growth) - others
        if softcap is not None:
            label_logit = jnp.where(found.label == -jnp.inf, 0, found.label)
            at_label *= 1 - (label_logit / softcap) ** 2
        places = dlogits.at[jnp.arange(at_label.shape[0]), projection.visible_labels(chunk)]
        dlogits = places.set(
            at_label.astype(dlogits.dtype),
            mode="drop",
            wrap_negative_indices=False,
            unique_indices=True,
        )
        return dlogits, chunk.counted(growth / total * chunk.nan_unless_a_class)


def _largest_total(chunk: TokenChunk, dlosses: jax.Array) -> jax.Array:
    """The largest sum of masses by which each token's gradient can be divided.

    The token's features are multiplied by `growth * dlosses / total`, which must not underflow.
    """
    sizes = abs(lax.stop_gradient(chunk.x))
    smallest = jnp.where(sizes > 0, sizes, 1).min(1, initial=1).astype(dlosses.dtype)
    margin = _LEAST_GROWTH / float(jnp.finfo(dlosses.dtype).tiny)
    dlosses = lax.stop_gradient(dlosses)
    return jnp.where(dlosses == 0, jnp.inf, abs(dlosses) * smallest * margin)
