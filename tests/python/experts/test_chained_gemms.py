"""On Hopper the second GEMM may start before the first ends. Only a GPU overlaps them."""

import pytest
import torch
from experts_support import FP8, Experts

from tilemoe import devices, ops
from tilemoe.definitions import DEFINITIONS

HOPPER_NARROW, HOPPER_WIDE, HOPPER_NARROW_TRANSPOSED, HOPPER_TALL = 503, 504, 510, 513
NAMES = {f"hopper_packed_{width}" for width in ("narrow", "thin", "short", "medium", "wide")}
PACKED_KEYS = [key["key"] for key in DEFINITIONS["fused_experts"].keys if key["name"] in NAMES]


def check_in_turns(gpu, tokens, experts, w1, w2, **options):
    """Two inputs take turns in one workspace, so a stale row of h is a wrong one."""
    if options["tiling_key"] not in devices.tiling_keys(gpu, "fused_experts"):
        pytest.skip("this device is not Hopper")
    with gpu:
        inputs = torch.randn(2, tokens, 4096).bfloat16()
        routes = torch.rand(tokens, experts).topk(4).indices, torch.rand(tokens, 4)

    # A single token's GEMMs do not overlap, and its row has the same bits in any batch.
    expected = torch.empty_like(inputs)
    for x, y in zip(inputs, expected, strict=True):
        for t in (slice(t, t + 1) for t in range(tokens)):
            ops.fused_experts(x[t], w1, w2, routes[0][t], routes[1][t], **options, out=y[t])

    results = torch.empty_like(inputs).repeat(8, 1, 1, 1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for pair in results:
            for x, y in zip(inputs, pair, strict=True):
                ops.fused_experts(x, w1, w2, *routes, **options, out=y)
    for _ in range(20):
        graph.replay()
        assert (results == expected).all()


@pytest.mark.parametrize("max_cores", [0, 20])
@pytest.mark.parametrize("tokens", [2, 24, 700])
@pytest.mark.parametrize("key", PACKED_KEYS)
def test_a_call_never_reads_the_rows_that_the_last_one_left(key, tokens, max_cores, gpu):
    torch.manual_seed(0)
    with gpu:
        w1, w2 = (
            ops.pack_weights(
                torch.randint(256, (16, n, k // 2), dtype=torch.uint8),
                torch.randint(118, 121, (16, n, k // 32), dtype=torch.uint8),
                weight_format="mxfp4",
            )
            for n, k in [(512, 4096), (4096, 256)]
        )
    options = {"weight_format": "mxfp4", "max_cores": max_cores, "tiling_key": key}
    check_in_turns(gpu, tokens, 16, w1, w2, **options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8], ids=["bf16", "fp8"])
@pytest.mark.parametrize(
    ("key", "tokens", "experts"),
    [(HOPPER_NARROW, 16, 64), (HOPPER_NARROW, 100, 16)]
    + [(HOPPER_WIDE, tokens, 16) for tokens in (24, 600, 1500)],
)
def test_nor_does_it_with_plain_weights(key, tokens, experts, dtype, gpu):
    """At 1,500 tokens the wide blocks work in clusters, and y overwrites the quantised x."""
    made = Experts(gpu, dtype, experts=experts, hidden=4096, intermediate=512)
    scales = {"w1_scale": made.w1_scale, "w2_scale": made.w2_scale}
    check_in_turns(gpu, tokens, experts, made.w1, made.w2, **scales, tiling_key=key)


@pytest.mark.parametrize("tokens", [24, 600, 1500])
def test_nor_with_tall_tiles(tokens, gpu):
    made = Experts(gpu, experts=16, hidden=4096, intermediate=512)
    check_in_turns(gpu, tokens, 16, made.w1, made.w2, tiling_key=HOPPER_TALL)


def test_nor_with_transposed_weights(gpu):
    made = Experts(gpu, experts=64, hidden=4096, intermediate=512)
    w1, w2 = (w.mT.contiguous().mT for w in (made.w1, made.w2))
    check_in_turns(gpu, 16, 64, w1, w2, tiling_key=HOPPER_NARROW_TRANSPOSED)


@pytest.mark.parametrize("row", ["bfloat16", "float8_e4m3fn"])
def test_rows_by_expert_are_chained_only_if_each_result_fits_its_row(run, row):
    """The layer lets the results overwrite the rows, of which 8-bit ones are half as long."""
    sizes = ["G=1", "C=4096", "E=8", "D=1024", "N=1024", "I=512", f"Row={row}", f"Weight={row}"]
    sizes += [] if row == "bfloat16" else ["S=8", "N1=8", "D1=8", "D2=8", "I2=4"]
    plan = run("tiling", "fused_experts_by_expert", *sizes, "--platform", "H100", "--json")
    assert plan["tiling"]["schedule"]["chained"] == (row == "bfloat16")
