"""One rank of vLLM, in this process, beside transformers."""

import pytest
import torch
import vllm
from checkpoints import CLOSE, CLOSE_IN_FP8, LONG_PROMPT, PROMPTS
from vllm.forward_context import set_forward_context
from vllm.model_executor.determinism import batch_invariant
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend
from vllm_on_cpu import LAYER_CALLS, engine, sequences

import tilemoe
from tilemoe.engines import calls

LAYERS = "model.layers.{0-1}.mlp.experts"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def served(model, **settings):
    """The sequences, and our calls for them."""
    with engine(model.folder, **settings) as llm:
        calls.clear()
        return sequences(llm), dict(calls)


@pytest.mark.parametrize(
    ("family", "scheme", "line"),
    [
        ("qwen3_moe", None, "16-bit, silu; our router"),
        ("deepseek_v3", "fp8_by_block", "fp8, silu; our router"),
        ("gpt_oss", "mxfp4", "mxfp4, clamped_swiglu; our router"),
        slow("qwen3_moe", "nvfp4_modelopt", "nvfp4, silu; our router"),
        slow("qwen3_moe", "nvfp4_compressed", "nvfp4, silu; our router"),
        slow("qwen3_moe", "int4", "int4 in groups of 32, silu; our router"),
        slow("qwen3_moe", "uint4", "uint4 in groups of 32, silu; our router"),
        slow("qwen3_moe", "gptq", "int4 in groups of 32, silu; our router"),
        slow("qwen3_moe", "awq", "uint4 in groups of 32, silu; our router"),
        slow("gpt_oss", None, "16-bit, clamped_swiglu; our router"),
        slow("qwen2_moe", None, "16-bit, silu; our router"),
        slow("qwen3_moe", "fp8_by_tensor", "fp8, silu; our router"),
        slow("qwen3_moe", "fp8_by_row", "fp8, silu; our router"),
    ],
)
def test_a_model_gives_what_transformers_does(checkpoint, log, family, scheme, line):
    model = checkpoint(family, scheme)
    found, counted = served(model)
    assert log() == [f"tilemoe computes {LAYERS}: {line}"]
    assert counted == {"router": LAYER_CALLS, "local": LAYER_CALLS}
    model.verify(found, CLOSE_IN_FP8 if "fp8" in line else CLOSE)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "flag", "line"),
    [
        ("qwen3_moe", {"router": False}, "vLLM's router"),
        ("llama4_text", True, "vLLM's router, because the model has its own"),
    ],
)
def test_the_experts_take_vllms_routes(checkpoint, log, family, flag, line):
    model = checkpoint(family)
    found, counted = served(model, additional_config={"tilemoe": flag})
    assert [text.rpartition("; ")[2] for text in log()] == [line]
    assert counted == {"local": LAYER_CALLS}
    model.verify(found, CLOSE)


def test_what_the_op_refuses_goes_back_to_vllm(checkpoint, log):
    model = checkpoint("qwen3_moe")
    found, counted = served(model, dtype="float32")
    [line] = log()
    assert line.startswith(f"tilemoe leaves {LAYERS} to vLLM, because fused_experts: x is float32")
    assert counted == {}
    model.verify(found, CLOSE)


@pytest.mark.slow
def test_without_the_flag_nothing_is_ours(checkpoint, log):
    model = checkpoint("qwen3_moe")
    served(model)
    before = log()
    found, counted = served(model, additional_config={})
    assert (log(), counted) == (before, {})
    model.verify(found, CLOSE)


def test_an_unknown_release_is_refused_by_name(checkpoint, monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.99.0")
    with pytest.raises(tilemoe.UnavailableError, match=r"vllm 0\.99\.0, only those of 0\.33"):
        served(checkpoint("qwen3_moe"))


@pytest.mark.parametrize("flag", ["true", 1, {"routers": False}, {"router": "no"}])
def test_a_flag_that_means_nothing_is_refused(checkpoint, flag):
    with pytest.raises(tilemoe.InvalidArgumentError, match=f"tilemoe is {flag!r}, but must be"):
        served(checkpoint("qwen3_moe"), additional_config={"tilemoe": flag})


def rotate_experts(model):
    """Through the views by which EPLB moves them."""
    for layer in model.modules():
        if isinstance(layer, RoutedExperts):
            for weights in layer.get_expert_weights():
                weights.data.copy_(torch.cat([weights[-1:], weights[:-1]]))


def addresses(model):
    """Those of the experts' parameters, which a captured graph holds."""
    return {name: p.data_ptr() for name, p in model.named_parameters() if "_experts." in name}


def rotate_routers(model):
    for name, weights in model.named_parameters():
        if ".mlp.gate." in name:
            weights.data.copy_(weights.roll(1, 0))


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["fp8_by_block", "fp8_by_tensor", "nvfp4_modelopt"])
def test_weights_can_be_moved_and_reloaded_in_place(checkpoint, scheme):
    model, tolerance = checkpoint("qwen3_moe", scheme), CLOSE_IN_FP8 if "fp8" in scheme else CLOSE
    with engine(model.folder) as llm:
        first = sequences(llm)
        llm.apply_model(rotate_experts)
        with pytest.raises(AssertionError):
            model.verify(sequences(llm), 5 * tolerance)
        llm.apply_model(rotate_routers)
        model.verify(sequences(llm), tolerance)
        llm.apply_model(rotate_experts)
        [captured] = llm.apply_model(addresses)
        llm.collective_rpc("reload_weights")
        assert captured
        assert llm.apply_model(addresses) == [captured]
        assert sequences(llm) == first


@pytest.mark.slow
def test_in_invariant_mode_a_layer_has_the_same_bits_in_any_batch(checkpoint, log, monkeypatch):
    """The rest of vLLM's model is invariant only on a GPU. Its kernels for that would replace
    PyTorch's for good, in later tests' references too."""
    monkeypatch.setattr(batch_invariant, "init_batch_invariance", lambda: None)
    monkeypatch.setattr(CPUAttentionBackend, "supports_batch_invariance", lambda: True)
    monkeypatch.setattr(vllm.envs, "VLLM_BATCH_INVARIANT", True, raising=False)
    x = torch.randn(len(LONG_PROMPT), 128).bfloat16()
    with engine(checkpoint("qwen3_moe", "fp8_by_block").folder) as llm:
        [block] = llm.apply_model(lambda model: model.model.layers[0].mlp)
        rows = []
        for tokens in 1, len(PROMPTS[0]), len(x):
            with set_forward_context(None, llm.llm_engine.vllm_config), torch.inference_mode():
                rows.append(block(x[:tokens])[0])
    assert log() == [f"tilemoe computes {LAYERS}: fp8, silu, invariant; our router"]
    assert rows[0].any()
    assert all(torch.equal(row, rows[0]) for row in rows)
