"""The sizes of the decoders in `bench.decoder`."""

import dataclasses
from typing import Literal


@dataclasses.dataclass(frozen=True)
class Config:
    layers: int
    width: int
    heads: int
    vocabulary: int
    length: int
    # Linen's attention reads a mask array. The other two are told that they are causal.
    attention: Literal["linen", "nnx", "cudnn"] = "linen"


@dataclasses.dataclass(frozen=True)
class RotaryConfig:
    layers: int
    width: int
    heads: int
    key_heads: int
    head_width: int
    hidden: int
    vocabulary: int
    length: int
    # "scan" is checkpointed too.
    layers_as: Literal["loop", "checkpointed loop", "scan"] = "loop"
    # With experts, each has `hidden` features, and the output layer is not tied.
    experts: int = 0
    k: int = 0
    # Whose `ragged_dot` the experts use without jaxfused: a key of `plain_experts.RAGGED_DOTS`.
    ragged_dot: str = "xla"
