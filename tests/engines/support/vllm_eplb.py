"""Lets vLLM's EPLB run on the CPU. Its policy, its maps and its moves of weights are its own."""

import sys
from unittest import mock

import torch

placements = set()  # The maps from experts to slots that routers have been given.


def _map_and_record(
    topk_ids, expert_load_view, logical_to_physical_map, logical_replica_count, **_
):
    """vLLM's is a kernel. Tokens take an expert's replicas in turn."""
    placements.add(str(logical_to_physical_map[:, :3].tolist()))
    ids = topk_ids.long()
    replicas = torch.arange(len(ids))[:, None] % logical_replica_count[ids]
    slots = logical_to_physical_map[ids, replicas].masked_fill(ids < 0, -1)
    expert_load_view += slots[slots >= 0].bincount(minlength=len(expert_load_view))
    return slots.to(topk_ids.dtype)


def install():
    from vllm.distributed.eplb.eplb_state import EplbState
    from vllm.model_executor.layers.fused_moe.router import base_router
    from vllm.platforms import current_platform
    from vllm.v1.worker.cpu_model_runner import CPUModelRunner

    stock_load = CPUModelRunner.load_model

    def load_model(runner, *arguments, **keywords):
        stock_load(runner, *arguments, **keywords)
        runner._moe_model = runner.model
        runner.eplb_state = EplbState(runner.parallel_config, runner.device)
        runner.eplb_state.add_model(runner.model, runner.model_config)
        torch.Event = mock.Mock(**{"return_value.elapsed_time.return_value": 0})
        torch.accelerator.current_stream = mock.Mock()

    def is_xpu():
        """The configuration refuses EPLB on the CPU."""
        return sys._getframe(1).f_code.co_name == "_validate_parallel_config"

    CPUModelRunner.load_model, current_platform.is_xpu = load_model, is_xpu
    base_router.eplb_map_to_physical_and_record = _map_and_record
