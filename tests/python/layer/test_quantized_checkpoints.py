"""Checkpoints in 4 bits and in weight-only 8, as their makers store them."""

import copy
import functools
import json

import pytest
import torch
from makers import MAKERS, gptq, mxfp4
from processes import exit_codes
from safetensors.torch import load_file, save_file
from small_models import block_of, make, row_errors, shared, transformers
from test_checkpoints import BLOCK, INDEX, WHOLE, adding, edit_config, edit_tensors, errors_against
from torch.utils._python_dispatch import TorchDispatchMode

import tilemoe
from tilemoe import MoELayer
from tilemoe.quantization import Quantized

SIZES = {"hidden_size": 256, "moe_intermediate_size": 128, "n_shared_experts": 1}
SIZES |= {"n_routed_experts": 4, "n_group": 1, "topk_group": 1}
PROJECTIONS = "gate", "up", "down"
UP = "experts.1.up_proj"


def load(folder, **options):
    return MoELayer.from_pretrained(folder, 1, **{"device": "cpu"} | options)


@torch.no_grad()
def save(folder, maker, others=(), **sizes):
    """Gives the block in float32. Shared experts stay in 16 bits, unless `others` has a maker for a
    part of their names, as it may for any projection."""
    model = shared("deepseek_v3", **SIZES | sizes)
    block, makers = copy.deepcopy(block_of(model)).float(), {**dict(others), ".experts.": maker}
    tensors = {n: t for n, t in block_of(model).state_dict().items() if not n.startswith("experts")}
    experts = block.experts
    weights = {
        f"shared_experts.{p}_proj": getattr(block.shared_experts, f"{p}_proj").weight
        for p in PROJECTIONS
    }
    for e, (both, down) in enumerate(zip(experts.gate_up_proj, experts.down_proj, strict=True)):
        names = (f"experts.{e}.{p}_proj" for p in PROJECTIONS)
        weights |= zip(names, (*both.chunk(2), down), strict=True)
    torch.manual_seed(0)
    for name, weight in weights.items():
        if own := next((m for part, m in makers.items() if part in f".{name}"), None):
            stored, exact = own.store(*weight.shape)
            weight.copy_(exact)
            tensors.pop(f"{name}.weight", None)
            tensors |= {f"{name}.{suffix}": tensor for suffix, tensor in stored.items()}
    save_file({f"{BLOCK}.{n}": t.contiguous() for n, t in tensors.items()}, folder / WHOLE)
    config = model.config.to_dict() | {"quantization_config": maker.settings}
    (folder / "config.json").write_text(json.dumps(config))
    return block


def assert_holds(layer, block):
    """compressed-tensors rounds its goldens to bfloat16."""
    for held, exact in (layer.w1, block.experts.gate_up_proj), (layer.w2, block.experts.down_proj):
        weights = Quantized.unpacked(held.data, layer.config.packing()).widened().cpu()
        assert torch.allclose(weights, exact[layer.local_experts.start :][: len(held)], 2**-7, 0)


@pytest.mark.parametrize("name", MAKERS)
def test_every_layout_is_held_packed_and_computes_its_makers_weights(name, tmp_path, device):
    block = save(tmp_path, MAKERS[name])
    layer = load(tmp_path, device=device)
    assert (str(layer.config.packing()), layer.shared_w1.dtype) == (
        MAKERS[name].held_as,
        torch.bfloat16,
    )
    assert_holds(layer, block)
    assert errors_against(block, layer).max() < 0.01


def test_matrices_that_differ_in_groups_and_zero_points_are_still_packed(tmp_path):
    others = {
        "shared": gptq("", 128, True, 8),
        ".3.": gptq("", 32, False),
        "down": gptq("", 64, True),
    }
    maker = gptq("", 128, True)
    dynamic = {"a": {"group_size": 64}, "b": {"group_size": 32}}
    block = save(
        tmp_path,
        maker._replace(settings=maker.settings | {"sym": False, "dynamic": dynamic}),
        others,
    )
    layer = load(tmp_path)
    packings = map(str, map(layer.config.packing, (False, True)))
    assert [*packings] == ["uint4 in groups of 32", "int8 in groups of 128"]
    assert_holds(layer, block)
    assert errors_against(block, layer).max() < 0.01


@pytest.mark.parametrize(
    ("others", "sizes", "message"),
    [
        (
            {".experts.2.": MAKERS["deepseek-v4"]},
            {},
            "in mxfp4 and nvfp4 are held in torch.bfloat16",
        ),
        ({}, {"moe_intermediate_size": 48}, "in nvfp4 are held in torch.bfloat16: .*48"),
    ],
)
def test_what_the_kernels_cannot_take_is_widened_with_a_warning(others, sizes, message, tmp_path):
    block = save(tmp_path, MAKERS["modelopt"], others, **sizes)
    with pytest.warns(UserWarning, match=message):
        assert errors_against(block, load(tmp_path)).max() < 0.01


def test_ranks_load_their_own_and_run_checks_them(run, tmp_path):
    """The last of three ranks has no experts. ModelOpt's older exports have a file of settings."""
    block = save(tmp_path, MAKERS["modelopt"])
    edit_config(tmp_path, quantization_config=None)
    (tmp_path / "hf_quant_config.json").write_text("{}")
    with tilemoe.LocalGroup(3, num_experts=4, hidden=256, max_tokens=1, device="cpu") as ranks:
        for group in ranks:
            assert_holds(load(tmp_path, group=group), block)
    report = run(
        "run", "--model", tmp_path, "--ranks", 3, "--tokens", 6, "--device", "cpu", "--json"
    )
    assert (report["ok"], report["layer"]["weights"]) == (True, "nvfp4")


@pytest.mark.parametrize("name", ["modelopt", "gptq"])
def test_a_rank_opens_no_file_of_another_ranks_experts(name, tmp_path):
    """Not even for their inputs' scales, or their biases of zeros."""
    block = save(tmp_path, MAKERS[name])
    files = {n: "gone" if ".experts.0." in n else "here" for n in load_file(tmp_path / WHOLE)}
    edit_tensors(tmp_path, lambda tensors: [tensors.pop(n) for n in files if files[n] == "gone"])
    (tmp_path / WHOLE).rename(tmp_path / "here")
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": files}))
    with tilemoe.LocalGroup(2, num_experts=4, hidden=256, max_tokens=1, device="cpu") as ranks:
        assert_holds(load(tmp_path, group=ranks[1]), block)


class Largest(TorchDispatchMode):
    """The most elements of any new tensor of real numbers."""

    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.is_floating_point() and not op.is_view:
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.parametrize("name", ["gptq", "modelopt"])
def test_a_layer_takes_little_more_than_was_stored_and_widens_nothing(name, tmp_path):
    save(
        tmp_path,
        MAKERS[name],
        {"shared": MAKERS[name]},
        hidden_size=1024,
        moe_intermediate_size=512,
    )
    with Largest() as largest:
        layer = load(tmp_path)
    stored = sum(t.nbytes for t in MAKERS[name].store(512, 1024)[0].values())
    assert layer.w1.nbytes + layer.w2.nbytes <= 1.05 * 3 * 4 * stored
    assert largest.elements < 512 * 1024


def test_eight_bits_for_eight_bit_tokens_are_not_packed(tmp_path):
    maker = copy.deepcopy(MAKERS["tensors-fp8-rows"])
    maker.settings["config_groups"]["a"]["input_activations"] = {"num_bits": 8}
    save(tmp_path, maker)
    assert load(tmp_path).w1.dtype == torch.float8_e4m3fn


def scheme(**changes):
    def spoil(folder):
        settings = json.loads((folder / "config.json").read_text())["quantization_config"]
        edit_config(folder, quantization_config=settings | changes)

    return spoil


def changing(suffix, change):
    name = f"{BLOCK}.{UP}.{suffix}"
    return lambda folder: edit_tensors(folder, lambda t: t.update({name: change(t[name])}))


def both(*spoilers):
    return lambda folder: [spoil(folder) for spoil in spoilers]


def without(suffix):
    return lambda folder: edit_tensors(folder, lambda t: t.pop(f"{BLOCK}.{UP}.{suffix}"))


SHUFFLED = torch.arange(256).int() % 8
ROTATED = {"config_groups": {"u": {"apply": [{"location": "input"}]}}}


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("gptq", changing("g_idx", lambda t: t.flip(0)), "up_proj.g_idx has an activation order"),
        ("gptq", both(scheme(desc_act=True), without("g_idx")), "qweight has an activation order"),
        (
            "gptq",
            scheme(checkpoint_format="gptq_v2"),
            "zero point of 7, but with sym all must be 8",
        ),
        ("gptq", scheme(checkpoint_format="marlin"), "checkpoint_format is 'marlin'"),
        ("gptq", scheme(bits=3), "bits is 3, but gptq loads with 4 or 8"),
        ("gptq", scheme(group_size=32), "has 2 scales for 256 columns, but group_size is 32"),
        ("gptq", changing("qweight", lambda t: t[:24]), r"is \[24, 128\], but .* \[32, 128\] in 4"),
        ("gptq", changing("bias", lambda t: t + 1), "up_proj.bias, but the layer"),
        ("gptq", changing("scales", lambda t: t / 0), "scales holds inf"),
        ("gptq", without("qzeros"), "has no tensor .*up_proj.qzeros"),
        ("gptq", scheme(quant_method="fp8"), "qweight, but quant_method is 'fp8'"),
        ("gptq", lambda f: edit_config(f, quantization_config=None), "no quantization_config"),
        ("awq", scheme(version="gemv"), "version is 'gemv'"),
        ("awq", without("qzeros"), "has no tensor .*up_proj.qzeros"),
        ("tensors-int4", adding(f"{UP}.weight_g_idx", SHUFFLED), "has an activation order"),
        ("tensors-int4", changing("weight_shape", lambda t: t - 1), r"holds \[127, 255\]"),
        ("tensors-int4", scheme(format="marlin-24"), "format is 'marlin-24'"),
        ("tensors-int4", scheme(transform_config=ROTATED), "transform_config rotates"),
        ("tensors-uint4", without("weight_zero_point"), "has no tensor .*weight_zero_point"),
        ("tensors-nvfp4", changing("weight_global_scale", lambda t: 0 * t), "global_scale holds 0"),
        ("modelopt", without("weight_scale_2"), "has no tensor .*weight_scale_2"),
        ("modelopt", changing("weight_scale", lambda t: t.half()), "is torch.float16, but must be"),
        ("modelopt", adding(f"{UP}.pre_quant_scale", torch.ones(256)), "pre_quant_scale, but"),
        ("quark-mxfp4", changing("weight_scale", lambda t: t | 255), "weight_scale holds nan"),
        ("quark-int4", scheme(other={"dtype": "uint4"}), "not int4 and uint4"),
        ("w4afp8", scheme(quant_method="fp8"), r"weight_scale_inv is \[128, 2\]"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(name, spoil, message, tmp_path):
    save(tmp_path, MAKERS[name])
    spoil(tmp_path)
    with pytest.raises(tilemoe.InvalidArgumentError, match=message):
        load(tmp_path)


@pytest.fixture
def gpt_oss(tmp_path):
    """Saves it in MXFP4, at sizes that 64 does not divide, and gives the same model in 16 bits."""
    model = make("gpt_oss", hidden_size=96, intermediate_size=160)
    tensors = model.state_dict()
    for name in [name for name in tensors if name.endswith("_proj") and "experts" in name]:
        count, columns, rows = tensors[name].shape
        codes, scales, exact = mxfp4(count * rows, columns)
        tensors.pop(name).copy_(exact.view(count, rows, columns).mT)
        tensors[f"{name}_blocks"] = codes.view(count, rows, -1, 16)
        tensors[f"{name}_scales"] = scales.view(count, rows, -1)
    model.config.save_pretrained(tmp_path)
    save_file(tensors, tmp_path / WHOLE)
    exempt = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": exempt}
    edit_config(tmp_path, quantization_config=settings)
    return model


@torch.no_grad()
def test_gpt_oss_as_a_layer(gpt_oss, tmp_path, device):
    layer, x = load(tmp_path, device=device), torch.randn(1, 9, 96).bfloat16()
    assert layer.config.weight_format == "mxfp4"
    block_of(gpt_oss).experts.limit = gpt_oss.config.swiglu_limit  # transformers 5.17 takes 7.
    assert row_errors(layer(x.to(device)), block_of(gpt_oss).float()(x.float())[0]).max() < 0.01
    empty = MoELayer.from_seed(layer.config, device="meta")
    empty.load_state_dict(layer.state_dict(), assign=True)
    assert torch.equal(empty(x.to(device)), layer(x.to(device)))


def test_a_spoiled_gpt_oss_is_refused_by_the_tensors_name(gpt_oss, tmp_path):
    stem = f"{BLOCK}.experts.down_proj"
    for edit, message in (
        (lambda tensors: tensors[f"{stem}_bias"].fill_(torch.nan), f"{stem}_bias is .* no NaN"),
        (lambda tensors: tensors.pop(f"{stem}_scales"), f"has no tensor {stem}_scales$"),
    ):
        edit_tensors(tmp_path, edit)
        with pytest.raises(tilemoe.InvalidArgumentError, match=message):
            load(tmp_path)


@torch.no_grad()
def in_parallel(folder, rank, device):
    from transformers.distributed import DistributedConfig

    tokens, kind = torch.arange(3, 9)[None], transformers.AutoModelForCausalLM
    load = functools.partial(kind.from_pretrained, folder, experts_implementation="tilemoe")
    model = load(
        distributed_config=DistributedConfig(fsdp_size=2, ep_size=2, ep_implementation="all_to_all")
    )
    assert row_errors(model(tokens).logits, load()(tokens).logits).median() < 0.02


def test_gpt_oss_under_expert_parallelism(gpt_oss, tmp_path):
    pytest.importorskip("transformers.distributed.expert_parallel")
    work = functools.partial(in_parallel, tmp_path)
    assert exit_codes(work, 2, torch.device("cpu"), tmp_path) == [0, 0]


@torch.no_grad()
def test_gpt_oss_in_transformers_stays_in_mxfp4_and_saves_what_it_loaded(gpt_oss, tmp_path, device):
    kind = transformers.AutoModelForCausalLM
    model = kind.from_pretrained(tmp_path, experts_implementation="tilemoe").to(device)
    block, x = block_of(model), torch.randn(1, 9, 96).bfloat16()
    assert block.experts.down_proj.dtype == torch.uint8
    routes = block_of(gpt_oss).router(x[0])[:0:-1]
    exact = block_of(gpt_oss).experts.float()(x[0].float(), routes[0], routes[1].float())
    assert row_errors(block.experts(*(t.to(device) for t in (x[0], *routes))), exact).max() < 0.01
    tilemoe.replace_routers(model)
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x.to(device))[0], block(x.to(device))[0])
    with pytest.raises(tilemoe.InvalidArgumentError, match="experts are packed for tilemoe"):
        model.set_experts_implementation("eager")

    model.save_pretrained(tmp_path / "again")
    saved, stored = load_file(tmp_path / "again" / WHOLE), load_file(tmp_path / WHOLE)
    assert saved.keys() == stored.keys()
    assert all(torch.equal(saved[name], stored[name]) for name in stored)
