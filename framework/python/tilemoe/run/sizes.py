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
    weight_bytes: int,
    uses_router: bool,
    share: float,
    copies: int,
) -> None:
    """The device holds `share` of the ranks, and `copies` of the tokens and their reference."""
    hidden, width = config.hidden, config.intermediate
    expert = 3 * hidden * width
    weights = weight_bytes * expert * config.num_experts
    # A route has a row of each GEMM's output, in 16 bits.
    routes = 2 * tokens * topk * (hidden + width)
    # The reference holds an expert in float32, and the tokens and their sums in 16 and 32 bits.
    reference = copies * (4 * expert + 12 * tokens * hidden)
    # Its router holds logits, scores, and the weights of both, in float64.
    router = 32 * tokens * config.num_experts if uses_router else 0
    what = f"{tokens} tokens and {config.num_experts} experts of {hidden} × {width}"
    _memory.require(
        int(share * weights + max(share * routes, share * router, reference)), device, what
    )
