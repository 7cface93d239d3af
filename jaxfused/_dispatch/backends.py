"""The table of back ends, and the choice among them.

A back end is a module with a function `run(call, operands)`, which returns the results. It is
imported when first wanted. One that fails to import or to lower a call gives way to the next.
"""

import importlib
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jaxfused._kernels.call import Call, Unusable
from jaxfused._kernels.mosaic_gpu import backend as clusters

FASTEST = "the fastest for this call"
INSTALL = "install jaxfused[cuda13] or jaxfused[cuda12], which bring jax-triton and Triton"


@dataclass(frozen=True)
class Backend:
    module: str  # In `jaxfused._kernels`.
    if_missing: str
    needs_gpu: bool = True
    # Why it cannot run a call that the kernels take, and why it should do so only when named.
    declines: Callable[[Any], str | None] = lambda call: None
    discourages: Callable[[Any], str | None] = lambda call: None

    def load(self) -> Any:
        return importlib.import_module(f"jaxfused._kernels.{self.module}")


# Fastest first.
BACKENDS = {
    "mosaic_gpu": Backend(
        "mosaic_gpu.backend",
        "this JAX has no Mosaic GPU",
        declines=clusters.declines,
        discourages=clusters.discourages,
    ),
    "pallas_triton": Backend("pallas_triton", "this JAX has no Pallas-Triton"),
    "triton": Backend("triton.backend", "jaxfused[triton] is not installed"),
    "interpret": Backend("interpret", "this JAX has no Pallas", needs_gpu=False),
}


def requested(implementation: str | None) -> str | None:
    """The implementation that a call or the environment names, checked."""
    source = "implementation"
    if implementation is None:
        source = "JAXFUSED_IMPLEMENTATION"
        implementation = os.environ.get(source) or None
    if implementation not in (None, "xla", *BACKENDS):
        known = ", ".join(map(repr, ["xla", *BACKENDS]))
        raise ValueError(f"{source} is {implementation!r}. Use one of {known}, or leave it unset.")
    return implementation


def fault(name: str, error: Exception) -> str:
    """Why a back end failed, in one line."""
    if isinstance(error, Unusable):
        return str(error)
    if isinstance(error, ModuleNotFoundError):
        return BACKENDS[name].if_missing
    first_line, *_ = str(error).strip().splitlines() or [""]
    return f"{name} failed with {type(error).__name__}: {first_line}"


def lower_fastest(call: Call, lower: Callable[[str], Any]) -> tuple[str, str, Any]:
    """The default back end for a call on a GPU, the reason, and what `lower` made of it."""
    if reason := call.kernels.discourages(call):
        return "xla", reason, None
    faults: list[str] = []
    for name, backend in sorted(BACKENDS.items(), key=lambda b: b[0] != call.kernels.prefers):
        if backend.needs_gpu and not (backend.declines(call) or backend.discourages(call)):
            try:
                return name, "; ".join(faults) or FASTEST, lower(name)
            except Exception as error:  # What a later JAX or Triton will raise cannot be known.
                faults.append(fault(name, error))
    reason = "; ".join([*faults, INSTALL])
    if not _warned:
        _warned.append(reason)
        warnings.warn(f"jaxfused runs {call.op} without its kernel: {reason}.", stacklevel=1)
    return "xla", reason, None


_warned: list[str] = []  # Python's own filter forgets whenever a library changes the filters.
