"""What few models have, on one rank and on groups. The census holds each to its model's block."""

import dataclasses

import pytest
import torch
from test_layer import DEEP, GATED, PLAIN, group_of, make, tokens

import tilemoe
from tilemoe import MoELayer
from tilemoe.layer import reference, routed

VOCABULARY = 11
LIKE = {
    "gpt-oss": {
        "activation": "clamped_swiglu",
        "limit": 1.0,
        "expert_bias": True,
        "router_bias": True,
    },
    "hashed": {
        "scoring": "sqrt_softplus",
        "vocabulary": VOCABULARY,
        "activation": "swiglu_limit",
        "limit": 0.5,
        "shared_intermediate": 8,
        "shared_activation": "silu",
        "shared_scale": 0.5,
    },
    "llama-4": {"scoring": "sigmoid", "weight_on_input": True, "shared_intermediate": 8},
    "longcat": {"identity_experts": 5, "correction_bias": True, "routed_scale": 3.0},
    "nemotron": {"latent": 16, "gated": False, "activation": "relu2", "shared_intermediate": 8},
    "kimi-k3": {"latent": 16, "latent_norm": 1e-5, "shared_intermediate": 8},
    "gemma": {"router_norm": 1e-6, "expert_scale": True, "renormalize": True},
    "packed": {
        "hidden": 96,
        "intermediate": 32,
        "expert_bias": True,
        "weight_format": "uint4",
        "group_size": 64,
        "shared_intermediate": 32,
        "shared_weight_format": "mxfp8",
    },
    "capped": {
        "activation": "swiglu_softcap",
        "gate_cap": 0.5,
        "up_cap": 1.0,
        "logit_cap": 1.0,
        "groups": 2,
        "group_best": 2,
    },
}
CONFIGS = {name: dataclasses.replace(PLAIN, **changes) for name, changes in LIKE.items()}
each_config = pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)


def ids_for(x):
    return torch.arange(len(x), device=x.device) * 5 % VOCABULARY


def assert_right(layers, x, y):
    config, weights, extras = (
        layers[0].config,
        [m.weights for m in layers],
        [m.extras for m in layers],
    )
    routing = layers[0].route(x, input_ids=ids_for(x))
    assert not reference.misrouted(config, weights[0], x, routing, extras[0]).any()
    expected = reference.forward(config, weights, x, routing, extras)
    assert not expected.wrong(y).any()
    assert expected.error(y) < 0.008


@each_config
def test_one_rank_and_a_state_dict(config, device):
    layer, x = MoELayer.from_seed(config, device=device), tokens(9, config, device)
    y = layer(x, input_ids=ids_for(x))
    assert_right([layer], x, y)
    assert torch.equal(layer(x, routing=layer.route(x, input_ids=ids_for(x))), y)
    assert layer(x[:0], input_ids=ids_for(x[:0])).shape == (0, config.hidden)
    other = MoELayer.from_seed(config, 1, device="meta").to_empty(device=device)
    other.load_state_dict(layer.state_dict())
    assert torch.equal(other(x, input_ids=ids_for(x)), y)


@each_config
def test_a_group_that_holds_only_the_experts_rows_gives_the_bits_of_one_rank(config, device):
    x = tokens(9, config, device)
    alone = MoELayer.from_seed(config, invariant=True, device=device)(x, input_ids=ids_for(x))
    with group_of(3, config, device, hidden=config.expert_hidden, ll_max_tokens=4) as ranks:
        layers = [MoELayer.from_seed(config, group=g, invariant=True) for g in ranks]
        parts, ids = x.chunk(3), ids_for(x).chunk(3)
        for bound in 4, 8:
            y = ranks.each(
                lambda g, b=bound: layers[g.rank](parts[g.rank], b, input_ids=ids[g.rank])
            )
            ranks.check()
            assert torch.equal(torch.cat(y), alone)
        assert_right(layers, x, alone)


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("config", [GATED, CONFIGS["longcat"], CONFIGS["llama-4"]])
def test_padded_rows_become_zero_whatever_they_hold(config, grouped, device):
    x = tokens(6, config, device)
    padding = torch.tensor([[0, 1, 0], [0, 0, 0]], device=device).bool()
    marks = {"padding": padding, "num_tokens": torch.tensor(5, dtype=torch.int32, device=device)}
    dropped = torch.tensor([0, 1, 0, 0, 0, 1], device=device).bool()[:, None]
    with group_of(1, config, device) as ranks:
        layer = MoELayer.from_seed(config, 0, ranks[0] if grouped else None, device=device)
        expected, routing = layer(x).masked_fill(dropped, 0), layer.route(x)
        x = x.masked_fill(dropped, torch.nan)
        assert torch.equal(layer(x.view(2, 3, -1), **marks).view(6, -1), expected)
        assert torch.equal(layer(x, routing=routing, **marks), expected)
        assert torch.equal(layer.route(x, **marks)[1], routing[1].masked_fill(dropped, -1))
        ranks.check()


def test_marks_of_another_shape_are_refused():
    layer, x = MoELayer.from_seed(PLAIN, device="cpu"), tokens(6, PLAIN).view(2, 3, -1)
    with pytest.raises(tilemoe.InvalidArgumentError, match=r"padding is \[3, 2\], but x is"):
        layer(x, padding=torch.zeros(3, 2).bool())


def test_identity_experts_beside_fp8_ones(device):
    config = dataclasses.replace(DEEP, identity_experts=4)
    weights = MoELayer.from_seed(config, device=device).weights
    layer = MoELayer(config, weights._replace(experts=make(DEEP, device=device).weights.experts))
    x = tokens(5, config, device)
    expected = reference.forward(config, [layer.weights], x, layer.route(x))
    assert not expected.wrong(layer(x)).any()


@pytest.mark.parametrize("name", ["gpt-oss", "hashed", "longcat", "packed"])
def test_a_layer_compiles_whole_with_and_without_a_group(name):
    config = CONFIGS[name]
    x = tokens(5, config)
    marks = {"input_ids": ids_for(x), "padding": ids_for(x) == 0}
    with group_of(1, config) as ranks:
        for group in None, ranks[0]:
            torch._dynamo.reset()
            layer = MoELayer.from_seed(config, 0, group, device="cpu")
            compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
            assert torch.equal(compiled(x, **marks), layer(x, **marks))


def test_a_router_in_float32_chooses_by_its_own_values(device):
    weights = MoELayer.from_seed(PLAIN, device=device).weights
    router = 1 + torch.arange(10.0, device=device)[:, None].expand(10, 40) / 2**16
    layer = MoELayer(PLAIN, weights._replace(router=router), dtype=torch.bfloat16)
    for dtype in torch.bfloat16, torch.float16:
        x = torch.ones(1, 40, dtype=dtype, device=device)
        assert layer.to(dtype).route(x)[1].tolist() == [[9, 8, 7]]
        assert layer(x).dtype == layer.dtype == dtype


def test_what_a_layer_lacks_is_named():
    hashed = MoELayer.from_seed(CONFIGS["hashed"], device="cpu")
    for call, message in [
        (lambda: hashed(tokens(1, PLAIN)), "so it needs input_ids"),
        (
            lambda: MoELayer(hashed.config, hashed.weights),
            r"token_experts is missing, .* \[11, 3\]",
        ),
        (
            lambda: MoELayer.from_seed(dataclasses.replace(CONFIGS["hashed"], alpha=2.0)),
            "alpha is 2",
        ),
        (lambda: dataclasses.replace(PLAIN, bias_on_logits=True), "needs a correction_bias"),
    ]:
        with pytest.raises(tilemoe.InvalidArgumentError, match=message):
            call()


def test_the_warm_up_of_a_groups_kernels_runs(device):
    like = torch.empty(0, 8, device=device)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        routed.load_kernels(like)
    assert "aten::contiguous" in {event.name for event in profile.events()}
