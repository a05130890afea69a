"""A few layers of a real model's shape, with random weights that spread tokens over the experts."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

VOCABULARY = 8192
_LAYERS = 4

_COMMON = {
    "vocab_size": VOCABULARY,
    "num_hidden_layers": _LAYERS,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
}
_QWEN3 = _COMMON | {  # Qwen3-30B-A3B
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
}
_GPT_OSS = _COMMON | {  # gpt-oss-20b
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131072,
}
_FP8: dict[str, Any] = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}
_FP8["modules_to_not_convert"] = [f"model.layers.{layer}.mlp.gate" for layer in range(_LAYERS)]

CONFIGS: dict[str, dict[str, Any]] = {
    "bf16": _QWEN3,
    "fp8": _QWEN3 | {"quantization_config": _FP8},
    "mxfp4": _GPT_OSS | {"quantization_config": {"quant_method": "mxfp4"}},
}

Named = Iterator[tuple[str, Tensor]]


def write(folder: Path, config: dict[str, Any], device: torch.device) -> None:
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    torch.manual_seed(0)
    with device:
        hidden = config["hidden_size"]
        ends = {
            "model.embed_tokens.weight": _normal(1, VOCABULARY, hidden),
            "model.norm.weight": _ones(hidden),
            "lm_head.weight": _normal(hidden**-0.5, VOCABULARY, hidden),
        }
        save_file(ends, folder / "ends.safetensors")
        for layer in range(config["num_hidden_layers"]):
            tensors = {f"model.layers.{layer}.{name}": tensor for name, tensor in _layer(config)}
            save_file(tensors, folder / f"layer{layer}.safetensors")


def _normal(spread: float, *shape: int) -> Tensor:
    return (torch.randn(shape) * spread).bfloat16()


def _ones(size: int) -> Tensor:
    return torch.ones(size, dtype=torch.bfloat16)


def _layer(config: dict[str, Any]) -> Named:
    hidden, head, heads = config["hidden_size"], config["head_dim"], config["num_attention_heads"]
    gpt_oss, quantization = config["model_type"] == "gpt_oss", config.get("quantization_config", {})

    def linear(name: str, rows: int, columns: int, gain: float = 1) -> Named:
        spread = gain * columns**-0.5
        if "weight_block_size" in quantization:
            yield f"{name}.weight", _normal(64, rows, columns).to(torch.float8_e4m3fn)
            yield f"{name}.weight_scale_inv", torch.full((rows // 128, columns // 128), spread / 64)
        else:
            yield f"{name}.weight", _normal(spread, rows, columns)
        if gpt_oss:
            yield f"{name}.bias", _normal(0.01, rows)

    yield "input_layernorm.weight", _ones(hidden)
    yield "post_attention_layernorm.weight", _ones(hidden)
    yield from linear("self_attn.q_proj", heads * head, hidden)
    yield from linear("self_attn.k_proj", config["num_key_value_heads"] * head, hidden)
    yield from linear("self_attn.v_proj", config["num_key_value_heads"] * head, hidden)
    yield from linear("self_attn.o_proj", hidden, heads * head, 0.1)  # More makes all tokens alike.
    if gpt_oss:
        experts, width = config["num_local_experts"], config["intermediate_size"]
        yield "self_attn.sinks", _normal(1, heads)
        yield from linear("mlp.router", experts, hidden)
        yield from _mxfp4("mlp.experts.gate_up_proj", experts, 2 * width, hidden)
        yield from _mxfp4("mlp.experts.down_proj", experts, hidden, width)
        return
    experts, width = config["num_experts"], config["moe_intermediate_size"]
    yield "self_attn.q_norm.weight", _ones(head)
    yield "self_attn.k_norm.weight", _ones(head)
    yield "mlp.gate.weight", _normal(hidden**-0.5, experts, hidden)
    for expert in range(experts):
        yield from linear(f"mlp.experts.{expert}.gate_proj", width, hidden)
        yield from linear(f"mlp.experts.{expert}.up_proj", width, hidden)
        yield from linear(f"mlp.experts.{expert}.down_proj", hidden, width, 2)


def _mxfp4(name: str, experts: int, rows: int, columns: int) -> Named:
    groups = experts, rows, columns // 32
    yield f"{name}_blocks", torch.randint(256, (*groups, 16), dtype=torch.uint8)
    yield f"{name}_scales", torch.randint(119, 121, groups, dtype=torch.uint8)
    yield f"{name}_bias", _normal(0.01, experts, rows)
