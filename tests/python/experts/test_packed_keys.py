"""The portable keys for packed weights, against the golden's reading of the packed order."""

import itertools

import pytest
import torch
from experts_support import packed_experts

PACKED_NARROW, PACKED_WIDE = 505, 506
FORMATS = [
    *[("mxfp4", 0), ("nvfp4", 0), ("mxfp8", 0), ("int4", 32), ("int4", 128), ("uint4", 32)],
    *[("uint4", 0), ("int8", 64), ("fp8", 0), ("fp8", 32)],
]
# Tokens, hidden and intermediate sizes, and the gate. There are half-empty last records, tiles of
# columns that are not full, and rows that end in each step of the wide tile.
SHAPES = [
    (1, 352, 96, "halves"),
    (50, 96, 160, "interleaved"),
    (150, 128, 96, "halves"),
    (9, 160, 288, None),
    (20, 320, 160, "halves"),
    (110, 96, 128, "interleaved"),
    (3, 576, 32, "interleaved"),
]
CASES = list(
    zip(itertools.product([torch.bfloat16, torch.float16], FORMATS), itertools.cycle(SHAPES))
)


@pytest.mark.parametrize(("kind", "shape"), CASES, ids=str)
def test_rows_are_accurate_and_the_same_under_both_keys_and_in_any_batch(device, kind, shape):
    dtype, packing = kind
    experts, options = packed_experts(device, dtype, *packing, *shape)
    y = experts.run(tiling_key=PACKED_NARROW, **options)
    experts.check(y)
    assert torch.equal(experts.run(tiling_key=PACKED_WIDE, **options), y)
    assert torch.equal(experts.run(slice(-1, None), tiling_key=PACKED_WIDE, **options), y[-1:])


@pytest.mark.parametrize("key", [PACKED_NARROW, PACKED_WIDE])
@pytest.mark.parametrize("packing", [("uint4", 32), ("fp8", 32)], ids=str)
def test_unaligned_views_give_the_same_bits(device, packing, key):
    experts, options = packed_experts(device, torch.bfloat16, *packing, 5, 352, 96, "halves")
    y = experts.run(tiling_key=key, **options)
    for name in "x", "w1", "w2":
        tensor = getattr(experts, name)
        moved = tensor.new_empty(tensor.numel() + 1)[1:].view_as(tensor).copy_(tensor)
        assert torch.equal(experts.run(tiling_key=key, **options, **{name: moved}), y), name


@pytest.mark.parametrize("key", [PACKED_NARROW, PACKED_WIDE])
def test_what_follows_a_row_of_x_does_not_meet_a_half_empty_record(device, key):
    experts, options = packed_experts(device, torch.float16, "int4", 32, 4, 96, 32, "halves")
    padded = torch.nn.functional.pad(experts.x, (0, 32), value=torch.nan)
    experts.check(experts.run(x=padded[:, :96], tiling_key=key, **options))
