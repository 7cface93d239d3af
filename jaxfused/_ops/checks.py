"""Checks on a user's arguments. Each error names the argument, what arrived and the fix."""

import math
import numbers
import operator
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxfused._dispatch.reference import standard_promotion
from jaxfused._kernels.row import Row
from jaxfused._kernels.types import DType, Size

Axis = int | Sequence[int] | None
AxisName = Hashable | Sequence[Hashable] | None
Given = TypeVar("Given")

_SOFT_LABELS = (
    "For soft labels use optax.softmax_cross_entropy. For one-hot labels, pass their argmax."
)


def unwrapped(value: Given) -> Given | jax.Array:
    """What a wrapper such as `nnx.Param` holds, or else `value`."""
    unwrap = getattr(value, "__jax_array__", None)
    return value if unwrap is None else unwrap()


def several(value: object, times: int = 1) -> list[object]:
    """The items of a sequence or an array, or a lone value repeated."""
    if isinstance(value, Iterable) and getattr(value, "ndim", 1) != 0:
        return list(value)
    return [value] * times


def array(name: str, value: object) -> jax.Array:
    value = unwrapped(value)
    if not isinstance(value, jax.Array | np.ndarray | np.generic | numbers.Number):
        how = f": jnp.asarray({name})" if type(value) in (list, tuple) else ""
        raise TypeError(f"{name} is a {type(value).__name__}. Pass an array{how}.")
    return jnp.asarray(value)


def floats(name: str, value: object) -> jax.Array:
    """A real array, with integers and booleans converted as `jnp.exp` would."""
    result = array(name, value)
    if jnp.issubdtype(result.dtype, jnp.complexfloating):
        raise TypeError(f"{name} has dtype {result.dtype}. Pass a real array.")
    if jnp.issubdtype(result.dtype, jnp.floating):
        return result
    return result.astype(jnp.float64 if result.dtype.itemsize == 8 else jnp.float32)


def parameter(name: str, value: object, *data: jax.Array | None) -> jax.Array:
    """As `floats`, but float64 stays so only if some of the `data` is float64 too.

    Under x64 a parameter is float64 by default, which would cost the call its kernel.
    """
    result = floats(name, value)
    wanted = any(one is not None and one.dtype == jnp.float64 for one in data)
    return result.astype(jnp.float32) if result.dtype == jnp.float64 and not wanted else result


def weight(
    name: str, value: object, row: Row, x: jax.Array, *data: jax.Array | None
) -> jax.Array | None:
    """A parameter with one value for each column of `x`, given the rank of `x`, or None."""
    if value is None:
        return None
    result, features = parameter(name, value, x, *data), tuple(x.shape[a] for a in row.axes)
    if result.shape != features:
        hint = " Split it as x is split." if row.across else ""
        if isinstance(value, float):
            hint += " An epsilon goes by keyword."
        axis = row.axes[0] if len(row.axes) == 1 else row.axes
        raise ValueError(
            f"{name} has shape {result.shape}. Give it shape {features}, which x of shape "
            f"{x.shape} has along axis={axis}.{hint}"
        )
    return jnp.expand_dims(result, [axis for axis in range(-x.ndim, 0) if axis not in row.axes])


def scale_offset(value: object, scale: jax.Array | None) -> float:
    offset = number("scale_offset", value)
    if offset and scale is None:
        raise ValueError(f"scale_offset is {offset}, but there is no scale. Pass a scale too.")
    return offset


def integers(name: str, value: object) -> jax.Array:
    result = array(name, value)
    if not jnp.issubdtype(result.dtype, jnp.integer):
        raise TypeError(f"{name} has dtype {result.dtype}. Pass integers: {name}.astype(int).")
    return result


def indices(name: str, value: object) -> jax.Array:
    """Integers as int32. Those that do not fit are clipped, so that they stay out of range."""
    limits = jnp.iinfo(jnp.int32)
    if isinstance(value, np.ndarray) and value.dtype.kind in "iu" and value.dtype.itemsize == 8:
        value = np.clip(value.astype(np.float64), limits.min, limits.max).astype(np.int32)
    result = integers(name, value)
    own = jnp.iinfo(result.dtype)
    if own.max > limits.max:
        result = jnp.clip(result, max(own.min, limits.min), limits.max)
    return result.astype(jnp.int32)


def labels(value: ArrayLike, logits_rank: int) -> jax.Array:
    """Class numbers as int32, for logits with this many axes."""
    given = array("labels", value)
    # Casting a distribution to integers, as the usual message advises, would turn it into zeros.
    if given.ndim == logits_rank and not jnp.issubdtype(given.dtype, jnp.integer):
        raise TypeError(
            f"labels has dtype {given.dtype} and shape {given.shape}, with as many axes as the "
            f"logits, as soft labels have. This function takes one integer a row. {_SOFT_LABELS}"
        )
    return indices("labels", unwrapped(value))


def mask(name: str, value: object, otherwise: str = "") -> jax.Array | None:
    """A boolean or integer mask, or None. Kernels read integers as they are."""
    if value is None:
        return None
    result = array(name, value)
    if jnp.issubdtype(result.dtype, jnp.inexact):
        raise TypeError(
            f"{name} has dtype {result.dtype}, and a float mask is ambiguous. "
            f"Pass `{name} > 0` if it holds 0 and 1{otherwise}."
        )
    return result


def fits(own: Sequence[Size], shape: Sequence[Size]) -> bool:
    """Whether the shape `own` broadcasts to `shape`."""
    sizes = zip(reversed(own), reversed(shape), strict=False)
    return len(own) <= len(shape) and all(size in (1, full) for size, full in sizes)


def compatible(own: Sequence[Size], shape: Sequence[Size]) -> bool:
    """Whether two shapes broadcast against each other."""
    sizes = zip(reversed(own), reversed(shape), strict=False)
    return all(one == other or 1 in (one, other) for one, other in sizes)


def broadcasts_to(name: str, value: jax.Array | None, shape: Sequence[Size], of: str) -> None:
    if value is not None and not fits(value.shape, shape):
        raise ValueError(
            f"{name} has shape {value.shape}, which does not broadcast to {tuple(shape)}, the "
            f"shape of {of}. Give it that shape, with 1 along any axis that it shares."
        )


def one_class_each(labels: jax.Array, rows: Sequence[Size], noun: str, of: str) -> tuple[Size, ...]:
    """The shape to which `labels` and `rows` broadcast."""
    if labels.ndim != len(rows) or not compatible(labels.shape, rows):
        may_be_one_hot = labels.ndim == len(rows) + 1 and labels.shape[-1] != 1
        raise ValueError(
            f"labels has shape {labels.shape}. Give it one class a {noun}: shape {tuple(rows)}, "
            f"for {of}." + (f" {_SOFT_LABELS}" if may_be_one_hot else "")
        )
    return jnp.broadcast_shapes(labels.shape, tuple(rows))


def broadcast_shape(x: jax.Array, **others: jax.Array | None) -> tuple[int, ...]:
    shape = x.shape
    for name, other in others.items():
        if other is not None:
            if not compatible(other.shape, shape):
                raise ValueError(
                    f"{name} has shape {other.shape}, which does not broadcast against x's "
                    f"{shape}. Give it 1 along each axis that it shares: for attention, a "
                    f"(batch, keys) array is {name}[:, None, None, :]."
                )
            shape = jnp.broadcast_shapes(shape, other.shape)
    return shape


def has_axes(name: str, value: jax.Array, count: int, meaning: str) -> None:
    if value.ndim < count:
        raise ValueError(f"{name} has shape {value.shape}. It needs {meaning}.")


def countable(name: str, count: Size, what: str) -> None:
    if isinstance(count, int) and count >= 2**31:
        raise ValueError(
            f"{name} has {count} {what}, which are counted in int32. Pass fewer than 2^31 at once."
        )


def integer(name: str, value: object, least: float = -math.inf, most: float = math.inf) -> int:
    """A static integer."""
    result = operator.index(_static(name, value, "integer", (jnp.integer,)))
    _within(name, result, least, most)
    return result


def k_of(k: Size, size: Size, meaning: str) -> Size:
    """A checked `k`, to choose that many out of `size`. Either may be a symbolic dimension."""
    is_symbolic = bool(jax.export.is_symbolic_dim(k))
    if not is_symbolic:
        k = integer("k", k, least=0)
    try:
        if k >= 0 and k <= size:
            return k
        how = ""
    except jax.errors.InconclusiveDimensionOperation:
        how = f" Give the symbolic shapes the constraints '{k} >= 0' and '{size} >= {k}'."
    raise ValueError(f"k is {k}. It must be at most {size}, {meaning}.{how}")


def index(name: str, value: object) -> int:
    """A static integer, brought into int32 as `indices` are."""
    limits = jnp.iinfo(jnp.int32)
    return max(limits.min, min(integer(name, value), limits.max))


def number(name: str, value: object, least: float = -math.inf, most: float = math.inf) -> float:
    """A static, finite real number."""
    result = float(_static(name, value, "number", (jnp.integer, jnp.floating)))
    if not math.isfinite(result):
        raise ValueError(f"{name} is {result}. It must be finite.")
    _within(name, result, least, most)
    return result


def _within(name: str, value: float, least: float, most: float) -> None:
    if not least <= value <= most:
        bound = f"at least {least}" if value < least else f"at most {most}"
        raise ValueError(f"{name} is {value}. It must be {bound}.")


def flag(name: str, value: object) -> bool:
    return bool(_static(name, value, "bool", (jnp.bool_, jnp.integer)))


def softcap(value: object, name: str = "softcap") -> float | None:
    result = None if value is None else number(name, value)
    if result is not None and result <= 0:
        raise ValueError(f"{name} is {result}. It must be positive, or None for no cap.")
    return result


def dtype(value: DTypeLike | None) -> DType | None:
    result = None if value is None else jax.dtypes.canonicalize_dtype(value)
    if result is not None and not jnp.issubdtype(result, jnp.floating):
        raise TypeError(f"dtype is {result}. Pass a float dtype, or None for that of x.")
    return result


def precision(value: lax.PrecisionLike = None) -> lax.Precision:
    """`value`, or else JAX's default. A named algorithm gets a level that is at least as exact."""
    value = jax.default_matmul_precision.value if value is None else value
    is_pair = isinstance(value, tuple | list) and not isinstance(value, lax.DotAlgorithm)
    try:
        levels = [_level(one) for one in (several(value) if is_pair else [value])]
    except ValueError:
        raise ValueError(
            f"precision is {value!r}. Pass a jax.lax.Precision, its name, or None."
        ) from None
    return max(levels, key=lambda level: level.value)


def _level(precision: object) -> lax.Precision:
    """Return the level for one precision or algorithm.

    An algorithm of one pass gets the default level. On a GPU that means TF32 on the tensor cores,
    which is at least as exact as any 16-bit float.
    """
    if isinstance(precision, str) and precision in lax.DotAlgorithmPreset.__members__:
        precision = lax.DotAlgorithmPreset[precision]
    if isinstance(precision, lax.DotAlgorithmPreset):
        is_exact = precision.name.startswith(("F32", "F64")) or "_X" in precision.name
    elif isinstance(precision, lax.DotAlgorithm):
        factors = precision.lhs_precision_type, precision.rhs_precision_type
        is_wide = any(jnp.dtype(factor).itemsize >= 4 for factor in factors)
        is_exact = is_wide or precision.num_primitive_operations > 1
    else:
        return lax.Precision(precision)
    return lax.Precision.HIGHEST if is_exact else lax.Precision.DEFAULT


def factor_dtype(tokens: jax.Array, *weights: jax.Array) -> DType:
    """The dtype of a product's factors. Wider weights are a master copy, and are rounded to it."""
    alike = (weight.dtype for weight in weights if weight.dtype.itemsize == tokens.dtype.itemsize)
    with standard_promotion():
        return jnp.result_type(tokens.dtype, *alike)


def _static(name: str, value: Any, noun: str, kinds: tuple[type, ...]) -> np.ndarray:
    if jax.export.is_symbolic_dim(value):
        raise TypeError(f"{name} is the symbolic dimension {value}. Pass a Python {noun}.")
    value = unwrapped(value)
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{name} is a traced array. Pass a Python {noun}. Under jax.jit, compute it with math "
            "or NumPy instead of jnp; if it is an argument, name it in static_argnames."
        )
    scalar = np.asarray(value)
    if scalar.ndim or not any(jnp.issubdtype(scalar.dtype, kind) for kind in kinds):
        raise TypeError(f"{name} is {value!r}. Pass a Python {noun}.")
    return scalar


def axes(axis: Axis, rank: int) -> tuple[int, ...]:
    """`axis` as ascending, negative axes."""
    if axis is None:
        return tuple(range(-rank, 0))
    given = [integer("axis", one) for one in several(axis)]
    if not all(-rank <= one < rank for one in given):
        raise ValueError(
            f"axis {axis} is out of bounds for an array of {rank} dimensions. "
            + (f"Use axes from {-rank} to {rank - 1}." if rank else "Give the array an axis.")
        )
    result = sorted({one % rank - rank for one in given})
    if len(result) < len(given):
        raise ValueError(f"axis {axis} repeats an axis. Name each once.")
    return tuple(result)


def row(axis: Axis, rank: int, axis_name: AxisName = None) -> Row:
    names = axis_name if isinstance(axis_name, tuple | list) else [axis_name]
    names, mesh = [] if axis_name is None else list(names), jax.sharding.get_abstract_mesh()
    for name in names:
        if name not in mesh.axis_names:
            has = f"the axes {list(mesh.axis_names)}" if mesh.axis_names else "no axes"
            raise ValueError(
                f"axis_name is {axis_name!r}, but the mesh here has {has}. Name an axis of the "
                "jax.shard_map around this call, or leave axis_name out."
            )
        if name not in mesh.manual_axes:
            raise ValueError(
                f"axis_name is {axis_name!r}, but {name!r} is no axis of a jax.shard_map around "
                "this call. Leave it out: the array's own sharding says how its rows are split."
            )
        if names.count(name) > 1:
            raise ValueError(f"axis_name is {axis_name!r}. Name {name!r} only once.")
    return Row(axes(axis, rank), tuple((name, mesh.shape[name]) for name in names))
