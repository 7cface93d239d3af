"""A typical call of each float op on a given array. One entry puts an op in the shared tests."""

import jaxfused
from tests.ops.harness import check, coin_flips, integers
from tests.support import normal

cross_entropy = jaxfused.softmax_cross_entropy_with_integer_labels


def gain(x):
    return normal(x.shape[-1:], x.dtype, seed=3)


CALLS = {
    "softmax": lambda x: (jaxfused.softmax, dict(x=x)),
    "log_softmax": lambda x: (jaxfused.log_softmax, dict(x=x)),
    "masked_softmax": lambda x: (jaxfused.masked_softmax, dict(x=x, mask=coin_flips(x.shape))),
    "rms_norm": lambda x: (jaxfused.rms_norm, dict(x=x, scale=gain(x))),
    "add_rms_norm": lambda x: (
        jaxfused.add_rms_norm,
        dict(x=x, residual=normal(x.shape, x.dtype, seed=4), scale=gain(x)),
    ),
    "top_k": lambda x: (jaxfused.top_k, dict(x=x, k=min(x.shape[-1], 3))),
    "top_k_routing": lambda x: (jaxfused.top_k_routing, dict(logits=x, k=min(x.shape[-1], 2))),
    "cross_entropy": lambda x: (
        cross_entropy,
        dict(logits=x, labels=integers(x.shape[:-1], 0, max(x.shape[-1], 1))),
    ),
}
MOSAIC_OPS = ("softmax", "log_softmax", "rms_norm")
# Routing's kernels stop at 32,768 experts.
ANY_WIDTH_OPS = tuple(name for name in CALLS if name != "top_k_routing")


def check_call(name, implementation, x, **overrides):
    op, arguments = CALLS[name](x)
    return check(op, implementation, **{**arguments, **overrides})
