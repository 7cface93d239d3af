"""qwix quantises a module by replacing JAX's products while it runs. Ours must stay as they are."""

import jax
import pytest

from tests.frameworks import nn, require
from tests.matrices.calls import CALLS
from tests.support import assert_close


@pytest.mark.parametrize("name", ["linear_cross_entropy", "ragged_dot", "mixture_of_experts"])
def test_an_eager_call_in_a_quantised_module_is_not_quantised(name):
    qwix = require("qwix")
    op, arguments = CALLS[name]

    class Model(nn.Module):
        @nn.compact
        def __call__(self, arrays):
            return op(**arrays, implementation="xla")

    rule = qwix.QtRule(weight_qtype="int8", act_qtype="int8")
    model = qwix.quantize_model(Model(), qwix.QtProvider([rule]))
    jax.clear_caches()  # qwix reaches only what is traced while its module runs.
    eager = model.apply({}, arguments())
    jax.clear_caches()
    assert_close(eager, jax.jit(model.apply)({}, arguments()))
