"""Predicts memory and time from 8 to 384 ranks. A model: nothing here is measured."""

import argparse
import math
from typing import Any

from tilemoe import platforms
from tilemoe._call_spec import CallSpec
from tilemoe.definitions import DEFINITIONS

RANKS, NODE_SIZE = (8, 16, 32, 64, 128, 384), 8
EXPERTS, TOPK, HIDDEN = 384, 8, 7168
TOKENS, FEW_TOKENS = 4096, 128
ROW, FP8_ROW = 2 * HIDDEN, HIDDEN + 4 * HIDDEN // 128
WORDS = 4 * (2 * TOPK + 1)  # About what goes with a row.


def reaches(experts: int) -> float:
    """The chance that a token, choosing evenly, chooses one of that many experts."""
    return 1 - math.comb(EXPERTS - experts, TOPK) / math.comb(EXPERTS, TOPK)


def plan(op: str, **sizes: Any) -> dict[str, Any]:
    words = [f"{name}={value}" for name, value in sizes.items()]
    return CallSpec(DEFINITIONS[op], words).plan(platforms.find("H100"))


def window_bytes(ranks: int, low_latency: bool) -> int:
    """From the tiling of a round. Between nodes, a row has one more scale."""
    scales = HIDDEN // 128 + (ranks > NODE_SIZE)
    sizes = {"H": HIDDEN, "K": TOPK, "max_topk": TOPK, "max_scales": scales, "rank_size": NODE_SIZE}
    if not low_latency:
        local = EXPERTS * NODE_SIZE // ranks
        tiling = plan("dispatch", T=TOKENS, num_experts=local, **sizes)["tiling"]
        return int(tiling["link"]["window"]["bytes"])
    by_expert = {"G": EXPERTS // ranks, "C": ranks * FEW_TOKENS, "L": EXPERTS // ranks}
    by_expert |= {"T": FEW_TOKENS, "max_tokens": 1}
    x = {"slot_map": f"int32[{NODE_SIZE * FEW_TOKENS},{TOPK}]"}
    return int(plan("ll_combine", **by_expert, **x, **sizes)["tiling"]["window"]["end"])


def seconds(nodes: int, network: float, within: float, rates: argparse.Namespace) -> float:
    """Of a call in which a rank sends that many bytes. The two levels overlap but for one round."""
    far, near = network / rates.network / 1e9, within / rates.link / 1e9
    if nodes == 1:
        return float(near)
    near += nodes * rates.round / 1e6
    return float(rates.agreement / 1e6 + max(far + near / nodes, near))


def tables(rates: argparse.Namespace) -> str:
    normal = [
        "| Ranks | Window, MB | In a call, MB | Sent, MB | Flat, MB | Dispatch or combine, ms |",
        "|---|---|---|---|---|---|",
    ]
    few = [
        "| Ranks | Window, MB | In a call, MB | Sent, MB | Dispatch, ms | Combine, ms |",
        "|---|---|---|---|---|---|",
    ]
    for ranks in RANKS:
        nodes, spans = ranks // NODE_SIZE, ranks > NODE_SIZE
        to_node, to_rank = reaches(EXPERTS // nodes), reaches(EXPERTS // ranks)
        relayed = nodes * (NODE_SIZE - 1) * to_rank  # Rows a token, from rank to rank of a node.

        sent = TOKENS * (nodes - 1) * to_node * (ROW + WORDS)
        flat = TOKENS * (ranks - NODE_SIZE) * to_rank * (ROW + WORDS)
        held = sent + TOKENS * (min(TOPK, nodes) + ranks * to_rank) * (ROW + WORDS) * spans
        time = seconds(nodes, sent, TOKENS * relayed * ROW, rates)
        normal.append(_line(ranks, [window_bytes(ranks, False), held, sent, flat], [time]))

        slots = FEW_TOKENS * (nodes - 1)
        held = FEW_TOKENS * (EXPERTS + (ranks + nodes) * spans) * FP8_ROW
        times = [
            seconds(nodes, slots * (row + WORDS), FEW_TOKENS * relayed * row, rates)
            for row in (FP8_ROW, ROW)
        ]
        few.append(
            _line(ranks, [window_bytes(ranks, True), held, slots * (FP8_ROW + WORDS)], times)
        )
    return "\n".join(normal) + "\n\n" + "\n".join(few)


def _line(ranks: int, sizes: list[float], times: list[float]) -> str:
    cells = [f"{size / 1e6:,.0f}" for size in sizes] + [f"{time * 1e3:.2f}" for time in times]
    return f"| {ranks} | {' | '.join(cells)} |"


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--network", type=float, default=50, help="GB/s from a rank to other nodes")
    add("--link", type=float, default=200, help="GB/s from a rank to its node's others")
    add("--agreement", type=float, default=200, help="microseconds before a call's rows leave")
    add("--round", type=float, default=100, help="microseconds of the host's for each round")
    return parser


if __name__ == "__main__":
    print(tables(parser().parse_args()))
