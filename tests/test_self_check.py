"""`python -m jaxfused` passes, and notices each way in which an op can be wrong."""

import jax
import jax.numpy as jnp
import pytest

import jaxfused
from jaxfused import __main__ as self_check
from tests.dispatch.children import output_of, start_python
from tests.support import DEFAULT, ON_GPU, TRITON_BACKENDS, abstract_h100


def test_every_op_passes():
    (output,) = output_of(start_python("-W", "error", "-m", "jaxfused"))
    passed = {line.split()[0]: line for line in output.splitlines() if line.endswith(" ok")}
    ops = {name for name in jaxfused.__all__ if name.islower()} - {"explain", "fuse"}
    assert set(passed) == {"cross_entropy" if op.startswith("softmax_cross") else op for op in ops}
    assert (DEFAULT if ON_GPU else "xla") in passed["rms_norm"]
    assert output.splitlines()[1].startswith("No kernels: the kernels need an NVIDIA") != ON_GPU


def run_alone(name, monkeypatch):
    case = next(case for case in self_check.cases(1) if case.name == name)
    monkeypatch.setattr(self_check, "cases", lambda _: [case])
    return self_check.main()


def test_it_names_the_back_end_that_ran(kernel, monkeypatch, capsys):
    monkeypatch.setenv("JAXFUSED_IMPLEMENTATION", kernel)
    assert run_alone("softmax", monkeypatch) == 0
    assert f" {kernel} " in capsys.readouterr().out


@pytest.mark.parametrize("backend", TRITON_BACKENDS)
def test_every_case_lowers_for_an_h100(backend, monkeypatch):
    monkeypatch.setenv("JAXFUSED_IMPLEMENTATION", backend)
    for case in self_check.cases(4):
        cotangents = self_check.floats(jax.eval_shape(case.plain, *case.inputs))
        with abstract_h100():
            calls = jaxfused.explain(
                self_check.both_directions, case.fused, case.inputs, cotangents
            )
        directions = 0 if case.name == "routing_bitmatrix" else 2 if cotangents else 1
        assert len(calls) >= directions, case.name
        assert {call.implementation for call in calls} <= {backend}, case.name


def with_wrong_gradient(y):
    return y + (y - jax.lax.stop_gradient(y)) / 100


FAULTS = {
    "value": ("softmax", lambda y: y.at[-1].add(1e-5)),
    "gradient": ("softmax", with_wrong_gradient),
    "nan": ("rms_norm", lambda y: y.at[-1, -1].add(jnp.nan)),
    "index": ("top_k_routing", lambda y: y._replace(indices=y.indices.at[-1, -1].add(1))),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_op_fails(fault, monkeypatch, capsys):
    name, spoil = FAULTS[fault]
    op = getattr(jaxfused, name)
    monkeypatch.setattr(jaxfused, name, lambda *args, **options: spoil(op(*args, **options)))
    assert run_alone(name, monkeypatch) == 1
    assert f"Wrong: {name}." in capsys.readouterr().out
