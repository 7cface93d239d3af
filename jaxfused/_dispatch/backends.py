"""The table of back ends, and the choice among them.

A back end is a module with three functions of a `Call`:

- `declines(call)`: why it cannot run the call, or None.
- `discourages(call)`: why it should run the call only when named, or None.
- `run(call, operands)`: the results.
"""

import importlib
import importlib.util
import os
from dataclasses import dataclass
from typing import Any

import jax

from jaxfused._kernels.call import Call

NEWEST_TESTED_JAX = (0, 12)


@dataclass(frozen=True)
class Backend:
    module: str  # In `jaxfused._kernels`; imported when first wanted.
    requires: str
    if_missing: str
    needs_gpu: bool = True
    # It is meant for few calls, so passing it over is no fallback and needs no explaining.
    specialist: bool = False

    def load(self) -> Any:
        return importlib.import_module(f"jaxfused._kernels.{self.module}")

    def declines(self, call: Call) -> str | None:
        if importlib.util.find_spec(self.requires) is None:
            return self.if_missing
        return self.load().declines(call)

    def passes(self, call: Call) -> str | None:
        """Why this back end is not the default for `call`, or None if it may be."""
        if jax.__version_info__[:2] > NEWEST_TESTED_JAX:
            return (
                f"JAX {jax.__version__} is newer than the kernels were tested with; "
                "upgrade jaxfused, or name an implementation"
            )
        return self.declines(call) or self.load().discourages(call)


_PALLAS_TRITON = ("jax.experimental.pallas.triton", "this JAX has no Pallas-Triton")

# Fastest first.
BACKENDS = {
    "mosaic_gpu": Backend(
        "mosaic_gpu.backend",
        "jax.experimental.pallas.mosaic_gpu",
        "this JAX has no Mosaic GPU",
        specialist=True,
    ),
    "pallas_triton": Backend("pallas_triton.compiled", *_PALLAS_TRITON),
    "triton": Backend("triton.backend", "jax_triton", "jaxfused[triton] is not installed"),
    "interpret": Backend("pallas_triton.interpreted", *_PALLAS_TRITON, needs_gpu=False),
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


def fastest(call: Call) -> tuple[str, str]:
    """The default implementation for a call on a GPU, and the reason."""
    missing: list[str] = []
    refusals: list[str] = []
    for name, backend in BACKENDS.items():
        if not backend.needs_gpu:
            continue
        reason = backend.passes(call)
        if reason is None:
            return name, "; ".join(missing + refusals) or "the fastest for this call"
        if not backend.specialist:
            (missing if reason == backend.if_missing else refusals).append(reason)
    # What is not installed matters only if nothing that is had its say.
    return "xla", "; ".join(dict.fromkeys(refusals or missing))
