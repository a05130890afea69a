"""A layer's state: moving it, saving and loading it, and changing it for the worse."""

import copy
import dataclasses
import io

import pytest
import safetensors.torch
import torch
from test_layer import DEEP, PLAIN, group_of, make, tokens
from torch.nn import Parameter

import tilemoe
from tilemoe import MoELayer

SHARED = dataclasses.replace(PLAIN, shared_intermediate=16)


def refused(message):
    return pytest.raises(tilemoe.InvalidArgumentError, match=message)


def spoiled(layer, device):
    """As after `to_empty`, but never right by luck."""
    for tensor in layer.to_empty(device=device).parameters():
        tensor.data.view(torch.uint8).fill_(0x7F)
    return layer


def by_copying(layer, saved, device):
    spoiled(layer, device).load_state_dict(saved)


def by_copying_over_lost_buffers(layer, saved, device):
    for buffer in spoiled(layer, device).buffers():
        buffer.fill_(9)
    layer.load_state_dict(saved)


def by_assigning(layer, saved, _device):
    layer.load_state_dict(saved, assign=True)


def through_data(layer, saved, device):
    for name, tensor in spoiled(layer, device).named_parameters():
        tensor.data.copy_(saved[name])


def one_by_one(layer, saved, _device):
    for name in dict(layer.named_parameters()):
        setattr(layer, name, Parameter(saved[name], False))


def behind_its_back(layer, saved, _device):
    for name in dict(layer.named_parameters()):
        layer._parameters[name] = Parameter(saved[name], False)


RESTORES = [
    by_copying,
    by_copying_over_lost_buffers,
    by_assigning,
    through_data,
    one_by_one,
    behind_its_back,
]


@pytest.mark.parametrize("restore", RESTORES)
@pytest.mark.parametrize("config", [SHARED, DEEP], ids=["bf16", "fp8"])
def test_a_layer_comes_back_from_meta(config, restore, device):
    layer, x = make(config, device=device), tokens(3, config, device)
    expected, saved = layer(x), copy.deepcopy(layer.state_dict())
    restore(layer.to("meta"), saved, device)
    assert torch.equal(layer(x), expected)


def test_a_layer_can_be_made_on_meta_and_loaded_as_part_of_a_model():
    source, x = make(SHARED, device="cpu"), tokens(3, SHARED)
    model = torch.nn.Sequential(MoELayer.from_seed(SHARED, device="meta"))
    assert model(x.to("meta")).shape == x.shape
    model.load_state_dict(torch.nn.Sequential(source).state_dict(), assign=True)
    assert torch.equal(model(x), source(x))


@pytest.mark.parametrize("assign", [False, True])
def test_each_rank_loads_only_the_experts_that_it_saved(assign):
    with group_of(2, DEEP) as ranks:
        layers = [make(DEEP, group) for group in ranks]
        file = io.BytesIO()
        torch.save(layers[1].state_dict(), file)
        own = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        other = safetensors.torch.load(safetensors.torch.save(layers[0].state_dict()))

        before = copy.deepcopy(layers[1].state_dict())
        for strict in True, False:
            with refused(r"local_experts is \[0, 4\], but this rank holds experts \[4, 8\)"):
                layers[1].load_state_dict(other, strict, assign)
        torch.testing.assert_close(layers[1].state_dict(), before, rtol=0, atol=0)

        unlabelled = {name: tensor for name, tensor in own.items() if name != "local_experts"}
        for saved in own, unlabelled:
            spoiled(layers[1], "cpu").load_state_dict(saved, assign=assign)
            torch.testing.assert_close(layers[1].state_dict(), before, rtol=0, atol=0)
        assert "local_experts" in own, "the caller's dict stays as it was"


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_of_another_format_is_refused_and_changes_nothing(assign):
    fp8, plain = make(DEEP, device="cpu"), MoELayer.from_seed(DEEP, device="cpu")
    narrow, wide = fp8.state_dict(), plain.state_dict()
    for layer, saved, message in [
        (plain, narrow, "w1 is torch.float8_e4m3fn .*, but the layer holds torch.bfloat16"),
        (fp8, wide, "w1 is torch.bfloat16 .*, but the layer holds torch.float8_e4m3fn"),
        (fp8, narrow | {"w2": narrow["w2"].view(torch.float8_e4m3fnuz)}, "w2 is .*e4m3fnuz"),
        (fp8, narrow | {"w1_scale": narrow["w1_scale"].byte()}, "w1_scale is torch.uint8"),
        (plain, narrow | {name: wide[name] for name in ("w1", "w2")}, "w1_scale .* no scaled"),
        (plain, wide | {"router": narrow["router"], "w2": wide["w2"][:4]}, r"w2 is .*\[4, 136"),
    ]:
        before = copy.deepcopy(layer.state_dict())
        with refused(message):
            layer.load_state_dict(saved, strict=False, assign=assign)
        torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


def test_float32_is_converted_but_not_assigned():
    source, x = make(SHARED, device="cpu"), tokens(3, SHARED)
    layer = MoELayer.from_seed(SHARED, device="cpu")
    saved = {name: tensor.float() for name, tensor in source.state_dict().items()}
    with refused("w1 is torch.float32"):
        layer.load_state_dict(saved, assign=True)
    layer.load_state_dict(saved)
    assert torch.equal(layer(x), source(x))


def test_a_float32_router_is_assigned_whole_and_not_rounded_in_silence():
    plain, x = make(PLAIN, device="cpu", dtype=torch.float16), tokens(3, PLAIN).half()
    source = MoELayer(PLAIN, plain.weights._replace(router=plain.router.float() * 1.0001))
    empty = MoELayer.from_seed(PLAIN, device="meta")
    empty.load_state_dict(source.state_dict(), assign=True)
    assert torch.equal(empty.router, source.router)
    assert torch.equal(empty(x), source(x))
    with pytest.warns(match="router is rounded from float32 to torch.float16"):
        plain.load_state_dict(source.state_dict())


@pytest.mark.parametrize("assign", [False, True])
def test_biases_and_tables_load_in_either_width(assign):
    config = dataclasses.replace(PLAIN, expert_bias=True, router_bias=True, vocabulary=5)
    made, x, ids = MoELayer.from_seed(config, device="cpu"), tokens(3, config), torch.arange(3)
    narrow = {n: t.bfloat16() for n, t in made.named_parameters() if n.endswith("_bias")}
    extras = made.extras._replace(**narrow, token_experts=made.token_experts.int())
    source, layer = MoELayer(config, made.weights, extras=extras), copy.deepcopy(made)
    for other in source, made:
        layer.load_state_dict(copy.deepcopy(other.state_dict()), assign=assign)
        assert torch.equal(layer(x, input_ids=ids), other(x, input_ids=ids))


def test_a_hook_may_cut_a_ranks_experts_from_a_whole_layer():
    def cut(layer, saved, *_):
        saved.update({name: saved[name][layer.local_experts.start :] for name in ("w1", "w2")})

    whole = make(PLAIN, device="cpu")
    with group_of(2, PLAIN) as ranks:
        layer = MoELayer.from_seed(PLAIN, group=ranks[1])
        layer.register_load_state_dict_pre_hook(cut)
        layer.load_state_dict(whole.state_dict())
    assert torch.equal(layer.w2, whole.w2[5:])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"activation": "SiLU"}, "activation is 'SiLU', but must be one of silu, gelu"),
        ({"routed_scale": float("nan")}, "routed_scale is nan"),
        ({"routed_scale": "2"}, "routed_scale is '2'"),
        ({"topk": 2.0}, "topk is 2.0, not an integer"),
    ],
)
def test_a_bad_setting_is_refused_when_made(changes, message):
    with refused(message):
        dataclasses.replace(PLAIN, **changes)


SPOILS = [
    (SHARED, "w2", torch.Tensor.half, "w2 is float16"),
    (SHARED, "shared_w1", torch.Tensor.float, "w1 is float32"),
    (SHARED, "w1", lambda w: w[:5], r"experts.w1 is \[5, 48, 40\]"),
    (SHARED, "router", lambda w: w[:5], r"router is \[5, 40\]"),
    (DEEP, "w1_scale", lambda scale: scale[:, :1], "w1_scale is"),
    (DEEP, "shared_w2_scale", torch.Tensor.half, "w2_scale is float16"),
]


@pytest.mark.parametrize(("config", "name", "spoil", "message"), SPOILS)
def test_bad_weights_are_refused_before_anything_is_sent(config, name, spoil, message):
    x = tokens(3, config)
    with group_of(1, config) as (group,):
        layer = make(config, group)
        expected, tensor, before = layer(x), getattr(layer, name), group.status()
        good, tensor.data = tensor.data, spoil(tensor.data)
        with refused(message):
            MoELayer(config, layer.weights, group)
        with refused(message):
            layer(x)
        assert group.status() == before
        tensor.data = good
        assert torch.equal(layer(x), expected)


def test_a_compiled_layer_refuses_bad_experts_before_anything_is_sent():
    with group_of(1, PLAIN) as (group,):
        layer = make(PLAIN, group)
        layer.w2.data = layer.w2.data.half()
        with refused("w2 is float16"):
            torch.compile(layer, backend="aot_eager", fullgraph=True)(tokens(3, PLAIN))
        assert group.status().op is None


def test_weights_left_on_meta_are_refused_before_anything_is_sent():
    x = tokens(3, SHARED)
    with group_of(1, SHARED) as (group,):
        layer = make(SHARED, group)
        routing = layer.route(x)
        layer.shared_w2 = Parameter(layer.shared_w2.to("meta"), False)
        with refused("shared_w2 is on meta, but router is on cpu"):
            layer(x)
        with refused("w1 is on meta, but x is on cpu"):
            layer.to("meta")(x, routing=routing)
        assert group.status().op is None


def test_a_new_config_or_group_takes_effect_or_is_refused():
    layer, x = make(PLAIN, device="cpu"), tokens(3, PLAIN)
    y = layer(x)
    layer.config = dataclasses.replace(PLAIN, routed_scale=2)
    assert torch.equal(layer(x), 2 * y)
    layer.config = SHARED
    with refused("shared.w1 is missing"):
        layer(x)
    with group_of(2, PLAIN) as ranks, refused(r"it would need those in range\(5, 10\)"):
        make(PLAIN, ranks[0]).group = ranks[1]
