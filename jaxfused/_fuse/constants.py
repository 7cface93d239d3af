"""Constant folding for arrays whose entries are all one known number."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax.core import AbstractValue, ShapedArray
from jax.extend.core import JaxprEqn
from jax.typing import ArrayLike

_KEEP_THE_NUMBER = {
    *("broadcast_in_dim", "convert_element_type", "copy", "pvary", "reshape", "squeeze"),
    *("stop_gradient", "transpose"),
}
_ARITHMETIC: dict[str, Callable[..., ArrayLike]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,  # The cast that follows truncates an integer's quotient, as `lax.div` does.
    "neg": np.negative,
    "pow": np.power,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "gt": np.greater,
    "lt": np.less,
    "select_n": lambda which, *cases: cases[int(which)],
}


def as_number(value: ArrayLike, aval: AbstractValue) -> float | None:
    """Round a scalar to the dtype of `aval`. Arrays, keys and complex numbers give None."""
    if np.ndim(value) or not isinstance(aval, ShapedArray):
        return None
    if not any(jnp.issubdtype(aval.dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_)):
        return None
    with np.errstate(all="ignore"):
        return float(np.asarray(value).astype(aval.dtype))


def folded(eqn: JaxprEqn, numbers: Sequence[float | None]) -> float | None:
    """Return the number that fills the result of `eqn`, if its operands' numbers tell it."""
    name = eqn.primitive.name
    known = [number for number in numbers if number is not None]
    if len(known) < len(numbers) or not (name in _KEEP_THE_NUMBER or name in _ARITHMETIC):
        return None
    with np.errstate(all="ignore"):
        result = known[0] if name in _KEEP_THE_NUMBER else _ARITHMETIC[name](*known)
    return as_number(result, eqn.outvars[0].aval)
