import json
import os
import subprocess
import sys
import time

import pytest
from exchange_golden import Tokens

import tilemoe
from tilemoe import cli, devices


def slices(path):
    return [event for event in json.loads(path.read_text()) if event["ph"] == "X"]


def test_a_trace_shows_who_waited_for_whom(device, tmp_path, monkeypatch):
    monkeypatch.setenv("TILEMOE_TRACE", str(tmp_path / "trace.json"))
    tokens = Tokens([4, 4, 4])
    inputs = [tokens.of(rank, device) for rank in range(3)]

    def dispatch(group):
        time.sleep(0.5 if group.rank == 2 else 0)
        group.dispatch(*inputs[group.rank])

    with tilemoe.LocalGroup(3, **tokens.settings(device, blocks=2)) as ranks:
        ranks.each(dispatch)

    events = slices(tmp_path / "trace.json")
    calls = {(e["pid"], e["tid"]): e for e in events if e["name"] == "dispatch"}
    # Perfetto would merge a thread 0 with the thread that has its process's number.
    assert set(calls) == {(rank, 1000 + block) for rank in range(3) for block in range(2)}
    for track, call in calls.items():
        parts = [e for e in events if (e["pid"], e["tid"]) == track and e is not call]
        assert sum(part["dur"] for part in parts) == pytest.approx(call["dur"], abs=0.1)
        if track[0] != 2:
            assert max(parts, key=lambda part: part["dur"])["name"] == "wait for rank 2 to start"


def test_run_traces_every_collective(device, tmp_path):
    options = ["--tokens", "16", "--hidden", "8", "--ranks", "2", "--trace", tmp_path / "run.json"]
    assert cli.main(["run", "--device", devices.platform_of(device), *map(str, options)]) == 0
    names = {event["name"] for event in slices(tmp_path / "run.json")}
    assert {"notify_dispatch", "dispatch", "combine", "move rows"} <= names
    assert "TILEMOE_TRACE" not in os.environ


def test_a_group_that_is_never_freed_is_saved_at_exit(device, tmp_path):
    program = f"""
import ctypes, torch, tilemoe
(group,) = tilemoe.LocalGroup(1, num_experts=1, hidden=8, max_tokens=1, device="{device}")
zeros = torch.zeros(1, 8, device="{device}")
group.dispatch(zeros.bfloat16(), zeros.int())
ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))
"""
    environment = os.environ | {"TILEMOE_TRACE": str(tmp_path / "exit.json")}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
    assert "dispatch" in {event["name"] for event in slices(tmp_path / "exit.json")}


def test_a_path_that_cannot_be_written_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEMOE_TRACE", str(tmp_path / "no" / "trace.json"))
    with pytest.raises(tilemoe.InvalidArgumentError, match="cannot be written"):
        tilemoe.LocalGroup(1, **Tokens([1]).settings("cpu"))
