"""pack_weights and its inverse at their extremes, and what the expert ops refuse of packed weights.

tests/st has the order's bytes.
"""

import pytest
import torch

import tilemoe
from tilemoe import ops

FP8 = torch.float8_e4m3fn
FORMS = [
    ("mxfp4", 32),
    ("nvfp4", 16),
    ("int4", 0),
    ("int4", 32),
    ("uint4", 128),
    ("int8", 64),
    ("fp8", 0),
    ("mxfp8", 32),
]
forms = pytest.mark.parametrize(("name", "group"), FORMS)


def checkpoint(name, group, shape=(2, 32, 160), device="cpu"):
    """pack_weights' arguments, with every finite code and scales of every finite exponent."""
    seeded = torch.Generator().manual_seed(0)

    def drawn(limit, columns):
        return torch.randint(limit, (*shape[:2], columns), generator=seeded, dtype=torch.uint8)

    def finite_fp8(columns):
        return (drawn(127, columns) + 128 * drawn(2, columns)).view(FP8)

    k, groups = shape[2], -(-shape[2] // (group or shape[2]))
    if name.endswith("4"):
        codes = drawn(256, k // 2)
    else:
        codes = drawn(256, k).view(torch.int8) if name == "int8" else finite_fp8(k)
    if name.startswith("mx"):
        scales = drawn(255, groups)
    elif name == "nvfp4":
        scales = finite_fp8(groups)
    else:
        exponents = drawn(220, 1).int() - 135 + drawn(20, groups)
        scales = torch.ldexp(drawn(256, groups).double() - 128, exponents).bfloat16()
    tensors = {"codes": codes, "scales": scales}
    tensors |= {"zero_points": drawn(16, groups)} if name == "uint4" else {}
    tensors = {key: tensor.to(device) for key, tensor in tensors.items()}
    return tensors | {"weight_format": name, "group_size": group}


def round_trip(given):
    return ops.unpack_weights(
        ops.pack_weights(**given), given["weight_format"], given["group_size"]
    )


def value(scales):
    if scales.dtype != torch.uint8:
        return scales.double()
    return (2 ** (scales.cpu().double() - 127)).to(scales.device)  # A GPU's pow is not exact.


@forms
def test_a_checkpoint_comes_back_as_it_was(name, group, device):
    given = checkpoint(name, group, device=device)
    codes, scales, zero_points, row_scale = round_trip(given)
    assert torch.equal(codes.view(torch.uint8), given["codes"].view(torch.uint8))
    assert torch.equal(value(scales), value(given["scales"]))
    assert (
        zero_points is None if name != "uint4" else torch.equal(zero_points, given["zero_points"])
    )
    assert (row_scale == 1).all()


@forms
def test_a_row_scale_comes_back_in_the_product(name, group, device):
    """With one below 1, a row's least E8M0 cannot take all of the factor's exponent."""
    given = checkpoint(name, group, device=device)
    factors = torch.tensor([0.75, -0.5, 0, 1], device=device).repeat(2, 8)
    _, scales, _, row_scale = round_trip(given | {"row_scale": factors})
    expected = value(given["scales"]) * factors[..., None]
    assert torch.equal(value(scales) * row_scale[..., None], expected)


@pytest.mark.parametrize(
    ("name", "group", "tensor", "spoiler"),
    [
        ("mxfp4", 32, "scales", 255),
        ("nvfp4", 16, "scales", torch.nan),
        ("int4", 0, "scales", torch.inf),
        ("int4", 32, "scales", -torch.inf),
        ("int8", 64, "scales", torch.nan),
        ("uint4", 128, "zero_points", 16),
        ("fp8", 0, "codes", torch.nan),
        ("mxfp8", 32, "codes", -torch.nan),
    ],
)
def test_a_value_that_is_no_number_spoils_its_row_alone(name, group, tensor, spoiler, device):
    given = checkpoint(name, group, device=device)
    given[tensor][1, 6, -1] = spoiler
    _, scales, _, row_scale = round_trip(given)
    spoiled = (value(scales) * row_scale[..., None]).isnan()
    assert spoiled[1, 6].all()
    assert spoiled.any(2).nonzero().tolist() == [[1, 6]]


def test_rows_of_another_format_with_the_same_size_are_nan(device):
    packed = ops.pack_weights(**checkpoint("int4", 64, (2, 32, 128), device=device))
    assert ops.unpack_weights(packed, "int4", 128).row_scale.isnan().all()  # As of 96 columns.


def test_experts_may_be_packed_one_at_a_time_into_their_places(device):
    given = checkpoint("uint4", 32, device=device)
    whole = ops.pack_weights(**given)
    stack = torch.full_like(whole, 7)
    for e in range(2):
        part = {key: v[e : e + 1] if torch.is_tensor(v) else v for key, v in given.items()}
        ops.pack_weights(**part, out=stack[e : e + 1])
    assert torch.equal(stack, whole)


@pytest.mark.parametrize(
    ("form", "change", "message"),
    [
        (("mxfp4", 32), {"group_size": 64}, "group_size is 64, but mxfp4 has a scale for each 32"),
        (("int4", 32), {"group_size": 48}, "group_size is 48, but must be 0, 32, or a multiple"),
        (("int4", 32), {"group_size": -64}, "group_size is -64"),
        (("int4", 32), {"group_size": 64}, "scales has 5 columns, but 160 .* need 3"),
        (("int4", 32), {"scales": None}, "int4 in groups of 32 needs scales"),
        (("int4", 32), {"weight_format": "mxfp4"}, "scales is bfloat16, but mxfp4 has uint8"),
        (("mxfp4", 32), {"weight_format": "int4"}, "scales is uint8, but int4 has bfloat16"),
        (("int8", 64), {"weight_format": "fp8"}, "codes is int8, but fp8 has float8_e4m3fn"),
        (("int4", 32), {"weight_format": "uint4"}, "zero_points goes with uint4"),
        (("uint4", 32), {"weight_format": "int4"}, "zero_points goes with uint4"),
        (("uint4", 32), {"zero_points": torch.ones(2, 32, 1).byte()}, "has 1 columns, .* need 5"),
        (("int4", 0, (1, 48, 64)), {}, "an expert has 48 rows"),
        (("int4", 0, (1, 32, 80)), {}, "a row has 80 columns"),
    ],
)
def test_bad_arguments_of_pack_weights_are_named(form, change, message):
    with pytest.raises(tilemoe.InvalidArgumentError, match=message):
        ops.pack_weights(**checkpoint(*form) | change)


def test_a_checkpoints_own_order_cannot_be_unpacked():
    with pytest.raises(tilemoe.InvalidArgumentError, match=r"80 bytes a row, which pack_weights"):
        ops.unpack_weights(checkpoint("mxfp4", 32)["codes"], "mxfp4")


W1, W2 = (checkpoint("mxfp4", 32, shape) for shape in [(2, 128, 96), (2, 96, 64)])
INT8 = {"w1": torch.ones(2, 128, 96).char(), "w2": torch.ones(2, 96, 64).char()}
PLAIN = {name: weights.bfloat16() for name, weights in INT8.items()} | {"weight_format": "plain"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"w1": W1["codes"]}, "w1 has 48 bytes a row, but pack_weights gives 76 for 96 columns"),
        ({"w2": W2["codes"]}, "w2 has 32 bytes a row, which pack_weights never gives for mxfp4"),
        (INT8 | {"weight_format": "int8"}, "the weights are int8: .* pack_weights"),
        ({"weight_format": "plain"}, "is plain, but the weights are uint8: .* pack_weights"),
        ({"weight_format": "nvfp4"}, "w1 has 76 bytes a row, but pack_weights gives 80"),
        ({"group_size": 128}, "group_size is 128, but mxfp4 has a scale for each 32 columns"),
        (PLAIN | {"group_size": 32}, "group_size is 32, but the weights are plain"),
        (PLAIN | {"x": torch.ones(3, 64).bfloat16()}, "w1 has 96 columns, but x has 64"),
        ({"x": torch.ones(3, 80).bfloat16()}, "the hidden size is 80, but packed weights need"),
        ({"x": torch.ones(3, 96).to(FP8)}, "x is float8_e4m3fn, but mxfp4 weights need bfloat16"),
        ({"w1_scale": torch.ones(2, 1, 1)}, "there can be no w1_scale"),
        ({"w2_scale": torch.ones(2, 1, 1)}, "there can be no w2_scale"),
        ({"shuffled": True}, "packed mxfp4, and so cannot be shuffled"),
        ({"w1": torch.ones(2, 96, 76).byte()}, "w1 has 96 rows an expert, but w2 has 64 columns"),
        ({"tiling_key": 500}, "tiling key 500 does not fit"),
    ],
)
def test_bad_arguments_of_the_experts_are_named(change, message):
    arguments = {
        "x": torch.ones(3, 96).bfloat16(),
        "w1": ops.pack_weights(**W1),
        "w2": ops.pack_weights(**W2),
        "topk_ids": torch.ones(3, 1).int(),
        "topk_weights": torch.ones(3, 1),
        "weight_format": "mxfp4",
    }
    with pytest.raises(tilemoe.InvalidArgumentError, match=message):
        ops.fused_experts(**arguments | change)
