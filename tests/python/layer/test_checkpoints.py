"""MoELayer.from_pretrained, against the blocks of transformers."""

import copy
import itertools
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from small_models import FAMILIES, block_of, make, row_errors, shared, transformers
from tiny_models import tiny_model

import tilemoe
from tilemoe import MoELayer
from tilemoe.layer import reference
from tilemoe.layer.checkpoint import to_fnuz
from tilemoe.layer.families import ModelConfig

INDEX, WHOLE = "model.safetensors.index.json", "model.safetensors"
BLOCK = "model.layers.1.mlp"
FP8 = {"quant_method": "fp8"}


def errors_against(block, layer):
    x = torch.randn(
        2, 9, layer.config.hidden, generator=torch.Generator().manual_seed(1)
    ).bfloat16()
    with torch.no_grad():
        return row_errors(layer(x.to(layer.router.device)), copy.deepcopy(block).float()(x.float()))


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / WHOLE).items()}
    edit(tensors)
    save_file(tensors, folder / WHOLE)


@pytest.mark.parametrize("as_published", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_layer_matches_transformers(family, as_published, tmp_path, device):
    model = shared(family)
    model.save_pretrained(tmp_path, max_shard_size="30KB", save_original_format=as_published)
    assert (tmp_path / INDEX).exists()
    layer = MoELayer.from_pretrained(tmp_path, 1, device=device)
    assert errors_against(block_of(model), layer).max() < 0.01


def test_a_rank_needs_only_its_own_experts_files(tmp_path):
    model = shared("qwen3_moe")
    model.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / WHOLE)
    files = {
        name: "b" if ".experts.4." in name or ".experts.5." in name else "a" for name in tensors
    }
    files |= {name: "c" for name in tensors if "experts" not in name}
    for file in "bc":
        save_file({name: tensors[name] for name in tensors if files[name] == file}, tmp_path / file)
    (tmp_path / WHOLE).unlink()
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": files}))

    with tilemoe.LocalGroup(4, num_experts=6, hidden=48, max_tokens=1, device="cpu") as ranks:
        third, fourth = (MoELayer.from_pretrained(tmp_path, 1, ranks[rank]) for rank in (2, 3))
        with pytest.raises(
            tilemoe.Error, match=rf"a: is missing, and should hold {BLOCK}.experts.2"
        ):
            MoELayer.from_pretrained(tmp_path, 1, ranks[1])
    assert torch.equal(third.w1, block_of(model).experts.gate_up_proj[4:])
    assert len(fourth.w1) == 0


@pytest.mark.parametrize(
    ("block", "width", "stays_fp8"),
    [((128, 128), 128, True), ((128, 128), 192, True), ((64, 32), 96, True), ((16, 16), 32, False)],
)
def test_block_scaled_fp8(block, width, stays_fp8, tmp_path, device):
    model = make("deepseek_v3", hidden_size=160, moe_intermediate_size=width, n_shared_experts=1)
    model.save_pretrained(tmp_path / "fp8")

    def quantize(tensors):
        """Scales that differ widely, so that a misplaced one shows."""
        for name in [name for name in tensors if name.startswith(BLOCK) and "_proj" in name]:
            rows, columns = tensors[name].shape
            scale = 2.0 ** torch.randint(-9, -6, (-(-rows // block[0]), -(-columns // block[1])))
            values = (torch.randn(rows, columns) * 16).to(torch.float8_e4m3fn)
            tensors[name], tensors[f"{name}_scale_inv"] = values, scale
            exact[name] = values.float() * torch.kron(scale, torch.ones(block))[:rows, :columns]

    exact = {}
    edit_tensors(tmp_path / "fp8", quantize)
    settings = {"quant_method": "fp8", "weight_block_size": block}
    edit_config(tmp_path / "fp8", quantization_config=settings)
    model.save_pretrained(tmp_path / "exact")
    edit_tensors(
        tmp_path / "exact", lambda t: t.update({k: v.bfloat16() for k, v in exact.items()})
    )
    model = type(model).from_pretrained(tmp_path / "exact", experts_implementation="eager")

    layer = MoELayer.from_pretrained(tmp_path / "fp8", 1, device=device)
    assert (layer.w1.itemsize, layer.shared_w2.itemsize) == ((1, 1) if stays_fp8 else (2, 2))
    assert errors_against(block_of(model), layer).max() < (0.08 if stays_fp8 else 0.01)
    x = torch.randn(5, 160, device=device).bfloat16()
    expected = reference.forward(layer.config, [layer.weights], x, layer.route(x))
    assert not expected.wrong(layer(x)).any()
    layer.half()
    assert (layer.router.dtype, layer.correction_bias.dtype) == (torch.float16, torch.float32)
    assert layer.w1.itemsize == (1 if stays_fp8 else 2)


def test_a_block_across_the_gate_and_the_up_of_a_stack_is_widened(tmp_path):
    def quantize(tensors):
        for name in "gate_up_proj", "down_proj":
            weights = getattr(block.experts, name).data
            weights.copy_(values := weights.to(torch.float8_e4m3fn))
            scale = torch.ones(6, *(-(-size // 128) for size in weights.shape[1:]))
            scale[:, 1:], weights[:, 128:] = 4, 4 * weights[:, 128:]
            stem = f"{BLOCK}.experts.{name}"
            tensors[stem], tensors[f"{stem}_scale_inv"] = values, scale

    model = make("qwen3_moe", moe_intermediate_size=96)
    model.save_pretrained(tmp_path, save_original_format=False)
    block = block_of(model)
    edit_tensors(tmp_path, quantize)
    edit_config(tmp_path, quantization_config=FP8)
    assert errors_against(block, MoELayer.from_pretrained(tmp_path, 1, device="cpu")).max() < 0.01


def with_scale(folder, scale):
    """A checkpoint whose router is 1 in fp8, times `scale`, in blocks of the default size."""
    shared("qwen3_moe").save_pretrained(folder)
    edit_config(folder, quantization_config=FP8)
    adding("gate.weight", torch.ones(6, 48).to(torch.float8_e4m3fn))(folder)
    adding("gate.weight_scale_inv", scale.view(1, 1))(folder)
    return MoELayer.from_pretrained(folder, 1, device="cpu")


def test_scales_of_any_type_are_applied_or_refused(tmp_path):
    kinds = torch.float64, torch.bfloat16, torch.float16, torch.float8_e8m0fnu
    for scale in *map(torch.tensor(0.125).to, kinds), torch.tensor(127 - 3, dtype=torch.uint8):
        assert (with_scale(tmp_path, scale).router == 0.125).all()
    for scale, message in [
        (torch.tensor(124, dtype=torch.int32), "is torch.int32"),
        (torch.tensor(255, dtype=torch.uint8), "holds nan"),
        (torch.tensor(torch.inf), "holds inf"),
    ]:
        with pytest.raises(tilemoe.InvalidArgumentError, match=f"weight_scale_inv {message}"):
            with_scale(tmp_path, scale)


def read_both_ways(folder, values):
    """What the loader makes of a config.json, and of that file once transformers has rewritten it
    with every key in its place. None stands for a refusal."""

    def read(values):
        (folder / "config.json").write_text(json.dumps(values))
        try:
            model = ModelConfig(folder)
            return model.layer(), model.setting(int, "num_hidden_layers")
        except tilemoe.InvalidArgumentError:
            return None

    full = transformers.AutoConfig.for_model(**values).to_dict()
    return read(values), read({key: value for key, value in full.items() if value is not None})


@pytest.mark.parametrize("family", FAMILIES)
def test_missing_keys_and_aliases_mean_what_they_mean_to_transformers(family, tmp_path):
    bare = {"model_type": family} | ({"num_experts_per_tok": 6} if family == "deepseek_v2" else {})
    names = "num_experts", "num_local_experts", "n_routed_experts"
    counts = [dict(zip(pair, (16, 32), strict=True)) for pair in itertools.permutations(names, 2)]
    for given in {}, *({name: 16} for name in names), *counts:
        ours, theirs = read_both_ways(tmp_path, bare | given)
        assert ours == theirs
        meant = transformers.AutoConfig.for_model(**bare | given)
        own = names[2 if "deepseek" in family else 1 if family == "granitemoe" else 0]
        assert ours[0].num_experts == getattr(meant, own)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("deepseek_v3", {"norm_topk_prob": None}),
        ("deepseek_v2", {"topk_method": "greedy", "n_group": None, "topk_group": None}),
        ("deepseek_v3", {"n_shared_experts": 0}),
        ("qwen2_moe", {"shared_expert_intermediate_size": 0}),
    ],
)
@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_null_keys_and_empty_shared_experts_match_transformers(family, changes, tmp_path):
    model = make(family, **changes)
    model.save_pretrained(tmp_path)
    edit_config(tmp_path, **changes)
    layer = MoELayer.from_pretrained(tmp_path, 1, device="cpu")
    assert errors_against(block_of(model), layer).max() < 0.01


@pytest.mark.parametrize("as_published", [True, False])
def test_every_rank_refuses_a_tensor_that_no_rank_uses(as_published, tmp_path):
    """The last of the four ranks has no experts."""
    shared("qwen3_moe").save_pretrained(tmp_path, save_original_format=as_published)
    with tilemoe.LocalGroup(4, num_experts=6, hidden=48, max_tokens=1, device="cpu") as ranks:
        assert [len(MoELayer.from_pretrained(tmp_path, 1, g).w1) for g in ranks] == [2, 2, 2, 0]
        adding("experts.0.up_proj.bias", torch.ones(24))(tmp_path)
        for group in ranks:
            with pytest.raises(tilemoe.InvalidArgumentError, match=r"0\.up_proj\.bias, but"):
                MoELayer.from_pretrained(tmp_path, 1, group)


def test_fp8_keeps_its_values_in_amds_flavour():
    values = torch.arange(256).to(torch.uint8).view(torch.float8_e4m3fn)
    finite = values.float().isfinite()
    expected = 3 * values.float()
    converted, scale = to_fnuz(values, torch.tensor(3.0))
    assert torch.equal((converted.float() * scale)[finite], expected[finite])


def dropping(name):
    return lambda folder: edit_tensors(folder, lambda tensors: tensors.pop(f"{BLOCK}.{name}"))


def adding(name, tensor):
    return lambda folder: edit_tensors(folder, lambda t: t.update({f"{BLOCK}.{name}": tensor}))


def setting(**changes):
    return lambda folder: edit_config(folder, **changes)


@pytest.mark.parametrize(
    ("spoil", "layer", "message"),
    [
        (
            dropping("experts.3.up_proj.weight"),
            1,
            f"has no tensor {BLOCK}.experts.3.up_proj.weight",
        ),
        (dropping("gate.weight"), 1, f"has no tensor {BLOCK}.gate.weight"),
        (dropping("gate.e_score_correction_bias"), 1, "has no tensor .*e_score_correction_bias"),
        (adding("shared_experts.up_proj.bias", torch.ones(1)), 1, "up_proj.bias, but"),
        (adding("gate.weight", torch.ones(8, 48).char()), 1, "gate.weight is torch.int8"),
        (setting(), 0, "layer 0 is dense; the first with experts is 1"),
        (setting(), 2, "there is no layer 2, only 0 to 1"),
        (setting(model_type="llama4"), 1, "model_type is 'llama4', which tilemoe cannot load"),
        (setting(hidden_act="mish"), 1, "hidden_act is 'mish'"),
        (setting(scoring_func="softmax"), 1, "scoring_func is 'softmax'"),
        (setting(hidden_size="48"), 1, "hidden_size is '48', not an integer"),
        (setting(n_group=None), 1, "config.json: n_group is null, not an integer"),
        (setting(hidden_act=None), 1, "hidden_act is null"),
        (setting(routed_scaling_factor=None), 1, "routed_scaling_factor is null"),
        (setting(routed_scaling_factor=float("nan")), 1, "routed_scaling_factor is nan"),
        (setting(routed_scaling_factor=-float("inf")), 1, "routed_scaling_factor is -inf"),
        (setting(routed_scaling_factor=1e39), 1, r"is 1e\+39, not a finite float32"),
        (setting(routed_scaling_factor=10**400), 1, "routed_scaling_factor is 1.*not a number"),
        (setting(per_layer_config={"1": {"n_group": 2}}), 1, "sets n_group for layer 1"),
        (setting(n_shared_experts=0), 1, f"has {BLOCK}.shared_experts.down_proj.weight, but"),
        (setting(n_shared_experts=None), 1, f"has {BLOCK}.shared_experts.down_proj.weight, but"),
        (adding("gate.bias", torch.ones(8)), 1, f"has {BLOCK}.gate.bias, but"),
        (adding("experts.8.up_proj.weight", torch.ones(1)), 1, "experts.8.up_proj.weight, but"),
        (adding("experts.2.up_proj.weight_scale_inv", torch.ones(1, 1)), 1, "scale_inv, but"),
        (adding("gate.e_score_correction_bias", torch.ones(8).int()), 1, "bias is torch.int32"),
        (adding("gate.e_score_correction_bias", torch.zeros(8) / 0), 1, "no NaN"),
        (setting(n_group=3), 1, "config.json: 3 groups do not divide 8 experts"),
        (setting(moe_intermediate_size=9), 1, r"is \[24, 48\], but config.json makes it \[9, 48\]"),
        (setting(quantization_config={"quant_method": "hqq"}), 1, "quant_method is 'hqq'"),
        (
            setting(quantization_config=FP8 | {"weight_block_size": [128]}),
            1,
            r"weight_block_size is \[128\]",
        ),
        (lambda folder: (folder / "config.json").write_text("{\n"), 1, "line 2: is not JSON"),
        (lambda folder: (folder / "config.json").unlink(), 1, "config.json: cannot be read"),
        (lambda folder: (folder / WHOLE).write_text("version"), 1, "cannot be read as safetensors"),
        (lambda folder: (folder / WHOLE).unlink(), 1, "has neither model.safetensors nor"),
    ],
)
def test_what_cannot_be_loaded_is_named(spoil, layer, message, tmp_path):
    shared("deepseek_v3").save_pretrained(tmp_path)
    spoil(tmp_path)
    with pytest.raises(tilemoe.InvalidArgumentError, match=message):
        MoELayer.from_pretrained(tmp_path, layer, device="cpu")


def save_in_fp8(folder):
    """Top-8. Its routed experts are in fp8, with unequal scales that only float32 holds."""

    def quantize(tensors):
        for name in [name for name in tensors if name.startswith(f"{BLOCK}.experts")]:
            tensors[name] = tensors[name].to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = torch.rand(1, 1, generator=seeded) + 0.5

    seeded = torch.Generator().manual_seed(0)
    sizes = {"moe_intermediate_size": 128, "n_routed_experts": 16, "num_experts_per_tok": 8}
    shared("deepseek_v3", **sizes).save_pretrained(folder)
    edit_tensors(folder, quantize)
    edit_config(folder, quantization_config=FP8)


def test_run_notices_a_dropped_route_and_five_percent_in_fp8(run, tmp_path, monkeypatch):
    def dropping_the_last(layer, x, **_):
        return forward(layer, x, routing=[part[:, :-1] for part in layer.route(x)])

    save_in_fp8(tmp_path)
    forward = MoELayer.forward
    command = "run", "--model", tmp_path, "--ranks", 2, "--tokens", 8, "--device", "cpu"
    assert run(*command, "--json")["layer"]["weights"] == "float8_e4m3fn"
    for wrong in dropping_the_last, lambda layer, x, **_: 1.05 * forward(layer, x):
        monkeypatch.setattr(MoELayer, "forward", wrong)
        assert "tokens left the layer wrong" in run(*command, code=1)


@pytest.mark.parametrize("options", [(), ("--nodes", 2)])
def test_run_takes_a_hash_layer(options, run, tmp_path):
    tiny_model("deepseek_v4").save_pretrained(tmp_path)
    assert run("run", "--model", tmp_path, "--ranks", 2, *options, "--device", "cpu", "--json")[
        "ok"
    ]


def test_run_takes_a_model(run, tmp_path):
    shared("deepseek_v3").save_pretrained(tmp_path)
    report = run("run", "--model", tmp_path, "--ranks", 3, "--device", "cpu", "--json")
    assert (report["ok"], report["hidden"], report["experts"], report["topk"]) == (True, 48, 8, 3)
    assert report["layer"]["shared_intermediate"] == 48
    assert "is dense" in run("run", "--model", tmp_path, "--layer", 0, "--device", "cpu", code=2)
    assert "come from the model" in run("run", "--model", tmp_path, "--hidden", 8, code=2)
