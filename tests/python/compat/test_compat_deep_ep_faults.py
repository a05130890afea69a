"""DeepEP's interface with a failed rank, and with what it refuses."""

import functools
import os

import pytest
import torch
import torch.distributed as dist
from deep_ep_support import (
    EXPERTS,
    MOST,
    RANKS,
    batch,
    check_by_rank,
    experts_by_expert,
    layer_output,
    layout_of,
    low_latency_buffer,
    refused,
    same,
)
from processes import exit_codes
from spanning import fail_fast_on_unequal_frames, in_nodes_of, timeout_for_a_mismatch

import tilemoe
from tilemoe import MismatchError, RankTimeoutError
from tilemoe.compat.deep_ep import Buffer


def _a_rank_leaves(rank, device, announced):
    os.environ["TILEMOE_TIMEOUT_S"] = "2"
    buffer, tokens = low_latency_buffer(enable_shrink=True), batch(5, (4, 3, 0))
    x, ids, weights = tokens.of(rank, device)
    mask = torch.zeros(RANKS, dtype=torch.int32, device=device)

    def dispatch(**options):
        return buffer.low_latency_dispatch(x, ids, MOST, EXPERTS, use_fp8=False, **options)

    dispatch()
    buffer.low_latency_query_mask_buffer(mask)
    dist.barrier()
    if rank == 2:
        return
    if announced:
        buffer.low_latency_update_mask_buffer(2, True)
    else:
        dispatch(return_recv_hook=True)
    buffer.low_latency_query_mask_buffer(mask)
    assert mask.tolist() == [0, 0, 1]

    rows, _, handle, _, _ = dispatch()
    y, _, _ = buffer.low_latency_combine(experts_by_expert(rows, rank), ids, weights, handle)
    tokens.weights = tokens.weights * (tokens.owners != 2)
    assert same(y, layer_output(tokens, rank))

    buffer.low_latency_update_mask_buffer(2, True)
    with refused("rank 2 has failed, and can only rejoin in a new Buffer"):
        buffer.low_latency_update_mask_buffer(2, False)
    with refused(r"ranks \[2\] have failed"):
        buffer.low_latency_clean_mask_buffer()
    with refused(r"new sizes need all ranks, but \[2\] have failed"):
        buffer.low_latency_dispatch(x, ids, MOST + 1, EXPERTS)


def _timed_out(rank, device):
    _a_rank_leaves(rank, device, announced=False)


def _masked_by_hand(rank, device):
    _a_rank_leaves(rank, device, announced=True)


def _without_shrinking(rank, device):
    os.environ["TILEMOE_TIMEOUT_S"] = "2"
    buffer, (x, ids, _) = low_latency_buffer(), batch(0).of(rank, device)
    buffer.dispatch(x, topk_idx=ids, **layout_of(buffer, ids))
    if rank != 1:
        with refused("waiting for rank 1", RankTimeoutError):
            buffer.dispatch(x, topk_idx=ids, **layout_of(buffer, ids))
    dist.barrier()


@pytest.mark.parametrize(
    "calls", [_timed_out, _masked_by_hand, _without_shrinking], ids=lambda c: c.__name__[1:]
)
def test_a_failed_rank(calls, device, tmp_path):
    assert exit_codes(calls, RANKS, device, tmp_path) == [0] * RANKS


def _one_rank_errs(rank, device, alone):
    """It is refused with nothing sent, and so is still in step when it calls again."""
    buffer, tokens = low_latency_buffer(), batch(0, [3] * RANKS)
    x, ids, weights = tokens.of(rank, device)
    layout = layout_of(buffer, ids)
    dispatch = functools.partial(buffer.dispatch, topk_idx=ids, **layout)
    rows, _, got_weights, _, handle, _ = dispatch(x, topk_weights=weights)
    decode = functools.partial(buffer.low_latency_dispatch, x, ids, use_fp8=False)
    decode(MOST, EXPERTS)
    mistakes = {
        "topk_weights is bfloat16": lambda: dispatch(x, topk_weights=weights.bfloat16()),
        r"topk_weights is float32\[3, 2\]": lambda: dispatch(x, topk_weights=weights[:, :2]),
        "topk_ids is torch.int16": lambda: dispatch(x, topk_idx=ids.short()),
        "scales is float16": lambda: dispatch((x, weights[:, :1].half())),
        "topk_weights is torch.float64": lambda: buffer.combine(rows, handle, got_weights.double()),
        "bias is on meta": lambda: buffer.combine(rows, handle, bias=x.to("meta")),
        "stats is on meta": lambda: decode(MOST, EXPERTS, torch.zeros(3, device="meta")),
    }
    for message, call in mistakes.items() if rank == 1 else ():
        with refused(message):
            call()
    check_by_rank(tokens, rank, *dispatch(x, topk_weights=weights)[:4])

    rows, _, handle, _, _ = decode(MOST + 1, EXPERTS)  # All may change their bound,
    y, _, _ = buffer.low_latency_combine(experts_by_expert(rows, rank), ids, weights, handle)
    assert same(y, layer_output(tokens, rank))
    with refused(rf"disagree on max_tokens: .* has {alone}\b", MismatchError):
        for _ in range(2):  # but not one alone. A call may return before its fault is known.
            decode(alone if rank == 1 else MOST + 1, EXPERTS)
            torch.get_device_module(device).synchronize()
    dist.barrier()


def _on_one_node_and_several(rank, device):
    fail_fast_on_unequal_frames()
    for size in RANKS, 1:
        for alone in MOST + 2, MOST:  # A new bound, and an earlier one.
            with in_nodes_of(size):
                _one_rank_errs(rank, device, alone)
            os.environ["TILEMOE_TIMEOUT_S"] = str(timeout_for_a_mismatch(device))  # Once warm.


def test_one_rank_errs(device, tmp_path):
    assert exit_codes(_on_one_node_and_several, RANKS, device, tmp_path) == [0] * RANKS


def _alone(rank, device):
    buffer, (x, ids, weights) = low_latency_buffer(), batch(0, [4]).of(0, device)
    layout = layout_of(buffer, ids)
    rows, *_, handle, _ = buffer.dispatch(x, topk_idx=ids, **layout)
    decode = x, ids, 2 * MOST, EXPERTS
    by_expert, _, ll_handle, _, _ = buffer.low_latency_dispatch(*decode, use_fp8=False)
    back = by_expert, ids, weights, ll_handle
    dispatch, combine = buffer.low_latency_dispatch, buffer.low_latency_combine
    plain, tiny = Buffer(dist.group.WORLD), Buffer(dist.group.WORLD, 1)
    stale = layout | {"num_tokens_per_rank": torch.tensor([1]).int()}
    for message, call in {
        "does not support use_nvfp4, x_global": lambda: dispatch(
            *decode, use_nvfp4=True, x_global_scale=x
        ),
        "does not support dispatch_wait_recv_cost_stats": lambda: dispatch(*decode, None, x),
        "does not support use_logfmt": lambda: combine(*back, use_logfmt=True),
        "does not support overlap, block_m": lambda: combine(*back, overlap=True, block_m=64),
        "does not support combine_wait": lambda: combine(*back, combine_wait_recv_cost_stats=x),
        "does not support comm": lambda: Buffer(None, comm=object()),
        "no other link": lambda: Buffer(dist.group.WORLD, 0, 1, True, 1, False),
        "use_ue8m0 needs round_scale": lambda: dispatch(*decode, use_ue8m0=True),
        "async_finish excludes": lambda: combine(*back, async_finish=True, return_recv_hook=True),
        "x has 4 tokens, but num_max_dispatch_tokens.* is 3": lambda: dispatch(x, ids, 3, EXPERTS),
        r"topk_idx is \[3, 3\], but must be \[4, 3\]": lambda: combine(
            by_expert, ids[1:], *back[2:]
        ),
        "not low_latency_dispatch's own": lambda: combine(*back[:3], tuple(ll_handle)),
        "not dispatch's": lambda: buffer.combine(rows, ll_handle),
        "cannot go with a handle": lambda: buffer.dispatch(x, handle, topk_idx=ids),
        "it needs num_tokens_per_rank": lambda: buffer.dispatch(x, topk_idx=ids),
        "expert_alignment is 0": lambda: buffer.dispatch(x, expert_alignment=0, **layout),
        r"bias is \[3, 40\]": lambda: buffer.combine(rows, handle, bias=x[1:]),
        "without enable_shrink": buffer.low_latency_clean_mask_buffer,
        "without low_latency_mode": lambda: plain.low_latency_dispatch(*decode),
        "no num_nvl_bytes": lambda: plain.dispatch(x, **layout),
        r"rows end at \[1\], but by their routes": lambda: tiny.dispatch(x, topk_idx=ids, **stale),
        "but there are 0": lambda: plain.get_local_buffer_tensor(torch.int8, torch.Size([1])),
        "new_num_sms is 0": lambda: Buffer.set_num_sms(0),
    }.items():
        with refused(message):
            call()
    with refused("unexpected keyword argument 'use_fp_8'", TypeError):
        dispatch(*decode, use_fp_8=False)
    y, _, _ = combine(*back, overlap=False)
    assert same(y, (x * (weights * (ids >= 0)).sum(1, keepdim=True)).bfloat16().cpu())

    bad = torch.tensor([[EXPERTS], [0], [0], [0]])  # In the first of four rounds.
    rows, *_, handle, _ = tiny.dispatch(x, topk_idx=bad, **layout_of(tiny, bad))
    with refused(f"expert id {EXPERTS}.*combine was not launched", tilemoe.InvalidDataError):
        tiny.combine(rows, handle)
    assert same(tiny.combine(rows, handle)[0], x * (bad == 0))

    Buffer.set_num_sms(6)
    assert (buffer.num_sms, Buffer.get_combine_config(5).num_sms) == (6, 6)
    assert buffer.get_local_buffer_tensor(torch.float32, torch.Size([2, 3]), 4).shape == (2, 3)


def test_what_it_lacks_is_refused_by_name(tmp_path):
    assert exit_codes(_alone, 1, torch.device("cpu"), tmp_path) == [0]
