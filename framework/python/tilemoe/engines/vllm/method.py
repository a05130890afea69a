"""The quantisation method through which a vLLM layer runs on tilemoe."""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_ep_group
from vllm.forward_context import get_forward_context
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig

from tilemoe.engines import exchange
from tilemoe.engines.experts import ServedExperts
from tilemoe.engines.hooks import mix_in
from tilemoe.engines.report import Declined, Report
from tilemoe.engines.vllm import describe, formats
from tilemoe.engines.vllm.options import Options
from tilemoe.engines.vllm.routing import Routing, adopt_gate
from tilemoe.engines.weights import MXFP4
from tilemoe.group import Group

REPORT = Report("vLLM", init_logger("vllm.tilemoe"))


@dataclass
class _Kernel:
    """All that vLLM's layer asks of a method's kernel, other than to run."""

    reduced: bool  # Whether the output is the sum over all ranks.

    can_overlap_shared_experts = False  # So vLLM runs them on its second stream.
    fused_experts = SimpleNamespace(consumes_expert_mask=False)

    def output_is_reduced(self) -> bool:
        return self.reduced

    def supports_precomputed_routing(self) -> bool:
        return False


class Method:
    """Mixed into vLLM's method for the layer's format, which still loads the weights."""

    moe: Any
    served: ServedExperts
    options: Options

    group: Group | None = None
    router_note = "vLLM's router"

    is_monolithic = False
    supports_eplb = True
    supports_internal_mk = True  # We move the tokens between ranks.
    supports_pre_processed_weights = False
    accepts_quantized_input = False
    skip_forward_padding = False
    has_unpadded_output = False
    topk_indices_dtype = None

    def maybe_roundup_sizes(self, hidden: int, intermediate: int, *_: Any) -> tuple[int, int]:
        """A shard of MXFP4 ends with a whole group. Its loaders fill the rest with zeros."""
        multiple = 32 if self.served.format is MXFP4 else 1
        return hidden, -(-intermediate // multiple) * multiple

    def get_fused_moe_quant_config(self, _layer: Any) -> Any:
        return FusedMoEQuantConfig.make()

    def adopt_router(self, runner: Any) -> None:
        if not self.options.router:
            return
        try:
            runner.router._compute_routing = Routing(runner)
            self.router_note = "our router"
            adopt_gate(runner.gate, self.served.invariant)
        except Declined as reason:
            self.router_note = f"vLLM's router, because {reason}"

    def process_weights_after_loading(self, layer: Any) -> None:
        self.served.format.convert(layer)
        notes = [str(self.served), self.router_note]
        if self._exchanges:
            notes.append(self._join(layer))
        self.moe_kernel = _Kernel(reduced=self.group is not None)
        REPORT.taken(layer.layer_name, "; ".join(notes))

    @property
    def _exchanges(self) -> bool:
        """Whether ranks have different tokens. Otherwise vLLM adds up their results."""
        return bool(self.moe.moe_parallel_config.use_all2all_kernels or self.moe.dp_size > 1)

    def _join(self, layer: Any) -> str:
        moe = self.moe
        if not (moe.use_ep and self.options.exchange):
            return "vLLM's all-gather"
        try:
            if layer.expert_placement_strategy != "linear":
                raise Declined(f"experts are placed by {layer.expert_placement_strategy}")
            self.group = exchange.group_for(
                get_ep_group().cpu_group,
                device=moe.device,
                num_experts=moe.num_experts,
                hidden=moe.hidden_dim,
                dtype=moe.in_dtype,
                topk=moe.experts_per_token,
                max_tokens=max(moe.max_num_tokens, moe.max_capture_size or 0),
            )
        except Declined as reason:
            return f"vLLM's all-gather, because {reason}"
        return exchange.described(self.group)

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_shared_experts: Any
    ) -> Tensor:
        if self.group is not None:
            # Under a graph, vLLM pads all ranks to the size that it was captured for.
            step = get_forward_context().dp_metadata
            bound = max(step.local_sizes) if step else len(x)
            return self.served.exchanged(layer, x, topk_weights, topk_ids, self.group, bound)
        if not self._exchanges:
            return self._local(layer, x, topk_weights, topk_ids)
        ranks, sequence_parallel = get_ep_group(), self.moe.is_sequence_parallel
        gathered = ranks.dispatch(x, topk_weights, topk_ids, sequence_parallel)
        y: Tensor = ranks.combine(self._local(layer, *gathered), sequence_parallel)
        return y

    def _local(self, layer: Any, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        expected = ids.numel() // self.moe.ep_size
        return self.served.local(
            layer, x, weights, ids, expert_map=layer.expert_map, expected_routes=expected
        )


def take_over(layer: Any, make: Callable[[], Any], config: Any, options: Options) -> Method:
    """Raises `Declined`, or gives the layer's method. `make` gives vLLM's own."""
    describe.check_engine(layer, config)
    method, moe = formats.without_kernel(make), layer.moe_config
    served = describe.experts_of(layer, method)
    mix_in(Method, method)
    method.served, method.options = served, options
    sizes = method.maybe_roundup_sizes(moe.hidden_dim, moe.intermediate_size_per_partition)
    try:
        one_expert = torch.nn.Module()
        loading = {"weight_loader": layer.weight_loader, "global_num_experts": 1}
        method.create_weights(one_expert, 1, *sizes, layer.params_dtype, **loading)
    except ValueError as error:
        raise Declined(str(error)) from None
    served.rehearse(one_expert, moe.hidden_dim)
    return method  # type: ignore[no-any-return]
