"""The generic binding, with the exchange ops standing for any op."""

import inspect

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import tilemoe
from tilemoe import ops
from tilemoe.definitions import DEFINITIONS

IDS = [[0, 1], [1, 3], [-1, 2]]


def test_every_definition_has_a_function_and_two_overloads():
    assert {"dispatch_layout", "notify_dispatch", "dispatch", "combine"} <= set(DEFINITIONS)
    for name, op in DEFINITIONS.items():
        parameters = list(inspect.signature(getattr(ops, name)).parameters)
        assert parameters == [*op.parameters, "out", "tiling_key"]
        assert op.summary in getattr(ops, name).__doc__
        # PyTorch 2.11 compiles a function wrongly if its globals claim to be a module's.
        assert "__name__" not in getattr(ops, name).__globals__
        assert sorted(getattr(torch.ops.tilemoe, name).overloads()) == ["default", "out"]


@pytest.mark.parametrize("key", [-1, 10, 11])
def test_outputs_are_returned_by_name(device, key):
    out = ops.dispatch_layout(torch.tensor(IDS, device=device), 4, rank_size=2, tiling_key=key)
    assert out.tokens_per_rank.tolist() == [2, 2]
    assert out.tokens_per_expert.tolist() == [1, 2, 1, 1]
    assert out.is_token_in_rank.tolist() == [[True, False], [True, True], [False, True]]
    assert out.token_slots[2].tolist() == [[-1, -1], [1, 1]]


def test_given_outputs_are_filled_and_the_rest_allocated(device):
    mine = torch.zeros(4, dtype=torch.int32, device=device)
    out = ops.dispatch_layout(
        torch.tensor(IDS, device=device), 4, 2, out={"tokens_per_expert": mine}
    )
    assert out.tokens_per_expert is mine
    assert mine.tolist() == [1, 2, 1, 1]
    assert out.tokens_per_rank.tolist() == [2, 2]


def test_strides_that_a_kernel_cannot_follow_are_copied(device):
    with tilemoe.LocalGroup(1, num_experts=4, hidden=5, max_tokens=3, device=device) as (group,):
        x = torch.randn(5, 3, device=device).bfloat16().T
        assert torch.equal(group.dispatch(x, torch.tensor(IDS, device=device)).x, x)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_experts": 0}, "dispatch_layout: num_experts is 0"),
        ({"rank_size": 0, "out": {}}, "rank_size is 0"),
        ({"topk_ids": torch.zeros(3), "out": {}}, "topk_ids has 1 dimensions"),
        ({"topk_ids": torch.zeros(3, 2, dtype=torch.float64)}, "topk_ids is Double"),
        ({"tiling_key": 5}, "tiling key 5 does not fit"),
        (
            {"out": {"tokens_per_rank": torch.zeros(2)}},
            r"tokens_per_rank is float32\[2\], but must",
        ),
        ({"out": {"counts": torch.zeros(2)}}, r"out names \['counts'\]"),
        ({"out": torch.zeros(2)}, "out has 1 tensors"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(tilemoe.InvalidArgumentError, match=message):
        ops.dispatch_layout(
            **{"topk_ids": torch.tensor(IDS), "num_experts": 4, "rank_size": 2} | change
        )


def test_a_missing_argument_or_group_is_named():
    x, ids = torch.zeros(3, 4), torch.tensor(IDS)
    with pytest.raises(TypeError, match="missing the argument 'group'"):
        ops.dispatch(x, ids, num_experts=4)
    with pytest.raises(ValueError, match="dispatch: there is no open group named 'nonesuch'"):
        ops.dispatch(x, ids, group="nonesuch", num_experts=4)


def test_tensors_on_different_devices_are_refused(gpu):
    with pytest.raises(tilemoe.InvalidArgumentError, match="tokens_per_rank is on cpu"):
        ops.dispatch_layout(
            torch.tensor(IDS, device=gpu), 4, 2, out={"tokens_per_rank": torch.zeros(2).int()}
        )


def test_a_meta_tensor_beside_real_ones_gives_no_unfilled_output():
    x = torch.zeros(3, 8, dtype=torch.bfloat16)
    meta = x.to("meta")
    assert ops.linear(meta, meta).is_meta
    with pytest.raises(tilemoe.InvalidArgumentError, match="w is on meta, but x is on cpu"):
        ops.linear(x, meta)
    with pytest.raises(tilemoe.InvalidArgumentError, match="x is on meta, but y is on cpu"):
        ops.linear(meta, meta, out=x.new_empty(3, 3))


def test_a_dtype_and_its_name_are_told_apart():
    x = torch.zeros(3, 8, dtype=torch.bfloat16)
    with pytest.raises(tilemoe.InvalidArgumentError, match=r"dtype is 'int8', not a torch\.dtype"):
        ops.quantize(x, dtype="int8")
    with pytest.raises(tilemoe.InvalidArgumentError, match=r"is torch\.float32, not a string"):
        ops.linear(x, x, out_dtype=torch.float32)


def test_shapes_are_inferred_alike_over_real_and_symbolic_sizes():
    def shapes(group, x, ids):
        sent = ops.dispatch(x, ids, group=group, num_experts=4)
        y = ops.combine(sent.recv_x, sent.token_slots_out, sent.rank_counts_out, group=group)
        return [t if t is None else (tuple(t.shape), t.dtype) for t in (*sent, y)]

    with tilemoe.LocalGroup(1, num_experts=4, hidden=8, max_tokens=5, device="cpu") as (group,):
        x, ids = torch.zeros(3, 8, dtype=torch.float16), torch.tensor(IDS)
        real = shapes(group, x, ids)
        with FakeTensorMode(shape_env=ShapeEnv()) as mode:
            fake = shapes(group, *(mode.from_tensor(t, static_shapes=False) for t in (x, ids)))
    assert isinstance(fake[-1][0][0], torch.SymInt)
    assert fake == real


def test_a_plan_is_reused_only_by_a_call_that_it_fits(device):
    def counts(ids, experts, **options):
        return ops.dispatch_layout(ids, experts, 2, **options).tokens_per_expert

    square = torch.tensor([[0, 1, 1], [3, 3, 3], [2, 0, 0]], device=device)
    first = counts(square[:, :2], 4)
    # Each call differs from the last in one way: data, strides, shape, attribute, dtype, key.
    assert counts(square[:, 1:], 4).tolist() == [2, 2, 0, 2]
    assert counts(square.T[:, :2], 4).tolist() == [1, 2, 0, 3]
    assert counts(square.T, 4).tolist() == [3, 2, 1, 3]
    assert counts(square.T, 3).tolist() == [3, 2, 1]
    assert counts(square.int().T, 3).tolist() == [3, 2, 1]
    with pytest.raises(tilemoe.InvalidArgumentError, match="tiling key 99"):
        counts(square.int().T, 3, tiling_key=99)
    assert first.tolist() == [2, 1, 1, 2]


def test_a_plan_does_not_outlive_its_group(device):
    ids, x = torch.tensor(IDS, device=device), torch.randn(3, 8, device=device).bfloat16()
    for max_tokens in 3, 5:
        settings = {"num_experts": 4, "hidden": 8, "max_tokens": max_tokens, "name": "again"}
        with tilemoe.LocalGroup(1, device=device, **settings) as (group,):
            received = ops.dispatch(x, ids, group=group, num_experts=4).recv_x
            assert len(received) == max_tokens
            assert torch.equal(received[:3], x)
