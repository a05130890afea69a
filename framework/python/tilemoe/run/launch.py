"""Ranks as processes: those that torchrun has started, or else new ones on this machine."""

import multiprocessing
import os
import shutil
import signal
import tempfile
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from tilemoe import _memory, _native
from tilemoe.errors import Error, InvalidArgumentError, RankTimeoutError

T = TypeVar("T")

_EXIT_S = 10  # For a rank that has given its result to end by itself.


def torchrun_ranks() -> int | None:
    return int(os.environ["WORLD_SIZE"]) if dist.is_torchelastic_launched() else None


def speaks() -> bool:
    """Whether this process is the one to print."""
    return not torchrun_ranks() or os.environ["RANK"] == "0"


def check_ranks(ranks: int, nodes: int) -> None:
    if ranks % nodes != 0:
        raise InvalidArgumentError(f"{ranks} ranks do not divide among {nodes} nodes")
    if ranks > _native.MAX_RANKS:
        raise InvalidArgumentError(f"{ranks} ranks are more than {_native.MAX_RANKS}")


def ranks_on_a_device(ranks: int, *, on_gpu: bool) -> int:
    here = int(os.environ["LOCAL_WORLD_SIZE"]) if torchrun_ranks() else ranks
    return -(-here // torch.cuda.device_count()) if on_gpu else here


def run(work: Callable[[torch.device], T], nodes: int, ranks: int, on_gpu: bool) -> T:
    """`work(device)` on every rank. Gives this rank's result, or with new processes the first's."""
    check_ranks(ranks, nodes)
    if started := torchrun_ranks():
        if started != ranks:
            raise InvalidArgumentError(f"{ranks} ranks are asked for, but torchrun has {started}")
        rank, place = int(os.environ["RANK"]), int(os.environ["LOCAL_RANK"])
        return _as_rank(work, "env://", rank, ranks, nodes, place if on_gpu else None)

    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tilemoe"])
    processes, pipes = [], {}
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(ranks):
                reader, writer = context.Pipe(duplex=False)
                where = f"file://{folder}/store", rank, ranks, nodes, rank if on_gpu else None
                arguments = writer, dict(os.environ), folder, work, *where
                process = context.Process(target=_child, args=arguments, daemon=True)
                process.start()
                processes.append(process)
                writer.close()
                pipes[reader] = rank
            result: T = _collect(pipes)[0]
            deadline = time.monotonic() + _EXIT_S
            for process in processes:
                process.join(max(deadline - time.monotonic(), 0))
            return result
        finally:
            for process in processes:
                process.kill()
            for process in processes:  # None may write to the folder while it is removed.
                process.join(_EXIT_S)


def _collect(pipes: dict[Any, int]) -> dict[int, Any]:
    results = {}
    while pipes:
        for pipe in wait(list(pipes)):
            assert isinstance(pipe, Connection)
            rank = pipes.pop(pipe)
            try:
                results[rank] = pipe.recv()
            except EOFError:
                raise RankTimeoutError(f"rank {rank} ended without a result") from None
            if isinstance(results[rank], Error):
                raise results[rank]
    return results


def _end_with_launcher(folder: str) -> None:
    """Waits on a pipe that closes however the launcher ends, by SIGKILL too."""
    launcher = multiprocessing.parent_process()
    assert launcher is not None
    launcher.join()
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def _child(
    pipe: Connection, environment: dict[str, str], folder: str, work: Any, *where: Any
) -> None:
    threading.Thread(target=_end_with_launcher, args=(folder,), daemon=True).start()
    # A terminal signals every process of the job. The launcher alone answers, and the ranks follow.
    for number in signal.SIGINT, signal.SIGHUP:
        signal.signal(number, signal.SIG_IGN)
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_NET": "Socket"}
    # NCCL takes two ranks on one GPU only if it believes them to be on different hosts.
    os.environ.update(loopback | {"NCCL_HOSTID": f"rank{where[1]}"} | environment)
    torch.set_num_threads(1)
    try:
        with _memory.reporting_failures():
            pipe.send(_as_rank(work, *where))
    except Error as error:
        pipe.send(error)


def _as_rank(
    work: Callable[[torch.device], T],
    address: str,
    rank: int,
    ranks: int,
    nodes: int,
    gpu: int | None,
) -> T:
    os.environ["TILEMOE_NODE"] = f"node{rank // (ranks // nodes)}"
    device = torch.device("cpu")
    if gpu is not None:
        device = torch.device("cuda", gpu % torch.cuda.device_count())
        torch.cuda.set_device(device)
    backend = "gloo" if gpu is None else "cpu:gloo,cuda:nccl"
    dist.init_process_group(backend, address, rank=rank, world_size=ranks)
    result = work(device)
    dist.all_reduce(torch.zeros(1))  # Nobody hangs up on a rank that is still reading.
    dist.destroy_process_group()
    return result
