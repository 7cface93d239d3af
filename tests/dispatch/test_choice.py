"""Which back end takes a call: by name, by the environment, and by the device."""

import warnings

import jax
import numpy as np
import pytest

import jaxfused
from jaxfused._dispatch import compat
from jaxfused._dispatch.backends import BACKENDS
from jaxfused._kernels import cards
from tests.dispatch.ops import FUNCTIONS, for_each, for_typical
from tests.dispatch.programs import (
    abstract_device,
    both_directions_on,
    fused_program,
    launches,
    lower_for,
    lower_for_h100,
    ran,
)
from tests.support import (
    DEFAULT,
    TRITON_BACKENDS,
    abstract_h100,
    needs_jax_for_clusters,
    normal,
    readable,
)

X = normal((4, 24))
WIDE = jax.ShapeDtypeStruct((256, 131072), np.float32)
GPU_BACKENDS = [name for name in BACKENDS if name != "interpret"]

each_device_without_kernels = pytest.mark.parametrize(
    ("kind", "platform", "cause"),
    [
        ("Tesla T4", "cuda", "Tesla T4"),
        ("NVIDIA Imaginary 9000", "cuda", "unknown"),
        ("AMD Instinct MI300X", "rocm", "NVIDIA"),
        ("TPU v5 lite", "tpu", "NVIDIA"),
    ],
    ids=["older_card", "unknown_card", "rocm", "tpu"],
)


def softmax_on(implementation, **options):
    return lambda x: jaxfused.softmax(x, implementation=implementation, **options)


@for_each(FUNCTIONS)
def test_the_environment_sets_the_default(op, monkeypatch):
    monkeypatch.setenv("JAXFUSED_IMPLEMENTATION", "xla")
    with abstract_h100():
        records = jaxfused.explain(fused_program(op, None), *op.inputs())
    assert ran(records) == both_directions_on(op, "xla")


def test_the_keyword_overrides_the_environment(monkeypatch):
    monkeypatch.setenv("JAXFUSED_IMPLEMENTATION", "interpret")
    assert ran(jaxfused.explain(softmax_on("xla"), X)) == [("softmax", "xla")]


def test_the_environment_is_read_at_every_trace_and_empty_means_unset(monkeypatch):
    for value, chosen in [("xla", "xla"), ("interpret", "interpret"), ("", DEFAULT)]:
        monkeypatch.setenv("JAXFUSED_IMPLEMENTATION", value)
        with abstract_h100():
            assert ran(jaxfused.explain(jaxfused.softmax, X)) == [("softmax", chosen)]


@for_each(FUNCTIONS)
def test_an_unknown_name_lists_the_known_ones(op):
    with pytest.raises(ValueError, match="cudnn") as error:
        op.call("cudnn")(*op.inputs())
    assert all(name in str(error.value) for name in ["xla", *BACKENDS])


def test_an_unknown_name_in_the_environment_names_the_variable(monkeypatch):
    monkeypatch.setenv("JAXFUSED_IMPLEMENTATION", "cudnn")
    with pytest.raises(ValueError, match="JAXFUSED_IMPLEMENTATION"):
        jaxfused.softmax(X)


def test_an_unreadable_partition_switch_names_the_variable(monkeypatch):
    monkeypatch.setenv("JAXFUSED_PARTITION", "maybe")
    with pytest.raises(ValueError, match="JAXFUSED_PARTITION"):
        jaxfused.softmax(X)


@pytest.mark.parametrize("name", GPU_BACKENDS)
def test_a_named_gpu_back_end_refuses_the_cpu(name):
    with pytest.raises(ValueError, match=rf"{name}.*NVIDIA GPU"):
        lower_for("cpu", softmax_on(name), WIDE)


@pytest.mark.parametrize(
    ("name", "x", "options", "cause"),
    [
        (DEFAULT, X.astype(np.float64), {}, "float64"),
        ("interpret", X.astype(np.float64), {}, "float64"),
        (DEFAULT, normal((3, 4, 5)), {"axis": (0, 2)}, "axes"),
        ("mosaic_gpu", X, {}, ""),
        pytest.param(
            "mosaic_gpu",
            WIDE,
            {"where": np.ones((WIDE.shape[0], 1), bool)},
            "every column",
            marks=needs_jax_for_clusters,
        ),
    ],
    ids=["float64", "interpreted_float64", "scattered_axes", "narrow_rows", "where"],
)
def test_a_named_back_end_raises_instead_of_falling_back(name, x, options, cause):
    with jax.enable_x64(), pytest.raises(ValueError, match=rf"(?s){name}.*{cause}"):
        lower_for_h100(softmax_on(name, **options), x)


@each_device_without_kernels
@for_typical(FUNCTIONS)
def test_other_devices_get_xla_and_a_reason(op, kind, platform, cause):
    with abstract_device(kind, platform):
        records = jaxfused.explain(fused_program(op, None), *op.inputs())
    assert ran(records) == both_directions_on(op, "xla")
    assert all(cause in record.reason for record in records)


@each_device_without_kernels
def test_other_devices_get_no_kernel_for_wide_rows_and_refuse_a_named_one(kind, platform, cause):
    with abstract_device(kind, platform):
        assert not launches(lower_for(platform, softmax_on(None), WIDE))
        with pytest.raises(ValueError, match=cause):
            lower_for(platform, softmax_on(DEFAULT), X)


def test_a_version_number_alone_turns_nothing_off(monkeypatch):
    with abstract_h100():
        before = [ran(jaxfused.explain(softmax_on(None), x)) for x in (X, WIDE)]
        monkeypatch.setattr(jax, "__version_info__", (9, 0, 0))
        assert ran(jaxfused.explain(softmax_on(None), X)) == before[0] == [("softmax", DEFAULT)]
        if before[1] == [("softmax", "mosaic_gpu")]:
            assert ran(jaxfused.explain(softmax_on(None), WIDE)) == before[1]


@pytest.mark.internals
@pytest.mark.all_cases
@pytest.mark.parametrize(
    ("op", "shape", "prefers_pallas"),
    [
        (jaxfused.softmax, (4096, 77), True),
        (jaxfused.softmax, (4096, 80), False),
        (jaxfused.softmax, (4096, 4097), False),
        (lambda x: jaxfused.log_softmax(x, axis=1), (8, 512, 256), True),
        (lambda x: jaxfused.top_k(x, 8), (8, 32_000), True),
        (lambda x: jaxfused.top_k_routing(x, 8), (4096, 256), True),
        (lambda x: jaxfused.sample(jax.random.key(0), x), (8, 32_000), True),
        (jaxfused.rms_norm, (4096, 77), False),
        (jaxfused.rms_norm, (32, 4096), True),
    ],
)
def test_pallas_comes_first_where_it_runs_faster(op, shape, prefers_pallas):
    with abstract_h100():
        [record] = jaxfused.explain(op, jax.ShapeDtypeStruct(shape, "bfloat16"))
    assert record.implementation == TRITON_BACKENDS[-1 if prefers_pallas else 0]


def cross_entropy(x):
    return jaxfused.softmax_cross_entropy_with_integer_labels(x, np.zeros(len(x), np.int32))


@pytest.mark.all_cases
@pytest.mark.parametrize(
    ("op", "width", "prefers_pallas"),
    [
        (cross_entropy, 1001, True),
        (cross_entropy, 1000, False),
        (lambda x: jaxfused.masked_softmax(x, softcap=5.0), 256, True),
        (jaxfused.masked_softmax, 256, False),
    ],
)
def test_a_backward_pass_alone_may_prefer_pallas(op, width, prefers_pallas):
    x = jax.ShapeDtypeStruct((256, width), "float32")
    with abstract_h100():
        forward, backward = jaxfused.explain(jax.value_and_grad(lambda x: op(x).sum()), x)
    assert forward.implementation == DEFAULT
    assert backward.implementation == TRITON_BACKENDS[-1 if prefers_pallas else 0]


@needs_jax_for_clusters
@pytest.mark.parametrize("op", [jaxfused.softmax, jaxfused.log_softmax, jaxfused.rms_norm])
@pytest.mark.parametrize(
    ("shape", "chosen"),
    [
        ((1024, 32_000), "mosaic_gpu"),
        ((1024, 262_144), "mosaic_gpu"),
        ((8, 151_936), DEFAULT),
        ((1024, 50_257), "mosaic_gpu"),
        ((1024, 8192), DEFAULT),
    ],
    ids=str,
)
def test_clusters_take_many_wide_rows(op, shape, chosen):
    def both_directions(x):
        y, pullback = jax.vjp(op, x)
        return y, pullback(y)

    with abstract_h100():
        records = jaxfused.explain(both_directions, jax.ShapeDtypeStruct(shape, "bfloat16"))
    assert [record.implementation for record in records] == [chosen, chosen]


@needs_jax_for_clusters
def test_a_smaller_hopper_card_gets_no_cluster_that_it_may_have_no_room_for(monkeypatch):
    widest = jax.ShapeDtypeStruct((256, 2**19), np.float32)
    for multiprocessors, chosen in [(114, "mosaic_gpu"), (60, DEFAULT)]:
        card = cards.present("NVIDIA H100", 90, multiprocessors)
        monkeypatch.setattr(compat, "target_card", lambda ctx, card=card: card)
        with abstract_h100():
            assert ran(jaxfused.explain(softmax_on(None), widest)) == [("softmax", chosen)]


def test_a_card_without_clusters_streams_wide_rows():
    with abstract_device("NVIDIA A100-SXM4-80GB", "cuda"):
        assert ran(jaxfused.explain(jaxfused.softmax, WIDE)) == [("softmax", DEFAULT)]


def test_one_program_lowered_for_two_platforms_has_a_kernel_for_cuda_alone():
    with abstract_h100():
        lowered = jax.jit(softmax_on(None)).trace(X).lower(lowering_platforms=("cpu", "cuda"))
    assert len(launches(readable(lowered))) == 1
    assert "stablehlo.exponential" in lowered.as_text()


def test_lowering_a_kernel_leaves_the_warning_filters_alone():
    lower_for_h100(softmax_on(DEFAULT), X)  # importing Pallas may add filters of its own
    before = list(warnings.filters)
    assert launches(lower_for_h100(softmax_on(DEFAULT), normal((7, 19))))
    assert warnings.filters == before
