"""The normal mode's layouts by expert between nodes: the convert ops, around its exchange."""

from typing import Any

from torch import Tensor

from tilemoe import ops
from tilemoe.group.interface import Form, Tokens
from tilemoe.group.internode import checks, normal
from tilemoe.group.internode.checks import Checks
from tilemoe.group.internode.relay import Relay
from tilemoe.group.results import RegroupedHandle


def dispatch(relay: Relay, tokens: Tokens, form: Form, blocks: int) -> tuple[Any, RegroupedHandle]:
    ids, (layout, capacity, transpose_scales) = tokens[1], form
    assert ids is not None
    check, bound = Checks(relay, "dispatch_by_expert", blocks), relay.settings.max_tokens
    check.require(layout in ("padded", "packed"), f"layout is {layout!r}, not padded or packed")
    check.tensor("topk_ids", ids, checks.IDS, "T", "K")
    groups, each = (relay.experts_per_rank, 1) if layout == "padded" else (1, ids.shape[1])
    rows = relay.ranks * bound * each if capacity < 0 else capacity
    check.require(groups * rows < 2**31, f"{groups} groups of {rows} rows overflow int32")

    got = normal.dispatch(relay, tokens, None, -1, True, blocks)
    sizes = relay.experts_per_rank, relay.ranks, bound
    out = ops.convert_dispatch_output(
        got.x, got.scales, got.topk_ids, got.src, None, *sizes, layout, rows, transpose_scales
    )
    relay.warn_of_dropped("dispatch_by_expert", out)
    return out, RegroupedHandle(got.handle, out.slot_map, got.topk_weights, out.packed_x.shape)


def combine(
    relay: Relay, x: Tensor, handle: RegroupedHandle, push: bool, blocks: int, out: Tensor | None
) -> Tensor:
    Checks(relay, "combine_by_expert", blocks).rows(x, checks.SUMS, "G", "C")
    rows = ops.convert_combine_input(x.detach(), handle.slot_map, None, handle.topk_weights)
    return normal.combine(relay, rows, handle.by_rank, None, push, blocks, out)
