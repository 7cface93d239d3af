"""Fine-tune with `linear_cross_entropy` and with optax's loss, and compare the two curves.

`python -m examples.smollm.finetune`. The text is Python's language reference, which comes with it.
"""

import functools
from collections.abc import Callable
from pydoc_data.topics import topics

import jax
import numpy as np
import optax

import jaxfused
from examples.smollm.model import PLAIN, Checkpoint, Decoder, argument_parser

Loss = Callable[[Decoder, jax.Array], jax.Array]


def fused_loss(model: Decoder, tokens: jax.Array) -> jax.Array:
    x, embedding = model(tokens[:, :-1]), model.embed_tokens.embedding[...]
    return jaxfused.linear_cross_entropy(x, embedding, tokens[:, 1:], transpose_kernel=True)


def optax_loss(model: Decoder, tokens: jax.Array) -> jax.Array:
    logits = model.embed_tokens.attend(model(tokens[:, :-1]))
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def train(model: Decoder, loss: Loss, batches: np.ndarray, rate: float = 5e-5) -> np.ndarray:
    """Each batch's loss before its update. This uses up `model`, whose arrays are donated."""
    optimizer = optax.adamw(rate)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(model: Decoder, state: optax.OptState, tokens: jax.Array) -> tuple:
        value, gradients = jax.value_and_grad(loss)(model, tokens)
        updates, state = optimizer.update(gradients, state, model)
        return optax.apply_updates(model, updates), state, value

    state, curve = optimizer.init(model), []
    for tokens in batches:
        model, state, value = step(model, state, tokens)
        curve.append(float(value))
    return np.array(curve)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--steps", type=int, default=36)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--length", type=int, default=64, help="tokens in a sequence")
    args = parser.parse_args()

    # A GPU's default TF32 products would blur the comparison.
    jax.config.update("jax_default_matmul_precision", "highest")
    checkpoint = Checkpoint(args.model)
    text = np.array(checkpoint.tokenizer.encode("\n".join(dict.fromkeys(topics.values()))).ids)
    starts = np.random.default_rng(0).integers(
        len(text) - args.length, size=(args.steps, args.batch)
    )
    batches = text[starts[..., None] + np.arange(args.length + 1)]

    # The same layers on both sides, so that only the loss differs.
    plain, fused = (train(checkpoint.load(PLAIN), f, batches) for f in (optax_loss, fused_loss))
    print("step     optax  jaxfused")
    for step, (theirs, ours) in enumerate(zip(plain, fused, strict=True), start=1):
        print(f"{step:4} {theirs:9.5f} {ours:9.5f}")
    print(f"largest difference: {np.abs(fused - plain).max():.1e}")
    if not np.allclose(fused, plain, rtol=1e-3):
        raise SystemExit("The curves differ.")


if __name__ == "__main__":
    main()
