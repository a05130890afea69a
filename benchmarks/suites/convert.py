"""The convert ops, on the rows that one of 8 ranks receives from top-8 of 256 experts.

A case's number is the tokens received, each of which has 1.5 local experts on average. The sweep
times the small and the large key side by side, to show where each op's threshold belongs.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tilemoe import ops
from tilemoe.timing import time_us

from ..bench import Bench, Row, verify

RANKS, EXPERTS, TOPK = 8, 256, 8
LOCAL = EXPERTS // RANKS
KEYS = {
    "convert_dispatch_output": {"small": 60, "large": 61},
    "convert_combine_input": {"small": 65, "large": 68},
}
_ROTATION_BYTES = 400 << 20  # Between two uses of a buffer, several times any L2 goes by.


def _plain_regroup(x: Tensor, ids: Tensor, routes: int) -> Tensor:
    """Packed, and told the number of routes, so that it needs no read-back."""
    order = ids.where(ids >= 0, LOCAL).flatten().argsort(stable=True)
    return x[order[:routes] // TOPK]


def _plain_sum(packed_x: Tensor, slot_map: Tensor, weights: Tensor) -> Tensor:
    rows = packed_x.flatten(0, 1)
    # Inductor finds offsets in the slots' type. Widening them without need could slow the peer.
    slots = slot_map.long() if rows.numel() >= 1 << 31 else slot_map
    terms = (
        torch.where(slot[:, None] >= 0, rows[slot].float() * weight[:, None], 0)
        for slot, weight in zip(slots.T, weights.T, strict=True)
    )
    return torch.as_tensor(sum(terms)).to(rows.dtype)


class Batch:
    """Rank 0's rows. Its weights are powers of two, so that every sum is exact in float32."""

    def __init__(self, bench: Bench, rows: int, layout: str) -> None:
        torch.manual_seed(rows)
        self.bench, device = bench, bench.device
        chosen = torch.rand(2 * rows + 64, EXPERTS, device=device).topk(TOPK).indices
        src = (chosen < LOCAL).any(1).nonzero()[:rows, 0]
        self.ids = chosen.where(chosen < LOCAL, -1)[src].int()
        self.src = src.int()
        self.weights = 0.5 ** torch.randint(4, (rows, TOPK), device=device).float()
        self.routes = int((self.ids >= 0).sum())
        self.attrs = {
            "experts_per_rank": LOCAL,
            "rank_size": RANKS,
            "max_tokens": int(src[-1]) // RANKS + 1,
            "layout": layout,
            "capacity": self.routes if layout == "packed" else -1,
        }

        # Either way, each received row and each route's row crosses the memory bus once.
        hidden = 7168 if bench.on_gpu else 64
        self.least_bytes = (rows + self.routes) * hidden * torch.bfloat16.itemsize
        copies = -(-_ROTATION_BYTES // self.least_bytes) if bench.on_gpu else 1
        self.xs = [torch.randn(rows, hidden, device=device).bfloat16() for _ in range(copies)]
        self.by_expert = [self._regroup(x) for x in self.xs]

    def _regroup(self, x: Tensor, **options: Any) -> Any:
        return ops.convert_dispatch_output(x, None, self.ids, self.src, **self.attrs, **options)

    def _time(self, calls: Sequence[Callable[[], object]]) -> float:
        count = max(len(calls), 8) if self.bench.on_gpu else 1

        def rotate() -> None:
            for call in itertools.islice(itertools.cycle(calls), count):
                call()

        rotate()
        return time_us(rotate, self.bench.device, count)

    def time(self, op: str, key: int = -1) -> float:
        x, first = self.xs[0], self.by_expert[0]
        calls = []
        if op == "convert_dispatch_output":
            first.packed_x.zero_()
            self._regroup(x, out=first, tiling_key=key)
            taken = first.packed_x[first.src_info >= 0]
            verify(op, torch.equal(taken, _plain_regroup(x, self.ids, self.routes)))
            for x, out in zip(self.xs, self.by_expert, strict=True):
                calls.append(functools.partial(self._regroup, x, out=out, tiling_key=key))
        else:
            for got in self.by_expert:
                inputs = got.packed_x, got.slot_map, None, self.weights
                options = {"out": torch.zeros_like(x), "tiling_key": key}
                calls.append(functools.partial(ops.convert_combine_input, *inputs, **options))
            factors = (self.weights * (self.ids >= 0)).sum(1, keepdim=True)
            verify(op, torch.equal(calls[0](), (x * factors).to(x.dtype)))
        return self._time(calls)

    def time_plain(self, op: str) -> float:
        plain: Callable[..., Tensor]
        inputs: list[tuple[Any, ...]]
        if op == "convert_dispatch_output":
            plain, inputs = _plain_regroup, [(x, self.ids, self.routes) for x in self.xs]
        else:
            plain = _plain_sum
            inputs = [(got.packed_x, got.slot_map, self.weights) for got in self.by_expert]
        if self.bench.on_gpu:
            torch.compiler.reset()  # Or the later shapes would exceed its limit and run eagerly.
            plain = torch.compile(plain, dynamic=False)
        return self._time([functools.partial(plain, *arguments) for arguments in inputs])


def run(bench: Bench) -> Iterator[Row]:
    # The twin is for checking, so it gets small sizes.
    small, large = (128, 8192) if bench.on_gpu else (4, 32)
    sweep = (64, 128, 256, 512, 768, 1024, 1536, 2048, 3072, 4096, 8192) if bench.on_gpu else (8,)
    cases = [(kind, rows) for kind in ("padded", "packed") for rows in (small, 8 * small, large)]
    cases += [("packed", 10 * large), *(("sweep", rows) for rows in sweep)]

    for op, (kind, rows) in itertools.product(KEYS, dict.fromkeys(cases)):
        if not bench.wants(case := f"{op}-{kind}-{rows}"):
            continue
        batch = Batch(bench, rows, "padded" if kind == "padded" else "packed")
        us, floor, peers, notes = batch.time(op), bench.floor_us(batch.least_bytes), {}, {}
        if kind == "sweep":
            notes = {f"{name}_us": round(batch.time(op, key), 2) for name, key in KEYS[op].items()}
        else:
            peers = bench.time_peers({"torch": functools.partial(batch.time_plain, op)})
        yield Row("convert", case, bench.device_name, us, floor, peers, notes)
