"""The one door to JAX's private names, any of which a release may rename.

Each use checks that its name exists. Without it, the code takes a public way, or gives up the
kernels that needed it.
"""

import importlib
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Name:
    """A name in one of the modules of `jax._src`, written as `module.name`."""

    path: str

    def get(self) -> Any:
        """Return the object, whose type JAX does not promise, or None if JAX lacks it."""
        module_name, name = self.path.split(".")
        try:
            module = importlib.import_module(f"jax._src.{module_name}")
        except ImportError:
            return None
        return getattr(module, name, None)

    def exists(self) -> bool:
        return self.get() is not None


class Missing(str):
    """A reason for losing a kernel that lies in the version of JAX, and so deserves a warning."""


def missing(purpose: str, *names: Name) -> Missing | None:
    """Say which of the `names` JAX lacks, if any, and that it therefore cannot serve `purpose`."""
    for name in names:
        if not name.exists():
            return Missing(
                f"this JAX cannot {purpose}, as it has no {name.path}; upgrade jaxfused, or use an "
                "older JAX"
            )
    return None
