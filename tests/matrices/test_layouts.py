"""`mixture_of_experts` on matrices and biases as models store them."""

import re

import jax
import numpy as np
import pytest

import jaxfused
from jaxfused import mixture_of_experts
from tests.matrices.calls import LAYOUTS, layer, stored_as
from tests.matrices.oracles import clamped_gating, waving_gating
from tests.ops.harness import check, split
from tests.support import TRITON_BACKENDS, abstract_h100, assert_close, readable

each_layout = pytest.mark.parametrize("layout", LAYOUTS)


@pytest.mark.ragged
@each_layout
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_each_layout(layout, dtype, implementation):
    arguments = stored_as(layer((70,), 40, 136, dtype=dtype), **LAYOUTS[layout])
    check(mixture_of_experts, implementation, **arguments)


@each_layout
def test_decoding(layout, implementation):
    plain = layer((1,), experts=20)
    plain["indices"][:] = 19, 3
    arguments = stored_as(plain, **LAYOUTS[layout])
    [y], _ = check(mixture_of_experts, "xla", **arguments)
    assert_close(mixture_of_experts(**arguments, implementation=implementation), y, size=1.0)


@pytest.mark.parametrize("layout", ["interleaved", "transposed"])
@pytest.mark.parametrize(("gating", "is_fused"), [(clamped_gating, True), (waving_gating, False)])
def test_gating(gating, is_fused, layout, implementation):
    arguments = stored_as(layer(), **LAYOUTS[layout]) | {"gating": gating}
    check(mixture_of_experts, implementation, **arguments)
    ops = {record.op for record in jaxfused.explain(mixture_of_experts, **arguments)}
    assert (ops == {"mixture_of_experts"}) == is_fused


@pytest.mark.parametrize("missing", ["gate", "gate_bias", "up_bias"])
def test_some_of_the_biases(missing, implementation):
    arguments = stored_as(layer() | ({"gate": None} if missing == "gate" else {}), biases=True)
    check(mixture_of_experts, implementation, **arguments | {missing: None})


def test_a_bias_gradient_counts_the_row_after_a_whole_block(implementation):
    arguments = stored_as(layer((66,), k=1, experts=2), biases=True)
    arguments["indices"][:] = np.arange(66)[:, None] > 0  # The experts get 1 row and 65.
    check(mixture_of_experts, implementation, **arguments)


def test_padding_and_unused_biases_may_hold_anything(implementation):
    arguments = stored_as(layer(), biases=True)
    arguments["indices"][:2] = 5
    arguments["x"][:2] = arguments["weights"][:2] = np.nan
    arguments["indices"][arguments["indices"] == 0] = 1
    for name in "gate_bias", "up_bias", "down_bias":
        arguments[name][0] = np.nan
    check(mixture_of_experts, implementation, **arguments)


def loss_and_gradients(arguments, **how):
    arrays, options = split(arguments)
    indices = arrays.pop("indices")

    def loss(arrays):
        return mixture_of_experts(**arrays, indices=indices, **options, **how).sum()

    return loss, arrays


@each_layout
@pytest.mark.parametrize("backend", TRITON_BACKENDS)
def test_no_layout_copies_a_matrix(layout, backend):
    """Only kernels, and reshapes that cost nothing, touch an array as large as a matrix."""
    arguments = stored_as(layer((8,), 256, 384, 2, 7, "bfloat16"), **LAYOUTS[layout])
    loss, arrays = loss_and_gradients(arguments, implementation=backend)
    with abstract_h100():
        lowered = jax.jit(jax.grad(loss)).trace(arrays).lower(lowering_platforms=("cuda",))
    matrix = re.compile(rf"<(7x\d+x\d+|{7 * 256 * 384}|{7 * 256 * 768})x")
    lines = list(filter(matrix.search, readable(lowered).splitlines()))
    ops = {word for line in lines for word in line.split() if word.startswith("stablehlo.")}
    assert ops == {"stablehlo.custom_call", "stablehlo.reshape", "stablehlo.optimization_barrier"}


@pytest.mark.parametrize(("tokens", "arrays"), [(30, 1), (31, 2), (60, 2), (61, 1)])
def test_pre_activations_are_apart_only_if_that_fits_them_in_a_gradient(
    tokens, arrays, implementation
):
    """Five matrices of 24 rows have room for 120 pairs of one projection, or 60 of both."""
    arguments = layer((tokens,), 24, 40, 2, 5)
    check(mixture_of_experts, implementation, **arguments)
    x = arguments.pop("x")
    _, pull_back = jax.eval_shape(
        lambda x: jax.vjp(lambda x: mixture_of_experts(x, **arguments), x), x
    )
    shapes = [leaf.shape for leaf in jax.tree.leaves(pull_back) if leaf.ndim == 4]
    assert shapes == [(tokens, 2, 2 // arrays, 40)] * arrays


def test_a_remat_policy_can_save_the_pre_activations():
    loss, arrays = loss_and_gradients(layer())

    def forward_steps(*names):
        policy = jax.checkpoint_policies.save_only_these_names(*names)
        step = jax.value_and_grad(jax.checkpoint(loss, policy=policy))
        return sum(record.op == "mixture_of_experts" for record in jaxfused.explain(step, arrays))

    assert 2 * forward_steps("jaxfused_pre_activations") == forward_steps("another") > 0
