"""The manual's calls against the expert blocks of `transformers`, on the blocks' own weights."""

import importlib

import jax
import numpy as np
import pytest

import jaxfused
from tests.test_docs import blocks

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="5")

FEATURES, HIDDEN, EXPERTS, K = 72, 40, 16, 4
GROUPS = dict(num_groups=4, top_groups=2, scale=2.5)
# Each model's block, and what its configuration needs beyond the common sizes.
MODELS = {
    "gpt_oss": ("GptOssMLP", dict(num_local_experts=EXPERTS)),
    "mixtral": ("MixtralSparseMoeBlock", dict(num_local_experts=EXPERTS)),
    "qwen3_moe": ("Qwen3MoeSparseMoeBlock", dict(num_experts=EXPERTS, norm_topk_prob=True)),
    "deepseek_v3": ("DeepseekV3MoE", dict(n_routed_experts=EXPERTS, n_group=4, topk_group=2)),
}


def random_block(model):
    name, options = MODELS[model]
    sizes = dict(hidden_size=FEATURES, intermediate_size=HIDDEN, moe_intermediate_size=HIDDEN)
    config = transformers.AutoConfig.for_model(
        model, **sizes, **options, num_experts_per_tok=K, experts_implementation="eager"
    )
    module = importlib.import_module(f"transformers.models.{model}.modeling_{model}")
    block = getattr(module, name)(config).double()
    torch.manual_seed(0)
    for weight in block.state_dict().values():
        torch.nn.init.normal_(weight, std=0.4)  # This is enough to reach gpt-oss's clamps.
    return block


def our_block(model, x, params, buffers):
    manual = {"jax": jax, "jnp": jax.numpy, "jaxfused": jaxfused}
    [example] = blocks("docs/recipes.md", "## Hugging Face's experts", "## An expert layer of")
    exec(example.partition("\nrouted = ")[0], manual)
    experts = {n.removeprefix("experts."): p for n, p in params.items() if n.startswith("experts.")}
    if model == "gpt_oss":
        logits = x @ params["router.weight"].T + params["router.bias"]
        return manual["gpt_oss_experts"](x, *jaxfused.top_k_routing(logits, K), **experts)

    logits = x @ params["gate.weight"].T
    if model != "deepseek_v3":
        return manual["qwen3_experts"](x, *jaxfused.top_k_routing(logits, K), **experts)

    bias = buffers["gate.e_score_correction_bias"]
    routing = jaxfused.top_k_routing(logits, K, score="sigmoid", selection_bias=bias, **GROUPS)
    gate, up, down = (params[f"shared_experts.{n}_proj.weight"].T for n in ("gate", "up", "down"))
    shared = (jax.nn.silu(x @ gate) * (x @ up)) @ down
    return manual["qwen3_experts"](x, *routing, **experts) + shared


def in_float32(tensors):
    return jax.tree.map(lambda tensor: tensor.detach().float().numpy(), tensors)


@pytest.mark.parametrize("model", MODELS)
def test_values_and_gradients(model, implementation, monkeypatch, record_property):
    monkeypatch.setenv("JAXFUSED_IMPLEMENTATION", implementation)
    block = random_block(model)
    params, buffers = dict(block.named_parameters()), in_float32(dict(block.named_buffers()))
    x, cotangent = (torch.randn(2, 19, FEATURES, dtype=torch.float64) for _ in range(2))
    [output, *_] = jax.tree.leaves(block(x.requires_grad_()))
    output.backward(cotangent)
    expected = output, x.grad, {name: param.grad for name, param in params.items()}

    @jax.jit
    def ours(x, params, cotangent):
        output, pull_back = jax.vjp(lambda x, p: our_block(model, x, p, buffers), x, params)
        return output, *pull_back(cotangent)

    def error(mine, theirs):
        return np.abs(mine - theirs).max() / np.abs(theirs).max()

    with jax.default_matmul_precision("highest"):
        found = ours(*in_float32((x, params, cotangent)))
    errors = jax.tree.leaves(jax.tree.map(error, found, in_float32(expected)))
    record_property("largest error", float(max(errors)))
    assert max(errors) < 1e-5
