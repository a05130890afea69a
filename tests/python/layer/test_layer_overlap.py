"""The second GEMM sends each route's row home. That changes the collectives, and no bit."""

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
    with group_of(2, MANY, device, max_tokens=3) as ranks:
        layers = [make(MANY, group) for group in ranks]
        for layer in layers:
            layer.overlap = True
        on_ranks(ranks, layers, x, layers[0].route(x), [3, 3])
        assert ranks[0].status().op == "combine"


@pytest.mark.parametrize("other", ["serial", "invariant"])
def test_a_rank_that_differs_is_caught(other, device):
    x = tokens(4, PLAIN, device)
    with group_of(2, PLAIN, device) as ranks:
        layers = [make(PLAIN, group) for group in ranks]
        layers[0].overlap, layers[1].invariant = True, other == "invariant"
        with pytest.raises(tilemoe.MismatchError):
            on_ranks(ranks, layers, x, layers[0].route(x), [2, 2])


def test_ids_that_come_after_a_timeout_send_no_row_astray():
    """A thread writes them in place of the late rank. Deterministic mode fills the workspace with
    bytes that are no address."""
    x, ended = tokens(7, PLAIN), threading.Event()
    sizes = {"num_experts": PLAIN.num_experts, "hidden": PLAIN.hidden, "max_tokens": 8}
    with tilemoe.LocalGroup(2, **sizes, device="cpu", timeout_s=0.3) as ranks:
        layer = make(PLAIN, ranks[0])
        layer.overlap = True
        ids = ranks[0].buffer("recv_topk_ids", (14, PLAIN.topk), torch.int32).numpy()

        def write_late():
            while not ended.is_set():
                ids[7:] = 0

        late = threading.Thread(target=write_late)
        late.start()
        torch.use_deterministic_algorithms(True)
        try:
            with pytest.raises(tilemoe.RankTimeoutError, match="waiting for rank 1"):
                _ = layer(x), ranks[0].check()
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


def test_no_launch_comes_between_the_gemms_and_the_wait(run):
    launches = run("tiling", "moe_layer", "overlap=True", "max_cores=100", *DEEPSEEK.split())[
        "launches"
    ]
    gemms = [i for i, one in enumerate(launches) if "gemm" in one["tiling"]]
    (sender,) = (i for i in gemms if launches[i]["tiling"]["gemm"]["desc"]["scatters"])
    assert launches[sender]["blocks"] == 100
    assert "link" in launches[sender + 1]["tiling"]
