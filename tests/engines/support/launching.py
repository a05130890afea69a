"""Processes that end with their test."""

import contextlib
import os
import signal
import socket
import subprocess
import sys

PATIENCE_S = 900


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def python(log, *arguments, **environment):
    """Its output goes to the file `log`, and then to the test's."""
    with log.open("w") as file:
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            env=os.environ | {name: str(value) for name, value in environment.items()},
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        print(log.read_text())


def on_ranks(folder, *arguments, statuses=(0, 0), nodes=1, **environment):
    """Runs a rank for each of the expected `statuses`, and gives their logs."""
    environment |= {
        "WORLD_SIZE": len(statuses),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": free_port(),
    }
    logs = [folder / f"{rank}.log" for rank in range(len(statuses))]
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank, log in enumerate(logs):
            own = {"RANK": rank, "LOCAL_RANK": rank, "TILEMOE_NODE": rank % nodes}
            ranks.append(stack.enter_context(python(log, *arguments, **own, **environment)))
        assert tuple(rank.wait(PATIENCE_S) for rank in ranks) == statuses
    return [log.read_text() for log in logs]
