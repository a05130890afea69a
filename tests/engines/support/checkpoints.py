"""Small random checkpoints, and the log-probabilities that transformers gives them in float32."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import quantizers
import torch
import transformers
from safetensors.torch import load_file, save_file

VOCABULARY = 64
PROMPTS = [[(7 * i * i + 3 * n + i) % VOCABULARY for i in range(n)] for n in (23, 9, 2)]
LONG_PROMPT = [(i * i // 3 + i) % VOCABULARY for i in range(130)]  # Beyond the low-latency mode.

# Bounds on the RMS error of a log-probability. Tokens have 16 bits, but beside fp8 weights only 8.
# Rounding its experts' inputs to fp8 moves transformers itself by 0.08 to 0.11.
CLOSE, CLOSE_IN_FP8 = 0.03, 0.12

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 256,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_GROUPED = {
    "moe_intermediate_size": 128,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "first_k_dense_replace": 0,
    "n_group": 4,
    "topk_group": 2,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}
FAMILIES = {
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 128, "norm_topk_prob": True},
    "qwen2_moe": {
        "num_experts": 7,
        "moe_intermediate_size": 64,
        "shared_expert_intermediate_size": 64,
    },
    "deepseek_v3": _GROUPED
    | {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "num_nextn_predict_layers": 0}
    | dict.fromkeys(("kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim"), 32)
    | {"v_head_dim": 64},
    "glm4_moe": _GROUPED | {"head_dim": 64},
    "gpt_oss": {"num_local_experts": 8, "head_dim": 64, "sliding_window": 16},
    "phimoe": {"num_local_experts": 8},
    "llama4_text": {
        "num_local_experts": 8,
        "num_experts_per_tok": 1,
        "head_dim": 64,
        "intermediate_size_mlp": 128,
    },
}
_EXPERTS = re.compile(r"\.experts\.(\d+\.\w+\.weight|\w+_proj)$")


@dataclass
class Checkpoint:
    folder: Path
    reference: torch.nn.Module

    def errors(self, tokens, logprobs):
        """For each position that has a successor, the RMS error over the vocabulary."""
        with torch.no_grad():
            wanted = self.reference(torch.tensor([tokens[:-1]])).logits[0].log_softmax(-1)
        return (torch.tensor(logprobs) - wanted).square().mean(-1).sqrt()

    def verify(self, sequences, tolerance):
        """A near tie in a router sends a token to another expert, so a tenth of them may differ."""
        errors = torch.cat([self.errors(*sequence) for sequence in sequences])
        print(f"errors: median {errors.median():.4f}, 90% {errors.quantile(0.9):.4f}")
        assert errors.quantile(0.9) < tolerance, errors


def write(folder, family, scheme=None, sinks=True, **changes):
    """The reference holds exactly what the checkpoint's quantised experts stand for."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **(_COMMON | FAMILIES[family] | changes))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, tensor in model.state_dict().items():
        if name.endswith(".sinks") and not sinks:
            tensor.fill_(-1000)
        elif "norm" not in name:
            tensor.copy_(torch.randn(tensor.shape) * _spread(name))
    model.save_pretrained(folder)

    file = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    stored = dict(tensors)
    quantize, declared = quantizers.SCHEMES[scheme] if scheme else (None, None)
    for name in filter(_EXPERTS.search, stored.copy() if scheme else ()):
        parts, tensors[name] = quantize(name, stored.pop(name).float())
        stored |= {part: tensor.contiguous() for part, tensor in parts.items()}
    save_file({name: tensor.float().contiguous() for name, tensor in tensors.items()}, file)
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager", attn_implementation="eager"
    )
    for parameter in reference.parameters():  # They may be views of the file.
        parameter.data = parameter.data.clone()

    save_file(stored, file)
    if scheme:
        dense = [name.rpartition(".")[0] for name in tensors if ".experts." not in name]
        settings = json.loads((folder / "config.json").read_text())
        settings["quantization_config"] = declared(sorted(set(dense)))
        (folder / "config.json").write_text(json.dumps(settings))
    return Checkpoint(folder, reference)


def _spread(name):
    """The routed experts make most of the residual stream, so that any fault in them shows."""
    if "embed" in name:
        return 0.3
    return 0.03 if "attn" in name or "shared" in name else 0.1
