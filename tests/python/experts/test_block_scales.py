"""fp8 whose scale blocks are small, or do not divide its sizes, as in tensor-parallel shards."""

import pytest
import torch
from experts_support import FP8, Experts

import tilemoe
from tilemoe import devices, ops

NARROW, MEDIUM, HOPPER_NARROW, HOPPER_WIDE = 500, 501, 503, 504


def by_blocks(experts, rows, columns, block):
    """Values, scales and their product. Scales differ in sign too, so no wrong one can hide."""
    count, device = experts.experts, experts.device
    values = torch.randn(count, rows, columns, device=device).to(experts.dtype)
    grid = count, -(-rows // block[0]), -(-columns // block[1])
    scales = 2 ** torch.rand(grid, device=device) * torch.randn(grid, device=device).sign() / 20
    spread = scales.repeat_interleave(block[0], 1).repeat_interleave(block[1], 2)
    return values, scales, values.double() * spread[:, :rows, :columns]


def shard(device, width, block1, block2, dtype=FP8, interleaved=False, hidden=160, tokens=20):
    experts = Experts(device, torch.bfloat16, tokens=tokens, hidden=hidden, intermediate=width)
    experts.dtype = dtype
    if interleaved:
        experts.w1, experts.w1_scale, real = by_blocks(experts, 2 * width, hidden, block1)
        experts.real1 = torch.cat([real[:, 0::2], real[:, 1::2]], 1)
    else:
        gate, up = (by_blocks(experts, width, hidden, block1) for _ in range(2))
        halves = (torch.cat(pair, 1) for pair in zip(gate, up, strict=True))
        experts.w1, experts.w1_scale, experts.real1 = halves
    experts.w2, experts.w2_scale, experts.real2 = by_blocks(experts, hidden, width, block2)

    # A read past the end of an expert's scales would find these.
    experts.ids[experts.ids == 1] = 0
    experts.w1_scale[1] = experts.w2_scale[1] = torch.nan
    return experts


@pytest.mark.parametrize(
    ("width", "block1", "block2", "options"),
    [
        (192, (64, 64), (64, 64), {}),
        (192, (64, 128), (128, 64), {"dtype": torch.float8_e4m3fnuz}),
        (96, (32, 32), (32, 32), {}),
        (96, (32, 128), (128, 32), {"interleaved": True}),
        (77, (32, 64), (64, 32), {"hidden": 301, "dtype": torch.float8_e4m3fnuz}),
        (64, (32, 32), (32, 32), {"hidden": 800, "interleaved": True}),
    ],
)
def test_blocks_of_64_and_32(device, width, block1, block2, options):
    experts = shard(device, width, block1, block2, **options)
    interleaved = options.get("interleaved", False)
    y = experts.run(interleaved=interleaved)
    experts.check_closely(y)
    for key in NARROW, MEDIUM:
        assert torch.equal(experts.run(interleaved=interleaved, tiling_key=key), y)
    assert torch.equal(experts.run(slice(3, 4), interleaved=interleaved), y[3:4])


@pytest.mark.parametrize("tokens", [1, 20])
@pytest.mark.parametrize("width", [192, 96])
def test_gates_and_ups_each_end_in_a_short_block_of_128(device, width, tokens):
    experts = shard(device, width, (128, 128), (128, 128), tokens=tokens)
    keys = {NARROW, MEDIUM, HOPPER_NARROW, HOPPER_WIDE}
    for key in keys.intersection(devices.tiling_keys(device, "fused_experts")):
        experts.check_closely(experts.run(tiling_key=key))


def test_a_block_across_gates_and_ups_is_refused(device):
    experts = shard(device, 192, (128, 128), (128, 128))
    with pytest.raises(tilemoe.InvalidArgumentError, match=r"is \[3, 3, 2\], .* or \[4, 2\]"):
        experts.run(w1_scale=experts.w1_scale[:, :3].contiguous())


def test_small_blocks_of_int8_are_refused(device):
    experts = shard(device, 192, (64, 64), (64, 64), dtype=torch.int8)
    with pytest.raises(tilemoe.InvalidArgumentError, match="int8 weights need blocks of 128"):
        experts.run()


@pytest.mark.parametrize("key", [HOPPER_NARROW, HOPPER_WIDE])
def test_fmoe_has_the_bits_of_fused_experts_under_hoppers_keys(device, key):
    if key not in devices.tiling_keys(device, "fused_experts"):
        pytest.skip("this device is not Hopper")
    experts = shard(device, 256, (128, 128), (128, 128), tokens=9)
    experts.ids[:] = torch.tensor([0, 2])
    x, scales = ops.quantize(experts.x, granularity="per_1x128")
    *lists, _ = ops.moe_sorting(
        experts.ids, experts.weights, num_experts=3, model_dim=160, moebuf_dtype=torch.bfloat16
    )
    all_scales = scales.T.contiguous(), experts.w1_scale, experts.w2_scale
    y = ops.fmoe_fp8_blockscale_g1u1(
        x, experts.w1, experts.w2, *lists, *all_scales, topk=2, tiling_key=key
    )
    experts.check(y)
    assert torch.equal(y, experts.run(x=x, x_scale=scales, tiling_key=key))
