"""Ranks as processes that bootstrap over gloo."""

import contextlib
import faulthandler
import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

# Each test's processes fork from one that has imported PyTorch but touched no GPU.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch", "tilemoe", "pytest"])

DEADLINE_S = 120
_AFTER_A_FAILURE_S = 5  # For the other ranks to say what they saw, and not to wait out a timeout.


def _enter(work, rank, ranks, store, device):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    faulthandler.register(signal.SIGUSR1)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
    if device.type != "cpu":
        # One rank needs few queues, and contexts with many are slow to share a GPU.
        os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "4"
        os.environ["TILEMOE_SHARE_DEVICE"] = "1"
        device = torch.device("cuda", rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
    work(rank, device)


@contextlib.contextmanager
def running(work, ranks, device, tmp_path):
    """Starts `work(rank, device)` on each rank, and kills what is left at the end."""
    processes = [
        CONTEXT.Process(
            target=_enter, args=(work, rank, ranks, tmp_path / "store", device), name=f"rank {rank}"
        )
        for rank in range(ranks)
    ]
    for process in processes:
        process.start()
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()


@contextlib.contextmanager
def interrupted(after_s=0.5):
    """Presses Ctrl-C, which must end the block long before any deadline."""
    gc.collect()  # Python drops a KeyboardInterrupt that falls into a finalizer.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    press = threading.Timer(after_s, os.kill, (os.getpid(), signal.SIGINT))
    start = time.monotonic()
    try:
        press.start()
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        press.cancel()
        signal.signal(signal.SIGINT, before)
    assert time.monotonic() - start < after_s + 5


def _show_stacks(processes):
    for process in processes:
        print(f"{process.name} has not ended:", file=sys.stderr, flush=True)
        with contextlib.suppress(ProcessLookupError):
            os.kill(process.pid, signal.SIGUSR1)
        time.sleep(0.1)  # So that the stacks are not interleaved.


def ends_of(processes):
    """The exit codes. A rank that does not end in time has None, and prints its stack."""
    deadline = time.monotonic() + DEADLINE_S
    while alive := [process for process in processes if process.is_alive()]:
        if any(process.exitcode == 1 for process in processes):  # An exception.
            deadline = min(deadline, time.monotonic() + _AFTER_A_FAILURE_S)
        if not wait([process.sentinel for process in alive], max(deadline - time.monotonic(), 0)):
            _show_stacks(alive)
            break
    return [process.exitcode for process in processes]


def exit_codes(work, ranks, device, tmp_path):
    with running(work, ranks, device, tmp_path) as processes:
        return ends_of(processes)
