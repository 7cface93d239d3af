"""A name that was released is kept for good, so any change here must be deliberate."""

import inspect
import pathlib

import jax
import pytest

import jaxfused
from tests.ops.calls import RECORDS

SIGNATURES = {
    **{record.function.__name__: record.signature for record in RECORDS.values()},
    "Routing": "weights, indices",
    "routing_bitmatrix": "indices, num_experts",
    "dispatch_plan": "indices, num_experts, *, implementation=None",
    "DispatchPlan": "group_sizes, order, inverse_order",
    "LogProbs": "log_prob, entropy, logsumexp",
    "sample": "key, logits, *, temperature=1.0, top_k=None, top_p=None, min_p=None, "
    "return_log_prob=False, axis_name=None, implementation=None",
    "linear_cross_entropy": "x, kernel, labels, *, bias=None, transpose_kernel=False, "
    "weights=None, reduction='mean', ignore_index=None, label_smoothing=0.0, z_loss=0.0, "
    "softcap=None, axis_name=None, implementation=None",
    "linear_log_probs": "x, kernel, labels, *, bias=None, transpose_kernel=False, "
    "temperature=1.0, softcap=None, ignore_index=None, axis_name=None, implementation=None",
    "linear_distillation_loss": "x, kernel, teacher_x, teacher_kernel, *, bias=None, "
    "teacher_bias=None, transpose_kernel=False, transpose_teacher_kernel=False, softcap=None, "
    "teacher_softcap=None, beta=0.0, temperature=1.0, weights=None, reduction='mean', "
    "axis_name=None, implementation=None",
    "ragged_dot": "lhs, rhs, group_sizes, precision=None, preferred_element_type=None, "
    "group_offset=None, out_sharding=None, *, implementation=None",
    "dispatch": "x, plan, *, implementation=None",
    "combine": "rows, weights, plan, *, implementation=None",
    "mixture_of_experts": "x, weights, indices, gate, up, down, *, "
    f"activation={jax.nn.silu!r}, gating=None, packed=None, transpose_up=False, "
    "transpose_down=False, gate_bias=None, up_bias=None, down_bias=None, axis_name=None, "
    "implementation=None",
    "explain": "fn, /, *args, **kwargs",
    "fuse": "fn, /",
}


def test_exported_names():
    assert sorted(jaxfused.__all__) == sorted(SIGNATURES)


def test_nothing_else_looks_public():
    public = {
        name
        for name, value in vars(jaxfused).items()
        if not name.startswith("_") and not inspect.ismodule(value)
    }
    assert public == set(SIGNATURES)


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    parameters = inspect.signature(getattr(jaxfused, name)).parameters.values()
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    assert str(bare) == f"({SIGNATURES[name]})"


def test_the_package_is_marked_as_typed():
    assert (pathlib.Path(jaxfused.__file__).parent / "py.typed").is_file()
