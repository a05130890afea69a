"""DeepEP's interface, called as engines call it; its size hints and its shim."""

import contextlib
import importlib
import os
import runpy
import subprocess
import sys
import types
import weakref

import pytest
import torch
import torch.distributed as dist
from deep_ep_support import (
    EXPERTS,
    LOCAL,
    MIB,
    MOST,
    RANKS,
    batch,
    check_by_expert,
    check_by_rank,
    experts_by_expert,
    layer_output,
    layout_of,
    low_latency_buffer,
    refused,
    same,
)
from processes import exit_codes

import tilemoe
from tilemoe import devices
from tilemoe.compat import deep_ep
from tilemoe.compat.deep_ep import Buffer, Config, _config


def _vllm_high_throughput(rank, device):
    buffer = Buffer(
        group=dist.group.WORLD,
        num_nvl_bytes=8 * MIB,
        num_rdma_bytes=0,
        low_latency_mode=False,
        num_qps_per_rank=1,
        explicitly_destroy=True,
    )
    for seed, counts in enumerate([(5, 0, 7), (0, 0, 0), (1, 40, 2)]):
        tokens, asynchronous = batch(seed, counts), seed != 1
        x, ids, weights = tokens.of(rank, device)
        previous = buffer.capture() if seed == 2 else None
        per_rank, per_node, per_expert, in_rank, event = buffer.get_dispatch_layout(
            topk_idx=ids,
            num_experts=EXPERTS,
            previous_event=previous,
            async_finish=False,
            allocate_on_comm_stream=False,
        )
        goes = torch.stack([tokens.sent_to(r) for r in range(RANKS)], 1).split(counts)[rank]
        assert same(in_rank, goes)
        assert same(per_rank, goes.sum(0).int())
        assert same(per_expert, ids[ids >= 0].cpu().bincount(minlength=EXPERTS).int())
        assert (per_node, event.event) == (None, None)

        *received, handle, event = buffer.dispatch(
            x=x,
            handle=None,
            num_tokens_per_rank=per_rank,
            num_tokens_per_rdma_rank=per_node,
            is_token_in_rank=in_rank,
            num_tokens_per_expert=per_expert,
            topk_idx=ids,
            topk_weights=weights,
            expert_alignment=1,
            config=Buffer.get_dispatch_config(RANKS),
            previous_event=previous,
            async_finish=asynchronous,
            allocate_on_comm_stream=False,
        )
        assert (event.event is not None) == asynchronous
        event.current_stream_wait()
        # Another micro-batch goes by, and must leave these results alone.
        buffer.dispatch(-x, topk_idx=ids, **layout_of(buffer, ids))
        check_by_rank(tokens, rank, *received)

        y, no_weights, event = buffer.combine(
            x=received[0] * (rank + 1),
            handle=handle,
            topk_weights=None,
            config=Buffer.get_combine_config(RANKS),
            previous_event=None,
            async_finish=asynchronous,
            allocate_on_comm_stream=False,
        )
        with event:
            assert no_weights is None
        assert same(y, tokens.sums(rank, lambda r: r + 1))

    buffer.destroy()
    with refused("combine: the Buffer has been destroyed"):
        buffer.combine(received[0], handle)


def _vllm_low_latency(rank, device):
    """Two micro-batches in turn, so that two hooks are always outstanding."""
    buffer = low_latency_buffer(enable_shrink=True)
    batches = [batch(1), batch(2, (7, 1, 0))]
    inputs = [tokens.of(rank, device) for tokens in batches]
    options = {"use_fp8": False, "round_scale": False, "use_ue8m0": False, "async_finish": False}
    sent = [
        buffer.low_latency_dispatch(x, ids, MOST, EXPERTS, **options, return_recv_hook=True)
        for x, ids, _ in inputs
    ]
    combined = []
    for tokens, (x, ids, weights), (rows, count, handle, _, hook) in zip(
        batches, inputs, sent, strict=True
    ):
        hook()
        check_by_expert(tokens, rank, rows, count, handle)
        out = torch.empty_like(x)
        y, _, hook = buffer.low_latency_combine(
            experts_by_expert(rows, rank),
            ids,
            weights,
            handle,
            async_finish=False,
            zero_copy=False,
            return_recv_hook=True,
            out=out,
        )
        assert y is out
        combined.append((tokens, y, hook))
    for tokens, y, hook in combined:
        hook()
        assert same(y, layer_output(tokens, rank))

    mask = torch.ones(RANKS, dtype=torch.int32, device=device)
    buffer.low_latency_query_mask_buffer(mask)
    assert mask.tolist() == [0] * RANKS
    assert buffer.get_local_buffer_tensor(dtype=torch.int8, use_rdma_buffer=True).zero_().numel()
    buffer.low_latency_clean_mask_buffer()
    rows, count, handle, _, _ = buffer.low_latency_dispatch(
        *inputs[0][:2], MOST, EXPERTS, use_fp8=False
    )
    check_by_expert(batches[0], rank, rows, count, handle)
    dist.barrier()
    buffer.destroy()


def _sglang(rank, device):
    """Prefill in fp8 and decode, in turn on one Buffer."""
    hidden, config = 640, Config(num_sms=24, num_max_nvl_chunked_send_tokens=8)
    nvl_bytes = config.get_nvl_buffer_size_hint(2 * hidden, RANKS)
    rdma_bytes = max(
        Buffer.get_dispatch_config(RANKS).get_rdma_buffer_size_hint(2 * hidden, RANKS),
        Buffer.get_low_latency_rdma_size_hint(MOST, hidden, RANKS, EXPERTS),
    )
    buffer = Buffer(
        dist.group.WORLD,
        nvl_bytes,
        rdma_bytes,
        low_latency_mode=True,
        num_qps_per_rank=LOCAL,
        allow_mnnvl=True,
        use_fabric=True,
    )
    assert Buffer.is_sm90_compiled()
    assert (buffer.group_size, buffer.low_latency_mode) == (RANKS, True)

    for seed, packed in enumerate([False, True]):
        tokens = batch(seed, hidden=hidden)
        x, ids, weights = tokens.of(rank, device)
        all_scales = torch.arange(5 * len(tokens.x)).view(5, -1).T
        all_scales = all_scales.int() if packed else all_scales.float()
        quantized = x.to(torch.float8_e4m3fn), all_scales.split(tokens.counts)[rank].to(device)
        overlap = {"async_finish": True, "allocate_on_comm_stream": True}
        per_rank, per_node, per_expert, in_rank, event = buffer.get_dispatch_layout(
            ids, EXPERTS, previous_event=Buffer.capture(), **overlap
        )
        (rows, scales), *routes, handle, event = buffer.dispatch(
            quantized,
            topk_idx=ids,
            topk_weights=weights,
            num_tokens_per_rank=per_rank,
            num_tokens_per_rdma_rank=per_node,
            is_token_in_rank=in_rank,
            num_tokens_per_expert=per_expert,
            previous_event=event,
            expert_alignment=128,
            config=config,
            **overlap,
        )
        event.current_stream_wait()
        assert rows.dtype == torch.float8_e4m3fn
        check_by_rank(tokens, rank, rows, *routes, alignment=128)
        assert same(scales, all_scales[tokens.sent_to(rank)])
        assert scales.is_contiguous()
        y, _, event = buffer.combine(
            rows.bfloat16(), handle, previous_event=Buffer.capture(), config=None, **overlap
        )
        event.current_stream_wait()
        assert same(y, tokens.sums(rank))

        # Each 128 columns get a largest magnitude of 2^j × fp8's, so quantising is exact.
        buffer.clean_low_latency_buffer(MOST, hidden, EXPERTS)
        fp8, powers = devices.native_fp8(device), torch.tensor([1.0, 0.25, 4, 2, 0.5])
        tokens.x[:, ::128] = torch.finfo(fp8).max
        x = (tokens.x * powers.repeat_interleave(128)).bfloat16().split(tokens.counts)[rank]
        waiting = {"async_finish": not packed, "return_recv_hook": packed}
        (rows, scales), count, handle, event, hook = buffer.low_latency_dispatch(
            x.to(device),
            ids,
            MOST,
            EXPERTS,
            use_fp8=True,
            round_scale=packed,
            use_ue8m0=packed,
            **waiting,
        )
        assert (hook is not None, event.event is None) == (packed, packed)
        hook() if packed else event.current_stream_wait()
        assert rows.dtype == fp8
        check_by_expert(tokens, rank, rows, count, handle)
        assert scales.shape == (LOCAL, RANKS * MOST, 2 if packed else 5)
        assert (scales.dtype, scales.stride(1)) == (torch.int32 if packed else torch.float32, 1)
        used = scales[torch.arange(RANKS * MOST, device=device) < count[:, None]].cpu()
        if packed:
            used = 2.0 ** (used.contiguous().view(torch.uint8)[:, :5].float() - 127)
        assert torch.allclose(used, powers.expand_as(used), rtol=1e-6, atol=0)

        y, event, hook = buffer.low_latency_combine(
            x=rows.bfloat16(), topk_idx=ids, topk_weights=weights, handle=handle, **waiting
        )
        hook() if packed else event.current_stream_wait()
        factors = (tokens.weights * (tokens.ids >= 0)).sum(1, keepdim=True)
        assert same(y, (tokens.x * factors).bfloat16().split(tokens.counts)[rank])

    (normal,), (decode,) = buffer._normal_groups.values(), buffer._low_latency_groups.values()
    assert 0.9 * nvl_bytes < normal.window_bytes <= nvl_bytes
    assert decode.window_bytes <= rdma_bytes
    dist.barrier()


def _training(rank, device):
    """Backward passes replay a handle and combine weights. A window of 4 tokens takes rounds."""
    for room, counts in (64, (9, 0, 5)), (4, (9, 0, 5)), (4, (4, 4, 4)), (4, (0, 0, 5)):
        buffer = Buffer(dist.group.WORLD, _config.normal_window_bytes(room, 160, RANKS))
        tokens = batch(room, counts, hidden=80)
        x, ids, weights = tokens.of(rank, device)
        layout = layout_of(buffer, ids)
        *received, handle, _ = buffer.dispatch(x, topk_idx=ids, topk_weights=weights, **layout)
        assert len(handle.rounds) == -(-max(counts) // room)
        check_by_rank(tokens, rank, *received)
        sent = [[int(p.sum()) for p in tokens.sent_to(to).split(counts)] for to in range(RANKS)]
        assert same(handle[0], torch.tensor(sent).T.cumsum(0).int())

        again, *nothing, _ = buffer.dispatch(-x, handle=handle)
        assert same(again, -received[0].cpu())
        assert nothing == [None] * 4
        for bias, added in (None, 0), (x, 1), ((x, 2 * x), 3):
            y, summed, _ = buffer.combine(received[0] * (rank + 1), handle, received[2], bias)
            assert same(y, tokens.sums(rank, lambda r: r + 1) + added * x.cpu())
            assert same(summed, (weights * (ids >= 0)).cpu())

        rows, no_ids, no_weights, by_expert, handle, _ = buffer.dispatch(x, **layout)
        assert same(rows, received[0].cpu())
        assert (no_ids, no_weights, by_expert) == (None, None, received[3])
        assert same(buffer.combine(rows, handle)[0], tokens.sums(rank))

    routes = {"topk_idx": ids, "topk_weights": weights}
    if rank == 2:
        with refused("num_nvl_bytes holds 4 tokens; 5 need"):
            buffer.dispatch(x, num_worst_tokens=12, **routes, **layout)
    tokens = batch(0, (3, 0, 4), hidden=80)
    x, ids, weights = tokens.of(rank, device)
    routes, arrived = {"topk_idx": ids, "topk_weights": weights}, int(tokens.sent_to(rank).sum())
    for worst in 7, 50:  # The window has 12 rows.
        rows, recv_ids, _, empty, handle, _ = buffer.dispatch(
            x, num_worst_tokens=worst, **routes, **layout_of(buffer, ids)
        )
        assert (len(rows), len(recv_ids), empty) == (worst, worst, [])
        assert (recv_ids[arrived:] == -1).all()
        assert same(rows[:arrived], tokens.x[tokens.sent_to(rank)])
        assert same(buffer.combine(buffer.dispatch(x, handle)[0], handle)[0], tokens.sums(rank))
    dist.barrier()


def _zero_copy_and_statistics(rank, device):
    buffer, stats = low_latency_buffer(), torch.ones(LOCAL, dtype=torch.int32, device=device)
    batches = [batch(3), batch(4, (2, 7, 1), topk=12)]
    batches[1].ids[:, 2:] = -1
    inputs = [tokens.of(rank, device) for tokens in batches]
    sent = [
        buffer.low_latency_dispatch(
            x, ids, MOST, EXPERTS, stats, use_fp8=False, return_recv_hook=True
        )
        for x, ids, _ in inputs
    ]
    results = []
    for (_, ids, weights), (rows, _, handle, _, hook) in zip(inputs, sent, strict=True):
        hook()
        buffer.get_next_low_latency_combine_buffer(handle).copy_(experts_by_expert(rows, rank))
        results.append(
            buffer.low_latency_combine(
                rows, ids, weights, handle, zero_copy=True, return_recv_hook=True
            )
        )
    for tokens, (y, _, hook) in zip(batches, results, strict=True):
        hook()
        hook()
        assert same(y, layer_output(tokens, rank))
    assert torch.equal(stats, 1 + sent[0][1] + sent[1][1])
    dist.barrier()


def _changing_bounds(rank, device):
    buffer, tokens, windows = low_latency_buffer(), batch(6, (2, 0, 1)), []
    x, ids, weights = tokens.of(rank, device)
    for most in 2, MOST, 3, MOST + 2, 2:  # The fourth is more than num_rdma_bytes holds.
        rows, count, handle, _, _ = buffer.low_latency_dispatch(
            x, ids, most, EXPERTS, use_fp8=False
        )
        check_by_expert(tokens, rank, rows, count, handle, most)
        buffer.get_next_low_latency_combine_buffer(handle).copy_(experts_by_expert(rows, rank))
        y, _, _ = buffer.low_latency_combine(rows, ids, weights, handle, zero_copy=True)
        assert same(y, layer_output(tokens, rank))
        windows.append((handle.group.name, weakref.ref(handle.group._window)))
    names = [name for name, _ in windows]
    assert [names.index(name) for name in names] == [0, 0, 0, 3, 3]
    assert windows[0][1]() is None
    dist.barrier()


@pytest.mark.parametrize(
    "calls",
    [
        _vllm_high_throughput,
        _vllm_low_latency,
        _sglang,
        _training,
        _zero_copy_and_statistics,
        _changing_bounds,
    ],
    ids=lambda calls: calls.__name__[1:],
)
def test_the_calls_of(calls, device, tmp_path):
    assert exit_codes(calls, RANKS, device, tmp_path) == [0] * RANKS


@pytest.mark.parametrize("ranks", [1, 8, 48])
def test_the_sizes_in_bytes_cover_real_windows(ranks):
    def window_bytes(**settings):
        with tilemoe.LocalGroup(ranks, num_experts=768, device="cpu", **settings) as groups:
            return groups[0].window_bytes

    tokens = _config.tokens_in(64 * MIB, 2 * 7168, ranks)
    assert window_bytes(hidden=7168, max_scales=224, max_tokens=tokens) <= 64 * MIB
    decode = window_bytes(hidden=7168, max_tokens=1, ll_max_tokens=4, ll_combine_rows=768 * 4)
    assert decode <= Buffer.get_low_latency_rdma_size_hint(4, 7168, ranks, 768) < 1.2 * decode


def test_the_shim_is_opt_in_and_reaches_new_processes(monkeypatch, capsys):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
    runpy.run_module("tilemoe.compat.deep_ep", run_name="__main__")
    folder = capsys.readouterr().out.strip()
    assert folder not in sys.path

    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "deep_ep", types.ModuleType("deep_ep"))
        with refused("another deep_ep has been imported", tilemoe.Error):
            deep_ep.install_shim()
    with contextlib.ExitStack() as cleanup:
        for name in ("deep_ep", "deep_ep.utils"):
            cleanup.callback(sys.modules.pop, name, None)
        deep_ep.install_shim()
        assert importlib.import_module("deep_ep").Buffer is Buffer
        assert importlib.import_module("deep_ep").ElasticBuffer is deep_ep.ElasticBuffer
        assert importlib.import_module("deep_ep.utils").EventHandle is deep_ep.EventHandle
        deep_ep.install_shim()
    assert sys.path.count(folder) == os.environ["PYTHONPATH"].count(folder) == 1

    # The worker only finds it, since importing PyTorch again would take seconds.
    find = "import importlib.util as u; print(u.find_spec('deep_ep').origin)"
    assert subprocess.check_output([sys.executable, "-c", find], text=True).startswith(folder)
