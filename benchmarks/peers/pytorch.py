"""PyTorch's grouped GEMM: on a GPU with fused glue, or compiled to train; eagerly on the CPU."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm, silu

from ..experts_case import Experts, Function
from . import autograd


def fused(w1: Tensor, w2: Tensor, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    from . import glue  # PyTorch for the CPU comes without Triton.

    order = glue.sort(ids, len(w1))
    gate_up = grouped_mm(glue.permute(x, order).values, w1.mT, offs=order.ends)
    rows = grouped_mm(glue.activate(gate_up, order).values, w2.mT, offs=order.ends)
    return glue.weighted_sum(rows, order, weights)


class _Gather(torch.autograd.Function):
    """rows[index], where `places[i]` lists the copies of row i: no atomics in its backward."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return rows[index]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient[ctx.saved_tensors[0]].sum(1), None, None


_gather: Callable[[Tensor, Tensor, Tensor], Tensor] = _Gather.apply


def eager(w1: Tensor, w2: Tensor, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    experts, order = ids.clamp(min=0).flatten().sort()
    places = order.argsort()
    every = torch.arange(len(w1), dtype=ids.dtype, device=x.device)
    ends = torch.searchsorted(experts, every, right=True, out_int32=True)
    tokens = _gather(x, order // ids.shape[1], places.view_as(ids))
    gate, up = grouped_mm(tokens, w1.mT, offs=ends).chunk(2, 1)
    rows = grouped_mm(silu(gate) * up, w2.mT, offs=ends)
    by_route = _gather(rows, places, order[:, None]).unflatten(0, ids.shape)
    return torch.sum(by_route * (weights * (ids >= 0))[:, :, None], 1).to(x.dtype)


def load(experts: Experts) -> dict[str, Function]:
    w1, w2 = experts.first.values, experts.second.values
    function = fused if w1.is_cuda else eager
    return {function.__name__: functools.partial(function, w1, w2)}


def load_training(experts: Experts) -> dict[str, Function]:
    w1, w2 = experts.first.values, experts.second.values
    forward = torch.compile(eager, fullgraph=True, dynamic=False) if w1.is_cuda else eager
    return {
        "compiled" if w1.is_cuda else "eager": functools.partial(autograd.step, forward, w1, w2)
    }
