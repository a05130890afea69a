"""Hopper's keys for packed weights, and fp8 activations."""

import pytest
import torch
from experts_support import packed_experts

from tilemoe import devices, ops
from tilemoe.errors import InvalidArgumentError

NARROW, MEDIUM, WIDE, FP8 = 507, 508, 509, 511


@pytest.fixture
def hopper(device):
    if WIDE not in devices.tiling_keys(device, "fused_experts"):
        pytest.skip("this device is not Hopper")
    return device


def test_every_count_of_rows_has_the_bits_of_the_narrow_key(hopper):
    """Each count ends in another wgmma, and the last two are cut into several row tiles."""
    experts, options = packed_experts(hopper, torch.bfloat16, "int4", 32, 330, 64, 32, "halves")
    experts.ids, experts.weights = experts.ids[:, :1] * 0, experts.weights[:, :1]
    y = experts.run(tiling_key=NARROW, **options)
    experts.check(y)
    for key, counts in (MEDIUM, [*range(7, 80, 8), 170]), (WIDE, [*range(15, 160, 16), 330]):
        for count in counts:
            assert torch.equal(experts.run(slice(count), tiling_key=key, **options), y[:count])


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        (torch.bfloat16, (170, 320, 448, "interleaved")),
        (torch.float16, (9, 352, 288, None)),
        (torch.bfloat16, (20, 512, 416, "halves")),
    ],
    ids=str,
)
def test_fp8_activations_are_within_8_percent_and_the_same_in_any_batch(hopper, dtype, shape):
    experts, options = packed_experts(hopper, dtype, "mxfp4", 0, *shape)
    experts.x *= torch.logspace(-1, 0.3, len(experts.x), device=hopper)[:, None]
    y = experts.run(fp8_activations=True, **options)
    errors = (y - experts.exact()).norm(dim=1) / experts.exact().norm(dim=1)
    assert 0.01 < errors.min() < errors.max() < 0.08
    assert torch.equal(experts.run(slice(-1, None), fp8_activations=True, **options), y[-1:])


def test_fp8_activations_scale_a_row_before_its_bias_in_the_form_by_expert(hopper):
    experts, options = packed_experts(hopper, torch.bfloat16, "mxfp4", 0, 6, 256, 128, "halves")
    biases = {
        "w1_bias": torch.randn(2, 256, device=hopper),
        "w2_bias": torch.randn(2, 256, device=hopper),
    }
    count = torch.tensor([4, 2], dtype=torch.int32, device=hopper)
    arguments = experts.x[None], experts.w1, experts.w2, count
    wide = ops.fused_experts_by_expert(*arguments, **biases, **options).float()
    y = ops.fused_experts_by_expert(*arguments, fp8_activations=True, **biases, **options)
    assert ((y - wide).norm(dim=-1) < 0.06 * wide.norm(dim=-1)).all()


def test_fp8_activations_are_refused_with_other_formats(device):
    experts, options = packed_experts(device, torch.bfloat16, "nvfp4", 0, 2, 64, 32, "halves")
    with pytest.raises(InvalidArgumentError, match="weight_format is nvfp4"):
        experts.run(fp8_activations=True, **options)
