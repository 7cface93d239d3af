"""An estimate of the split cross-entropy on several H100s, from one card's times."""

import math

from bench import tables
from bench.ops.split_cross_entropy import PARTS, SPLIT_CROSS_ENTROPY, VOCABULARIES, part
from bench.results import Results

TOKENS = 65536
# Cards, and how many of them share a row. The groups that this leaves share out the tokens.
LAYOUTS = ((8, 2), (8, 8), (64, 8), (64, 64))
CARDS_IN_A_NODE = 8

# NCCL's own model of a small all-reduce over a tree, in microseconds.
START_US, NVLINK_HOP_US, NETWORK_HOP_US = 6.8, 0.6, 5.0
LATENCY_SOURCE = (
    "https://github.com/NVIDIA/nccl/blob/b6475625fbcaa2c3c0e50eed2fa1255d7514d4a2/"
    "src/graph/tuning.cc"
)
# Out of a card over NVLink, and out of a node over InfiniBand.
NVLINK_GB_PER_S, NETWORK_GB_PER_S = 450, 400
BANDWIDTH_SOURCE = (
    "https://github.com/jax-ml/scaling-book/blob/1234196bdaf49fcffc08be540bdb500d173189e7/gpus.md"
)

FORMULA = f"""\
**An estimate: no run has used more than one card.** Microseconds for {TOKENS:,} tokens of bfloat16
logits on H100s. `p` cards in `n` nodes of {CARDS_IN_A_NODE} share a row, and each has `r` rows.

```text
time = measured time * a card's logits / measured logits + all_reduce(4 r) + all_reduce(8 r)
all_reduce(bytes) = latency + 2 (p - 1) / p * bytes / bandwidth
latency = {START_US} + 2 ({NVLINK_HOP_US} (p / n - 1) + {NETWORK_HOP_US} log2 n) microseconds
```

- Both sides pay for the same two all-reduces: of each row's maximum, then of its sum and its
  label's logit. The backward pass needs none. Nothing is taken to overlap.
- The latency is that of NCCL's [tuning model]({LATENCY_SOURCE})
  for a tree with its low-latency protocol.
- The bandwidth is NVLink's {NVLINK_GB_PER_S} GB/s within a node and InfiniBand's \
{NETWORK_GB_PER_S} GB/s between nodes, from
  [How to Scale Your Model]({BANDWIDTH_SOURCE}).
- Rows in more than {max(PARTS)} parts are scaled from the time for 1/{max(PARTS)}, though their \
parts are narrower."""


def all_reduce_us(nbytes: int, cards: int) -> float:
    nodes = math.ceil(cards / CARDS_IN_A_NODE)
    hops = NVLINK_HOP_US * (cards / nodes - 1) + NETWORK_HOP_US * math.log2(nodes)
    bytes_per_us = 1e3 * (NVLINK_GB_PER_S if nodes == 1 else NETWORK_GB_PER_S)
    return START_US + 2 * hops + 2 * (cards - 1) / cards * nbytes / bytes_per_us


def _row(results: Results, vocabulary: int, cards: int, parts: int) -> list[str] | None:
    case = part(SPLIT_CROSS_ENTROPY, vocabulary, min(parts, max(PARTS)))
    measured = [
        [results.value(case, d, name) for d in case.directions] for name in ("jaxfused", "xla")
    ]
    if not all(map(all, measured)):
        return None
    rows = TOKENS * parts // cards
    exchange = all_reduce_us(4 * rows, parts) + all_reduce_us(8 * rows, parts)
    factor = rows * (vocabulary / parts) / math.prod(case.shape)
    ours, plain = ([factor * time + exchange for time in times] for times in measured)
    return [
        f"{vocabulary:,}",
        str(cards),
        str(parts),
        f"{exchange:.0f}",
        *(" / ".join(f"{time:.0f}" for time in times) for times in (ours, plain)),
        " / ".join(f"{b / a:.2f}x" for a, b in zip(ours, plain, strict=True)),
    ]


def table(results: Results) -> tables.Table:
    header = ["Classes", "Cards", "Parts of a row", "All-reduces"]
    header += ["jaxfused, estimated", "Plain JAX, estimated", "Over plain JAX"]
    rows = (_row(results, vocabulary, *layout) for vocabulary in VOCABULARIES for layout in LAYOUTS)
    return [header, *filter(None, rows)]
