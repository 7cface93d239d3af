"""`mixture_of_experts` with its experts split over CPU devices: values, collectives and memory."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxfused
from bench.ops.expert_share import first_share
from jaxfused._ops.experts import rounds
from tests.dispatch.meshes import (
    AUTO,
    EXPLICIT,
    collectives,
    cpu_mesh,
    exchanged_bytes,
    h100_mesh,
)
from tests.dispatch.programs import assert_same
from tests.matrices.calls import layer
from tests.matrices.oracles import waving_gating
from tests.matrices.split_layers import (
    HIDDEN,
    SAME_TOKENS,
    SPLIT_TOKENS,
    Case,
    dense_layer,
    with_gradients,
)
from tests.ops.harness import integers
from tests.support import ON_GPU

KINDS = ["explicit", "auto", "manual"]
each_kind = pytest.mark.parametrize("kind", KINDS)


def mainly(names, first, *others):
    """Each case takes seconds to compile, so only `--exhaustive` runs the `others`."""
    rest = [pytest.param(other, marks=pytest.mark.exhaustive) for other in others]
    return pytest.mark.parametrize(names, [first, *rest])


@pytest.fixture(autouse=True)
def _further_rounds_at_small_sizes(monkeypatch):
    monkeypatch.setattr(rounds, "LEAST_MARGIN", 0)


def gathers_a_matrix(compiled):
    return bool(re.search(rf"\[\d+,(12,{HIDDEN}|{HIDDEN},12)\]\S* all-gather", compiled.as_text()))


@each_kind
def test_devices_with_the_same_tokens_only_add_up_their_parts(kind):
    compiled = Case(**SAME_TOKENS).check(kind)
    assert set(collectives(compiled)) == {"all-reduce"}
    assert exchanged_bytes(compiled) == 4 * 32 * (12 + 12 + 4)  # y, dx and dweights.


@each_kind
@pytest.mark.parametrize(("tokens", "moving"), [(32, "tokens"), (256, "matrices")])
def test_the_fewer_bytes_move(kind, tokens, moving):
    case = Case(tokens, **SPLIT_TOKENS)
    compiled = case.check(kind)
    assert set(collectives(compiled)) == {"all-gather", "reduce-scatter"}
    assert gathers_a_matrix(compiled) == (moving == "matrices")
    less, more = sorted([tokens // 4 * 4 * (2 * 12 + 2 * 4), 2 * 4 * 3 * 12 * HIDDEN])
    reason = case.explain(kind)[0].reason
    assert re.search(f"gathers the {moving} over 4 devices.* {less} bytes .* move {more}", reason)


@each_kind
def test_every_token_picks_the_experts_of_one_device(kind):
    """That device takes many rounds, and the others get no token."""
    case = Case(layout="interleaved", **SPLIT_TOKENS)
    case.arrays["indices"] = case.arrays["indices"] % 2 + 4
    case.check(kind)


@mainly("dtype", "float16", "bfloat16", "float32")
def test_further_rounds_in_the_kernels(dtype):
    case = Case(dtype=dtype, **SAME_TOKENS)
    case.arrays["indices"][:20] %= 2
    case.arrays["weights"] = case.arrays["weights"].astype(dtype)
    case.check("explicit", implementation="interpret")


BOTH = "data", "model"
COMBINATIONS = {
    "data parallelism, and an odd k": dict(k=3, over_experts="data", over_tokens="model"),
    "tokens over both": dict(over_experts="data", over_tokens=BOTH[::-1]),
    "experts over both": dict(over_experts=BOTH[::-1], over_tokens="data"),
    "matrices move over one": dict(tokens=256, over_experts=BOTH, over_tokens="data"),
}


@each_kind
@pytest.mark.parametrize("combination", COMBINATIONS)
def test_other_mesh_axes(kind, combination):
    compiled = Case(**COMBINATIONS[combination]).check(kind)
    assert gathers_a_matrix(compiled) == combination.startswith("matrices")


@mainly("kind", "auto", "explicit")
def test_fsdp_gathers_only_a_devices_own_experts(kind):
    case = Case(over_experts="data", over_tokens=BOTH, over_features="model")
    shapes = re.findall(r"\[(\d+),\d+,\d+\]\S* all-gather", case.check(kind).as_text())
    assert set(shapes) == {"2"}


@pytest.mark.parametrize("kind", KINDS[:2])
@pytest.mark.parametrize("layout", ["interleaved", "halves", "transposed"])
def test_a_split_hidden_too(kind, layout):
    case = Case(layout=layout, over_experts="model", over_hidden="data")
    trades = {"collective-permute"} if "halves" in layout else set()
    assert set(collectives(case.check(kind))) == {"all-reduce"} | trades


@pytest.mark.exhaustive
def test_halves_over_mesh_axes_in_another_order():
    Case(layout="halves", over_hidden=BOTH[::-1]).check("explicit", shape=(2, 2))


@pytest.mark.exhaustive
def test_one_explicit_and_one_auto_axis():
    case = Case(over_experts="data", over_tokens="model")
    with jax.set_mesh(cpu_mesh((EXPLICIT[0], AUTO[1]))):
        found = jax.jit(with_gradients(case.function()))(jax.device_put(case.arrays, case.specs))
    assert_same(found, case.expected())


def test_experts_that_the_axis_does_not_divide_are_gathered():
    def constrained(function):
        def call(arrays):
            if not jax.sharding.get_abstract_mesh().empty:
                matrices = {name: arrays[name] for name in ("gate", "up", "down")}
                arrays = arrays | lax.with_sharding_constraint(matrices, P("data"))
            return function(arrays)

        return with_gradients(call)

    Case(experts=6, over_tokens="data").check("auto", constrained)


@mainly("kind", *KINDS)
def test_frozen_matrices_have_no_gradient_to_send_back(kind):
    frozen = functools.partial(with_gradients, frozen=("indices", "gate", "up", "down"))
    compiled = Case(256, **SPLIT_TOKENS).check(kind, frozen)
    assert set(collectives(compiled)) == {"all-gather"}


@pytest.mark.parametrize("saved_split", [True, False])
def test_xla_may_split_the_two_passes_differently(saved_split):
    case = Case(**SPLIT_TOKENS)
    y, expected = case.expected()
    free = {name: array for name, array in case.arrays.items() if name != "indices"}
    others = P("model") if saved_split else P("data")
    with jax.set_mesh(cpu_mesh(AUTO)):
        arrays = jax.device_put(free, P("data") if saved_split else P("model"))
        function = lambda free: case.function()(case.arrays | free)  # noqa: E731
        _, pull_back = jax.jit(lambda arrays: jax.vjp(function, arrays))(arrays)
        pull_back = jax.device_put(pull_back, P() if saved_split else others)
        found = jax.jit(lambda pull_back: pull_back(np.sin(2 * np.asarray(y) + 1)))(pull_back)
    assert_same(found, jax.device_get(expected))


def pushed(function):
    def program(arrays):
        free = {name: array for name, array in arrays.items() if name != "indices"}
        return jax.jvp(lambda free: function(arrays | free), (free,), (free,))

    return program


def second_order(function):
    def norm_of_gradients(arrays):
        _, [gradients] = with_gradients(function)(arrays)
        return sum((gradient**2).mean() for gradient in gradients.values()) / 100

    return with_gradients(norm_of_gradients)


def mapped(program):
    def on_two(arrays):
        return jax.vmap(lambda x: program(arrays | {"x": x}))(
            jnp.stack([arrays["x"], -arrays["x"]])
        )

    return on_two


def scanned(function):
    def twice(arrays):
        policy = jax.checkpoint_policies.save_only_these_names("jaxfused_pre_activations")
        body = jax.checkpoint(lambda x, _: (function(arrays | {"x": x}), None), policy=policy)
        return lax.scan(body, arrays["x"], length=2)[0]

    return with_gradients(twice)


TRANSFORMS = {
    "jvp": pushed,
    "grad of grad": second_order,
    "vmap of grad": lambda function: mapped(with_gradients(function)),
    "grad of vmap": lambda function: with_gradients(mapped(function)),
    "scan and remat": scanned,
}


@each_kind
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transformations(kind, transform):
    case = Case(16, **SPLIT_TOKENS)
    case.arrays["indices"][:8] %= 2
    case.check(kind, TRANSFORMS[transform])


@mainly("axes", SAME_TOKENS, SPLIT_TOKENS)
def test_axis_name_without_check_vma(axes):
    Case(**axes).check("manual", check_vma=False)


@mainly("case", SPLIT_TOKENS, SAME_TOKENS, SPLIT_TOKENS | {"tokens": 256})
def test_axis_name_with_a_gating_that_no_kernel_runs(case):
    Case(layout="biases", **case).check("manual", gating=waving_gating)


@pytest.mark.internals
@mainly("axis_types", AUTO, EXPLICIT)
def test_axis_name_in_a_shard_map_over_only_that_axis(axis_types):
    case = Case(over_experts="data", over_tokens=BOTH)
    own = functools.partial(case.function(implementation="interpret"), axis_name="data")
    function = jax.shard_map(own, in_specs=P("data"), out_specs=P("data"), axis_names={"data"})
    with jax.set_mesh(cpu_mesh(axis_types)):
        found = jax.jit(with_gradients(function))(jax.device_put(case.arrays, case.specs))
    assert_same(found, case.expected())


def test_axis_name_refuses_matrices_that_are_not_split():
    case = Case(over_tokens="data")
    own = functools.partial(case.function(), axis_name="data")
    function = jax.shard_map(own, in_specs=(case.specs,), out_specs=P("data"))
    with jax.set_mesh(cpu_mesh(AUTO)), pytest.raises(ValueError, match="but up is the same on"):
        jax.eval_shape(function, case.arrays)


@mainly("kind", *KINDS[::-1])
def test_memory_beyond_the_tokens_does_not_grow_with_the_axis(kind):
    """Each device has 64 tokens and two experts, whose middle is far wider than a token."""

    def temporary_bytes(devices):
        case = Case(**SPLIT_TOKENS)
        case.arrays = layer((64 * devices,), 12, 1024, 4, 2 * devices)
        case.spec = lambda name: P("data")
        compiled, _ = case.compiled(kind, shape=(devices, 1))
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(8) < 1.1 * temporary_bytes(2)


@mainly("kind", "explicit", "manual")
def test_each_of_several_h100s_gets_kernels(kind):
    mesh, case = h100_mesh(EXPLICIT), Case(over_experts=BOTH, over_tokens=BOTH)
    case.spec = lambda name: P(BOTH)
    shapes = dict(x=(65536, 2048), weights=(65536, 8), indices=(65536, 8), down=(128, 768, 2048))
    shapes |= dict.fromkeys(("gate", "up"), (128, 2048, 768))
    arrays = {
        name: jax.ShapeDtypeStruct(
            shape,
            "int32" if name == "indices" else "bfloat16",
            sharding=jax.NamedSharding(mesh, P(BOTH)),
        )
        for name, shape in shapes.items()
    }
    with jax.sharding.use_abstract_mesh(mesh):
        records = jaxfused.explain(with_gradients(case.function(kind)), arrays)
    assert "gathers the tokens over 8 devices" in records[0].reason
    assert "xla" not in {record.implementation for record in records}
    assert max(math.prod(record.shape) for record in records) <= 65536 * 9 // 8 * 2048


@pytest.mark.skipif(not ON_GPU, reason="it needs a GPU")
@pytest.mark.parametrize("busy", [False, True], ids=["one round", "many rounds"])
def test_a_devices_share_on_one_gpu(busy):
    arrays = layer((8192,), 256, 256, 4, 4, "bfloat16")
    arrays["weights"] = arrays["weights"].astype("bfloat16")
    arrays["indices"] = integers((8192, 4), 0, 5 if busy else 32)
    share = with_gradients(lambda arrays: first_share(**arrays, in_shard_map=False))
    plain = functools.partial(
        dense_layer, packed=None, transpose_up=0, transpose_down=0, gating=None
    )
    assert_same(jax.jit(share)(arrays), jax.device_get(jax.jit(with_gradients(plain))(arrays)))
