"""Humming's MoE GEMMs in fp8, indexed and grouped, with the tiles that its heuristics choose."""

import functools
from typing import Any

import torch
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config
from torch import Tensor

from ..experts_case import Experts, Function, Matrices
from . import glue


def _layer(matrices: Matrices) -> Any:
    experts, rows, depth = matrices.values.shape
    with torch.device(matrices.values.device):
        layer = HummingLayer(
            shape_n=rows,
            shape_k=depth,
            num_experts=experts,
            weight_config={"dtype": "float8e4m3", "group_size": 128, "group_size_n": 128},
            input_config={"dtype": "float8e4m3", "group_size": 128},
            torch_dtype=torch.bfloat16,
        )
    weight = matrices.values.view(torch.int32)
    layer.load_from_tensors({"weight": weight, "weight_scale": matrices.scales})
    layer.transform()
    return layer


def _configs(layer: Any, routes: int, pdl: bool, **compute: object) -> dict[str, Any]:
    tuning = get_heuristics_config(layer.humming_config, routes, **compute) | {"use_pdl": pdl}
    return {"compute_config": compute, "tuning_config": tuning, "valid_shape_m": routes}


def _indexed(first: Any, second: Any, pdl: bool, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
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

    gate_up, _ = product(first, glue.permute(x, None, "by_row"), ids.shape[1])
    rows, order = product(second, glue.activate(gate_up, None, "by_row"), 1)
    return glue.weighted_sum(rows, order, weights, by_route=True)


def _grouped(
    first: Any, second: Any, m_major: bool, x: Tensor, ids: Tensor, weights: Tensor
) -> Tensor:
    order = glue.sort(ids, first.num_experts)
    compute = {"gemm_type": "grouped_contiguous", "use_m_major_input_scale": m_major}

    def product(layer: Any, a: glue.Operand) -> Tensor:
        assert a.scales is not None
        out: Tensor = layer(
            a.values,
            input_scale=a.scales.T if m_major else a.scales,
            expert_layout=order.offsets,
            **_configs(layer, ids.numel(), pdl=False, **compute),
        )
        return out

    scales: glue.Scales = "by_group" if m_major else "by_row"
    gate_up = product(first, glue.permute(x, order, scales))
    return glue.weighted_sum(product(second, glue.activate(gate_up, order, scales)), order, weights)


def load(experts: Experts) -> dict[str, Function]:
    layers = _layer(experts.first), _layer(experts.second)
    return {
        "indexed": functools.partial(_indexed, *layers, False),
        "indexed-pdl": functools.partial(_indexed, *layers, True),  # For the smallest batches.
        "grouped": functools.partial(_grouped, *layers, False),
        "grouped-m-major": functools.partial(_grouped, *layers, True),
    }
