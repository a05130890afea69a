"""Several copies of one exchange, each with a group of its own, used in rotation."""

from collections.abc import Callable
from typing import Any

from tilemoe import routing
from tilemoe.group import Group, LocalGroup
from tilemoe.timing import time_us

from .bench import Bench
from .traffic import Traffic

RANKS, EXPERTS, TOPK = 8, 256, 8
_ROTATION_BYTES = 400 << 20  # Between two uses of a buffer, several times any L2 goes by.


class Rotation:
    """The keyword arguments are settings of the groups."""

    def __init__(self, bench: Bench, routes: routing.Routing, hidden: int, **settings: Any) -> None:
        self.bench = bench
        self.traffic = [Traffic(routes, RANKS, hidden, bench.device)]
        least_bytes = self.traffic[0].least_bytes
        copies = -(-_ROTATION_BYTES // least_bytes) if bench.on_gpu else 1
        self.calls = copies * max((4 << 30) // (copies * least_bytes), 3) if bench.on_gpu else 1
        self.traffic += [Traffic(routes, RANKS, hidden, bench.device) for _ in range(copies - 1)]
        bounds = {
            "num_experts": routes.num_experts,
            "max_tokens": -(-len(routes.topk_ids) // RANKS),
        }
        self.groups = [
            LocalGroup(RANKS, hidden=hidden, device=bench.device, **(bounds | settings))
            for _ in range(copies)
        ]

    def close(self) -> None:
        for group in self.groups:
            group.close()

    def each(self, call: Callable[[Group, int], Any], calls: int) -> list[list[Any]]:
        """Every rank calls `call(group, copy)` in rotation. Keeps each copy's last result."""

        def rotate(first: Group) -> list[Any]:
            results = [None] * len(self.groups)
            for i in range(calls):
                copy = i % len(self.groups)
                results[copy] = call(self.groups[copy][first.rank], copy)
            return results

        return self.groups[0].each(rotate)

    def once(self, call: Callable[[Group, int], Any]) -> list[list[Any]]:
        results = self.each(call, len(self.groups))
        self.check()
        return results

    def check(self) -> None:
        for group in self.groups:
            group.check()

    def time(self, call: Callable[[Group, int], Any]) -> float:
        us = time_us(lambda: self.each(call, self.calls), self.bench.device, self.calls)
        self.check()
        return us
