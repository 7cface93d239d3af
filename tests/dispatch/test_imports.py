"""What importing the package costs, and what is left when JAX drops Pallas's Triton lowering."""

import json

import pytest

from tests.dispatch.children import output_of, start_python
from tests.dispatch.ops import OPS, TYPICAL
from tests.support import HAS_PALLAS_TRITON, TRITON_BACKENDS

PALLAS_TRITON = "jax.experimental.pallas.triton"
HEAVY = {"flax", "haiku", "optax", "torch", "triton", "jax_triton", "jax.experimental.pallas"}

# Pallas and JAX warn once in a process about some things, so only a fresh one shows them all.
LOWER_EVERYTHING = """
import jax
import jaxfused
from tests.dispatch.ops import OPS, TYPICAL
from tests.dispatch.programs import fused_program, launches, lower_for_h100
from tests.support import stand_in_for_jax_triton

stand_in_for_jax_triton()
for op in (op for op in OPS if op.id in TYPICAL):
    assert launches(lower_for_h100(fused_program(op, None), *op.inputs()))
    jax.jit(fused_program(op, None)).lower(*op.inputs())

wide = jax.ShapeDtypeStruct((256, 131072), "bfloat16")
assert launches(lower_for_h100(jax.grad(lambda x: jaxfused.log_softmax(x)[0, 0]), wide))
"""


def choices_without(*modules):
    (output,) = output_of(start_python("-m", "tests.dispatch.without_modules", *modules))
    choices, warned = json.loads(output.splitlines()[-1])
    assert [name for name, _, _ in choices] == [
        name for op in OPS if op.id in TYPICAL for name in op.directions
    ]
    return choices, warned


def test_import_starts_no_device_and_loads_no_framework_or_kernel_language():
    # With no such platform, anything that asks for a device raises.
    script = "import sys, jaxfused; print(*sys.modules)"
    (output,) = output_of(start_python("-W", "error", "-c", script, JAX_PLATFORMS="missing"))
    modules = set(output.split())
    assert "jaxfused" in modules
    assert not modules & HEAVY


@pytest.mark.internals
def test_no_warning_in_a_fresh_process():
    output_of(start_python("-W", "error", "-c", LOWER_EVERYTHING, JAX_PLATFORMS="cpu"))


def test_xla_takes_over_without_pallas_triton_and_jax_triton():
    choices, warned = choices_without(PALLAS_TRITON, "jax_triton")
    for _, implementation, reason in choices:
        assert implementation == "xla"
        assert "jaxfused[triton]" in reason
    assert len(warned) == 1
    assert "install jaxfused[cuda13]" in warned[0]


@pytest.mark.internals
@pytest.mark.skipif(not HAS_PALLAS_TRITON, reason="needs Pallas-Triton")
def test_pallas_triton_needs_no_triton_package():
    """This is what the `cuda12-pallas` extra installs."""
    choices, warned = choices_without("triton", "jax_triton")
    assert {implementation for _, implementation, _ in choices} == {"pallas_triton"}
    assert not warned


@pytest.mark.skipif("triton" not in TRITON_BACKENDS, reason="needs jax-triton")
def test_jax_triton_takes_over_without_pallas_triton():
    choices, warned = choices_without(PALLAS_TRITON)
    assert {implementation for _, implementation, _ in choices} == {"triton"}
    assert not warned
