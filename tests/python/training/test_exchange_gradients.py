"""Dispatch and combine, as each other's adjoints."""

import pytest
import torch
from differentiable import assert_equal, error, gradients, launched_by, leaf

import tilemoe
from tilemoe import ops

RANKS, EXPERTS, HIDDEN, TOPK = 3, 6, 13, 3
TOKENS = 7, 0, 4


@pytest.fixture(params=[None, 1], ids=["one node", "three nodes"])
def ranks(request, device):
    if request.param and device.type != "cpu":
        pytest.skip("GPUs on several nodes need a process for each rank")
    settings = {"num_experts": EXPERTS, "hidden": HIDDEN, "max_tokens": 7, "timeout_s": 30}
    with tilemoe.LocalGroup(RANKS, device=device, node_size=request.param, **settings) as group:
        yield group
        group.check()


def batch(rank, number, device):
    """Ids repeat or are -1, and none is the last rank's, which so receives no rows."""
    torch.manual_seed(10 * rank + number)
    x, weights = torch.randn(TOKENS[rank], HIDDEN).bfloat16(), torch.randn(TOKENS[rank], TOPK)
    ids = torch.randint(-1, 4, weights.shape)
    return x.to(device).requires_grad_(), ids.to(device), weights.to(device).requires_grad_()


def experts(x, ids, weights):
    """Expert e multiplies by e + 1. A weight of a route with no expert would show, as 0.5 x."""
    return (x * (weights * (ids + 1).where(ids >= 0, 0.5)).sum(1, keepdim=True)).to(x.dtype)


def idle(*_):
    """A copy to the host that waits behind a rank's kernel stops the others from allocating."""
    if torch.cuda.is_initialized():
        torch.cuda.current_stream().synchronize()


def of_rank(group, x, ids, weights):
    """On the CPU: ranks of one process and GPU cannot load PyTorch's kernels while one waits."""
    idle()
    rows, ids, weights = x.cpu(), ids.cpu(), weights.cpu()
    named = ids.where(ids < 0, ids + group.rank * group.experts_per_rank)
    y = experts(rows, named, weights).to(x.device)
    y.register_hook(idle)
    return y


def through_methods(group, batches, **options):
    arrivals = [group.dispatch(*each, **options) for each in batches]
    return [group.combine(of_rank(group, *got[:3]), got.handle) for got in reversed(arrivals)][::-1]


def through_ops(group, batches):
    arrivals = [ops.dispatch(*each, group=group.name, num_experts=EXPERTS) for each in batches]
    return [ops.combine(of_rank(group, *got[:3]), *got[-2:], group=group.name) for got in arrivals]


def following_handles(group, batches):
    handles = [group.dispatch(x.detach(), ids).handle for x, ids, _ in batches]
    pairs = zip(batches, handles, strict=True)
    arrivals = [group.dispatch(*each, handle=handle) for each, handle in pairs]
    return [group.combine(of_rank(group, *got[:3]), got.handle, push=True) for got in arrivals]


WAYS = {
    "exact": through_methods,
    "capacity": lambda group, batches: through_methods(group, batches, capacity=12),
    "ops": through_ops,
    "handles": following_handles,
}


@pytest.mark.parametrize("way", WAYS)
def test_three_micro_batches_are_alive_at_once(way, ranks, device):
    batches = [[batch(rank, number, device) for number in range(3)] for rank in range(RANKS)]

    def step(group):
        own = batches[group.rank]
        outputs = WAYS[way](group, own)
        return [gradients(outputs[i], own[i], seed=i) for i in (1, 0, 2)]

    results = ranks.each(step)
    assert_equal(ranks.each(step), results)
    for own, found in zip(batches, results, strict=True):
        for i, got in zip((1, 0, 2), found, strict=True):
            x, ids, weights = map(leaf, own[i])
            expected = gradients(experts(x, ids, weights * (ids >= 0)), (x, weights), seed=i)
            assert all(error(*pair) < 0.01 for pair in zip(got, expected, strict=True))


@pytest.fixture
def alone():
    torch._dynamo.reset()
    with tilemoe.LocalGroup(1, num_experts=EXPERTS, hidden=HIDDEN, max_tokens=7, device="cpu") as g:
        yield g[0]


def test_rows_that_combine_never_read_get_zeros(alone):
    x, ids, _ = batch(0, 0, "cpu")
    got = alone.dispatch(x.detach(), ids)
    rows = torch.ones(9, HIDDEN, dtype=torch.bfloat16, requires_grad=True)
    alone.combine(rows, got.handle).sum().backward()
    assert rows.grad[:, 0].tolist() == [1] * len(got.x) + [0] * (9 - len(got.x))


def test_weights_that_want_no_gradient_cost_no_exchange(alone):
    x, ids, weights = batch(0, 0, "cpu")
    got = alone.dispatch(x, ids, weights.detach())
    assert not got.topk_weights.requires_grad
    y = alone.combine(got.x, got.handle)
    assert launched_by(y.sum().backward) == ["combine_backward", "combine"]


def test_a_compiled_round_trip_has_the_same_gradients(alone):
    inputs = batch(0, 0, "cpu")
    compiled = torch.compile(through_ops, backend="aot_eager", fullgraph=True)
    expected = gradients(through_ops(alone, [inputs]), inputs)
    assert_equal(gradients(compiled(alone, [inputs]), inputs), expected)


def test_what_has_no_gradient_says_why(alone):
    x, ids, weights = batch(0, 0, "cpu")
    got = alone.dispatch(x, ids)
    with pytest.raises(tilemoe.Error, match="combine has no gradient here: it was given topk_w"):
        alone.combine(got.x, got.handle, weights).sum().backward()
    scales = torch.ones(len(x), 1, requires_grad=True)
    with pytest.raises(tilemoe.Error, match="dispatch has no gradient for scales"):
        alone.dispatch(x, ids, scales=scales).x.sum().backward()


def test_the_other_exchanges_say_that_they_have_no_gradient():
    x, ids, weights = batch(0, 0, "cpu")
    settings = {"num_experts": EXPERTS, "hidden": HIDDEN, "max_tokens": 7, "ll_max_tokens": 7}
    with tilemoe.LocalGroup(1, device="cpu", **settings) as (group,):
        with pytest.raises(tilemoe.Error, match="ll_dispatch has no gradient"):
            group.ll_dispatch(x, ids)
        got = group.ll_dispatch(x.detach(), ids)
        with pytest.raises(tilemoe.Error, match="ll_combine has no gradient"):
            group.ll_combine(got[0], got.handle, weights).sum().backward()
        got = group.dispatch_by_expert(x, ids, weights)
        with pytest.raises(tilemoe.Error, match="dispatch_by_expert has no gradient"):
            got[0].sum().backward()
        with pytest.raises(tilemoe.Error, match="combine_by_expert has no gradient"):
            group.combine_by_expert(got[0], got.handle).sum().backward()


def test_a_gradient_never_reads_a_view_that_the_backward_pass_has_overwritten():
    """The tokens want no gradient, so they arrive as views of the window."""
    x, w, grad_y = torch.randn(3, 8, 8, generator=torch.Generator().manual_seed(0)).bfloat16()
    ids, w = torch.zeros(8, 1, dtype=torch.int32), w.requires_grad_()
    with tilemoe.LocalGroup(1, num_experts=1, hidden=8, max_tokens=8, device="cpu") as (group,):

        def gradient(expert, copy):
            got = group.dispatch(x, ids, copy=copy)
            return torch.autograd.grad(group.combine(expert(got.x, w), got.handle), w, grad_y)[0]

        assert torch.equal(gradient(ops.linear, False), gradient(ops.linear, True))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            gradient(torch.matmul, False)


def test_rows_from_another_node_can_be_changed_in_place():
    def step(group):
        x = torch.ones(2, 8, dtype=torch.bfloat16, requires_grad=True)
        got = group.dispatch(x, torch.tensor([[0], [1]]))
        return torch.autograd.grad(group.combine(got.x.mul_(3), got.handle).sum(), x)[0]

    settings = {"num_experts": 2, "hidden": 8, "max_tokens": 2, "node_size": 1, "device": "cpu"}
    with tilemoe.LocalGroup(2, **settings) as ranks:
        assert (torch.cat(ranks.each(step)) == 3).all()
