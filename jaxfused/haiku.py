"""Drop-in replacements for `haiku.RMSNorm` and `haiku.LayerNorm`."""

import contextlib
from collections.abc import Callable

import haiku as hk
import jax
import jax.numpy as jnp

import jaxfused
from jaxfused._layers import arguments

__all__ = ["LayerNorm", "RMSNorm"]


def _weight(layer: hk.Module, name: str, x: jax.Array, axes: tuple[int, ...]) -> jax.Array | None:
    """Get or create the parameter `name` as Haiku's own layer does, if the layer has one."""
    if not getattr(layer, f"create_{name}"):
        return None
    shape = tuple(x.shape[axis] for axis in axes)
    padded_shape = tuple(size if axis in axes else 1 for axis, size in enumerate(x.shape))
    # Haiku stores a weight at the input's rank, unless it spans the last axis alone.
    stored_shape = shape if axes == (x.ndim - 1,) else padded_shape
    init = getattr(layer, f"{name}_init")
    return hk.get_parameter(name, stored_shape, x.dtype, init=init).reshape(shape)


def _fused(
    norm: Callable[..., jax.Array],
    layer: hk.RMSNorm | hk.LayerNorm,
    x: jax.Array,
    axes: tuple[int, ...],
    *weight_names: str,
) -> jax.Array:
    weights = [_weight(layer, name, x, axes) for name in weight_names]
    dtype = jnp.result_type(x, *(weight for weight in weights if weight is not None))
    return norm(x, *weights, axis=axes, epsilon=layer.eps, dtype=dtype)


def _policy_of(
    original: type[hk.Module], ours: type[hk.Module]
) -> contextlib.AbstractContextManager[None]:
    """Give our class the mixed-precision policy of Haiku's, unless it has one of its own.

    Haiku looks a policy up by a module's exact class, just before it enters a method. So each
    public class sets the policy in a transparent `__call__`, and its base class does the work.
    """
    policy = hk.mixed_precision.get_policy(original)
    if policy is None or hk.mixed_precision.get_policy(ours) is not None:
        return contextlib.nullcontext()
    return hk.mixed_precision.push_policy(ours, policy)


class _RMSNorm(hk.RMSNorm):
    def __call__(self, inputs: jax.Array) -> jax.Array:
        x = jnp.asarray(inputs)
        weight_axes = self.param_axis if self.create_scale else None
        if axes := arguments.norm_axes(x, self.axis, weight_axes, self.eps):
            return _fused(jaxfused.rms_norm, self, x, axes, "scale")
        return super().__call__(x)


class _LayerNorm(hk.LayerNorm):
    def __call__(
        self, inputs: jax.Array, scale: jax.Array | None = None, offset: jax.Array | None = None
    ) -> jax.Array:
        x = jnp.asarray(inputs)
        weight_axes = self.param_axis if self.create_scale or self.create_offset else None
        axes = arguments.norm_axes(x, self.axis, weight_axes, self.eps)
        if axes and scale is None and offset is None:
            return _fused(jaxfused.layer_norm, self, x, axes, "scale", "offset")
        return super().__call__(x, scale, offset)


class RMSNorm(_RMSNorm):
    """`haiku.RMSNorm`, computed by `jaxfused.rms_norm`.

    This subclass has the same arguments, module name, parameters and result dtype, so a checkpoint
    saved by either class loads in the other. A mixed-precision policy for `haiku.RMSNorm` holds
    for it too. It computes half precision in float32, where Haiku rounds every step.

    Haiku's own code runs for a `param_axis` other than `axis`, an `eps` that is an array, and
    dtypes other than float32, bfloat16 and float16.

    Examples:
        >>> import haiku as hk, jax, jax.numpy as jnp, jaxfused.haiku
        >>> model = hk.transform(lambda x: jaxfused.haiku.RMSNorm(axis=-1)(x))
        >>> params = model.init(jax.random.key(0), jnp.ones((2, 64)))
        >>> jax.tree.map(jnp.shape, params)
        {'rms_norm': {'scale': (64,)}}
    """

    @hk.transparent
    def __call__(self, inputs: jax.Array) -> jax.Array:
        with _policy_of(hk.RMSNorm, RMSNorm):
            return super().__call__(inputs)


class LayerNorm(_LayerNorm):
    """`haiku.LayerNorm`, computed by `jaxfused.layer_norm`.

    This subclass has the same arguments, module name, parameters and result dtype, so a checkpoint
    saved by either class loads in the other. A mixed-precision policy for `haiku.LayerNorm` holds
    for it too. It computes half precision in float32, and ignores `use_fast_variance`.

    Haiku's own code runs for a `scale` or `offset` that is passed to the call, a `param_axis`
    other than `axis`, an `eps` that is an array, and dtypes other than float32, bfloat16 and
    float16.

    Examples:
        >>> import haiku as hk, jax, jax.numpy as jnp, jaxfused.haiku
        >>> model = hk.transform(lambda x: jaxfused.haiku.LayerNorm(-1, True, True)(x))
        >>> params = model.init(jax.random.key(0), jnp.ones((2, 64)))
        >>> jax.tree.map(jnp.shape, params)
        {'layer_norm': {'offset': (64,), 'scale': (64,)}}
    """

    @hk.transparent
    def __call__(
        self, inputs: jax.Array, scale: jax.Array | None = None, offset: jax.Array | None = None
    ) -> jax.Array:
        # Interceptors see the arguments, so they get no more than a plain call has.
        weights = () if scale is None and offset is None else (scale, offset)
        with _policy_of(hk.LayerNorm, LayerNorm):
            return super().__call__(inputs, *weights)
