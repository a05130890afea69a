"""SonicMoE's layer after its router. Its GEMMs are QuACK's, which tune themselves."""

import functools

import torch
from quack.gemm_interface import gemm, gemm_gated
from sonicmoe import functional
from sonicmoe.enums import ActivationType
from sonicmoe.functional.reduction_over_k_gather import token_gather_and_sum_varlen_K_triton
from sonicmoe.functional.triton_kernels import TC_topk_router_metadata_triton
from torch import Tensor

from ..experts_case import Experts, Function
from . import autograd, glue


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


def _its_sort(ids: Tensor, experts: int) -> list[Tensor]:
    """The experts' offsets; the token and the route at each position; each route's position."""
    if not (ids.is_cuda and torch.cuda.is_current_stream_capturing()) and (ids < 0).any():
        raise ValueError("its sort takes no id of -1")
    sizes = experts, experts + 1, *[ids.numel()] * 3
    counts, *order = (ids.new_empty(n, dtype=torch.int32) for n in sizes)
    TC_topk_router_metadata_triton(ids, experts, counts, *order)
    return order


def _with_its_glue(w1: Tensor, w2: Tensor, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    y = torch.empty_like(x)
    offsets, tokens, _, places = _its_sort(ids, len(w1))
    rows = _products(w1, w2, x, tokens, offsets)
    shape = len(x), ids.shape[1], x.shape[1]
    token_gather_and_sum_varlen_K_triton(rows, weights.flatten(), y, places, None, *shape, False)
    return y


def _with_our_glue(w1: Tensor, w2: Tensor, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    # QuACK's consumer warps read the offsets with no PDL wait, and hang on half-written ones.
    order = glue.sort(ids, len(w1), label="token", pdl=False)
    rows = _products(w1, w2, x, order.labels[: ids.numel()], order.offsets)
    return glue.weighted_sum(rows, order, weights)


def _interleaved(experts: Experts) -> Tensor:
    return torch.stack(experts.first.values.chunk(2, 1), 2).flatten(1, 2)


def load(experts: Experts) -> dict[str, Function]:
    interleaved = _interleaved(experts)
    return {
        "its-glue": functools.partial(_with_its_glue, interleaved, experts.second.values),
        "our-glue": functools.partial(_with_our_glue, interleaved, experts.second.values),
    }


def _differentiable(w1: Tensor, w2: Tensor, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """What its top-k layer calls after the router, for which it has no public entry."""
    (tokens, topk), swiglu = ids.shape, ActivationType.SWIGLU
    offsets, *order = _its_sort(ids, len(w1))
    shared = topk, *order, None, False, swiglu  # No token has fewer routes than another.
    h, z = functional._UpProjection.apply(
        x, w1.permute(1, 2, 0), None, offsets, ids.numel(), *shared, False, False
    )
    y: Tensor = functional._DownProjection.apply(
        h, z, w2.permute(1, 2, 0), None, weights, offsets, tokens, *shared
    )
    return y


def load_training(experts: Experts) -> dict[str, Function]:
    interleaved = _interleaved(experts)

    def step(*inputs: Tensor) -> list[Tensor]:
        *others, grad_w1, grad_w2 = autograd.step(
            _differentiable, interleaved, experts.second.values, *inputs
        )
        return [*others, grad_w1.unflatten(1, (-1, 2)).transpose(1, 2), grad_w2]

    return {"top-k": step}
