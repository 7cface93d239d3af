"""Who can run a case, and in which process."""

import dataclasses
import importlib.util
from collections.abc import Collection, Iterable

from bench.case import Case, Job

# Some peers sum gradients in bfloat16, and Cut Cross-Entropy drops small probabilities.
PEER_TOLERANCE = 2**-3


@dataclasses.dataclass(frozen=True)
class Provider:
    """A library, a back end or a yardstick.

    Attributes:
        module: What must be installed for it.
        process: Providers with the same word here share processes. All but "jax" run PyTorch.
        tolerance: A peer's allowed error, where that is above the op's own. So is `tied_rows`.
    """

    module: str = "jax"
    process: str = "jax"
    tolerance: float = 0.0
    tied_rows: float = 0.0


BACK_ENDS = {
    "triton": Provider("jax_triton"),
    "pallas_triton": Provider("jax.experimental.pallas.triton"),
}
PEERS = {
    "tokamax": Provider("tokamax", "jax", PEER_TOLERANCE),
    "torch": Provider("torch", "torch", PEER_TOLERANCE),
    "torch.compile": Provider("torch", "torch", PEER_TOLERANCE),
    "liger": Provider("liger_kernel", "torch", PEER_TOLERANCE),
    "flashinfer": Provider("flashinfer", "torch"),
    "cce": Provider("cut_cross_entropy", "cce", PEER_TOLERANCE),
    # Its router rounds the logits to bfloat16, which sends some tokens to another expert.
    "sonicmoe": Provider("sonicmoe", "sonicmoe", 2 * PEER_TOLERANCE, tied_rows=0.2),
}
# This is the order of measuring, so that a peer's crash comes after the main results.
PROVIDERS = {
    "floor": Provider(),  # The op's products alone, through cuBLAS.
    "jaxfused": Provider(),
    "fuse": Provider(),  # The plain model under `jaxfused.fuse`.
    "xla": Provider(),
    "plainest": Provider(),  # jaxfused's expert layer of the same size, in the default layout.
    "argmax": Provider(),  # A plain router that repeats `argmax` and does not sort.
    **BACK_ENDS,
    **PEERS,
}
ON_A_CPU = ("floor", "jaxfused", "fuse", "xla", "plainest")


def installed() -> list[str]:
    return [name for name, each in PROVIDERS.items() if importlib.util.find_spec(each.module)]


def jobs_for(cases: Iterable[Case], chosen: Collection[str]) -> list[Job]:
    return [
        Job(case, name, direction)
        for case in cases
        for direction in case.directions
        for name in PROVIDERS
        if name in chosen and name in case.providers
    ]


def is_out_of_memory(error: BaseException | None) -> bool:
    return any(words in str(error).lower() for words in ("resource_exhausted", "out of memory"))
