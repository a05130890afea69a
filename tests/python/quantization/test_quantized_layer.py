"""Layers that round their own experts, and their state dicts."""

import dataclasses
import pickle

import pytest
import torch
from test_layer import GATED, tokens
from test_layouts import PACKINGS

import tilemoe
from tilemoe import MoELayer
from tilemoe.layer import Experts, reference
from tilemoe.quantization import Packing, Quantized

CONFIG = dataclasses.replace(
    GATED, hidden=128, intermediate=64, num_experts=4, shared_intermediate=32
)


@pytest.mark.parametrize("packing", PACKINGS, ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_layer_rounds_to_every_format_and_stays_as_it_was(packing, dtype, device):
    layer, x = (
        MoELayer.from_seed(CONFIG, dtype=dtype, device=device),
        tokens(5, CONFIG, device, dtype),
    )
    before, rounded = layer(x), layer.quantized(*packing)
    y = rounded(x)
    assert torch.equal(layer(x), before)
    assert 0 < (y - before).norm() / before.norm() < (0.25 if packing.bits == 4 else 0.06)
    assert (
        not reference.forward(rounded.config, [rounded.weights], x, layer.route(x)).wrong(y).any()
    )
    assert torch.equal(
        MoELayer.from_seed(rounded.config, dtype=dtype, device=device).w1, rounded.w1
    )


def test_a_state_dict_loads_only_into_its_own_format():
    plain, x = MoELayer.from_seed(CONFIG, device="cpu"), tokens(3, CONFIG)
    layer = plain.quantized("int4", 64, shared=True)
    assert layer.shared_w1.dtype == torch.uint8
    empty = MoELayer.from_seed(layer.config, device="meta")
    empty.load_state_dict(layer.state_dict(), assign=True)
    for other in empty, pickle.loads(pickle.dumps(layer)), layer.half().bfloat16():
        assert torch.equal(other(x), layer(x))

    alike = MoELayer.from_seed(CONFIG, 1, device="cpu").quantized("int4", 128, shared=True)
    before = alike(x)
    for other, message in (
        (alike, r"w1 is torch.uint8 \[4, 128, 74\], but the layer holds .* \[4, 128, 73\]"),
        (plain, r"w1 is torch.uint8 \[4, 128, 74\], but the layer holds torch.bfloat16"),
    ):
        with pytest.raises(tilemoe.InvalidArgumentError, match=message):
            other.load_state_dict(layer.state_dict(), strict=False)
    with pytest.raises(tilemoe.InvalidArgumentError, match="w1 was not packed from 128 columns"):
        alike.load_state_dict(alike.state_dict() | {"w1": torch.ones_like(alike.w1)})
    assert torch.equal(alike(x), before)


def test_mistakes():
    plain = MoELayer.from_seed(CONFIG, device="cpu")
    packed = plain.quantized("int8")
    w1, w2 = packed.w1, packed.w2
    unpacked = packed.weights._replace(experts=Experts(Quantized.unpacked(w1, Packing("int8")), w2))
    as_fp8 = dataclasses.replace(CONFIG, weight_format="fp8")
    for mistake, message in [
        (lambda: plain.quantized("fp4"), "weight_format is 'fp4', but must be one of"),
        (lambda: plain.quantized("int4", 100), "group_size is 100"),
        (lambda: plain.quantized("mxfp4", 64), "group_size is 64"),
        (lambda: plain.quantized("plain"), "weight_format is 'plain'"),
        (lambda: dataclasses.replace(CONFIG, group_size=64), "is 64, but weight_format is plain"),
        (lambda: MoELayer.from_seed("qwen3"), "config is a str"),
        (lambda: MoELayer(packed.config, packed.state_dict()), "weights is a OrderedDict"),
        (lambda: MoELayer(CONFIG, plain.weights._replace(experts=(w1, w2))), "experts is a tuple"),
        (lambda: MoELayer(packed.config, unpacked), "experts.w1 is of type .*Quantized"),
        (lambda: packed.quantized("int4"), "only 16 bits can be quantised"),
        (lambda: MoELayer.from_seed(GATED, device="cpu").quantized("int8"), "40"),
        (lambda: MoELayer(CONFIG, packed.weights), "w1 is torch.uint8, but the config's format"),
        (lambda: MoELayer(packed.config, plain.weights), "w1 is torch.bfloat16, but the config's"),
        (lambda: MoELayer(as_fp8, packed.weights), "gives 134 for 128 columns of fp8"),
    ]:
        with pytest.raises(tilemoe.InvalidArgumentError, match=message):
            mistake()


def test_run_rounds_a_layer_and_notices_two_percent(run, monkeypatch):
    command = "run", "--quantize", "int4", "--group-size", 32, "--hidden", 64, "--experts", 6
    command += "--ranks", 2, "--tokens", 8, "--device", "cpu"
    assert run(*command, "--json")["layer"]["weights"] == "int4 in groups of 32"
    forward = MoELayer.forward
    monkeypatch.setattr(MoELayer, "forward", lambda layer, x, **_: 1.02 * forward(layer, x))
    assert "tokens left the layer wrong" in run(*command, code=1)
    assert "needs --quantize" in run("run", "--group-size", 32, code=2)
