"""Goldens of the collectives, a token at a time. `peers` holds every rank's arguments."""

import numpy as np


def value(tensor):
    return None if tensor is None else tensor["value"]


def notify_dispatch(token_per_expert, tokens_per_rank, rank, rank_size, peers):
    def offsets(counts):
        return np.cumsum(counts) - counts

    def sent(peer):
        if token_per_expert is None:
            return value(peer["send_data"])
        # Experts past the last, which only fill the last rank's share, have no routes.
        counts = np.zeros(peer["send_data"]["shape"][0] // 3, int)
        counts[: token_per_expert["shape"][0]] = value(peer["token_per_expert"])
        triples = [counts, offsets(counts), np.full_like(counts, peer["num_tokens"])]
        return np.stack(triples, 1).ravel()

    return {
        "send_data": sent(peers[rank]),
        "send_data_offset": token_per_expert and offsets(value(token_per_expert)),
        "recv_data": np.concatenate([np.split(sent(peer), rank_size)[rank] for peer in peers]),
        "rank_counts": tokens_per_rank and np.array([value(p["tokens_per_rank"]) for p in peers]),
    }


def handle_of(owners_by_rank):
    """Every rank's token_slots, and rank_counts, from the rank that each route goes to."""
    counts = np.zeros((len(owners_by_rank), len(owners_by_rank)), int)
    slots = [np.full((*owners.shape, 2), -1) for owners in owners_by_rank]
    for source, owners in enumerate(owners_by_rank):
        for token, ranks in enumerate(owners.tolist()):
            for k, rank in enumerate(ranks):
                if rank >= 0:
                    slots[source][token, k] = rank, counts[source, rank]
            counts[source, list(set(ranks) - {-1})] += 1
    return slots, counts


def owners_of(peer, rank_size):
    if peer["topk_ids"] is None:
        return value(peer["token_slots"])[:, :, 0]
    return value(peer["topk_ids"]) // -(-peer["num_experts"] // rank_size)


def dispatch_handle(topk_ids, rank, rank_size, peers, rng):
    """A handle that follows topk_ids, or without them a random one."""
    owners = [
        owners_of(peer, rank_size)
        if topk_ids
        else rng.integers(-1, rank_size, peer["token_slots"]["shape"][:2])
        for peer in peers
    ]
    slots, counts = handle_of(owners)
    return {"token_slots": slots[rank], "rank_counts": counts}


def dispatch(recv_x, topk_ids, num_experts, rank, rank_size, peers, group):
    owners = [owners_of(peer, rank_size) for peer in peers]
    here = np.concatenate(owners) == rank
    arrives = here.any(1)
    local_experts = -(-num_experts // rank_size)

    def everyones(name):
        return np.concatenate([value(peer[name]) for peer in peers])

    def received(rows, surplus=np.ma.masked):
        out = np.ma.zeros((recv_x["shape"][0], *rows.shape[1:]), rows.dtype)
        out[:] = surplus
        out[: arrives.sum()] = rows[arrives]
        return out

    origins = [source * group.max_tokens + np.arange(len(o)) for source, o in enumerate(owners)]
    slots, counts = handle_of(owners)
    expected = {
        "recv_x": received(everyones("x")),
        "recv_src": received(np.concatenate(origins)),
        "recv_rows": [arrives.sum()],
        "token_slots_out": slots[rank],
        "rank_counts_out": counts,
    }
    if topk_ids:
        ids = np.where(here, everyones("topk_ids") % local_experts, -1)
        expected["recv_topk_ids"] = received(ids, surplus=-1)
        expected["recv_tokens_per_expert"] = np.bincount(ids[here], minlength=local_experts)
    if peers[rank]["topk_weights"]:
        expected["recv_topk_weights"] = received(np.where(here, everyones("topk_weights"), 0))
    if peers[rank]["scales"]:
        expected["recv_scales"] = received(everyones("scales"))
    return expected


def combine_handle(rank, rank_size, peers, rng):
    return dispatch_handle(None, rank, rank_size, peers, rng)


def combine(token_slots, rank_counts, topk_weights, y, rank, peers):
    sums = np.zeros(y["shape"])
    for token, routes in enumerate(value(token_slots).tolist()):
        for owner, slot in {tuple(route) for route in routes if route[0] >= 0}:
            row = value(peers[owner]["x"])[value(rank_counts)[:rank, owner].sum() + slot]
            to_owner = [route[0] == owner for route in routes]
            weight = value(topk_weights)[token, to_owner].sum(dtype=float) if topk_weights else 1
            sums[token] += weight * row.astype(float)
    return sums


def combine_backward(grad_x, rank, peers):
    rows = np.zeros(grad_x["shape"])
    for source, peer in enumerate(peers):
        first = value(peer["rank_counts"])[:source, rank].sum()
        for token, routes in enumerate(value(peer["token_slots"]).tolist()):
            for slot in {slot for owner, slot in routes if owner == rank}:
                rows[first + slot] = value(peer["grad_y"])[token]
    return rows
