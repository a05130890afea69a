"""SonicMoE's inference after its router. Its GEMMs are QuACK's, which tune themselves."""

import functools

import torch
from quack.gemm_interface import gemm, gemm_gated
from sonicmoe.functional.reduction_over_k_gather import token_gather_and_sum_varlen_K_triton
from sonicmoe.functional.triton_kernels import TC_topk_router_metadata_triton
from torch import Tensor

from ..experts_case import Experts, Function
from . import glue


def _products(w1: Tensor, w2: Tensor, x: Tensor, tokens: Tensor, offsets: Tensor) -> Tensor:
    h, rows = (x.new_empty(len(tokens), width) for width in (w2.shape[2], w2.shape[1]))
    gemm_gated(
        x,
        w1.mT,
        activation="swiglu",
        cu_seqlens_m=offsets,
        A_idx=tokens,
        postact_out=h,
        store_preact=False,
    )
    gemm(h, w2.mT, out=rows, cu_seqlens_m=offsets)
    return rows


def _with_its_glue(w1: Tensor, w2: Tensor, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    if not (x.is_cuda and torch.cuda.is_current_stream_capturing()) and (ids < 0).any():
        raise ValueError("its sort takes no id of -1")
    experts, y = len(w1), torch.empty_like(x)
    sizes = experts, experts + 1, *[ids.numel()] * 3
    counts, offsets, tokens, routes, places = (ids.new_empty(n, dtype=torch.int32) for n in sizes)
    TC_topk_router_metadata_triton(ids, experts, counts, offsets, tokens, routes, places)
    rows = _products(w1, w2, x, tokens, offsets)
    shape = len(x), ids.shape[1], x.shape[1]
    token_gather_and_sum_varlen_K_triton(rows, weights.flatten(), y, places, None, *shape, False)
    return y


def _with_our_glue(w1: Tensor, w2: Tensor, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    order = glue.sort(ids, len(w1), label="token")
    rows = _products(w1, w2, x, order.labels[: ids.numel()], order.offsets)
    return glue.weighted_sum(rows, order, weights)


def load(experts: Experts) -> dict[str, Function]:
    interleaved = torch.stack(experts.first.values.chunk(2, 1), 2).flatten(1, 2)
    return {
        "its-glue": functools.partial(_with_its_glue, interleaved, experts.second.values),
        "our-glue": functools.partial(_with_our_glue, interleaved, experts.second.values),
    }
