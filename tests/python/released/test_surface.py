"""Programs written against the release keep working, and what they stored still opens."""

import ctypes
import json
import re
from pathlib import Path

import pytest
import torch
from releases import CONFIG, keeps, stored_group, surface

import tilemoe

STORED = Path(__file__).parent / "v1"
ROOT = Path(__file__).parents[3]
HEADERS = [ROOT / "op_host/include/tilemoe", ROOT / "build/release/include/tilemoe"]


def test_every_released_signature_schema_and_prototype_is_kept():
    lines = (STORED / "surface.txt").read_text().splitlines()
    released = {name: words.split() for name, _, words in (line.partition(":") for line in lines)}
    if not HEADERS[1].exists():
        pytest.skip("the generated C header is in a checkout's build")
    now = surface(HEADERS)
    assert {
        name: now.get(name) for name in released if not keeps(name, released[name], now.get(name))
    } == {}


@pytest.mark.parametrize(
    ("now", "kept"),
    [
        ("x y=1 z=0 * out=None more=0", True),
        ("x z=0 y=1 * out=None", False),
        ("x y=2 * out=None", False),
        ("x y=1 * out=None needed", False),
        ("x y=1", False),
    ],
)
def test_a_call_may_only_gain_optional_arguments_last(now, kept):
    assert keeps("call f", ["x", "y=1", "*", "out=None"], now.split()) == kept


def test_the_c_description_of_an_op_keeps_its_released_counts():

    text = ctypes.c_char_p()
    tilemoe._native.check(tilemoe._native.lib.tilemoeDescribeOps(ctypes.byref(text)))
    counts = {
        op["name"]: sum(len(op[kind]) for kind in ("inputs", "attrs", "outputs"))
        for op in json.loads(text.value)
    }
    schemas = re.findall(
        r"call torch.ops.tilemoe.(\w+).out: (.*)", (STORED / "surface.txt").read_text()
    )
    assert len(schemas) == 33
    assert {name: counts[name] for name, _ in schemas} == {
        name: len(words.split()) - 1
        for name, words in schemas  # Less the tiling key.
    }


@pytest.fixture
def stored():
    with stored_group() as ranks:
        yield ranks[0], torch.load(STORED / "layer.pt")
        ranks.check()


def test_a_state_dict_loads(stored):
    group, kept = stored
    layer = tilemoe.MoELayer.from_seed(CONFIG, 0, group, dtype=torch.float16)
    layer.load_state_dict(kept["state"])
    assert torch.equal(layer(layer(kept["x"], 4), 8), kept["y"])


def test_an_exported_program_runs(stored):
    _, kept = stored
    assert torch.equal(torch.export.load(STORED / "model.pt2").module()(kept["x"]), kept["y"])


def test_an_onnx_model_runs(stored):
    import onnx_support  # noqa: F401

    _, kept = stored
    [y] = tilemoe.onnx.session(STORED / "model.onnx").run(None, {"x": kept["x"].numpy()})
    assert torch.equal(torch.from_numpy(y), kept["y"])
