"""Fused GPU kernels for the row-wise ops of a transformer."""

from jaxfused._dispatch.explain import explain
from jaxfused._ops.cross_entropy import softmax_cross_entropy_with_integer_labels
from jaxfused._ops.dispatch_plan import DispatchPlan, dispatch_plan, routing_bitmatrix
from jaxfused._ops.log_probs import LogProbs, log_probs
from jaxfused._ops.masked_softmax import masked_softmax
from jaxfused._ops.norms import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from jaxfused._ops.rope import rms_norm_rope
from jaxfused._ops.routing import Routing, top_k_routing
from jaxfused._ops.sampling import sample
from jaxfused._ops.softmax import log_softmax, softmax
from jaxfused._ops.top_k import top_k

__all__ = [
    "DispatchPlan",
    "LogProbs",
    "Routing",
    "add_layer_norm",
    "add_rms_norm",
    "dispatch_plan",
    "explain",
    "layer_norm",
    "log_probs",
    "log_softmax",
    "masked_softmax",
    "rms_norm",
    "rms_norm_rope",
    "routing_bitmatrix",
    "sample",
    "softmax",
    "softmax_cross_entropy_with_integer_labels",
    "top_k",
    "top_k_routing",
]
