"""DeepGEMM's contiguous grouped GEMMs, in both layouts and at both alignments."""

import functools

import deep_gemm
import torch
from torch import Tensor

from ..experts_case import Experts, Function, Matrices
from ..quantised import Quantised
from . import glue


def _experts(
    experts: Experts, psum: bool, alignment: int, x: Tensor, ids: Tensor, weights: Tensor
) -> Tensor:
    deep_gemm.set_mk_alignment_for_contiguous_layout(alignment)
    count = experts.model.experts
    order = glue.sort(ids, count, alignment, None if psum else "expert")
    layout = order.ends if psum else order.labels
    # The hint counts every expert as busy. With fewer routes, the rows alone say more.
    hint = (ids.numel() // count or None) if psum else None
    options = {"use_psum_layout": psum, "expected_m_for_psum_layout": hint}

    def product(a: glue.Operand, b: Matrices | Quantised) -> Tensor:
        out = x.new_empty(order.rows, b.values.shape[1], dtype=torch.bfloat16)
        if b.scales is None:
            deep_gemm.m_grouped_bf16_gemm_nt_contiguous(a.values, b.values, out, layout, **options)
        else:
            pairs = tuple(a), (b.values, b.scales)
            deep_gemm.m_grouped_fp8_gemm_nt_contiguous(*pairs, out, layout, **options)
        return out

    scales: glue.Scales = "by_group" if experts.form == "fp8" else None  # Or it transposes them.
    gate_up = product(glue.permute(x, order, scales), experts.first)
    rows = product(glue.activate(gate_up, order, scales), experts.second)
    return glue.weighted_sum(rows, order, weights)


def load(experts: Experts) -> dict[str, Function]:
    deep_gemm.set_pdl(True)
    return {
        f"{layout}-{alignment}": functools.partial(_experts, experts, layout == "psum", alignment)
        for layout in ("psum", "indices")
        for alignment in (64, 128)
    }
