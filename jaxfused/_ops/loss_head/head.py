"""What the two heads share: their arguments, and how a mesh splits them."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from jax import lax

from jaxfused._dispatch.matrix_op import MatrixOp
from jaxfused._dispatch.op import Apply, Op, Specs
from jaxfused._dispatch.row_op import WithRow
from jaxfused._kernels.call import Arrays
from jaxfused._kernels.row import Row
from jaxfused._ops import checks

_PER_TOKEN = (
    *("labels", "counts", "weights", "scale", "temperature", "losses"),
    *("log_prob", "entropy", "logsumexp", "peak", "log_total"),
)


class Chunking(NamedTuple):
    """A chunk has at least this many tokens, and at least this many logits."""

    tokens: int
    logits: int

    def most_tokens(self, features: Any, classes: Any) -> int:
        """Twice the features make a chunk as large as the float32 `dkernel`, which it spares."""
        if isinstance(features, int) and isinstance(classes, int):
            return max(self.tokens, 2 * features, self.logits // classes)
        return self.tokens


# Each chunk reads and writes the float32 `dkernel`, which a GPU hides behind 4,096 tokens' product.
ON_A_GPU, ON_A_CPU = Chunking(4096, 2**27), Chunking(256, 2**22)


def checked(
    x: Any, kernel: Any, labels: Any, bias: Any, transpose_kernel: Any, ignore_index: Any
) -> tuple[dict[str, Any], tuple[int, ...], bool]:
    """The operands, the shape of the tokens, and whether the kernel is transposed."""
    x, labels = checks.floats("x", x), checks.indices("labels", labels)
    kernel = checks.parameter("kernel", kernel, x)
    transposed = checks.flag("transpose_kernel", transpose_kernel)
    checks.has_axes("x", x, 1, "a last axis of features")
    features = x.shape[-1]
    wanted = f"(classes, {features})" if transposed else f"({features}, classes)"
    if kernel.ndim != 2 or kernel.shape[transposed] != features:
        flipped = kernel.ndim == 2 and kernel.shape[not transposed] == features
        fix = f"Pass transpose_kernel={not transposed}." if flipped else "Give it that shape."
        raise ValueError(
            f"kernel has shape {kernel.shape}, but x of shape {x.shape} needs {wanted} with "
            f"transpose_kernel={transposed}. {fix}"
        )
    classes = kernel.shape[not transposed]
    if classes == 0:
        raise ValueError(f"kernel has shape {kernel.shape}. Give it at least one class.")
    bias = None if bias is None else checks.parameter("bias", bias, x)
    if bias is not None and bias.shape != (classes,):
        raise ValueError(
            f"bias has shape {bias.shape}. Give it shape {(classes,)}, one number for each class "
            f"of kernel, whose shape is {kernel.shape}."
        )
    tokens = checks.one_class_each(labels, x.shape[:-1], "token", f"x of shape {x.shape}")
    counts = None if ignore_index is None else labels != checks.index("ignore_index", ignore_index)
    operands = {"x": x, "kernel": kernel, "bias": bias, "labels": labels, "counts": counts}
    return operands, tokens, transposed


@dataclass(frozen=True)
class Head(WithRow, MatrixOp):
    transposed: bool
    softcap: float | None
    precision: lax.Precision
    _: dataclasses.KW_ONLY
    wanted: tuple[str, ...] = ()  # The operands whose gradients are among the results.
    rounds: bool = False  # Whether those have their operands' dtypes, and not float32.
    chunking: Chunking = dataclasses.field(default_factory=lambda: ON_A_GPU)

    replicated = tuple(d + name for name in ("x", "loss", *_PER_TOKEN) for d in ("", "d"))
    whole = ("features",)

    @property
    def layout(self) -> Mapping[str, str]:
        kernel = "classes features" if self.transposed else "features classes"
        arrays = {"x": "... features", "kernel": kernel, "bias": "classes"}
        return arrays | dict.fromkeys(_PER_TOKEN, "...")

    def on_cpu(self) -> Op:
        return dataclasses.replace(self, chunking=min(self.chunking, ON_A_CPU))

    def turned_into(self, kind: Any, **changes: Any) -> Any:
        return kind(**vars(self) | changes)

    def summed_over(self, name: str, specs: Specs, mesh: Any) -> tuple[Any, ...]:
        """Devices that split the classes share their statistics, so each has the whole loss."""
        alike = () if name == "dx" else self.splitting(specs, mesh, "classes")
        return tuple(axis for axis in super().summed_over(name, specs, mesh) if axis not in alike)

    def on_device(self, apply: Apply, specs: Specs, mesh: Any, operands: Arrays) -> Arrays:
        across = tuple((name, mesh.shape[name]) for name in self.splitting(specs, mesh, "classes"))
        # Devices add up their shares of a weight's gradient before it is rounded.
        has_shares = any(self.splitting(specs, mesh, axis) for axis in self.token_axes)
        row = Row(across=self.row.across + across)
        op = dataclasses.replace(self, row=row, rounds=self.rounds and not has_shares)
        return self.rounded(MatrixOp.on_device(op, apply, specs, mesh, operands), operands)

    def rounded(self, results: Arrays, operands: Arrays) -> Arrays:
        names = self.wanted if self.rounds else ()
        return results | {f"d{n}": results[f"d{n}"].astype(operands[n].dtype) for n in names}
