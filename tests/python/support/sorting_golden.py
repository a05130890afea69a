"""The sorting and capacity ops, as plain loops over lists."""

import math

import torch


def _runs(ids, num_experts):
    """For each expert, the indices of its routes in order."""
    runs = [[] for _ in range(num_experts)]
    for index, expert in enumerate(ids):
        if 0 <= expert < num_experts:
            runs[expert].append(index)
    return runs


def _filled(values, length, filler, dtype=torch.int32):
    assert len(values) <= length
    return torch.tensor(values + [filler] * (length - len(values)), dtype=dtype)


def _int32(values):
    return torch.tensor(values, dtype=torch.int32)


def _round_up(count, multiple):
    return -(-count // multiple) * multiple


def moe_align_block_size(topk_ids, expert_map, num_experts, block_size):
    ids = topk_ids.flatten().tolist()
    if expert_map is not None:
        local = expert_map.tolist()
        ids = [local[e] if 0 <= e < num_experts else -1 for e in ids]
    order, experts, remaining = [], [], []
    for expert, run in enumerate(_runs(ids, num_experts)):
        order += run + [len(ids)] * (-len(run) % block_size)
        for done in range(0, len(run), block_size):
            experts.append(expert)
            remaining.append(len(run) - done)
    positions = len(ids) + num_experts * (block_size - 1)
    blocks = -(-positions // block_size)
    return (
        _filled(order, positions, len(ids)),
        _filled(experts, blocks, -1),
        _filled(remaining, blocks, 0),
        _int32([len(order)]),
    )


def moe_sorting(
    topk_ids, topk_weights, expert_mask, num_experts, model_dim, moebuf_dtype, block_size=32
):
    tokens, topk = topk_ids.shape
    weights = topk_weights.flatten().tolist()
    runs = _runs(topk_ids.flatten().tolist(), num_experts)
    if expert_mask is not None:
        runs = [run for run, kept in zip(runs, expert_mask.tolist(), strict=True) if kept]
    padding = (topk << 24) + tokens
    order, sorted_weights, experts = [], [], []
    for local, run in enumerate(runs):
        short = -len(run) % block_size
        order += [(i % topk << 24) + i // topk for i in run] + [padding] * short
        sorted_weights += [weights[i] for i in run] + [0.0] * short
        experts += [local] * ((len(run) + short) // block_size)
    positions = tokens * topk + num_experts * block_size - min(topk, num_experts)
    return (
        _filled(order, positions, padding),
        _filled(sorted_weights, positions, 0.0, torch.float32),
        _filled(experts, -(-positions // block_size), -1),
        _int32([len(order)]),
        torch.zeros(tokens, model_dim, dtype=moebuf_dtype),
    )


def get_cutlass_moe_mm_data(topk_ids, num_experts, n, k, is_gated=True, blockscale=False):
    ids = topk_ids.flatten().tolist()
    n1 = 2 * n if is_gated else n
    swap = not blockscale and len(ids) <= 64
    order, offsets, scale_offsets, first, second = [], [0], [0], [], []
    for run in _runs(ids, num_experts):
        m = len(run)
        order += run
        offsets.append(len(order))
        scale_offsets.append(scale_offsets[-1] + _round_up(m, 128))
        first.append((n1, m, k) if swap else (m, n1, k))
        second.append((k, m, n) if swap else (m, k, n))
    positions = [len(order) if expert == -1 else -1 for expert in ids]
    for position, index in enumerate(order):
        positions[index] = position
    return (
        _int32(offsets),
        _int32(first),
        _int32(second),
        _filled([index // topk_ids.shape[1] for index in order], len(ids), -1),
        _int32(positions),
        _int32(scale_offsets) if blockscale else None,
    )


def moe_sum(input):
    total = torch.zeros(input.shape[0], input.shape[2])
    for j in range(input.shape[1]):
        total += input[:, j].float()
    return total.to(input.dtype)


def moe_combine(x, combine_weights, scatter_index):
    total = torch.zeros(len(scatter_index), x.shape[1])
    routes = zip(combine_weights.tolist(), scatter_index.tolist(), strict=True)
    for t, (weights, rows) in enumerate(routes):
        for weight, row in zip(weights, rows, strict=True):
            if weight != 0 and 0 <= row < len(x):
                # The product is exact in float64, as it is in a fused multiply-add.
                total[t] = total[t].double() + weight * x[row].double()
    return total.to(x.dtype)


def moe_gate_dispatch(x, gate_logits, corr_bias, k, capacity, use_pad):
    tokens, experts = gate_logits.shape
    keys = gate_logits if corr_bias is None else gate_logits + corr_bias
    chosen = [
        sorted(range(experts), key=lambda e: (1, 0) if math.isnan(row[e]) else (0, -row[e]))[:k]
        for row in keys.tolist()
    ]
    routes = [(t, j) for t in range(tokens) for j in range(k)]
    if use_pad:
        routes.sort(key=lambda route: route[::-1])

    y = x.new_zeros(experts * capacity if use_pad else tokens * k, x.shape[1])
    weights = torch.zeros(tokens, k)
    scatter_index = torch.zeros(k, tokens, dtype=torch.int32)
    offsets = [0]
    for expert, run in enumerate(_runs([chosen[t][j] for t, j in routes], experts)):
        for row, index in enumerate(run[:capacity], expert * capacity if use_pad else offsets[-1]):
            t, j = routes[index]
            y[row] = x[t]
            weights[t, j] = gate_logits[t, expert].nan_to_num(0, 0, 0)
            scatter_index[j, t] = row
        offsets.append(offsets[-1] + len(run))
    return y, weights, scatter_index, torch.tensor(offsets[1:]), _int32(chosen).reshape(tokens, k)
