"""The peers' modules and their glue, under Triton's interpreter."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


def test_every_setting_of_every_peer_gives_the_exact_result():
    pytest.importorskip("triton")
    program = [sys.executable, Path(__file__).with_name("peer_stand_ins.py")]
    printed = subprocess.check_output(program, env=os.environ | {"TRITON_INTERPRET": "1"})
    verdicts = json.loads(printed)
    assert len(verdicts) == 50
    assert [name for name, right in verdicts.items() if not right] == []
