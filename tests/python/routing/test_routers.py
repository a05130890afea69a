"""topk_softmax, grouped_topk and biased_grouped_topk."""

import json
import math

import pytest
import torch
from st_goldens import golden

import tilemoe
from tilemoe import ops
from tilemoe.cli import main

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
GROUPED = ["softmax", "sigmoid", "biased"]
ROUTERS = ["topk_softmax", *GROUPED]


def call_of(router, logits, topk, groups=1, kept=1, renormalize=True, bias=None):
    if router == "topk_softmax":
        return router, (logits, topk, renormalize)
    if router != "biased":
        return "grouped_topk", (logits, topk, groups, kept, renormalize, router, 2.5)
    bias = torch.zeros(logits.shape[1]) if bias is None else bias
    bias = bias.to(logits.device)
    return "biased_grouped_topk", (logits, bias, topk, groups, kept, renormalize, 2.5)


def route(*arguments, **named):
    op, arguments = call_of(*arguments, **named)
    return [out.cpu() for out in getattr(ops, op)(*arguments)]


def check(*arguments, **named):
    weights, *integers = route(*arguments, **named)
    op, arguments = call_of(*arguments, **named)
    expected_weights, *expected = golden("routers", op, *arguments)
    assert [t.tolist() for t in integers] == [t.tolist() for t in expected]
    torch.testing.assert_close(weights.double(), expected_weights, rtol=5e-6, atol=1e-30)
    return weights, integers[0]


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize("router", ROUTERS)
@pytest.mark.parametrize("experts", [1, 31, 33, 128, 129, 256, 257, 896, 1023, 1025, 4096, 8192])
def test_any_number_of_experts(device, router, experts):
    logits = normal(5, experts)
    logits[0, -1] = 9
    for dtype, topk in zip(DTYPES, (32, 3, 8), strict=True):
        _, ids = check(router, logits.to(device, dtype), min(topk, experts), renormalize=topk != 3)
        assert ids[0, 0] == experts - 1


@pytest.mark.parametrize("router", GROUPED)
@pytest.mark.parametrize(
    ("groups", "size", "kept"),
    [
        (8, 32, 4),  # The largest for the small keys, then one step past each bound.
        (9, 32, 4),
        (8, 33, 4),
        (8, 32, 5),
        (7, 5, 2),
        (4, 8, 4),
        (8, 1, 4),
        (150, 1, 70),
        (100, 3, 33),
        (3, 700, 2),
    ],
)
def test_any_groups(device, router, groups, size, kept):
    bias = normal(groups * size) / 4 - 1
    for dtype in DTYPES:
        logits = normal(6, groups * size).to(device, dtype)
        check(router, logits, min(8, kept * size), groups, kept, bias=bias)


@pytest.mark.parametrize("router", ROUTERS)
@pytest.mark.parametrize(("experts", "groups"), [(96, 8), (600, 12)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_lowest_index_wins_ties(device, router, experts, groups, dtype):
    logits = normal(8, experts).round().clamp(-1, 2)
    logits[0] = 0.0
    logits[0, ::2] = -0.0
    _, ids = check(router, logits.to(device, dtype), 16, groups, 3)
    assert ids[0].tolist() == list(range(16))


@pytest.mark.parametrize("router", ROUTERS)
@pytest.mark.parametrize(("experts", "groups"), [(8, 2), (256, 8), (8192, 16)])
@pytest.mark.parametrize("renormalize", [False, True])
def test_non_finite_logits_give_distinct_ids_and_finite_weights(
    device, router, experts, groups, renormalize
):
    logits = normal(7, experts)
    logits[0], logits[1], logits[2], logits[3] = math.nan, math.inf, -math.inf, -math.nan
    logits[3, -2:] = -math.inf
    logits[4, 0] = math.nan
    logits[5, 5] = math.inf
    for dtype in DTYPES:
        weights, ids = check(router, logits.to(device, dtype), 4, groups, 2, renormalize)
        assert weights.isfinite().all()
        assert all(len(set(row)) == 4 for row in ids.tolist())
        assert ids[:3].tolist() == [[0, 1, 2, 3]] * 3
        assert ids[3].tolist() == [experts - 2, experts - 1, 0, 1]
        assert 0 not in ids[4]


@pytest.mark.parametrize("router", ROUTERS)
@pytest.mark.parametrize("stride", [64, 32, 16])
def test_the_best_experts_may_all_fall_to_one_lane(device, router, stride):
    logits = normal(3, 2048) / 4 - 2
    logits[:, 5::stride] += 4
    for dtype, topk in zip(DTYPES, (32, 5, 9), strict=True):
        _, ids = check(router, logits.to(device, dtype), topk)
        assert (ids % stride == 5).all()


@pytest.mark.parametrize("router", ROUTERS[:3])
def test_extreme_and_neighbouring_logits_keep_their_order(device, router):
    for dtype in DTYPES:
        info = torch.finfo(dtype)
        tiniest = info.smallest_normal * info.eps
        row = [info.min, -1 - info.eps, -1, -tiniest, 0, tiniest, 1, 1 + info.eps, info.max]
        _, ids = check(router, torch.tensor([row], dtype=dtype, device=device), 9)
        assert ids[0].tolist() == list(range(8, -1, -1))


@pytest.mark.parametrize("experts", [256, 384])
def test_a_large_batch_has_the_bits_of_a_small_one(device, experts):
    topk = 1 if device.type == "cpu" else 8  # The twin takes its time over every round.
    logits, bias = normal(101, experts).to(device), normal(experts) / 4
    rows = torch.arange(70000) % 101
    for router in ["biased"] if device.type == "cpu" else ROUTERS:
        settings = {"topk": topk, "bias": bias, "renormalize": False}
        check(router, logits[:1], **settings)
        weights, ids = check(router, logits, **settings)
        many = route(router, logits[rows], **settings)
        assert torch.equal(many[0], weights[rows])
        assert torch.equal(many[1], ids[rows])


@pytest.mark.parametrize("router", ROUTERS)
def test_strides_are_followed(device, router):
    buffer = torch.full((4, 16), 1e9, device=device)
    buffer[:, :8] = normal(4, 8)
    check(router, buffer[:, :8], 2, 2, 1)
    check(router, normal(8, 4).to(device).T, 2, 2, 1)


@pytest.mark.parametrize("router", ROUTERS)
def test_zero_tokens(device, router):
    assert {out.shape for out in route(router, torch.empty(0, 8, device=device), 2)} == {(0, 2)}


def test_rows_past_2_to_the_31(gpu):
    logits = torch.empty(3, 2**30 + 8, dtype=torch.bfloat16, device=gpu)[:, :256]
    logits.copy_(normal(3, 256))
    for router in ROUTERS:
        check(router, logits, 8, 8, 4)


@pytest.mark.parametrize(
    ("router", "change", "message"),
    [
        ("topk_softmax", {"topk": 65}, "topk_softmax: topk is 65, but gating_output has 64 exp"),
        ("topk_softmax", {"topk": 33}, "topk is 33, outside 1 to 32"),
        ("sigmoid", {"topk": 0}, "topk is 0, outside 1 to 32"),
        ("sigmoid", {"groups": 0}, "num_expert_group is 0, which does not divide 64 experts"),
        ("biased", {"groups": 5}, "num_expert_group is 5, which does not divide 64 experts"),
        ("softmax", {"groups": 4, "kept": 5}, "topk_grp is 5, outside 1 to num_expert_group = 4"),
        ("biased", {"kept": 0}, "topk_group is 0"),
        ("softmax", {"groups": 32, "topk": 3}, "topk is 3, but 1 groups of 2 hold 2 experts"),
        ("tanh", {}, "scoring_func is 'tanh', but must be one of softmax, sigmoid"),
        ("biased", {"bias": torch.zeros(63)}, r"correction_bias is float32\[63\], but must"),
        ("biased", {"bias": torch.zeros(64).half()}, "correction_bias is float16, but must"),
        ("softmax", {"logits": torch.zeros(2, 8193)}, "has 8193 experts, outside 1 to 8192"),
    ],
)
def test_bad_arguments_are_named(router, change, message):
    with pytest.raises(tilemoe.InvalidArgumentError, match=message):
        route(router, **{"logits": torch.zeros(2, 64), "topk": 2} | change)


@pytest.mark.parametrize("model", ["deepseek_v3", "qwen3_moe", "mixtral"])
def test_the_routers_of_transformers_agree(device, model):
    modeling = pytest.importorskip(f"transformers.models.{model}.modeling_{model}")
    torch.manual_seed(0)
    if model == "deepseek_v3":
        config = modeling.DeepseekV3Config(hidden_size=128)
        module = modeling.DeepseekV3TopkRouter(config)
        bias = module.e_score_correction_bias.normal_(std=0.1).to(device)
    elif model == "qwen3_moe":
        config = modeling.Qwen3MoeConfig(hidden_size=128)
        module = modeling.Qwen3MoeTopKRouter(config)
    else:
        config = modeling.MixtralConfig(hidden_size=128)
        module = modeling.MixtralTopKRouter(config)
    with torch.no_grad():
        module.weight.normal_(std=0.1)
        logits, weights, ids = module(torch.randn(100, 128))

    logits, topk = logits.to(device), config.num_experts_per_tok
    if model == "deepseek_v3":
        settings = config.n_group, config.topk_group, config.norm_topk_prob
        ours = ops.biased_grouped_topk(logits, bias, topk, *settings, config.routed_scaling_factor)
    else:
        ours = ops.topk_softmax(logits, topk, getattr(config, "norm_topk_prob", True))

    def by_expert(weights, ids):  # DeepSeek's choices are in no order.
        return torch.zeros(logits.shape).scatter(1, ids.cpu().long(), weights.cpu())

    torch.testing.assert_close(by_expert(*ours[:2]), by_expert(weights, ids), rtol=5e-6, atol=0)


def test_the_benchmark_checks_and_times_its_cases(capsys):
    cases = ["topk_softmax-1", "biased_grouped_topk-1", "quantize-per_1x128-1"]
    pattern = f"^({'|'.join(cases)})$"
    assert main(["bench", "routing", "--device", "cpu", "--filter", pattern, "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)
    assert [row["case"] for row in rows] == cases
    assert all(min(row["us"], row["floor_us"], row["peers"]["torch"]) > 0 for row in rows)
