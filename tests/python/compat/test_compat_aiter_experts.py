"""AITER's expert functions, called as its users call them."""

import functools

import pytest
import torch
from experts_support import FP8, Experts
from torch.nn.functional import gelu, silu

import tilemoe
from tilemoe import ops
from tilemoe.compat import aiter
from tilemoe.compat.aiter import ActivationType, QuantType, shuffle_weight

BY_ROW = (1, 1 << 20)
CPU = torch.device("cpu")


def lists_of(e, block_size=32):
    """moe_sorting's four lists and its buffer, which is left full of NaN."""
    *lists, out = aiter.moe_sorting(e.ids, e.weights, e.experts, e.hidden, e.x.dtype, block_size)
    return lists, out.fill_(torch.nan)


def call(function, e, rows, *rest, **named):
    lists, out = lists_of(e)
    weights = shuffle_weight(e.w1), shuffle_weight(e.w2)
    assert function(out, rows, *weights, *lists, e.topk, *rest, **named) is None
    return out


def smoothing(e, columns):
    return torch.rand(e.experts, columns, device=e.device) + 0.5


@pytest.mark.parametrize(("dtype", "per_word"), [(torch.int16, 8), (torch.int8, 16)])
def test_shuffle_weight_follows_the_formula(dtype, per_word):
    w = torch.randint(100, (2, 32, 64), dtype=dtype)
    n, c = torch.meshgrid(torch.arange(32), torch.arange(64), indexing="ij")
    at = ((n // 16 * (64 // per_word) + c // per_word) * 16 + n % 16) * per_word + c % per_word
    assert torch.equal(shuffle_weight(w).flatten(1)[:, at], w)


def test_fmoe_is_gelu_unless_told(device):
    e = Experts(device, torch.float16, gated=False)
    e.check(call(aiter.fmoe, e, e.x), e.exact(gelu))
    e.check(call(aiter.fmoe, e, e.x, activation=ActivationType.Silu), e.exact(silu))


def test_lists_too_long_for_one_block_to_read(device):
    e = Experts(device, torch.float16, tokens=520, topk=8, hidden=16, intermediate=8, gated=False)
    e.ids[::2] = -1
    lists, _ = lists_of(e)
    e.check(ops.fmoe(e.x, e.w1, e.w2, *lists, e.topk, tiling_key=500), e.exact(gelu))


@pytest.mark.parametrize(
    ("function", "a16", "gated"),
    [
        (aiter.fmoe_int8_g1u0, aiter.fmoe_int8_g1u0_a16, False),
        (aiter.fmoe_g1u1, aiter.fmoe_g1u1_a16, True),
    ],
)
def test_smoothed_routes_quantised_by_the_caller_or_inside(device, function, a16, gated):
    e = Experts(device, torch.int8, BY_ROW, gated=gated)
    first, second = smoothing(e, e.hidden), smoothing(e, e.intermediate)
    rows, scale = ops.quantize(e.x, None, first, e.ids, torch.int8)
    rows, scale = rows.view(2, 20, -1), scale.view(2, 20, 1)
    y = call(function, e, rows, scale, e.w1_scale, e.w2_scale, second[:, None], ActivationType.Gelu)
    e.check(y, e.exact(gelu, smooth1=first, smooth2=second))
    inside = call(a16, e, e.x, e.w1_scale.mT, e.w2_scale, first, second, ActivationType.Gelu)
    assert torch.equal(inside, y)


@pytest.mark.parametrize("function", [aiter.fmoe_g1u1, aiter.fmoe_g1u1_tkw1])
def test_fp8_by_token(device, function):
    e = Experts(device, torch.float8_e4m3fnuz, BY_ROW)
    rows, scale = ops.quantize(e.x, dtype=e.dtype)
    y = call(function, e, rows, input_scale=scale, fc1_scale=e.w1_scale, fc2_scale=e.w2_scale)
    e.check(y, e.exact(weight_first=function is aiter.fmoe_g1u1_tkw1))


def test_block_scales_flattened_by_expert(device):
    e = Experts(device, FP8)
    rows, scale = ops.quantize(e.x, granularity="per_1x128")
    scales = scale.T.contiguous(), e.w1_scale.flatten(1), e.w2_scale.flatten(1)
    assert torch.equal(call(aiter.fmoe_fp8_blockscale_g1u1, e, rows, *scales), e.run())


@pytest.mark.parametrize("ksplit", [0, 1])
@pytest.mark.parametrize("quant_type", [QuantType.per_Token, QuantType.per_128x128])
def test_stage1_and_its_three_buffers(device, quant_type, ksplit):
    blocks = quant_type == QuantType.per_128x128
    e = Experts(device, FP8, (128, 128) if blocks else BY_ROW)
    (names, _, owners, length), _ = lists_of(e, 48)
    rows, scale = ops.quantize(e.x, granularity="per_1x128" if blocks else "per_token")
    out = torch.zeros(21 if blocks else 20, 2, 128, device=device).to(FP8 if blocks else e.x.dtype)
    if ksplit:
        out = torch.zeros(20, 2, 256, device=device).view(torch.bfloat16)
    aiter.moe_stage1_g1u1(
        rows, shuffle_weight(e.w1), e.w2, names, owners, length, out, 128, "", 48, ksplit,
        ActivationType.Silu, quant_type, scale.T, e.w1_scale, None,
    )  # fmt: skip
    z = torch.einsum("tknd,td->tkn", e.real1[e.ids.long()], e.x.double())
    if ksplit:
        e.check(out.view(torch.float32), z)
        return
    if blocks:
        out = out[:20].float() * out[20].flatten().view(torch.float32)[:40].view(20, 2, 1)
    e.check(out, silu(z[..., :128]) * z[..., 128:])


@pytest.mark.parametrize("ksplit", [0, 1])
@pytest.mark.parametrize("tokens", [1, 20])
def test_stage1_leaves_the_rows_of_unlisted_routes_alone(device, tokens, ksplit):
    e = Experts(device, FP8, tokens=tokens)
    e.ids[:, 1] = -1
    (names, _, owners, length), _ = lists_of(e)
    rows, scale = ops.quantize(e.x, granularity="per_1x128")
    shape = (tokens, 2, 256 * 4) if ksplit else (tokens + 1, 2, 128)
    out = torch.full(shape, 7, dtype=torch.uint8, device=device)
    aiter.moe_stage1_g1u1(
        rows, shuffle_weight(e.w1), e.w2, names, owners, length, out.view(FP8), 128, "", 32, ksplit,
        ActivationType.Silu, QuantType.per_128x128, scale.T, e.w1_scale, None,
    )  # fmt: skip
    assert (out[:tokens, 1] == 7).all()
    assert (out[:tokens, 0] != 7).any()


@pytest.mark.parametrize(
    ("quant_type", "form"),
    [
        (QuantType.No, {}),
        (QuantType.per_Tensor, {"dtype": FP8, "block": (1 << 20, 1 << 20)}),
        (QuantType.per_Token, {"dtype": torch.int8, "block": BY_ROW}),
        (QuantType.per_128x128, {"dtype": FP8}),
    ],
)
def test_fused_moe_with_masked_experts(device, quant_type, form):
    e = Experts(device, **form)
    mask = torch.tensor([0, 1, 1, 0, 1], dtype=torch.int32, device=device)
    ids = torch.tensor([1, 2, 4], device=device)[e.ids.long()]
    ids[::3, 0], e.ids[::3, 0] = 3, -1
    y = aiter.fused_moe(
        e.x, shuffle_weight(e.w1), shuffle_weight(e.w2), e.weights, ids, mask,
        ActivationType.Gelu, quant_type, True, e.w1_scale, e.w2_scale,
    )  # fmt: skip
    e.check(y, e.exact(gelu, weight_first=True))


@pytest.mark.parametrize(
    ("function", "change", "message"),
    [
        (aiter.fmoe_g1u1, {"activation": ActivationType.No}, "activation is No, but must be"),
        (aiter.fmoe_g1u1, {"gate": torch.zeros(3, 256, 32).int()}, "packed int4 is not supported"),
        (aiter.fmoe_g1u1, {"fc1_scale": torch.ones(256, 3)}, r"\[256, 3\], but must be \[3, 256\]"),
        (aiter.fmoe_g1u1, {"topk": 0}, "topk is 0"),
        (aiter.fmoe_g1u1, {"sorted_expert_ids": torch.zeros(9).int()}, r"ids is int32\[9\], but"),
        (aiter.fmoe_g1u1_tkw1, {"fc2_smooth_scale": torch.ones(3, 128)}, "fc2_smooth_scale is not"),
        (aiter.fmoe_fp8_blockscale_g1u1, {"fc_scale_blkk": 64}, "fc_scale_blkk is 64"),
        (
            aiter.fmoe_fp8_blockscale_g1u1,
            {"input_scale": torch.ones(20, 2)},
            r"input_scale is \[20, 2\], but must be \[2, 20\]",
        ),
    ],
)
def test_bad_arguments_are_named(function, change, message):
    e = Experts(CPU, FP8, BY_ROW)
    lists, out = lists_of(e)
    names = "sorted_token_ids", "sorted_weights", "sorted_expert_ids", "num_valid_ids"
    arguments = {"out": out, "input": e.x.to(FP8), "gate": e.w1, "down": e.w2, "topk": 2}
    arguments |= {"input_scale": torch.ones(20), "fc1_scale": e.w1_scale, "fc2_scale": e.w2_scale}
    with pytest.raises(tilemoe.InvalidArgumentError, match=message):
        function(**arguments | dict(zip(names, lists, strict=True)) | change)


def test_a_kernels_name_may_come_before_the_optional_arguments():
    e = Experts(CPU, FP8, BY_ROW)
    smooth, x = smoothing(e, e.intermediate), e.x.to(FP8)
    for scale, rows in (None, x), (smooth, x.expand(e.topk, -1, -1)):
        first = rows, torch.ones(rows.shape[:-1]), e.w1_scale, e.w2_scale
        run = functools.partial(call, aiter.fmoe_g1u1, e, *first)
        y = run(scale, ActivationType.Gelu)
        e.check(y, e.exact(gelu, smooth2=scale))
        for name in "", None:
            assert torch.equal(run(name, scale, 1), y)
        assert torch.equal(run(kernelName="any", fc2_smooth_scale=scale, activation=1), y)
    e.check(run("", smooth), e.exact(smooth2=smooth))

    e = Experts(CPU, FP8)
    lists, out = lists_of(e, block_size=16)
    inputs = e.x.to(FP8), shuffle_weight(x=e.w1), shuffle_weight(x=e.w2), *lists, e.topk
    scales = torch.ones(2, 20), e.w1_scale, e.w2_scale
    aiter.fmoe_fp8_blockscale_g1u1(out, *inputs, *scales, None, 128, 128, None, 1, 16)
    e.check(out, e.exact(gelu))


def _capped(values, cap):
    return cap * torch.tanh(values / cap)


@pytest.mark.parametrize(
    ("options", "function"),
    [
        ({"swiglu_limit": 0.0, "gate_mode": ""}, lambda g, u: silu(g) * u),
        ({"swiglu_limit": 0.5}, lambda g, u: silu(g.clamp(max=0.5)) * u.clamp(-0.5, 0.5)),
        (
            {"activation": ActivationType.Swiglu, "swiglu_limit": 1.0},
            lambda g, u: silu(1.702 * g.clamp(max=1)) / 1.702 * (u.clamp(-1, 1) + 1),
        ),
        (
            {"activation": ActivationType.Situv2, "beta": 0.5, "linear_beta": 2.0},
            lambda g, u: _capped(g, 0.5) * g.sigmoid() * _capped(u, 2),
        ),
    ],
)
def test_fused_moe_with_biases_a_token_count_and_each_gate(device, options, function):
    e = Experts(device, hidden=64, intermediate=32)
    bias1, bias2 = (torch.randn(e.experts, 64, device=device) / 4 for _ in range(2))
    count = torch.tensor([17], dtype=torch.int32, device=device)
    y = aiter.fused_moe(
        e.x, shuffle_weight(e.w1), shuffle_weight(e.w2), e.weights, e.ids,
        num_local_tokens=count, dtype=torch.float16, bias1=bias1, bias2=bias2, **options,
    )  # fmt: skip
    ids = e.ids.long()
    z = torch.einsum("tknd,td->tkn", e.real1[ids], e.x.double()) + bias1[ids]
    rows = torch.einsum("tkdi,tki->tkd", e.real2[ids], function(*z.chunk(2, 2))) + bias2[ids]
    assert y.dtype == torch.float16
    e.check(y[:17], (rows * e.weights[..., None]).sum(1)[:17])
    assert not y[17:].any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"quant_type": QuantType.per_256x128}, "per_256x128 is not supported"),
        ({"quant_type": QuantType.No}, "No, but the weights are"),
        ({"shared_expert_id": 2}, "does not support shared_w1"),
        ({"dtype": torch.float32}, "dtype is torch.float32"),
        ({"gate_mode": "interleave"}, "only per_1x32"),
        ({"activation": ActivationType.Gelu, "swiglu_limit": 7.0}, "for Silu and Swiglu, not Gelu"),
        ({"activation": ActivationType.Situv2}, "needs beta and linear_beta"),
        ({"w2": torch.zeros(3, 256, 96)}, "must start a block of 128, but they start at 96"),
        ({"beta": 4.0}, "for Situv2, not Silu"),
        ({"doweight_stage1": True, "bias1": torch.ones(3, 256)}, "cannot go with bias1"),
    ],
)
def test_fused_moe_names_what_cannot_be(change, message):
    e = Experts(CPU, FP8)
    given = {"w2": e.w2, "topk_weight": e.weights, "topk_ids": e.ids}
    options = {"quant_type": QuantType.per_128x128, "w1_scale": e.w1_scale, "w2_scale": e.w2_scale}
    with pytest.raises(tilemoe.InvalidArgumentError, match=message):
        aiter.fused_moe(e.x, e.w1, **given | options | change)
