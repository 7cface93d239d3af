"""Input as people write it, and errors that name the argument and the fix."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfused
from tests.matrices.calls import CALLS, head, layer, ragged
from tests.support import assert_close, normal

HEAD_FAULTS = [
    (dict(kernel=normal((300, 24))), r"kernel has shape \(300, 24\).*Pass transpose_kernel=True"),
    (dict(transpose_kernel=True), r"kernel has shape \(24, 300\).*Pass transpose_kernel=False"),
    (dict(kernel=normal((25, 300))), r"kernel has shape \(25, 300\).*x of shape \(37, 24\)"),
    (dict(kernel=normal((24, 0))), "kernel.*at least one class"),
    (dict(bias=normal(24)), r"bias has shape \(24,\).*\(300,\)"),
    (dict(labels=np.zeros((37, 1), int)), r"labels has shape \(37, 1\).*\(37,\)"),
    (dict(labels=np.zeros(37)), "labels has dtype float"),
    (dict(softcap=0), "softcap is 0"),
    (dict(axis_name="model"), "axis_name is 'model'"),
]
PACKED = dict(gate=None, up=normal((5, 24, 80)), packed="halves")
LAYOUT_FAULTS = [
    (dict(transpose_up=True), r"up has shape \(5, 24, 40\).*x has.*transpose_up=False"),
    (dict(transpose_down=True), r"down has shape \(5, 40, 24\).*up has.*transpose_down=False"),
    (PACKED | dict(packed=None), r"down has shape.*up has shape \(5, 24, 80\).*packed='halves'"),
    (dict(gate=None, packed="halves"), r"down has shape.*\(5, 20, 24\), or leave packed out"),
    (PACKED | dict(up=normal((5, 24, 81))), r"up has shape \(5, 24, 81\).*packed.*even"),
    (PACKED | dict(up_bias=normal((5, 40))), r"up_bias has shape \(5, 40\).*\(5, 80\)"),
    (PACKED | dict(gate_bias=normal((5, 40))), "gate_bias is given, but packed is 'halves'"),
    (dict(packed="halves"), "gate is given, but packed is 'halves'.*gate=None"),
    (dict(packed=True), "packed is True.*'interleaved'"),
    (dict(gate=None, gate_bias=normal((5, 40))), "gate_bias is given, but gate is None"),
    (dict(down_bias=normal(24)), r"down_bias has shape \(24,\).*\(5, 24\)"),
    (dict(gating=jnp.add, activation=jax.nn.relu), "Both activation and gating"),
    (dict(gating=jnp.add, gate=None), "gating is given, but gate and packed are both None"),
    (dict(gating="swiglu"), "gating is 'swiglu'. Pass a function"),
    (dict(gating=lambda gate, up: (gate * up).sum(-1)), "gating turns.*elementwise"),
]
FAULTS = [
    *((name, *fault) for name in CALLS if name.startswith("linear") for fault in HEAD_FAULTS),
    ("linear_cross_entropy", dict(reduction="avg"), "reduction is 'avg'.*'mean'"),
    ("linear_cross_entropy", dict(weights=np.ones(300)), r"weights has shape \(300,\)"),
    ("linear_cross_entropy", dict(label_smoothing=2), "label_smoothing is 2"),
    ("linear_log_probs", dict(temperature=0), "temperature is 0"),
    ("ragged_dot", dict(rhs=normal((4, 40, 24))), r"lhs has shape \(70, 24\) and rhs has shape"),
    ("ragged_dot", dict(group_sizes=np.ones(5, int)), r"group_sizes has shape \(5,\) and rhs"),
    ("ragged_dot", dict(group_sizes=np.ones(4)), "group_sizes has dtype float"),
    ("ragged_dot", dict(group_offset=np.ones(2, int)), r"group_offset has shape \(2,\)"),
    ("ragged_dot", dict(precision="best"), "precision is 'best'"),
    ("dispatch", dict(x=normal((12, 4))), r"x has shape \(12, 4\), but plan has 39 pairs"),
    ("combine", dict(rows=normal((13, 4))), r"rows has shape \(13, 4\), but plan has 39"),
    ("combine", dict(weights=normal((13, 2))), r"weights has shape \(13, 2\), but plan has 39"),
    ("mixture_of_experts", dict(indices=np.ones((36, 2), int)), r"indices.*and x.*\(37, k\)"),
    ("mixture_of_experts", dict(weights=normal((37, 5))), r"weights.*and indices.*\(37, 2\)"),
    ("mixture_of_experts", dict(up=normal((5, 40, 24))), r"up.*and x.*\(experts, 24, hidden\)"),
    ("mixture_of_experts", dict(gate=normal((4, 24, 40))), r"gate.*and up.*\(5, 24, 40\)"),
    ("mixture_of_experts", dict(down=normal((5, 24, 40))), r"down.*and up.*\(5, 40, 24\)"),
    *(("mixture_of_experts", *fault) for fault in LAYOUT_FAULTS),
    ("mixture_of_experts", dict(activation="silu"), "activation is 'silu'. Pass a function"),
    ("mixture_of_experts", dict(activation=jax.nn.glu), "activation turns.*elementwise"),
]


@pytest.mark.parametrize("name", CALLS)
def test_faults(name):
    op, arguments = CALLS[name]
    for changes, message in (fault[1:] for fault in FAULTS if fault[0] == name):
        with pytest.raises((TypeError, ValueError), match=message):
            jax.eval_shape(lambda changes=changes: op(**arguments() | changes))


def test_a_routing_is_refused_as_a_plan():
    with pytest.raises(TypeError, match=r"plan is a Routing. Pass the result of dispatch_plan"):
        jaxfused.dispatch(normal((3, 4)), jaxfused.top_k_routing(normal((3, 4)), 2))


def test_numpy_defaults_and_integer_masks():
    tidy, mask = head(), np.arange(37) % 3
    untidy = {name: a.astype(f"{a.dtype.kind}8") for name, a in tidy.items()}
    assert jaxfused.linear_cross_entropy(**untidy, weights=mask) == jaxfused.linear_cross_entropy(
        **tidy, weights=jnp.float32(mask)
    )


def test_an_index_past_32_bits_is_padding():
    arguments = layer()
    wide = np.where(arguments["indices"] < 0, 2**32, arguments["indices"].astype(np.int64))
    assert_close(
        jaxfused.mixture_of_experts(**arguments | {"indices": wide}),
        jaxfused.mixture_of_experts(**arguments),
    )


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("float32", "HIGHEST"),
        (("default", jax.lax.Precision.HIGH), "HIGH"),
        (jax.lax.DotAlgorithmPreset.BF16_BF16_F32_X3, "HIGHEST"),
        ("F32_F32_F32", "HIGHEST"),
        ("TF32_TF32_F32", "DEFAULT"),
        (jax.lax.DotAlgorithmPreset.BF16_BF16_F32, "DEFAULT"),
        (jax.lax.DotAlgorithmPreset.F16_F16_F32, "DEFAULT"),
        (jax.lax.DotAlgorithm("bfloat16", "bfloat16", "float32"), "DEFAULT"),
        (jax.lax.DotAlgorithm("float32", "float32", "float32"), "HIGHEST"),
        (None, "HIGHEST"),  # conftest.py makes that the default.
    ],
)
def test_precisions(given, meant):
    fn = jax.jit(lambda a: jaxfused.ragged_dot(**a, precision=given, implementation="xla"))
    assert f"precision = [{meant}, {meant}]" in fn.lower(ragged()).as_text()
