"""Tensor cores truncate float32 factors to TF32, so the kernels round them first, as XLA does.

A CPU has no TF32, so these tests read the programs that a GPU would get.
"""

import functools
import re
from unittest import mock

import jax
import pytest

import jaxfused
from jaxfused._kernels import interpret
from jaxfused._kernels.triton.source import triton_source
from tests.matrices.calls import ragged
from tests.support import TRITON_BACKENDS, abstract_h100, readable

ROUNDING = "cvt.rna.tf32.f32"


@pytest.mark.all_cases
@pytest.mark.parametrize("backend", TRITON_BACKENDS)
@pytest.mark.parametrize(
    ("precision", "rounds"), [(None, True), ("TF32_TF32_F32", True), ("highest", False)]
)
def test_a_lowered_product_rounds_unless_it_is_exact(precision, rounds, backend):
    product = functools.partial(jaxfused.ragged_dot, precision=precision, implementation=backend)
    with abstract_h100():
        lowered = jax.jit(product).trace(**ragged()).lower(lowering_platforms=("cuda",))
    text = readable(lowered, pattern=rb"(?s).*")
    assert "jaxfused_" in text
    assert (ROUNDING in text) == rounds


def product_kernel():
    """Return the kernel of a float32 `ragged_dot`, and its operands' types."""
    jax.clear_caches()
    with mock.patch.object(interpret, "launch", wraps=interpret.launch) as launch:
        jax.jit(lambda a: jaxfused.ragged_dot(**a, implementation="interpret")).lower(ragged())
    kernel, operands = launch.call_args.args
    return kernel, {name: jax.ShapeDtypeStruct(a.shape, a.dtype) for name, a in operands.items()}


def test_the_printed_source_rounds_both_factors():
    source = triton_source(*product_kernel())
    [factors] = set(re.findall(r"tl\.dot\((\w+), (\w+),", source))
    for factor in factors:
        assert f"{factor} = tl.inline_asm_elementwise('{ROUNDING} " in source


def test_pallas_rounds_both_factors():
    pytest.importorskip("jax.experimental.pallas.triton")
    from jaxfused._kernels import pallas_triton

    kernel, operands = product_kernel()
    text = str(jax.make_jaxpr(functools.partial(pallas_triton.launch, kernel))(operands))
    assert text.count(ROUNDING) == 2 * text.count("dot_general") > 0
