"""The first release held more in 16 bits, and its layers' state dicts still load."""

import copy
import itertools
import json

import pytest
import torch
from safetensors.torch import save_file

import tilemoe
from tilemoe import MoELayer
from tilemoe.layer import Experts, Weights
from tilemoe.layer.checkpoint import Checkpoint

HIDDEN, EXPERTS = 128, 2
X = torch.randn(3, HIDDEN, generator=torch.Generator().manual_seed(0)).bfloat16()


def save(folder, block, width, shared_width):
    """An fp8 checkpoint with a float32 router. Gives its state dict, all in 16 bits."""
    torch.manual_seed(0)
    tensors = {"gate.weight": torch.randn(EXPERTS, HIDDEN) / 8}
    tensors["shared_expert_gate.weight"] = torch.randn(1, HIDDEN).bfloat16() / 8

    def matrix(name, rows, columns):
        scale = (1 + torch.rand(-(-rows // block[0]), -(-columns // block[1]))) / 16
        values = torch.randn(rows, columns).to(torch.float8_e4m3fn)
        tensors[f"{name}_proj.weight"], tensors[f"{name}_proj.weight_scale_inv"] = values, scale
        return values.float() * torch.kron(scale, torch.ones(block))[:rows, :columns]

    state = {"router": tensors["gate.weight"], "shared_gate": tensors["shared_expert_gate.weight"]}
    routed = [f"experts.{number}" for number in range(EXPERTS)]
    for start, names, size in ("", routed, width), ("shared_", ["shared_expert"], shared_width):
        w1 = [[matrix(f"{n}.{part}", size, HIDDEN) for part in ("gate", "up")] for n in names]
        state[f"{start}w1"] = torch.stack([torch.cat(parts) for parts in w1])
        state[f"{start}w2"] = torch.stack([matrix(f"{n}.down", HIDDEN, size) for n in names])
    named = {f"model.layers.0.mlp.{name}": tensor for name, tensor in tensors.items()}
    save_file(named, folder / "model.safetensors")
    config = {
        "model_type": "qwen2_moe",
        "num_hidden_layers": 1,
        "hidden_size": HIDDEN,
        "num_experts": EXPERTS,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": width,
        "shared_expert_intermediate_size": shared_width,
        "quantization_config": {"quant_method": "fp8", "weight_block_size": block},
    }
    (folder / "config.json").write_text(json.dumps(config))
    return {name: tensor.bfloat16() for name, tensor in state.items()}


def load(folder, group=None, **options):
    return MoELayer.from_pretrained(folder, 0, group, **{"device": "cpu", **options})


def holding(folder, state, **options):
    routed, shared = (Experts(state[f"{s}w1"], state[f"{s}w2"]) for s in ("", "shared_"))
    weights = Weights(state["router"], routed, None, shared, state["shared_gate"])
    return MoELayer(Checkpoint(folder).config, weights, **options)


@pytest.mark.parametrize(
    ("block", "width"), [((128, 128), 96), ((64, 32), 128), ((1, 64), 64), ((16, 16), 32)]
)
def test_widened_experts_replace_the_layers(block, width, tmp_path):
    saved = save(tmp_path, block, width, width)
    expected = holding(tmp_path, saved)(X)
    for device, assign in ("cpu", False), ("cpu", True), ("meta", True):
        model = torch.nn.Sequential(load(tmp_path, device=device))
        assert model[0].w1.itemsize == (2 if block == (16, 16) else 1)
        with torch.inference_mode():
            model.load_state_dict({f"0.{name}": saved[name] for name in saved}, assign=assign)
        assert torch.equal(model(X), expected)
        torch.testing.assert_close(model[0].state_dict(), saved, rtol=0, atol=0, check_dtype=False)
        assert not any(tensor.is_inference() for tensor in model.parameters())

    checkpoint = Checkpoint(tmp_path)
    weights = checkpoint.read(0, range(EXPERTS), torch.bfloat16, torch.device("cpu"))
    built = MoELayer(checkpoint.config, weights)
    torch.testing.assert_close(built.state_dict(), saved, rtol=0, atol=0)
    layer = load(tmp_path)
    assert torch.equal(MoELayer(layer.config, layer.weights)(X), layer(X))


def test_an_assigned_router_sets_the_dtype(tmp_path):
    saved = {name: tensor.half() for name, tensor in save(tmp_path, (64, 64), 64, 64).items()}
    layer = load(tmp_path)
    layer.load_state_dict(saved, assign=True)
    assert torch.equal(layer(X.half()), holding(tmp_path, saved)(X.half()))


def test_each_rank_takes_its_own(tmp_path):
    saved = save(tmp_path, (64, 64), 64, 64)
    expected = holding(tmp_path, saved, invariant=True)(X)
    sizes = {"num_experts": EXPERTS, "hidden": HIDDEN, "max_tokens": len(X)}
    with tilemoe.LocalGroup(3, **sizes, device="cpu") as ranks:  # The last has no experts.
        layers = [load(tmp_path, group, invariant=True) for group in ranks]
        for rank, layer in enumerate(layers):
            layer.load_state_dict(saved | {w: saved[w][rank : rank + 1] for w in ("w1", "w2")})
        assert all(torch.equal(y, expected) for y in ranks.each(lambda g: layers[g.rank](X)))


def test_what_the_release_never_saved_is_refused_and_changes_nothing(tmp_path):
    wide = save(tmp_path, (128, 128), 64, 128)  # Its shared expert stayed in fp8.
    layer = load(tmp_path)
    own = copy.deepcopy(layer.state_dict())
    saved = wide | {name: own[name] for name in own if name.startswith("shared_w")}
    mistakes = [
        (wide, "shared_w1 is torch.bfloat16"),
        ({"w1": wide["w1"]}, "w1 is torch.bfloat16"),
        (saved | {"w1_scale": own["w1_scale"]}, "w1 is torch.bfloat16"),
        (saved | {"w2": wide["w2"][:1]}, r"w2 is torch.bfloat16 \[1, 128, 64\]"),
        (holding(tmp_path, wide).quantized("int8").state_dict(), "w1 is torch.uint8"),
    ]
    for (mistake, message), assign in itertools.product(mistakes, (False, True)):
        with pytest.raises(tilemoe.InvalidArgumentError, match=message):
            layer.load_state_dict(mistake, strict=False, assign=assign)
        torch.testing.assert_close(layer.state_dict(), own, rtol=0, atol=0)
    layer.load_state_dict(saved)
    assert (layer.w1.itemsize, layer.shared_w1.itemsize) == (2, 1)
