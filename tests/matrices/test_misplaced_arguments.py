"""Arguments of the expert layer in each other's places get advice that mends the call."""

import jax
import numpy as np
import pytest

import jaxfused

X, WEIGHTS, INDICES = np.ones((3, 4), "f4"), np.ones((3, 2), "f4"), np.zeros((3, 2), "i4")
UP, DOWN = np.ones((2, 4, 6), "f4"), np.ones((2, 6, 4), "f4")


def test_swapped_routing_is_not_told_to_cast_its_weights():
    with pytest.raises(TypeError, match="weights first and the experts' indices second"):
        jaxfused.mixture_of_experts(X, INDICES, WEIGHTS, UP, UP, DOWN)


def test_a_packed_matrix_given_as_gate_is_sent_to_up():
    with pytest.raises(TypeError, match="packed matrix as up, with gate=None"):
        jaxfused.mixture_of_experts(X, WEIGHTS, INDICES, UP, None, DOWN[:, :3], packed="halves")


@pytest.mark.parametrize(
    ("name", "function"),
    [("gating", jax.nn.silu), ("gating", jax.nn.gelu), ("activation", lambda gate, up: gate * up)],
)
def test_a_function_of_the_wrong_arguments_is_named(name, function):
    with pytest.raises((TypeError, ValueError), match=f"calling {name} with"):
        jaxfused.mixture_of_experts(X, WEIGHTS, INDICES, UP, UP, DOWN, **{name: function})


def test_only_a_stack_without_experts_is_asked_for_one():
    with pytest.raises(ValueError, match=r"\(experts, 4, hidden\), or pass transpose_up=True"):
        jaxfused.mixture_of_experts(X, WEIGHTS, INDICES, None, UP.mT, DOWN)
    with pytest.raises(ValueError, match="at least one expert"):
        jaxfused.mixture_of_experts(X, WEIGHTS, INDICES, None, UP[:0], DOWN[:0])


def test_a_bias_that_shard_map_left_whole_is_sent_to_in_specs():
    mesh = jax.make_mesh(
        (2,), ("experts",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")
    )

    @jax.shard_map(mesh=mesh, in_specs=jax.P("experts"), out_specs=jax.P())
    def layer(up, down):
        options = {"down_bias": np.ones((2, 4), "f4"), "axis_name": "experts"}
        return jaxfused.mixture_of_experts(X, WEIGHTS, INDICES, None, up, down, **options)

    with pytest.raises(ValueError, match=r"down_bias has shape .* split its experts in in_specs"):
        jax.eval_shape(layer, UP, DOWN)
