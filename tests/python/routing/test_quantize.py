import math

import pytest
import torch
from st_goldens import golden

import tilemoe
from tilemoe import ops

FN, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
DTYPES = [torch.int8, FN, FNUZ]
GRANULARITIES = ["per_tensor", "per_token", "per_1x128"]


def check(x, dtype, granularity, smooth=None, expert_smooth=None, ids=None):
    arguments = x, smooth, expert_smooth, ids, dtype, granularity
    expected_y, expected_scale = golden("quantize", "quantize", *arguments)
    by_type = [torch.float32, torch.float16, torch.bfloat16].index(x.dtype)
    for key in [-1] if granularity == "per_tensor" else [200 + by_type, 210 + by_type]:
        y, scale = (out.cpu() for out in ops.quantize(*arguments, tiling_key=key))
        assert y.dtype == dtype
        torch.testing.assert_close(scale, expected_scale, rtol=0, atol=0)
        torch.testing.assert_close(y.float(), expected_y.float(), rtol=0, atol=0, equal_nan=True)
    return y, scale


def spread(rows, columns):
    """Values of many magnitudes, so that some become subnormal."""
    generator = torch.Generator().manual_seed(columns)
    normal = torch.randn(2, rows, columns, generator=generator)
    return normal[0] * (2 * normal[1]).exp().clamp(max=1000)


def every_value(dtype):
    return torch.arange(256, dtype=torch.uint8).view(dtype).float()


@pytest.mark.parametrize("granularity", GRANULARITIES)
@pytest.mark.parametrize("columns", [1, 7, 128, 129, 2880, 4096, 4104, 16384, 16392, 32771])
def test_any_width_is_exact(device, granularity, columns):
    for row_type, dtype in zip([torch.float16, torch.bfloat16, torch.float32], DTYPES, strict=True):
        x = spread(3, columns)
        x[0, -1], x[1] = -9999, 0
        check(x.to(device, row_type), dtype, granularity)


@pytest.mark.parametrize("dtype", [FN, FNUZ])
def test_all_256_bytes_of_each_flavour(device, dtype):
    y, scale = ops.quantize(every_value(dtype)[None].to(device), dtype=dtype)
    assert scale.item() == 1
    got = y.cpu().view(torch.uint8)[0].tolist()
    assert got[:255] == list(range(255))
    assert got[255] in ((0x7F, 0xFF) if dtype == FN else (0xFF,))  # A NaN may lose its sign.


@pytest.mark.parametrize(
    ("dtype", "row", "expected"),
    [(FN, [448, 1, -0.0], [0x7E, 0x38, 0x80]), (FNUZ, [240, 0.5, -1e-9], [0x7F, 0x38, 0x00])],
)
def test_the_flavours_differ(device, dtype, row, expected):
    y, _ = ops.quantize(torch.tensor([row], device=device), dtype=dtype)
    assert y.view(torch.uint8).tolist() == [expected]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scale", [1, 3, 0.4375])
def test_halfway_values_round_to_even(device, dtype, scale):
    values = every_value(dtype).nan_to_num(0).clamp(min=-127 if dtype == torch.int8 else -448)
    values = values.unique() * scale
    halfway = (values[1:] + values[:-1]) / 2
    row = torch.cat(
        [values, halfway, halfway.nextafter(values[1:]), halfway.nextafter(values[:-1])]
    )
    assert check(row[None].to(device), dtype, "per_token")[1].item() == scale


@pytest.mark.parametrize("dtype", DTYPES)
def test_extreme_rows(device, dtype):
    x = torch.tensor([[1e-40, -3e-41], [3e38, -1e38], [math.nan, 2], [math.nan, 0]], device=device)
    check(x, dtype, "per_token")
    y, scale = ops.quantize(torch.tensor([[math.inf, 1], [2, 1]], device=device), dtype=dtype)
    assert (y.cpu().float() * scale.cpu()).isnan().tolist() == [[True, True], [False, False]]


@pytest.mark.parametrize("granularity", GRANULARITIES)
def test_smoothing(device, granularity):
    x, smooth = spread(300, 264).to(device, torch.bfloat16), spread(4, 264).to(device)
    check(x, torch.int8, granularity, smooth[0])
    ids = torch.tensor([[0, -1], [-1, 2**32], [3, 3]], device=device)
    x[1] = math.nan
    y, _ = check(x[:3], FN, granularity, None, smooth, ids)
    assert (y.float() == 0).all(1).tolist() == [False, True, False, True, True, False]


@pytest.mark.parametrize("granularity", GRANULARITIES)
def test_strides_are_followed(device, granularity):
    buffer = torch.full((4, 16), 1e9, device=device)
    buffer[:, :8] = spread(4, 8)
    for x in (buffer[:, :8], buffer[:, 1:8], spread(8, 4).to(device).T):
        check(x, FN, granularity)


def test_block_scales_can_be_written_transposed(device):
    x, transposed = spread(5, 384).to(device), torch.empty(3, 5, device=device)
    ops.quantize(x, granularity="per_1x128", out={"scale": transposed.T})
    assert torch.equal(transposed.T.cpu(), check(x, FN, "per_1x128")[1])


@pytest.mark.parametrize("granularity", GRANULARITIES)
@pytest.mark.parametrize("shape", [(0, 128), (3, 0)])
def test_nothing_to_convert(device, granularity, shape):
    _, scale = check(torch.empty(shape, device=device), FN, granularity)
    assert (scale == 1).all()


def test_offsets_past_2_to_the_31(gpu):
    x = torch.zeros(2**20 + 3, 2048, dtype=torch.bfloat16, device=gpu)
    x[-1] = spread(1, 2048)
    for granularity in GRANULARITIES:
        y, scale = ops.quantize(x, granularity=granularity)
        last_y, last_scale = check(x[-1:], FN, granularity)
        assert torch.equal(y[-1:].cpu().float(), last_y.float())
        assert torch.equal(scale[-1:].cpu(), last_scale)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dtype": torch.uint8}, "quantize: dtype is uint8, but must be one of"),
        ({"granularity": "per_row"}, "granularity is 'per_row'"),
        ({"smooth_scale": torch.ones(7)}, r"smooth_scale is float32\[7\], but must"),
        ({"expert_smooth_scale": torch.ones(4, 8)}, "go together"),
        (
            {"expert_smooth_scale": torch.ones(4, 8), "topk_ids": torch.zeros(3, 2).int()},
            r"topk_ids is int32\[3, 2\], but must",
        ),
        ({"out": {"scale": torch.ones(1, 1)}}, r"scale is float32\[1, 1\], but must"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(tilemoe.InvalidArgumentError, match=message):
        ops.quantize(torch.zeros(2, 8), **change)
