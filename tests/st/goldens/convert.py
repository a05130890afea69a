"""The convert ops, as plain loops over lists."""

import numpy as np


def _rows_in_use(total, rows):
    return rows if total is None else min(int(total["value"][0]), rows)


def convert_dispatch_output(
    x,
    scales,
    topk_ids,
    src_pos,
    total,
    experts_per_rank,
    rank_size,
    max_tokens,
    layout="padded",
    capacity=-1,
    transpose_scales=False,
    alignment=1,
):
    ids, src = topk_ids["value"].tolist(), src_pos["value"].tolist()
    rows, topk = topk_ids["value"].shape
    padded = layout == "padded"
    groups = experts_per_rank if padded else 1
    if capacity < 0:
        capacity = rank_size * max_tokens if padded else rows * topk
        capacity += (alignment - 1) * experts_per_rank

    routes = {}
    for n in range(_rows_in_use(total, rows)):
        for k in range(topk):
            routes.setdefault((ids[n][k], src[n] // max_tokens), []).append((n, k))

    members = [[] for _ in range(groups)]
    count = np.zeros(experts_per_rank, np.int32)
    layout_range = np.zeros((experts_per_rank, rank_size), np.int64)
    slot_map = np.full((rows, topk), -1, np.int32)
    dropped = 0
    for expert in range(experts_per_rank):
        g = expert if padded else 0
        while len(members[g]) % alignment and len(members[g]) < capacity:
            members[g].append(None)
        for rank in range(rank_size):
            wanted = routes.get((expert, rank), [])
            kept = wanted[: capacity - len(members[g])]
            layout_range[expert, rank] = len(members[g]) << 32 | len(kept)
            count[expert] += len(kept)
            dropped += len(wanted) - len(kept)
            for n, k in kept:
                slot_map[n, k] = g * capacity + len(members[g])
                members[g].append(n)

    def gathered(values):
        shape = (groups, capacity, *values.shape[1:])
        out = np.ma.masked_array(np.zeros(shape, values.dtype), mask=True)
        for g, taken in enumerate(members):
            slots = [i for i, n in enumerate(taken) if n is not None]
            out[g, slots] = values[[taken[i] for i in slots]]
        return out

    out = {"packed_x": gathered(x["value"])}
    if scales is not None:
        moved = gathered(scales["value"])
        out["packed_scales"] = moved.transpose(0, 2, 1) if transpose_scales else moved
    return out | {
        "count": count,
        "src_info": gathered(src_pos["value"]).filled(-1),
        "layout_range": layout_range,
        "slot_map": slot_map,
        "dropped": np.array([dropped], np.int32),
    }


def convert_combine_input(packed_x, slot_map, total, weights):
    groups, capacity, hidden = packed_x["value"].shape
    slots = packed_x["value"].reshape(groups * capacity, hidden).astype(np.float64)
    routes = slot_map["value"].tolist()
    y = np.ma.masked_array(np.zeros((len(routes), hidden), np.float32), mask=True)
    for n in range(_rows_in_use(total, len(routes))):
        row = np.zeros(hidden, np.float32)
        for k, slot in enumerate(routes[n]):
            if 0 <= slot < len(slots):
                weight = 1.0 if weights is None else float(weights["value"][n, k])
                # The product is exact in float64, as it is in a fused multiply-add.
                row = (row + weight * slots[slot]).astype(np.float32)
        y[n] = row
    return {"y": y}
