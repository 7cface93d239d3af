"""Seeded draws from `sample`, and the test of whether they are fair."""

import functools
import itertools

import jax
import numpy as np

import jaxfused
from jaxfused._ops.sampling.rules import threefry
from tests.ops.selection_oracles import probabilities

KEY = np.uint32([0, 7])
OFF = dict(temperature=1.0, top_k=0, top_p=1.0, min_p=0.0)


def fits(tokens, expected, order=None):
    """A chi-square test, of tokens pooled along `order` into at most 16 bins."""
    order = np.argsort(expected, kind="stable") if order is None else order
    order = order[expected[order] > 0]
    before = expected[order].cumsum() - expected[order]
    _, bins = np.unique((16 * before).astype(int), return_inverse=True)
    seen = np.bincount(bins, np.bincount(tokens, minlength=len(expected))[order])
    due = np.bincount(bins, len(tokens) * expected[order])
    freedom = max(len(due) - 1, 1)
    # By Wilson and Hilferty, this cube root is nearly normal. A fair sampler fails 1 time in 10^4.
    root, variance = np.cbrt(((seen - due) ** 2 / due).sum() / freedom), 2 / (9 * freedom)
    return root < 1 - variance + 3.72 * variance**0.5


def assert_drawn_from(tokens, expected):
    assert (tokens >= 0).all()
    assert expected[tokens].all(), "a token is outside the kept set"
    assert fits(tokens, expected), "by probability"
    assert fits(tokens, expected, np.arange(len(expected))), "by position"


def replayed(logits, row, candidates, top_p):
    """The kernels' token under `KEY`, by rejection in float64, and how many draws it took."""
    logits = logits.astype(np.float64)
    kept, floor = probabilities(logits, top_p=top_p) > 0, -np.inf

    def among(masses, word):
        return np.searchsorted(masses.cumsum(), masses.sum() * (word[0] >> 8) / 2**24, "right")

    for attempt in itertools.count():
        words = threefry(KEY, *np.uint32([[2**32 - 1 - attempt], [row]]))
        masses = np.exp(logits) * ((logits > floor) | (attempt < candidates))
        first = 128 * among(np.add.reduceat(masses, range(0, len(masses), 128)), words[0])
        token = first + among(masses[first : first + 128], words[1])
        if kept[token]:
            return token, attempt + 1
        floor = max(floor, logits[token])


@functools.cache
def program(implementation, count):
    """Draws `count` times from each row. The options are traced, so that tests share it."""

    def draw(logits, options):
        one = functools.partial(jaxfused.sample, implementation=implementation, **options)
        return jax.vmap(one, (0, None), 1)(jax.random.split(KEY, count), logits)

    return jax.jit(draw)


def draws(implementation, count, logits, settings):
    """One row of tokens for each of `settings`. An option that none of them has is left out."""
    logits = np.broadcast_to(logits, (len(settings), logits.shape[-1]))
    options = {
        name: np.array([one.get(name, off) for one in settings], "i4" if name == "top_k" else "f4")
        for name, off in OFF.items()
        if any(name in one for one in settings)
    }
    return np.asarray(program(implementation, count)(logits, options))


SETTINGS = [
    dict(temperature=0.6),
    dict(top_k=7),
    dict(top_p=0.55),
    dict(min_p=0.15),
    dict(temperature=1.7, top_k=12, top_p=0.8, min_p=0.05),
    dict(temperature=3.0, top_k=20, top_p=0.95, min_p=0.6),
]
