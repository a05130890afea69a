"""Reads an SGLang layer's settings and activation, and declines what we would get wrong."""

from typing import Any

from sglang.srt.environ import envs
from sglang.srt.layers.moe import utils
from sglang.srt.runtime_context import get_exec, get_lora

from tilemoe.engines.experts import ServedExperts
from tilemoe.engines.report import Declined, decline_if
from tilemoe.engines.sglang.formats import format_of


def check_engine(layer: Any) -> None:
    config, kind = layer.moe_runner_config, type(layer).__name__
    runner, a2a = utils.get_moe_runner_backend().value, utils.get_moe_a2a_backend().value
    decline_if(
        {
            f"its experts are a {kind}": kind not in ("FusedMoE", "DeepEPMoE"),
            f"its runner is {runner}": runner != "auto",
            f"--moe-a2a-backend is {a2a}": a2a not in ("none", "deepep"),
            "LoRA is enabled": get_lora().enable_lora or get_lora().lora_paths,
            "batches overlap": utils.is_tbo_enabled() or utils.is_sbo_enabled(),
            "expert parallelism is elastic": get_exec().moe.elastic_ep_backend,
            "SGLANG_USE_AITER is set": envs.SGLANG_USE_AITER.get(),
            "the model wants a row for each route": config.no_combine or config.no_combine_rows,
            "ranks gather its activations": config.use_tp_all_gather_activation,
            "it weighs an input that has a bias": config.apply_router_weight_on_input
            and layer.with_bias,
        }
    )


def experts_of(layer: Any) -> ServedExperts:
    config = layer.moe_runner_config
    activation, constants = _gate_function(config)
    return ServedExperts(
        format=format_of(layer),
        activation=activation,
        constants=constants,
        dtype=config.params_dtype,
        bias="weight_bias",
        weight_on_input=config.apply_router_weight_on_input,
        invariant=get_exec().deterministic.enable_deterministic_inference,
    )


def _gate_function(config: Any) -> tuple[str, dict[str, Any]]:
    """As SGLang's Triton runner reads the same settings."""
    name, alpha, clamp = config.activation, config.gemm1_alpha, config.gemm1_clamp_limit
    beta, limit = config.gemm1_beta, config.swiglu_limit
    if name == "silu" and alpha and clamp and beta in (None, 1):
        # gate_up_interleaved is true by default, but only this function heeds it.
        constants = {"alpha": alpha, "limit": clamp, "interleaved": config.gate_up_interleaved}
        return "clamped_swiglu", constants
    if name == "situ":
        return "swiglu_softcap", {"gate_cap": alpha or 4.0, "up_cap": clamp or 0.0}
    if alpha is None and beta is None:
        if name == "silu" and clamp:
            return "swiglu_limit_after", {"limit": float(clamp)}
        if name == "silu" and limit:
            return "swiglu_limit", {"limit": float(limit)}
        if name in ("silu", "gelu", "gelu_tanh", "relu2") and clamp is None and limit is None:
            return name, {}
    raise Declined(
        f"its activation is {name}, with limit {clamp or limit}, alpha {alpha} and beta {beta}"
    )
