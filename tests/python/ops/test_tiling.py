"""tilemoe tiling."""

import ctypes
import dataclasses
import json
import os

import pytest
import torch

from tilemoe import LocalGroup, _native, devices, platforms
from tilemoe.definitions import DEFINITIONS
from tilemoe.st import draft, load
from tilemoe.st.harness import Harness

DISPATCH = ["tiling", "dispatch", "T=4096", "H=7168", "K=8", "num_experts=256"]


def test_the_struct_is_shown_by_its_field_names(run):
    words = ["E=250", "rank=3", "Count=int32", "num_tokens=77"]
    plan = run("tiling", "NotifyDispatch", *words, "--platform", "mi300x", "--json")
    assert (plan["key"], plan["key_name"], plan["workspace_bytes"]) == (23, "int32", 0)
    assert plan["inputs"] == {"send_data": "int32[768]", "token_per_expert": "int32[250]"}
    tiling, link = plan["tiling"], plan["tiling"]["link"]
    assert (tiling["send_count"], tiling["num_tokens"], tiling["experts"]) == (768, 77, 250)
    ranks = [link[name] for name in ("rank", "rank_size", "local_rank", "local_rank_size")]
    assert ranks == [3, 8, 3, 8]


def test_the_plan_follows_the_platform(run):
    words = ["dispatch_layout", "topk_ids=int64[1000000,8]", "num_experts=64", "rank_size=8"]
    for name, cores in (("H100", 132), ("MI300X", 304)):
        plan = run("tiling", *words, "--platform", name, "--json")
        assert 0.9 * cores < plan["blocks"] <= cores
        assert plan["blocks"] * plan["tiling"]["tokens"]["per_block"] >= 1_000_000
        assert plan["tiling"]["wide_ids"] is True
    assert run("tiling", *words, "--platform", "H100", "--cores", 2, "--json")["blocks"] == 2
    assert run("tiling", *words, "--tiling-key", "one_block", "--json")["blocks"] == 1


@pytest.mark.parametrize(
    ("name", "key", "stages", "xcds"),
    [("MI250X", 502, 1, 1), ("MI300A", 502, 1, 6), ("MI355X", 502, 2, 8), ("L40S", 501, 2, 1)],
)
def test_a_large_gemm_fits_each_cards_shared_memory(run, name, key, stages, xcds):
    words = ["linear", "T=8192", "N=8192", "D=8192", "Row=bfloat16"]
    plan = run("tiling", *words, "--platform", name, "--json")
    tiling = plan["launches"][-1]["tiling"]
    assert (plan["key"], tiling["shared"]["stages"], tiling["xcds"]) == (key, stages, xcds)


def test_the_text_has_every_section(run):
    text = run(*DISPATCH, "topk_weights", "--platform", "MI300X")
    for part in ("gfx942", "workspace", "blocks of", "bfloat16[32768, 7168]", "local_rank_size"):
        assert part in text
    assert "recv_topk_weights" in text


def test_an_imagined_group_is_like_a_real_one(run):
    with LocalGroup(3, num_experts=6, hidden=200, max_tokens=50, device="cpu") as ranks:
        words = ["T=50", "H=200", "K=2", "num_experts=6", "rank_size=3"]
        plan = run("tiling", "dispatch", *words, "--platform", "cpu", "--json")
        assert plan["tiling"]["link"]["window"]["bytes"] == ranks[0].window_bytes
        assert plan["blocks"] == ranks[0].blocks


def test_a_model_is_like_the_device_of_its_name(device, twin_size):
    found = platforms.present(devices.platform_of(device))
    name = f"cpu{found.wave}" if device.type == "cpu" else found.name.lower()
    models = [model for key, model in platforms.MODELS.items() if key in name.replace(" ", "-")]
    if not models:
        pytest.skip(f"no model is named like {found.name}")
    model = dataclasses.replace(models[-1], name=found.name)
    if device.type == "cpu" and "TILEMOE_TWIN_SIZE" in os.environ:
        model = dataclasses.replace(model, cores=twin_size[0], max_threads=twin_size[1])
    assert model == found


@pytest.mark.parametrize("op", DEFINITIONS.values(), ids=DEFINITIONS)
def test_every_op_shows_all_its_fields_and_agrees_with_an_executor(run, op, tmp_path):
    first = {"case_name": "first", "op": op.name} | next(draft._cases(op))[1]
    (tmp_path / "draft.json").write_text(json.dumps([first]))
    case = load(tmp_path / "draft.json")[0]
    call = case.calls[0]
    words = [f"{name}={desc.dtype}{list(desc.shape)}" for name, desc in call.inputs.items()]
    words += [f"{name}={value}" for name, value in call.attrs.items()]
    words += ["rank_size=2"] * op.needs_group
    words = [word.replace("torch.", "") for word in words]
    plan = run("tiling", op.name, *words, "--platform", "cpu", "--json")
    tilings = [launch["tiling"] for launch in plan["launches"]]
    assert plan["tiling"] or tilings[0], "an op that only calls others has no struct of its own"
    assert "null" not in json.dumps([plan["tiling"], tilings]), (
        "tiling/fields.h cannot take a field apart"
    )

    if not op.needs_group:
        inputs = {name: torch.empty(d.shape, dtype=d.dtype) for name, d in call.inputs.items()}
        harness = Harness(op, call, inputs, call.attrs, torch.device("cpu"))
        assert harness.plan(None, []) == plan["key"]
        assert harness.workspace.shape == (plan["workspace_bytes"],)
        harness.close()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["tiling", "dispach"], "did you mean 'dispatch'?"),
        (["tiling", "dispatch", "T=4"], "also needs H=… num_experts=…"),
        ([*DISPATCH, "num_expert=3"], "did you mean 'num_experts'?"),
        ([*DISPATCH, "T=many"], "T=many: it is not an integer"),
        ([*DISPATCH, "K=33"], "top-k is 33, outside 1 to"),
        ([*DISPATCH, "x=int8[4]"], "it must be Row[T, H]"),
        ([*DISPATCH, "rank=8"], "rank is 8, outside 0 to 7"),
        ([*DISPATCH, "--platform", "MI3000X"], "did you mean 'mi300x'?"),
        ([*DISPATCH, "--tiling-key", "replay"], "tiling key 32 does not fit"),
        ([*DISPATCH, "--tiling-key", "7"], "has no tiling key 7"),
    ],
)
def test_a_slip_gets_a_message(run, words, message):
    assert message in run(*words, code=2)


def test_the_c_api_refuses_an_empty_target():
    op, text = DEFINITIONS["dispatch_layout"], ctypes.c_char_p()
    inputs = _native.tensor_pointers([_native.describe_tensor(torch.int32, (4, 2), (2, 1))])
    attrs = op.native_attrs({"num_experts": 4, "rank_size": 2})
    target = ctypes.byref(_native.Target())
    assert _native.lib.tilemoeDescribeTiling(
        op.name.encode(), inputs, attrs, target, -1, ctypes.byref(text)
    )
    assert "cores is 0" in str(_native.last_error())
