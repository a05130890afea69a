"""PyTorch's grouped GEMM: with fused glue on a GPU, and eagerly on the CPU."""

import functools

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm, silu

from ..experts_case import Experts, Function


def fused(w1: Tensor, w2: Tensor, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    from . import glue  # PyTorch for the CPU comes without Triton.

    order = glue.sort(ids, len(w1))
    gate_up = grouped_mm(glue.permute(x, order).values, w1.mT, offs=order.ends)
    rows = grouped_mm(glue.activate(gate_up, order).values, w2.mT, offs=order.ends)
    return glue.weighted_sum(rows, order, weights)


def eager(w1: Tensor, w2: Tensor, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    experts, order = ids.clamp(min=0).flatten().sort()
    every = torch.arange(len(w1), dtype=ids.dtype, device=x.device)
    ends = torch.searchsorted(experts, every, right=True, out_int32=True)
    gate, up = grouped_mm(x[order // ids.shape[1]], w1.mT, offs=ends).chunk(2, 1)
    rows = grouped_mm(silu(gate) * up, w2.mT, offs=ends)
    by_route = rows[order.argsort()].unflatten(0, ids.shape)
    return torch.sum(by_route * (weights * (ids >= 0))[:, :, None], 1).to(x.dtype)


def load(experts: Experts) -> dict[str, Function]:
    w1, w2 = experts.first.values, experts.second.values
    function = fused if w1.is_cuda else eager
    return {function.__name__: functools.partial(function, w1, w2)}
