"""`distillation_loss`."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxfused._dispatch.apply import apply
from jaxfused._dispatch.op import Apply, Differentiable, Specs, Wanted
from jaxfused._dispatch.row_op import RowOp
from jaxfused._kernels.call import Arrays, Types
from jaxfused._kernels.row import unfused, widen
from jaxfused._kernels.types import Mesh
from jaxfused._ops import checks
from jaxfused._ops.losses.divergence import MODELS, Divergence, check_classes, reconciled
from jaxfused._ops.losses.kernels import distillation as kernels
from jaxfused._ops.rows import saved_sum

# For each model: its highest logit, its softmax's denominator, and its divergence if it has one.
_STATISTICS = tuple(model + kind for model in MODELS for kind in ("peak", "total", "bits"))


def distillation_loss(
    logits: ArrayLike,
    teacher_logits: ArrayLike,
    *,
    beta: float = 0.0,
    temperature: float = 1.0,
    axis_name: checks.AxisName = None,
    implementation: str | None = None,
) -> jax.Array:
    """The divergence between a student's and a teacher's distribution, for each row of logits.

    Let `s` and `t` be the softmax of `logits / temperature` and of `teacher_logits / temperature`.
    `beta` chooses the loss, as it does in TRL and Liger:

    | `beta` | Loss |
    |---|---|
    | 0 | `KL(t, s)`, the usual distillation loss |
    | 1 | `KL(s, t)`, as in on-policy distillation |
    | Between | `beta * KL(t, m) + (1 - beta) * KL(s, m)`, where `m = beta * t + (1 - beta) * s` |

    The loss is never negative, and equal logits give exactly 0, with a gradient of 0. A class that
    is `-inf` in both models adds nothing. `KL(p, q)`, which is `sum(p * log(p / q))`, is
    infinite if `q` alone rules out a class.

    Args:
        logits: The student's scores, with the classes along the last axis.
        teacher_logits: The teacher's scores for the same classes. The other axes of the two
            broadcast. There is no `stop_gradient` on them: they get a gradient if you
            differentiate them, and otherwise cost no backward work.
        beta: A number from 0 to 1.
        temperature: A positive number. The loss is not multiplied by its square.
        axis_name: Inside `shard_map`, the mesh axis or axes over which the classes are split.
        implementation: The back end. None picks the fastest that can run the call.

    Returns:
        One loss for each row, in nats and in at least float32. It is NaN if either model's row has
        a NaN, `+inf`, or nothing but `-inf`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxfused
        >>> student, teacher = jnp.log(jnp.array([[0.5, 0.5], [0.9, 0.1]]))
        >>> for beta in (0, 0.5, 1):
        ...     print(f"{jaxfused.distillation_loss(student, teacher, beta=beta):.3f}")
        0.368
        0.102
        0.511
    """
    logits = checks.floats("logits", logits)
    teacher = checks.parameter("teacher_logits", teacher_logits, logits)
    checks.has_axes("logits", logits, 1, "a last axis of classes")
    checks.has_axes("teacher_logits", teacher, 1, "a last axis of classes")
    check_classes("logits", logits.shape[-1], teacher.shape[-1])
    if not checks.compatible(teacher.shape, logits.shape):
        raise ValueError(
            f"teacher_logits has shape {teacher.shape}, which does not broadcast against the "
            f"{logits.shape} of logits. Give it one row for each of the student's."
        )
    divergence = Divergence.checked(beta, temperature)
    kind = KullbackLeibler if len(divergence.weights) == 1 else JensenShannon
    op = kind(checks.row(-1, 1, axis_name), divergence)
    return apply(op, implementation, logits=logits, teacher_logits=teacher)["loss"].squeeze(-1)


@dataclass(frozen=True)
class _Comparison(RowOp):
    divergence: Divergence

    replicated = ("loss", "dloss", *_STATISTICS)

    def specs(self, arrays: Types, given: Specs, mesh: Mesh) -> Specs:
        """If only the teacher's classes are split, they decide, and so are not gathered."""
        if given["teacher_logits"][-1] and not given["logits"][-1]:
            given = {"teacher_logits": given["teacher_logits"], **given}
        return super().specs(arrays, given, mesh)

    def _compare(
        self, operands: Arrays, row_sum: Callable[[str, jax.Array], jax.Array]
    ) -> tuple[Arrays, Arrays]:
        """Each model's log-probabilities, and the `_STATISTICS`, whose sums `row_sum` makes."""
        dtype = jnp.result_type(*(widen(operands[f"{model}logits"]) for model in MODELS))
        logs, found = {}, {}
        for model in MODELS:
            logits = operands[f"{model}logits"].astype(dtype)
            peak = operands.get(f"{model}peak")
            found[f"{model}peak"] = peak = self.row.peak(logits) if peak is None else peak
            gaps = (logits - peak) * self.divergence.scale
            found[f"{model}total"] = total = row_sum(f"{model}total", jnp.exp2(gaps))
            logs[model] = gaps - unfused(jnp.log2(total))
        # A sum over no classes at all is 0, as in plain JAX.
        is_valid = (found["total"] * found["teacher_total"] > 0) | (logits.shape[-1] == 0)
        for model, terms in self.divergence.terms(jnp, logs).items():
            found[f"{model}bits"] = jnp.where(is_valid, row_sum(f"{model}bits", terms), jnp.nan)
        return logs, found

    def _bits(self, statistics: Arrays) -> Arrays:
        return {model: statistics[f"{model}bits"] for model in self.divergence.weights}


@dataclass(frozen=True)
class _Forward(_Comparison, Differentiable):
    name = "distillation_loss"
    differentiable = ("loss",)

    def reference(self, **operands: jax.Array) -> Arrays:
        sums: Arrays = {}

        def row_sum(name: str, terms: jax.Array) -> jax.Array:
            sums[name] = total = self.row.sum(terms)
            return reconciled(total, sums["total"]) if name == "teacher_total" else total

        _, statistics = self._compare(operands, row_sum)
        return {"loss": self.divergence.loss(self._bits(statistics)), **statistics}

    def keeps(self, wanted: Wanted) -> tuple[str, ...]:
        return "logits", "teacher_logits", *_STATISTICS

    def backward(self, apply: Apply, wanted: Wanted, kept: Arrays) -> Arrays:
        models = tuple(model for model in MODELS if f"{model}logits" in wanted)
        return apply(DistillationBackward(self.row, self.divergence, models), **kept)


@dataclass(frozen=True)
class KullbackLeibler(_Forward):
    kernels = kernels.KULLBACK_LEIBLER


@dataclass(frozen=True)
class JensenShannon(_Forward):
    kernels = kernels.JENSEN_SHANNON


@dataclass(frozen=True)
class DistillationBackward(_Comparison):
    models: tuple[str, ...]  # Those whose gradients are wanted.

    name = "distillation_loss_backward"
    kernels = kernels.BACKWARD

    def reference(self, dloss: jax.Array, **operands: jax.Array) -> Arrays:
        def saved(name: str, terms: jax.Array) -> jax.Array:
            return saved_sum(self.row, operands[name], terms)

        logs, statistics = self._compare(operands, saved)
        gradients = {}
        for model in self.models:
            slopes = self.divergence.slopes(jnp, logs, self._bits(statistics), model)
            gradient = slopes * (dloss * self.divergence.slope_factor(model))
            gradients[f"d{model}logits"] = gradient.astype(operands[f"{model}logits"].dtype)
        return gradients
