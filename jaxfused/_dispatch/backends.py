"""The table of back ends, and the choice among them.

A back end is a module with a function `run(call, operands)`, which returns the results. It is
imported when first wanted. One that fails to import or to lower a call gives way to the next.
"""

import importlib
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Generic, TypeVar

from jaxfused._kernels.call import Call, Declaration, Unusable
from jaxfused._kernels.mosaic_gpu import backend as mosaic_gpu

FASTEST = "the fastest for this call"
FASTEST_INSTALLED = "the fastest that is installed"
INSTALL = "install jaxfused[cuda13] or jaxfused[cuda12], which bring jax-triton and Triton"
_HOPPER = 90

Lowered = TypeVar("Lowered")


@dataclass(frozen=True)
class Backend:
    """What the choice needs to know about a back end without importing it."""

    module: str  # The module's name within `jaxfused._kernels`.
    if_missing: str  # What to tell the user if the module's imports are not installed.
    needs_gpu: bool = True
    # Whether the back end has any kernel for an op, whatever the shapes and the card.
    covers: Callable[[Declaration], bool] = lambda kernels: True
    # These take a call, and say why the back end cannot run it, or should do so only when named.
    declines: Callable[..., str | None] = lambda call: None
    discourages: Callable[..., str | None] = lambda call: None

    def load(self) -> ModuleType:
        return importlib.import_module(f"jaxfused._kernels.{self.module}")


# The fastest comes first. The two Triton back ends run the same kernels. `triton` is faster on
# the experts' products, large norms and wide rows. A kernel that is faster on `pallas_triton` sets
# `prefers_pallas`.
BACKENDS = {
    "mosaic_gpu": Backend(
        "mosaic_gpu.backend",
        "this JAX has no Mosaic GPU",
        covers=lambda kernels: bool(kernels.cluster_body or kernels.hopper),
        declines=mosaic_gpu.declines,
        discourages=mosaic_gpu.discourages,
    ),
    "triton": Backend("triton.backend", "jaxfused[triton] is not installed"),
    "pallas_triton": Backend("pallas_triton", "this JAX has no Pallas-Triton"),
    "interpret": Backend("interpret", "this JAX has no Pallas", needs_gpu=False),
}


@dataclass(frozen=True)
class Choice(Generic[Lowered]):
    """The implementation that a call gets, and the reason that `explain` gives."""

    implementation: str
    reason: str
    lowered: Lowered | None = None  # The kernel's results. The reference is lowered later.


def requested(implementation: str | None) -> str | None:
    """Return the implementation that a call or the environment names, or raise if it is unknown."""
    source = "implementation"
    if implementation is None:
        source = "JAXFUSED_IMPLEMENTATION"
        implementation = os.environ.get(source) or None
    if implementation not in (None, "xla", *BACKENDS):
        known = ", ".join(map(repr, ["xla", *BACKENDS]))
        raise ValueError(f"{source} is {implementation!r}. Use one of {known}, or leave it unset.")
    return implementation


def fault(name: str, error: Exception) -> str:
    """Say in one line why a back end failed."""
    if isinstance(error, Unusable):
        return str(error)
    if isinstance(error, ModuleNotFoundError):
        return BACKENDS[name].if_missing
    first_line = str(error).strip().partition("\n")[0]
    return f"{name} failed with {type(error).__name__}: {first_line}"


def _fastest_first(call: Call) -> list[str]:
    names = [name for name, backend in BACKENDS.items() if backend.needs_gpu]
    if call.kernels.prefers_pallas(call):
        names.remove("triton")
        names.append("triton")
    return names


def lower_fastest(call: Call, lower: Callable[[str], Lowered]) -> Choice[Lowered]:
    """Lower a call for a GPU with the first back end that suits it and works."""
    if reason := call.kernels.discourages(call):
        return Choice("xla", reason)
    reasons: list[str] = []  # Why faster back ends did not take the call.
    missing: list[str] = []
    for name in _fastest_first(call):
        backend = BACKENDS[name]
        if objection := backend.declines(call) or backend.discourages(call):
            # Most row kernels never suit Mosaic GPU, but a user of Hopper expects its products.
            if call.kernels.hopper and call.card.capability == _HOPPER:
                reasons.append(f"not {name}: {objection}")
            continue
        try:
            lowered = lower(name)
        except ModuleNotFoundError:
            missing.append(backend.if_missing)
        except Exception as error:  # What a later JAX or Triton will raise cannot be known.
            reasons.append(fault(name, error))
        else:
            plain = FASTEST_INSTALLED if missing else FASTEST
            return Choice(name, "; ".join(reasons) or plain, lowered)
    reason = "; ".join([*reasons, *missing, INSTALL])
    warn_once(call.op, reason)
    return Choice("xla", reason)


# Python's own record of warnings is lost whenever a library changes the filters.
_warned: list[str] = []


def warn_once(op: str, reason: str) -> None:
    """Warn that a call has lost its kernel, unless this process has been warned before."""
    if not _warned:
        _warned.append(reason)
        warnings.warn(f"jaxfused runs {op} without its kernel: {reason}.", stacklevel=1)
