"""Refuses a run that is past a limit or past memory, before any of it is allocated."""

import torch

from tilemoe import _memory, platforms
from tilemoe._call_spec import CallSpec
from tilemoe.definitions import DEFINITIONS
from tilemoe.layer import LayerConfig


def check_limits(config: LayerConfig, tokens: int, topk: int) -> None:
    """Plans the layer's ops, whose definitions hold the limits, for one rank's tokens."""
    experts, width = config.num_experts, config.intermediate
    calls = {
        "topk_softmax": f"T={tokens} E={experts} topk={config.topk}",
        "fused_experts": f"T={tokens} K={topk} E={experts} D={config.hidden} I={width} N={width}",
    }
    for op, words in calls.items():
        CallSpec(DEFINITIONS[op], words.split()).plan(platforms.find("cpu32"))


def check_memory(
    config: LayerConfig,
    tokens: int,
    topk: int,
    device: torch.device,
    *,
    weight_bytes: float,
    uses_router: bool,
    ranks: int,
    ranks_here: int,
    processes_here: int,
) -> None:
    """`ranks_here` of the `ranks` are on the device. Each process holds a whole reference."""
    hidden, width, experts = config.hidden, config.intermediate, config.num_experts
    expert = 3 * hidden * width
    weights = weight_bytes * expert * experts
    # A seeded router sends a token to over half the ranks that it could, and a row comes back.
    windows = 4 * tokens * hidden * (-(-min(topk, ranks) // 2) if uses_router else 1)
    # A route has a row of each GEMM's output, in 16 bits.
    routes = 2 * tokens * topk * (hidden + width)
    # The router's reference holds logits, scores, and the weights of both, in float64.
    router = 32 * tokens * experts if uses_router else 0
    # The layer's holds an expert in float32, and tokens, sums and their difference in both widths.
    reference = processes_here * (4 * expert + 18 * tokens * hidden)

    share = ranks_here / ranks
    needed = share * (weights + windows) + max(share * routes, share * router, reference)
    what = f"{tokens} tokens and {experts} experts of {hidden} × {width}"
    _memory.require(int(needed), device, what)
