"""AITER's MoE functions. Each takes the arguments of AITER's revisions 8750ac2ba1 and e4048607a5.

They write into the tensors that they are given, except `moe_sorting`, `fused_moe` and
`shuffle_weight`, which return their own. The expert functions take shuffled weights.
`pack_per_1x32` is our own.
"""

import torch
from torch import Tensor

from tilemoe import ops
from tilemoe._arguments import takes_tensors
from tilemoe.compat._aiter_arguments import also_named, refuse
from tilemoe.compat._aiter_experts import (
    ActivationType,
    QuantType,
    fmoe,
    fmoe_fp8_blockscale_g1u1,
    fmoe_g1u1,
    fmoe_g1u1_a16,
    fmoe_g1u1_tkw1,
    fmoe_int8_g1u0,
    fmoe_int8_g1u0_a16,
    moe_stage1_g1u1,
)
from tilemoe.compat._aiter_fused_moe import first_tokens as _first_tokens
from tilemoe.compat._aiter_fused_moe import fused_moe
from tilemoe.compat._aiter_packed import pack_per_1x32
from tilemoe.compat._aiter_shuffle import shuffle_weight
from tilemoe.errors import InvalidArgumentError

__all__ = [
    "ActivationType",
    "QuantType",
    "biased_grouped_topk",
    "fmoe",
    "fmoe_fp8_blockscale_g1u1",
    "fmoe_g1u1",
    "fmoe_g1u1_a16",
    "fmoe_g1u1_tkw1",
    "fmoe_int8_g1u0",
    "fmoe_int8_g1u0_a16",
    "fused_moe",
    "grouped_topk",
    "moe_align_block_size",
    "moe_sorting",
    "moe_stage1_g1u1",
    "moe_sum",
    "pack_per_1x32",
    "shuffle_weight",
    "topk_softmax",
]


def _first_rows(op: str, logits: Tensor, **buffers: Tensor) -> list[Tensor]:
    """A router's outputs may be allocated for a larger batch. The op refuses shorter ones."""
    for name, buffer in buffers.items():
        if buffer.dim() != 2:
            raise InvalidArgumentError(
                f"{op}: {name} has shape {list(buffer.shape)}, but must be [T, topk]"
            )
    return [buffer[: len(logits)] for buffer in buffers.values()]


def _front(buffer: Tensor, length: int) -> Tensor:
    """What is too short or not a vector is left for the op to refuse."""
    return buffer[:length] if buffer.dim() == 1 else buffer


@takes_tensors
def topk_softmax(
    topk_weights: Tensor,
    topk_indices: Tensor,
    token_expert_indices: Tensor,
    gating_output: Tensor,
    need_renorm: bool,
    num_shared_experts: int = 0,
    shared_expert_scoring_func: str = "",
) -> None:
    """The last logits may be shared experts'. Their scores follow the top-k in `topk_weights`."""
    op, shared, scoring = "topk_softmax", num_shared_experts, shared_expert_scoring_func
    weights, ids, places = _first_rows(
        op,
        gating_output,
        topk_weights=topk_weights,
        topk_indices=topk_indices,
        token_expert_indices=token_expert_indices,
    )
    topk, scored = ids.shape[1], shared if scoring else 0
    if not 0 <= shared < gating_output.shape[-1] and shared != 0:
        raise InvalidArgumentError(
            f"{op}: num_shared_experts is {shared}, but there are {gating_output.shape[-1]} logits"
        )
    if scored and (scoring != "sigmoid" or weights.shape[1] < topk + scored):
        raise InvalidArgumentError(
            f"{op}: shared experts are scored by 'sigmoid' into {topk + scored} columns of "
            f"topk_weights, but this is {scoring!r} into {weights.shape[1]}"
        )
    routed = gating_output[..., : gating_output.shape[-1] - shared]
    ops.topk_softmax(routed, topk, need_renorm, out=(weights[:, :topk], ids, places))
    if scored:
        weights[:, topk : topk + scored] = gating_output[:, -scored:].float().sigmoid()


@also_named(topk_group="topk_grp", is_softmax="scoring_func")
@takes_tensors
def grouped_topk(
    gating_output: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    num_expert_group: int,
    topk_grp: int,
    need_renorm: bool,
    scoring_func: str | bool = "softmax",
    routed_scaling_factor: float = 1.0,
) -> None:
    """As a flag, `scoring_func` chooses softmax over sigmoid."""
    if isinstance(scoring_func, int):
        scoring_func = "softmax" if scoring_func else "sigmoid"
    out = _first_rows("grouped_topk", gating_output, topk_weights=topk_weights, topk_ids=topk_ids)
    ops.grouped_topk(
        gating_output,
        topk_weights.shape[1],
        num_expert_group,
        topk_grp,
        need_renorm,
        scoring_func,
        routed_scaling_factor,
        out=tuple(out),
    )


@also_named(need_renorm="renormalize")
@takes_tensors
def biased_grouped_topk(
    gating_output: Tensor,
    correction_bias: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    num_expert_group: int,
    topk_group: int,
    renormalize: bool,
    routed_scaling_factor: float = 1.0,
) -> None:
    op = "biased_grouped_topk"
    out = _first_rows(op, gating_output, topk_weights=topk_weights, topk_ids=topk_ids)
    ops.biased_grouped_topk(
        gating_output,
        correction_bias,
        topk_weights.shape[1],
        num_expert_group,
        topk_group,
        renormalize,
        routed_scaling_factor,
        out=tuple(out),
    )


@takes_tensors
def moe_align_block_size(
    topk_ids: Tensor,
    num_experts: int,
    block_size: int,
    sorted_token_ids: Tensor,
    experts_ids: Tensor,
    token_nums: Tensor,
    num_tokens_post_pad: Tensor,
) -> None:
    """The buffers may be longer than the op's outputs. What lies past those is left alone."""
    positions = topk_ids.numel() + num_experts * (block_size - 1)
    blocks = -(-positions // max(block_size, 1))
    out = (
        _front(sorted_token_ids, positions),
        _front(experts_ids, blocks),
        _front(token_nums, blocks),
        num_tokens_post_pad,
    )
    ops.moe_align_block_size(topk_ids, None, num_experts, block_size, out=out)


@takes_tensors
def moe_sum(input: Tensor, output: Tensor) -> None:
    ops.moe_sum(input, out=output)


@takes_tensors
def moe_sorting(
    topk_ids: Tensor,
    topk_weights: Tensor,
    num_experts: int,
    model_dim: int,
    moebuf_dtype: torch.dtype,
    block_size: int = 32,
    expert_mask: Tensor | None = None,
    num_local_tokens: Tensor | None = None,
    dispatch_policy: int = 0,
    return_local_topk_ids: bool = False,
    accumulate: bool = True,
    flat: bool = False,
    output_aux: bool = False,
) -> tuple[Tensor, ...]:
    """Returns sorted_token_ids, sorted_weights, sorted_expert_ids, num_valid_ids and moe_buf."""
    op = "moe_sorting"
    refuse(op, return_local_topk_ids=return_local_topk_ids, flat=flat, output_aux=output_aux)
    has_buffer = accumulate or expert_mask is not None
    *lists, buffer = ops.moe_sorting(
        _first_tokens(topk_ids, num_local_tokens),
        topk_weights,
        expert_mask,
        num_experts,
        model_dim if has_buffer else 0,
        moebuf_dtype,
        block_size,
    )
    return *lists, buffer if has_buffer else buffer[:0]
