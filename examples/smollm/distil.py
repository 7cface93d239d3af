"""Distil one SmolLM2 into a smaller one, with `linear_distillation_loss` and with a plain loss.

`python -m examples.smollm.distil`. It prints both curves, and fails if they differ.
"""

import argparse
import functools
from typing import NamedTuple

import jax
import numpy as np
import optax

import jaxfused
from examples.smollm import finetune
from examples.smollm.model import PLAIN, Checkpoint, Decoder


class Lesson(NamedTuple):
    """A batch, and all that the student needs of the teacher for it."""

    tokens: jax.Array
    teacher_x: jax.Array
    teacher_embedding: jax.Array


def lessons_of(teacher: Decoder, batches: np.ndarray) -> list[Lesson]:
    states, embedding = jax.jit(Decoder.__call__), teacher.embed_tokens.embedding[...]
    return [Lesson(tokens, states(teacher, tokens), embedding) for tokens in batches]


def fused_loss(student: Decoder, lesson: Lesson, temperature: float) -> jax.Array:
    return jaxfused.linear_distillation_loss(
        student(lesson.tokens),
        student.embed_tokens.embedding[...],
        lesson.teacher_x,
        lesson.teacher_embedding,
        transpose_kernel=True,
        transpose_teacher_kernel=True,
        temperature=temperature,
    )


def optax_loss(student: Decoder, lesson: Lesson, temperature: float) -> jax.Array:
    logits = student.embed_tokens.attend(student(lesson.tokens))
    teacher_logits = lesson.teacher_x @ lesson.teacher_embedding.T
    logs = (jax.nn.log_softmax(own / temperature) for own in (logits, teacher_logits))
    return optax.losses.kl_divergence_with_log_targets(*logs).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, size in ("model", "135M"), ("teacher", "360M"):
        default = f"HuggingFaceTB/SmolLM2-{size}"
        parser.add_argument(f"--{name}", default=default, help="a hub name or a folder")
    parser.add_argument("--temperature", type=float, default=2.0)
    args = finetune.training_arguments(parser)

    # A GPU's default TF32 products would blur the comparison.
    jax.config.update("jax_default_matmul_precision", "highest")
    checkpoint = Checkpoint(args.model)
    batches = finetune.batches_of_text(checkpoint, args.steps, args.batch, args.length)
    lessons = lessons_of(Checkpoint(args.teacher).load(PLAIN), batches)
    losses = (functools.partial(f, temperature=args.temperature) for f in (optax_loss, fused_loss))
    finetune.compare(*(finetune.train(checkpoint.load(PLAIN), loss, lessons) for loss in losses))


if __name__ == "__main__":
    main()
