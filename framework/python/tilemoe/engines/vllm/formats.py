"""The weight formats of vLLM's quantisation methods."""

import contextlib
import importlib
import re
from collections.abc import Callable
from typing import Any
from unittest import mock

from tilemoe.engines.report import Declined
from tilemoe.engines.weights import (
    COMPRESSED_NVFP4,
    MODELOPT_NVFP4,
    MXFP4,
    Format,
    Fp8,
    awq,
    compressed_integers,
    gptq,
)

_COMPRESSED = "quantization.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe"
_MODULES = (  # Of the methods in _FORMATS.
    "fused_moe.unquantized_fused_moe_method",
    "quantization.auto_awq",
    "quantization.auto_gptq",
    "quantization.fp8",
    "quantization.modelopt",
    "quantization.mxfp4",
    f"{_COMPRESSED}_w4a4_nvfp4",
    f"{_COMPRESSED}_w8a8_fp8",
    f"{_COMPRESSED}_wna16",
)


def _compressed_integers(method: Any) -> Format:
    reordered = method.weight_quant.actorder == "group"
    return compressed_integers(method.num_bits, method.group_size, method.symmetric, reordered)


def _gptq(method: Any) -> Format:
    config = method.quant_config
    reordered = bool(config.full_config.get("desc_act"))
    return gptq(config.weight_bits, config.group_size, config.is_sym, reordered)


_FORMATS: dict[str, Callable[[Any], Format]] = {
    "UnquantizedFusedMoEMethod": lambda _: Format(),
    "Fp8MoEMethod": lambda method: Fp8(method.weight_scale_name),
    "CompressedTensorsW8A8Fp8MoEMethod": lambda _: Fp8(),
    "ModelOptFp8MoEMethod": lambda _: Fp8(),
    "GptOssMxfp4MoEMethod": lambda _: MXFP4,
    "Mxfp4MoEMethod": lambda _: MXFP4,
    "ModelOptNvFp4FusedMoE": lambda _: MODELOPT_NVFP4,
    "CompressedTensorsW4A4Nvfp4MoEMethod": lambda _: COMPRESSED_NVFP4,
    "CompressedTensorsWNA16MoEMethod": _compressed_integers,
    "AutoGPTQMoEMethod": _gptq,
    "AutoAWQMoEMethod": lambda m: awq(m.quant_config.group_size, m.quant_config.zero_point),
}


def format_of(method: Any) -> Format:
    if (name := type(method).__name__) not in _FORMATS:
        raise Declined(f"it does not know the weights of {name}")
    return _FORMATS[name](method)


def without_kernel(make: Callable[[], Any]) -> Any:
    """vLLM's method for the layer, which creates and loads its weights. It is kept from choosing a
    kernel, for which it would pad them, and which models would go on to call by themselves."""
    with contextlib.ExitStack() as stack:
        for name in _MODULES:
            module = importlib.import_module(f"vllm.model_executor.layers.{name}")
            for choose in [n for n in vars(module) if re.fullmatch(r"select_\w+_moe_backend", n)]:
                stack.enter_context(mock.patch.object(module, choose, return_value=(None, None)))
        try:
            return make()
        except Exception as error:  # If the fault is not ours, vLLM meets it again.
            raise Declined(f"its quantisation needs one of vLLM's kernels ({error!r})") from None
