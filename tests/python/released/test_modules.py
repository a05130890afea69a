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
# Parts of the exchange between nodes that no function took or gave, and that are now the library's.
IN_THE_LIBRARY = {
    "tilemoe.nodes.normal": ["Plan"],
    "tilemoe.nodes.rail": ["Message", "Transfer"],
    "tilemoe.nodes.warden": ["Warden", "no_watchdog"],
}


@pytest.mark.parametrize("path", RELEASED)
def test_a_released_module_offers_its_names(path):
    module = importlib.import_module(path)
    missing = [name for name in RELEASED[path] if not hasattr(module, name)]
    assert missing == IN_THE_LIBRARY.get(path, [])


def test_a_moved_module_is_an_attribute_of_its_package():
    script = "\n".join(["import tilemoe", *(f"print({path}.__name__)" for path in MOVED)])
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == [*MOVED]
    assert not hasattr(tilemoe, "jobs")


def test_a_pickle_finds_a_class_under_its_old_path():
    assert pickle.loads(b"ctilemoe.job\nStage\n.") is Stage
