"""experts_implementation="tilemoe"."""

import copy
import importlib
from types import MethodType
from unittest import mock

import pytest
import torch
from ambient import in_every_state, states
from small_models import FAMILIES, block_of, make, row_errors, transformers

import tilemoe

TOKENS = torch.arange(3, 15).view(2, 6)


def experts_errors(model, device="cpu"):
    """Against the module's own forward in float32. An id of num_experts is another rank's."""
    experts = block_of(model).experts
    x = torch.randn(9, model.config.hidden_size).bfloat16()
    ids, weights = torch.rand(9, experts.num_experts).topk(2).indices, torch.rand(9, 2).bfloat16()
    weights[0, 1] = 0
    model.set_experts_implementation("eager")
    expected = experts.float()(x.float(), ids, weights.float())

    ids[0, 1], weights[0, 1] = experts.num_experts, 1
    model.set_experts_implementation("tilemoe")
    experts.to(device, torch.bfloat16)
    return row_errors(experts(*(t.to(device) for t in (x, ids, weights))), expected)


def keep_routing(model):
    """Later runs get the first's routes. Rounding in one layer could turn a tie in the next."""
    first = {}

    def hook(experts, arguments):
        return arguments[0], *first.setdefault(experts, arguments[1:])

    found = [module for name, module in model.named_modules() if name.endswith(".experts")]
    return [experts.register_forward_pre_hook(hook) for experts in found]


@pytest.mark.parametrize("family", [*FAMILIES, "gpt_oss"])
def test_logits_match_eager(family, device):
    model = make(family, "tilemoe", num_hidden_layers=2).to(device)
    hooks = keep_routing(model)
    logits = model(TOKENS.to(device)).logits
    model.set_experts_implementation("eager")
    errors = row_errors(logits, model(TOKENS.to(device)).logits.cpu())
    assert 0 < errors.max() < 0.03
    for hook in hooks:
        hook.remove()
    assert experts_errors(model.cpu(), device).max() < 0.01


@pytest.mark.parametrize("activation", ["swish", "gelu_new", "gelu_pytorch_tanh", "relu2"])
def test_the_models_activation_is_honoured(activation):
    assert experts_errors(make("mixtral", hidden_act=activation)).max() < 0.01


def test_ungated_and_transposed_experts_are_honoured():
    from transformers.integrations.moe import use_experts_implementation

    @use_experts_implementation(has_gate=False, is_transposed=True, has_bias=True)
    class Ungated(torch.nn.Module):
        def __init__(self, config):
            super().__init__()
            shapes = {"up_proj": (1, 8, 5), "down_proj": (1, 5, 8)}
            for name, shape in (
                shapes | {"up_proj_bias": (1, 5), "down_proj_bias": (1, 8)}
            ).items():
                setattr(self, name, torch.nn.Parameter(torch.randn(shape).bfloat16()))
            self.act_fn = torch.nn.SiLU()

    module = Ungated(transformers.PreTrainedConfig(experts_implementation="tilemoe"))
    x, before = torch.randn(4, 8).bfloat16(), {k: v.float() for k, v in module.state_dict().items()}
    y = module(x, torch.zeros(4, 1).long(), torch.ones(4, 1))
    h = module.act_fn(x.float() @ before["up_proj"][0] + before["up_proj_bias"])
    assert row_errors(y, h @ before["down_proj"][0] + before["down_proj_bias"]).max() < 0.01


def test_a_transposed_model_is_unchanged_by_running(tmp_path):
    model = make("gpt_oss", "tilemoe")
    held = model.state_dict()
    before = {name: tensor.clone() for name, tensor in held.items()}
    with torch.inference_mode():
        logits = model(TOKENS).logits
    assert block_of(model).experts.gate_up_proj.is_contiguous()
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, experts_implementation="tilemoe")
    torch.testing.assert_close(loaded.state_dict(), before, rtol=0, atol=0)

    held["model.layers.1.mlp.experts.down_proj"].zero_()  # The weights have not moved.
    assert not torch.equal(model(TOKENS).logits, logits)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: setattr(m, "_apply_gate", lambda z: z[:, ::2]), "a gate function of its own"),
        (lambda m: setattr(m, "act_fn", torch.nn.Mish()), r"its activation is Mish\(\)"),
        (lambda m: setattr(m, "is_concatenated", False), "interleaved"),
        (lambda m: setattr(m, "has_post_expert_norm", True), "normalises"),
        (lambda m: m.float(), "its weights are torch.float32"),
    ],
)
def test_what_cannot_be_computed_is_declined_by_name(change, message):
    model = make("mixtral", "tilemoe")
    change(block_of(model).experts)
    with pytest.raises(
        tilemoe.InvalidArgumentError, match=f"cannot run MixtralExperts: .*{message}"
    ):
        model(TOKENS)


def router_of(model):
    block = block_of(model)
    return block.gate if hasattr(block, "gate") else block.router


def by_expert(results):
    """A router's logits, and the weight of every expert. Some versions return them in reverse."""
    logits, weights, ids = results if results[0].is_floating_point() else results[::-1]
    return logits.float(), torch.zeros_like(logits).float().scatter(1, ids.long(), weights.float())


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {}) for family in [*FAMILIES, "gpt_oss"]),
        ("deepseek_v2", {"topk_method": "greedy"}),
    ],
)
@torch.no_grad()
def test_replaced_routers_choose_as_the_models_own(family, changes, device):
    model = make(family, "tilemoe", **changes).to(device)
    router, tokens = router_of(model), TOKENS.to(device)
    x = torch.randn(40, model.config.hidden_size, device=device).bfloat16()
    logits, weights = by_expert(own := router(x))
    before = model(tokens, output_router_logits=True)

    tilemoe.replace_routers(model)
    assert torch.int32 in [t.dtype for t in router(x)]
    got = by_expert(router(x))
    assert row_errors(got[0], logits.cpu()).max() < 0.01
    ranked = logits.sort().values
    untied = (ranked.diff() > 2**-7 * ranked.abs().amax(1, keepdim=True)).all(1)
    assert untied.sum() >= 20
    assert torch.equal(got[1][untied] > 0, weights[untied] > 0)
    assert row_errors(got[1][untied], weights[untied].cpu()).max() < 0.01

    after = model(tokens, output_router_logits=True)
    assert row_errors(after.logits, before.logits.cpu()).median() < 0.02
    if recorded := getattr(before, "router_logits", None):
        torch.testing.assert_close(after.router_logits[0], recorded[0], rtol=0.01, atol=0.01)
    model.set_experts_implementation("eager")
    torch.testing.assert_close(router(x), own, rtol=0, atol=0)


@torch.no_grad()
def test_replaced_routers_follow_the_weights_and_survive_a_copy_and_compiling():
    model = make("qwen3_moe", "tilemoe")
    names, x = list(model.state_dict()), torch.randn(1, 3, 48).bfloat16()
    tilemoe.replace_routers(model)
    tilemoe.replace_routers(model)
    assert list(model.state_dict()) == names
    other = copy.deepcopy(model)
    router_of(other).weight.neg_()
    assert torch.equal(router_of(other)(x)[0], -router_of(model)(x)[0])
    compiled = torch.compile(block_of(model), fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x), block_of(model)(x))


@in_every_state
@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3"])
@torch.no_grad()
def test_routers_and_experts_give_the_same_bits_in_every_state(family, state, device):
    """The router is in float32, where autocast could reach it."""

    def outputs(model):
        tilemoe.replace_routers(model)
        logits, weights, ids = router_of(model)(x)
        return logits, weights, ids, block_of(model).experts(x, ids, weights)

    models = [make(family, "tilemoe").to(device) for _ in range(2)]
    for model in models:
        router_of(model).float()
    x = torch.randn(5, 48, device=device).bfloat16()
    with states(device)[state]():
        within = outputs(models[0])
    for results in within, outputs(models[0]):
        torch.testing.assert_close(results, outputs(models[1]), rtol=0, atol=0)


def test_a_router_that_accelerate_has_wrapped_stays_wrapped():
    model = make("mixtral", "tilemoe")
    router = router_of(model)
    router._old_forward = router.forward
    router.forward = mock.Mock(side_effect=lambda x: router._old_forward(x))
    tilemoe.replace_routers(model)
    assert router(torch.randn(2, 48).bfloat16())[2].dtype == torch.int32
    router.forward.assert_called_once()


def squared(router, x):
    logits, weights, ids = type(router).forward(router, x)
    return logits, weights.square(), ids


def clamped(router, x):
    """It differs from the model's own only on rare, large tokens."""
    return type(router).forward(router, x.clamp(-12, 12))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda r: setattr(r, "forward", lambda x: x), "<lambda>, which tilemoe does not know"),
        (lambda r: r.to("meta"), "whose weights are not loaded"),
        (lambda r: setattr(r, "forward", MethodType(squared, r)), "computes something else"),
        (lambda r: setattr(r, "forward", MethodType(clamped, r)), "computes something else"),
    ],
)
def test_a_router_that_cannot_be_replaced_is_named_and_none_is_changed(change, message):
    model = make("mixtral", "tilemoe")
    change(router_of(model))
    with pytest.raises(tilemoe.InvalidArgumentError, match=f"MixtralSparseMoeBlock .*{message}"):
        tilemoe.replace_routers(model)
    assert "forward" not in vars(block_of(model, 0).gate)
    with pytest.raises(tilemoe.InvalidArgumentError, match="Linear has no routed experts"):
        tilemoe.replace_routers(torch.nn.Linear(1, 1))


def test_either_may_be_imported_first():
    """Here tilemoe came first. A second process would cost seconds, so it is imported again."""
    functions = importlib.import_module("transformers.integrations.moe").ALL_EXPERTS_FUNCTIONS
    del functions._global_mapping["tilemoe"]
    importlib.reload(tilemoe)
    assert "tilemoe" in functions
