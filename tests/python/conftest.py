import gc
import json
import os
from collections import Counter

import pytest
import torch

from tilemoe import cli, devices
from tilemoe.group.local import MAX_QUEUES, QUEUE_SETTINGS

for variable, _ in QUEUE_SETTINGS.values():
    os.environ.setdefault(variable, str(MAX_QUEUES))


def pytest_terminal_summary(terminalreporter):
    """One line for each reason to skip, where `-rs` would print one for each test."""
    skipped = terminalreporter.stats.get("skipped", [])
    reasons = Counter(report.longrepr[2].removeprefix("Skipped: ") for report in skipped)
    for reason, count in reasons.most_common():
        terminalreporter.write_line(f"{count} skipped: {reason}")


@pytest.fixture
def gpu():
    if reason := devices.why_unavailable(devices.GPU_PLATFORM):
        pytest.skip(f"no GPU: {reason}")
    # Freeing an earlier test's window while ranks wait for each other would stall them.
    gc.collect()
    return devices.resolve(devices.GPU_PLATFORM)


@pytest.fixture(params=["cpu", "gpu"])
def device(request):
    return request.getfixturevalue("gpu") if request.param == "gpu" else torch.device("cpu")


@pytest.fixture
def twin_size():
    """The cores, and the threads of a block, that this run has asked of the twin."""
    cores, threads = os.environ.get("TILEMOE_TWIN_SIZE", "4x128").split("x")
    return int(cores), int(threads)


@pytest.fixture
def quick_inductor():
    """Inductor's C++ for the CPU, without the vector headers that take most of its time."""
    from torch._inductor import config

    # PyTorch 2.11's pool of compile workers can hold up the exit for five minutes.
    quick = {"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False, "compile_threads": 1}
    with config.patch(quick):
        yield


@pytest.fixture
def run(capsys):
    """Runs the tilemoe command, and returns what it prints."""

    def command(*arguments, code=0):
        assert cli.main([str(argument) for argument in arguments]) == code
        captured = capsys.readouterr()
        return json.loads(captured.out) if "--json" in arguments else captured.out + captured.err

    return command
