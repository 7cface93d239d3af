"""The steps for an expert's middle. `_ops/experts/kernels/hidden.py` describes their arrays."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxfused._dispatch.matrix_op import Step
from jaxfused._kernels.call import Arrays
from jaxfused._kernels.row import widen
from jaxfused._ops.experts.activation import Activation
from jaxfused._ops.experts.kernels import hidden as kernels
from jaxfused._ops.experts.kernels.hidden import PRE_ACTIVATIONS
from jaxfused._ops.experts.products import grouped
from jaxfused._ops.rows import take_rows


@dataclass(frozen=True)
class _Middle(Step):
    precision: lax.Precision
    activation: Activation
    k: Any

    def _tokens(self, x: jax.Array, order: jax.Array) -> jax.Array:
        return take_rows(x, order // jax.core.max_dim(self.k, 1))


def _by_token(rows: jax.Array, order: jax.Array) -> jax.Array:
    return jnp.zeros_like(rows).at[order].set(rows, unique_indices=True)


@dataclass(frozen=True)
class Hidden(_Middle):
    saves: bool

    kernels = kernels.FORWARD

    def reference(
        self, x: jax.Array, order: jax.Array, edges: jax.Array, matrices: Any = None, **weights: Any
    ) -> Arrays:
        rows = self._tokens(x, order)
        products = {
            saved: grouped(rows, weights[name], edges, matrices, self.precision)
            for name, saved in PRE_ACTIVATIONS.items()
            if name in weights
        }
        hidden, *_ = self.activation.with_slopes(*products.values())
        saved = {n: _by_token(p.astype(x.dtype), order) for n, p in products.items() if self.saves}
        return saved | {"hidden": hidden.astype(x.dtype)}


@dataclass(frozen=True)
class HiddenGradient(_Middle):
    kernels = kernels.BACKWARD

    def reference(
        self,
        dy: jax.Array,
        down: jax.Array,
        weights: jax.Array,
        order: jax.Array,
        edges: jax.Array,
        **saved: jax.Array,
    ) -> Arrays:
        dhidden = grouped(self._tokens(dy, order), down, edges, None, self.precision, True)
        real = jnp.where(jnp.arange(order.shape[0]) < edges[-1], order, -1)
        names = [name for name in PRE_ACTIVATIONS.values() if name in saved]
        before = (widen(take_rows(saved[name], real)) for name in names)
        hidden, *slopes = self.activation.with_slopes(*before)
        own = take_rows(weights[:, None], real).astype(hidden.dtype)
        rows = {f"d{n}": dhidden * own * slope for n, slope in zip(names, slopes, strict=True)}
        rows = {name: a.astype(dy.dtype) for name, a in (rows | {"weighted": hidden * own}).items()}
        return rows | {"dweights": _by_token((dhidden * hidden).sum(1), order)}
