"""The exchange over real links: a process for each GPU of this node. It needs two GPUs or more.

A time is the slowest rank's. The floor is that of one GPU's memory, and `link_gb_per_s` is what the
busiest rank sends to, or receives from, the others.
"""

import functools
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing as multiprocessing

from tilemoe import routing
from tilemoe.group import Group
from tilemoe.timing import time_us

from ..bench import Bench, Row, verify
from ..rotation import EXPERTS, TOPK
from ..traffic import Traffic, marked

_OPS = ("dispatch", "combine", "combine-push", "ll-round-trip", "ll-round-trip-push")
_LL_MAX_TOKENS = 128


def _cases(tokens: int) -> dict[str, str]:
    return {f"{op}-{tokens}": op for op in _OPS if tokens <= _LL_MAX_TOKENS or "ll-" not in op}


def _calls(group: Group, traffic: Traffic) -> dict[str, Callable[[], Any]]:
    """Each but dispatch returns this rank's sums. Combine's input is in the window already."""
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

        calls["ll-round-trip"] = functools.partial(round_trip, False)
        calls["ll-round-trip-push"] = functools.partial(round_trip, True)
    return calls


def _measure(bench: Bench, rank: int, ranks: int, tokens: int) -> Iterator[tuple[Any, ...]]:
    """For each case its name, time, bytes in memory and bytes on the link."""
    hidden, repeats = (7168, 20) if bench.on_gpu else (64, 1)
    device = torch.device("cuda", rank) if bench.on_gpu else bench.device
    torch.manual_seed(0)  # Every rank draws all ranks' tokens.
    traffic = Traffic(
        routing.generate(ranks * tokens, EXPERTS, TOPK, skew=0, seed=0), ranks, hidden, device
    )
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
            else:
                verify(case, torch.equal(result, traffic.sums().tensor_split(ranks)[rank]))
            dist.barrier()
            us = time_us(functools.partial(_repeat, call, repeats), device, repeats)
            group.check()
            ways = 2 if "round-trip" in op else 1
            yield case, us, ways * traffic.least_bytes // ranks, ways * crossing * hidden * 2
        dist.barrier()


def _repeat(call: Callable[[], Any], times: int) -> None:
    for _ in range(times):
        call()


def _rank(rank: int, ranks: int, bench: Bench, sizes: list[int], folder: Path) -> None:
    dist.init_process_group("gloo", f"file://{folder / 'store'}", rank=rank, world_size=ranks)
    if bench.on_gpu:
        torch.cuda.set_device(rank)
    results = [result for tokens in sizes for result in _measure(bench, rank, ranks, tokens)]
    torch.save(results, folder / str(rank))
    dist.destroy_process_group()


def run(bench: Bench) -> Iterator[Row]:
    ranks = torch.cuda.device_count() if bench.on_gpu else 2
    sizes = (16, 128, 4096) if bench.on_gpu else (16,)
    wanted = [tokens for tokens in sizes if any(map(bench.wants, _cases(tokens)))]
    if wanted and ranks < 2:
        print("bench: the suite links needs two GPUs or more", file=sys.stderr)
    if ranks < 2 or not wanted:
        return
    with tempfile.TemporaryDirectory() as name:
        multiprocessing.spawn(_rank, (ranks, bench, wanted, Path(name)), ranks)  # type: ignore[attr-defined]
        by_rank = [torch.load(Path(name) / str(rank)) for rank in range(ranks)]
    for results in zip(*by_rank, strict=True):
        case, us, memory_bytes, link_bytes = map(max, zip(*results, strict=True))
        notes = {"ranks": ranks, "link_gb_per_s": round(link_bytes / us / 1e3, 1)}
        yield Row("links", case, bench.device_name, us, bench.floor_us(memory_bytes), notes=notes)
