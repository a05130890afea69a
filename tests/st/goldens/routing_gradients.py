"""The routing ops' gradients, from PyTorch's autograd over their forward passes in float64."""

import runpy
from pathlib import Path

import numpy as np
import torch

_support = Path(__file__).parents[2] / "python/support"
_forward = runpy.run_path(str(_support / "differentiable.py"))
_gate_dispatch = runpy.run_path(str(_support / "sorting_golden.py"))["moe_gate_dispatch"]


def _tensor(argument):
    if argument is None:
        return None
    tensor = torch.tensor(argument["value"])
    return tensor.double().requires_grad_() if tensor.is_floating_point() else tensor.long()


def _gradient(y, grad_y, x):
    return torch.autograd.grad(y, x, _tensor(grad_y), retain_graph=True)[0].numpy()


def topk_route_backward(
    grad_topk_weights, logits, topk_ids, expert_scale,
    renormalize, scoring_func, routed_scaling_factor, logit_cap, wants_expert_scale,
):  # fmt: skip
    logits, scale = _tensor(logits), _tensor(expert_scale)
    weights = _forward["route_weights"](
        logits,
        _tensor(topk_ids),
        scoring_func,
        renormalize,
        routed_scaling_factor,
        logit_cap,
        scale,
    )
    of_scale = _gradient(weights, grad_topk_weights, scale) if wants_expert_scale else None
    return _gradient(weights, grad_topk_weights, logits), of_scale


def moe_sum_backward(grad_output, topk):
    return grad_output["value"][:, None].repeat(topk, 1)


def moe_combine_backward(grad_y, combine_weights, scatter_index, x, rows):
    weights = _tensor(combine_weights)
    x = _tensor(x or {"value": np.zeros((rows, grad_y["shape"][1]))})
    y = _forward["combined"](x, weights, _tensor(scatter_index))
    return _gradient(y, grad_y, x), _gradient(y, grad_y, weights)


def _dispatched(gate_logits, expert_id, capacity, use_pad):
    """Of tokens that are their own numbers from 1, and weights that are all above 0."""
    logits = torch.tensor(gate_logits["value"])
    numbers = torch.arange(1.0, len(logits) + 1)[:, None]
    return _gate_dispatch(numbers, logits, None, expert_id["shape"][1], capacity, use_pad)


def gate_dispatch_results(gate_logits, expert_id, capacity, use_pad):
    _, _, scatter_index, _, ids = _dispatched(gate_logits, expert_id, capacity, use_pad)
    return {"scatter_index": scatter_index.numpy(), "expert_id": ids.numpy()}


def moe_gate_dispatch_backward(
    gate_logits, expert_id, grad_y, grad_combine_weights, capacity, use_pad
):
    numbers, weights, _, _, ids = _dispatched(gate_logits, expert_id, capacity, use_pad)
    expected = {}
    if grad_y:
        sums = np.zeros((len(ids) + 1, grad_y["shape"][1]))
        np.add.at(sums, numbers[:, 0].long().numpy(), grad_y["value"])
        expected["grad_x"] = sums[1:]
    if grad_combine_weights:
        logits = _tensor(gate_logits)
        kept = logits.gather(1, ids.long()) * (weights != 0)
        expected["grad_gate_logits"] = _gradient(kept, grad_combine_weights, logits)
    return expected


def mask_routes(values, topk_ids):
    return np.where(topk_ids["value"] >= 0, values["value"], 0)


def rms_norm_backward(grad_y, x, scale, epsilon, factor):
    x, scale = _tensor(x), _tensor(scale)
    y = torch.nn.functional.rms_norm(x, scale.shape, scale * factor, epsilon)
    return _gradient(y, grad_y, x), _gradient(y, grad_y, scale)
