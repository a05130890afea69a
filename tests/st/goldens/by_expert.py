"""Goldens of the normal mode by expert, a route at a time. `peers` holds every rank's arguments."""

import numpy as np
import torch
from exchange import combine, dispatch_handle, handle_of, owners_of, value


def dispatch_by_expert(
    packed_x, packed_scales, slot_map, count, transpose_scales, rank, peers, group
):
    (groups, capacity, _), local_experts = packed_x["shape"], count["shape"][0]
    owners = [owners_of(peer, len(peers)) for peer in peers]
    arrived = [(s, t) for s, o in enumerate(owners) for t in np.flatnonzero((o == rank).any(1))]
    row_of = {origin: row for row, origin in enumerate(arrived)}
    token_slots, rank_counts = handle_of(owners)
    out = {
        "packed_x": np.ma.masked_all(packed_x["shape"]),
        "packed_scales": packed_scales and np.ma.masked_all(packed_scales["shape"]),
        "count": np.zeros(local_experts, int),
        "src_info": np.full((groups, capacity), -1),
        "layout_range": np.zeros((local_experts, len(peers)), np.int64),
        "slot_map": np.full(slot_map["shape"], -1),
        "dropped": [0],
        "recv_rows": [len(arrived)],
        "token_slots": token_slots[rank],
        "rank_counts": rank_counts,
    }
    if peers[rank]["topk_weights"]:
        weights = out["recv_topk_weights"] = np.ma.masked_all(slot_map["shape"])
        for row, (source, token) in enumerate(arrived):
            sent = value(peers[source]["topk_weights"])[token]
            weights[row] = np.where(owners[source][token] == rank, sent, 0)

    filled = [0] * groups
    for local in range(local_experts):
        g = local % groups
        for source, peer in enumerate(peers):
            routes = np.argwhere(value(peer["topk_ids"]) == rank * local_experts + local)
            out["layout_range"][local, source] = filled[g] << 32 | len(routes)
            out["count"][local] += len(routes)
            for token, k in routes:
                out["packed_x"][g, filled[g]] = value(peer["x"])[token]
                out["src_info"][g, filled[g]] = source * group.max_tokens + token
                out["slot_map"][row_of[source, token], k] = g * capacity + filled[g]
                if packed_scales:
                    at = (g, slice(None), filled[g]) if transpose_scales else (g, filled[g])
                    out["packed_scales"][at] = value(peer["scales"])[token]
                filled[g] += 1
    return out


def random_handle(rank, rank_size, peers, rng):
    return dispatch_handle(None, rank, rank_size, peers, rng)


def combine_by_expert(token_slots, rank_counts, y, rank, peers):
    def answers(peer):
        """Each owner's sums, rounded to the rows' dtype."""
        rows = value(peer["packed_x"]).reshape(-1, y["shape"][1]).astype(float)
        slots = value(peer["slot_map"])
        sums = np.zeros((len(slots), y["shape"][1]), np.float32)
        for (row, k), slot in np.ndenumerate(slots):
            if 0 <= slot < len(rows):
                weights = peer["recv_topk_weights"]
                sums[row] += rows[slot] * (value(weights)[row, k] if weights else 1)
        rounded = torch.from_numpy(sums).to(getattr(torch, y["dtype"]))
        return {"x": {"value": rounded.float().numpy()}}

    return combine(token_slots, rank_counts, None, y, rank, list(map(answers, peers)))
