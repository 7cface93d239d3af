"""Traces a kernel and prints it as a Triton function, one line an operation."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, Primitive

from jaxfused._kernels.call import Types
from jaxfused._kernels.tiles.machine import Kernel, Mask

# Triton code that jnp has no word for: a template for its operands, and its result's type if any.
_code_p = Primitive("jaxfused_triton_code")
_code_p.multiple_results = True
_code_p.def_abstract_eval(lambda *_, template, types: [jax.core.ShapedArray(*t) for t in types])

_OPERATORS = {
    "add": "+", "sub": "-", "mul": "*", "rem": "%", "and": "&", "or": "|", "xor": "^",
    "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=",
    "shift_left": "<<", "shift_right_arithmetic": ">>", "shift_right_logical": ">>",
}  # fmt: skip
_TEMPLATES = {
    **{name: f"{{0}} {operator} {{1}}" for name, operator in _OPERATORS.items()},
    **{
        name: f"libdevice.{name}({{0}})"
        for name in ("exp", "log", "log1p", "rsqrt", "sqrt", "tanh")
    },
    "abs": "tl.abs({0})",
    "bitcast_convert_type": "{0}.to({dtype}, bitcast=True)",
    "clamp": "tl.minimum(tl.maximum({1}, {0}), {2})",
    "convert_element_type": "{0}.to({dtype})",
    "cumsum": "tl.cumsum({0}, {axis})",
    "logistic": "1 / (1 + libdevice.exp(-{0}))",
    "max": "tl.maximum({0}, {1})",
    "min": "tl.minimum({0}, {1})",
    "neg": "-{0}",
    "not": "~{0}",
    "reshape": "tl.reshape({0}, {shape})",
    "select_n": "tl.where({0}, {2}, {1})",
    "stop_gradient": "{0}",
}


def _code(template: str, *operands: Any, type_: Any = None) -> Any:
    types = () if type_ is None else (type_,)
    return next(iter(_code_p.bind(*operands, template=template, types=types)), None)


def _access(function: str, name: str, operands: int, last_use: bool) -> str:
    """A template for a load or store, of the offsets and then `operands` more."""
    arguments = [f"{name}_ptr + {{0}}", *(f"{{{number + 1}}}" for number in range(operands))]
    arguments += ["eviction_policy='evict_first'"] if last_use else []
    return f"tl.{function}({', '.join(arguments)})"


class _TracedMachine:
    def __init__(self, arrays: Types) -> None:
        self.arrays = arrays

    def program(self) -> jax.Array:
        return _code("tl.program_id(0)", type_=((), np.dtype("int32")))

    def load(
        self, name: str, offsets: jax.Array, mask: Mask, fill: Any, last_use: bool = False
    ) -> jax.Array:
        dtype = self.arrays[name].dtype
        masking = () if mask is None else (mask, jnp.full((), fill, dtype))
        template = _access("load", name, len(masking), last_use) + ".to({dtype})"
        return _code(template, offsets, *masking, type_=(offsets.shape, dtype))

    def store(
        self, name: str, offsets: jax.Array, values: jax.Array, mask: Mask, last_use: bool = False
    ) -> None:
        operands = [values.astype(self.arrays[name].dtype), *([] if mask is None else [mask])]
        _code(_access("store", name, len(operands), last_use), offsets, *operands)

    def barrier(self) -> None:
        _code("tl.debug_barrier()")

    def instruction(self, name: str, x: jax.Array) -> jax.Array:
        template = (
            f"tl.inline_asm_elementwise('{name} $0, $1;', '=f,f', [{{0}}], {{dtype}}, True, 1)"
        )
        return _code(template, x, type_=(x.shape, x.dtype))


def triton_source(kernel: Kernel, operands: Types) -> str:
    """A function called `kernel.name`, of pointers to the operands and then the results."""
    arrays = {**operands, **kernel.results}
    traced = jax.make_jaxpr(lambda: kernel.body(_TracedMachine(arrays)))()
    printer = _Printer()
    printer.block(traced, [], indent=1)
    pointers = ", ".join(f"{name}_ptr" for name in arrays)
    return "\n".join([f"def {kernel.name}({pointers}):", *printer.lines, ""])


def _dtype(dtype: Any) -> str:
    return "tl.int1" if dtype == np.bool_ else f"tl.{dtype}"


def _constant(value: Any, aval: Any) -> str:
    number = np.asarray(value).item()
    text = repr(number) if math.isfinite(number) else f"float('{number}')"
    return f"tl.full({list(aval.shape)}, {text}, {_dtype(aval.dtype)})"


def _spread(axes: Sequence[int], rank: int) -> str:
    """A template that puts its operand's axes at `axes`, and broadcasts along the others."""
    index = ", ".join(":" if axis in axes else "None" for axis in range(rank))
    return f"tl.broadcast_to({{0}}{f'[{index}]' if axes else ''}, {{shape}})" if rank else "{0}"


def _template(eqn: Any) -> str:
    name, params = eqn.primitive.name, eqn.params
    if eqn.primitive is _code_p:
        return params["template"]
    result = eqn.outvars[0].aval
    if name == "div":
        return "{0} / {1}" if jnp.issubdtype(result.dtype, jnp.floating) else "{0} // {1}"
    if name.startswith("reduce_"):
        [axis] = params["axes"] if result.ndim else [None]
        return f"tl.{name.removeprefix('reduce_')}({{0}}, {axis})"
    if name == "reshape" and not eqn.invars[0].aval.ndim:
        return _spread((), result.ndim)
    if name == "integer_pow":
        return " * ".join(["{0}"] * params["y"])
    if name == "broadcast_in_dim":
        return _spread(params["broadcast_dimensions"], result.ndim)
    if name == "iota":
        steps = f"tl.arange(0, {result.shape[params['dimension']]}).to({{dtype}})"
        return _spread([params["dimension"]], result.ndim).replace("{0}", steps)
    return _TEMPLATES[name]


class _Printer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names = (f"v{number}" for number in itertools.count())

    def assign(self, expression: str, indent: int, name: str | None = None) -> str:
        name = name or next(self._names)
        self.lines.append(f"{'    ' * indent}{name} = {expression}")
        return name

    def block(self, jaxpr: Any, arguments: Sequence[str], indent: int) -> list[str]:
        """Print a closed jaxpr's operations, and return the names of its results."""
        constants = zip(jaxpr.jaxpr.constvars, jaxpr.consts, strict=True)
        names = {var: _constant(value, var.aval) for var, value in constants}
        names |= zip(jaxpr.jaxpr.invars, arguments, strict=True)

        def name_of(atom: Any) -> str:
            return _constant(atom.val, atom.aval) if isinstance(atom, Literal) else names[atom]

        for eqn in jaxpr.eqns:
            results = self._operation(eqn, [name_of(atom) for atom in eqn.invars], indent)
            names |= zip(eqn.outvars, results, strict=True)
        return [name_of(atom) for atom in jaxpr.jaxpr.outvars]

    def _operation(self, eqn: Any, operands: list[str], indent: int) -> list[str]:
        if eqn.primitive.name == "scan":
            return self._loop(eqn, operands, indent)
        if eqn.primitive.name == "cond":
            return self._branch(eqn, operands, indent)
        if called := eqn.params.get("jaxpr") or eqn.params.get("call_jaxpr"):
            return self.block(called, operands, indent)
        if not eqn.outvars:
            self.lines.append("    " * indent + _template(eqn).format(*operands))
            return []
        result = eqn.outvars[0].aval
        fields = eqn.params | {"dtype": _dtype(result.dtype), "shape": list(result.shape)}
        return [self.assign(_template(eqn).format(*operands, **fields), indent)]

    def _branch(self, eqn: Any, operands: list[str], indent: int) -> list[str]:
        """A `switch`: its operands are the branch's number and then the branches' arguments."""
        (index, *arguments), branches = operands, eqn.params["branches"]
        results = [next(self._names) for _ in eqn.outvars]
        for number, branch in enumerate(branches):
            test = f"{'el' if number else ''}if {index} == {number}"
            self.lines.append(f"{'    ' * indent}{test if number < len(branches) - 1 else 'else'}:")
            for name, value in zip(results, self.block(branch, arguments, indent + 1), strict=True):
                self.assign(value, indent + 1, name)
        return results

    def _loop(self, eqn: Any, operands: list[str], indent: int) -> list[str]:
        """A `fori_loop`: its operands are constants and then the carried values."""
        constants = operands[: len(operands) - len(eqn.outvars)]
        carried = [self.assign(value, indent) for value in operands[len(constants) :]]
        self.lines.append(
            f"{'    ' * indent}for {next(self._names)} in range({eqn.params['length']}):"
        )
        updated = self.block(eqn.params["jaxpr"], constants + carried, indent + 1)
        self.assign(", ".join(updated), indent + 1, name=", ".join(carried))
        return carried
