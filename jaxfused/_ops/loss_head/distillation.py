"""`linear_distillation_loss`, and the steps in which one device works it out."""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxfused._dispatch.op import Apply
from jaxfused._kernels.call import Arrays
from jaxfused._kernels.matrices.product import COLUMN_UNIT
from jaxfused._ops import checks
from jaxfused._ops.loss_head import arguments, reductions
from jaxfused._ops.loss_head.chunks import counted, over_chunks
from jaxfused._ops.loss_head.comparing import Gradient, compare
from jaxfused._ops.loss_head.head import Head
from jaxfused._ops.loss_head.logits import stored_dtype
from jaxfused._ops.loss_head.projection import ParameterGradients, Projection
from jaxfused._ops.losses.divergence import MODELS, STUDENT, TEACHER, Divergence, check_classes

_ARRAYS = ("x", "kernel", "bias")  # Of each model.


def linear_distillation_loss(
    x: ArrayLike,
    kernel: ArrayLike,
    teacher_x: ArrayLike,
    teacher_kernel: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    teacher_bias: ArrayLike | None = None,
    transpose_kernel: bool = False,
    transpose_teacher_kernel: bool = False,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    beta: float = 0.0,
    temperature: float = 1.0,
    weights: ArrayLike | None = None,
    reduction: str = "mean",
    axis_name: checks.AxisName = None,
    implementation: str | None = None,
) -> jax.Array:
    """`distillation_loss` of two models' logits `x @ kernel + bias`, without ever holding them all.

    The logits are worked out a chunk of tokens at a time, in half the chunk size of
    `linear_cross_entropy`. The loss alone takes two matrix products. With the student's gradients,
    a sum or a mean takes four, as plain JAX does. If there is more than one chunk,
    `reduction="none"` and `jax.grad` of a `jax.vmap` take six. There is no `stop_gradient` on the
    teacher: its arrays get a gradient if you differentiate them, and otherwise cost nothing more.

    The temporary memory is a float32 gradient of `kernel` and of `x`, and for one chunk both
    models' log-probabilities and the logits' gradient. A kernel is copied if it has a bias, or if
    its classes on a device are not a multiple of 64.

    Logits and their normalisers are computed in float32. For 16-bit tokens, each logit is then
    stored in float16, as its distance below the highest logit in its block of classes. That
    distance is off by at most 2^-11 of itself, and is capped at 45,000 times the temperature.
    Equal models give exactly 0.

    Args:
        x: The student's tokens, of shape `(..., features)`.
        kernel: `(features, classes)`, as in Flax's `Dense`. A float32 kernel beside a bfloat16 `x`
            is multiplied in bfloat16, and gets a float32 gradient.
        teacher_x: The teacher's states for the same tokens. Their width may differ from `x`'s.
        teacher_kernel: `(teacher's features, classes)`.
        bias: `(classes,)`. An entry of `-inf` hides its class, which then has no probability and
            no gradient, under `softcap` too. To pad a vocabulary, hide the class in both models.
        teacher_bias: The same for the teacher.
        transpose_kernel: Whether `kernel` is `(classes, features)`, as a tied embedding is.
        transpose_teacher_kernel: The same for the teacher.
        softcap: First replaces each of the student's logits `s` by `softcap * tanh(s / softcap)`.
        teacher_softcap: The same for the teacher.
        beta: 0 gives `KL(teacher, student)`, 1 the reverse, and a number between them the
            generalised Jensen-Shannon divergence, as in `distillation_loss`.
        temperature: A positive number, which divides both models' capped logits. The loss is not
            multiplied by its square.
        weights: Multiplies each token's loss, and broadcasts to the tokens. A mask will do. A token
            of weight 0 adds nothing to the loss or to the other gradients, even if it holds NaN.
        reduction: `"none"`, `"sum"` or `"mean"`. The mean divides by the sum of the weights, and is
            0 if that sum is 0.
        axis_name: Inside `shard_map`, the mesh axis or axes over which the classes of both kernels
            and biases are split.
        implementation: The back end. None picks the fastest that can run the call.

    Returns:
        The loss in at least float32: a scalar, or one for each token with `reduction="none"`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxfused
        >>> student = jnp.ones((3, 8)), jnp.zeros((8, 2))
        >>> teacher = jnp.ones((3, 1)), jnp.log(jnp.array([[0.9, 0.1]]))
        >>> mask = jnp.array([True, True, False])
        >>> print(f"{jaxfused.linear_distillation_loss(*student, *teacher, weights=mask):.3f}")
        0.368
    """
    student = arguments.linear(x, kernel, bias, transpose_kernel)
    teacher_x = checks.parameter("teacher_x", teacher_x, student.x)
    teacher = arguments.linear(
        teacher_x, teacher_kernel, teacher_bias, transpose_teacher_kernel, TEACHER
    )
    check_classes("kernel", student.classes, teacher.classes)
    tokens, teacher_tokens = student.x.shape[:-1], teacher.x.shape[:-1]
    if len(tokens) != len(teacher_tokens) or not checks.compatible(tokens, teacher_tokens):
        raise ValueError(
            f"teacher_x has shape {teacher.x.shape}, but x has shape {student.x.shape}. Give both "
            "the same tokens: only their last axes may differ."
        )
    head = Head(
        token_rank=len(tokens),
        row=checks.row(-1, 1, axis_name),
        transposed=student.transposed,
        teacher_transposed=teacher.transposed,
        softcap=checks.softcap(softcap),
        precision=checks.precision(),
    )
    objective = Distillation(
        Divergence.checked(beta, temperature), checks.softcap(teacher_softcap, "teacher_softcap")
    )
    # The tokens come before the kernels, so that on a mesh their splits win.
    operands = {"teacher_x": teacher.x, "kernel": student.kernel, "bias": student.bias}
    return reductions.reduced_loss(
        objective,
        # A chunk has three arrays of the logits' size, where a cross-entropy's has one.
        dataclasses.replace(head, chunking=head.chunking._replace(parts=2)),
        operands | {"teacher_kernel": teacher.kernel, "teacher_bias": teacher.bias},
        x=student.x,
        classes=student.classes,
        tokens=jnp.broadcast_shapes(tokens, teacher_tokens),
        counts=None,
        weights=weights,
        reduction=reduction,
        implementation=implementation,
    )


class _Inputs(NamedTuple):
    tokens: Arrays  # By model.
    weights: jax.Array | None
    cotangents: jax.Array | None


class _Outputs(NamedTuple):
    losses: jax.Array
    weighted_losses: jax.Array
    dx: dict[str, jax.Array | None]  # By model.


@dataclass(frozen=True)
class Distillation:
    """The objective of `linear_distillation_loss`."""

    divergence: Divergence
    teacher_softcap: float | None

    name = "linear_distillation_loss"
    operands = ("x", "teacher_x", "kernel", "bias", "teacher_kernel", "teacher_bias")

    def steps(
        self,
        head: Head,
        apply: Apply,
        is_differentiated: bool,
        counts: jax.Array | None = None,
        weights: jax.Array | None = None,
        cotangents: jax.Array | None = None,
        **arrays: jax.Array,
    ) -> Arrays:
        projections: dict[str, Projection] = {}
        wanted, most_tokens = [], None
        for model in MODELS:
            own = self._as_seen_by(model, head)
            x, kernel, bias = (
                arrays[f"{model}x"],
                arrays[f"{model}kernel"],
                arrays.get(f"{model}bias"),
            )
            projections[model] = projection = Projection(
                own, apply, x, kernel, bias, most_tokens=most_tokens, whole_classes=COLUMN_UNIT
            )
            most_tokens = projection.most_tokens
            if own.wanted:
                dtype = stored_dtype(projection.dtype)
                wanted.append(Gradient(model, dtype, own.softcap, hides=bias is not None))

        def of_chunk(
            own: _Inputs, counts: jax.Array | None
        ) -> tuple[_Outputs, dict[str, ParameterGradients]]:
            if own.weights is not None:
                student_is_sound, teacher_is_sound = map(
                    reductions.is_moderate, own.tokens.values()
                )
                counts = reductions.counting(
                    counts, own.weights, student_is_sound & teacher_is_sound
                )
            tokens = {m: projections[m].tokens(own.tokens[m], counts) for m in MODELS}

            # Two products give the log-probabilities, and they give the losses and their slopes.
            scale = self.divergence.scale
            logs = {
                m: projections[m].log_probabilities(self.name, tokens[m], scale) for m in MODELS
            }
            losses, slopes = compare(apply, self.name, head.row, self.divergence, logs, (*wanted,))

            # Two more products pull back each gradient that is wanted.
            dlosses = reductions.loss_cotangents(counts, own.weights, own.cotangents, losses.dtype)
            dx, sums = {}, {}
            for model, dlogits in slopes.items():
                factors = counted(counts, dlosses * self.divergence.slope_factor(model))
                dx[model], sums[model] = projections[model].pull_back(
                    tokens[model], dlogits, factors
                )
            return _Outputs(*reductions.weighted(losses, counts, own.weights), dx), sums

        inputs = _Inputs({model: arrays[f"{model}x"] for model in MODELS}, weights, cotangents)
        outputs, sums = over_chunks(of_chunk, inputs, counts, projections[STUDENT].most_tokens)
        results = {"losses": outputs.losses, "loss": outputs.weighted_losses}
        for model, dx in outputs.dx.items():
            for name, gradient in projections[model].gradients(dx, sums[model]).items():
                results[f"d{model}{name.removeprefix('d')}"] = gradient
        return results

    def _as_seen_by(self, model: str, head: Head) -> Head:
        """The pass as if this model were its only one."""
        wanted = tuple(name for name in _ARRAYS if model + name in head.wanted)
        if model == STUDENT:
            return dataclasses.replace(head, wanted=wanted)
        transposed, softcap = head.teacher_transposed, self.teacher_softcap
        return dataclasses.replace(head, wanted=wanted, transposed=transposed, softcap=softcap)
