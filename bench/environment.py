"""What a result was measured on."""

import datetime
import importlib.metadata
import platform
from typing import Any

import jax

from bench import timing

PACKAGES = (
    "jax",
    "jaxlib",
    "flax",
    "triton",
    "jax-triton",
    "tokamax",
    "torch",
    "liger-kernel",
    "cut-cross-entropy",
    "flashinfer-python",
)


def describe() -> dict[str, Any]:
    """The card, the versions of the packages that matter, the timer and the date."""
    device = jax.devices()[0]
    versions = {"python": platform.python_version()}
    for name in PACKAGES:
        for distribution in importlib.metadata.distributions(name=name):
            versions.setdefault(name, distribution.version)
    return {
        "card": device.device_kind,
        "platform": device.platform,
        "versions": versions,
        "timer": timing.method(),
        "date": datetime.date.today().isoformat(),
    }
