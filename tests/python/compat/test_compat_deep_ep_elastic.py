"""DeepEP's ElasticBuffer, in both layouts, with and without a wait on the host."""

import functools
import itertools
import types

import torch
import torch.distributed as dist
from deep_ep_support import EXPERTS, LOCAL, MIB, MOST, RANKS, batch, refused, same
from processes import exit_codes
from spanning import in_nodes_of

from tilemoe import InvalidDataError, MismatchError
from tilemoe.compat.deep_ep import ElasticBuffer, EPBuffer, EPHandle

HIDDEN = 40


def elastic(**options):
    return ElasticBuffer(dist.group.WORLD, num_max_tokens_per_rank=MOST, hidden=HIDDEN, **options)


def up(count, step):
    return -(-count // step) * step


def expected(tokens, rank, alignment):
    """By walking the routes: the tokens that arrive, and the (token, k) in each expanded slot."""
    slots, counts, ends = {}, [], []
    for expert in range(rank * LOCAL, (rank + 1) * LOCAL):
        first, routes = up(ends[-1], alignment) if ends else 0, (tokens.ids == expert).nonzero()
        slots |= dict(enumerate(map(tuple, routes.tolist()), first))
        counts.append(len(routes))
        ends.append(first + len(routes))
    sent = tokens.sent_to(rank)
    sources = [int(part.sum()) for part in sent.split(tokens.counts)]
    return types.SimpleNamespace(sent=sent, sources=sources, slots=slots, counts=counts, ends=ends)


def check_handle(handle, tokens, want, most, waits, scaleup):
    step, rows = handle.expert_alignment, sum(want.sources)
    aligned = [up(count, step) for count in want.counts]
    assert isinstance(handle, EPHandle)
    assert handle.num_recv_tokens_per_expert_list == (aligned if waits else [])
    assert handle.num_unaligned_recv_tokens_per_expert.tolist() == want.counts
    ends = want.ends if handle.do_expand else list(itertools.accumulate(aligned))
    assert same(handle.psum_num_recv_tokens_per_expert, torch.tensor(ends).int())
    sources = torch.tensor(want.sources).view(-1, scaleup).sum(0).cumsum(0).int()
    assert same(handle.psum_num_recv_tokens_per_scaleup_rank, sources)

    origins = torch.cat([r * most + torch.arange(n) for r, n in enumerate(tokens.counts)])
    slot_map = torch.full(tokens.ids.shape, -1)
    for slot, route in want.slots.items() if handle.do_expand else ():
        slot_map[route] = slot
    metadata = handle.recv_src_metadata[:rows]
    assert same(metadata[:, 0], origins[want.sent].int())
    assert same(metadata[:, 2:], slot_map[want.sent].int())


def _round_trip(buffer, rank, device, expand, waits, alignment, most):
    tokens = batch(most, (most, 0, 3))
    (x, ids, weights), want = tokens.of(rank, device), expected(tokens, rank, alignment)
    stats = torch.ones(LOCAL, dtype=torch.int32, device=device)
    options = {"do_cpu_sync": waits, "do_expand": expand, "async_with_compute_stream": not waits}
    rows, got_ids, got_weights, handle, event = buffer.dispatch(
        x, ids, weights, stats, EXPERTS, most, alignment, **options
    )
    assert (event.event is None) == waits
    event.current_stream_wait()
    check_handle(handle, tokens, want, most, waits, buffer.num_scaleup_ranks)
    assert (stats - 1).tolist() == want.counts

    if expand:
        worst = up(RANKS * most * LOCAL + (alignment - 1) * LOCAL, alignment)
        assert got_ids is None
        assert len(rows) == len(got_weights) == (up(want.ends[-1], alignment) if waits else worst)
        used, (token, k) = (
            list(want.slots),
            torch.tensor([*want.slots.values()]).view(-1, 2).T.long(),
        )
        assert same(rows[used], tokens.x[token].to(x.dtype))
        assert same(got_weights[used], tokens.weights[token, k])
        answers = torch.full_like(rows, torch.nan)
        answers[used] = rows[used] * (k + 1).to(rows)[:, None]
    else:
        count, here = sum(want.sources), tokens.owners == rank
        assert len(rows) == len(got_ids) == (count if waits else RANKS * most)
        assert same(rows[:count], tokens.x[want.sent].to(x.dtype))
        assert same(got_ids[:count], torch.where(here, tokens.ids % LOCAL, -1)[want.sent])
        choices = torch.arange(1, 4, device=device)
        answers = rows * ((got_ids >= 0) * choices).sum(1, keepdim=True)

    bias = torch.ones_like(x)
    y, returned, _ = buffer.combine(answers, handle, got_weights, (bias, 2 * bias))
    factors = ((ids >= 0) * torch.arange(1, 4, device=device)).sum(1, keepdim=True)
    assert same(y, (x * factors + 3).cpu())
    assert same(returned, (weights * (ids >= 0)).cpu())


def _layouts(rank, device):
    buffers = elastic(), elastic(allow_multiple_reduction=False)
    for expand, waits, alignment, most in itertools.product((0, 1), (1, 0), (1, 4), (4, MOST)):
        buffer = buffers[expand and most == 4]
        _round_trip(buffer, rank, device, expand, waits, alignment, most)
    for buffer in buffers:
        assert len(buffer._normal_groups) == 1
        buffer.barrier(with_cpu_sync=True)
        buffer.destroy()


def _between_nodes(rank, device):
    with in_nodes_of(1):
        for hybrid in True, False:
            buffer = elastic(allow_hybrid_mode=hybrid, allow_multiple_reduction=hybrid)
            assert buffer.get_physical_domain_size() == (RANKS, 1)
            assert buffer.get_logical_domain_size() == ((RANKS, 1) if hybrid else (1, RANKS))
            _round_trip(buffer, rank, device, True, hybrid, 4, MOST)
            _round_trip(buffer, rank, device, False, not hybrid, 1, 4)
            buffer.barrier()
            buffer.destroy()


def _scales_and_cached_handles(rank, device):
    buffer, tokens = EPBuffer(dist.group.WORLD, None, MOST, HIDDEN), batch(2)
    buffer.barrier()
    (x, ids, weights), want = tokens.of(rank, device), expected(tokens, rank, 3)
    scales = tokens.x[:, :2].float()
    fp8 = x.to(torch.float8_e4m3fn), scales.split(tokens.counts)[rank].to(device)
    dispatch = functools.partial(buffer.dispatch, fp8, use_tma_aligned_col_major_sf=True)
    for expand in False, True:
        first = dispatch(ids, num_experts=EXPERTS, expert_alignment=3, do_expand=expand)
        options = {"do_expand": expand, "do_zero_padding": expand, "defer_epilogue": True}
        again = dispatch(None, weights, handle=first[3], **options).wait()
        assert again[3] is first[3]
        used = list(want.slots) if expand else list(range(sum(want.sources)))
        token = [token for token, _ in want.slots.values()] if expand else want.sent
        for rows, by_column in first[0], again[0]:
            assert by_column.stride() == (1, up(len(rows), 4))
            assert same(rows.float()[used], tokens.x[token].to(rows.dtype).float())
            assert same(by_column[used], scales[token])
    gaps = [slot for slot in range(len(rows)) if slot not in want.slots]
    assert not any(t.float()[gaps].any() for t in (rows, by_column, again[2]))

    # In 2.5's order, async_with_compute_stream follows previous_event.
    sizes = EXPERTS, MOST, 1, 0, 0
    rows, *_, handle, event = buffer.dispatch(x, ids, None, None, *sizes, buffer.capture(), True)
    with event(release_handle=True):
        assert event.event is not None
    assert event.event is None
    y, _, event = buffer.combine(rows, handle, None, None, 0, 0, None, True)
    event.event.current_stream_wait()
    assert same(y, tokens.sums(rank))
    dist.barrier()


def _rounding(rank, device):
    """Rows of 256 and 1 on one rank, and of 1 on another. In bfloat16, 257 rounds to 256."""
    x, ids = torch.ones(1, HIDDEN, device=device).bfloat16(), torch.tensor([[0, 1, LOCAL]])
    for multiple, total in (True, 256), (False, 258):
        buffer = elastic(allow_multiple_reduction=multiple)
        rows, *_, handle, _ = buffer.dispatch(
            x, ids.to(device), num_experts=EXPERTS, do_expand=True
        )
        rows[:RANKS] *= 256 if rank == 0 else 1
        assert buffer.combine(rows, handle)[0].unique().tolist() == [total]
    dist.barrier()


def _unequal_ranks(rank, device):
    with refused("disagree on allow_multiple_reduction", MismatchError):
        elastic(allow_multiple_reduction=rank == 1)
    buffer, (x, ids, _) = elastic(), batch(0, [3] * RANKS).of(rank, device)
    with refused("disagree on max_tokens", MismatchError):
        buffer.dispatch(x, ids, num_experts=EXPERTS, num_max_tokens_per_rank=4 + (rank == 1))
    dist.barrier()


def _all_of_them(rank, device):
    for calls in _layouts, _between_nodes, _scales_and_cached_handles, _rounding, _unequal_ranks:
        calls(rank, device)


def test_on_several_ranks(device, tmp_path):
    assert exit_codes(_all_of_them, RANKS, device, tmp_path) == [0] * RANKS


def _alone(_rank, device):
    world, (x, ids, weights) = dist.group.WORLD, batch(0, [4]).of(0, device)
    buffer, small = elastic(), ElasticBuffer(world, num_bytes=2 * MIB)
    assert buffer.num_bytes == ElasticBuffer.get_buffer_size_hint(world, MOST, HIDDEN)
    dispatch = functools.partial(buffer.dispatch, x, ids, num_experts=EXPERTS)
    rows, *_, handle, _ = dispatch()
    cached = functools.partial(buffer.dispatch, handle=handle)
    for message, call in {
        "does not support num_cpu_bytes": lambda: elastic(num_cpu_bytes=MIB),
        "does not support lb_alloc": lambda: EPBuffer(world, MIB, 0, 0, 0, False, MIB),
        "it needs num_bytes": lambda: ElasticBuffer(world, hidden=HIDDEN),
        "needs topk_idx and num_experts": lambda: buffer.dispatch(x, ids),
        "4 tokens, but num_max_tokens_per_rank is 3": lambda: dispatch(num_max_tokens_per_rank=3),
        "holds 1 tokens a rank; 4 need": lambda: small.dispatch(x, ids, None, None, EXPERTS, 4),
        "expert_alignment is 0": lambda: dispatch(expert_alignment=0),
        r"stats is \[4, 40\]": lambda: dispatch(cumulative_local_expert_recv_stats=x),
        "topk_idx cannot go with": lambda: cached(x, ids),
        "do_cpu_sync cannot go with": lambda: cached(x, do_cpu_sync=True),
        "needs an expanded handle": lambda: cached(x, do_expand=True),
        "expert_alignment is 2, but the handle has 1": lambda: cached(x, expert_alignment=2),
        r"x is \[3, 40\], but must be \[4, H\]": lambda: cached(x[1:]),
        "not an EPHandle": lambda: buffer.combine(rows, (handle,)),
        "but must be": lambda: buffer.combine(rows[1:], handle),
        r"topk_weights is \[4\]": lambda: buffer.combine(rows, handle, weights[:, 0]),
    }.items():
        with refused(message):
            call()
    with refused("does not support lb_prefetch_weights", AttributeError):
        buffer.lb_prefetch_weights()

    # One expert, which every token names three times: the worst case has room for a third.
    repeats = functools.partial(buffer.dispatch, x, ids * 0, None, None, 1, 4, do_expand=True)
    assert len(repeats(do_cpu_sync=False)[0]) == 4
    torch.get_device_module(device).synchronize()
    with refused("8 routes were dropped.*not launched", InvalidDataError):
        repeats()
    assert len(repeats()[0]) == 12

    buffer.destroy()
    with refused("the ElasticBuffer has been destroyed"):
        dispatch()


def test_what_is_wrong_or_lacking_is_refused_by_name(device, tmp_path):
    assert exit_codes(_alone, 1, device, tmp_path) == [0]


def _in_a_graph(_rank, device):
    buffer, batches = elastic(), [batch(seed, [5]) for seed in (0, 1)]
    inputs = batches[0].of(0, device)

    def step():
        options = {"expert_alignment": 4, "do_cpu_sync": False, "do_expand": True}
        rows, _, weights, handle, _ = buffer.dispatch(*inputs, num_experts=EXPERTS, **options)
        return buffer.combine((rows * weights[:, None]).bfloat16(), handle)[0]

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = step()
    for tokens in batches:
        for held, new in zip(inputs, tokens.of(0, device), strict=True):
            held.copy_(new)
        graph.replay()
        factors = (tokens.weights * (tokens.ids >= 0)).sum(1, keepdim=True)
        assert same(y, (tokens.x * factors).bfloat16())


def test_a_step_without_a_wait_replays_in_a_graph(gpu, tmp_path):
    assert exit_codes(_in_a_graph, 1, gpu, tmp_path) == [0]
