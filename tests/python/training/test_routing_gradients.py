"""Autograd through the routing ops, and what a definition's `gradient` promises of any op."""

import dataclasses

import pytest
import torch
from differentiable import (
    assert_same_gradients,
    combined,
    gradients,
    launched_by,
    route_weights,
    saved_by,
)
from op_samples import as_tuple, bits, sample, unwritten
from sorting_golden import moe_gate_dispatch
from torch.utils import checkpoint

import tilemoe
from tilemoe import _autograd, ops
from tilemoe.definitions import DEFINITIONS


def random(*shape, dtype=torch.float32, device="cpu"):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).to(device, dtype).requires_grad_()


ROUTERS = {
    "topk_softmax": (lambda z, _: ops.topk_softmax(z, 3), {}),
    "topk_softmax, renormalised": (lambda z, _: ops.topk_softmax(z, 3, True), {"renormalize": 1}),
    "torch.ops": (lambda z, _: torch.ops.tilemoe.topk_softmax(z, 3), {}),
    "grouped_topk": (
        lambda z, _: ops.grouped_topk(z, 3, 3, 2, True, "sigmoid", 2.5),
        {"scoring": "sigmoid", "renormalize": True, "factor": 2.5},
    ),
    "biased_grouped_topk": (
        lambda z, bias: ops.biased_grouped_topk(z, bias, 3, 3, 2, False, 1.5),
        {"scoring": "sigmoid", "factor": 1.5},
    ),
    "topk_route": (
        lambda z, bias: ops.topk_route(
            z, bias, topk=3, scoring_func="sqrt_softplus", logit_cap=2.0, id_dtype="int64"
        ),
        {"scoring": "sqrt_softplus", "cap": 2.0},
    ),
}


@pytest.mark.parametrize("tokens", [0, 11])
@pytest.mark.parametrize("name", ROUTERS)
def test_routers(name, tokens, device):
    route, options = ROUTERS[name]
    logits, bias = random(tokens, 39, dtype=torch.bfloat16, device=device), random(39).to(device)
    ids = route(logits, bias)[1].cpu()
    assert_same_gradients(
        lambda z: route(z, bias)[0], lambda z: route_weights(z, ids, **options), [logits]
    )


def test_given_ids_padding_and_a_scale_for_each_expert(device):
    ids = torch.tensor([[0, 0, 4], [-1, 2, 9], [1, 2, 3], [-1, -1, -1]])
    padding = torch.tensor([False, False, True, False])
    given = {"given_ids": ids.to(device), "padding": padding.to(device), "renormalize": True}
    assert_same_gradients(
        lambda z, scale: ops.topk_route(z, None, scale, topk=3, **given)[0],
        lambda z, scale: route_weights(
            z, ids.masked_fill(padding[:, None], -1), renormalize=True, scale=scale
        ),
        [random(4, 5, device=device), random(5, device=device)],
        1e-5,
    )


def test_a_selection_bias_gets_no_gradient_and_asks_for_none():
    logits, bias = random(4, 6), random(6)
    assert not ops.topk_route(logits.detach(), bias, topk=2)[0].requires_grad
    ops.topk_route(logits, bias, topk=2)[0].square().sum().backward()
    assert bias.grad is None
    assert logits.grad.abs().sum() > 0


@pytest.mark.parametrize("tokens", [0, 5])
def test_moe_sum(tokens, device):
    rows = random(tokens, 3, 13, dtype=torch.bfloat16, device=device)
    assert_same_gradients(ops.moe_sum, lambda rows: rows.sum(1), [rows], 0)


@pytest.mark.parametrize("use_pad", [False, True])
@pytest.mark.parametrize(("tokens", "capacity"), [(0, 1), (13, 3), (13, 13)])
def test_paddles_layer(tokens, capacity, use_pad, device):
    """The factors stand for experts. A capacity of 3 drops most routes."""

    def ours(x, logits):
        rows, weights, index, _, _ = ops.moe_gate_dispatch(
            x, logits.exp(), None, 2, capacity, use_pad
        )
        factors = torch.arange(1, len(rows) + 1, device=device)[:, None]
        return ops.moe_combine(rows * factors, weights, index.T)

    def reference(x, logits):
        routes = moe_gate_dispatch(x.detach(), logits.detach().exp(), None, 2, capacity, use_pad)
        weights = logits.exp().gather(1, routes[4].long()) * (routes[1] != 0)
        return x * (weights * (routes[2].T + 1)).sum(1, keepdim=True)

    inputs = [random(tokens, 7, device=device), random(tokens, 5, device=device)]
    assert_same_gradients(ours, reference, inputs, 1e-5)


INDEX = torch.tensor([[0, 0], [3, -1], [0, 9]])


def test_moe_combine_with_repeated_and_missing_rows(device):
    inputs = [random(5, 9, dtype=torch.float16, device=device), random(3, 2, device=device)]
    assert_same_gradients(
        lambda x, weights: ops.moe_combine(x, weights, INDEX.to(device)),
        lambda x, weights: combined(x, weights, INDEX),
        inputs,
    )


def test_only_what_the_wanted_gradients_need_is_saved_and_run():
    x, weights = random(5, 9), random(3, 2)
    _, saved = saved_by(lambda: ops.moe_combine(x, weights.detach(), INDEX))
    assert [t.shape for t in saved] == [(3, 2), (3, 2)]
    assert saved_by(lambda: ops.moe_sum(x[None]))[1] == []
    with torch.no_grad():
        assert saved_by(lambda: ops.moe_combine(x, weights, INDEX))[1] == []

    rows, weights, *_ = ops.moe_gate_dispatch(x, torch.rand(5, 4), None, 2, 5, False)
    assert (rows.requires_grad, weights.requires_grad) == (True, False)
    assert launched_by(rows.sum().backward) == ["moe_gate_dispatch_backward"]


def test_an_overwritten_input_and_a_second_derivative_are_refused():
    logits = random(4, 6)
    scaled = logits * 1
    weights = ops.topk_softmax(scaled, 2)[0]
    [first] = torch.autograd.grad(weights.square().sum(), logits, create_graph=True)
    with pytest.raises(tilemoe.Error, match="topk_route_backward has no gradient"):
        first.sum().backward(retain_graph=True)
    scaled.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        weights.sum().backward()


def routed(x, logits):
    weights = ops.grouped_topk(logits, 2, 1, 1, True, "sigmoid", 1.5)[0]
    rows, _, index, _, _ = ops.moe_gate_dispatch(x, logits.detach(), None, 2, 4, True)
    return ops.moe_sum(ops.moe_combine(rows.sin(), weights, index.T).view(-1, 2, 4))


def saving_our_ops():
    def policy(_, op, *arguments, **keywords):
        return op.namespace == "tilemoe"

    return checkpoint.create_selective_checkpoint_contexts(policy)


ENGINES = {
    "aot_eager": lambda f: torch.compile(f, backend="aot_eager", fullgraph=True, dynamic=True),
    "checkpoint": lambda f: lambda *a: checkpoint.checkpoint(f, *a, use_reentrant=False),
    "selective": lambda f: (
        lambda *a: checkpoint.checkpoint(f, *a, use_reentrant=False, context_fn=saving_our_ops)
    ),
}


@pytest.mark.parametrize("engine", ENGINES)
def test_engines_give_the_same_bits(engine):
    torch._dynamo.reset()
    function = ENGINES[engine](routed)
    for tokens in 7, 9:
        inputs = random(tokens, 8), random(tokens, 5)
        expected = gradients(routed(*inputs), inputs)
        torch.testing.assert_close(gradients(function(*inputs), inputs), expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", [name for name, op in DEFINITIONS.items() if op.gradient])
def test_an_op_gives_the_same_outputs_when_a_gradient_is_wanted(name):
    function = getattr(ops, name)
    with sample(name) as arguments:
        expected, unspecified = as_tuple(function(*arguments)), unwritten(name, arguments)
        arguments[0].requires_grad_()
        outputs = as_tuple(function(*arguments))
        assert outputs[0].grad_fn is not None
        for got, wanted, skipped in zip(outputs, expected, unspecified, strict=True):
            assert got is wanted is None or ((bits(got) == bits(wanted)) | skipped).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"op": "moe_sum_backwards"}, "which is no op"),
        ({"with": {}}, "whose topk has no value"),
        ({"with": {"topk": "K", "rows": "T"}}, "which has no argument rows"),
        ({"with": {"topk": "Q + 1"}}, "but the forward pass has no Q"),
        ({"gives": {"grad_x": "grad_input"}}, "which does not return grad_x"),
    ],
)
def test_a_fault_in_a_definitions_gradient_is_named(call, message):
    op = DEFINITIONS["moe_sum"]
    faulty = op.gradient | {"backward": [op.gradient["backward"][0] | call]}
    with pytest.raises(tilemoe.Error, match=f"moe_sum.yaml: its gradient calls .*, {message}"):
        _autograd.Gradient(dataclasses.replace(op, gradient=faulty))
