"""Gates and routers that are found by probing, fp8 experts, and models that others have wrapped."""

import copy
import functools
import warnings

import pytest
import torch
from processes import exit_codes
from small_models import block_of, make, row_errors, transformers
from test_transformers import TOKENS, experts_errors, router_of
from torch.nn import functional

import tilemoe
from tilemoe.layer.weights import dequantized


def halves(function):
    return lambda z: function(*z.chunk(2, -1))


def capped(v, cap):
    return cap * (v / cap).tanh()


@pytest.mark.parametrize(
    "gate",
    [
        halves(lambda g, u: functional.silu(g.clamp(max=0.7)) * u.clamp(-0.7, 0.7)),
        halves(lambda g, u: functional.silu(g).clamp(max=0.3) * u.clamp(-0.3, 0.3)),
        halves(lambda g, u: capped(g, 0.9) * g.sigmoid() * u),
        halves(
            lambda g, u: (
                g.clamp(max=0.5) * (3.3 * g.clamp(max=0.5)).sigmoid() * (u.clamp(-0.5, 0.5) + 1)
            )
        ),
        lambda z: functional.gelu(z[..., ::2]) * z[..., 1::2],
    ],
)
def test_a_gate_function_with_no_name_is_recognised(gate):
    model = make("mixtral")
    experts = block_of(model).experts
    experts._apply_gate = gate
    x, ids = torch.randn(4, 48).bfloat16(), torch.zeros(4, 1).long()
    model.set_experts_implementation("tilemoe")
    w1, w2 = experts.gate_up_proj[0].float(), experts.down_proj[0].float()
    assert row_errors(experts(x, ids, torch.ones(4, 1)), gate(x.float() @ w1.T) @ w2.T).max() < 0.01


@pytest.mark.parametrize(
    "gate",
    [
        halves(lambda g, u: functional.silu(g.clamp(max=1000)) * u),
        halves(lambda g, u: functional.silu(g.clamp(max=10)) * u.clamp(-11, 11)),
        halves(lambda g, u: functional.silu(u) * g),
        halves(lambda g, u: functional.rms_norm(functional.silu(g) * u, g.shape[-1:])),
    ],
)
def test_a_gate_function_that_differs_anywhere_is_declined(gate):
    model = make("mixtral", "tilemoe")
    block_of(model).experts._apply_gate = gate
    with pytest.raises(tilemoe.InvalidArgumentError, match="a gate function of its own"):
        model(TOKENS)


@torch.no_grad()
def test_settings_that_change_are_probed_again_and_compiled_apart():
    model = make("gpt_oss", "tilemoe")
    tilemoe.replace_routers(model)
    block, x = block_of(model), torch.randn(1, 3, 48).bfloat16()
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    before = compiled(x)[0]  # With no eager call before it.
    assert torch.equal(block(x)[0], before)
    results = []
    for block.experts.limit in 0.25, 0.5:
        results.append(compiled(x)[0])
    for block.experts.limit, result in zip((0.25, 0.5), results, strict=True):
        assert torch.equal(block(x)[0], result)
        assert not torch.equal(result, before)
    assert experts_errors(model).max() < 0.01
    block.router.top_k = 3
    assert block.router(x[0])[2].shape == (3, 3)
    assert torch.compile(block.router, fullgraph=True, backend="eager")(x[0])[2].shape == (3, 3)


@pytest.mark.parametrize("block_size", [(128, 128), (64, 32), None])
@torch.no_grad()
def test_fp8_experts_run_on_the_kernels(block_size, device):
    from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

    sizes = {"hidden_size": 256, "moe_intermediate_size": 128, "num_experts": 2}
    model, exact = make("qwen3_moe", "tilemoe", **sizes), make("qwen3_moe", **sizes).float()
    settings = transformers.FineGrainedFP8Config(weight_block_size=block_size)
    replace_with_fp8_linear(model, ["lm_head"], settings)
    experts = block_of(model).experts.to_empty(device=device)
    for name in "gate_up_proj", "down_proj":
        weight, scale = getattr(experts, name), getattr(experts, f"{name}_scale_inv")
        weight.copy_((torch.randn(weight.shape) * 16).to(weight.dtype))
        scale.copy_(2.0 ** torch.randint(-10, -6, scale.shape))
        block = [n // m for n, m in zip(weight.shape[1:], scale.shape[1:], strict=True)]
        for i, matrix in enumerate(getattr(block_of(exact).experts, name)):
            matrix.copy_(dequantized(weight[i], scale[i], block))
    x, ids, weights = torch.randn(3, 256).bfloat16(), torch.tensor([[0, 1]] * 3), torch.rand(3, 2)
    y = experts(x.to(device), ids.to(device), weights.to(device))
    assert row_errors(y, block_of(exact).experts(x.float(), ids, weights)).max() < 0.08


@torch.no_grad()
def test_llama_4_runs_from_loading_until_another_backend_is_chosen(tmp_path, monkeypatch):
    sizes = {"num_local_experts": 4, "intermediate_size_mlp": 8, "head_dim": 8}
    make("llama4_text", **sizes).save_pretrained(tmp_path)
    model = transformers.Llama4ForCausalLM.from_pretrained(
        tmp_path, experts_implementation="tilemoe"
    )
    calls, op = [], tilemoe.ops.fused_topk_experts
    monkeypatch.setattr(tilemoe.ops, op.__name__, lambda *a, **k: calls.append(1) or op(*a, **k))
    logits = []  # transformers 5.17 gives Llama 4's output no router_logits.
    block_of(model, 0).router.register_forward_hook(lambda *call: logits.append(call[-1][1]))
    ours = model(TOKENS)
    model.set_experts_implementation("eager")
    theirs = model(TOKENS)
    assert len(calls) == 2
    assert row_errors(ours.logits, theirs.logits).median() < 0.02
    assert torch.equal(*logits)

    model.float().set_experts_implementation("tilemoe")
    with pytest.warns(UserWarning, match="no effect on Llama4TextMoe"):
        model(TOKENS)


def test_a_model_that_would_never_call_the_backend_says_so_as_it_is_made():
    with pytest.warns(UserWarning, match="has no effect on jetmoe"):
        make("jetmoe", "tilemoe", kv_channels=8)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        make("llama", "tilemoe")
        make("mixtral", "tilemoe")


@pytest.mark.parametrize("replace_first", [False, True])
@torch.no_grad()
def test_adapters_on_routers_and_experts_count(replace_first):
    peft = pytest.importorskip("peft")
    model = make("qwen3_moe", "tilemoe")
    targets = ["mlp.gate.weight", "mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    x, plain = torch.randn(1, 16, 48).bfloat16(), copy.deepcopy(block_of(model))
    if replace_first:
        tilemoe.replace_routers(model)
    lora = peft.LoraConfig(target_modules=[], target_parameters=targets, init_lora_weights=False)
    tilemoe.replace_routers(peft.get_peft_model(model, lora))
    assert router_of(model)(x[0])[2].dtype == torch.int32
    y = block_of(model)(x)
    model.set_experts_implementation("eager")
    assert row_errors(y, block_of(model)(x)).median() < 0.02
    assert row_errors(y, plain(x)).median() > 0.1


@torch.no_grad()
def in_parallel(folder, rank, device):
    from transformers.distributed import DistributedConfig

    tokens = TOKENS[rank : rank + 1]
    load = functools.partial(transformers.AutoModelForCausalLM.from_pretrained, folder)
    expected = load(experts_implementation="eager")(tokens).logits
    for settings in {}, {"ep_size": 2, "ep_implementation": "all_to_all"}:
        plan = DistributedConfig(fsdp_size=2, **settings)
        model = load(experts_implementation="tilemoe", distributed_config=plan)
        tilemoe.replace_routers(model)
        assert row_errors(model(tokens).logits, expected).median() < 0.02


def test_replaced_routers_under_fsdp_and_all_to_all(tmp_path):
    pytest.importorskip("transformers.distributed.expert_parallel")
    make("qwen3_moe").save_pretrained(tmp_path)
    work = functools.partial(in_parallel, tmp_path)
    assert exit_codes(work, 2, torch.device("cpu"), tmp_path) == [0, 0]
