"""Fine-tune with `linear_cross_entropy` and with optax's loss, and compare the two curves.

`python -m examples.smollm.finetune`. The text is Python's language reference, which comes with it.
"""

import argparse
import functools
from collections.abc import Callable, Iterable
from pydoc_data.topics import topics
from typing import TypeVar

import jax
import numpy as np
import optax

import jaxfused
from examples.smollm.model import PLAIN, Checkpoint, Decoder, argument_parser

Batch = TypeVar("Batch")


def fused_loss(model: Decoder, tokens: jax.Array) -> jax.Array:
    x, embedding = model(tokens[:, :-1]), model.embed_tokens.embedding[...]
    return jaxfused.linear_cross_entropy(x, embedding, tokens[:, 1:], transpose_kernel=True)


def optax_loss(model: Decoder, tokens: jax.Array) -> jax.Array:
    logits = model.embed_tokens.attend(model(tokens[:, :-1]))
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def train(
    model: Decoder,
    loss: Callable[[Decoder, Batch], jax.Array],
    batches: Iterable[Batch],
    rate: float = 5e-5,
) -> np.ndarray:
    """Each batch's loss before its update. This uses up `model`, whose arrays are donated."""
    optimizer = optax.adamw(rate)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(model: Decoder, state: optax.OptState, batch: Batch) -> tuple:
        value, gradients = jax.value_and_grad(loss)(model, batch)
        updates, state = optimizer.update(gradients, state, model)
        return optax.apply_updates(model, updates), state, value

    state, curve = optimizer.init(model), []
    for batch in batches:
        model, state, value = step(model, state, batch)
        curve.append(float(value))
    return np.array(curve)


def training_arguments(parser: argparse.ArgumentParser) -> argparse.Namespace:
    parser.add_argument("--steps", type=int, default=36)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--length", type=int, default=64, help="tokens in a sequence")
    return parser.parse_args()


def batches_of_text(checkpoint: Checkpoint, steps: int, batch: int, length: int) -> np.ndarray:
    text = np.array(checkpoint.tokenizer.encode("\n".join(dict.fromkeys(topics.values()))).ids)
    starts = np.random.default_rng(0).integers(len(text) - length + 1, size=(steps, batch))
    return text[starts[..., None] + np.arange(length)]


def compare(plain: np.ndarray, fused: np.ndarray) -> None:
    print("step     optax  jaxfused")
    for step, (theirs, ours) in enumerate(zip(plain, fused, strict=True), start=1):
        print(f"{step:4} {theirs:9.5f} {ours:9.5f}")
    print(f"largest difference: {np.abs(fused - plain).max():.1e}")
    if not np.allclose(fused, plain, rtol=1e-3):
        raise SystemExit("The curves differ.")


def main() -> None:
    args = training_arguments(argument_parser(__doc__))
    # A GPU's default TF32 products would blur the comparison.
    jax.config.update("jax_default_matmul_precision", "highest")
    checkpoint = Checkpoint(args.model)
    batches = batches_of_text(checkpoint, args.steps, args.batch, args.length + 1)
    # The same layers on both sides, so that only the loss differs.
    compare(*(train(checkpoint.load(PLAIN), loss, batches) for loss in (optax_loss, fused_loss)))


if __name__ == "__main__":
    main()
