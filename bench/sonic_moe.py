"""SonicMoE as a peer of the expert layer.

`python -m bench.sonic_moe` compiles its products in parallel, into the cache that it keeps on disk.
"""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Collection

from bench.lazy import Tensor

# Its own tuning takes minutes, so it chooses among these rows, columns and ping-pong settings.
TILES = ((128, 256, False), (256, 128, False), (128, 192, True), (128, 128, True))


def _tune_among(tiles: Collection[tuple[int, int, bool]]) -> None:
    """Also forgets earlier choices, which were timed while other processes used the card."""
    os.environ["QUACK_COMPILE_WORKERS"] = "1"  # Each helper takes longer to start than to compile.
    from quack import gemm_interface
    from quack.autotuner import AutotuneConfig, Autotuner
    from quack.gemm_config import GemmConfig

    # The defaults are for Hopper, in clusters of 2 by 1.
    configs = [GemmConfig(*tile, is_dynamic_persistent=False) for tile in tiles]
    for tuner in vars(gemm_interface).values():
        if isinstance(tuner, Autotuner):
            tuner.configs = [AutotuneConfig(config=config) for config in configs]
            tuner.cache.clear()


def layout(x: Tensor, router: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> dict[str, Tensor]:
    """It stores each matrix transposed, with the rows of `gate` and `up` interleaved."""
    import torch

    _tune_among(TILES)
    gate_up = torch.stack([gate.mT, up.mT], 2).flatten(1, 2).contiguous()
    return dict(x=x, router=router.T.contiguous(), gate_up=gate_up, down=down.mT.contiguous())


def layer(x: Tensor, router: Tensor, gate_up: Tensor, down: Tensor, k: int) -> tuple[Tensor]:
    import torch
    from sonicmoe import moe_TC_softmax_topk_layer

    # It takes views that have the experts last, and here no biases.
    w1, w2 = gate_up.permute(1, 2, 0), down.permute(1, 2, 0)
    stream = torch.cuda.current_stream().cuda_stream
    return moe_TC_softmax_topk_layer(x, router, w1, None, w2, None, k, stream)[:1]


def _compile(tile: tuple[int, int, bool]) -> None:
    import torch

    _tune_among([tile])
    shapes = (8192, 2048), (64, 2048), (64, 1536, 2048), (64, 2048, 768)
    operands = [torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes]
    (y,) = layer(*(operand.requires_grad_() for operand in operands), k=8)
    y.backward(torch.ones_like(y))
    torch.cuda.synchronize()


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(len(TILES)) as pool:
        pool.map(_compile, TILES, chunksize=1)
