"""A small Haiku transformer that learns to reverse digits: `python examples/train_haiku.py`."""

import haiku as hk
import jax
import jax.numpy as jnp
import optax

import jaxfused
from jaxfused.haiku import RMSNorm

DIGITS, LENGTH, WIDTH = 10, 8, 32


@hk.without_apply_rng
@hk.transform
def model(digits: jax.Array) -> jax.Array:
    positions = hk.get_parameter("positions", (LENGTH, WIDTH), init=hk.initializers.RandomNormal())
    x = hk.Embed(DIGITS, WIDTH)(digits) + positions
    query, key, value = jnp.split(hk.Linear(3 * WIDTH)(RMSNorm(axis=-1)(x)), 3, axis=-1)
    x += jaxfused.softmax(query @ key.mT / WIDTH**0.5) @ value
    return hk.Linear(DIGITS)(RMSNorm(axis=-1)(x))


def loss(params: hk.Params, digits: jax.Array) -> jax.Array:
    logits = model.apply(params, digits)
    return jaxfused.softmax_cross_entropy_with_integer_labels(logits, digits[:, ::-1]).mean()


def train(steps: int = 100) -> list[float]:
    """Returns the loss of every step."""
    optimizer = optax.adam(1e-2)

    @jax.jit
    def step(params: hk.Params, state: optax.OptState, index: int) -> tuple:
        digits = jax.random.randint(jax.random.key(index), (32, LENGTH), 0, DIGITS)
        value, gradients = jax.value_and_grad(loss)(params, digits)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state, value

    params = jax.jit(model.init)(jax.random.key(0), jnp.zeros((1, LENGTH), jnp.int32))
    state = optimizer.init(params)
    losses = []
    for index in range(1, steps + 1):
        params, state, value = step(params, state, index)
        losses.append(float(value))
    return losses


if __name__ == "__main__":
    for index, value in list(enumerate(train(), start=1))[9::10]:
        print(f"step {index:3}  loss {value:.4f}")
