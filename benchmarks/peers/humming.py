"""Humming's MoE GEMMs, indexed and grouped, with the tiles that its heuristics choose.

Block fp8 runs in 8 bits, and the weight-only formats under bfloat16.
"""

import functools
from typing import Any

import torch
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config
from torch import Tensor

from ..experts_case import Experts, Function, Matrices
from ..quantised import Quantised
from . import glue

_BLOCK_FP8 = {"dtype": "float8e4m3", "group_size": 128}
_CODES = {"fp4": "float4e2m1", "int4": "uint4", "int8": "uint8", "fp8": "float8e4m3"}
_SCALES = {torch.float8_e8m0fnu: "float8e8m0", torch.float8_e4m3fn: "float8e4m3"}


def _layer(matrices: Matrices | Quantised) -> Any:
    tensors = {"weight": matrices.values.view(torch.int32), "weight_scale": matrices.scales}
    if isinstance(matrices, Matrices):
        weights, inputs = _BLOCK_FP8 | {"group_size_n": 128}, dict(_BLOCK_FP8)
    else:
        form, inputs = matrices.format, {}
        weights = {
            "dtype": next(dtype for end, dtype in _CODES.items() if form.name.endswith(end)),
            "scale_dtype": _SCALES.get(form.scale_dtype, "bfloat16"),
            "group_size": form.group,
        }
        if form.name == "int8":  # Its integers are stored plus 128.
            tensors["weight"] = (matrices.values ^ -128).view(torch.int32)
        if matrices.global_scale is not None:
            weights["scale_2_type"], tensors["weight_scale_2"] = "tensor", matrices.global_scale

    experts, rows, depth = matrices.shape
    with torch.device("meta"):  # The layer then takes the tensors, and makes no copy.
        layer = HummingLayer(
            shape_n=rows,
            shape_k=depth,
            num_experts=experts,
            weight_config=weights,
            input_config=inputs,
            # Its large tiles need these. The weights in memory are not padded.
            pad_n_to_multiple=256,
            pad_k_to_multiple=128,
            torch_dtype=torch.bfloat16,
        )
    layer.load_state_dict(tensors | {"locks": layer.locks}, assign=True)
    layer.transform()
    return layer


def _configs(layer: Any, routes: int, pdl: bool, **compute: object) -> dict[str, Any]:
    tuning = get_heuristics_config(layer.humming_config, routes, **compute) | {"use_pdl": pdl}
    return {"compute_config": compute, "tuning_config": tuning, "valid_shape_m": routes}


def _indexed(
    first: Any, second: Any, scales: glue.Scales, pdl: bool, x: Tensor, ids: Tensor, weights: Tensor
) -> Tensor:
    """The GEMMs gather and scatter for themselves, so their results lie by route."""
    # The routes are sorted twice only if the GEMMs' tiles differ in height.
    sort = functools.cache(lambda height: glue.sort(ids, first.num_experts, height, "route"))

    def product(layer: Any, a: glue.Operand, top_k: int) -> tuple[Tensor, glue.Sorted]:
        configs = _configs(layer, ids.numel(), pdl, gemm_type="indexed")
        order = sort(configs["tuning_config"]["block_shape"][0])
        out = layer(
            a.values,
            input_scale=a.scales,
            sorted_ids=order.labels,
            expert_ids=order.block_experts,
            num_tokens_padded=order.offsets[-1],
            top_k=top_k,
            **configs,
        )
        return out, order

    tokens = glue.permute(x, None, scales) if scales else glue.Operand(x, None)
    gate_up, _ = product(first, tokens, ids.shape[1])
    rows, order = product(second, glue.activate(gate_up, None, scales), 1)
    return glue.weighted_sum(rows, order, weights, by_route=True)


def _grouped(
    first: Any, second: Any, scales: glue.Scales, pdl: bool, x: Tensor, ids: Tensor, weights: Tensor
) -> Tensor:
    order, m_major = glue.sort(ids, first.num_experts), scales == "by_group"
    compute = {"gemm_type": "grouped_contiguous", "use_m_major_input_scale": m_major}

    def product(layer: Any, a: glue.Operand) -> Tensor:
        out: Tensor = layer(
            a.values,
            input_scale=a.scales.T if m_major and a.scales is not None else a.scales,
            expert_layout=order.offsets,
            **_configs(layer, ids.numel(), pdl, **compute),
        )
        return out

    gate_up = product(first, glue.permute(x, order, scales))
    return glue.weighted_sum(product(second, glue.activate(gate_up, order, scales)), order, weights)


def load(experts: Experts) -> dict[str, Function]:
    layers = _layer(experts.first), _layer(experts.second)
    scales: glue.Scales = "by_row" if experts.form == "fp8" else None
    settings: dict[str, Function] = {
        "indexed": functools.partial(_indexed, *layers, scales, False),
        "indexed-pdl": functools.partial(_indexed, *layers, scales, True),
        "grouped": functools.partial(_grouped, *layers, scales, False),
    }
    if scales:
        return settings | {
            "grouped-m-major": functools.partial(_grouped, *layers, "by_group", False)
        }
    return settings | {"grouped-pdl": functools.partial(_grouped, *layers, None, True)}
