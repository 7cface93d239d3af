"""`sample`."""

import functools
import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from jaxfused._dispatch.apply import apply
from jaxfused._dispatch.op import Apply
from jaxfused._dispatch.row_op import RowOp
from jaxfused._kernels.call import Arrays
from jaxfused._kernels.row import Row, gather, widen
from jaxfused._kernels.types import DType, Index, Size
from jaxfused._ops import checks
from jaxfused._ops.losses.log_probs import log_probs
from jaxfused._ops.sampling import rules
from jaxfused._ops.sampling.kernels import sampling as kernels

_MOST_CONSTANT_ROWS = 4096  # XLA spends a launch on an iota, and none on a constant.
_BLOCK = 128  # One float32 is too coarse for a vocabulary, so a draw picks a block, then a class.


@overload
def sample(
    key: ArrayLike,
    logits: ArrayLike,
    *,
    temperature: ArrayLike = ...,
    top_k: ArrayLike | None = ...,
    top_p: ArrayLike | None = ...,
    min_p: ArrayLike | None = ...,
    return_log_prob: Literal[False] = ...,
    axis_name: checks.AxisName = ...,
    implementation: str | None = ...,
) -> jax.Array: ...


@overload
def sample(
    key: ArrayLike,
    logits: ArrayLike,
    *,
    temperature: ArrayLike = ...,
    top_k: ArrayLike | None = ...,
    top_p: ArrayLike | None = ...,
    min_p: ArrayLike | None = ...,
    return_log_prob: Literal[True],
    axis_name: checks.AxisName = ...,
    implementation: str | None = ...,
) -> tuple[jax.Array, jax.Array]: ...


def sample(
    key: ArrayLike,
    logits: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    return_log_prob: bool = False,
    axis_name: checks.AxisName = None,
    implementation: str | None = None,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """Draw one token for each row of logits, exactly and without a sort.

    Each option is a number, or an array that broadcasts to the rows, so one compiled step can serve
    requests that differ. The options apply in the order below, which is Hugging Face's. A number
    that is infinite or out of range is an error. An array's entry is read as each option says.

    The best token is always kept, tied tokens are kept or dropped together, and `-inf` is never
    drawn.

    Args:
        key: One key, typed or raw, from which the rows draw independently. For a key for each row,
            use `jax.vmap`. Inside a `shard_map` that splits the rows, fold `jax.lax.axis_index`
            into the key, or every device draws the same random numbers.
        logits: Scores, with the classes along the last axis.
        temperature: Divides the logits. At 0 the token is the first largest logit. In an array, a
            negative entry or NaN counts as 0.
        top_k: Keeps the logits that are at least the k-th largest. 0, a negative number, or more
            than there are classes keeps all. If no row needs it, leave it out: an array of zeros
            gives the same distribution, but top-p on flat rows then takes half as long again.
        top_p: Keeps a token if the strictly more probable ones, renormalised after `top_k`, sum to
            less than this. An array is clipped to [0, 1], and NaN keeps all.
        min_p: Keeps a token whose probability is at least this share of the largest. An array is
            read as for `top_p`.
        return_log_prob: Whether to return each token's log-probability too, which takes no second
            pass. It is that under `softmax(logits / temperature)` before any filter, as `log_probs`
            gives it, and has the same gradient. A greedy row uses a temperature of 1.
        axis_name: Inside `shard_map`, the mesh axis or axes over which the classes are split.
            They are gathered, and tokens count along the whole row.
        implementation: The back end. None picks the fastest that can run the call.

    Returns:
        One int32 token for each row. A row with a NaN, or with nothing but `-inf`, gives -1. A row
        with `+inf` gives the first such token. With `return_log_prob`, the tokens and their
        log-probabilities, in at least float32. Those of all three kinds of row are NaN.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import jaxfused
        >>> key, logits = jax.random.key(0), jnp.log(jnp.array([0.15, 0.5, 0.05, 0.3]))
        >>> print(jnp.unique(jaxfused.sample(key, jnp.tile(logits, (1000, 1)), top_p=0.7)))
        [1 3]
        >>> requests = dict(temperature=jnp.array([0.0, 0.8]), top_k=jnp.array([0, 1]))
        >>> print(jax.jit(jaxfused.sample)(key, jnp.stack([logits, -logits]), **requests))
        [1 2]
        >>> token, log_prob = jaxfused.sample(key, logits, top_k=1, return_log_prob=True)
        >>> print(token, f"{jnp.exp(log_prob):.2f}")
        1 0.50
    """
    words, logits = _words(key), checks.floats("logits", logits)
    checks.has_axes("logits", logits, 1, "a last axis of classes")
    row, rows = checks.row(-1, logits.ndim, axis_name), logits.shape[:-1]

    def per_row(name: str, array: jax.Array) -> jax.Array:
        checks.broadcasts_to(name, array, rows, of="the rows")
        return array[..., None]

    def real(name: str, value: ArrayLike | None, off: float, most: float) -> jax.Array | None:
        if isinstance(value, numbers.Real | np.generic):
            number = checks.number(name, value, 0, most)
            value = None if number == off else number
        return None if value is None else per_row(name, checks.parameter(name, value, logits))

    def count(name: str, value: ArrayLike | None) -> jax.Array | None:
        if isinstance(value, numbers.Real | np.generic):
            number = checks.index(name, value)
            value = None if number <= 0 else number  # Servers use both 0 and -1 for "off".
        return None if value is None else per_row(name, checks.indices(name, value))

    options = rules.Options(
        temperature=real("temperature", temperature, off=1, most=math.inf),
        top_k=count("top_k", top_k),
        top_p=real("top_p", top_p, off=1, most=1),
        min_p=real("min_p", min_p, off=0, most=1),
    )
    op = Sample(row, checks.flag("return_log_prob", return_log_prob))
    operands = dict(logits=lax.stop_gradient(logits), key=words, row=_numbered(rows))
    results = apply(op, implementation, **operands, **lax.stop_gradient(options)._asdict())
    tokens = results["token"].squeeze(-1)
    if not op.with_log_prob:
        return tokens
    given = None if options.temperature is None else options.temperature[..., 0]
    log_prob = results["log_prob"].squeeze(-1)
    return tokens, _with_gradient(row, implementation, log_prob, tokens, logits, given)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _with_gradient(
    row: Row, implementation: str | None, log_prob: jax.Array, *_: jax.Array | None
) -> jax.Array:
    """The sampler's `log_prob`, with the derivative of `log_probs` at its tokens."""
    return log_prob


@functools.partial(_with_gradient.defjvp, symbolic_zeros=True)
def _with_gradient_jvp(
    row: Row,
    implementation: str | None,
    primals: tuple[jax.Array, jax.Array, jax.Array, jax.Array | None],
    tangents: tuple[jax.Array | SymbolicZero | None, ...],
) -> tuple[jax.Array, jax.Array]:
    _, tokens, logits, temperature = primals
    named = zip(("logits", "temperature"), primals[2:], tangents[2:], strict=True)
    free = {name: pair for name, *pair in named if isinstance(pair[1], jax.Array)}

    def again(arrays: Arrays) -> jax.Array:
        own = arrays.get("temperature", temperature)
        return log_probs(
            arrays.get("logits", logits),
            tokens,
            temperature=1.0 if own is None else jnp.where(own > 0, own, 1),
            axis_name=row.mesh_axes,
            implementation=implementation,
        ).log_prob

    values, changes = ({name: pair[side] for name, pair in free.items()} for side in (0, 1))
    return _with_gradient(row, implementation, *primals), jax.jvp(again, [values], [changes])[1]


def _words(key: ArrayLike) -> jax.Array:
    """Two uint32s from a key. A kernel hashes them, which spares XLA a launch for random bits."""
    key, how = checks.unwrapped(key), "Pass a key from jax.random.key, and then the logits."
    if not isinstance(key, jax.Array | np.ndarray):
        raise TypeError(f"key has type {type(key).__name__}. {how}")
    given = jnp.asarray(key)
    try:
        is_typed = jnp.issubdtype(given.dtype, jax.dtypes.prng_key)
        key = given if is_typed else jax.random.wrap_key_data(given)
    except TypeError as error:
        raise TypeError(f"key is {given.dtype}{list(given.shape)}. {how}") from error
    if key.ndim:
        raise ValueError(
            f"key is a batch of keys of shape {key.shape}. Pass one key, which serves all the "
            "rows, or give each row its own with jax.vmap(jaxfused.sample)."
        )
    words = jax.random.key_data(key)
    if words.shape != (2,):
        return jax.random.bits(key, (2,), jnp.uint32)
    if jax.debug_key_reuse.value:
        jax.random.bits(key)  # Only a draw marks a key as spent.
    return words


def _numbered(rows: Sequence[Size]) -> jax.Array:
    """Each row's number, from which it gets its own random numbers."""
    count = math.prod(rows)
    is_few = isinstance(count, int) and count <= _MOST_CONSTANT_ROWS
    arange = np.arange(count, dtype=np.uint32) if is_few else jnp.arange(count, dtype=np.uint32)
    return jnp.asarray(arange.reshape(*rows, 1))


@dataclass(frozen=True)
class Sample(RowOp):
    """Draws tokens. `row` numbers the rows before any mesh splits them, and `key` is two words."""

    with_log_prob: bool = False

    name = "sample"
    kernels = kernels.SAMPLE
    splits = False
    replicated = ("key", "row", "token", "log_prob", *rules.Options._fields)

    def in_steps(self) -> Callable[..., Arrays] | None:
        return self._gathered if self.row.across else None

    def _gathered(self, apply: Apply, logits: jax.Array, **others: jax.Array) -> Arrays:
        whole = lax.all_gather(logits, self.row.mesh_axes, axis=logits.ndim - 1, tiled=True)
        return apply(Sample(Row(), self.with_log_prob), logits=whole, **others)

    def reference(
        self, logits: jax.Array, key: jax.Array, row: jax.Array, **given: jax.Array
    ) -> Arrays:
        x = widen(logits)
        if logits.shape[-1] == 0:
            nothing = (
                {"log_prob": jnp.full(row.shape, jnp.nan, x.dtype)} if self.with_log_prob else {}
            )
            return {"token": jnp.full(row.shape, -1, jnp.int32), **nothing}
        given = {name: a if name == "top_k" else a.astype(x.dtype) for name, a in given.items()}
        options, peak = rules.Options(**given), x.max(-1, keepdims=True)
        scale = rules.scale_of(options.temperature)
        masses = unfiltered = jnp.exp2((x - peak) * scale)
        keyed = logits.dtype if logits.dtype.itemsize == 2 else x.dtype
        if options.top_k is not None:
            k = jnp.where(options.top_k > 0, options.top_k, jnp.iinfo(jnp.int32).max)
            masses = jnp.where(x > _floor(x, np.int32(1), k, peak, keyed), masses, 0)
        floor = options.min_p_floor(peak)
        if options.top_p is not None:
            nucleus = options.nucleus(self.row.sum(masses))
            floor = jnp.maximum(floor, _floor(x, masses, nucleus, peak, keyed))
        greedy = options.is_greedy(peak)
        masses = jnp.where(greedy, x == peak, jnp.where(x > floor, masses, 0))
        # XLA would move a broadcast through the hash a step at a time, and log an error at 50.
        shares = rules.uniforms((key[..., :1], key[..., 1:]), lax.optimization_barrier(row), 0)
        token = _draw(masses, *(jnp.where(greedy, 0, share) for share in shares))
        valid = (peak > -jnp.inf) & ~jnp.isnan(x).any(-1, keepdims=True)
        results = {"token": jnp.where(valid, token, -1)}
        if self.with_log_prob:
            gap = gather(x, token) - peak
            results["log_prob"] = rules.log_prob(gap, scale, self.row.sum(unfiltered))
        return results


def _floor(
    x: jax.Array, weights: Index, least: jax.Array, peak: jax.Array, dtype: DType
) -> jax.Array:
    """The highest float of `dtype` above which the `weights` sum to `least` or more, or `-inf`."""

    def halve(_: Index, ends: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        middle = rules.midpoint(*ends)
        above = jnp.where(x > rules.value_of(middle, dtype), weights, 0).sum(-1, keepdims=True)
        reached = above >= least
        return jnp.where(reached, middle, ends[0]), jnp.where(reached, ends[1], middle)

    ends = rules.keys_up_to(peak, dtype)
    return rules.value_of(lax.fori_loop(0, 8 * dtype.itemsize, halve, ends)[0], dtype)


def _draw(masses: jax.Array, first_share: jax.Array, second_share: jax.Array) -> jax.Array:
    def among(masses: jax.Array, share: jax.Array) -> jax.Array:
        return rules.drawn(masses, share * masses.sum(-1, keepdims=True))[..., None]

    *rows, width = masses.shape
    count = (width + _BLOCK - 1) // _BLOCK
    if count == 1:
        return among(masses, second_share)
    padded = jnp.pad(masses, [*[(0, 0)] * len(rows), (0, count * _BLOCK - width)])
    blocks = padded.reshape(*rows, count, _BLOCK)
    block = among(blocks.sum(-1), first_share)
    own = jnp.take_along_axis(blocks, block[..., None], -2, mode="clip").squeeze(-2)
    return block * _BLOCK + among(own, second_share)
