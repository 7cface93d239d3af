"""One record for each op, in the order of the tables. `record.Op` says what a record holds."""

from bench.ops.cross_entropy import CROSS_ENTROPY
from bench.ops.layer_norm import ADD_LAYER_NORM, LAYER_NORM
from bench.ops.log_probs import LOG_PROBS
from bench.ops.masked_softmax import MASKED_SOFTMAX
from bench.ops.rms_norm import ADD_RMS_NORM, RMS_NORM
from bench.ops.rms_norm_rope import RMS_NORM_ROPE
from bench.ops.routing import DISPATCH_PLAN, TOP_K_ROUTING
from bench.ops.sampling import SAMPLE
from bench.ops.softmax import LOG_SOFTMAX, SOFTMAX
from bench.ops.split_cross_entropy import SPLIT_CROSS_ENTROPY
from bench.ops.top_k import TOP_K

OPS = (
    SOFTMAX,
    LOG_SOFTMAX,
    MASKED_SOFTMAX,
    RMS_NORM,
    ADD_RMS_NORM,
    LAYER_NORM,
    ADD_LAYER_NORM,
    RMS_NORM_ROPE,
    CROSS_ENTROPY,
    SPLIT_CROSS_ENTROPY,
    LOG_PROBS,
    TOP_K_ROUTING,
    DISPATCH_PLAN,
    TOP_K,
    SAMPLE,
)
