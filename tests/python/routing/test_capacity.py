"""The ops that move rows on one device: moe_gate_dispatch, moe_combine and moe_sum."""

import pytest
import torch
from sorting_support import FLOATS, check, random_ids

from tilemoe import ops
from tilemoe.errors import InvalidArgumentError

DISPATCH = "moe_gate_dispatch"
NAN, INF = torch.nan, torch.inf

every_dtype = pytest.mark.parametrize("dtype", FLOATS, ids=str)
both_layouts = pytest.mark.parametrize("use_pad", [True, False], ids=["padded", "packed"])


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def test_the_contracts_example(device):
    x, gates = torch.tensor([[1.0], [2], [3]]), torch.tensor([[0.9, 0.1], [0.2, 0.8], [0.6, 0.4]])
    y, weights, rows, offsets, experts = check(DISPATCH, device, x, gates, None, 2, 2, True)
    assert torch.equal(y, x[[0, 2, 1, 0]])
    assert torch.equal(weights, torch.tensor([[0.9, 0.1], [0.8, 0], [0.6, 0]]))
    assert rows.tolist() == [[0, 2, 1], [3, 0, 0]]
    assert offsets.tolist() == [3, 6]
    assert experts.tolist() == [[0, 1], [1, 0], [0, 1]]

    y, _, rows, _, _ = check(DISPATCH, device, x, gates, None, 2, 2, False)
    assert y.flatten().tolist() == [1, 2, 0, 1, 2, 0]
    assert rows.tolist() == [[0, 4, 0], [3, 1, 0]]


@both_layouts
@pytest.mark.parametrize("key", [340, 341, 342])
@pytest.mark.parametrize(
    ("tokens", "width", "experts", "k", "capacity", "dtype"),
    [
        (0, 8, 4, 2, 3, torch.float32),
        (1, 7, 1, 1, 5, torch.float16),
        (300, 24, 9, 3, 90, torch.bfloat16),
        (9, 2880, 300, 8, 1, torch.bfloat16),
        (5, 3, 80, 70, 4, torch.float32),
        (3, 0, 4, 2, 1, torch.float32),
    ],
)
def test_dispatch(device, use_pad, key, tokens, width, experts, k, capacity, dtype):
    x = torch.randn(tokens, width).to(dtype)
    gates = (torch.randn(tokens, experts) * 8).round() / 8  # With ties.
    bias = torch.randn(experts) if key == 341 else None
    check(DISPATCH, device, x, gates, bias, k, capacity, use_pad, key=key)


@both_layouts
@pytest.mark.parametrize("experts", [257, 1023, 1025, 4096])
def test_dispatch_to_the_last_of_many_experts(device, use_pad, experts):
    gates = torch.rand(5, experts)
    gates[:, -1] = 2
    out = check(DISPATCH, device, torch.randn(5, 4), gates, None, 2, 3, use_pad)
    assert out[4][:, 0].tolist() == [experts - 1] * 5


def test_bias_selects_but_does_not_weigh_and_low_keys_rank_correctly(device):
    gates, bias = torch.tensor([[-5.0, -3, -4, -2]]), torch.tensor([0.0, 0, 1.5, -9])
    _, weights, _, _, experts = check(DISPATCH, device, torch.ones(1, 2), gates, bias, 2, 1, True)
    assert (experts.tolist(), weights.tolist()) == ([[2, 1]], [[-4, -3]])


def test_non_finite_gates_give_distinct_ids_and_finite_weights(device):
    gates = torch.tensor([[NAN] * 3, [INF] * 3, [-INF] * 3, [NAN, -INF, 1]])
    _, weights, _, _, experts = check(DISPATCH, device, torch.ones(4, 2), gates, None, 2, 4, True)
    assert experts.tolist() == [[0, 1], [0, 1], [0, 1], [2, 1]]
    assert weights.tolist() == [[0, 0], [0, 0], [0, 0], [1, 0]]


@both_layouts
@pytest.mark.parametrize(("skew", "guard"), [(0, 64), (1, 64), (2, 64), (0, 2)])
def test_dispatch_follows_strides_at_any_alignment(device, use_pad, skew, guard):
    x = torch.full((4, 32), 1e9).bfloat16()
    x[:, skew : skew + 16] = torch.randn(4, 16)
    gates = torch.full((4, 16), 1e9)
    gates[:, :8] = torch.rand(4, 8)
    for view in (gates[:, :8], torch.rand(8, 4).T):
        check(DISPATCH, device, x[:, skew : skew + 16], view, None, 3, 2, use_pad, guard=guard)


def test_a_capacity_past_int32_drops_nothing_without_padding(device):
    check(DISPATCH, device, torch.randn(4, 2), torch.rand(4, 2), None, 2, 2**32, False)


@both_layouts
def test_combine_inverts_dispatch(device, use_pad):
    x = torch.randint(-9, 9, (20, 12), device=device).float()
    gates = torch.randint(1, 9, (20, 6), device=device) / 8
    out = ops.moe_gate_dispatch(x, gates, None, 3, 8, use_pad)
    assert 0 < (out.combine_weights == 0).sum() < 60
    y = ops.moe_combine(out.y, out.combine_weights, out.scatter_index.T)
    assert torch.equal(y, x * out.combine_weights.sum(1, keepdim=True))


SUM_SHAPES = [(0, 2, 8), (3, 0, 8), (2, 2, 0), (5, 1, 7), (4, 3, 2880), (9, 8, 264), (2, 70, 16)]


@every_dtype
@pytest.mark.parametrize("shape", SUM_SHAPES, ids=str)
def test_sum(device, dtype, shape):
    check("moe_sum", device, torch.randn(shape).to(dtype))


@every_dtype
@pytest.mark.parametrize(("tokens", "topk", "width"), SUM_SHAPES)
def test_combine(device, dtype, tokens, topk, width):
    x, weights = torch.randn(11, width).to(dtype), torch.randn(tokens, topk)
    check("moe_combine", device, x, weights, random_ids(tokens, topk, 11))
    check("moe_combine", device, x, weights.to(dtype), random_ids(topk, tokens, 11, torch.int64).T)


def test_sums_are_rounded_once(device):
    terms = torch.tensor([256.0, 1, 1, 1, 1]).bfloat16()  # In bfloat16, 256 + 1 is 256.
    assert check("moe_sum", device, terms.view(1, 5, 1))[0].item() == 260
    rows = torch.arange(5).view(1, 5)
    assert check("moe_combine", device, terms.view(5, 1), torch.ones(1, 5), rows)[0].item() == 260


def test_combine_does_not_read_dropped_or_unrouted_rows(device):
    x, weights = torch.tensor([[NAN], [2.0]]), torch.tensor([[0.5, 0], [NAN, NAN]])
    (y,) = check("moe_combine", device, x, weights, torch.tensor([[1, 0], [-1, 2**32]]))
    assert y.tolist() == [[1], [0]]


@pytest.mark.parametrize(("skew", "guard"), [(0, 64), (1, 64), (0, 2)])
def test_sums_follow_strides_at_any_alignment(device, skew, guard):
    whole = torch.full((4, 3, 16), 1e9).bfloat16()
    part = whole[:, :2, skew : skew + 8].normal_()
    for view in (part, part.transpose(0, 1), torch.randn(8, 2, 4).permute(2, 1, 0)):
        check("moe_sum", device, view, guard=guard)
    check("moe_combine", device, part[:, 0], torch.rand(2, 5).T, random_ids(5, 2, 4), guard=guard)


def test_sum_fills_a_strided_output(device):
    whole = torch.full((4, 16), 7.0, device=device)
    ops.moe_sum(torch.ones(4, 2, 8, device=device), out=whole[:, :8])
    assert whole.tolist() == [[2] * 8 + [7] * 8] * 4


def test_every_run_gives_the_same_bits(gpu):
    x, weights = torch.randn(512, 1024, device=gpu).bfloat16(), torch.rand(64, 8, device=gpu)
    rows = random_ids(64, 8, 512).to(gpu)
    for op in (lambda: ops.moe_sum(x.view(64, 8, -1)), lambda: ops.moe_combine(x, weights, rows)):
        first = op()
        assert all(torch.equal(op(), first) for _ in range(50))


def test_offsets_past_32_bits(gpu):
    tokens, k, width = 37450, 8, 7168
    x = torch.randint(-8, 8, (tokens, width), device=gpu, dtype=torch.bfloat16)
    out = ops.moe_gate_dispatch(x, torch.ones(tokens, k, device=gpu), None, k, tokens + 1, True)
    assert out.y.numel() > 2**31
    by_expert = out.y.view(k, tokens + 1, width)
    assert torch.equal(by_expert[-1, :-1], x)
    assert not by_expert[:, -1].any()
    assert torch.equal(ops.moe_combine(out.y, out.combine_weights, out.scatter_index.T), x * k)
    by_token = out.y[: tokens * k].view(tokens, k, width)
    assert torch.equal(ops.moe_sum(by_token)[-2:], by_token[-2:].sum(1))


X, GATES, ROWS = torch.zeros(3, 8), torch.zeros(3, 4), torch.zeros(3, 4, dtype=torch.int32)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        (DISPATCH, (X, GATES, None, 5, 2, True), "k is 5, but gate_logits has 4 experts"),
        (DISPATCH, (X, GATES, None, 0, 2, True), "k is 0"),
        (DISPATCH, (X, GATES, None, 2, 0, False), "capacity is 0"),
        (DISPATCH, (X, GATES, None, 2, 2**29, True), "4 × 536870912 rows, which overflows"),
        (DISPATCH, (X, GATES[:2], None, 2, 2, True), r"gate_logits is float32\[2, 4\].*\[3, 8\]"),
        (DISPATCH, (X, GATES, X[0], 2, 2, True), r"corr_bias is float32\[8\]"),
        (DISPATCH, (X, GATES.half(), None, 2, 2, True), "gate_logits is float16"),
        ("moe_combine", (X, GATES, ROWS.T), r"scatter_index is int32\[4, 3\]"),
        ("moe_combine", (X, GATES.half(), ROWS), "combine_weights is float16"),
        ("moe_sum", (X,), "input has 2 dimensions"),
        ("moe_sum", (ROWS[None],), "input is int32"),
    ],
)
def test_bad_arguments_are_refused_with_their_values(name, arguments, message):
    with pytest.raises(InvalidArgumentError, match=f"{name}: .*{message}"):
        getattr(ops, name)(*arguments)
