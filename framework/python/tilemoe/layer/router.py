"""From tokens to routes."""

from typing import Any

import torch
from torch import Tensor

from tilemoe import ops

_SPECIAL = {
    "topk",
    "renormalize",
    "scoring_func",
    "num_expert_group",
    "topk_group",
    "routed_scaling_factor",
    "correction_bias",
}


def top_k(logits: Tensor, choice: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """`topk_route(logits, **choice)`, by a faster op with the same bits if there is one. `choice`
    names only the arguments that are in use."""
    topk, renormalize = choice["topk"], choice.get("renormalize", False)
    scoring = choice.get("scoring_func", "softmax")
    groups = choice.get("num_expert_group", 1), choice.get("topk_group", 1)
    scale, bias = choice.get("routed_scaling_factor", 1.0), choice.get("correction_bias")
    special = all(name in _SPECIAL for name in choice)
    if special and bias is None and (scoring, groups[0], scale) == ("softmax", 1, 1):
        top = ops.topk_softmax(logits, topk, renormalize)
    elif special and bias is None and scoring != "sqrt_softplus":
        top = ops.grouped_topk(logits, topk, *groups, renormalize, scoring, scale)
    elif special and scoring == "sigmoid" and bias.dtype in (torch.float32, logits.dtype):  # type: ignore[union-attr]
        top = ops.biased_grouped_topk(logits, bias, topk, *groups, renormalize, scale)
    else:
        top = ops.topk_route(logits, **choice)
    return top[0], top[1]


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
