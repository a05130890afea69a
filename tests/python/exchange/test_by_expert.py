"""dispatch_by_expert and combine_by_expert. tests/st holds them to goldens of their own."""

import re

import pytest
import torch
from exchange_golden import Tokens
from tilemoe.benchmarks import Bench

from tilemoe import (
    InvalidArgumentError,
    InvalidDataError,
    LocalGroup,
    MismatchError,
    RankTimeoutError,
    ops,
)


def inputs_of(tokens, device):
    return [tokens.of(rank, device) for rank in range(len(tokens.counts))]


def converted(group, got, layout, capacity):
    sizes = group.experts_per_rank, group.rank_size, group.settings.max_tokens
    return ops.convert_dispatch_output(
        got.x, None, got.topk_ids, got.src, got.rows, *sizes, layout, capacity
    )


# Rank 0 gets every token. Past 256 tokens all blocks lay them out.
@pytest.mark.parametrize("counts", [[5, 0, 9], [0, 0], [256, 256], [256, 257]], ids=str)
@pytest.mark.parametrize(("layout", "push"), [("padded", False), ("packed", True)])
def test_the_bits_are_those_of_the_ops_apart(device, counts, layout, push):
    tokens = Tokens(counts, experts=31, topk=16, hidden=24)
    tokens.x, tokens.weights = torch.randn_like(tokens.x), torch.rand_like(tokens.weights)
    tokens.ids[:, 3] = 1
    inputs, capacity = inputs_of(tokens, device), 16 * sum(counts)
    form = {"layout": layout, "capacity": capacity}
    with LocalGroup(len(counts), **tokens.settings(device)) as ranks:
        fused = ranks.each(lambda g: g.dispatch_by_expert(*inputs[g.rank], **form))
        by_rank = ranks.each(lambda g: g.dispatch(*inputs[g.rank], capacity=g.max_rows))
        rows = []
        for group, got, plain in zip(ranks, fused, by_rank, strict=True):
            apart = converted(group, plain, **form)
            described = got.count, got.src, got.layout_range, got.handle.slot_map
            wanted = apart.count, apart.src_info, apart.layout_range, apart.slot_map
            torch.testing.assert_close(described, wanted, rtol=0, atol=0)
            assert torch.equal(got.x[got.src >= 0], apart.packed_x[got.src >= 0])
            got.x.normal_()
            rows.append(
                ops.convert_combine_input(got.x, apart.slot_map, plain.rows, plain.topk_weights)
            )
        wanted = ranks.each(lambda g: g.combine(rows[g.rank], by_rank[g.rank].handle))
        sums = ranks.each(
            lambda g: g.combine_by_expert(fused[g.rank].x, fused[g.rank].handle, push=push)
        )
        ranks.check()
    torch.testing.assert_close(sums, wanted, rtol=0, atol=0)


def test_routes_past_the_capacity_are_dropped_and_reported_once(device):
    x = torch.tensor([[1.0], [2], [4]], device=device)
    ids = torch.tensor([[0, 1], [0, 0], [1, 0]], device=device)
    sizes = {"num_experts": 2, "hidden": 1, "max_tokens": 3, "dtype": torch.float32}
    with LocalGroup(1, **sizes, device=device) as ranks:
        (got,) = ranks.each(lambda g: g.dispatch_by_expert(x, ids, capacity=2))
        with pytest.raises(InvalidDataError, match=r"expert 0 of rank 0 received 4 routes, .* 2"):
            ranks.check()
        assert (got.count.tolist(), got.x.flatten().tolist()) == ([2, 2], [1, 2, 1, 4])
        (y,) = ranks.each(lambda g: g.combine_by_expert(got.x, got.handle))
        ranks.check()
    assert y.flatten().tolist() == [2, 2, 4]


def test_a_packed_group_names_the_first_expert_that_lacks_room(device):
    ids = torch.arange(70, device=device).repeat(2)[:, None]  # More experts than a wave has lanes.
    sizes = {"num_experts": 70, "hidden": 1, "max_tokens": 140, "dtype": torch.float32}
    with LocalGroup(1, **sizes, device=device) as ranks:
        for capacity in 140, 133:
            ranks.check()
            form = {"layout": "packed", "capacity": capacity}
            ranks.each(lambda g, form=form: g.dispatch_by_expert(ids.float(), ids, **form))
        with pytest.raises(InvalidDataError, match=r"expert 66 .* 2 routes, .* for 1;.*call 1\)"):
            ranks.check()


@pytest.mark.parametrize("phases", [["send", "receive"], ["announce", "transfer", "finish"]])
def test_phases_between_nodes_keep_the_bits_and_the_bound_sizes_the_frames(phases):
    tokens = Tokens([3, 0, 2, 3])
    inputs = inputs_of(tokens, "cpu")

    def at_once(group, bound):
        got = group.dispatch_by_expert(*inputs[group.rank], layout="packed", max_tokens=bound)
        before = group.network_bytes
        return group.combine_by_expert(got.x, got.handle), group.network_bytes - before

    def in_phases(group):
        got = y = None
        form = {"group": group, "num_experts": tokens.experts, "layout": "packed"}
        for phase in phases:
            got = ops.dispatch_by_expert(*inputs[group.rank], **form, phase=phase, out=got)
        handle = got.slot_map, got.token_slots, got.rank_counts, got.recv_topk_weights
        for phase in phases:
            y = ops.combine_by_expert(got.packed_x, *handle, group=group, phase=phase, out=y)
        return y

    with LocalGroup(4, **tokens.settings("cpu", max_tokens=64), node_size=2) as ranks:
        wide, narrow = (ranks.each(lambda g, bound=bound: at_once(g, bound)) for bound in (None, 3))
        phased = ranks.each(in_phases)
        ranks.check()
    for (wanted, padded), (bounded, sent), y in zip(wide, narrow, phased, strict=True):
        assert torch.equal(bounded, wanted)
        assert torch.equal(y, wanted)
        assert 0 < sent < padded / 4


def test_a_late_rank_is_named_and_nothing_is_delivered(device):
    tokens = Tokens([4, 4])
    inputs = tokens.of(0, device)
    with LocalGroup(2, **tokens.settings(device, timeout_s=0.2)) as ranks:
        got, _ = ranks.each(lambda g: g.rank == 0 and g.dispatch_by_expert(*inputs))
        with pytest.raises(RankTimeoutError, match=r"dispatch_by_expert: .* waiting for rank 1"):
            ranks.check()
    assert not got.count.any()
    assert not got.layout_range.any()
    assert (got.src == -1).all()
    assert (got.handle.slot_map == -1).all()


def test_ranks_that_disagree_on_the_layout_by_rank_are_told(device):
    tokens = Tokens([4, 4])
    inputs = inputs_of(tokens, device)

    def call(group):
        dispatch = group.dispatch_by_expert if group.rank == 0 else group.dispatch
        dispatch(*inputs[group.rank], capacity=8)

    with LocalGroup(2, **tokens.settings(device)) as ranks:
        ranks.each(call)
        with pytest.raises(MismatchError, match=r"disagree on the op: .*dispatch_by_expert"):
            ranks.check()


def test_misuse_is_refused_before_anything_is_launched():
    tokens = Tokens([4])
    x, ids, weights = tokens.of(0, "cpu")
    with LocalGroup(1, **tokens.settings("cpu")) as ranks:
        group = ranks[0]
        plain, got = group.dispatch(x, ids), group.dispatch_by_expert(x, ids, layout="packed")
        small = group.dispatch_by_expert(x[:1], ids[:1], layout="packed", capacity=4)
        calls = group.status().epoch
        in_buffer = group.combine_buffer()[None]
        for message, call in {
            "capacity is -2": lambda: group.dispatch_by_expert(x, ids, capacity=-2),
            "layout is 'slots'": lambda: group.dispatch_by_expert(x, ids, layout="slots"),
            "topk_weights is of type list": lambda: group.dispatch_by_expert(x, ids, [1]),
            "x lies in a buffer of the group": lambda: group.dispatch_by_expert(
                group.buffer("recv_x", x.shape, x.dtype), ids, weights
            ),
            "handle is a Handle": lambda: group.combine_by_expert(got.x, plain.handle),
            "handle is a RegroupedHandle": lambda: group.combine(x, got.handle),
            r"x is \[1, 3, 32\], but the dispatch delivered \[1, 8, 32\]": lambda: (
                group.combine_by_expert(got.x[:, :3], got.handle)
            ),
            "packed_x lies in a buffer of the group": lambda: group.combine_by_expert(
                in_buffer, small.handle
            ),
        }.items():
            with pytest.raises(InvalidArgumentError, match=message):
                call()
        assert group.status().epoch == calls


def test_the_benchmark_checks_and_times_both_ops():
    bench = Bench(torch.device("cpu"), re.compile("^(dispatch|combine)-by-expert-128$"))
    bench.read_gb_per_s = 1.0
    rows = list(bench.run("exchange"))
    assert [row.case for row in rows] == ["dispatch-by-expert-128", "combine-by-expert-128"]
    assert all(min(row.us, row.floor_us) > 0 for row in rows)
