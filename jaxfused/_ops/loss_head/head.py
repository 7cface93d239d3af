"""What the two heads share: their arguments, how a mesh splits them, and their chunks of tokens."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxfused._dispatch.matrix_op import MatrixOp
from jaxfused._dispatch.op import Apply, Op, Specs
from jaxfused._kernels.call import Arrays
from jaxfused._kernels.row import Row
from jaxfused._kernels.tiles.tiling import ceil_div
from jaxfused._ops import checks
from jaxfused._ops.loss_head.logits import Statistics
from jaxfused._ops.rows import accumulator, product

WEIGHTS = ("kernel", "bias")
_PER_TOKEN = (
    *("labels", "counts", "weights", "scale", "temperature", "losses"),
    *("log_prob", "entropy", "logsumexp", "peak", "log_total"),
)
_ALIGNED = 8  # cuBLAS is 2.6 times slower on rows that are not a multiple of this.
_PADDED = 64
_TILE = 128


class Chunking(NamedTuple):
    """A chunk has at least this many tokens, and at least this many logits."""

    tokens: int
    logits: int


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
    *tokens, features = x.shape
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
    if labels.ndim != len(tokens) or not checks.compatible(labels.shape, tokens):
        raise ValueError(
            f"labels has shape {labels.shape}. Give it one class a token: shape {tuple(tokens)}, "
            f"for x of shape {x.shape}."
        )
    counts = None if ignore_index is None else labels != checks.index("ignore_index", ignore_index)
    operands = {"x": x, "kernel": kernel, "bias": bias, "labels": labels, "counts": counts}
    return operands, jnp.broadcast_shapes(tuple(tokens), labels.shape), transposed


@dataclass(frozen=True)
class Head(MatrixOp):
    transposed: bool
    softcap: float | None
    precision: lax.Precision
    across: tuple[tuple[Any, int], ...]  # As `Row.across`, for the classes.
    _: dataclasses.KW_ONLY
    wanted: tuple[str, ...] = ()  # The operands whose gradients are among the results.
    rounds: bool = False  # Whether those have their operands' dtypes, and not float32.
    chunking: Chunking = ON_A_GPU

    replicated = tuple(d + name for name in ("x", "loss", *_PER_TOKEN) for d in ("", "d"))
    whole = ("features",)

    @property
    def layout(self) -> Mapping[str, str]:
        kernel = "classes features" if self.transposed else "features classes"
        arrays = {"x": "... features", "kernel": kernel, "bias": "classes"}
        return arrays | dict.fromkeys(_PER_TOKEN, "...")

    @property
    def shared_axes(self) -> dict[Any, int]:
        return dict(self.across)

    @property
    def summed(self) -> tuple[str, ...]:
        return "dx", "dkernel", "dbias"

    def without_idle_axes(self) -> Op:
        return dataclasses.replace(self, across=tuple(a for a in self.across if a[1] > 1))

    def on_cpu(self) -> Op:
        return dataclasses.replace(self, chunking=ON_A_CPU)

    def turned_into(self, kind: Any, **changes: Any) -> Any:
        return kind(**vars(self) | changes)

    def on_device(self, apply: Apply, specs: Specs, mesh: Any, operands: Arrays) -> Arrays:
        across = tuple((name, mesh.shape[name]) for name in self.splitting(specs, mesh, "classes"))
        # Devices add up their shares of a weight's gradient before it is rounded.
        has_shares = any(self.splitting(specs, mesh, axis) for axis in self.token_axes)
        op = dataclasses.replace(
            self, across=self.across + across, rounds=self.rounds and not has_shares
        )
        return self.rounded(MatrixOp.on_device(op, apply, specs, mesh, operands), operands)

    def rounded(self, results: Arrays, operands: Arrays) -> Arrays:
        names = self.wanted if self.rounds else ()
        return results | {f"d{n}": results[f"d{n}"].astype(operands[n].dtype) for n in names}


class Label(NamedTuple):
    """A chunk's labels against their rows. Masses are relative to the row's peak."""

    gap: jax.Array
    mass: jax.Array
    total: jax.Array
    log_prob: jax.Array


class Projection:
    """One device's kernel and bias, made ready once for all the chunks."""

    def __init__(self, op: Head, apply: Apply, operands: Arrays) -> None:
        self.op, self.apply, self.operands = op, apply, operands
        x, kernel = operands["x"], operands["kernel"]
        self.features, self.classes = x.shape[1], kernel.shape[not op.transposed]
        self.row, self.dtype = Row(across=op.across), checks.factor_dtype(x, kernel)
        self.wide = accumulator(self.dtype)
        self.weights = {name: _aligned(operands[name]) for name in WEIGHTS if name in operands}
        self.weights["kernel"] = self.weights["kernel"].astype(self.dtype)

    @property
    def most_tokens(self) -> int:
        """Of a chunk. Twice the features make it as large as `dkernel`, which it then spares."""
        least, logits = self.op.chunking
        if not (isinstance(self.features, int) and isinstance(self.classes, int)):
            return least
        return max(least, 2 * self.features, logits // self.classes)

    @property
    def is_one_chunk(self) -> bool:
        tokens = self.operands["x"].shape[0]
        return isinstance(tokens, int) and tokens <= self.most_tokens

    def _looping(self, work: Callable[["Chunk"], Arrays], per_token: Arrays) -> Arrays:
        tokens, size = per_token["x"].shape[0], self.most_tokens
        count = (tokens + size - 1) // size
        if isinstance(tokens, int):
            size = min(size, ceil_div(tokens, count * _TILE) * _TILE)
        if count * size != tokens:
            per_token.setdefault("counts", jnp.ones_like(per_token["labels"], bool))
            per_token = {name: _lengthened(a, count * size) for name, a in per_token.items()}
        summed = [f"d{name}" for name in WEIGHTS]

        # Derivatives of higher order would keep every chunk's logits.
        @functools.partial(jax.checkpoint, prevent_cse=False)
        def of_chunk(first: Any) -> Arrays:
            own = {name: lax.dynamic_slice_in_dim(a, first, size) for name, a in per_token.items()}
            return work(Chunk(self, own))

        def step(so_far: Arrays, first: jax.Array) -> tuple[Arrays, None]:
            return {
                name: so_far[name] + own
                if name in summed
                else lax.dynamic_update_slice_in_dim(so_far[name], own, first, 0)
                for name, own in of_chunk(first).items()
            }, None

        # The first chunk starts the sums, which spares filling them with zeros and reading those.
        start = {
            n: a if n in summed else _lengthened(a, count * size) for n, a in of_chunk(0).items()
        }
        results, _ = lax.scan(step, start, (1 + jnp.arange(count - 1, dtype=jnp.int32)) * size)
        return {name: a if name in summed else a[:tokens] for name, a in results.items()}

    def over_chunks(self, work: Callable[["Chunk"], Arrays]) -> Arrays:
        """`work`'s results: the weights' gradients summed, and the rest for every token."""
        per_token = {name: a for name, a in self.operands.items() if name not in WEIGHTS}
        results = (
            work(Chunk(self, per_token)) if self.is_one_chunk else self._looping(work, per_token)
        )
        for name in self.op.wanted:
            results[f"d{name}"] = results[f"d{name}"][tuple(map(slice, self.operands[name].shape))]
        if "dx" in results:
            results["dx"] = lax.psum(results["dx"], self.row.mesh_axes)
        return self.op.rounded(results, self.operands)


class Chunk:
    """Some tokens. Those that do not count may hold anything, and reach no sum."""

    def __init__(self, projection: Projection, own: Arrays) -> None:
        self.projection, self.op, self.own = projection, projection.op, own
        x, labels, classes = own["x"], own["labels"], projection.classes
        self.x = _aligned(self.counted(x).astype(projection.dtype), axes=(1,))
        self.all_classes = classes * projection.row.shards
        self.has_label = self.counted((labels >= 0) & (labels < self.all_classes), False)
        self.nan_unless_a_class = self.counted(jnp.where(self.has_label, 1, jnp.nan), 1)
        labels -= lax.axis_index(projection.row.mesh_axes) * classes if self.op.across else 0
        self.labels = jnp.where(self.has_label & (labels >= 0) & (labels < classes), labels, -1)

    def counted(self, values: jax.Array, otherwise: Any = 0) -> jax.Array:
        if "counts" not in self.own:
            return values
        counts = jnp.expand_dims(self.own["counts"], range(1, values.ndim))
        return jnp.where(counts, values, otherwise)

    def run(self, kind: Any, name: str, extras: Any, **per_row: jax.Array) -> Arrays:
        """A step of `logits.py`."""
        op, projection = self.op, self.projection
        options = op.transposed, op.softcap, op.precision, op.across, tuple(extras)
        step = kind(name, projection.classes, *options)
        return projection.apply(step, x=self.x, **projection.weights, labels=self.labels, **per_row)

    def statistics(self, name: str, extras: Any, **coldness: jax.Array) -> tuple[Arrays, Label]:
        found = self.run(Statistics, name, extras, **coldness)
        gap = jnp.where(self.has_label, found["label"] - found["peak"], 0)
        if coldness:
            impossible = gap == -jnp.inf
            gap = jnp.where(impossible, gap, jnp.where(impossible, 0, gap) * coldness["coldness"])
        mass, others = jnp.where(self.has_label, jnp.exp(gap), 0), found["others"]
        # Where the label is nearly certain, its gap and the total's logarithm would cancel.
        leads = mass > others
        certain = -jnp.log1p(others / jnp.where(leads, mass, 1))
        log_prob = jnp.where(leads, certain, gap - jnp.log(mass + others))
        return found, Label(gap, mass, mass + others, log_prob * self.nan_unless_a_class)

    def gradients(self, dlogits: jax.Array, scale: Any = None) -> Arrays:
        """From the logits' gradient `dlogits * scale`. The scale goes to the small arrays."""
        op, projection = self.op, self.projection
        scale = 1 if scale is None else scale[:, None]
        kernel = projection.weights["kernel"].astype(dlogits.dtype)
        multiply = functools.partial(product, precision=op.precision)

        def dkernel() -> jax.Array:
            x = (self.x * scale).astype(dlogits.dtype)
            final = projection.operands["kernel"].dtype
            # Straight from the product's accumulator, which spares a float32 array.
            is_final = op.rounds and projection.is_one_chunk and final == dlogits.dtype
            factors = (dlogits.T, x) if op.transposed else (x.T, dlogits)
            return multiply(*factors, dtype=final if is_final else None)

        rules = {
            "x": lambda: multiply(dlogits, kernel if op.transposed else kernel.T) * scale,
            "kernel": dkernel,
            "bias": lambda: (dlogits.astype(projection.wide) * scale).sum(0),
        }
        return {f"d{name}": rule() for name, rule in rules.items() if name in op.wanted}


def _lengthened(array: jax.Array, rows: Any) -> jax.Array:
    return jnp.pad(array, [(0, rows - array.shape[0])] + [(0, 0)] * (array.ndim - 1))


def _aligned(array: jax.Array, axes: tuple[int, ...] = (0, 1)) -> jax.Array:
    def padding(axis: int, size: Any) -> tuple[int, int]:
        return 0, -size % _PADDED if axis in axes and isinstance(
            size, int
        ) and size % _ALIGNED else 0

    return jnp.pad(array, [padding(*axis) for axis in enumerate(array.shape)])
