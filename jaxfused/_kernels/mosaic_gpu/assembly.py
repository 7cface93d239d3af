"""Inline PTX with named operands, for what Pallas has no word for."""

import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu.utils import dtype_to_ir_type, is_signed, memref_ptr
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

# JAX 0.12 takes every reference to be written unless told, and refuses a write to an operand.
_READ_ONLY: dict[str, Any] = {"write": False} if hasattr(plgpu.RefType, "write") else {}
_CONSTRAINTS = {"i1": "b", "i32": "r", "i64": "l", "f32": "f"}

# The assembler keeps arithmetic much in the order in which it is written, an operation at a time.
# So the fragments are narrow, or an epilogue's intermediate values would spill.
FRAGMENT_COLUMNS = 16
REGISTERS = FRAGMENT_COLUMNS // 2  # That a thread has of a fragment.


@dataclass(frozen=True)
class Memory:
    """An array in global or shared memory. As an operand, it stands for its address."""

    ref: jax.Ref
    is_shared: bool = False
    is_read_only: bool = False

    @property
    def type(self) -> plgpu.RefType:
        return plgpu.RefType(**_READ_ONLY) if self.is_read_only else plgpu.RefType()


Operand: TypeAlias = int | jax.Array | Memory | Sequence[jax.Array]


def scalar(dtype: DTypeLike) -> plgpu.ShapeDtypeStruct:
    """The type of a register. Each thread may hold another value in it, unknown to Pallas."""
    return plgpu.ShapeDtypeStruct((), jnp.dtype(dtype), plgpu.Layout.WG_SPLAT(()))


def fragment(dtype: DTypeLike) -> plgpu.ShapeDtypeStruct:
    """The type of 64 by 16 values, spread over a warpgroup as the tensor cores spread a result.

    Warp `w` has the 16 rows from `16 * w` on. Register `4 * j + 2 * h + e` of its lane `l` holds
    row `8 * h + l // 4` of those, and column `8 * j + 2 * (l % 4) + e`.
    """
    return plgpu.ShapeDtypeStruct((64, FRAGMENT_COLUMNS), jnp.dtype(dtype), plgpu.Layout.WGMMA)


def column_of(register: int) -> int:
    """The column that a fragment's register holds, counted from the thread's first column."""
    return 8 * (register // 4) + register % 2


def row_of(register: int) -> int:
    """Which of the thread's two rows a fragment's register holds."""
    return register // 2 % 2


def run(
    text: str, results: Sequence[plgpu.ShapeDtypeStruct] = (), /, **operands: Operand
) -> list[jax.Array]:
    """Run PTX in each thread, and return its `results`.

    In `text`, `$name` stands for an operand, and `$out` for the results. A Python int is written
    out as it is. A fragment or a sequence is a list of registers, in which `$name3` is the fourth.
    """
    return _inline(text, results, operands, has_effects=True)


def compute(
    text: str, results: Sequence[plgpu.ShapeDtypeStruct], /, **operands: Operand
) -> list[jax.Array]:
    """As `run`, for PTX that the compiler may move, merge or drop."""
    return _inline(text, results, operands, has_effects=False)


def _inline(
    text: str,
    results: Sequence[plgpu.ShapeDtypeStruct],
    operands: Mapping[str, Operand],
    has_effects: bool,
) -> list[jax.Array]:
    fields = {name: str(value) for name, value in operands.items() if isinstance(value, int)}
    parts: dict[str, Sequence[jax.Array | Memory]] = {}
    for name, value in operands.items():
        if not isinstance(value, int):
            parts[name] = value if isinstance(value, Sequence) else [value]
    flat = [part for own in parts.values() for part in own]

    def emit(_: mgpu.LaunchContext, lowered: Sequence[object]) -> list[mgpu.FragmentedArray]:
        outputs = [
            dtype_to_ir_type(result.dtype)
            for result in results
            for _ in range(_count(result.shape))
        ]
        numbers = {"out": range(len(outputs))}
        inputs: list[ir.Value] = []
        remaining = iter(lowered)
        for name, own in parts.items():
            first = len(outputs) + len(inputs)
            for part in own:
                inputs += _registers(part, next(remaining))
            numbers[name] = range(first, len(outputs) + len(inputs))
        for name, own_numbers in numbers.items():
            fields[name] = ", ".join(f"${number}" for number in own_numbers)
            fields.update({f"{name}{i}": f"${number}" for i, number in enumerate(own_numbers)})
        code = string.Template(text).substitute(fields)
        registers = iter(_assembled(code, outputs, inputs, has_effects))
        return [
            _from_registers([next(registers) for _ in range(_count(result.shape))], result)
            for result in results
        ]

    types = [part.type if isinstance(part, Memory) else _type_of(part).layout for part in flat]
    inlined = plgpu.inline_mgpu(arg_types=(types,), return_type=list(results))(emit)
    return inlined([part.ref if isinstance(part, Memory) else _laid_out(part) for part in flat])


def _assembled(
    code: str, outputs: Sequence[ir.Type], inputs: Sequence[ir.Value], has_effects: bool
) -> list[ir.Value]:
    constraints = ["=" + _CONSTRAINTS[str(output)] for output in outputs]
    constraints += [_CONSTRAINTS[str(value.type)] for value in inputs]
    if has_effects:
        constraints.append("~{memory}")
    result: ir.Type | None = llvm.StructType.get_literal(list(outputs))
    if len(outputs) < 2:
        result = outputs[0] if outputs else None
    operation = llvm.InlineAsmOp(
        result, list(inputs), f"{{ {code} }}", ",".join(constraints), has_side_effects=has_effects
    )
    if len(outputs) < 2:
        return list(operation.results)
    return [llvm.extractvalue(output, operation.result, [i]) for i, output in enumerate(outputs)]


def _count(shape: tuple[int, ...]) -> int:
    return REGISTERS if shape else 1


def _type_of(value: jax.Array) -> plgpu.ShapeDtypeStruct:
    return fragment(value.dtype) if value.shape else scalar(value.dtype)


def _laid_out(value: jax.Array) -> jax.Array:
    """A fragment of one constant has no layout yet."""
    return plgpu.layout_cast(value, plgpu.Layout.WGMMA) if value.shape else value


def _registers(part: jax.Array | Memory, lowered: object) -> list[ir.Value]:
    if isinstance(lowered, mgpu.FragmentedArray):
        if not lowered.shape:
            return [lowered.registers.item()]
        return [vector.extract(pair, [], [i]) for pair in lowered.registers.flat for i in (0, 1)]
    is_shared = isinstance(part, Memory) and part.is_shared
    return [
        llvm.ptrtoint(ir.IntegerType.get_signless(32 if is_shared else 64), memref_ptr(lowered))
    ]


def _from_registers(
    registers: Sequence[ir.Value], type_: plgpu.ShapeDtypeStruct
) -> mgpu.FragmentedArray:
    signed = is_signed(type_.dtype)
    if not type_.shape:
        return mgpu.FragmentedArray.splat(registers[0], (), is_signed=signed)
    pair, layout = ir.VectorType.get((2,), registers[0].type), mgpu.WGMMA_LAYOUT
    pairs = np.empty(layout.registers_shape(type_.shape), object)
    for number in range(pairs.size):
        pairs.flat[number] = vector.from_elements(
            pair, list(registers[2 * number : 2 * number + 2])
        )
    return mgpu.FragmentedArray(_registers=pairs, _layout=layout, _is_signed=signed)


def fragment_of(registers: Sequence[jax.Array]) -> jax.Array:
    """The fragment in which each thread has these registers."""
    type_ = fragment(registers[0].dtype)

    @plgpu.inline_mgpu(arg_types=([plgpu.Layout.WG_SPLAT(())] * REGISTERS,), return_type=type_)
    def emit(_: mgpu.LaunchContext, values: Sequence[mgpu.FragmentedArray]) -> mgpu.FragmentedArray:
        return _from_registers([value.registers.item() for value in values], type_)

    return emit(list(registers))
