"""A text's perplexity under plain Flax and jaxfused: `python -m examples.smollm.perplexity`."""

import math
import os

import jax
import jax.numpy as jnp

import jaxfused
from examples.smollm.finetune import fused_loss, optax_loss
from examples.smollm.model import FUSED, PLAIN, Checkpoint, argument_parser

TEXT = (
    "The Moon is the only natural satellite of the Earth. It circles our planet about once a "
    "month, and its gravity is the main cause of the tides."
)


def main() -> None:
    args = argument_parser(__doc__).parse_args()
    if jax.default_backend() == "cpu":
        os.environ.setdefault("JAXFUSED_IMPLEMENTATION", "interpret")
    # A GPU's default TF32 products would blur the comparison.
    jax.config.update("jax_default_matmul_precision", "highest")
    checkpoint = Checkpoint(args.model)
    tokens = jnp.array([checkpoint.tokenizer.encode(TEXT).ids])

    model = checkpoint.load(FUSED)
    calls = jaxfused.explain(fused_loss, model, tokens)
    print("ran:", ", ".join(sorted({f"{call.op} ({call.implementation})" for call in calls})))
    fused = math.exp(jax.jit(fused_loss)(model, tokens))
    plain = math.exp(jax.jit(optax_loss)(checkpoint.load(PLAIN), tokens))
    print(f"perplexity of {tokens.size} tokens: plain {plain:.5f}, jaxfused {fused:.5f}")
    if not math.isclose(fused, plain, rel_tol=1e-3):
        raise SystemExit("The perplexities differ.")


if __name__ == "__main__":
    main()
