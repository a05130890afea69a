"""AITER's per_1x32 calls. Each element is put in its place by a formula, one at a time."""

import functools
import warnings

import pytest
import torch
from experts_support import Experts

from tilemoe import InvalidArgumentError
from tilemoe.compat.aiter import QuantType, fused_moe, pack_per_1x32, shuffle_weight

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def placed(values, place, size):
    """`values` is [E, N, C], and `place(e, n, c)` gives each one's index among `size`."""
    flat = values.new_zeros(size)
    flat[place(*torch.meshgrid(*map(torch.arange, values.shape), indexing="ij"))] = values
    return flat


def row_of(n, rows, paired):
    return n % (rows // 2) // 16 * 32 + n // (rows // 2) * 16 + n % 16 if paired else n


def tiled(values, paired=False):
    _, rows, columns = values.shape

    def place(e, n, c):
        n = e * rows + row_of(n, rows, paired)
        return (n // 16 * columns + c // 16 * 16 + n % 16) * 16 + c % 16

    return placed(values, place, values.numel()).view(values.shape)


def mx(shape, kind, paired):
    """The weights and scales as AITER keeps them, and what they stand for."""
    experts, rows, columns = shape
    scales = torch.randint(120, 125, (experts, rows, columns // 32), dtype=torch.uint8)
    if kind == "mxfp4":
        codes = torch.randint(16, shape, dtype=torch.uint8)
        values, stored = E2M1[codes.long()], codes[..., 0::2] | codes[..., 1::2] << 4
    else:
        values = torch.randn(shape).to(torch.float8_e4m3fn)
        stored = values.view(torch.uint8)
    width = -(-columns // 256) * 8

    def place(e, n, g):
        n = e * rows + row_of(n, rows, paired)
        tile = n // 32 * (width // 8) + g // 8
        return tile * 256 + g % 4 * 64 + n % 16 * 4 + g % 8 // 4 * 2 + n % 32 // 16

    height = experts * rows if paired else -(-experts * rows // 256) * 256
    dtype = torch.float4_e2m1fn_x2 if kind == "mxfp4" else torch.float8_e4m3fn
    w = shuffle_weight(stored.view(dtype), is_guinterleave=paired, gate_up=paired)
    assert torch.equal(w.view(torch.uint8), tiled(stored, paired))
    real = values.double() * 2.0 ** (scales.double() - 127).repeat_interleave(32, 2)
    return w, placed(scales, place, height * width).view(torch.float8_e8m0fnu), real


def int4(shape, dtype):
    experts, rows, columns = shape
    groups, together = columns // 32, 4 // dtype.itemsize
    values, scales = torch.randint(-8, 8, shape), (torch.rand(experts, rows, groups) / 32).to(dtype)
    eights = (tiled(values) & 0xF).view(-1, 8).to(torch.uint8)
    w = (eights[:, :4] | eights[:, 4:] << 4).view(experts, rows, -1).view(torch.int4)

    def place(e, n, g):
        return ((e * groups + g) // together * rows + n) * together + g % together

    real = values * scales.double().repeat_interleave(32, 2)
    return w, placed(scales, place, scales.numel()), real


def moved(tensor, device):
    on_device = tensor.view(torch.uint8).to(device).view(tensor.dtype)
    on_device.__dict__.update(tensor.__dict__)
    return on_device


@pytest.mark.parametrize(
    ("kind", "detail"),
    [
        ("mxfp4", "separated"),
        ("mxfp4", "interleave"),
        ("mxfp8", "interleave"),
        ("int4", torch.bfloat16),
        ("int4", torch.float32),
    ],
)
def test_fused_moe_reads_each_layout(device, kind, detail):
    e = Experts(device, tokens=5, hidden=320, intermediate=64)
    shapes = (e.experts, 2 * e.intermediate, e.hidden), (e.experts, e.hidden, e.intermediate)
    if kind == "int4":
        first, second = (int4(shape, detail) for shape in shapes)
    else:
        first, second = mx(shapes[0], kind, detail == "interleave"), mx(shapes[1], kind, False)
    (w1, scale1, e.real1), (w2, scale2, e.real2) = (
        [moved(tensor, device) for tensor in matrix] for matrix in (first, second)
    )
    options = {
        "w1_scale": scale1,
        "w2_scale": scale2,
        "gate_mode": None if kind == "int4" else detail,
    }
    run = functools.partial(
        fused_moe, e.x, topk_weight=e.weights, topk_ids=e.ids, quant_type=QuantType.per_1x32
    )
    with pytest.warns(UserWarning, match="anew in each call"):
        e.check(y := run(w1, w2, **options))

    packed = [torch.nn.Parameter(w, False) for w in pack_per_1x32(w1, w2, **options)]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert torch.equal(run(*packed, **options), y)
        assert torch.equal(run(*packed), y)


def test_layouts_that_are_not_certain_are_refused():
    e = Experts(torch.device("cpu"), hidden=64, intermediate=64)
    (w1, scale1, _), (w2, scale2, _) = (mx((3, rows, 64), "mxfp4", False) for rows in (128, 64))
    given = {"w1": w1, "w2": w2, "w1_scale": scale1, "w2_scale": scale2}
    given |= {"topk_weight": e.weights, "topk_ids": e.ids, "quant_type": QuantType.per_1x32}
    for message, change in {
        "keep its is_shuffled": {"w1": w1.detach(), "w2": w2.detach()},
        r"w2_scale is .*\[384\], but must be shuffled": {"w2_scale": scale2[:384]},
        "needs w1_scale and w2_scale": {"w1_scale": None},
        "takes MXFP4, MXFP8 or int4": {"w1": e.w1},
        "int4 is not supported": {"w1": w1.view(torch.uint32), "quant_type": QuantType.per_Token},
    }.items():
        with pytest.raises(InvalidArgumentError, match=message):
            fused_moe(e.x, **given | change)
