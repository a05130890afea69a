"""MoELayer.load_weights."""

import copy
import dataclasses
import re

import pytest
import torch
from differentiable import error
from safetensors.torch import load_file
from small_models import block_of, make
from test_layer_training import in_fp8, tokens
from torch.nn.utils import parametrize

import tilemoe
from tilemoe import LayerConfig, MoELayer
from tilemoe.layer import Experts, reference

CONFIG = LayerConfig(hidden=64, intermediate=32, num_experts=3, topk=2, shared_intermediate=32)
BLOCK = "model.layers.2.mlp."


def assert_same_weights(layer, other):
    for (name, ours), theirs in zip(layer.named_parameters(), other.parameters(), strict=True):
        assert torch.equal(ours.flatten().view(torch.uint8), theirs.flatten().view(torch.uint8)), (
            name
        )


def in_mxfp4(layer):
    return layer.quantized("mxfp4")


def addresses(layer):
    return [tensor.data_ptr() for tensor in layer.parameters()]


def one_by_one(layer):
    named = {f"{BLOCK}gate.weight": layer.router}
    experts = {f"experts.{e}": pair for e, pair in enumerate(zip(layer.w1, layer.w2, strict=True))}
    for expert, (w1, w2) in (
        experts | {"shared_experts": (layer.shared_w1[0], layer.shared_w2[0])}
    ).items():
        matrices = zip(("gate", "up", "down"), (*w1.chunk(2), w2), strict=True)
        named |= {f"{BLOCK}{expert}.{name}_proj.weight": matrix for name, matrix in matrices}
    return named


@pytest.mark.parametrize("source", ["model", "checkpoint"])
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "deepseek_v3"])
def test_a_rank_takes_a_whole_models_tensors_as_it_would_load_them(family, source, tmp_path):
    model = make(family)
    model.save_pretrained(tmp_path / "old")
    for tensor in block_of(model).state_dict().values():
        tensor.copy_(torch.randn(tensor.shape).bfloat16())
    model.save_pretrained(tmp_path / "new")
    tensors = (
        model.state_dict() if source == "model" else load_file(tmp_path / "new/model.safetensors")
    )

    experts = block_of(model).experts.num_experts
    with tilemoe.LocalGroup(2, num_experts=experts, hidden=48, max_tokens=1, device="cpu") as ranks:
        layer, fresh = (MoELayer.from_pretrained(tmp_path / n, 1, ranks[1]) for n in ("old", "new"))
    before = addresses(layer)
    taken = layer.load_weights(tensors, complete=True)
    assert_same_weights(layer, fresh)
    assert addresses(layer) == before
    assert all(re.match(r"model\.layers\.1\.(mlp|block_sparse_moe)\.", name) for name in taken)
    assert not any(".experts.0." in name for name in taken)


def test_a_rank_takes_its_experts_from_a_layer_that_has_them_all():
    config = dataclasses.replace(CONFIG, num_experts=4, expert_bias=True)
    trainer = MoELayer.from_seed(config, 1, device="cpu")
    with tilemoe.LocalGroup(3, num_experts=4, hidden=64, max_tokens=1, device="cpu") as ranks:
        for group in ranks:  # The last has no experts.
            sampler = MoELayer.from_seed(config, 0, group)
            sampler.load_weights(trainer.state_dict(), complete=True)
            assert_same_weights(sampler, MoELayer.from_seed(config, 1, group))


def test_a_quantised_copy_knows_its_place_in_the_checkpoint(tmp_path):
    model = make("mixtral", hidden_size=64, intermediate_size=32)
    model.save_pretrained(tmp_path)
    layer = MoELayer.from_pretrained(tmp_path, 1, device="cpu")
    taken = layer.quantized("nvfp4").load_weights(model.state_dict())
    assert taken == layer.load_weights(model.state_dict()) != []


@pytest.mark.parametrize("packing", [("mxfp4",), ("nvfp4",), ("uint4", 32)], ids=str)
def test_packed_experts_are_quantised_again_a_tensor_at_a_time(packing, device):
    old, new = (MoELayer.from_seed(CONFIG, seed, device=device) for seed in range(2))
    layer, twin = (old.quantized(*packing, shared=True) for _ in range(2))
    before = addresses(layer)
    for pair in one_by_one(new).items():
        assert layer.load_weights([pair], layer=2) == [pair[0]]
    assert_same_weights(layer, new.quantized(*packing, shared=True))
    assert addresses(layer) == before
    twin.load_weights(new.state_dict())
    assert_same_weights(twin, layer)


@pytest.mark.parametrize(
    ("dtype", "grids", "tolerance"),
    [
        (torch.float8_e4m3fn, [(2, 2), (2, 1)], 2**-4),  # Blocks of 128.
        (torch.float8_e4m3fn, [(4, 5), (5, 2)], 2**-4),  # Blocks of 32.
        (torch.int8, [(80, 1), (130, 1)], 0.01),
        (torch.float8_e4m3fn, [(1, 1), (1, 1)], 2**-4),
    ],
)
def test_8_bit_experts_get_new_scales(dtype, grids, tolerance):
    config = dataclasses.replace(CONFIG, hidden=130, intermediate=40)
    wide = MoELayer.from_seed(config, device="cpu")
    wide.w1[:, 40:] *= 100
    codes = [torch.zeros_like(w, dtype=dtype) for w in (wide.w1, wide.w2)]
    stack = Experts(*codes, *(torch.ones(3, *grid) for grid in grids))
    layer = MoELayer(config, wide.weights._replace(experts=stack))
    if grids[0] == (1, 1):
        with pytest.raises(tilemoe.InvalidArgumentError, match="shares one scale with other rows"):
            layer.load_weights(one_by_one(wide), layer=2)
        layer.load_weights(wide.state_dict())
    else:
        layer.load_weights(one_by_one(wide), layer=2)
        apart = [tensor.clone() for tensor in stack]
        layer.load_weights(wide.state_dict())
        assert all(torch.equal(a.float(), b.float()) for a, b in zip(apart, stack, strict=True))
    for matrices, values, scales, parts in zip(
        wide.weights.experts, codes, stack[2:], (2, 1), strict=False
    ):
        restored = reference._widened(values[1], scales[1], parts, config.packing())
        assert ((restored - matrices[1]).norm(dim=1) / matrices[1].norm(dim=1)).max() < tolerance


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        (f"{BLOCK}experts.0.up_proj.weight", torch.ones(64, 32), r"but must be \[32, 64\]"),
        (f"{BLOCK}experts.0.up_proj.weight", torch.ones(32, 64).char(), "floats of 16 bits"),
        (f"{BLOCK}experts.3.up_proj.weight", torch.ones(32, 64), "expert 3, but there are 3"),
        (f"{BLOCK}experts.0.up_proj.weight_scale_inv", torch.ones(1, 1), "is no tensor of this"),
        (f"{BLOCK}experts.gate_up_proj", torch.ones(3, 64, 64), "say whether they are transposed"),
        (f"base_model.model.{BLOCK}gate.weight", torch.ones(3, 64), "a wrapper's base_model"),
        ("model.layers.2._orig_mod.mlp.gate.weight", torch.ones(3, 64), "a wrapper's _orig_mod"),
        ("model.layers.2._checkpoint_wrapped_module.mlp.gate.weight", torch.ones(3, 64), "wrapper"),
        ("model.layers.2.moe.experts.0.up_proj.weight", torch.ones(32, 64), "is no tensor of this"),
        ("experts.0.up_proj.weight", torch.ones(32, 64), "needs its whole name"),
        ("mlp.gate.weight", torch.ones(3, 64), "needs its whole name"),
        ("parametrizations.w1.original", torch.ones(3, 64, 64), "a wrapper's parametrizations"),
        ("moe.w1", torch.ones(3, 64, 64), "has moe. before the layer's own name"),
        ("gate", torch.ones(3, 64), "none of the layer's names, but has the shape of router"),
        ("layers.2.moe.w2", torch.ones(3, 64, 32), "has layers.2.moe. before"),
        ("w2", torch.ones(3, 64, 32).to_sparse(), "w2 is sparse"),
        ("w2", torch.ones(3, 64, 32, device="meta"), "w2 is on meta"),
        ("w1_bias", torch.ones(3, 64), "this layer does not have"),
        (f"{BLOCK}gate.weight", [1.0], "must be a torch.Tensor"),
    ],
)
def test_nothing_is_written_if_anything_is_refused(name, tensor, message):
    layer, untouched, new = (MoELayer.from_seed(CONFIG, seed, device="cpu") for seed in (0, 0, 1))
    with pytest.raises(tilemoe.InvalidArgumentError, match=message):
        layer.load_weights(one_by_one(new) | {name: tensor}, layer=2)
    with pytest.raises(tilemoe.InvalidArgumentError, match="needs the number of the layer"):
        layer.load_weights(one_by_one(new))
    assert_same_weights(layer, untouched)


@pytest.mark.parametrize(
    ("name", "lacking"),
    [
        ("gate.weight", "router"),
        ("experts.1.up_proj.weight", "w1 of expert 1"),
        ("experts.2.down_proj.weight", "w2 of expert 2"),
        ("shared_experts.gate_proj.weight", "shared_w1"),
    ],
)
def test_a_complete_update_finds_a_misspelt_name(name, lacking):
    old, new = (MoELayer.from_seed(CONFIG, seed, device="cpu") for seed in range(2))
    layer, tensors = in_fp8(old), one_by_one(new) | {"logit_scale": torch.ones(1)}
    before = copy.deepcopy(layer)
    tensors[f"model.layer.2.mlp.{name}"] = tensors.pop(BLOCK + name)
    with pytest.raises(tilemoe.InvalidArgumentError, match=f"but lacks {lacking}$"):
        layer.load_weights(tensors, layer=2, complete=True)
    with pytest.raises(tilemoe.InvalidArgumentError, match=r"w1 of expert 1 and 6 more$"):
        layer.load_weights(one_by_one(new), layer=1, complete=True)
    assert_same_weights(layer, before)
    assert len(layer.load_weights(one_by_one(new), layer=2, complete=True)) == 13
    assert len(layer.load_weights(new.state_dict(), complete=True)) == 5


def test_it_needs_names_and_a_layer_that_it_can_write_to():
    old, new = (MoELayer.from_seed(CONFIG, seed, device="cpu") for seed in range(2))
    for given in new, new.parameters(), "model.safetensors":
        with pytest.raises(tilemoe.InvalidArgumentError, match="not of names and tensors"):
            old.load_weights(given)
    with pytest.raises(tilemoe.InvalidArgumentError, match="the layer's router is on meta"):
        MoELayer.from_seed(CONFIG, device="meta").load_weights(new.state_dict())

    with torch.inference_mode():
        sampler = copy.deepcopy(old)
    sampler.load_weights(new.named_parameters())
    assert_same_weights(sampler, new)
    parametrize.register_parametrization(old, "w1", torch.nn.Identity())
    with pytest.raises(tilemoe.InvalidArgumentError, match="the layer's w1 is parametrized"):
        old.load_weights(new.state_dict())


@pytest.mark.parametrize("convert", [in_fp8, in_mxfp4])
def test_new_weights_void_a_backward_pass_that_is_due(convert):
    old, new = (MoELayer.from_seed(CONFIG, seed, device="cpu") for seed in range(2))
    layer = convert(old)
    y = layer(tokens(5, hidden=64))
    layer.load_weights({"w2": new.w2})
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("convert", [in_fp8, in_mxfp4])
def test_a_captured_graph_sees_the_new_weights(convert, gpu):
    old, new = (MoELayer.from_seed(CONFIG, seed, device=gpu) for seed in range(2))
    layer, x = convert(old), torch.randn(5, 64, device=gpu).bfloat16()
    before = layer(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = layer(x)
    layer.load_weights(new.state_dict())
    graph.replay()
    assert torch.equal(y, layer(x))
    assert not torch.equal(y, before)
    if convert is in_mxfp4:
        assert torch.equal(y, in_mxfp4(new)(x))
    else:
        assert error(y, new(x).cpu().double()) < 0.1
