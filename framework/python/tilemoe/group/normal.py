"""The normal mode."""

from typing import Any

import torch
from torch import Tensor

from tilemoe import ops
from tilemoe.definitions import DEFINITIONS
from tilemoe.group.arguments import Form, Identity, Tokens
from tilemoe.group.endpoint import Endpoint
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
    exact: bool,
) -> Received:
    """A capacity of -1 gives the rows that arrived."""
    counts, settings, (layer_id, bound) = capacity < 0, endpoint.settings, identity
    rows = endpoint.ranks * settings.max_tokens if counts else capacity
    dispatch_id = tokens[0].new_empty(1, dtype=torch.int32) if handle is None else None
    given: dict[str, Tensor | None] = (
        {} if dispatch_id is None else {"dispatch_id_out": dispatch_id}
    )
    if (counts or not copy) and not endpoint.spans_nodes:
        view = endpoint.buffers.view
        given |= {
            name: view(name, (rows, *like.shape[1:]), like.dtype)
            for name, like in zip(_RECEIVED, tokens, strict=True)
            if like is not None
        }
        given["recv_src"] = view("recv_src", (rows,), torch.int32)

    before = *tokens, *(handle or (None, None)), endpoint.name, settings.num_experts
    after = layer_id, getattr(handle, "dispatch_id", None), bound, exact
    if counts and endpoint.spans_nodes:
        out = _dispatch_by_counts(endpoint, before, blocks, after, handle, given)
    else:
        out = ops.dispatch(*before, rows, blocks, "all", *after, out=given or None)
    by_row = out[:5]
    if counts:
        count = int(out.recv_rows)
        if endpoint.status().poisoned:  # Bad data is raised later: the peers expect a combine.
            endpoint.check()
        copies = copy and not endpoint.spans_nodes
        by_row = [t if t is None else t[:count].clone() if copies else t[:count] for t in by_row]
    if handle is None:
        handle = Handle(out.token_slots_out, out.rank_counts_out)
        handle.dispatch_id, handle.token_bound, handle.exact = dispatch_id, bound, exact
    return Received._make((*by_row, out.recv_rows, out.recv_tokens_per_expert, handle))


def _dispatch_by_counts(
    endpoint: Endpoint,
    before: tuple[Any, ...],
    blocks: int,
    after: tuple[Any, ...],
    handle: Handle | None,
    given: dict[str, Tensor | None],
) -> Any:
    """No window holds the worst case between nodes, so the outputs are made once the announce step
    has told their rows. `before` and `after` are the op's other arguments."""
    told = ops.dispatch(*before, 0, blocks, "announce", *after, out=given or None)
    try:
        counts = told.rank_counts_out if handle is None else handle[1]
        rows = int(counts[:, endpoint.rank].sum())
        if endpoint.status().poisoned:
            endpoint.check()
        kept = "recv_tokens_per_expert", "token_slots_out", "rank_counts_out"
        given = given | {name: getattr(told, name) for name in kept if handle is None}
        out = ops.dispatch(*before, rows, blocks, "transfer", *after, out=given or None)
        return ops.dispatch(*before, rows, blocks, "finish", *after, out=out)
    except BaseException:  # The peers count on the rest.
        if not endpoint.status().poisoned:
            endpoint.abort()
        raise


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
    of = handle if isinstance(handle, Handle) else Handle  # A plain tuple has the defaults.
    after = of.dispatch_id, of.token_bound, of.exact
    y: Tensor = ops.combine(
        x, *handle, weights, endpoint.name, blocks, "all", *after, out=out, tiling_key=key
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
    by_rank.dispatch_id, by_rank.token_bound = dispatch_id, identity[1]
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
    of = handle.by_rank if isinstance(handle.by_rank, Handle) else Handle
    y: Tensor = ops.combine_by_expert(
        *inputs,
        endpoint.name,
        blocks,
        "all",
        of.dispatch_id,
        of.token_bound,
        out=out,
        tiling_key=key,
    )
    return y
