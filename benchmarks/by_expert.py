"""The exchange suite's rows for the normal mode by expert."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from tilemoe import routing
from tilemoe.group import Group

from .bench import Bench, Row, verify
from .rotation import RANKS, Rotation
from .traffic import marked


class ByExpert(Rotation):
    """Each `time_` method returns the op's microseconds, once it has checked the results."""

    def __init__(self, bench: Bench, routes: routing.Routing, hidden: int) -> None:
        super().__init__(bench, routes, hidden)
        first = self.traffic[0]
        owners = first.ids // self.groups[0][0].experts_per_rank
        self.capacity = int(owners.flatten().bincount().max())
        self.least_bytes = first.x.nbytes + first.ids.numel() * first.x[0].nbytes

    def dispatch(self, group: Group, copy: int) -> Any:
        x, ids, _ = self.traffic[copy].of_rank(group.rank)
        return group.dispatch_by_expert(x, ids, layout="packed", capacity=self.capacity)

    def time_dispatch(self, case: str) -> float:
        results = self.once(self.dispatch)
        for traffic, received in zip(self.traffic, zip(*results, strict=True), strict=True):
            verify(case, sum(int(got.count.sum()) for got in received) == traffic.ids.numel())
            for got in received:
                taken = got.src >= 0
                verify(case, torch.equal(got.x[taken], traffic.x[got.src[taken]]))
        del results, received, got
        return self.time(self.dispatch)

    def time_combine(self, case: str) -> float:
        received = self.once(self.dispatch)
        places = torch.arange(self.capacity, device=self.bench.device)
        for group, of_rank in zip(self.groups[0], received, strict=True):
            for got in of_rank:
                local = torch.searchsorted(got.count.cumsum(0), places, right=True)
                got.x.copy_(marked(got.x, local + group.rank * group.experts_per_rank))

        def combine(group: Group, copy: int) -> torch.Tensor:
            got = received[group.rank][copy]
            return group.combine_by_expert(got.x, got.handle)

        for traffic, sums in zip(self.traffic, zip(*self.once(combine), strict=True), strict=True):
            # Each rank's sum is rounded to bfloat16, and the total is, on both sides.
            expected = traffic.sums_by_expert()
            verify(case, torch.allclose(torch.cat(sums), expected, rtol=2**-7, atol=0))
        return self.time(combine)


def rows(bench: Bench, routes: routing.Routing, hidden: int) -> Iterator[Row]:
    tokens = len(routes.topk_ids) // RANKS
    cases = {
        f"dispatch-by-expert-{tokens}": ByExpert.time_dispatch,
        f"combine-by-expert-{tokens}": ByExpert.time_combine,
    }
    if wanted := list(filter(bench.wants, cases)):
        with contextlib.closing(ByExpert(bench, routes, hidden)) as exchange:
            for case in wanted:
                us, floor = cases[case](exchange, case), bench.floor_us(exchange.least_bytes)
                yield Row("exchange", case, bench.device_name, us, floor, {}, {})
