"""Hopper's keys for packed weights."""

import pytest
import torch
from experts_support import packed_experts

from tilemoe import devices

NARROW, MEDIUM, WIDE, SHORT, THIN = 507, 508, 509, 511, 512


@pytest.fixture
def hopper(device):
    if WIDE not in devices.tiling_keys(device, "fused_experts"):
        pytest.skip("this device is not Hopper")
    return device


def test_every_count_of_rows_has_the_bits_of_the_narrow_key(hopper):
    """Each count ends in another wgmma, and each key's last is cut into several row tiles."""
    experts, options = packed_experts(hopper, torch.bfloat16, "int4", 32, 330, 64, 32, "halves")
    experts.ids, experts.weights = experts.ids[:, :1] * 0, experts.weights[:, :1]
    y = experts.run(tiling_key=NARROW, **options)
    experts.check(y)
    for key, counts in {
        THIN: [7, 20],
        SHORT: [*range(7, 32, 8), 70],
        MEDIUM: [*range(7, 80, 8), 170],
        WIDE: [*range(7, 160, 8), 330],
    }.items():
        for count in counts:
            assert torch.equal(experts.run(slice(count), tiling_key=key, **options), y[:count])


@pytest.mark.parametrize(
    ("activation", "gate"), [("clamped_swiglu", "interleaved"), ("relu2", None), ("gelu", "halves")]
)
def test_so_has_each_epilogue(hopper, activation, gate):
    experts, options = packed_experts(hopper, torch.bfloat16, "mxfp4", 0, 100, 96, 32, gate)
    options |= {"activation": activation, "w2_bias": torch.randn(2, 96, device=hopper)}
    y = experts.run(tiling_key=NARROW, **options)
    assert y.count_nonzero() > 0
    for key in THIN, SHORT, MEDIUM, WIDE:
        assert torch.equal(experts.run(tiling_key=key, **options), y)


@pytest.mark.parametrize("key", [NARROW, THIN])
@pytest.mark.parametrize("tokens", [2, 16])
def test_a_few_tokens_have_their_bits_without_a_sort(hopper, key, tokens):
    experts, options = packed_experts(hopper, torch.bfloat16, "int4", 32, 20, 64, 32, "halves")
    experts.ids[1, 0] = -1
    y = experts.run(tiling_key=key, **options)
    experts.check(y)
    assert torch.equal(experts.run(slice(tokens), tiling_key=key, **options), y[:tokens])
