"""A name that was released is kept for good, so any change here must be deliberate."""

import inspect
import pathlib

import pytest

import jaxfused

NORM_OPTIONS = "*, axis=-1, epsilon=1e-06, scale_offset=0.0, dtype=None, implementation=None"
SIGNATURES = {
    "softmax": "x, axis=-1, where=None, *, approximate=False, implementation=None",
    "log_softmax": "x, axis=-1, where=None, *, approximate=False, implementation=None",
    "masked_softmax": (
        "x, mask=None, *, bias=None, scale=1.0, softcap=None, is_causal=False, "
        "local_window_size=None, sinks=None, dtype=None, implementation=None"
    ),
    "rms_norm": f"x, scale=None, {NORM_OPTIONS}",
    "add_rms_norm": f"x, residual, scale=None, {NORM_OPTIONS}",
    "top_k": "x, k, *, axis=-1, implementation=None",
    "top_k_routing": (
        "logits, k, *, score='softmax', renormalize=True, selection_bias=None, num_groups=1, "
        "top_groups=None, scale=1.0, indices=None, token_mask=None, implementation=None"
    ),
    "Routing": "weights, indices",
    "routing_bitmatrix": "indices, num_experts",
    "dispatch_plan": "indices, num_experts, *, implementation=None",
    "DispatchPlan": "group_sizes, order, inverse_order",
    "softmax_cross_entropy_with_integer_labels": (
        "logits, labels, axis=-1, where=None, *, ignore_index=None, label_smoothing=0.0, "
        "z_loss=0.0, softcap=None, implementation=None"
    ),
    "explain": "fn, /, *args, **kwargs",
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
