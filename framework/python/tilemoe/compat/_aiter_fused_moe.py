"""AITER's fused_moe, over fused_experts."""

from typing import Any

import torch
from torch import Tensor

from tilemoe import ops
from tilemoe._arguments import takes_tensors
from tilemoe.compat._aiter_arguments import refuse
from tilemoe.compat._aiter_experts import (
    BY_BLOCKS,
    ActivationType,
    Call,
    QuantType,
    blocks_of,
    name_of,
)
from tilemoe.compat._aiter_packed import packed_weights

_OUT_DTYPES = {None: "auto", torch.bfloat16: "bfloat16", torch.float16: "float16"}
_BY_ROWS = QuantType.No, QuantType.per_Tensor, QuantType.per_Token
_SWIGLU_LIMIT = 7.0  # AITER's, where a call gives none.


@takes_tensors
def fused_moe(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weight: Tensor,
    topk_ids: Tensor,
    expert_mask: Tensor | None = None,
    activation: ActivationType = ActivationType.Silu,
    quant_type: QuantType = QuantType.No,
    doweight_stage1: bool = False,
    w1_scale: Tensor | None = None,
    w2_scale: Tensor | None = None,
    a1_scale: Tensor | None = None,
    a2_scale: Tensor | None = None,
    block_size_M: int | None = None,
    num_local_tokens: Tensor | None = None,
    moe_sorting_dispatch_policy: int = 0,
    dtype: torch.dtype | None = None,
    hidden_pad: int = 0,
    intermediate_pad: int = 0,
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
    splitk: int = 0,
    swiglu_limit: float | None = None,
    beta: float | None = None,
    linear_beta: float | None = None,
    gate_mode: str | None = "separated",
    shared_w1: Tensor | None = None,
    shared_w2: Tensor | None = None,
    shared_w1_scale: Tensor | None = None,
    shared_w2_scale: Tensor | None = None,
    shared_expert_id: int = -1,
    stage2_scatter: object = None,
    quant_dtype_a: torch.dtype | None = None,
) -> Tensor:
    """a1_scale is that of 8-bit hidden_states.

    Whatever is quantised here gets scales from its own values, so a fixed a1_scale or a2_scale for
    that is not used. Nor is what tunes AITER's kernels. docs/experts.md lists it all.
    """
    call = Call("fused_moe", w1)
    shared = shared_w1, shared_w2, shared_w1_scale, shared_w2_scale
    refuse(
        call.op,
        shared_w1=shared_expert_id != -1 or any(tensor is not None for tensor in shared),
        stage2_scatter=stage2_scatter is not None,
    )
    if dtype not in _OUT_DTYPES:
        raise call.refusal(f"dtype is {dtype}, but must be bfloat16 or float16")
    if doweight_stage1 and (bias1 is not None or bias2 is not None):
        raise call.refusal("doweight_stage1 cannot go with bias1 or bias2")
    paired = gate_mode == "interleave" and quant_type == QuantType.per_1x32
    if gate_mode not in (None, "", "separated") and not paired:
        raise call.refusal(f"gate_mode is {gate_mode!r}; only per_1x32 can have 'interleave'")

    options = _gate_function(call, activation, swiglu_limit, beta, linear_beta)
    if quant_type == QuantType.per_1x32:
        hidden = hidden_states.shape[-1]
        options |= packed_weights(call, hidden, w1, w2, w1_scale, w2_scale, paired)
    else:
        options |= _plain_weights(call, w1, w2, w1_scale, w2_scale, quant_type)
    if hidden_states.itemsize == 1 and a1_scale is not None and quant_type != QuantType.per_1x32:
        options["x_scale"] = _x_scale(call, a1_scale, len(hidden_states), quant_type)
    if expert_mask is not None:
        kept = expert_mask != 0
        options["expert_map"] = kept.cumsum(0, dtype=torch.int32) * kept - 1

    out: Tensor = ops.fused_experts(
        hidden_states,
        topk_ids=first_tokens(topk_ids, num_local_tokens),
        topk_weights=topk_weight,
        w1_bias=call.scale("bias1", bias1, call.experts, call.rows),
        w2_bias=call.scale("bias2", bias2, call.experts, hidden_states.shape[-1]),
        out_dtype=_OUT_DTYPES[dtype],
        weight_first=doweight_stage1,
        **options,
    )
    return out


def first_tokens(topk_ids: Tensor, count: Tensor | None) -> Tensor:
    """The ids, with no experts for tokens from `count` on. The host does not read it."""
    if count is None:
        return topk_ids
    tokens = torch.arange(len(topk_ids), device=topk_ids.device)
    return topk_ids.masked_fill(tokens[:, None] >= count.flatten()[:1], -1)


def _gate_function(
    call: Call, activation: int, limit: float | None, beta: float | None, linear_beta: float | None
) -> dict[str, Any]:
    """A limit of 0 is none."""
    name = name_of(ActivationType, activation)
    if limit and activation not in (ActivationType.Silu, ActivationType.Swiglu):
        raise call.refusal(f"swiglu_limit is {limit}, but is for Silu and Swiglu, not {name}")
    if activation == ActivationType.Situv2:
        if not (beta and linear_beta):  # AITER's kernels differ in their defaults.
            raise call.refusal(f"Situv2 needs beta and linear_beta, not {beta} and {linear_beta}")
        return {"activation": "swiglu_softcap", "gate_cap": beta, "up_cap": linear_beta}
    if beta is not None or linear_beta is not None:
        raise call.refusal(f"beta and linear_beta are for Situv2, not {name}")
    if activation == ActivationType.Swiglu:
        return {"activation": "clamped_swiglu", "limit": limit or _SWIGLU_LIMIT}
    if limit:
        return {"activation": "swiglu_limit", "limit": limit}
    return {"activation": call.activation(activation)}


def _plain_weights(
    call: Call, w1: Tensor, w2: Tensor, scale1: Tensor | None, scale2: Tensor | None, kind: int
) -> dict[str, Any]:
    call.require_plain(w1)
    if kind not in (*_BY_ROWS, *BY_BLOCKS):
        raise call.refusal(f"quant_type {name_of(QuantType, kind)} is not supported")
    if (kind == QuantType.No) != (w1.itemsize > 1):
        name = name_of(QuantType, kind)
        raise call.refusal(f"quant_type is {name}, but the weights are {w1.dtype}")
    # AITER's blocks run on from the gate rows into the up rows, and fused_experts' start anew.
    if kind in BY_BLOCKS and call.rows != w2.shape[-1] and w2.shape[-1] % 128:
        raise call.refusal(f"up rows must start a block of 128, but they start at {w2.shape[-1]}")

    def shaped(name: str, scale: Tensor | None, rows: int, columns: int) -> Tensor | None:
        if kind in BY_BLOCKS:
            return call.by_blocks(name, scale, rows, columns)
        if scale is not None and scale.numel() == 1:
            return scale.reshape(1, 1, 1).expand(call.experts, 1, 1)
        return call.scale(name, scale, call.experts, rows if kind == QuantType.per_Token else 1, 1)

    return {
        "w1": w1,
        "w2": w2,
        "w1_scale": shaped("w1_scale", scale1, call.rows, call.hidden),
        "w2_scale": shaped("w2_scale", scale2, call.hidden, w2.shape[-1]),
        "shuffled": True,
    }


def _x_scale(call: Call, scale: Tensor, tokens: int, kind: int) -> Tensor | None:
    if scale.numel() == 1:
        return scale.reshape(1, 1).expand(tokens, 1)
    return call.scale("a1_scale", scale, tokens, blocks_of(call.hidden) if kind in BY_BLOCKS else 1)
