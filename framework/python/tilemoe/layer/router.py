"""From tokens to routes."""

from typing import Any

import torch
from torch import Tensor

from tilemoe import ops


def top_k(logits: Tensor, choice: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """`topk_route(logits, **choice)`, as a plain tuple."""
    weights, ids = ops.topk_route(logits, **choice)
    return weights, ids


def unpadded(ids: Tensor, padding: Tensor | None, num_tokens: Tensor | None) -> Tensor:
    """The same, but -1 in the rows that `topk_route` would give no experts."""
    if padding is None and num_tokens is None:
        return ids
    one_expert = ids.new_zeros(ids.shape[0], 1, dtype=torch.float32)
    live: Tensor = ops.topk_route(one_expert, topk=1, padding=padding, num_tokens=num_tokens)[1]
    return ids | live  # 0 or -1


def blanked(rows: Tensor, marks: dict[str, Any]) -> Tensor:
    """With zeros in the rows of padding, and in those of the gradient. A dense weight's gradient
    is a sum over all rows, which one NaN would spoil."""
    padding, num_tokens = marks.get("padding"), marks.get("num_tokens")
    if padding is None and num_tokens is None:
        return rows
    ids = unpadded(rows.new_zeros(rows.shape[0], 1, dtype=torch.int32), padding, num_tokens)
    return rows.masked_fill(ids < 0, 0)


def rms_norm(x: Tensor, scale: Tensor, epsilon: float) -> Tensor:
    y: Tensor = torch.nn.functional.rms_norm(x.float(), [x.shape[1]], scale.float(), epsilon)
    return y.to(x.dtype)


def normed(x: Tensor, scale: Tensor, epsilon: float) -> Tensor:
    """Gemma 4's input to its router: a token of length 1, times a scale for each column."""
    return rms_norm(x, scale.float() * x.shape[1] ** -0.5, epsilon)
