"""The main job on several nodes: one rank's part in checking and timing the exchange and layer."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from tilemoe import devices
from tilemoe.errors import InvalidArgumentError
from tilemoe.group import Group
from tilemoe.layer import MoELayer, reference
from tilemoe.routing import Routing
from tilemoe.run.exchange import Report, Stage
from tilemoe.run.flat import FlatExchange
from tilemoe.run.layer import LayerReport, seeded_tokens, token_ids

T = TypeVar("T")


@dataclass(frozen=True)
class Traffic:
    """A stage's bytes, over all ranks."""

    name: str
    between_nodes: int  # All that was handed to the transport.
    within_nodes: int  # The rows that went from one rank to another.


@dataclass
class NodesReport(Report):
    nodes: int = 1
    least_between_nodes: int = 0  # A row for each token and other node that it has an expert on.
    traffic: list[Traffic] = field(default_factory=list)

    def traffic_table(self) -> str:
        lines = [f"{f'bytes, {self.nodes} nodes':16} {'between':>14} {'within':>14}"]
        lines += [f"{t.name:16} {t.between_nodes:14,} {t.within_nodes:14,}" for t in self.traffic]
        return "\n".join([*lines, f"{'least':16} {self.least_between_nodes:14,}"])


def run(
    nodes: int,
    settings: dict[str, Any],
    make_layer: Callable[[Group], MoELayer],
    tokens: int | Routing,
    seed: int,
    push: bool,
    device: torch.device,
) -> NodesReport:
    """`tokens` is their number, or a routing that stands in for the router."""
    with Group(**settings | {"device": device}) as group:
        if group.nodes != nodes:
            raise InvalidArgumentError(f"--nodes is {nodes}, but the ranks are on {group.nodes}")
        return _Job(group, make_layer(group), tokens, seed).run(push)


def _gathered(mine: T) -> list[T]:
    parts = [mine] * dist.get_world_size()
    dist.all_gather_object(parts, mine)
    return parts


def _summed(tensor: Tensor) -> Tensor:
    total = tensor.cpu()
    dist.all_reduce(total)
    return total


class _Job:
    """Every rank makes all the tokens, so that it can check what it receives."""

    def __init__(self, group: Group, layer: MoELayer, tokens: int | Routing, seed: int) -> None:
        self.group, self.layer, self.uses_router = group, layer, isinstance(tokens, int)
        count = tokens if isinstance(tokens, int) else len(tokens.topk_ids)
        self.x = seeded_tokens(count, layer.router, seed).to(layer.dtype)
        self.input_ids = self._own(token_ids(count, layer))
        if isinstance(tokens, int):
            own = layer.route(self._own(self.x), input_ids=self.input_ids)
            routes = _gathered([t.cpu() for t in own])
            weights, ids = map(torch.cat, zip(*routes, strict=True))
        else:
            weights, ids = tokens.topk_weights, tokens.topk_ids
        self.weights, self.ids = weights.to(group.device), ids.to(group.device)
        self.report = NodesReport(
            device=devices.name_of(group.device),
            ranks=group.rank_size,
            tokens=count,
            hidden=group.settings.hidden,
            experts=group.settings.num_experts,
            topk=ids.shape[1],
            dtype=str(group.settings.dtype).removeprefix("torch."),
            window_bytes=group.window_bytes,
            nodes=group.nodes,
        )

    def _own(self, of_all: Tensor) -> Tensor:
        return of_all.tensor_split(self.group.rank_size)[self.group.rank]

    def run(self, push: bool) -> NodesReport:
        self._exchange(push)
        self._whole_layer()
        report = self.report
        report.problems = [problem for part in _gathered(report.problems) for problem in part]
        report.ok = not report.problems
        return report

    def _expect(self, holds: bool | Tensor, what: str) -> None:
        if not holds:
            self.report.problems.append(f"rank {self.group.rank} {what}")

    def _exchange(self, push: bool) -> None:
        group, report, flat = self.group, self.report, FlatExchange(self.group)
        everyone = self.x.to(group.settings.dtype)
        mine = [self._own(t) for t in (everyone, self.ids, self.weights)]
        numbers = torch.arange(group.rank_size, device=group.device)
        goes = ((self.ids // group.experts_per_rank)[:, :, None] == numbers).any(1)

        # By the routing alone: the rows from each rank to each, by their nodes and local ranks.
        size, row_bytes = group.local_rank_size, report.hidden * everyone.itemsize
        parts = goes.view(-1, group.nodes, size).tensor_split(group.rank_size)
        rows = torch.stack([part.sum(0) for part in parts]).view(-1, size, group.nodes, size)
        copies = torch.stack([part.any(2).sum(0) for part in parts]).view(-1, size, group.nodes)
        report.least_between_nodes = row_bytes * int(copies.sum() - copies.sum(1).trace())
        relayed = int(rows.sum() - rows.sum((0, 2)).trace())
        direct = int(rows.sum((1, 3)).trace() - rows.reshape(len(numbers), -1).trace())

        def stage(name: str, by: Group | FlatExchange, call: Callable[[], T]) -> T:
            before = by.network_bytes
            result = call()
            between = sum(_gathered(by.network_bytes - before))
            within = row_bytes * (relayed if by is group else direct)
            report.traffic.append(Traffic(name, between, within))
            least, us = row_bytes * (len(goes) + int(goes.sum())), self._time_us(call)
            report.stages.append(Stage(name, us, least, least / us / 1e3))
            return result

        got = stage("dispatch", group, lambda: group.dispatch(*mine))
        made = got.x * (1 + group.rank % 4)
        y = stage("combine", group, lambda: group.combine(made, got.handle, push=push))
        flat_x = stage("flat dispatch", flat, lambda: flat.dispatch(*mine))
        flat_y = stage("flat combine", flat, lambda: flat.combine(made))

        assert got.topk_ids is not None
        assert got.tokens_per_expert is not None
        here = goes[:, group.rank]
        local = self.ids[here] - group.rank * group.experts_per_rank
        local = local.masked_fill((local < 0) | (local >= group.experts_per_rank), -1)
        self._expect(torch.equal(got.topk_ids, local), "received the wrong ids")
        exact = mine[0].double() * (self._own(goes) * (1 + numbers % 4)).sum(1, keepdim=True)
        limits = torch.finfo(y.dtype)
        # Three roundings to the dtype, and the sums in float32.
        slack = 1.51 * limits.eps + report.topk * torch.finfo(torch.float32).eps
        for way, x, sums in ("", got.x, y), (" by the flat all-to-all", flat_x, flat_y):
            self._expect(torch.equal(x, everyone[here]), f"received the wrong rows{way}")
            close = torch.allclose(sums.double(), exact, rtol=slack, atol=limits.tiny)
            self._expect(close, f"got back the wrong sums{way}")

        report.rank_counts = got.handle.rank_counts.tolist()
        for received, loads in _gathered((len(got.x), got.tokens_per_expert.tolist())):
            report.rows_per_rank.append(received)
            report.rows_per_expert += loads
        del report.rows_per_expert[report.experts :]

    def _whole_layer(self) -> None:
        group, layer, x = self.group, self.layer, self._own(self.x)
        routes = self._own(self.weights), self._own(self.ids)
        outputs = []

        def call() -> None:
            given = None if self.uses_router else routes
            outputs.append(layer(x, routing=given, input_ids=self.input_ids))

        us = self._time_us(call, 1 if group.device.type == "cpu" else 5)

        routing = self.weights, self.ids - layer.local_experts.start
        expected = reference.forward(
            layer.config, [layer.weights], self.x, routing, [layer.extras], _summed
        )
        y = torch.zeros_like(expected.y)
        self._own(y).copy_(outputs[-1])
        y = _summed(y).to(y.device)
        self._expect(not self._own(expected.wrong(y)).any(), "has tokens that left the layer wrong")
        if self.uses_router:
            wrong = reference.misrouted(layer.config, layer.weights, x, routes, layer.extras)
            self._expect(not wrong.any(), "has tokens that were routed wrong")
        self.report.layer = LayerReport.of(layer, group, us, expected.error(y))

    def _time_us(self, call: Callable[[], object], repeats: int = 3) -> float:
        """The median of the slowest rank's times, by the host's clock."""
        times = []
        for _ in range(repeats):
            _summed(torch.zeros(1))  # A barrier that leaves the GPU alone.
            start = time.perf_counter()
            call()
            torch.get_device_module(self.group.device).synchronize()
            times.append((time.perf_counter() - start) * 1e6)
        return float(statistics.median(map(max, zip(*_gathered(times), strict=True))))
