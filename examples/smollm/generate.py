"""Answer a prompt with `jaxfused.sample`, and time it against a sampler that sorts.

`python -m examples.smollm.generate`. With `--random-weights` it downloads nothing, and only times.
"""

import functools
import statistics
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp

import jaxfused
from examples.smollm import model as smollm

ROUNDS = 5

Sampler = Callable[[jax.Array, jax.Array], jax.Array]


def sample_by_sorting(
    key: jax.Array, logits: jax.Array, *, temperature: float, top_p: float
) -> jax.Array:
    """Top-p in plain JAX. It sorts the values alone, which is faster than with their indices."""
    scaled = jnp.sort(logits, stable=False)[..., ::-1].astype(jnp.float32) / temperature
    probabilities = jax.nn.softmax(scaled)
    kept = probabilities.cumsum(-1) - probabilities < top_p
    least = jnp.where(kept, scaled, jnp.inf).min(-1, keepdims=True)
    logits = logits.astype(jnp.float32) / temperature
    return jax.random.categorical(key, jnp.where(logits >= least, logits, -jnp.inf))


@functools.partial(jax.jit, static_argnames=("sampler", "limit"))
def generate(
    model: smollm.Decoder, key: jax.Array, prompts: jax.Array, sampler: Sampler, limit: int
) -> jax.Array:
    """`limit` more tokens for each of the (batch, length) prompts, which take the same steps."""
    batch, length = prompts.shape

    def step(position: jax.Array, state: tuple) -> tuple:
        tokens, caches = state
        logits, caches = model.step(tokens[:, position], position, caches)
        drawn = sampler(jax.random.fold_in(key, position), logits)
        following = jnp.where(position + 1 < length, tokens[:, position + 1], drawn)
        return tokens.at[:, position + 1].set(following), caches

    state = jnp.pad(prompts, ((0, 0), (0, limit))), model.empty_caches(batch, length + limit)
    tokens, _ = jax.lax.fori_loop(jnp.int32(0), length + limit - 1, step, state)
    return tokens[:, length:]


def tokens_a_second(
    model: smollm.Decoder, prompts: jax.Array, samplers: dict[str, Sampler], limit: int
) -> dict[str, float]:
    """The samplers take turns, after a round that compiles them."""

    def seconds(sampler: Sampler) -> float:
        start = time.perf_counter()
        generate(model, jax.random.key(0), prompts, sampler, limit).block_until_ready()
        return time.perf_counter() - start

    _, *rounds = ({name: seconds(samplers[name]) for name in samplers} for _ in range(ROUNDS + 1))
    tokens = len(prompts) * (prompts.shape[1] + limit - 1)
    return {name: tokens / statistics.median(each[name] for each in rounds) for name in samplers}


def main() -> None:
    parser = smollm.argument_parser(__doc__)
    parser.add_argument("--prompt", default="What is the capital of France?")
    parser.add_argument("--max-tokens", type=int, help="default: 128 on a GPU, and 16 on a CPU")
    parser.add_argument("--batch", type=int, help="answers at once; default: 64 on a GPU, or 1")
    parser.add_argument("--temperature", type=float, default=0.7, help="above 0")
    parser.add_argument("--top-p", type=float, default=0.9)
    parser.add_argument("--random-weights", action="store_true", help="of the same shapes")
    args = parser.parse_args()
    if args.temperature <= 0:
        parser.error("the sorting sampler needs a --temperature above 0")

    on_gpu = jax.default_backend() == "gpu"
    dtype, batch, limit = (jnp.bfloat16, 64, 128) if on_gpu else (jnp.float32, 1, 16)
    batch, limit = args.batch or batch, args.max_tokens or limit
    options = dict(temperature=args.temperature, top_p=args.top_p)
    samplers = {
        "jaxfused.sample": functools.partial(jaxfused.sample, **options),
        "sorting": functools.partial(sample_by_sorting, **options),
    }
    if args.random_weights:
        model = smollm.with_random_weights(smollm.CONFIG, smollm.FUSED, dtype)
        prompts = jnp.arange(batch)[:, None]
    else:
        checkpoint = smollm.Checkpoint(args.model)
        model = checkpoint.load(smollm.FUSED, dtype)
        chat = f"<|im_start|>user\n{args.prompt}<|im_end|>\n<|im_start|>assistant\n"
        prompts = jnp.array([checkpoint.tokenizer.encode(chat).ids] * batch)
        answers = generate(model, jax.random.key(0), prompts, samplers["jaxfused.sample"], limit)
        answer = [*answers[0].tolist(), stop := checkpoint.config["eos_token_id"]]
        print(args.prompt, checkpoint.tokenizer.decode(answer[: answer.index(stop)]), sep="\n")
    for name, rate in tokens_a_second(model, prompts, samplers, limit).items():
        print(f"{name}: {rate:,.1f} tokens a second in a batch of {batch}")


if __name__ == "__main__":
    main()
