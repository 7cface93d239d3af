"""One mixture-of-experts layer against transformers' own Qwen3-MoE block, with its weights."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfused

torch = pytest.importorskip("torch")
pytest.importorskip("transformers", minversion="5")
qwen3 = pytest.importorskip("transformers.models.qwen3_moe.modeling_qwen3_moe")

FEATURES, HIDDEN, EXPERTS, K = 72, 40, 16, 4


@pytest.mark.parametrize("implementation", ["xla", None])
@pytest.mark.parametrize("renormalize", [True, False])
def test_values_and_gradients(renormalize, implementation):
    config = qwen3.Qwen3MoeConfig(
        hidden_size=FEATURES,
        moe_intermediate_size=HIDDEN,
        num_experts=EXPERTS,
        num_experts_per_tok=K,
        norm_topk_prob=renormalize,
        experts_implementation="eager",
    )
    block = qwen3.Qwen3MoeSparseMoeBlock(config).double()
    torch.manual_seed(0)
    weights = block.gate.weight, block.experts.gate_up_proj, block.experts.down_proj
    for weight in weights:
        torch.nn.init.normal_(weight, std=0.15)
    x, cotangent = (torch.randn(2, 19, FEATURES, dtype=torch.float64) for _ in range(2))
    output = block(x.requires_grad_())
    expected = output, *torch.autograd.grad(output, (x, *weights), cotangent)

    def layer(x, router, gate_up, down):
        routing = jaxfused.top_k_routing(x @ router.T, K, renormalize=renormalize)
        gate, up = jnp.split(gate_up.mT, 2, axis=-1)
        return jaxfused.mixture_of_experts(
            x, *routing, gate, up, down.mT, implementation=implementation
        )

    @jax.jit
    def ours(cotangent, *inputs):
        output, pull_back = jax.vjp(layer, *inputs)
        return output, *pull_back(cotangent)

    actual = ours(*(each.detach().float().numpy() for each in (cotangent, x, *weights)))
    for mine, theirs in zip(actual, (each.detach().numpy() for each in expected), strict=True):
        assert np.abs(mine - theirs).max() < 1e-5 * np.abs(theirs).max()
