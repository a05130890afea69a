"""On packed weights the second GEMM may start before the first ends. Only a GPU overlaps them."""

import pytest
import torch

from tilemoe import devices, ops
from tilemoe.definitions import DEFINITIONS

NAMES = {f"hopper_packed_{width}" for width in ("narrow", "thin", "short", "medium", "wide")}
KEYS = [key["key"] for key in DEFINITIONS["fused_experts"].keys if key["name"] in NAMES]


@pytest.mark.parametrize("max_cores", [0, 20])
@pytest.mark.parametrize("tokens", [2, 24, 700])
@pytest.mark.parametrize("key", KEYS)
def test_a_call_never_reads_the_rows_that_the_last_one_left(key, tokens, max_cores, gpu):
    """Two inputs take turns in one workspace, so a stale row of h is a wrong one."""
    if key not in devices.tiling_keys(gpu, "fused_experts"):
        pytest.skip("this device is not Hopper")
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
        inputs = torch.randn(2, tokens, 4096).bfloat16()
        routes = torch.rand(tokens, 16).topk(4).indices, torch.rand(tokens, 4)
    options = {"weight_format": "mxfp4", "max_cores": max_cores, "tiling_key": key}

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
