"""The quantisation method through which an SGLang layer runs on tilemoe."""

import logging
from typing import Any

from sglang.srt.environ import envs
from sglang.srt.layers.dp_attention import get_is_extend_in_batch
from sglang.srt.layers.moe import utils
from sglang.srt.layers.moe.token_dispatcher.standard import (
    StandardCombineInput,
    StandardDispatcher,
)
from sglang.srt.runtime_context import get_parallel, get_schedule

from tilemoe.engines import exchange
from tilemoe.engines.experts import ServedExperts
from tilemoe.engines.hooks import mix_in
from tilemoe.engines.report import Report
from tilemoe.engines.sglang import describe, formats
from tilemoe.group import Group

REPORT = Report("SGLang", logging.getLogger("sglang.tilemoe"))


class Method:
    """Mixed into SGLang's method for the layer's format, which still loads the weights."""

    served: ServedExperts
    group: Group | None

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.served.format.replaces(layer):  # SGLang would write a checkpoint's bytes over them.
            layer._derived_weight_cache_error = (
                f"tilemoe has rearranged the weights of {layer.layer_name} ({self.served.format}), "
                "so they cannot be updated in place"
            )
        self.served.format.convert(layer)
        layer.deprecate_flag = True  # Without it, a DeepEPMoE runs kernels of its own.

    def restore_weights_before_loading(self, _layer: Any) -> None:
        """SGLang's own would undo a layout that the weights were never given."""

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        x, routes = dispatch_output.hidden_states, dispatch_output.topk_output
        weights, ids = routes.topk_weights, routes.topk_ids
        if (group := self.group) is not None:
            # All ranks know whether any is prefilling, but not each other's tokens.
            bound = 0 if get_is_extend_in_batch() else group.settings.ll_max_tokens
            assert bound is not None
            return StandardCombineInput(self.served.exchanged(layer, x, weights, ids, group, bound))
        # Behind an exchange, and on the CPU, the model applies this factor itself.
        scale = layer.moe_runner_config.routed_scaling_factor
        if (
            x.is_cuda
            and scale not in (None, 1)
            and not layer.should_fuse_routed_scaling_factor_in_topk
        ):
            weights = weights * scale
        expected = ids.numel() // layer.moe_ep_size
        y = self.served.local(layer, x, weights, ids, expected_routes=expected)
        return StandardCombineInput(y)


def take_over(layer: Any) -> Any:
    """Raises `Declined`, or gives the layer's dispatcher."""
    describe.check_engine(layer)
    served, config = describe.experts_of(layer), layer.moe_runner_config
    served.rehearse(layer, config.hidden_size)
    group = _join(layer) if utils.get_moe_a2a_backend().is_deepep() else None
    formats.mend_loaders(layer)
    mix_in(Method, layer.quant_method)
    layer.quant_method.served, layer.quant_method.group = served, group

    # To the model, our experts take and give what Triton's do.
    layer.runner_backend = config.runner_backend = utils.MoeRunnerBackend.TRITON
    layer._set_runner_flags()
    dispatcher = StandardDispatcher(config)
    dispatcher.skip_local_expert_mapping = group is not None
    exchanges = f"; {exchange.described(group)}" if group else ""
    REPORT.taken(layer.layer_name, f"{served}; SGLang's router{exchanges}")
    return dispatcher


def _join(layer: Any) -> Group:
    config, parallel, schedule = layer.moe_runner_config, get_parallel(), get_schedule()
    decode = envs.SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK.get()
    chunk = schedule.chunked_prefill_size or -1
    prefill = chunk if chunk > 0 else schedule.max_prefill_tokens
    return exchange.group_for(
        parallel.moe_ep_group.cpu_group,
        device=next(layer.parameters(recurse=False)).device,
        num_experts=config.num_local_experts * layer.moe_ep_size,
        hidden=config.hidden_size,
        dtype=config.params_dtype,
        topk=config.top_k,
        max_tokens=-(-prefill // parallel.attn_tp_size) + decode,  # A step may hold both.
        ll_max_tokens=decode,
    )
