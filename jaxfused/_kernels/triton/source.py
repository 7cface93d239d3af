"""Traces a kernel and prints it as a Triton function, one line an operation, or refuses to."""

import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Primitive, Var
from jax.typing import ArrayLike

from jaxfused._kernels.call import Types
from jaxfused._kernels.tiles.machine import Fill, Kernel, Mask, assembly, for_tensor_cores
from jaxfused._kernels.types import DType

# Triton code that jnp has no word for: a template for its operands, and its result's type if any.
_code_p = Primitive("jaxfused_triton_code")
_code_p.multiple_results = True
_code_p.def_abstract_eval(lambda *_, template, types: [jax.core.ShapedArray(*t) for t in types])

_OPERATORS = {
    "add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^", "shift_left": "<<",
    "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=",
}  # fmt: skip
_LIBDEVICE = ("erf", "exp", "exp2", "expm1", "log", "log1p", "rsqrt", "sqrt", "tanh")
# Triton lacks these below 32 bits, or widens the result. Unlike JAX's, its max and min drop NaN.
_WIDENED = {
    **{name: f"libdevice.{name}({{0}})" for name in _LIBDEVICE},
    "div": "{0} // {1}", "div float": "{0} / {1}", "logistic": "1 / (1 + libdevice.exp(-{0}))",
    "rem": "{0} % {1}", "rem float": "libdevice.fmod({0}, {1})",
    "max": "tl.maximum({0}, {1})", "min": "tl.minimum({0}, {1})",
    "clamp": "tl.minimum(tl.maximum({1}, {0}), {2})", "cumsum": "tl.cumsum({0}, {axis})",
    **{f"reduce_{name}": f"tl.{name}({{0}}, {{axis}})" for name in ("max", "min", "sum")},
}  # fmt: skip
_TEMPLATES = _WIDENED | {
    **{name: f"{{0}} {operator} {{1}}" for name, operator in _OPERATORS.items()},
    "abs": "tl.abs({0})", "not": "~{0}", "neg": "-{0}",  # Triton 3.6 negates 0.0 to 0.0.
    "convert_element_type": "{0}.to({dtype})", "select_n": "tl.where({0}, {2}, {1})",
    "reshape": "tl.reshape({0}, {shape})", "stack": "tl.join({0}, {1})", "unstack": "tl.split({0})",
    "shift_right_arithmetic": "({0}.to(tl.int{bits}) >> {1}.to(tl.int{bits})).to({dtype})",
    "shift_right_logical": "({0}.to(tl.uint{bits}) >> {1}.to(tl.uint{bits})).to({dtype})",
    "square": "{0} * {0}", "stop_gradient": "{0}", "transpose": "tl.permute({0}, {permutation})",
}  # fmt: skip
# Parameters that are printed, or that the result's type implies. Any other has to be off.
_UNDERSTOOD = {"axes", "axis", "broadcast_dimensions", "dimension", "y", "out_sharding", "sharding"}
_UNDERSTOOD |= {"dtype", "new_dtype", "new_sizes", "permutation", "shape", "weak_type"}


def _code(template: str, *operands: jax.Array, type_: tuple[tuple[int, ...], DType]) -> jax.Array:
    """Trace Triton code that has a result, whose shape and dtype are `type_`."""
    [result] = _code_p.bind(*operands, template=template, types=(type_,))
    return result


def _statement(template: str, *operands: jax.Array) -> None:
    """Trace Triton code that has no result."""
    _code_p.bind(*operands, template=template, types=())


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
        self, name: str, offsets: jax.Array, mask: Mask, fill: Fill, last_use: bool = False
    ) -> jax.Array:
        dtype = self.arrays[name].dtype
        masking = () if mask is None else (mask, jnp.full((), fill, dtype))
        template = _access("load", name, len(masking), last_use) + f".to({_dtype(dtype)})"
        return _code(template, offsets, *masking, type_=(offsets.shape, dtype))

    def store(
        self, name: str, offsets: jax.Array, values: jax.Array, mask: Mask, last_use: bool = False
    ) -> None:
        operands = [values.astype(self.arrays[name].dtype), *([] if mask is None else [mask])]
        _statement(_access("store", name, len(operands), last_use), offsets, *operands)

    def barrier(self) -> None:
        _statement("tl.debug_barrier()")

    def instruction(self, name: str, *operands: jax.Array) -> jax.Array:
        text, constraints = assembly(name, len(operands))
        listed = ", ".join(f"{{{number}}}" for number in range(len(operands)))
        call = (
            f"tl.inline_asm_elementwise('{text}', '{constraints}', [{listed}], tl.float32, True, 1)"
        )
        return _code(call, *operands, type_=(operands[0].shape, operands[0].dtype))

    def dot(self, a: jax.Array, b: jax.Array, total: jax.Array, exact: bool) -> jax.Array:
        a, b = (for_tensor_cores(self, factor, exact) for factor in (a, b))
        call = f"tl.dot({{0}}, {{1}}, {{2}}, input_precision='{'ieee' if exact else 'tf32'}')"
        return _code(call, a, b, total, type_=(total.shape, total.dtype))


def triton_source(kernel: Kernel, operands: Types, one_pointer: bool = False) -> str:
    """A function called `kernel.name`, of pointers to the operands and then the results.

    With `one_pointer`, the first operand's serves for the first result too.
    """
    arrays = {**operands, **kernel.results}
    # Under a user's mesh, jnp would reshard one program's values to it.
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        traced = jax.make_jaxpr(lambda: kernel.body(_TracedMachine(arrays)))()
    printer = _Printer()
    pointers = [f"{name}_ptr" for name in arrays]
    if one_pointer:
        printer.emit(pointers[0], 1, [pointers.pop(len(operands))])
    printer.block(traced, [], indent=1)
    return "\n".join([f"def {kernel.name}({', '.join(pointers)}):", *printer.lines, ""])


def _require(printable: object, primitive: str, what: str) -> None:
    if not printable:
        raise NotImplementedError(f"Cannot print {primitive} with {what} as Triton source.")


def _aval(atom: Var | Literal) -> jax.core.ShapedArray:
    assert isinstance(atom.aval, jax.core.ShapedArray)  # A kernel's values are all arrays.
    return atom.aval


def _dtype(dtype: DType) -> str:
    known = dtype.name.rstrip("123468") in ("bool", "int", "uint", "float", "bfloat")
    _require(known, "a value", f"dtype {dtype}")
    return "tl.int1" if dtype == np.bool_ else f"tl.{dtype}"


def _constant(value: ArrayLike, aval: jax.core.ShapedArray) -> str:
    _require(aval.size == 1, "a constant", f"shape {aval.shape}")
    number = np.asarray(value).item()
    text = repr(number) if math.isfinite(number) else f"float('{number}')"
    _require(text != "-0.0", "a constant", "value -0.0")  # Triton 3.6 drops the sign.
    return f"tl.full({list(aval.shape)}, {text}, {_dtype(aval.dtype)})"


def _spread(axes: Sequence[int], rank: int) -> str:
    """A template that puts its operand's axes at `axes`, and broadcasts along the others."""
    _require(list(axes) == sorted(axes), "broadcast_in_dim", f"broadcast_dimensions={axes}")
    index = ", ".join(":" if axis in axes else "None" for axis in range(rank))
    return f"tl.broadcast_to({{0}}{f'[{index}]' if axes else ''}, {{shape}})" if rank else "{0}"


def _bitcast(old: int, new: int) -> str:
    """A bitcast's template. The halves of 32 bits lie along the last axis, the low one first."""
    _require(old == new or {old, new} == {16, 32}, "a bitcast", f"{old} bits to {new}")
    raw = f"{{0}}.to(tl.uint{old}, bitcast=True)"
    halves = f"tl.join({raw}, {raw} >> 16).to(tl.uint16)"
    whole = "({0}[0] | {0}[1] << 16)".format(f"tl.split({raw}.to(tl.uint32))")
    return ("{0}" if old == new else halves if old > new else whole) + ".to({dtype}, bitcast=True)"


def _expression(eqn: JaxprEqn, operands: list[str]) -> str:
    """The Triton expression for one equation, whose operands have these names."""
    name, params, result = eqn.primitive.name, dict(eqn.params), _aval(eqn.outvars[0])
    first = _aval(eqn.invars[0]) if eqn.invars else result
    bits = 8 * result.dtype.itemsize
    kind = "float" if jnp.issubdtype(result.dtype, jnp.floating) else "int"
    template = _TEMPLATES.get(f"{name} {kind}") or _TEMPLATES.get(name, "")
    if name == "select_n":
        _require(first.dtype == bool and len(operands) == 3, name, "other than a bool and 2 cases")
    elif name in ("stack", "unstack"):
        pairs = result if name == "stack" else first
        _require(pairs.shape[params["axis"] :] == (2,), name, "other than a last axis of 2")
    elif name.startswith("reduce_") and template:
        _require(len(params["axes"]) == 1 or not result.ndim, name, f"axes={params['axes']}")
        [params["axis"]] = params["axes"] if result.ndim else [None]
    elif name == "bitcast_convert_type":
        template = _bitcast(8 * first.dtype.itemsize, bits)
    elif name == "integer_pow":
        template = " * ".join(["{0}"] * params["y"])  # Empty, and so refused, below 1.
    elif name == "iota":
        steps = f"tl.arange(0, {result.shape[params['dimension']]}).to({{dtype}})"
        template = _spread([params["dimension"]], result.ndim).replace("{0}", steps)
    elif name == "broadcast_in_dim" or (name == "reshape" and not first.ndim):
        template = _spread(params.get("broadcast_dimensions", ()), result.ndim)
    _require(template, name, f"parameters {params}")
    _require(result.size.bit_count() == 1, name, f"shape {result.shape}")
    for parameter in params.keys() - _UNDERSTOOD:
        _require(params[parameter] in (None, False), name, f"{parameter}={params[parameter]}")
    if name in _WIDENED and bits < 32:
        operands = [f"{operand}.to(tl.{kind}32)" for operand in operands]
        template = f"({template}).to({{dtype}})"
    fields = params | {"dtype": _dtype(result.dtype), "shape": list(result.shape), "bits": bits}
    return template.format(*operands, **fields)


def _counts_up(loop: JaxprEqn) -> bool:
    """Whether a `while` is a `fori_loop`, which carries its counter and its end first."""
    test, body = loop.params["cond_jaxpr"].jaxpr, loop.params["body_jaxpr"].jaxpr
    carried = body.invars[loop.params["body_nconsts"] :]
    if [eqn.primitive.name for eqn in (*test.eqns, *body.eqns[:1])] != ["lt", "add"]:
        return False
    (compared,), (counter, step) = test.eqns, body.eqns[0].invars
    return (
        not loop.params["cond_nconsts"]
        and (compared.invars, compared.outvars) == (test.invars[:2], test.outvars)
        and (counter, getattr(step, "val", None)) == (carried[0], 1)
        and body.outvars[:2] == [*body.eqns[0].outvars, carried[1]]
    )


class _Printer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names = (f"v{number}" for number in itertools.count())

    def emit(self, code: str, indent: int, names: Sequence[str] = ()) -> list[str]:
        targets = f"{', '.join(names)} = " if names else ""
        self.lines.append("    " * indent + targets + (code or "pass"))
        return list(names)

    def block(self, jaxpr: ClosedJaxpr, arguments: Sequence[str], indent: int) -> list[str]:
        """Print a closed jaxpr's operations, and return the names of its results."""
        constants = zip(jaxpr.jaxpr.constvars, jaxpr.consts, strict=True)
        names = {var: _constant(value, _aval(var)) for var, value in constants}
        names |= zip(jaxpr.jaxpr.invars, arguments, strict=True)

        def name_of(atom: Var | Literal) -> str:
            return _constant(atom.val, _aval(atom)) if isinstance(atom, Literal) else names[atom]

        for eqn in jaxpr.eqns:
            results = self._operation(eqn, [name_of(atom) for atom in eqn.invars], indent)
            names |= zip(eqn.outvars, results, strict=True)
        return [name_of(atom) for atom in jaxpr.jaxpr.outvars]

    def _operation(self, eqn: JaxprEqn, operands: list[str], indent: int) -> list[str]:
        results, params = [next(self._names) for _ in eqn.outvars], eqn.params
        if eqn.primitive.name == "scan":
            return self._loop(eqn, operands, results, indent)
        if eqn.primitive.name == "while":
            return self._while(eqn, operands, results, indent)
        if eqn.primitive.name == "cond":
            return self._branch(eqn, operands, results, indent)
        if eqn.primitive.name in ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call"):
            return self.block(params.get("jaxpr") or params["call_jaxpr"], operands, indent)
        if eqn.primitive is _code_p:
            return self.emit(params["template"].format(*operands), indent, results)
        _require(results, eqn.primitive.name, "no result")
        return self.emit(_expression(eqn, operands), indent, results)

    def _branch(
        self, eqn: JaxprEqn, operands: list[str], results: list[str], indent: int
    ) -> list[str]:
        """Print a `switch`, whose operands are the branch's number and then its arguments."""
        (index, *arguments), branches = operands, eqn.params["branches"]
        for number, branch in enumerate(branches):
            test = f"{'el' if number else ''}if {index} == {number}"
            self.emit(f"{test}:" if number < len(branches) - 1 else "else:", indent)
            self.emit(", ".join(self.block(branch, arguments, indent + 1)), indent + 1, results)
        return results

    def _loop(
        self, eqn: JaxprEqn, operands: list[str], carried: list[str], indent: int
    ) -> list[str]:
        """Print a `scan` that stands for a `fori_loop`.

        Its operands are constants and then the carried values.
        """
        body, constants = eqn.params["jaxpr"], operands[: len(operands) - len(carried)]
        shapes = [aval.shape for aval in (*body.in_avals, *body.out_avals)]
        atoms: list[Var | Literal] = [*eqn.invars, *eqn.outvars]
        _require(shapes == [_aval(atom).shape for atom in atoms], "scan", "xs or ys")
        self.emit(", ".join(operands[len(constants) :]), indent, carried)
        self.emit(f"for {next(self._names)} in range({eqn.params['length']}):", indent)
        updated = self.block(body, constants + carried, indent + 1)
        return self.emit(", ".join(updated), indent + 1, carried)

    def _while(
        self, eqn: JaxprEqn, operands: list[str], carried: list[str], indent: int
    ) -> list[str]:
        """Print a `while`.

        Its operands are the condition's constants, the body's, and the carried values.
        """
        test, body, goes_on = eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"], next(self._names)
        first, last = eqn.params["cond_nconsts"], len(operands) - len(carried)

        if _counts_up(eqn):  # Triton pipelines the loads of a `for` alone.
            counter, end = carried[:2]
            self.emit(", ".join(operands[last:]), indent, carried)
            step = next(self._names)
            self.emit(f"for {step} in range({counter}, {end}):", indent)
            updated = self.block(body, [*operands[first:last], step, *carried[1:]], indent + 1)
            self.emit(", ".join(updated), indent + 1, carried)
            return carried

        def carry(values: list[str], indent: int) -> None:
            self.emit(", ".join(values), indent, carried)
            self.emit(self.block(test, operands[:first] + carried, indent)[0], indent, [goes_on])

        carry(operands[last:], indent)
        self.emit(f"while {goes_on}:", indent)
        carry(self.block(body, operands[first:last] + carried, indent + 1), indent + 1)
        return carried
