"""Counts the exchange's memory, traffic and launches from 8 to 384 ranks, from its plans."""

import argparse
import math
import warnings
from typing import Any

from tilemoe import platforms
from tilemoe._call_spec import CallSpec
from tilemoe.definitions import DEFINITIONS

RANKS, NODE_SIZE = (8, 16, 32, 64, 128, 384), 8
EXPERTS, TOPK, HIDDEN = 384, 8, 7168
TOKENS, FEW_TOKENS = 4096, 128
_SWAP = -1  # The stage of a launch that is the transport's.
_HEADER_BYTES = 256


def reaches(experts: int) -> float:
    """The chance that a token, choosing evenly, chooses one of that many experts."""
    return 1 - math.comb(EXPERTS - experts, TOPK) / math.comb(EXPERTS, TOPK)


def plan(op: str, **sizes: Any) -> dict[str, Any]:
    words = [f"{name}={value}" for name, value in sizes.items()]
    return CallSpec(DEFINITIONS[op], words).plan(platforms.find("H100"))


def sent_bytes(planned: dict[str, Any]) -> int:
    """What a rank hands to the transport in whole frames."""
    tiling = planned["tiling"]
    legs = [launch["part"] for launch in planned["launches"] if launch["stage"] == _SWAP]
    each = sum(_HEADER_BYTES + tiling["legs"][leg]["pitch"] for leg in legs)
    return int(each * planned["rounds"] * (tiling.get("nodes", 1) - 1))


def launches(planned: dict[str, Any]) -> str:
    """Kernels + swaps."""
    swaps = sum(launch["stage"] == _SWAP for launch in planned["launches"])
    kernels, rounds = len(planned["launches"]) - swaps, planned["rounds"]
    return f"{kernels * rounds} + {swaps * rounds}"


def _group(ranks: int) -> dict[str, int]:
    sizes = {"H": HIDDEN, "K": TOPK, "max_topk": TOPK, "max_row_bytes": 2 * HIDDEN}
    return sizes | {"rank_size": ranks, "node_size": NODE_SIZE}


def _normal(ranks: int) -> list[str]:
    sizes, nodes = _group(ranks) | {"T": TOKENS}, ranks // NODE_SIZE
    there, back = plan("dispatch", num_experts=EXPERTS, **sizes), plan("combine", N=1, **sizes)
    rows = TOKENS * (nodes - 1) * reaches(EXPERTS // nodes)
    flat = TOKENS * (ranks - NODE_SIZE) * reaches(EXPERTS // ranks)
    exact = rows * there["tiling"].get("entry", {"bytes": 0})["bytes"]
    counted = there["window_bytes"], exact, sent_bytes(there), flat * 2 * HIDDEN
    return [*(f"{size / 1e6:,.0f}" for size in counted), launches(there), launches(back)]


def _low_latency(ranks: int) -> list[str]:
    sizes = _group(ranks) | {"T": FEW_TOKENS, "max_tokens": 1}
    there = plan("ll_dispatch_by_expert", num_experts=EXPERTS, quantize="fp8", **sizes)
    rows = {"G": EXPERTS // ranks, "C": ranks * FEW_TOKENS, "L": EXPERTS // ranks, "slot_map": ""}
    summed, by_route = (plan("ll_combine", invariant=flag, **rows, **sizes) for flag in (0, 1))
    sent = (f"{sent_bytes(planned) / 1e6:,.1f}" for planned in (there, summed, by_route))
    return [f"{summed['window_bytes'] / 1e6:,.0f}", *sent, launches(there), launches(by_route)]


def tables() -> str:
    counts = "Dispatch, launches", "Combine, launches"
    normal = "Window, MB", "Exact, MB", "Whole frames, MB", "Flat, MB", *counts
    few = "Window, MB", "Dispatch, MB", "Combine, MB", "Invariant, MB", *counts
    texts = []
    for heads, cells in (normal, _normal), (few, _low_latency):
        rows = [["Ranks", *heads], ["--:"] * (1 + len(heads))]
        rows += [[str(ranks), *cells(ranks)] for ranks in RANKS]
        texts.append("\n".join(f"| {' | '.join(row)} |" for row in rows))
    return "\n\n".join(texts)


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    for rate in "--network", "--link", "--agreement", "--round":  # The first release's.
        parser.add_argument(rate, type=float, help=argparse.SUPPRESS)
    return parser


if __name__ == "__main__":
    if any(rate is not None for rate in vars(parser().parse_args()).values()):
        warnings.warn("rates are ignored: `tilemoe bench links` measures times", stacklevel=1)
    print(tables())
