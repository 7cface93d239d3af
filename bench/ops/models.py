"""Whole models: plain, converted by hand, and under `fuse`. A shape is sequences x positions."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator

from bench.case import Case, Op, Operand, Target
from bench.configs import Config, RotaryConfig
from bench.lazy import Module, jax, jnp
from bench.ops.common import TIE, scalar_loss, train

decoder, traverse_util = Module("bench.decoder"), Module("flax.traverse_util")
jaxfused = Module("jaxfused")

GPT2 = Config(layers=12, width=768, heads=12, vocabulary=50_257, length=1024)
QWEN3 = RotaryConfig(28, 1024, 16, 8, head_width=128, hidden=3072, vocabulary=151_936, length=2048)


def _loss(
    fused: bool, x: jax.Array, labels: jax.Array, config: Config | RotaryConfig, **flat: jax.Array
) -> jax.Array:
    params = traverse_util.unflatten_dict(flat, "/")["params"]
    return decoder.loss(decoder.build(config, fused), params, x, labels)


def _loss_under_fuse(
    x: jax.Array, config: Config | RotaryConfig, **operands: jax.Array
) -> jax.Array:
    """The plain model, unedited. Its experts call `jax.lax.ragged_dot`, whatever its rival's do."""
    if isinstance(config, RotaryConfig):
        config = dataclasses.replace(config, ragged_dot="xla")
    return jaxfused.fuse(_loss)(False, x, config=config, **operands)


def _next_logits_under_fuse(
    x: jax.Array, **operands: jax.Array | Config
) -> tuple[jax.Array, jax.Array]:
    return jaxfused.fuse(_next_logits)(False, x, **operands)


def _next_logits(
    fused: bool, x: jax.Array, config: Config, **flat: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """One decoding step. Returns a scalar for the check, and the logits."""
    variables = traverse_util.unflatten_dict(flat, "/")
    refs = variables["cache"]
    variables["cache"] = jax.tree.map(lambda ref: ref[...], refs)
    model, position = (
        decoder.Decoder(config, fused, decode=True),
        jnp.full((1,), config.length // 2),
    )
    hidden, updated = model.apply(variables, x, position, mutable="cache")
    for ref, value in zip(jax.tree.leaves(refs), jax.tree.leaves(updated), strict=True):
        if ref.ndim:  # The cache's index stays, so that every call repeats one step.
            ref[...] = value
    logits = decoder.logits(*hidden)
    return jnp.square(logits[0].astype(jnp.float32)).sum(), logits


@functools.cache
def _variables(config: Config | RotaryConfig, batch: int, decode: bool) -> dict[str, Operand]:
    model = decoder.Decoder(config, False, decode=True) if decode else decoder.build(config, False)
    ids = jax.ShapeDtypeStruct((batch, config.length), jnp.int32)
    shapes = jax.eval_shape(model.init, jax.random.key(0), ids, ids)
    operands = {}
    for path, leaf in traverse_util.flatten_dict(shapes, sep="/").items():
        dtype = "bfloat16" if decode else leaf.dtype.name
        if path.endswith("cache_index"):
            operand = Operand((), leaf.dtype.name, mean=8, high=24)
        elif "scale" in path:
            operand = Operand(leaf.shape, dtype, differentiated=True, mean=1.0, deviation=0.0)
        else:
            operand = Operand(leaf.shape, dtype, differentiated=True, deviation=0.03)
        operands[path] = dataclasses.replace(operand, in_place=path.startswith("cache"))
    return operands


def _operands(case: Case) -> dict[str, Operand]:
    config, batch, decode = case.options["config"], case.shape[0], case.only == "forward"
    ids = Operand((batch, 1) if decode else case.shape, "int32", high=config.vocabulary)
    return (dict(x=ids) if decode else dict(x=ids, labels=ids)) | _variables(config, batch, decode)


def _shrink(case: Case) -> Case:
    config = case.options["config"]
    sizes = dict(layers=1, width=32, heads=4, vocabulary=257, length=32)
    if isinstance(config, RotaryConfig):
        sizes |= dict(key_heads=2, head_width=16, hidden=48, experts=min(config.experts, 16))
    options = dict(config=dataclasses.replace(config, **sizes))
    return dataclasses.replace(case, shape=(case.shape[0], 32), options=options)


def _targets_of_fuse(config: Config | RotaryConfig, plain: Target) -> Iterator[Target]:
    """`fuse` is never behind plain JAX, and trains a dense model as well as the edits by hand."""
    target = functools.partial(Target, plain.direction, provider="fuse")
    yield target("speedup", min(plain.value, 1), plain.against)
    if plain.direction == "train" and not getattr(config, "experts", 0):
        yield target("time", 1.02, "jaxfused")
        yield target("memory", 1.1, "jaxfused")


def _case(op: Op, label: str, config: Config | RotaryConfig, batch: int, *targets: Target) -> Case:
    plain, direction = targets[0].against, targets[0].direction
    providers = ("jaxfused", "fuse", plain)
    return Case(
        op,
        (batch, config.length),
        label=label,
        options=dict(config=config),
        targets=(*targets, *_targets_of_fuse(config, targets[0])),
        providers=providers,
        reference=plain,
        # Tuning the expanded products of `lax.ragged_dot` takes minutes, so neither side is tuned.
        untuned=providers if getattr(config, "experts", 0) else (),
        only=direction,
        in_turns=direction == "train",
    )


def _training_cases(op: Op) -> Iterator[Case]:
    case, replace = functools.partial(_case, op), dataclasses.replace
    materialised = train("speedup", 1.15, "xla"), train("memory", 0.75, "xla")
    yield case("GPT-2 size, linen attention", GPT2, 8, *materialised)
    yield case("GPT-2 size, NNX attention", replace(GPT2, attention="nnx"), 8, *materialised)
    large = Config(8, 1024, 8, vocabulary=151_936, length=2048, attention="cudnn")
    yield case("Large vocabulary, cuDNN attention", large, 4, train("speedup", 1.03, "xla"))
    yield case("Qwen3-0.6B size, a loop", QWEN3, 8, train("speedup", 1.1, "xla"))
    targets = train("speedup", 1.08, "xla"), train("memory", 0.4, "xla")
    yield case(
        "Qwen3-0.6B size, a checkpointed scan", replace(QWEN3, layers_as="scan"), 8, *targets
    )
    # With so few classes the loss head takes no time, which leaves the gain of the norms alone.
    dense = replace(QWEN3, layers=4, width=4096, heads=32, hidden=12_288, vocabulary=256)
    yield case("4 dense layers of 4,096 features", dense, 4, train("speedup", TIE, "xla"))

    # `lax.ragged_dot` needs 8 GiB for each 1,024 tokens of one layer, so plain JAX gets one
    # sequence, and a checkpoint on each layer so that no two layers' arrays are held at once.
    sizes = dict(layers=4, width=2048, heads=32, key_heads=4, hidden=768, experts=128, k=8)
    moe = replace(QWEN3, layers_as="checkpointed loop", **sizes)
    yield case("4 layers of Qwen3-30B-A3B", moe, 1, train("speedup", 1, "xla"))
    moe = replace(moe, ragged_dot="tokamax")
    yield case(
        "4 layers of Qwen3-30B-A3B, plain on tokamax", moe, 4, train("speedup", 1, "tokamax")
    )


def _decoding_cases(op: Op) -> Iterator[Case]:
    never_slower = Target("forward", "speedup", 1, "xla")
    return (
        _case(op, "GPT-2 size, linen attention", GPT2, batch, never_slower) for batch in (1, 32)
    )


TRAINING = Op(
    "training",
    expressions=dict(
        jaxfused=functools.partial(_loss, True),
        fuse=_loss_under_fuse,
        xla=functools.partial(_loss, False),
        tokamax=functools.partial(_loss, False),
    ),
    cases=_training_cases,
    note="The loss and its gradients, without an optimiser. Shapes are sequences x positions.",
    suite="models",
    operands=_operands,
    cotangents=scalar_loss,
    shrink=_shrink,
)
DECODING = dataclasses.replace(
    TRAINING,
    name="decoding",
    expressions=dict(
        jaxfused=functools.partial(_next_logits, True),
        fuse=_next_logits_under_fuse,
        xla=functools.partial(_next_logits, False),
    ),
    cases=_decoding_cases,
    note="One token for each sequence. Shapes are sequences x positions in the cache.",
)
