"""convert_dispatch_output and convert_combine_input. tests/st has their shapes and strides."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from exchange_golden import Tokens
from sorting_support import poisoned_scratch, random_ids
from tilemoe.benchmarks import Bench

from tilemoe import InvalidArgumentError, LocalGroup, ops

GOLDENS = runpy.run_path(str(Path(__file__).parents[2] / "st" / "goldens" / "convert.py"))
UNWRITTEN = -77.0

both_layouts = pytest.mark.parametrize("layout", ["padded", "packed"])


def int32(values):
    return torch.as_tensor(values, dtype=torch.int32)


def regroup(device, x, ids, src, total, *attrs, key=-1, out=None):
    """Checks every output against the golden, and that no other row of packed_x is written."""
    inputs = x, None, ids, src, total
    described = [t if t is None else {"value": t.numpy()} for t in inputs]
    wanted = GOLDENS["convert_dispatch_output"](*described, *attrs)
    wanted = {name: torch.tensor(np.ma.filled(t, UNWRITTEN)) for name, t in wanted.items()}
    out = out or {name: torch.full_like(t, -5, device=device) for name, t in wanted.items()}
    out["packed_x"].fill_(UNWRITTEN)
    with poisoned_scratch():
        inputs = [t if t is None else t.to(device) for t in inputs]
        ops.convert_dispatch_output(*inputs, *attrs, out=out, tiling_key=key)
    torch.testing.assert_close(out, wanted, rtol=0, atol=0, check_device=False)
    return out


def test_the_manuals_example(device):
    x, src = torch.tensor([[10.0], [20], [30]]), int32([0, 1, 2])
    ids = int32([[1, -1], [0, 1], [-1, 1]])
    out = regroup(device, x, ids, src, None, 2, 2, 2, "padded")
    assert out["count"].tolist() == [1, 3]
    assert out["src_info"].tolist() == [[1, -1, -1, -1], [0, 1, 2, -1]]
    assert out["layout_range"].tolist() == [[1, 1 << 32], [2, 2 << 32 | 1]]
    assert out["slot_map"].tolist() == [[4, -1], [0, 5], [-1, 6]]

    out = regroup(device, x, ids, src, None, 2, 2, 2, "packed", 3)
    assert out["packed_x"].tolist() == [[[20], [10], [20]]]
    assert out["layout_range"].tolist() == [[1, 1 << 32], [1 << 32 | 2, 3 << 32]]
    assert (out["count"].tolist(), out["dropped"].tolist()) == ([1, 2], [1])
    y = ops.convert_combine_input(out["packed_x"], out["slot_map"])
    assert y.tolist() == [[10], [40], [0]]

    out = regroup(device, x, ids, src, None, 2, 2, 2, "packed", 6, False, 2)
    assert out["src_info"].tolist() == [[1, -1, 0, 1, 2, -1]]
    assert out["layout_range"].tolist() == [[1, 1 << 32], [2 << 32 | 2, 4 << 32 | 1]]
    assert out["slot_map"].tolist() == [[2, -1], [0, 3], [-1, 4]]


@both_layouts
@pytest.mark.parametrize("waits", [True, False], ids=["exact", "capacity"])
def test_between_dispatch_and_combine(device, layout, waits):
    tokens = Tokens([5, 0, 9], experts=7, topk=3, hidden=24, dtype=torch.float32)
    inputs = [tokens.of(rank, device) for rank in range(3)]
    with LocalGroup(3, **tokens.settings(device, dtype=torch.float32)) as ranks:
        capacity = None if waits else ranks[0].max_rows
        received = ranks.each(lambda g: g.dispatch(*inputs[g.rank], capacity=capacity))
        for group, got in zip(ranks, received, strict=True):
            out = ops.convert_dispatch_output(
                got.x, None, got.topk_ids, got.src, got.rows, 3, 3, 9, layout
            )
            assert torch.equal(out.count, got.tokens_per_expert)
            # Expert e multiplies by e + 1.
            factors = torch.arange(3, device=device) + 3 * group.rank + 1
            factors = factors.repeat_interleave(out.count)[:, None]
            out.packed_x[out.src_info >= 0] *= factors
            buffer = group.combine_buffer(len(got.x))
            ops.convert_combine_input(
                out.packed_x, out.slot_map, got.rows, got.topk_weights, out=buffer
            )
        ys = ranks.each(
            lambda g: g.combine(g.combine_buffer(len(received[g.rank].x)), received[g.rank].handle)
        )
        ranks.check()
    factors = (tokens.weights * (tokens.ids + 1)).sum(1, keepdim=True)
    assert torch.equal(torch.cat(ys).cpu(), tokens.x * factors)


@both_layouts
def test_fixed_slots_give_what_the_same_rows_by_rank_do(device, layout):
    used = (torch.arange(6) < torch.tensor([[2], [0], [6], [3]])).flatten()
    x = torch.randn(24, 5).where(used[:, None], torch.nan)
    ids = random_ids(24, 2, 4).where(used[:, None], -1)
    src = torch.arange(24).int().where(used, 2**31 - 1)
    slots = regroup(device, x, ids, src, None, 4, 4, 6, layout, 22)
    by_rank = regroup(device, x[used], ids[used], src[used], None, 4, 4, 6, layout, 22)
    slots["slot_map"] = slots["slot_map"][used]
    torch.testing.assert_close(slots, by_rank, rtol=0, atol=0)


@pytest.mark.parametrize("key", [60, 61, 62])
def test_a_second_convert_with_no_combine_between_keeps_nothing_of_the_first(device, key):
    x, src, out = torch.randn(4, 8), int32([0, 1, 4, 5]), None
    for ids, total in (([[0, 1]] * 4, 4), ([[1, -1]] * 4, 1)):
        out = regroup(device, x, int32(ids), src, int32([total]), 2, 2, 4, key=key, out=out)
    assert out["count"].tolist() == [0, 1]


@pytest.mark.parametrize("key", [60, 61])
def test_repeated_ids_each_count_and_may_overflow_a_padded_group(device, key):
    ids, src = torch.zeros(3, 4, dtype=torch.int64), int32([0, 1, 5])
    out = regroup(device, torch.randn(3, 2), ids, src, None, 2, 2, 5, key=key)
    assert (out["count"].tolist(), out["dropped"].tolist()) == ([10, 0], [2])
    assert out["slot_map"][2].tolist() == [8, 9, -1, -1]


@pytest.mark.parametrize(("total", "rows"), [(-3, 0), (0, 0), (2, 2), (2**31 - 1, 3)])
def test_total_is_held_to_the_rows_that_exist(device, total, rows):
    x, total = torch.ones(3, 2), int32([total])
    out = regroup(device, x, int32([[0, 1]] * 3), int32([0, 1, 2]), total, 2, 1, 3)
    y = torch.full((3, 2), UNWRITTEN, device=device)
    ops.convert_combine_input(out["packed_x"], out["slot_map"], total.to(device), out=y)
    assert y[:, 0].tolist() == [2] * rows + [UNWRITTEN] * (3 - rows)


@pytest.mark.parametrize("key", [60, 61, 62])
def test_the_last_of_4096_experts(device, key):
    ids = int32([[511, 0], [512, 511], [511, 511]])
    out = regroup(device, torch.randn(3, 2), ids, int32([0, 14, 15]), None, 512, 8, 2, key=key)
    assert out["layout_range"][511, 7].item() == 1 << 32 | 3


@pytest.mark.parametrize(("rows", "key"), [(768, 60), (769, 61)])
def test_both_sides_of_the_threshold(run, device, rows, key):
    words = f"N={rows} H=2 K=8 experts_per_rank=4 rank_size=8 max_tokens=200".split()
    plan = run("tiling", "convert_dispatch_output", *words, "--platform", "H100", "--json")
    assert (plan["key"], len(plan["launches"])) == (key, 1 if key == 60 else 3)
    ids = random_ids(rows, 8, 16)
    regroup(device, torch.randn(rows, 2), ids, torch.arange(rows).int(), None, 4, 8, 200, "packed")


def test_sums_take_long_pieces_only_where_those_fill_the_device(run):
    for rows, key, pieces in ((128, 65, 14), (8192, 68, 4)):
        words = f"G=32 C=1024 H=7168 N={rows} K=8 --platform H100 --json".split()
        plan = run("tiling", "convert_combine_input", *words)
        assert (plan["key"], plan["tiling"]["pieces"]["per_row"]) == (key, pieces)


@pytest.mark.parametrize("key", [65, 68])
def test_sums_go_in_order_of_k_and_are_rounded_once(device, key):
    rows = torch.tensor([[[2.0**30], [1], [256], [torch.nan]]], device=device).bfloat16()
    slots = int32([[0, 1, 0, -1], [0, 0, 4, 1], [2, 1, 1, -1], [-1, -1, 4, -9]])
    nan = torch.nan
    weights = torch.tensor([[1, 1, -1, nan], [1, -1, nan, 1], [1, 1, 1, nan], [nan] * 4])
    y = ops.convert_combine_input(rows, slots.to(device), None, weights.to(device), tiling_key=key)
    assert y.flatten().tolist() == [0, 1, 258, 0]


def test_sums_follow_the_strides_of_groups_and_of_the_output(device):
    whole = torch.randn(5, 3, 16, device=device)
    packed_x = whole[1:].transpose(0, 1)[:, :, :8]
    y = torch.zeros(12, 12, device=device)
    ops.convert_combine_input(packed_x, torch.arange(12).int()[:, None].to(device), out=y[:, :8])
    assert torch.equal(y[:, :8], packed_x.flatten(0, 1))
    assert not y[:, 8:].any()


@pytest.mark.parametrize("key", [60, 61, 62])
def test_rows_to_one_expert_keep_their_order_on_every_run(device, key):
    x, ids = torch.arange(256.0, device=device)[:, None], int32([[1]] * 256).to(device)
    for _ in range(2 if device.type == "cpu" else 100):
        out = ops.convert_dispatch_output(
            x, None, ids, x[:, 0].int(), None, 2, 2, 128, tiling_key=key
        )
        assert torch.equal(out.packed_x[1], x)


def test_a_graph_follows_new_routing_and_totals(gpu):
    x, src = torch.randn(64, 256, device=gpu), torch.arange(64, device=gpu).int()
    ids, total = random_ids(64, 2, 4).to(gpu), int32([64]).to(gpu)

    def both():
        out = ops.convert_dispatch_output(x, None, ids, src, total, 4, 2, 32, "packed")
        return ops.convert_combine_input(out.packed_x, out.slot_map, total)

    both()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = both()
    for rows in (64, 1, 40):
        ids.random_(-1, 4)
        total.fill_(rows)
        graph.replay()
        assert torch.equal(y[:rows], (x * (ids >= 0).sum(1, keepdim=True))[:rows])


@pytest.mark.parametrize("key", [60, 61, 62])
def test_calls_that_overlap_on_the_device_follow_each_other(gpu, key):
    """Each launch starts before its ids, or its rows of an odd size, have been written."""
    x, src = torch.randint(-8, 8, (700, 1001), device=gpu).float(), torch.arange(700).int().to(gpu)
    logits = torch.randn(4, 700, 12, device=gpu)

    def chain():
        y = x
        for layer in logits:
            ids = ops.topk_softmax(layer, 3)[1]
            out = ops.convert_dispatch_output(y, None, ids, src, None, 8, 2, 350, tiling_key=key)
            y = ops.convert_combine_input(out.packed_x, out.slot_map)
        return y

    chain()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = chain()
    for _ in range(100):
        x.neg_()
        logits.copy_(torch.rand_like(logits).argsort())
        graph.replay()
        local = logits.topk(3).indices < 8
        assert torch.equal(y, x * local.sum(2, keepdim=True).prod(0))


@pytest.mark.parametrize("key", [60, 61])
def test_offsets_past_32_bits(gpu, key):
    x = torch.randn(5, 8192, device=gpu).bfloat16()
    ids, src = int32([[32]] * 5).to(gpu), torch.arange(5, device=gpu).int()
    out = ops.convert_dispatch_output(x, None, ids, src, None, 33, 8, 1024, tiling_key=key)
    assert out.packed_x[32].storage_offset() == 2**31
    assert torch.equal(out.packed_x[32, :5], x)
    assert torch.equal(ops.convert_combine_input(out.packed_x, out.slot_map), x)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"experts_per_rank": 0}, "experts_per_rank is 0"),
        ({"experts_per_rank": 8192, "rank_size": 4}, "there are 32768 experts, but this device's"),
        ({"rank_size": 385}, "rank_size is 385"),
        ({"max_tokens": 0}, "max_tokens is 0"),
        ({"capacity": -2}, "capacity is -2"),
        ({"layout": "slots"}, "layout is 'slots', but must be one of padded, packed"),
        ({"topk_ids": torch.zeros(3, 33).int()}, "topk_ids has 33 columns"),
        ({"src_pos": int32([0, 1])}, r"src_pos is int32\[2\]"),
        ({"total": int32([1, 2])}, r"total is int32\[2\]"),
    ],
)
def test_bad_arguments_are_refused_with_their_values(change, message):
    good = {"x": torch.zeros(3, 8), "topk_ids": int32([[0]] * 3), "src_pos": int32([0, 1, 2])}
    good |= {"experts_per_rank": 2, "rank_size": 2, "max_tokens": 2}
    with pytest.raises(InvalidArgumentError, match=f"convert_dispatch_output: {message}"):
        ops.convert_dispatch_output(**good | change)


def test_the_benchmark_checks_and_times_its_cases():
    bench = Bench(torch.device("cpu"), re.compile("padded-4$|sweep"))
    bench.read_gb_per_s = 1.0
    rows = list(bench.run("convert"))
    assert [[*row.peers, *row.notes] for row in rows] == [["torch"], ["small_us", "large_us"]] * 2
    assert all(row.us > 0 and row.floor_us > 0 for row in rows)
