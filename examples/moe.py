"""A mixture-of-experts layer, trained with a load-balancing loss: `python examples/moe.py`.

The experts and the tokens are split over all the devices. On a CPU the script makes eight.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

import jaxfused


class Experts(NamedTuple):
    router: jax.Array  # (width, experts)
    gate: jax.Array  # (experts, width, hidden)
    up: jax.Array  # (experts, width, hidden)
    down: jax.Array  # (experts, hidden, width)


def init_experts(key: jax.Array, experts: int, width: int, hidden: int) -> Experts:
    router_key, gate_key, up_key, down_key = jax.random.split(key, 4)
    return Experts(
        router=jax.random.normal(router_key, (width, experts)) / width**0.5,
        gate=jax.random.normal(gate_key, (experts, width, hidden)) / width**0.5,
        up=jax.random.normal(up_key, (experts, width, hidden)) / width**0.5,
        down=jax.random.normal(down_key, (experts, hidden, width)) / hidden**0.5,
    )


def balance_loss(logits: jax.Array, indices: jax.Array) -> jax.Array:
    """1 when the experts share the tokens evenly, and more when a few are favoured.

    Padding, whose indices are the number of experts, counts in neither mean.
    """
    experts = logits.shape[-1]
    real = (indices < experts).any(axis=-1, keepdims=True)
    words = jaxfused.routing_bitmatrix(indices, experts)
    bits = words[:, :, None] >> jnp.arange(32, dtype=jnp.uint32) & 1
    counts = bits.sum(axis=0).ravel()[:experts]
    share = counts / jnp.maximum(counts.sum(), 1)
    probability = jaxfused.softmax(logits, where=real).sum(axis=0) / jnp.maximum(real.sum(), 1)
    return experts * jnp.sum(share * probability)


def moe_layer(
    params: Experts, x: jax.Array, k: int, token_mask: jax.Array | None = None
) -> tuple[jax.Array, jax.Array]:
    """Sends each row of `x` to its `k` best experts. Returns their mix and the balance loss.

    Rows where `token_mask` is false give 0. Under a mesh, the rows of `x` and the experts may
    both be split.
    """
    if token_mask is not None:
        # Padding may hold NaN, which would reach the router's gradient.
        x = jnp.where(token_mask[:, None], x, 0)
    logits = jnp.dot(x, params.router, preferred_element_type=jnp.float32)
    weights, indices = jaxfused.top_k_routing(logits, k, token_mask=token_mask)
    mixed = jaxfused.mixture_of_experts(x, weights, indices, params.gate, params.up, params.down)
    return mixed, balance_loss(logits, indices)


def train(mesh: jax.sharding.Mesh, steps: int = 200) -> list[tuple[float, float]]:
    """Learns where the largest of a few numbers lies. Returns every task and balance loss."""
    optimizer = optax.adam(1e-2)
    split = jax.P(mesh.axis_names)

    def loss(params: Experts, x: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        logits, balance = moe_layer(params, x, k=2)
        labels = x.argmax(axis=-1)
        task = jaxfused.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
        return task + 0.1 * balance, (task, balance)

    @jax.jit
    def step(params: Experts, state: optax.OptState, x: jax.Array) -> tuple:
        gradients, losses = jax.grad(loss, has_aux=True)(params, x)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state, losses

    history = []
    with jax.set_mesh(mesh):
        params = init_experts(jax.random.key(0), experts=8, width=16, hidden=32)
        params = jax.device_put(params, Experts(router=jax.P(), gate=split, up=split, down=split))
        state = optimizer.init(params)
        for index in range(1, steps + 1):
            x = jax.device_put(jax.random.normal(jax.random.key(index), (256, 16)), split)
            params, state, (task, balance) = step(params, state, x)
            history.append((float(task), float(balance)))
    return history


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    mesh = jax.make_mesh((math.gcd(jax.device_count(), 8),), ("experts",))
    for index, (task, balance) in list(enumerate(train(mesh), start=1))[24::25]:
        print(f"step {index:3}  loss {task:.3f}  balance {balance:.3f}")
