"""Reads a vLLM layer's settings and activation, and declines what we would get wrong."""

from typing import Any

from vllm import envs

from tilemoe.engines.experts import ServedExperts
from tilemoe.engines.report import Declined, decline_if
from tilemoe.engines.vllm.formats import format_of

# These differ only in how they load weights. Others compute something of their own.
_LAYERS = {"RoutedExperts", "GptOssRoutedExperts", "DbrxExperts", "TransformersRoutedExperts"}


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
    activation, constants = _gate_function(layer.moe_config)
    return ServedExperts(
        format=format_of(method),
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
