"""Each function by position and by AITER's names, on examples worked by hand."""

import math

import pytest
import torch

import tilemoe
from tilemoe.compat import aiter

IDS = [[0, 1], [0, 2], [0, 1]]


@pytest.fixture(params=["by position", "by name"])
def call(request):
    if request.param == "by name":
        return lambda function, **arguments: function(**arguments)
    return lambda function, **arguments: function(*arguments.values())


def ints(device, *shape):
    return torch.full(shape, -7, dtype=torch.int32, device=device)


def logarithms(device, rows):
    return torch.tensor(rows, device=device).log()


def test_topk_softmax_leaves_the_columns_of_shared_experts(device, call):
    weights, ids, places = ints(device, 2, 3).float(), ints(device, 2, 4), ints(device, 2, 2)
    call(
        aiter.topk_softmax,
        topk_weights=weights[:, :2],
        topk_indices=ids[:, :2],
        token_expert_indices=places,
        gating_output=logarithms(device, [[1, 2, 3, 4], [5, 1, 3, 1]]),
        need_renorm=False,
    )
    torch.testing.assert_close(weights.cpu(), torch.tensor([[0.4, 0.3, -7], [0.5, 0.3, -7]]))
    assert ids.tolist() == [[3, 2, -7, -7], [0, 2, -7, -7]]
    assert places.tolist() == [[0, 2], [1, 3]]


@pytest.mark.parametrize(("scoring", "last"), [("sigmoid", [0.8, 0.5]), ("", [-7, -7])])
def test_topk_softmax_with_shared_experts_and_longer_buffers(device, call, scoring, last):
    weights, ids, places = ints(device, 3, 3).float(), ints(device, 3, 3), ints(device, 4, 2)
    call(
        aiter.topk_softmax,
        topk_weights=weights,
        topk_indices=ids[:, :2],
        token_expert_indices=places,
        gating_output=logarithms(device, [[1, 2, 3, 4, 4], [5, 1, 3, 1, 1]]),
        need_renorm=False,
        num_shared_experts=1,
        shared_expert_scoring_func=scoring,
    )
    expected = [[0.4, 0.3, last[0]], [0.5, 0.3, last[1]], [-7] * 3]
    torch.testing.assert_close(weights.cpu(), torch.tensor(expected))
    assert ids.tolist() == [[3, 2, -7], [0, 2, -7], [-7] * 3]
    assert places.tolist() == [[0, 2], [1, 3], [-7, -7], [-7, -7]]


@pytest.mark.parametrize(
    ("is_softmax", "expected"), [(True, [0.8, 0.2]), (False, [8 / 13, 5 / 13])]
)
def test_grouped_topk_by_todays_names_into_longer_buffers(device, call, is_softmax, expected):
    weights, ids = ints(device, 2, 2).float(), ints(device, 2, 2)
    logits = logarithms(device, [[3, 2, 1, 4]])
    rest = {"topk_weights": weights, "topk_ids": ids, "num_expert_group": 2, "topk_group": 1}
    call(aiter.grouped_topk, gating_output=logits, **rest, need_renorm=True, is_softmax=is_softmax)
    assert ids.tolist() == [[3, 2], [-7, -7]]
    torch.testing.assert_close(weights.cpu(), torch.tensor([expected, [-7, -7]]))

    inputs = {"gating_output": logits, "correction_bias": torch.zeros(4, device=device)}
    call(aiter.biased_grouped_topk, **inputs, **rest, need_renorm=True)
    assert ids.tolist() == [[0, 1], [-7, -7]]
    torch.testing.assert_close(weights.cpu(), torch.tensor([[9 / 17, 8 / 17], [-7, -7]]))


@pytest.mark.parametrize(
    ("optional", "expected"),
    [({}, [0.8, 0.2]), ({"scoring_func": "sigmoid", "routed_scaling_factor": 13}, [8.0, 5.0])],
)
def test_grouped_topk(device, call, optional, expected):
    weights, ids = ints(device, 1, 2).float(), ints(device, 1, 2)
    call(
        aiter.grouped_topk,
        gating_output=logarithms(device, [[3, 2, 1, 4]]),
        topk_weights=weights,
        topk_ids=ids,
        num_expert_group=2,
        topk_grp=1,
        need_renorm=True,
        **optional,
    )
    assert ids.tolist() == [[3, 2]]
    torch.testing.assert_close(weights.cpu(), torch.tensor([expected]))


def test_biased_grouped_topk_with_negative_keys(device, call):
    weights, ids = ints(device, 1, 2).float(), ints(device, 1, 2)
    call(
        aiter.biased_grouped_topk,
        gating_output=torch.zeros(1, 4, device=device),
        correction_bias=torch.tensor([-1.0, -1, -2, -2], device=device),
        topk_weights=weights,
        topk_ids=ids,
        num_expert_group=2,
        topk_group=1,
        renormalize=False,
        routed_scaling_factor=3,
    )
    assert ids.tolist() == [[0, 1]]
    assert weights.tolist() == [[1.5, 1.5]]


@pytest.mark.parametrize("spare", [0, 3])
def test_moe_align_block_size(device, call, spare):
    routes, total = ints(device, 9 + spare), ints(device, 1)
    experts, counts = ints(device, 2, 5 + spare)
    call(
        aiter.moe_align_block_size,
        topk_ids=torch.tensor(IDS, dtype=torch.int32, device=device),
        num_experts=3,
        block_size=2,
        sorted_token_ids=routes,
        experts_ids=experts,
        token_nums=counts,
        num_tokens_post_pad=total,
    )
    assert routes.tolist() == [0, 2, 4, 6, 1, 5, 3, 6, 6] + [-7] * spare
    assert experts.tolist() == [0, 0, 1, 2, -1] + [-7] * spare
    assert counts[:4].tolist() == [3, 1, 2, 1]
    assert total.item() == 8


def test_moe_sum(device, call):
    output = torch.full((2, 2), math.nan, device=device)
    call(aiter.moe_sum, input=torch.arange(12.0, device=device).view(2, 3, 2), output=output)
    assert output.tolist() == [[6, 9], [24, 27]]


def test_moe_sorting(device, call):
    given = {
        "topk_ids": torch.tensor(IDS, dtype=torch.int32, device=device),
        "topk_weights": torch.tensor([[1.0, 2], [3, 4], [5, 6]], device=device),
        "num_experts": 3,
        "model_dim": 5,
        "moebuf_dtype": torch.bfloat16,
    }
    assert call(aiter.moe_sorting, **given)[3].item() == 3 * 32

    mask = torch.tensor([0, 1, 1], dtype=torch.int32, device=device)
    routes, weights, experts, total, buffer = call(
        aiter.moe_sorting, **given, block_size=2, expert_mask=mask
    )
    assert total.item() == 4
    assert routes[:4].tolist() == [1 << 24, (1 << 24) + 2, (1 << 24) + 1, (2 << 24) + 3]
    assert weights[:4].tolist() == [2, 6, 4, 0]
    assert experts[:2].tolist() == [0, 1]
    torch.testing.assert_close(buffer.cpu(), torch.zeros(3, 5, dtype=torch.bfloat16))

    two = torch.tensor([2], dtype=torch.int32, device=device)
    later = {"num_local_tokens": two, "dispatch_policy": 2, "return_local_topk_ids": False}
    _, weights, _, total, buffer = call(
        aiter.moe_sorting, **given, block_size=1, expert_mask=None, **later, accumulate=False
    )
    assert (weights[: total.item()].tolist(), buffer.shape) == ([1, 3, 2, 4], (0, 0))


def test_outputs_that_do_not_fit_are_named():
    logits, ids = torch.zeros(3, 8), ints("cpu", 3, 2)
    with pytest.raises(tilemoe.InvalidArgumentError, match=r"topk_weights has shape \[6\]"):
        aiter.grouped_topk(logits, torch.zeros(6), ids, 2, 1, True)
    with pytest.raises(tilemoe.InvalidArgumentError, match=r"float32\[2, 2\], but .*\[3, 2\]"):
        aiter.topk_softmax(torch.zeros(2, 2), ids, ids.clone(), logits, True)
    with pytest.raises(tilemoe.InvalidArgumentError, match=r"ids is int32\[8\], but .*\[9\]"):
        aiter.moe_align_block_size(ids, 3, 2, ints("cpu", 8), *ints("cpu", 2, 5), ints("cpu", 1))
    with pytest.raises(tilemoe.InvalidArgumentError, match=r"into 3 columns.* into 2"):
        aiter.topk_softmax(torch.zeros(3, 2), ids, ids.clone(), logits, True, 1, "sigmoid")
    with pytest.raises(tilemoe.InvalidArgumentError, match="does not support flat"):
        aiter.moe_sorting(ids, ids.float(), 8, 1, torch.float16, flat=True)
    with pytest.raises(TypeError, match="both topk_grp and topk_group"):
        aiter.grouped_topk(logits, ids.float(), ids, 2, topk_grp=1, topk_group=1, need_renorm=True)
    with pytest.raises(tilemoe.InvalidArgumentError, match="block_size is 0"):
        aiter.moe_align_block_size(ids, 3, 0, *ints("cpu", 3, 9), ints("cpu", 1))
