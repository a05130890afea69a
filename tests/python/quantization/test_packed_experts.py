"""The three expert ops on packed weights, against float64 on the weights that those stand for."""

import pytest
import torch
from makers import E2M1, FP8, MAKERS, pairs
from test_layouts import PACKINGS
from torch.nn.functional import silu

import tilemoe
from tilemoe import devices, ops
from tilemoe.definitions import DEFINITIONS
from tilemoe.layer import reference
from tilemoe.quantization import Packing, Quantized, empty_stack, layouts, round_to_nearest

DTYPES = torch.bfloat16, torch.float16
MXFP4, NVFP4, INT4 = Packing("mxfp4"), Packing("nvfp4"), Packing("int4", 32)
each_packing = pytest.mark.parametrize("packing", PACKINGS, ids=str)
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def keys_of(device):
    packed = {key["key"] for key in DEFINITIONS["fused_experts"].keys if "packed" in key["name"]}
    keys = sorted(packed & set(devices.tiling_keys(device, "fused_experts")))
    assert keys
    return keys


def assert_close(y, exact):
    errors, sizes = ((y.cpu() - exact).norm(dim=-1), exact.norm(dim=-1))
    assert (errors <= 0.01 * sizes).all(), f"a row is off by {(errors / sizes).max():.2%}"


class Problem:
    """`real` are the weights in float64, if they are known from elsewhere."""

    def __init__(self, w1, w2, device, dtype=torch.bfloat16, tokens=5, topk=2, real=None):
        self.real = real or [w.widened(torch.float64) for w in (w1, w2)]
        self.packed = [w.packed().to(device) for w in (w1, w2)]
        self.options, self.device = w1.packing.options, device
        self.x = torch.randn(tokens, w1.columns).to(dtype)
        self.ids = torch.randint(len(w1.codes), (tokens, topk), dtype=torch.int32)
        self.weights = torch.rand(tokens, topk) + 0.1

    @classmethod
    def rounded(cls, packing, device, experts=3, hidden=160, width=96, gated=True, **others):
        """By default, the last group and the last record of every row are short."""
        torch.manual_seed(0)
        shapes = (experts, width * (1 + gated), hidden), (experts, hidden, width)
        uneven = (
            2 ** torch.rand(*s[:2], s[2] // 16).mul(3).repeat_interleave(16, 2) for s in shapes
        )
        w1, w2 = (round_to_nearest(torch.randn_like(s) * s / 48, packing) for s in uneven)
        return cls(w1, w2, device, **others)

    def run(self, tokens=slice(None), **options):
        x, ids, weights = (t[tokens].to(self.device) for t in (self.x, self.ids, self.weights))
        return ops.fused_experts(x, *self.packed, ids, weights, **self.options | options).cpu()

    def exact(self, between=lambda z: silu(z.chunk(2, -1)[0]) * z.chunk(2, -1)[1], biases=None):
        ids, routed = self.ids.long().clamp(min=0), self.ids[..., None] >= 0
        b1, b2 = (0, 0) if biases is None else (bias[ids] for bias in biases)
        z = torch.einsum("td,tknd->tkn", self.x.double(), self.real[0][ids]) + b1
        rows = torch.einsum("tki,tkdi->tkd", between(z), self.real[1][ids]) + b2
        return torch.where(routed, rows * self.weights[..., None], 0).sum(1)


@each_packing
@each_dtype
def test_every_key_is_right_and_gives_a_row_the_same_bits_in_any_batch(packing, dtype, device):
    problem = Problem.rounded(packing, device, experts=2, dtype=dtype, tokens=19)
    for key in keys_of(device):
        assert_close(problem.run(tiling_key=key), problem.exact())
    assert torch.equal(problem.run(slice(7, 8)), problem.run()[7:8])


@pytest.mark.parametrize("name", ["tensors-int4", "tensors-mxfp4", "tensors-nvfp4"])
def test_the_three_ops_compute_the_weights_of_compressed_tensors(name, device):
    def stack(rows, columns):
        stored, exact = zip(*(MAKERS[name].store(rows, columns) for _ in range(3)), strict=True)
        held = {key: torch.stack([each[key] for each in stored]) for key in stored[0]}
        given = held["weight_packed"], held["weight_scale"]
        if name == "tensors-nvfp4":
            matrix = layouts.nvfp4(*given, held["weight_global_scale"], divides=True)
        else:
            matrix = (
                layouts.mxfp4(*given) if "mx" in name else layouts.pack_quantized(*given, None, 32)
            )
        return matrix, torch.stack(exact).double()

    torch.manual_seed(0)
    (w1, w2), real = zip(stack(128, 96), stack(96, 64), strict=True)
    problem = Problem(w1, w2, device, tokens=6, real=real)
    x, given = problem.x.to(device), problem.packed
    logits = torch.randn(6, 3)
    problem.weights, problem.ids = logits.softmax(1).topk(2)
    assert_close(problem.run(), problem.exact())
    y = ops.fused_topk_experts(x, *given, logits.to(device), topk=2, **problem.options)
    assert_close(y, problem.exact())

    problem.ids, problem.weights = torch.tensor([[0] * 4 + [2] * 2]).T, torch.ones(6, 1)
    count = torch.tensor([4, 0, 2], dtype=torch.int32, device=device)
    y = ops.fused_experts_by_expert(x[None], *given, count, **problem.options)
    assert_close(y[0], problem.exact())


def every_code(packing):
    """64 × 64, with each code in every column or in every fourth, and the weights."""
    kind, places = packing.weight_format, torch.arange(64)
    codes = (4 * places[:, None] + places // 4 + 5 * places) % 256
    codes = codes % 16 if packing.bits == 4 else codes
    codes = (codes + places[:, None]) % 16 if packing.bits == 4 else codes
    groups, zeros = -(-64 // packing.group(64)), None
    if kind.endswith("fp4"):
        stored, values = pairs(codes), E2M1[codes]
    elif kind.endswith("int4"):
        points = places[:, None] // 4 if kind == "uint4" else torch.tensor(8)
        zeros = points.expand(64, groups).byte()[None] if kind == "uint4" else None
        stored, values = pairs(codes), codes - points
    else:
        stored = codes.byte() if kind == "int8" else codes.masked_fill(codes % 128 == 127, 0).byte()
        values = stored = stored.view(torch.int8 if kind == "int8" else FP8)
    scale_dtype = {"mx": torch.float8_e8m0fnu, "nv": FP8}.get(kind[:2], torch.float16)
    scales = torch.full((1, 64, groups), 0.25).to(scale_dtype)
    scales = scales.view(torch.uint8) if kind.startswith("mx") else scales
    return Quantized(packing, stored[None], scales, zeros), values.double() / 4


@each_packing
@each_dtype
def test_every_code_in_both_products(packing, dtype, device):
    """Tokens of a single 1 or -1 pick out the weights one by one, and relu2 squares them."""
    matrix, weights = every_code(packing)
    unit = round_to_nearest(torch.eye(64)[None], packing)
    one, limits = unit.widened(torch.float64)[0, 0, 0], torch.finfo(dtype)
    for w1, w2, signs, expected in (
        (unit, matrix, [1], weights.T * one**2),
        (matrix, unit, [1, -1], torch.cat([weights.T, -weights.T]).relu().square() * one),
    ):
        problem = Problem(w1, w2, device, dtype, tokens=64 * len(signs), topk=1)
        problem.x = torch.cat([sign * torch.eye(64) for sign in signs]).to(dtype)
        problem.weights.fill_(1)
        for key in keys_of(device):
            y = problem.run(activation="relu2", tiling_key=key).double()
            assert torch.allclose(y, expected, 2 * limits.eps, limits.tiny * limits.eps)


@pytest.mark.parametrize(
    ("packing", "large", "small"),
    [
        (MXFP4, 254, 0),
        (Packing("mxfp8"), 240, 0),
        (NVFP4, 448, 2**-9),
        (INT4, 65504, 2**-24),
        (Packing("int8", 32), 65504, 2**-24),
    ],
    ids=str,
)
def test_the_largest_and_smallest_scales(packing, large, small, device):
    """One expert has all its scales at one end, and tokens make up for that."""
    torch.manual_seed(0)
    w1, w2 = (round_to_nearest(torch.randn(1, rows, 64) / 8, packing) for rows in (128, 64))
    if packing == MXFP4:  # Codes up to 1, or float32 could not hold the weights.
        w1 = w1._replace(codes=w1.codes & 0x99)
    dtype = torch.float16 if packing.weight_format.startswith("int") else w1.scales.dtype
    for scale in large, small:
        scaled = w1._replace(scales=torch.full(w1.scales.shape, scale).to(dtype), row_scale=None)
        problem = Problem(scaled, w2, device)
        size = (problem.real[0].norm(dim=2).mean() * 16).clamp(2.0**-100, 2.0**100)
        problem.x = (problem.x.double() / size).bfloat16()
        for key in keys_of(device):
            assert_close(problem.run(tiling_key=key), problem.exact())


@pytest.mark.parametrize("packing", [MXFP4, Packing("mxfp8"), NVFP4, INT4], ids=str)
@each_dtype
def test_a_small_group_counts_beside_a_large_one(packing, dtype, device):
    torch.manual_seed(0)
    ratio = 2.0**12
    w1 = torch.randn(1, 64, 64) * torch.tensor([ratio, 1]).repeat_interleave(32) / 8
    problem = Problem(
        *(round_to_nearest(w, packing) for w in (w1, torch.randn(1, 64, 32))), device, dtype
    )
    problem.x[:, :32] = 0
    for key in keys_of(device):
        assert_close(problem.run(tiling_key=key), problem.exact())


@each_packing
def test_an_expert_of_zeros_adds_nothing_and_one_with_a_nan_spoils_only_its_tokens(packing, device):
    torch.manual_seed(0)
    w1, w2 = torch.randn(3, 64, 64) / 8, torch.randn(3, 64, 32)
    w1[0], w2[0], w1[1, 5, 40] = 0, 0, torch.nan
    problem = Problem(*(round_to_nearest(w, packing) for w in (w1, w2)), device, tokens=3)
    problem.ids = torch.tensor([[0, 0], [2, 0], [1, 2]])
    y = problem.run()
    assert not y[0].any()
    assert_close(y[1], problem.exact()[1])
    assert y[2].isnan().all()


@pytest.mark.parametrize(
    "gate",
    [
        *({"activation": name} for name in ("silu", "gelu", "gelu_tanh", "relu2")),
        {"activation": "clamped_swiglu", "alpha": 1.5, "limit": 1.0},
        {"activation": "swiglu_limit", "limit": 1.0},
        {"activation": "swiglu_limit_after", "limit": 0.5},
        {"activation": "swiglu_softcap", "gate_cap": 1.0, "up_cap": 2.0},
    ],
    ids=lambda gate: gate["activation"],
)
@pytest.mark.parametrize("interleaved", [False, True])
def test_biases_and_every_activation(gate, interleaved, device):
    def between(z):
        return reference.gated(
            *((z[..., ::2], z[..., 1::2]) if interleaved else z.chunk(2, -1)), **gate
        )

    problem = Problem.rounded(NVFP4, device, hidden=64, width=32)
    b1, b2 = torch.randn(3, 64), torch.randn(3, 64) / 4
    options = gate | {
        "w1_bias": b1.to(device),
        "w2_bias": b2.to(device),
        "interleaved": interleaved,
    }
    for key in keys_of(device):
        assert_close(problem.run(tiling_key=key, **options), problem.exact(between, (b1, b2)))


def test_gpt_osss_width(device):
    problem = Problem.rounded(MXFP4, device, experts=1, hidden=2880, width=32, tokens=2, topk=1)
    assert_close(problem.run(), problem.exact())


def test_routes_that_repeat_or_are_padding_and_rows_with_strides(device):
    problem = Problem.rounded(INT4, device, experts=1025, hidden=32, width=32, tokens=3, topk=4)
    problem.ids = torch.tensor([[1024] * 4, [-1] * 4, [0, -1, 1023, 257]])
    wide = torch.full((3, 96), 1e9, dtype=torch.bfloat16, device=device)
    wide[:, :32], wide[1] = problem.x, torch.nan
    expected, problem.x = problem.exact(), wide[:, :32]
    y = problem.run()
    assert_close(y, expected)
    assert all(torch.equal(problem.run(), y) for _ in range(3))
    assert problem.run(slice(0)).shape == (0, 32)


@pytest.mark.parametrize(
    ("packing", "hidden", "width"),
    [(INT4, 64, 32), (Packing("uint4", 128), 32, 64), (Packing("int8", 32), 32, 32)],
    ids=str,
)
def test_float16_scales_keep_their_bits_in_tiny_matrices(packing, hidden, width, device):
    """These scales lie midway between two bfloat16s. Rounded, they would add 1.2% to each row."""
    torch.manual_seed(0)
    shapes = (2, 2 * width, hidden), (2, hidden, width)
    rounded = (round_to_nearest(torch.randn(shape) / 8, packing) for shape in shapes)
    w1, w2 = (
        w._replace(scales=(w.scales.float().log2().round().exp2() * (1 + 2**-8)).half())
        for w in rounded
    )
    problem = Problem(w1, w2, device, tokens=64, topk=1)
    assert_close(problem.run(), problem.exact())


def test_weights_of_any_other_format_or_group_are_refused():
    groups = 0, 32, 64, 128, 192, 256
    packings = [Packing(name) for name in ("mxfp4", "nvfp4", "mxfp8")]
    packings += [Packing(name, g) for name in ("int4", "uint4", "int8", "fp8") for g in groups]
    for hidden in 1024, 2880:
        weights, ids = torch.ones(1, 1), torch.zeros(1, 1, dtype=torch.int32)
        x, meta = torch.zeros(1, hidden).bfloat16(), torch.device("meta")
        for packing in packings:
            shapes = (empty_stack(1, *s, packing, meta).shape for s in ((32, hidden), (hidden, 32)))
            w1, w2 = (torch.empty(shape, dtype=torch.uint8) for shape in shapes)
            for other in set(packings) - {packing}:
                told = f"for {hidden} columns of {other[0]} with group_size {other[1]}: was it"
                with pytest.raises(tilemoe.InvalidArgumentError, match=told):
                    ops.fused_experts(x, w1, w2, ids, weights, **other.options)


def test_bytes_of_the_right_size_that_were_never_packed_give_no_numbers(device):
    problem = Problem.rounded(Packing("int4", 64), device)
    problem.packed[1].fill_(0x11)
    for key in keys_of(device):
        assert problem.run(tiling_key=key).isnan().all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"packing": Packing("int4", 48)}, "group_size is 48"),
        ({"packing": Packing("int4", 64)}, "scales has 4 columns, but 128 columns .* need 2"),
        ({"packing": MXFP4}, "scales is bfloat16, but mxfp4 has uint8"),
        ({"packing": Packing("uint4", 32)}, "zero_points goes with uint4"),
        ({"codes": torch.zeros(1, 32, 16).int()}, "codes is int32"),
        ({"codes": torch.zeros(1, 32, 60).byte()}, "120"),
    ],
)
def test_a_mistake_in_packing_is_told_with_its_values(changes, message):
    matrix = round_to_nearest(torch.ones(1, 32, 128), INT4)._replace(**changes)
    with pytest.raises(tilemoe.InvalidArgumentError, match=message):
        matrix.packed()
