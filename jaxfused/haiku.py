"""A drop-in replacement for `haiku.RMSNorm`."""

import haiku as hk
import jax
import jax.numpy as jnp

import jaxfused
from jaxfused._layers import arguments

__all__ = ["RMSNorm"]


class RMSNorm(hk.RMSNorm):
    """`haiku.RMSNorm` on `jaxfused.rms_norm`, with the same arguments and parameters.

    Half precision is computed in float32, where Haiku rounds every step. Haiku's own code runs
    for a `param_axis` other than `axis`.
    """

    def __call__(self, inputs: jax.Array) -> jax.Array:
        x = jnp.asarray(inputs)
        scale_axes = self.param_axis if self.create_scale else None
        if not arguments.norm_is_fusable(x, self.axis, scale_axes, self.eps):
            return super().__call__(x)

        axes = arguments.sorted_axes(self.axis, x.ndim)
        if not self.create_scale:
            return jaxfused.rms_norm(x, axis=axes, epsilon=self.eps)

        shape = tuple(x.shape[axis] for axis in axes)
        padded_shape = tuple(size if axis in axes else 1 for axis, size in enumerate(x.shape))
        # Haiku stores a scale at the input's rank, unless it spans the last axis alone.
        stored_shape = shape if axes == (x.ndim - 1,) else padded_shape
        scale = hk.get_parameter("scale", stored_shape, x.dtype, init=self.scale_init)
        return jaxfused.rms_norm(
            x, scale.reshape(shape), axis=axes, epsilon=self.eps, dtype=jnp.result_type(x, scale)
        )
