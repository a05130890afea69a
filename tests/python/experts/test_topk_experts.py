"""fused_topk_experts against the two ops that it stands for. tests/st has its golden."""

import warnings

import pytest
import torch
from experts_support import FP8, Experts

from tilemoe import ops

# Each takes another way through the selection: experts, top-k, groups and those kept.
CHOICES = {
    "few": (5, 2, 1, 1),
    "many": (300, 3, 1, 1),
    "small groups": (24, 4, 8, 4),
    "other groups": (36, 3, 12, 5),
}


def fused(experts, logits, *choice, **options):
    scales = {"w1_scale": experts.w1_scale, "w2_scale": experts.w2_scale}
    names = ("topk", "num_expert_group", "topk_group", "renormalize")
    options |= scales | dict(zip(names, choice, strict=False))
    return ops.fused_topk_experts(experts.x, experts.w1, experts.w2, logits, **options)


@pytest.mark.parametrize("tokens", [1, 4, 5, 16, 17])
@pytest.mark.parametrize("scoring", ["softmax", "sigmoid", "biased"])
@pytest.mark.parametrize("sizes", CHOICES.values(), ids=CHOICES)
def test_the_bits_are_those_of_choosing_first(device, sizes, scoring, tokens):
    experts = Experts(device, tokens=tokens, experts=sizes[0], hidden=8, intermediate=8)
    logits = torch.randn(tokens, sizes[0] + 1, device=device).mul(2).round()[:, 1:]  # With ties.
    logits[0, 1] = torch.nan
    choice = (*sizes[1:], tokens % 2 == 0)
    if scoring == "biased":
        bias = torch.randn(sizes[0], device=device)
        experts.weights, experts.ids = ops.biased_grouped_topk(logits, bias, *choice, 2.5)
        options = {"scoring_func": "sigmoid", "correction_bias": bias}
    else:
        experts.weights, experts.ids = ops.grouped_topk(logits, *choice, scoring, 2.5)
        options = {"scoring_func": scoring}
    y = fused(experts, logits, *choice, routed_scaling_factor=2.5, **options)
    assert y.abs().sum(1).all()
    assert torch.equal(y, experts.run())


def test_block_scales_and_a_result_in_place(device):
    experts = Experts(device, FP8, tokens=3)
    logits = torch.randn(3, experts.experts, device=device)
    experts.weights, experts.ids, _ = ops.topk_softmax(logits, 2, False)
    expected = experts.run()
    experts.check(expected)
    assert torch.equal(fused(experts, logits, 2, out=experts.x), expected)


@pytest.mark.parametrize(("platform", "most"), [("H100", 16), ("MI300X", 8)])
def test_a_few_tokens_are_routed_and_sorted_in_one_launch(run, platform, most):
    def launches(op, tokens, topk):
        sizes = [f"T={tokens}", "E=128", "D=2048", "N=1536", "I=768", topk]
        return len(run("tiling", op, *sizes, "--platform", platform, "--json")["launches"])

    alone = launches("fused_experts", most, "K=8")
    assert launches("fused_topk_experts", most, "topk=8") == alone
    assert launches("fused_topk_experts", most + 1, "topk=8") == alone + 1


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid", "biased"])
@pytest.mark.parametrize("sizes", CHOICES.values(), ids=CHOICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_padding_leaves_the_bits_of_the_other_rows(device, sizes, scoring, dtype):
    """The padded routers, and the general one that group_best takes, agree with the three ops."""
    experts = Experts(device, tokens=6, experts=sizes[0], hidden=8, intermediate=8)
    logits = torch.randn(6, sizes[0], device=device).mul(8).round().div(4).to(dtype)
    logits[0, 1] = torch.nan
    padding = torch.arange(6, device=device) % 4 == 1
    five = torch.tensor([5], dtype=torch.int32, device=device)
    marks = {"padding": torch.arange(6, device=device) == 1, "num_tokens": five}  # The same rows.
    bias = torch.randn(sizes[0], device=device) if scoring == "biased" else None
    options = {"scoring_func": scoring.replace("biased", "sigmoid"), "correction_bias": bias}
    for renormalize in False, True:
        choice = (*sizes[1:], renormalize)
        if bias is None:
            weights, ids = ops.grouped_topk(logits, *choice, scoring)
        else:
            weights, ids = ops.biased_grouped_topk(logits, bias, *choice)
        named = dict(zip(("topk", "num_expert_group", "topk_group"), sizes[1:], strict=True))
        named |= marks | options | {"renormalize": renormalize}
        for best in 0, 1 if bias is None else 2:
            got = ops.topk_route(logits, group_best=best, **named)
            assert torch.equal(got.topk_weights, weights.masked_fill(padding[:, None], 0))
            assert torch.equal(got.topk_ids, ids.masked_fill(padding[:, None], -1))
        y = fused(experts, logits, *choice, **options).masked_fill(padding[:, None], 0)
        assert torch.equal(fused(experts, logits, *choice, padding=padding, **options), y)


@pytest.mark.parametrize("constant", ["limit", "alpha"])
def test_a_constant_that_silu_ignores_is_warned_of_at_every_call(device, constant, capfd):
    """Some versions of PyTorch print an op's warning, and others raise it in Python."""
    experts = Experts(device, tokens=2, hidden=8, intermediate=8)
    for _ in range(2):
        with warnings.catch_warnings(record=True) as raised:
            warnings.simplefilter("always")
            y = experts.run(**{constant: 0.5})
        said = capfd.readouterr().err + "".join(str(warning.message) for warning in raised)
        assert f"fused_experts: {constant} is 0.5, but only" in said
    assert torch.equal(y, experts.run())
