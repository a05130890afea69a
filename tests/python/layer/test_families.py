"""Finding a checkpoint's family, files and formats."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from small_models import block_of, make, row_errors, shared
from test_checkpoints import BLOCK, INDEX, WHOLE, adding, edit_config, edit_tensors, errors_against
from tiny_models import moe_configs, tiny_config

import tilemoe
from tilemoe import MoELayer
from tilemoe.layer import FAMILIES, Key, Names
from tilemoe.layer.families import ModelConfig

huggingface_hub = pytest.importorskip("huggingface_hub")


def load(folder, **options):
    return MoELayer.from_pretrained(folder, 1, **{"device": "cpu"} | options)


def test_a_missing_key_is_refused_or_means_what_it_means_to_transformers(tmp_path):
    def read(values):
        (tmp_path / "config.json").write_text(json.dumps(values))
        model = ModelConfig(tmp_path)
        return model.layer(1), model._asked

    compared = 0
    for name in sorted(FAMILIES.keys() & moe_configs().keys()):
        kind = moe_configs()[name]
        full = json.loads(tiny_config(kind).to_json_string(use_diff=False))
        for key in read(full)[1] & full.keys():
            fewer = {k: value for k, value in full.items() if k != key}
            try:
                ours = read(fewer)[0]
                meant = json.loads(kind.from_dict(fewer).to_json_string(use_diff=False))
            except (tilemoe.Error, ValueError, huggingface_hub.errors.StrictDataclassError):
                continue
            assert (name, key, ours) == (name, key, read(meant)[0])
            compared += 1
    assert compared > 100


@pytest.mark.parametrize(
    "prefix", ["model.language_model.layers", "language_model.model.layers", "thinker.model.layers"]
)
def test_the_language_model_of_a_multimodal_one(prefix, tmp_path):
    """Its vision tower and its draft head have a layer 1 too."""
    model = shared("qwen3_moe")
    model.save_pretrained(tmp_path)
    inner = json.loads((tmp_path / "config.json").read_text())
    outer = {"model_type": "any_wrapper", "dtype": "float16", "hidden_size": 1}
    (tmp_path / "config.json").write_text(
        json.dumps(outer | {"text_config": inner | {"dtype": None}})
    )
    tensors = {n.replace("model.layers", prefix): t for n, t in load_file(tmp_path / WHOLE).items()}
    others = {
        f"{root}.layers.1.mlp.gate.weight": torch.ones(6, 48) for root in ("mtp", "model.audio")
    }
    save_file(tensors | others, tmp_path / WHOLE)
    assert load(tmp_path).dtype == torch.float16
    assert errors_against(block_of(model), load(tmp_path, dtype=torch.bfloat16)).max() < 0.01


@pytest.mark.parametrize(
    ("family", "classes"), [("qwen3_moe", None), ("deepseek_v3", ["NewForCausalLM"])]
)
def test_a_family_under_another_name_needs_no_entry(family, classes, tmp_path):
    """Either its class is named, or it has DeepSeek-V3's keys and tensors and no others."""
    shared(family).save_pretrained(tmp_path)
    edit_config(tmp_path, model_type="new", **({"architectures": classes} if classes else {}))
    assert errors_against(block_of(shared(family)), load(tmp_path)).max() < 0.01

    edit_tensors(
        tmp_path, lambda t: t.update({"model.layers.1.post_mlp_norm.weight": torch.ones(1)})
    )
    with pytest.raises(tilemoe.InvalidArgumentError, match=r"resembles has no .*post_mlp_norm"):
        load(tmp_path)
    edit_config(tmp_path, swiglu_limit=1.0)
    with pytest.raises(tilemoe.InvalidArgumentError, match="resembles has no swiglu_limit"):
        load(tmp_path)


def test_a_user_describes_what_cannot_be_proved(tmp_path, monkeypatch):
    """Nothing in its keys or tensors tells a softmax from a sigmoid."""
    shared("qwen3_moe").save_pretrained(tmp_path)
    edit_config(tmp_path, model_type="new", architectures=None, num_experts_per_tok=None, k=2)
    edit_tensors(tmp_path, lambda t: t.update({f"{BLOCK}.picker": t.pop(f"{BLOCK}.gate.weight")}))
    with pytest.raises(tilemoe.InvalidArgumentError, match="model_type is 'new', which tilemoe"):
        load(tmp_path)
    family = FAMILIES["qwen3_moe"].but(topk=Key("k"), names=Names(router="picker"))
    block = block_of(shared("qwen3_moe"))
    assert errors_against(block, load(tmp_path, family=family)).max() < 0.01
    monkeypatch.setitem(FAMILIES, "new", family)
    assert errors_against(block, load(tmp_path)).max() < 0.01
    with pytest.raises(tilemoe.InvalidArgumentError, match="sets top_k, which no layer has"):
        load(tmp_path, family=family.but(top_k=2))
    with pytest.raises(tilemoe.InvalidArgumentError, match="family is 'new', but must be a Family"):
        load(tmp_path, family="new")


@pytest.mark.parametrize(("norm", "up_cap"), [(True, 2.5), (False, None)])
def test_kimi_k3(norm, up_cap, tmp_path, device):
    """transformers lacks it, so its block is written out here."""
    text = {
        "model_type": "kimi_linear",
        "hidden_size": 48,
        "routed_expert_hidden_size": 32,
        "moe_intermediate_size": 16,
        "num_experts": 6,
        "num_experts_per_token": 3,
        "num_shared_experts": 2,
        "num_expert_group": 1,
        "topk_group": 1,
        "moe_renormalize": True,
        "moe_router_activation_func": "sigmoid",
        "routed_scaling_factor": 1.5,
        "hidden_act": "situ",
        "activation_situ_beta": 1.25,
        "activation_situ_linear_beta": up_cap,
        "latent_moe_use_norm": norm,
        "rms_norm_eps": 0.5,
    }
    shapes = {
        "gate.weight": (6, 48),
        "gate.e_score_correction_bias": (6,),
        "routed_expert_down_proj.weight": (32, 48),
        "routed_expert_up_proj.weight": (48, 32),
        **({"routed_expert_norm.weight": (32,)} if norm else {}),
        **{f"experts.{e}.w{i}.weight": (16, 32) for e in range(6) for i in (1, 3)},
        **{f"experts.{e}.w2.weight": (32, 16) for e in range(6)},
        **{f"shared_experts.{name}_proj.weight": (32, 48) for name in ("gate", "up")},
        "shared_experts.down_proj.weight": (48, 32),
    }
    torch.manual_seed(0)
    stored = {name: (0.3 * torch.randn(shape)).bfloat16() for name, shape in shapes.items()}
    block = "language_model.model.layers.1.block_sparse_moe."
    save_file({block + name: tensor for name, tensor in stored.items()}, tmp_path / WHOLE)
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "kimi_k3", "text_config": text})
    )
    held = {name.removesuffix(".weight"): tensor.float() for name, tensor in stored.items()}

    def expert(x, *names):
        gate, up, down = (held[name] for name in names)
        a, b = x @ gate.T, x @ up.T
        b = up_cap * (b / up_cap).tanh() if up_cap else b
        return (1.25 * (a / 1.25).tanh() * a.sigmoid() * b) @ down.T

    def own(x):
        scores = (x @ held["gate"].T).sigmoid()
        ids = (scores + held["gate.e_score_correction_bias"]).topk(3).indices
        narrow = x @ held["routed_expert_down_proj"].T
        rows = [expert(narrow, *(f"experts.{e}.w{i}" for i in (1, 3, 2))) for e in ids]
        y = 1.5 * scores[ids] / scores[ids].sum() @ torch.stack(rows)
        if norm:
            y = y * (y.square().mean() + 0.5).rsqrt() * held["routed_expert_norm"]
        names = (f"shared_experts.{name}_proj" for name in ("gate", "up", "down"))
        return y @ held["routed_expert_up_proj"].T + expert(x, *names)

    x, layer = torch.randn(9, 48).bfloat16(), load(tmp_path, device=device)
    assert row_errors(layer(x.to(device)), torch.stack([*map(own, x.float())])).max() < 0.01


def test_stacks_may_be_transposed_even_where_only_one_shape_tells(tmp_path):
    def transpose(tensors):
        tensors.update({n: t.mT.contiguous() for n, t in tensors.items() if t.dim() == 3})

    model = shared("qwen3_moe")
    model.save_pretrained(tmp_path, save_original_format=False)
    edit_tensors(tmp_path, transpose)
    assert model.config.hidden_size == 2 * model.config.moe_intermediate_size
    assert torch.equal(load(tmp_path).w1, block_of(model).experts.gate_up_proj)


def test_a_router_stays_in_float32_if_rounding_would_change_it(tmp_path):
    shared("qwen3_moe").save_pretrained(tmp_path)
    router = torch.ones(6, 48)
    adding("gate.weight", router)(tmp_path)
    assert load(tmp_path).router.dtype == torch.bfloat16
    router[4:, 0] += 2**-12
    adding("gate.weight", router)(tmp_path)
    assert load(tmp_path).route(torch.ones(1, 48).bfloat16())[1].tolist() == [[4, 5]]


FP8, INT8 = torch.float8_e4m3fn, torch.int8
TENSORS = {"quant_method": "compressed-tensors"}
BY_BLOCK = {"config_groups": {"a": {"weights": {"num_bits": 8, "block_structure": [128, 128]}}}}


@pytest.mark.parametrize(
    ("settings", "dtype", "suffix", "shape_of", "itemsize"),
    [
        (TENSORS, FP8, "weight_scale", lambda n, k: (n, 1), 1),
        (TENSORS, INT8, "weight_scale", lambda n, k: (n, 1), 1),
        (TENSORS | BY_BLOCK, FP8, "weight_scale", lambda n, k: (-(-n // 128), -(-k // 128)), 1),
        ({"quant_method": "modelopt"}, FP8, "weight_scale", lambda n, k: (), 1),
        ({"quant_method": "quark"}, FP8, "weight_scale", lambda n, k: (n,), 1),
        ({"quant_method": "fp8", "weight_block_size": None}, FP8, "scale", lambda n, k: (1,), 1),
    ],
)
def test_eight_bit_experts_beside_shared_ones_in_16(
    settings, dtype, suffix, shape_of, itemsize, tmp_path, device
):
    """Scales differ widely, also between gate and up, so that a misplaced one shows."""
    model = make("deepseek_v3", hidden_size=160, moe_intermediate_size=128, n_shared_experts=1)
    model.save_pretrained(tmp_path)
    experts = block_of(model).experts

    def quantize(tensors):
        for expert in range(8):
            exact = []
            for name in (f"{BLOCK}.experts.{expert}.{p}_proj" for p in ("gate", "up", "down")):
                rows, columns = tensors[f"{name}.weight"].shape
                scale = 2.0 ** torch.randint(-9, -5, shape_of(rows, columns))
                values = (torch.randn(rows, columns) * 16).to(dtype)
                tensors[f"{name}.weight"], tensors[f"{name}.{suffix}"] = values, scale
                tensors[f"{name}.input_scale"] = torch.ones(())
                grid = scale.view(scale.shape + (1,) * (2 - scale.dim()))
                steps = [
                    128 if "config_groups" in settings else size // count
                    for size, count in zip((rows, columns), grid.shape, strict=True)
                ]
                exact.append(values.float() * torch.kron(grid, torch.ones(steps))[:rows, :columns])
            experts.gate_up_proj.data[expert] = torch.cat(exact[:2])
            experts.down_proj.data[expert] = exact[2]

    edit_tensors(tmp_path, quantize)
    edit_config(tmp_path, quantization_config=settings)
    layer = load(tmp_path, device=device)
    assert (layer.w1.itemsize, layer.shared_w1.itemsize) == (itemsize, 2)
    assert errors_against(block_of(model), layer).max() < (0.08 if itemsize == 1 else 0.01)

    # The last rank has no experts, and must still send what the others expect.
    with tilemoe.LocalGroup(5, num_experts=8, hidden=160, max_tokens=1, device="cpu") as ranks:
        assert load(tmp_path, group=ranks[4]).w1.itemsize == itemsize
        adding("experts.0.up_proj.weight", torch.ones(128, 160))(tmp_path)
        edit_tensors(tmp_path, lambda t: t.pop(f"{BLOCK}.experts.0.up_proj.{suffix}"))
        edit_tensors(tmp_path, lambda t: t.pop(f"{BLOCK}.experts.0.up_proj.input_scale"))
        assert [load(tmp_path, group=group).w1.itemsize for group in ranks] == [2] * 5


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"weight_scale": torch.ones(3, 1)}, r"is \[3, 1\], but must scale the whole"),
        ({"weight_scale": torch.ones(1), "weight_zero_point": torch.ones(1)}, "zero_point, but"),
        ({"weight_packed": torch.ones(24, 6).int()}, "has no tensor .*weight_scale$"),
        ({}, "has no tensor .*weight_scale$"),
    ],
)
def test_a_format_that_cannot_be_read_is_named(tensors, message, tmp_path):
    shared("qwen3_moe").save_pretrained(tmp_path)
    edit_config(tmp_path, quantization_config=TENSORS)
    for name, tensor in ({"weight": torch.ones(24, 48).char()} | tensors).items():
        adding(f"experts.0.up_proj.{name}", tensor)(tmp_path)
    with pytest.raises(tilemoe.InvalidArgumentError, match=message):
        load(tmp_path)


def test_a_rank_fetches_from_the_hub_only_its_own_shards(tmp_path, monkeypatch):
    remote, snapshot, asked = tmp_path / "remote", tmp_path / "c0ffee", []
    shared("qwen3_moe").save_pretrained(remote, max_shard_size="5KB")
    snapshot.mkdir()

    def download(name, file, revision):
        asked.append((file, revision))
        if name != "owner/model" or not (remote / file).exists():
            raise huggingface_hub.errors.LocalEntryNotFoundError("it is not there")
        return shutil.copy(remote / file, snapshot)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with tilemoe.LocalGroup(3, num_experts=6, hidden=48, max_tokens=1, device="cpu") as ranks:
        layer = load("owner/model", group=ranks[2], revision="v1")
    assert torch.equal(layer.w2, block_of(shared("qwen3_moe")).experts.down_proj[4:])
    assert [revision for _, revision in asked] == ["v1"] + ["c0ffee"] * (len(asked) - 1)
    files = json.loads((remote / INDEX).read_text())["weight_map"]
    own = tuple(f"{BLOCK}.{name}" for name in ("gate.", "experts.4.", "experts.5."))
    needed = {file for name, file in files.items() if name.startswith(own)}
    assert {path.name for path in snapshot.glob("*.safetensors")} == needed

    with pytest.raises(
        tilemoe.InvalidArgumentError, match="owner/other: is no folder, and the hub"
    ):
        load("owner/other")
    with pytest.raises(tilemoe.InvalidArgumentError, match="revision is 'v1', but"):
        load(remote, revision="v1")
