"""Small random models from transformers, of each family that tilemoe knows."""

import functools

import pytest
import torch

transformers = pytest.importorskip("transformers")

_COMMON = {
    "vocab_size": 64,
    "hidden_size": 48,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_DEEPSEEK = {
    "moe_intermediate_size": 24,
    "n_routed_experts": 8,
    "n_shared_experts": 2,
    "first_k_dense_replace": 1,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "routed_scaling_factor": 1.5,
    **dict.fromkeys(("kv_lora_rank", "q_lora_rank", "v_head_dim"), 8),
    **dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim"), 8),
}
FAMILIES = {
    "mixtral": {"num_local_experts": 5},
    "qwen2_moe": {
        "num_experts": 6,
        "moe_intermediate_size": 24,
        "shared_expert_intermediate_size": 56,
    },
    "qwen3_moe": {"num_experts": 6, "moe_intermediate_size": 24, "norm_topk_prob": True},
    "olmoe": {"num_experts": 6, "hidden_act": "gelu"},
    "granitemoe": {"num_local_experts": 6},
    "deepseek_v2": _DEEPSEEK | {"topk_method": "group_limited_greedy"},
    "deepseek_v3": _DEEPSEEK,
}
_OTHERS = {"gpt_oss": {"num_local_experts": 6, "head_dim": 8, "swiglu_limit": 1.5}}
_BLOCKS = "mlp", "block_sparse_moe", "feed_forward"


def make(family, implementation="eager", **changes):
    """In bfloat16. The blocks' weights are large enough for experts and biases to matter."""
    torch.manual_seed(0)
    settings = _COMMON | (FAMILIES | _OTHERS).get(family, {}) | changes
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **settings),
        dtype=torch.bfloat16,
        experts_implementation=implementation,
    )
    for layer in range(len(model.model.layers)):
        for tensor in block_of(model, layer).state_dict().values():
            tensor.copy_((torch.randn(tensor.shape) * 0.15).bfloat16())
    return model.eval()


shared = functools.cache(make)


def block_of(model, layer=1):
    layer = model.model.layers[layer]
    return next(getattr(layer, name) for name in _BLOCKS if hasattr(layer, name))


def row_errors(actual, expected):
    expected = expected.float()
    return (actual.cpu().float() - expected).norm(dim=-1) / expected.norm(dim=-1)
