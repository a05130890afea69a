"""Weights that are stored as [experts, columns, rows] are read where they are."""

import pytest
import torch
from experts_support import Experts

from tilemoe import devices, ops


def transposed(weight, offset=0):
    """The same values. The memory around them is NaN."""
    memory = weight.new_full((weight.numel() + 64,), torch.nan)[32 + offset :]
    return memory[: weight.numel()].view(weight.mT.shape).mT.copy_(weight)


@pytest.mark.parametrize("key", [500, 501, 502])
@pytest.mark.parametrize("gate", ["halves", "interleaved", "none"])
@pytest.mark.parametrize(
    ("tokens", "hidden", "intermediate", "offset"),
    [(1, 264, 40, 0), (9, 64, 132, 0), (9, 72, 16, 1), (3, 13, 5, 0)],
)
def test_the_bits_are_those_of_contiguous_weights(
    device, key, gate, tokens, hidden, intermediate, offset
):
    made = Experts(device, tokens=tokens, experts=2, hidden=hidden, intermediate=intermediate)
    w1 = made.w1[:, :intermediate].contiguous() if gate == "none" else made.w1

    def run(w1, w2):
        options = {"interleaved": gate == "interleaved", "tiling_key": key}
        return ops.fused_experts(made.x, w1, w2, made.ids, made.weights, **options)

    expected = run(w1, made.w2)
    assert expected.abs().sum() > 0
    assert torch.equal(run(transposed(w1, offset), transposed(made.w2, offset)), expected)


@pytest.mark.parametrize(
    ("key", "gate"),
    [(503, "interleaved"), (503, "none")]
    + [(key, gate) for key in (504, 510) for gate in ("halves", "interleaved", "none")],
)
@pytest.mark.parametrize(
    ("tokens", "intermediate", "offset"), [(1, 192, 0), (9, 64, 1), (130, 64, 0)]
)
def test_so_are_they_under_hoppers_keys(device, key, gate, tokens, intermediate, offset):
    if key not in devices.tiling_keys(device, "fused_experts"):
        pytest.skip("this device is not Hopper")
    sizes = {"tokens": tokens, "hidden": 128, "intermediate": intermediate}
    made = Experts(device, experts=2, gated=gate != "none", **sizes)
    bias = torch.randn(made.w1.shape[:2], device=device)
    options = {"interleaved": gate == "interleaved", "w1_bias": bias}
    expected = made.run(tiling_key=503, **options)
    assert expected.abs().sum() > 0
    w1, w2 = transposed(made.w1, offset), transposed(made.w2, offset)
    assert torch.equal(made.run(w1=w1, w2=w2, tiling_key=key, **options), expected)
    if tokens == 9:
        assert torch.equal(made.run(w2=w2, tiling_key=key, **options), expected)


def test_either_weight_may_be_transposed_and_neither_is_copied(device):
    made = Experts(device, tokens=4, experts=2, hidden=32, intermediate=16)
    pairs = (transposed(made.w1), made.w2), (made.w1, transposed(made.w2))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        results = [ops.fused_experts(made.x, *pair, made.ids, made.weights) for pair in pairs]
    names = {event.name for event in profile.events()}
    assert "tilemoe::fused_experts" in names
    assert "aten::copy_" not in names
    assert torch.equal(*results)
    made.check(results[0])
