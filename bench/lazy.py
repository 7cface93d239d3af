"""Modules that are imported at their first use, so that reading a record imports no framework.

A record imports PyTorch and its peers inside the functions that call them, because
`torch.compile` could not trace through a stand-in like these.
"""

import importlib
from typing import TYPE_CHECKING

__all__ = ["Module", "Tensor", "jax", "jaxfused", "jnp"]


class Module:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> object:
        if attribute.startswith("_"):  # Probes by `inspect` and the like must not import it.
            raise AttributeError(attribute)
        return getattr(importlib.import_module(self._name), attribute)


if TYPE_CHECKING:
    import jax
    import jax.numpy as jnp
    from torch import Tensor

    import jaxfused
else:
    jax, jnp, jaxfused = Module("jax"), Module("jax.numpy"), Module("jaxfused")
    Tensor = "torch.Tensor"
