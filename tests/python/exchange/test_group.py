"""Group, with ranks as threads on the twin and as streams on a GPU."""

import gc
import time

import pytest
import torch
from exchange_golden import Tokens

import tilemoe
from tilemoe import LocalGroup, ops


def inputs_of(tokens, device):
    return [tokens.of(rank, device) for rank in range(len(tokens.counts))]


@pytest.mark.parametrize("push", [False, True])
@pytest.mark.parametrize("copy", [False, True])
@pytest.mark.parametrize("capacity", [None, 21])
def test_round_trip(device, capacity, copy, push):
    tokens = Tokens([5, 0, 7])
    inputs = inputs_of(tokens, device)
    with LocalGroup(3, **tokens.settings(device)) as ranks:
        got = ranks.each(lambda g: g.dispatch(*inputs[g.rank], capacity=capacity, copy=copy))
        rows = [received.x * (rank + 1) for rank, received in enumerate(got)]
        sums = ranks.each(lambda g: g.combine(rows[g.rank], got[g.rank].handle, push=push))
        ranks.check()
        for rank, received in enumerate(got):
            tokens.check_received(rank, received)
            assert len(received.x) == (capacity or int(tokens.sent_to(rank).sum()))
            window = ranks[rank].buffer("recv_x", (1,), torch.uint8)
            assert (received.x.data_ptr() != window.data_ptr()) == copy
            assert torch.equal(sums[rank].cpu(), tokens.sums(rank, lambda r: r + 1))


def test_weights_apply_at_the_origin_and_experts_write_into_the_window(device):
    tokens = Tokens([6, 6], topk=3)
    inputs = inputs_of(tokens, device)
    with LocalGroup(2, **tokens.settings(device)) as ranks:
        got = ranks.each(lambda g: g.dispatch(*inputs[g.rank]))
        rows = [g.combine_buffer(len(r.x)).copy_(r.x) for g, r in zip(ranks, got, strict=True)]
        sums = ranks.each(lambda g: g.combine(rows[g.rank], got[g.rank].handle, inputs[g.rank][2]))
        total = (tokens.weights * (tokens.ids >= 0)).sum(1, keepdim=True)
        assert torch.equal(torch.cat(sums).cpu().float(), tokens.x * total)


def test_a_handle_replays_its_routing_after_other_calls(device):
    first, other = Tokens([4, 6]), Tokens([6, 2], seed=1)
    with LocalGroup(2, **first.settings(device)) as ranks:
        inputs, others = inputs_of(first, device), inputs_of(other, device)
        handles = ranks.each(lambda g: g.dispatch(*inputs[g.rank]).handle)
        ranks.each(lambda g: g.dispatch(*others[g.rank]))
        first.x = -first.x
        inputs = inputs_of(first, device)
        got = ranks.each(lambda g: g.dispatch(inputs[g.rank][0], handle=handles[g.rank]))
        for rank, received in enumerate(got):
            assert received.topk_ids is None
            first.check_received(rank, received)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.int8])
def test_scales_travel_with_8_bit_rows(device, dtype):
    tokens = Tokens([3, 4], hidden=256, dtype=dtype)
    scales = torch.rand(2, 7).to(device).T  # Column-major, as GEMMs like them.
    inputs = inputs_of(tokens, device)
    with LocalGroup(2, **tokens.settings(device)) as ranks:
        got = ranks.each(lambda g: g.dispatch(*inputs[g.rank], scales=scales.split([3, 4])[g.rank]))
        for rank, received in enumerate(got):
            tokens.check_received(rank, received)
            assert torch.equal(received.scales.cpu(), scales.cpu()[tokens.sent_to(rank)])


def test_views_outlive_the_group(device):
    tokens = Tokens([4])
    with LocalGroup(1, **tokens.settings(device, name="brief")) as (group,):
        received = group.dispatch(*tokens.of(0, device))
    with pytest.raises(tilemoe.InvalidArgumentError, match=r"'brief\.0' is closed"):
        group.check()
    gc.collect()
    tokens.check_received(0, received)
    x, ids, _ = tokens.of(0, device)
    for given, out in (group, None), ("brief.0", {}):
        with pytest.raises(tilemoe.InvalidArgumentError, match=r"no open group named 'brief\.0'"):
            tilemoe.ops.dispatch(x, ids, group=given, num_experts=8, out=out)

    with LocalGroup(1, **tokens.settings(device, name="brief")) as (successor,):
        del received  # The old window goes, and must not take the name with it.
        tokens.check_received(0, successor.dispatch(*tokens.of(0, device)))
        with pytest.raises(tilemoe.InvalidArgumentError, match="already exists"):
            LocalGroup(1, **tokens.settings(device, name="brief"))


def test_a_missing_rank_is_named_and_the_timeout_comes_from_the_environment(device, monkeypatch):
    monkeypatch.setenv("TILEMOE_TIMEOUT_S", "0.3")
    tokens = Tokens([2, 2, 2])
    inputs = inputs_of(tokens, device)
    with LocalGroup(3, **tokens.settings(device, timeout_s=None)) as ranks:
        with pytest.raises(tilemoe.RankTimeoutError, match=r"after 0\.3 s waiting for rank 1"):
            ranks.each(lambda g: g.rank == 1 or g.dispatch(*inputs[g.rank]))
        assert ranks[0].status() == tilemoe.GroupStatus("dispatch", 0, (1,), poisoned=True)
    monkeypatch.setenv("TILEMOE_TIMEOUT_S", "soon")
    with pytest.raises(tilemoe.InvalidArgumentError, match="TILEMOE_TIMEOUT_S is 'soon'"):
        LocalGroup(1, **tokens.settings(device, timeout_s=None))


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((5, 32), {}, "x has 5 tokens, but the group's max_tokens is 4"),
        ((4, 33), {}, "66 bytes, but the group holds 64"),
        ((4, 32), {"capacity": 9}, "capacity is 9"),
        ((4, 32), {"capacity": -2}, "capacity is -2"),
        ((4, 32), {"blocks": 999}, "blocks is 999"),
        ((4,), {}, "x has 1 dimensions"),
    ],
)
def test_a_refused_call_leaves_the_group_usable(device, shape, options, message):
    tokens = Tokens([4])
    x, ids = torch.zeros(shape, device=device).bfloat16(), torch.zeros(shape[0], 2, device=device)
    with LocalGroup(1, **tokens.settings(device)) as (group,):
        with pytest.raises(tilemoe.InvalidArgumentError, match=message):
            group.dispatch(x, ids.int(), **options)
        tokens.check_received(0, group.dispatch(*tokens.of(0, device)))


def test_bad_data_is_raised_by_a_call_that_can_be_repeated(device):
    tokens = Tokens([4])
    x, ids, _ = tokens.of(0, device)
    bad = torch.where(ids < 0, 99, ids).index_fill(1, torch.tensor(0, device=device), 99)
    with LocalGroup(1, **tokens.settings(device)) as (group,):
        received = group.dispatch(x, bad)
        with pytest.raises(tilemoe.InvalidDataError, match=r"id 99.*combine was not launched"):
            group.combine(received.x, received.handle)
        assert torch.equal(group.combine(received.x, received.handle), x * (ids[:, 1:] >= 0))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"hidden": 32.0}, "hidden is 32.0"),
        ({"max_tokens": None}, "max_tokens is None"),
        ({"dtype": "bfloat16"}, "dtype is 'bfloat16', not a torch.dtype"),
        ({"device": "gpu"}, "device is 'gpu'"),
    ],
)
def test_a_setting_of_the_wrong_type_is_named(setting, message):
    with pytest.raises(tilemoe.InvalidArgumentError, match=message):
        LocalGroup(1, **Tokens([4]).settings("cpu") | setting)


def test_each_keeps_the_callers_modes_until_it_is_closed():
    def modes(_group):
        return torch.is_grad_enabled(), torch.is_inference_mode_enabled()

    with LocalGroup(2, **Tokens([1, 1]).settings("cpu")) as ranks:
        for mode in torch.no_grad, torch.inference_mode, torch.enable_grad:
            with mode():
                assert ranks.each(modes) == [modes(None)] * 2
    with pytest.raises(tilemoe.InvalidArgumentError, match="LocalGroup is closed"):
        ranks.each(modes)


def test_the_cause_is_raised_and_not_the_timeouts_that_follow(device):
    tokens = Tokens([1, 3])
    inputs = inputs_of(tokens, device)
    with (
        LocalGroup(2, **tokens.settings(device, max_tokens=2, timeout_s=0.2)) as ranks,
        pytest.raises(tilemoe.InvalidArgumentError, match="x has 3 tokens"),
    ):
        ranks.each(lambda g: g.dispatch(*inputs[g.rank]))


def test_settings_out_of_range_are_named():
    for name, value in [
        ("num_experts", 0),
        ("hidden", 0),
        ("max_tokens", 2**64 + 1),
        ("blocks", 0),
    ]:
        with pytest.raises(tilemoe.InvalidArgumentError, match=f"{name} is {value}"):
            LocalGroup(1, **Tokens([1]).settings("cpu") | {name: value})


def test_a_graph_of_three_exchanges_replays_between_eager_calls(gpu):
    tokens = Tokens([9, 9, 9, 9])
    static = inputs_of(tokens, gpu)

    def three_exchanges(group):
        x, ids, weights = static[group.rank]
        first = group.dispatch(x, ids, weights, capacity=group.max_rows)
        y = group.combine(first.x, first.handle)
        return y, group.dispatch(x, ids, weights, capacity=group.max_rows, copy=True)

    with LocalGroup(4, **tokens.settings(gpu)) as ranks:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = ranks.each(three_exchanges)
        for seed in range(1, 8):
            tokens = Tokens([9, 9, 9, 9], seed=seed)
            for mine, new in zip(static, inputs_of(tokens, gpu), strict=True):
                for tensor, values in zip(mine, new, strict=True):
                    tensor.copy_(values)
            graph.replay()
            for _ in range(seed % 3):
                ranks.each(lambda g: g.dispatch(*static[g.rank]))
            ranks.check()
            for rank, (y, received) in enumerate(results):
                tokens.check_received(rank, received)
                assert torch.equal(y.cpu(), tokens.sums(rank))


def test_status_and_the_deadline_work_during_graph_replay(gpu):
    tokens = Tokens([2, 2])
    x, ids, _ = tokens.of(0, gpu)
    with LocalGroup(2, **tokens.settings(gpu, timeout_s=1)) as ranks:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            ranks[0].dispatch(x, ids, capacity=4)
        start = time.monotonic()
        for _ in range(20):  # Only the first waits.
            graph.replay()
        time.sleep(0.3)
        assert ranks[0].status() == tilemoe.GroupStatus("dispatch", 0, (1,), poisoned=False)
        with pytest.raises(tilemoe.RankTimeoutError, match="waiting for rank 1"):
            ranks.check()
        assert time.monotonic() - start < 3


def test_outputs_filled_by_deterministic_mode_on_a_busy_stream(gpu):
    tokens = Tokens([64, 64], hidden=512)
    inputs = inputs_of(tokens, gpu)

    def busy_round_trip(group):
        torch.cuda._sleep(20_000_000 * (1 + group.rank))
        received = group.dispatch(*inputs[group.rank], capacity=group.max_rows, copy=True)
        return received, group.combine(received.x, received.handle)

    torch.use_deterministic_algorithms(True)  # New tensors are now filled with NaN.
    try:
        torch.cuda._sleep(1)
        for dtype in (torch.bfloat16, torch.float32, torch.int32, torch.int64, torch.uint8):
            torch.empty(1, dtype=dtype, device=gpu)
        with LocalGroup(2, **tokens.settings(gpu)) as ranks:
            results = ranks.each(busy_round_trip)
            ranks.check()
    finally:
        torch.use_deterministic_algorithms(False)
    for rank, (received, y) in enumerate(results):
        tokens.check_received(rank, received)
        assert torch.equal(y.cpu(), tokens.sums(rank))


def test_a_kernel_that_starts_early_leaves_room_for_a_late_rank(gpu):
    """Its blocks would fill the device while the exchange before it still waited."""
    x = torch.randn(8192, 4096, dtype=torch.bfloat16, device=gpu)
    counts = torch.arange(2, dtype=torch.int32, device=gpu)
    outs = [ops.quantize(x) for _ in range(2)]
    torch.cuda._sleep(1)

    def call(group):
        torch.cuda._sleep(group.rank * 50_000_000)
        heard = ops.notify_dispatch(counts, group=group).recv_data
        ops.quantize(x, out=outs[group.rank])
        return heard

    with LocalGroup(2, num_experts=2, hidden=1, max_tokens=1, timeout_s=5, device=gpu) as ranks:
        heard = ranks.each(call)
        ranks.check()
    assert [row.tolist() for row in heard] == [[0, 0], [1, 1]]
