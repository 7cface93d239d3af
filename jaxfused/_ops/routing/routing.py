"""`top_k_routing`: which experts each token goes to, and with what weights."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxfused._dispatch.apply import apply
from jaxfused._dispatch.op import Apply, Differentiable, Wanted
from jaxfused._dispatch.row_op import RowOp
from jaxfused._kernels.call import Arrays
from jaxfused._kernels.row import Row, gather, widen
from jaxfused._ops import checks
from jaxfused._ops.routing.kernels import routing as kernels
from jaxfused._ops.routing.router import SCORES, Router, SoftmaxSums, competing
from jaxfused._ops.rows import largest, scatter


class Routing(NamedTuple):
    """The experts chosen for each token, best first.

    Attributes:
        weights: Each chosen expert's weight, of shape `(..., k)`.
        indices: The chosen experts as int32, of the same shape.
    """

    weights: jax.Array
    indices: jax.Array


def top_k_routing(
    logits: ArrayLike,
    k: int,
    *,
    score: str = "softmax",
    renormalize: bool = True,
    selection_bias: ArrayLike | None = None,
    num_groups: int = 1,
    top_groups: int | None = None,
    scale: ArrayLike = 1.0,
    indices: ArrayLike | None = None,
    token_mask: ArrayLike | None = None,
    implementation: str | None = None,
) -> Routing:
    """Pick `k` experts for each token, and give each a weight.

    The defaults give a softmax over the `k` largest logits. These options give some known routers:

    | Model | Experts | `k` | Options |
    |---|---|---|---|
    | Mixtral | 8 | 2 | |
    | gpt-oss | 128 | 4 | |
    | Qwen3 | 128 | 8 | |
    | Qwen3.5 | 512 | 10 | |
    | Llama 4 | 16 | 1 | `score="sigmoid", renormalize=False` |
    | DeepSeek-V2 | 160 | 6 | `renormalize=False, num_groups=8, top_groups=3, scale=16.0` |
    | Kimi K2 | 384 | 8 | `score="sigmoid", selection_bias=bias, scale=2.827` |
    | DeepSeek-V3 | 256 | 8 | As Kimi K2, but `num_groups=8, top_groups=4, scale=2.5` |

    Args:
        logits: The router's logits, of shape `(..., experts)`.
        k: How many experts a token gets.
        score: `"softmax"` over all experts, `"sigmoid"`, `"sqrt_softplus"`, or `"identity"`. With
            the last, the weights are the chosen logits and are never renormalised.
        renormalize: Makes the chosen scores sum to 1.
        selection_bias: `(experts,)`, added to the scores for ranking only. Its gradient is 0.
        num_groups: Splits the experts into this many groups of neighbours.
        top_groups: Only this many of the best groups compete, and None means all. A group counts
            as the sum of its two best biased scores, or without a bias as its best score.
        scale: Multiplies the weights last. It is one number, which may be traced and then has a
            gradient.
        indices: A recorded choice of shape `(..., k)`, to replay in that order. An index out of
            range is padding.
        token_mask: Of shape `(...)`, and false for padding. Padding has a weight and a gradient of
            0, and its index is the number of experts.
        implementation: The back end. None picks the fastest that can run the call.

    Returns:
        The `weights`, in the dtype of `logits`, and the experts' `indices`. Both have shape
        `(..., k)`, with the best expert first.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxfused
        >>> logits = jnp.array([[0.0, 2.0, 1.0, -1.0], [3.0, 0.0, 3.0, 0.0]])
        >>> weights, experts = jaxfused.top_k_routing(logits, 2)
        >>> print(*(f"{weight:.2f}" for weight in weights[0]), experts.tolist())
        0.73 0.27 [[1, 2], [0, 2]]
    """
    logits = checks.floats("logits", logits)
    checks.has_axes("logits", logits, 1, "an axis of experts")
    *tokens, experts = logits.shape
    if not (isinstance(score, str) and score in SCORES):
        raise ValueError(f"score is {score!r}. Use one of {', '.join(map(repr, SCORES))}.")
    k = checks.k_of(checks.integer("k", k), experts, "the number of experts")
    groups = _groups(experts, k, num_groups, top_groups)
    renormalize = checks.flag("renormalize", renormalize) and score != "identity"
    scale = checks.unwrapped(scale)
    traced = isinstance(scale, jax.core.Tracer)
    if traced and jnp.ndim(scale):
        raise ValueError(f"scale has shape {jnp.shape(scale)}. Pass one number, of shape ().")
    router = Router(k, score, renormalize, *groups, 1 if traced else checks.number("scale", scale))

    if selection_bias is not None:
        selection_bias = checks.parameter("selection_bias", selection_bias, logits)
        selection_bias = lax.stop_gradient(selection_bias)
        if selection_bias.shape != (experts,):
            raise ValueError(
                f"selection_bias has shape {selection_bias.shape}. Give it one value an expert: "
                f"shape {(experts,)}."
            )
    if indices is not None:
        indices, selection_bias = checks.indices("indices", indices), None
        if indices.shape != (*tokens, k):
            raise ValueError(
                f"indices has shape {indices.shape}. Give it k experts a token: "
                f"shape {(*tokens, k)}."
            )
    token_mask = checks.mask("token_mask", token_mask)
    checks.broadcasts_to("token_mask", token_mask, tokens, of="logits without its last axis")
    results = apply(
        Route(Row(), router),
        implementation,
        logits=widen(logits) if traced else logits,  # The weights are rounded once, below.
        bias=selection_bias,
        replay=indices,
        token_mask=None if token_mask is None else token_mask[..., None],
    )
    weights, indices = results["weights"], results["indices"]
    if traced:
        weights *= checks.floats("scale", scale).astype(weights.dtype)
        weights = jnp.where(indices < experts, weights, 0).astype(logits.dtype)
    return Routing(weights, indices)


def _groups(experts: int, k: int, num_groups: int, top_groups: int | None) -> tuple[int, int]:
    """The checked numbers of groups and of kept groups. Keeping all is the same as one group."""
    groups = checks.integer("num_groups", num_groups, least=1)
    if experts % groups:
        raise ValueError(f"num_groups is {groups}. It must divide the {experts} experts.")
    kept = groups if top_groups is None else checks.integer("top_groups", top_groups, least=1)
    if kept > groups:
        raise ValueError(f"top_groups is {kept}. It must be at most num_groups, {groups}.")
    if k > kept * (experts // groups):
        raise ValueError(
            f"k is {k}, but top_groups={kept} groups hold only {kept * (experts // groups)} "
            "experts. Lower k or raise top_groups."
        )
    return (1, 1) if kept == groups else (groups, kept)


@dataclass(frozen=True)
class Route(RowOp, Differentiable):
    router: Router

    name = "top_k_routing"
    kernels = kernels.FORWARD
    differentiable = ("weights",)
    splits = False

    def reference(
        self,
        logits: jax.Array,
        bias: jax.Array | None = None,
        replay: jax.Array | None = None,
        token_mask: jax.Array | None = None,
    ) -> Arrays:
        router, wide, experts = self.router, widen(logits), logits.shape[-1]
        softmax_sums = self.row.peak_and_total(wide)
        indices = self._choose(logits, bias, softmax_sums) if replay is None else replay
        valid = jnp.ones(indices.shape, bool) if token_mask is None else token_mask.astype(bool)
        if replay is not None:
            valid &= (indices >= 0) & (indices < experts)
        chosen = jnp.take_along_axis(wide, indices, -1, mode="clip")
        indices = jnp.where(valid, indices, experts)
        weights = router.weights(chosen, valid, softmax_sums) if router.k else chosen
        return {"weights": (weights * router.scale).astype(logits.dtype), "indices": indices}

    def _choose(
        self, logits: jax.Array, bias: jax.Array | None, softmax_sums: SoftmaxSums
    ) -> jax.Array:
        router, wide = self.router, widen(logits)
        ranking = wide if router.groups > 1 else logits  # Widening can lose a NaN's sign.
        if bias is not None:
            ranking = competing(router.scores(wide, softmax_sums) + bias.astype(wide.dtype))
        if router.groups > 1:
            size = logits.shape[-1] // router.groups
            grouped = competing(ranking).reshape(*logits.shape[:-1], router.groups, size)
            if bias is None or size == 1:
                group_scores = grouped.max(-1)
            else:
                group_scores = competing(lax.top_k(grouped, 2)[0].sum(-1))
            best = largest(group_scores, router.top_groups)
            kept = (best[..., None] == jnp.arange(router.groups)).any(-2)
            ranking = jnp.where(kept[..., None], grouped, -jnp.inf).reshape(logits.shape)
        return largest(ranking, router.k)

    def keeps(self, wanted: Wanted) -> tuple[str, ...]:
        return "logits", "indices", "replay"

    def backward(self, apply: Apply, wanted: Wanted, kept: Arrays) -> Arrays:
        replayed = kept.pop("replay", None) is not None
        return apply(RouteBackward(self.row, self.router, may_repeat=replayed), **kept)


@dataclass(frozen=True)
class RouteBackward(RowOp):
    router: Router
    may_repeat: bool  # Whether a token can have the same expert twice.

    name = "top_k_routing_backward"
    kernels = kernels.BACKWARD
    splits = False

    def reference(self, logits: jax.Array, indices: jax.Array, dweights: jax.Array) -> Arrays:
        router, experts = self.router, logits.shape[-1]
        valid = indices < experts
        # Padding may hold anything, NaN included.
        wide = jnp.where(valid.any(-1, keepdims=True), widen(logits), 0)
        softmax_sums = self.row.peak_and_total(wide)
        dchosen = widen(dweights)
        if router.k:
            dchosen = router.gradients(widen(gather(logits, indices)), valid, softmax_sums, dchosen)
        dlogits = scatter(dchosen, indices, experts)
        if router.weighs_whole_row:
            dlogits -= router.scores(wide, softmax_sums) * dchosen.sum(-1, keepdims=True)
        return {"dlogits": dlogits.astype(logits.dtype)}
