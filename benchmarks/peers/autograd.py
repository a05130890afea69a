"""A training step of a peer whose forward pass PyTorch can differentiate."""

from collections.abc import Callable

import torch
from torch import Tensor

Forward = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]  # w1, w2, x, ids, weights


def step(
    forward: Forward,
    w1: Tensor,
    w2: Tensor,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    grad_y: Tensor,
) -> list[Tensor]:
    """The result that experts_case.TRAIN describes."""
    x, weights, w1, w2 = leaves = [t.detach().requires_grad_() for t in (x, weights, w1, w2)]
    y = forward(w1, w2, x, ids, weights)
    return [y.detach(), *torch.autograd.grad(y, leaves, grad_y)]
