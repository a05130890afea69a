"""`tilemoe run --nodes` leaves no process and no file behind, however it is ended."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

# Ranks that have met, and would then work for longer than any test.
PROGRAM = """
import os, sys, time
from tilemoe import cli
from tilemoe.run import nodes

def work(*_):
    os.write(1, b"working\\n")
    time.sleep(600)

if __name__ == "__main__":
    nodes.run = work
    sys.exit(cli.main("run --device cpu --nodes 2 --ranks 2".split()))
"""


def living(session):
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, _, _, owner = path.read_text().rpartition(")")[2].split()[:4]
            if int(owner) == session and state != "Z":
                found.append(int(path.parent.name))
    return found


@pytest.mark.parametrize(
    ("kill", "number", "status"),
    [
        (os.kill, signal.SIGKILL, -signal.SIGKILL),  # Nor does it handle SIGTERM.
        pytest.param(os.killpg, signal.SIGHUP, -signal.SIGHUP, marks=pytest.mark.slow),
        (os.killpg, signal.SIGINT, 130),
    ],
    ids=["kill", "hang-up", "ctrl-c"],
)
def test_the_ranks_end_with_the_command(tmp_path, kill, number, status):
    (tmp_path / "program.py").write_text(PROGRAM)
    with subprocess.Popen(
        ["env", "--default-signal", sys.executable, tmp_path / "program.py"],
        env=os.environ | {"TMPDIR": str(tmp_path)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as job:
        try:
            working = (line for line in job.stdout if line == "working\n")
            assert [next(working, None), next(working, None)] == ["working\n"] * 2
            assert list(tmp_path.glob("*/store"))
            kill(job.pid, number)
            assert job.wait(60) == status
            deadline = time.monotonic() + 60
            while living(job.pid) and time.monotonic() < deadline:
                time.sleep(0.1)
            assert living(job.pid) == []
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)
        assert "Traceback" not in job.stderr.read()
    assert not list(tmp_path.glob("*/store"))
