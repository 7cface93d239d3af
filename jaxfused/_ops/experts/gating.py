"""An expert's activation and gating, traced to a list of operations that a kernel can run."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from jaxfused._kernels.tiles.machine import Arithmetic
from jaxfused._kernels.types import DType, Size

_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call")
# These leave every element as it is. Only constants are broadcast.
_COPIES = ("broadcast_in_dim", "copy", "pvary", "reshard")
_OPERATORS = "abs", "add", "eq", "ge", "gt", "le", "lt", "mul", "ne", "neg", "sub"
_OF_LAX = "erf", "erfc", "exp", "expm1", "log", "log1p", "logistic", "rsqrt", "sqrt", "tanh"
# In a kernel, these come from the back end's `Arithmetic`.
_OF_THE_HARDWARE = "erfc", "exp", "expm1", "log1p", "logistic"


def _integer_power(x: jax.Array, power: int) -> jax.Array:
    if power == 0:
        return jnp.ones_like(x)
    return x**power if power > 0 else 1 / x**-power


# By the name of JAX's primitive.
_FUNCTIONS: dict[str, Callable[..., jax.Array]] = {
    **{name: getattr(operator, name) for name in _OPERATORS},
    **{name: getattr(lax, name) for name in _OF_LAX},
    "add_any": operator.add,
    "and": operator.and_,
    "clamp": lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high),
    "convert_element_type": lambda x, dtype: x.astype(dtype),
    "div": operator.truediv,
    "exp_neg_sq": lambda x: jnp.exp(-x * x),  # From JAX 0.12.2, in the slope of `erfc`.
    "integer_pow": _integer_power,
    "max": jnp.maximum,
    "min": jnp.minimum,
    "not": operator.invert,
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "or": operator.or_,
    "select_n": lambda which, false, true: jnp.where(which, true, false),
    "square": lambda x: x * x,
    "stop_gradient": lax.stop_gradient,
}
_PARAMETERS = {"convert_element_type": "new_dtype", "integer_pow": "y"}


class _Earlier(NamedTuple):
    """A value by its number. The pre-activations come first, and then each operation's result."""

    number: int


_Value: TypeAlias = _Earlier | np.generic


class _Operation(NamedTuple):
    name: str  # In `_FUNCTIONS`.
    arguments: tuple[_Value, ...]
    parameters: tuple[int | DType, ...]


class _Unsupported(Exception):
    """The function does something that no kernel can."""


@dataclass(frozen=True)
class Gating:
    """The function from an expert's pre-activations to its middle.

    Two that do the same are equal, so a new `lambda` compiles nothing anew.
    """

    operations: tuple[_Operation, ...]
    results: tuple[_Value, ...]  # The middle, and then its slope in each pre-activation.

    def with_slopes(self, *pre_activations: jax.Array) -> Sequence[jax.Array]:
        """The middle and its slopes, in jnp that JAX can differentiate."""
        return _differentiable(self, *pre_activations)

    def in_a_kernel(self, math: Arithmetic, *pre_activations: jax.Array) -> Sequence[jax.Array]:
        """The middle and its slopes, with the hardware's shortcuts."""
        shortcuts = {name: getattr(math, name) for name in _OF_THE_HARDWARE}
        shortcuts["erf"] = lambda x: 1 - math.erfc(x)
        shortcuts["stop_gradient"] = lambda x: x
        return self._evaluate(pre_activations, _FUNCTIONS | shortcuts)

    def _evaluate(
        self, pre_activations: Sequence[jax.Array], functions: dict[str, Callable[..., jax.Array]]
    ) -> list[jax.Array]:
        values = list(pre_activations)

        def read(value: _Value) -> jax.Array:
            return values[value.number] if isinstance(value, _Earlier) else jnp.asarray(value)

        for name, arguments, parameters in self.operations:
            values.append(functions[name](*map(read, arguments), *parameters))
        return [jnp.broadcast_to(read(result), values[0].shape) for result in self.results]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _differentiable(gating: Gating, *pre_activations: jax.Array) -> list[jax.Array]:
    """Evaluate the gating, with its recorded slopes as the middle's derivative.

    Differentiating the operations would ignore a `custom_jvp` or `custom_vjp` in the user's
    function. The slopes were traced with those rules.
    """
    return gating._evaluate(pre_activations, _FUNCTIONS)


@_differentiable.defjvp
def _differentiable_jvp(
    gating: Gating, primals: Sequence[jax.Array], tangents: Sequence[jax.Array]
) -> tuple[list[jax.Array], list[jax.Array]]:
    results, (_, *dslopes) = jax.jvp(
        lambda *arrays: gating._evaluate(arrays, _FUNCTIONS), primals, tangents
    )
    terms = [slope * tangent for slope, tangent in zip(results[1:], tangents, strict=True)]
    return results, [sum(terms[1:], terms[0]), *dslopes]


def traced(
    function: Callable[..., jax.Array], arguments: int, hidden: Size, dtype: DType
) -> Gating | None:
    """Trace a function of one or two pre-activations. None means that no kernel can run it."""

    def with_slopes(*pre_activations: jax.Array) -> tuple[jax.Array, ...]:
        middle, pull_back = jax.vjp(function, *pre_activations)
        return middle, *pull_back(jnp.ones_like(middle))

    types = [jax.ShapeDtypeStruct((2, hidden), dtype)] * arguments
    inputs = [_Earlier(number) for number in range(arguments)]
    recorder = _Recorder(arguments)
    try:
        # The function alone goes first, because one that no kernel can run may have no derivative
        # on these types. It may hold an array that a mesh splits, or a `while_loop`.
        _Recorder(arguments).record(jax.make_jaxpr(function)(*types), inputs)
        results = recorder.record(jax.make_jaxpr(with_slopes)(*types), inputs)
    except _Unsupported:
        return None
    return Gating(tuple(recorder.operations), tuple(results))


class _Recorder:
    """Flattens a jaxpr, and the calls in it, to a list of operations."""

    def __init__(self, arguments: int) -> None:
        self.operations: list[_Operation] = []
        self._arguments = arguments

    def record(self, closed: ClosedJaxpr, arguments: Sequence[_Value]) -> list[_Value]:
        jaxpr = closed.jaxpr
        known: dict[Var, _Value] = dict(zip(jaxpr.invars, arguments, strict=True))
        for var, constant in zip(jaxpr.constvars, closed.consts, strict=True):
            known[var] = _number(constant, var)

        def read(atom: Var | Literal) -> _Value:
            return _number(atom.val, atom) if isinstance(atom, Literal) else known[atom]

        for eqn in jaxpr.eqns:
            results = self._record_one(eqn, [read(atom) for atom in eqn.invars])
            known |= zip(eqn.outvars, results, strict=True)
        return [read(atom) for atom in jaxpr.outvars]

    def _record_one(self, eqn: JaxprEqn, inputs: list[_Value]) -> list[_Value]:
        name, params = eqn.primitive.name, eqn.params
        if name == "custom_jvp_call" and _function_name(eqn) == "exp_neg_sq":
            name = "exp_neg_sq"
        if name in _CALLS:
            return self.record(params.get("jaxpr") or params["call_jaxpr"], inputs)
        if name in _COPIES:
            return inputs
        if name not in _FUNCTIONS or _computes_with_integers(eqn):
            raise _Unsupported
        parameters = (params[_PARAMETERS[name]],) if name in _PARAMETERS else ()
        self.operations.append(_Operation(name, tuple(inputs), parameters))
        return [_Earlier(self._arguments + len(self.operations) - 1)]


def _number(constant: object, atom: Var | Literal) -> np.generic:
    aval = atom.aval
    if isinstance(constant, jax.core.Tracer) or not isinstance(aval, jax.core.ShapedArray):
        raise _Unsupported
    if aval.ndim or jnp.issubdtype(aval.dtype, jax.dtypes.extended):
        raise _Unsupported
    return np.asarray(constant, aval.dtype).flat[0]


def _function_name(call: JaxprEqn) -> str:
    return call.params["call_jaxpr"].jaxpr.debug_info.func_name


def _computes_with_integers(eqn: JaxprEqn) -> bool:
    """On integers a division rounds and a selection has many cases, unlike in `_FUNCTIONS`."""
    dtypes = (getattr(atom.aval, "dtype", None) for atom in eqn.invars)
    has_integers = any(jnp.issubdtype(dtype, jnp.integer) for dtype in dtypes if dtype is not None)
    return has_integers and eqn.primitive.name != "convert_element_type"
