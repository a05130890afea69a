"""A second GEMM that goes by slabs, with the sum beside it, gives the bits of the usual order."""

import pytest
import torch
from experts_support import FP8, Experts, off_by_one

from tilemoe import devices

HOPPER_NARROW, HOPPER_WIDE, HOPPER_TALL = 503, 504, 513
FORMS = [(HOPPER_TALL, torch.bfloat16), (HOPPER_WIDE, torch.float16), (HOPPER_WIDE, FP8)]
each_form = pytest.mark.parametrize(("key", "dtype"), FORMS, ids=str)


@pytest.fixture
def by_slabs(run):
    """Makes experts of so many routes that y does not fit the device's L2, but a slab does."""

    def make(device, key, dtype=torch.bfloat16, topk=8, hidden=640, chunks=1):
        if key not in devices.tiling_keys(device, "fused_experts"):
            pytest.skip("this device is not Hopper")
        routes, experts = (320, 2) if device.type == "cpu" else (16000, 96)
        tokens = routes // topk - 1
        words = f"T={tokens} K={topk} E={experts} D={hidden} I=128 N=256 --tiling-key {key}".split()
        plan = run("tiling", "fused_experts", *words, "--platform", device.type, "--json")
        assert plan["tiling"]["schedule"]["slabs"] == 3
        sizes = {"tokens": chunks * tokens - chunks // 2, "topk": topk, "experts": experts}
        return Experts(device, dtype, hidden=hidden, **sizes), plan["workspace_bytes"]

    return make


def in_the_usual_order(experts, key, **options):
    """GEMMs that have a limit on their cores never go by slabs."""
    return experts.run(tiling_key=key, max_cores=3, **options)


@each_form
def test_each_form(by_slabs, device, key, dtype):
    experts, _ = by_slabs(device, key, dtype)
    experts.ids[::3, 1] = experts.ids[5] = -1
    experts.weights[5] = torch.nan
    y = experts.run(tiling_key=key)
    experts.check_closely(y)
    assert torch.equal(y, in_the_usual_order(experts, key))


@pytest.mark.parametrize(("topk", "hidden"), [(1, 768), (3, 520), (10, 584), (32, 544)])
def test_any_topk_and_rows_that_share_their_lines(by_slabs, device, topk, hidden):
    experts, _ = by_slabs(device, HOPPER_WIDE, topk=topk, hidden=hidden)
    y = experts.run(tiling_key=HOPPER_WIDE, out=off_by_one(experts.x))
    experts.check_closely(y)
    assert torch.equal(y, in_the_usual_order(experts, HOPPER_WIDE))


@pytest.mark.parametrize("topk", [3, 8])
def test_a_sum_that_underflows_has_one_sign_in_any_batch(by_slabs, device, topk):
    experts, _ = by_slabs(device, HOPPER_TALL, topk=topk)
    experts.weights.fill_(1e-45)
    experts.ids[::2, -1] = -1
    y = experts.run(tiling_key=HOPPER_TALL).view(torch.int16)
    assert (y != 0).any()
    for other in (
        in_the_usual_order(experts, HOPPER_TALL),
        experts.run(slice(9), tiling_key=HOPPER_TALL),
    ):
        assert torch.equal(y[: len(other)], other.view(torch.int16))


def test_a_bias_and_weights_on_the_input(by_slabs, device):
    experts, _ = by_slabs(device, HOPPER_TALL)
    options = {"weight_first": True, "w2_bias": torch.randn_like(experts.w2[:, :, 0])}
    y = experts.run(tiling_key=HOPPER_TALL, **options)
    assert torch.equal(y, in_the_usual_order(experts, HOPPER_TALL, **options))


@pytest.mark.parametrize("expert", [-1, 1])
def test_all_routes_to_one_expert_or_to_none(by_slabs, device, expert):
    experts, _ = by_slabs(device, HOPPER_TALL)
    experts.ids.fill_(expert)
    experts.check_closely(experts.run(tiling_key=HOPPER_TALL))


def test_chunks_that_overlap_may_overwrite_x(by_slabs, device):
    experts, one_chunk = by_slabs(device, HOPPER_TALL, chunks=2)
    expected = in_the_usual_order(experts, HOPPER_TALL)
    experts.run(tiling_key=HOPPER_TALL, max_workspace=one_chunk, out=experts.x)
    assert torch.equal(experts.x, expected)


@each_form
@pytest.mark.parametrize("crowded", [False, True])
def test_the_sum_never_reads_a_slab_too_soon(by_slabs, gpu, key, dtype, crowded):
    """Only a GPU runs it beside the GEMM. Two inputs take turns, so a stale row is a wrong one."""
    experts, _ = by_slabs(gpu, key, dtype)
    inputs = torch.stack([experts.x, experts.x.flip(0)])
    expected = torch.stack([in_the_usual_order(experts, key, x=x) for x in inputs])
    results = torch.empty_like(inputs).repeat(8, 1, 1, 1)
    graph, other = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph):
        for pair in results:
            for x, y in zip(inputs, pair, strict=True):
                experts.run(x=x, tiling_key=key, out=y.copy_(x))
    for _ in range(50):
        with torch.cuda.stream(other):
            for _ in range(4 if crowded else 0):
                in_the_usual_order(experts, key)
        graph.replay()
        assert (results == expected).all()
    torch.cuda.synchronize()


def test_saving_ys_round_trip_counts_in_the_choice_of_a_key(run):
    words = ["T=384", "E=256", "K=8", "D=7168", "I=256", "N=512", "--platform", "H100", "--json"]
    assert run("tiling", "fused_experts", *words)["key"] == HOPPER_TALL
    assert run("tiling", "fused_experts", "max_cores=131", *words)["key"] == HOPPER_NARROW


def test_tiling_keeps_y_in_l2_where_it_can(run):
    def last_launches(tokens):
        words = f"T={tokens} E=128 K=8 D=2048 I=512 N=1024 --platform H100 --json".split()
        return run("tiling", "fused_experts", *words)["launches"][-2:]

    gemms, sums = zip(*map(last_launches, (160, 256, 1024, 8192)), strict=True)
    assert [gemm["tiling"]["schedule"]["slabs"] for gemm in gemms] == [0, 0, 8, 0]
    assert [gemm["blocks"] < 132 for gemm in gemms] == [False, False, True, False]
    too_small, discarding, _, too_large = (launch["stage"] for launch in sums)
    assert too_small == too_large != discarding
