"""Reads a vLLM layer's weight format and activation, and declines what we would get wrong."""

import contextlib
import importlib
import re
from collections.abc import Callable
from typing import Any
from unittest import mock

from vllm import envs

from tilemoe.engines.experts import ServedExperts
from tilemoe.engines.report import Declined, decline_if
from tilemoe.engines.weights import Format, Fp8, Packed

# These differ only in how they load weights. Others compute something of their own.
_LAYERS = {"RoutedExperts", "GptOssRoutedExperts", "DbrxExperts", "TransformersRoutedExperts"}

_COMPRESSED = "quantization.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe"
_MODULES = (  # Of the methods in _FORMATS.
    "fused_moe.unquantized_fused_moe_method",
    "quantization.fp8",
    "quantization.modelopt",
    "quantization.mxfp4",
    f"{_COMPRESSED}_w4a4_nvfp4",
    f"{_COMPRESSED}_w8a8_fp8",
    f"{_COMPRESSED}_wna16",
)


def _int4(method: Any) -> Format:
    decline_if(
        {
            f"its integer weights have {method.num_bits} bits": method.num_bits != 4,
            "its weights have zero points": not method.symmetric,
            "its weights' groups are reordered": method.weight_quant.actorder == "group",
        }
    )
    return Packed("int4", max(method.group_size, 0), "weight_packed")


_FORMATS: dict[str, Callable[[Any], Format]] = {
    "UnquantizedFusedMoEMethod": lambda _: Format(),
    "Fp8MoEMethod": lambda method: Fp8(method.weight_scale_name),
    "CompressedTensorsW8A8Fp8MoEMethod": lambda _: Fp8(),
    "ModelOptFp8MoEMethod": lambda _: Fp8(),
    "GptOssMxfp4MoEMethod": lambda _: Packed("mxfp4", 32),
    "Mxfp4MoEMethod": lambda _: Packed("mxfp4", 32),
    "ModelOptNvFp4FusedMoE": lambda _: Packed("nvfp4", 16, global_scale="weight_scale_2"),
    "CompressedTensorsW4A4Nvfp4MoEMethod": lambda _: Packed(
        "nvfp4", 16, "weight_packed", "weight_global_scale", divides=True
    ),
    "CompressedTensorsWNA16MoEMethod": _int4,
}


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


def check_engine(layer: Any, config: Any) -> None:
    moe, parallel = layer.moe_config, config.parallel_config
    own_exchange = parallel.all2all_backend != "allgather_reducescatter"
    decline_if(
        {
            f"its experts are a {type(layer).__name__}": type(layer).__name__ not in _LAYERS,
            f"--moe-backend is {moe.moe_backend}": moe.moe_backend != "auto",
            f"--all2all-backend is {parallel.all2all_backend}": own_exchange and moe.ep_size > 1,
            "LoRA is enabled": moe.is_lora_enabled,
            "batches overlap": parallel.use_ubatching,
            "expert parallelism is elastic": parallel.enable_elastic_ep,
            "shared experts are fused for AITER": layer.expert_map_manager.num_fused_shared_experts,
            "it weighs an input that has a bias": layer.apply_router_weight_on_input
            and moe.has_bias,
        }
    )


def experts_of(layer: Any, method: Any) -> ServedExperts:
    if (name := type(method).__name__) not in _FORMATS:
        raise Declined(f"it does not know the weights of {name}")
    activation, constants = _gate_function(layer.moe_config)
    return ServedExperts(
        format=_FORMATS[name](method),
        activation=activation,
        constants=constants,
        dtype=layer.moe_config.in_dtype,
        weight_on_input=layer.apply_router_weight_on_input,
        invariant=bool(envs.VLLM_BATCH_INVARIANT),
    )


def _gate_function(moe: Any) -> tuple[str, dict[str, Any]]:
    name, limit, alpha, beta = (
        moe.activation.value,
        moe.swiglu_limit,
        moe.swiglu_alpha,
        moe.swiglu_beta,
    )
    plain = alpha in (None, 1) and not beta
    if name == "swigluoai" and (limit or 7, alpha or 1.702, beta or 1) == (7, 1.702, 1):
        return "clamped_swiglu", {"interleaved": True}
    if name == "swigluoai_uninterleave" and limit and beta == 1:
        return "clamped_swiglu", {"limit": float(limit), "alpha": float(alpha or 1)}
    if name == "swiglustep" and plain and limit in (None, 7):
        return "swiglu_limit_after", {"limit": 7.0}
    if name == "situ" and plain and limit is None:
        caps = moe.activation_situ_beta, max(moe.activation_situ_linear_beta or 0, 0)
        return "swiglu_softcap", {"gate_cap": float(caps[0]), "up_cap": float(caps[1])}
    if name == "silu" and plain and limit:
        return "swiglu_limit", {"limit": float(limit)}
    function = name.removesuffix("_no_mul")
    if function in ("silu", "gelu", "gelu_tanh", "relu2") and plain and limit is None:
        return function, {}
    raise Declined(f"its activation is {name}, with limit {limit}, alpha {alpha} and beta {beta}")
