"""Worked examples of each layout, byte by byte, and rounding to the nearest."""

import pytest
import torch
from makers import E2M1, FP8

import tilemoe
from tilemoe.quantization import Packing, Quantized, layouts, round_to_nearest

FLOATS = [0.125, -0.25, 1.5, -0.75, 0, 0.375, -1.5, 0.5]
INTEGERS = [-4, -0.5, 0, 0.5, 1, 1.5, 2, 3.5]
HALF = torch.full((8, 1), 0.5)
PACKINGS = [
    *map(Packing, ("mxfp4", "nvfp4", "mxfp8", "int4", "uint4", "int8", "fp8")),
    *map(Packing, ("int4", "uint4", "int8", "fp8"), (32, 64, 128, 64)),
]


def raw(text, dtype=torch.uint8):
    return torch.tensor([list(bytes.fromhex(text))], dtype=torch.uint8).view(dtype)


def word(value, *shape):
    return torch.full(shape, value).int()


def test_four_bit_floats():
    codes = raw("A1 D7 30 4F" * 4)
    for stored in codes, codes.view(torch.int8), codes.view(1, 1, 16):
        assert layouts.mxfp4(stored, raw("7D")).widened().tolist() == [FLOATS * 4]
    for whole, divides in (torch.tensor(0.125), False), (torch.tensor([8.0]), True):
        matrix = layouts.nvfp4(codes, raw("40 40", FP8), whole, divides=divides)
        assert matrix.widened().tolist() == [FLOATS * 4]


def test_a_stack_keeps_the_global_scales_of_each_gate_and_up():
    codes, scales = raw("22" * 8).expand(2, 4, 8), raw("38", FP8).expand(2, 4, 1)
    stack = layouts.nvfp4(codes, scales, torch.tensor([[1.0, 2], [3, 4]]), divides=False)
    assert stack.widened()[..., 0].tolist() == [[1, 1, 2, 2], [3, 3, 4, 4]]


def test_four_bit_integers_along_a_row():
    zeros = layouts.gptq_zero_points(word(0x77777777, 1, 1))
    assert torch.equal(zeros, layouts.gptq_zero_points(word(0x88888888, 1, 1), v2=True))
    for matrix in (
        layouts.pack_quantized(word(0xFCBA9870, 8, 1), HALF, None, 0),
        layouts.gptq(word(0xFCBA9870, 1, 8), HALF.T, zeros, 0),
        layouts.w4afp8(raw("F8 10 32 74", torch.int8).expand(8, 4), HALF, 0),
        layouts.quark(word(0x731F4208, 8, 1), HALF[:, 0], None, 0, signed=True),
    ):
        assert matrix.widened().tolist() == [INTEGERS] * 8
    shifted = layouts.pack_quantized(word(0xFCBA9870, 8, 1), HALF, word(0x88888858, 1, 1), 0)
    assert (shifted.widened() - torch.tensor(INTEGERS))[:, 0].tolist() == [0, 1.5, *[0] * 6]


def test_four_bit_integers_down_a_column():
    for matrix in (
        layouts.awq(word(0xFB97CA80, 2, 1), HALF.T, word(0x88888888, 1, 1), 0),
        layouts.quark(word(0x731F4208, 2, 1), HALF.T, None, 0, signed=True),
    ):
        assert matrix.widened().T.tolist() == [INTEGERS] * 2


@pytest.mark.parametrize("packing", PACKINGS, ids=str)
def test_no_code_is_nearer_than_the_one_chosen(packing):
    torch.manual_seed(0)
    weights = torch.randn(2, 6, 160) * 4.0 ** torch.arange(-12, 12, 4)[:, None]
    weights[1, 1], weights[1, 2] = 0, weights[1, 2].abs()
    matrix = round_to_nearest(weights, packing)
    errors = (matrix.widened() - weights).abs()
    for code in range(2**packing.bits):
        filled = torch.full_like(
            matrix.codes, code * 17 % 256 if packing.bits == 4 else code, dtype=torch.uint8
        )
        other = matrix._replace(codes=filled.view(matrix.codes.dtype)).widened()
        assert not ((other - weights).abs() < errors - 1e-6 * weights.abs()).any()
    share = 0.16 if packing.bits == 4 else 0.035
    assert (errors.norm(dim=2) <= share * weights.norm(dim=2)).all()


def test_e2m1_ties_go_to_the_even_code():
    ties = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    weights = torch.cat([ties, -ties, E2M1])[None]
    even = torch.tensor([6, 0, 1, 1, 2, 2, 4, 4])
    rounded = round_to_nearest(weights, Packing("mxfp4")).widened()
    assert torch.equal(rounded[0], torch.cat([even, -even, E2M1]))


@pytest.mark.parametrize("packing", PACKINGS, ids=str)
def test_a_weight_that_is_not_finite_does_not_become_a_number(packing):
    weights = torch.ones(3, 32)
    weights[0, 0], weights[1, 0] = torch.nan, torch.inf
    rounded = round_to_nearest(weights, packing).widened()
    assert rounded[:, 0].isfinite().tolist() == [False, False, True]


def test_one_group_may_be_minus_one():
    assert layouts.gptq(word(0, 1, 8), HALF.T, None, -1).packing == Packing("int4", 0)


def test_weights_are_rounded_once_when_widened_to_16_bits():
    matrix = round_to_nearest(torch.linspace(-1e-3, 1e-3, 64)[None], Packing("fp8", 32))
    assert torch.equal(matrix.widened(torch.float16), matrix.widened().half())


def test_mistakes():
    words, zeros, codes = word(0, 8, 8), word(0, 1, 8), raw("00" * 16)
    scales, int4 = torch.ones(2, 8), Packing("int4")
    for mistake, message in [
        (lambda: layouts.gptq(words, scales, None, 32, 3), "bits is 3"),
        (lambda: layouts.gptq(words.long(), scales, None, 32), "qweight is torch.int64"),
        (lambda: layouts.gptq(words, scales, zeros, 32), "zero_points is torch.int32"),
        (lambda: layouts.gptq(words, scales, words.byte(), 32, 8), "holds 0, but in 8 bits"),
        (lambda: layouts.gptq(words, scales, None, None), "group_size is None"),
        (lambda: layouts.gptq(words, scales, None, 64).widened(), r"\[8, 2\], .* need \[8, 1\]"),
        (lambda: layouts.pack_quantized(words, HALF, zeros, 0, 8), "cannot have zero_words"),
        (lambda: layouts.pack_quantized(words.float(), HALF, None, 0), "words is torch.float32"),
        (lambda: layouts.awq(words, zeros, scales, 0), "qzeros is torch.float32"),
        (lambda: layouts.w4afp8(words, HALF, 0), "codes is torch.int32"),
        (lambda: layouts.quark(words.byte(), HALF, None, 0, signed=True), "words is torch.uint8"),
        (lambda: layouts.mxfp4(codes, raw("38", FP8)), "scales is torch.float8_e4m3fn"),
        (lambda: layouts.nvfp4(codes, raw("38 38", FP8), 2.0, divides=True), "of type float"),
        (lambda: layouts.nvfp4(codes, raw("38 38", FP8), HALF, divides=True), r"is \[8, 1\], but"),
        (lambda: round_to_nearest(codes, int4), r"weights is torch.uint8 \[1, 16\]"),
        (lambda: round_to_nearest(scales.to(FP8), int4), "weights is torch.float8_e4m3fn"),
        (lambda: round_to_nearest(scales, "int4"), "packing is 'int4'"),
        (lambda: round_to_nearest(scales, Packing("int4", None)), "group_size=None"),
        (lambda: Quantized.unpacked(codes, "int4"), "packing is 'int4'"),
    ]:
        with pytest.raises(tilemoe.InvalidArgumentError, match=message):
            mistake()


def test_an_unknown_format_is_refused():
    with pytest.raises(tilemoe.InvalidArgumentError, match="is 'nf4', but must be one of mxfp4"):
        round_to_nearest(torch.ones(1, 32), Packing("nf4"))
