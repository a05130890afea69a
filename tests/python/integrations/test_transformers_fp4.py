"""DeepSeek V4's fp4 experts under transformers."""

import warnings

import pytest
import torch
from makers import deepseek_v4
from safetensors.torch import load_file, save_file
from small_models import block_of, make, row_errors, transformers

import tilemoe
from tilemoe.quantization.matrix import as_bytes

WHOLE, HIDDEN, WIDTH, EXPERTS = "model.safetensors", 128, 64, 3


@pytest.fixture
def exact(tmp_path, monkeypatch):
    """Stores a model, and gives its second layer's experts in float32."""
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    # Without a GPU it would widen them.
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    sizes = {"hidden_size": HIDDEN, "intermediate_size": WIDTH, "n_routed_experts": EXPERTS}
    sizes |= {"head_dim": 64, "q_lora_rank": 8, "o_lora_rank": 8, "o_groups": 2, "index_n_heads": 2}
    model = make("deepseek_v4", **sizes)
    model.save_pretrained(tmp_path)
    stored = load_file(tmp_path / WHOLE)
    for name in [name for name in stored if ".experts." in name]:
        tensors, stored[name] = deepseek_v4(*stored[name].shape)
        stored |= {f"{name.removesuffix('weight')}{key}!": t for key, t in tensors.items()}
    plain = {name: t.contiguous() for name, t in stored.items() if not name.endswith("!")}
    save_file(plain, tmp_path / WHOLE)
    experts = block_of(load(tmp_path, dtype=torch.float32, experts_implementation="eager")).experts

    save_file(plain | {n[:-1]: t for n, t in stored.items() if n.endswith("!")}, tmp_path / WHOLE)
    linears = [name for name, m in model.named_modules() if isinstance(m, torch.nn.Linear)]
    model.config.expert_dtype = "fp4"
    model.config.quantization_config = {
        "quant_method": "fp8",
        "scale_fmt": "ue8m0",
        "modules_to_not_convert": linears,
    }
    model.config.save_pretrained(tmp_path)
    return experts


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def check(model, exact, device):
    x, ids, weights = torch.randn(4, HIDDEN).bfloat16(), torch.arange(8) % EXPERTS, torch.rand(4, 2)
    routes = ids.view(4, 2), weights
    y = block_of(model).experts.to(device)(*(t.to(device) for t in (x, *routes)))
    assert row_errors(y, exact(x.float(), *routes)).max() < 0.01


@torch.no_grad()
def test_they_are_packed_once_and_saved_as_any_backend_would(exact, tmp_path, device):
    model = load(tmp_path, experts_implementation="tilemoe")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        check(model, exact, device)
    with pytest.raises(tilemoe.InvalidArgumentError, match="experts are packed for tilemoe"):
        model.set_experts_implementation("eager")

    model.save_pretrained(tmp_path / "ours")
    load(tmp_path, experts_implementation="eager").save_pretrained(tmp_path / "theirs")
    ours, theirs = (load_file(tmp_path / folder / WHOLE) for folder in ("ours", "theirs"))
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        assert ours[name].dtype == tensor.dtype
        assert torch.equal(as_bytes(ours[name]), as_bytes(tensor)), name


@torch.no_grad()
def test_a_later_choice_of_the_backend_packs_them_in_each_call(exact, tmp_path, device):
    model = load(tmp_path, experts_implementation="eager")
    model.set_experts_implementation("tilemoe")
    with pytest.warns(UserWarning, match="anew in each call"):
        check(model, exact, device)
    experts = block_of(model).experts
    experts.down_proj_scale_inv.data = experts.down_proj_scale_inv.float() * 0 + 0.3
    with pytest.warns(UserWarning, match="anew"), pytest.raises(ValueError, match=r"holds 0\.3"):
        check(model, exact, device)
