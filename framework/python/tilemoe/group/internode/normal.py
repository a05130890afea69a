"""The normal mode between nodes. The host reads the counts, and messages have their exact size."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tilemoe import ops
from tilemoe._native import Fault
from tilemoe.errors import InvalidArgumentError
from tilemoe.group.interface import Identity, Tokens
from tilemoe.group.internode.relay import Relay, first_of_each
from tilemoe.group.internode.signature import CallSignature, digest
from tilemoe.group.results import Counts, Handle, Received


@dataclass(frozen=True)
class Plan:
    """A dispatch's routing, as origin, as relay and as owner. Lists are by node."""

    call: int  # The dispatch that made it.
    nodes: Tensor  # For each route, its node if it is the token's first there; or -1.
    slot_map: Tensor  # For those routes, the row among all that were sent.
    sent: list[int]
    relayed: list[int]
    received: list[slice]
    relays: dict[int, Handle]


class InterNodeHandle(Handle):
    plan: Plan


def plan_of(op: str, handle: Handle) -> Plan:
    if not isinstance(handle, InterNodeHandle):
        raise InvalidArgumentError(f"{op}: between nodes, a handle must be dispatch's own")
    return handle.plan


def _pack(relay: Relay, x: Tensor, words: Tensor | None, nodes: Tensor) -> Any:
    """To the regrouping op, nodes are experts, and whatever goes with a row is its scales."""
    tokens = torch.arange(len(x), dtype=torch.int32, device=relay.device)
    room = len(x) * min(nodes.shape[1], relay.nodes)
    bound = relay.settings.max_tokens
    return ops.convert_dispatch_output(
        x, words, nodes, tokens, None, relay.nodes, 1, bound, "packed", room
    )


def count(relay: Relay, per_expert: Tensor, per_rank: Tensor, tokens: int) -> Counts:
    op, experts = "notify_dispatch", relay.ranks * relay.experts_per_rank
    counts = {"token_per_expert": per_expert, "tokens_per_rank": per_rank, "num_tokens": tokens}
    relay.admit(op, send_data=per_expert.new_empty(3 * experts), **counts)
    padded = torch.nn.functional.pad(per_expert, (0, experts - len(per_expert)))
    with relay.committed(op):
        signature = CallSignature(op, experts=len(per_expert))
        table, _ = relay.agree(signature, per_rank, per_rank.new_tensor([tokens]))
        routes = relay.all_to_all(padded.view(relay.ranks, -1))
    return Counts(routes, table[:, -1], table[:, :-1].contiguous())


def dispatch(
    relay: Relay,
    tokens: Tokens,
    identity: Identity,
    handle: Handle | None,
    capacity: int,
    copy: bool,
    blocks: int,
) -> Received:
    """The results are the caller's own, whatever `copy` is."""
    routing = dict(zip(Handle._fields, handle or (), strict=False))
    relay.admit(
        "dispatch", **by_name(tokens, identity), **routing, capacity=capacity, blocks=blocks
    )
    return deliver(relay, "dispatch", tokens, identity, handle, capacity, blocks)


def by_name(tokens: Tokens, identity: Identity) -> dict[str, Any]:
    names = "x", "topk_ids", "topk_weights", "scales", "layer_id", "token_bound"
    return dict(zip(names, (*tokens, *identity), strict=True))


def deliver(
    relay: Relay,
    op: str,
    tokens: Tokens,
    identity: Identity,
    handle: Handle | None,
    capacity: int,
    blocks: int,
) -> Received:
    """The dispatch within `op`, which has been admitted."""
    (x, ids, weights, scales), settings = tokens, relay.settings
    plan = None if handle is None else plan_of(op, handle)
    topk = 0 if ids is None else ids.shape[1]
    width = 0 if scales is None else scales.shape[1]

    # A row's words are its origin, scales, ids and weights.
    valid, report_bad_ids = (None, None) if ids is None else relay.screen(ids)
    first = relay.rank * settings.max_tokens
    origins = torch.arange(first, first + len(x), dtype=torch.int32, device=relay.device)
    given = [t for t in (origins[:, None], scales, valid, weights) if t is not None]
    words = torch.cat([t.detach().view(torch.int32) for t in given], 1)
    if plan is None:
        assert valid is not None
        nodes = first_of_each(relay.nodes_of(valid))
        layout = ops.dispatch_layout(valid, settings.num_experts, relay.ranks)
    packed = _pack(relay, x.detach(), words, nodes if plan is None else plan.nodes)

    signature = CallSignature(
        op,
        variant=plan is not None,
        dtype=x.dtype,
        width=x.shape[1],
        topk=topk,
        id_type=None if ids is None else ids.dtype,
        weights=weights is not None,
        scales=width,
        scale_type=None if scales is None else scales.dtype,
        blocks=relay.blocks(blocks),
        bound=identity[1],
        layer=digest(identity[0]),
        dispatch=0 if plan is None else plan.call + 1,
    )
    with relay.committed(op):
        if plan is None:
            table, _ = relay.agree(signature, layout.tokens_per_rank, packed.count)
            handle = InterNodeHandle(layout.token_slots, table[:, : relay.ranks].contiguous())
            plan = handle.plan = _make_plan(relay, table, nodes, packed.slot_map)
        else:
            relay.agree(signature)
        payload = (t[0, : sum(plan.sent)].split(plan.sent) for t in packed[:2])
        arrivals = relay.send_to_nodes(list(zip(*payload, strict=True)), plan.relayed)

        total = plan.received[-1].stop
        kept = total if capacity < 0 else capacity
        room = max(total, kept)
        out = {"recv_x": x.new_empty(room, x.shape[1])}
        out["recv_scales"] = words.new_empty(room, 1 + width)
        if ids is not None:
            out["recv_topk_ids"] = words.new_full((room, topk), -1)
        if weights is not None:
            out["recv_topk_weights"] = weights.new_zeros(room, topk)

        loads = []
        for node, (rows, theirs) in arrivals:
            their_ids, their_weights = theirs[:, 1 + width :].tensor_split([topk], 1)
            got = relay.within(
                ops.dispatch,
                rows,
                None if ids is None else relay.on_node(their_ids, relay.node),
                None if weights is None else their_weights.view(torch.float32),
                theirs[:, : 1 + width],
                *plan.relays.get(node, (None, None)),
                relay.local,
                relay.experts_per_node,
                plan.received[node].stop - plan.received[node].start,
                blocks,
                out={name: whole[plan.received[node]] for name, whole in out.items()},
            )
            if node not in plan.relays:
                plan.relays[node] = Handle(got.token_slots_out, got.rank_counts_out)
                loads.append(got.recv_tokens_per_expert)

    if report_bad_ids is not None:
        report_bad_ids()
    if total > kept:
        relay.warn(Fault(b"capacity", value=total, limit=kept))
    out = {name: whole[:kept] for name, whole in out.items()}
    assert handle is not None
    return Received(
        out["recv_x"],
        None if ids is None else out["recv_topk_ids"].to(ids.dtype),
        out.get("recv_topk_weights"),
        None if scales is None else _own(out["recv_scales"][:, 1:]).view(scales.dtype),
        _own(out["recv_scales"][:, 0]),
        words.new_tensor([min(total, kept)]),
        torch.stack(loads).sum(0, dtype=torch.int32) if loads else None,
        handle,
    )


def _own(columns: Tensor) -> Tensor:
    return columns.clone(memory_format=torch.contiguous_format)


def _make_plan(relay: Relay, table: Tensor, nodes: Tensor, slot_map: Tensor) -> Plan:
    """`table` has each rank's tokens for each rank, and then for each node."""
    to_ranks, to_nodes = table.cpu().split([relay.ranks, relay.nodes], 1)
    arriving = to_ranks[:, relay.rank].reshape(relay.nodes, -1).sum(1).tolist()
    ends = itertools.accumulate(arriving, initial=0)
    return Plan(
        call=relay.calls,
        nodes=nodes,
        slot_map=slot_map,
        sent=to_nodes[relay.rank].tolist(),
        relayed=to_nodes[relay.local_rank :: relay.node_size, relay.node].tolist(),
        received=list(itertools.starmap(slice, itertools.pairwise(ends))),
        relays={},
    )


def combine(
    relay: Relay,
    x: Tensor,
    handle: Handle,
    weights: Tensor | None,
    push: bool,
    blocks: int,
    out: Tensor | None,
) -> Tensor:
    inputs = {"x": x, "topk_weights": weights, **dict(zip(Handle._fields, handle, strict=True))}
    relay.admit("combine", **inputs, blocks=blocks, out=out)
    return sum_up(relay, "combine", x, handle, weights, push, blocks, out)


def sum_up(
    relay: Relay,
    op: str,
    x: Tensor,
    handle: Handle,
    weights: Tensor | None,
    push: bool,
    blocks: int,
    out: Tensor | None,
) -> Tensor:
    """The combine within `op`, which has been admitted."""
    plan, x = plan_of(op, handle), x.detach()
    y = x.new_empty(len(plan.nodes), x.shape[1]) if out is None else out
    total = plan.received[-1].stop

    signature = CallSignature(
        op,
        variant=bool(push),
        dtype=x.dtype,
        width=x.shape[1],
        weights=weights is not None,
        blocks=relay.blocks(blocks),
        dispatch=plan.call + 1,
    )
    with relay.committed(op):
        _, remarks = relay.agree(signature, remark=(min(len(x), total), total))
        for rank, (rows, delivered) in enumerate(remarks):
            if rows < delivered:
                raise relay.poison(Fault(b"few_rows", reporter=rank, value=delivered, limit=rows))
        weights_of = {}
        if weights is not None:  # They belong to ranks, which only the relays can tell apart.
            packed = _pack(relay, weights.detach(), None, plan.nodes).packed_x[0, : sum(plan.sent)]
            arrivals = relay.send_to_nodes(
                [[part] for part in packed.split(plan.sent)], plan.relayed
            )
            weights_of = {node: part for node, (part,) in arrivals}

        def reduce(node: int, sums: Tensor) -> None:
            relayed = x[plan.received[node]], plan.relays[node], weights_of.get(node)
            relay.within(relay.local.combine, *relayed, push, blocks, sums)

        landing = x.new_empty(1, sum(plan.sent), x.shape[1])
        for transfer in relay.reduce_from_nodes(reduce, plan.relayed, landing[0].split(plan.sent)):
            relay.rail.wait(transfer)
        ops.convert_combine_input(landing, plan.slot_map, out=y)
    return y
