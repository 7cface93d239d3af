"""Who can run a case, and in which framework's process."""

import dataclasses
import importlib.util
from collections.abc import Callable
from typing import Any

from bench.case import Case

Result = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Provider:
    runner: str
    module: str
    covers: Callable[[Case], bool]


def _as_peer(expression: str) -> Callable[[Case], bool]:
    return lambda case: case.peers and expression in case.op.expressions


# In the order of measuring, so that a peer's crash comes after the main results.
PROVIDERS = {
    "xla": Provider("jax", "jax", lambda case: True),
    "jaxfused": Provider("jax", "jax", lambda case: True),
    "argmax": Provider("jax", "jax", lambda case: "argmax" in (t.against for t in case.targets)),
    # Skipped later wherever it turns out to be what `jaxfused` chose.
    "pallas_triton": Provider("jax", "jax.experimental.pallas.triton", lambda case: True),
    "triton": Provider("jax", "jax_triton", lambda case: case.triton),
    "tokamax": Provider("jax", "tokamax", _as_peer("tokamax")),
    "torch": Provider("torch", "torch", _as_peer("torch")),
    "torch.compile": Provider("torch", "torch", _as_peer("torch")),
    # Its kernels take no optional arrays.
    "liger": Provider(
        "torch", "liger_kernel", lambda case: _as_peer("liger")(case) and not case.extras
    ),
    "flashinfer": Provider("torch", "flashinfer", _as_peer("flashinfer")),
}
PEERS = ("tokamax", "torch", "torch.compile", "liger", "flashinfer")


@dataclasses.dataclass(frozen=True)
class Job:
    """One thing to compile, check and time."""

    case: Case
    provider: str
    direction: str

    @property
    def key(self) -> tuple[str, str, str]:
        return self.case.name, self.provider, self.direction


def available(platform: str) -> list[str]:
    if platform != "gpu":
        return ["xla", "jaxfused"]
    return [name for name, entry in PROVIDERS.items() if installed(entry.module)]


def installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:
        return False


def jobs_for(cases: list[Case], providers: list[str]) -> list[Job]:
    return [
        Job(case, name, direction)
        for name, provider in PROVIDERS.items()
        for case in cases
        for direction in case.directions
        if name in providers and provider.covers(case)
    ]


def failure(error: BaseException | str) -> Result:
    reason = error if isinstance(error, str) else f"{type(error).__name__}: {error}"
    return {"status": "failed", "reason": " ".join(reason.split())[:400]}
