"""`mixture_of_experts`: its arguments. `__init__.py` lists the files that run it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxfused._dispatch import compat
from jaxfused._dispatch.apply import apply
from jaxfused._dispatch.op import MeshAxes
from jaxfused._kernels.call import Arrays
from jaxfused._kernels.types import DType, MeshAxis
from jaxfused._ops import checks
from jaxfused._ops.experts import rounds
from jaxfused._ops.experts.gating import traced
from jaxfused._ops.experts.layout import PACKINGS, Layout, Packing
from jaxfused._ops.experts.ops import Layer
from jaxfused._ops.experts.split import Split
from jaxfused._ops.experts.unfused import unfused_layer
from jaxfused._ops.rows import accumulator


def mixture_of_experts(
    x: ArrayLike,
    weights: ArrayLike,
    indices: ArrayLike,
    gate: ArrayLike | None,
    up: ArrayLike,
    down: ArrayLike,
    *,
    activation: Callable[[jax.Array], jax.Array] = jax.nn.silu,
    gating: Callable[[jax.Array, jax.Array], jax.Array] | None = None,
    packed: Packing | None = None,
    transpose_up: bool = False,
    transpose_down: bool = False,
    gate_bias: ArrayLike | None = None,
    up_bias: ArrayLike | None = None,
    down_bias: ArrayLike | None = None,
    axis_name: checks.AxisName = None,
    implementation: str | None = None,
) -> jax.Array:
    """The whole expert layer after a router. No token is dropped.

    A token's result is the sum, over its `k` experts `e`, of
    `weight * (activation(x @ gate[e]) * (x @ up[e])) @ down[e]`.

    The kernels read the matrices as they are stored, so no layout costs a copy, and each gradient
    has the layout of its argument. The backward pass keeps only the arguments and the
    pre-activations, which are the results of the first products. Their `checkpoint_name` is
    `"jaxfused_pre_activations"`, so that a remat policy can save or offload them.

    A mesh may split the experts over devices. Devices with the same tokens add up their
    experts' parts. Devices with different tokens gather either the tokens or the matrices,
    whichever is fewer bytes, and `explain` says which.

    The kernels run an `activation` or a `gating` that is made of arithmetic, comparisons, `exp`,
    `log`, `tanh`, `erf` and roots, as those of `jax.nn` are. Any other, and any that holds an array
    or a traced value, runs between `dispatch`, `ragged_dot` and `combine`, which `explain` then
    lists. That is slower, it copies a transposed matrix, and under a mesh it gathers the tokens
    and keeps room for all their pairs on every device.

    Args:
        x: `(..., features)` tokens. Matrices of a wider dtype, such as float32 master weights, are
            multiplied in this dtype and get gradients in their own.
        weights: `(..., k)` routing weights, as `top_k_routing` gives them.
        indices: `(..., k)` experts. An index out of range is padding, and adds nothing.
        gate: `(experts, features, hidden)`, or None. Without a gate here or in `packed`, an
            expert computes `activation(x @ up[e]) @ down[e]`.
        up: `(experts, features, hidden)`, or `(experts, features, 2 * hidden)` if it is `packed`.
        down: `(experts, hidden, features)`.
        activation: An elementwise function.
        gating: An elementwise function of the gate's and up's pre-activations. It replaces
            `activation(gate) * up`.
        packed: How `up` and `up_bias` hold the gate too, in which case `gate` and `gate_bias` are
            None. With `"halves"` the gate's columns are the first half, and with `"interleaved"`
            they are the even ones.
        transpose_up: Whether `gate` and `up` are stored as `(experts, hidden, features)`, as
            PyTorch stores them.
        transpose_down: Whether `down` is stored as `(experts, features, hidden)`.
        gate_bias: `(experts, hidden)`, added before the activation.
        up_bias: `(experts, hidden)`, or `(experts, 2 * hidden)` if it is `packed`.
        down_bias: `(experts, features)`, added to an expert's result before its routing weight.
        axis_name: Inside `shard_map`, the mesh axis or axes over which the experts are split in
            equal, contiguous parts. `indices` then number the experts of all the devices. Without
            it they number this device's own, and any higher one is padding. The tokens may be
            split over the same axes or be the same on every device, and the result is laid out as
            `x` is. With `check_vma=False` they count as split, which is right for both but slower.
        implementation: The back end. None picks the fastest that can run the call.

    Returns:
        An array of the shape and dtype of `x`. If one of `x` and a matrix is bfloat16 and the other
        is float16, it is float32.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxfused
        >>> x = jnp.ones((2, 8))
        >>> weights, indices = jaxfused.top_k_routing(jnp.eye(2, 4), k=2)
        >>> gate_up, down = jnp.full((4, 8, 32), 1 / 8), jnp.full((4, 16, 8), 1 / 16)
        >>> y = jaxfused.mixture_of_experts(
        ...     x, weights, indices, None, gate_up, down, packed="halves"
        ... )
        >>> print(y.shape, f"{y[0, 0]:.3f}")
        (2, 8) 0.731
    """
    _check_order(weights, indices, gate, up)
    x, indices = checks.floats("x", x), checks.indices("indices", indices)
    weights = checks.parameter("weights", weights, x)
    _check_routing(x, weights, indices)

    optional = {"gate": gate, "gate_bias": gate_bias, "up_bias": up_bias, "down_bias": down_bias}
    given = {"up": up, "down": down} | {n: a for n, a in optional.items() if a is not None}
    parameters = {name: checks.parameter(name, array, x) for name, array in given.items()}
    layout = _layout(parameters, packed, transpose_up, transpose_down)
    layout.check(x, parameters)

    dtype = checks.factor_dtype(x, *(parameters[name] for name in (*layout.stored, "down")))
    layout = layout.with_saving_chosen(indices.size, parameters["up"], dtype)
    wide = accumulator(dtype)
    middle = _middle(layout, activation, gating, wide)
    kernel_gating = traced(middle, len(layout.projections), layout.hidden(parameters["up"]), wide)

    arrays = {"x": x, "weights": weights, "indices": indices} | parameters
    # `axis_name`'s mesh axes with their sizes. Without it, there are none, and nothing is split.
    sizes = dict(checks.row(-1, 1, axis_name).across)
    same_tokens = _axes_with_the_same_tokens(sizes, arrays)
    split = Split.of(sizes, tuple(a for a in sizes if a not in same_tokens), arrays, dtype)
    if differing := tuple(a for a in sizes if a not in compat.varying_axes(x)):
        arrays["x"] = lax.pcast(x, differing, to="varying")

    if kernel_gating is None:
        y = unfused_layer(arrays, layout, split, middle, dtype, implementation)
    else:
        k = indices.shape[-1]
        saved_slots = k if split.parts == 1 else rounds.slots_with_margin(k, split.copies)
        op = Layer(x.ndim - 1, layout, dtype, split, saved_slots, checks.precision(), kernel_gating)
        y = apply(op, implementation, **arrays)["y"]
    return lax.psum(y, same_tokens) if same_tokens else y


def _check_order(weights: object, indices: object, gate: object, up: object) -> None:
    """Catch arguments in each other's places, for which the usual advice would be wrong."""
    of_weights = checks.array("weights", weights).dtype
    of_indices = checks.array("indices", indices).dtype
    if jnp.issubdtype(of_weights, jnp.integer) and jnp.issubdtype(of_indices, jnp.floating):
        raise TypeError(
            f"weights has dtype {of_weights}, and indices has dtype {of_indices}. Pass the routing "
            "weights first and the experts' indices second, as top_k_routing returns them."
        )
    if up is None and gate is not None:
        raise TypeError(
            "up is None, but gate is given. Pass a lone or packed matrix as up, with gate=None."
        )


def _axes_with_the_same_tokens(sizes: dict[MeshAxis, int], arrays: Arrays) -> MeshAxes:
    """Return those of `axis_name`'s axes along which JAX knows that the tokens are the same."""
    if not (sizes and compat.checks_varying_axes()):
        return ()
    varying = {name: compat.varying_axes(array) for name, array in arrays.items()}
    tokens = varying.pop("x") | varying.pop("weights") | varying.pop("indices")
    for name, own in varying.items():
        if whole := [axis for axis, size in sizes.items() if size > 1 and axis not in own]:
            raise ValueError(
                f"axis_name has {whole}, but {name} is the same on the devices along it. Split its "
                "experts over it in in_specs, or leave it out of axis_name."
            )
    return tuple(axis for axis in sizes if axis not in tokens)


def _check_routing(x: jax.Array, weights: jax.Array, indices: jax.Array) -> None:
    checks.has_axes("x", x, 1, "a last axis of features")
    if indices.ndim != x.ndim or indices.shape[:-1] != x.shape[:-1]:
        shape = ", ".join(map(str, [*x.shape[:-1], "k"]))
        raise ValueError(
            f"indices has shape {indices.shape}, and x has shape {x.shape}. Give indices the "
            f"shape ({shape})."
        )
    if weights.shape != indices.shape:
        raise ValueError(
            f"weights has shape {weights.shape}, and indices has shape {indices.shape}. Give "
            f"weights the shape {indices.shape}."
        )
    checks.countable("indices", indices.size, "entries")


def _layout(
    parameters: Arrays, packed: Packing | None, transpose_up: bool, transpose_down: bool
) -> Layout:
    if packed is not None and not (isinstance(packed, str) and packed in PACKINGS):
        raise ValueError(f"packed is {packed!r}. Use one of {PACKINGS}, or None.")
    for name, holder in ("gate", "up"), ("gate_bias", "up_bias"):
        if packed and name in parameters:
            raise ValueError(
                f"{name} is given, but packed is {packed!r}, which says that {holder} holds it. "
                f"Pass {name}=None, or leave packed out."
            )
    if "gate_bias" in parameters and "gate" not in parameters:
        raise ValueError("gate_bias is given, but gate is None. Pass a gate, or use up_bias.")
    return Layout(
        has_gate=packed is not None or "gate" in parameters,
        packed=packed,
        transpose_up=checks.flag("transpose_up", transpose_up),
        transpose_down=checks.flag("transpose_down", transpose_down),
    )


def _middle(
    layout: Layout,
    activation: Callable[[jax.Array], jax.Array],
    gating: Callable[[jax.Array, jax.Array], jax.Array] | None,
    dtype: DType,
) -> Callable[..., jax.Array]:
    """The function from an expert's pre-activations to its middle."""
    if not callable(activation):
        raise TypeError(f"activation is {activation!r}. Pass a function, such as jax.nn.silu.")
    activate = _elementwise("activation", activation, dtype)
    if gating is None:
        return (lambda gate, up: activate(gate) * up) if layout.has_gate else activate
    if not callable(gating):
        raise TypeError(f"gating is {gating!r}. Pass a function of (gate, up), or None.")
    if activation is not jax.nn.silu:
        raise ValueError(
            "Both activation and gating are given, but gating replaces activation(gate) * up. "
            "Call the activation inside gating, and leave activation out."
        )
    if not layout.has_gate:
        raise ValueError(
            "gating is given, but gate and packed are both None, so there is no gate. Pass a "
            "gate, say with packed how up holds one, or use activation."
        )
    return _elementwise("gating", gating, dtype)


def _elementwise(
    name: str, function: Callable[..., jax.Array], dtype: DType
) -> Callable[..., jax.Array]:
    """`function`, with a check that it keeps its arguments' shape, and its result in `dtype`."""

    def checked(*arguments: jax.Array) -> jax.Array:
        try:
            result = function(*arguments)
        except (TypeError, ValueError) as error:
            given = "(gate, up)" if name == "gating" else "one array"
            error.add_note(
                f"This came from calling {name} with {given}. Pass a function of one array as "
                "activation, or a function of (gate, up) as gating."
            )
            raise
        shape = arguments[0].shape
        if (found := getattr(result, "shape", None)) != shape:
            raise ValueError(
                f"{name} turns an array of shape {shape} into one of shape {found}. Pass an "
                "elementwise function. If up holds the gate too, say so with packed."
            )
        return jnp.astype(result, dtype)

    return checked
