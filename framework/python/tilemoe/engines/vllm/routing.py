"""Our top-k and our product for the logits, in place of a vLLM router's."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.forward_context import get_forward_context

from tilemoe import ops
from tilemoe.engines.experts import calls
from tilemoe.engines.report import Declined, decline_if
from tilemoe.layer.router import top_k

_ROUTERS = {"FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter", "CPURouter"}
_SCORINGS = {"softmax": "softmax", "sigmoid": "sigmoid", "sqrtsoftplus": "sqrt_softplus"}
# Past both, the vendor's product for the logits is as fast as ours.
_FEW_TOKENS, _FEW_PRODUCTS = 16, 1 << 25


class Routing:
    """Stands for a router's `_compute_routing`, after which vLLM records the routes and maps them
    to EPLB's slots.

    It reads the router's tensors at each call, since vLLM may replace them after loading.
    """

    def __init__(self, runner: Any) -> None:
        self._router = router = runner.router
        kinds = type(runner).__name__, type(router).__name__
        if kinds[0] != "MoERunner" or kinds[1] not in _ROUTERS:
            raise Declined("it is a {1} in a {0}".format(*kinds))
        grouped = getattr(router, "use_grouped_topk", kinds[1] == "GroupedTopKRouter")
        groups = (router.num_expert_group, router.topk_group) if grouped else (1, 1)
        experts = runner.moe_config.num_logical_experts
        decline_if(
            {
                "the model has its own": getattr(router, "custom_routing_function", None),
                "images have a bias of their own": router.bias_vl is not None,
                f"it scores by {router.scoring_func}": router.scoring_func not in _SCORINGS,
                f"it has {groups[0]} groups": experts % groups[0] or experts <= groups[0],
                "its rows are gathered from several ranks": runner.moe_config.pcp_size > 1,
                f"it chooses {router.top_k} of {experts} experts": router.top_k > 32
                or experts > 8192,
            }
        )
        scaled = grouped or self._bias is not None or self._table is not None
        self._choice = {
            "topk": router.top_k,
            "renormalize": bool(router.renormalize),
            "scoring_func": _SCORINGS[router.scoring_func],
            "num_expert_group": groups[0],
            "topk_group": groups[1],
            "routed_scaling_factor": float(router.routed_scaling_factor) if scaled else 1.0,
        }

    @property
    def _bias(self) -> Any:
        return getattr(self._router, "e_score_correction_bias", None)

    @property
    def _table(self) -> Any:
        return getattr(self._router, "_hash_indices_table", None)

    def _arguments(self, tokens: int, input_ids: Tensor | None) -> dict[str, Any]:
        """The arguments of `topk_route`."""
        choice = dict(self._choice)
        if self._table is not None:
            choice["given_ids"], choice["token_ids"] = self._table, input_ids
        elif self._bias is not None:
            choice["correction_bias"] = self._bias
        padding = get_forward_context().is_padding if envs.VLLM_MOE_SKIP_PADDING else None
        if padding is not None and len(padding) >= tokens:
            choice["padding"] = padding[:tokens]
        return choice

    def __call__(
        self, _x: Tensor, logits: Tensor, _id_dtype: Any, *, input_ids: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        calls["router"] += 1
        return top_k(logits, self._arguments(len(logits), input_ids))


def adopt_gate(gate: Any, invariant: bool) -> None:
    """Computes the logits of a few tokens, or if `invariant` of any, in vLLM's dtype."""
    kinds = type(gate).__name__, type(getattr(gate, "quant_method", None)).__name__
    if kinds[0] not in ("GateLinear", "ReplicatedLinear") or kinds[1] != "UnquantizedLinearMethod":
        return
    stock = gate.forward

    def forward(x: Tensor) -> Any:
        weight = gate.weight
        few = max(_FEW_TOKENS, _FEW_PRODUCTS // weight.numel())
        if torch.compiler.is_compiling() or (len(x) > few and not invariant):
            return stock(x)
        dtype = getattr(gate, "out_dtype", None) or weight.dtype
        if x.itemsize != 2 or not {weight.dtype, dtype} <= {x.dtype, torch.float32}:
            return stock(x)
        out = "float32" if dtype == torch.float32 else "auto"
        return ops.linear(x, weight, gate.bias, out, invariant), None

    if gate.return_bias and not gate.skip_bias_add:
        gate.forward = forward
