"""What every loss head tells the dispatch layer: its arrays' axes, and how a mesh splits them."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from jax import lax

from jaxfused._dispatch.matrix_op import MatrixOp
from jaxfused._dispatch.op import Apply, Op, Specs
from jaxfused._dispatch.row_op import WithRow
from jaxfused._kernels.call import Arrays
from jaxfused._kernels.row import Row
from jaxfused._kernels.types import Mesh, MeshAxis, Size
from jaxfused._ops.losses.divergence import STUDENT, TEACHER

_TOKENS = ("x", f"{TEACHER}x")
# The operands and results that hold one number for each token.
_PER_TOKEN = (
    *("labels", "counts", "weights", "cotangents", "temperature", "losses"),
    *("log_prob", "entropy", "logsumexp", "peak", "log_total"),
)

AnyHead = TypeVar("AnyHead", bound="Head")


class Chunking(NamedTuple):
    """A full chunk has at least this many tokens, and at least this many logits."""

    tokens: int
    logits: int
    parts: int = 1  # A loss that holds more for each logit cuts such a chunk into this many.

    def most_tokens(self, features: Size, classes: Size) -> int:
        """The tokens of a full chunk.

        Up to twice as many tokens as features, a chunk's logits are no larger than the float32
        sum of the kernel's gradients, which a single chunk does not need.
        """
        if isinstance(features, int) and isinstance(classes, int):
            return max(self.tokens, 2 * features, self.logits // classes) // self.parts
        return self.tokens


# Each chunk reads and writes the kernel's float32 gradient. A GPU hides that traffic behind the
# product if the chunk has 4,096 tokens.
ON_A_GPU = Chunking(tokens=4096, logits=2**27)
ON_A_CPU = Chunking(tokens=256, logits=2**22)


@dataclass(frozen=True)
class Head(WithRow, MatrixOp):
    """One pass of a loss head. Its `row` is a token's logits, which devices may share."""

    transposed: bool  # Whether the kernel is `(classes, features)`.
    softcap: float | None
    precision: lax.Precision
    _: dataclasses.KW_ONLY
    teacher_transposed: bool = False  # The same for the kernel of a distillation's teacher.
    summed_rank: int = 0  # How many of the last axes of tokens the result `loss` is summed over.
    wanted: tuple[str, ...] = ()  # The operands whose gradients are among the results.
    rounds: bool = False  # Whether those gradients have their operands' dtypes, and not float32.
    chunking: Chunking = dataclasses.field(default_factory=lambda: ON_A_GPU)

    replicated = tuple(d + name for name in (*_TOKENS, "loss", *_PER_TOKEN) for d in ("", "d"))
    whole = ("features", "teacher_features")

    @property
    def layout(self) -> Mapping[str, str]:
        return {
            **_layout_of_a_model(STUDENT, self.transposed),
            **_layout_of_a_model(TEACHER, self.teacher_transposed),
            "loss": " ".join(self.token_axes[: self.token_rank - self.summed_rank]),
            **dict.fromkeys(_PER_TOKEN, "..."),
        }

    def turned_into(self, kind: Callable[..., AnyHead], **changes: object) -> AnyHead:
        """Another pass of the same call. It has the fields of `Head` in common with this one."""
        shared = {field.name: getattr(self, field.name) for field in dataclasses.fields(Head)}
        return kind(**(shared | changes))

    def on_cpu(self) -> Op:
        return dataclasses.replace(self, chunking=min(self.chunking, ON_A_CPU))

    def unflattened(self, results: Arrays, tokens: tuple[int, ...]) -> Arrays:
        results = super().unflattened(results, tokens)
        if "loss" in results:
            results["loss"] = results["loss"].reshape(tokens).sum(range(-self.summed_rank, 0))
        return results

    def summed_over(self, name: str, specs: Specs, mesh: Mesh) -> tuple[MeshAxis, ...]:
        # Devices that split the classes share their statistics, so each has the whole loss.
        is_dx = name.removeprefix("d") in _TOKENS
        alike = () if is_dx else self.splitting(specs, mesh, "classes")
        return tuple(axis for axis in super().summed_over(name, specs, mesh) if axis not in alike)

    def on_device(self, apply: Apply, specs: Specs, mesh: Mesh, operands: Arrays) -> Arrays:
        across = tuple((name, mesh.shape[name]) for name in self.splitting(specs, mesh, "classes"))
        # Devices add up their shares of a parameter's gradient before it is rounded.
        has_shares = any(self.splitting(specs, mesh, axis) for axis in self.token_axes)
        row = Row(across=self.row.across + across)
        op = dataclasses.replace(self, row=row, rounds=self.rounds and not has_shares)
        return self.rounded(MatrixOp.on_device(op, apply, specs, mesh, operands), operands)

    def rounded(self, results: Arrays, operands: Arrays) -> Arrays:
        """The results, with the gradients in their operands' dtypes if this pass `rounds`."""
        results = dict(results)
        for name, operand in operands.items():
            if self.rounds and name in self.wanted:
                results[f"d{name}"] = results[f"d{name}"].astype(operand.dtype)
        return results


def _layout_of_a_model(prefix: str, transposed: bool) -> dict[str, str]:
    features = f"{prefix}features"
    kernel = f"classes {features}" if transposed else f"{features} classes"
    return {f"{prefix}x": f"... {features}", f"{prefix}kernel": kernel, f"{prefix}bias": "classes"}
