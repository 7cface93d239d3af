"""One record an op, which puts it in every shared test: shapes, transformations and meshes."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax

import jaxfused
from tests.dispatch import plain
from tests.ops import distillation_oracle, harness, norm_oracles, oracles, selection_oracles
from tests.ops.harness import check, coin_flips, integers
from tests.support import normal

cross_entropy = jaxfused.softmax_cross_entropy_with_integer_labels


class Record(NamedTuple):
    function: Callable
    signature: str  # A change to it needs an upgrade step in the changelog.
    arguments: Callable  # Those of a typical call on a given array, by keyword.
    oracle: Callable  # In float64 NumPy, as in `oracles.py`.
    plain: Callable | None  # What a user would write in JAX. None if `dispatch/ops.py` has it.
    widest: int | None = None  # The most columns that its kernels take.


def gain(x, seed=3):
    return normal(x.shape[-1:], x.dtype, seed)


def _residual(x):
    return normal(x.shape, x.dtype, seed=4)


def _labelled(x):
    return dict(logits=x, labels=integers(x.shape[:-1], 0, max(x.shape[-1], 1)))


def _rotation(x):
    """An odd feature is left over. The tables are random, so that neither passes for the other."""
    shape = (*x.shape[-2:-1], x.shape[-1] // 2)
    tables = dict(cos=normal(shape, seed=5), sin=normal(shape, seed=6))
    return tables | (dict(rotary_dim=x.shape[-1] - 1) if x.shape[-1] % 2 else {})


_SPLIT = "axis_name=None, implementation=None"
_SOFTMAX = f"x, axis=-1, where=None, *, approximate=False, {_SPLIT}"
_NORM = f"*, axis=-1, epsilon=1e-06, scale_offset=0.0, dtype=None, {_SPLIT}"

# By the name that `explain` gives.
RECORDS = {
    "softmax": Record(jaxfused.softmax, _SOFTMAX, lambda x: dict(x=x), oracles.softmax, None),
    "log_softmax": Record(
        jaxfused.log_softmax, _SOFTMAX, lambda x: dict(x=x), oracles.log_softmax, jax.nn.log_softmax
    ),
    "masked_softmax": Record(
        jaxfused.masked_softmax,
        "x, mask=None, *, bias=None, scale=1.0, softcap=None, is_causal=False, "
        "local_window_size=None, sinks=None, dtype=None, implementation=None",
        lambda x: dict(x=x, mask=coin_flips(x.shape)),
        oracles.masked_softmax,
        None,
    ),
    "rms_norm": Record(
        jaxfused.rms_norm,
        f"x, scale=None, {_NORM}",
        lambda x: dict(x=x, scale=gain(x)),
        norm_oracles.rms_norm,
        plain.rms_norm,
    ),
    "add_rms_norm": Record(
        jaxfused.add_rms_norm,
        f"x, residual, scale=None, {_NORM}",
        lambda x: dict(x=x, residual=_residual(x), scale=gain(x)),
        functools.partial(norm_oracles.after_sum, norm_oracles.rms_norm),
        functools.partial(plain.after_sum, plain.rms_norm),
    ),
    "layer_norm": Record(
        jaxfused.layer_norm,
        f"x, scale=None, bias=None, {_NORM}",
        lambda x: dict(x=x, scale=gain(x), bias=gain(x, seed=5)),
        norm_oracles.layer_norm,
        plain.layer_norm,
    ),
    "add_layer_norm": Record(
        jaxfused.add_layer_norm,
        f"x, residual, scale=None, bias=None, {_NORM}",
        lambda x: dict(x=x, residual=_residual(x), scale=gain(x), bias=gain(x, seed=5)),
        functools.partial(norm_oracles.after_sum, norm_oracles.layer_norm),
        functools.partial(plain.after_sum, plain.layer_norm),
    ),
    "rms_norm_rope": Record(
        jaxfused.rms_norm_rope,
        "x, scale, cos, sin, *, epsilon=1e-06, scale_offset=0.0, interleaved=False, "
        "rotary_dim=None, dtype=None, implementation=None",
        lambda x: dict(x=x, scale=gain(x), **_rotation(x)),
        norm_oracles.rms_norm_rope,
        plain.rms_norm_rope,
        widest=2048,
    ),
    "top_k": Record(
        jaxfused.top_k,
        f"operand, k, *, axis=-1, is_stable=True, {_SPLIT}",
        lambda x: dict(operand=x, k=min(x.shape[-1], 3)),
        selection_oracles.top_k,
        lambda operand, k: jax.lax.top_k(operand, k),
    ),
    "top_k_routing": Record(
        jaxfused.top_k_routing,
        "logits, k, *, score='softmax', renormalize=True, selection_bias=None, num_groups=1, "
        "top_groups=None, scale=1.0, indices=None, token_mask=None, implementation=None",
        lambda x: dict(logits=x, k=min(x.shape[-1], 2)),
        selection_oracles.top_k_routing,
        plain.softmax_routing,
        widest=32_768,
    ),
    "cross_entropy": Record(
        cross_entropy,
        "logits, labels, axis=-1, where=None, *, ignore_index=None, label_smoothing=0.0, "
        f"z_loss=0.0, softcap=None, {_SPLIT}",
        _labelled,
        oracles.softmax_cross_entropy_with_integer_labels,
        plain.cross_entropy,
    ),
    "log_probs": Record(
        jaxfused.log_probs,
        f"logits, labels, *, temperature=1.0, softcap=None, ignore_index=None, {_SPLIT}",
        _labelled,
        oracles.log_probs,
        plain.log_probs,
    ),
    "distillation_loss": Record(
        jaxfused.distillation_loss,
        f"logits, teacher_logits, *, beta=0.0, temperature=1.0, {_SPLIT}",
        lambda x: dict(logits=x, teacher_logits=_residual(x)),
        distillation_oracle.distillation_loss,
        plain.distillation_loss,
    ),
}

harness.ORACLES.update({record.function: record.oracle for record in RECORDS.values()})
CALLS = {name: lambda x, r=r: (r.function, r.arguments(x)) for name, r in RECORDS.items()}
MOSAIC_OPS = ("softmax", "log_softmax", "rms_norm", "layer_norm", "add_layer_norm")


def taking(width):
    """The ops whose kernels take rows this wide."""
    return [name for name, record in RECORDS.items() if width <= (record.widest or width)]


def sharing_weights(fn, apply):
    """`apply(fn, rows)`, as a function of all the arrays. `fn` keeps the weights to itself."""

    def applied(**arrays):
        names = [name for name, a in arrays.items() if a.ndim == 1 and harness.is_float(a)]
        weights = {name: arrays.pop(name) for name in names}
        return apply(functools.partial(fn, **weights), arrays)

    return applied


def check_call(name, implementation, x, **overrides):
    op, arguments = CALLS[name](x)
    return check(op, implementation, **{**arguments, **overrides})
