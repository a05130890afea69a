"""The normal mode's layouts by expert between nodes: the convert ops, around its exchange."""

from typing import Any

from torch import Tensor

from tilemoe import ops
from tilemoe.group.interface import Form, Identity, Tokens
from tilemoe.group.internode import normal
from tilemoe.group.internode.relay import Relay
from tilemoe.group.results import Handle, RegroupedHandle


def dispatch(
    relay: Relay, tokens: Tokens, identity: Identity, form: Form, blocks: int
) -> tuple[Any, RegroupedHandle]:
    op, (layout, capacity, transpose_scales) = "dispatch_by_expert", form
    relay.admit(
        op, **normal.by_name(tokens, identity), layout=layout, capacity=capacity, blocks=blocks
    )
    got = normal.deliver(relay, op, tokens, identity, None, -1, blocks)
    ids, bound = got.topk_ids, relay.settings.max_tokens
    assert ids is not None
    if capacity < 0:
        capacity = relay.ranks * bound * (1 if layout == "padded" else ids.shape[1])
    sizes = relay.experts_per_rank, relay.ranks, bound
    out = ops.convert_dispatch_output(
        got.x, got.scales, ids, got.src, None, *sizes, layout, capacity, transpose_scales
    )
    relay.warn_of_dropped(ids, out)
    return out, RegroupedHandle(got.handle, out.slot_map, got.topk_weights, out.packed_x.shape)


def combine(
    relay: Relay, x: Tensor, handle: RegroupedHandle, push: bool, blocks: int, out: Tensor | None
) -> Tensor:
    op, by_rank = "combine_by_expert", dict(zip(Handle._fields, handle.by_rank, strict=True))
    routes = {"slot_map": handle.slot_map, "recv_topk_weights": handle.topk_weights}
    relay.admit(op, packed_x=x, **routes, **by_rank, blocks=blocks, out=out)
    rows = ops.convert_combine_input(x.detach(), handle.slot_map, None, handle.topk_weights)
    return normal.sum_up(relay, op, rows, handle.by_rank, None, push, blocks, out)
