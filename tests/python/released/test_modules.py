"""Released module paths still import and offer their names, wherever the code has gone."""

import importlib
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import tilemoe
from tilemoe._moved import MOVED
from tilemoe.run.exchange import Stage

LINES = (Path(__file__).parent / "v1/modules.txt").read_text().splitlines()
RELEASED = {path: names for path, *names in (line.split() for line in LINES if line[0] != "#")}


@pytest.mark.parametrize("path", RELEASED)
def test_a_released_module_offers_its_names(path):
    module = importlib.import_module(path)
    assert [name for name in RELEASED[path] if not hasattr(module, name)] == []


def test_a_moved_module_is_an_attribute_of_its_package():
    script = "\n".join(["import tilemoe", *(f"print({path}.__name__)" for path in MOVED)])
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == [*MOVED]
    assert not hasattr(tilemoe, "jobs")


def test_a_pickle_finds_a_class_under_its_old_path():
    assert pickle.loads(b"ctilemoe.job\nStage\n.") is Stage
