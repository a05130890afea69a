"""The normal mode on one node."""

from typing import Any

import torch
from torch import Tensor

from tilemoe import ops
from tilemoe.definitions import DEFINITIONS
from tilemoe.group.interface import Form, Identity, Tokens
from tilemoe.group.intranode.endpoint import Endpoint
from tilemoe.group.results import Counts, Handle, Received, RegroupedHandle

# For a dtype that has no key, the op names the dtype.
_PUSH_KEYS = {
    (op, getattr(torch, key["name"].removeprefix("push_"))): key["key"]
    for op in ("combine", "combine_by_expert")
    for key in DEFINITIONS[op].keys
    if key["name"].startswith("push_")
}
_RECEIVED = "recv_x", "recv_topk_ids", "recv_topk_weights", "recv_scales"


def count(endpoint: Endpoint, per_expert: Tensor, per_rank: Tensor, tokens: int) -> Counts:
    ranks = endpoint.ranks
    triples = per_expert.new_empty(3 * endpoint.settings.experts_per_rank(ranks) * ranks)
    heard = ops.notify_dispatch(triples, per_expert, per_rank, endpoint.name, tokens)
    routes, _, batches = heard.recv_data.view(ranks, -1, 3).unbind(2)
    return Counts(routes, batches[:, 0], heard.rank_counts)


def dispatch(
    endpoint: Endpoint,
    tokens: Tokens,
    identity: Identity,
    handle: Handle | None,
    capacity: int,
    copy: bool,
    blocks: int,
) -> Received:
    exact, settings, (layer_id, bound) = capacity < 0, endpoint.settings, identity
    rows = endpoint.ranks * settings.max_tokens if exact else capacity
    dispatch_id = tokens[0].new_empty(1, dtype=torch.int32) if handle is None else None
    given: dict[str, Tensor | None] = (
        {} if dispatch_id is None else {"dispatch_id_out": dispatch_id}
    )
    if exact or not copy:
        view = endpoint.buffers.view
        given |= {
            name: view(name, (rows, *like.shape[1:]), like.dtype)
            for name, like in zip(_RECEIVED, tokens, strict=True)
            if like is not None
        }
        given["recv_src"] = view("recv_src", (rows,), torch.int32)

    out = ops.dispatch(
        *tokens,
        *(handle or (None, None)),
        endpoint.name,
        settings.num_experts,
        rows,
        blocks,
        "all",
        layer_id,
        getattr(handle, "dispatch_id", None),
        bound,
        out=given or None,
    )
    by_row = out[:5]
    if exact:
        count = int(out.recv_rows)
        if endpoint.status().poisoned:  # Bad data is raised later: the peers expect a combine.
            endpoint.check()
        by_row = [t if t is None else t[:count].clone() if copy else t[:count] for t in by_row]
    if handle is None:
        handle = Handle(out.token_slots_out, out.rank_counts_out)
        handle.dispatch_id = dispatch_id
    return Received._make((*by_row, out.recv_rows, out.recv_tokens_per_expert, handle))


def combine(
    endpoint: Endpoint,
    x: Tensor,
    handle: Handle,
    weights: Tensor | None,
    push: bool,
    blocks: int,
    out: Tensor | None,
) -> Tensor:
    key = _PUSH_KEYS.get(("combine", x.dtype), -1) if push else -1
    dispatch_id = getattr(handle, "dispatch_id", None)  # A plain tuple will do for a handle.
    y: Tensor = ops.combine(
        x, *handle, weights, endpoint.name, blocks, "all", dispatch_id, out=out, tiling_key=key
    )
    return y


def dispatch_by_expert(
    endpoint: Endpoint, tokens: Tokens, identity: Identity, form: Form, blocks: int
) -> tuple[Any, RegroupedHandle]:
    experts, dispatch_id = endpoint.settings.num_experts, tokens[0].new_empty(1, dtype=torch.int32)
    given = {"dispatch_id": dispatch_id}
    out = ops.dispatch_by_expert(
        *tokens, endpoint.name, experts, *form, blocks, "all", *identity, out=given
    )
    by_rank = Handle(out.token_slots, out.rank_counts)
    by_rank.dispatch_id = dispatch_id
    return out, RegroupedHandle(by_rank, out.slot_map, out.recv_topk_weights, out.packed_x.shape)


def combine_by_expert(
    endpoint: Endpoint,
    x: Tensor,
    handle: RegroupedHandle,
    push: bool,
    blocks: int,
    out: Tensor | None,
) -> Tensor:
    key = _PUSH_KEYS.get(("combine_by_expert", x.dtype), -1) if push else -1
    inputs = x, handle.slot_map, *handle.by_rank, handle.topk_weights
    dispatch_id = getattr(handle.by_rank, "dispatch_id", None)
    y: Tensor = ops.combine_by_expert(
        *inputs, endpoint.name, blocks, "all", dispatch_id, out=out, tiling_key=key
    )
    return y
