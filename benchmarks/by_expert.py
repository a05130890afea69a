"""The exchange suite's rows for the normal mode by expert, beside the two ops that each fuses."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from tilemoe import ops, routing
from tilemoe.group import Group

from .bench import Bench, Row, verify
from .rotation import RANKS, Rotation
from .traffic import marked


class ByExpert(Rotation):
    """Each `time_` method returns the fused op's microseconds, and those of its halves in turn."""

    def __init__(self, bench: Bench, routes: routing.Routing, hidden: int) -> None:
        super().__init__(bench, routes, hidden)
        first = self.traffic[0]
        owners = first.ids // self.groups[0][0].experts_per_rank
        self.capacity = int(owners.flatten().bincount().max())
        self.least_bytes = first.x.nbytes + first.ids.numel() * first.x[0].nbytes

    def dispatch(self, group: Group, copy: int) -> Any:
        x, ids, _ = self.traffic[copy].of_rank(group.rank)
        return group.dispatch_by_expert(x, ids, layout="packed", capacity=self.capacity)

    def dispatch_apart(self, group: Group, copy: int) -> Any:
        x, ids, _ = self.traffic[copy].of_rank(group.rank)
        got = group.dispatch(x, ids, capacity=group.max_rows)
        sizes = group.experts_per_rank, RANKS, group.settings.max_tokens
        return ops.convert_dispatch_output(
            got.x, None, got.topk_ids, got.src, got.rows, *sizes, "packed", self.capacity
        )

    def time_dispatch(self, case: str) -> tuple[float, float]:
        results = self.once(self.dispatch)
        for traffic, received in zip(self.traffic, zip(*results, strict=True), strict=True):
            verify(case, sum(int(got.count.sum()) for got in received) == traffic.ids.numel())
            for got in received:
                taken = got.src >= 0
                verify(case, torch.equal(got.x[taken], traffic.x[got.src[taken]]))
        del results, received, got
        return self.time(self.dispatch), self.time(self.dispatch_apart)

    def time_combine(self, case: str) -> tuple[float, float]:
        received = self.once(self.dispatch)
        places = torch.arange(self.capacity, device=self.bench.device)
        for group, of_rank in zip(self.groups[0], received, strict=True):
            for got in of_rank:
                local = torch.searchsorted(got.count.cumsum(0), places, right=True)
                got.x.copy_(marked(got.x, local + group.rank * group.experts_per_rank))
        rows = [
            [got.handle.by_rank.rank_counts.sum(0, dtype=torch.int32) for got in of_rank]
            for of_rank in received
        ]

        def fused(group: Group, copy: int) -> torch.Tensor:
            got = received[group.rank][copy]
            return group.combine_by_expert(got.x, got.handle)

        def apart(group: Group, copy: int) -> torch.Tensor:
            got, total = received[group.rank][copy], rows[group.rank][copy][group.rank, None]
            buffer = group.combine_buffer()
            ops.convert_combine_input(got.x, got.handle.slot_map, total, out=buffer)
            return group.combine(buffer, got.handle.by_rank)

        for call in fused, apart:
            for traffic, sums in zip(self.traffic, zip(*self.once(call), strict=True), strict=True):
                # Each rank's sum is rounded to bfloat16, and the total is, on both sides.
                expected = traffic.sums_by_expert()
                verify(case, torch.allclose(torch.cat(sums), expected, rtol=2**-7, atol=0))
        return self.time(fused), self.time(apart)


def rows(bench: Bench, routes: routing.Routing, hidden: int) -> Iterator[Row]:
    tokens = len(routes.topk_ids) // RANKS
    cases = {
        f"dispatch-by-expert-{tokens}": ByExpert.time_dispatch,
        f"combine-by-expert-{tokens}": ByExpert.time_combine,
    }
    if wanted := list(filter(bench.wants, cases)):
        with contextlib.closing(ByExpert(bench, routes, hidden)) as exchange:
            for case in wanted:
                us, apart = cases[case](exchange, case)
                floor, notes = bench.floor_us(exchange.least_bytes), {"apart_us": round(apart, 2)}
                yield Row("exchange", case, bench.device_name, us, floor, {}, notes)
