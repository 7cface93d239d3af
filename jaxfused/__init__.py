"""Fused GPU kernels for what XLA does badly in a transformer."""

from jaxfused._dispatch.explain import explain
from jaxfused._ops.experts.layer import mixture_of_experts
from jaxfused._ops.experts.pairs import combine, dispatch
from jaxfused._ops.experts.ragged_dot import ragged_dot
from jaxfused._ops.fuse import fuse
from jaxfused._ops.loss_head.cross_entropy import linear_cross_entropy
from jaxfused._ops.loss_head.distillation import linear_distillation_loss
from jaxfused._ops.loss_head.log_probs import linear_log_probs
from jaxfused._ops.losses.cross_entropy import softmax_cross_entropy_with_integer_labels
from jaxfused._ops.losses.distillation import distillation_loss
from jaxfused._ops.losses.log_probs import LogProbs, log_probs
from jaxfused._ops.norms.norms import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from jaxfused._ops.norms.rope import rms_norm_rope
from jaxfused._ops.routing.dispatch_plan import DispatchPlan, dispatch_plan, routing_bitmatrix
from jaxfused._ops.routing.routing import Routing, top_k_routing
from jaxfused._ops.sampling.sampling import sample
from jaxfused._ops.softmax.masked_softmax import masked_softmax
from jaxfused._ops.softmax.softmax import log_softmax, softmax
from jaxfused._ops.top_k.top_k import top_k

__all__ = [
    "DispatchPlan",
    "LogProbs",
    "Routing",
    "add_layer_norm",
    "add_rms_norm",
    "combine",
    "dispatch",
    "dispatch_plan",
    "distillation_loss",
    "explain",
    "fuse",
    "layer_norm",
    "linear_cross_entropy",
    "linear_distillation_loss",
    "linear_log_probs",
    "log_probs",
    "log_softmax",
    "masked_softmax",
    "mixture_of_experts",
    "ragged_dot",
    "rms_norm",
    "rms_norm_rope",
    "routing_bitmatrix",
    "sample",
    "softmax",
    "softmax_cross_entropy_with_integer_labels",
    "top_k",
    "top_k_routing",
]
