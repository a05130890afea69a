"""The exchange over real links: a process for each GPU of this node, or under torchrun those of
all its nodes. It needs two GPUs or more.

A time is the slowest rank's. The floor is that of one GPU's memory, and `link_gb_per_s` is what the
busiest rank sends to, or receives from, the others. The peer is the all-to-all of NCCL or RCCL, on
rows that are packed already. Between nodes, `network_bytes` is what a rank sends to other nodes.
`enqueue_us` is the host's time for a call.
"""

import functools
import os
import statistics
import sys
import tempfile
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.multiprocessing as multiprocessing

from tilemoe import routing
from tilemoe.group import Group
from tilemoe.run.launch import torchrun_ranks
from tilemoe.timing import time_us

from ..bench import Bench, Row, verify
from ..rotation import EXPERTS, TOPK
from ..traffic import Traffic, marked

_OPS = ("dispatch", "combine", "combine-push", "ll-dispatch", "ll-round-trip", "ll-round-trip-push")
_LL_MAX_TOKENS = 128


def _cases(tokens: int) -> dict[str, str]:
    return {f"{op}-{tokens}": op for op in _OPS if tokens <= _LL_MAX_TOKENS or "ll-" not in op}


def _calls(group: Group, traffic: Traffic) -> dict[str, Callable[[], Any]]:
    """All but the dispatches give this rank's sums. Combine's input is in the window already."""
    inputs = traffic.of_rank(group.rank)
    got = group.dispatch(*inputs, capacity=group.max_rows)
    rows = group.combine_buffer().copy_(marked(got.x, group.rank))
    calls: dict[str, Callable[[], Any]] = {
        "dispatch": lambda: group.dispatch(*inputs, capacity=group.max_rows),
        "combine": lambda: group.combine(rows, got.handle),
        "combine-push": lambda: group.combine(rows, got.handle, push=True),
    }
    if group.settings.ll_max_tokens:
        slots = group.ll_dispatch(*inputs)
        ll_rows = group.ll_combine_buffer(slots.handle).copy_(marked(slots.x, group.rank))

        def round_trip(push: bool) -> torch.Tensor:
            return group.ll_combine(ll_rows, group.ll_dispatch(*inputs).handle, push=push)

        calls["ll-dispatch"] = lambda: group.ll_dispatch(*inputs)
        calls["ll-round-trip"] = functools.partial(round_trip, False)
        calls["ll-round-trip-push"] = functools.partial(round_trip, True)
    return calls


class _Result(NamedTuple):
    """One rank's, of one case. The slowest rank's and the busiest's are reported."""

    case: str
    us: float
    peer_us: float
    enqueue_us: float
    memory_bytes: int
    link_bytes: int
    network_bytes: int
    nodes: int


def _all_to_all(group: Group, counts: torch.Tensor, op: str) -> Callable[[], None]:
    """It moves the rows of that op, a row for each token and rank."""
    sizes = counts[group.rank].tolist(), counts[:, group.rank].tolist()
    shapes = ((sum(rows), group.settings.hidden) for rows in sizes)
    sent, received = (torch.zeros(s, dtype=torch.bfloat16, device=group.device) for s in shapes)

    def call() -> None:
        if not op.startswith("combine"):
            dist.all_to_all_single(received, sent, sizes[1], sizes[0])
        if not op.endswith("dispatch"):
            dist.all_to_all_single(sent, received, *sizes)

    return call


def _barrier() -> None:
    """It leaves the GPU alone."""
    dist.all_reduce(torch.zeros(1, device="cpu"))


def _measure(bench: Bench, device: torch.device, tokens: int) -> Iterator[_Result]:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    hidden, repeats = (7168, 20) if bench.on_gpu else (64, 1)
    torch.manual_seed(0)  # Every rank draws all ranks' tokens.
    traffic = Traffic(
        routing.generate(ranks * tokens, EXPERTS, TOPK, skew=0, seed=0), ranks, hidden, device
    )

    def time_of(call: Callable[[], Any]) -> float:
        call()
        _barrier()
        return time_us(functools.partial(_repeat, call, repeats), device, repeats)

    small = {"ll_max_tokens": tokens, "ll_combine_rows": ranks * tokens}
    settings = {"num_experts": EXPERTS, "hidden": hidden, "max_tokens": tokens, "max_topk": TOPK}
    with Group(device=device, **settings, **(small if tokens <= _LL_MAX_TOKENS else {})) as group:
        calls = _calls(group, traffic)
        counts = calls["dispatch"]().handle.rank_counts
        crossing = int(max(counts[rank].sum(), counts[:, rank].sum()) - counts[rank, rank])
        for case, op in _cases(tokens).items():
            if not bench.wants(case):
                continue
            call, result = calls[op], calls[op]()
            if op == "dispatch":
                verify(case, torch.equal(result.x[: int(result.rows)], traffic.rows_of_rank(rank)))
            elif op == "ll-dispatch":
                verify(case, torch.equal(result.x[result.src >= 0], traffic.rows_of_rank(rank)))
            else:  # Between nodes each node's sum is rounded too.
                sums, slack = traffic.sums().tensor_split(ranks)[rank], (group.nodes > 1) / 64
                verify(case, torch.allclose(result, sums, rtol=slack, atol=0))
            before = group.network_bytes
            call()
            network_bytes = group.network_bytes - before
            enqueue_us = statistics.median(_enqueue_us(call, device) for _ in range(repeats))
            us = time_of(call)
            group.check()
            peer_us = time_of(_all_to_all(group, counts, op)) if bench.peers else 0
            ways = 2 if "round-trip" in op else 1
            sizes = ways * traffic.least_bytes // ranks, ways * crossing * hidden * 2, network_bytes
            yield _Result(case, us, peer_us, enqueue_us, *sizes, group.nodes)
        _barrier()


def _enqueue_us(call: Callable[[], Any], device: torch.device) -> float:
    """Of a second call: the host is warm by then, and not yet held back by the device."""
    torch.get_device_module(device).synchronize()
    return timeit.repeat(call, repeat=2 if device.type != "cpu" else 1, number=1)[-1] * 1e6


def _repeat(call: Callable[[], Any], times: int) -> None:
    for _ in range(times):
        call()


def _as_rank(bench: Bench, sizes: list[int], gpu: int, **where: Any) -> list[list[_Result]]:
    """Gives every rank's results."""
    device = torch.device("cuda", gpu) if bench.on_gpu else bench.device
    if bench.on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("cpu:gloo,cuda:nccl" if bench.on_gpu else "gloo", **where)
    by_rank: list[list[_Result]] = [[]] * dist.get_world_size()
    mine = [result for tokens in sizes for result in _measure(bench, device, tokens)]
    dist.all_gather_object(by_rank, mine)
    dist.destroy_process_group()
    return by_rank


def _spawned(rank: int, ranks: int, bench: Bench, sizes: list[int], folder: Path) -> None:
    store = f"file://{folder / 'store'}"
    by_rank = _as_rank(bench, sizes, rank, init_method=store, rank=rank, world_size=ranks)
    if rank == 0:
        torch.save(by_rank, folder / "results")


def run(bench: Bench) -> Iterator[Row]:
    ranks = torchrun_ranks() or (torch.cuda.device_count() if bench.on_gpu else 2)
    sizes = (16, 128, 4096) if bench.on_gpu else (16,)
    wanted = [tokens for tokens in sizes if any(map(bench.wants, _cases(tokens)))]
    if wanted and ranks < 2:
        print("bench: the suite links needs two GPUs or more", file=sys.stderr)
    if ranks < 2 or not wanted:
        return
    if torchrun_ranks():
        by_rank = _as_rank(bench, wanted, int(os.environ["LOCAL_RANK"]))
    else:
        with tempfile.TemporaryDirectory() as name:
            multiprocessing.spawn(_spawned, (ranks, bench, wanted, Path(name)), ranks)  # type: ignore[attr-defined]
            by_rank = torch.load(Path(name) / "results", weights_only=False)
    for results in zip(*by_rank, strict=True):
        most = _Result._make(map(max, zip(*results, strict=True)))
        notes = {"ranks": ranks, "link_gb_per_s": round(most.link_bytes / most.us / 1e3, 1)}
        notes["enqueue_us"] = round(most.enqueue_us, 1)
        if most.nodes > 1:
            notes |= {"nodes": most.nodes, "network_bytes": most.network_bytes}
        peers = {"all_to_all": most.peer_us} if bench.peers else {}
        floor_us = bench.floor_us(most.memory_bytes)
        yield Row("links", most.case, bench.device_name, most.us, floor_us, peers, notes)
