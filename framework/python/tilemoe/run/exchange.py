"""The main job's first half: routed tokens go through the exchange, a stage at a time."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from tilemoe import devices, ops
from tilemoe.group import Group, Handle, LocalGroup, Received
from tilemoe.routing import Routing
from tilemoe.run.layer import LayerReport
from tilemoe.timing import time_us

T = TypeVar("T")

_CALLS_A_GRAPH = 20


@dataclass(frozen=True)
class Stage:
    name: str
    us: float
    bytes: int  # The least that all ranks together must read and write.
    gb_per_s: float


@dataclass
class Report:
    device: str
    ranks: int
    tokens: int
    hidden: int
    experts: int
    topk: int
    dtype: str
    window_bytes: int
    ok: bool = False
    rows_per_rank: list[int] = field(default_factory=list)
    rows_per_expert: list[int] = field(default_factory=list)
    rank_counts: list[list[int]] = field(default_factory=list)  # Rows, by source and destination.
    stages: list[Stage] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    layer: LayerReport | None = None


class Job:
    """Expert e multiplies each column by a factor of its own, so a misrouted token stands out."""

    def __init__(self, ranks: LocalGroup, routing: Routing, *, seed: int, push: bool) -> None:
        settings, device = ranks[0].settings, ranks.device
        tokens, topk = routing.topk_ids.shape
        self.ranks, self.push = ranks, push
        self.local_experts = ranks[0].experts_per_rank

        generator = torch.Generator().manual_seed(seed)
        x = torch.randn(tokens, settings.hidden, generator=generator)
        factors = torch.randn(len(ranks) * self.local_experts, settings.hidden, generator=generator)
        self.x, self.factors = x.to(device, settings.dtype), factors.to(device)
        self.ids, self.weights = routing.topk_ids.to(device), routing.topk_weights.to(device)
        self.report = Report(
            device=devices.name_of(device),
            ranks=len(ranks),
            tokens=tokens,
            hidden=settings.hidden,
            experts=settings.num_experts,
            topk=topk,
            dtype=str(settings.dtype).removeprefix("torch."),
            window_bytes=ranks[0].window_bytes,
        )

    def run(self) -> Report:
        ranks, report = self.ranks, self.report
        size = len(ranks)
        x, ids, weights = (t.tensor_split(size) for t in (self.x, self.ids, self.weights))

        layouts = self._stage(
            "dispatch_layout",
            lambda g: ops.dispatch_layout(ids[g.rank], report.experts, size),
            self.ids.nbytes * 3 + report.tokens * size,
        )

        triples = [self.ids.new_empty(3 * self.local_experts * size) for _ in ranks]
        notices = self._stage(
            "notify_dispatch",
            lambda g: ops.notify_dispatch(
                triples[g.rank],
                layouts[g.rank].tokens_per_expert,
                layouts[g.rank].tokens_per_rank,
                g,
                len(ids[g.rank]),
            ),
            2 * size * (triples[0].nbytes + 4 * size * size),
        )
        handles = [
            Handle(layout.token_slots, notice.rank_counts)
            for layout, notice in zip(layouts, notices, strict=True)
        ]
        report.rank_counts = handles[0].rank_counts.tolist()
        rows = report.tokens + sum(map(sum, report.rank_counts))
        row_bytes = rows * report.hidden * self.x.itemsize

        received = self._stage(
            "dispatch",
            lambda g: g.dispatch(
                x[g.rank], ids[g.rank], weights[g.rank], handle=handles[g.rank], capacity=g.max_rows
            ),
            row_bytes,
        )
        for group, delivery in zip(ranks, received, strict=True):
            self._check_delivery(group.rank, delivery, notices[group.rank].recv_data)
            self._apply_experts(group, delivery)

        sums = self._stage(
            "combine",
            lambda g: g.combine(g.combine_buffer(), handles[g.rank], push=self.push),
            row_bytes,
        )
        self._check_sums(torch.cat(sums))
        del report.rows_per_expert[report.experts :]
        report.ok = not report.problems
        return report

    def _stage(self, name: str, call: Callable[[Group], T], least_bytes: int) -> list[T]:
        """Runs a call on every rank for its results, then times it on all together."""
        results = self.ranks.each(call)
        self.ranks.check()
        calls = 1 if self.ranks.device.type == "cpu" else _CALLS_A_GRAPH

        def repeat(group: Group) -> None:
            for _ in range(calls):
                call(group)

        us = time_us(lambda: self.ranks.each(repeat), self.ranks.device, calls)
        self.ranks.check()
        self.report.stages.append(Stage(name, us, least_bytes, least_bytes / us / 1e3))
        return results

    def _apply_experts(self, group: Group, delivery: Received) -> None:
        assert delivery.topk_ids is not None
        assert delivery.topk_weights is not None
        rows = int(delivery.rows)
        # Column 0 gathers the routes to other ranks' experts.
        mix = self.weights.new_zeros(rows, 1 + self.local_experts)
        mix.scatter_add_(1, delivery.topk_ids[:rows].long() + 1, delivery.topk_weights[:rows])
        factors = self.factors.split(self.local_experts)[group.rank]
        group.combine_buffer(rows).copy_((mix[:, 1:] @ factors) * delivery.x[:rows])

    def _check_delivery(self, rank: int, delivery: Received, triples: torch.Tensor) -> None:
        """Records what the rank received, and compares it with what the routing says it should."""
        assert delivery.topk_ids is not None
        rows = int(delivery.rows)
        local_ids = delivery.topk_ids[:rows]
        loads = torch.bincount(local_ids[local_ids >= 0], minlength=self.local_experts).tolist()
        self.report.rows_per_rank.append(rows)
        self.report.rows_per_expert += loads

        here = self.ids // self.local_experts == rank
        expected: dict[str, Any] = {
            "rows": (delivery.x[:rows], self.x),
            "ids": (local_ids, torch.where(here, self.ids % self.local_experts, -1)),
        }
        for what, (actual, of_all_tokens) in expected.items():
            if not torch.equal(actual, of_all_tokens[here.any(1)]):
                self.report.problems.append(f"rank {rank} received the wrong {what}")
        if triples.view(len(self.ranks), -1, 3)[:, :, 0].sum(0).tolist() != loads:
            self.report.problems.append(f"rank {rank} was notified of the wrong counts")

    def _check_sums(self, y: torch.Tensor) -> None:
        """Compares every element with float64 arithmetic that knows nothing of ranks."""
        limits = torch.finfo(y.dtype)
        # Each rank's part is rounded to the dtype, and so is their sum; the rest is float32.
        slack = 1.01 * limits.eps + (self.report.topk + 4) * torch.finfo(torch.float32).eps
        subnormal = len(self.ranks) * limits.tiny * limits.eps
        wrong = []
        parts = (t.split(1024) for t in (y, self.x, self.ids, self.weights))
        for actual, x, ids, weights in zip(*parts, strict=True):
            exact = torch.zeros_like(x, dtype=torch.float64)
            magnitude = torch.zeros_like(exact)
            for expert, weight in zip(ids.T, torch.where(ids >= 0, weights, 0).T, strict=True):
                term = self.factors[expert].double() * weight[:, None] * x
                exact += term
                magnitude += term.abs()
            wrong.append(~((actual - exact).abs() <= slack * magnitude + subnormal).all(1))
        if len(tokens := torch.cat(wrong).nonzero()):
            self.report.problems.append(
                f"{len(tokens)} tokens came back wrong, the first being token {int(tokens[0])}"
            )
