"""A plugin that writes our calls in each of SGLang's schedulers to $PROBE/RANK.json."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

_MODELOPT = "sglang.srt.layers.quantization.modelopt_quant"


def _before_forward(runner, *_arguments, **_keywords):
    """SGLang pads a batch for an exchange, which its PyTorch attention was not written for."""
    runner.attn_backend.get_cpu_graph_seq_len_fill_value = lambda: 1


def _after_forward(*_arguments, **_keywords):
    from sglang.srt.eplb.expert_location import get_global_expert_location_metadata

    engines = sys.modules.get("tilemoe.engines")
    file = Path(os.environ["PROBE"], f"{torch.distributed.get_rank()}.json")
    file.write_text(json.dumps(engines.calls if engines else {}))
    if placement := get_global_expert_location_metadata():
        with file.with_suffix(".slots").open("a") as history:
            print(placement.physical_to_logical_map.tolist(), file=history)


def _without_sinks(stock, *arguments, sinks=None, **keywords):
    assert sinks is None or sinks.max() < -100, "this attention has no sinks"
    return stock(*arguments, **keywords)


def _as_on_hopper(stock, *arguments, **keywords):
    """SGLang refuses NVFP4 on the CPU."""
    hopper = {"is_cuda": lambda: True, "_worker_device_capability": lambda: (9, 0)}
    with mock.patch.multiple(_MODELOPT, **hopper):
        return stock(*arguments, **keywords)


def _offer_marlin():
    """On a GPU, SGLang loads AWQ and GPTQ for Marlin."""
    from sglang.srt.layers import quantization
    from sglang.srt.layers.quantization import marlin_utils
    from sglang.srt.layers.quantization.awq import awq

    awq._is_cuda = marlin_utils._is_cuda = True
    marlin_utils.get_device_capability = lambda: (9, 0)
    quantization.cpu_has_amx_support = lambda: False


def install():
    if "NODE_FOR_EACH_RANK" in os.environ:  # SGLang starts the ranks itself, and each runs this.
        os.environ["TILEMOE_NODE"] = str(os.getpid())
    _offer_marlin()
    torch.get_device_module = lambda *_: torch.cpu  # EPLB would get the one PyTorch was built for.
    torch.cpu.empty_cache = lambda: None
    HookRegistry.register(
        f"{_MODELOPT}.ModelOptNvFp4FusedMoEMethod.__init__", _as_on_hopper, HookType.AROUND
    )
    if os.environ["FAMILY"] == "gpt_oss":
        # SGLang wants an attention with sinks for it. The tests' model has none that matter.
        from sglang.srt.arg_groups import model_hook

        model_hook.attention_backends_of = lambda _: ("triton", "triton")
        attention = "sglang.srt.layers.attention.torch_native_backend.TorchNativeAttnBackend"
        for step in "forward_extend", "forward_decode":
            HookRegistry.register(f"{attention}.{step}", _without_sinks, HookType.AROUND)
    target = "sglang.srt.model_executor.model_runner.ModelRunner.forward"
    HookRegistry.register(target, _after_forward, HookType.AFTER)
    HookRegistry.register(target, _before_forward, HookType.BEFORE)
