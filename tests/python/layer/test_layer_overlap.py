"""Some experts run while rows still arrive, and the second GEMM sends each route's row home. That
changes the collectives, and no bit."""

import dataclasses
import threading

import pytest
import torch
from test_layer import (
    DEEP,
    GATED,
    PACKED,
    PLAIN,
    assert_same_bits,
    awkward_batch,
    awkward_routing,
    group_of,
    make,
    tokens,
)
from test_layer_memory import DEEPSEEK, on_ranks, skewed

import tilemoe

# Each token has several routes on most of its ranks, and a row has more than one piece.
MANY = dataclasses.replace(PLAIN, hidden=1100, intermediate=8, num_experts=12, topk=9)
ODD = dataclasses.replace(PLAIN, hidden=35, identity_experts=2)


def both_ways(ranks, layers, *arguments):
    results, serial = [], "ll_combine" if ranks[0].settings.ll_max_tokens else "combine"
    for overlap, last in (False, serial), (True, "moe_layer"):
        for layer in layers:
            layer.overlap = overlap
        results.append(on_ranks(ranks, layers, *arguments))
        assert ranks[0].status().op == last
    return results


@pytest.mark.parametrize(
    ("config", "sizes"),
    [
        (GATED, [9, 0, 24, 1, 2, 3]),
        (DEEP, [7, 5]),
        (PACKED, [9, 8]),
        (MANY, [2, 1, 0, 0, 1]),
        (ODD, [5, 4]),
    ],
    ids=["a_rank_without_experts", "fp8", "packed", "top_9", "unaligned"],
)
def test_overlap_changes_no_bit(config, sizes, device):
    x = tokens(sum(sizes), config, device)
    with group_of(len(sizes), config, device) as ranks:
        layers = [make(config, group) for group in ranks]
        for group, layer in zip(ranks, layers, strict=True):
            layer.max_cores = group.rank % 2
        serial, overlapped = both_ways(ranks, layers, x, layers[0].route(x), sizes)
        assert torch.equal(overlapped, serial)


@pytest.mark.parametrize("settings", [{}, {"ll_max_tokens": 25}], ids=["normal", "low_latency"])
def test_nor_for_weights_of_zero_and_tokens_that_are_not_finite(settings, device):
    x = awkward_batch(PLAIN, device)
    with group_of(3, PLAIN, device, **settings) as ranks:
        layers = [make(PLAIN, group, dtype=torch.float16) for group in ranks]
        assert_same_bits(*both_ways(ranks, layers, x, awkward_routing(layers[0], x), [3, 3, 2]))


@pytest.mark.parametrize("kind", ["one_expert", "even"])
def test_nor_in_rounds_on_some_of_the_ranks(kind, device):
    sizes = [60, 0, 60, 37]
    x = tokens(sum(sizes), PLAIN, device)
    with group_of(4, PLAIN, device, max_tokens=60) as ranks:
        layers = [make(PLAIN, group) for group in ranks]
        layers[0].max_workspace = layers[2].max_workspace = 30_000
        assert torch.equal(*both_ways(ranks, layers, x, skewed(kind, len(x), PLAIN), sizes))


@pytest.mark.parametrize("settings", [{}, {"ll_max_tokens": 24}], ids=["normal", "low_latency"])
def test_nor_behind_the_layers_own_router(settings, device):
    parts = tokens(9, GATED, device).split([4, 0, 5])
    with group_of(3, GATED, device, **settings) as ranks:
        layers = [make(GATED, group) for group in ranks]
        serial = ranks.each(lambda g: layers[g.rank](parts[g.rank]))
        for layer in layers:
            layer.overlap = True
        assert all(map(torch.equal, ranks.each(lambda g: layers[g.rank](parts[g.rank])), serial))


def test_more_routes_than_can_land_return_by_rank(device):
    x = tokens(6, MANY, device)
    with group_of(2, MANY, device, max_tokens=4, max_topk=32) as ranks:
        layers = [make(MANY, group) for group in ranks]
        for layer in layers:
            layer.overlap = True
        on_ranks(ranks, layers, x, layers[0].route(x), [3, 3])
        assert ranks[0].status().op == "combine"


@pytest.mark.parametrize("kind", ["early", "late", "both"])
def test_rows_arrive_in_time_whichever_part_they_are_in(kind):
    """Of a rank's four experts, only the first is early. Each call has other tokens, so a row that
    came late would be a stale one."""
    config = dataclasses.replace(PLAIN, num_experts=8, topk=2)
    ids = torch.tensor({"early": [0, 4], "late": [1, 7], "both": [6, 4]}[kind]).expand(7, 2)
    routing = torch.ones(7, 2), ids
    x = tokens(7, config)
    with group_of(2, config) as ranks:
        layers = [make(config, group) for group in ranks]
        serial = on_ranks(ranks, layers, x, routing, [3, 4])
        for layer in layers:
            layer.overlap = True
        on_ranks(ranks, layers, -x, routing, [3, 4])
        assert torch.equal(on_ranks(ranks, layers, x, routing, [3, 4]), serial)
        assert ranks[0].status().epoch + 1 == 2 + 2 * 4  # The routes, two parts and the return.


@pytest.mark.parametrize("overlap", [False, True])
def test_ids_that_come_after_a_timeout_send_no_row_astray(overlap):
    """A thread writes them in place of the late rank. Deterministic mode fills the workspace with
    bytes that are no address."""
    x, ended = tokens(7, PLAIN), threading.Event()
    sizes = {"num_experts": PLAIN.num_experts, "hidden": PLAIN.hidden, "max_tokens": 8}
    with tilemoe.LocalGroup(2, **sizes, device="cpu", timeout_s=0.3) as ranks:
        layer = make(PLAIN, ranks[0])
        layer.overlap = overlap
        ids = ranks[0].buffer("recv_topk_ids", (14, PLAIN.topk), torch.int32).numpy()

        def write_late():
            while not ended.is_set():
                ids[7:] = 0

        late = threading.Thread(target=write_late)
        late.start()
        torch.use_deterministic_algorithms(True)
        try:
            with pytest.raises(tilemoe.RankTimeoutError, match="waiting for rank 1"):
                layer(x)  # On the twin, the call that failed raises.
        finally:
            torch.use_deterministic_algorithms(False)
            ended.set()
            late.join()


def test_a_frozen_layer_meets_a_peer_that_wants_no_gradient():
    x = tokens(6, PLAIN)
    parts = [x[:3].clone().requires_grad_(), x[3:]]
    with group_of(2, PLAIN) as ranks:
        layers = [make(PLAIN, group) for group in ranks]
        serial = ranks.each(lambda g: layers[g.rank](parts[g.rank]))
        for layer in layers:
            layer.overlap = True
        assert all(map(torch.equal, ranks.each(lambda g: layers[g.rank](parts[g.rank])), serial))


def test_the_first_experts_run_between_the_halves_of_the_second_part(run):
    plan = run("tiling", "moe_layer", "overlap=True", "max_cores=100", *DEEPSEEK.split())
    order = []
    for launch in plan["launches"]:
        tiling = launch["tiling"]
        if "gemm" in tiling and tiling["gemm"]["desc"]["scatters"]:
            assert launch["blocks"] == 100
            order.append("experts")
        elif "link" in tiling:
            order.append({7: "whole", 3: "send", 4: "receive"}[tiling["link"]["steps"]])
    assert order == ["whole", "whole", "send", "experts", "receive", "experts", "whole"]


@pytest.mark.parametrize("count", [1, 4], ids=["eager", "graph"])
def test_a_side_stream_sends_beside_the_first_experts(count, gpu):
    """A GPU sends in parts only at such a bound, and forks only in a graph if ranks share it."""
    config = dataclasses.replace(PLAIN, hidden=2048, intermediate=64, num_experts=32, topk=4)
    with group_of(count, config, gpu, max_tokens=1024, max_topk=4, blocks=1) as ranks:
        layers = [make(config, group) for group in ranks]
        batches = torch.randn(2, count, 1024, config.hidden, dtype=torch.bfloat16, device=gpu)
        x = batches[0].clone()

        def call():
            return torch.stack(ranks.each(lambda g: layers[g.rank](x[g.rank])))

        wanted = []
        for batch in batches:
            x.copy_(batch)
            wanted.append(call())
        for layer in layers:
            layer.overlap = True
        y, graph = call(), torch.cuda.CUDAGraph()
        ranks.check()
        assert ranks[0].status().epoch + 1 == 2 * 2 + 4
        if count > 1:
            with torch.cuda.graph(graph):
                y = call()
        for turn in range(200):
            x.copy_(batches[turn % 2])
            if count > 1:
                graph.replay()
            else:
                y = call()
            assert torch.equal(y, wanted[turn % 2])
        ranks.check()
