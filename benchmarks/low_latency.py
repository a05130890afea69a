"""The exchange suite's rows for the low-latency mode."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from tilemoe import routing
from tilemoe.group import Group

from .bench import Bench, Row, verify
from .rotation import EXPERTS, RANKS, Rotation
from .traffic import marked

_FP8_ERROR = 2**-4  # Half a step of e4m3, relative to the value.


class LowLatency(Rotation):
    """Each `time_` method returns microseconds, and the least bytes that the call moves."""

    def __init__(self, bench: Bench, routes: routing.Routing, hidden: int) -> None:
        tokens, topk = len(routes.topk_ids) // RANKS, routes.topk_ids.shape[1]
        bounds = {"max_tokens": 1, "ll_max_tokens": tokens, "max_topk": topk}
        super().__init__(bench, routes, hidden, ll_combine_rows=EXPERTS * tokens, **bounds)
        self.routes = routes.topk_ids.numel()
        self.tokens = self.traffic[0].x

    def in_slots(self, group: Group, copy: int) -> Any:
        return group.ll_dispatch(*self.traffic[copy].of_rank(group.rank))

    def by_expert(self, group: Group, copy: int, quantize: str | None = None) -> Any:
        x, ids, _ = self.traffic[copy].of_rank(group.rank)
        return group.ll_dispatch(x, ids, layout="padded", quantize=quantize)

    def time_dispatch(self, case: str) -> tuple[float, int]:
        """One follows another here, so each also waits for the letters; a round trip does not."""
        for rank, received in enumerate(self.once(self.in_slots)):
            for traffic, got in zip(self.traffic, received, strict=True):
                verify(case, torch.equal(got.x[got.src >= 0], traffic.rows_of_rank(rank)))
        return self.time(self.in_slots), self.traffic[0].least_bytes

    def time_fp8_dispatch(self, case: str) -> tuple[float, int]:
        call = functools.partial(self.by_expert, quantize="fp8")
        results = self.once(call)
        for traffic, received in zip(self.traffic, zip(*results, strict=True), strict=True):
            verify(case, sum(int(got.count.sum()) for got in received) == self.routes)
            for got in received:
                live = torch.arange(got.x.shape[1], device=got.x.device) < got.count[:, None]
                rows = got.x.view(torch.uint8)[live].view(got.x.dtype).float()
                rows *= got.scales[live].repeat_interleave(128, 1)[:, : rows.shape[1]]
                sent = traffic.x[got.src[live]].float()
                verify(case, torch.allclose(rows, sent, rtol=_FP8_ERROR, atol=1e-4))
        row_bytes = got.x[0, 0].nbytes + got.scales[0, 0].nbytes
        del results, received, got
        return self.time(call), self.tokens.nbytes + self.routes * row_bytes

    def time_combine(
        self, case: str, by_expert: bool = False, push: bool = False, round_trip: bool = False
    ) -> tuple[float, int]:
        dispatch = self.by_expert if by_expert else self.in_slots

        def returned(group: Group, got: Any) -> tuple[torch.Tensor, Any]:
            experts = torch.arange(len(got.x))[:, None] + group.rank * group.experts_per_rank
            rows = marked(got.x, experts if by_expert else group.rank)
            return group.ll_combine_buffer(got.handle).copy_(rows), got.handle

        inputs = [
            [returned(ranks[rank], got) for ranks, got in zip(self.groups, received, strict=True)]
            for rank, received in enumerate(self.once(dispatch))
        ]

        def call(group: Group, copy: int) -> torch.Tensor:
            x, handle = inputs[group.rank][copy]
            handle = dispatch(group, copy).handle if round_trip else handle
            return group.ll_combine(x, handle, push=push)

        for traffic, sums in zip(self.traffic, zip(*self.once(call), strict=True), strict=True):
            expected = traffic.sums_by_expert() if by_expert else traffic.sums()
            verify(case, torch.equal(torch.cat(sums), expected))
        rows = self.routes if by_expert else len(self.traffic[0].token_of_row)
        one_way = self.tokens.nbytes + rows * self.tokens[0].nbytes
        return self.time(call), one_way * (2 if round_trip else 1)


def rows(bench: Bench, routes: routing.Routing, hidden: int) -> Iterator[Row]:
    tokens, combine = len(routes.topk_ids) // RANKS, LowLatency.time_combine
    cases: dict[str, Any] = {
        f"ll-dispatch-{tokens}": LowLatency.time_dispatch,
        f"ll-combine-{tokens}": combine,
        f"ll-combine-{tokens}-push": functools.partial(combine, push=True),
        f"ll-round-trip-{tokens}": functools.partial(combine, round_trip=True),
        f"ll-dispatch-fp8-by-expert-{tokens}": LowLatency.time_fp8_dispatch,
        f"ll-combine-by-expert-{tokens}": functools.partial(combine, by_expert=True),
    }
    wanted = list(filter(bench.wants, cases))
    if not wanted:
        return
    with contextlib.closing(LowLatency(bench, routes, hidden)) as exchange:
        for case in wanted:
            us, least_bytes = cases[case](exchange, case)
            yield Row("exchange", case, bench.device_name, us, bench.floor_us(least_bytes))
