"""Hopper's tiles of any height give the bits of its tiles of 128 rows."""

import pytest
import torch
from experts_support import Experts, off_by_one

from tilemoe import InvalidArgumentError, devices

HOPPER_WIDE, HOPPER_TALL = 504, 513


@pytest.fixture(autouse=True)
def _on_hopper(device):
    if HOPPER_TALL not in devices.tiling_keys(device, "fused_experts"):
        pytest.skip("this device is not Hopper")


def with_counts(device, counts, **sizes):
    experts = Experts(device, tokens=sum(counts), topk=1, experts=len(counts), **sizes)
    experts.ids[:, 0] = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    return experts


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_height(device, dtype):
    experts = with_counts(device, range(7, 161, 8), dtype=dtype, hidden=64, intermediate=32)
    y = experts.run(tiling_key=HOPPER_TALL)
    experts.check_closely(y)
    assert torch.equal(y, experts.run(tiling_key=HOPPER_WIDE))


@pytest.mark.parametrize(
    ("counts", "hidden", "intermediate"),
    [([481, 1], 1024, 288), ([321, 0, 3, 160], 416, 96)],
    ids=["clusters", "blocks alone"],
)
def test_the_tiles_cover_every_row_and_column(device, counts, hidden, intermediate, monkeypatch):
    monkeypatch.setenv("TILEMOE_TWIN_SEED", str(hidden))
    experts = with_counts(device, counts, hidden=hidden, intermediate=intermediate)
    experts.check_closely(experts.run(tiling_key=HOPPER_TALL))


@pytest.mark.parametrize("gate", ["halves", "interleaved", "none"])
@pytest.mark.parametrize("place", [torch.clone, off_by_one], ids=["aligned", "unaligned"])
def test_each_bias_meets_its_row(device, gate, place):
    experts = Experts(
        device, tokens=9, experts=2, hidden=160, intermediate=160, gated=gate != "none"
    )
    options = {
        "w1": place(experts.w1),
        "w2": place(experts.w2),
        "w1_bias": torch.randn(experts.w1.shape[:2], device=device),
        "w2_bias": torch.randn(experts.w2.shape[:2], device=device),
        "interleaved": gate == "interleaved",
        "activation": "gelu",
        "weight_first": True,
    }
    expected = experts.run(tiling_key=HOPPER_WIDE, **options)
    assert expected.count_nonzero() > 0
    assert torch.equal(experts.run(tiling_key=HOPPER_TALL, **options), expected)


@pytest.mark.parametrize(
    ("activation", "gate"),
    [("silu", "halves"), ("clamped_swiglu", "interleaved"), ("relu2", "none"), ("relu2", "halves")],
)
def test_each_unrolled_epilogue_and_one_that_is_not(device, activation, gate):
    experts = with_counts(device, [150, 20], hidden=64, intermediate=32, gated=gate != "none")
    options = {"activation": activation, "interleaved": gate == "interleaved"}
    options |= {"limit": 0.5} if activation == "clamped_swiglu" else {}
    expected = experts.run(tiling_key=HOPPER_WIDE, **options)
    assert expected.count_nonzero() > 0
    assert torch.equal(experts.run(tiling_key=HOPPER_TALL, **options), expected)


def test_sizes_that_split_a_warps_rows_are_refused(device):
    with pytest.raises(InvalidArgumentError, match="513"):
        Experts(device, intermediate=48).run(tiling_key=HOPPER_TALL)
