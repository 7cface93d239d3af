"""Calls on a `(batch, middle, last)` array, one for each way in which ops get their tilings."""

from tests.ops.calls import CALLS
from tests.ops.harness import coin_flips, integers
from tests.support import normal


def _with(name, options):
    def variant(x):
        op, arguments = CALLS[name](x)
        return op, arguments | options(x)

    return variant


def _attention(options=lambda x: {}, **static):
    return _with("masked_softmax", lambda x: dict(mask=None, **static, **options(x)))


def _shared_bias(x):
    return dict(bias=normal(x.shape[1:], x.dtype, seed=5))


def _from_logits(x):
    """With these, the backward kernel recomputes the probabilities and takes the most sums."""
    return dict(scale=normal((), seed=6) + 2, sinks=normal(x.shape[1:2], seed=7), softcap=5.0)


def _row_bias(x):
    """The bias is the same for all the rows of its gradient's sum, and the mask only for some."""
    return dict(bias=normal(x.shape[-1], x.dtype, seed=5), mask=coin_flips(x[:, :1].shape))


def _middle_scale(x):
    return dict(axis=1, scale=normal(x.shape[1], seed=3))


def _middle_labels(x):
    return dict(axis=1, labels=integers(x.shape[::2], 0, x.shape[1]))


# Narrower than the rows of a banded tiling, so that a band has to move to follow it.
_WINDOW = (21, 6)

VARIANTS = {
    **CALLS,
    "softmax_where": _with("softmax", lambda x: dict(where=coin_flips(x.shape[1:]))),
    "softmax_where_each": _with("softmax", lambda x: dict(where=coin_flips(x.shape))),
    "interleaved_rope": _with("rms_norm_rope", lambda x: dict(interleaved=True)),
    "smoothed_cross_entropy": _with(
        "cross_entropy", lambda x: dict(label_smoothing=0.1, where=coin_flips((1, 1, x.shape[-1])))
    ),
    "tempered_log_probs": _with(
        "log_probs", lambda x: dict(temperature=0.5 + abs(normal(x.shape[1], seed=6)), softcap=5.0)
    ),
    "jensen_shannon": _with("distillation_loss", lambda x: dict(beta=0.3, temperature=2.0)),
    "bias": _attention(_shared_bias),
    "capped_row_bias": _with("masked_softmax", lambda x: dict(_row_bias(x), softcap=5.0)),
    "capped": _attention(_from_logits),
    "causal": _attention(is_causal=True),
    "causal_bias": _attention(_shared_bias, is_causal=True),
    "causal_capped": _attention(_from_logits, is_causal=True),
    "window": _attention(local_window_size=_WINDOW),
    "window_bias": _attention(_shared_bias, local_window_size=_WINDOW),
    "wide_window": _attention(local_window_size=(1, 20_000)),
    "middle_softmax": _with("softmax", lambda x: dict(axis=1)),
    "middle_rms_norm": _with("rms_norm", _middle_scale),
    "middle_cross_entropy": _with("cross_entropy", _middle_labels),
    "middle_top_k": _with("top_k", lambda x: dict(axis=1)),
}
