"""Group's low-latency mode. tests/st has the ops' layouts and quantisation, element by element."""

import pytest
import torch
from exchange_golden import Tokens
from sorting_support import poisoned_scratch

import tilemoe
from tilemoe import InvalidArgumentError, LocalGroup


def group_for(tokens, device, **more):
    bound = {"ll_max_tokens": max(*tokens.counts, 1), "max_topk": tokens.ids.shape[1]}
    return LocalGroup(len(tokens.counts), **tokens.settings(device, **(bound | more)))


def inputs_of(tokens, device):
    return [tokens.of(rank, device) for rank in range(len(tokens.counts))]


def round_trip(ranks, tokens, layout, **options):
    """Through experts that change nothing."""
    inputs = inputs_of(tokens, ranks.device)
    got = ranks.each(lambda g: g.ll_dispatch(*inputs[g.rank][:2], layout=layout, **options))
    sums = ranks.each(lambda g: g.ll_combine(got[g.rank].x, got[g.rank].handle))
    ranks.check()
    routes = (tokens.ids >= 0).sum(1, keepdim=True)
    for rank, y in enumerate(sums):
        by_expert = (tokens.x * routes).split(tokens.counts)[rank]
        assert torch.equal(y.cpu(), tokens.sums(rank) if layout == "slots" else by_expert)
    return got


@pytest.mark.parametrize("layout", ["slots", "packed"])
@pytest.mark.parametrize(
    ("counts", "shape"),
    [
        ([0, 3], {}),
        ([0, 0], {}),
        ([3], {"hidden": 7, "topk": 1}),
        ([2, 3], {"hidden": 2880, "topk": 3, "experts": 896}),
        ([2, 1, 2], {"hidden": 3584, "topk": 16, "experts": 4096}),
        ([32, 64, 33], {"hidden": 8, "topk": 32, "experts": 2}),
    ],
)
def test_idle_ranks_and_sizes_that_fixed_lists_leave_out(device, layout, counts, shape):
    tokens = Tokens(counts, **shape)
    with group_for(tokens, device, ll_combine_rows=1) as ranks:
        round_trip(ranks, tokens, layout)


def test_offsets_past_32_bits(device):
    """The second expert's rows start 4 GiB in. The twin never touches the pages between."""
    tokens = Tokens([6], experts=2, hidden=8192)
    with group_for(tokens, device) as ranks:
        assert round_trip(ranks, tokens, "padded", capacity=262_145)[0].count[1] > 0


def test_the_largest_token_bound(device):
    tokens = Tokens([3, 65536 if device.type != "cpu" else 700], hidden=1, topk=1)
    with group_for(tokens, device, ll_max_tokens=65536) as ranks:
        for layout in ("slots", "packed"):
            round_trip(ranks, tokens, layout)


def test_nothing_is_left_of_a_larger_round(device):
    with group_for(Tokens([4, 4]), device) as ranks:
        round_trip(ranks, Tokens([4, 4]), "slots")
        small = Tokens([1, 1], seed=1)
        for got in round_trip(ranks, small, "slots"):
            assert (got.topk_ids[:, 1:] == -1).all()
            assert (got.src[:, 1:] == -1).all()


@pytest.mark.parametrize("layout", ["padded", "packed"])
def test_one_block_fetches_more_pieces_than_it_has_waves(device, layout):
    with group_for(Tokens([21] * 3, hidden=4200), device) as ranks:
        for counts in ([21, 21, 21], [20, 0, 3]):
            tokens = Tokens(counts, hidden=4200, seed=counts[1])
            origins = torch.cat([21 * rank + torch.arange(n) for rank, n in enumerate(counts)])
            with poisoned_scratch():
                received = round_trip(ranks, tokens, layout, blocks=1)
            for rank, got in enumerate(received):
                here = torch.zeros(63, tokens.ids.shape[1], dtype=torch.bool)
                here[origins] = tokens.ids // ranks[0].experts_per_rank == rank
                slot_map = got.handle.slot_map.cpu()
                assert torch.equal(slot_map != -1, here)
                sources = got.src.cpu().flatten()[slot_map[here]]
                assert sources.tolist() == here.nonzero()[:, 0].tolist()


def test_many_routes_to_one_expert_keep_their_order(device):
    tokens = Tokens([256, 256], topk=1, hidden=8)
    tokens.ids[:] = 0
    with group_for(tokens, device) as ranks:
        for _ in range(3 if device.type == "cpu" else 100):
            got = round_trip(ranks, tokens, "padded")[0]
            assert torch.equal(got.x[0].cpu(), tokens.x)
            assert got.src[0].tolist() == list(range(512))


@pytest.mark.parametrize("layout", ["slots", "padded"])
@pytest.mark.parametrize("quantize", ["fp8", "fp8_pow2", "fp8_ue8m0", "int8"])
def test_quantised_rows_times_their_scales_are_the_tokens(device, layout, quantize):
    tokens = Tokens([3, 2], hidden=640, topk=1)
    inputs = inputs_of(tokens, device)
    options = {"layout": layout, "quantize": quantize, "transpose_scales": layout == "padded"}
    with group_for(tokens, device) as ranks:
        got = ranks.each(lambda g: g.ll_dispatch(*inputs[g.rank][:2], **options))[0]
        ranks.check()
    assert got.scales.stride(1) == (1 if layout == "padded" else got.scales.shape[2])
    counts = got.rows if layout == "slots" else got.count
    live = (torch.arange(got.x.shape[1]) < counts.cpu()[:, None]).nonzero(as_tuple=True)
    scales = got.scales.cpu()[live].clone(memory_format=torch.contiguous_format)
    if quantize == "fp8_ue8m0":
        scales = torch.exp2(scales.view(torch.uint8)[:, :5] - 127.0)
    rows = got.x.cpu().float()[live] * scales.repeat_interleave(640 // scales.shape[1], 1)
    assert len(rows) == tokens.sent_to(0).sum() > 0
    expected = tokens.x[got.src.cpu()[live]].float()
    torch.testing.assert_close(rows, expected, rtol=2**-4, atol=8 / 254)


def test_by_expert_sums_are_the_same_bits_for_any_number_of_ranks(device):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(8, 72, generator=generator).bfloat16().to(device)
    weights, ids = (t.to(device) for t in torch.rand(8, 8, generator=generator).topk(5))
    expected = torch.zeros(8, 72, dtype=torch.float64, device=device)
    for k in range(5):  # float64 holds each product exactly, so this rounds as a fused add does.
        expected = (expected + weights[:, k, None].double() * x).float().double()

    for size, push in [(1, True), (2, False), (4, True), (8, False)]:
        shares = list(zip(x.chunk(size), ids.chunk(size), weights.chunk(size), strict=True))

        def through(group, shares=shares, push=push):
            x, ids, weights = shares[group.rank]
            got = group.ll_dispatch(x, ids, layout="packed")
            return group.ll_combine(got.x, got.handle, weights, push=push)

        bounds = {"max_tokens": 1, "ll_max_tokens": 8, "max_topk": 5}
        with LocalGroup(size, num_experts=8, hidden=72, device=device, **bounds) as ranks:
            assert torch.equal(torch.cat(ranks.each(through)), expected.bfloat16())


def test_a_second_send_before_the_receive_is_refused(device):
    tokens = Tokens([3])
    x, ids, _ = tokens.of(0, device)
    with group_for(tokens, device) as (group,):
        got = group.ll_dispatch(x, ids, defer=True)
        for _ in range(2):
            with pytest.raises(InvalidArgumentError, match="a ll_dispatch is in flight"):
                group.ll_dispatch(x + 1, ids, defer=True)
        group.receive()
        assert torch.equal(group.ll_combine(got.x, got.handle).cpu(), tokens.sums(0))


def test_ranks_in_different_modes_are_told_so(device):
    tokens = Tokens([3, 3])
    inputs = inputs_of(tokens, device)
    with group_for(tokens, device) as ranks:
        layouts = ["slots", "packed"]
        got = ranks.each(lambda g: g.ll_dispatch(*inputs[g.rank][:2], layout=layouts[g.rank]))
        assert got[0].rows.tolist() == [0, 0]
        assert got[1].count.tolist() == [0] * 4
        for group in ranks:
            with pytest.raises(tilemoe.MismatchError, match="disagree on the op"):
                group.check()


@pytest.mark.parametrize("field", ["recv_counts", "slot_map"])
def test_a_handle_that_leads_nowhere_never_gives_an_earlier_calls_rows(device, field):
    tokens = Tokens([3, 3])
    with group_for(tokens, device) as ranks:
        got = round_trip(ranks, tokens, "packed")
        getattr(got[1].handle, field).fill_(999)
        ranks.each(lambda g: g.ll_combine(got[g.rank].x, got[g.rank].handle))
        torch.get_device_module(device).synchronize()
        for group in ranks:
            with pytest.raises(tilemoe.MismatchError, match="rank 1 has a count or row of 999"):
                group.check()


def test_refusals(device):
    tokens = Tokens([3])
    x, ids, weights = tokens.of(0, device)
    with pytest.raises(InvalidArgumentError, match="made without ll_max_tokens"):
        LocalGroup(1, **tokens.settings(device))[0].ll_dispatch(x, ids)
    with pytest.raises(InvalidArgumentError, match="ll_max_tokens is 70000, outside 0 to 65536"):
        LocalGroup(2, **tokens.settings(device, ll_max_tokens=70000))

    with group_for(tokens, device, ll_combine_rows=4) as (group,):
        got = group.ll_dispatch(x, ids, layout="padded")
        slots = group.ll_dispatch(x, ids)
        for call, message in [
            (lambda: group.ll_dispatch(x, ids, layout="ragged"), "layout is 'ragged'"),
            (lambda: group.ll_dispatch(x, ids, quantize="fp4"), "fp4"),
            (lambda: group.ll_dispatch(x, ids, weights, layout="packed"), "stay at their origin"),
            (lambda: group.ll_dispatch(x, ids, capacity=2), "for the by-expert layouts"),
            (lambda: group.ll_dispatch(slots.x[0], ids), "lies in the group's buffer"),
            (lambda: group.ll_combine(got.x, got.handle, out=slots.x[0]), "y lies in the group's"),
            (lambda: group.ll_combine(got.x[:, :2], got.handle), r"delivered \[8, 3, 32\]"),
            (lambda: group.ll_combine(got.x, got.handle, push=False), "ll_combine_rows is 4"),
            (lambda: group.ll_combine_buffer(got.handle), "does not fit.*ll_combine_rows"),
            (lambda: group.ll_dispatch(x, ids, fp8=True), "fp8 is True.*give quantize"),
            (lambda: group.ll_combine(got.x, got), "handle is a ByExpert"),
            (lambda: group.ll_combine_buffer(slots), "handle is a Slots"),
            (lambda: group.combine(x, got.handle), "handle is a LowLatencyHandle"),
            (lambda: group.dispatch(x, handle=got), "handle is a ByExpert"),
        ]:
            with pytest.raises(InvalidArgumentError, match=message):
                call()
