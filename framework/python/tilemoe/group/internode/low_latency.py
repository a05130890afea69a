"""The low-latency mode between nodes. Every message has room for ll_max_tokens tokens.

So nothing is gained by leaving a token out, and all nodes get the same rows. A relay then fills
the fixed slots of its node's ranks, and the by-expert layouts are converted from those.

Each call sends, and leaves the rest to a function that `defer` holds back.
"""

import torch
from torch import Tensor

from tilemoe import ops
from tilemoe._native import Fault
from tilemoe.errors import InvalidArgumentError
from tilemoe.group.interface import Encoding, Form, Identity, Receive, Tokens
from tilemoe.group.internode.normal import by_name
from tilemoe.group.internode.relay import Relay, first_of_each
from tilemoe.group.internode.signature import CallSignature, digest
from tilemoe.group.intranode.low_latency import combine_key
from tilemoe.group.results import ByExpert, LowLatencyHandle, Slots

_INPUTS = "recv_x", "recv_topk_ids", "recv_topk_weights", "recv_scales"


class InterNodeHandle(LowLatencyHandle):
    """Its token_slots are each route's expert, and its place among this rank's routes to it."""

    call: int  # The dispatch that made it.
    relays: dict[int, LowLatencyHandle]  # By node.
    dropped = False  # Whether this rank had no room for some routes.


def dispatch(
    relay: Relay,
    tokens: Tokens,
    identity: Identity,
    encoding: Encoding,
    form: Form,
    copy: bool,
    defer: bool,
    blocks: int,
) -> tuple[Slots | ByExpert, Receive | None]:
    """The results are the caller's own, whatever `copy` is."""
    (x, ids, weights, scales), (layout, capacity, transpose_scales) = tokens, form
    assert ids is not None
    by_expert, (quantize, fp8) = layout != "slots", encoding
    op = "ll_dispatch_by_expert" if by_expert else "ll_dispatch"
    options = {"quantize": quantize, "fp8": fp8, "layout": layout, "capacity": capacity}
    relay.admit(op, **by_name(tokens, identity), **options, blocks=blocks)
    with torch.no_grad():
        own = ops.ll_dispatch(
            x, torch.zeros_like(ids), weights, scales, relay.encoder, 1, *encoding
        )
    most, topk = own.recv_topk_ids.shape[1:]
    valid, report_bad_ids = relay.screen(ids)
    routes = _padded(valid, most, -1)
    nodes = torch.arange(relay.nodes, dtype=torch.int32, device=relay.device)[:, None, None]
    theirs = relay.on_node(routes, nodes)

    # By node, the inputs of a relay. What they deliver has the same names.
    message = {"recv_topk_ids": theirs.to(ids.dtype)}
    for name in "recv_x", "recv_topk_weights", "recv_scales":
        if (part := getattr(own, name)) is not None:
            message[name] = part.expand(relay.nodes, -1, -1)
    slots = {name: t.new_empty(relay.ranks, *t.shape[1:]) for name, t in message.items()}
    slots["recv_src"] = valid.new_empty(relay.ranks, most)
    slots["recv_rows"] = valid.new_empty(relay.ranks)

    out: dict[str, Tensor] = {}
    places, slot_map = _places(relay, routes), None
    if by_expert:
        out = _room_by_expert(relay, slots, layout, capacity, transpose_scales)
        message["token_slots"] = torch.stack([theirs, torch.where(theirs < 0, -1, places)], 3)
        slot_map = valid.new_empty(relay.ranks * most, topk)
    rows = out["packed_x"] if by_expert else slots["recv_x"]
    signature = CallSignature(
        op,
        dtype=rows.dtype,
        width=rows.shape[2],
        topk=topk,
        id_type=ids.dtype,
        weights=weights is not None,
        scales=0 if own.recv_scales is None else own.recv_scales.shape[2],
        scale_type=None if own.recv_scales is None else own.recv_scales.dtype,
        blocks=relay.blocks(blocks),
        bound=identity[1],
        layer=digest(identity[0]),
    )
    with relay.committed(op):
        relay.agree(signature)
        report_bad_ids()
        arrivals = relay.send_to_nodes(
            list(zip(*message.values(), strict=True)), [most] * relay.nodes
        )
    own_slots = torch.stack([routes, torch.where(routes < 0, -1, places)], 2)[: len(x)]
    routing = own_slots, slots["recv_rows"], slot_map, out.get("layout_range")
    handle = InterNodeHandle(*routing, rows.shape)
    handle.call, handle.relays = relay.calls, {}

    def receive() -> None:
        token_slots = {}
        for node, parts in arrivals:
            arrived = dict(zip(message, parts, strict=True))
            got = relay.within(
                ops.ll_dispatch,
                *map(arrived.get, _INPUTS),
                relay.local,
                relay.experts_per_node,
                blocks=blocks,
                out={name: whole[relay.ranks_of(node)] for name, whole in slots.items()},
            )
            if by_expert:
                token_slots[node] = arrived["token_slots"]
            else:
                routing = got.token_slots, got.recv_rows
                handle.relays[node] = LowLatencyHandle(*routing, None, None, got.recv_x.shape)
        relay.settle()  # What a failed relay delivered is no index.
        src = slots["recv_src"].view(relay.nodes, relay.node_size, most)
        src.add_((src >= 0) * nodes, alpha=relay.node_size * most)  # From local ranks to ranks.
        if slot_map is not None:
            handle.relays, handle.dropped = _regroup(relay, slots, form, out, slot_map, token_slots)

    due = relay.second_half(receive, defer)
    if not by_expert:
        return Slots._make((*map(slots.get, (*_INPUTS, "recv_src", "recv_rows")), handle)), due
    scales = out.get("packed_scales")
    scales = scales.mT if scales is not None and transpose_scales else scales
    described = out["count"], out["src_info"], out["layout_range"]
    return ByExpert._make((rows, scales, *described, handle)), due


def _padded(tensor: Tensor, rows: int, value: float) -> Tensor:
    whole = tensor.new_full((rows, tensor.shape[1]), value)
    whole[: len(tensor)] = tensor.detach()
    return whole


def _places(relay: Relay, ids: Tensor) -> Tensor:
    """For each route, how many of this rank's routes to its expert come earlier."""
    nothing = torch.empty(len(ids), 0, dtype=torch.float32, device=relay.device)
    origins = torch.zeros(len(ids), dtype=torch.int32, device=relay.device)
    experts = relay.settings.num_experts
    order = ops.convert_dispatch_output(nothing, None, ids, origins, None, experts, 1, 1, "packed")
    places: Tensor = order.slot_map - (order.layout_range[:, 0] >> 32).int()[ids]
    return places


def _room_by_expert(
    relay: Relay,
    slots: dict[str, Tensor],
    layout: str,
    capacity: int,
    transpose_scales: bool,
) -> dict[str, Tensor]:
    x, src, experts = slots["recv_x"], slots["recv_src"], relay.experts_per_rank
    groups, each = (experts, 1) if layout == "padded" else (1, slots["recv_topk_ids"].shape[2])
    rows = src.numel() * each if capacity < 0 else capacity
    out = {
        "packed_x": x.new_empty(groups, rows, x.shape[2]),
        "count": src.new_empty(experts),
        "src_info": src.new_empty(groups, rows),
        "layout_range": src.new_empty(experts, relay.ranks, dtype=torch.int64),
    }
    if (scales := slots.get("recv_scales")) is not None:
        shape = (scales.shape[2], rows) if transpose_scales else (rows, scales.shape[2])
        out["packed_scales"] = scales.new_empty(groups, *shape)
    return out


def _regroup(
    relay: Relay,
    slots: dict[str, Tensor],
    form: Form,
    out: dict[str, Tensor],
    by_origin: Tensor,
    token_slots: dict[int, Tensor],
) -> tuple[dict[int, LowLatencyHandle], bool]:
    """Fills `out` and `by_origin`, and gives each relay its ll_dispatch_by_expert's handle."""
    layout, _, transpose_scales = form
    names = "recv_x", "recv_scales", "recv_topk_ids", "recv_src"
    rows = [slots[name].flatten(0, 1) if name in slots else None for name in names]
    src, shape = slots["recv_src"], out["packed_x"].shape
    sizes = relay.experts_per_rank, *src.shape
    got = ops.convert_dispatch_output(
        *rows, None, *sizes, layout, shape[1], transpose_scales, out=out
    )
    dropped = relay.warn_of_dropped(slots["recv_topk_ids"], got)

    # By origin, not by slot. Unused slots all name the last row, which is spare.
    slot_map = got.slot_map.new_full((src.numel() + 1, got.slot_map.shape[1]), -1)
    slot_map[src.flatten()] = got.slot_map
    by_node = by_origin.copy_(slot_map[:-1]).chunk(relay.nodes)
    ranges = got.layout_range.view(-1, relay.nodes, relay.node_size).transpose(0, 1).contiguous()
    tokens = src.new_full((relay.node_size,), src.shape[1])
    relays = {
        node: LowLatencyHandle(routes, tokens, by_node[node], ranges[node], shape)
        for node, routes in token_slots.items()
    }
    return relays, dropped


def combine(
    relay: Relay,
    x: Tensor,
    handle: LowLatencyHandle,
    weights: Tensor | None,
    slot_map: Tensor | None,
    recv_weights: Tensor | None,
    push: bool,
    invariant: bool,
    defer: bool,
    blocks: int,
    out: Tensor | None,
) -> tuple[Tensor, Receive | None]:
    if not isinstance(handle, InterNodeHandle):
        raise InvalidArgumentError("ll_combine: between nodes, a handle must be ll_dispatch's own")
    by_expert, converted = handle.slot_map is not None, slot_map is not None
    variant = bool(push) + 2 * by_expert
    push = push or not by_expert  # A relay's slots would be staged over those that are still due.
    x = x.detach().contiguous()
    inputs = handle._asdict() | {"x": x, "topk_weights": weights, "recv_topk_weights": recv_weights}
    inputs |= {"slot_map": slot_map} if converted else {}
    relay.admit("ll_combine", **inputs, blocks=blocks, out=out, key=combine_key(x.dtype, push))
    if not push and x.storage_offset() and relay.buffers.holds("ll_combine_x", x):
        raise InvalidArgumentError(
            "ll_combine: x lies in the group's buffer for x, which the exchange overwrites; "
            "copy it first"
        )

    owners = relay.nodes_of(handle.token_slots[:, :, 0])
    most, (tokens, topk) = relay.settings.ll_max_tokens or 0, owners.shape
    y = x.new_empty(tokens, x.shape[2]) if out is None else out
    by_route = invariant and by_expert
    each = most * topk if by_route else most

    signature = CallSignature(
        "ll_combine",
        variant=variant,
        dtype=x.dtype,
        width=x.shape[2],
        weights=weights is not None,
        blocks=relay.blocks(blocks),
        invariant=by_route,
        dispatch=handle.call + 1,
    )
    with relay.committed("ll_combine"):
        _, remarks = relay.agree(signature, remark=(handle.dropped, 0))
        if any(dropped for dropped, _ in remarks):
            _tell_origins(relay, handle)
        weights_of = {}
        if weights is not None and not by_route:
            parts = [[_padded(weights, most, 0)]] * relay.nodes
            weights_of = {
                node: part for node, (part,) in relay.send_to_nodes(parts, [most] * relay.nodes)
            }

        def reduce(node: int, sums: Tensor) -> None:
            relayed, ranks = handle.relays[node], relay.ranks_of(node)
            rows = x if by_expert or converted else x[ranks]
            rows_of = None if slot_map is None else slot_map.chunk(relay.nodes)[node]
            factors = None if recv_weights is None else recv_weights[ranks]
            rest = weights_of.get(node), rows_of, factors, push, False, False, blocks
            # A sum of one term is exact, so by route each choice has a relay to itself.
            calls = [_choice(relayed, k) for k in range(topk)] if by_route else [relayed]
            for one, part in zip(calls, sums.split(most), strict=True):
                relay.within(relay.local.ll_combine, rows, one, *rest, part)

        landing = x.new_empty(relay.nodes, each, x.shape[2])
        transfers = relay.reduce_from_nodes(reduce, [each] * relay.nodes, landing.unbind())

        nodes = owners if by_route else first_of_each(owners)
        index = torch.arange(each, dtype=torch.int32, device=relay.device).view(-1, most).T[:tokens]
        landed = (nodes * each + index).contiguous()  # Negative if there is no node.
        factors = weights.detach().clone() if by_route and weights is not None else None

    def receive() -> None:
        for transfer in transfers:
            relay.rail.wait(transfer)
        ops.convert_combine_input(landing, landed, None, factors, out=y)

    return y, relay.second_half(receive, defer)


def _tell_origins(relay: Relay, handle: LowLatencyHandle) -> None:
    """Owners say how many rows they hold for each origin, which finds the routes that it lacks."""
    assert handle.layout_range is not None
    held = relay.all_to_all((handle.layout_range & 0xFFFFFFFF).int().T.contiguous()).flatten()
    experts, places = handle.token_slots.unbind(2)
    for token, k in (places >= held[experts]).nonzero()[:1].tolist():
        expert, place = handle.token_slots[token, k].tolist()
        relay.warn(
            Fault(b"bad_slot", peer=expert // relay.experts_per_rank, index=token, value=place)
        )


def _choice(handle: LowLatencyHandle, k: int) -> LowLatencyHandle:
    assert handle.slot_map is not None
    return handle._replace(
        token_slots=handle.token_slots[:, k, None].contiguous(),
        slot_map=handle.slot_map[:, k, None].contiguous(),
    )
