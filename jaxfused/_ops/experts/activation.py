"""A user's activation and its slope, as a list of operations that a kernel can run."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal

from jaxfused._kernels.tiles.machine import Arithmetic

_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call")
# These leave every element as it is. Only constants are broadcast.
_COPIES = ("broadcast_in_dim", "copy", "pvary", "reshard")
_OPERATORS = "abs", "add", "eq", "ge", "gt", "le", "lt", "mul", "ne", "neg", "sub"
_OF_LAX = "erf", "erfc", "exp", "expm1", "log", "log1p", "logistic", "rsqrt", "sqrt", "tanh"
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in _OPERATORS},
    **{name: getattr(lax, name) for name in _OF_LAX},
    **{"add_any": operator.add, "div": operator.truediv, "max": jnp.maximum, "min": jnp.minimum},
    **{"and": operator.and_, "or": operator.or_, "not": operator.invert},
    "stop_gradient": lax.stop_gradient,
    "exp_neg_sq": lambda x: jnp.exp(-x * x),  # From JAX 0.12.2, in the slope of `erfc`.
    "square": lambda x: x * x,
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "select_n": lambda which, false, true: jnp.where(which, true, false),
    "convert_element_type": lambda x, dtype: x.astype(dtype),
    "integer_pow": lambda x, power: (
        x**power if power > 0 else 1 / x**-power if power else jnp.ones_like(x)
    ),
}
_PARAMETERS = {"convert_element_type": "new_dtype", "integer_pow": "y"}


class _Earlier(NamedTuple):
    """The result of an operation, by its number. Number 0 is the activation's argument."""

    number: int


class _Foreign(Exception):
    """The function does what no kernel can."""


@dataclass(frozen=True)
class Activation:
    """Two that do the same are equal, so a new `lambda` compiles nothing anew."""

    operations: tuple[tuple[Any, ...], ...]  # A name in `_FUNCTIONS`, and the arguments.
    value: Any
    slope: Any

    def with_slopes(
        self, first: jax.Array, raised: Any = None, *, hardware: Arithmetic | None = None
    ) -> Sequence[jax.Array]:
        """An expert's middle from its pre-activations, and then its slope in each of them."""
        value, slope = self._run(first, hardware) if hardware else _differentiable(self, first)
        return (value, slope) if raised is None else (value * raised, slope * raised, value)

    def _run(self, x: jax.Array, hardware: Arithmetic | None = None) -> tuple[Any, Any]:
        functions, values = dict(_FUNCTIONS), [x]
        if hardware:
            functions |= {name: getattr(hardware, name) for name in ("erfc", "exp", "logistic")}
            functions["erf"] = lambda x: 1 - hardware.erfc(x)

        def read(argument: Any) -> Any:
            if isinstance(argument, _Earlier):
                return values[argument.number]
            return jnp.asarray(argument) if isinstance(argument, np.generic) else argument

        for name, *arguments in self.operations:
            values.append(functions[name](*map(read, arguments)))
        value, slope = (jnp.broadcast_to(read(a), x.shape) for a in (self.value, self.slope))
        return value, slope


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _differentiable(activation: Activation, x: jax.Array) -> tuple[Any, Any]:
    """The operations have lost the function's own rules for derivatives. Its slope has them."""
    return activation._run(x)


@_differentiable.defjvp
def _differentiable_jvp(activation: Activation, primals: Any, tangents: Any) -> Any:
    (value, slope), (_, dslope) = jax.jvp(activation._run, primals, tangents)
    return (value, slope), (slope * tangents[0], dslope)


def traced(function: Callable[..., Any], hidden: Any, dtype: Any) -> Activation | None:
    """`function` of `hidden` columns, or None if it holds arrays or needs other operations."""

    def value_and_slope(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        value, pull_back = jax.vjp(lambda x: _checked(function, x), x)
        return value, pull_back(jnp.ones_like(value))[0]

    operations: list[tuple[Any, ...]] = []
    jaxpr = jax.make_jaxpr(value_and_slope)(jax.ShapeDtypeStruct((2, hidden), dtype))
    try:
        value, slope = _inline(jaxpr, [_Earlier(0)], operations)
    except _Foreign:
        return None
    return Activation(tuple(operations), value, slope)


def _checked(function: Callable[..., Any], x: jax.Array) -> jax.Array:
    result = function(x)
    if (shape := getattr(result, "shape", None)) != x.shape:
        raise ValueError(
            f"activation turns an array of shape {x.shape} into one of shape {shape}. Pass an "
            "elementwise function. The gating is by the argument gate."
        )
    return result.astype(x.dtype)


def _number(constant: Any, aval: Any) -> np.generic:
    is_key = jnp.issubdtype(aval.dtype, jax.dtypes.extended)
    if isinstance(constant, jax.core.Tracer) or aval.ndim or is_key:
        raise _Foreign
    return np.asarray(constant, aval.dtype)[()]  # type: ignore[return-value]


def _inline(closed: Any, arguments: list[Any], operations: list[Any]) -> list[Any]:
    constants = zip(closed.jaxpr.constvars, closed.consts, strict=True)
    known: dict[Any, Any] = {var: _number(constant, var.aval) for var, constant in constants}
    known |= zip(closed.jaxpr.invars, arguments, strict=True)

    def read(atom: Any) -> Any:
        return _number(atom.val, atom.aval) if isinstance(atom, Literal) else known[atom]

    for eqn in closed.jaxpr.eqns:
        name, params, inputs = eqn.primitive.name, eqn.params, list(map(read, eqn.invars))
        if name == "custom_jvp_call" and _function_name(eqn) == "exp_neg_sq":
            name = "exp_neg_sq"
        if name in _CALLS:
            results = _inline(params.get("jaxpr") or params["call_jaxpr"], inputs, operations)
        elif name in _COPIES:
            results = inputs
        elif name in _FUNCTIONS and not _means_otherwise(eqn):
            options = [params[_PARAMETERS[name]]] if name in _PARAMETERS else []
            operations.append((name, *inputs, *options))
            results = [_Earlier(len(operations))]
        else:
            raise _Foreign
        known |= zip(eqn.outvars, results, strict=True)
    return list(map(read, closed.jaxpr.outvars))


def _function_name(call: Any) -> str:
    return call.params["call_jaxpr"].jaxpr.debug_info.func_name


def _means_otherwise(eqn: Any) -> bool:
    """On integers, a division rounds and a selection has more than two cases."""
    return any(jnp.issubdtype(atom.aval.dtype, jnp.integer) for atom in eqn.invars) and (
        eqn.primitive.name != "convert_element_type"
    )
