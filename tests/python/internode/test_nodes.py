"""Groups that span nodes, held to the same ranks on one node and to the goldens."""

import functools
import itertools
import re

import pytest
import test_compat_deep_ep as deep_ep_calls
import test_layer
import torch
import torch.distributed as dist
from exchange_golden import Tokens
from processes import exit_codes
from round_trips import MODES, Trip, settings
from spanning import group_in_nodes_of, in_nodes_of, on_node

import tilemoe
from tilemoe import InvalidArgumentError, MismatchError, ops
from tilemoe.compat import deep_ep
from tilemoe.compat.deep_ep import _config
from tilemoe.definitions import DEFINITIONS

MOST, HIDDEN = 9, 264


def same_bytes(got, wanted):
    if got is None or wanted is None:
        return got is wanted
    alike = (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    return alike and torch.equal(*(t.flatten().clone().view(torch.uint8) for t in (got, wanted)))


def batch(ranks, seed, experts, noisy=False, dtype=torch.bfloat16):
    counts = [(MOST, 0, 5, 1)[(rank + seed) % 4] for rank in range(ranks)]
    tokens = Tokens(counts, experts=experts, topk=3, hidden=HIDDEN, seed=seed, dtype=dtype)
    if noisy:  # Sums now depend on their order.
        generator = torch.Generator().manual_seed(seed)
        tokens.x = torch.randn(tokens.x.shape, generator=generator).to(dtype)
        tokens.weights = torch.rand(tokens.weights.shape, generator=generator)
    return tokens


def sizes_of(device, experts):
    sizes = {"hidden": HIDDEN, "max_tokens": MOST, "ll_max_tokens": MOST, "max_topk": 3}
    return sizes | {"num_experts": experts, "device": device, "timeout_s": 60}


def _normal_mode(far, near, tokens):
    rank = far.rank
    x, ids, weights = tokens.of(rank, far.device)
    scales = torch.arange(3 * len(x), device=x.device).view(3, -1).T + 100 * rank
    for arguments, more in [
        ((x, ids, weights), {}),
        ((x.to(torch.float8_e4m3fn), ids.int()), {"scales": scales.float()}),
        ((x[:, 1:8], ids, weights), {"scales": scales.int(), "capacity": far.max_rows}),
    ]:
        got, wanted = (group.dispatch(*arguments, **more) for group in (far, near))
        assert got.x.shape == wanted.x.shape
        rows = int(wanted.rows)
        for name in "x", "topk_weights", "scales", "src":
            pair = [getattr(result, name) for result in (got, wanted)]
            assert same_bytes(*(t if t is None else t[:rows] for t in pair)), name
        for name in "topk_ids", "rows", "tokens_per_expert":
            assert same_bytes(getattr(got, name), getattr(wanted, name)), name
        assert all(map(same_bytes, got.handle, wanted.handle))

    again = far.dispatch(x, ids, weights, handle=got.handle)
    tokens.check_received(rank, again)
    assert same_bytes(far.dispatch(-x, handle=got.handle).x, -again.x)
    made = again.x * (rank % 3 + 1)
    for push in False, True:
        y = far.combine(made, got.handle, push=push)
        assert torch.equal(y.cpu(), tokens.sums(rank, lambda r: r % 3 + 1))
    pairs = (far, got.handle), (near, wanted.handle)
    assert same_bytes(*(group.combine(made, handle, weights) for group, handle in pairs))
    room = torch.cat([made, x])  # The sums overwrite their own terms.
    assert torch.equal(far.combine(room, got.handle, out=room[: len(x)]), y)

    layout = ops.dispatch_layout(ids, tokens.experts, far.rank_size)
    counts = [g.count(layout.tokens_per_expert, layout.tokens_per_rank, len(x)) for g, _ in pairs]
    assert all(map(same_bytes, *counts))


def _slots(far, near, tokens):
    x, ids, weights = tokens.of(far.rank, far.device)
    for quantize in "int8", "fp8_ue8m0", None:
        got, wanted = (
            g.ll_dispatch(x, ids, weights, quantize=quantize, copy=True) for g in (far, near)
        )
        for name in "topk_ids", "topk_weights", "src", "rows":
            assert same_bytes(getattr(got, name), getattr(wanted, name)), name
        used = wanted.src >= 0
        assert same_bytes(*(r.x.view(torch.uint8)[used] for r in (got, wanted)))
        assert quantize is None or same_bytes(got.scales[used], wanted.scales[used])

    assert same_bytes(got.handle.token_slots, wanted.handle.token_slots)
    pairs = (far, got.handle), (near, wanted.handle)
    assert same_bytes(*(group.ll_combine(got.x, handle, weights) for group, handle in pairs))
    flat = (t.flatten(0, 1) for t in (got.x, got.topk_ids, got.src))
    sizes = far.experts_per_rank, far.rank_size, MOST, "packed"
    regrouped = ops.convert_dispatch_output(next(flat), None, *flat, None, *sizes)
    more = {"slot_map": regrouped.slot_map, "recv_topk_weights": got.topk_weights}
    assert same_bytes(*(g.ll_combine(regrouped.packed_x, h, **more) for g, h in pairs))


def _by_expert(far, near, tokens):
    x, ids, weights = tokens.of(far.rank, far.device)
    for more in [
        {
            "layout": "padded",
            "quantize": "fp8",
            "transpose_scales": True,
            "capacity": 3 * far.max_rows,
        },
        {"layout": "packed", "quantize": "fp8_pow2"},
        {"layout": "packed"},
    ]:
        got, wanted = (group.ll_dispatch(x, ids, **more) for group in (far, near))
        assert same_bytes(got.count, wanted.count)
        assert all(map(same_bytes, got.handle[:4], wanted.handle[:4]))
        ends = wanted.count if len(wanted.x) > 1 else wanted.count.sum()[None]
        used = torch.arange(wanted.x.shape[1], device=x.device) < ends[:, None]
        assert same_bytes(*(r.x.view(torch.uint8)[used] for r in (got, wanted)))
        assert same_bytes(got.src[used], wanted.src[used])
        if wanted.scales is not None:
            assert got.scales.stride() == wanted.scales.stride()
            assert same_bytes(got.scales[used], wanted.scales[used])

    exact = near.ll_combine(wanted.x, wanted.handle, weights)
    for rows in got.x, far.ll_combine_buffer(got.handle).copy_(got.x):
        assert same_bytes(far.ll_combine(rows, got.handle, weights, invariant=True), exact)
    reduced = far.ll_combine(got.x, got.handle, weights)
    assert same_bytes(reduced, far.ll_combine(got.x, got.handle, weights))
    assert torch.allclose(reduced, exact, rtol=2**-6, atol=0)  # Two roundings, and one.


def _regrouped(far, near, tokens):
    x, ids, weights = tokens.of(far.rank, far.device)
    scales = torch.arange(3 * len(x), device=x.device).view(3, -1).T + 100.0 * far.rank
    roomy = {"scales": scales, "transpose_scales": True, "capacity": 3 * far.max_rows}
    for more, push in (roomy, False), ({"layout": "packed"}, True):
        got, wanted = (group.dispatch_by_expert(x, ids, weights, **more) for group in (far, near))
        for name in "count", "src", "layout_range":
            assert same_bytes(getattr(got, name), getattr(wanted, name)), name
        used = wanted.src >= 0
        assert same_bytes(got.x[used], wanted.x[used])
        if wanted.scales is not None:
            assert got.scales.stride() == wanted.scales.stride()
            assert same_bytes(got.scales[used], wanted.scales[used])
        pairs = (far, got.handle), (near, wanted.handle)
        assert same_bytes(*(g.combine_by_expert(got.x, h, push=push) for g, h in pairs))


def _torch_ops(far, tokens):
    """The first node's ranks ask for exact sizes, which the others do not."""
    x, ids, _ = tokens.of(far.rank, far.device)
    exact = far.rank < far.local_rank_size
    outputs = torch.ops.tilemoe.dispatch(
        x, ids, None, None, None, None, far.name, tokens.experts, exact=exact
    )
    got = dict(zip((o["name"] for o in DEFINITIONS["dispatch"].outputs), outputs, strict=False))
    rows = got["recv_x"][: int(got["recv_rows"])]
    assert same_bytes(rows.cpu(), tokens.x[tokens.sent_to(far.rank)])
    handle = got["token_slots_out"], got["rank_counts_out"]
    y = torch.ops.tilemoe.combine(rows, *handle, None, far.name, exact=exact)
    assert torch.equal(y.cpu(), tokens.sums(far.rank))


def _buffers(size, tokens, rank, device):
    """DeepEP's interface, with a batch that takes two rounds."""
    x, ids, weights = tokens.of(rank, device)
    room = _config.normal_window_bytes(5, 2 * HIDDEN, len(tokens.counts))
    buffer = deep_ep.Buffer(dist.group.WORLD, room, low_latency_mode=True)
    per_rank, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, tokens.experts)
    with in_nodes_of(size):
        got = buffer.dispatch(x, None, per_rank, None, in_rank, per_expert, ids, weights)
        few = buffer.low_latency_dispatch(x, ids[:, :1], MOST, tokens.experts, use_fp8=False)
    assert got[4].group.nodes == few[2].group.nodes == len(tokens.counts) // size
    assert same_bytes(got[0].cpu(), tokens.x[tokens.sent_to(rank)])
    first = rank * tokens.local_experts
    assert got[3] == [int((tokens.ids == first + e).sum()) for e in range(tokens.local_experts)]
    assert torch.equal(buffer.combine(got[0], got[4])[0].cpu(), tokens.sums(rank))
    y = buffer.low_latency_combine(few[0], ids[:, :1], weights[:, :1], few[2])[0]
    assert torch.equal(y, (x * weights[:, :1] * (ids[:, :1] >= 0)).to(x.dtype))
    buffer.destroy()


def _layer(size, config, rank, device):
    sizes = {"num_experts": config.num_experts, "hidden": config.hidden, "device": device}
    with group_in_nodes_of(size, **sizes, max_tokens=4, ll_max_tokens=3) as group:
        x = test_layer.tokens(2 * group.rank_size + 1, config, device)
        mine = x.tensor_split(group.rank_size)[rank]
        wanted = test_layer.make(config, invariant=True, device=device)(mine)
        for invariant, bound in itertools.product([True, False], [3, 4]):
            y = test_layer.make(config, group, invariant=invariant)(mine, bound)
            assert same_bytes(y, wanted) if invariant else distance(y, wanted) < 0.01

        options = {"invariant": True, "dtype": torch.float16}
        alone = test_layer.make(config, device=device, **options)
        x = test_layer.awkward_batch(config, device)
        batch = x, *test_layer.awkward_routing(alone, x)
        mine, *routing = (t.tensor_split(group.rank_size)[rank] for t in batch)
        for bound in 3, 4:
            y = test_layer.make(config, group, **options)(mine, bound, routing=routing)
            test_layer.assert_same_bits(y, alone(mine, routing=routing))


def distance(y, wanted):
    return float((y.float() - wanted.float()).norm() / wanted.float().norm())


def _every_mode(far, near):
    ranks, experts = near.rank_size, near.settings.num_experts
    _normal_mode(far, near, batch(ranks, 0, experts))
    _slots(far, near, batch(ranks, 1, experts))
    _by_expert(far, near, batch(ranks, 2, experts, noisy=True))
    _regrouped(far, near, batch(ranks, 3, experts))
    _torch_ops(far, batch(ranks, 0, experts))
    far.check()


def least_frame_bytes(ranks, **sizes):
    with pytest.raises(InvalidArgumentError, match="frame_bytes is 1, outside") as refusal:
        tilemoe.LocalGroup(ranks, **sizes, frame_bytes=1)
    return int(re.search(r"outside (\d+)", str(refusal.value))[1])


# Nine experts on eight ranks leave the last node without any.
def test_four_nodes_of_two_match_one_node():
    sizes = sizes_of("cpu", 9)
    with tilemoe.LocalGroup(8, **sizes, node_size=2) as far, tilemoe.LocalGroup(8, **sizes) as near:
        far.each(lambda group: _every_mode(group, near[group.rank]))


def test_a_window_with_room_for_few_tokens_takes_rounds_and_gives_the_same_bits():
    tokens = Tokens([300, 0, 299, 7], experts=8, topk=3, hidden=1024)
    tokens.x = torch.randn(tokens.x.shape).bfloat16()
    sizes = tokens.settings("cpu", max_topk=3, ll_max_tokens=300, node_size=2)

    def round_trips(group):
        x, ids, weights = tokens.of(group.rank, "cpu")
        got, first = group.dispatch(x, ids, weights), group.status().epoch
        tokens.check_received(group.rank, got)
        rows = torch.cat([got.x, x])
        y = group.combine(rows, got.handle, weights, out=rows[: len(x)])
        few = group.ll_dispatch(x, ids, layout="packed")
        by_route = group.ll_combine(few.x, few.handle, weights, invariant=True)
        group.check()
        return first, y, by_route, *few.handle[:4], got.tokens_per_expert

    with tilemoe.LocalGroup(4, **sizes) as roomy:
        wanted = roomy.each(round_trips)
    with tilemoe.LocalGroup(4, **sizes, frame_bytes=least_frame_bytes(4, **sizes)) as tight:
        assert tight[0].window_bytes < roomy[0].window_bytes / 3
        for (epoch, *got), (one_round, *same) in zip(tight.each(round_trips), wanted, strict=True):
            assert epoch > one_round == 0
            assert all(map(same_bytes, got, same))


@pytest.mark.parametrize("invariant", [True, False])
def test_a_layer_keeps_under_its_cap_by_passes(invariant):
    config = tilemoe.LayerConfig(hidden=256, intermediate=16, num_experts=8, topk=2)
    x = test_layer.tokens(200, config, "cpu").split([90, 0, 21, 89])
    alone = test_layer.make(config, invariant=True, device="cpu")
    with tilemoe.LocalGroup(4, **sizes_of("cpu", 8) | {"max_tokens": 90}, node_size=2) as ranks:

        def run(group):
            layer = test_layer.make(config, group, invariant=invariant)
            layer.max_workspace = 300_000  # Less than all ranks' rows and their sums.
            return layer(x[group.rank]), group.status().epoch

        for mine, (y, last_call) in zip(x, ranks.each(run), strict=True):
            assert last_call + 1 == 2 * (
                6 if invariant else 3
            )  # Passes, with a row for each route.
            if len(mine):
                assert same_bytes(y, alone(mine)) if invariant else distance(y, alone(mine)) < 0.01


@pytest.mark.parametrize("bound", [None, 7], ids=["exact", "whole_frames"])
def test_an_invariant_layer_makes_one_round_trip_for_all_its_choices(bound):
    config = tilemoe.LayerConfig(hidden=32, intermediate=16, num_experts=8, topk=5)
    x = test_layer.tokens(12, config, "cpu").split([7, 0, 1, 4])
    alone = test_layer.make(config, invariant=True, device="cpu")
    with tilemoe.LocalGroup(
        4, num_experts=8, hidden=32, max_tokens=9, node_size=2, device="cpu"
    ) as ranks:
        ys = ranks.each(lambda g: test_layer.make(config, g, invariant=True)(x[g.rank], bound))
        assert ranks[0].status().epoch + 1 == 2
        assert same_bytes(torch.cat(ys), alone(torch.cat(x)))


@pytest.mark.parametrize("invariant", [True, False])
def test_so_it_does_in_decoding_with_the_same_bits(invariant):
    config = tilemoe.LayerConfig(hidden=256, intermediate=16, num_experts=8, topk=2)
    x = test_layer.tokens(60, config, "cpu").split([30, 0, 7, 23])
    with tilemoe.LocalGroup(4, **sizes_of("cpu", 8) | {"ll_max_tokens": 30}, node_size=2) as ranks:

        def run(group):
            layer = test_layer.make(config, group, invariant=invariant)
            wanted = layer(x[group.rank], 30)
            layer.max_workspace = 200_000  # Less than the rows and results of the worst routing.
            assert same_bytes(layer(x[group.rank], 30), wanted)
            return group.status().epoch + 1

        assert ranks.each(run) == [2 + 2 * 3] * 4  # One pass, and then three.


def _everything(size, experts, rank, device):
    sizes = sizes_of(device, experts)
    far, near = group_in_nodes_of(size, **sizes), tilemoe.Group(**sizes)
    ranks = near.rank_size
    assert (far.rank, far.rank_size, far.local_rank) == (rank, ranks, rank % size)
    assert (far.nodes, near.nodes, near.network_bytes) == (ranks // size, 1, 0)
    _every_mode(far, near)
    far.close()

    with group_in_nodes_of(size, **settings(device, timeout_s=60)) as group:
        for seed, mode in enumerate(MODES * (12 // ranks)):
            assert Trip(group, seed, mode).run() == 0
            group.check()
    if ranks == 4:
        _buffers(size, batch(ranks, 3, experts), rank, device)
    _layer(size, test_layer.DEEP if ranks == 4 else test_layer.GATED, rank, device)


@pytest.mark.parametrize(
    ("nodes", "size", "experts"), [(2, 2, 12), pytest.param(4, 2, 9, marks=pytest.mark.slow)]
)
def test_every_mode_and_the_layer_match_one_node(nodes, size, experts, device, tmp_path):
    work = functools.partial(_everything, size, experts)
    assert exit_codes(work, nodes * size, device, tmp_path) == [0] * nodes * size


def _deep_ep(rank, device):
    with in_nodes_of(1):
        deep_ep_calls._vllm_high_throughput(rank, device)
        deep_ep_calls._vllm_low_latency(rank, device)
        deep_ep_calls._training(rank, device)
        deep_ep_calls._zero_copy_and_statistics(rank, device)


def test_the_calls_of_deep_ep(device, tmp_path):
    assert exit_codes(_deep_ep, deep_ep_calls.RANKS, device, tmp_path) == [0] * deep_ep_calls.RANKS


def refused(message, error=InvalidArgumentError):
    return pytest.raises(error, match=message)


def _bad_groups(rank, device):
    sizes = {"num_experts": 8, "hidden": 8, "max_tokens": 4, "device": device}
    with on_node("abbb"[rank]), refused("equal size, but 'a' has 1 ranks and 'b' has 3"):
        tilemoe.Group(**sizes)
    with on_node("abab"[rank]), refused("'a' has ranks 0 and 2, and not rank 1"):
        tilemoe.Group(**sizes)
    with refused("disagree on hidden: rank 0 has 8, rank 2 has 9", MismatchError):
        group_in_nodes_of(2, **sizes | {"hidden": 8 + rank // 2})
    with refused(r"timeout_s is 1e\+30"):
        group_in_nodes_of(2, **sizes, timeout_s=1e30 if rank == 3 else 20)

    with refused("node_size is 4, which does not divide the 2 ranks of 'node0'"):
        group_in_nodes_of(2, **sizes, node_size=4)
    with refused("ll_max_tokens is 40000, outside 0 to 32768"):
        group_in_nodes_of(2, **sizes, ll_max_tokens=40000, max_topk=1)

    with group_in_nodes_of(2, **sizes, name="far"), refused("'far' already exists"):
        tilemoe.Group(**sizes, name="far")

    pair, _ = dist.new_subgroups_by_enumeration([[0, 3], [1, 2]])
    with group_in_nodes_of(2, process_group=pair, **sizes) as group:
        assert (group.nodes, group.rank) == (2, rank // 2)
        tokens = Tokens([4, 3], hidden=8)
        tokens.check_received(group.rank, group.dispatch(*tokens.of(group.rank, device)))


def test_bad_groups_are_refused_by_name(device, tmp_path):
    assert exit_codes(_bad_groups, 4, device, tmp_path) == [0] * 4
