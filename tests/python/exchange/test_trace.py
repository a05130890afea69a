import json
import os
import resource
import subprocess
import sys
import time

import pytest
import torch
from exchange_golden import Tokens

import tilemoe
from tilemoe import cli, devices
from tilemoe.run.exchange import Job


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


def dispatched():
    ranks = tilemoe.LocalGroup(1, num_experts=1, hidden=8, max_tokens=1, device="cpu")
    ranks[0].dispatch(torch.ones(1, 8).bfloat16(), torch.zeros(1, 1).int())
    return ranks


def calls(path):
    return sum(event["name"] == "dispatch" and event["tid"] == 1000 for event in slices(path))


def test_a_relative_path_is_of_the_directory_where_the_group_was_made(tmp_path, monkeypatch):
    (tmp_path / "results").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TILEMOE_TRACE", "out.json")
    with dispatched():
        monkeypatch.chdir("results")
    dispatched().close()
    monkeypatch.setenv("TILEMOE_TRACE", "../out.json")
    dispatched().close()
    assert (calls(tmp_path / "out.json"), calls(tmp_path / "results/out.json")) == (2, 1)


def test_a_file_that_was_removed_is_begun_again(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEMOE_TRACE", str(path := tmp_path / "out.json"))
    with dispatched():
        path.unlink()
    assert calls(path) == 1


def test_a_failed_write_is_told_and_spoils_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEMOE_TRACE", str(path := tmp_path / "out.json"))
    dispatched().close()
    ranks, limits = dispatched(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size + 100, limits[1]))
    try:
        with pytest.warns(RuntimeWarning, match=r"rank 0's trace cannot be written .* too large"):
            ranks.close()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert calls(path) == 1


@pytest.mark.filterwarnings("ignore:.*trace cannot be written")
def test_run_fails_if_its_trace_is_lost(run, tmp_path, monkeypatch):
    (folder := tmp_path / "traces").mkdir()
    job = Job.run
    monkeypatch.setattr(Job, "run", lambda self: (folder.rename(tmp_path / "moved"), job(self))[1])
    options = ["--tokens", 2, "--hidden", 8, "--ranks", 1, "--device", "cpu"]
    assert "trace cannot be written" in run("run", *options, "--trace", folder / "t.json", code=2)
