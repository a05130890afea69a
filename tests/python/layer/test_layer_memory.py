"""Scratch follows the expected load, and skew costs rounds but never rows."""

import dataclasses

import pytest
import torch
from test_layer import DEEP, GATED, PLAIN, group_of, make, tokens
from torch.profiler import ProfilerActivity, profile

import tilemoe
from tilemoe import MoELayer

DEEPSEEK = (
    "T=8192 H=7168 topk=8 num_experts=256 rank_size=8 max_topk=8 router=256x7168 "
    "w1=float8_e4m3fn[32,4096,7168] w2=32x7168x2048 w1_scale=32x32x56 w2_scale=32x56x16 "
    "shared_w1=float8_e4m3fn[1,4096,7168] shared_w2=1x7168x2048 "
    "shared_w1_scale=1x32x56 shared_w2_scale=1x56x16 --platform H100 --json"
)


def weight_readers(plan):
    """The calls of the routed experts' first GEMM in the source, however many rounds each has."""
    first = next(one for one in plan["launches"] if one.get("op", "").startswith("fused_experts"))
    return [one for one in plan["launches"] if one == first]


@pytest.mark.parametrize("kind", ["invariant=False", "invariant=True", "overlap=True"])
def test_deepseek_v3_on_eight_ranks_needs_less_than_five_gigabytes(run, kind):
    plan = run("tiling", "moe_layer", kind, *DEEPSEEK.split())
    assert plan["window_bytes"] > 2.8e9
    assert plan["window_bytes"] + plan["workspace_bytes"] < 5e9
    assert len(weight_readers(plan)) == (2 if kind == "overlap=True" else 1)  # Each of its experts.


def test_a_cap_is_kept_or_the_need_is_named(run):
    def workspace(cap):
        return run("tiling", "moe_layer", f"max_workspace={cap}", *DEEPSEEK.split())[
            "workspace_bytes"
        ]

    assert 0.7e9 < workspace(10**9) <= 1e9
    assert workspace(10**10) > 8e9, "room for the worst case saves a copy"
    words = DEEPSEEK.split()[:-1]
    assert "max_workspace is 1000" in run(
        "tiling", "moe_layer", "max_workspace=1000", *words, code=2
    )


def largest_allocation(call):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        result = call()
    events = run.profiler.kineto_results.events()
    return result, max(event.nbytes() for event in events if event.name() == "[memory]")


@pytest.mark.parametrize("grouped", [False, True])
def test_a_capped_layer_allocates_no_more_and_keeps_its_bits(grouped):
    x = tokens(200, GATED)
    with group_of(1, GATED, max_tokens=200) as ranks:
        layer = make(GATED, ranks[0] if grouped else None, device="cpu")
        expected, whole = largest_allocation(lambda: layer(x))
        layer.max_workspace = whole * 2 // 3
        y, capped = largest_allocation(lambda: layer(x))
    assert capped <= layer.max_workspace
    assert torch.equal(y, expected)


def skewed(kind, count, config):
    generator = torch.Generator().manual_seed(1)
    weights = torch.rand(count, config.topk, generator=generator)
    most = {"one_expert": 1, "one_rank": 2, "even": config.num_experts}[kind]
    ids = torch.randint(-(kind != "one_expert"), most, weights.shape, generator=generator)
    return weights, ids


def on_ranks(ranks, layers, x, routing, sizes):
    parts = list(zip(*(t.to(x.device).split(sizes) for t in (x, *routing)), strict=True))
    y = ranks.each(lambda g: layers[g.rank](parts[g.rank][0], routing=parts[g.rank][1:]))
    ranks.check()
    return torch.cat(y)


@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize(
    ("config", "cap", "sizes"),
    [(PLAIN, 60_000, [150, 0, 150, 97]), (DEEP, 40_000, [20, 20, 1, 20])],
    ids=["bfloat16", "fp8"],
)
def test_any_routing_keeps_its_bits_in_rounds(config, cap, sizes, invariant, device):
    """On the twin, 150 tokens a rank take several steps of the search for a round's rows."""
    x = tokens(sum(sizes), config, device)
    with group_of(4, config, device, max_tokens=max(sizes)) as ranks:
        layers = [make(config, group, invariant=invariant) for group in ranks]
        for kind in "one_expert", "one_rank", "even":
            routing, results = skewed(kind, len(x), config), []
            for bytes_allowed in 0, cap:
                for layer in layers:
                    layer.max_workspace = bytes_allowed
                results.append(on_ranks(ranks, layers, x, routing, sizes))
            assert torch.equal(*results)
            if invariant:
                alone = make(config, invariant=True, device=device)
                assert torch.equal(results[1], alone(x, routing=[t.to(device) for t in routing]))


@pytest.mark.parametrize(
    ("most", "max_topk", "passes"), [(1, 32, 1), (7, 32, 2), (7, 9, 1)], ids=str
)
def test_more_routes_than_a_combine_has_rows_for_keep_their_bits(most, max_topk, passes, device):
    """A group that names its max_topk has room for them. A pass is a dispatch and a return."""
    config = dataclasses.replace(PLAIN, topk=9)
    x = tokens(2 * most - 1, config, device)
    alone = MoELayer.from_seed(config, invariant=True, device=device)
    with group_of(2, config, device, max_tokens=most, max_topk=max_topk) as ranks:
        layers = [MoELayer.from_seed(config, group=group, invariant=True) for group in ranks]
        assert torch.equal(on_ranks(ranks, layers, x, alone.route(x), [most, most - 1]), alone(x))
        assert ranks[0].status().epoch + 1 == 2 * passes


def test_the_need_that_a_refusal_names_takes_few_rounds(run):
    words = [word for word in DEEPSEEK.split() if not word.startswith("shared")]
    refusal = run("tiling", "moe_layer", "max_workspace=1", *words[:-1], code=2)
    plan = run("tiling", "moe_layer", f"max_workspace={refusal.split()[-1]}", *words)
    assert 32 < max(launch["rounds"] for launch in plan["launches"]) <= 64


def test_tokens_in_the_slots_that_a_peer_may_fill_are_refused():
    with group_of(1, GATED, ll_max_tokens=4) as (group,):
        x = group.buffer("ll_recv_x", (4, GATED.hidden), torch.bfloat16)
        with pytest.raises(tilemoe.InvalidArgumentError, match="x lies in a buffer of the group"):
            make(GATED, group)(x)
