"""A tiny random model of every type in transformers that has routed experts."""

import dataclasses
import functools
import importlib
import inspect
import re
from pathlib import Path

import torch
from small_models import transformers
from transformers.models.auto import modeling_auto

HIDDEN, EXPERTS, TOKENS, VOCABULARY = 64, 12, 16, 96
HAS_EXPERTS = re.compile(r"num_\w*experts|n_routed_experts|moe_num")

# A config's fields are shrunk by name. Scales and scoring functions keep their defaults.
SIZE = {
    name: size
    for size, names in [
        (HIDDEN, "hidden_size d_model"),
        (EXPERTS, "num_experts num_local_experts n_routed_experts moe_num_experts"),
        (VOCABULARY, "vocab_size vocab_size_per_layer_input unpadded_vocab_size"),
        (48, "intermediate_size dense_intermediate_size first_dense_intermediate_size d_ff"),
        (48, "ffn_hidden_size intermediate_size_mlp mlp_only_intermediate_size"),
        (48, "encoder_ffn_dim decoder_ffn_dim"),
        (32, "moe_intermediate_size expert_ffn_hidden_size moe_hidden_size share_expert_dim"),
        (32, "shared_expert_intermediate_size shared_experts_intermediate_size"),
        (32, "shared_intermediate_size moe_shared_expert_intermediate_size"),
        (16, "head_dim swa_head_dim v_head_dim kv_channels d_kv index_head_dim indexer_head_dim"),
        (16, "kv_lora_rank q_lora_rank o_lora_rank hc_lowrank rel_extent router_hidden_size"),
        (16, "linear_head_dim linear_key_head_dim linear_value_head_dim mamba_head_dim"),
        (16, "mamba_d_state ssm_state_size mamba_chunk_size chunk_size"),
        (16, "hidden_size_per_layer_input"),
        (8, "qk_rope_head_dim qk_nope_head_dim rotary_dim zero_expert_num"),
        (8, "mamba_n_heads mamba_num_heads"),
        (4, "num_hidden_layers num_attention_heads num_key_value_heads num_heads"),
        (4, "swa_num_attention_heads swa_num_key_value_heads index_n_heads index_num_heads"),
        (4, "encoder_attention_heads decoder_attention_heads"),
        (4, "linear_num_heads linear_num_key_heads linear_num_value_heads"),
        (2, "num_layers num_decoder_layers encoder_layers decoder_layers o_groups n_groups"),
        (1, "first_k_dense_replace num_dense_layers encoder_sparse_step decoder_sparse_step"),
        (1, "num_sparse_encoder_layers num_sparse_decoder_layers"),
    ]
    for name in names.split()
}
TOP_K = ("num_experts_per_tok", "moe_k", "moe_topk", "top_k_experts")

# What the rules above cannot know.
GROUPS = {"n_group": 4, "topk_group": 2}
SPARSE = {"mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]}
ROPE = {"rope_type": "default", "rope_theta": 1e4}
LIMITS = {"swiglu_limits": [0, 1, 0, 1.5], "swiglu_limits_shared": [0, 0.5, 0, 0]}
SPECIAL = {
    "bailing_hybrid": {
        "expert_swiglu_limit_list": LIMITS["swiglu_limits"],
        "share_expert_swiglu_limit_list": LIMITS["swiglu_limits_shared"],
    },
    "cohere2_moe": {"num_shared_experts": 1, "expert_selection_fn": "sigmoid"},
    "deepseek_v2": GROUPS | {"topk_method": "group_limited_greedy"},
    "laguna": {"moe_router_logit_softcapping": 1.5, "moe_routed_scaling_factor": 2.0},
    "mistral4": GROUPS,
    "dbrx": {
        "n_heads": 4,
        "n_layers": 2,
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8},
        "ffn_config": {"ffn_hidden_size": 64, "moe_num_experts": EXPERTS, "moe_top_k": 4},
    },
    "deepseek_ocr2_text": SPARSE,
    "doge": {"is_moe": True},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_vision_encoder": SPARSE | {"adapter_in_dim": HIDDEN, "adapter_out_dim": HIDDEN},
    "ernie4_5_vl_moe_text": {
        "moe_intermediate_size": [32, 16],
        "rope_parameters": ROPE | {"mrope_section": [3, 3, 2]},
    },
    "gemma4_text": {"enable_moe_block": True},
    "glm4v_moe_text": {"rope_parameters": ROPE | {"mrope_section": [2, 1, 1]}},
    "glm5_next_text": {"qk_rope_head_dim": 0},
    "hunyuan_v1_moe": {"head_dim": 16},
    "hy_v4_vl_text": {"rope_parameters": ROPE | {"mrope_section": [2, 1, 1]}},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8},
    "mimo_v2_flash": {"head_dim": 24, "num_key_value_heads": 2},
    "nemotron_h": {"moe_latent_size": 32},
    "qwen3_omni_moe_talker_text": {"shared_expert_intermediate_size": 32},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 16,
        "indexer_compress_ratio": 4,
    },
    "step3p5": SPARSE | LIMITS | {"sliding_window": 8},
    "vitpose_backbone": {"image_size": (32, 32), "part_features": 16},
}

# For the parts of multimodal models that take no token ids.
OTHER_INPUTS = {
    "dots3_note_vision_encoder": lambda normal: {
        "pixel_values": normal(16, 3 * 14 * 14),
        "grid_thw": torch.tensor([[1, 4, 4]]),
    },
    "qwen3_omni_moe_talker_text": lambda normal: {"inputs_embeds": normal(1, TOKENS, HIDDEN)},
    "vitpose_backbone": lambda normal: {
        "pixel_values": normal(2, 3, 32, 32),
        "dataset_index": torch.tensor([0, 1]),
    },
}


@functools.cache
def moe_configs():
    """Each model type whose own config counts experts. Multimodal models appear by their parts."""
    found = {}
    for file in sorted(Path(transformers.__file__).parent.glob("models/*/configuration_*.py")):
        if HAS_EXPERTS.search(file.read_text()):
            module = importlib.import_module(f"transformers.models.{file.parent.name}.{file.stem}")
            for kind in vars(module).values():
                is_config = inspect.isclass(kind) and issubclass(
                    kind, transformers.PreTrainedConfig
                )
                if is_config and kind.model_type and kind.__module__ == module.__name__:
                    names = [field.name for field in dataclasses.fields(kind)]
                    if any(HAS_EXPERTS.search(name) or name == "ffn_config" for name in names):
                        found.setdefault(kind.model_type, kind)
    return found


def tiny_config(kind):
    settings = {}
    for field in dataclasses.fields(kind):
        name, default = field.name, field.default
        if name in SIZE and (default is not None or ("head" not in name and "rank" not in name)):
            settings[name] = SIZE[name]
        elif name in TOP_K:
            settings[name] = min(default, 4) if isinstance(default, int) else 4
        elif name in ("n_group", "topk_group") and default not in (None, 1):
            settings[name] = GROUPS[name]
        elif name in ("swiglu_limit", "mlp_gate_softcap", "mlp_up_softcap"):
            settings[name] = 1.5
        elif name.endswith("_token_id") and default is not None:
            settings[name] = 0
    return kind(**settings | SPECIAL.get(kind.model_type, {}))


def model_class(kind):
    for names in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, modeling_auto.MODEL_MAPPING_NAMES:
        if kind.model_type in names:
            return getattr(transformers, names[kind.model_type])
    module = importlib.import_module(kind.__module__.replace(".configuration_", ".modeling_"))
    return next(
        model
        for name, model in vars(module).items()
        if getattr(model, "config_class", None) is kind
        and not re.search("PreTrained|Encoder$", name)
    )


@torch.no_grad()
def randomise(model):
    """Large enough for clamps to bite, and no bias or scale is left at a value that hides it."""
    for name, tensor in model.state_dict().items():
        if not re.search(r"expert|router|\.gate\.|moe", name):
            continue
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), EXPERTS).argsort()[:, : tensor.shape[1]])
        elif not tensor.is_floating_point() or "norm" in name:
            continue
        elif "bias" in name:
            tensor.normal_(0, 0.1)
        elif "scale" in name:
            tensor.uniform_(0.5, 1.5)
        elif tensor.dim() > 1:
            tensor.normal_(0, 0.5 if "up_proj" in name else 0.02 if "down_proj" in name else 0.125)


def inputs(model):
    seeded = {"generator": torch.Generator().manual_seed(1)}
    if other := OTHER_INPUTS.get(model.config.model_type):
        return other(lambda *shape: torch.randn(shape, **seeded).bfloat16().to(model.dtype))
    ids = torch.randint(3, VOCABULARY, (2, TOKENS // 2), **seeded)
    if model.config.is_encoder_decoder:
        return {"input_ids": ids, "decoder_input_ids": ids}
    return {"input_ids": ids, "use_cache": False}


def tiny_model(model_type):
    """In bfloat16, but for what the model keeps in float32."""
    torch.manual_seed(0)
    kind = moe_configs()[model_type]
    options = {"dtype": torch.bfloat16, "experts_implementation": "eager"}
    model = model_class(kind)._from_config(tiny_config(kind), **options)
    randomise(model)
    return model.eval()
