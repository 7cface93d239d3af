"""The kernels' printed Triton source: against the oracles, and through Triton's compiler."""

import math
import re

import jax
import jax.numpy as jnp
import pytest

import jaxfused
from jaxfused._kernels import cards, interpret
from jaxfused._kernels.call import Call
from jaxfused._ops.experts.kernels import products as grouped
from tests.kernels.planning import (
    SMALL_CARD,
    checked_calls,
    modes_of,
    planned_calls,
    recorded_calls,
)
from tests.kernels.variants import VARIANTS
from tests.matrices import calls as matrices
from tests.ops.calls import CALLS
from tests.ops.harness import check, integers, is_float, program, split
from tests.support import normal

pytest.importorskip("triton", reason="needs Triton")
from tests.kernels import triton_interpreter

MANY = 2 * SMALL_CARD.multiprocessors + 3
ALIGNED = [int(3 * 1.2**power) * 8 | 8 for power in range(52)]
ODD = [width + 3 for width in ALIGNED]


@pytest.fixture
def printed(monkeypatch):
    """The name of an implementation, "interpret", that now runs the printed source."""
    launched, ran = set(), set()

    def launch(kernel, operands):
        launched.add(kernel.name)
        return triton_interpreter.launch(kernel, operands, lambda kernel: ran.add(kernel.name))

    monkeypatch.setattr(interpret, "launch", launch)
    yield "interpret"
    assert ran, "no printed source ran"
    assert ran == launched


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant(variant, printed):
    checked_calls(variant, printed, "float32", (2, 5, 37))


@pytest.mark.parametrize("name", CALLS)
def test_every_op_in_bfloat16(name, printed):
    checked_calls(name, printed, "bfloat16", (1, 3, 64))


def test_dispatch_plan(printed):
    indices = integers((343, 3), -5, 45)
    check(jaxfused.dispatch_plan, printed, through=lambda fn: fn, indices=indices, num_experts=37)


@pytest.mark.parametrize("name", matrices.CALLS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_ops_on_matrices(name, dtype, printed, exact_products):
    op, arguments = matrices.CALLS[name]
    check(op, printed, through=lambda fn: fn, **arguments(dtype=dtype))


# The modes that the forward and the backward call have between them, and where to look for them.
MODES = {
    "held several_rows": ("softmax", "float16", 23, ODD),
    "held realigned": ("softmax_where", "float16", MANY, ODD),
    "streamed": ("log_softmax", "float32", MANY, ODD),
    "split": ("softmax", "float32", 3, ODD),
    "split_by_warp finished_together": ("cross_entropy", "float16", MANY, ODD),
    "strided streamed": ("middle_softmax", "float32", 37, ODD),
    "sum_per_tile": ("rms_norm", "float32", 2, ODD),
    "sum_of_tiles keeps_weights": ("rms_norm", "bfloat16", 9, ALIGNED[20:]),
    "sum_of_tiles reloads": ("add_rms_norm", "float32", 23, ALIGNED),
    "banded": ("causal", "float32", MANY, ALIGNED),
    "banded held": ("window", "float32", 40, ALIGNED),
    "by_blocks": ("top_k", "bfloat16", 2, ODD),
}


@pytest.mark.parametrize("modes", MODES)
def test_modes(modes, printed):
    variant, dtype, rows, widths = MODES[modes]

    def has_modes(calls):
        return any(set(modes.split()) <= modes_of(call) for call in calls)

    sizes = [(width, rows) if variant.startswith("middle") else (rows, width) for width in widths]
    shapes = sorted(((2**power - 1, *s) for power in range(1, 8) for s in sizes), key=math.prod)
    shape = next((s for s in shapes if has_modes(planned_calls(variant, dtype, s))), None)
    assert shape, f"no shape gives {variant} the modes {modes}"
    assert has_modes(checked_calls(variant, printed, dtype, shape))


@pytest.mark.parametrize(
    ("variant", "shape"),
    [("causal_capped", (1, 600, 520)), ("cross_entropy", (1, 3, 9001))],
    ids=str,
)
def test_kernels_compile_for_an_h100(variant, shape, monkeypatch, tmp_path):
    """These modes need larger rows on a real card. The lowering tests compile all the ops."""
    compiled = []

    def launch(kernel, operands):
        compiled.append((kernel.name, triton_interpreter.ptx(kernel, operands, tmp_path)))
        return {name: jnp.zeros(r.size, r.dtype) for name, r in kernel.results.items()}

    monkeypatch.setattr(interpret, "launch", launch)
    op, arguments = VARIANTS[variant](normal(shape, "bfloat16"))
    arrays, options = split(arguments)
    outputs = jax.tree.leaves(jax.eval_shape(lambda arrays: op(**arrays, **options), arrays))
    both = program(op, lambda fn: fn, **options, implementation="interpret")
    with recorded_calls():
        both.lower(arrays, list(filter(is_float, outputs)))
    assert compiled
    for name, text in compiled:
        assert ".target sm_90" in text
        assert f".entry {name}" in text


def gathering_kernel(card, dtype, features):
    """The launch of the gradient of 8 experts' matrices, and its operands."""
    types = {
        "left": jax.ShapeDtypeStruct((2048, features), dtype),
        "right": jax.ShapeDtypeStruct((4096, 768), dtype),
        "edges": jax.ShapeDtypeStruct((9,), "int32"),
        "order": jax.ShapeDtypeStruct((4096,), "int32"),
    }
    out = jax.ShapeDtypeStruct((8, features, 768), dtype)
    options = {"precision": None, "transposed": False, "slots": 2}
    call, launched = Call("layer", grouped.GROUPED_OUTER, options, types, {"out": out}, card), []

    def launch(kernel, operands):
        launched.extend([kernel, operands])
        return {"out": jnp.zeros(out.size, dtype)}

    jax.eval_shape(lambda operands: call.run(operands, launch), types)
    return launched


@pytest.mark.parametrize(
    ("capability", "dtype", "features"),
    [(80, "bfloat16", 2046), (86, "float32", 2047), (90, "bfloat16", 2047), (90, "bfloat16", 2048)],
)
def test_the_stages_of_a_gathering_product_fit_the_card(capability, dtype, features, tmp_path):
    """It asks for more stages than would fit, and counts on Triton to spend some on the tokens."""
    card = cards.Card("any", capability, 108)
    kernel, operands = gathering_kernel(card, dtype, features)
    compiled = triton_interpreter.compiled(kernel, operands, tmp_path, capability)
    assert compiled.metadata.shared <= card.shared_bytes


def test_no_plain_load_stalls_a_gathering_product(tmp_path):
    kernel, operands = gathering_kernel(cards.H100, "bfloat16", 2048)
    program = triton_interpreter.compiled(kernel, operands, tmp_path).asm["ttgir"]
    [loop] = re.findall(r"(?s)scf\.for .*?scf\.yield", program)
    assert loop.count("async_copy_global_to_local") == 3  # The tokens and both factors.
    assert "tt.load" not in loop


def test_rows_that_triton_cannot_pipeline_get_no_stages_for_their_tokens():
    odd, even = (gathering_kernel(cards.H100, "bfloat16", n)[0].stages for n in (2047, 2046))
    assert odd < even
