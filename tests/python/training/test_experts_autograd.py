"""Autograd through the expert ops, `linear` and `rms_norm`. Their backward ops have ST cases."""

import pytest
import torch
from differentiable import (
    assert_same_gradients,
    experts,
    gradients,
    launched_by,
    route_weights,
    saved_by,
)
from torch.nn import functional

import tilemoe
from tilemoe import ops
from tilemoe.quantization import Packing, round_to_nearest

# Ids repeat and are out of range, token 3 has no route, and expert 3 is idle.
IDS = torch.tensor([[0, 0], [1, 2], [-1, 1], [7, -1], [2, 0], [1, 0], [2, 2]])


def random(*shape, dtype=torch.bfloat16, device="cpu", scale=None):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
    return (values * (scale or shape[-1] ** -0.5)).to(device, dtype).requires_grad_()


def stack(tokens=7, hidden=13, width=11, device="cpu"):
    shapes = (4, 2 * width, hidden), (4, hidden, width)
    return [
        random(tokens, hidden, device=device, scale=1),
        *(random(*s, device=device) for s in shapes),
    ]


@pytest.mark.parametrize("tokens", [0, 7])
def test_fused_experts(tokens, device):
    ids = IDS[:tokens]
    inputs = [*stack(tokens, device=device), random(tokens, 2, dtype=torch.float32, device=device)]
    inputs += [random(4, 22, device=device), random(4, 13, device=device)]
    assert_same_gradients(
        lambda x, w1, w2, p, b1, b2: ops.fused_experts(
            x, w1, w2, ids.to(device), p, w1_bias=b1, w2_bias=b2, activation="gelu"
        ),
        lambda x, w1, w2, p, b1, b2: experts(x, w1, w2, ids, p, b1, b2, activation="gelu"),
        inputs,
    )


def test_transposed_weights_from_logits_through_torch_ops(device):
    x, w1, w2 = stack(device=device)
    stored = [w.detach().mT.contiguous().requires_grad_() for w in (w1, w2)]
    logits = random(7, 4, dtype=torch.float32, device=device)
    ids = ops.topk_softmax(logits, 2)[1].cpu()
    assert_same_gradients(
        lambda x, w1, w2, z: torch.ops.tilemoe.fused_topk_experts(
            x, w1.mT, w2.mT, z, *[None] * 6, 2, True, weight_first=True
        ),
        lambda x, w1, w2, z: experts(
            x, w1.mT, w2.mT, ids, route_weights(z, ids, renormalize=True), on_input=True
        ),
        [x, *stored, logits],
    )


def test_rows_by_expert(device):
    count, ids = torch.tensor([2, 0, 3, 0]).int(), torch.tensor([[0], [0], [2], [2], [2]])
    assert_same_gradients(
        lambda x, w1, w2: ops.fused_experts_by_expert(x[None], w1, w2, count.to(device))[0, :5],
        lambda x, w1, w2: experts(x[:5], w1, w2, ids, x.new_ones(5, 1)),
        stack(device=device),
    )


def test_frozen_packed_experts_pass_gradients_on(device):
    x, w1, w2 = stack(hidden=32, width=32, device=device)
    matrices = [round_to_nearest(w.detach(), Packing("mxfp4")) for w in (w1, w2)]
    packed, wide = [m.packed() for m in matrices], [m.widened().cpu().double() for m in matrices]
    assert_same_gradients(
        lambda x, p: ops.fused_experts(x, *packed, IDS.to(device), p, weight_format="mxfp4"),
        lambda x, p: experts(x, *wide, IDS, p),
        [x, random(7, 2, device=device)],
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_linear(dtype, device):
    inputs = [random(9, 13, device=device), random(5, 13, dtype=dtype, device=device)]
    inputs.append(random(5, dtype=dtype, device=device))
    assert_same_gradients(lambda *a: ops.linear(*a, "float32"), functional.linear, inputs)


def test_rms_norm(device):
    assert_same_gradients(
        lambda x, scale: ops.rms_norm(x, scale, 0.01, 0.5),
        lambda x, scale: functional.rms_norm(x, [13], scale / 2, 0.01),
        [random(9, 13, device=device), random(13, dtype=torch.float32, device=device)],
    )


def test_inference_runs_the_op_itself_and_saves_nothing():
    inputs = *stack(), IDS, torch.ones(7, 2)
    with torch.no_grad():
        assert saved_by(lambda: ops.fused_experts(*inputs))[1] == []
        assert launched_by(lambda: ops.fused_experts(*inputs)) == ["fused_experts"]


def test_training_saves_the_inputs_and_z_alone():
    inputs = *stack(), IDS, torch.ones(7, 2)
    saved = saved_by(lambda: ops.fused_experts(*inputs))[1]
    assert [t.shape for t in saved if all(t is not given for given in inputs)] == [(7, 2, 22)]


def test_what_has_no_gradient_still_runs_and_says_why():
    x, w1, w2 = stack()
    routes, scales = (IDS, torch.ones(7, 2)), [torch.ones(4, 1, 1)] * 2
    codes = [w.detach().to(torch.float8_e4m3fn).requires_grad_() for w in (w1, w2)]
    for y, cause in (
        (ops.fused_experts(x, *codes, *routes, *scales), "the weights are float8_e4m3fn; freeze"),
        (ops.fused_experts(x, w1, w2, *routes, out_dtype="float16"), "x is bfloat16, but y is"),
    ):
        with pytest.raises(tilemoe.Error, match=f"fused_experts has no gradient here: {cause}"):
            gradients(y, [x])
